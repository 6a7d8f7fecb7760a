"""Datasets that differ in their rows or predictors, for a lone effect of related groups. See `solvers.related`.

Those that differ from the design only in X, as in a scan of markers, share its decomposition. So do those that lack a
few rows, each of which gets an indicator column. Any other takes a decomposition of its own.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.design.columns import RowValues
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.likelihood import Turned
from jaxmix.mixed.relatedness.levels import NULL_EIGENVALUE
from jaxmix.mixed.solvers.route import Readout
from jaxmix.numerics.arrays import AnyArray, bucket
from jaxmix.numerics.lanes import identity, sum_products
from jaxmix.numerics.packing import static, tree_of_arrays
from jaxmix.results.datasets import Datasets, Source

_EQUAL = 1e-12
# Beyond this share of the levels, indicators cost more than a decomposition.
_MOST_GAPS = 0.1
_FEWEST_GAPS = 8
_LANES = 8
_BYTES_PER_VALUE = 64


@tree_of_arrays
class TurnedRows:
    """The statistics of `Turned`. `sizes` and `turn` are S and U' for the design's own whitened `values` of Z."""

    codes: AnyArray
    values: AnyArray
    relationships: AnyArray
    sizes: AnyArray
    turn: AnyArray
    gaps: int = static()

    def arrange(self, rows: RowValues, responses: Array, observed: Any) -> tuple[RowValues, Array, Any]:
        return rows, responses, observed

    def statistics(self, values: list[Array], border: Array, nobs: Array) -> tuple[tuple[Any, ...], Array]:
        z, count = values[0][0], len(self.sizes)
        is_gap = (z == 0) & (self.values != 0)
        is_same = is_gap | (abs(z - self.values) <= _EQUAL * abs(self.values))
        shares = is_same.all(0) & (is_gap.sum(0) <= self.gaps)
        indicators = (jnp.cumsum(is_gap, axis=0) == np.arange(1, self.gaps + 1)[:, None, None]) & is_gap & shares
        z, border = jnp.where(shares, self.values, z), jnp.concatenate([indicators, border])

        lengths = jnp.sqrt(jax.ops.segment_sum(z * z, self.codes, count))
        between = jax.ops.segment_sum((border * z).swapaxes(0, 1), self.codes, count)
        between = between / jnp.where(lengths > 0, lengths, np.inf)[:, None]
        within = sum_products(border, border) - sum_products(*2 * [between.swapaxes(0, 1)])
        is_idle = jnp.pad(~indicators.any(1), [(0, len(border) - self.gaps), (0, 0)])

        def decompose(lengths: Array, between: Array, *_: Array) -> tuple[Array, Array]:
            sizes, axes = jnp.linalg.eigh(lengths[:, None] * self.relationships * lengths, symmetrize_input=False)
            return jnp.where(sizes > NULL_EIGENVALUE * sizes[-1], sizes, 0.0), axes.T @ between

        def own(lane: tuple[Array, ...]) -> tuple[Array, Array]:
            return jax.lax.cond(lane[0], decompose, lambda *arrays: arrays[2:], *lane[1:])

        shared = self.sizes + 0 * lengths, jnp.tensordot(self.turn, between, 1)
        lanes = ~shares & jnp.isfinite(within.sum((0, 1))), lengths, between, *shared
        sizes, coupling = (array.T for array in jax.lax.map(own, tuple(jnp.moveaxis(a, -1, 0) for a in lanes)))
        return (sizes, coupling, within + identity(len(border)) * is_idle), jnp.ones((1, 1, len(nobs)))


class TurnedRoute:
    def __init__(self, design: MixedDesign, gaps: int) -> None:
        (grouping,), columns = design.groupings, len(design.names)
        related = grouping.relatedness
        assert related is not None
        values, (sizes, axes) = design.whitened_values(grouping).T, related.spectrum
        self.sums = TurnedRows(grouping.codes, values, related.dense(), sizes[:, None], axes.T, gaps)
        self.lanes, self.readout = 1 if gaps else _LANES, Readout(design.to_coef, columns)
        self.memory = float(_BYTES_PER_VALUE * len(values) * (gaps + columns + 1))

    @classmethod
    def detect(cls, design: MixedDesign, gaps: int) -> Self | None:
        return cls(design, gaps) if design.has_related and design.covariance.size == 1 else None

    def structure(self, reml: bool) -> Turned:
        return Turned(np.float64(reml), self.sums.gaps)


def gaps_to_allow(design: MixedDesign, source: Source) -> int:
    """How many indicators a `TurnedRoute` needs. Datasets that are still to be drawn are judged by the first few."""
    if not (design.has_related and design.covariance.size == 1 and source.lacks_rows):
        return 0
    some = source if isinstance(source, Datasets) else Datasets.read_from(source.take(slice(0, min(source.count, 32))))
    lacking = np.zeros(1) if some.observed is None else (~np.asarray(some.observed)).sum(1)
    most = int(lacking[lacking <= max(_MOST_GAPS * design.groupings[0].count, _FEWEST_GAPS)].max(initial=0))
    return most and bucket(most, _FEWEST_GAPS)
