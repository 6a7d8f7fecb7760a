"""Choosing each dataset's method of integration by the error that is measured in its Laplace fit."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxmix.mixed.fitting.optimum import Optimum
from jaxmix.mixed.generalized.accuracy.error import Error, Fitted, Gauge, measure
from jaxmix.mixed.generalized.integration.ladders import Ladder
from jaxmix.mixed.generalized.integration.rules import Kind
from jaxmix.mixed.generalized.search import Restart
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints, namespace
from jaxmix.numerics.control import select
from jaxmix.numerics.stages import stage

# The shifts, in standard errors, up to which Laplace stands: where nested quadrature would replace it, and elsewhere.
_NESTED_SHIFT, _SHIFT = 0.05, 0.2
# The expansion underrates the error of propagation where the effects are large.
_MARGIN = 1.5
# The share of that error which remains once quadrature has corrected it.
_AFTER_CORRECTION = 0.1
# Another factor is integrated in place of that with the most levels only if its error is so many times larger.
_CLEARLY_LARGER = 2.0
# A Laplace fit that is this far off may have run away, and is a worse start than the first guess.
_ASTRAY = 3.0


class Choice(NamedTuple):
    """Each dataset's `method` on the ladder, and the `error` that is estimated to remain in its log-likelihood.

    That error may `shift` an estimate by so many standard errors. A dataset `fell_back` to Laplace where the
    method that it needs could not be computed.
    """

    method: AnyArray
    error: AnyArray
    shift: AnyArray
    fell_back: AnyArray

    @classmethod
    def first(cls, like: AnyArray) -> Self:
        xp = namespace(like)
        return cls(*(xp.zeros(len(like), dtype) for dtype in (np.int32, float, float, bool)))

    def fall_back(self, best: Optimum, change: AnyArray, lost: Bools) -> tuple[Optimum, AnyArray, Self]:
        best = best._replace(aux=best.aux._replace(rung=best.aux.rung * ~lost))
        change = namespace(change).where(lost, 0.0, change)
        return best, change, self._replace(method=self.method * ~lost, fell_back=self.fell_back | lost)


def choose(
    ladder: Ladder, gauge: Gauge, fitted: Fitted, choice: Choice, restart: Restart, searched: Bools
) -> tuple[Choice, Restart]:
    """Measure the error of the Laplace fits that were just `searched`, and start the better methods from them."""
    wanted = searched & np.isfinite(fitted.best.deviance)

    def error_of(lanes: Bools, of_laplace: bool) -> Error:
        return jax.tree.map(np.asarray, measure(gauge, fitted, lanes, np.float64(of_laplace)))

    error = error_of(wanted, True)
    chosen = by_errors(ladder, error, lambda doubtful: error_of(doubtful, False))
    method, left, shift = (np.where(wanted, new, old) for new, old in zip(chosen, choice, strict=False))
    if method.any():
        restart = _start_from(wanted & (error.shifts.sum(0) < _ASTRAY), fitted.best, restart)
    return Choice(method, left, shift, np.asarray(choice.fell_back) & ~searched), restart


def by_errors(ladder: Ladder, error: Error, of_propagation: Callable[[Bools], Error]) -> tuple[Ints, Floats, Floats]:
    """Each dataset's method, given Laplace's `error`, with what it leaves of that and the shift that this may cause."""
    method = _by_shifts(ladder, error.shifts)
    by_laplace = np.array([[own.leaves_to_laplace(index) for own in ladder] for index in range(len(error.terms))])
    left, shift = (np.where(by_laplace[:, method], abs(own), 0.0).sum(0) for own in error)
    if ladder[-1].propagates and (doubtful := ~(shift <= _SHIFT)).any():
        share = _AFTER_CORRECTION if ladder[-1].kind is Kind.CORRECTED else 1.0
        its_left, its_shift = (share * abs(own).sum(0) for own in of_propagation(doubtful))
        is_better = doubtful & ~(_MARGIN * its_shift > shift) & ((method == 0) | np.isfinite(shift))
        method[is_better] = len(ladder) - 1
        left, shift = np.where(is_better, its_left, left), np.where(is_better, its_shift, shift)
    return method, left, shift


@stage
def _start_from(wanted: AnyArray, best: Optimum, restart: Restart) -> Restart:
    return select(wanted, Restart.at(best.factor, best.free, restart.wanted), restart)


def _by_shifts(ladder: Ladder, shifts: Floats) -> Ints:
    """Each dataset's place among Laplace and the quadratures. An error that cannot be measured counts as large."""
    scheme, total = ladder[1].scheme, shifts.sum(0)
    is_needed = ~(total <= (_NESTED_SHIFT if len(scheme.levels) > 1 else _SHIFT))
    if not scheme.levels:
        return np.zeros(len(total), np.int32)
    removed = shifts[[own.scheme.levels[0] for own in ladder if own.scheme.levels]]
    other = removed.argmax(0) * (removed.max(0) > _CLEARLY_LARGER * removed[0])
    return (is_needed * (1 + other)).astype(np.int32)
