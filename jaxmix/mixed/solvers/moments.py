"""A moment estimate of the covariances in any design, from which the optimizer starts."""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.solvers.group_basis import GroupBasis
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.lanes import along_diagonal, diagonal, matmul, sum_squares, transpose
from jaxmix.numerics.packing import static, tree_of_arrays

_PRIOR_VARIANCE = 0.5


class GroupMoments(NamedTuple):
    """Solves Σ_g u_g u_g' = Σ_g (D_g Σ D_g + σ² N_g) for one grouping's Σ, where u_g = B_g Q_g'y.

    B_g = R'(I + RΣ₀R')⁻¹ weighs the groups as a variance of Σ₀ would, D_g = B_g R and N_g = B_g B_g'.
    """

    weights: AnyArray
    solve: AnyArray
    noise: AnyArray

    @classmethod
    def of(cls, basis: GroupBasis, blocks: tuple[int, ...], groups: float) -> Self:
        root, width = basis.root, len(basis.root)
        total = np.eye(width)[:, :, None] + _PRIOR_VARIANCE * matmul(root, transpose(root))
        weights = np.ascontiguousarray(transpose(_solve_each(total, root)))
        gain = matmul(weights, root).reshape(width**2, -1)
        operator = (gain @ gain.T).reshape(4 * [width]).transpose(0, 2, 1, 3).reshape(width**2, -1)
        block = np.repeat(np.arange(len(blocks)), blocks)
        free = (block[:, None] == block).ravel()
        solve = np.linalg.pinv(operator * free * free[:, None], hermitian=True, rtol=1e-8)
        noise = solve @ np.einsum("aig,big->ab", weights, weights).reshape(-1, 1)
        return cls(weights[..., None], solve * (basis.count / groups), noise)

    def covariance(self, between: AnyArray, error: AnyArray) -> AnyArray:
        """Σ / σ², of shape (k, k, lanes), from Q'y of shape (k × groups, lanes) and σ²."""
        width = len(self.weights)
        weighted = matmul(self.weights, between.reshape(width, 1, -1, between.shape[1]))[:, 0]
        products = matmul(weighted, transpose(weighted)).reshape(width**2, -1)
        return (self.solve.dot(products) / error - self.noise).reshape(width, width, -1)


def _solve_each(matrix: Floats, right: Floats) -> Floats:
    """Solve positive definite systems of shape (k, k, groups). LAPACK would take a call for each."""
    joined = np.concatenate([matrix, right], axis=1)
    for pivot in range(len(matrix)):
        rest = joined[:, pivot + 1 :]
        row = rest[pivot] / joined[pivot, pivot]
        rest -= joined[:, pivot, None] * row
        rest[pivot] = row
    return joined[:, len(matrix) :]


@tree_of_arrays
class Moments:
    """Sweeps the groupings out of the residuals in a `sequence`, and estimates each from what it takes.

    With several groupings, `maps` has each one's Q' and Q. `leaks[i][j]` is the share of grouping j's variances that
    shows in grouping i. σ² is `error[0]` times the sum of squares within groups plus `error[1]` times that between.
    """

    groupings: list[GroupMoments]
    maps: list[tuple[Any, Any]]
    leaks: list[list[AnyArray]]
    error: AnyArray
    sequence: tuple[int, ...] = static()

    @classmethod
    def of(cls, nesting: Nesting, bases: list[GroupBasis]) -> Self:
        design, leak = nesting.design, nesting.information.leak
        sequence = tuple(sorted(range(len(bases)), key=lambda index: bases[index].count))
        groups, rows = [nesting.free_groups(index) for index in range(len(bases))], len(design.source.rows)
        taken = sum(basis.rank * count / basis.count for basis, count in zip(bases, groups, strict=True))
        df = rows - taken - len(bases[sequence[0]].root)
        return cls(
            list(map(GroupMoments.of, bases, [grouping.blocks for grouping in design.groupings], groups)),
            [(basis.transposed, basis.matrix) for basis in bases] if len(bases) > 1 else [],
            [[leak[own.start, other] for other in design.spans] for own in design.spans],
            np.array([1 / df, 0.0] if df >= 1 else [1 / rows, 0.3 / rows]),
            sequence,
        )

    def guess(self, residuals: AnyArray, leading: AnyArray, squares: AnyArray, within: AnyArray) -> AnyArray:
        """Return the covariances over σ², (K, K, lanes).

        The leading grouping's Q'y and the sum of `squares` `within` it are all that a design with one grouping needs.
        """
        xp, from_groups = namespace(residuals), self.error[1] * (squares - within)
        if not self.maps:
            return self.groupings[0].covariance(leading, self.error[0] * within + from_groups)
        between, swept = {}, squares
        for index in self.sequence:
            between[index] = self.maps[index][0] @ residuals
            swept = swept - sum_squares(between[index])
            if index != self.sequence[-1]:
                residuals = residuals - self.maps[index][1] @ between[index]
        error = self.error[0] * xp.where(swept > 1e-9 * squares, swept, within) + from_groups
        guesses: dict[int, AnyArray] = {}
        for index in reversed(self.sequence):
            own = self.groupings[index].covariance(between[index], error)
            leaked = sum(self.leaks[index][finer].dot(diagonal(guess)) for finer, guess in guesses.items())
            guesses[index] = own - np.eye(len(own))[:, :, None] * xp.maximum(leaked, 0.0)
        return along_diagonal([guesses[index] for index in sorted(guesses)])
