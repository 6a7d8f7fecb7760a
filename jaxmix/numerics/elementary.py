"""Elementary functions for the rows of a likelihood, in double precision.

XLA's CPU logarithm is not vectorized, and its `logistic` and `expm1` share no exponential with their derivatives.
Each function here costs one exponential or one short series, and all its derivatives reuse that.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.namespace import AnyArray, namespace


def _polynomial(coefficients: Sequence[float], x: AnyArray) -> AnyArray:
    """Σ cₖ xᵏ"""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _log1p_series(x: Array, terms: int) -> Array:
    """log(1 + x) = 2 artanh z, for z = x / (2 + x)."""
    z = x / (2 + x)
    return z * _polynomial([2 / (2 * k + 1) for k in range(terms)], z * z)


@jax.custom_jvp
@jax.jit
def log1p(x: Array) -> Array:
    """log(1 + x) for finite x > −1, from 1 + x = 2ᵏ m with √½ ≤ m < √2."""
    bits = jax.lax.bitcast_convert_type(1 + x, jnp.int64)
    power = (bits - np.sqrt(0.5).view(np.int64)) >> 52
    mantissa = jax.lax.bitcast_convert_type(bits - (power << 52), x.dtype)
    return power.astype(x.dtype) * math.log(2) + _log1p_series(jnp.where(power == 0, x, mantissa - 1), 10) + 0 * x


log1p.defjvps(lambda change, _, x: change * (1 / (1 + x)))


@jax.custom_jvp
@jax.jit
def expm1(x: Array) -> Array:
    """exp(x) − 1"""
    series = x * _polynomial([1 / math.factorial(k) for k in range(1, 9)], x)
    return jnp.where(jnp.abs(x) < 0.05, series, jnp.exp(x) - 1)


expm1.defjvps(lambda change, _, x: change * jnp.exp(x))


def _lesser_odds(x: Array) -> Array:
    return jnp.exp(-jnp.minimum(jnp.abs(x), 700.0))


@jax.custom_jvp
@jax.jit
def _logistic_pair(x: Array) -> tuple[Array, Array]:
    """p = 1 / (1 + exp(−x)) and 1 − p, each to full relative precision."""
    odds = _lesser_odds(x)
    greater = 1 / (1 + odds)
    return jnp.where(x > 0, greater, odds * greater), jnp.where(x > 0, odds * greater, greater)


@_logistic_pair.defjvp
def _logistic_pair_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    p, q = _logistic_pair(*primals)
    change = p * q * tangents[0]
    return (p, q), (change, -change)


@jax.custom_jvp
@jax.jit
def softplus(x: Array) -> Array:
    """log(1 + exp x)"""
    return jnp.maximum(x, 0.0) + _log1p_series(_lesser_odds(x), 16)


softplus.defjvps(lambda change, _, x: change * _logistic_pair(x)[0])


def stirling_remainder(z: AnyArray) -> AnyArray:
    """log Γ(z + 1) − (z log z − z + ½ log 2πz), in NumPy or JAX.

    Ten steps of Γ(z + 1) = z Γ(z) bring any z > 0 within reach of Stirling's series.
    """
    log = np.log1p if namespace(z) is np else log1p
    inverse, shifted = 1 / z, 1 / (z + 10)
    series = shifted * _polynomial([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188], shifted * shifted)
    # The polynomial is Π (1 + j/z) − 1 over j = 1, ..., 9.
    steps = inverse * _polynomial(np.poly(-np.arange(1.0, 10))[1:].tolist(), inverse)
    return series + (z + 9.5) * log(10 * inverse) - 10 - log(steps)
