"""Refining each dataset's rule, level by level, until a finer one changes nothing that matters."""

from typing import Any, NamedTuple

import numpy as np

from jaxmix.mixed.fitting.optimum import Optimum, Search
from jaxmix.mixed.generalized.integration.rules import BASE, Method
from jaxmix.mixed.generalized.search import Aux, Point, Prepared, Restart
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.packing import Packed
from jaxmix.numerics.stages import stage
from jaxmix.numerics.tiles import drain

_TOLERANCE = 1e-4
_ROUNDING_OF_RULES = 30.0
# The Newton step that comes with the Hessian covers this much, in standard errors, without a new search.
_ONE_STEP = 0.01


class Refined(NamedTuple):
    """The `best` point with its accepted rungs, and where to search again under those.

    `deviance` is that under the finer rules which confirmed them, and `change` is what those added.
    """

    best: Optimum
    restart: Restart
    deviance: AnyArray
    change: AnyArray


class _Level(NamedTuple):
    """The `stride` of its digit in a rung, its `finest` digit, and the `tolerance` in the log-likelihood."""

    stride: AnyArray
    finest: AnyArray
    tolerance: AnyArray
    is_first: AnyArray


class _Climb(NamedTuple):
    """The `deviance` and `gradient` under the finest rule that was tried, and its `change` from the one before."""

    rung: AnyArray
    deviance: AnyArray
    gradient: AnyArray
    change: AnyArray


def refine(
    method: Method, search: Search, prepared: Prepared, best: Optimum, restart: Restart, change: AnyArray
) -> Refined:
    """Refine the lanes that `restart` wanted. The others keep their `change`."""
    refined = Refined(best, restart, best.deviance, change)
    for index, counts in enumerate(method.counts):
        digits = np.int32(BASE**index), np.int32(len(counts) - 1)
        level = _Level(*digits, np.float64(method.slack * _TOLERANCE), np.bool_(not index))
        refined = _refine_level(search, prepared, refined, restart.wanted, level)
    return refined


@stage
def _refine_level(search: Search, prepared: Prepared, before: Refined, wanted: AnyArray, level: _Level) -> Refined:
    """Climb to the coarsest rule that the next one confirms, and ask for a search where that moves the estimates.

    A rule is accepted if the finer one changes neither the log-likelihood nor, to first order, the estimates.
    """
    xp, best = namespace(before.change), before.best
    point = Point.of(search.information, prepared, best)

    def climb(last: _Climb, constants: tuple[Packed, Point, Aux], stragglers: Any) -> tuple[_Climb, AnyArray]:
        statistics, (basis, x, scale, rounding), aux = constants
        value, gradient, _ = search.criterion.evaluate(statistics, basis, x, aux._replace(rung=last.rung))
        change, shift = value - last.deviance, abs((gradient - last.gradient) * scale).max(0)
        noise = _ROUNDING_OF_RULES * rounding
        # A dataset that cannot be evaluated needs no finer rule.
        unsettled = (abs(change) > 2 * level.tolerance + noise) | (shift > 20 * level.tolerance + noise)
        is_base = last.rung == aux.rung
        more = (unsettled | is_base) & (last.rung // level.stride % BASE < level.finest)
        change = xp.where(is_base | (abs(change) < noise), 0.0, change)
        return _Climb(last.rung + more * level.stride, value, gradient, change), more

    first = _Climb(best.aux.rung, xp.zeros_like(before.change), 0 * point.x, before.change)
    last = drain(climb, first, (prepared.statistics, point, best.aux), wanted, search.criterion.lanes)
    rung = xp.where(wanted, last.rung - level.stride * (level.finest > 0), best.aux.rung)
    moves = ~(abs(last.gradient * point.scale).max(0) <= 2 * xp.minimum(_ONE_STEP, 20 * level.tolerance))
    earlier = xp.where(level.is_first | ~wanted, 0.0, before.change)
    again = ((rung > best.aux.rung) & moves) | (before.restart.wanted & ~level.is_first)
    restart = Restart.at(best.factor, best.free, again)
    best = best._replace(aux=best.aux._replace(rung=rung))
    return Refined(best, restart, last.deviance + earlier, last.change + earlier)
