"""Responses to estimates of a linear mixed model, as arrays. One dataset and a batch take the same steps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.fitting.estimate import linear_criterion
from jaxmix.mixed.fitting.search import Search
from jaxmix.mixed.likelihood import Solution, Strata, Structure
from jaxmix.mixed.solvers.blocked import BlockedRoute
from jaxmix.mixed.solvers.group_basis import sum_squares
from jaxmix.mixed.solvers.route import Readout, Reduced, Responses
from jaxmix.mixed.solvers.strata import StrataRoute
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.batching import on_accelerator
from jaxmix.numerics.blas import blas_for
from jaxmix.numerics.packing import Packed, pack

ROUNDING = 1e-27

# The tolerance is in deviance. Per group, it leaves a standard deviation a relative error of at most 5e-5, and ten
# times less on strata, where evaluations cost little. Per row, it stays above the deviance's rounding error.
_TOLERANCE_PER_GROUP = 5e-9
_TOLERANCE_PER_ROW = 1e-11
_LOOSEST_TOLERANCE = 1e-6
_SUBTRACTION_LOSS = 1e-4
_LEAST_RESIDUAL_SHARE = 1e-13
_VALUES_PER_PASS = 1 << 18
_SMALL_BYTES = 1 << 19
_ACCELERATOR_WIDENING = 64
_MOST_TILED_LANES = 64


class Datasets(NamedTuple):
    """Responses of shape (datasets, rows), with the predictors and the rows present where those differ too."""

    responses: Floats
    covariates: Mapping[str, NDArray[Any]] = {}
    observed: Bools | None = None

    def take(self, which: slice) -> "Datasets":
        covariates = {name: values[which] for name, values in self.covariates.items()}
        return Datasets(self.responses[which], covariates, None if self.observed is None else self.observed[which])


class Prepared(NamedTuple):
    """Datasets reduced to what the criterion needs, on the last axis.

    The statistics are those of the residuals from `least_squares`, over `unit`. `df` divides the sum of squares to
    give σ², and `constant` is what the log-likelihood gains from the weights and, under REML, from conditioning X.
    `usable` is false where a response is not finite or leaves no residual variation.
    """

    statistics: Packed
    guess: Floats
    least_squares: Floats
    unit: Floats
    df: Floats
    constant: Floats
    usable: Bools

    def sigma(self, solution: Solution) -> Floats:
        return self.unit * np.sqrt(solution.rss / self.df)

    def loglik(self, deviance: Any) -> Floats:
        return self.constant - self.df * np.log(self.unit) - deviance / 2


class Estimates(NamedTuple):
    """One row per dataset. `factor` is a square root of the conditioned covariances over σ², (datasets, K, K)."""

    coef: Floats
    se: Floats
    sigma: Floats
    factor: Floats
    loglik: Floats
    converged: Bools
    singular: Bools


def _fits_exactly(rows: int, solution: Solution) -> Bools:
    """Elimination subtracts from a sum of squares of one a row, so a far smaller remainder is only rounding."""
    return np.asarray(solution.rss) < _LEAST_RESIDUAL_SHARE * rows


class Engine(ABC):
    """A design with its search. `lanes` datasets go to the compiled code at a time, and `held` effects stay zero."""

    memory: float
    """About how many bytes the fit of one dataset needs."""

    def __init__(
        self, nesting: Nesting, reml: bool, held: Bools, readout: Readout, structure: Structure, lanes: int
    ) -> None:
        self.design, self.reml, self.readout = nesting.design, reml, readout
        self.rows = len(self.design.source.rows)
        self.lanes = lanes * (_ACCELERATOR_WIDENING if lanes > 1 and on_accelerator() else 1)
        on_strata = isinstance(structure, Strata)
        tolerance = _TOLERANCE_PER_GROUP * nesting.information.groups.min() * (0.01 if on_strata else 1)
        tolerance = min(max(tolerance, _TOLERANCE_PER_ROW * self.rows), _LOOSEST_TOLERANCE)
        tiled = 1 < self.lanes <= _MOST_TILED_LANES
        settings = (nesting.information, self.lanes, tolerance, not on_strata, tiled)
        self._bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(structure))
        # Placing arrays on the device takes longer than a small fit, which therefore passes them in each call.
        placed = jax.device_put(structure) if self.lanes > 1 or self._bytes > _SMALL_BYTES else structure
        is_void = None if on_strata else partial(_fits_exactly, self.rows)
        self.search = Search(linear_criterion, placed, *settings, held=held if held.any() else None, is_void=is_void)
        self._conditioning = -reml * np.log(np.diagonal(self.design.basis.r)).sum()

    @abstractmethod
    def _reduce(self, datasets: Datasets) -> Prepared: ...

    @property
    def _datasets_per_pass(self) -> int:
        """As many as stay in the processor's cache, but enough to fill its vector units."""
        return max(16, _VALUES_PER_PASS // self.rows) if self.rows < _VALUES_PER_PASS else 1

    def prepare(self, datasets: Datasets) -> Prepared:
        """Reduce the datasets. One that cannot be used gets statistics of NaN, which fail at the first evaluation."""
        count, step = len(datasets.responses), self._datasets_per_pass
        with np.errstate(all="ignore"), blas_for(self.design.basis.q.size):
            if count <= step:
                prepared = self._reduce(datasets)
            else:
                parts = [self._reduce(datasets.take(slice(first, first + step))) for first in range(0, count, step)]
                prepared = jax.tree.map(lambda *leaves: np.concatenate(leaves, -1), *parts)
        if np.count_nonzero(prepared.usable) < count:
            prepared.guess[..., ~prepared.usable] = 0.0
            prepared.unit[~prepared.usable] = prepared.statistics.matrix[:, ~prepared.usable] = np.nan
        return prepared

    def fit(self, prepared: Prepared) -> tuple[Estimates, Solution]:
        with blas_for(self._bytes // 8 if self.lanes == 1 else 0):
            found, singular = self.search.run(prepared.statistics, prepared.guess.T)
        minimum = found.minimum.unpack()
        evaluated = np.isfinite(minimum.value)
        if np.count_nonzero(evaluated) < len(evaluated):
            prepared = prepared._replace(unit=np.where(evaluated, prepared.unit, np.nan))
        sigma = prepared.sigma(minimum.aux)
        coef = self.design.to_coef.dot(self.coordinates(prepared, minimum.aux)).T
        se = sigma[:, None] * np.sqrt(self.readout.variances(minimum.aux.spread))
        loglik = prepared.loglik(minimum.value)
        return Estimates(coef, se, sigma, found.factor, loglik, found.converged, singular & evaluated), minimum.aux

    def coordinates(self, prepared: Prepared, solution: Solution) -> Floats:
        """The coefficients on the orthonormal basis of X, (columns, datasets)."""
        return prepared.least_squares + prepared.unit * self.readout.shift(solution.shift)


class FixedEngine(Engine):
    """Datasets that share one design. It is sized for one at a time or, with `batch`, for many."""

    def __init__(self, nesting: Nesting, reml: bool, held: Bools, batch: bool) -> None:
        with blas_for(nesting.design.basis.q.size):
            self.route = route = StrataRoute.detect(nesting.design) or BlockedRoute(nesting, roomy=not batch)
            super().__init__(nesting, reml, held, route, route.structure(reml), route.lanes if batch else 1)
        self.memory, scale = route.memory, self.design.scale
        df = self.rows - reml * len(self.design.names)
        self._constants = np.array([[df], [self._conditioning + (0.0 if scale is None else np.log(scale).sum())]])

    def _reduce(self, datasets: Datasets) -> Prepared:
        design, responses = self.design, datasets.responses
        if design.source.offset is not None:
            responses = responses - design.source.offset
        if design.scale is not None:
            responses = responses * design.scale
        # dot lets other threads run while it waits for memory; the @ operator does not.
        least_squares, total = responses.dot(design.basis.q).T, np.vecdot(responses, responses)
        reduced, squares = self._route_through(responses, least_squares, total, exact=False)
        (shaky,) = (~(reduced.unexplained > _SUBTRACTION_LOSS * total)).nonzero()
        if len(shaky):
            if reduced.step is not None:
                least_squares[:, shaky] += reduced.step[:, shaky]
            exact, squares[shaky] = self._route_through(responses[shaky], least_squares[:, shaky], total[shaky], True)
            for whole, part in zip(jax.tree.leaves(reduced[:3]), jax.tree.leaves(exact[:3]), strict=True):
                whole[..., shaky] = part
        df, constant = self._constants.repeat(len(total), axis=1)
        usable = reduced.unexplained > ROUNDING * total
        return Prepared(
            reduced.statistics, reduced.guess, least_squares, np.sqrt(squares / self.rows), df, constant, usable
        )

    def _route_through(self, responses: Floats, fit: Floats, total: Floats, exact: bool) -> tuple[Reduced, Floats]:
        remove_fit = exact or self.route.needs_residuals
        if remove_fit:
            rows = np.dot(self.design.basis.q, fit)
            squares = sum_squares(np.subtract(responses.T, rows, out=rows))
        else:
            rows, squares = np.ascontiguousarray(responses.T), total - sum_squares(fit)
        scale = np.sqrt(self.rows / squares)
        reduced = self.route.reduce(Responses(rows, None if remove_fit else fit, squares, scale, exact))
        return Reduced(pack(reduced.statistics), *reduced[1:]), squares
