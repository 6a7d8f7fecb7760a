"""The links between a mean μ and its linear predictor η, in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from jaxmix.numerics.arrays import Floats


@dataclass(frozen=True)
class Link:
    """μ = `mean`(η) with its derivative `slope`, and η = `apply`(μ). `ratio` names exp(β), where that has a name.

    `latent_variance`(mean μ, α) is a row's own variance on the scale of η.
    """

    name: str
    apply: Callable[[Floats], Floats]
    mean: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    ratio: str | None
    latent_variance: Callable[[float, float], float]


def _exp(eta: Floats) -> Floats:
    return np.exp(np.minimum(eta, 700.0))


LOG = Link("log", np.log, _exp, _exp, "rate ratio", lambda mean, alpha: np.log1p(1 / mean + alpha))
LOGIT = Link(
    "logit",
    special.logit,
    special.expit,
    lambda eta: special.expit(eta) * special.expit(-eta),
    "odds ratio",
    lambda *_: np.pi**2 / 3,
)
PROBIT = Link(
    "probit", special.ndtri, special.ndtr, lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi), None, lambda *_: 1.0
)
CLOGLOG = Link(
    "cloglog",
    lambda mean: np.log(-np.log1p(-mean)),
    lambda eta: -np.expm1(-_exp(eta)),
    lambda eta: np.exp(eta - _exp(eta)),
    "hazard ratio",
    lambda *_: np.pi**2 / 6,
)
