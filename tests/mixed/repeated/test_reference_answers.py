"""Residual covariances and log_sd against the reference answers, at their own tolerances."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

CASES = [
    *(f"fev_{kind}" for kind in ["us", "us_by_arm", "csh", "ar1_weighted", "ar1h_ml", "toep", "toeph", "ad"]),
    *["bcva_us", "dietox_adh", "dietox_sp_exp", "dyestuff2_cs_negative", "orthodont_ar1_negative", "ovary_ar1"],
    *["ovary_sp_exp", "orthodont_log_sd", "dialyzer_log_sd_ml", "dialyzer_ar1_log_sd"],
]


def r_name(name):
    return re.sub(r"\[(?:T\.)?([^\]]*)\]", r"\1", name).replace("Intercept", "(Intercept)")


def both(values, expected):
    return values.rename(r_name)[list(expected)], list(expected.values())


def assert_covariance(ours, expected):
    sd = np.sqrt(np.diagonal(expected))
    assert (abs(np.asarray(ours) - expected) <= 5e-3 * np.outer(sd, sd)).all()


@pytest.fixture(scope="module", params=CASES)
def fitted(reference, request):
    folder = reference / "covariance"
    case = next(own for own in json.loads((folder / "cases.json").read_text()) if own["name"] == request.param)
    options = {name: case[name] for name in ["reml", "weights", "residual", "log_sd"]}
    return case, jm.lmer(case["formula"], pd.read_csv(folder / case["data"]), **options)


def test_estimates(fitted):
    case, fit = fitted
    assert (fit.nobs, fit.npar, fit.singular, fit.converged) == (case["nobs"], case["npar"], False, True)
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-5)
    assert fit.model.loglik(fit.params) == pytest.approx(case["loglik"], abs=1e-5)
    np.testing.assert_allclose(*both(fit.se, case["se"]), rtol=1e-3)
    assert (abs(np.subtract(*both(fit.coef, case["coef"]))) < 1e-3 * np.array([*case["se"].values()])).all()
    for entry in case["varcorr"]:
        assert_covariance(fit.varcorr[entry["group"]], entry["cov"])
    for entry in case.get("residual_cov", []):
        if "range" in entry:
            stated = fit.params["residual"]
            assert (stated["sd"] ** 2, stated["range"]) == pytest.approx((entry["variance"], entry["range"]), rel=5e-3)
        else:
            ours = fit.residual_cov[entry["group"]] if entry["group"] else fit.residual_cov
            assert list(ours.index) == list(ours.columns) == entry["visits"]
            assert_covariance(ours, entry["cov"])
    if case["log_sd"]:
        np.testing.assert_allclose(*both(fit.log_sd_coef, case["log_sd_coef"]), atol=2e-3)
    for entry in case.get("ranef", []):
        mean, sd = (
            table[entry["group"]].rename(index=str, columns=r_name).loc[entry["levels"], entry["term"]]
            for table in (fit.ranef, fit.ranef_sd)
        )
        np.testing.assert_allclose(sd, entry["sd"], rtol=1e-3)
        assert (abs(mean - entry["mean"]) <= 1e-3 * np.array(entry["sd_total"])).all()


def test_small_sample_methods(fitted):
    case, fit = fitted
    np.testing.assert_allclose(*both(fit.table()["df"], case["df_satterthwaite"]), rtol=1e-2)
    if case["reml"]:
        table, expected = fit.table("kenward_roger"), case["kenward_roger" + "_expected" * (not case["residual"])]
        np.testing.assert_allclose(*both(table["df"], expected["df"]), rtol=1e-2)
        np.testing.assert_allclose(*both(table["se"], expected["se_linear" if case["residual"] else "se"]), rtol=1e-4)
    if stated := case.get("emmeans"):
        expected = pd.DataFrame(stated["means"])
        for df, se in [(None, "se"), ("kenward_roger", "se_kr_linear")][: 1 + case["reml"]]:
            means = fit.emmeans(stated["factor"], by=stated["by"], df=df)
            assert (abs(means["estimate"].to_numpy() - expected["estimate"]) < 1e-3 * expected["se"]).all()
            np.testing.assert_allclose(means["se"], expected[se], rtol=1e-3)
            np.testing.assert_allclose(means["df"], expected["df"], rtol=1e-2)
