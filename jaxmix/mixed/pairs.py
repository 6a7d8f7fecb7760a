"""Σ C_g'M_g C_g where each group's C_g has entries in few columns: a sum over the pairs of those columns.

A million ratings have a hundred million such pairs. So a group's entries are cut into runs of a few, only the
pairs of an entry and a run are listed, and those are summed a share at a time.
"""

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
    """`columns`, (runs, RUN), and `groups`, (runs,), say where the entries stand. Padding must hold zeros.

    Each entry is paired with the earlier runs of its group, and with a weight of a half, with its own. That gives
    half of the sum, and its transpose is the other half. `listed` has four arrays of shape (shares, pairs): each
    pair's entry, the offset of that entry's row in the flat sum, its run and its weight.
    """

    columns: Any
    groups: Any
    listed: tuple[Any, ...]

    @classmethod
    def of(cls, groups: Ints, columns: Ints, size: int) -> tuple[Self, Ints]:
        """List the cells at which groups meet `size` columns. Also return each given cell's place in the flat runs."""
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
        return cls(in_runs, pad(owners, total), padded), place[given].reshape(columns.shape)


class SparseCoupling(NamedTuple):
    """Every group's C_g, of shape (k, m), as the `values` of its runs, (runs, RUN, k, lanes or 1)."""

    pairs: Pairs
    values: Any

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
        weighted = jnp.sum(self._by_run(weight)[:, None] * values[:, :, None], axis=3)
        weighted = weighted.reshape(-1, *weighted.shape[2:])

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
