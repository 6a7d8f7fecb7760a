"""From a tile of datasets to the few sums that the criterion of a linear mixed model needs."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.mixed.covariance.residual import Residual
from jaxmix.mixed.design.columns import Columns, RowValues
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.elimination.effects import Order
from jaxmix.mixed.elimination.products import Cells, cross_products
from jaxmix.mixed.likelihood import Solution, Varying
from jaxmix.mixed.solvers.moments import guess_from_products
from jaxmix.mixed.solvers.planning import plan_from_rows
from jaxmix.mixed.solvers.route import Readout, Reducer
from jaxmix.numerics.arrays import AnyArray, bucket, namespace, pad
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.lanes import diagonal, matmul, sum_squares, transpose
from jaxmix.numerics.packing import Packed, pack
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Tile

_ROUNDING = 1e-27
_ALIASED = 1e-10
_GUESS = 0.5
_MOST_EFFECTS_GUESSED = 4
_VALUES_PER_CALL = 1 << 16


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
    def fingerprint(self) -> AnyArray:
        """A number that changes with a dataset. `unit` alone would survive shuffling, as in a permutation test."""
        return self.unit * (1 + abs(self.guess).sum((0, 1)))

    def checked(self) -> Self:
        xp, usable = namespace(self.unit), self.failure == Failure.NONE.value
        if xp is np and usable.all():
            return self
        statistics = Packed(xp.where(usable, self.statistics.matrix, np.nan), self.statistics.layout)
        return self._replace(statistics=statistics, guess=xp.where(usable, self.guess, 0.0))


def _failure(within: AnyArray, total: AnyArray) -> AnyArray:
    xp = namespace(total)
    exact = xp.where(total < np.inf, Failure.NO_RESIDUAL.value, Failure.NOT_FINITE.value)
    return xp.where(within > _ROUNDING * total, Failure.NONE.value, exact)


def _constants(design: MixedDesign, reml: bool) -> AnyArray:
    """The columns that REML takes from df, and what conditioning them adds to its log-likelihood."""
    return reml * np.array([len(design.names), -np.log(np.diagonal(design.basis.r)).sum()])


class SharedReduction(NamedTuple):
    """Datasets that share one design, so that its `reducer` does once all that does not depend on the response."""

    q: AnyArray
    offset: AnyArray
    residual: Residual
    reducer: Reducer
    totals: AnyArray

    @classmethod
    def of(cls, design: MixedDesign, reducer: Reducer, reml: bool) -> Self:
        rows, (columns, conditioning), offset = len(design.source.rows), _constants(design, reml), design.source.offset
        totals = np.array([rows, rows - columns, conditioning, -design.residual.logdet])
        offset = None if offset is None else offset[:, None]
        return cls(design.basis.q, offset, design.residual, reducer, totals[:, None])

    def __call__(self, tile: Tile) -> Prepared:
        y = self.residual.whiten(tile.responses if self.offset is None else tile.responses - self.offset)
        # dot lets other threads run while it waits for memory; the @ operator does not.
        least_squares = self.q.T.dot(y)
        reduced = self.reducer.reduce(y - self.q.dot(least_squares), self.q)
        nobs, df, constant, log_weights = self.totals + namespace(y).zeros(y.shape[1])
        failure = _failure(reduced.within, reduced.squares + sum_squares(least_squares))
        unit, coordinates = (reduced.squares / len(y)) ** 0.5, least_squares + reduced.step
        totals = nobs, df, constant, log_weights
        return Prepared(pack(reduced.statistics), reduced.guess, coordinates, unit, *totals, failure).checked()


class _Grouping(NamedTuple):
    order: Order
    covariance: BlockDiagonal
    codes: list[AnyArray]
    cells: Cells | None


class VaryingRoute:
    """For datasets that have their own predictors or weights, or lack some of the rows."""

    def __init__(self, nesting: Nesting) -> None:
        design = nesting.design
        plan = plan_from_rows(nesting, len(design.names) + 1)
        order, self.memory, self.readout = plan.order, plan.memory, Readout(design.to_coef, len(design.names))
        nested = sum(design.groupings[index].width for index in order.nested)
        dense = nesting.crossed_effects(order) + len(design.names) + 1
        cells, pairs, coupling = None, None, order.counts[order.nested[0]] * (nested + dense)
        if plan.sparse_levels:
            pairs, places = nesting.crossed_pairs(order, plan.sparse_levels)
            cells, coupling = Cells(pairs, places[:, None]), pairs.columns.size
        self.lanes = 1 << min(7, max(0, (_VALUES_PER_CALL // (nested * coupling + dense**2)).bit_length() - 1))
        self.grouping = _Grouping(
            order,
            design.covariance,
            [grouping.codes for grouping in design.groupings],
            cells,
        )
        self._fields = order, nesting.chain_parents(order), pairs

    def structure(self, reml: bool) -> Varying:
        return Varying(*self._fields, np.float64(reml))


class VaryingReduction(NamedTuple):
    """Every dataset keeps the model's conditioning, and a row that it lacks has a weight of zero."""

    columns: Columns
    grouping: _Grouping
    constants: AnyArray

    @classmethod
    def of(cls, design: MixedDesign, route: VaryingRoute, columns: Columns, reml: bool) -> Self:
        design.residual.require_independent("A batch whose datasets differ in their rows or predictors")
        return cls(columns, route.grouping, _constants(design, reml))

    def __call__(self, tile: Tile) -> Prepared:
        own = self.columns.at(tile.covariates), tile.responses, tile.observed
        if namespace(tile.responses) is not np:
            return _reduce_rows(self.grouping, self.constants, *own)
        # NumPy has no fast sums by group, so here even a small job compiles. It pads its lanes to few sizes.
        lanes = tile.responses.shape[1]
        own = jax.tree.map(lambda a: pad(a, *a.shape[:-1], bucket(lanes, 16, 1)) if a.shape[-1] == lanes else a, own)
        reduced = _reduce_rows(self.grouping, self.constants, *own)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[..., :lanes], reduced)


def weighted_rows(rows: RowValues, responses: AnyArray, observed: AnyArray) -> tuple[AnyArray, list[AnyArray]]:
    """Which rows are present, and X, y − offset and each grouping's values times the roots of the weights there."""
    xp, weighted = namespace(responses), rows.weights != 0
    present = xp.broadcast_to(weighted if observed is None else observed & weighted, responses.shape)
    scale = xp.sqrt(rows.weights)
    return present, [xp.where(present, own * scale, 0.0) for own in (rows.x, responses - rows.offset, *rows.values)]


def _reduce_varying(grouping: _Grouping, constants: Any, rows: RowValues, responses: Any, observed: Any) -> Prepared:
    present, (x, y, *values) = weighted_rows(rows, responses, observed)
    gram, nobs = matmul(x, transpose(x)), jnp.sum(present, axis=0, dtype=float)
    root, pivots = inverse_root(gram, _ALIASED) if len(x) else (gram, gram[:, :0])
    least_squares = matmul(root, matmul(transpose(root), jnp.sum(x * y, axis=1)[:, None]))[:, 0]
    residuals = y - jnp.sum(x * least_squares[:, None], axis=0)
    squares = sum_squares(residuals)
    unit, df = jnp.sqrt(squares / nobs), nobs - constants[0]

    failure = _failure(squares, sum_squares(y) + 0 * sum(jnp.sum(own, axis=(0, 1)) for own in (gram, *values)))
    if len(x):
        aliased = jnp.any(pivots <= _ALIASED * jnp.max(diagonal(gram), axis=0), axis=0)
        failure = jnp.where(aliased & (failure != Failure.NOT_FINITE.value), Failure.ALIASED.value, failure)
    failure = jnp.where(nobs <= len(x) + 1, Failure.TOO_FEW_ROWS.value, failure)

    border, ones = jnp.concatenate([x, (residuals / unit)[None]]), jnp.ones((len(y), 1))
    dense, chain, sparse = cross_products(grouping.order, grouping.codes, values, border, ones, grouping.cells)
    guess = np.eye(grouping.covariance.size)[:, :, None] * jnp.full_like(unit, _GUESS)
    if len(values) == 1 and len(values[0]) <= _MOST_EFFECTS_GUESSED:
        guess = guess_from_products(chain, nobs, grouping.covariance.pattern)
    totals = nobs, df, constants[1] + 0 * df, jnp.sum(jnp.where(present, jnp.log(rows.weights), 0.0), axis=0)
    statistics = pack((dense, chain, sparse and sparse.values, df))
    return Prepared(statistics, guess, least_squares, unit, *totals, failure).checked()


_reduce_rows = compiled(_reduce_varying, many_small=True)
