import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxmix.numerics import elementary

SIZES = np.geomspace(1e-18, 600, 400)
SIGNED = np.concatenate([-SIZES, [0.0], SIZES])


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        (elementary.log1p, jnp.log1p, np.append(SIGNED[SIGNED > -1], [-1 + 1e-12, 1e80])),
        (elementary.expm1, lambda x: 2 * jnp.exp(x / 2) * jnp.sinh(x / 2), SIGNED[SIGNED > -5]),
        (elementary.softplus, lambda x: jnp.log1p(jnp.exp(x)), SIGNED[SIGNED < 5]),
    ],
)
def test_values_and_two_derivatives(ours, theirs, x, float64):
    for tolerance in (1e-13, 1e-12, 1e-11):
        np.testing.assert_allclose(jax.jit(jax.vmap(ours))(x), jax.jit(jax.vmap(theirs))(x), rtol=tolerance)
        ours, theirs = jax.grad(ours), jax.grad(theirs)


def test_softplus_is_exact_to_rounding(float64):
    np.testing.assert_allclose(elementary.softplus(SIGNED), np.logaddexp(0, SIGNED), rtol=3e-15)


def test_stirling_remainder(float64):
    z = np.geomspace(1e-3, 100, 50)
    exact = special.gammaln(z + 1) - (z * np.log(z) - z + np.log(2 * np.pi * z) / 2)
    np.testing.assert_allclose(elementary.stirling_remainder(z), exact, rtol=0, atol=3e-13)
    np.testing.assert_allclose(jax.jit(elementary.stirling_remainder)(z), exact, rtol=0, atol=3e-13)
