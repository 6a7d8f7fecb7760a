"""Profile-likelihood intervals, as the extremes of a function over the region where the deviance is below a cutoff."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from scipy import optimize, special

from jaxmix.errors import ConvergenceWarning, listed, warn
from jaxmix.inference.estimands import Estimands, Function, Targets
from jaxmix.inference.intervals import interval_table
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.numerics.precision import in_float64
from jaxmix.progress import counted

_STEP = 1e-6
_AT_THE_EDGE = 1e-6
_TOLERANCE = 1e-8
_INSIDE = 1e-5
_PARALLEL = 1e-10
_RESTARTS = 4
_FLATTER = 0.01


class Region(Protocol):
    """A deviance in coordinates z, zero near the estimates, that are scaled by about their standard errors.

    The coordinates need to move only the `coefficients` at these positions. The others may be profiled out.
    """

    def limits(self, coefficients: Sequence[int]) -> Floats:
        """How far each coordinate can be followed."""

    def evaluate(self, points: Floats, coefficients: Sequence[int]) -> tuple[Estimands, float, Floats]:
        """Given z and then z moved in each coordinate, return the parameters at all of those points, and at z the
        deviance less its minimum, with its gradient."""


class _Linearized(NamedTuple):
    """A target, and the room that is left below the cutoff, each with its gradient."""

    value: float
    slope: Floats
    room: float
    room_slope: Floats
    parameters: Estimands

    def is_extreme(self, side: float) -> bool:
        """Whether the point is on the region's edge, and the target gains only by leaving it."""
        lengths = np.linalg.norm(self.slope) * np.linalg.norm(self.room_slope)
        return abs(self.room) < _TOLERANCE and -side * self.slope @ self.room_slope > (1 - _PARALLEL) * lengths


class _Reached(Exception):
    """Ends SLSQP, whose line search can go on for hundreds of steps in the rounding error of a large deviance."""


class _End(NamedTuple):
    """An end of an interval, NaN if the search failed, and the parameters at the farthest point that it found."""

    value: float
    parameters: Estimands


@in_float64
def profile_intervals(
    estimates: Estimands, targets: Targets, region: Region, level: float, notes: Sequence[str] = ()
) -> pd.DataFrame:
    """Tabulate each target's ends. One that the likelihood does not bound is infinite."""
    cutoff = float(special.chdtri(1, 1 - level))
    end = cache(lambda target, side: _search(estimates, target, side, region, cutoff))

    def interval(target: str | Function) -> list[float]:
        if not isinstance(target, str):
            return _function_ends(estimates, target, end)
        # Where a standard deviation can vanish, its correlations can be anything.
        if any(end(name, -1).value == 0 for name in estimates.deviations_of(target)):
            return [-1.0, 1.0]
        return [end(target, -1).value, end(target, 1).value]

    with single_threaded_blas():
        ends = np.array([interval(target) for target in counted(targets.values(), "intervals")], float)
    if failed := [label for label, own in zip(targets, ends, strict=True) if np.isnan(own).any()]:
        advice = "The likelihood may be too flat for one: try method='bootstrap'."
        notes = [*notes, f"The profile of {listed(failed)} did not reach an end. {advice}"]
        warn(notes[-1], ConvergenceWarning)
    return interval_table(estimates, targets, ends, notes)


@np.errstate(invalid="ignore")
def _function_ends(estimates: Estimands, function: Function, end: Callable[..., _End]) -> list[float]:
    """A search by gradients cannot settle in a corner or a pole. Those lie where a parameter is on its boundary or
    a coefficient changes sign, so the function is also evaluated at such points of the region."""
    known: list[float] = []
    inside: list[float] = []
    for name in estimates.inputs(function):
        for value, parameters in (end(name, -1), end(name, 1)):
            inside.extend(parameters.compute(function))
            if name not in estimates.coefficients:
                if value in estimates.kind(name).range:
                    known.extend(parameters.replaced({name: np.array([value])}).compute(function))
            elif value * estimates[name][0] < 0:
                values = parameters.replaced({name: np.array([0.0, -0.0])}).compute(function)
                known.extend(values[np.isinf(values)])
    ends = []
    for side in (-1, 1):
        farthest = np.fmax.reduce([-np.inf, *(side * np.array(known))])
        if farthest < np.inf:
            value, parameters = end(function, side)
            reached = side * parameters.compute(function)[0]
            farthest = farthest if np.isnan(value) and farthest >= reached else np.maximum(farthest, side * value)
        # A search that another point of the region beats has found a local end, as on one side of a pole.
        beaten = (side * np.array(inside) - farthest > 1e-3 * abs(farthest - side * estimates.compute(function))).any()
        ends.append(np.nan if beaten else side * farthest)
    return ends


def _search(estimates: Estimands, target: str | Function, side: int, region: Region, cutoff: float) -> _End:
    """The least (side −1) or the greatest (side 1) value of a target in the region."""
    kind, named = estimates.kind(target), isinstance(target, str)
    if isinstance(target, str) and estimates[target][0] == kind.range[side > 0]:
        return _End(kind.range[side > 0], estimates)
    coefficients = [index for index, name in enumerate(estimates.coefficients) if name == target or not named]
    limits = region.limits(coefficients)

    @lru_cache(maxsize=4)
    def at(point: tuple[float, ...]) -> _Linearized:
        z = np.array(point)
        steps = _STEP * np.maximum(1.0, np.abs(z))
        parameters, rise, gradient = region.evaluate(np.vstack([z, z + np.diag(steps)]), coefficients)
        with np.errstate(all="ignore"):
            values = parameters.compute(target) ** kind.power
            slope = (values[1:] - values[0]) / steps
        room, room_slope = (cutoff - rise, -gradient) if np.isfinite(rise) else (-1e6, -z)
        return _Linearized(values[0], slope, room, room_slope, parameters)

    def unit_at(z: Floats) -> float:
        return float(np.linalg.norm(at(tuple(z)).slope) / np.sqrt(cutoff))

    z: Floats = np.zeros(len(limits))
    converged, direction = False, side * np.sign(kind.power)
    central, unit = at(tuple(z)).value, unit_at(z)
    if 0 < unit < np.inf:
        z, converged = _maximize(at, limits, z, direction * unit)
    if converged and not named and 0 < unit_at(z) < _FLATTER * unit:
        # Beside a pole the first unit is so large that the search stops early.
        z = _maximize(at, limits, z, direction * unit_at(z))[0]
    found, bound = at(tuple(z)), kind.range[side > 0]
    parameters = found.parameters.replaced({name: values[:1] for name, values in found.parameters.items()})
    with np.errstate(all="ignore"):
        at_bound = abs(found.value - np.float64(bound) ** kind.power) < _AT_THE_EDGE * unit
    # Where the region has no end, neither has a target that is still on the move.
    is_open = (np.abs(z) > 0.999 * limits).any()
    if at_bound or (is_open and abs(found.value - at(tuple(z / 2)).value) > 0.01 * abs(found.value - central)):
        return _End(bound, parameters)
    return _End(found.value ** (1 / kind.power) if converged else np.nan, parameters)


def _maximize(
    at: Callable[[tuple[float, ...]], _Linearized], limits: Floats, start: Floats, unit: float
) -> tuple[Floats, bool]:
    """Maximize target / unit inside the region by SLSQP, starting again from the best point on failure."""
    farthest, best, central = 0.0, start, at(tuple(start)).value

    def objective(z: Floats) -> tuple[float, Floats]:
        nonlocal farthest, best
        # The upper end of a variance can lie a thousand units away, and arcsinh brings it near.
        here = at(tuple(z))
        distance = (here.value - central) / unit / 4
        if here.is_extreme(np.sign(unit)) and distance > max(farthest - _INSIDE, 0.0):
            best = z.copy()
            raise _Reached
        if here.room > -_INSIDE and distance > farthest:
            farthest, best = distance, z.copy()
        return -4 * np.arcsinh(distance), -here.slope / (unit * np.hypot(1, distance))

    inside = {"type": "ineq", "fun": lambda z: at(tuple(z)).room, "jac": lambda z: at(tuple(z)).room_slope}
    bounds = optimize.Bounds(-limits, limits)
    for attempt in range(_RESTARTS):
        first = best + 0.1 * attempt * np.cos(attempt + np.arange(len(limits)))
        try:
            result = optimize.minimize(
                objective, first, jac=True, method="SLSQP", bounds=bounds, constraints=inside, tol=_TOLERANCE
            )
        except _Reached:
            return best, True
        if result.success and at(tuple(result.x)).room > -_INSIDE and -result.fun > 4 * np.arcsinh(farthest) - 1e-4:
            return result.x, True
    return best, False
