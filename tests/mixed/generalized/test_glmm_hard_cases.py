"""Optima that are easy to miss, vast counts, and designs or responses that say too little."""

import warnings

import jax
import numpy as np
import pytest
from jax.scipy import stats as jax_stats
from scipy import special

import jaxmix as jm
from jaxmix.distributions.families import find_family
from jaxmix.errors import ConvergenceWarning, DataWarning
from jaxmix.mixed.fitting import optimum
from jaxmix.mixed.fitting.criterion import Criterion

FORMULA = "y ~ x + arm + (1 | g)"


def truth(intercept, **others):
    return {"coef": {"Intercept": intercept, "x": 0.6, "arm[T.b]": 0.5}, "sd": {"g": 0.8}, **others}


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_negative_binomial_never_ends_below_the_models_that_it_contains(design):
    data, formula = design.assign(row=np.arange(180)), FORMULA + " + (1 | row)"
    model = jm.GLMM(formula, data, "negative_binomial", nagq=1)
    settings = [(mean, sd, theta) for mean in (0, 2) for sd, theta in [(1.5, np.inf), (0.6, 3.0), (0.0, 1.0)]]
    responses = np.vstack(
        [model.simulate(truth(mean, sd={"g": 0.6, "row": sd}, theta=theta), 16, seed=3) for mean, sd, theta in settings]
    )
    full = model.fit_many(responses)
    assert full.converged.all()
    for contained in [jm.GLMM(formula, data, "poisson", nagq=1), jm.GLMM(FORMULA, data, "negative_binomial", nagq=1)]:
        assert (full.loglik > contained.fit_many(responses).loglik - 1e-6).all()


@pytest.mark.slow
def test_the_negative_binomials_own_derivatives_are_those_of_autodiff(float64):
    family, y = find_family("nb"), np.array([0.0, 1.0, 3.0, 40.0, 900.0])

    def ours(x):
        return (family.log_density(y, 1.0, x[:5], x[5]) + family.split(y, 1.0, x[5])[1]).sum()

    def plain(x):
        return jax_stats.nbinom.logpmf(y, 1 / x[5], 1 / (1 + x[5] * jax.numpy.exp(x[:5]))).sum()

    x = np.array([0.4, -1.0, 2.0, 3.0, 7.5, 0.2])
    for derivative in (jax.grad, jax.hessian):
        np.testing.assert_allclose(jax.jit(derivative(ours))(x), jax.jit(derivative(plain))(x), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("size", [1e9, 1e12])
@pytest.mark.parametrize(
    ("family", "theta", "crossed"),
    [("poisson", np.inf, False), ("poisson", 20.0, False), ("nb", np.inf, False), ("poisson", np.inf, True)],
)
def test_vast_counts_converge_to_the_errors_of_a_normal_sample(design, size, family, theta, crossed):
    data, formula = design.assign(rater=np.arange(180) % 7), FORMULA + " + (1 | rater)" * crossed
    params = truth(np.log(size), theta=theta, sd={"g": 0.8, **({"rater": 0.3} if crossed else {})})
    model = jm.GLMM(formula, data, family)
    for y in jm.GLMM(formula, data, "nb").simulate(params, 4, seed=1):
        fit = model.fit(y)
        assert fit.converged
        assert fit.se["arm[T.b]"] / fit.params["sd"]["g"] == pytest.approx((2 / 15) ** 0.5, rel=0.03)


def test_vast_trials_give_the_likelihood_of_the_groups_own_logits(design):
    trials, model = 1e12, jm.GLMM("y ~ 1 + (1 | g)", design.assign(n=1e12), weights="n")
    y = model.simulate({"coef": {"Intercept": -1.0}, "sd": {"g": 0.8}}, seed=2)[0].reshape(30, 6)
    fit, p = model.fit(y.ravel()), y.mean(1, keepdims=True)
    logits, variance = special.logit(p), p * (1 - p) * trials
    within = -((trials * (y - p)) ** 2 / variance + np.log(2 * np.pi * variance)).sum() / 2
    between = -(1 + np.log(logits.var()) + np.log(6 * variance)).sum() / 2
    assert fit.converged
    assert fit.loglik == pytest.approx(within + between, abs=1e-3)
    assert fit.params["sd"]["g"] == pytest.approx(logits.std(), rel=1e-5)


@pytest.mark.slow
def test_a_constant_response_with_a_maximum_is_fitted(design):
    fit = jm.glmer("y ~ 1 + offset(log(exposure)) + (1 | g)", design.assign(y=1), "poisson")
    assert fit.coef["Intercept"] == pytest.approx(-np.log(design["exposure"].mean()), abs=1e-6)
    halves = jm.glmer("y ~ 1 + (1 | g)", design.assign(y=0.5, n=4), weights="n")
    assert (halves.coef["Intercept"], halves.singular) == (pytest.approx(0, abs=1e-6), True)
    assert fit.model.fit_many([np.zeros(180), np.ones(180)]).converged.tolist() == [False, True]


def test_a_wild_simulated_dataset_is_a_failed_refit(design):
    model = jm.GLMM("y ~ 1 + offset(log(exposure)) + (1 | g)", design, "poisson")
    responses = model.simulate({"coef": {"Intercept": -5.0}, "sd": {"g": 18.0}}, 20, seed=1)
    wild = responses.max(1) > 1e15
    assert 0 < wild.sum() < 20
    assert not model.fit_many(responses).converged[wild].any()
    with pytest.raises(jm.ModelError, match="log scale"):
        model.simulate({"coef": {"Intercept": 120.0}, "sd": {"g": 1.0}})


def test_separation_names_its_cells_or_rows(counts):
    data = counts.assign(wave=np.array(["early", "mid", "late"])[np.arange(180) % 3])
    empty = (data["wave"] == "mid") & (data["arm"] == "b") | (data["wave"] == "early") & (data["arm"] == "a")
    cells = "where arm is 'a' and wave is 'early', and where arm is 'b' and wave is 'mid', so"
    with pytest.raises(jm.DataError, match=cells):
        jm.glmer("y ~ arm * wave + (1 | g)", data.assign(y=data["y"] * ~empty), "poisson")
    with pytest.raises(jm.DataError, match="in every row"):
        jm.glmer(FORMULA, data.assign(y=data["x"] > 0))


@pytest.mark.parametrize(
    ("formula", "lean", "cause"),
    [
        ("y ~ x + arm + (1 | g) + (1 | twin)", FORMULA, "'g' has the same groups"),
        ("y ~ x + arm + (1 | g) + (1 | arm)", FORMULA, "already give each level its own"),
    ],
)
def test_a_variance_that_adds_nothing_is_held_at_zero(binary, formula, lean, cause):
    with pytest.warns(DataWarning, match=cause):
        fit = jm.glmer(formula, binary.assign(twin=binary["g"] + 100), nagq=1)
    expected = jm.glmer(lean, binary, nagq=1)
    assert (fit.converged, sorted(fit.params["sd"].values())[0]) == (True, 0)
    assert any(cause in note for note in fit.notes)
    np.testing.assert_allclose([fit.coef, fit.se], [expected.coef, expected.se], atol=1e-4)


def test_binary_pairs_cannot_show_two_correlated_effects_but_counts_can(binary):
    data = binary.assign(pair=np.arange(180) // 2, later=np.arange(180) % 2)
    with pytest.raises(jm.DataError, match="more binary responses than its 2 correlated effects"):
        jm.GLMM("y ~ later + (later | pair)", data)
    assert not jm.GLMM("y ~ later + (later | pair)", data, "poisson").notes
    with pytest.warns(DataWarning, match="already give each level of 'arm' its own 'Intercept'"):
        jm.GLMM("y ~ arm + (x | arm)", data)


@pytest.mark.parametrize("factor", [0.0, -1.0])
def test_a_parameter_without_positive_curvature_is_not_taken_as_known(logistic, monkeypatch, factor):
    probe = Criterion.probe

    def flatten(self, *arguments):
        values, gradients = map(np.array, probe(self, *arguments))
        gradients[1] = gradients[0] + factor * (gradients[1] - gradients[0])
        return values, gradients

    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        patch.setattr(Criterion, "probe", flatten)
        fit = logistic.model.fit()
    assert not fit.local.vcov[0, 0] < 1e4 * logistic.local.vcov[0, 0]
    if factor < 0:
        predicted = fit.predict(interval="confidence")
        assert (fit.converged, fit.se.isna().all(), predicted["se"].isna().all()) == (False, True, True)
        np.testing.assert_allclose(predicted["estimate"], logistic.fitted, atol=1e-3)
        np.testing.assert_allclose(fit.confint("profile", "x"), logistic.confint("profile", "x"), atol=1e-3)


def test_lbfgs_goes_on_where_a_wrong_first_curvature_stalls_bfgs(logistic, monkeypatch):
    model, begin = logistic.model.with_nagq(1), optimum.begin_descent
    y = model.simulate(truth(-2.0, sd={"g": 4.0}), seed=1)[0]
    expected = model.fit(y)
    monkeypatch.setattr(optimum, "begin_descent", lambda x, inverse, aux: begin(x, 1e-12 * inverse, aux))
    fit = model.fit(y)
    assert (fit.converged, fit.loglik) == (True, pytest.approx(expected.loglik, abs=1e-6))
    np.testing.assert_allclose([fit.coef, fit.se], [expected.coef, expected.se], rtol=1e-3)
    monkeypatch.setattr(optimum.Search, "second_try", lambda self, best, *_: best)
    with pytest.warns(ConvergenceWarning):
        assert model.fit(y).loglik < expected.loglik - 1e-3


def test_a_dispersion_that_only_a_few_vast_counts_show_is_not_taken_for_zero(design):
    responses = jm.GLMM(FORMULA, design, "nb").simulate(truth(-8.0, sd={"g": 10.0}, theta=np.inf), 64, seed=1)
    full, poisson = (jm.GLMM(FORMULA, design, family, nagq=1).fit_many(responses) for family in ("nb", "poisson"))
    assert (full.converged == poisson.converged).all()
    assert ((full.loglik > poisson.loglik + 0.005) & (full.theta > 1e6)).any()
