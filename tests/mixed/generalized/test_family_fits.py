"""Fitting with zeros, dispersions, cutpoints and shapes, against dense formulas, plain integrals and simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import jaxmix as jm
from jaxmix.errors import DataError, FormulaError, ModelError
from jaxmix.mixed.generalized.values import write_params

GROUP, PLACE = np.divmod(np.arange(240), 8)
ROWS = pd.DataFrame({"g": GROUP, "x": np.linspace(-1, 1, 8)[PLACE], "arm": np.array(["a", "b"])[GROUP % 2]})
X, B = ROWS["x"].to_numpy(), (ROWS["arm"] == "b").to_numpy()
MEAN = {"coef": {"Intercept": 1.0, "x": 0.5}, "sd": {"g": 0.6}}
RATINGS = {"coef": {"x": 1.0, "arm[T.b]": 0.7}, "sd": {"g": 1.0}, "cutpoints": [-1.0, 0.3, 1.5]}


def integrated(log_density, sd):
    """The log-likelihood of random intercepts by a fine grid. `log_density` maps effects (points, 1) to the rows'."""
    u = np.linspace(-8, 8, 4001)
    by_group = log_density(sd * u[:, None]).reshape(len(u), 30, 8).sum(2) + stats.norm.logpdf(u)[:, None]
    return (special.logsumexp(by_group, axis=0) + np.log(u[1] - u[0])).sum()


def inflated_poisson(y, eta, zero):
    counts = stats.poisson.logpmf(y, np.exp(eta))
    return np.where(y == 0, np.logaddexp(zero, counts), counts) - np.logaddexp(0, zero)


@pytest.fixture(scope="module")
def inflated():
    return jm.GLMM("y ~ x + (1 | g)", ROWS, "poisson", zero="~ 1")


@pytest.fixture(scope="module")
def ordinal():
    return jm.GLMM("y ~ x + arm + (1 | g)", ROWS, "ordinal", categories=[1, 2, 3, 4])


@pytest.mark.slow
def test_zero_inflation_reaches_the_maximum_of_the_plain_integral(inflated):
    y = inflated.simulate({**MEAN, "sd": {"g": 1.5}, "zero_coef": {"Intercept": 0.3}}, seed=1)[0]
    fit = inflated.fit(y)

    def loglik(p):
        return integrated(lambda b: inflated_poisson(y, p[0] + p[1] * X + b, p[2]), p[3])

    best = np.array([*fit.coef, *fit.zero_coef, fit.params["sd"]["g"]])
    assert fit.loglik == pytest.approx(loglik(best), abs=2e-4)
    assert abs(optimize.approx_fprime(best, loglik, 1e-6)[:3] * [*fit.se, *fit.zero_se]).max() < 5e-3


def test_a_zero_probability_that_runs_to_zero_is_a_singular_fit(inflated):
    y = np.maximum(inflated.simulate({**MEAN, "zero_coef": {"Intercept": -np.inf}}, seed=2)[0], np.arange(240) > 1)
    y[:2] = 0
    fit = inflated.fit(y)
    assert (fit.converged, fit.singular, fit.boundaries, fit.npar) == (True, True, {"zero"}, 4)
    assert fit.zero_coef["Intercept"] == -np.inf and fit.zero_se.isna().all()
    plain = integrated(lambda b: stats.poisson.logpmf(y, np.exp(fit.fixed_part + b)), fit.params["sd"]["g"])
    assert fit.loglik == pytest.approx(plain, abs=2e-4)

    lower, upper = fit.confint("profile", "zero[Intercept]").iloc[0][["lower", "upper"]]
    at_upper = optimize.minimize(
        lambda p: -integrated(lambda b: inflated_poisson(y, p[0] + p[1] * X + b, upper), p[2]),
        [*fit.coef, fit.params["sd"]["g"]],
        tol=1e-2,
    )
    assert lower == -np.inf and 2 * (fit.loglik + at_upper.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=5e-3)


@pytest.mark.slow
def test_random_effects_in_two_predictors_give_the_dense_laplace_value():
    data = ROWS.assign(item=PLACE)
    model = jm.GLMM("y ~ x + (1 | g)", data, "poisson", nagq=1, zero="~ x + (1 | item) + (1 | g)")
    params = {**MEAN, "zero_coef": {"Intercept": -0.5, "x": 0.4}, "zero_sd": {"item": 0.5, "g": 1.1}}
    y = model.simulate(params, seed=3)[0]
    groups, items = np.eye(30)[GROUP], np.eye(8)[PLACE]
    a, c = np.hstack([0.6 * groups, 0 * groups, 0 * items]), np.hstack([0 * groups, 1.1 * groups, 0.5 * items])

    def rows(u, in_mean=0.0, in_zero=0.0):
        return inflated_poisson(y, 1 + 0.5 * X + a @ u + in_mean, -0.5 + 0.4 * X + c @ u + in_zero)

    def gradient(u, h=1e-4):
        return u - (a.T @ (rows(u, h) - rows(u, -h)) + c.T @ (rows(u, 0, h) - rows(u, 0, -h))) / (2 * h)

    mode = optimize.minimize(lambda u: u @ u / 2 - rows(u).sum(), np.zeros(68), jac=gradient, tol=1e-7).x
    hessian = np.array([gradient(mode + step) - gradient(mode - step) for step in 1e-3 * np.eye(68)]) / 2e-3
    expected = rows(mode).sum() - mode @ mode / 2 - np.linalg.slogdet(hessian)[1] / 2
    assert model.rebuilt(data=data.assign(y=y)).loglik(params) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_groups_with_several_modes_are_integrated_in_any_units():
    model = jm.GLMM("y ~ x + (1 | g)", ROWS, "student_t")
    y = model.simulate({**MEAN, "sd": {"g": 3.0}, "phi": 0.5, "shape": {"df": 3.0}}, seed=4)[0]
    y[:8:2] += 7
    fit = model.fit(y)
    df, scale = fit.shape["df"], np.exp(fit.dispersion_coef["Intercept"])
    exact = integrated(lambda b: stats.t.logpdf(y, df, fit.fixed_part + b, scale), fit.params["sd"]["g"])
    assert fit.converged and fit.loglik == pytest.approx(exact, abs=1e-3)
    for unit in (1e-7, 1e7):
        other = model.fit(unit * (y + 100))
        assert other.loglik + 240 * np.log(unit) == pytest.approx(fit.loglik, abs=1e-3)
        np.testing.assert_allclose([other.coef["x"] / unit, *other.shape], [fit.coef["x"], df], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("phi", "power"), [(1.5, 1.1), (25.0, 1.6)])
def test_tweedies_fit_is_the_same_in_any_units(phi, power):
    model = jm.GLMM("y ~ x + (1 | g)", ROWS, "tweedie", nagq=1)
    y = model.simulate({**MEAN, "phi": phi, "shape": {"power": power}}, seed=4)[0]
    found = [[*fit.se, *fit.shape, *fit.shape_se] for fit in (model.fit(unit * y) for unit in (1, 1e-9, 1e-6, 1e6))]
    np.testing.assert_allclose(found[1:], 3 * found[:1], rtol=0.01)


@pytest.mark.slow
def test_an_ordinal_fit_is_the_maximum_of_the_plain_integral(ordinal):
    y = ordinal.simulate(RATINGS, seed=5)[0]
    fit, category = ordinal.fit(y), y.astype(int)

    def loglik(p):
        ends, eta = np.array([-np.inf, *p[2:5], np.inf]), p[0] * X + p[1] * B
        upper, lower = ends[category] - eta, ends[category - 1] - eta
        return integrated(lambda b: np.log(special.expit(upper - b) - special.expit(lower - b)), p[5])

    best, steps = np.array([*fit.coef, *fit.cutpoints, fit.params["sd"]["g"]]), 1e-3 * np.eye(6)
    assert fit.loglik == pytest.approx(loglik(best), abs=1e-4)
    ahead = np.array([loglik(best + step) for step in steps])
    both = np.array([[loglik(best + one + other) for other in steps] for one in steps])
    vcov = np.linalg.inv((ahead[:, None] + ahead - both - loglik(best)) / 1e-6)
    np.testing.assert_allclose([*fit.se, *fit.cutpoints_se], np.sqrt(np.diagonal(vcov))[:5], rtol=0.01)


def test_ratings_that_a_term_keeps_apart_are_separated(ordinal):
    with pytest.raises(DataError, match="separated: the term 'arm'"):
        ordinal.fit(np.where(B, 2 + PLACE % 3, 1 + PLACE % 2))
    with pytest.raises(DataError, match="separated by 'g'"):
        ordinal.fit(1 + GROUP // 2 % 4)


@pytest.mark.slow
def test_an_ordinal_batch_covers_its_truth_and_equals_its_single_fits(ordinal):
    responses = ordinal.simulate(RATINGS, 256, seed=6)
    responses[1, responses[1] == 2] = 3
    batch, truth = ordinal.fit_many(responses), ordinal.true_values(RATINGS)
    assert np.flatnonzero(~batch.converged).tolist() == [1] and "categories" in batch.reason[1]
    for name, se in batch.parameter_se.items():
        assert 0.9 < (abs(batch.parameters[name] - truth[name]) < 1.96 * se).mean() < 0.99
    fit = ordinal.fit(responses[0])
    errors = [*batch.se[0], *(own[0] for own in batch.parameter_se.values())]
    np.testing.assert_allclose([batch.loglik[0], *errors], [fit.loglik, *fit.se, *fit.cutpoints_se], rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "params"),
    [
        ({"family": "ordinal", "categories": [1, 2, 3]}, {"coef": {"x": 0.5}, "cutpoints": {"1|2": -1.0, "2|3": 0.4}}),
        ({"family": "nb", "zero": "~ 1"}, {"theta": np.inf, "zero_coef": {"Intercept": -np.inf}}),
        (
            {"family": "tweedie", "zero": "~ x + (1 | arm:g) + (1 | x)", "dispersion": "~ arm"},
            {
                "zero_coef": {"Intercept": -1.0, "x": 0.3},
                "zero_sd": {"arm:g": 0.7, "x": 0.2},
                "dispersion_coef": {"Intercept": 0.2, "arm[T.b]": -0.4},
                "shape": {"power": 1.3},
            },
        ),
    ],
)
def test_params_survive_the_coordinates_of_the_search(arguments, params):
    model, params = jm.GLMM("y ~ x + (1 | g)", ROWS.assign(x=X + 2000), **arguments), {**MEAN, **params}
    conversion = model.estimator.conversion
    values = conversion.values(*(own[None] for own in conversion.parameters(model._read(params))))
    back = write_params(model.family, model.design, type(values)(*(own[0] for own in values)))
    assert back.keys() == params.keys()
    for key, stated in params.items():
        assert back[key] == pytest.approx(stated, rel=1e-7)


def test_each_part_is_drawn_from_its_own_formula():
    model = jm.GLMM("y ~ x + (1 | g)", ROWS, "lognormal", zero="~ arm + offset(x)", dispersion="~ x")
    parts = {"zero_coef": {"Intercept": -1.0, "arm[T.b]": 1.0}, "dispersion_coef": {"Intercept": -1.0, "x": 0.5}}
    own = np.broadcast_to(-X, (2000, 240))
    y = model.simulate({**MEAN, **parts, "sd": {"g": 0.0}}, 2000, covariates={"x": own})
    np.testing.assert_allclose((y == 0).mean(0), special.expit(-1 + B - X), atol=0.05)
    logarithms = np.log(np.where(y > 0, y, np.nan))
    np.testing.assert_allclose(np.nanstd(logarithms, axis=0), np.exp(-1 - 0.5 * X), rtol=0.12)


def test_a_hurdle_needs_amounts_at_every_level_of_its_mean():
    with pytest.raises(DataError, match=r"above zero cannot estimate 'arm\[T.b\]' in the mean"):
        jm.glmer("y ~ arm + (1 | g)", ROWS.assign(y=~B * PLACE), "gamma", zero="~ 1")


@pytest.mark.parametrize(
    ("formula", "arguments", "error", "message"),
    [
        ("y ~ x", {"family": "poisson", "dispersion": "~ x"}, ModelError, "has no dispersion"),
        ("y ~ x", {"family": "gamma", "dispersion": "~ (1 | g)"}, FormulaError, "fixed terms alone"),
        ("y ~ x", {"family": "poisson", "zero": "~ y"}, ModelError, "cannot depend on the response"),
        ("y ~ x", {"family": "poisson", "zero": True}, FormulaError, "is a formula such as"),
        ("y ~ 0 + arm", {"family": "ordinal"}, FormulaError, "take the place of the intercept"),
    ],
)
def test_formulas_that_mean_nothing_are_refused(formula, arguments, error, message):
    with pytest.raises(error, match=message):
        jm.GLMM(formula, ROWS.assign(y=PLACE), **arguments)
