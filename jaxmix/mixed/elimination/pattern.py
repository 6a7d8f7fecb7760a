"""The entries of H = Λ'Z'WZΛ + P that a design can fill, and their places in a sparse factor.

P is the precision of u in b = Λu: the identity, or for related groups the inverse of their relationship matrix, once
for each effect. Effects are ordered by grouping, effect and group. All arrays are NumPy's, without lanes.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmix.mixed.elimination.cholesky.factor import Cholesky
from jaxmix.mixed.elimination.cholesky.layout import Analysis, Layout
from jaxmix.numerics.arrays import AnyArray, Floats, Ints


class Term(NamedTuple):
    """A grouping of `width` effects. `precision` is its part of P for one effect, with the log determinant `logdet`."""

    codes: Ints
    groups: int
    width: int
    precision: sparse.csr_array | None = None
    logdet: float = 0.0


class Block(NamedTuple):
    """The cells at which the groups of two terms meet: each row's cell, and their `places`, (k₁, k₂, cells)."""

    one: int
    other: int
    cells: Ints
    places: Ints


class Pattern:
    """The `analysis` says what the factor would take. Nothing of that size is made until it is first used."""

    def __init__(self, terms: Sequence[Term], most_bytes: float) -> None:
        self.terms, self.size = terms, sum(term.groups * term.width for term in terms)
        self.is_related = any(term.precision is not None for term in terms)
        self._ends = np.cumsum([0, *(term.groups * term.width for term in terms)])
        self._meetings = {(i, j): _meeting(terms[i], terms[j]) for j in range(len(terms)) for i in range(j)}
        grid = [[self._graph(i, j) for j in range(len(terms))] for i in range(len(terms))]
        widths = np.repeat([term.width for term in terms], [term.groups for term in terms]).astype(np.int32)
        self.analysis = Analysis(sparse.block_array(grid, format="csr"), widths, most_bytes)

    def _graph(self, i: int, j: int) -> sparse.csr_array:
        if i != j:
            return self._meetings[i, j] if i < j else self._meetings[j, i].T.tocsr()
        term = self.terms[i]
        return (
            sparse.eye_array(term.groups, dtype=bool, format="csr") if term.precision is None else term.precision != 0
        )

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.analysis)

    @cached_property
    def unknowns(self) -> Ints:
        """Each effect's unknown in the layout."""
        firsts = np.split(self.layout.first, np.cumsum([term.groups for term in self.terms])[:-1])
        own = [first + np.arange(term.width)[:, None] for first, term in zip(firsts, self.terms, strict=True)]
        return np.concatenate(own, axis=None)

    @cached_property
    def effects(self) -> Ints:
        """Each unknown's effect."""
        effects = np.empty_like(self.unknowns)
        effects[self.unknowns] = np.arange(self.size)
        return effects

    def by_term(self, effects: AnyArray) -> list[AnyArray]:
        """Views, (k, groups, ...), of an array of shape (effects, ...)."""
        spans = zip(pairwise(self._ends), self.terms, strict=True)
        return [effects[a:b].reshape(term.width, term.groups, *effects.shape[1:]) for (a, b), term in spans]

    @cached_property
    def blocks(self) -> list[Block]:
        blocks, unknowns = [], self.by_term(self.unknowns)
        for i, j in combinations_with_replacement(range(len(self.terms)), 2):
            left, right, cells = unknowns[i], unknowns[j], self.terms[i].codes
            if i != j:
                meeting = self._meetings[i, j]
                left, right = left.repeat(np.diff(meeting.indptr), axis=1), right.take(meeting.indices, axis=1)
                numbered = sparse.csr_array((np.arange(meeting.nnz), meeting.indices, meeting.indptr), meeting.shape)
                cells = numbered[cells, self.terms[j].codes]
            blocks.append(Block(i, j, cells, self.layout.locate(*np.broadcast_arrays(left[:, None], right))))
        return blocks

    @cached_property
    def precision(self) -> sparse.csr_array:
        """P"""
        own = [sparse.eye_array(term.groups) if term.precision is None else term.precision for term in self.terms]
        return sparse.block_diag([p for p, term in zip(own, self.terms, strict=True) for _ in range(term.width)], "csr")

    @cached_property
    def _prior(self) -> tuple[Ints, Floats]:
        return self._lower_entries(self.precision)

    def _lower_entries(self, matrix: sparse.csr_array) -> tuple[Ints, Floats]:
        entries = matrix.tocoo()
        kept = (entries.row >= entries.col) & (entries.data != 0)
        places = self.layout.locate(self.unknowns.take(entries.row[kept]), self.unknowns.take(entries.col[kept]))
        if places.min(initial=0) < 0:
            raise ValueError("The matrix has an entry outside the pattern of the design.")
        return places, entries.data[kept]

    def columns(self, values: Sequence[Floats]) -> sparse.csr_array:
        """Z, from each term's values of shape (k, rows)."""
        columns = self._columns
        starts = np.arange(0, columns.size + 1, columns.shape[1], dtype=columns.dtype)
        return sparse.csr_array((np.concatenate(values).T.ravel(), columns.ravel(), starts), (len(columns), self.size))

    @cached_property
    def _columns(self) -> Ints:
        terms = zip(self.terms, self._ends, strict=False)
        columns = [term.codes + end + effect * term.groups for term, end in terms for effect in range(term.width)]
        return np.stack(columns, axis=1).astype(sparse.get_index_dtype(maxval=len(columns) * len(columns[0])))

    def products(self, values: Sequence[Floats], weights: Floats | float = 1.0) -> list[Floats]:
        """Each block of Z'WZ, (k₁, k₂, cells)."""
        weighted = [own * weights for own in values]
        return [
            np.array([[np.bincount(cells, a * b, places.shape[2]) for b in values[j]] for a in weighted[i]])
            for i, j, cells, places in self.blocks
        ]

    def factor(self, blocks: Sequence[Floats]) -> "SparseFactor":
        """Factor the matrix with these blocks, plus P."""
        values = np.zeros(self.layout.entries)
        for block, entries in zip(self.blocks, blocks, strict=True):
            values[block.places] = entries
        values[self._prior[0]] += self._prior[1]
        return SparseFactor(self, Cholesky(self.layout, values))

    def factor_matrix(self, matrix: sparse.csr_array) -> "SparseFactor":
        """Factor H, given as it would be with the identity for P."""
        if self.is_related:
            matrix = matrix + (self.precision - sparse.eye_array(self.size))
        values, (places, entries) = np.zeros(self.layout.entries), self._lower_entries(matrix)
        values[places] = entries
        return SparseFactor(self, Cholesky(self.layout, values))


class SparseFactor(NamedTuple):
    """H = LL'. Columns have the shape (effects, n)."""

    pattern: Pattern
    cholesky: Cholesky

    @property
    def logdet(self) -> float:
        """log det H − log det P, which is log det(I + W ZΛP⁻¹Λ'Z')."""
        return self.cholesky.logdet - sum(term.width * term.logdet for term in self.pattern.terms)

    def half_solve(self, columns: Floats) -> Floats:
        """L⁻¹ times the columns, in the order of elimination."""
        return self.cholesky.forward(columns.take(self.pattern.effects, axis=0))

    def solve(self, columns: Floats) -> Floats:
        return self.cholesky.backward(self.half_solve(columns)).take(self.pattern.unknowns, axis=0)

    def inverse_blocks(self) -> list[Floats]:
        """H⁻¹ in each block's cells."""
        return [self.cholesky.inverse.take(block.places) for block in self.pattern.blocks]

    def inverse_forms(self, rows: sparse.csr_array) -> Floats:
        """a'H⁻¹a for each row a."""
        renumbered = sparse.csr_array((rows.data, self.pattern.unknowns.take(rows.indices), rows.indptr), rows.shape)
        renumbered = renumbered.copy()
        renumbered.eliminate_zeros()
        return self.cholesky.inverse_forms(renumbered)


def _meeting(one: Term, other: Term) -> sparse.csr_array:
    """Which groups of two terms share a row."""
    coords = one.codes.astype(np.int32), other.codes.astype(np.int32)
    return sparse.coo_array((np.ones(len(one.codes), bool), coords), (one.groups, other.groups)).tocsr()
