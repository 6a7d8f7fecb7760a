import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmix.numerics import entrywise, lanes, linalg
from jaxmix.numerics.eigen import principal_axes

pytestmark = pytest.mark.usefixtures("float64")


def positive_definite(size, count=4, seed=0):
    half = np.random.default_rng(seed).normal(size=(count, size, size + 3))
    return half @ half.mT + np.eye(size)


@pytest.mark.parametrize("count", [2, 7, 70])
def test_sweep_and_its_derivative_match_lapack(count):
    matrices, direction = positive_definite(count + 2), positive_definite(count + 2, seed=1)

    def textbook(matrices):
        a, b, d = matrices[:, :count, :count], matrices[:, :count, count:], matrices[:, count:, count:]
        inverse = np.linalg.inv(a)
        return inverse, inverse @ b, d - b.mT @ inverse @ b, np.linalg.slogdet(a)[1]

    ours, changes = jax.jit(lambda m, d: jax.jvp(lambda m: lanes.sweep(m, count), (m,), (d,)))(matrices.T, direction.T)
    above, below = textbook(matrices + 1e-7 * direction), textbook(matrices - 1e-7 * direction)
    for value, change, expected, up, down in zip(ours, changes, textbook(matrices), above, below, strict=True):
        np.testing.assert_allclose(np.moveaxis(value, -1, 0), expected, atol=1e-10)
        np.testing.assert_allclose(np.moveaxis(change, -1, 0), (up - down) / 2e-7, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("size", [2, 6])
def test_second_derivatives_match_autodiff_through_lapack(size):
    first, second = positive_definite(size, 2)

    def criterion(x, cholesky, inverse_and_logdet):
        matrix = jnp.exp(x[0]) * first + x[1] ** 2 * second
        inverse, logdet = inverse_and_logdet(matrix)
        return logdet + jnp.sum(inverse * second) + jnp.sum(cholesky(matrix) * first)

    hessian = jax.jit(jax.hessian(criterion), static_argnums=(1, 2))
    x = jnp.array([0.3, 0.7])
    expected = hessian(x, jnp.linalg.cholesky, lambda m: (jnp.linalg.inv(m), jnp.linalg.slogdet(m)[1]))
    np.testing.assert_allclose(hessian(x, linalg.cholesky, linalg.inverse_and_logdet), expected, rtol=1e-9)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_entrywise_inverse_and_its_derivative_match_sweep(size):
    matrices, direction = positive_definite(size, 8).T, positive_definite(size, 8, seed=1).T

    def written_out(matrix):
        inverse, logdet = entrywise.invert(entrywise.symmetric(size, lambda i, j: matrix[i, j]))
        return jnp.array(inverse), logdet

    def swept(matrix):
        result = lanes.sweep(matrix, size)
        return result.inverse, result.logdet.sum()

    ours, expected = (
        jax.jit(lambda m, d, f=f: jax.jvp(f, (m,), (d,)))(matrices, direction) for f in (written_out, swept)
    )
    for value, other in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(value, other, atol=1e-12)


def test_an_indefinite_matrix_gives_nan():
    inverse, logdet = jax.jit(linalg.inverse_and_logdet)(-np.eye(2))
    assert np.isnan(inverse).all() and np.isnan(logdet)


def test_batched_hessians_do_not_deadlock():
    code = """
import jax, jax.numpy as jnp, numpy as np
from jaxmix.numerics.linalg import inverse_and_logdet
with jax.enable_x64(True):
    for size, count in [(12, 1000), (70, 40)]:
        def criterion(x):
            inverse, logdet = inverse_and_logdet(jnp.eye(size) * x[0] + x[1] ** 2)
            return logdet + inverse.sum()
        assert np.isfinite(jax.jit(jax.vmap(jax.hessian(criterion)))(np.ones((count, 2)))).all()
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=300, check=False).returncode == 0


@pytest.mark.parametrize("size", [2, 3])
def test_many_eigendecompositions_match_lapack(size):
    rng = np.random.default_rng(size)
    roots = rng.normal(size=(60, size, size)) * 10.0 ** rng.integers(-3, 4, (60, size, 1))
    matrices = np.concatenate([roots @ roots.mT - 0.5 * np.eye(size), np.zeros((1, size, size)), np.eye(size)[None]])
    values, vectors = (np.moveaxis(part, -1, 0) for part in principal_axes(np.moveaxis(matrices, 0, -1)))
    scale = np.abs(matrices).max((1, 2))[:, None] + 1
    np.testing.assert_allclose(values / scale, np.linalg.eigvalsh(matrices)[:, ::-1] / scale, atol=1e-14)
    np.testing.assert_allclose((vectors * values[:, None] @ vectors.mT - matrices) / scale[:, None], 0, atol=1e-14)
