"""Effects whose groups are related, with the covariance K ⊗ ΛΛ' for a dense K = LL', which may be singular.

Their columns of Z times I ⊗ L belong to independent effects, so cross-products need only be multiplied by that on both
sides. Such a grouping is among the crossed ones. Arrays are NumPy's or JAX's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
from scipy import linalg, sparse

from jaxmix.mixed.elimination.effects import Products
from jaxmix.mixed.elimination.factorization import Dense, Factored
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.packing import static, tree_of_arrays

_VALUES_AT_ONCE = 1 << 22


@tree_of_arrays
class Roots:
    """T, the block-diagonal matrix of every L. `blocks` has the first row of each, and its place among the `roots`.

    T is the identity between them and after them.
    """

    roots: list[AnyArray]
    blocks: tuple[tuple[int, int], ...] = static()

    @classmethod
    def of(cls, groupings: Sequence[tuple[int, int, Floats | None]]) -> "Roots":
        """From the width, the number of levels and L, or None, of each crossed grouping."""
        roots, blocks, first = list[Floats](), [], 0
        for width, levels, root in groupings:
            if root is not None:
                blocks += [(first + effect * levels, len(roots)) for effect in range(width)]
                roots.append(root)
            first += width * levels
        return cls(roots, tuple(blocks))

    @property
    def surplus(self) -> list[int]:
        """How many more rows than columns each block has."""
        return [len(self.roots[index]) - self.roots[index].shape[1] for _, index in self.blocks]

    def gather(self, matrix: AnyArray) -> AnyArray:
        """T' times an array, along its first axis."""
        xp, parts, done = namespace(matrix, *self.roots), [], 0
        for first, index in self.blocks:
            root = self.roots[index]
            parts += [matrix[done:first], xp.tensordot(root, matrix[first : (done := first + len(root))], (0, 0))]
        return xp.concatenate([*parts, matrix[done:]])

    def scatter(self, matrix: AnyArray) -> AnyArray:
        """T times an array."""
        shifts = accumulate([0, *self.surplus])
        blocks = tuple((first - shift, index) for (first, index), shift in zip(self.blocks, shifts, strict=False))
        return Roots([root.T for root in self.roots], blocks).gather(matrix)

    def both_sides(self, matrix: AnyArray) -> AnyArray:
        return self.gather(self.gather(matrix).swapaxes(0, 1))

    def products(self, products: Products) -> Products:
        """Those of the independent effects. Every L is square here."""
        dense, chain = self.both_sides(products.dense), products.chain
        if chain is not None:
            coupling = self.gather(chain[:, len(chain) :].swapaxes(0, 1)).swapaxes(0, 1)
            chain = namespace(chain).concatenate([chain[:, : len(chain)], coupling], axis=1)
        return Products(dense, chain)


@dataclass(frozen=True, eq=False)
class RelatedDense(Dense):
    """On the host, the unknowns stay the effects of the levels, of which `roots` may have more than it has columns.

    The equations' inverse is then T (T'GT + I)⁻¹ T', where G + I is the matrix that independent effects would have.
    `unexplained` is the variance that T leaves out of each effect.
    """

    roots: Roots
    unexplained: Floats

    def cost(self, size: float) -> tuple[float, float]:
        rank = size - sum(self.roots.surplus)
        return rank**3, rank * size

    def on_host(self, matrix: sparse.csr_array) -> Factored:
        size, effects = matrix.shape[0], len(self.unexplained)
        columns = self.roots.scatter(np.eye(rank := size - sum(self.roots.surplus)))
        products = self.roots.gather((matrix - sparse.diags_array(1.0 * (np.arange(size) < effects))) @ columns)
        products[np.diag_indices(rank - size + effects)] += 1.0
        root = linalg.cholesky(products, lower=True, overwrite_a=True, check_finite=False)
        half_solve = partial(linalg.solve_triangular, root, lower=True, check_finite=False)

        def solve(right: Floats) -> Floats:
            return columns @ linalg.cho_solve((root, True), columns.T @ right, check_finite=False)

        def forms(rows: sparse.csr_array) -> Floats:
            """A row has at most one level without rows for each effect, so their covariances are not needed."""
            total, step = rows[:, :effects].power(2) @ self.unexplained, max(_VALUES_AT_ONCE // rank, 1)
            for first in range(0, len(total), step):
                half = half_solve((rows[first : first + step] @ columns).T)
                total[first : first + step] += np.einsum("ij,ij->j", half, half)
            return total

        return Factored(solve, lambda count: forms)
