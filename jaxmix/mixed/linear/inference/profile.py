"""Profile-likelihood intervals for any smooth function of a linear mixed model's parameters.

An interval's ends are the least and the greatest value of the function over the region in which the deviance is
within χ² of its minimum. In coordinates x for the covariances, τ = log(σ² / σ²(x)) and δ for the standardized
distance of the coefficients from their estimates at x, that deviance is

    profiled(x) + rows (τ + exp(−τ) − 1) + δ'δ
"""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from jaxmix.mixed.inference.estimands import Function, linear_estimands
from jaxmix.mixed.inference.intervals import Targets
from jaxmix.mixed.inference.region import AT_THE_EDGE, region_intervals, search_end
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.precision import in_float64
from jaxmix.results.noted import NotedTable

if TYPE_CHECKING:
    from jaxmix.mixed.linear.fit import LMMFit

_STEP = 1e-6
_LEAST_START = 0.02
_FARTHEST = 1e6
_FARTHEST_LOG = 30.0


@in_float64
def profile_intervals(fit: "LMMFit", targets: Targets, level: float) -> NotedTable:
    """The intervals of the maximum-likelihood fit, since the restricted likelihood has no coefficients."""
    notes = ["The model was refitted by ML for the profiles, and these are its ML estimates."] * fit.reml
    fit = fit.model.by_ml.fit(fit.response) if fit.reml else fit
    return region_intervals(fit, targets, level, lambda cutoff: _Region(fit, cutoff).end, notes)


class _Region:
    """The likelihood region, in coordinates z = (x, τ, δ) that are scaled to make it about a ball."""

    def __init__(self, fit: "LMMFit", cutoff: float) -> None:
        self._fit, self._cutoff, self._prepared = fit, cutoff, fit.model.prepare(fit.response)
        information = fit.model.nesting.information
        axes = information.pattern.principal_axes((fit.factor @ fit.factor.T)[None])
        # A variance of zero is a stationary point, so the searches start just beside it.
        start = information.coordinates(*axes, _LEAST_START / np.sqrt(information.groups.max()))
        self._pattern, self._basis, self._centre = information.pattern, start.basis, start.x[0]
        self._scale = np.sqrt(2 * start.inverse_curvature[0])

    def end(self, target: str | Function, side: int) -> float:
        coefficients, size = self._fit.estimands.coefficients, len(self._centre)
        is_component = isinstance(target, str) and target not in coefficients
        # A standard deviation has a corner at zero, and its square does not.
        squared = is_component and str(target).startswith(("sd[", "sigma"))
        to_coef = self._fit.design.to_coef
        contrasts = to_coef[[coefficients.index(target)]] if target in coefficients else np.eye(len(to_coef))
        contrasts = contrasts[:0] if is_component else contrasts
        at = lru_cache(maxsize=4)(lambda z: self._linearize(np.array(z), target, contrasts, squared))
        start = np.zeros(size + 1 + len(contrasts))
        central, slope = at(tuple(start))[:2]
        unit = np.linalg.norm(slope) / np.sqrt(self._cutoff)
        if not unit > 0:
            return central if unit == 0 else np.nan
        z = search_end(at, start, central, side * unit, [_FARTHEST] * size + [_FARTHEST_LOG] * (1 + len(contrasts)))
        if z is None:
            return np.nan
        value = at(tuple(z))[0]
        if is_component and str(target).startswith("cor["):
            return float(side) if 1 - side * value < AT_THE_EDGE * unit else value
        if (squared or (is_component and target == "icc")) and value < AT_THE_EDGE * unit:
            return 0.0
        return np.sqrt(value) if squared else value

    def _linearize(
        self, z: Floats, target: str | Function, contrasts: Floats, squared: bool
    ) -> tuple[float, Floats, float, Floats]:
        """The target and the room left below the cutoff, each with its gradient. δ spans the given contrasts."""
        fit, engine, prepared, size = self._fit, self._fit.model.engine, self._prepared, len(self._centre)
        steps = _STEP * np.maximum(1.0, np.abs(z))
        points = z + np.vstack([np.zeros_like(z), np.diag(steps)])
        x, bases = self._centre + self._scale * points[: size + 1, :size], self._basis.repeat(size + 1, axis=0)
        found = engine.search.evaluate(prepared.statistics, np.zeros(size + 1, int), bases, x)
        source = np.where(np.arange(len(points)) <= size, np.arange(len(points)), 0)
        rate = np.sqrt(2 / fit.nobs)
        tau, delta = rate * points[:, size], points[:, size + 1 :]
        sigma = prepared.sigma(found.aux)[source] * np.exp(tau / 2)
        gamma = engine.coordinates(prepared, found.aux).T[source]
        if len(contrasts):
            image = contrasts @ engine.readout.spread(found.aux.spread)
            roots = np.linalg.solve(np.linalg.cholesky(image @ contrasts.T), image)
            gamma = gamma + sigma[:, None] * np.vstack(
                [(delta[: size + 1, None] @ roots)[:, 0], delta[size + 1 :] @ roots[0]]
            )
        factor = (bases @ self._pattern.triangle(x))[source]
        values = linear_estimands(fit.design, gamma @ fit.design.to_coef.T, factor, sigma).compute(target) ** (
            1 + squared
        )
        rise = 2 * (fit.loglik - prepared.loglik(found.value)[0]) + fit.nobs * (tau[0] + np.expm1(-tau[0]))
        gradient = [*(found.gradient[:, 0] * self._scale), -fit.nobs * rate * np.expm1(-tau[0]), *(2 * delta[0])]
        return (
            values[0],
            (values[1:] - values[0]) / steps,
            self._cutoff - rise - delta[0] @ delta[0],
            -np.array(gradient),
        )
