"""Reducing datasets that have their own predictors or weights, or lack some of the rows.

Every dataset keeps the model's conditioning, and a row that it lacks has a weight of zero.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.mixed.design.columns import Columns, RowValues
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.elimination.effects import Order
from jaxmix.mixed.elimination.pattern import Pattern
from jaxmix.mixed.elimination.products import Cells, cross_products
from jaxmix.mixed.elimination.related import Roots
from jaxmix.mixed.likelihood import Varying, VaryingGroups, VaryingSizes, VaryingStructure
from jaxmix.mixed.linear.reduction import Prepared, failure_of, reml_constants
from jaxmix.mixed.linear.varying_related import TurnedRoute, TurnedRows
from jaxmix.mixed.solvers.moments import GroupMoments
from jaxmix.mixed.solvers.planning import plan_from_rows, plan_sparse
from jaxmix.mixed.solvers.related import crossed_roots
from jaxmix.mixed.solvers.route import Readout
from jaxmix.mixed.solvers.sparse import SparseStructure
from jaxmix.numerics.arrays import AnyArray, Ints, bucket, namespace, pad
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.control import unfused
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.entrywise import LARGEST_ENTRYWISE, LOGARITHM_SHARING
from jaxmix.numerics.lanes import diagonal, identity, matmul, sum_products, transpose, unrolled_matmul
from jaxmix.numerics.packing import pack
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Tile

_ALIASED = 1e-10
_LOST_IN_GROUP = 1e-13
_GUESS = 0.5
_MOST_PADDING = 4
_MOST_COLUMNS_UNROLLED = 16
_VALUES_PER_CALL = 1 << 15
_MOST_SIZES = 10
_MOST_COLUMNS_BY_SIZE = 48


class _AnyGroupings(NamedTuple):
    """The statistics of `Varying`."""

    order: Order
    codes: list[AnyArray]
    cells: Cells | None
    roots: Roots | None

    def arrange(self, rows: RowValues, responses: Array, observed: Any) -> tuple[RowValues, Array, Any]:
        return rows, responses, observed

    def statistics(self, values: list[Array], border: Array, nobs: Array) -> tuple[tuple[Any, ...], Array]:
        ones = jnp.ones((border.shape[1], 1))
        products = cross_products(self.order, self.codes, values, border, ones, self.cells)
        dense, chain, sparse = self.roots.products(products) if self.roots else products
        return (dense, chain, sparse and sparse.values), _blind_guess(values, nobs)


class _BySize(NamedTuple):
    """The statistics of `VaryingSizes`, for groups of the `sizes` 1, 2, ..., of shape (classes, 1, 1)."""

    order: Order
    codes: list[AnyArray]
    sizes: AnyArray

    @classmethod
    def of(cls, design: MixedDesign, order: Order) -> Self | None:
        """If an intercept leads, beside crossed effects, and its groups far outnumber the sizes that they can have."""
        if len(order.nested) != 1 or not order.crossed or design.has_related or design.source.weights is not None:
            return None
        leading = design.groupings[order.nested[0]]
        largest = np.bincount(leading.codes).max()
        if leading.effects != ("Intercept",) or largest > min(_MOST_SIZES, leading.count / 4):
            return None
        return cls(order, [own.codes for own in design.groupings], np.arange(1.0, largest + 1)[:, None, None])

    def arrange(self, rows: RowValues, responses: Array, observed: Any) -> tuple[RowValues, Array, Any]:
        return rows, responses, observed

    def statistics(self, values: list[Array], border: Array, nobs: Array) -> tuple[tuple[Any, ...], Array]:
        dense, chain, _ = cross_products(self.order, self.codes, values, border, jnp.ones((border.shape[1], 1)), None)
        is_member, sums = jnp.rint(chain[0, 0]) == self.sizes, chain[0, 1:]
        outer = jnp.einsum("cigl,jgl->cijl", is_member[:, None] * sums, sums)
        return (dense, outer, jnp.sum(is_member, axis=1, dtype=float)), _blind_guess(values, nobs)


def _blind_guess(values: list[Array], nobs: Array) -> Array:
    return identity(sum(map(len, values))) * jnp.full_like(nobs, _GUESS)


class _LoneGrouping(NamedTuple):
    """The statistics of `VaryingGroups`. `rows`, (depth, groups), has each group's rows, and −1 for padding."""

    covariance: BlockDiagonal
    rows: AnyArray

    def arrange(self, rows: RowValues, responses: Array, observed: Any) -> tuple[RowValues, Array, Any]:
        order, real = jnp.maximum(self.rows, 0).ravel().astype(np.uint32), self.rows.reshape(-1, 1) >= 0
        rows, responses, observed = jax.tree.map(lambda array: array[..., order, :], (rows, responses, observed))
        return rows, responses, real if observed is None else real & observed

    def statistics(self, values: list[Array], border: Array, nobs: Array) -> tuple[tuple[Any, ...], Array]:
        (depth, groups), lanes = self.rows.shape, len(nobs)
        z, by_group = (columns.reshape(len(columns), depth, -1) for columns in (values[0], border))
        gram, sums = unfused((sum_products(z, z), sum_products(by_group, z)))
        turn = inverse_root(gram, _LOST_IN_GROUP)[0]
        root, coupling = unfused((unrolled_matmul(transpose(turn), gram), unrolled_matmul(sums, turn)))
        flat = coupling.reshape(len(border), -1, lanes)
        within = sum_products(border, border) - sum_products(flat, flat)

        df = nobs - jnp.sum((diagonal(turn) > 0).reshape(-1, lanes), axis=0)
        error = jnp.where(df >= 1, jnp.maximum(within[-1, -1], 1e-12 * nobs) / df, 0.3)
        gram, root, coupling = (part.reshape(*part.shape[:2], groups, lanes) for part in (gram, root, coupling))
        guess = GroupMoments.of(gram, self.covariance).covariance(sums[-1].reshape(-1, lanes), error)
        return (root, coupling, within), guess


def _rows_by_group(grouping: Grouping) -> Ints | None:
    """Each group's rows as a column, unless the groups differ too much in size."""
    sizes, order = np.bincount(grouping.codes), np.argsort(grouping.codes, kind="stable")
    if sizes.max() * grouping.count > _MOST_PADDING * len(order):
        return None
    rows = np.full((sizes.max(), grouping.count + -grouping.count % LOGARITHM_SHARING), -1, np.int32)
    rows[np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes), grouping.codes[order]] = order
    return rows


class VaryingRoute:
    def __init__(self, nesting: Nesting) -> None:
        design, columns = nesting.design, len(nesting.design.names) + 1
        plan = plan_from_rows(nesting, columns)
        order, self.memory, self.readout = plan.order, plan.memory, Readout(design.to_coef, len(design.names))
        nested = sum(design.groupings[index].width for index in order.nested)
        dense = nesting.crossed_effects(order) + columns
        cells, pairs, coupling = None, None, sum(order.counts[index] for index in order.nested[:1]) * (nested + dense)
        if plan.sparse_levels:
            pairs, places = nesting.crossed_pairs(order, plan.sparse_levels)
            cells, coupling = Cells(pairs, places[:, None]), pairs.columns.size
        fitting = _VALUES_PER_CALL // (nested * coupling + dense**2)
        self.lanes = 1 << min(7, max(fitting.bit_length() - 1, 3 if fitting else 0))
        self._fields = order, nesting.chain_parents(order), pairs
        self.sums: _AnyGroupings | _BySize | _LoneGrouping
        is_small = len(design.groupings) == 1 and nested <= LARGEST_ENTRYWISE and columns <= _MOST_COLUMNS_UNROLLED
        if is_small and order.nested and (rows := _rows_by_group(design.groupings[0])) is not None:
            self.sums = _LoneGrouping(design.covariance, rows)
        elif not cells and dense <= _MOST_COLUMNS_BY_SIZE and (by_size := _BySize.of(design, order)):
            self.sums = by_size
        else:
            self.sums = _AnyGroupings(order, [g.codes for g in design.groupings], cells, crossed_roots(design, order))

    def structure(self, reml: bool) -> VaryingStructure:
        if isinstance(self.sums, _BySize):
            return VaryingSizes(self.sums.order, np.float64(reml))
        is_lone = not isinstance(self.sums, _AnyGroupings)
        return VaryingGroups(np.float64(reml)) if is_lone else Varying(*self._fields, np.float64(reml))


class _WholeRows(NamedTuple):
    """The statistics of a `SparseStructure`."""

    def arrange(self, rows: RowValues, responses: Array, observed: Any) -> tuple[RowValues, Array, Any]:
        return rows, responses, observed

    def statistics(self, values: list[Array], border: Array, nobs: Array) -> tuple[tuple[Any, ...], Array]:
        return (values, border), _blind_guess(values, nobs)


@dataclass
class SparseVaryingRoute:
    pattern: Pattern
    memory: float
    readout: Readout
    lanes: int = 1
    sums = _WholeRows()

    @classmethod
    def detect(cls, nesting: Nesting) -> Self | None:
        plan, design = plan_sparse(nesting), nesting.design
        return cls(plan.sparse.pattern, plan.memory, Readout(design.to_coef, len(design.names))) if plan else None

    def structure(self, reml: bool) -> SparseStructure:
        return SparseStructure(self.pattern, reml)


class VaryingReduction(NamedTuple):
    columns: Columns
    sums: _AnyGroupings | _BySize | _LoneGrouping | TurnedRows | _WholeRows
    constants: AnyArray
    sigma: AnyArray

    @classmethod
    def of(
        cls, design: MixedDesign, route: VaryingRoute | SparseVaryingRoute | TurnedRoute, columns: Columns, reml: bool
    ) -> Self:
        design.residual.require_independent("A batch whose datasets differ in their rows or predictors")
        return cls(columns, route.sums, reml_constants(design, reml), design.source.sigma)

    def __call__(self, tile: Tile) -> Prepared:
        own = self.columns.at(tile.covariates), tile.responses, tile.observed
        if namespace(tile.responses) is not np:
            return _reduce_rows(self.sums, self.constants, self.sigma, *own)
        # NumPy has no fast sums by group, so here even a small job compiles. It pads its lanes to few sizes.
        lanes = tile.responses.shape[1]
        is_large = isinstance(self.sums, _WholeRows) or any(getattr(self.sums, own, None) for own in ("roots", "gaps"))
        padded = bucket(lanes, 1 if is_large else 16, 1)
        own = jax.tree.map(lambda a: pad(a, *a.shape[:-1], padded) if a.shape[-1] == lanes else a, own)
        return jax.tree.map(
            lambda leaf: np.asarray(leaf)[..., :lanes], _reduce_rows(self.sums, self.constants, self.sigma, *own)
        )


def weighted_rows(rows: RowValues, responses: AnyArray, observed: AnyArray) -> tuple[AnyArray, list[AnyArray]]:
    """Which rows are present, and X, y − offset and each grouping's values times the roots of the weights there."""
    xp, weighted = namespace(responses), rows.weights != 0
    present = xp.broadcast_to(weighted if observed is None else observed & weighted, responses.shape)
    scale = xp.sqrt(rows.weights)
    return present, [xp.where(present, own * scale, 0.0) for own in (rows.x, responses - rows.offset, *rows.values)]


def _reduce(sums: Any, constants: Array, sigma: Any, rows: RowValues, responses: Array, observed: Any) -> Prepared:
    rows, responses, observed = sums.arrange(rows, responses, observed)
    present, (x, y, *values) = weighted_rows(rows, responses, observed)
    both, *values = unfused([jnp.concatenate([x, y[None]]), *values])
    x, y = both[:-1], both[-1]
    products, nobs = sum_products(both, both), jnp.sum(present, axis=0, dtype=float)
    gram, residuals, least_squares, aliased = products[:-1, :-1], y, y[:0], jnp.zeros(len(nobs), bool)
    if len(x):
        root, pivots = inverse_root(gram, _ALIASED)
        least_squares = matmul(root, matmul(transpose(root), products[:-1, -1:]))[:, 0]
        residuals = y - unrolled_matmul(least_squares[None, :, None], x[:, None])[0, 0]
        aliased = jnp.any(pivots <= _ALIASED * jnp.max(diagonal(gram), axis=0), axis=0)
    squares = sum_products(residuals[None], residuals[None])[0, 0]
    unit, df = jnp.sqrt(squares / nobs), nobs - constants[0]
    statistics, guess = sums.statistics(values, unfused(jnp.concatenate([x, (residuals / unit)[None]])), nobs)

    # The product with zero carries a predictor that is not finite into the total.
    failure = failure_of(squares, jnp.sum(diagonal(products), axis=0) * 0 + products[-1, -1])
    failure = jnp.where(aliased & (failure != Failure.NOT_FINITE.value), Failure.ALIASED.value, failure)
    failure = jnp.where(nobs <= len(x) + (sigma is None), Failure.TOO_FEW_ROWS.value, failure)
    totals = nobs, df, constants[1] + 0 * df, jnp.sum(jnp.where(present, jnp.log(rows.weights), 0.0), axis=0)
    return Prepared(pack((*statistics, df)), guess, least_squares, unit, *totals, failure).with_sigma(sigma).checked()


_reduce_rows = compiled(_reduce, many_small=True)
