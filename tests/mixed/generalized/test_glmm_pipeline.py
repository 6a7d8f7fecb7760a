"""Batches in which columns differ, and the same stages on the host and on the device."""

import jax
import numpy as np
import pytest

import jaxmix as jm
from jaxmix.mixed.generalized import estimator
from jaxmix.numerics.streams import stream_key
from jaxmix.results.batch import Failure

TRUTH = {"coef": {"Intercept": -0.3, "x": 0.6, "arm[T.b]": 0.5}, "sd": {"g": 1.0}}
SLOPE = {"coef": {"Intercept": -0.8, "n": 0.1}, "sd": {"g": 0.6}}
ROLES = {
    "cbind": ("cbind(y, n - y) ~ n + (1 | g)", {}),
    "trials": ("y ~ n + (1 | g)", {"weights": "n"}),
    "offset term": ("y ~ n + offset(log(n + 1)) + (1 | g)", {"family": "poisson"}),
    "offset argument": ("y ~ n + (1 | g)", {"family": "poisson", "offset": "n"}),
    "prior": ("y ~ n + (1 | g)", {"family": "poisson", "weights": "n"}),
}


def assert_same(batch, index, fit):
    assert (batch.loglik[index], batch.singular[index]) == (pytest.approx(fit.loglik, abs=1e-6), fit.singular)
    np.testing.assert_allclose([batch.coef[index], batch.se[index]], [fit.coef, fit.se], atol=1e-4)
    assert np.broadcast_to(batch.nobs, len(batch))[index] == fit.nobs


@pytest.mark.parametrize("role", ROLES)
def test_a_column_that_differs_counts_in_each_of_its_roles(design, role):
    (formula, options), n = ROLES[role], np.random.default_rng(1).integers(0, 6, (2, 180))
    model = jm.GLMM(formula, design, nagq=1, **options)
    if role == "prior":
        with pytest.raises(jm.ModelError, match="cannot be simulated"):
            jm.GLMM("y ~ x + (1 | g)", design.assign(n=1), **options).sampler({}, ["n"])
        responses = jm.GLMM(formula, design, "poisson").simulate(SLOPE, 2, covariates={"n": n})
    else:
        own = jm.GLMM(formula, design.assign(n=n[1] + 1), **options).simulate(SLOPE, 2)[1]
        np.testing.assert_array_equal(model.simulate(SLOPE, 2, covariates={"n": n + 1})[1], own)
        responses = model.simulate(SLOPE, 2, covariates={"n": n})
    batch = model.fit_many(responses, covariates={"n": n})
    assert_same(batch, 1, jm.glmer(formula, design.assign(n=n[1], y=responses[1]), nagq=1, **options))


def test_impossible_trials_fail_their_dataset_and_the_successes_cannot_vary(design):
    model, n = jm.GLMM(ROLES["cbind"][0], design, nagq=1), np.tile(design["n"].to_numpy(float), (4, 1))
    responses = model.simulate(SLOPE, 4)
    n[1, 0], n[2, 0], responses[3, 0] = 20.5, -1, n[3, 0] + 1
    assert model.fit_many(responses, covariates={"n": n}).failure.tolist() == [0, *[Failure.IMPOSSIBLE_VALUE] * 3]
    both = jm.GLMM("cbind(y, f) ~ x + (1 | g)", design.assign(y=responses[0], f=n[0]))
    with pytest.raises(jm.DataError, match=r"the n of cbind\(y, n - y\), but not 'f'"):
        both.fit_many(responses, covariates={"f": n})


def test_the_compiled_sampler_draws_what_simulate_does(design, float64):
    model, n = jm.GLMM(ROLES["cbind"][0], design), np.random.default_rng(2).integers(0, 300, (4, 180)) * 1.0
    params = {**SLOPE, "coef": {"Intercept": -0.8, "n": 0.005}}
    draw = jax.jit(lambda sampler, key, n: sampler.draw(key, 7, 4, {"n": n}))
    expected = model.simulate(params, 4, seed=3, start=7, covariates={"n": n})
    np.testing.assert_array_equal(draw(model.sampler(params, ["n"]), stream_key(3), n.T).T, expected)


@pytest.mark.slow
def test_the_device_gives_the_hosts_fits_whatever_their_neighbours(design, float64, monkeypatch):
    model, rng = jm.GLMM("y ~ x + arm + (1 | g)", design), np.random.default_rng(4)
    given = {"covariates": {"x": rng.normal(size=(90, 180))}, "observed": rng.random((90, 180)) < 0.9}
    parts = [model.simulate({**TRUTH, "sd": {"g": sd}}, 90, covariates=given["covariates"]) for sd in (0.1, 1, 4)]
    responses = np.choose(np.arange(90)[:, None] % 3, parts)
    responses[1], responses[2], responses[3], responses[4] = 0, given["covariates"]["x"][2] > 0, 2, design["g"] % 2
    host, device = model.fit_many(responses, **given), model.fit_many(jax.numpy.asarray(responses), **given)
    causes = [Failure.NO_RESIDUAL, Failure.SEPARATED, Failure.IMPOSSIBLE_VALUE, Failure.SEPARATED]
    assert device.failure.tolist() == host.failure.tolist() == [0, *causes, *[0] * 85]
    assert (len(set(device.nagq)) > 2, device.singular.any()) == (True, True)
    np.testing.assert_array_equal([device.nagq, device.singular], [host.nagq, host.singular])
    np.testing.assert_allclose([device.coef, device.se], [host.coef, host.se], atol=1e-6)

    fetched, fetch = [], estimator.to_host
    monkeypatch.setattr(estimator, "to_host", lambda *arguments: fetched.append(1) or fetch(*arguments))
    monkeypatch.setenv("JAXMIX_THREADS", "1")
    some = jax.tree.map(lambda array: array[:40:-1], given)
    fewer = model.fit_many(jax.numpy.asarray(responses[:40:-1]), **some)
    np.testing.assert_allclose([fewer.coef, fewer.se], [device.coef[:40:-1], device.se[:40:-1]], atol=1e-9)
    assert len(fetched) <= 2


def test_trials_that_also_divide_the_response_are_the_weights(design):
    n, plain = np.random.default_rng(5).integers(1, 6, (1, 180)), jm.GLMM(ROLES["trials"][0], design, weights="n")
    shares = jm.GLMM("I(y / n) ~ n + (1 | g)", design, weights="n").simulate(SLOPE, covariates={"n": n})
    np.testing.assert_array_equal(shares, plain.simulate(SLOPE, covariates={"n": n}))


@pytest.mark.slow
def test_a_level_without_trials_is_an_empty_cell(design):
    data, formula = design.assign(visit=np.tile(list("uvw"), 60)), "cbind(y, n - y) ~ visit + (1 | g)"
    model, n = jm.GLMM(formula, data, nagq=1), np.where(data["visit"] == "w", 0, data["n"])[None]
    responses = model.simulate({"coef": dict.fromkeys(model.names, 0.2), "sd": {"g": 1.0}}, covariates={"n": n})
    batch = model.fit_many(responses, covariates={"n": n})
    fit = jm.glmer(formula, data.assign(n=n[0], y=responses[0]), nagq=1)
    assert (batch.loglik[0], batch.estimable[0].tolist()) == (pytest.approx(fit.loglik, abs=1e-6), [True, True, False])
    np.testing.assert_allclose(batch.coef[0], [*fit.coef, np.nan], atol=1e-4)
