import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxmix as jm
from jaxmix.results.alignment import pair_data

SMALL, LARGE = "y ~ x + (1 | g)", "y ~ x + z + (1 | g)"


@pytest.fixture(scope="module")
def data():
    """The response has many ties, so it cannot identify a row."""
    rng = np.random.default_rng(0)
    g, (x, z) = rng.integers(0, 8, 60), rng.normal(size=(2, 60))
    return pd.DataFrame({"g": g, "x": x, "z": z, "y": np.round(x + 0.15 * z + g / 3 + rng.normal(size=60))})


def ml(formula, data):
    return jm.lmer(formula, data, reml=False)


def test_compare_tabulates_the_criteria(data):
    fits = ml(SMALL, data), ml(LARGE, data)
    table = jm.compare(*fits)
    assert list(table.columns[:5]) == ["parameters", "loglik", "AIC", "AICc", "BIC"]
    assert table["weight_BIC"].iloc[1] == pytest.approx(1 / (1 + np.exp((fits[1].bic - fits[0].bic) / 2)))
    assert max(map(len, repr(pickle.loads(pickle.dumps(table))).splitlines())) < 60
    more = jm.compare(*fits, names=["a", "<b>"], criteria=["GIC", "cAIC"])
    assert more.loc["a", "GIC"] == pytest.approx(4 * np.sqrt(60) - 2 * fits[0].loglik)
    assert more["cAIC"].tolist() == [fit.caic() for fit in fits]
    assert "<b>" not in more._repr_html_() and "mathjax_ignore" in more._repr_html_()
    with pytest.raises(jm.ModelError, match="Did you mean 'BIC'"):
        jm.compare(*fits, criteria="bic")


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.sort_values("z"),
        lambda d: d.sort_values("z").reset_index(drop=True),
        lambda d: d.sort_values("z").set_axis(np.zeros(len(d))),
        lambda d: d.sort_values("z").assign(x=lambda d: d.x - 3),
        lambda d: d.set_axis(d.index + 100).assign(g=lambda d: "g" + d.g.astype(str)),
        lambda d: d.dropna().reset_index(drop=True),
    ],
)
def test_the_same_rows_are_matched_however_the_frame_was_handled(data, change):
    data = data.assign(x=data.x.mask(data.index == 7))
    smaller, plain, changed = ml(SMALL, data), ml(LARGE, data), ml(LARGE, change(data))
    order = pair_data(smaller, changed).order
    np.testing.assert_array_equal(changed.model.rows.frame["z"].iloc[order], data.dropna()["z"])
    tests = [jm.lrt(smaller, larger, method="bootstrap", n=200) for larger in (plain, changed)]
    assert 0.02 < tests[0].p == tests[1].p < 0.98


def test_other_rows_with_the_same_responses_are_refused(data):
    first, second = data.index[data.y == 1][[0, -1]]
    holed = data.assign(x=data.x.mask(data.index == first), z=data.z.mask(data.index == second))
    subsets = [data.drop(index=row).reset_index(drop=True) for row in (first, second)]
    for pair in [
        (ml(SMALL, holed), ml("y ~ z + (1 | g)", holed)),
        (ml(SMALL, subsets[0]), ml(LARGE, subsets[1])),
        (ml(SMALL, data), ml(LARGE, holed)),
    ]:
        with pytest.raises(jm.ModelError, match="different rows"):
            jm.compare(*pair)


def test_a_transformed_response_is_refused(data):
    with pytest.raises(jm.ModelError, match="different responses"):
        jm.compare(ml(SMALL, data), ml("I(2 * y) ~ x + (1 | g)", data))


@pytest.mark.parametrize("weighted", [False, True])
def test_the_order_of_the_rows_changes_no_comparison_of_reml_fits(data, weighted):
    def reml(formula, rows):
        return jm.lmer(formula, rows, weights=np.exp(rows.z.to_numpy() / 3) if weighted else None)

    smaller, shuffled = reml(SMALL, data), data.sort_values("z").reset_index(drop=True)
    for larger, refitted in [("y ~ x + (x || g)", False), (LARGE, True)]:
        plain, changed = (jm.compare(smaller, reml(larger, rows)) for rows in (data, shuffled))
        np.testing.assert_allclose(changed["loglik"], plain["loglik"], atol=1e-6)
        assert ("refitted by ML" in repr(changed)) == refitted
        test = jm.lrt(smaller, reml(larger, shuffled))
        assert test.statistic == pytest.approx(2 * np.diff(plain["loglik"]).item(), abs=1e-5)


def test_reml_fits_with_different_fixed_effects_are_refitted(data):
    test = jm.lrt(jm.lmer(SMALL, data), jm.lmer(LARGE, data))
    assert test.statistic == pytest.approx(2 * (ml(LARGE, data).loglik - ml(SMALL, data).loglik))
    assert "refitted by ML" in repr(test)
    with pytest.raises(jm.ModelError, match="smaller model first"):
        jm.lrt(ml(LARGE, data), ml(SMALL, data))


def test_a_density_is_not_compared_with_a_probability():
    data = jm.dataset("sleepstudy").assign(slow=lambda frame: (frame["Reaction"] > 300) * 1)
    linear = jm.LMM("slow ~ Days + (1 | Subject)", data)
    for other in (jm.GLMM(linear.formula, data), jm.MREM("slow ~ Days", data, "Subject")):
        for model in (linear, other):
            with pytest.raises(jm.ModelError, match="density"):
                model.comparable_with([linear, other])


@pytest.fixture(scope="module")
def herds():
    rng = np.random.default_rng(2)
    g, x, n = np.repeat(np.arange(8), 6), rng.normal(size=48), rng.integers(2, 9, 48)
    k = rng.binomial(n, special.expit(0.2 * x + rng.normal(size=8)[g]))
    return pd.DataFrame({"g": g, "x": x, "n": n, "k": k, "p": (k / n).round(4), "w": rng.integers(1, 3, 48)})


@pytest.mark.parametrize(("left", "weights"), [("p", "n"), ("cbind(n - k, k)", None), ("I(1 - k / n)", "n")])
def test_binomial_data_are_the_same_however_they_are_written(herds, left, weights):
    """Both models have x, so that no two rows are alike and the bootstrap pairs them in one way only."""
    smaller, larger = (jm.glmer(f"cbind(k, n - k) ~ {fixed} + (1 | g)", herds) for fixed in ("x", "x + w"))
    other = jm.glmer(f"{left} ~ x + w + (1 | g)", herds.sort_values("x").reset_index(drop=True), weights=weights)
    for options in [{}, {"method": "bootstrap", "n": 40}]:
        assert jm.lrt(smaller, other, **options).p == pytest.approx(jm.lrt(smaller, larger, **options).p, rel=1e-4)


def test_other_trials_or_weights_are_refused(herds):
    plain = jm.glmer("cbind(k, n - k) ~ x + (1 | g)", herds)
    with pytest.raises(jm.ModelError, match="different trials"):
        jm.compare(plain, jm.glmer("cbind(k, n) ~ x + (1 | g)", herds))
    with pytest.raises(jm.ModelError, match="different weights"):
        jm.compare(plain, jm.glmer(plain.formula, herds, weights="w"))


def test_weights_of_a_linear_model_count_up_to_a_factor(data):
    weights = np.exp(data.z.to_numpy() / 3)
    weighted = jm.lmer(SMALL, data, weights=weights)
    table = jm.compare(weighted, jm.lmer(SMALL, data.assign(y=data.y * (1 + 1e-15)), weights=3 * weights))
    np.testing.assert_allclose(table["loglik"], weighted.loglik)
    for other in [None, weights[::-1]]:
        with pytest.raises(jm.ModelError, match="different"):
            jm.compare(weighted, jm.lmer(SMALL, data, weights=other))


def test_a_singular_fit_is_marked(data):
    centred = data.assign(y=data.y - data.groupby("g").y.transform("mean"), h=data.y.rank(method="first") // 8)
    table = jm.compare(ml("y ~ 1 + (1 | g)", centred), ml("y ~ 1 + (1 | h)", centred), names=["flat", "steep"])
    assert table["singular"].tolist() == [True, False]
    assert "flat (singular)" in repr(table) and "steep (singular)" not in repr(table)


def test_mediation_models_are_nested_by_their_equations():
    rng = np.random.default_rng(4)
    frame = pd.DataFrame(rng.normal(size=(80, 7)), columns=["x", "m1", "m2", "y", "u", "v", "w"])

    def fit(m, covariates):
        return jm.mediate(frame, "x", m, "y", covariates, method="sobel")

    smaller = fit(["m1", "m2"], ["u"])
    same, swapped = (jm.lrt(smaller, fit(m, ["v", "u"])) for m in (["m1", "m2"], ["m2", "m1"]))
    assert same.df == 3 and swapped.p == pytest.approx(same.p)
    with pytest.raises(jm.ModelError, match="lacks 'u'"):
        jm.lrt(smaller, fit(["m1", "m2"], ["v", "w"]))


def test_categories_are_the_same_in_another_order():
    rng = np.random.default_rng(5)
    frame = pd.DataFrame({"g": np.repeat(np.arange(30), 3), "y": rng.choice(["a", "b", "c"], 90)})
    one, other = (jm.mrem("y ~ 1", frame, "g", family="ordinal", categories=list(c)) for c in ("abc", "bac"))
    assert jm.compare(one, other)["loglik"].tolist() == [one.loglik, other.loglik]
