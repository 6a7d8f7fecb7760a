"""Choosing each dataset's method of integration by the error that is measured in its Laplace fit."""

from typing import NamedTuple, Self

import jax
import numpy as np

from jaxmix.mixed.fitting.optimum import Optimum
from jaxmix.mixed.generalized.integration.error import Fitted, Gauge, measure
from jaxmix.mixed.generalized.integration.ladders import Ladder
from jaxmix.mixed.generalized.integration.rules import Kind
from jaxmix.mixed.generalized.search import Restart
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints, namespace
from jaxmix.numerics.control import select
from jaxmix.numerics.stages import stage

# The shifts, in standard errors, up to which Laplace stands: where nested quadrature would replace it, and elsewhere.
_NESTED_SHIFT, _SHIFT = 0.05, 0.2
# Where the hybrid would leave more than this share of the error that it removes, propagation is the more exact.
_LEFT_BY_PROPAGATION = 1 / 3
# Another factor is integrated in place of that with the most levels only if its error is so many times larger.
_CLEARLY_LARGER = 2.0
# A Laplace fit that is this far off may have run away, and is a worse start than the first guess.
_ASTRAY = 3.0


class Choice(NamedTuple):
    """Each dataset's `method` on the ladder, and the `error` measured in what that leaves to Laplace.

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
    method = np.where(wanted, _by_shifts(ladder, error.shifts), choice.method)
    by_laplace = np.array([[own.leaves_to_laplace(index) for own in ladder] for index in range(len(error.terms))])
    left = np.where(by_laplace[:, method], abs(error.terms), 0.0).sum(0)
    choice = Choice(method, np.where(wanted, left, choice.error), np.asarray(choice.fell_back) & ~searched)
    return choice, _start_from(
        wanted & (error.shifts.sum(0) < _ASTRAY), fitted.best, restart
    ) if method.any() else restart


@stage
def _start_from(wanted: AnyArray, best: Optimum, restart: Restart) -> Restart:
    return select(wanted, Restart.at(best.factor, best.free, restart.wanted), restart)


def _by_shifts(ladder: Ladder, shifts: Floats) -> Ints:
    """Each dataset's place on a ladder that begins with Laplace. An error that cannot be measured counts as large."""
    scheme, total = ladder[1].scheme, shifts.sum(0)
    is_needed = ~(total <= (_NESTED_SHIFT if scheme.kind is Kind.QUADRATURE and len(scheme.levels) > 1 else _SHIFT))
    place = np.ones(len(total), np.int32)
    if scheme.kind is Kind.HYBRID:
        removed = shifts[[own.scheme.levels[0] for own in ladder if own.kind is Kind.HYBRID]]
        other = removed.argmax(0) * (removed.max(0) > _CLEARLY_LARGER * removed[0])
        removed, place = removed[other, np.arange(len(total))], place + other
        if ladder[-1].kind is Kind.PROPAGATION:
            place[total - removed > np.maximum(_SHIFT, _LEFT_BY_PROPAGATION * removed)] = len(ladder) - 1
    return (is_needed * place).astype(np.int32)
