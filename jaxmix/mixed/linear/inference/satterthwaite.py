"""Satterthwaite's degrees of freedom for contrasts of the coefficients."""

from functools import cached_property

import numpy as np

from jaxmix.inference.uncertainty import Uncertainty, combined_df, quadratic
from jaxmix.mixed.linear.curvature import Curvature
from jaxmix.numerics.arrays import Floats


class Satterthwaite(Uncertainty):
    """Each estimated variance is taken for a multiple of the chi-square that has its sampling variance.

    `curvature` tracks `unscaled_vcov`, the covariance of γ over σ².
    """

    def __init__(
        self, coef: Floats, unscaled_vcov: Floats, sigma: float, to_coef: Floats, curvature: Curvature
    ) -> None:
        super().__init__(coef, sigma**2 * unscaled_vcov, to_coef)
        self._unscaled_vcov, self._curvature = unscaled_vcov, curvature

    def _df(self, rows: Floats) -> Floats:
        slopes = [quadratic(rows, slope.reshape(self._unscaled_vcov.shape)) for slope in self._curvature.tracked]
        relative = np.reshape(slopes, (len(slopes), len(rows))) / quadratic(rows, self._unscaled_vcov)
        return self._curvature.satterthwaite(relative[..., None])[:, 0]

    @cached_property
    def _root(self) -> Floats:
        return np.linalg.cholesky(self._unscaled_vcov)

    def _denominator(self, rows: Floats) -> tuple[float, float]:
        axes = np.linalg.svd(rows @ self._root, full_matrices=False)[0]
        return float(combined_df(self._df(axes.T @ rows))), 1.0
