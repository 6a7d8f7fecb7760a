"""Maximizing a geometric mean of desirabilities over the coded region, the cube from −1 to +1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.random import generator
from jaxmix.screening.results.surface import Surface

_STARTS, _SWEEPS, _POLISHED = 512, 12, 6
_GRID = np.array([0, *(sign * step / 5 for step in range(1, 6) for sign in (1, -1))])
_SMALL = 1e-4


class Wish(NamedTuple):
    """A desirability of min(1, ramps), where each ramp is a line in the response that runs from 0 up to 1."""

    ramps: Sequence[Surface]
    importance: float = 1.0

    def __call__(self, x: Floats) -> Floats:
        """The desirability, which goes on below zero so that a search can tell bad from worse."""
        return np.minimum(1.0, np.min([ramp(x) for ramp in self.ramps], axis=0))


def ramp(surface: Surface, zero_at: float, one_at: float) -> Surface:
    """(f − zero_at) / (one_at − zero_at)."""
    width = one_at - zero_at
    return Surface((surface.constant - zero_at) / width, surface.linear / width, surface.quadratic / width)


def extreme(surface: Surface, sign: int, two_level: Bools) -> Floats:
    """Where a surface is highest, for a sign of +1, or lowest, for −1."""
    reach = sign * (float(np.abs(surface.linear).sum() + np.abs(surface.quadratic).sum()) or 1.0)
    return maximize([Wish([ramp(surface._replace(constant=0.0), -2 * reach, 2 * reach)])], two_level)


def maximize(wishes: Sequence[Wish], two_level: Bools) -> Floats:
    """Climb one factor at a time on a grid from many starts, then polish the best few points.

    A factor that no wish depends on stays at 0, or at −1 if it has two levels. Of equal points, the one nearest to
    the centre is taken, since predictions are surest there.
    """
    ramps = [one for wish in wishes for one in wish.ramps]
    matters = np.any([(one.linear != 0) | one.quadratic.any(axis=0) for one in ramps], axis=0)
    points = generator(0).choice(_GRID, (_STARTS, len(two_level))) * matters
    points[0] = 0
    points = np.where(two_level, np.where(points > 0, 1.0, -1.0), points)
    for _ in range(_SWEEPS):
        before = points.copy()
        for factor in np.flatnonzero(matters).tolist():
            options = np.array([-1.0, 1.0]) if two_level[factor] else _GRID
            move = options - points[:, factor, None]
            total = np.sum([wish.importance * _log(_along(wish, points, factor, move)) for wish in wishes], axis=0)
            points[:, factor] = options[np.argmax(np.round(total, 12), axis=1)]
        if (points == before).all():
            break
        points = np.unique(points, axis=0)
    leaders = _ranked(wishes, points)
    # A polish keeps the two-level factors as they are, so their leading combinations each get one.
    _, firsts = np.unique(leaders[:, two_level], axis=0, return_index=True)
    leaders = leaders[np.union1d(np.arange(min(_POLISHED, len(leaders))), np.sort(firsts)[:_POLISHED])]
    polished = [_polish(wishes, point, matters & ~two_level) for point in leaders]
    return _ranked(wishes, np.vstack([leaders, *polished]))[0]


def _log(desirability: Floats) -> Floats:
    """The logarithm, continued by its tangent below a small value."""
    return np.log(np.maximum(desirability, _SMALL)) + np.minimum(desirability / _SMALL - 1, 0)


def _along(wish: Wish, points: Floats, factor: int, move: Floats) -> Floats:
    """The desirability of each point after each of its moves in one factor."""
    values = [
        one(points)[:, None] + move * (one.gradient(points)[:, factor, None] + move * one.quadratic[factor, factor])
        for one in wish.ramps
    ]
    return np.minimum(1.0, np.min(values, axis=0))


def _ranked(wishes: Sequence[Wish], points: Floats) -> Floats:
    value = np.sum([wish.importance * _log(wish(points)) for wish in wishes], axis=0)
    return points[np.lexsort([(points**2).sum(axis=1), -np.round(value, 10)])]


def _polish(wishes: Sequence[Wish], point: Floats, free: Bools) -> Floats:
    """Maximize Σ w log d over the free factors and d, with each d under its ramps: a problem without kinks."""
    from scipy.optimize import minimize

    count, weights = int(free.sum()), np.array([wish.importance for wish in wishes])
    ramps = [one for wish in wishes for one in wish.ramps]
    owners = np.repeat(np.eye(len(wishes)), [len(wish.ramps) for wish in wishes], axis=0)

    def at(z: Floats) -> Floats:
        x = point.copy()
        x[free] = z[:count]
        return x

    def objective(z: Floats) -> tuple[float, Floats]:
        slope = weights / np.maximum(z[count:], _SMALL)
        return -float(weights @ _log(z[count:])), np.concatenate([np.zeros(count), -slope])

    under_ramps = {
        "type": "ineq",
        "fun": lambda z: np.array([one(at(z)) for one in ramps]) - owners @ z[count:],
        "jac": lambda z: np.hstack([np.array([one.gradient(at(z))[free] for one in ramps]), -owners]),
    }
    start = np.concatenate([point[free], [wish(point) for wish in wishes]])
    bounds = [(-1.0, 1.0)] * count + [(None, 1.0)] * len(wishes)
    options = {"ftol": 1e-15, "maxiter": 200}
    found = minimize(
        objective, start, jac=True, method="SLSQP", bounds=bounds, constraints=under_ramps, options=options
    )
    x = np.clip(at(found.x), -1, 1)
    return np.where(np.abs(x - np.rint(x)) < 1e-9, np.rint(x), x)
