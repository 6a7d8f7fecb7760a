"""The statistics of `VaryingGroups` for a lone effect of related groups, as `solvers.related` explains.

Datasets that differ from the design only in X, as in a scan of markers, share its decomposition. One that lacks rows,
or has other weights, takes its own.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.design.columns import RowValues
from jaxmix.mixed.design.matrices import Grouping
from jaxmix.numerics.arrays import AnyArray
from jaxmix.numerics.entrywise import LOGARITHM_SHARING
from jaxmix.numerics.lanes import sum_products

_EQUAL = 1e-12
_NULL = 1e-11


class RelatedGrouping(NamedTuple):
    """`sizes` and `turn` are S and U' for the design's `lengths`."""

    codes: AnyArray
    relationships: AnyArray
    lengths: AnyArray
    sizes: AnyArray
    turn: AnyArray

    @classmethod
    def of(cls, grouping: Grouping) -> Self | None:
        if (own := grouping.relatedness) is None or grouping.width > 1:
            return None
        return cls(grouping.codes, own.dense(), own.lengths[:, None], own.spectrum[0][:, None], own.spectrum[1].T)

    def arrange(self, rows: RowValues, responses: Array, observed: Any) -> tuple[RowValues, Array, Any]:
        return rows, responses, observed

    def statistics(self, values: list[Array], border: Array, nobs: Array) -> tuple[tuple[Any, ...], Array]:
        z, count = values[0][0], len(self.sizes)
        lengths = jnp.sqrt(jax.ops.segment_sum(z * z, self.codes, count))
        between = jax.ops.segment_sum((border * z).swapaxes(0, 1), self.codes, count)
        between = between / jnp.where(lengths > 0, lengths, np.inf)[:, None]
        within = sum_products(border, border) - sum_products(*2 * [between.swapaxes(0, 1)])

        def decompose(lengths: Array, between: Array, *_: Array) -> tuple[Array, Array]:
            sizes, axes = jnp.linalg.eigh(lengths[:, None] * self.relationships * lengths, symmetrize_input=False)
            return jnp.where(sizes > _NULL * sizes[-1], sizes, 0.0), axes.T @ between

        def own(lane: tuple[Array, ...]) -> tuple[Array, Array]:
            return jax.lax.cond(lane[0], decompose, lambda *arrays: arrays[2:], *lane[1:])

        differs = (abs(lengths - self.lengths) > _EQUAL * self.lengths).any(0) & jnp.isfinite(within.sum((0, 1)))
        shared = self.sizes + 0 * lengths, jnp.tensordot(self.turn, between, 1)
        lanes = [jnp.moveaxis(array, -1, 0) for array in (differs, lengths, between, *shared)]
        sizes, coupling = (array.T for array in jax.lax.map(own, tuple(lanes)))
        padding = [(0, 0), (0, 0), (0, -count % LOGARITHM_SHARING), (0, 0)]
        parts = jnp.sqrt(sizes)[None, None], coupling[:, None]
        return (*(jnp.pad(part, padding) for part in parts), within), jnp.ones((1, 1, len(nobs)))
