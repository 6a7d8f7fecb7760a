"""Tweedie's amounts with 1 < power < 2: the sum of a Poisson number of gamma amounts, which is zero if there are none.

At μ = y that number has the mean λ = y^(2 − p) / ((2 − p) φ), and each amount the shape s = (2 − p) / (p − 1).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.distributions.amounts import AMOUNT_LOG, LEAST_AMOUNT
from jaxmix.distributions.counts import mixed_poisson
from jaxmix.distributions.links import LOG
from jaxmix.distributions.record import FIRST_DISPERSION, Dispersion, Family, Shape, Split
from jaxmix.distributions.shares import LARGEST_EXPONENT
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.elementary import expm1, log, log1p, reciprocal, stirling_remainder
from jaxmix.numerics.variates import Variates

_HALF_RANGE = 0.499
_TERMS = 48
_REACH = 7.5


def _power(free: AnyArray) -> AnyArray:
    """A sine makes the ends of the range ordinary optima."""
    return 1.5 + _HALF_RANGE * namespace(free).sin(free)


def _free_power(power: Floats) -> Floats:
    return np.arcsin(np.where(abs(power - 1.5) < 0.5, np.clip((power - 1.5) / _HALF_RANGE, -1, 1), np.nan))


def _log_density(y: Array, trials: Array, mean: Array, power: Array, log_y: Array, events: Array, rest: Array) -> Array:
    """Less its value at μ = y, or for a zero at μ = 1. `events` is λ and `rest` is λs, or zero for a zero."""
    excess = jnp.clip(mean - log_y, -LARGEST_EXPONENT, LARGEST_EXPONENT)
    return -events * expm1((2 - power) * excess) - rest * expm1((1 - power) * excess)


def _log_series(events: Array, size: Array) -> Array:
    """log Σⱼ Poisson(j; λ) Gamma(1; shape js, rate λs) over j ≥ 1, for λ = `events` and s = `size`.

    The terms form a bump around λ. Where that is too wide to visit every j, a coarser lattice has the same sum.
    """

    def log_term(j: Array) -> Array:
        near = j < 2 * events
        log_ratio = jnp.where(near, log1p(jnp.where(near, j - events, 0.0) * inverse), log(j) - log_events)
        return (1 + size) * (j - events - j * log_ratio) - stirling_remainder(j) - stirling_remainder(j * size)

    inverse, log_events = reciprocal(events), log(events)
    centre, spread = jax.lax.stop_gradient((events, jnp.sqrt(events / (1 + size))))
    first = jnp.maximum(jnp.floor(centre - _REACH * spread), 1.0)
    stride = jnp.maximum((centre + _REACH * spread + 2 - first) / (_TERMS - 1), 1.0)
    nearest = jnp.maximum(jnp.floor(centre), 1.0)
    peak = jax.lax.stop_gradient(jnp.maximum(log_term(nearest), log_term(nearest + 1)))
    term = jax.checkpoint(lambda index: jnp.exp(log_term(first + index * stride) - peak))
    total, _ = jax.lax.scan(lambda total, index: (total + term(index), None), 0 * peak, np.arange(float(_TERMS)))
    return peak + log(total * stride) + log(size) / 2 - math.log(2 * math.pi)


def _split(y: Array, trials: Array, dispersion: Array, shape: Array) -> Split:
    power, log_y = _power(shape[0]), log(jnp.where(y > 0, y, 1.0))
    events, size = jnp.exp((2 - power) * log_y) / ((2 - power) * dispersion), (2 - power) / (power - 1)
    others = {"power": power, "log_y": log_y, "events": events, "rest": jnp.where(y > 0, events * size, 0.0)}
    return others, jnp.where(y > 0, _log_series(events, size) - log_y, -events)


def _draw(variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray, shape: AnyArray) -> AnyArray:
    xp, power = namespace(variates.key), _power(shape[0])
    events = LOG.mean((2 - power) * mean) / ((2 - power) * dispersion)
    count = mixed_poisson(variates, events)
    amount = variates.gamma(xp.maximum(count, 1.0) * (2 - power) / (power - 1))
    return count * xp.maximum(amount * LOG.mean((power - 1) * mean) * (2 - power) * dispersion, LEAST_AMOUNT)


TWEEDIE = Family(
    "tweedie",
    AMOUNT_LOG,
    holds="amounts with exact zeros",
    log_density=_log_density,
    split=_split,
    mean=lambda mean, **_: LOG.mean(mean),
    variance=lambda trials, mean, dispersion, shape: dispersion * LOG.mean(_power(shape[0]) * mean),
    draw=_draw,
    check=lambda y, trials: {"negative": y < 0},
    start=lambda y, trials: LOG.apply(y + y.reshape(-1, y.shape[-1]).mean(0) / 4 + LEAST_AMOUNT),
    dispersion=Dispersion(
        "phi", "variance = phi × mean^power", 1, start=lambda mean, sd: FIRST_DISPERSION * jnp.sqrt(mean)
    ),
    shape=Shape(
        "shape",
        ("power",),
        "between 1 and 2",
        _power,
        _free_power,
        lambda y, weight: namespace(y).zeros((1, y.shape[-1])),
        lambda free: abs(_power(free) - 1.5) > _HALF_RANGE - 1e-5,
        "the power is at an end of its range. Near 2 the response is a gamma amount, and near 1 a multiple of a count, "
        "so family='gamma' or a family of counts suits it better.",
    ),
    lowest=0.0,
    concave=True,
    has_zeros=True,
)
