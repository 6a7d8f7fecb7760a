"""Rising products, first (first + step) ..., for the rows of a likelihood. They keep their digits at a step of zero.

Each is a ratio of two Γ at first / step, shifted by six steps for Stirling's series as in `gamma`. Their derivatives
are written out, since autodiff's third ones take a minute to compile.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.numerics.arrays import AnyArray
from jaxmix.numerics.elementary import log, log1p_ratio, polynomial, reciprocal
from jaxmix.numerics.gamma import STEPS, STIRLING, product_of_steps, stirling_series
from jaxmix.numerics.precision import broadcasting

_EQUAL_FACTORS = 1e-7
_PAIRS = [(4, 6), (0, 6), (0, 4)]


@jax.custom_jvp
@jax.jit
def log_rising(first: AnyArray, step: AnyArray, count: AnyArray) -> Array:
    """log of first (first + step) ... with `count` factors, which need not be whole and is data."""
    shifted = first + STEPS * step
    inverse = reciprocal(shifted)
    start, stride = first * inverse, step * inverse
    growth = count * stride
    ratio = log1p_ratio(growth)
    stirling = count * (log(shifted) + ratio - 1) + (count - 0.5) * growth * ratio
    remainders = stirling_series(stride * reciprocal(1 + growth)) - stirling_series(stride)
    return (
        stirling
        + remainders
        - log(product_of_steps(start + growth, stride) * reciprocal(product_of_steps(start, stride)))
    )


@log_rising.defjvp
@broadcasting
def _log_rising_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return log_rising(*primals), _change(primals[2], _power_sum(1, *primals), primals, tangents)


def _change(lower: Array, own: Array, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Array:
    """Σ (d first + k d step) / zᵖ over the factors z = first + k step, from `own` = Σ 1/zᵖ and `lower` = Σ z/zᵖ."""
    first, step, count = primals
    equal = count * step <= _EQUAL_FACTORS * first
    by_step = jnp.where(equal, own * (count - 1) / 2, (lower - first * own) * reciprocal(jnp.where(equal, 1.0, step)))
    return own * tangents[0] + by_step * tangents[1]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _power_sum(power: int, first: Array, step: Array, count: Array) -> Array:
    return _sum_of_powers(power, first, step, count)


@_power_sum.defjvp
@broadcasting
def _power_sum_jvp(power: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    own, following = _power_sum(power, *primals), (_power_sum if power < 2 else _sum_of_powers)(power + 1, *primals)
    return own, -power * _change(own, following, primals, tangents)


@partial(jax.jit, static_argnums=0)
def _sum_of_powers(power: int, first: Array, step: Array, count: Array) -> Array:
    """Σ 1/zᵖ over the factors z, for p of 1, 2 or 3, by the Euler-Maclaurin formula."""
    inverse = reciprocal(first + STEPS * step)
    start, stride = first * inverse, step * inverse
    growth = count * stride
    last = reciprocal(1 + growth)
    integral = count * (log1p_ratio(growth) if power == 1 else last if power == 2 else last * (1 + last) / 2)
    terms = [own * (2 * k + 1) * math.comb(2 * k + power, power - 1) for k, own in enumerate(STIRLING)]

    def end(z: Array) -> Array:
        return 0.5 + z * polynomial(terms, z * z)

    def six_steps(z: Array) -> Array:
        """They go in pairs: 1/(z + k) + 1/(z + 5 − k) is (2z + 5) over their product."""
        ends, middle, square = z * (z + 5 * stride), 2 * z + 5 * stride, stride * stride
        pairs = [(ends + a * square) * (ends + b * square) * reciprocal(product_of_steps(z, stride)) for a, b in _PAIRS]
        one, two, three = (sum(own**order for own in pairs) for order in (1, 2, 3))
        return (middle * one, middle**2 * two - 2 * one, middle * (middle**2 * three - 3 * two))[power - 1]

    ends = end(stride) - last**power * end(stride * last)
    return inverse**power * (integral + ends + (six_steps(start) - six_steps(start + growth)))
