"""From a tile of datasets to the few sums that the criterion of a linear mixed model needs."""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxmix.mixed.covariance.residual import Residual
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.likelihood import KnownVariance, Solution
from jaxmix.mixed.solvers.route import Reducer
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.lanes import diagonal, identity, sum_squares
from jaxmix.numerics.packing import Packed, pack
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Tile

_ROUNDING = 1e-27


class Prepared(NamedTuple):
    """Reduced datasets, with the lanes last.

    The statistics are those of the residuals from `least_squares`, over `unit`. `df` divides the sum of squares to
    give σ². `constant` is what conditioning X adds to a REML log-likelihood, and `log_weights` is −log det R.
    A dataset with a `failure` has statistics of NaN, which end its search at the first evaluation.
    """

    statistics: Any
    guess: AnyArray
    least_squares: AnyArray
    unit: AnyArray
    nobs: AnyArray
    df: AnyArray
    constant: AnyArray
    log_weights: AnyArray
    failure: AnyArray

    def sigma(self, solution: Solution) -> AnyArray:
        return self.unit * (solution.rss / self.df) ** 0.5

    def loglik(self, deviance: AnyArray) -> AnyArray:
        return self.constant - self.df * namespace(self.unit).log(self.unit) + (self.log_weights - deviance) / 2

    @property
    def df_of_sigma(self) -> AnyArray:
        """Infinite where σ is held fixed."""
        return self.df + np.inf if isinstance(self.statistics.unpack(), KnownVariance) else self.df

    @property
    def fingerprint(self) -> AnyArray:
        """A number that changes with a dataset. `unit` alone would survive shuffling, as in a permutation test."""
        return self.unit * (1 + abs(self.guess).sum((0, 1)))

    def with_sigma(self, sigma: AnyArray | None) -> Self:
        """Hold σ at a value. The guess then shares out the variance beyond σ²."""
        if sigma is None:
            return self
        xp, variance = namespace(self.unit), (sigma / self.unit) ** 2
        shares = 1 + xp.maximum(diagonal(self.guess), 0.0)
        guess = identity(len(shares)) * (xp.maximum(1 / variance - 1, 0.0) * shares / shares.sum(0))
        return self._replace(statistics=pack(KnownVariance(self.statistics.unpack(), variance)), guess=guess)

    def checked(self) -> Self:
        xp, usable = namespace(self.unit), self.failure == Failure.NONE.value
        if xp is np and usable.all():
            return self
        statistics = Packed(xp.where(usable, self.statistics.matrix, np.nan), self.statistics.layout)
        return self._replace(statistics=statistics, guess=xp.where(usable, self.guess, 0.0))


def failure_of(within: AnyArray, total: AnyArray) -> AnyArray:
    xp = namespace(total)
    exact = xp.where(total < np.inf, Failure.NO_RESIDUAL.value, Failure.NOT_FINITE.value)
    return xp.where(within > _ROUNDING * total, Failure.NONE.value, exact)


def reml_constants(design: MixedDesign, reml: bool) -> AnyArray:
    """The columns that REML takes from df, and what conditioning them adds to its log-likelihood."""
    return reml * np.array([len(design.names), -np.log(np.diagonal(design.basis.r)).sum()])


class SharedReduction(NamedTuple):
    """Datasets that share one design, so that its `reducer` does once all that does not depend on the response.

    XLA multiplies by a stored `q_transposed` several times faster than by the transpose of `q`.
    """

    q: AnyArray
    q_transposed: AnyArray
    offset: AnyArray
    residual: Residual
    reducer: Reducer
    totals: AnyArray
    sigma: AnyArray

    @classmethod
    def of(cls, design: MixedDesign, reducer: Reducer, reml: bool) -> Self:
        rows, offset = len(design.source.rows), design.source.offset
        columns, conditioning = reml_constants(design, reml)
        totals = np.array([rows, rows - columns, conditioning, -design.residual.logdet])
        offset = None if offset is None else offset[:, None]
        return cls(
            design.basis.q, design.basis.q.T, offset, design.residual, reducer, totals[:, None], design.source.sigma
        )

    def __call__(self, tile: Tile) -> Prepared:
        y = self.residual.whiten(tile.responses if self.offset is None else tile.responses - self.offset)
        # dot lets other threads run while it waits for memory; the @ operator does not.
        least_squares = self.q_transposed.dot(y)
        reduced = self.reducer.reduce(y - self.q.dot(least_squares), self.q)
        nobs, df, constant, log_weights = self.totals + namespace(y).zeros(y.shape[1])
        failure = failure_of(
            reduced.within if self.sigma is None else reduced.squares, reduced.squares + sum_squares(least_squares)
        )
        unit, coordinates = (reduced.squares / len(y)) ** 0.5, least_squares + reduced.step
        totals = nobs, df, constant, log_weights
        return (
            Prepared(pack(reduced.statistics), reduced.guess, coordinates, unit, *totals, failure)
            .with_sigma(self.sigma)
            .checked()
        )
