"""Marginal means with nested factors, empty cells, transformed responses and offsets, against emmeans 1.8.4."""

import numpy as np
import pytest
from scipy import stats

import jaxmix as jm

pytestmark = pytest.mark.filterwarnings("ignore:Dropped:jaxmix.DataWarning")


@pytest.mark.parametrize(
    ("fixed", "factor", "by", "means", "se"),
    [
        ("site / plot", "site", (), [5.46169, 6.44067], 0.31161),
        ("site + plot", "site", (), [5.46169, 6.44067], 0.31161),
        ("site * plot", "site", (), [5.46169, 6.44067], 0.31161),
        ("site + plot + subplot + arm", "site", (), [5.44590, 6.45425], 0.30872),
        ("site + plot + subplot + arm", "arm", (), [5.97704, 5.92311], 0.29922),
        ("plot + sub %in% plot", "plot", (), [5.45253, 5.75312, 6.35248, 7.25360], 0.30850),
        ("site / plot / sub", "site", (), [5.45253, 6.45307], 0.30850),
        ("arm * (site / plot)", "site", "arm", [5.62115, 6.42031, 5.19824, 6.45715], 0.32392),
        ("plot * sub", "plot", (), [np.nan, 5.75312, np.nan, 7.25360], np.nan),
    ],
)
def test_a_nested_factor_is_averaged_within_its_parents(plots, fixed, factor, by, means, se):
    table = jm.lmer(f"y ~ {fixed} + (1 | g)", plots).emmeans(factor, by=by)
    np.testing.assert_allclose([*table["estimate"], table["se"].iloc[0]], [*means, se], atol=3e-5)


def test_only_the_nested_levels_that_exist_are_compared(plots):
    fit = jm.lmer("y ~ site / plot + (1 | g)", plots)
    means, alone = fit.emmeans("plot", by="site"), fit.emmeans("plot")
    assert means.index.tolist() == [("east", "p1"), ("west", "p2"), ("west", "p3"), ("west", "p4")]
    assert means.pairs["site"].tolist() == ["west"] * 3 and "'plot' is nested in 'site'" in repr(means)
    np.testing.assert_allclose(means["estimate"], alone["estimate"])
    np.testing.assert_allclose(fit.emmeans("site", at={"plot": ["p1", "p3"]})["estimate"], alone["estimate"][::2])
    with pytest.raises(jm.ModelError, match="none of the combinations"):
        fit.emmeans("site", at={"site": "east", "plot": "p3"})


def test_tukey_counts_the_means_whose_differences_exist(plots):
    fit = jm.lmer("y ~ plot * sub + arm + (1 | g)", plots)
    pairs = fit.emmeans("plot", by="sub").pairs.dropna()
    k = np.where(pairs["sub"] == "c", 2, 4)
    for column, level in [
        (pairs["statistic"].abs(), pairs["p_tukey"]),
        ((pairs["upper_tukey"] - pairs["estimate"]) / pairs["se"], 0.05),
    ]:
        np.testing.assert_allclose(stats.studentized_range.sf(np.sqrt(2) * column, k, pairs["df"]), level, atol=1e-5)
    # Both means need the empty cells, and their difference does not.
    arms = fit.emmeans("arm")
    assert arms["estimate"].isna().all() and arms.pairs["p_tukey"].item() == pytest.approx(arms.pairs["p"].item(), 1e-4)


@pytest.mark.parametrize(
    ("response", "undo"),
    [
        ("log(y + 1)", np.expm1),
        ("sqrt(y + 0.5)", lambda v: v**2 - 0.5),
        ("2 * log(y)", lambda v: np.exp(v / 2)),
        ("np.log10(1 + y) - 3", lambda v: 10 ** (v + 3) - 1),
        ("log(y, base=3)", lambda v: 3**v),
        ("-log(30 - y)", lambda v: 30 - np.exp(-v)),
        ("100 / y", lambda v: 100 / v),
        ("I((y^0.25 - 1) / 0.25)", lambda v: (1 + v / 4) ** 4),
        ("asin(sqrt(y / 20))", lambda v: 20 * np.sin(v) ** 2),
        ("log(y / 20 / (1 - y / 20))", None),
        ("log(share / (1 - share))", lambda v: 1 / (1 + np.exp(-v))),
        ("log(y / t)", np.exp),
    ],
)
def test_constants_in_a_response_are_undone(plots, response, undo):
    fit = jm.lmer(f"{response} ~ arm + (1 | g)", plots.assign(share=plots.y / 20))
    if undo is None:
        with pytest.raises(jm.ModelError, match="but not y / 20"):
            fit.emmeans("arm", scale="response")
        return
    plain, back = fit.emmeans("arm"), fit.emmeans("arm", scale="response")
    np.testing.assert_allclose(back["estimate"], undo(plain["estimate"]))
    np.testing.assert_allclose(back[["lower", "upper"]], np.sort(undo(plain[["lower", "upper"]])))
    slope = (undo(plain["estimate"] + 1e-6) - undo(plain["estimate"] - 1e-6)) / 2e-6
    np.testing.assert_allclose(back["se"], slope.abs() * plain["se"], rtol=1e-6)


def test_a_standardized_response_goes_back_to_its_own_means(plots):
    back = jm.lmer("scale(y) ~ arm + (1 | g)", plots).emmeans("arm", scale="response")
    np.testing.assert_allclose(back, jm.lmer("y ~ arm + (1 | g)", plots).emmeans("arm"), rtol=1e-5)


@pytest.mark.parametrize(
    ("term", "offset", "name", "at"),
    [("+ offset(log(t))", None, "log(t)", {"t": 1}), ("", "log_t", "log_t", {"log_t": 0}), ("", ..., "array", None)],
)
def test_an_offset_is_the_same_however_it_is_given(plots, term, offset, name, at):
    data = plots.assign(log_t=np.log(plots.t))
    fit = jm.glmer(f"count ~ arm {term} + (1 | g)", data, "poisson", offset=data.log_t if offset is ... else offset)
    means, rates = fit.emmeans("arm", scale="response"), np.array([1.413455, 1.458025])
    np.testing.assert_allclose(means["estimate"], rates * np.exp(data.log_t.mean()), rtol=1e-5)
    assert f"{name} = 1.4953" in repr(means)
    for options in [{"offset": 0}, *[{"at": at}] * bool(at)]:
        np.testing.assert_allclose(fit.emmeans("arm", scale="response", **options)["estimate"], rates, rtol=1e-5)


def test_an_offset_follows_those_of_its_columns_that_are_set(plots):
    fit = jm.lmer("y ~ arm + offset(log(t * area)) + (1 | g)", plots.assign(area=1 + plots.g))
    change = fit.emmeans("arm", at={"t": 2})["estimate"] - fit.emmeans("arm", offset=0)["estimate"]
    np.testing.assert_allclose(change, np.log(2 * (1 + plots.g)).mean())
    with pytest.raises(jm.ModelError, match="a model that has an offset"):
        jm.lmer("y ~ arm + (1 | g)", plots).emmeans("arm", offset=0)
