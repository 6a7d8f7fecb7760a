"""A moment estimate of the covariances in any design, from which the optimizer starts."""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.solvers.group_basis import GroupBasis
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.lanes import along_diagonal, diagonal, matmul, sum_products, sum_squares, transpose
from jaxmix.numerics.packing import static, tree_of_arrays

_PRIOR_VARIANCE = 0.5
_SINGULAR = 1e-8


class GroupMoments(NamedTuple):
    """Solves Σ_g u_g u_g' = Σ_g (D_g Σ D_g + σ² N_g) for one grouping's Σ, where u_g = B_g Z_g'y.

    With G_g = Z_g'Z_g, B_g = (I + σ₀²G_g)⁻¹ weighs the groups as a variance of σ₀² would, D_g = B_g G_g and
    N_g = D_g B_g. Arrays have a last axis of lanes, of length one where all datasets share the design. `solve` is
    the inverse of the equations, or one column with its diagonal.
    """

    weights: AnyArray
    solve: AnyArray
    noise: AnyArray

    @classmethod
    def of(cls, gram: AnyArray, covariance: BlockDiagonal) -> Self:
        """From every G_g, (k, k, groups, lanes), for the entries of Σ that its structure allows."""
        width = len(gram)
        weights = _inverse(np.eye(width)[:, :, None, None] + _PRIOR_VARIANCE * gram)
        gain = matmul(weights, gram)
        flat, free = gain.reshape(width**2, *gram.shape[2:]), covariance.pattern.reshape(-1, 1)
        noise = matmul(gain, weights).sum(2).reshape(width**2, -1)
        if not all(block.may_rotate for block in covariance.blocks):
            # Such effects are mostly the levels of a factor, whose D_g are diagonal, and they can be many.
            seen = sum_products(diagonal(gain), diagonal(gain)).reshape(width**2, 1, -1)
            return cls(weights, free[:, None] / namespace(seen).maximum(seen, _SINGULAR), noise)
        operator = sum_products(flat, flat).reshape(*4 * [width], -1).swapaxes(1, 2).reshape(width**2, width**2, -1)
        return cls(weights, _inverse(operator * free * free[:, None]), noise)

    def covariance(self, sums: AnyArray, error: AnyArray) -> AnyArray:
        """Σ / σ², of shape (k, k, lanes), from Z'y of shape (k × groups, lanes) and σ²."""
        width = len(self.weights)
        weighted = matmul(self.weights, sums.reshape(width, 1, -1, sums.shape[-1]))[:, 0]
        excess = sum_products(weighted, weighted).reshape(width**2, -1) / error - self.noise
        solved = self.solve[:, 0] * excess if self.solve.shape[1] == 1 else matmul(self.solve, excess[:, None])
        return solved.reshape(width, width, -1)


def _inverse(matrix: AnyArray) -> AnyArray:
    """A generalized inverse of symmetric matrices (k, k, ...)."""
    root = inverse_root(matrix.reshape(*matrix.shape[:2], -1), _SINGULAR)[0]
    return matmul(root, transpose(root)).reshape(matrix.shape)


def _on_group_basis(basis: GroupBasis, covariance: BlockDiagonal, groups: float) -> GroupMoments:
    """The moments for Q'y in place of Z'y = R'Q'y, where X and the outer groupings leave `groups` of them free."""
    root = basis.root[..., None]
    weights, solve, noise = GroupMoments.of(matmul(transpose(root), root), covariance)
    return GroupMoments(
        matmul(weights, transpose(root)), solve * (basis.count / groups), noise * (groups / basis.count)
    )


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
        design, leak = nesting.design, nesting.leak()
        sequence = tuple(sorted(range(len(bases)), key=lambda index: bases[index].count))
        groups, rows = [nesting.free_groups(index) for index in range(len(bases))], len(design.source.rows)
        taken = sum(basis.rank * count / basis.count for basis, count in zip(bases, groups, strict=True))
        df = rows - taken - len(bases[sequence[0]].root)
        return cls(
            list(map(_on_group_basis, bases, [grouping.covariance for grouping in design.groupings], groups)),
            [(basis.transposed, basis.matrix) for basis in bases] if len(bases) > 1 or design.has_related else [],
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
