"""How sharply the likelihood determines the covariances of a linear mixed model.

The optimizer's compiled code gives the autodiff gradient at any point, so the Hessian is taken as its
differences and nothing more is compiled. In the optimizer's scaled coordinates one step suits every dataset.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jaxmix.mixed.covariance.unstructured import Information, Pattern
from jaxmix.mixed.linear.engine import Engine, Prepared
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.precision import in_float64

_STEP = 1e-4
_ONE_SIDED_STEP = 1e-5
_MOST_ROWS_CENTRAL = 20_000
_LOST = 1e-6
_FLAT = 1e-7


class Chart(NamedTuple):
    """Coordinates x, (datasets, n), in which the relative covariances have the square root `basis` × T(x)."""

    pattern: Pattern
    basis: Floats
    x: Floats

    @classmethod
    def around(cls, information: Information, factor: Floats) -> Self:
        """Chart the surroundings of square roots of shape (datasets, K, K)."""
        axes = information.pattern.principal_axes(factor @ factor.mT)
        return cls(information.pattern, *information.coordinates(*axes, 0.0)[:2])

    @property
    def free(self) -> Bools:
        """The coordinates that do not belong to a direction in which the variance is zero."""
        return self.x[:, self.pattern.on_diagonal][:, self.pattern.entries[1]] > _LOST

    def factor(self, x: Floats) -> Floats:
        return self.basis @ self.pattern.triangle(x)

    def tangent(self, step: Floats) -> Floats:
        """The derivative of the relative covariances along a step in x, (datasets, K, K)."""
        half = self.factor(step) @ self.factor(self.x).mT
        return half + half.mT


class Curvature(NamedTuple):
    """Independent errors of the estimated covariances, each of unit variance.

    Error r moves x by `errors[:, :, r]`, so errors errors' = 2H⁻¹ for the Hessian H of the profiled deviance. It
    moves log σ² by `log_dispersion[:, r]`, and the tracked values by `tracked[:, r]`. Given x, log σ² has a further
    error of variance 2 / `df`. Directions in which a variance is zero count as known.
    """

    chart: Chart
    errors: Floats
    log_dispersion: Floats
    tracked: Floats
    df: Floats

    def satterthwaite(self, log_slopes: Floats) -> Floats:
        """2 / Var(log σ²v), from the slopes of log v along each error, of shape (datasets, errors, values)."""
        total = log_slopes + self.log_dispersion[:, :, None]
        return 1 / ((total * total).sum(1) / 2 + 1 / self.df[:, None])


@in_float64
def measure_curvature(
    engine: Engine, prepared: Prepared, factor: Floats, track: Callable[[Floats], Floats] | None = None
) -> Curvature:
    """Differentiate at each dataset's optimum. `track` maps a `Solution.spread` to values with one row per point."""
    chart = Chart.around(engine.search.information, factor)
    count, size = chart.x.shape

    def at(x: Floats) -> tuple[Floats, Floats, Floats]:
        found = engine.search.evaluate(prepared.statistics, np.arange(count), chart.basis, x)
        own = track(found.aux.spread).reshape(count, -1) if track else np.empty((count, 0))
        rss = np.where(np.isfinite(found.value), found.aux.rss, np.nan)
        return np.asarray(found.gradient).T, np.log(rss)[:, None], own

    # A large fit takes only a few evaluations, and one-sided differences keep its summary from taking more.
    centre = at(chart.x) if engine.rows > _MOST_ROWS_CENTRAL else None
    length, slopes = _ONE_SIDED_STEP if centre else 2 * _STEP, []
    for step in (_ONE_SIDED_STEP if centre else _STEP) * np.eye(size):
        pairs = zip(at(chart.x + step), centre or at(chart.x - step), strict=True)
        slopes.append([(ahead - behind) / length for ahead, behind in pairs])
    hessian, log_rss, tracked = (np.stack(parts, axis=1) for parts in zip(*slopes, strict=True))
    free = chart.free
    errors = np.sqrt(2) * inverse_root(np.where(free[:, None] & free[:, :, None], np.nan_to_num(hessian), 0.0))
    return Curvature(chart, errors, (errors.mT @ log_rss)[:, :, 0], errors.mT @ tracked, prepared.df)


def inverse_root(matrix: Floats) -> Floats:
    """Return R with RR' the inverse of a symmetric matrix on the directions in which it is clearly positive."""
    diagonal = np.diagonal(matrix, axis1=-2, axis2=-1)
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, np.inf))[..., None]
    values, axes = np.linalg.eigh(scale * (matrix + matrix.mT) / 2 * scale.mT)
    return scale * axes / np.sqrt(np.where(values > _FLAT, values, np.inf))[..., None, :]


def coefficient_df(engine: Engine, prepared: Prepared, factor: Floats, variances: Floats) -> Floats:
    """Satterthwaite's degrees of freedom of coefficients whose variances over σ² are given, (datasets, columns)."""
    curvature = measure_curvature(engine, prepared, factor, engine.readout.variances)
    return curvature.satterthwaite(curvature.tracked / variances[:, None])
