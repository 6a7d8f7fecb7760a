"""Σ C_g'M_g C_g where each group's C_g has entries in few columns: a sum over the pairs of those columns.

A million ratings have a hundred million such pairs. So a group's entries are cut into runs of a few, only the
pairs of an entry and a run are listed, and those are summed a share at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.arrays import Ints, bucket, pad
from jaxmix.numerics.lanes import transpose

RUN = 8

_PAIRS_PER_SHARE = 1 << 13
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Pairs(NamedTuple):
    """`columns`, (runs, RUN), and `groups`, (runs,), locate the entries. Padding must hold zeros.

    Each entry is paired with the earlier runs of its group, and with a weight of a half, with its own. That gives
    half of the sum, and its transpose is the other half. `listed` has four arrays of shape (shares, pairs): each
    pair's entry, the offset of that entry's row in the flat sum, its run and its weight.

    Where the groups are nested in others, `upward` leads from each entry to its place among the runs of `outer` or,
    if that is None, in the flat (outer groups, m).
    """

    columns: Any
    groups: Any
    listed: tuple[Any, ...]
    upward: Any
    outer: "Pairs | None"

    @classmethod
    def of(cls, groups: Ints, columns: Ints, size: int, parents: Sequence[Ints], levels: int) -> tuple[Self, Ints]:
        """List the cells at which groups meet `size` columns, for the first `levels` of a chain with `parents`.

        Also return each given cell's place in the flat runs.
        """
        cells, given = np.unique(groups.astype(np.int64) * size + columns, return_inverse=True)
        group, column = np.divmod(cells, size)
        lengths = np.bincount(group)
        runs = -(-lengths // RUN)
        first_run = np.cumsum(runs) - runs
        place = (np.arange(len(cells)) + (RUN * first_run - np.cumsum(lengths) + lengths)[group]).astype(np.int32)
        total = bucket(int(runs.sum()), steps=8)
        in_runs = np.zeros((total, RUN), np.int32)
        in_runs.ravel()[place] = column

        # In the order of their columns, the entries walk through the sum row by row.
        by_column = np.argsort(column.astype(np.min_scalar_type(size)), kind="stable")
        entry, earliest = place[by_column], first_run[group[by_column]]
        partners = entry // RUN - earliest + 1
        ends = np.cumsum(partners)
        run = np.repeat((earliest - ends + partners).astype(np.int32), partners) + np.arange(ends[-1], dtype=np.int32)
        weight = np.ones(len(run), np.float32)
        weight[ends - 1] = 0.5
        listed = (entry.repeat(partners), (size * in_runs.take(entry)).repeat(partners), run, weight)
        each = min(_PAIRS_PER_SHARE, bucket(len(run)))
        shares = bucket(-(-len(run) // each), smallest=1, steps=16)
        padded = tuple(pad(array, shares * each).reshape(shares, each) for array in listed)
        owners = np.repeat(np.arange(len(runs), dtype=np.int32), runs)
        upward = outer = None
        if parents:
            upward, parent = np.zeros(in_runs.size, np.int32), parents[0][group]
            if levels > 1:
                outer, upward[place] = cls.of(parent, column, size, parents[1:], levels - 1)
            else:
                upward[place] = parent * size + column
        return cls(in_runs, pad(owners, total), padded, upward, outer), place[given].reshape(columns.shape)


class SparseCoupling(NamedTuple):
    """Every group's C_g, of shape (k, m), as the `values` of its runs, (runs, RUN, k, lanes or 1)."""

    pairs: Pairs
    values: Any

    def weighted(self, left: Array) -> Array:
        """The values of L_g C_g, for L of shape (n, k, groups, lanes)."""
        return jnp.sum(self._by_run(left)[:, None] * self.values[:, :, None], axis=3)

    def pass_up(self, chain: Array, size: int) -> "tuple[Array, SparseCoupling | None]":
        """Add up by parent. Where the parents have no pairs, the sums join their `chain` after its k nested columns."""
        outer, flat = self.pairs.outer, self.values.reshape(-1, *self.values.shape[2:])
        shape = (chain.shape[2], size) if outer is None else outer.columns.shape
        sums = jax.ops.segment_sum(flat, self.pairs.upward, shape[0] * shape[1]).reshape(*shape, *flat.shape[1:])
        if outer is not None:
            return chain, SparseCoupling(outer, sums)
        return jnp.concatenate([chain[:, : len(chain)], jnp.swapaxes(sums, 0, 2), chain[:, len(chain) :]], 1), None

    def times(self, right: Array, size: int) -> Array:
        """Σ C_g'B_g, (m, n, lanes), for B of shape (k, n, groups, lanes)."""
        by_run = self._by_run(right)

        def add(total: Array, entries: tuple[Array, Array]) -> tuple[Array, None]:
            columns, values = entries
            return total.at[columns].add(jnp.sum(values[:, :, None] * by_run, axis=1), **_IN_BOUNDS), None

        entries = (self.pairs.columns.T, jnp.swapaxes(self.values, 0, 1))
        return jax.lax.scan(add, jnp.zeros((size, *by_run.shape[2:]), right.dtype), entries)[0]

    def quadratic(self, weight: Array, size: int) -> Array:
        """Σ C_g'M_g C_g, (m, m, lanes), for M of shape (k, k, groups, lanes)."""
        columns, values = jnp.asarray(self.pairs.columns), jnp.asarray(self.values)
        weighted = self.weighted(weight).reshape(columns.size, len(weight), -1)

        # The gradient gathers each share again, instead of keeping them all.
        @jax.checkpoint
        def add(half: Array, share: tuple[Array, ...]) -> tuple[Array, None]:
            entry, offset, run, pair_weight = share
            left = _gather(weighted, entry) * pair_weight[:, None, None]
            terms = jnp.sum(left[:, None] * _gather(values, run), axis=2)
            return half.at[offset[:, None] + _gather(columns, run)].add(terms, **_IN_BOUNDS), None

        nothing = jnp.zeros((size * size, weighted.shape[-1]), weight.dtype)
        half = jax.lax.scan(add, nothing, self.pairs.listed)[0].reshape(size, size, -1)
        return half + transpose(half)

    def _by_run(self, by_group: Array) -> Array:
        return _gather(jnp.moveaxis(by_group, 2, 0), self.pairs.groups)


def _gather(array: Array, index: Array) -> Array:
    return array.at[index].get(**_IN_BOUNDS)
