"""The parameters of the random effects' covariances.

The covariances of all groupings form one block-diagonal K × K matrix ΛΛ', with Λ = basis × T. The optimizer moves
the lower triangles of T's blocks without bounds, so a variance of zero is an ordinary minimum. The basis is chosen
for each dataset from a guess at the answer, and makes the problem nearly spherical whatever the variances' sizes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.eigen import descending_eigh
from jaxmix.numerics.lanes import matmul


@jax.tree_util.register_static
@dataclass(frozen=True)
class Pattern:
    """The sizes of the correlated blocks of each grouping."""

    blocks: tuple[tuple[int, ...], ...]

    @cached_property
    def spans(self) -> list[slice]:
        """Where each block stands in the K × K matrix."""
        return _spans([size for sizes in self.blocks for size in sizes])

    @cached_property
    def correlated(self) -> list[slice]:
        return [span for span in self.spans if span.stop - span.start > 1]

    @cached_property
    def entries(self) -> tuple[Ints, Ints]:
        """The row and the column of T that each parameter fills."""
        pairs = [(i, j) for span in self.spans for j in range(span.start, span.stop) for i in range(j, span.stop)]
        rows, columns = np.array(pairs).T
        return rows, columns

    @cached_property
    def on_diagonal(self) -> Bools:
        return self.entries[0] == self.entries[1]

    @cached_property
    def identity(self) -> Floats:
        return np.eye(self.spans[-1].stop)

    @cached_property
    def _places(self) -> Ints:
        return np.ravel_multi_index(self.entries, self.identity.shape)

    def factors(self, basis: Array, x: Array) -> list[Array]:
        """Return each grouping's Λ from a basis of shape (K, K, lanes) and parameters of shape (n, lanes)."""
        filled = {(int(i), int(j)): x[index] for index, (i, j) in enumerate(zip(*self.entries, strict=True))}
        zero, factors = jnp.zeros_like(x[0]), []
        for span in _spans([sum(sizes) for sizes in self.blocks]):
            effects = range(span.start, span.stop)
            triangle = jnp.stack([filled.get((i, j), zero) for i in effects for j in effects])
            factors.append(matmul(basis[span, span], triangle.reshape(len(effects), len(effects), -1)))
        return factors

    def triangle(self, x: Floats) -> Floats:
        """Return T, of shape (datasets, K, K), from parameters of shape (datasets, n or more)."""
        triangle = np.zeros((len(x), self.identity.size))
        triangle[:, self._places] = x[:, : len(self._places)]
        return triangle.reshape(len(x), *self.identity.shape)

    def diagonal(self, values: Floats) -> Floats:
        """Diagonal matrices, (datasets, n, n), from one value for each parameter."""
        return values[:, None] * self._parameter_identity

    @cached_property
    def _parameter_identity(self) -> Floats:
        return np.eye(len(self._places))

    def principal_axes(self, covariance: Floats) -> tuple[Floats, Floats]:
        """Return each block's eigenvalues, largest first, (datasets, K), and its eigenvectors, (datasets, K, K)."""
        variances, axes = covariance.diagonal(0, 1, 2).copy(), self.identity[None].repeat(len(covariance), 0)
        for span in self.correlated:
            variances[:, span], axes[:, span, span] = descending_eigh(covariance[:, span, span])
        return variances, axes

    def drop_below(self, factor: Floats, least: Floats) -> Floats:
        """Zero the principal variances below `least`, (datasets, K), in place in square roots, (datasets, K, K).

        Return the variances that were dropped, with NaN for those that were kept.
        """
        variances = (factor * factor).sum(2)
        zero = variances < least
        factor[zero] = 0.0
        dropped = np.where(zero, variances, np.nan)
        for span in self.correlated:
            block, size = factor[:, span, span], span.stop - span.start
            others = variances[:, span].sum(1) ** (size - 1)
            suspects = np.flatnonzero(np.linalg.det(block) ** 2 <= least[:, span.start] * others)
            if len(suspects):
                axes, deviations, _ = np.linalg.svd(block[suspects])
                lost = deviations**2 < least[suspects, span]
                block[suspects] = axes * np.where(lost, 0.0, deviations)[:, None]
                dropped[suspects, span] = np.fmax(dropped[suspects, span], np.where(lost, deviations**2, np.nan))
        return dropped


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


class Coordinates(NamedTuple):
    """A basis, the point x that stands for the guess, and the inverse of the expected curvature along each of x.

    `noise_share` is the part of each basis vector's variance that is error, (datasets, K).
    """

    basis: Floats
    x: Floats
    inverse_curvature: Floats
    noise_share: Floats


@dataclass(frozen=True)
class Information:
    """Roughly what a design tells about each of the K variances, which is equal within a block.

    Each is seen through `groups` independent estimates, with an error variance of `noise` + `leak` @ variances,
    where the leak comes from groupings nested in its own and from independent effects on nearly the same column.
    `imbalance` is how many times more the best of them tells than a typical one. `inflation` is how many times
    more noise there is in telling a grouping's effects apart within its groups, as with a slope in calendar years.
    """

    pattern: Pattern
    groups: Floats
    noise: Floats
    leak: Floats
    imbalance: Floats
    inflation: Floats

    def error_variance(self, variances: Floats) -> Floats:
        """One value for each of `variances`, or for each effect where they make no difference."""
        return self.noise + np.maximum(variances, 0.0) @ self.leak.T if self._leaks else self.noise

    @cached_property
    def _leaks(self) -> bool:
        return bool(self.leak.any())

    @cached_property
    def _curvatures(self) -> tuple[Floats, Floats]:
        """The expected curvature along each parameter where its variance dwarfs its error, and the least to assume.

        The expected curvature vanishes at a zero variance. There the observed one is of the order of √groups.
        """
        groups, weight = self.groups[self.pattern.entries[1]], 2 + 2 * self.pattern.on_diagonal
        return weight * groups, weight * np.sqrt(groups) / 2

    def negligible(self, variances: Floats, tolerance: float) -> Floats:
        """The variances below which the deviance differs by less than `tolerance` from that at zero."""
        least = self.error_variance(variances) * np.sqrt(2 * tolerance / self.groups)
        return np.broadcast_to(least, variances.shape)

    def coordinates(self, variances: Floats, axes: Floats, least: float) -> Coordinates:
        """Choose coordinates around a covariance, raising its variances to `least` times their error variance."""
        noise = self.error_variance(variances)
        variances = np.maximum(variances, least * noise)
        total = variances + noise
        signal, (greatest, smallest) = (variances / total).take(self.pattern.entries[1], 1), self._curvatures
        x = np.sqrt(signal) * self.pattern.on_diagonal
        curvature = np.maximum(greatest * signal, smallest)
        return Coordinates(axes * np.sqrt(total)[:, None], x, np.reciprocal(curvature), noise / total)

    def distance_from_zero(self, variances: Floats) -> Floats:
        """About how much the deviance would rise if each variance were zero."""
        ratio = variances / self.error_variance(variances)
        return self.groups * (ratio - np.log1p(ratio))
