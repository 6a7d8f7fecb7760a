"""A study's likelihood-ratio test is the one that `jm.lrt` makes of each replicate."""

import numpy as np
import pytest

import jaxmix as jm

PARAMS = {"coef": {"Intercept": 0}, "sd": {"a": 1.0}, "sigma": 1.0}


def study(smaller, larger, **stated):
    keys = {"design": jm.layouts.crossed({"a": 8, "b": 8}, repeats=5), "model": "y ~ 1 + (1 | a)", "params": PARAMS}
    candidates = {"small": smaller, "large": larger, **stated.pop("others", {})}
    lrt = {"smaller": "small", "larger": "large"}
    return jm.study(keys, candidates=candidates, lrt=lrt, tests=False, **{"replicates": 8, **stated})


def p_values(result):
    return result.replicates().query("model == 'large'")["p[LRT against small]"].to_numpy()


def alone(result, smaller, larger):
    return [jm.lrt(smaller(data), larger(data)) for data in (result.dataset(0, number) for number in range(8))]


def linear(formula):
    return lambda data: jm.lmer(formula, data)


def test_a_variance_has_its_simulated_null_under_reml_whatever_the_other_candidates():
    formulas = "y ~ 1 + (1 | a)", "y ~ 1 + (1 | a) + (1 | b)"
    result = study(*formulas, others={"fixed": "y ~ b + (1 | a)"}, criteria="AIC")
    tests = alone(result, *map(linear, formulas))
    assert "restricted" in tests[0].method and min(test.p for test in tests) < 0.5
    np.testing.assert_allclose(p_values(result), [test.p for test in tests], atol=1e-4)


def test_a_coefficient_that_an_offset_fixes_has_the_t_test_against_that_value():
    formulas = "y ~ offset(0.5 * x) + (1 | a)", "y ~ x + (1 | a)"
    design = jm.layouts.crossed({"a": 8, "b": 8}, repeats=5).assign(x=lambda data: data["a"].factorize()[0] % 3)
    result = study(*formulas, design=design)
    expected = [jm.lmer(formulas[1], result.dataset(0, n)).contrast("x", value=0.5)["p"].item() for n in range(8)]
    np.testing.assert_allclose([test.p for test in alone(result, *map(linear, formulas))], expected, atol=1e-4)
    np.testing.assert_allclose(p_values(result), expected, atol=1e-4)


@pytest.mark.slow
def test_overdispersion_is_tested_on_its_boundary():
    formula, families = "y ~ 1 + (1 | a)", ["poisson", "negative_binomial"]
    result = study(
        *({"family": family} for family in families),
        design=jm.layouts.nested({"a": 12}, 6),
        model={"type": "glmm", "formula": formula, "family": "negative_binomial"},
        params={"coef": {"Intercept": 1.5}, "sd": {"a": 0.5}, "theta": 14.0},
    )
    tests = alone(result, *(lambda data, family=family: jm.glmer(formula, data, family) for family in families))
    np.testing.assert_allclose(p_values(result), [test.p for test in tests], atol=1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_two_variances_get_one_bootstrap_for_the_scenario_with_its_lost_rows_and_covariates():
    formulas = "y ~ x + (1 | a)", "y ~ x + (1 | a) + (1 | b) + (1 | a:b)"
    stated = {"design": jm.layouts.crossed({"a": 5, "b": 4}, repeats=3), "replicates": 600}
    stated |= {"covariates": {"x": "normal"}, "missing": {"at_random": 0.1}}
    result = study(*formulas, **stated)
    assert 0.025 < result.power["power"].item() < 0.08
    np.testing.assert_allclose(p_values(study(*formulas, **stated, chunk=100)), p_values(result), atol=1e-3)


@pytest.mark.parametrize(
    ("smaller", "larger", "message"),
    [
        ("y ~ x + (1 | a)", "y ~ b + (1 | a)", "lacks the column 'x'"),
        ("y ~ 1 + (1 | b)", "y ~ x + (1 | a)", "random terms do not include"),
        ("y ~ 1 + (1 | a)", {"formula": "y ~ x + (1 | a)", "weights": "w"}, "different weights"),
    ],
)
def test_models_that_are_not_nested_are_refused(smaller, larger, message):
    design = jm.layouts.crossed({"a": 8, "b": 8}, repeats=5).assign(w=np.arange(1.0, 321))
    with pytest.raises(jm.ModelError, match=message):
        study(smaller, larger, design=design, covariates={"x": "normal"})


def test_screening_terms_must_be_nested_in_each_replicate():
    design = jm.dsd(4)
    first, second = jm.Screening(design).factors[:2]
    keys = {"design": design, "model": {"type": "screening"}, "params": {"coef": {first: 0.5, second: 2}, "sigma": 1}}
    result = study({"terms": [first]}, {"method": "forward"}, **keys, replicates=60)
    rows = result.replicates().query("model == 'large'")
    nested = (rows[f"estimate[selected[{first}]]"] == 1) & (rows["estimate[terms]"] > 1)
    assert 0 < nested.sum() < 60
    np.testing.assert_array_equal(np.isfinite(p_values(result)), nested)
    with pytest.raises(jm.ModelError, match="not nested"):
        study({"terms": [first]}, {"terms": [second, f"{second}^2"]}, **keys)
