"""Partial proportional odds and the independence baseline, against likelihoods that are written out."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import jaxmix as jm


@pytest.fixture(scope="module")
def partial(ordinal):
    return jm.mrem("y ~ g + x", ordinal, "id", "t", "ordinal", "independence", nonproportional="~ g")


def cumulative_logits(estimates, data):
    """From the coefficients of g at each cut-point, that of x, and the cut-points."""
    return np.outer(data["g"], estimates[:2]) + estimates[2] * data[["x"]].to_numpy() + estimates[3:5]


def shares(logits):
    return np.diff(special.expit(logits), prepend=0, append=1)


def test_independence_maximizes_the_written_likelihood(partial, ordinal):
    def loss(estimates):
        return -np.log(shares(cumulative_logits(estimates, ordinal))[np.arange(480), ordinal["y"].cat.codes]).sum()

    best = optimize.minimize(loss, [0.5, 0.5, 0.5, -1, 1], method="BFGS", jac="3-point", tol=1e-8)
    assert list(partial.coef.index) == ["low|mid:g", "mid|high:g", "x"]
    np.testing.assert_allclose([*partial.coef, *partial.cutpoints], best.x, atol=1e-5)
    assert partial.loglik == pytest.approx(-best.fun) == pytest.approx(partial.model.loglik(partial.params))
    np.testing.assert_allclose(partial.fitted, shares(cumulative_logits(best.x, ordinal)), atol=1e-5)
    pair = partial.coef.index[:2]
    assert partial.anova().loc["g", "p"] == pytest.approx(partial.joint_test(list(pair))["p"])
    np.testing.assert_allclose(partial.emtrends(var="g")["estimate"], partial.coef[pair], rtol=1e-6)


def test_units_and_coding_change_nothing(partial, ordinal):
    data = ordinal.assign(g=1000 + 5 * ordinal["g"], x=ordinal["x"] * 1e4).sample(frac=1, random_state=0)
    other = partial.update(data=data)
    np.testing.assert_allclose(other.coef * [5, 5, 1e4], partial.coef, rtol=1e-5)
    summed = partial.update(data=ordinal.assign(g=ordinal["g"].map({0: "a", 1: "b"})), contrasts="sum")
    assert summed.loglik == pytest.approx(partial.loglik) == pytest.approx(other.loglik)


def test_a_batch_equals_its_single_fits_and_recovers_the_truth(partial):
    params = {"coef": {"low|mid:g": 1.0, "mid|high:g": -0.2, "x": 0.5}, "cutpoints": [-1.0, 0.7]}
    responses = partial.model.simulate(params, 40, seed=2)
    batch = partial.model.fit_many(responses)
    np.testing.assert_allclose(batch.coef.mean(0), [1.0, -0.2, 0.5], atol=0.1)
    single = partial.model.fit(responses[3])
    np.testing.assert_allclose(batch.coef[3], single.coef, atol=1e-5)
    np.testing.assert_allclose(batch.anova().query("dataset == 3")["p"], single.anova()["p"], rtol=1e-3)


def test_logits_that_cross_give_no_probabilities(partial):
    assert partial.predict(pd.DataFrame({"g": [0, 1e3, -1e3], "x": 0.0})).isna().all(axis=1).sum() == 1
    with pytest.raises(jm.ModelError, match="cross in 240 of 480 rows"):
        partial.model.simulate({"coef": {"low|mid:g": 2.0}, "cutpoints": [-1.0, 0.7]})


def test_the_test_of_proportional_odds_compares_nested_fits(partial):
    table, both = partial.proportional_odds_test(), partial.update(nonproportional="~ x + g")
    assert list(table.index) == ["x"] and table.loc["x", "df"] == 1
    assert table.loc["x", "statistic"] == pytest.approx(2 * (both.loglik - partial.loglik), abs=1e-6)
    assert both.drop1()["df"].to_dict() == {"(none)": 0, "g": 2, "x": 2}
    with pytest.raises(jm.ModelError, match="nothing to test"):
        both.proportional_odds_test()
    with pytest.raises(jm.ModelError, match="nonproportional terms that the second lacks"):
        jm.lrt(partial, partial.update(". ~ . + t", nonproportional="~ x"))


@pytest.mark.slow
def test_partial_odds_under_a_random_intercept(partial, ordinal, ordinal_fit):
    fit = partial.update(dependence=jm.RandomIntercept())
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    given = fit.delta + fit.model.sd(fit.params)[0] * nodes[:, None, None]
    weights /= weights.sum()
    marginal = special.expit(cumulative_logits(np.r_[fit.coef, fit.cutpoints], ordinal))
    np.testing.assert_allclose(np.tensordot(weights, special.expit(given), 1), marginal, atol=1e-7)
    each = shares(given)[:, np.arange(480), ordinal["y"].cat.codes].reshape(80, 120, 4).prod(axis=2)
    assert np.log(weights @ each).sum() == pytest.approx(fit.loglik, abs=1e-4)
    table = ordinal_fit.proportional_odds_test()
    assert table["df"].to_dict() == {"g": 1, "x": 1, "all": 2}
    assert table.loc["g", "statistic"] == pytest.approx(2 * (fit.loglik - ordinal_fit.loglik), abs=1e-5)
    assert "equal mixture" in jm.lrt(partial, fit).method


@pytest.mark.parametrize(
    ("family", "terms", "words"),
    [
        ("nominal", "~ g", "for an ordinal response"),
        ("ordinal", "~ t", "must be in the model's formula"),
        ("ordinal", ["g"], "must be a formula"),
    ],
)
def test_bad_nonproportional_terms_are_named(family, terms, words, ordinal):
    with pytest.raises(jm.ModelError, match=words):
        jm.MREM("y ~ g + x", ordinal, "id", "t", family, nonproportional=terms)


def test_a_group_without_the_middle_category_is_separated(partial, ordinal):
    with pytest.raises(jm.DataError, match="separated: the term 'g'"):
        partial.model.fit(ordinal["y"].mask((ordinal["g"] == 1) & (ordinal["y"] == "mid"), "low"))


def test_a_group_without_an_end_category_is_tested_at_the_limit(ordinal):
    def test(lacking):
        data = ordinal.assign(y=ordinal["y"].mask((ordinal["g"] == 1) & (ordinal["y"] == lacking), "low"))
        fit = jm.mrem("y ~ g", data, "id", "t", "ordinal", "independence")
        counts = pd.crosstab(data["g"], data["y"]).to_numpy()
        return fit.proportional_odds_test(), 2 * (special.xlogy(counts, counts / 240).sum() - fit.loglik)

    table, saturated = test("high")
    assert table.loc["g", "statistic"] == pytest.approx(saturated, abs=1e-3) and "infinite" in repr(table)
    table = test("mid")[0]
    assert table["p"].isna().all() and "Merge categories" in repr(table)
