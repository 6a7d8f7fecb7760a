"""Arranging a design's rows in tiles, each within one innermost group, for the compiled likelihood."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import find

from jaxmix.mixed.design.joint import JointDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.elimination.effects import Order
from jaxmix.mixed.elimination.products import Cells
from jaxmix.mixed.elimination.sparse import Sparse
from jaxmix.mixed.generalized.modes import Groups
from jaxmix.mixed.generalized.related_groups import RelatedGroups
from jaxmix.mixed.generalized.sparse_groups import SparseGroups
from jaxmix.mixed.solvers.planning import Plan, plan_from_rows, plan_sparse, roomy_width
from jaxmix.numerics.arrays import Floats, Ints, bucket, pad

_DEPTHS = (1, 2, 4, 8, 16)
_DEEPEST_WHOLE_GROUP = 32
_ROWS_PER_SCATTER = 1.5


class Tiling:
    """`source` gives the row in each place of the (depth, tiles) array. Padding repeats a row and is not `real`.

    With `roomy`, X is padded generously, so that the models of an exploration share their compiled code.
    `width` is the padded number of columns of X, and `values` roughly how many numbers one dataset works on.
    `memory` is about how many bytes a fit needs. For a `JointDesign` the `groups` are three times as deep as `source`,
    as `Response` explains.
    """

    values: int

    def __init__(self, nesting: Nesting, roomy: bool) -> None:
        design, is_joint = nesting.design, isinstance(nesting.design, JointDesign)
        columns, sparse = len(design.names) + design.has_cutpoints, None if is_joint else plan_sparse(nesting)
        plan = sparse or plan_from_rows(nesting, columns + 1)
        self.memory = plan.memory
        self.width = roomy_width(nesting, columns) if roomy and not sparse else max(columns, 1)
        self.groups: Any = self._by_group(nesting, plan) if plan.order.nested else self._row_by_row(nesting, plan)
        if is_joint:
            self.groups, self.values, self.memory = _thrice_as_deep(self.groups), 3 * self.values, 3 * self.memory
        if design.has_related and not sparse:
            roots = tuple(grouping.relatedness.root if grouping.relatedness else None for grouping in design.groupings)
            self.groups = RelatedGroups(self.groups, roots)

    def _row_by_row(self, nesting: Nesting, plan: Plan) -> Any:
        design, rows = nesting.design, len(nesting.design.source.rows)
        self.places, tiles = np.arange(rows), np.arange(bucket(rows, steps=8))[None]
        self.real, self.source = (tiles < rows)[:, :, None], np.minimum(tiles, rows - 1)
        held = plan.order.factorization.cost(nesting.crossed_effects(plan.order))[1]
        self.values = rows * max(design.covariance.size, 1) + int(held)
        codes = tuple(grouping.codes[self.source].astype(np.int32) for grouping in design.groupings)
        if not isinstance(plan.order.factorization, Sparse):
            return Groups(plan.order, codes, (), (), None)
        precisions = tuple(None if t.precision is None else find(t.precision) for t in plan.sparse.pattern.terms)
        # The key stays out of the order, which the kernel is compiled for.
        return SparseGroups(Order((), plan.order.crossed, plan.order.counts), codes, plan.sparse, precisions)

    def _by_group(self, nesting: Nesting, plan: Plan) -> Groups:
        design, order = nesting.design, plan.order
        inner = design.groupings[order.nested[0]]
        sizes = np.bincount(inner.codes)
        depth = _best_depth(sizes)
        tiles_each = -(-sizes // depth)
        whole = tiles_each.max() == 1
        count, tiles = bucket(inner.count, steps=8), bucket(int(tiles_each.sum()), steps=8)

        by_group = np.argsort(inner.codes, kind="stable")
        tile, place = np.divmod(np.arange(len(by_group)) - np.repeat(np.cumsum(sizes) - sizes, sizes), depth)
        self.places = np.empty(len(by_group), int)
        self.places[by_group] = place * tiles + tile + np.repeat(np.cumsum(tiles_each) - tiles_each, sizes)
        source: Ints = np.full(depth * tiles, -1)
        source[self.places] = np.arange(len(by_group))
        source = source.reshape(depth, tiles)
        self.real = (source >= 0)[:, :, None]
        self.source = np.where(source >= 0, source, np.maximum(source[0], 0))

        codes: list[Ints | None] = [
            grouping.codes[self.source if index in order.crossed else self.source[0]].astype(np.int32)
            for index, grouping in enumerate(design.groupings)
        ]
        codes[order.nested[0]] = None if whole else codes[order.nested[0]]
        parents = [
            pad(parent, count) if not level else parent for level, parent in enumerate(nesting.chain_parents(order))
        ]
        ancestors = [nesting.parents[order.nested[0], outer] for outer in order.nested[1:]]
        shares = tuple((pad(group, count), pad(1 / np.bincount(group)[group], count)[:, None]) for group in ancestors)
        counts = tuple(count if index == order.nested[0] else own for index, own in enumerate(order.counts))
        cells = None
        if plan.sparse_levels:
            pairs, places = nesting.crossed_pairs(order, plan.sparse_levels)
            cells = Cells(pairs, places[:, self.source])

        nested = sum(design.groupings[index].width for index in order.nested)
        dense = nesting.crossed_effects(order)
        coupling = count * dense if cells is None else cells.pairs.columns.size
        self.values = source.size * design.spans[-1].stop + nested * coupling + dense**2
        return Groups(replace(order, counts=counts), tuple(codes), tuple(parents), shares, cells)

    def restore(self, values: Floats) -> Floats:
        """(depth, tiles, datasets) becomes (datasets, rows)."""
        return values.reshape(-1, values.shape[-1])[self.places].T


def _thrice_as_deep(groups: Groups) -> Groups:
    codes = tuple(own if own is None or own.ndim == 1 else np.tile(own, (3, 1)) for own in groups.codes)
    cells = groups.cells and groups.cells._replace(places=np.tile(groups.cells.places, (1, 3, 1)))
    return groups._replace(codes=codes, cells=cells)


def _best_depth(sizes: Ints) -> int:
    """Weigh the padding of deep tiles against the scattering of many. One tile to a group needs no scattering."""
    costs = {depth: (-(-sizes // depth)).sum() * (depth + _ROWS_PER_SCATTER) for depth in _DEPTHS}
    if sizes.max() <= _DEEPEST_WHOLE_GROUP:
        costs[int(sizes.max())] = len(sizes) * sizes.max()
    return min(costs, key=costs.__getitem__)
