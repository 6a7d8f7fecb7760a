"""How sharply the likelihood determines the covariances of a linear mixed model, in NumPy or in compiled code.

The Hessian is taken as differences of the autodiff gradient, so a small job compiles nothing beyond its descent. In the
optimizer's scaled coordinates one step suits every dataset. Arrays have the lanes last.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmix.mixed.covariance.structures import Chart
from jaxmix.mixed.fitting.information import Information
from jaxmix.mixed.fitting.optimum import Search
from jaxmix.mixed.likelihood import Solution
from jaxmix.mixed.linear.reduction import Prepared
from jaxmix.mixed.solvers.route import Readout
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.control import map_first_axis
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.lanes import matmul, transpose

FLAT = 1e-7

_STEP = 1e-4
_ONE_SIDED_STEP = 1e-5
_MOST_ROWS_CENTRAL = 20_000
_SADDLE = -1e-2


class Curvature(NamedTuple):
    """Independent errors of the estimated covariances, each of unit variance.

    Error r moves θ by `errors[:, r]`, so errors errors' = 2H⁻¹ for the Hessian H of the profiled deviance. It moves
    log σ² by `log_dispersion[r]`, and the tracked values by `tracked[r]`. Given θ, log σ² has a further error of
    variance 2 / `df`. Directions in which a variance is zero count as known. Where H shows no minimum, all is NaN.
    `centre` has the tracked values themselves.
    """

    information: Information
    chart: Chart
    errors: AnyArray
    log_dispersion: AnyArray
    tracked: AnyArray
    df: AnyArray
    centre: AnyArray = None

    def satterthwaite(self, log_slopes: AnyArray) -> AnyArray:
        """2 / Var(log σ²v), from the slopes of log v along each error, of shape (errors, values, lanes)."""
        total = log_slopes + self.log_dispersion[:, None]
        with np.errstate(divide="ignore"):
            return 1 / ((total * total).sum(0) / 2 + 1 / self.df)

    @property
    def longest_error(self) -> float:
        """At least one. It is far more where σ is near zero, and a step of differences must be that much shorter."""
        return float(np.fmax(1.0, abs(self.errors).max(initial=0.0)))

    def factor(self, step: AnyArray) -> AnyArray:
        """The square root of the relative covariances a step away in θ."""
        return self.information.factor(self.chart.basis, self.chart.theta + step)

    def tangent(self, step: AnyArray) -> AnyArray:
        """The derivative of the relative covariances along a step in θ, (K, K, lanes)."""
        half = matmul(self.factor(_STEP * step) - self.factor(-_STEP * step), transpose(self.factor(0.0)))
        return (half + transpose(half)) / (2 * _STEP)


def measure_curvature(
    search: Search,
    readout: Readout,
    prepared: Prepared,
    factor: AnyArray,
    track: Callable[[Solution], AnyArray] = lambda solution: solution.shift[:0],
) -> Curvature:
    """Differentiate at each dataset's optimum, whose covariances have the square root `factor`."""
    information, xp = search.information, namespace(factor)
    chart = information.chart(information.covariance.spectrum_of_root(factor))
    (size, lanes), blank = chart.theta.shape, readout.blank(factor)

    def at(step: AnyArray) -> AnyArray:
        x = chart.theta + step[:, None]
        value, gradient, solution = search.criterion.evaluate(prepared.statistics, chart.basis, x, blank)
        rss = xp.where(value < np.inf, solution.rss, np.nan)
        return xp.concatenate([gradient, rss[None], track(solution).reshape(-1, lanes)])

    # A large fit takes only a few evaluations, and one-sided differences keep its summary from taking more.
    one_sided = xp is np and prepared.nobs[0] > _MOST_ROWS_CENTRAL
    steps = _ONE_SIDED_STEP * np.eye(size + 1, size) if one_sided else _STEP * np.kron([[1], [-1]], np.eye(size))
    values = map_first_axis(at, xp.asarray(steps))
    ahead, behind = values[:size], values[size:]
    slopes = (ahead - behind) / (_ONE_SIDED_STEP if one_sided else 2 * _STEP)
    log_rss = 2 * slopes[:, size] / (ahead + behind)[:, size]

    free = ~information.covariance.on_boundary(chart.theta)
    hessian = xp.where(free[:, None] & free, (slopes[:, :size] + transpose(slopes[:, :size])) / 2, 0.0)
    root, pivots = inverse_root(hessian, FLAT)
    errors = xp.where((pivots >= _SADDLE * chart.curvature).all(0), np.sqrt(2) * root, np.nan)
    log_dispersion, tracked = (errors * log_rss[:, None]).sum(0), matmul(transpose(errors), slopes[:, size + 1 :])
    centre = (behind[0] if one_sided else (ahead[0] + behind[0]) / 2)[size + 1 :]
    return Curvature(information, chart, errors, log_dispersion, tracked, prepared.df_of_sigma, centre)


def coefficient_df(
    search: Search, readout: Readout, prepared: Prepared, factor: AnyArray, variances: AnyArray
) -> AnyArray:
    """Satterthwaite's degrees of freedom of coefficients whose `variances` over σ² are given, (columns, lanes)."""
    curvature = measure_curvature(search, readout, prepared, factor, readout.variances)
    return curvature.satterthwaite(curvature.tracked / variances)
