"""V = I + ZΨZ' applied to vectors, for one dataset or several at once, without forming it."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from jaxmix.mixed.design.matrices import effects_matrix
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.solvers.equations import Solver
from jaxmix.mixed.solvers.planning import choose_order
from jaxmix.numerics.arrays import Floats, Ints


class RowCovariance:
    """The datasets are interleaved into one sparse problem, in which no group belongs to two of them. A design with a
    sparse factor or related levels takes one at a time.

    `factor` has shape (datasets, K, K). Each grouping's `values` and the columns `fixed` have shape
    (columns, rows, datasets), and are whitened. Vectors have shape (rows, datasets, ...).
    """

    def __init__(self, nesting: Nesting, factor: Floats, values: Sequence[Floats], fixed: Floats | None = None) -> None:
        design, order, count = nesting.design, choose_order(nesting), len(factor)
        self._design, self._count = design, count

        def columns(codes: Ints, entries: Floats, groups: int) -> sparse.csr_array:
            stacked = (codes[:, None] * count + np.arange(count)).ravel()
            return effects_matrix(stacked, entries.reshape(len(entries), -1), groups * count)

        self._z = [columns(group.codes, own, group.count) for group, own in zip(design.groupings, values, strict=True)]
        parts = []
        for index in (*order.nested, *order.crossed):
            group, root = design.groupings[index], factor[:, design.spans[index], design.spans[index]]
            parts.append(columns(group.codes, np.einsum("dab,ard->brd", root, values[index]), group.levels))
        effects = sum(part.shape[1] for part in parts)
        if fixed is not None and len(fixed):
            parts.append(columns(np.zeros(fixed.shape[1], int), fixed, 1))
        matrix = sparse.hstack(parts, format="csr")
        blocks = [(design.groupings[index].width, design.groupings[index].count * count) for index in order.nested]
        if count > 1 and (dense := matrix.shape[1] - sum(width * groups for width, groups in blocks)):
            blocks.append((dense // count, count))
        self._solver = Solver(matrix, effects, blocks, order.factorization)

    def solve(self, vectors: Floats) -> Floats:
        """V⁻¹ times the vectors or, with `fixed`, P = V⁻¹ − V⁻¹X(X'V⁻¹X)⁻¹X'V⁻¹ times them."""
        matrix, solve = self._solver.matrix, self._solver.solve
        flat = vectors.reshape(matrix.shape[0], -1)
        solution = solve(matrix.T @ flat)
        rest = flat - matrix @ solution
        if self._design.has_related:
            return rest.reshape(vectors.shape)
        # Where the variances dwarf σ², what is left along Z is tiny, and one refinement restores its digits.
        solution[self._solver.effects :] = 0.0
        return (rest - matrix @ solve(matrix.T @ rest - solution)).reshape(vectors.shape)

    def derivative(self, direction: Floats, vectors: Floats) -> Floats:
        """ZEZ' times the vectors: the change in V for a change E in Ψ, of shape (datasets, K, K)."""
        flat = vectors.reshape(self._z[0].shape[0], -1)
        total = np.zeros_like(flat)
        for z, group, span in zip(self._z, self._design.groupings, self._design.spans, strict=True):
            sums = group.related(z.T @ flat).reshape(group.width, group.count, self._count, -1)
            total += z @ np.einsum("dab,bgdk->agdk", direction[:, span, span], sums).reshape(z.shape[1], -1)
        return total.reshape(vectors.shape)

    def hat_trace(self) -> Floats:
        """The trace of I − `solve`, for each dataset."""
        if self._design.has_related:
            return self._solver.variances(self._solver.matrix).sum(keepdims=True)
        unknowns, effects = self._solver.matrix.shape[1], self._solver.effects
        shrunk = self._solver.variances(sparse.eye_array(effects, unknowns, format="csr"))
        return unknowns // self._count - shrunk.reshape(-1, self._count).sum(0)
