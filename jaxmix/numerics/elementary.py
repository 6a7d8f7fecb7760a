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

from jaxmix.numerics.arrays import AnyArray, namespace

# −log(1 − s)/s for 0 ≤ s ≤ ½ in powers of t = 4s − 1, economized from its Taylor series. It needs no division.
_TAYLOR = np.polynomial.Polynomial(1 / np.arange(1.0, 61))(np.polynomial.Polynomial([0.25, 0.25]))
_LOG_RATIO = np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.poly2cheb(_TAYLOR.coef)[:20]).tolist()


def polynomial(coefficients: Sequence[float], x: AnyArray) -> AnyArray:
    """Σ cₖ xᵏ"""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """1/x, whose derivatives divide no further."""
    return 1 / x


reciprocal.defjvps(lambda change, inverse, _: change * -(inverse * inverse))


def _log_of(x: Array, less_one: Array) -> Array:
    """log x, from x = 2ᵏ m with √½ ≤ m < √2."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    power = (bits - np.sqrt(0.5).view(np.int64)) >> 52
    mantissa = jax.lax.bitcast_convert_type(bits - (power << 52), x.dtype)
    rest = jnp.where(power == 0, less_one, mantissa - 1)
    z = rest / (2 + rest)
    # log m = 2 artanh z. The divisor passes on a NaN, which the bits have lost. It also has XLA store the result,
    # where it would compute a chain of cheap steps again in every loop that reads it.
    series = z * polynomial([2 / k for k in range(1, 20, 2)], z * z)
    return (power.astype(x.dtype) * math.log(2) + series) / (1 + 0 * less_one)


@jax.custom_jvp
@jax.jit
def log(x: Array) -> Array:
    """log x for finite x > 0."""
    return _log_of(x, x - 1)


log.defjvps(lambda change, _, x: change * reciprocal(x))


@jax.custom_jvp
@jax.jit
def log1p(x: Array) -> Array:
    """log(1 + x) for finite x > −1."""
    return _log_of(1 + x, x)


log1p.defjvps(lambda change, _, x: change * reciprocal(1 + x))


def log1p_ratio(x: AnyArray) -> AnyArray:
    """log(1 + x) / x for x ≥ 0, in NumPy or JAX. Its derivatives keep their digits at zero."""
    xp, small = namespace(x), x < 2e-3
    near, far = xp.where(small, x, 0.0), xp.where(small, 1.0, x)
    direct = np.log1p(far) / far if xp is np else log1p(far) * reciprocal(far)
    return xp.where(small, polynomial([(-1) ** k / (k + 1) for k in range(6)], near), direct)


@jax.custom_jvp
@jax.jit
def expm1(x: Array) -> Array:
    """exp(x) − 1"""
    series = x * polynomial([1 / math.factorial(k) for k in range(1, 9)], x)
    return jnp.where(jnp.abs(x) < 0.05, series, jnp.exp(x) - 1)


expm1.defjvps(lambda change, _, x: change * jnp.exp(x))


def _lesser_share(x: Array) -> Array:
    odds = jnp.exp(-jnp.minimum(jnp.abs(x), 700.0))
    return odds / (1 + odds)


@jax.custom_jvp
@jax.jit
def logistic_pair(x: Array) -> tuple[Array, Array]:
    """p = 1 / (1 + exp(−x)) and 1 − p, each to full relative precision."""
    lesser = _lesser_share(x)
    return jnp.where(x > 0, 1 - lesser, lesser), jnp.where(x > 0, lesser, 1 - lesser)


@logistic_pair.defjvp
def _logistic_pair_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    p, q = logistic_pair(*primals)
    change = p * q * tangents[0]
    return (p, q), (change, -change)


@jax.custom_jvp
@jax.jit
def softplus(x: Array) -> Array:
    """log(1 + exp x)"""
    lesser = _lesser_share(x)
    t = 4 * lesser - 1
    even, odd = (polynomial(_LOG_RATIO[first::2], t * t) for first in (0, 1))
    return jnp.maximum(x, 0.0) + lesser * (even + t * odd)


softplus.defjvps(lambda change, _, x: change * logistic_pair(x)[0])


def stirling_remainder(z: AnyArray) -> AnyArray:
    """log Γ(z + 1) − (z log z − z + ½ log 2πz), in NumPy or JAX.

    Ten steps of Γ(z + 1) = z Γ(z) bring any z > 0 within reach of Stirling's series.
    """
    grown, invert = (np.log1p, np.reciprocal) if namespace(z) is np else (log1p, reciprocal)
    inverse, shifted = invert(z), invert(z + 10)
    series = shifted * polynomial([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188], shifted * shifted)
    # The polynomial is Π (1 + j/z) − 1 over j = 1, ..., 9.
    steps = inverse * polynomial(np.poly(-np.arange(1.0, 10))[1:].tolist(), inverse)
    return series + (z + 9.5) * grown(10 * inverse) - 10 - grown(steps)
