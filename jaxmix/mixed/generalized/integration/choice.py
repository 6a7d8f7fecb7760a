"""Choosing each dataset's method of integration by the error that is measured in its Laplace fit."""

from typing import NamedTuple, Self

import jax
import numpy as np

from jaxmix.mixed.fitting.optimum import Optimum
from jaxmix.mixed.generalized.integration.error import Error, Fitted, Gauge, measure
from jaxmix.mixed.generalized.integration.ladders import Ladder
from jaxmix.mixed.generalized.integration.rules import Kind
from jaxmix.mixed.generalized.search import Restart
from jaxmix.numerics.arrays import AnyArray, Bools, Ints, namespace
from jaxmix.numerics.control import select
from jaxmix.numerics.stages import stage

# The shifts, in standard errors, up to which Laplace stands: where nested quadrature would replace it, and elsewhere.
_NESTED_SHIFT, _SHIFT = 0.05, 0.15
# Integrating one factor out also smooths the others, which leaves about this share of their error.
_LEFT_BY_HYBRID = 0.4
# A Laplace fit that is this far off may have run away, and is a worse start than the first guess.
_ASTRAY = 3.0


class Choice(NamedTuple):
    """Each dataset's `method` on the ladder, and the `error` that was measured in Laplace's log-likelihood.

    It `fell_back` to Laplace where the method that it needs could not be computed.
    """

    method: AnyArray
    error: AnyArray
    fell_back: AnyArray

    @classmethod
    def first(cls, like: AnyArray) -> Self:
        xp = namespace(like)
        return cls(xp.zeros(len(like), np.int32), xp.zeros(len(like), float), xp.zeros(len(like), bool))

    def fall_back(self, best: Optimum, change: AnyArray, lost: Bools) -> tuple[Optimum, AnyArray, Self]:
        best = best._replace(aux=best.aux._replace(rung=best.aux.rung * ~lost))
        change = namespace(change).where(lost, 0.0, change)
        return best, change, self._replace(method=self.method * ~lost, fell_back=self.fell_back | lost)


def choose(
    ladder: Ladder, gauge: Gauge, fitted: Fitted, choice: Choice, restart: Restart, searched: Bools
) -> tuple[Choice, Restart]:
    """Measure the error of the Laplace fits that were just `searched`, and start the better methods from them."""
    wanted = searched & np.isfinite(fitted.best.deviance)
    error = jax.tree.map(np.asarray, measure(gauge, fitted, wanted))
    method = np.where(wanted, _by_shifts(ladder, error), choice.method)
    choice = Choice(method, np.where(wanted, error.loglik, choice.error), np.asarray(choice.fell_back) & ~searched)
    return choice, _start_from(wanted & (error.shift < _ASTRAY), fitted.best, restart) if method.any() else restart


@stage
def _start_from(wanted: AnyArray, best: Optimum, restart: Restart) -> Restart:
    return select(wanted, Restart.at(best.factor, best.free, restart.wanted), restart)


def _by_shifts(ladder: Ladder, error: Error) -> Ints:
    """Each dataset's place on a ladder that begins with Laplace. An error that cannot be measured counts as large."""
    scheme = ladder[1].scheme
    largest = _NESTED_SHIFT if scheme.kind is Kind.QUADRATURE and len(scheme.levels) > 1 else _SHIFT
    chosen = ~(error.shift <= largest)
    if len(ladder) == 2:
        return chosen.astype(np.int32)
    own, rest = error.shifts[scheme.levels[0]], np.delete(error.shifts, scheme.levels[0], axis=0).max(0)
    stays = (rest > own / 2) & (rest * np.where(own > rest / 2, _LEFT_BY_HYBRID, 1.0) > _SHIFT)
    return (chosen * (1 + stays)).astype(np.int32)
