"""Generalized fits against lme4 and glmmTMB, at the reference's own tolerances."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

CBPP = "cbind(incidence, healthy) ~ period + (1 | herd)"


def r_name(name):
    return re.sub(r"\[(?:T\.)?([^\]]*)\]", r"\1", name).replace("Intercept", "(Intercept)")


def read(reference, name):
    return pd.read_csv(reference / "mixed" / "data" / f"{name}.csv")


@pytest.mark.slow
@pytest.mark.parametrize("index", range(9))
def test_lme4(reference, index):
    case = json.loads((reference / "mixed" / "glmm.json").read_text())[index]
    data = pd.read_csv(reference / "mixed" / case["data"])
    fit = jm.glmer(case["formula"], data, case["family"], case["link"], offset=case["offset"], nagq=case["nagq"])
    assert (fit.nobs, fit.npar, fit.singular, fit.converged) == (case["nobs"], case["npar"], case["singular"], True)
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-4)
    assert (fit.aic, fit.bic) == pytest.approx((case["aic"], case["bic"]), abs=2e-4)
    for name, value in case["coef"].items():
        assert fit.coef.rename(r_name)[name] == pytest.approx(value, abs=5e-3 * case["se"][name])
    assert fit.se.rename(r_name).to_dict() == pytest.approx(case["se"], rel=5e-3)
    for entry in case["varcorr"]:
        ours = fit.varcorr[entry["group"]].rename(index=r_name, columns=r_name).loc[entry["terms"], entry["terms"]]
        np.testing.assert_allclose(ours, entry["cov"], rtol=5e-3)
    np.testing.assert_allclose(fit.fitted.iloc[:5], case["fitted"]["values"], rtol=5e-3)
    for entry in case["ranef"]:
        mean, sd = (
            table[entry["group"]].rename(index=str, columns=r_name).loc[entry["levels"], entry["term"]]
            for table in (fit.ranef, fit.ranef_sd)
        )
        np.testing.assert_allclose(sd, entry["sd"], rtol=5e-3)
        assert (np.abs(mean - entry["mean"]) < 5e-3 * sd).all()
    if "loglik_integrated" in case:
        refined = jm.glmer(case["formula"], data, case["family"], offset=case["offset"])
        assert refined.model.loglik(fit.params) == pytest.approx(case["loglik_integrated"], abs=1e-4)
        assert refined.loglik == pytest.approx(case["loglik_integrated"], abs=1e-4)


def check(fit, loglik, coef, se, sd):
    assert fit.loglik == pytest.approx(loglik, abs=1e-5)
    assert (np.abs(fit.coef - coef) < 1e-3 * fit.se).all()
    np.testing.assert_allclose(fit.se, se, rtol=1e-3)
    assert fit.params["sd"] == pytest.approx(sd, rel=1e-3)


# The numbers below are from glmmTMB 1.1.5.


def test_negative_binomial(reference):
    formula = "TICKS ~ YEAR + height100 + (1 | BROOD) + (1 | LOCATION)"
    fit = jm.glmer(formula, read(reference, "grouseticks"), "negative_binomial", nagq=1)
    coef, se = [0.576758, 1.167181, -0.988235, -2.367848], [0.194818, 0.232894, 0.257105, 0.350845]
    check(fit, -888.908426, coef, se, {"BROOD": 0.697963, "LOCATION": 0.593369})
    assert fit.theta == pytest.approx(3.292989, rel=1e-3)


def test_laplace_takes_the_observed_curvature(reference):
    fit = jm.glmer(CBPP, read(reference, "cbpp"), link="cloglog", nagq=1)
    coef, se = [-1.532096, -0.912990, -1.031105, -1.479420], [0.210655, 0.284028, 0.305517, 0.408337]
    check(fit, -91.758002, coef, se, {"herd": 0.585898})


def test_profile_intervals(reference):
    intervals = jm.glmer(CBPP, read(reference, "cbpp"), nagq=1).confint("profile")
    lower = [-1.901187, -1.616758, -1.801002, -2.500749, np.exp(-1.061051)]
    upper = [-0.947791, -0.407780, -0.511554, -0.800758, np.exp(0.095258)]
    np.testing.assert_allclose(intervals[["lower", "upper"]].T, [lower, upper], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "mating_crossed",
        pytest.param("sparse_ratings_crossed", marks=pytest.mark.exhaustive),
        *(
            pytest.param(f"{data}_nested", marks=pytest.mark.exhaustive)
            for data in ["guprenat", "rodriguez_goldman", "grouse_infested", "centres"]
        ),
    ],
)
def test_the_exact_likelihood_of_several_factors(reference, name):
    cases = json.loads((reference / "families" / "cases.json").read_text())
    case = next(case for case in cases if case["name"] == name)
    fit = jm.glmer(case["formula"], pd.read_csv(reference / "families" / case["data"]), link=case["link"])
    tolerance, se = case["tolerance"], pd.Series(case["se"])
    assert fit.converged
    assert fit.loglik == pytest.approx(case["loglik"], abs=tolerance["loglik"])
    assert ((fit.coef.rename(r_name) - pd.Series(case["coef"])) / se).abs().max(skipna=False) < tolerance["coef"]
    assert fit.se.rename(r_name).to_dict() == pytest.approx(case["se"], rel=0.05 if "crossed" in name else 0.01)
    ours = {frozenset(group.split(":")): sd for group, sd in fit.params["sd"].items()}
    for entry in case["varcorr"]:
        sd, error = entry["cov"][0][0] ** 0.5, case["sd_se"][entry["group"]]
        assert ours[frozenset(entry["group"].split(":"))] == pytest.approx(sd, abs=tolerance["sd"] * error)
