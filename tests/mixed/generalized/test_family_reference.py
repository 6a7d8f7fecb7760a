"""The further families against glmmTMB, clmm and exact integrals, at the reference's own tolerances."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

PARTS = {
    "coef": "se",
    "zero_coef": "zero_se",
    "dispersion_coef": "dispersion_se",
    "cutpoints": "cutpoints_se",
    "shape": "shape_se",
}


def r_name(name):
    return re.sub(r"\[(?:T\.)?([^\]]*)\]", r"\1", name).replace("Intercept", "(Intercept)")


@pytest.mark.thinned(3)
@pytest.mark.slow
@pytest.mark.parametrize("index", range(44))
def test_each_case(reference, index):
    case = json.loads((reference / "families" / "cases.json").read_text())[index]
    arguments = {name: case[name] for name in ["family", "link", "offset", "nagq", "zero", "dispersion"]}
    fit = jm.glmer(case["formula"], pd.read_csv(reference / "families" / case["data"]), **arguments)
    assert (fit.nobs, fit.npar, fit.singular, fit.converged) == (case["nobs"], case["npar"], case["singular"], True)
    assert fit.loglik == pytest.approx(case["loglik"], abs=case["tolerance"]["loglik"])
    for part, errors in PARTS.items():
        for name, value in (case.get(part) or {}).items():
            estimate, se = (getattr(fit, own).rename(r_name)[name] for own in (part, errors))
            if value is None:
                assert estimate == -np.inf
                continue
            assert estimate == pytest.approx(value, abs=case["tolerance"]["coef"] * case[errors][name])
            assert se == pytest.approx(case[errors][name], rel=0.01)
    for part in ("varcorr", "zero_varcorr"):
        ours = {frozenset(group.split(":")): own for group, own in getattr(fit, part).items()}
        for entry in case.get(part) or []:
            own = ours[frozenset(entry["group"].split(":"))].rename(index=r_name, columns=r_name)
            sd = np.sqrt(np.diagonal(entry["cov"]))
            gap = abs(own.loc[entry["terms"], entry["terms"]].to_numpy() - entry["cov"])
            assert (gap <= np.maximum(0.01 * np.outer(sd, sd), 1e-6)).all()
