"""Σ C_g'M_g C_g where each group's C_g is sparse: a sum over the pairs of its entries.

A million ratings have a hundred million such pairs. So a row of C_g is cut into runs of a few entries, only the
pairs of an entry and a run are listed, and those are summed a share at a time.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxmix.numerics.arrays import bucket, pad
from jaxmix.numerics.lanes import transpose

RUN = 8

_PAIRS_PER_SHARE = 1 << 13
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Pairs(NamedTuple):
    """`columns` and `values` hold the runs, (runs, RUN), and `rows` their places in the flat (k, groups).

    `listed` has four arrays of shape (shares, pairs): the offset of each pair's entry's row in the flat sum, that
    entry's value, the pair's run, and the source of its weight in the flat M. The pairs give half of the sum, and
    its transpose is the other half.
    """

    columns: Any
    values: Any
    rows: Any
    listed: tuple[Any, ...]

    @classmethod
    def of(cls, coupling: sparse.sparray, width: int, slots: int) -> Self:
        """Pair each entry of the coupling, (k × groups, m), with its own run and the earlier ones of its group.

        The groups are padded to `slots`.
        """
        count, size = coupling.shape[0] // width, coupling.shape[1]
        by_group = sparse.csr_array(coupling)[np.arange(width * count).reshape(width, count).T.ravel()]
        lengths, column = np.diff(by_group.indptr), by_group.indices.astype(np.int32)
        runs = -(-lengths // RUN)
        first_run = np.cumsum(runs) - runs
        place = np.arange(by_group.nnz) + np.repeat(RUN * first_run - by_group.indptr[:-1], lengths)
        total = bucket(int(runs.sum()), steps=8)
        columns, values = np.zeros((total, RUN), np.int32), np.zeros((total, RUN))
        columns.ravel()[place], values.ravel()[place] = column, by_group.data
        rows = np.repeat((np.arange(count)[:, None] + slots * np.arange(width)).astype(np.int32), runs)

        # In the order of their columns, the entries walk through the sum row by row.
        entry = np.argsort(column, kind="stable")
        group, effect = np.divmod(np.repeat(np.arange(width * count), lengths)[entry], width)
        earliest = first_run[group * width]
        partners = place[entry] // RUN - earliest + 1
        ends = np.cumsum(partners)
        run = np.repeat((earliest - ends + partners).astype(np.int32), partners) + np.arange(ends[-1], dtype=np.int32)
        source = np.repeat((effect * width * slots + group).astype(np.int32), partners)
        if width > 1:
            source += (rows // slots * slots).take(run)
        value = np.repeat(by_group.data[entry], partners)
        value[ends - 1] /= 2
        listed = (np.repeat(column[entry] * np.int32(size), partners), value, run, source)
        each = min(_PAIRS_PER_SHARE, bucket(len(run)))
        shares = bucket(-(-len(run) // each), smallest=1, steps=16)
        padded = tuple(pad(array, shares * each).reshape(shares, each) for array in listed)
        return cls(columns, values, pad(rows, total), padded)

    def times(self, right: Array, size: int) -> Array:
        """Σ C_g'B_g, (m, n, lanes), for B of shape (k, n, groups, lanes)."""
        by_run = jnp.swapaxes(right, 1, 2).reshape(-1, *right.shape[1::2]).at[self.rows].get(**_IN_BOUNDS)

        def add(total: Array, entries: tuple[Array, Array]) -> tuple[Array, None]:
            columns, values = entries
            return total.at[columns].add(values[:, None, None] * by_run, **_IN_BOUNDS), None

        return jax.lax.scan(add, jnp.zeros((size, *by_run.shape[1:]), right.dtype), (self.columns.T, self.values.T))[0]

    def quadratic(self, weights: Array, size: int) -> Array:
        """Σ C_g'M_g C_g, (m, m, lanes), for M of shape (k, k, groups, lanes)."""
        columns, values = jnp.asarray(self.columns), jnp.asarray(self.values)
        weight = weights.reshape(-1, weights.shape[-1])

        # The gradient gathers each share again, instead of keeping them all.
        @jax.checkpoint
        def add(half: Array, share: tuple[Array, ...]) -> tuple[Array, None]:
            offset, value, run, source = share
            scale = value[:, None] * weight.at[source].get(**_IN_BOUNDS)
            terms = values.at[run].get(**_IN_BOUNDS)[:, :, None] * scale[:, None]
            return half.at[offset[:, None] + columns.at[run].get(**_IN_BOUNDS)].add(terms, **_IN_BOUNDS), None

        half = jax.lax.scan(add, jnp.zeros((size * size, weight.shape[1]), weight.dtype), self.listed)[0]
        return half.reshape(size, size, -1) + transpose(half.reshape(size, size, -1))
