"""The rows of each block of V, and where its entries find their parameters."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxmix.mixed.covariance.correlations import Cells, VisitCovariance
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.mixed.design.visits import Visits
from jaxmix.mixed.linear.gls.likelihood import Outer
from jaxmix.mixed.linear.gls.planning import FEW_VISITS, choose_blocks, most_dense_rows
from jaxmix.numerics.arrays import Floats, Ints

_SIZES_PER_DOUBLING = 3
_VALUES_PER_STACK = 1 << 22


class Slots(NamedTuple):
    """The groups of one grouping that each block meets, (blocks, slots), and each place's slot, (blocks, T)."""

    grouping: int
    groups: Ints
    slot: Ints

    def spread(self, values: Floats) -> Floats:
        """From (datasets, blocks, T, effects) to a column for each slot and effect."""
        columns = (self.slot[..., None] == np.arange(self.groups.shape[1]))[..., None] * values[..., None, :]
        return columns.reshape(*values.shape[:-1], -1)


class Blocks(NamedTuple):
    """`rows`, (blocks, T), has −1 for an empty place. The other arrays are those of a `Stack`."""

    rows: Ints
    cell: Ints
    entry: Ints
    outer: Ints
    inner_slots: list[Slots]
    outer_slots: list[Slots]


class Layout:
    """On a grid, a block is a subject and its places are the visits, so that all the blocks of an arm share Σ.

    `values` is about how many numbers an evaluation holds for one dataset.
    """

    def __init__(self, design: MixedDesign, visits: Visits, covariance: VisitCovariance) -> None:
        self._design, self._visits, self._covariance = design, visits, covariance
        self._arms, count = int(visits.arm.max()) + 1, len(visits.labels)
        _, self.values, self._inner, block = choose_blocks(design, visits, covariance)
        self.outer_groupings = [index for index in range(len(design.groupings)) if index not in self._inner]
        sizes, self._most_dense = np.bincount(block), most_dense_rows(design, covariance)
        is_dense = count <= FEW_VISITS or np.mean(sizes**2.0) > count**2 / 2
        self.is_grid = is_dense and len(sizes) == visits.subject.max() + 1
        stacks = list(self._split(self._on_grid() if self.is_grid else rows_by_block(block, visits)))
        self.cells, cells = self._cells(stacks)
        self.stacks = [self._blocks(rows, cell) for rows, cell in zip(stacks, cells, strict=True)]
        self.outer = self._outer()
        effects = max(len(own.entry[0]) for own in self.stacks)
        self.largest_matrix = max(
            min(sizes.max(), self._most_dense), effects, len(self.outer.entry) if self.outer else 0
        )

    def _on_grid(self) -> list[Ints]:
        visits = self._visits
        rows, arm = np.full((visits.subject.max() + 1, len(visits.labels)), -1), np.zeros(visits.subject.max() + 1, int)
        rows[visits.subject, visits.visit], arm[visits.subject] = np.arange(len(visits.visit)), visits.arm
        return [rows[arm == index] for index in range(self._arms)]

    def _split(self, stacks: Sequence[Ints]) -> Iterator[Ints]:
        """Keep the working arrays of a large design to a bounded size."""
        each = self.values / len(self._visits.visit) if self._design.groupings else 0.0
        for rows in stacks:
            yield from np.array_split(rows, min(1 + int(rows.size * each) // _VALUES_PER_STACK, len(rows)))

    def _cells(self, stacks: list[Ints]) -> tuple[Cells, list[Ints]]:
        """The cells of one arm, and where each pair of places finds its own. A stationary Σ has one for each gap."""
        visits, count = self._visits, len(self._visits.labels)
        at = [np.arange(count)[None] if self.is_grid else visits.visit[rows[:, : self._most_dense]] for rows in stacks]
        pairs = [(own[..., None], own[:, None]) for own in at]
        if self._covariance.is_stationary:
            gaps = [visits.gap(*pair) for pair in pairs]
            distinct = np.unique(np.concatenate([gap.ravel() for gap in gaps]))
            cells = Cells(np.zeros(len(distinct), int), np.zeros(len(distinct), int), distinct)
            keys = [np.searchsorted(distinct, gap) for gap in gaps]
        else:
            earlier, later = np.triu_indices(count)
            cells = Cells(earlier, later, visits.gap(earlier, later))
            keys = [self._covariance.cell(*pair) for pair in pairs]
        size, found = len(cells.gap), []
        for rows, key in zip(stacks, keys, strict=True):
            if rows.shape[1] > self._most_dense:
                found.append(0 * rows[:1])
            elif self.is_grid:
                found.append(key + size * visits.arm[rows[0].max()])
            else:
                same = visits.subject[rows][..., None] == visits.subject[rows][:, None]
                found.append(np.where(same, key + size * visits.arm[rows][..., None], size * self._arms))
        return cells, found

    def _blocks(self, rows: Ints, cell: Ints) -> Blocks:
        groupings = self._design.groupings
        inner, outer = ([_slots(i, groupings[i], rows) for i in own] for own in (self._inner, self.outer_groupings))
        entry, first, columns = self._entries([(own.grouping, own.groups.shape[1]) for own in inner]), 0, []
        for slots in outer:
            width = groupings[slots.grouping].width
            columns.append((first + slots.groups[..., None] * width + np.arange(width)).reshape(len(rows), -1))
            first += groupings[slots.grouping].size
        return Blocks(rows, cell, entry[None], np.hstack([rows[:, :0], *columns]), inner, outer)

    def _entries(self, counts: Sequence[tuple[int, int]], related: bool = False) -> Ints:
        """The place among the covariances of each pair of effects, for so many groups of some groupings."""
        design, size = self._design, self._design.covariance.size
        if not counts:
            return np.zeros((0, 0), int)
        effect = np.concatenate([np.tile(np.arange(size)[design.spans[index]], count) for index, count in counts])
        widths = np.repeat([design.groupings[index].width for index, _ in counts], [count for _, count in counts])
        group = np.repeat(np.arange(len(widths)), widths)
        return np.where((group[:, None] == group) | related, effect[:, None] * size + effect, size**2)

    def _outer(self) -> Outer | None:
        groupings = [self._design.groupings[index] for index in self.outer_groupings]
        if not groupings:
            return None
        entry = self._entries([(index, self._design.groupings[index].count) for index in self.outer_groupings], True)
        among = [own.relatedness.dense() if own.relatedness else np.eye(own.count) for own in groupings]
        each = (np.kron(levels, np.ones(2 * [own.width])) for levels, own in zip(among, groupings, strict=True))
        related = linalg.block_diag(*each)
        return Outer(np.where(related != 0, entry, self._design.covariance.size**2), related)


def rows_by_block(block: Ints, visits: Visits) -> list[Ints]:
    """The rows of each block by subject and visit, in stacks of blocks of about one size, with −1 for padding."""
    order, sizes = np.lexsort([visits.visit, visits.subject, block]), np.bincount(block)
    starts, kinds, stacks = np.cumsum(sizes) - sizes, np.ceil(_SIZES_PER_DOUBLING * np.log2(sizes)), list[Ints]()
    for kind in np.unique(kinds):
        own = np.flatnonzero(kinds == kind)
        places = np.arange(sizes[own].max())
        stacks.append(np.where(places < sizes[own, None], order.take(starts[own, None] + places, mode="clip"), -1))
    return stacks


def _slots(index: int, grouping: Grouping, rows: Ints) -> Slots:
    codes = grouping.codes[np.where(rows < 0, rows.max(1, keepdims=True), rows)]
    if (codes == codes[:, :1]).all():
        return Slots(index, codes[:, :1], 0 * rows)
    met = np.unique(codes + grouping.count * np.arange(len(rows))[:, None], return_inverse=True)[1].reshape(rows.shape)
    slot = met - met.min(1, keepdims=True)
    groups = np.zeros((len(rows), slot.max() + 1), int)
    np.put_along_axis(groups, slot, codes, 1)
    return Slots(index, groups, slot)
