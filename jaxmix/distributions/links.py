"""The links between a mean μ and its linear predictor η, in NumPy or, but for `slope`, in JAX."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from scipy import special

from jaxmix.numerics.arrays import AnyArray, Floats, namespace


@dataclass(frozen=True)
class Link:
    """μ = `mean`(η) with its derivative `slope`, and η = `apply`(μ). `ratio` names exp(β), where that has a name.

    `latent_variance`(mean, variance) is a row's own variance on the scale of η, from the moments of its response.
    """

    name: str
    apply: Callable[[AnyArray], AnyArray]
    mean: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    ratio: str | None
    latent_variance: Callable[[AnyArray, AnyArray], AnyArray]

    @property
    def is_share(self) -> bool:
        """Whether the mean lies between zero and one."""
        return bool(self.mean(np.array(100.0)) <= 1)


def _exp(eta: AnyArray) -> AnyArray:
    return namespace(eta).exp(namespace(eta).minimum(eta, 700.0))


def _log(mean: AnyArray) -> AnyArray:
    return namespace(mean).log(mean)


def _special(name: str) -> Callable[[AnyArray], AnyArray]:
    return lambda x: getattr(special if namespace(x) is np else jax.scipy.special, name)(x)


IDENTITY = Link("identity", lambda mean: mean, lambda eta: eta, np.ones_like, None, lambda _, variance: variance)
LOG = Link("log", _log, _exp, _exp, "rate ratio", lambda mean, variance: np.log1p(variance / mean**2))
LOGIT = Link(
    "logit",
    _special("logit"),
    _special("expit"),
    lambda eta: special.expit(eta) * special.expit(-eta),
    "odds ratio",
    lambda *_: np.pi**2 / 3,
)
PROBIT = Link(
    "probit",
    _special("ndtri"),
    _special("ndtr"),
    lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi),
    None,
    lambda *_: 1.0,
)
CLOGLOG = Link(
    "cloglog",
    lambda mean: _log(-namespace(mean).log1p(-mean)),
    lambda eta: -namespace(eta).expm1(-_exp(eta)),
    lambda eta: np.exp(eta - _exp(eta)),
    "hazard ratio",
    lambda *_: np.pi**2 / 6,
)
