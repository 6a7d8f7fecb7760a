"""The covariances of all the groupings as one block-diagonal K × K matrix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, groupby

import jax
import numpy as np

from jaxmix.mixed.covariance.structures import Covariance, Diagonal, Spectrum, Unstructured
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints, namespace
from jaxmix.numerics.lanes import along_diagonal


@jax.tree_util.register_static
@dataclass(frozen=True)
class BlockDiagonal(Covariance):
    """`blocks` follow each other along the diagonal, and their θ in one vector. `widths` are the groupings' sizes."""

    blocks: tuple[Covariance, ...]
    widths: tuple[int, ...]

    @cached_property
    def spans(self) -> list[slice]:
        """Where each block stands in the matrix."""
        return _spans(block.size for block in self.blocks)

    @cached_property
    def directions(self) -> Ints:
        return np.concatenate([block.directions + span.start for block, span in self._placed])

    @cached_property
    def is_scale(self) -> Bools:
        return np.concatenate([block.is_scale for block in self.blocks])

    @cached_property
    def members(self) -> Floats:
        """One where a direction has a parameter: (K, parameters, 1)."""
        return (np.arange(self.size)[:, None] == self.directions)[:, :, None].astype(float)

    @cached_property
    def correlated(self) -> list[slice]:
        """The spans of the blocks whose axes can turn."""
        return [span for block, span in self._placed if not block.is_scale.all()]

    @cached_property
    def _placed(self) -> list[tuple[Covariance, slice]]:
        return list(zip(self.blocks, self.spans, strict=True))

    @cached_property
    def _parameters(self) -> list[slice]:
        return _spans(len(block.directions) for block in self.blocks)

    def by_grouping(self, matrix: AnyArray) -> list[AnyArray]:
        return [matrix[span, span] for span in _spans(self.widths)]

    def root(self, theta: AnyArray) -> AnyArray:
        return along_diagonal(
            [block.root(theta[own]) for block, own in zip(self.blocks, self._parameters, strict=True)]
        )

    def spectrum(self, covariance: AnyArray) -> Spectrum:
        return Spectrum(*self._joined([block.spectrum(covariance[span, span]) for block, span in self._placed]))

    def spectrum_of_root(self, root: AnyArray) -> Spectrum:
        return Spectrum(*self._joined([block.spectrum_of_root(root[span, span]) for block, span in self._placed]))

    def start(self, spectrum: Spectrum, error: AnyArray) -> tuple[AnyArray, AnyArray]:
        variances, axes = spectrum
        starts = [block.start(Spectrum(variances[at], axes[at, at]), error[at])[::-1] for block, at in self._placed]
        return self._joined(starts)[::-1]

    def _joined(self, parts: Sequence[tuple[AnyArray, AnyArray]]) -> tuple[AnyArray, AnyArray]:
        """Join a vector and a matrix of each block."""
        if len(parts) == 1:
            return parts[0]
        vectors, matrices = zip(*parts, strict=True)
        return namespace(*vectors).concatenate(vectors), along_diagonal(matrices)


@cache
def block_diagonal(sizes: tuple[tuple[int, ...], ...]) -> BlockDiagonal:
    """The covariance of groupings with correlated blocks of these sizes. Adjacent single effects share a block."""
    blocks: list[Covariance] = []
    for size, run in groupby(size for own in sizes for size in own):
        count = len(list(run))
        blocks += [Diagonal(count)] if size == 1 else [Unstructured(size)] * count
    return BlockDiagonal(sum(map(sum, sizes)), tuple(blocks), tuple(map(sum, sizes)))


def _spans(sizes: Iterable[int]) -> list[slice]:
    ends = [0, *accumulate(sizes)]
    return list(map(slice, ends, ends[1:]))
