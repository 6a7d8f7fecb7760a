import jax
import numpy as np
import pandas as pd
import pytest

from jaxmix.data.frames import complete_rows
from jaxmix.errors import DataError
from jaxmix.formula.design import build_design, evaluate
from jaxmix.formula.parser import parse_formula
from jaxmix.formula.varying import coded_levels, encode_covariates, varying_matrices

ROWS, DATASETS = 40, 3
DAYS = np.datetime64("2024-01-01") + np.arange(3) * np.timedelta64(1, "D")


def draw(rng, shape):
    return {
        "x": rng.uniform(1, 5, shape),
        "a": rng.choice(["p", "q", "r"], shape),
        "k": rng.choice([1, 2, 10], shape),
        "flag": rng.random(shape) < 0.5,
        "day": rng.choice(DAYS, shape),
        "dose": rng.choice(["1", "2", "4"], shape),
    }


def model(right, seed=0):
    rng = np.random.default_rng(seed)
    data = {**draw(rng, ROWS), "z": rng.normal(size=ROWS), "b": rng.choice(["u", "v"], ROWS)}
    frame, formula = complete_rows(data, data).frame, parse_formula(f"~ {right}", response=False)
    fresh = {name: values for name, values in FRESH.items() if name in ("x", *formula.predictor_columns)}
    return [build_design(formula.fixed, frame)[0], *formula.offsets], frame, fresh


FRESH = draw(np.random.default_rng(9), (DATASETS, ROWS))


@pytest.mark.filterwarnings("ignore:bs.. is extrapolated")
@pytest.mark.parametrize(
    "right",
    [
        "1",
        "0",
        "z * b",
        "a * b * x + flag:z + day",
        "0 + a:b + flag + C(day)",
        "log(x) + log(x, 2):sqrt(x) + exp(-x / 2) + I(x^2 * z) + round(x, 1) + pmin(x, z + 3) + I(x %% 2 + k %/% 3)",
        "I(x > 3) * b + ifelse(a == 'q' & b != 'u', x, z) + I(a %in% c('p', 'r')) + I(k %in% c(1, 10)) + I(!flag)",
        "C(a, Sum) * C(k, Helmert) + relevel(a, 'r'):z + C(k, Poly, levels=c(10, 1, 2)):x + C(x > 2) + C(k / 3)",
        "scale(x) + center(x):b + poly(x, 3) * a + poly(x, 2, raw=TRUE) + I(x - mean(x)) + scale(x, median(z), sd(x))",
        "bs(x, df=6) + ns(x, df=3):b + bs(x, knots=c(2, 3), degree=1) + ns(x, intercept=TRUE, knots=median(x))",
        "log(dose)",
        "C(dose) + log(dose):x",
        "x + offset(log(x) + z) + offset(a == 'p') + offset(z)",
        "cr(x, df=4) + cc(x, df=3):a",
    ],
)
def test_the_matrix_is_that_of_each_dataset_alone(right, float64):
    parts, frame, fresh = model(right)
    covariates = encode_covariates(parts, frame, fresh)
    frames = [frame.assign(**{name: values[index] for name, values in fresh.items()}) for index in range(DATASETS)]
    for part, varying in zip(parts, varying_matrices(parts, frame, fresh), strict=True):
        if part is parts[0]:
            expected = np.stack([part.matrix(own).T for own in frames], axis=-1)
        else:
            expected = np.stack([evaluate(part, own)[None] for own in frames], axis=-1)
        found = varying.matrix(covariates)
        assert type(found) is np.ndarray
        np.testing.assert_allclose(found, expected, atol=1e-12)
        assert not np.ptp(found[~np.array(varying.varies, bool)], axis=-1).any()
        assert varying.on_device == ("cr(" not in right)
        if varying.on_device:
            np.testing.assert_allclose(jax.jit(type(varying).matrix)(varying, covariates), expected, atol=1e-12)


def test_a_model_of_the_same_form_is_traced_once(float64):
    traces = []

    @jax.jit
    def matrix(varying, covariates):
        traces.append(1)
        return varying.matrix(covariates)

    for seed in range(2):
        parts, frame, fresh = model("C(a, Sum) * scale(x) + poly(x, 2):z + b", seed)
        (varying,), covariates = varying_matrices(parts, frame, ["x", "a"]), encode_covariates(parts, frame, fresh)
        np.testing.assert_allclose(matrix(varying, covariates), varying.matrix(covariates), atol=1e-12)
    assert len(traces) == 1


@pytest.mark.parametrize("term", ["I(x > 2)", "cr(x, df=3)", "C(a, Sum)", "I(a == 'p')", "C(k)", "flag", "day"])
def test_a_missing_value_is_nan_in_the_columns_that_use_it(term):
    parts, frame, fresh = model(f"z + {term}")
    given = {name: values.astype(values.dtype if name == "day" else object) for name, values in fresh.items()}
    for values in given.values():
        values[1, 5] = None
    (varying,) = varying_matrices(parts, frame, given)
    expected = varying.matrix(encode_covariates(parts, frame, fresh))
    expected[2:, 5, 1] = np.nan
    np.testing.assert_array_equal(varying.matrix(encode_covariates(parts, frame, given)), expected)


def test_labels_are_codes_and_unknown_ones_are_refused():
    parts, frame, fresh = model("a + C(k) + x")
    assert {name: list(levels) for name, levels in coded_levels(parts, frame).items()} == {"a": ["p", "q", "r"]}
    np.testing.assert_array_equal(
        pd.Index(["p", "q", "r"]).to_numpy()[encode_covariates(parts, frame, fresh)["a"].T], FRESH["a"]
    )
    for name, value, message in [("a", "s", "level 's'"), ("k", 3, "level '?3"), ("x", "high", "holds 'high'")]:
        with pytest.raises(DataError, match=message):
            encode_covariates(parts, frame, {name: np.full((DATASETS, ROWS), value)})
    drawn = varying_matrices(parts, frame, ["k"])[0].matrix({"k": np.full((ROWS, 1), 3.0)})
    assert np.isnan(drawn[:, 0, 0]).tolist() == [False, False, False, True, True, False]
