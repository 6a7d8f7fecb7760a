"""Σ C_g'M C_g where each group's C_g is sparse: a sum over the pairs of its entries.

A million ratings have a hundred million such pairs. So a row of C_g is cut into runs of a few entries, only the
pairs of an entry and a run are listed, and those are summed a share at a time.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxmix.numerics.arrays import Ints, bucket, pad
from jaxmix.numerics.lanes import transpose

RUN = 8

_PAIRS_PER_SHARE = 1 << 13
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Pairs(NamedTuple):
    """`columns` and `values` hold the runs, (runs, RUN). The others list the pairs, (shares, pairs).

    A pair has its entry's `value`, the `offset` of that entry's row in the flat sum, its `run`, and the `source`
    of its weight in the flat M. The pairs give half of the sum, and its transpose is the other half.
    """

    columns: Any
    values: Any
    offset: Any
    value: Any
    run: Any
    source: Any

    @classmethod
    def of(cls, coupling: sparse.sparray, width: int, classes: Ints, slots: int) -> Self:
        """Pair each entry of the coupling, (k × groups, m), with its own run and the earlier ones of its group."""
        count, size = len(classes), coupling.shape[1]
        by_group = sparse.csr_array(coupling)[np.arange(width * count).reshape(width, count).T.ravel()]
        lengths, column = np.diff(by_group.indptr), by_group.indices.astype(np.int32)
        runs = -(-lengths // RUN)
        first_run = np.cumsum(runs) - runs
        place = np.arange(by_group.nnz) + np.repeat(RUN * first_run - by_group.indptr[:-1], lengths)
        total = bucket(int(runs.sum()), steps=8)
        columns, values = np.zeros((total, RUN), np.int32), np.zeros((total, RUN))
        columns.ravel()[place], values.ravel()[place] = column, by_group.data

        # In the order of their columns, the entries walk through the sum row by row.
        entry = np.argsort(column, kind="stable")
        group, effect = np.divmod(np.repeat(np.arange(width * count), lengths)[entry], width)
        earliest = first_run[group * width]
        partners = place[entry] // RUN - earliest + 1
        ends = np.cumsum(partners)
        run = np.repeat((earliest - ends + partners).astype(np.int32), partners) + np.arange(ends[-1], dtype=np.int32)
        source = np.repeat((effect * width * slots + classes[group]).astype(np.int32), partners)
        if width > 1:
            source += np.repeat(np.tile(slots * np.arange(width, dtype=np.int32), count), runs).take(run)
        value = np.repeat(by_group.data[entry], partners)
        value[ends - 1] /= 2
        listed = (np.repeat(column[entry] * np.int32(size), partners), value, run, source)
        each = min(_PAIRS_PER_SHARE, bucket(len(run)))
        shares = bucket(-(-len(run) // each), smallest=1, steps=16)
        return cls(columns, values, *(pad(array, shares * each).reshape(shares, each) for array in listed))

    def apply(self, weight: Array, size: int) -> Array:
        """The sum, (m, m, lanes), for the flat M of shape (k² × classes, lanes)."""
        columns, values = jnp.asarray(self.columns), jnp.asarray(self.values)

        # The gradient gathers each share again, instead of keeping them all.
        @jax.checkpoint
        def add(half: Array, share: tuple[Array, ...]) -> tuple[Array, None]:
            offset, value, run, source = share
            scale = value[:, None] * weight.at[source].get(**_IN_BOUNDS)
            terms = values.at[run].get(**_IN_BOUNDS)[:, :, None] * scale[:, None]
            return half.at[offset[:, None] + columns.at[run].get(**_IN_BOUNDS)].add(terms, **_IN_BOUNDS), None

        half = jax.lax.scan(add, jnp.zeros((size * size, weight.shape[1]), weight.dtype), tuple(self[2:]))[0]
        return half.reshape(size, size, -1) + transpose(half.reshape(size, size, -1))
