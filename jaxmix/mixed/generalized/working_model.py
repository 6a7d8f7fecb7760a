"""A generalized model's working linear model, from which its tests learn what few clusters cost."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxmix.inference.small_sample import Adjustment, adjust
from jaxmix.inference.working_model import Sums, Term, working_model
from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.mixed.covariance.correlated import Correlated
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.lanes import along_diagonal, identity, matmul, transpose
from jaxmix.numerics.packing import static, tree_of_arrays

MOST_DENSE_EFFECTS = 600

# Of the first grouping's effects with each pair of the dense ones. Past it, the first has over 500 effects.
_MOST_PRODUCTS = 2e8
# Past this ratio of a group's variance to its error, differences of the cross-products lose their digits.
_MOST_PRECISION = 1e6
_NO_VARIANCE = 1e-7
_STEP = 1e-5


@tree_of_arrays
class WorkingModel:
    """The groupings that are `kept`, of which the first has independent levels or is None.

    The others have so many levels that their variances are as good as known, and only add to each row's noise.
    """

    sums: Sums
    rows_per_level: AnyArray
    covariances: tuple[BlockDiagonal, ...] = static()
    kept: tuple[int | None, ...] = static()
    has_dispersion: bool = static()
    values_per_dataset: int = static()

    @classmethod
    def of(cls, design: MixedDesign, has_dispersion: bool) -> Self | None:
        """None if no grouping is kept."""
        groupings, rows = design.groupings, len(design.source.rows)
        kept = _affordable(design)
        if kept == [None]:
            return None
        chosen = [None if index is None else groupings[index] for index in kept]
        codes = [own.codes if own else np.zeros(rows, int) for own in chosen]
        related = [own.relatedness.root if own and own.relatedness else None for own in chosen]
        first, border = chosen[0], (len(design.names) + 1) + sum(own.size for own in chosen[1:] if own)
        values = (
            rows * design.covariance.size * (len(design.names) + 1) + ((first.size if first else 0) + border) * border
        )
        sizes = np.array([rows / own.count for own in groupings])
        covariances = tuple(own.covariance for own in groupings)
        return cls(Sums.of(codes, related), sizes, covariances, tuple(kept), has_dispersion, values)

    @np.errstate(all="ignore")
    def adjust(
        self, vcov: AnyArray, x: AnyArray, values: Sequence[AnyArray], factor: AnyArray, working: Sequence[AnyArray]
    ) -> Adjustment:
        """From X and each grouping's Z, (rows, columns, lanes), Λ, and each row's score and curvature at the modes."""
        xp, (scores, curvature), ends = namespace(factor), working, np.cumsum([own.size for own in self.covariances])
        roots = [
            factor[end - own.size : end, end - own.size : end] for own, end in zip(self.covariances, ends, strict=True)
        ]
        # Some families have rows of negative curvature. Their total is what tells a group's information.
        weights = xp.maximum(curvature, 0.0)
        weights = weights * xp.maximum(curvature.sum(0) / weights.sum(0), 0.1)
        noise = sum((root**2).sum((0, 1)) * self.rows_per_level[i] for i, root in enumerate(roots)) / _MOST_PRECISION
        for index in set(range(len(roots))).difference(self.kept):
            noise = noise + (matmul(values[index], roots[index]) ** 2).sum(1)
        is_exact = (weights * noise).mean(0) < 0.01
        least = _NO_VARIANCE * ((factor**2).sum((0, 1)) + 1 / weights.mean(0))

        def term(index: int | None) -> Term:
            if index is None:
                zero = 0 * factor[:1, :1, None]
                return Term(0 * x[:, :1], zero, zero[None][:0], zero)
            covariance, root = self.covariances[index], roots[index]
            variances, axes = covariance.spectrum_of_root(root)
            edge = matmul(axes * ((variances < least) & is_exact), transpose(axes))
            return Term(values[index], root[:, :, None], _tangents(covariance, root)[:, :, :, None], edge[:, :, None])

        found = working_model(self.sums, list(map(term, self.kept)), x, weights / (1 + weights * noise), scores)
        return adjust(vcov, found.with_scale() if self.has_dispersion else found)


def _affordable(design: MixedDesign) -> list[int | None]:
    """Leave out the groupings with the most effects until the dense part of the working model is small."""
    groupings = design.groupings
    left = sorted(range(len(groupings)), key=lambda index: -groupings[index].size)
    while True:
        first = next((index for index in left if not groupings[index].relatedness), None)
        others = [index for index in left if index != first]
        dense = sum(groupings[index].size for index in others)
        if dense > MOST_DENSE_EFFECTS:
            left.remove(others[0])
        elif first is not None and groupings[first].size * dense**2 > _MOST_PRODUCTS:
            left.remove(first)
        else:
            return [first, *others]


def _tangents(covariance: BlockDiagonal, root: AnyArray) -> AnyArray:
    """Changes that span a grouping's structure at its estimate, (parameters, k, k, lanes or 1)."""
    if covariance.is_linear:
        return covariance.patterns[..., None]
    xp, matrix, tangents = namespace(root), matmul(root, transpose(root)), []
    for block, span in covariance.placed:
        own = _of_correlated(block, matrix[span, span]) if isinstance(block, Correlated) else block.patterns[..., None]
        for tangent in own:
            blocks = [tangent + 0 * matrix[at, at] if at == span else 0 * matrix[at, at] for _, at in covariance.placed]
            tangents.append(along_diagonal(blocks))
    return xp.stack(tangents)


def _of_correlated(block: Correlated, matrix: AnyArray) -> list[AnyArray]:
    """Without any variance, the structure is taken to leave zero with equal ones."""
    deviations, rho = block.parameters(matrix)
    deviations = deviations + (deviations.max(0) == 0)
    deviations = deviations / deviations.max(0)
    in_rho = (block.matrix(deviations, rho + _STEP) - block.matrix(deviations, rho - _STEP)) / (2 * _STEP)
    rows = block.correlations(rho) * deviations
    in_each = [rows] if block.homogeneous else [rows * own[:, None] for own in identity(block.size)]
    return [*(own + transpose(own) for own in in_each), in_rho]
