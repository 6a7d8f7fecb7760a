"""The mixed model equations at fixed covariances, for what is asked of a fit afterwards.

With b = Λu, the conditional modes solve (A'WA + penalty) [u; γ] = A'Wy, where A = [ZΛ, X] and the penalty is the
identity on u. They are solved on the host with sparse matrices, in the order of `elimination`, so that nothing is
compiled for a shape that is used once.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmix.errors import SizeLimitError
from jaxmix.mixed.covariance.residual import Residual
from jaxmix.mixed.design.matrices import effects_matrix
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.elimination.factorization import Factorization
from jaxmix.mixed.solvers.planning import MOST_BYTES, choose_order, is_dense_cheaper
from jaxmix.mixed.solvers.related import dense_factorization
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.blas import blas_for

_VALUES_AT_ONCE = 1 << 22
_BYTES_PER_VALUE = 32
_LONG_ROW = 12


class _Step(NamedTuple):
    """Eliminating a block-diagonal D from [[D, C], [C', ·]] keeps D⁻¹ and D⁻¹C."""

    inverse: sparse.csr_array
    reduced: sparse.csr_array


class Solver:
    """Factors A'A + penalty for a sparse `matrix` A whose first `effects` columns are penalized.

    `blocks` gives the width and the count of each leading set of columns that is block diagonal once the earlier
    ones are eliminated. The remainder goes to the `factorization`.
    """

    def __init__(
        self, matrix: sparse.csr_array, effects: int, blocks: Sequence[tuple[int, int]], factorization: Factorization
    ) -> None:
        self.matrix, self.effects = matrix, effects
        rest = (
            _gram(matrix, effects) + sparse.diags_array((np.arange(matrix.shape[1]) < effects).astype(float))
        ).tocsr()
        self._steps = []
        for width, count in blocks:
            size = width * count
            inverse, coupling = _invert_blocks(rest[:size, :size], width, count), rest[:size, size:]
            self._steps.append(_Step(inverse, inverse @ coupling))
            rest = rest[size:, size:] - _product(coupling, self._steps[-1].reduced)
        if (memory := _BYTES_PER_VALUE * factorization.cost(rest.shape[0])[1]) > MOST_BYTES:
            # Only a balanced design is fitted without this block.
            raise SizeLimitError(
                f"This needs the random effects, of which {rest.shape[0]:,} are crossed. They would take about "
                f"{memory / 1e9:,.0f} GB of memory, past the limit of {MOST_BYTES / 1e9:.0f} GB."
            )
        self._remainder, self._remaining = factorization.on_host(rest), rest.shape[0]

    def solve(self, right: Floats) -> Floats:
        """Return the inverse of the equations' matrix times a vector, or times each column of a matrix."""
        heads = []
        for inverse, reduced in self._steps:
            head, right = right[: inverse.shape[0]], right[inverse.shape[0] :]
            heads.append(inverse @ head)
            right = right - reduced.T @ head
        solution = self._remainder.solve(right)
        for head, (_, reduced) in zip(reversed(heads), reversed(self._steps), strict=True):
            solution = np.concatenate([head - reduced @ solution, solution])
        return solution

    def variances(self, combinations: sparse.csr_array) -> Floats:
        """Return a'(A'WA + penalty)⁻¹a for each row a: the variance over σ² of that combination of the unknowns."""
        total = np.zeros(combinations.shape[0])
        inverse_forms = self._remainder.selected_inverse(len(total))
        # The steps can fill a row.
        step = max(1, _VALUES_AT_ONCE // max(self._remaining, 1) if self._steps else len(total))
        for first in range(0, len(total), step):
            rest, own = combinations[first : first + step], total[first : first + step]
            for inverse, reduced in self._steps:
                head = rest[:, : inverse.shape[0]]
                own += (head @ inverse).multiply(head).sum(axis=1)
                rest = rest[:, inverse.shape[0] :] - head @ reduced
            own += inverse_forms(rest)
        return total


class Equations(Solver):
    """The factored equations. Their unknowns are the groupings' u, at `positions`, and then the columns of `fixed`.

    `factor` is the K × K square root of the conditioned covariances. `matrix` is A, whitened by the `residual`.
    """

    def __init__(self, nesting: Nesting, factor: Floats, residual: Residual, fixed: Floats | None = None) -> None:
        design, codes = nesting.design, [own.codes for own in nesting.design.groupings]
        # Whitening across groups joins effects that a sparse factor has no place for.
        stays_within = all(map(residual.stays_within, codes))
        order = choose_order(nesting) if stays_within else nesting.order()
        self._design, self._factor, self._sequence = design, factor, (*order.nested, *order.crossed)
        ends = np.cumsum(
            [0, *(design.groupings[index].width * design.groupings[index].levels for index in self._sequence)]
        )
        by_index = dict(zip(self._sequence, map(slice, ends, ends[1:]), strict=True))
        self.positions = [by_index[index] for index in range(len(by_index))]
        values = [own.values for own in design.groupings]
        nested = list(takewhile(lambda index: residual.stays_within(codes[index]), order.nested))
        if stays_within:
            matrix = self.rows(codes, [residual.whiten(own.T).T for own in values], fixed)
            factorization = order.factorization
        else:
            parts = [residual.whiten(self.rows(codes, values)), *([] if fixed is None else [sparse.csr_array(fixed)])]
            matrix, factorization = (
                sparse.hstack(parts, format="csr"),
                dense_factorization(design, self._sequence[len(nested) :]),
            )
        blocks = [(design.groupings[index].width, design.groupings[index].count) for index in nested]
        super().__init__(matrix, int(ends[-1]), blocks, factorization)

    def rows(self, codes: list[Ints], values: list[Floats], fixed: Floats | None = None) -> sparse.csr_array:
        """Return [ZΛ, fixed] for any rows, given each grouping's codes and values of shape (effects, rows)."""
        design = self._design
        blocks = (
            [] if design.groupings else [sparse.csr_array((len(design.source.rows if fixed is None else fixed), 0))]
        )
        for index in self._sequence:
            root = self._factor[design.spans[index], design.spans[index]]
            blocks.append(effects_matrix(codes[index], root.T @ values[index], design.groupings[index].levels))
        return sparse.hstack([*blocks, *([] if fixed is None else [_full(fixed)])], format="csr")

    def correlated(self, normals: Floats, random: np.random.Generator) -> Floats:
        """Turn independent normals, one for each effect, into a draw of the u. Levels without rows keep theirs."""
        draw = normals.copy()
        for grouping, position in zip(self._design.groupings, self.positions, strict=True):
            if sampler := grouping.relatedness.sampler if grouping.relatedness else None:
                own = sampler(random.standard_normal((sampler.normals, grouping.width)))
                draw[position].reshape(grouping.width, -1)[:, : grouping.count] = own.T
        return draw

    def to_effects(self, index: int) -> sparse.csr_array:
        """The combinations of the unknowns that are one grouping's effects in the user's units, by effect and group."""
        grouping, span, position = self._design.groupings[index], self._design.spans[index], self.positions[index]
        root = grouping.conditioning @ self._factor[span, span]
        own = sparse.kron(root, sparse.eye_array(grouping.levels), format="csr")
        return sparse.csr_array(
            (own.data, own.indices + position.start, own.indptr), (own.shape[0], self.matrix.shape[1])
        )


def _full(matrix: Floats) -> sparse.csr_array:
    """Every entry is kept, which spares the search for zeros."""
    return effects_matrix(np.zeros(len(matrix), np.int32), matrix.T, 1) if matrix.size else sparse.csr_array(matrix)


def _invert_blocks(matrix: sparse.csr_array, width: int, count: int) -> sparse.csr_array:
    entries = matrix.tocoo()
    blocks = np.zeros((count, width, width))
    blocks[entries.row % count, entries.row // count, entries.col // count] = entries.data
    group, row, column = np.indices(blocks.shape).reshape(3, -1)
    return sparse.csr_array(
        (np.linalg.inv(blocks).ravel(), (row * count + group, column * count + group)), matrix.shape
    )


def _gram(matrix: sparse.csr_array, effects: int) -> sparse.csr_array:
    """matrix'matrix. Long rows come from a wide X, whose own products are left to dense arithmetic."""
    if matrix.nnz < _LONG_ROW * matrix.shape[0] or effects == matrix.shape[1]:
        return matrix.T @ matrix
    random, fixed = matrix[:, :effects], matrix[:, effects:]
    # X is full, unless several datasets are interleaved.
    side = sparse.csr_array(random.T @ (fixed.toarray() if fixed.nnz == np.prod(fixed.shape) else fixed))
    with blas_for(fixed.nnz):
        corner = _product(fixed, fixed)
    # Blocks that are all of one format are joined without a sort.
    return sparse.block_array([[(random.T @ random).tocsr(), side], [side.T.tocsr(), corner.tocsr()]])


def _product(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array(left.toarray().T @ right.toarray()) if is_dense_cheaper(left, right) else left.T @ right
