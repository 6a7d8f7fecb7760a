"""Structured terms, known covariances and a fixed σ against the reference answers, at their own tolerances."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

CASES = [
    "machines_diag",
    "machines_cs",
    "oats_cs_boundary",
    "sleepstudy_ar1",
    "sleepstudy_ar1_het_ml",
    "wheat_kinship",
    "wheat_trials_kinship",
    "cows_pedigree",
    "school_calendar_meta",
    "offspring_phylogeny_meta",
]


def r_name(name):
    return re.sub(r"\[(?:T\.)?([^\]]*)\]", r"\1", name).replace("Intercept", "(Intercept)")


def by_r_name(values, expected):
    return values.rename(r_name)[list(expected)], list(expected.values())


@pytest.fixture(scope="module", params=CASES)
def fitted(reference, request):
    folder = reference / "covariance"
    case = next(own for own in json.loads((folder / "cases.json").read_text()) if own["name"] == request.param)
    known = {name: pd.read_csv(folder / file, index_col=0) for name, file in (case["known"] or {}).items()}
    known |= {name: jm.pedigree(pd.read_csv(folder / file)) for name, file in (case["pedigree"] or {}).items()}
    data = pd.read_csv(folder / case["data"])
    return case, jm.lmer(case["formula"], data, case["reml"], case["weights"], known=known, sigma=case["sigma"])


def test_estimates(fitted):
    case, fit = fitted
    assert (fit.nobs, fit.npar, fit.singular, fit.converged) == (case["nobs"], case["npar"], case["singular"], True)
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-5)
    assert fit.model.loglik(fit.params) == pytest.approx(case["loglik"], abs=1e-5)
    assert fit.sigma**2 == pytest.approx((case["sigma"] or case["residual_sd"]) ** 2, rel=5e-3)
    np.testing.assert_allclose(*by_r_name(fit.se, case["se"]), rtol=1e-3)
    assert (abs(np.subtract(*by_r_name(fit.coef, case["coef"]))) < 1e-3 * np.array([*case["se"].values()])).all()
    for entry in case["varcorr"]:
        ours = fit.varcorr[entry["group"]].rename(index=r_name, columns=r_name).loc[entry["terms"], entry["terms"]]
        sd = np.sqrt(np.diagonal(entry["cov"]))
        allowed = np.maximum(5e-3 * np.outer(sd, sd), 1e-5 * case["marginal_cov"]["cov"][0][0])
        assert (abs(ours.to_numpy() - entry["cov"]) <= allowed).all()


def test_random_effects(fitted):
    case, fit = fitted
    for entry in case["ranef"] + case.get("ranef_without_rows", []):
        mean, sd, pev = (
            table[entry["group"]].rename(index=str, columns=r_name).loc[entry["levels"], entry["term"]]
            for table in (fit.ranef, fit.ranef_sd, fit.pev)
        )
        np.testing.assert_allclose(sd, entry["sd"], rtol=1e-3, atol=1e-12)
        np.testing.assert_allclose(np.sqrt(pev), entry["sd_total"], rtol=1e-3, atol=1e-12)
        assert (abs(mean - entry["mean"]) <= 1e-3 * np.array(entry["sd_total"]) + 1e-12).all()


def test_degrees_of_freedom(fitted):
    case, fit = fitted
    assert np.isfinite(fit.table()["p"]).all()
    if "df_satterthwaite" in case:
        np.testing.assert_allclose(*by_r_name(fit.table()["df"], case["df_satterthwaite"]), rtol=1e-2)
    if expected := case.get("kenward_roger_expected"):
        table = fit.table("kenward_roger")
        np.testing.assert_allclose(*by_r_name(table["df"], expected["df"]), rtol=1e-2)
        np.testing.assert_allclose(*by_r_name(table["se"], expected["se"]), rtol=1e-3)
