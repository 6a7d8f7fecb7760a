"""The gamma function for the rows of a likelihood, from `elementary`'s logarithm.

Six steps of Γ(z + 1) = z Γ(z) bring any z > 0 within reach of Stirling's series, which then errs by under 10⁻¹².
"""

import math
from functools import reduce
from operator import mul

import jax
from jax import Array

from jaxmix.numerics.arrays import AnyArray
from jaxmix.numerics.elementary import log, polynomial, reciprocal

_STEPS = 6


def _series(inverse: Array) -> Array:
    return inverse * polynomial([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360], inverse * inverse)


def _steps(z: Array, step: AnyArray = 1.0) -> Array:
    """z (z + step) ... (z + 5 step)"""
    ends, square = z * (z + 5 * step), step * step
    return ends * (ends + 4 * square) * (ends + 6 * square)


@jax.jit
def log_gammas(*arguments: Array) -> Array:
    """Σ log Γ(z) over a few arguments between 10⁻⁶⁰ and 10²⁰, which share one logarithm."""
    shifted = [z + _STEPS for z in arguments]
    stirling = sum((z - 0.5) * log(z) - z + _series(reciprocal(z)) + math.log(2 * math.pi) / 2 for z in shifted)
    return stirling - log(reduce(mul, map(_steps, arguments)))
