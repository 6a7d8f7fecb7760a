"""The covariances of one grouping or of all, as one block-diagonal matrix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, groupby

import jax
import numpy as np

from jaxmix.mixed.covariance.structures import Chart, Covariance, Diagonal, Spectrum
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints, namespace
from jaxmix.numerics.lanes import along_diagonal
from jaxmix.numerics.random import generator


@jax.tree_util.register_static
@dataclass(frozen=True)
class BlockDiagonal(Covariance):
    """`blocks` follow each other along the diagonal, and their θ in one vector. `widths` are the groupings' sizes."""

    blocks: tuple[Covariance, ...]
    widths: tuple[int, ...]

    @cached_property
    def placed(self) -> list[tuple[Covariance, slice]]:
        """Each block with its rows in the matrix."""
        return _place(self.blocks)

    @cached_property
    def spans(self) -> list[slice]:
        """Each grouping's rows in the matrix."""
        return _spans(self.widths)

    @cached_property
    def pattern(self) -> Bools:
        return along_diagonal([block.pattern[..., None] for block, _ in self._merged])[..., 0] > 0

    @cached_property
    def entries(self) -> list[tuple[int, int]]:
        """The variances come first."""
        entries = [(span.start + i, span.start + j) for block, span in self.placed for i, j in block.entries]
        return sorted(entries, key=lambda entry: entry[0] != entry[1])

    @cached_property
    def directions(self) -> Ints:
        return np.concatenate([block.directions + span.start for block, span in self._merged])

    @cached_property
    def is_scale(self) -> Bools:
        return np.concatenate([block.is_scale for block, _ in self._merged])

    @cached_property
    def is_linear(self) -> bool:
        return all(block.is_linear for block in self.blocks)

    @cached_property
    def has_own_sd(self) -> Bools:
        """Which effects of a correlated structure have an sd each, (K, 1). Their covariances are linear in that sd."""
        return np.array(
            [not block.is_linear and block.may_rescale for block in self.blocks for _ in range(block.size)], bool
        )[:, None]

    @cached_property
    def members(self) -> Floats:
        """One where a direction has a parameter: (K, parameters, 1)."""
        return (np.arange(self.size)[:, None] == self.directions)[:, :, None].astype(float)

    @cached_property
    def correlated(self) -> list[slice]:
        """The spans of the blocks whose axes can turn."""
        return [span for block, span in self._merged if not block.is_scale.all()]

    @cached_property
    def _merged(self) -> list[tuple[Covariance, slice]]:
        """`placed` with adjacent single effects in one block, which takes fewer operations."""
        blocks: list[Covariance] = []
        for is_single, run in groupby(self.blocks, lambda block: block.size == 1):
            adjacent = list(run)
            blocks += [Diagonal(len(adjacent))] if is_single else adjacent
        return _place(blocks or [Diagonal(0)])

    @cached_property
    def _parameters(self) -> list[tuple[Covariance, slice]]:
        blocks = [block for block, _ in self._merged]
        return list(zip(blocks, _spans(len(block.directions) for block in blocks), strict=True))

    def by_grouping(self, matrix: AnyArray) -> list[AnyArray]:
        return [matrix[span, span] for span in self.spans]

    def root(self, theta: AnyArray) -> AnyArray:
        return along_diagonal([block.root(theta[own]) for block, own in self._parameters])

    def spectrum(self, covariance: AnyArray) -> Spectrum:
        return Spectrum(*self._joined([block.spectrum(covariance[span, span]) for block, span in self._merged]))

    def spectrum_of_root(self, root: AnyArray) -> Spectrum:
        return Spectrum(*self._joined([block.spectrum_of_root(root[span, span]) for block, span in self._merged]))

    def tangents(self, covariance: Floats) -> Floats:
        tangents = np.zeros((len(self.directions), self.size, self.size))
        for (block, span), (_, own) in zip(self._merged, self._parameters, strict=True):
            tangents[own, span, span] = block.tangents(covariance[span, span])
        return tangents

    def typical(self) -> Floats:
        """A covariance of this structure that lies on no boundary and has no further structure by chance."""
        random = generator(0)
        matrix = np.diag(random.uniform(1, 2, self.size)) + random.uniform(0.1, 0.5, self.pattern.shape) / self.size
        for block, span in self.placed:
            matrix[span, span] += 0.0 if block.is_linear else 1.0
        return self.nearest(np.maximum(matrix, matrix.T))

    def chart(self, spectrum: Spectrum, error: AnyArray, groups: AnyArray, least: AnyArray) -> Chart:
        variances, axes = spectrum
        charts = [
            block.chart(Spectrum(variances[at], axes[at, at]), error[at], groups[at], least)
            for block, at in self._merged
        ]
        if len(charts) == 1:
            return charts[0]
        bases, *vectors = zip(*charts, strict=True)
        return Chart(along_diagonal(bases), *map(namespace(axes).concatenate, vectors))

    def on_boundary(self, theta: AnyArray) -> AnyArray:
        return namespace(theta).concatenate([block.on_boundary(theta[own]) for block, own in self._parameters])

    def _joined(self, parts: Sequence[tuple[AnyArray, AnyArray]]) -> tuple[AnyArray, AnyArray]:
        """Join a vector and a matrix of each block."""
        if len(parts) == 1:
            return parts[0]
        vectors, matrices = zip(*parts, strict=True)
        return namespace(*vectors).concatenate(vectors), along_diagonal(matrices)


@cache
def block_diagonal(*groupings: tuple[Covariance, ...]) -> BlockDiagonal:
    """Join the blocks of some groupings. Equal designs share the result, with all that it has computed."""
    widths = tuple(sum(block.size for block in blocks) for blocks in groupings)
    return BlockDiagonal(sum(widths), sum(groupings, ()), widths)


def _place(blocks: Sequence[Covariance]) -> list[tuple[Covariance, slice]]:
    return list(zip(blocks, _spans(block.size for block in blocks), strict=True))


def _spans(sizes: Iterable[int]) -> list[slice]:
    ends = [0, *accumulate(sizes)]
    return list(map(slice, ends, ends[1:]))
