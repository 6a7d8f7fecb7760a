"""The weighted cross-products that `eliminate_effects` takes, formed from the rows in pure JAX.

This serves designs whose weights or columns change from one evaluation or dataset to the next. Rows lie in an
array of shape (depth, tiles), and each tile lies within one innermost group. Summing down a tile is vectorized,
which leaves few values to scatter.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmix.mixed.elimination.effects import Order, Products, sum_groups
from jaxmix.mixed.elimination.pairs import RUN, Pairs, SparseCoupling
from jaxmix.numerics.lanes import matmul, transpose

Codes = Array | None
"""The groups of the rows, (depth, tiles), or of whole tiles, (tiles,). None where each tile is one group."""


class Cells(NamedTuple):
    """For each crossed effect and row, (effects, depth, tiles), the place among the runs of `pairs` that it adds to."""

    pairs: Pairs
    places: Any


class _Columns(NamedTuple):
    """Columns that are `values` within each of `count` groups and zero elsewhere."""

    values: Array
    codes: Codes = None
    groups: int = 1


def sum_rows(values: Array, codes: Codes, count: int) -> Array:
    """Add up values of shape (..., depth, tiles, lanes) by group, which gives (..., count, lanes)."""
    if codes is not None and codes.ndim == 2:
        return sum_groups(values.reshape(*values.shape[:-3], codes.size, values.shape[-1]), codes.reshape(-1), count)
    by_tile = jnp.sum(values, axis=-3)
    return by_tile if codes is None else sum_groups(by_tile, codes, count)


def to_rows(values: Array, codes: Codes) -> Array:
    """Give each row its group's values: (..., count, lanes) becomes (..., depth or 1, tiles, lanes)."""
    if codes is None:
        return values[..., None, :, :]
    return jnp.take(values, jnp.atleast_2d(codes), axis=-2, mode="clip")


def cross_products(
    order: Order, codes: Sequence[Array], values: Sequence[Array], border: Array, weights: Array, cells: Cells | None
) -> Products:
    """Return the products of the columns [Z border] under row weights of shape (rows, lanes).

    Each grouping has `codes` of shape (rows,) and `values` of shape (effects, rows, lanes). `border` has shape
    (columns, rows, lanes). An array that all lanes share may have a last axis of length one.
    """
    tiled = [effects[:, None] for effects in values]
    return tiled_products(order, codes, tiled, border[:, None], weights[None], cells)


def tiled_products(
    order: Order,
    codes: Sequence[Codes],
    values: Sequence[Array],
    border: Array,
    weights: Array,
    cells: Cells | None,
) -> Products:
    """The same as `cross_products`, with the two axes (depth, tiles) in place of the rows. `border` may be empty.

    With `cells`, the products of nested with crossed effects are sparse.
    """
    lanes = max(array.shape[-1] for array in (*values, border, weights))
    rest = [_Columns(values[i], codes[i], order.counts[i]) for i in order.crossed]
    rest += [_Columns(border)] if len(border) else []
    coupled, chain, sparse = rest, None, None
    if order.nested:
        nested = jnp.concatenate([jnp.broadcast_to(values[i], (*values[i].shape[:-1], lanes)) for i in order.nested])
        inner = _Columns(nested * weights, codes[order.nested[0]], order.counts[order.nested[0]])
        if cells is not None:
            crossed = [effect for i in order.crossed for effect in values[i]]
            coupled, sparse = rest[len(order.crossed) :], _sparse_products(inner.values, crossed, cells)
        chain = jnp.concatenate([_products(inner, own) for own in (_Columns(nested), *coupled)], axis=2).swapaxes(1, 2)
    blocks = {}
    for i, one in enumerate(rest):
        for j, other in enumerate(rest[i:], i):
            block = _products(one._replace(values=one.values * weights), other)
            block = block.reshape(-1, *block.shape[2:])
            blocks[j, i] = transpose(block := jnp.broadcast_to(block, (*block.shape[:2], lanes)))
            blocks[i, j] = block
    rows = [jnp.concatenate([blocks[i, j] for j in range(len(rest))], axis=1) for i in range(len(rest))]
    dense = jnp.concatenate(rows) if rows else jnp.zeros((0, 0, lanes), weights.dtype)
    return Products(dense, chain, sparse)


def _sparse_products(nested: Array, crossed: Sequence[Array], cells: Cells) -> SparseCoupling:
    by_row = jnp.moveaxis(nested, 0, 2)
    total = jnp.zeros((cells.pairs.columns.size, *by_row.shape[2:]), nested.dtype)
    for effect, places in zip(crossed, cells.places, strict=True):
        total = total.at[places].add(by_row * effect[:, :, None])
    return SparseCoupling(cells.pairs, total.reshape(-1, RUN, *total.shape[1:]))


def _products(left: _Columns, right: _Columns) -> Array:
    """left'right, of shape (left effects, left groups, right effects × right groups, lanes)."""
    if left.groups == right.groups == 1:
        one, other = (side.values.reshape(len(side.values), -1, side.values.shape[-1]) for side in (left, right))
        return matmul(one, transpose(other))[:, None]
    codes = left.codes
    if right.codes is not None:
        codes = (jnp.arange(left.groups) if codes is None else codes) * right.groups + right.codes
    cells = sum_rows(left.values[:, None] * right.values[None], codes, left.groups * right.groups)
    by_group = cells.reshape(*cells.shape[:2], left.groups, right.groups, -1).transpose(0, 2, 1, 3, 4)
    return by_group.reshape(len(cells), left.groups, -1, cells.shape[-1])
