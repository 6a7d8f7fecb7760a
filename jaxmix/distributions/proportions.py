"""Proportions that are no shares of trials: the beta family, and Kubinec's (2023) ordered beta, which has 0 and 1."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.distributions import ordinal
from jaxmix.distributions.links import LOGIT, Link
from jaxmix.distributions.record import Dispersion, Family, Shape, Split
from jaxmix.distributions.shares import LEAST_SHARE, plain_shares
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.elementary import log, log1p, reciprocal
from jaxmix.numerics.gamma import log_gammas
from jaxmix.numerics.variates import Variates

_PRECISION = Dispersion("phi", "precision; variance = mean × (1 - mean)/(1 + phi)", -1)
_LEAST_ODDS = 1e-9


def beta(link: Link) -> Family:
    """Beta(μ/α, (1 − μ)/α)"""

    def log_density(y: Array, trials: Array, mean: Array, precision: Array, log_odds: Array) -> Array:
        a, b = (precision * share for share in plain_shares(link, mean))
        return a * log_odds - log_gammas(a, b)

    def split(y: Array, trials: Array, dispersion: Array) -> Split:
        precision, log_y, log_rest = reciprocal(dispersion), log(y), log1p(-y)
        term = log_gammas(precision) + (precision - 1) * log_rest - log_y
        return {"precision": precision, "log_odds": log_y - log_rest}, term

    def draw(variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray) -> AnyArray:
        """A draw that would round to 0 or 1 becomes the nearest number inside."""
        p = link.mean(mean)
        drawn = variates.beta(p / dispersion + LEAST_SHARE, (1 - p) / dispersion + LEAST_SHARE)
        return namespace(drawn).clip(drawn, 1e-300, np.nextafter(1.0, 0.0))

    return Family(
        "beta",
        link,
        holds="proportions strictly between 0 and 1",
        log_density=log_density,
        split=split,
        mean=lambda mean, **_: link.mean(mean),
        variance=lambda trials, mean, dispersion: (p := link.mean(mean)) * (1 - p) * dispersion / (1 + dispersion),
        draw=draw,
        check=lambda y, trials: {"negative": y < 0, "above one": y > 1, "exactly zero": y == 0, "exactly one": y == 1},
        start=lambda y, trials: link.apply(0.01 + 0.98 * y),
        dispersion=_PRECISION,
        filler=0.5,
    )


def _cutpoints(free: AnyArray) -> AnyArray:
    """The free parameters are about the square roots of the odds of a zero and of a one at η = 0.

    So data without zeros or without ones have an ordinary optimum, and the cutpoints can never cross.
    """
    xp, odds = namespace(free), free**2 + LEAST_SHARE
    shrinkage = xp.log1p(odds[0] * odds[1]) / 2
    return xp.stack([xp.log(odds[0]) - shrinkage, shrinkage - xp.log(odds[1])])


def _reported_cutpoints(free: AnyArray) -> AnyArray:
    points = _cutpoints(free)
    return namespace(free).where(_is_absent(free), np.inf * namespace(free).sign(points), points)


def _is_absent(free: AnyArray) -> AnyArray:
    return free**2 < _LEAST_ODDS


def _free_cutpoints(points: AnyArray) -> AnyArray:
    xp = namespace(points)
    between = -xp.expm1(points[0] - points[1])
    return xp.exp(xp.stack([points[0], -points[1]]) / 2) * xp.where(between > 0, between, np.nan) ** -0.25


def ordered_beta() -> Family:
    """Zeros, values inside and ones are three ordered categories under the same η as the beta values inside."""
    inner = beta(LOGIT)

    def is_inside(y: AnyArray) -> AnyArray:
        return (y > 0) & (y < 1)

    def log_density(y: Array, trials: Array, mean: Array, lower: Array, upper: Array, **others: Array) -> Array:
        inside = jnp.where(is_inside(y), inner.log_density(y, trials, mean, **others), 0.0)
        return ordinal.log_interval(LOGIT, mean, lower, upper) + inside

    def split(y: Array, trials: Array, dispersion: Array, shape: Array) -> Split:
        ends = ordinal.interval_ends(jnp.where(is_inside(y), 1.0, 2 * y), _cutpoints(shape))
        others, term = inner.split(jnp.where(is_inside(y), y, inner.filler), trials, dispersion)
        return ends | others, jnp.where(is_inside(y), term - log1p((shape[0] * shape[1]) ** 2), 0.0)

    def overall(mean: AnyArray, shape: AnyArray, **_: AnyArray) -> AnyArray:
        _, inside, one = ordinal.interval_probabilities(LOGIT, mean, _cutpoints(shape))
        return one + inside * LOGIT.mean(mean)

    def variance(trials: AnyArray, mean: AnyArray, dispersion: AnyArray, shape: AnyArray) -> AnyArray:
        (zero, inside, one), centre = (
            ordinal.interval_probabilities(LOGIT, mean, _cutpoints(shape)),
            overall(mean, shape),
        )
        spread = inner.variance(trials, mean, dispersion) + (LOGIT.mean(mean) - centre) ** 2
        return zero * centre**2 + inside * spread + one * (1 - centre) ** 2

    def draw(variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray, shape: AnyArray) -> AnyArray:
        category = ordinal.draw_interval(LOGIT, variates, mean, _cutpoints(shape))
        return namespace(category).where(category == 1, inner.draw(variates, trials, mean, dispersion), category / 2)

    def start(y: AnyArray, weight: AnyArray) -> AnyArray:
        zeros, inside, ones = (ordinal.weighted_sum(kind, weight) + 0.1 for kind in (y == 0, is_inside(y), y == 1))
        centre = LOGIT.apply((ordinal.weighted_sum(y * is_inside(y), weight) + 0.05) / inside)
        shares = namespace(y).stack([zeros, zeros + inside]) / (zeros + inside + ones)
        return _free_cutpoints(centre + LOGIT.apply(shares))

    return Family(
        "ordered_beta",
        LOGIT,
        holds="proportions with exact zeros and ones",
        log_density=log_density,
        split=split,
        mean=overall,
        variance=variance,
        draw=draw,
        check=lambda y, trials: {"negative": y < 0, "above one": y > 1},
        needs=lambda y: {"a value between 0 and 1": is_inside(y)},
        start=lambda y, trials: LOGIT.apply(0.05 + 0.9 * y),
        dispersion=Dispersion("phi", "precision of the values between 0 and 1", -1),
        shape=Shape(
            "cutpoints",
            ("lower", "upper"),
            "rising",
            _reported_cutpoints,
            _free_cutpoints,
            start,
            _is_absent,
            "a cutpoint is infinite, since the response never takes the value at that end. That is a valid estimate.",
        ),
        filler=0.5,
        linked=False,
        lowest=0.0,
        highest=1.0,
        has_zeros=True,
    )
