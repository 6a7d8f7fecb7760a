"""Cutting the rows into the blocks of V, and choosing which random effects go inside them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmix.data.columns import combine, parents_of
from jaxmix.errors import SizeLimitError, listed
from jaxmix.mixed.covariance.correlations import Cells, VisitCovariance
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.mixed.design.visits import Visits
from jaxmix.mixed.linear.gls.likelihood import Outer
from jaxmix.mixed.solvers.planning import MOST_BYTES
from jaxmix.numerics.arrays import Floats, Ints

MOST_WORK = 2e12

_FEW_VISITS = 32
_SIZES_PER_DOUBLING = 3
_VALUES_PER_STACK = 1 << 22
_COST_OF_A_VALUE = 40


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
        self._parameters = self._arms * covariance.size + design.covariance_parameters
        self._inner, block, self.values = self._plan()
        self.outer_groupings = [index for index in range(len(design.groupings)) if index not in self._inner]
        sizes = np.bincount(block)
        is_dense = count <= _FEW_VISITS or np.mean(sizes**2.0) > count**2 / 2
        self.is_grid = is_dense and len(sizes) == visits.subject.max() + 1
        stacks = list(self._split(self._on_grid() if self.is_grid else rows_by_block(block, visits)))
        self.cells, cells = self._cells(stacks)
        self.stacks = [self._blocks(rows, cell) for rows, cell in zip(stacks, cells, strict=True)]
        self.outer = self._outer()

    def _plan(self) -> tuple[list[int], Ints, float]:
        """A grouping that goes inside merges the subjects that it links. One outside is dense in its effects."""
        groupings, block = self._design.groupings, self._visits.subject
        free = [i for i in np.argsort([-own.count for own in groupings]).tolist() if not groupings[i].relatedness]
        inner = [index for index in free if parents_of(groupings[index].codes, block) is not None]
        plans = [(*self._cost(inner, block), inner, block)]
        for index in (index for index in free if index not in plans[0][2]):
            inner, block = [*inner, index], _linked(block, groupings[index].codes)
            plans.append((*self._cost(inner, block), inner, block))
        work, values, inner, block = min(plans, key=lambda plan: (8 * plan[1] > MOST_BYTES, plan[0]))
        if work > MOST_WORK or 8 * values > MOST_BYTES:
            outer = [own for index, own in enumerate(groupings) if index not in inner]
            across = (
                f", and {sum(own.size for own in outer):,} effects of {listed(own.name for own in outer)} link those"
            )
            raise SizeLimitError(
                f"Up to {np.bincount(block).max():,} rows are correlated in a block{across * bool(outer)}. A step "
                f"would take {work:.0e} operations and {8 * values / 1e9:,.0f} GB, past the limits of {MOST_WORK:.0e} "
                f"and {MOST_BYTES / 1e9:.0f} GB. Fit fewer visits or levels, or leave out residual= and log_sd=."
            )
        return inner, block, values

    def _cost(self, inner: list[int], block: Ints) -> tuple[float, float]:
        """The multiply-adds of one evaluation with its derivatives, and the numbers that it holds."""
        design, sizes, k = self._design, np.bincount(block).astype(float), self._parameters
        outer = [grouping for index, grouping in enumerate(design.groupings) if index not in inner]
        widths = len(design.names) + 1.0 + sum(own.width * _met(block, own.codes) for own in outer) + 0 * sizes
        dense = float(len(design.names) + 1 + sum(own.size for own in outer))
        is_by_cell = not design.groupings and design.log_sd is None and len(self._visits.labels) < min(k, _FEW_VISITS)
        moves = 1 if is_by_cell else k
        values = (8 + 2 * moves) * (sizes @ sizes) + (4 + moves) * (sizes @ widths) + (6 + 3 * k) * dense**2
        values += (k + 2) * (widths @ widths) * bool(outer)
        values += (
            3
            * self._covariance.size**2
            * len(self._visits.labels) ** 2
            * (self._covariance.size > 2 and not self._covariance.is_linear)
        )
        work = (2 + 2 * moves) * (sizes**3).sum() + moves * sizes @ (moves * sizes + widths * (sizes + widths))
        return work + (4 + 3 * k) * dense**3 + _COST_OF_A_VALUE * values, values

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
        at = [np.arange(count)[None] if self.is_grid else visits.visit[rows] for rows in stacks]
        pairs = [(own[..., None], own[:, None]) for own in at]
        if self._covariance.is_stationary:
            gaps = [visits.gap(*pair) for pair in pairs]
            distinct = np.unique(np.concatenate([gap.ravel() for gap in gaps]))
            cells = Cells(*np.zeros((2, len(distinct)), int), distinct)
            keys = [np.searchsorted(distinct, gap) for gap in gaps]
        else:
            cells = Cells(*np.triu_indices(count), visits.gap(*np.triu_indices(count)))
            keys = [self._covariance.cell(*pair) for pair in pairs]
        size, found = len(cells.gap), []
        for rows, key in zip(stacks, keys, strict=True):
            if self.is_grid:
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
        entry = self._entries(
            [(index, own.count) for index, own in zip(self.outer_groupings, groupings, strict=True)], True
        )
        related, first = np.zeros(entry.shape), 0
        for grouping in groupings:
            own, among = (
                slice(first, first := first + grouping.size),
                grouping.relatedness and grouping.relatedness.dense(),
            )
            related[own, own] = np.kron(
                np.eye(grouping.count) if among is None else among, np.ones(2 * [grouping.width])
            )
        return Outer(np.where(related != 0, entry, self._design.covariance.size**2), related)


def rows_by_block(block: Ints, visits: Visits) -> list[Ints]:
    """The rows of each block by subject and visit, in stacks of blocks of about one size, with −1 for padding."""
    order, sizes = np.lexsort([visits.visit, visits.subject, block]), np.bincount(block)
    starts, kinds, stacks = np.cumsum(sizes) - sizes, np.ceil(_SIZES_PER_DOUBLING * np.log2(sizes)), []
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


def _met(block: Ints, codes: Ints) -> Ints:
    """How many groups each block meets."""
    return np.bincount(block[np.unique(combine([block, codes]), return_index=True)[1]])


def _linked(block: Ints, codes: Ints) -> Ints:
    """Merge the blocks that share a group."""
    from scipy.sparse.csgraph import connected_components

    size = block.max() + codes.max() + 2
    links = sparse.coo_array((np.ones(len(block)), (block, block.max() + 1 + codes)), (size, size))
    return connected_components(links, directed=False)[1][block].astype(int)
