"""What inference needs of a linear mixed model: its estimates, and its criterion away from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxmix.inference.estimands import Estimands
from jaxmix.mixed.base.variances import heritabilities, random_variance
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.design.parameters import named_components
from jaxmix.mixed.fitting.information import Information
from jaxmix.numerics.arrays import Floats, Ints

SIGMA_AT_ZERO = (
    "Singular fit: σ is estimated as zero, since the random effects can fit every row. The coefficients and their "
    "tests hold, but the data cannot tell noise from those effects. So the effects look exactly known, and the "
    "conditional R², ICC, cAIC and intervals for fitted groups are blank. confint shows how large σ may be. Drop a "
    "random effect, or measure each group more often."
)


@dataclass(frozen=True)
class LinearEstimates:
    """`factor` is a square root of the conditioned covariances over σ², and `unscaled_vcov` is the covariance over σ²
    of the coefficients on the design's orthonormal basis. With `sigma_at_zero`, `sigma` is a tiny stand-in."""

    nesting: Nesting
    information: Information
    response: Floats
    coef: Floats
    unscaled_vcov: Floats
    factor: Floats
    sigma: float
    sigma_at_zero: bool

    @property
    def design(self) -> MixedDesign:
        return self.nesting.design

    def whiten(self, columns: Floats) -> Floats:
        return self.design.residual.whiten(columns)

    @property
    def whitened_x(self) -> Floats:
        """The columns whose coefficients have `unscaled_vcov`."""
        return self.design.basis.q

    @property
    def units(self) -> dict[str, Ints]:
        """The factors within whose levels the rows are correlated."""
        return {grouping.name: grouping.codes for grouping in self.design.groupings}

    @property
    def marginal_residuals(self) -> Floats:
        """y − Xβ − offset, whitened."""
        design, offset = self.design, self.design.source.offset
        return self.whiten(self.response - design.x @ self.coef - (0.0 if offset is None else offset))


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

Slopes = Callable[[Floats, Floats, Floats], Profiled]
"""A `Criterion` for one point and a contrast on the orthonormal basis of X. Its `gradient` has a first axis more, for
−2 log L, σ, the contrast, and its variance over σ²."""


def linear_estimands(
    design: MixedDesign, coef: Floats, factor: Floats, sigma: Floats, at_zero: Any = False
) -> Estimands:
    """The parameters of a linear model and its intraclass correlation, from arrays with one row per point."""
    random = random_variance(design, factor)
    others = {
        **({"sigma": np.where(at_zero, 0.0, sigma)} if design.source.sigma is None else {}),
        **heritabilities(design, factor, np.where(at_zero, 0.0, design.residual.mean_variance)),
        "icc": np.where(at_zero, 1.0, random / (random + design.residual.mean_variance)),
    }
    return Estimands(design.names, coef, {**named_components(design, factor * sigma[:, None, None]), **others})
