"""Designs and responses on which a linear mixed model's likelihood is flat, unbounded, ill-scaled or has two peaks."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxmix as jm

RNG = np.random.default_rng(1)
ROWS = np.arange(96)
BALANCED = pd.DataFrame({"a": ROWS // 12, "b": ROWS // 4 % 3, "c": ROWS % 4, "t": ROWS % 12.0})
BALANCED = BALANCED.assign(x=RNG.normal(size=96), e=RNG.normal(size=96))
BALANCED = BALANCED.assign(
    u=RNG.normal(size=8)[BALANCED["a"]], slope=RNG.normal(size=8)[BALANCED["a"]], v=RNG.normal(size=4)[BALANCED["c"]]
)
BALANCED = BALANCED.assign(y=BALANCED.eval("u + v + e"))
UNEVEN = BALANCED.sample(80, random_state=0).sort_index()
CROSSED = "y ~ x + (1 | a) + (1 | c)"


def restricted_loglik(y, x, z):
    """The profiled REML log-likelihood for V = σ²(I + zz'), by a QR decomposition, which forms no squares."""
    effects, df = z.shape[1], len(y) - x.shape[1]
    stacked = np.vstack([np.column_stack([z, x, y]), np.eye(effects, effects + x.shape[1] + 1)])
    pivots = np.abs(np.diagonal(np.linalg.qr(stacked, mode="r")))
    return -np.log(pivots[:-1]).sum() - df / 2 * (1 + np.log(2 * np.pi * pivots[-1] ** 2 / df))


def dummies(labels):
    return pd.get_dummies(labels).to_numpy(float)


@pytest.mark.parametrize(
    ("formula", "response"),
    [("y ~ x + (1 | a)", "u"), ("y ~ x + (1 | a)", "u + 2 * x"), (CROSSED, "v"), (CROSSED, "u + v + x")],
)
def test_a_response_that_the_effects_fit_exactly_is_refused_and_flagged(formula, response):
    model, exact = jm.LMM(formula, UNEVEN), UNEVEN.eval(response).to_numpy()
    with pytest.raises(jm.DataError, match="exactly"):
        model.fit(exact)
    batch = model.fit_many([exact, exact + 1e-4 * UNEVEN["e"]])
    assert batch.converged.tolist() == [False, True] and np.isnan(batch.loglik[0]) and not batch.singular[0]


@pytest.mark.parametrize(("origin", "unit"), [(2000, 1), (1.7e9, 4e5)])
@pytest.mark.parametrize("spread", [0.1, 1.0, 10.0])
def test_an_uncorrelated_slope_in_calendar_time_finds_the_higher_peak(origin, unit, spread):
    data = UNEVEN.assign(y=UNEVEN.eval("u + e") + spread * UNEVEN["slope"] * UNEVEN["t"], t=origin + unit * UNEVEN["t"])
    x, groups = np.column_stack([np.ones(80), data["t"]]), dummies(data["a"])

    def loss(sd):
        return -restricted_loglik(data["y"], x, np.hstack([sd[0] * groups, sd[1] * groups * x[:, 1:] / origin]))

    starts = [(1, 0.01), (0.01, 1), (1e4, 1e4)]
    peaks = [optimize.minimize(loss, start, method="Nelder-Mead", options={"fatol": 1e-8}).fun for start in starts]
    fit = jm.lmer("y ~ t + (t || a)", data)
    assert fit.loglik == pytest.approx(-min(peaks), abs=1e-6) and fit.singular == (spread < 1)


@pytest.mark.slow
def test_a_slope_in_age_is_found_although_ages_differ_far_more_between_people():
    age = 50 + 15 * UNEVEN["u"].to_numpy() + UNEVEN["t"].to_numpy() / 12
    model, rng = jm.LMM("y ~ age + (age | a)", UNEVEN.assign(age=age)), np.random.default_rng(0)
    Y = rng.normal(size=(40, 8))[:, UNEVEN["a"]] * UNEVEN["t"].to_numpy() * 3 + rng.normal(size=(40, 80))
    assert model.fit_many(Y).sigma.max() < 1.5


def test_a_huge_inner_variance_does_not_hide_an_outer_slope():
    cells = UNEVEN["a"] * 3 + UNEVEN["b"]
    data = UNEVEN.assign(y=1e3 * np.random.default_rng(0).normal(size=24)[cells] + UNEVEN.eval("slope * x + e"))
    fit = jm.lmer("y ~ x + (1 | a:b) + (0 + x | a)", data)
    sd, x = fit.params["sd"], np.column_stack([np.ones(80), data["x"]])
    z = np.hstack([sd["a:b"] * dummies(cells), sd["a"] * dummies(data["a"]) * x[:, 1:]]) / fit.sigma
    assert not fit.singular and fit.loglik == pytest.approx(restricted_loglik(data["y"], x, z), abs=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_a_covariate_costs_no_digits_under_a_huge_group_variance(seed):
    data = UNEVEN.assign(y=UNEVEN.eval("1e5 * u + x") + np.random.default_rng(seed).normal(size=80))
    fit = jm.lmer("y ~ x + (1 | a)", data)
    x, z = np.column_stack([np.ones(80), data["x"]]), fit.params["sd"]["a"] / fit.sigma * dummies(data["a"])
    assert fit.loglik == pytest.approx(restricted_loglik(data["y"], x, z), abs=1e-6)


@pytest.mark.parametrize("data", [BALANCED, UNEVEN])
@pytest.mark.parametrize(
    ("plain", "term", "message"),
    [("y ~ C(twin) + (1 | c)", "(1 | twin)", "fixed effects already"), ("y ~ (1 | a)", "(1 | twin)", "same groups")],
)
def test_a_term_that_adds_nothing_is_held_at_zero_and_named(data, plain, term, message):
    data = data.assign(twin=7 - data["a"])
    with pytest.warns(jm.DataWarning, match=message):
        fit = jm.lmer(f"{plain} + {term}", data)
    assert fit.varcorr["twin"].iloc[0, 0] == 0 and "cannot be estimated" in fit.notes[0]
    pd.testing.assert_frame_equal(fit.table(), jm.lmer(plain, data).table(), rtol=1e-3)


def test_variances_that_trade_off_are_named_and_two_visits_are_not():
    pairs = pd.DataFrame({"g": ROWS // 2, "t": ROWS % 2.0})
    with pytest.warns(jm.DataWarning, match="stand in for the residual"):
        jm.LMM("y ~ t + (t || g)", pairs.assign(t=2 * pairs["t"] - 1))
    with pytest.warns(jm.DataWarning, match="its own 'Intercept'"):
        jm.LMM("y ~ C(a) + x + (x | a)", UNEVEN)
    rng = np.random.default_rng(0)
    y = rng.normal(size=48)[pairs["g"]] + rng.normal(size=96) * (1 + pairs["t"])
    fit, cov = jm.lmer("y ~ t + (t || g)", pairs.assign(y=y)), np.cov(y[::2], y[1::2])
    expected = [cov[0, 1], cov[1, 1] - cov[0, 0], cov[0, 0] - cov[0, 1]]
    assert [*np.diagonal(fit.varcorr["g"]), fit.sigma**2] == pytest.approx(expected, rel=1e-3)


def test_no_fixed_effects_and_the_round_trip_of_a_singular_fit():
    fit = jm.lmer("y ~ 0 + (1 | a)", UNEVEN)
    z = fit.params["sd"]["a"] / fit.sigma * dummies(UNEVEN["a"])
    assert fit.loglik == pytest.approx(restricted_loglik(UNEVEN["y"], np.empty((80, 0)), z), abs=1e-8)
    fit = jm.lmer("y ~ x + (x | a)", UNEVEN.assign(y=UNEVEN.eval("u * (1 + x) + e")), reml=False)
    assert fit.singular and fit.model.loglik(fit.params) == pytest.approx(fit.loglik, abs=1e-5)


def test_a_gap_in_a_covariate_drops_its_row():
    model = jm.LMM("y ~ x + (1 | a)", UNEVEN, weights=np.ones(80))
    Y, X, observed = np.tile(UNEVEN["y"], (3, 1)), np.tile(UNEVEN["x"], (3, 1)), np.ones((3, 80), bool)
    X[1:, 0], observed[2, 0] = np.nan, False
    batch = model.fit_many(Y, covariates={"x": X}, observed=observed)
    assert batch.converged.tolist() == [True, True, True] and batch.nobs.tolist() == [80, 79, 79]
    assert batch.loglik[1] == batch.loglik[2] == pytest.approx(jm.lmer(model.formula, UNEVEN.iloc[1:]).loglik, abs=1e-7)
    with pytest.raises(jm.DataError, match="but not 'a'"):
        model.fit_many(Y, covariates={"a": X})


def test_only_the_columns_in_use_are_read_and_the_response_may_be_composed_otherwise():
    expected = jm.lmer("y ~ x + (1 | a)", UNEVEN).loglik
    assert jm.lmer("y ~ x + (1 | a)", {**UNEVEN, "notes": ["short"]}).loglik == expected
    decomposed = UNEVEN.rename(columns={"y": unicodedata.normalize("NFD", "durée")})
    assert jm.lmer("durée ~ x + (1 | a)", decomposed).loglik == expected


@pytest.mark.parametrize(
    ("formula", "weights", "message"),
    [
        ("y ~ (x | a) + (x || a)", None, "twice"),
        ("y ~ (1 | `a:c`) + (1 | a:c)", None, "name of an interaction"),
        ("y ~ (1 | a)", (UNEVEN["t"] + 1).iloc[::-1], "in another order"),
        ("y ~ (1 | a)", np.r_[1, -2, np.ones(78)], f"file line {UNEVEN.index[1]} has -2"),
    ],
)
def test_ambiguous_input_is_refused(formula, weights, message):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.LMM(formula, UNEVEN.assign(**{"a:c": UNEVEN["b"]}).rename_axis("file line"), weights=weights)


def test_a_response_with_the_row_labels_in_another_order_is_refused():
    data = jm.dataset("sleepstudy")
    model, reversed_rows = jm.LMM("Reaction ~ Days + (1 | Subject)", data), data.iloc[::-1]
    with pytest.raises(jm.DataError, match="another order"):
        model.fit(reversed_rows["Reaction"])
    with pytest.raises(jm.DataError, match="another order"):
        model.fit().table(cluster=reversed_rows["Subject"])
    assert model.fit(data["Reaction"]).loglik == model.fit().loglik
