"""The probabilities p and 1 − p under each link, in JAX, with their digits and derivatives kept far into the tails."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.distributions.links import CLOGLOG, LOGIT, PROBIT, Link
from jaxmix.numerics.elementary import log1p, logistic_pair, softplus

LARGEST_EXPONENT = 200.0
# Third derivatives of its logarithm are still finite.
LEAST_SHARE = 1e-60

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
    return success, -jnp.exp(jnp.minimum(eta, LARGEST_EXPONENT))


LOG_SHARES: dict[Link, LogShares] = {LOGIT: logit_shares, PROBIT: probit_shares, CLOGLOG: cloglog_shares}


def plain_shares(link: Link, eta: Array) -> tuple[Array, Array]:
    """p and 1 − p themselves, which are never quite zero."""
    p, q = logistic_pair(eta) if link is LOGIT else map(jnp.exp, LOG_SHARES[link](eta))
    return p + LEAST_SHARE, q + LEAST_SHARE
