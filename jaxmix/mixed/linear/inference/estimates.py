"""What inference needs of a linear mixed model: its estimates, and its criterion away from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxmix.inference.estimands import Estimands
from jaxmix.mixed.base.variances import random_variance
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.design.parameters import named_components
from jaxmix.mixed.fitting.information import Information
from jaxmix.numerics.arrays import Floats


@dataclass(frozen=True)
class LinearEstimates:
    """`factor` is a square root of the conditioned covariances over σ², and `unscaled_vcov` is the covariance over σ²
    of the coefficients on the design's orthonormal basis."""

    nesting: Nesting
    information: Information
    response: Floats
    coef: Floats
    unscaled_vcov: Floats
    factor: Floats
    sigma: float

    @property
    def design(self) -> MixedDesign:
        return self.nesting.design

    @property
    def marginal_residuals(self) -> Floats:
        """y − Xβ − offset, whitened."""
        design, offset = self.design, self.design.source.offset
        return design.residual.whiten(self.response - design.x @ self.coef - (0.0 if offset is None else offset))


class Profiled(NamedTuple):
    """The criterion at some covariances, with β and σ at their best, with the points last.

    `gradient` is that of −2 log L, and `gamma` holds the coefficients on the design's orthonormal basis.
    """

    loglik: Floats
    gradient: Floats
    sigma: Floats
    gamma: Floats
    unscaled_vcov: Floats


class Strata(NamedTuple):
    """The error strata of a balanced design: their sums of squares, df, and multiples of each variance."""

    squares: Floats
    df: Floats
    replication: Floats


Criterion = Callable[[Floats, Floats], Profiled]
"""Evaluates the covariances with the square roots basis × root(θ), for bases (K, K, points) and θ (n, points)."""


def linear_estimands(design: MixedDesign, coef: Floats, factor: Floats, sigma: Floats) -> Estimands:
    """The parameters of a linear model and its intraclass correlation, from arrays with one row per point."""
    random = random_variance(design, factor)
    others = {"sigma": sigma, "icc": random / (random + design.residual.mean_variance)}
    return Estimands(design.names, coef, {**named_components(design, factor * sigma[:, None, None]), **others})
