import json

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

SINGLE_LEVEL = [
    *["iris_simple", "tal_or_simple", "jobs_covariates", "tal_or_parallel", "tal_or_serial"],
    *["garcia_first_stage", "garcia_second_stage", "jobs_interaction", "framing_probit", "framing_logit"],
]


@pytest.fixture
def load(reference):
    def load(name):
        cases = json.loads((reference / "mediation" / "cases.json").read_text())["cases"]
        case = next(case for case in cases if case["id"] == name)
        options = {key: case[key] for key in ["x", "m", "y", "covariates", "family", "group"]}
        options |= {"moderator": case["w"], "serial": case["kind"] == "serial"}
        options |= {"interaction": "interaction" in case["kind"], "moderates": "b" if "second" in name else "a"}
        frame = pd.read_csv(reference / "mediation" / case["data"])
        return case, lambda **more: jm.mediate(frame, **options, **more)

    return load


@pytest.mark.parametrize("name", SINGLE_LEVEL)
def test_estimates_and_standard_errors(load, name):
    case, fit = load(name)
    result = fit(method="sobel")
    rtol = 1e-5 if case["family"] == "gaussian" else 1e-3
    for effect, expected in case["effects"].items():
        found = result.effects.loc[effect, ["estimate", "se"]]
        np.testing.assert_allclose(found, [expected["estimate"], expected["se"]], rtol=rtol)
    for response, expected in case["equations"].items():
        table = result.equations().loc[response]
        assert table["estimate"].to_dict() == pytest.approx(expected["coef"], rel=rtol)
        assert table["se"].to_dict() == pytest.approx(expected["se"], rel=rtol)
        assert result.params["sigma"].get(response, 0) == pytest.approx(expected["sigma"] or 0, rel=rtol)
    if case["w"]:
        assert list(result.model.estimands.w_values.values()) == pytest.approx(case["w_values"])


@pytest.mark.thinned(3)
@pytest.mark.slow
@pytest.mark.parametrize("name", SINGLE_LEVEL)
def test_classical_intervals(load, name):
    case, fit = load(name)
    methods = [("percentile", {"method": "bootstrap"}, 0.05), ("bca", {"method": "bootstrap", "interval": "bca"}, 0.08)]
    methods += [("monte_carlo", {"method": "monte_carlo"}, 0.05)] * (case["family"] == "gaussian")
    for key, options, share in methods:
        effects = fit(**options).effects
        for effect, expected in case["effects"].items():
            ends = effects.loc[effect, ["lower", "upper"]]
            np.testing.assert_allclose(ends, expected[key], rtol=0, atol=share * np.ptp(expected[key]), err_msg=key)


@pytest.mark.thinned(3)
@pytest.mark.slow
@pytest.mark.parametrize("name", SINGLE_LEVEL)
def test_posterior(load, name):
    case, fit = load(name)
    result = fit()
    assert result.converged and result.diagnostics["ess_bulk"].min() > 2000
    for effect, expected in case["effects"].items():
        found, exact = result.effects.loc[effect], expected["posterior"]
        assert found["estimate"] == pytest.approx(exact["mean"], abs=0.1 * exact["sd"])
        assert found["se"] == pytest.approx(exact["sd"], rel=0.1)
        assert [found["lower"], found["upper"]] == pytest.approx([exact["q025"], exact["q975"]], abs=0.25 * exact["sd"])


def test_sensitivity(load):
    case, fit = load("jobs_covariates")
    expected = case["sensitivity"]
    found = fit(method="sobel").sensitivity(expected["rho"])
    np.testing.assert_allclose(found.table.loc["indirect", "estimate"], expected["indirect"], rtol=1e-5)
    assert found.rho_at_zero["indirect"] == pytest.approx(expected["rho_at_zero"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.optimized
def test_multilevel(load):
    case, fit = load("blch9_multilevel")
    result = fit()
    assert result.converged and result.singular and result.loglik == pytest.approx(case["loglik"], abs=1e-3)
    for effect, expected in case["effects"].items():
        assert result.plug_in[effect] == pytest.approx(expected["estimate"], abs=0.005)
        mean, sd = expected["posterior"]["mean"], expected["posterior"]["sd"]
        if effect.startswith("sigma"):
            # The reference does not allow for the centring of these data, which took one of each person's 21 rows.
            mean *= np.sqrt(21 / 20)
        assert result.coef[effect] == pytest.approx(mean, abs=0.35 * sd)
        assert result.se[effect] == pytest.approx(sd, rel=0.2)
