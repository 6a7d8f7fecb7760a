"""Finding the best optimum of each dataset: where to start `estimate`, when to start it again, and what is zero."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxmix.mixed.covariance.unstructured import Coordinates, Information
from jaxmix.mixed.fitting.estimate import TILES, Criterion, Start, estimate, estimate_tiles, kernel, second_try
from jaxmix.mixed.fitting.restarts import further_starts, ridge_ends, safe_distance
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.optimize import Minimum, Status
from jaxmix.numerics.packing import Packed, pack

_LEAST_START = 0.03
_ROUNDS = 4
_STALE = 30.0
_NEAR_ZERO = 1e-4
_GOOD_ENOUGH = 1e-5
_ROUGH = 2e-4
_ROUNDING = 1e-15
_WORST_ROUNDING = 1e-3
_CLEARLY_NOT_ZERO = 1e-2
_EIGENVALUE_ERROR = 1e-14


class Free(NamedTuple):
    """Parameters besides the covariances: their start, (datasets, n), and inverse Hessian, (datasets, n, n)."""

    x: Floats
    inverse_hessian: Floats


class Found(NamedTuple):
    """For each dataset: a square root of the covariances, (datasets, K, K), and the packed `Minimum` there."""

    factor: Floats
    minimum: Packed
    converged: Bools

    def put(self, datasets: Ints, other: "Found", better: Bools) -> None:
        self.factor[datasets[better]] = other.factor[better]
        self.minimum.matrix[:, datasets[better]] = other.minimum.matrix[:, better]
        self.converged[datasets[better]] = other.converged[better]


@dataclass(frozen=True)
class Search:
    """A criterion on one design. `lanes` datasets are fitted side by side, and if `tiled`, several times in a call.

    `tolerance` is the gain in deviance below which a fit has converged. `multimodal` says whether the design can
    have local optima; they lie near a boundary, so fits that end there are tried from further starts.
    `held` marks the effects whose variance stays at zero. `is_void` tells from the criterion's aux which fits have
    run towards a likelihood without a maximum; they end with an infinite deviance.
    """

    criterion: Criterion
    structure: Any
    information: Information
    lanes: int
    tolerance: float
    multimodal: bool
    tiled: bool = False
    held: Bools | None = None
    is_void: Callable[[Any], Bools] | None = None
    tries_twice: ClassVar[bool] = True

    def run(self, statistics: Packed, guess: Floats, free: Free | None = None) -> tuple[Found, Bools]:
        """Minimize from guesses at the covariances, (datasets, K, K). Also say which fits end on a boundary."""
        everyone = np.arange(len(guess))
        found = self._settle(statistics, everyone, guess, free)
        if self._is_final(found):
            return found, ~found.converged
        if self.multimodal:
            for information, datasets, guesses in further_starts(self.information, found.factor):
                replace(self, information=information)._improve(found, statistics, datasets, guesses, free)
            for without, guess in ridge_ends(self.information, found.factor):
                simpler = replace(self, held=without if self.held is None else without | self.held)
                end = simpler._settle(statistics, everyone, guess, _resume(free, found.minimum, everyone))
                value = found.minimum.unpack().value
                found.put(everyone, end, _is_better(end, value, found.converged, -self.tolerance) & end.converged)
        minimum = found.minimum.unpack()
        if self.is_void is not None:
            void = self.is_void(minimum.aux)
            minimum.value[void], found.converged[void] = np.inf, False
        for dataset in np.flatnonzero(~found.converged & np.isfinite(minimum.value)) if self.tries_twice else ():
            self._second_try(found, statistics, everyone[dataset : dataset + 1], free)
        return found, self._find_zeros(found, statistics)

    def _is_final(self, found: Found) -> bool:
        """Whether a lone fit has converged so far from every boundary that nothing is left to try or to ask."""
        if len(found.factor) > 1 or not found.converged[0]:
            return False
        variances = self.information.pattern.principal_axes(found.factor @ found.factor.mT)[0]
        if self.is_void is not None and self.is_void(found.minimum.unpack().aux)[0]:
            return False
        least = np.maximum(variances - _EIGENVALUE_ERROR * variances.max(), 0.0)
        return not np.count_nonzero(self.information.distance_from_zero(least) <= self._safe_distance)

    @cached_property
    def _safe_distance(self) -> Floats:
        return np.maximum(safe_distance(self.information) if self.multimodal else 0.0, _CLEARLY_NOT_ZERO)

    def evaluate(self, statistics: Packed, datasets: Ints, basis: Floats, x: Floats) -> Minimum:
        """Return the deviance, gradient and aux of each of `datasets` at a basis and parameters of its own."""
        start = _start(basis, x, np.zeros((len(x), x.shape[1], x.shape[1])))
        return self._descend(statistics, datasets, start, evaluations=1).unpack()

    def call(self, statistics: Packed, start: Packed, controls: Floats) -> Packed:
        """Run the compiled `estimate` on one set of lanes."""
        return kernel(estimate_tiles if self.tiled else estimate)(
            self.criterion, self.information.pattern, self.structure, statistics, start, controls
        )

    def _descend(self, statistics: Packed, datasets: Ints, start: Packed, evaluations: int) -> Packed:
        """Run BFGS to its end. The slowest lanes of each call are gathered and resumed, so few wait for them."""
        if self.lanes == len(datasets) == 1:
            ended = self.call(statistics.take(datasets), start, np.array([self.tolerance, evaluations, 0, 1]))
            return Packed(np.array(ended.matrix), ended.layout)
        pending, result, width = np.arange(len(datasets)), None, self.lanes * (TILES if self.tiled else 1)
        while len(pending):
            stragglers = self.lanes // 4 * (len(pending) > self.lanes)
            for first in range(0, len(pending), width):
                tile = pending[first : first + width]
                full = tile if len(tile) == width else np.resize(tile, width)
                controls = np.array([self.tolerance, evaluations, stragglers, -(-len(tile) // self.lanes)])
                ended = self.call(statistics.take(datasets[full]), start.take(full), controls)
                result = result or Packed(np.empty((ended.matrix.shape[0], len(datasets))), ended.layout)
                result.matrix[:, tile] = np.asarray(ended.matrix)[:, : len(tile)]
            assert result is not None
            if not stragglers:
                break
            minimum = result.unpack()
            pending = np.flatnonzero(minimum.status == Status.RUNNING)
            start = pack(Start(start.unpack().basis, minimum.x, minimum.inverse_hessian))
        assert result is not None
        return result

    def _coordinates(self, covariances: Floats) -> Coordinates:
        chosen = self.information.coordinates(*self.information.pattern.principal_axes(covariances), _LEAST_START)
        if self.held is not None:
            chosen.basis[:, self.held] = 0.0
        return chosen

    def _settle(
        self, statistics: Packed, datasets: Ints, guess: Floats, free: Free | None, rounds: int = _ROUNDS
    ) -> Found:
        """Descend from a guess, and again from the end point wherever that cannot be trusted."""
        pattern, coordinates = self.information.pattern, self._coordinates(guess)
        start = _start(coordinates.basis, coordinates.x, pattern.diagonal(coordinates.inverse_curvature), free)
        size = len(pattern.on_diagonal) + (free.x.shape[1] if free else 0)
        packed = self._descend(statistics, datasets, start, evaluations=60 + 10 * size)
        minimum = packed.unpack()
        triangle = pattern.triangle(minimum.x.T)
        found = Found(coordinates.basis @ triangle, packed, minimum.decrement < _GOOD_ENOUGH)
        if np.count_nonzero(found.converged) < len(datasets):
            found.converged[:] = minimum.decrement < self._rounding(found.factor)
        if rounds == 1:
            return found

        # Far from the guess the first curvature is wrong, and the decrement may be too.
        squares = triangle * triangle
        total = np.einsum("dij->di", squares) + coordinates.noise_share
        doubtful = np.abs(np.log(total)) > np.log(_STALE)
        # Zero is a stationary point of every column of T, so look at the derivative in the variance itself.
        if np.count_nonzero(near := np.einsum("dij->dj", squares) < _NEAR_ZERO):
            doubtful |= near & (np.einsum("dij,dij->dj", triangle, pattern.triangle(minimum.gradient.T)) < 0)
        doubtful |= ~found.converged[:, None]
        if np.count_nonzero(doubtful):
            again = np.flatnonzero(doubtful.any(1) & (minimum.status != Status.NOT_FINITE))
            if len(again):
                factor, resumed = found.factor[again], _resume(free, packed, again)
                retried = self._settle(statistics, datasets[again], factor @ factor.mT, resumed, rounds - 1)
                found.put(again, retried, _is_better(retried, minimum.value[again], found.converged[again], 0.0))
        return found

    def _improve(self, found: Found, statistics: Packed, datasets: Ints, guesses: Floats, free: Free | None) -> None:
        """Keep what is better among descents from guesses of shape (starts, datasets, K, K).

        Most lead back to the optimum in hand, so they are first followed only far enough to tell.
        """
        value, repeated = found.minimum.unpack().value[datasets], np.tile(datasets, len(guesses))
        resumed = _resume(free, found.minimum, repeated)
        rough = replace(self, tolerance=_ROUGH)._settle(statistics, repeated, np.concatenate(guesses), resumed, 1)
        values = rough.minimum.unpack().value.reshape(len(guesses), -1)
        promising = np.flatnonzero(values.min(0) < np.where(found.converged[datasets], value - _GOOD_ENOUGH, np.inf))
        if len(promising):
            best, datasets = values.argmin(0)[promising] * len(datasets) + promising, datasets[promising]
            factor = rough.factor[best]
            other = self._settle(statistics, datasets, factor @ factor.mT, _resume(resumed, rough.minimum, best))
            found.put(datasets, other, _is_better(other, value[promising], found.converged[datasets], _GOOD_ENOUGH))

    def _second_try(self, found: Found, statistics: Packed, dataset: Ints, free: Free | None) -> None:
        pattern, factor = self.information.pattern, found.factor[dataset]
        basis, x = self._coordinates(factor @ factor.mT)[:2]
        own = free and Free(free.x[dataset], free.inverse_hessian[dataset])
        start = _start(basis, x, np.eye(x.shape[1])[None], own)
        ended = kernel(second_try)(self.criterion, pattern, self.structure, statistics.take(dataset), start)
        factor = basis @ pattern.triangle(np.asarray(ended).T)
        if np.isfinite(factor).all():
            self._improve(found, statistics, dataset, (factor @ factor.mT)[None], free)

    def _find_zeros(self, found: Found, statistics: Packed) -> Bools:
        """Set to exactly zero the principal variances that the deviance cannot tell from zero. Say which fits have one.

        `information` is only a guide to that. Where the largest groups might see the variance, the deviance decides.
        """
        information, before = self.information, found.factor.copy()
        least = information.negligible((before * before).sum(2), self.tolerance)
        surely = information.negligible(np.zeros(len(information.noise)), self.tolerance) / information.imbalance
        lost = information.pattern.drop_below(found.factor, least)
        doubtful = np.flatnonzero((lost > surely).any(1))
        if len(doubtful):
            pattern, minimum = information.pattern, found.minimum.unpack()
            x = minimum.x.T[doubtful]
            x[:, : len(pattern.on_diagonal)] = pattern.on_diagonal
            rise = self.evaluate(statistics, doubtful, found.factor[doubtful], x).value - minimum.value[doubtful]
            seen = doubtful[rise > self._rounding(before[doubtful])]
            factor = before[seen]
            lost[seen] = pattern.drop_below(factor, np.tile(surely, (len(seen), 1)))
            found.factor[seen] = factor
        return np.isfinite(lost).sum(1) > 0

    def _rounding(self, factor: Floats) -> Floats:
        """The change in deviance that counts as none. Rounding stalls a line search, and grows with the variances."""
        rounding = (factor * factor).sum(2) @ (_ROUNDING * self.information.groups / self.information.noise)
        return np.clip(rounding, _GOOD_ENOUGH, _WORST_ROUNDING)


def _start(basis: Floats, x: Floats, inverse_hessian: Floats, free: Free | None = None) -> Packed:
    if free is not None:
        size, x = x.shape[1], np.concatenate([x, free.x], 1)
        joined = np.zeros((len(x), x.shape[1], x.shape[1]))
        joined[:, :size, :size], joined[:, size:, size:] = inverse_hessian, free.inverse_hessian
        inverse_hessian = joined
    return pack(Start(basis.transpose(1, 2, 0), x.T, inverse_hessian.T))


def _resume(free: Free | None, minimum: Packed, which: Ints) -> Free | None:
    """The free parameters of some datasets, from where they ended."""
    return free and Free(minimum.unpack().x[-free.x.shape[1] :].T[which], free.inverse_hessian[which])


def _is_better(other: Found, value: Floats, converged: Bools, margin: float) -> Bools:
    """A lower deviance wins. So does a converged fit that is as low as one that did not converge."""
    return other.minimum.unpack().value < value - np.where(other.converged & ~converged, -_GOOD_ENOUGH, margin)
