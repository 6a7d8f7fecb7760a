"""Successes among trials: the binomial and beta-binomial families. y is the share of successes."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxmix.distributions.counts import LEAST_DRAWN, check_counts, poisson, saturated_poisson
from jaxmix.distributions.links import LOGIT, Link
from jaxmix.distributions.record import Dispersion, Family, Split
from jaxmix.distributions.shares import LEAST_SHARE, LOG_SHARES, LogShares, plain_shares
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.elementary import softplus
from jaxmix.numerics.rising import log_rising
from jaxmix.numerics.variates import Variates


def _logistic(y: Array, trials: Array, mean: Array) -> Array:
    """`_binomial` under the logit link, with one softplus in place of two."""
    return trials * (y * mean - softplus(mean))


def _binomial(shares: LogShares, y: Array, trials: Array, mean: Array) -> Array:
    """n (y log p + (1 − y) log(1 − p)), for a proportion y of n trials."""
    success, failure = shares(mean)
    return trials * (y * success + (1 - y) * failure)


def _log_choose(y: AnyArray, trials: AnyArray) -> AnyArray:
    xp = namespace(y)
    saturated = sum(xp.where(p > 0, p * xp.log(xp.where(p > 0, p, 1.0)), -1 / trials) for p in (y, 1 - y))
    return _saturated_binomial(y, trials) - trials * saturated


def _vast_binomial(shares: LogShares, y: Array, trials: Array, mean: Array) -> Array:
    """`_binomial` less its value near p = y. Successes and failures are Poisson counts, given their sum."""
    successes, (success, failure) = jnp.rint(y * trials), (jnp.log(trials) + share for share in shares(mean))
    return poisson(successes, trials, success) + poisson(trials - successes, trials, failure)


def _saturated_binomial(y: AnyArray, trials: AnyArray) -> AnyArray:
    successes = namespace(y).rint(y * trials)
    return saturated_poisson(successes) + saturated_poisson(trials - successes) - saturated_poisson(trials)


def _successes(variates: Variates, trials: AnyArray, p: AnyArray) -> AnyArray:
    return variates.bernoulli(p) if trials is None else variates.binomial(trials, p)


def binomial(link: Link) -> Family:
    precise = Family(
        "binomial",
        link,
        holds="successes among trials",
        log_density=partial(_vast_binomial, LOG_SHARES[link]),
        constant=_saturated_binomial,
        mean=lambda mean, **_: link.mean(mean),
        variance=lambda trials, mean: (p := link.mean(mean)) * (1 - p) / trials,
        draw=lambda variates, trials, mean: _successes(variates, trials, link.mean(mean)),
        check=lambda counts, trials: {**check_counts(counts, trials), "more successes than trials": counts > trials},
        # Half a success and half a failure keep the start finite.
        start=lambda y, trials: link.apply((y * trials + 0.5) / (trials + 1)),
        lowest=0.0,
        highest=1.0,
        bounded=True,
        discrete=True,
        concave=True,
        has_zeros=True,
    )
    plain = _logistic if link is LOGIT else partial(_binomial, LOG_SHARES[link])
    return replace(precise, log_density=plain, constant=_log_choose, precise=precise)


def beta_binomial(link: Link) -> Family:
    """Each row's probability is Beta(p/α, (1 − p)/α). As in Pólya's urn, each trial adds α to its own outcome."""

    def log_density(y: Array, trials: Array, mean: Array, dispersion: Array) -> Array:
        successes, (p, q) = jnp.rint(y * trials), plain_shares(link, mean)
        return log_rising(p, dispersion, successes) + log_rising(q, dispersion, trials - successes)

    def split(y: Array, trials: Array, dispersion: Array) -> Split:
        return {"dispersion": dispersion}, -log_rising(1.0, dispersion, trials)

    def variance(trials: AnyArray, mean: AnyArray, dispersion: AnyArray) -> AnyArray:
        return (p := link.mean(mean)) * (1 - p) * (1 / trials + dispersion) / (1 + dispersion)

    def draw(variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray) -> AnyArray:
        p, precision = link.mean(mean), 1 / namespace(variates.key).maximum(dispersion, LEAST_DRAWN)
        return _successes(
            variates, trials, variates.beta(p * precision + LEAST_SHARE, (1 - p) * precision + LEAST_SHARE)
        )

    return replace(
        binomial(link),
        name="beta_binomial",
        log_density=log_density,
        split=split,
        variance=variance,
        draw=draw,
        dispersion=Dispersion("phi", "precision; two trials of a row correlate by 1/(1 + phi)", -1, "binomial"),
        concave=False,
        precise=None,
    )
