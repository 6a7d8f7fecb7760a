"""A moment estimate of the covariances in any design, from which the optimizer starts."""

import numpy as np

from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.solvers.group_basis import GroupBasis, sum_squares
from jaxmix.mixed.solvers.route import Responses
from jaxmix.numerics.arrays import Floats

_PRIOR_VARIANCE = 0.5


class GroupMoments:
    """Solves Σ_g u_g u_g' = Σ_g (D_g Σ D_g + σ² N_g) for one grouping's Σ, where u_g = B_g Q_g'y.

    B_g = R'(I + RΣ₀R')⁻¹ weighs the groups as a variance of Σ₀ would, D_g = B_g R and N_g = B_g B_g'.
    """

    def __init__(self, basis: GroupBasis, blocks: tuple[int, ...], groups: float) -> None:
        root, width = basis.root, len(basis.root)
        total = np.eye(width)[:, :, None] + _PRIOR_VARIANCE * np.einsum("ikg,jkg->ijg", root, root)
        self._weigh = np.ascontiguousarray(_solve_each(total, root).swapaxes(0, 1))
        gain = np.einsum("ikg,kjg->ijg", self._weigh, root).reshape(width**2, -1)
        operator = (gain @ gain.T).reshape(4 * [width]).transpose(0, 2, 1, 3).reshape(width**2, -1)
        block = np.repeat(np.arange(len(blocks)), blocks)
        free = (block[:, None] == block).ravel()
        self._solve = np.linalg.pinv(operator * free * free[:, None], hermitian=True, rtol=1e-8)
        self._noise = self._solve @ np.einsum("aig,big->ab", self._weigh, self._weigh).reshape(-1, 1)
        self._solve *= basis.count / groups

    def covariance(self, between: Floats, error: Floats) -> Floats:
        """Σ / σ², of shape (k, k, datasets), from Q'y of shape (k × groups, datasets) and σ²."""
        width = len(self._weigh)
        weighed = np.einsum("abg,bgd->agd", self._weigh, between.reshape(width, -1, between.shape[1]))
        products = np.einsum("agd,bgd->abd", weighed, weighed).reshape(width**2, -1)
        return (self._solve.dot(products) / error - self._noise).reshape(width, width, -1)


def _solve_each(matrix: Floats, right: Floats) -> Floats:
    """Solve positive definite systems of shape (k, k, groups). LAPACK would take a call for each."""
    joined = np.concatenate([matrix, right], axis=1)
    for pivot in range(len(matrix)):
        rest = joined[:, pivot + 1 :]
        row = rest[pivot] / joined[pivot, pivot]
        rest -= joined[:, pivot, None] * row
        rest[pivot] = row
    return joined[:, len(matrix) :]


class Moments:
    """Sweeps the groupings out of the residuals, fewest effects first, and estimates each from what it takes."""

    def __init__(self, nesting: Nesting, bases: list[GroupBasis]) -> None:
        self._bases, self._spans, self._leak = bases, nesting.design.spans, nesting.information.leak
        self._sequence = sorted(range(len(bases)), key=lambda index: bases[index].count)
        groups = [nesting.free_groups(index) for index in range(len(bases))]
        self._groupings = [
            GroupMoments(basis, grouping.blocks, count)
            for basis, grouping, count in zip(bases, nesting.design.groupings, groups, strict=True)
        ]
        rows = len(nesting.design.source.rows)
        self._df = rows - sum(basis.rank * count / basis.count for basis, count in zip(bases, groups, strict=True))
        self._df -= len(bases[self._sequence[0]].root)
        self._rows = rows

    def guess(self, responses: Responses, leading: Floats, within: Floats) -> Floats:
        """Return the covariances over σ², (K, K, datasets).

        The leading grouping's Q'y and within sum of squares are all that a design with one grouping needs. With
        more groupings, `responses` holds true residuals.
        """
        between, rows = {0: leading}, responses.rows
        if len(self._bases) > 1:
            *first, last = self._sequence
            for index in first:
                between[index], rows = self._bases[index].split(rows)
            between[last] = self._bases[last].transposed @ rows
            swept = responses.squares - sum(sum_squares(part) for part in between.values())
            within = np.where(swept > 1e-9 * responses.squares, swept, within)
        error = within / self._df if self._df >= 1 else (within + 0.3 * sum_squares(leading)) / self._rows
        if len(self._bases) == 1:
            return self._groupings[0].covariance(leading, error)
        size = self._spans[-1].stop
        guess = np.zeros((size, size, len(within)))
        for index in reversed(self._sequence):
            span = self._spans[index]
            own = self._groupings[index].covariance(between[index], error)
            if np.count_nonzero(self._leak[span]):
                leaked = np.maximum(self._leak[span.start] @ np.diagonal(guess).T, 0.0)
                own -= np.eye(span.stop - span.start)[:, :, None] * leaked
            guess[span, span] = own
        return guess
