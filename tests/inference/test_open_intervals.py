"""Intervals on a boundary, and where the data give no end."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.data.separation import separating_directions, signed_rows
from jaxmix.inference.bootstrap import lower_percentile
from jaxmix.inference.estimands import Estimands
from jaxmix.inference.profile import profile_intervals

FUNCTIONS = {
    "variance": lambda p: p["sd[Batch]"] ** 2,
    "share": lambda p: p["sd[Batch]"] ** 2 / (p["sd[Batch]"] ** 2 + p["sigma"] ** 2 / 5),
    "total": lambda p: p["sd[Batch]"] ** 2 + p["sigma"] ** 2,
    "residual": lambda p: p["sigma"] ** 2,
}


@pytest.fixture(scope="module")
def singular():
    return jm.lmer("Yield ~ 1 + (1 | Batch)", jm.dataset("dyestuff2"))


def test_a_function_of_a_parameter_on_its_boundary_has_no_wald_interval(singular):
    table = singular.confint("wald", FUNCTIONS)
    assert table["upper"].isna().tolist() == table["se"].isna().tolist() == [True, True, True, False]
    assert table.loc["residual", "se"] == pytest.approx(singular.sigma**2 * np.sqrt(2 / 29))


def test_a_wald_interval_stays_in_the_range_of_its_function():
    fit = jm.lmer("Yield ~ 1 + (1 | Batch)", jm.dataset("dyestuff"))
    table = fit.confint("wald", {**FUNCTIONS, "excess": lambda p: p["sd[Batch]"] ** 2 - 100})
    reach = stats.norm.ppf(0.975) * table["se"]
    np.testing.assert_allclose(table["lower"], np.maximum(table["estimate"] - reach, [0, 0, 0, 0, -np.inf]))
    assert table.loc["variance", "lower"] == 0 and table.loc["share", "upper"] == 1 and table.loc["excess", "lower"] < 0


def test_a_perfect_correlation_gives_its_covariance_no_standard_error():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(12), 6)
    x = np.tile(np.arange(6.0), 12)
    noise = rng.normal(size=72)
    noise -= pd.Series(noise * (x - 2.5)).groupby(g).transform("sum") / 17.5 * (x - 2.5)
    fit = jm.lmer("y ~ x + (x | g)", pd.DataFrame({"g": g, "x": x, "y": rng.normal(size=12)[g] * (1 + x) + noise}))
    assert fit.singular and fit.variance_components()["se"].isna().tolist() == [False, False, True, False]


def test_the_profile_of_a_function_reaches_corners_and_poles(singular):
    upper = singular.confint(parameters="sd[Batch]")["upper"].item()
    functions = {
        "variance": FUNCTIONS["variance"],
        "log": lambda p: np.log(p["sd[Batch]"]),
        "precision": lambda p: p["sd[Batch]"] ** -2,
    }
    expected = [[0, upper**2], [-np.inf, np.log(upper)], [upper**-2, np.inf]]
    np.testing.assert_allclose(singular.confint("profile", functions)[["lower", "upper"]], expected, rtol=1e-4)
    centred = singular.model.fit(singular.response - 5.5)
    assert centred.confint("profile", {"f": lambda p: 1 / p["Intercept"]}).iloc[0, 1:].tolist() == [-np.inf, np.inf]
    with pytest.warns(jm.ConvergenceWarning, match="did not reach an end"):
        table = singular.confint(
            "profile", {"pole": lambda p: 1 / (p["Intercept"] - 5.5), "flat": lambda p: 0 * p["sigma"]}
        )
    assert not np.isfinite(table[["lower", "upper"]]).any(axis=None)


def test_a_profile_that_levels_off_below_the_cutoff_has_no_end():
    class Region:
        """The deviance is z² below zero, and rises only to one above it."""

        def limits(self, coefficients):
            return np.array([1000.0])

        def evaluate(self, points, coefficients):
            z = points[0]
            rise, slope = (z**2, 2 * z) if z < 0 else (z**2 / (1 + z**2), 2 * z / (1 + z**2) ** 2)
            return Estimands(["b"], points, {}), rise[0], slope

    table = profile_intervals(Estimands(["b"], np.zeros((1, 1)), {}), {"b": "b"}, Region(), 0.95)
    assert table.loc["b"].tolist() == pytest.approx([0, stats.norm.ppf(0.025), np.inf])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_the_bootstrap_counts_refits_whose_slope_is_infinite(family):
    rng, g = np.random.default_rng(2), np.repeat(np.arange(15), 8)
    data = pd.DataFrame({"g": g, "x": np.tile([0, 1], 60), "y": rng.binomial(1, 0.5, 120)})
    data.loc[data.x == 1, "y"] = np.eye(60, dtype=int)[7]
    fit = jm.glmer("y ~ x + (1 | g)", data, family)
    table = fit.confint("bootstrap", {"x": "x", "Intercept": "Intercept", "ratio": lambda p: np.exp(p["x"])}, n=100)
    responses = fit.simulate(100)
    empty = responses[:, data.x == 1].sum(1) == 0
    slopes = np.where(empty, -1e9, fit.model.fit_many(responses).coef[:, 1])
    assert table.loc["x"].tolist()[1:] == pytest.approx([-np.inf, np.quantile(slopes, 0.975)])
    assert table.loc["ratio", "lower"] == 0 and np.isfinite(table.loc["Intercept"]).all()
    assert f"In {empty.sum()} refits the data are separated" in repr(table) and "of which 0 failed" in repr(table)


def test_separating_directions_span_the_signs_that_are_open():
    x = np.column_stack([np.ones(4), np.eye(4)[:, 1:]])
    # The first level has no success, the second no failure, and the third and fourth have both.
    signs = np.sign(separating_directions(signed_rows(x, [0, 1, 1, 1], [1, 0, 1, 1])))
    assert (signs == [-1, 1, 1, 1]).all()
    # Without a success in the first two levels, their difference can go either way.
    signs = np.sign(separating_directions(signed_rows(x, [0, 0, 1, 1], [1, 1, 1, 1])))
    assert (signs[:, 0] == -1).all() and {-1, 1} <= set(signs[:, 1])
    assert not len(separating_directions(signed_rows(x, np.ones(4), np.ones(4))))


def test_percentiles_allow_infinities():
    values = np.random.default_rng(0).normal(size=41)
    assert lower_percentile(values, 0.06) == pytest.approx(np.quantile(values, 0.06))
    assert lower_percentile(np.array([-np.inf, 1, 2]), 0.4) == -np.inf
    assert lower_percentile(np.array([1, np.inf, np.inf]), 0.4) == 1


def test_an_interval_of_no_width_is_blank(singular):
    # The estimate is zero whenever F(5, 24) < 1, which has the chance 0.56.
    table = singular.confint("bootstrap", "sd[Batch]", level=0.01, n=2000)
    assert table.iloc[0].isna().tolist() == [False, True, True]


@pytest.mark.slow
def test_a_slope_on_an_arm_leaves_only_each_arms_variance_to_estimate(plots):
    data = plots.assign(treated=plots.g % 2, control=1 - plots.g % 2)
    by_arm = "treated + (0 + control | g) + (0 + treated | g)"
    with pytest.warns(jm.DataWarning, match="'Intercept', 'treated' do not vary enough within the levels of 'g'"):
        linear = jm.lmer("y ~ treated + (treated | g)", data)
        counts = jm.glmer("count ~ treated + (treated | g)", data, "poisson", nagq=1)
    errors = linear.variance_components()["se"]
    assert errors.isna().tolist() == [False, True, True, False]
    assert errors.iloc[0] == pytest.approx(jm.lmer(f"y ~ {by_arm}", data).variance_components()["se"].iloc[0], rel=1e-3)
    assert linear.confint("wald")["lower"].isna().tolist() == [False, False, False, True, True, False]

    identified, arms = jm.glmer(f"count ~ {by_arm}", data, "poisson", nagq=1), data.drop_duplicates("treated")
    means = [fit.predict(arms, average=True, interval="confidence") for fit in (counts, identified)]
    np.testing.assert_allclose(*means, rtol=2e-3)
    deviations = np.sqrt(np.diagonal(identified.varcorr["g"]))
    lower, upper = counts.confint("profile", "sd[treated|g]").iloc[0, 1:]
    assert lower <= abs(deviations[0] - deviations[1]) < deviations.sum() < upper
