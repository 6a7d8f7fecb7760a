"""Decompositions of many small symmetric matrices, with the lanes last, in NumPy or in compiled code."""

__lazy_modules__ = ["jax", "jaxmix.numerics.control", "jaxmix.numerics.lanes"]

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.batching import on_accelerator
from jaxmix.numerics.control import repeat, unfused
from jaxmix.numerics.lanes import diagonal, identity, matmul, transpose, unrolled_matmul

_FEW = 16
_LARGEST_JACOBI, _SWEEPS = 4, 5
_TINY = 1e-300


def principal_axes(matrix: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The eigenvalues of symmetric matrices (k, k, lanes), largest first, and their eigenvectors as columns."""
    if _by_rotation(matrix):
        return _rotated(matrix[0, 0], matrix[1, 0], matrix[1, 1])
    values, vectors = _each(namespace(matrix).linalg.eigh, matrix)
    return values[::-1], vectors[:, ::-1]


def principal_axes_of_root(root: AnyArray) -> tuple[AnyArray, AnyArray]:
    """`principal_axes` of root root'. A small eigenvalue keeps the digits that forming that product would lose."""
    xp = namespace(root)
    if not _by_rotation(root):
        vectors, deviations = _each(lambda matrix: xp.linalg.svd(matrix)[:2], root)
        return deviations * deviations, vectors
    (a, b), (c, d) = root
    (large, _), vectors = _rotated(a * a + b * b, a * c + b * d, c * c + d * d)
    return xp.array([large, (a * d - b * c) ** 2 / xp.maximum(large, _TINY)]), vectors


def symmetric_root(matrix: AnyArray, least: float) -> AnyArray:
    """Of symmetric matrices (k, k, lanes), once their eigenvalues are raised to `least`."""
    xp = namespace(matrix)
    values, axes = _by_jacobi(matrix) if xp is not np and 2 < len(matrix) <= _LARGEST_JACOBI else principal_axes(matrix)
    return matmul(axes * xp.sqrt(xp.maximum(values, least)), transpose(axes))


def _by_jacobi(matrix: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Eigenvalues and eigenvectors in no order, by rotations that run along the lanes."""
    xp, size = namespace(matrix), len(matrix)
    planes = xp.asarray(np.eye(size)[np.transpose(np.triu_indices(size, 1))][..., None])

    def rotate(index: AnyArray, state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        (rest, axes), (one, other) = state, planes[index % len(planes)]
        across, along = one[:, None] * other, one[:, None] * one - other[:, None] * other
        off, gap = (rest * across).sum((0, 1)), -(rest * along).sum((0, 1)) / 2
        tangent = off / xp.copysign(abs(gap) + xp.sqrt(gap * gap + off * off + _TINY), gap)
        cos = 1 / xp.sqrt(1 + tangent * tangent)
        turn = unfused(identity(size) + (cos - 1) * abs(along) + cos * tangent * (across - transpose(across)))
        return unrolled_matmul(transpose(turn), unrolled_matmul(rest, turn)), unrolled_matmul(axes, turn)

    rest, axes = repeat(_SWEEPS * len(planes), rotate, (matrix, identity(size) + xp.zeros(matrix.shape)))
    return diagonal(rest), axes


def _by_rotation(matrix: AnyArray) -> bool:
    return len(matrix) == 2 and (matrix.shape[2] >= _FEW or namespace(matrix) is not np)


def _rotated(a: AnyArray, b: AnyArray, d: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Diagonalize [[a, b], [b, d]] by one rotation, in a fraction of the time of a call of LAPACK for each."""
    xp, half = namespace(a), (a - d) / 2
    radius = xp.sqrt(half * half + b * b)
    longer = radius + abs(half) + _TINY**0.5
    leaning = xp.where(half > 0, xp.array([longer, b]), xp.array([b, longer]))
    cos, sin = leaning / xp.sqrt(longer * longer + b * b)
    return xp.array([a - half + radius, a - half - radius]), xp.array([[cos, -sin], [sin, cos]])


def _each(decompose: Callable[[AnyArray], Any], matrix: AnyArray) -> list[AnyArray]:
    """LAPACK on every lane, which NumPy refuses for NaN. In compiled code a CPU goes one by one, lest it deadlock."""
    xp = namespace(matrix)
    stack = xp.where(xp.isfinite(matrix), matrix, 0.0).transpose(2, 0, 1)
    parts = decompose(stack) if xp is np or on_accelerator() else jax.lax.map(decompose, stack)
    return [part.T if part.ndim == 2 else part.transpose(1, 2, 0) for part in parts]


def inverse_root(matrix: AnyArray, flat: float) -> tuple[AnyArray, AnyArray]:
    """Return an upper triangular R with RR' the inverse of symmetric matrices (n, n, lanes), and their pivots.

    A column whose pivot is below `flat` times its diagonal entry depends on the earlier ones, and is zero in R.
    """
    xp, index = namespace(matrix), np.arange(len(matrix))[:, None]
    least = flat * abs(diagonal(matrix))

    def eliminate(j: AnyArray, state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        rest, root = state
        row = rest[j]
        share = xp.where(index > j, row, 0.0) / xp.where(row[j] > least[j], row[j], np.inf)
        return rest - share[:, None] * row, root - root[:, j, None] * share

    rest, root = repeat(len(matrix) - 1, eliminate, (matrix, identity(len(matrix)) + xp.zeros(matrix.shape)))
    pivots = diagonal(rest)
    return root / xp.sqrt(xp.where(pivots > least, pivots, np.inf)), pivots
