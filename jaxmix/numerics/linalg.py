"""Linear algebra of symmetric positive definite matrices with leading batch axes, safe and fast under `vmap`.

It gives NaN where a matrix is not positive definite. The factorizations are those of `lanes`, which says why they
avoid batched LAPACK.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics import lanes
from jaxmix.numerics.lanes import LARGEST_UNROLLED
from jaxmix.numerics.precision import broadcasting


def transpose(matrix: Array) -> Array:
    """Swap the last two axes."""
    return jnp.swapaxes(matrix, -1, -2)


def matmul(left: Array, right: Array) -> Array:
    """Multiply matrices. A short inner dimension is summed elementwise, which XLA fuses with its neighbours."""
    if not 0 < left.shape[-1] <= LARGEST_UNROLLED:
        return left @ right
    terms = [left[..., :, j : j + 1] * right[..., j : j + 1, :] for j in range(left.shape[-1])]
    return sum(terms[1:], terms[0])


def sweep(matrix: Array, count: int) -> tuple[Array, Array]:
    """Sweep the first `count` pivots: [[A, B], [B', D]] gives [[−A⁻¹, A⁻¹B], [B'A⁻¹, D − B'A⁻¹B]] and log det A."""
    *parts, logdet = lanes.sweep(jnp.moveaxis(matrix, (-2, -1), (0, 1)), count)
    inverse, solution, schur = (jnp.moveaxis(part, (0, 1), (-2, -1)) for part in parts)
    return jnp.block([[-inverse, solution], [transpose(solution), schur]]), logdet


def inverse_and_logdet(matrix: Array) -> tuple[Array, Array]:
    """Return A⁻¹ and log det A."""
    swept = lanes.sweep(jnp.moveaxis(matrix, (-2, -1), (0, 1)), matrix.shape[-1])
    inverse = jnp.where(jnp.isnan(swept.logdet), jnp.nan, swept.inverse)
    return jnp.moveaxis(inverse, (0, 1), (-2, -1)), swept.logdet


def solve(matrix: Array, vector: Array) -> Array:
    """Return A⁻¹b, for A of shape (..., n, n) and b of shape (..., n)."""
    return jnp.sum(inverse_and_logdet(matrix)[0] * vector[..., None, :], axis=-1)


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    """Return the lower triangular L with L L' = matrix, for small matrices."""
    size = matrix.shape[-1]
    index = np.arange(size)

    def step(j: int | Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, factor = state
        column = jnp.where(index >= j, rest[..., j, :] / jnp.sqrt(rest[..., j, j, None]), 0.0)[..., None]
        return rest - column * transpose(column), jnp.where(index == j, column, factor)

    state = (matrix, jnp.zeros_like(matrix))
    if size > LARGEST_UNROLLED:
        return jax.lax.fori_loop(0, size, step, state)[1]
    for j in range(size):
        state = step(j, state)
    return state[1]


@cholesky.defjvp
@broadcasting
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dL = L Φ(L⁻¹ dA L⁻ᵀ), where Φ keeps the lower triangle and halves the diagonal."""
    factor = cholesky(primals[0])
    size = factor.shape[-1]
    inverse_factor = matmul(transpose(factor), inverse_and_logdet(primals[0])[0])
    symmetric = (tangents[0] + transpose(tangents[0])) / 2
    change = matmul(matmul(inverse_factor, symmetric), transpose(inverse_factor))
    return factor, matmul(factor, change * (np.tri(size) - np.eye(size) / 2))
