"""The gamma function for the rows of a likelihood, from `elementary`'s logarithm.

Six steps of Γ(z + 1) = z Γ(z) bring any z > 0 within reach of Stirling's series, which then errs by under 10⁻¹².
"""

import math
from functools import partial, reduce
from operator import add, mul

import jax
import numpy as np
from jax import Array

from jaxmix.numerics.arrays import AnyArray
from jaxmix.numerics.elementary import log, polynomial, reciprocal

STEPS = 6
STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360]


def stirling_series(inverse: Array) -> Array:
    return inverse * polynomial(STIRLING, inverse * inverse)


def product_of_steps(z: Array, step: AnyArray = 1.0) -> Array:
    """z (z + step) ... (z + 5 step)"""
    ends, square = z * (z + 5 * step), step * step
    return ends * (ends + 4 * square) * (ends + 6 * square)


@jax.custom_jvp
@jax.jit
def log_gammas(*arguments: Array) -> Array:
    """Σ log Γ(z) over a few arguments between 10⁻⁶⁰ and 10²⁰, which share one logarithm."""
    shifted = [z + STEPS for z in arguments]
    stirling = sum((z - 0.5) * log(z) - z + stirling_series(reciprocal(z)) + math.log(2 * math.pi) / 2 for z in shifted)
    return stirling - log(reduce(mul, map(product_of_steps, arguments)))


@log_gammas.defjvp
def _log_gammas_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """A third derivative by autodiff takes several times as many steps as the polygamma function."""
    changes = (polygamma(0, z) * change for z, change in zip(primals, tangents, strict=True))
    return log_gammas(*primals), reduce(add, changes)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def polygamma(order: int, z: Array) -> Array:
    """The first (order 0), second or third derivative of log Γ."""
    return _polygamma(order, z)


@polygamma.defjvp
def _polygamma_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    following = polygamma if order < 1 else _polygamma
    return polygamma(order, *primals), following(order + 1, *primals) * tangents[0]


@partial(jax.jit, static_argnums=0)
def _polygamma(order: int, z: Array) -> Array:
    """The steps go in pairs: 1/(z + k) + 1/(z + 5 − k) is (2z + 5) over their product."""
    ends, middle, shifted = z * (z + 5), 2 * z + 5, z + STEPS
    shared = reciprocal(product_of_steps(z) * shifted)
    inverse, others = product_of_steps(z) * shared, shifted * shared
    pairs = [(ends + a) * (ends + b) * others for a, b in [(4, 6), (0, 6), (0, 4)]]
    first, second, third = (reduce(add, (own**power for own in pairs)) for power in (1, 2, 3))
    falling = [math.prod(-(2 * k + 1 + j) for j in range(order + 1)) for k in range(len(STIRLING))]
    series = inverse ** (order + 2) * polynomial(np.multiply(STIRLING, falling).tolist(), inverse * inverse)
    if order == 0:
        return log(shifted) - inverse / 2 + series - middle * first
    if order == 1:
        return inverse + inverse**2 / 2 + series + middle**2 * second - 2 * first
    return series - inverse**2 - inverse**3 - 2 * middle * (middle**2 * third - 3 * second)
