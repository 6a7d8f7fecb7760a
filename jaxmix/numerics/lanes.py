"""Linear algebra on many matrices at once, stored with the matrix axes first: (rows, columns, ...).

The trailing axes, the lanes, are the ones that a CPU's vector units run along. For small matrices that is several
times faster than the leading batch axis of `vmap`. Batched LAPACK calls can deadlock XLA's CPU thread pool, so
small matrices are factored in plain `jnp`, and large ones go to LAPACK one at a time.
"""

from collections.abc import Sequence
from functools import cache, partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.batching import on_accelerator
from jaxmix.numerics.control import unfused
from jaxmix.numerics.precision import broadcasting

LARGEST_SMALL = 24
LARGEST_UNROLLED = 4
_LARGEST_THIN = 128
_LARGEST_THIN_RESULT = 300
_SLICES = 8
_LARGEST_UNSPLIT = 400

_solve = partial(jax.lax.linalg.triangular_solve, lower=True)


class Swept(NamedTuple):
    """What eliminating A from the symmetric matrix [[A, B], [B', D]] gives. NaN where A is not positive definite."""

    inverse: Array
    """A⁻¹"""
    solution: Array
    """A⁻¹B"""
    schur: Array
    """D − B'A⁻¹B"""
    logdet: Array
    """log det A"""


def across(constant: np.ndarray, like: Array) -> np.ndarray:
    """Give a constant trailing axes of length one, so that it broadcasts over the lanes of `like`."""
    return constant.reshape(constant.shape + (1,) * (like.ndim - constant.ndim))


def transpose(matrix: AnyArray) -> AnyArray:
    return matrix.swapaxes(0, 1)


@cache
def identity(size: int) -> np.ndarray:
    """(size, size, 1)"""
    return np.eye(size)[:, :, None]


def diagonal(matrix: AnyArray) -> AnyArray:
    """(k, k, ...) to (k, ...)."""
    return matrix.reshape(len(matrix) ** 2, *matrix.shape[2:])[:: len(matrix) + 1]


def along_diagonal(matrices: Sequence[AnyArray]) -> AnyArray:
    """The block-diagonal matrix of square ones, (k, k, lanes)."""
    if len(matrices) <= 1:
        return matrices[0] if matrices else np.zeros((0, 0, 1))
    xp, size, before, rows = namespace(*matrices), sum(map(len, matrices)), 0, []
    for matrix in matrices:
        left, right = (xp.zeros((len(matrix), n, matrix.shape[2])) for n in (before, size - before - len(matrix)))
        rows.append(xp.concatenate([left, matrix, right], axis=1))
        before += len(matrix)
    return xp.concatenate(rows)


def sum_squares(columns: AnyArray) -> AnyArray:
    """(n, lanes) to (lanes,)."""
    if namespace(columns) is not np:
        return jnp.sum(columns * columns, axis=0)
    return np.vecdot(columns.T, columns.T) if columns.shape[1] == 1 else np.einsum("ij,ij->j", columns, columns)


def extended(block: Array, last: Array) -> Array:
    """Give a symmetric matrix a last row and column."""
    return jnp.concatenate([jnp.concatenate([block, last[:-1, None]], axis=1), last[None]])


def matmul(left: AnyArray, right: AnyArray) -> AnyArray:
    """Multiply (i, k, ...) by (k, j, ...). Thin products are summed elementwise, which XLA fuses and vectorizes."""
    if namespace(left, right) is np:
        return np.einsum("ik...,kj...->ij...", left, right)
    sizes = (len(left), *right.shape[:2])
    if sizes[1] <= LARGEST_UNROLLED or (min(sizes) <= LARGEST_UNROLLED and max(sizes) <= _LARGEST_THIN):
        return jnp.sum(left[:, :, None] * right[None], axis=1)
    return jnp.einsum("ik...,kj...->ij...", left, right)


def unrolled_matmul(left: Array, right: Array) -> Array:
    """`matmul` with its sum written out, which is always vectorized. Its derivative by autodiff is not."""
    return reduce(add, (left[:, k, None] * right[k] for k in range(len(right))))


def sum_products(left: AnyArray, right: AnyArray) -> AnyArray:
    """left right' for thin matrices (i, n, lanes) and (j, n, lanes), where n may be large.

    XLA stores all the terms of a long sum before it adds them. Adding a few slices first leaves it an eighth of those.
    A sum that it fuses with its terms is not vectorized.
    """
    if namespace(left, right) is np or len(left) * len(right) > _LARGEST_THIN_RESULT:
        return matmul(left, transpose(right))
    length = left.shape[1]
    width = 1 if length < 2 * _SLICES else length // _SLICES
    slices = [slice(first, first + width) for first in range(0, length - width + 1, width)]
    total = reduce(add, (left[:, None, own] * right[:, own] for own in slices))
    total = total[:, :, 0] if width == 1 else unfused(total).sum(2)
    rest = slice(slices[-1].stop, None)
    return total + unrolled_matmul(left[:, rest], transpose(right[:, rest])) if length % width else total


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def sweep(matrix: Array, count: int) -> Swept:
    """Eliminate the first `count` rows and columns of a symmetric matrix of shape (n, n, ...)."""
    if count <= LARGEST_SMALL:
        return _sweep_small(matrix, count)
    function = partial(_sweep_large, count=count)
    mapped = function if on_accelerator() else sequential_vmap(lambda single: function(single))
    if matrix.size == len(matrix) ** 2:
        swept = mapped(matrix.reshape(matrix.shape[:2]))
        return Swept(*(part.reshape(part.shape + matrix.shape[2:]) for part in swept))
    for _ in matrix.shape[2:]:
        mapped = jax.vmap(mapped, in_axes=-1, out_axes=-1)
    return mapped(matrix)


@sweep.defjvp
@broadcasting
def _sweep_jvp(count: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Swept, Swept]:
    """Each part has its own rule, so the gradient of `schur` and `logdet` needs no product of matrices of A's size.

    With E = [−A⁻¹B; I]: d schur = E' dM E, d solution = A⁻¹ (dM E)₁, d inverse = −A⁻¹ dA A⁻¹, d logdet = tr(A⁻¹ dA).
    """
    swept, change = sweep(primals[0], count), tangents[0]
    rest = len(change) - count
    ones = jnp.broadcast_to(across(np.eye(rest), change), swept.schur.shape)
    reduction = jnp.concatenate([-swept.solution, ones])
    reduced, corner = matmul(change, reduction), change[:count, :count]
    return swept, Swept(
        inverse=-matmul(swept.inverse, matmul(corner, swept.inverse)),
        solution=matmul(swept.inverse, reduced[:count]),
        schur=matmul(transpose(reduction), reduced),
        logdet=jnp.sum(swept.inverse * corner, axis=(0, 1)),
    )


def _sweep_small(matrix: Array, count: int) -> Swept:
    """Gauss-Jordan elimination, which leaves [[−A⁻¹, A⁻¹B], [B'A⁻¹, D − B'A⁻¹B]]."""
    index = across(np.arange(len(matrix)), matrix[0])

    def pivot_row(j: int | Array, swept: Array) -> tuple[Array, Array, Array]:
        row = jax.lax.dynamic_index_in_dim(swept, j, keepdims=False)
        pivot = jax.lax.dynamic_index_in_dim(row, j, keepdims=False)
        row = jnp.where(index == j, -1.0, row)
        return row, row * (1 / pivot), jnp.where(pivot > 0, pivot, jnp.nan)

    def update(j: int | Array, swept: Array, row: Array, scaled: Array) -> Array:
        here = index == j
        return jnp.where(here[:, None] | here[None], 0.0, swept) - row[:, None] * scaled[None]

    def step(j: Array, state: tuple[Array, Array, tuple[Array, Array, Array]]) -> tuple[Array, Array, Any]:
        # The pivot row is carried from the turn before, so that the matrix can be updated in place.
        swept, logdet, (row, scaled, pivot) = state
        swept = update(j, swept, row, scaled)
        return swept, logdet + jnp.log(pivot), pivot_row(j + 1, swept)

    if count > LARGEST_UNROLLED:
        start = (matrix, jnp.zeros(matrix.shape[2:], matrix.dtype), pivot_row(0, matrix))
        swept, logdet, _ = jax.lax.fori_loop(0, count, step, start)
    else:
        # A logarithm costs more than a step, and so short a product cannot overflow.
        swept, determinant = matrix, jnp.ones(matrix.shape[2:], matrix.dtype)
        for j in range(count):
            row, scaled, pivot = pivot_row(j, swept)
            swept, determinant = update(j, swept, row, scaled), determinant * pivot
        logdet = jnp.log(determinant)
    return Swept(-swept[:count, :count], swept[:count, count:], swept[count:, count:], logdet)


def _sweep_large(matrix: Array, count: int) -> Swept:
    factor = jax.lax.linalg.cholesky(matrix[:count, :count], symmetrize_input=False)
    half = _solve(factor, matrix[:count, count:], left_side=True)
    return Swept(
        inverse=_inverse_from_factor(factor),
        solution=_solve(factor, half, left_side=True, transpose_a=True),
        schur=matrix[count:, count:] - half.T @ half,
        logdet=2 * jnp.sum(jnp.log(jnp.diagonal(factor))),
    )


def _inverse_from_factor(factor: Array) -> Array:
    """(LL')⁻¹ by halves, which skips most of the zeros in L and so takes a third of the arithmetic."""
    if len(factor) <= _LARGEST_UNSPLIT:
        inverse_factor = _solve(factor, jnp.eye(len(factor), dtype=factor.dtype), left_side=True)
        return inverse_factor.T @ inverse_factor
    split = len(factor) // 2
    regression = _solve(factor[:split, :split], factor[split:, :split])
    last = _inverse_from_factor(factor[split:, split:])
    side = -last @ regression
    return jnp.block([[_inverse_from_factor(factor[:split, :split]) - regression.T @ side, side.T], [side, last]])
