"""Profile-likelihood intervals of a generalized mixed model."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxmix.inference.wald import check_level
from jaxmix.mixed.inference.estimands import Function
from jaxmix.mixed.inference.intervals import Targets
from jaxmix.mixed.inference.region import AT_THE_EDGE, region_intervals, search_end
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.precision import in_float64

if TYPE_CHECKING:
    from jaxmix.mixed.generalized.fit import GLMMFit

_STEP = 1e-5
_BESIDE_BOUNDARY = 0.2
_FARTHEST = 1000.0


@in_float64
def profile_intervals(fit: "GLMMFit", targets: Targets, level: float) -> pd.DataFrame:
    """See `GLMMFit.confint`."""
    check_level(level)
    return region_intervals(fit, targets, level, lambda cutoff: _Region(fit, cutoff).end)


class _Region:
    """The points x = centre + root z whose deviance is within `cutoff` of the minimum. In z that is about a ball."""

    def __init__(self, fit: "GLMMFit", cutoff: float) -> None:
        local, self._fit, self._cutoff = fit.local, fit, cutoff
        self._deviance = fit.model.engine.objective(fit.response, fit.predictor, local.basis, fit.nagq)
        self._limit = self._deviance(local.x[0])[0] + cutoff
        pinned = local.scale[0] * (np.diagonal(local.spread[0]) == 0)
        variances, axes = np.linalg.eigh(local.spread[0] + np.diag(pinned**2))
        self._root = (axes * np.sqrt(np.maximum(variances, 0.0))) @ axes.T
        # A boundary is a stationary point, so the searches start just beside it.
        self._centre = local.x[0] + _BESIDE_BOUNDARY * pinned

    def end(self, target: str | Function, side: int) -> float:
        name = target if isinstance(target, str) and target not in self._fit.estimands.coefficients else ""
        # A variance and 1/θ are smooth at their boundaries, where a standard deviation and θ are not.
        power = -1.0 if name == "theta" else 2.0 if name.startswith("sd[") else 1.0
        at = lru_cache(maxsize=4)(lambda z: self._linearize(np.array(z), target, power))
        start = np.zeros(len(self._centre))
        central, slope = at(tuple(start))[:2]
        unit = np.linalg.norm(slope) / np.sqrt(self._cutoff)
        z = search_end(at, start, central, side * np.sign(power) * unit, [_FARTHEST] * len(start)) if unit else start
        value = np.nan if z is None else at(tuple(z))[0]
        if name.startswith("cor[") and 1 - side * value < AT_THE_EDGE * unit:
            return side
        if power != 1 and value < AT_THE_EDGE * unit:
            return np.inf if power < 0 else 0.0
        return value ** (1 / power)

    def _linearize(self, z: Floats, target: str | Function, power: float) -> tuple[float, Floats, float, Floats]:
        """A power of the target, and the room left below the cutoff, each with its gradient."""
        x = self._centre + self._root @ z
        points = np.vstack([x, x + _STEP * self._root, x - _STEP * self._root])
        values = self._fit.estimands_at(points).compute(target) ** power
        deviance, gradient = self._deviance(x)
        room = (self._limit - deviance, -gradient @ self._root) if np.isfinite(deviance) else (-1e6, -z)
        return values[0], np.subtract(*np.split(values[1:], 2)) / (2 * _STEP), *room
