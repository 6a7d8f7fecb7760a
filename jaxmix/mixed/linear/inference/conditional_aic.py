"""The conditional AIC of a linear mixed model, with Greven and Kneib's allowance for estimating the variances.

    cAIC = −2 log f(y | fitted values, σ) + 2 df,    df = 1 + Σ ∂fitted_i / ∂y_i

At fixed variances the residuals are e = Py, and the sum is the trace of the hat matrix I − P. Each independent error
r of the variances changes V by V_r, and adds (w'w − e'V_r e w'e / rss) / σ² to it, where w = P V_r e.
"""

from typing import Any, Self

import numpy as np

from jaxmix.errors import check_choice
from jaxmix.mixed.design.columns import Columns
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.linear.curvature import Curvature, measure_curvature
from jaxmix.mixed.linear.estimator import Estimates, Estimator
from jaxmix.mixed.linear.inference.operators import RowCovariance
from jaxmix.mixed.linear.reduction import Prepared
from jaxmix.mixed.linear.varying import weighted_rows
from jaxmix.mixed.solvers.planning import plan_sparse
from jaxmix.mixed.solvers.strata import StrataRoute
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.tiles import take_lanes
from jaxmix.results.datasets import Datasets

_VALUES_AT_ONCE = 1 << 16
_FIELDS = ("caic", "df", "cond_loglik", "hat_trace")


class ConditionalAIC(float):
    """The criterion as a number, with its parts as attributes or keys: `caic`, `df`, `cond_loglik`, `hat_trace`."""

    def __new__(cls, cond_loglik: float, df: float, hat_trace: float) -> Self:
        return super().__new__(cls, 2 * (df - cond_loglik))

    def __init__(self, cond_loglik: float, df: float, hat_trace: float) -> None:
        self.caic, self.cond_loglik, self.df, self.hat_trace = float(self), cond_loglik, df, hat_trace

    def __getnewargs__(self) -> Any:
        return self.cond_loglik, self.df, self.hat_trace

    def __getitem__(self, name: str) -> float:
        check_choice("field", name, _FIELDS)
        return getattr(self, name)

    def __repr__(self) -> str:
        return f"ConditionalAIC({', '.join(f'{name}={self[name]:.7g}' for name in _FIELDS)})"

    def __str__(self) -> str:
        return str(float(self))


class _Strata:
    """`RowCovariance` for a balanced design, where one coordinate per stratum replaces its rows."""

    def __init__(self, route: StrataRoute, factor: Floats) -> None:
        self._route = route
        self._variance = 1 + route.replication @ (factor * factor).sum(2).T

    def solve(self, vectors: Floats) -> Floats:
        return vectors / self._variance

    def derivative(self, direction: Floats, vectors: Floats) -> Floats:
        return (self._route.replication @ np.diagonal(direction, axis1=1, axis2=2).T) * vectors

    def hat_trace(self) -> Floats:
        return self._route.dimension.sum() - self._route.df @ (1 / self._variance)


def conditional_parts(
    nesting: Nesting, estimator: Estimator, prepared: Prepared, found: Estimates, datasets: Datasets
) -> Floats:
    """Return the conditional log-likelihood, df and the hat matrix's trace of each dataset, (3, datasets)."""
    # At σ = 0 the conditional likelihood is infinite, and would beat every other model's.
    good = np.flatnonzero(np.isfinite(found.sigma) & ~found.sigma_at_zero)
    design, factor = nesting.design, found.factor.transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        curvature = measure_curvature(estimator.search, estimator.readout, prepared, found.factor)
    design.residual.require_independent("The conditional AIC")
    parts, columns = np.full((3, len(factor)), np.nan), Columns.of(design, datasets.varied)
    if isinstance(route := estimator.route, StrataRoute):
        roots = (prepared.unit * np.sqrt(prepared.statistics.matrix[: len(route.df)]))[:, good]
        parts[:, good] = _trace(_Strata(route, factor[good]), roots, curvature, found.sigma, good)
    else:
        dense = len(design.names) + sum(design.groupings[index].size for index in nesting.order().crossed)
        step = (
            1
            if design.has_related or plan_sparse(nesting)
            else max(1, _VALUES_AT_ONCE // (len(design.source.rows) + dense**2))
        )
        for own in (good[first : first + step] for first in range(0, len(good), step)):
            covariance, residuals = _rows(nesting, columns, datasets.take(own), take_lanes(found, own))
            parts[:, own] = _trace(covariance, residuals, curvature, found.sigma, own)
    parts[0] += prepared.log_weights / 2 - prepared.nobs * np.log(2 * np.pi * found.sigma**2) / 2
    return parts


def _trace(
    covariance: RowCovariance | _Strata, response: Floats, curvature: Curvature, sigma: Floats, own: Any
) -> tuple[Floats, Floats, Floats]:
    """The part of the log-likelihood that is due to the residuals, df, and the hat matrix's trace."""
    residuals, hat_trace = covariance.solve(response) / sigma[own], covariance.hat_trace()
    df, curvature = (curvature.df[own] < np.inf) + hat_trace, curvature._replace(chart=take_lanes(curvature.chart, own))
    for error in curvature.errors[..., own].swapaxes(0, 1):
        changed = covariance.derivative(curvature.tangent(error).T, residuals)
        w = covariance.solve(changed)
        df = df + (w * w).sum(0) - (changed * residuals).sum(0) * (w * residuals).sum(0) / curvature.df[own]
    return -(residuals * residuals).sum(0) / 2, df, hat_trace


def _rows(nesting: Nesting, columns: Columns, datasets: Datasets, found: Estimates) -> tuple[RowCovariance, Floats]:
    """The covariance of some datasets' rows, and their scaled y − Xβ. A row that one lacks has a weight of zero."""
    tile = datasets.tile(0, datasets.count)
    with np.errstate(all="ignore"):
        x, y, *values = weighted_rows(columns.at(tile.covariates), tile.responses, tile.observed)[1]
    covariance = RowCovariance(nesting, found.factor.transpose(2, 0, 1), values, x)
    return covariance, y - (x * (nesting.design.basis.r @ found.coef)[:, None]).sum(0)
