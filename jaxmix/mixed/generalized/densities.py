"""The log densities of the families, as JAX functions of a row's response, its trials and its predictors.

Those of counts are measured from the saturated fit, μ = y. Written as y log μ − μ, a count of 10¹² would lose all
but two decimals of its log density to rounding.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.elementary import expm1, log1p, softplus, stirling_remainder
from jaxmix.numerics.namespace import AnyArray, namespace

_LARGEST_EXPONENT = 200.0
# A row's αy is at least this, which keeps θ finite and changes no digit that matters.
_LEAST_EXCESS = 1e-12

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
    saturated = sum(share * xp.log(xp.where(share > 0, share, 1.0)) for share in (y, 1 - y))
    return saturated_binomial(y, trials) - trials * saturated


def vast_binomial(shares: LogShares, y: Array, trials: Array, mean: Array) -> Array:
    """`binomial` less its value at p = y. Successes and failures are Poisson counts, given their sum."""
    success, failure = shares(mean)
    return trials * (poisson(y, trials, success) + poisson(1 - y, trials, failure))


def saturated_binomial(y: AnyArray, trials: AnyArray) -> AnyArray:
    successes = namespace(y).rint(y * trials)
    return saturated_poisson(successes) + saturated_poisson(trials - successes) - saturated_poisson(trials)


def poisson(y: Array, trials: Array, mean: Array) -> Array:
    """y d − y (exp d − 1), for d = log(μ/y); and −μ where y is zero."""
    excess = mean - jnp.log(jnp.where(y > 0, y, 1.0))
    capped = jnp.where(excess < _LARGEST_EXPONENT, excess, _LARGEST_EXPONENT)
    return jnp.where(y > 0, y * (excess - expm1(capped)), -jnp.exp(capped))


def saturated_poisson(y: AnyArray, trials: AnyArray = None) -> AnyArray:
    """y log y − y − log y!"""
    xp = namespace(y)
    positive = xp.maximum(y, 1.0)
    return xp.where(y > 0, -xp.log(2 * np.pi * positive) / 2 - stirling_remainder(positive), 0.0)


def negative_binomial(y: Array, trials: Array, mean: Array, dispersion: Array) -> Array:
    """y d − (y + θ) log(1 + q (exp d − 1)), for θ = 1/α, m = max(y, 1), d = log(μ/m) and q = m / (m + θ).

    Where m > θ the two terms nearly cancel, and the equal form in (θ, −d, 1 − q) takes the place of (y, d, q).
    """
    anchor, theta = _anchor_and_shape(y, dispersion)
    turned = anchor > theta
    excess = jnp.where(turned, -1.0, 1.0) * (mean - jnp.log(anchor))
    share = jnp.where(turned, theta, anchor) / (anchor + theta)
    cap = _LARGEST_EXPONENT / 2
    capped, beyond = jnp.where(excess < cap, excess, cap), jnp.where(excess < cap, 0.0, excess - cap)
    return jnp.where(turned, theta, y) * excess - (y + theta) * (log1p(share * expm1(capped)) + beyond)


def negative_binomial_term(y: Array, dispersion: Array) -> Array:
    """The log density at μ = max(y, 1), less `saturated_poisson`."""
    anchor, theta = _anchor_and_shape(y, dispersion)
    inflation = log1p(anchor / theta)
    return jnp.where(
        y > 0, stirling_remainder(y + theta) - stirling_remainder(theta) - inflation / 2, -theta * inflation
    )


def _anchor_and_shape(y: Array, dispersion: Array) -> tuple[Array, Array]:
    anchor = jnp.maximum(y, 1.0)
    return anchor, 1 / (dispersion + _LEAST_EXCESS / anchor)


def negative_binomial_moments(
    y: Array, eta: Array, weight: Array, alpha: Array, inflation: Array
) -> tuple[Array, Array]:
    """Regress (y − μ)² − μ on μ². Return α, kept a standard error above zero, and the information about it."""
    mean = jnp.exp(jnp.minimum(eta, 40.0))
    precision = weight / (1 + alpha * mean) ** 2
    information = jnp.sum(precision * mean**2, axis=(0, 1)) / 2
    excess = jnp.sum(precision * (inflation * (y - mean) ** 2 - mean), axis=(0, 1)) / 2
    return jnp.clip(excess / information, jnp.minimum(information**-0.5, 1.0), 10.0), information
