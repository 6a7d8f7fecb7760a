"""Where each entry of a sparse Cholesky factor lies in one flat array.

The unknowns are numbered in the order of their elimination. A supernode is p consecutive columns with the same r rows
below them, kept as a dense panel of shape (p + r, p). The many small supernodes of the first rounds are stacked, with
the supernodes on a last axis, and the large ones after them are fronts.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmix.mixed.elimination.cholesky.ordering import Round, inseparable_nodes, minimum_degree, peel
from jaxmix.mixed.elimination.cholesky.tree import FLOPS_PER_FRONT, FLOPS_PER_UPDATE, Fronts, find_fronts
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.blas import single_threaded_blas

_PAIRS_PER_STACK = 1 << 16
_ROWS_FOR_THREADS = 4000
_FLOPS_PER_PAIR = 200.0
_BYTES_PER_PAIR = 24
_BYTES_PER_ENTRY = 20
_BYTES_PER_FRONT_ENTRY = 16
# The fronts that lead up to a dense one add about half as much again.
_BYTES_PER_DENSE_ENTRY = 54
_NEAR_LIMIT = 0.75


class Analysis:
    """The order of a graph whose nodes have `widths` unknowns, and what its factor would take.

    `flops` are those of a factorization with its selected inverse. A graph that would clearly take more than
    `most_bytes` is not ordered, and has only an estimate of its `memory`. Near that limit, the nodes that would stay
    joined are left out of the ordering, which takes a tenth of the time and adds up to a fifth to the factor.
    """

    def __init__(self, graph: sparse.csr_array, widths: Ints, most_bytes: float) -> None:
        self.widths, (self.rounds, self.left, self.graph) = widths, peel(graph, widths)
        self.fronts, dense = Fronts._make(np.zeros(0, int) for _ in Fronts._fields), 0.0
        if len(self.left):
            width = widths[self.left].mean()
            most = np.sqrt(most_bytes / _BYTES_PER_DENSE_ENTRY) / width
            if (joined := inseparable_nodes(self.graph, _NEAR_LIMIT * most)) > most:
                dense = width * joined
            else:
                self.fronts = find_fronts(self.graph, minimum_degree(self.graph, int(joined)), widths[self.left])
        p, r = self.fronts.pivots, self.fronts.below
        stacked = [(own.neighbours @ widths + widths[own.nodes]).astype(float) for own in self.rounds]
        pairs = sum(float(rows @ (rows + 1)) / 2 for rows in stacked)
        arithmetic = (p**3 + 3 * p * r * (p + r)) / 2
        self.flops = float((arithmetic + FLOPS_PER_UPDATE * r**2 + FLOPS_PER_FRONT).sum()) + _FLOPS_PER_PAIR * pairs
        largest = float(((p + r) ** 2).max(initial=0))
        self.values = float(p @ (p + r))
        self.memory = _BYTES_PER_ENTRY * self.values + _BYTES_PER_FRONT_ENTRY * largest + _BYTES_PER_PAIR * pairs
        self.memory += _BYTES_PER_DENSE_ENTRY * dense**2


class Stack(NamedTuple):
    """Supernodes of one shape, whose panels lie at `place` with the shape (p + r, p, count).

    `rows` has the shape (p + r, count). `pairs` has the places of the lower triangle among the r rows, (pairs, count).
    """

    place: slice
    width: int
    rows: Ints
    pairs: Ints

    def panels(self, values: Floats) -> Floats:
        return values[self.place].reshape(len(self.rows), self.width, -1)


class Stage(NamedTuple):
    """The `stacks` of one round, which has the unknowns `columns`. `coords` are the row and column of each value."""

    stacks: list[Stack]
    columns: slice
    place: slice
    coords: tuple[Ints, Ints]

    def matrix(self, values: Floats, size: int) -> sparse.coo_array:
        return sparse.coo_array((values[self.place], self.coords), (size, self.columns.stop - self.columns.start))


class Front(NamedTuple):
    """A supernode with its p + r `rows`. For each of its `children`, the positions of that one's r rows among those."""

    place: slice
    columns: slice
    rows: Ints
    children: list[tuple[int, Ints]]

    def panel(self, values: Floats) -> Floats:
        return values[self.place].reshape(len(self.rows), -1)


class Layout:
    """`first` has each node's first unknown, of `size` in all. The factor takes `entries` values."""

    def __init__(self, analysis: Analysis) -> None:
        widths, rounds = analysis.widths, analysis.rounds
        sequence, place = analysis.left[analysis.fronts.nodes], np.zeros(len(widths), np.int32)
        # From the last round to the first, each is sorted by the places of its neighbours, which keeps memory local.
        for index in reversed(range(len(rounds))):
            place[sequence] = np.arange(len(widths) - len(sequence), len(widths))
            rounds = [*rounds[:index], _sorted(rounds[index], place, widths), *rounds[index + 1 :]]
            sequence = np.concatenate([rounds[index].nodes, sequence])
        self.size, self.first = int(widths.sum()), np.empty(len(widths), np.int32)
        self.first[sequence] = np.cumsum(widths[sequence]) - widths[sequence]

        self.entries, self._supernodes = 0, 0
        self._base, self._stride, self._supernode = np.empty((3, self.size), np.int64)
        self.stages = [self._stage(own, widths) for own in rounds]
        self.fronts = list(self._fronts(analysis))
        rows = [stack.rows.T for stage in self.stages for stack in stage.stacks] + [f.rows[None] for f in self.fronts]
        self._positions = _positions(rows, self.size)
        self._list_pairs()
        self._largest = max((len(front.rows) for front in self.fronts), default=0)

    def threads(self) -> AbstractContextManager[None]:
        """Hold BLAS to one thread, unless the fronts are large enough to repay more."""
        return single_threaded_blas() if self._largest < _ROWS_FOR_THREADS else nullcontext()

    def locate(self, one: Ints, other: Ints) -> Ints:
        """The places of a symmetric matrix's entries, or −1 where the factor has none."""
        if not one.size:
            return np.zeros(one.shape, np.int64)
        column = np.minimum(one, other).ravel()
        position = self._positions[self._supernode.take(column), np.maximum(one, other).ravel()]
        places = self._base.take(column) + (position - 1) * self._stride.take(column)
        places[position == 0] = -1
        return places.reshape(one.shape)

    def _reserve(self, columns: Ints, rows: int) -> slice:
        """Take room for the panels of supernodes with the `columns`, (p, count)."""
        start, count = self.entries, columns.shape[1]
        self._base[columns] = start + np.arange(columns.size).reshape(columns.shape)
        self._stride[columns], self._supernode[columns] = columns.size, self._supernodes + np.arange(count)
        self.entries, self._supernodes = start + rows * columns.size, self._supernodes + count
        return slice(start, self.entries)

    def _stage(self, own: Round, widths: Ints) -> Stage:
        neighbours, width = own.neighbours, widths[own.nodes]
        below = _unknowns(self.first.take(neighbours.indices), widths.take(neighbours.indices))
        ends = np.cumulative_sum(neighbours @ widths, include_initial=True)
        changes = np.flatnonzero(np.diff(width) | np.diff(ends, 2)) + 1
        stacks, start = [], self.entries
        for first, last in pairwise([0, *changes.tolist(), len(width)]):
            p, r = int(width[first]), int(ends[first + 1] - ends[first])
            step = max(_PAIRS_PER_STACK // (p * (r + 1) * (r + 2) // 2), 1)
            for begin in range(first, last, step):
                end = min(begin + step, last)
                columns = self.first[own.nodes[begin:end]] + np.arange(p, dtype=np.int32)[:, None]
                rows = np.concatenate([columns, np.sort(below[ends[begin] : ends[end]].reshape(end - begin, r)).T])
                stacks.append(Stack(self._reserve(columns, p + r), p, rows, rows[:0]))
        span = slice(int(stacks[0].rows[0, 0]), int(stacks[0].rows[0, 0] + width.sum()))
        coords = [np.broadcast_arrays(stack.rows[:, None], stack.rows[: stack.width] - span.start) for stack in stacks]
        row, column = (np.concatenate(part, axis=None) for part in zip(*coords, strict=True))
        return Stage(stacks, span, slice(start, self.entries), (row, column))

    def _fronts(self, analysis: Analysis) -> Iterator[Front]:
        """A front's rows are those of its own columns of the matrix and those that its children have beyond theirs."""
        nodes, counts, pivots, _ = analysis.fronts
        graph, left, widths = analysis.graph[nodes], analysis.left, analysis.widths
        joined = _unknowns(self.first[left].take(graph.indices), widths[left].take(graph.indices))
        ends = [0, *np.cumsum(graph @ widths[left])[np.cumsum(counts) - 1].tolist()]
        starts = self.size - int(pivots.sum()) + np.cumulative_sum(pivots.astype(int), include_initial=True)
        waiting: list[list[tuple[int, Ints]]] = [[] for _ in counts]
        for index, (start, stop) in enumerate(pairwise(starts.tolist())):
            own = np.sort(np.concatenate([joined[ends[index] : ends[index + 1]], *(r for _, r in waiting[index])]))
            own = own[own.searchsorted(stop) :]
            below = np.concatenate([own[:1], own[1:][own[1:] != own[:-1]]])
            if len(below):
                waiting[starts.searchsorted(below[0], "right") - 1].append((index, below))
            columns = np.arange(start, stop)
            rows = np.concatenate([columns, below])
            children: list[tuple[int, Ints]] = [(child, rows.searchsorted(theirs)) for child, theirs in waiting[index]]
            yield Front(self._reserve(columns[:, None], len(rows)), slice(start, stop), rows, children)

    def _list_pairs(self) -> None:
        for stage in self.stages:
            ends = [
                [stack.rows[stack.width :][side] for side in np.tril_indices(len(stack.rows) - stack.width)]
                for stack in stage.stacks
            ]
            places = self.locate(*(np.concatenate(side, axis=None) for side in zip(*ends, strict=True)))
            parts = np.split(places, np.cumsum([one.size for one, _ in ends])[:-1])
            for index, (part, (one, _)) in enumerate(zip(parts, ends, strict=True)):
                stage.stacks[index] = stage.stacks[index]._replace(pairs=part.reshape(one.shape))


def _sorted(own: Round, place: Ints, widths: Ints) -> Round:
    """By shape, and within a shape by the place of a neighbour."""
    neighbours = own.neighbours
    near = place[np.pad(neighbours.indices, (0, 1))[neighbours.indptr[:-1]]]
    rows = (neighbours @ widths).astype(np.int64)
    order = np.argsort((widths[own.nodes] * (rows.max() + 1) + rows) * len(place) + near)
    return Round(own.nodes[order], neighbours[order])


def _unknowns(first: Ints, widths: Ints) -> Ints:
    """The ranges that begin at `first`, one after another."""
    if widths.max(initial=1) == 1:
        return first
    return (np.repeat(first - np.cumsum(widths) + widths, widths) + np.arange(widths.sum())).astype(first.dtype)


def _positions(rows: list[Ints], size: int) -> sparse.csr_array:
    """For each supernode and unknown, one more than its position among the rows, which are given as (count, p + r)."""
    lengths = np.repeat([own.shape[1] for own in rows], [len(own) for own in rows])
    starts = np.cumulative_sum(lengths, include_initial=True)
    positions = (np.arange(1, starts[-1] + 1) - np.repeat(starts[:-1], lengths)).astype(np.int32)
    return sparse.csr_array((positions, np.concatenate(rows, axis=None), starts), (len(lengths), size))
