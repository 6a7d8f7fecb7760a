"""Poisson and negative binomial counts, with or without their zeros.

Their log densities are measured from the saturated fit, μ = y. Written as y log μ − μ, a count of 10¹² would lose all
but two decimals of its log density to rounding.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.distributions.links import LOG
from jaxmix.distributions.record import Dispersion, Family, Split
from jaxmix.distributions.shares import LARGEST_EXPONENT, LEAST_SHARE
from jaxmix.numerics.arrays import AnyArray, Bools, namespace
from jaxmix.numerics.elementary import expm1, log, log1p, log1p_ratio, reciprocal, stirling_remainder
from jaxmix.numerics.precision import broadcasting
from jaxmix.numerics.rising import log_rising
from jaxmix.numerics.variates import Variates

LARGEST_COUNT = 1e15
# No count that can be fitted shows a smaller dispersion.
LEAST_DRAWN = 1e-22

# This keeps θ finite, and changes no digit that matters even at the largest count.
_LEAST_DISPERSION = 1e-26
# Below this η a count above zero is one, to all digits.
_LEAST_TRUNCATED = -100.0


def poisson(y: Array, trials: Array, mean: Array) -> Array:
    """y d − m (exp d − 1), for m = max(y, 1) and d = log(μ/m)."""
    anchor = jnp.maximum(y, 1.0)
    excess = mean - jnp.log(anchor)
    return y * excess - anchor * expm1(jnp.where(excess < LARGEST_EXPONENT, excess, LARGEST_EXPONENT))


def saturated_poisson(y: AnyArray, trials: AnyArray = None) -> AnyArray:
    """The log density at μ = max(y, 1)."""
    xp = namespace(y)
    positive = xp.maximum(y, 1.0)
    return xp.where(y > 0, -xp.log(2 * np.pi * positive) / 2 - stirling_remainder(positive), -1.0)


@jax.custom_jvp
def _negative_binomial(y: Array, eta: Array, theta: Array) -> tuple[Array, Array]:
    """Return y d − (y + θ) L and L = log((μ + θ) / (m + θ)), for m = max(y, 1) and d = log(μ/m).

    L is log(1 + q (exp d − 1)) for q = m / (m + θ). Where m > θ the two terms nearly cancel, and the equal form in
    (θ, −d, 1 − q) takes the place of (y, d, q).
    """
    anchor = jnp.maximum(y, 1.0)
    turned = anchor > theta
    excess = jnp.where(turned, -1.0, 1.0) * (eta - jnp.log(anchor))
    share = jnp.where(turned, theta, anchor) * reciprocal(anchor + theta)
    capped = jnp.minimum(excess, LARGEST_EXPONENT)
    ratio = log1p(share * expm1(capped)) + (excess - capped)
    return jnp.where(turned, theta, y) * excess - (y + theta) * ratio, jnp.where(turned, ratio - excess, ratio)


@_negative_binomial.defjvp
@broadcasting
def _negative_binomial_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    """The derivatives in η and θ have short forms that do not cancel, and take half the time of autodiff's."""
    (y, eta, theta), (_, in_eta, in_theta) = primals, tangents
    value, ratio = _negative_binomial(*primals)
    anchor = jnp.maximum(y, 1.0)
    # The terms in θ cancel to first order only if they share the rounding of d.
    excess = jnp.minimum(eta - jnp.log(anchor), LARGEST_EXPONENT / 2)
    mean = anchor * jnp.exp(excess)
    inverse = reciprocal(mean + theta)
    gap = anchor * expm1(excess) * inverse * reciprocal(anchor + theta)
    change = theta * inverse * (y - mean) * in_eta + ((y + theta) * gap - ratio) * in_theta
    return (value, ratio), (change, mean * inverse * in_eta - gap * in_theta)


def negative_binomial(y: Array, trials: Array, mean: Array, dispersion: Array) -> Array:
    """The log density less its value at μ = max(y, 1)."""
    return _negative_binomial(y, mean, 1 / (dispersion + _LEAST_DISPERSION))[0]


def _split_negative_binomial(y: Array, trials: Array, dispersion: Array) -> Split:
    """The term is the log density at μ = max(y, 1), less `saturated_poisson`."""
    alpha = dispersion + _LEAST_DISPERSION
    theta, inflation = 1 / alpha, log1p(jnp.maximum(y, 1.0) * alpha)
    return {"dispersion": dispersion}, jnp.where(
        y > 0, stirling_remainder(y + theta) - stirling_remainder(theta) - inflation / 2, 1 - theta * inflation
    )


def _moments(y: Array, eta: Array, weight: Array, alpha: Array, inflation: Array) -> tuple[Array, Array]:
    """Regress (y − μ)² − μ on μ². Return α, kept a standard error above zero, and the information about it."""
    mean = jnp.exp(jnp.minimum(eta, 40.0))
    precision = weight / (1 + alpha * mean) ** 2
    information = jnp.sum(precision * mean**2, axis=(0, 1)) / 2
    excess = jnp.sum(precision * (inflation * (y - mean) ** 2 - mean), axis=(0, 1)) / 2
    return jnp.clip(excess / information, jnp.minimum(information**-0.5, 1.0), 10.0), information


def _nbinom1(y: Array, trials: Array, mean: Array, dispersion: Array, thinning: Array) -> Array:
    """log μ (μ + α) ... (μ + (y − 1) α) − μ log(1 + α) / α, with μ and α in units of max(y, 1)."""
    anchor = jnp.maximum(y, 1.0)
    rate, unit = jnp.exp(jnp.minimum(mean, LARGEST_EXPONENT / 2)) + LEAST_SHARE, reciprocal(anchor)
    return log_rising(rate * unit, dispersion * unit, y) - rate * thinning + anchor


def _split_nbinom1(y: Array, trials: Array, dispersion: Array) -> Split:
    return {"dispersion": dispersion, "thinning": log1p_ratio(dispersion)}, -y * log1p(dispersion)


def check_counts(counts: AnyArray, trials: AnyArray) -> dict[str, Bools]:
    return {
        "negative": counts < 0,
        "past the largest count that can be fitted, 1e15": counts > LARGEST_COUNT,
        "not a whole number": counts != counts.round(),
    }


def _rate(mean: AnyArray) -> AnyArray:
    return namespace(mean).exp(namespace(mean).minimum(mean, 600.0))


def mixed_poisson(variates: Variates, rate: AnyArray, alpha: AnyArray = None) -> AnyArray:
    """Poisson counts whose rates are multiplied by gammas of variance α.

    A rate too large for a count that can be fitted is taken as its own draw, so a fit to it counts as failed.
    """
    xp = namespace(variates.key)
    if alpha is not None:
        rate = rate * xp.where(alpha > 0, variates.gamma(1 / xp.maximum(alpha, LEAST_DRAWN)), 1.0)
    return xp.where(rate > 2 * LARGEST_COUNT, xp.rint(rate), variates.poisson(xp.minimum(rate, 2 * LARGEST_COUNT)))


def _draw_nbinom1(variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray) -> AnyArray:
    rate = _rate(mean) + LEAST_SHARE
    return mixed_poisson(variates, rate, dispersion / rate)


def _hazard(rate: AnyArray, dispersion: AnyArray = None) -> AnyArray:
    """−log P(y = 0) of a Poisson or negative binomial count."""
    return rate if dispersion is None else rate * log1p_ratio(dispersion * rate)


def _truncated(counts: Family) -> Family:
    """The Poisson or negative binomial family given y > 0. μ stays the mean before truncation."""

    def log_density(y: Array, trials: Array, mean: Array, **others: Array) -> Array:
        eta = jnp.maximum(mean, _LEAST_TRUNCATED)
        positive = -expm1(-_hazard(jnp.exp(jnp.minimum(eta, LARGEST_EXPONENT / 2)), **others))
        return counts.log_density(y, trials, mean=eta, **others) - log(positive) + (y - 1) * (mean - eta)

    def truncated_mean(mean: AnyArray, **others: AnyArray) -> AnyArray:
        rate = _rate(mean) + LEAST_SHARE
        return rate / -namespace(rate).expm1(-_hazard(rate, **others))

    def variance(trials: AnyArray, mean: AnyArray, dispersion: AnyArray = 0.0) -> AnyArray:
        own = truncated_mean(mean, dispersion=dispersion)
        return own * (1 - own + _rate(mean) * (1 + dispersion))

    def draw(variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray = None) -> AnyArray:
        """Events fall in a unit of time. Draw when the first one does, and then count those after it."""
        xp, rate = namespace(variates.key), _rate(mean)
        hazard = -xp.log1p(variates.uniform() * xp.expm1(-_hazard(rate, dispersion)))
        if dispersion is None:
            return 1 + mixed_poisson(variates, xp.maximum(rate - hazard, 0.0))
        alpha = xp.maximum(dispersion, LEAST_DRAWN)
        spent = xp.expm1(alpha * hazard) / alpha
        rest = xp.maximum(rate - spent, 0.0) * (1 + alpha) / (1 + alpha * spent)
        return 1 + mixed_poisson(variates, rest, dispersion / (1 + dispersion))

    return replace(
        counts,
        name=f"truncated_{counts.name}",
        holds="counts above zero",
        log_density=log_density,
        mean=truncated_mean,
        variance=variance,
        draw=draw,
        check=lambda values, trials: {**check_counts(values, trials), "exactly zero": values == 0},
        start=lambda y, trials: LOG.apply(namespace(y).maximum(y - 0.5, 0.5)),
        dispersion=counts.dispersion and replace(counts.dispersion, limit="truncated_poisson", moments=None),
        filler=1.0,
        linked=False,
        lowest=1.0,
        concave=not counts.dispersion,
        has_zeros=False,
    )


POISSON = Family(
    "poisson",
    LOG,
    holds="counts",
    log_density=poisson,
    constant=saturated_poisson,
    mean=lambda mean, **_: LOG.mean(mean),
    variance=lambda trials, mean, dispersion=0.0: (rate := LOG.mean(mean)) * (1 + dispersion * rate),
    draw=lambda variates, trials, mean, dispersion=None: mixed_poisson(variates, _rate(mean), dispersion),
    check=check_counts,
    start=lambda y, trials: LOG.apply(y + 0.5),
    lowest=0.0,
    discrete=True,
    concave=True,
    has_zeros=True,
)
NEGATIVE_BINOMIAL = replace(
    POISSON,
    name="negative_binomial",
    log_density=negative_binomial,
    split=_split_negative_binomial,
    dispersion=Dispersion("theta", "variance = mean + mean²/theta", -1, "poisson", _moments),
)
NBINOM1 = replace(
    POISSON,
    name="nbinom1",
    log_density=_nbinom1,
    split=_split_nbinom1,
    variance=lambda trials, mean, dispersion: LOG.mean(mean) * (1 + dispersion),
    draw=_draw_nbinom1,
    dispersion=Dispersion("phi", "variance = mean × (1 + phi)", 1, "poisson"),
    concave=False,
)
TRUNCATED_POISSON, TRUNCATED_NEGATIVE_BINOMIAL = _truncated(POISSON), _truncated(NEGATIVE_BINOMIAL)
