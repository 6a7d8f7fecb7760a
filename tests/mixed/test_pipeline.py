"""The stages of a linear batch give the same answers in compiled code as in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.mixed.elimination.lone_grouping import eliminate_lone_grouping

RNG = np.random.default_rng(0)
EVEN = jm.layouts.nested({"a": 6, "b": 4}, 3).assign(t=np.arange(72) % 3.0, x=RNG.normal(size=72))
UNEVEN = pd.DataFrame(
    {
        "a": np.repeat(np.arange(7), [1, 2, 2, 4, 5, 8, 1300]),
        "b": RNG.integers(9, size=1322),
        "w": RNG.uniform(1, 2, 1322),
    }
).assign(x=RNG.normal(size=1322), z=RNG.normal(size=1322))
CASES = {
    "strata": ("y ~ t + (1 | a) + (1 | b)", EVEN, {"a": 0.5, "b": 0.3}),
    "slopes": ("y ~ t + (t | b)", EVEN, {"b": [1.0, 0.4]}),
    "restarts": ("y ~ x + (x + z | b) + (1 | a)", UNEVEN, {"a": 0.2, "b": [1.0, 0.1, 0.0]}),
}


def assert_equal_batches(one, other):
    np.testing.assert_array_equal(one.reason, other.reason)
    np.testing.assert_array_equal(one.singular, other.singular)
    np.testing.assert_allclose(one.loglik, other.loglik, rtol=0, atol=1e-8)
    for name in ("coef", "se", "sigma", "df"):
        np.testing.assert_allclose(getattr(one, name), getattr(other, name), rtol=1e-5, atol=1e-8)
    np.testing.assert_allclose(one.tests(0.9), other.tests(0.9), rtol=1e-5, atol=1e-7)
    for name, values in one.parameters.items():
        np.testing.assert_allclose(values, other.parameters[name], atol=1e-5)


def drawn(name, n):
    formula, data, sd = CASES[name]
    model = jm.LMM(formula, data, weights="w" if "w" in data else None)
    return model, model.simulate({"coef": dict.fromkeys(model.names, 0.3), "sd": sd, "sigma": 1}, n, seed=1)


@pytest.mark.thinned(2)
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_jax_array_is_fitted_on_the_device_as_numpy_is_on_the_host(name, float64):
    model, Y = drawn(name, 60 if name == "restarts" else 700)
    Y[3, 0], Y[4] = np.inf, 2.0
    on_host = model.fit_many(Y)
    assert on_host.singular.any() and on_host.converged.sum() == len(Y) - 2
    assert_equal_batches(model.fit_many(jnp.asarray(Y)), on_host)


@pytest.mark.slow
def test_own_rows_and_covariates_on_the_device(float64):
    (model, Y), observed = drawn("slopes", 200), RNG.random((200, 72)) < 0.8
    own = {"covariates": {"t": RNG.uniform(0, 2, (200, 72))}, "observed": observed}
    assert_equal_batches(model.fit_many(jnp.asarray(Y), **own), model.fit_many(Y, **own))


def test_a_jax_array_of_single_precision_is_fitted_in_double():
    model, Y = drawn("strata", 700)
    single = jnp.asarray(Y)
    assert single.dtype == "float32" and not jax.enable_x64.value
    assert_equal_batches(model.fit_many(single), model.fit_many(np.asarray(single)))


def test_a_fit_does_not_depend_on_its_neighbours():
    model, Y = drawn("slopes", 700)
    order = np.random.default_rng(1).permutation(700)[:300]
    np.testing.assert_allclose(model.fit_many(Y[order]).loglik, model.fit_many(Y).loglik[order], rtol=0, atol=1e-11)


def test_the_gradient_of_a_lone_grouping_is_that_of_the_dense_formula(float64):
    rng = np.random.default_rng(2)
    root, coupling, weights = rng.normal(size=(2, 2, 20, 1)), rng.normal(size=(3, 2, 20, 1)), rng.normal(size=(3, 3))

    def ours(factor):
        total, logdet = eliminate_lone_grouping((factor @ factor.T)[..., None], root, coupling)
        return jnp.sum(weights * total[..., 0]) + 0.7 * logdet[0]

    def dense(factor):
        r, c = root[..., 0].transpose(2, 0, 1), coupling[..., 0].T
        v = np.eye(2) + r @ factor @ factor.T @ r.mT
        return jnp.sum(weights * (c.mT @ jnp.linalg.solve(v, c))) + 0.7 * jnp.linalg.slogdet(v)[1].sum()

    factor = rng.normal(size=(2, 2))
    for found, expected in zip(*(jax.jit(jax.value_and_grad(f))(factor) for f in (ours, dense)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10)
