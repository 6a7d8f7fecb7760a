"""Agreement with the reference answers, at their own tolerances and with default settings."""

import importlib.util
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

_FILE = Path(os.environ.get("JAXMIX_REFERENCE", "absent")) / "marginalized" / "cases.json"
CASES = json.loads(_FILE.read_text()) if _FILE.exists() else []


def cases(kind):
    return pytest.mark.parametrize(
        "case", [pytest.param(c, id=c["name"]) for c in CASES if c["kind"] == kind] or [None]
    )


def read(case, reference):
    if case["data"]:
        return pd.read_csv(reference / "marginalized" / case["data"])
    spec = importlib.util.spec_from_file_location("make_panel", reference / "marginalized" / "make_panel.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    arguments = dict(case["generator"])
    total = arguments.pop("response_sum")
    data = module.make_panel(**arguments)
    if (len(data), data["car"].sum()) != (case["n_obs"], total):
        pytest.skip("this NumPy draws another panel")
    return data


def build(case, reference):
    stated = {key: value for key, value in case["dependence"].items() if key not in ("description", "garp")}
    stated["kind"] = stated["kind"].removesuffix("_intercept")
    if stated["kind"] == "cholesky":
        stated["order"] = 2
    return jm.MREM(case["formula"], read(case, reference), case["group"], case["time"], case["family"], stated)


def flat(nested):
    return pd.json_normalize(nested).iloc[0].astype(float).sort_index()


def assert_close(ours, theirs, **tolerance):
    if isinstance(theirs, dict):
        ours, theirs = flat(dict(ours)), flat(theirs)
        assert list(ours.index) == list(theirs.index)
    np.testing.assert_allclose(ours, theirs, **{"rtol": 0, **tolerance})


@cases("fit")
def test_fit(case, reference):
    fit = build(case, reference).fit()
    assert fit.converged and not fit.singular
    assert (fit.nobs, *fit.ngroups.values()) == (case["n_obs"], case["n_groups"])
    assert_close(fit.loglik, case["loglik"], atol=1e-5)
    assert_close(fit.delta[:8], case["delta_head"], atol=2e-4)
    for name in ["coef", "dependence_params", "cutpoints"]:
        if name in case:
            assert_close(getattr(fit, name), case[name], atol=2e-4)
    for name in [key for key in case if key.endswith("_se") or key == "se"]:
        assert_close(getattr(fit, name), case[name], rtol=1e-3)


@cases("evaluate")
def test_evaluate(case, reference):
    model = build(case, reference)
    params = {key: case[key] for key in ["coef", "cutpoints"] if key in case}
    params["dependence"] = case["dependence_params"]
    assert_close(model.loglik(params), case["loglik"], atol=1e-6)
    assert_close(model.group_loglik(params).iloc[:5], case["group_loglik_head"], atol=1e-6)
    assert_close(model.delta(params)[:8], case["delta_head"], atol=1e-7)
    if "sd_head" in case:
        assert_close(model.sd(params)[:8], case["sd_head"], atol=1e-7)


@cases("boundary")
def test_boundary(case, reference):
    fit = build(case, reference).fit()
    assert fit.converged and fit.singular
    assert np.isfinite(fit.table()).all(axis=None) and fit.table(all_parameters=True)["se"].isna().sum() == 1
    assert fit.loglik >= max(point["loglik"] for point in case["profile"])
    if case["limit"].startswith("rho"):
        limit = next(other for other in CASES if other["name"] in case["limit"])
        assert_close(fit.loglik, limit["loglik"], atol=1e-5)
        assert_close(fit.se, limit["se"], rtol=1e-3)
        assert "rho is estimated as 1" in fit.notes[-1]
    else:
        assert "keeps rising" in fit.notes[-1]
