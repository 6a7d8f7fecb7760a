"""Measured responses: the gamma, lognormal and Student's t families."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.distributions.counts import LEAST_DRAWN
from jaxmix.distributions.links import IDENTITY, LOG
from jaxmix.distributions.record import Dispersion, Family, Shape, Split
from jaxmix.distributions.shares import LARGEST_EXPONENT
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.elementary import expm1, log, log1p_ratio, reciprocal, stirling_remainder
from jaxmix.numerics.rising import log_rising
from jaxmix.numerics.variates import Variates

AMOUNT_LOG = replace(LOG, ratio="ratio")
# A positive draw that underflows is raised to this.
LEAST_AMOUNT = 1e-300

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_FIRST_DF = 6.0
_MOST_DF = 1e5


def _gamma(y: Array, trials: Array, mean: Array, precision: Array, log_y: Array) -> Array:
    """The log density less its value at μ = y."""
    excess = log_y - mean
    return precision * (excess - expm1(jnp.minimum(excess, LARGEST_EXPONENT)))


def _split_gamma(y: Array, trials: Array, dispersion: Array) -> Split:
    precision, log_y = reciprocal(dispersion), log(y)
    term = -log(dispersion) / 2 - _LOG_ROOT_TWO_PI - stirling_remainder(precision) - log_y
    return {"precision": precision, "log_y": log_y}, term


def _draw_gamma(variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray) -> AnyArray:
    return namespace(variates.key).maximum(LOG.mean(mean) * variates.gamma(1 / dispersion), LEAST_AMOUNT)


GAMMA = Family(
    "gamma",
    AMOUNT_LOG,
    holds="amounts above zero",
    log_density=_gamma,
    split=_split_gamma,
    mean=lambda mean, **_: LOG.mean(mean),
    variance=lambda trials, mean, dispersion: dispersion * LOG.mean(mean) ** 2,
    draw=_draw_gamma,
    check=lambda y, trials: {"negative": y < 0, "exactly zero": y == 0},
    start=lambda y, trials: LOG.apply(y),
    dispersion=Dispersion("phi", "shape; variance = mean²/phi", -1),
    filler=1.0,
    concave=True,
)


def _split_lognormal(y: Array, trials: Array, dispersion: Array) -> Split:
    others = {"precision": reciprocal(dispersion) ** 2, "log_y": log(y)}
    return others, -log(dispersion) - _LOG_ROOT_TWO_PI - others["log_y"]


def _lognormal_variance(trials: AnyArray, mean: AnyArray, dispersion: AnyArray) -> AnyArray:
    return namespace(mean, dispersion).expm1(dispersion**2) * LOG.mean(2 * mean + dispersion**2)


LOGNORMAL = replace(
    GAMMA,
    name="lognormal",
    log_density=lambda y, trials, mean, precision, log_y: -precision * (log_y - mean) ** 2 / 2,
    split=_split_lognormal,
    mean=lambda mean, dispersion: LOG.mean(mean + dispersion**2 / 2),
    variance=_lognormal_variance,
    linked=False,
    draw=lambda variates, trials, mean, dispersion: LOG.mean(mean + dispersion * variates.normal()),
    dispersion=Dispersion("phi", "standard deviation of the logarithm", 1),
)


def _student(y: Array, trials: Array, mean: Array, precision: Array, tail: Array) -> Array:
    """−(df + 1)/2 log(1 + z²/df), where `tail` is 1/df."""
    square = precision * (y - mean) ** 2
    return -(1 + tail) / 2 * square * log1p_ratio(tail * square)


def _split_student(y: Array, trials: Array, dispersion: Array, shape: Array) -> Split:
    tail = shape[0] ** 2
    term = log_rising(1.0, 2 * tail, 0.5) - _LOG_ROOT_TWO_PI - log(dispersion)
    return {"precision": reciprocal(dispersion) ** 2, "tail": tail}, term


def _student_variance(trials: AnyArray, mean: AnyArray, dispersion: AnyArray, shape: AnyArray) -> AnyArray:
    xp, room = namespace(mean, shape), 1 - 2 * shape[0] ** 2
    return xp.where(room > 0, dispersion**2 / xp.where(room > 0, room, 1.0), np.inf) + 0 * mean


def _draw_student(
    variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray, shape: AnyArray
) -> AnyArray:
    xp = namespace(variates.key)
    precision = variates.gamma(0.5 / xp.maximum(shape[0] ** 2, LEAST_DRAWN))
    return mean + dispersion * variates.normal() / xp.sqrt(precision + LEAST_AMOUNT)


@np.errstate(divide="ignore")
def _df(free: AnyArray) -> AnyArray:
    return namespace(free).where(free**2 < 1 / _MOST_DF, np.inf, 1 / free**2)


def _free_df(df: Floats) -> Floats:
    return np.where(df > 0, df, np.nan) ** -0.5


STUDENT_T = Family(
    "student_t",
    IDENTITY,
    holds="any numbers",
    log_density=_student,
    split=_split_student,
    mean=lambda mean, **_: mean,
    variance=_student_variance,
    draw=_draw_student,
    check=lambda y, trials: {"infinite": abs(y) == np.inf},
    start=lambda y, trials: y,
    dispersion=Dispersion("phi", "scale; (y - mean)/phi follows Student's t", 1, start=lambda mean, sd: sd),
    heavy_tails=True,
    # The free parameter is 1/√df, so that a normal response is an ordinary optimum, at zero.
    shape=Shape(
        "shape",
        ("df",),
        "above zero",
        _df,
        _free_df,
        lambda y, weight: namespace(y).full((1, y.shape[-1]), _FIRST_DF**-0.5),
        lambda free: free**2 < 1 / _MOST_DF,
        "df is infinite, since the tails are no heavier than a normal's. That is a valid estimate, and lmer with "
        "reml=False gives the same fit.",
        is_normal_at_bound=True,
    ),
)
