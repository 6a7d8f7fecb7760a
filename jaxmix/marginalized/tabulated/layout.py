"""What the visits of some patterns have in common, as tables that point to each other.

| Table | One entry for each distinct | Has |
| --- | --- | --- |
| Link | Dataset and covariates of the dependence, with the earlier ones in a Cholesky model | sd(b), correlations |
| Row | Link and marginal covariates, with the earlier ones in a transition model | Δ |
| Cell | Row and response | P(y given b) |
| Fork | Node and following link | The law of b before the response |
| Node | Fork and cell: a run of visits with which some subjects begin | The law of b after it |
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxmix.marginalized.integration.structure import Structure
from jaxmix.marginalized.tabulated.patterns import Patterns, distinct
from jaxmix.numerics.arrays import Floats, Ints

# BLAS multiplies about this many zeros in the time that a sparse product takes for one entry.
_DENSE = 12


def tally(entries: Ints, lengths: Ints, size: int) -> Any:
    """A matrix whose row i counts, among `size` columns, the next `lengths[i]` of the `entries`."""
    pointers = np.append(0, np.cumsum(lengths))
    matrix = sparse.csr_array((np.ones(len(entries)), entries, pointers), shape=(len(lengths), size))
    return matrix.toarray() if len(lengths) * size <= _DENSE * len(entries) else matrix


class Totals:
    """Adds up the entries of an array that have the same `index`, along the first axis."""

    def __init__(self, index: Ints, size: int) -> None:
        self.index, self.size = index, size
        self._is_identity = size == len(index) and (index == np.arange(size)).all()

    @cached_property
    def _matrix(self) -> Any:
        count = len(self.index)
        return sparse.csc_array((np.ones(count), self.index, np.arange(count + 1)), shape=(self.size, count))

    def __call__(self, values: Floats) -> Floats:
        if self._is_identity:
            return values
        if values.size == len(values):
            return np.bincount(self.index, values.ravel(), self.size).reshape(-1, *values.shape[1:])
        return (self._matrix @ values.reshape(len(values), -1)).reshape(self.size, *values.shape[1:])

    def spread(self, totals: Floats) -> Floats:
        """The transpose, which gives each entry the value of its index."""
        return totals if self._is_identity else totals.take(self.index, axis=0)


class Generation(NamedTuple):
    """The entries of a table at one position in the series, and their parents among those of the one before."""

    span: slice
    parent: Totals


class Level(NamedTuple):
    """The forks and nodes at one position. `parent` and `link` are by fork, and `fork`, `cell` and `ends` by node.

    `ends` counts the subjects whose series end there. `forks` and `nodes` place them among those of all levels.
    """

    position: int
    parent: Totals
    link: Ints
    fork: Totals
    cell: Ints
    ends: Floats
    forks: slice
    nodes: slice
    is_last: bool


class Layout:
    """`link`, `row` and `cell` number each visit's entries. `link_visit` and `row_visit` name a visit of each entry.

    `dataset` counts from the first one here, and `datasets` gives their own numbers.
    """

    def __init__(self, structure: Structure, patterns: Patterns) -> None:
        self.structure, self.patterns = structure, patterns
        self.dataset, example = distinct(patterns.dataset - patterns.dataset[0])
        self.datasets, self.starts = patterns.dataset[example], np.cumsum(patterns.lengths) - patterns.lengths
        self.visit_pattern = np.repeat(np.arange(len(self.starts)), patterns.lengths)
        self.visit_dataset = self.dataset[self.visit_pattern]
        if structure.kind == "cholesky":
            self.link, self.link_visit, self.generations = self._histories(patterns.link)
        else:
            self.link, self.link_visit = distinct(self.visit_dataset, patterns.link)
        if "transition" in structure.slots:
            self.row, self.row_visit, self.generations = self._histories(patterns.row)
            previous = np.roll(patterns.code, 1)
            previous[self.starts] = 0
            # Each row has all four cells, by response, previous response and row.
            self.cell, rows = (2 * patterns.code + previous) * self.rows + self.row, np.arange(self.rows)
            self.cell_row, self.cell_code = np.tile(rows, 4), np.repeat([0, 0, 1, 1], self.rows)
        else:
            self.row, self.row_visit = distinct(self.link, patterns.row)
            self.cell, example = distinct(self.row, patterns.code + 1)
            self.cell_row, self.cell_code = self.row[example], patterns.code[example]
        self.row_link, self.link_dataset = self.link[self.row_visit], self.visit_dataset[self.link_visit]
        observed = np.repeat(patterns.count, patterns.lengths) * (patterns.code >= 0)
        self.link_count = np.bincount(self.link, observed)

    @property
    def links(self) -> int:
        return len(self.link_visit)

    @property
    def rows(self) -> int:
        return len(self.row_visit)

    @property
    def cells(self) -> int:
        return len(self.cell_row)

    @cached_property
    def by_position(self) -> list[Ints]:
        """The first visits of the patterns, then the second ones, and so on."""
        position = np.arange(len(self.visit_pattern)) - self.starts[self.visit_pattern]
        order = np.argsort(position.astype(np.min_scalar_type(position.max())), kind="stable")
        return np.split(order, np.cumsum(np.bincount(position))[:-1])

    def _histories(self, token: Ints) -> tuple[Ints, Ints, list[Generation]]:
        """Number the distinct runs of tokens from a subject's first visit to each later one, position by position."""
        number, examples, generations, before = np.empty(len(token), int), [], [], slice(0, 0)
        for position, visits in enumerate(self.by_position):
            parent = number[visits - 1] - before.start if position else self.visit_dataset[visits]
            own, example = distinct(parent, token[visits])
            number[visits], span = before.stop + own, slice(before.stop, before.stop + len(example))
            generations.append(Generation(span, Totals(parent[example], before.stop - before.start)))
            examples.append(visits[example])
            before = span
        return number, np.concatenate(examples), generations

    @cached_property
    def tree(self) -> tuple[list[Level], Ints]:
        """The levels, and the node at which each pattern ends."""
        node, example, generations = self._histories(
            self.patterns.row * (self.structure.categories + 1) + self.patterns.code + 1
        )
        last = node[self.starts + self.patterns.lengths - 1]
        ends, levels, forks = np.bincount(last, self.patterns.count, len(example)), [], slice(0, 0)
        for position, (nodes, parent) in enumerate(generations):
            link = self.link[example[nodes]]
            fork, first = distinct(parent.index, link - link.min())
            forks = slice(forks.stop, forks.stop + len(first))
            by_fork = Totals(parent.index[first], parent.size), link[first]
            by_node = Totals(fork, len(first)), self.cell[example[nodes]], ends[nodes]
            levels.append(Level(position, *by_fork, *by_node, forks, nodes, position == len(generations) - 1))
        return levels, last

    @cached_property
    def nodes_by_cell(self) -> Totals:
        return Totals(np.concatenate([level.cell for level in self.tree[0]]), self.cells)

    @cached_property
    def inner_and_last_by_cell(self) -> tuple[Totals, Totals]:
        """`nodes_by_cell` for the levels before the last, and for that one."""
        cell, start = self.nodes_by_cell.index, self.tree[0][-1].nodes.start
        return Totals(cell[:start], self.cells), Totals(cell[start:], self.cells)

    @cached_property
    def forks_by_link(self) -> Totals:
        return Totals(np.concatenate([level.link for level in self.tree[0]]), self.links)

    @cached_property
    def cell_counts(self) -> tuple[Any, Any]:
        """How often each pattern has each cell, and the transpose."""
        counts = tally(self.cell, self.patterns.lengths, self.cells)
        return counts, counts.T
