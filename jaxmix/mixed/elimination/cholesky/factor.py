"""The numbers of a sparse Cholesky factor A = LL', with solves and the entries of A⁻¹ on its pattern.

A supernode with the columns [L₁; L₂] of L keeps T = [I; −L₂]L₁⁻¹, so that each step of a solve is one product. With Z₂₂
the part of A⁻¹ among its r rows, Takahashi's equations give its own columns of A⁻¹ as

    Z₂₁ = Z₂₂T₂,    Z₁₁ = T₁'T₁ + T₂'Z₂₁

Of a symmetric matrix only the lower triangle counts. LAPACK is given the transposes, which are in its own order.
"""

from functools import cache, cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from jaxmix.mixed.elimination.cholesky.layout import Front, Layout, Stack
from jaxmix.numerics.arrays import Floats, Ints

_VALUES_PER_SCATTER = 1 << 15
_VALUES_AT_ONCE = 1 << 22
_LONGEST_ROW = 96
_ROWS_PER_COLUMN = 3


class Cholesky:
    """Factors the matrix whose lower triangle is in `values`, at the places of the `layout`, and overwrites them.

    `logdet` is NaN where the matrix is not positive definite. Vectors are in the order of the layout's unknowns.
    """

    def __init__(self, layout: Layout, values: Floats) -> None:
        self.layout, self._values = layout, values
        updates: dict[int, Floats] = {}
        with np.errstate(all="ignore"), layout.threads():
            logs = [_factor_stack(stack, values) for stage in layout.stages for stack in stage.stacks]
            pivots = [_factor_front(index, front, values, updates) for index, front in enumerate(layout.fronts)]
            self.logdet = float(np.sum(logs) + 2 * np.log(np.concatenate([np.ones(1), *pivots])).sum())
        self._stages = [(stage.columns, stage.matrix(values, layout.size)) for stage in layout.stages]
        self._fronts = [(front.columns, front.rows, front.panel(values)) for front in layout.fronts]

    def forward(self, right: Floats) -> Floats:
        """L⁻¹ times columns, (size, n), which are overwritten."""
        for columns, matrix in self._stages:
            moved = matrix @ right[columns]
            right[columns] = moved[columns]
            right[columns.stop :] += moved[columns.stop :]
        return self._forward_fronts(right)

    def _forward_fronts(self, right: Floats, skipped: int = 0) -> Floats:
        for columns, rows, panel in self._fronts:
            own = right[columns.start - skipped : columns.stop - skipped]
            if not skipped or own.any():
                moved = panel.dot(own)
                own[:] = 0.0
                rows = rows - skipped if skipped else rows
                right[rows] = moved + right.take(rows, axis=0)
        return right

    def backward(self, right: Floats) -> Floats:
        """L'⁻¹ times columns, (size, n), which are overwritten."""
        self._backward_fronts(right)
        for columns, matrix in reversed(self._stages):
            right[columns] = matrix.T @ right
        return right

    def _backward_fronts(self, right: Floats, skipped: int = 0) -> Floats:
        for columns, rows, panel in reversed(self._fronts):
            own = slice(columns.start - skipped, columns.stop - skipped)
            right[own] = panel.T.dot(right.take(rows - skipped if skipped else rows, axis=0))
        return right

    @cached_property
    def inverse(self) -> Floats:
        """The entries of A⁻¹ at the places of the layout."""
        inverse, layout = np.empty_like(self._values), self.layout
        among: dict[int, Floats] = {}
        with layout.threads():
            for index in reversed(range(len(layout.fronts))):
                _invert_front(index, layout.fronts[index], self._values, inverse, among)
        for stage in reversed(layout.stages):
            for stack in stage.stacks:
                _invert_stack(stack, self._values, inverse)
        return inverse

    def inverse_forms(self, rows: sparse.csr_array) -> Floats:
        """a'A⁻¹a for each row a. That is read off the selected inverse where the factor joins all of a's unknowns.

        The other rows, such as a pupil's with a new teacher, are carried forward through the factor until it does.
        """
        total, waiting = np.zeros(rows.shape[0]), np.arange(rows.shape[0])
        for stage in [*self._stages, None]:
            forms = self._selected_forms(rows)
            unknown = np.flatnonzero(np.isnan(forms))
            total[waiting] += np.nan_to_num(forms)
            waiting, rows = waiting[unknown], rows[unknown]
            if not len(waiting):
                return total
            if stage is not None:
                columns, matrix = stage
                moved = rows[:, columns] @ matrix.T
                total[waiting] += (moved[:, columns] ** 2).sum(axis=1)
                rows = (rows + moved) @ sparse.diags_array((np.arange(rows.shape[1]) >= columns.stop).astype(float))
        skipped = self._stages[-1][0].stop if self._stages else 0
        rows = rows[:, skipped:].sorted_indices()
        is_tall = rows.shape[0] > _ROWS_PER_COLUMN * rows.shape[1]
        total[waiting] += (self._forms_by_column if is_tall else self._forms_by_row)(rows, skipped)
        return total

    def _forms_by_row(self, rows: sparse.csr_array, skipped: int) -> Floats:
        """For rows over the fronts' unknowns, by half a solve for each."""
        # Rows that begin in the same front pass through the same few.
        order = np.argsort(np.pad(rows.indices, (0, 1))[rows.indptr[:-1]], kind="stable")
        forms = np.empty(len(order))
        for own in np.array_split(order, min(1 + len(order) * rows.shape[1] // _VALUES_AT_ONCE, len(order))):
            half = self._forward_fronts(rows[own].T.toarray(order="C"), skipped)
            forms[own] = np.einsum("ij,ij->j", half, half)
        return forms

    def _forms_by_column(self, rows: sparse.csr_array, skipped: int) -> Floats:
        """The same as Σⱼ aⱼ a'A⁻¹eⱼ, by a solve for each unknown j."""
        (count, size), by_column = rows.shape, rows.tocsc()
        pairs = float(np.square(np.diff(rows.indptr), dtype=float).sum())
        forms, step = np.zeros(count), 1 + int(_VALUES_AT_ONCE / max(size, pairs / size))
        for first in range(0, size, step):
            own = by_column[:, first : first + step].tocoo()
            units = np.eye(size, own.shape[1], -first)
            inverse = self._backward_fronts(self._forward_fronts(units, skipped), skipped)
            partners = rows[own.row]
            partners.data *= inverse[partners.indices, own.col.repeat(np.diff(partners.indptr))]
            forms += np.bincount(own.row, own.data * partners.sum(axis=1), count)
        return forms

    def _selected_forms(self, rows: sparse.csr_array) -> Floats:
        """NaN for a row that needs an entry outside the factor's pattern."""
        lengths = np.diff(rows.indptr)
        forms = np.where(lengths > 0, np.nan, 0.0)
        for length in np.flatnonzero(np.bincount(lengths)[1 : _LONGEST_ROW + 1]) + 1:
            (i, j), alike = _triangle(length)[:2], np.flatnonzero(lengths == length)
            for own in np.array_split(alike, 1 + len(alike) * len(i) // _VALUES_AT_ONCE):
                entries = rows.indptr[own] + np.arange(length)[:, None]
                unknowns, values = rows.indices[entries], rows.data[entries]
                places = self.layout.locate(unknowns[i], unknowns[j])
                sums = np.einsum("k,kn,kn,kn->n", 2.0 - (i == j), values[i], values[j], self.inverse.take(places))
                forms[own] = np.where((places >= 0).all(0), sums, np.nan)
        return forms


@cache
def _triangle(size: int) -> tuple[Ints, Ints, Ints]:
    """The rows and columns of a lower triangle, and the position in that list of each entry of the symmetric matrix."""
    rows, columns = np.tril_indices(size)
    square = np.empty((size, size), int)
    square[rows, columns] = square[columns, rows] = np.arange(len(rows))
    return rows, columns, square


def _factor_stack(stack: Stack, values: Floats) -> float:
    """Factor the panels, subtract L₂L₂' from the later columns, and return the part of log det A."""
    panel, p, logdet = stack.panels(values), stack.width, 0.0
    for j in range(p):
        logdet += np.log(panel[j, j]).sum()
        panel[j:, j] /= np.sqrt(panel[j, j])
        panel[j + 1 :, j + 1 :] -= panel[j + 1 :, j, None] * panel[j + 1 : p, j]
    rows, columns, _ = _triangle(len(panel) - p)
    update = np.einsum("kjn,kjn->kn", panel[p:].take(rows, axis=0), panel[p:].take(columns, axis=0))
    np.subtract.at(values, stack.pairs.ravel(), update.ravel())
    root = panel[:p].copy()
    panel[:p] = -np.eye(p)[:, :, None]
    for j in reversed(range(p)):
        for later in range(j + 1, p):
            panel[:, j] += panel[:, later] * root[later, j]
        panel[:, j] /= -root[j, j]
    return logdet


def _invert_stack(stack: Stack, values: Floats, inverse: Floats) -> None:
    panel, own, p = stack.panels(values), stack.panels(inverse), stack.width
    among = inverse.take(stack.pairs).take(_triangle(len(panel) - p)[2], axis=0)
    own[:p], own[p:] = panel[:p], np.einsum("ikn,kjn->ijn", among, panel[p:])
    own[:p] = np.einsum("kin,kjn->ijn", panel, own)


def _factor_front(index: int, front: Front, values: Floats, updates: dict[int, Floats]) -> Floats:
    """Add the children's updates, factor the panel, leave the update for the parent, and return the diagonal of L₁."""
    panel = front.panel(values)
    p = panel.shape[1]
    update = np.zeros((len(panel) - p, len(panel) - p))
    for child, positions in front.children:
        theirs, own = updates.pop(child), positions.searchsorted(p)
        _add_lower(panel, positions, positions[:own], theirs[:, :own])
        later = positions[own:] - p
        _add_lower(update, later, later, theirs[own:, own:])
    top, side = panel[:p].T, panel[p:].T
    failed = lapack.dpotrf(top, 0, 1, 1)[1]
    pivots = top.diagonal() * (np.nan if failed else 1.0)
    lapack.dtrtri(top, 0, 0, 1)
    if len(update):
        blas.dtrmm(1.0, top, side, 0, 0, 1, 0, 1)
        blas.dsyrk(-1.0, side, 1.0, update.T, 1, 0, 1)
        blas.dtrmm(-1.0, top, side, 0, 0, 0, 0, 1)
        updates[index] = update
    return pivots


def _add_lower(target: Floats, rows: Ints, columns: Ints, block: Floats) -> None:
    """Add at least the lower triangle of a block, a few rows at a time."""
    flat, offsets = target.ravel(), rows[:, None] * target.shape[1]
    step = _VALUES_PER_SCATTER // (len(columns) + 1) + 1
    for first in range(0, len(rows), step):
        last = first + step
        np.add.at(flat, (offsets[first:last] + columns[:last]).ravel(), block[first:last, :last].ravel())


def _invert_front(index: int, front: Front, values: Floats, inverse: Floats, among: dict[int, Floats]) -> None:
    """Fill the front's panel of the inverse, and leave Z₂₂ for each of its children."""
    panel, own = front.panel(values), front.panel(inverse)
    p, whole = panel.shape[1], own
    own[:p] = panel[:p]
    lapack.dlauum(own[:p].T, 0, 1)
    if len(panel) > p:
        corner = among.pop(index)
        blas.dsymm(1.0, corner.T, panel[p:].T, 0.0, own[p:].T, 1, 0, 1)
        blas.dgemm(1.0, panel[p:].T, own[p:].T, 1.0, own[:p].T, 0, 1, 1)
        if front.children:
            whole = np.empty((len(panel), len(panel)))
            whole[:, :p], whole[p:, p:] = own, corner
    for child, positions in front.children:
        among[child] = _take_lower(whole, positions)


def _take_lower(matrix: Floats, positions: Ints) -> Floats:
    """At least the lower triangle of some rows and columns."""
    block, offsets = np.empty((len(positions), len(positions))), positions[:, None] * len(matrix)
    step = _VALUES_PER_SCATTER // len(positions) + 1
    for first in range(0, len(positions), step):
        last = first + step
        block[first:last, :last] = matrix.take(offsets[first:last] + positions[:last], mode="wrap")
    return block
