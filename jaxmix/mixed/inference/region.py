"""Profile intervals as the extremes of a function over a likelihood region, for linear and generalized models."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
from scipy import optimize, special

from jaxmix.errors import ConvergenceWarning, listed, warn
from jaxmix.mixed.inference.estimands import Function
from jaxmix.mixed.inference.intervals import Targets, interval_table
from jaxmix.numerics.arrays import Floats
from jaxmix.results.noted import NotedTable

if TYPE_CHECKING:
    from jaxmix.mixed.base.fit import MixedFit

AT_THE_EDGE = 1e-6

_TOLERANCE = 1e-8
_INSIDE = 1e-5
_RESTARTS = 4

End = Callable[[str | Function, int], float]
"""The least (side −1) or greatest (side 1) value of a target in the region, or NaN if the search fails."""


def region_intervals(
    fit: "MixedFit", targets: Targets, level: float, region: Callable[[float], End], notes: Sequence[str] = ()
) -> NotedTable:
    """Tabulate each target's ends. `region` takes how far the deviance may rise above its minimum."""
    for target in targets.values():
        fit.estimands.compute(target)
    end, deviations = cache(region(float(special.chdtri(1, 1 - level)))), {}
    for grouping in fit.design.groupings:
        for pair in combinations(grouping.effects, 2):
            deviations[f"cor[{','.join(pair)}|{grouping.name}]"] = [f"sd[{effect}|{grouping.name}]" for effect in pair]

    def interval(target: str | Function) -> list[float]:
        # Where a standard deviation can vanish, its correlations can be anything.
        if isinstance(target, str) and any(end(name, -1) == 0 for name in deviations.get(target, ())):
            return [-1.0, 1.0]
        return [end(target, -1), end(target, 1)]

    ends = np.array([interval(target) for target in targets.values()], float)
    if failed := [label for label, own in zip(targets, ends, strict=True) if np.isnan(own).any()]:
        advice = "The likelihood may be too flat for one: try method='bootstrap'."
        notes = [*notes, f"The profile of {listed(failed)} did not reach an end. {advice}"]
        warn(notes[-1], ConvergenceWarning)
    return interval_table(fit, targets, ends, notes)


def search_end(
    at: Callable[[tuple[float, ...]], tuple[float, Floats, float, Floats]],
    start: Floats,
    central: float,
    unit: float,
    limits: list[float],
) -> Floats | None:
    """Maximize (target − central) / unit inside the region by SLSQP, starting again from the best point on failure."""
    farthest, best = 0.0, start

    def objective(z: Floats) -> tuple[float, Floats]:
        nonlocal farthest, best
        # The upper end of a variance can lie a thousand units away, and arcsinh brings it near.
        value, slope, room, _ = at(tuple(z))
        distance = (value - central) / unit / 4
        if room > -_INSIDE and distance > farthest:
            farthest, best = distance, z.copy()
        return -4 * np.arcsinh(distance), -slope / (unit * np.hypot(1, distance))

    inside = {"type": "ineq", "fun": lambda z: at(tuple(z))[2], "jac": lambda z: at(tuple(z))[3]}
    bounds = optimize.Bounds(-np.array(limits), np.array(limits))
    for attempt in range(_RESTARTS):
        first = best + 0.1 * attempt * np.cos(attempt + np.arange(len(start)))
        result = optimize.minimize(
            objective, first, jac=True, method="SLSQP", bounds=bounds, constraints=inside, tol=_TOLERANCE
        )
        if result.success and at(tuple(result.x))[2] > -_INSIDE and -result.fun > 4 * np.arcsinh(farthest) - 1e-4:
            return result.x
    return None
