"""What the families refuse, and which of their models are special cases of which. Nothing here is fitted."""

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.errors import DataError, ModelError
from jaxmix.results.response import Pairing

ROWS = pd.DataFrame({"g": np.arange(40) // 5, "x": np.sin(np.arange(40)), "arm": ["a", "b"] * 20})
FORMULA = "y ~ x + (1 | g)"


def with_response(values):
    return ROWS.assign(y=values.take(np.arange(40) % len(values)))


@pytest.mark.parametrize(
    ("values", "arguments", "message"),
    [
        ([1.5, 0, 2], {"family": "gamma"}, "row 1, which is exactly zero.*zero='~ 1'.*family='tweedie'"),
        ([0.5, 0, 0.2], {"family": "beta"}, "exactly zero.*zero='~ 1'.*family='ordered_beta'"),
        ([0.5, 1, 0.2], {"family": "beta", "zero": "~ 1"}, "exactly one.*family='ordered_beta'"),
        ([55.5, 10, 20], {"family": "beta"}, "above one.*divide them by 100"),
        ([2, -1, 3], {"family": "nbinom1"}, "negative.*lmer or family='student_t'"),
        ([2, 0.5, 3], {"family": "poisson"}, "not a whole number.*family='gamma' or 'lognormal'"),
        ([2, 0, 3], {"family": "truncated_poisson"}, "exactly zero.*zero='~ 1'.*family='poisson'"),
        ([0.2, 0.5], {}, "trials as weights.*family='beta'"),
        ([2, 1, 3], {"family": "poisson", "zero": "~ 1"}, "has no zeros.*family='poisson' alone"),
        ([0, 1], {"family": "ordered_beta"}, "needs a value between 0 and 1.*family='binomial'"),
        (["low", "high", "mid"], {}, "two levels.*family='ordinal'"),
        (["low", "high", "mid"], {"family": "ordinal"}, "has no order. List the categories"),
        ([1, 2, 4], {"family": "ordinal", "categories": [1, 2, 3, 4]}, "category '3' of 'y' is empty"),
        ([1, 2, 4], {"family": "ordinal", "categories": [1, 2, 3]}, "'4' in row 2, which is not one of its categories"),
    ],
)
def test_a_bad_response_gets_its_cause_and_a_family_that_suits(values, arguments, message):
    with pytest.raises(DataError, match=message):
        jm.glmer(FORMULA, with_response(np.array(values)), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"zero": "~ 1"}, "cannot show extra zeros"),
        ({"family": "beta_binomial"}, "cannot show overdispersion"),
        ({"family": "ordinal", "zero": "~ 1"}, "takes no zero part"),
        ({"family": "poisson", "categories": [0, 1]}, "is for family='ordinal'"),
    ],
)
def test_parts_that_a_family_cannot_have_are_refused(arguments, message):
    with pytest.raises(ModelError, match=message):
        jm.GLMM(FORMULA, with_response(np.array([0, 1, 1])), **arguments)


def test_categories_keep_their_labels_and_numbers():
    labelled = with_response(pd.Categorical(["mid", "low", "high"], ["low", "mid", "high"], ordered=True))
    model = jm.GLMM(FORMULA, labelled, "ordinal")
    assert model.family.shape.names == ("low|mid", "mid|high")
    np.testing.assert_array_equal(model.response[:3], [2, 1, 3])
    with pytest.raises(DataError, match="'best' in row 0, which is not one of its categories"):
        model.fit(["best", *labelled["y"][1:]])
    with pytest.raises(DataError, match="order"):
        model.fit(labelled["y"][::-1])
    planned = jm.GLMM(FORMULA, ROWS, "ordinal", categories=[0, 5, 10])
    assert set(planned.simulate({"coef": {"x": 1}, "sd": {"g": 1}, "cutpoints": [-1, 1]}, 3).ravel()) == {0, 5, 10}
    with pytest.raises(DataError, match="list its `categories`"):
        jm.GLMM(FORMULA, ROWS, "ordinal")


def model(family, formula=FORMULA, **arguments):
    return jm.LMM(formula, ROWS, reml=False) if family == "normal" else jm.GLMM(formula, ROWS, family, **arguments)


def null_of(smaller, larger):
    small, big, pairing = model(**smaller), model(**larger), Pairing(np.arange(40))
    big.check_contains(small, pairing)
    null = big.null_distribution(small, pairing, big.npar - small.npar, 0)
    return "bootstrap" if null is None else null.method


POISSON, ZIP = {"family": "poisson"}, {"family": "poisson", "zero": "~ 1"}
RATINGS = {"family": "ordinal", "categories": [1, 2, 3]}


@pytest.mark.parametrize(
    ("smaller", "larger", "method"),
    [
        (POISSON, ZIP, "0 and 1 df, since the probability of an extra zero is zero"),
        (POISSON, {"family": "nbinom1"}, "0 and 1 df, since the overdispersion is zero"),
        (ZIP, {"family": "nb", "zero": "~ x"}, "1 and 2 df, since the overdispersion is zero"),
        ({"family": "truncated_poisson"}, {"family": "truncated_negative_binomial"}, "overdispersion"),
        (ZIP, {**POISSON, "zero": "~ 1 + (1 | g)"}, "0 and 1 df, since a variance is zero"),
        ({"family": "normal"}, {"family": "student_t"}, "0 and 1 df, since df is infinite"),
        (ZIP, {**POISSON, "zero": "~ x"}, "chi-square"),
        ({"family": "gamma"}, {"family": "gamma", "dispersion": "~ arm"}, "chi-square"),
        ({**RATINGS, "formula": "y ~ arm"}, {**RATINGS, "formula": "y ~ arm + x", "contrasts": "sum"}, "chi-square"),
        (POISSON, {**POISSON, "zero": "~ x"}, "bootstrap"),
        (POISSON, {"family": "nb", "zero": "~ 1"}, "bootstrap"),
        (POISSON, {"family": "nb", "dispersion": "~ x"}, "bootstrap"),
        ({**POISSON, "formula": "y ~ x"}, ZIP, "bootstrap"),
    ],
)
def test_the_null_distribution_follows_the_boundaries(smaller, larger, method):
    found = null_of(smaller, larger)
    assert found == method or (found.startswith("equal mixture") and method != "chi-square" and method in found)


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        ({"family": "nbinom1"}, {"family": "nb", "zero": "~ 1"}),
        ({"family": "gamma"}, {"family": "tweedie"}),
        (RATINGS, {**RATINGS, "categories": [2, 1, 3], "formula": "y ~ x + arm + (1 | g)"}),
        ({"family": "normal"}, {"family": "lognormal", "dispersion": "~ x"}),
        (ZIP, {"family": "truncated_poisson", "zero": "~ x"}),
        (ZIP, {"family": "nb", "dispersion": "~ x"}),
        ({**POISSON, "zero": "~ arm"}, {**POISSON, "zero": "~ x + I(x**2)"}),
        ({"family": "gamma"}, {"family": "gamma", "dispersion": "~ 0 + x + I(x**2)"}),
        (POISSON, {**POISSON, "zero": "~ 0 + x"}),
    ],
)
def test_models_that_are_not_nested_are_refused(smaller, larger):
    with pytest.raises(ModelError, match="not nested"):
        null_of(smaller, larger)


def test_likelihoods_compare_only_where_they_measure_the_same_way():
    hurdle, tweedie, normal = model("gamma", zero="~ 1"), model("tweedie"), model("normal")
    weighted = model("gamma", weights=1 + ROWS["g"])
    for one, other in [(hurdle, tweedie), (model("gamma"), normal), (model("gamma"), tweedie)]:
        assert one.check_same_measure(other) is other.check_same_measure(one) is None
    for one, other in [
        (normal, tweedie),
        (model("ordered_beta"), hurdle),
        (model("poisson"), tweedie),
        (weighted, normal),
    ]:
        with pytest.raises(ModelError, match="cannot be compared"):
            one.check_same_measure(other)
