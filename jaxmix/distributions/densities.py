"""The log densities of the families, as JAX functions of a row's response, its trials and its predictors.

Those of counts are measured from the saturated fit, μ = y. Written as y log μ − μ, a count of 10¹² would lose all
but two decimals of its log density to rounding.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.elementary import expm1, log1p, reciprocal, softplus, stirling_remainder
from jaxmix.numerics.precision import broadcasting

_LARGEST_EXPONENT = 200.0
# This keeps θ finite, and changes no digit that matters even at the largest count.
_LEAST_DISPERSION = 1e-26

LogShares = Callable[[Array], tuple[Array, Array]]
"""Maps η to log p and log(1 − p)."""


def logit_shares(eta: Array) -> tuple[Array, Array]:
    return -softplus(-eta), -softplus(eta)


def probit_shares(eta: Array) -> tuple[Array, Array]:
    # Beyond 35 standard deviations the tail underflows, so its logarithm goes on as the leading terms.
    size = jnp.where(eta > 0, eta, -eta)
    near, far = jnp.where(size < 35, size, 35.0), jnp.where(size < 35, 35.0, size)
    tail = jax.lax.erfc(near * np.sqrt(0.5)) / 2
    likely, unlikely = log1p(-tail), _log(tail) - (far * far - 35.0**2) / 2 - jnp.log(far / 35)
    return jnp.where(eta > 0, likely, unlikely), jnp.where(eta > 0, unlikely, likely)


@jax.custom_jvp
def _log(x: Array) -> Array:
    """A logarithm whose higher derivatives do not overflow where x is tiny."""
    return jnp.log(x)


_log.defjvps(lambda change, _, x: change * jnp.exp(-_log(x)))


def cloglog_shares(eta: Array) -> tuple[Array, Array]:
    success = jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(eta, -30.0, 5.0)))) + jnp.minimum(eta + 30, 0.0)
    return success, -jnp.exp(jnp.minimum(eta, _LARGEST_EXPONENT))


def logistic(y: Array, trials: Array, mean: Array) -> Array:
    """`binomial` under the logit link, with one softplus in place of two."""
    return trials * (y * mean - softplus(mean))


def binomial(shares: LogShares, y: Array, trials: Array, mean: Array) -> Array:
    """n (y log p + (1 − y) log(1 − p)), for a proportion y of n trials."""
    success, failure = shares(mean)
    return trials * (y * success + (1 - y) * failure)


def log_choose(y: AnyArray, trials: AnyArray) -> AnyArray:
    xp = namespace(y)
    saturated = sum(xp.where(p > 0, p * xp.log(xp.where(p > 0, p, 1.0)), -1 / trials) for p in (y, 1 - y))
    return saturated_binomial(y, trials) - trials * saturated


def vast_binomial(shares: LogShares, y: Array, trials: Array, mean: Array) -> Array:
    """`binomial` less its value near p = y. Successes and failures are Poisson counts, given their sum."""
    successes, (success, failure) = jnp.rint(y * trials), (jnp.log(trials) + share for share in shares(mean))
    return poisson(successes, trials, success) + poisson(trials - successes, trials, failure)


def saturated_binomial(y: AnyArray, trials: AnyArray) -> AnyArray:
    successes = namespace(y).rint(y * trials)
    return saturated_poisson(successes) + saturated_poisson(trials - successes) - saturated_poisson(trials)


def poisson(y: Array, trials: Array, mean: Array) -> Array:
    """y d − m (exp d − 1), for m = max(y, 1) and d = log(μ/m)."""
    anchor = jnp.maximum(y, 1.0)
    excess = mean - jnp.log(anchor)
    return y * excess - anchor * expm1(jnp.where(excess < _LARGEST_EXPONENT, excess, _LARGEST_EXPONENT))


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
    capped = jnp.minimum(excess, _LARGEST_EXPONENT)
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
    excess = jnp.minimum(eta - jnp.log(anchor), _LARGEST_EXPONENT / 2)
    mean = anchor * jnp.exp(excess)
    inverse = reciprocal(mean + theta)
    gap = anchor * expm1(excess) * inverse * reciprocal(anchor + theta)
    change = theta * inverse * (y - mean) * in_eta + ((y + theta) * gap - ratio) * in_theta
    return (value, ratio), (change, mean * inverse * in_eta - gap * in_theta)


def negative_binomial(y: Array, trials: Array, mean: Array, dispersion: Array) -> Array:
    """The log density less its value at μ = max(y, 1)."""
    return _negative_binomial(y, mean, 1 / (dispersion + _LEAST_DISPERSION))[0]


def negative_binomial_term(y: Array, dispersion: Array) -> Array:
    """The log density at μ = max(y, 1), less `saturated_poisson`."""
    alpha = dispersion + _LEAST_DISPERSION
    theta, inflation = 1 / alpha, log1p(jnp.maximum(y, 1.0) * alpha)
    return jnp.where(
        y > 0, stirling_remainder(y + theta) - stirling_remainder(theta) - inflation / 2, 1 - theta * inflation
    )


def negative_binomial_moments(
    y: Array, eta: Array, weight: Array, alpha: Array, inflation: Array
) -> tuple[Array, Array]:
    """Regress (y − μ)² − μ on μ². Return α, kept a standard error above zero, and the information about it."""
    mean = jnp.exp(jnp.minimum(eta, 40.0))
    precision = weight / (1 + alpha * mean) ** 2
    information = jnp.sum(precision * mean**2, axis=(0, 1)) / 2
    excess = jnp.sum(precision * (inflation * (y - mean) ** 2 - mean), axis=(0, 1)) / 2
    return jnp.clip(excess / information, jnp.minimum(information**-0.5, 1.0), 10.0), information
