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
        check=lambda y, trials: {"negative": y < 0, "above one": y > 1, "zero": y == 0, "one": y == 1},
        start=lambda y, trials: link.apply(0.01 + 0.98 * y),
        dispersion=_PRECISION,
        filler=0.5,
    )


def ordered_beta() -> Family:
    """Zeros, values inside and ones are three ordered categories under the same η as the beta values inside."""
    inner = beta(LOGIT)

    def is_inside(y: AnyArray) -> AnyArray:
        return (y > 0) & (y < 1)

    def log_density(y: Array, trials: Array, mean: Array, lower: Array, upper: Array, **others: Array) -> Array:
        inside = jnp.where(is_inside(y), inner.log_density(y, trials, mean, **others), 0.0)
        return ordinal.log_interval(LOGIT, mean, lower, upper) + inside

    def split(y: Array, trials: Array, dispersion: Array, shape: Array) -> Split:
        ends, factor = ordinal.split_interval(LOGIT, jnp.where(is_inside(y), 1.0, 2 * y), shape)
        others, term = inner.split(jnp.where(is_inside(y), y, inner.filler), trials, dispersion)
        return ends | others, factor + jnp.where(is_inside(y), term, 0.0)

    def overall(mean: AnyArray, shape: AnyArray, **_: AnyArray) -> AnyArray:
        _, inside, one = ordinal.interval_probabilities(LOGIT, mean, shape)
        return one + inside * LOGIT.mean(mean)

    def variance(trials: AnyArray, mean: AnyArray, dispersion: AnyArray, shape: AnyArray) -> AnyArray:
        (zero, inside, one), centre = ordinal.interval_probabilities(LOGIT, mean, shape), overall(mean, shape)
        spread = inner.variance(trials, mean, dispersion) + (LOGIT.mean(mean) - centre) ** 2
        return zero * centre**2 + inside * spread + one * (1 - centre) ** 2

    def draw(variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray, shape: AnyArray) -> AnyArray:
        category = ordinal.draw_interval(LOGIT, variates, mean, shape)
        return namespace(category).where(category == 1, inner.draw(variates, trials, mean, dispersion), category / 2)

    def start(y: AnyArray, weight: AnyArray) -> AnyArray:
        zeros, inside, ones = (ordinal.weighted_sum(kind, weight) + 0.1 for kind in (y == 0, is_inside(y), y == 1))
        centre = LOGIT.apply((ordinal.weighted_sum(y * is_inside(y), weight) + 0.05) / inside)
        shares = namespace(y).stack([zeros, zeros + inside]) / (zeros + inside + ones)
        return ordinal.free_cutpoints(centre + LOGIT.apply(shares))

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
        needs=lambda y: {"0": y == 0, "a value between 0 and 1": is_inside(y), "1": y == 1},
        start=lambda y, trials: LOGIT.apply(0.05 + 0.9 * y),
        dispersion=Dispersion("phi", "precision of the values between 0 and 1", -1),
        shape=Shape("cutpoints", ("lower", "upper"), "rising", ordinal.cutpoints, ordinal.free_cutpoints, start),
        filler=0.5,
        lowest=0.0,
        highest=1.0,
        has_zeros=True,
    )
