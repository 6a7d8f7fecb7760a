"""Published and simulated experiments, against answers computed in R."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

pytestmark = pytest.mark.parametrize("name", ["article", "crosslinking", "titania", "laser_etching"])


@pytest.fixture
def case(reference, name):
    cases = json.loads((reference / "screening" / "cases.json").read_text())["cases"]
    return next(case for case in cases if case["id"] == name)


@pytest.fixture
def analyse(reference, case):
    data = pd.read_csv(reference / "screening" / case["data"])
    return lambda **options: jm.screen(data, case["response"], case["factors"], block=case["block"], **options)


def close(expected):
    return pytest.approx(expected, rel=1e-6)


def check_fit(fit, expected):
    assert fit.coef.to_dict() == close(expected["coef"])
    assert fit.se.to_dict() == close(expected["se"])
    assert (fit.sigma, fit.df, fit.r2) == close((expected["sigma"], expected["df"], expected["r2"]))


def test_main_effects_and_printed_fits(case, analyse):
    check_fit(analyse(method="main_effects"), case["main_effects_fit"])
    for key, expected in case.get("printed", {}).items():
        if key.endswith("_fit"):
            check_fit(analyse(terms=list(expected["coef"])), expected)


@pytest.mark.parametrize(("key", "heredity"), [("forward_aicc", None), ("forward_aicc_strong", "strong")])
def test_forward(case, analyse, key, heredity):
    fit, expected = analyse(method="forward", heredity=heredity), case[key]
    path = pd.DataFrame(expected["path"])
    assert fit.terms == expected["selected"]
    assert list(fit.path["term"]) == list(path["term"])
    assert list(fit.path["ties"]) == list(path["ties"])
    np.testing.assert_allclose(fit.path[["rss", "aicc"]], path[["rss", "aicc"]], rtol=1e-6)
    np.testing.assert_allclose(fit.path["aicc"] - fit.nobs * np.log(2 * np.pi), path["aicc_sas"], rtol=1e-6)
    check_fit(fit, expected["fit"])


def test_two_stage(case, analyse):
    fit, expected = analyse(), case["two_stage"]
    assert fit.error["df"] == expected["error"]["df"]
    np.testing.assert_allclose(fit.error["sigma"], expected["error"]["sigma"] or np.nan, rtol=1e-6)
    main = pd.DataFrame(expected["main"], dtype=float).T
    np.testing.assert_allclose(fit.stage_one[["estimate", "se", "statistic", "p"]], main, rtol=1e-6)
    assert fit.pooled_error == close(expected["pooled"])
    path, numbers = pd.DataFrame(expected["path"]), ["rss", "df", "F", "p"]
    np.testing.assert_allclose(fit.path[numbers], path[numbers], rtol=1e-6)
    assert list(fit.path["terms"]) == list(path["terms"])
    assert list(fit.path["ties"]) == list(path["ties"])
    assert fit.terms == expected["active_main"] + expected["active_second"]
    check_fit(fit, expected["fit"])
    assert analyse(stop="rmse").terms == expected["active_main"] + expected["active_second_rmse_rule"]
    assert len(fit.rivals()) == len(path["ties"][len(expected["active_second"])])


def test_a_forward_second_stage(case, analyse):
    """The article prints the same sums of squares, but its AICc overlooks the main effects and lets `B:D` in."""
    fit = analyse(second_stage="forward", p_enter=0.2, criterion="AICc")
    assert [term for term in fit.terms if term in case["factors"]] == case["two_stage"]["active_main"]
    if printed := case.get("printed", {}).get("stage2_forward"):
        path = pd.DataFrame(printed["path"])
        assert list(fit.path["term"][1 : len(path)]) == list(path["term"][1:])
        np.testing.assert_allclose(fit.path["rss"][: len(path)], path["rss"], rtol=1e-6)
        check_fit(fit, case["printed"]["final_fit"])
