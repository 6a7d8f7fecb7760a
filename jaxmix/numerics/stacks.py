"""Stacks of matrices, (..., rows, columns), in NumPy or in compiled code."""

import math

import numpy as np

from jaxmix.numerics import linalg
from jaxmix.numerics.arrays import AnyArray, Floats, namespace


def cholesky(matrices: AnyArray) -> AnyArray:
    """The lower triangular roots, with NaN for a matrix that is not positive definite."""
    if namespace(matrices) is not np:
        return linalg.cholesky(matrices)
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        # NumPy refuses the whole stack, so the culprits are found by halving it.
        flat = matrices.reshape(-1, *matrices.shape[-2:])
        if len(flat) == 1:
            return np.full(matrices.shape, np.nan)
        if len(flat) > flat.shape[-1]:
            return _by_columns(flat).reshape(matrices.shape)
        return np.concatenate([cholesky(half) for half in np.array_split(flat, 2)]).reshape(matrices.shape)


def _by_columns(matrices: Floats) -> Floats:
    root = np.zeros(matrices.shape)
    for j in range(matrices.shape[-1]):
        column = matrices[:, j:, j] - np.matvec(root[:, j:, :j], root[:, j, :j])
        root[:, j:, j] = column / np.sqrt(np.where(column[:, :1] > 0, column[:, :1], np.nan))
    return root


def inverse_and_logdet(matrices: AnyArray) -> tuple[AnyArray, AnyArray]:
    """A⁻¹ and log det A of symmetric matrices, with NaN for one that is not positive definite."""
    xp, size = namespace(matrices), matrices.shape[-1]
    if size <= 1:
        return 1 / matrices, xp.log(matrices).sum((-2, -1))
    if xp is not np:
        return linalg.inverse_and_logdet(matrices)
    root = cholesky(matrices)
    inverse = lower_inverse(root)
    return inverse.mT @ inverse, 2 * np.log(root.diagonal(0, -2, -1)).sum(-1)


def lower_inverse(roots: Floats) -> Floats:
    """Invert lower triangles. NumPy has only the general inverse, which takes several times as long."""
    size, inverse = roots.shape[-1], np.zeros(roots.shape)
    if math.prod(roots.shape[:-2]) < 2 * size:
        from scipy.linalg.lapack import dtrtri

        for root, own in zip(roots.reshape(-1, size, size), inverse.reshape(-1, size, size), strict=True):
            own[...] = dtrtri(root.T)[0].T
        return inverse
    reciprocals = 1 / roots.diagonal(0, -2, -1)
    for j in range(size):
        inverse[..., j, :j] = -reciprocals[..., j, None] * np.vecmat(roots[..., j, :j], inverse[..., :j, :j])
        inverse[..., j, j] = reciprocals[..., j]
    return inverse


def add_at(values: AnyArray, index: AnyArray, size: int) -> AnyArray:
    """Add up values, (..., *shape), by an `index` of that shape, whose first axis may instead have length one."""
    if len(index) == 1:
        values = values.sum(-index.ndim, keepdims=True)
    leading = values.shape[: -index.ndim]
    flat, xp = values.reshape(math.prod(leading), index.size), namespace(values)
    if xp is not np:
        return xp.zeros((len(flat), size)).at[:, index.ravel()].add(flat).reshape(*leading, size)
    places = index.ravel() if len(flat) == 1 else (index.ravel() + size * np.arange(len(flat))[:, None]).ravel()
    return np.bincount(places, flat.ravel(), len(flat) * size).reshape(*leading, size)


def merged(array: AnyArray, first: int, last: int | None = None) -> AnyArray:
    """Join the axes from `first` up to `last` into one. A −1 in `reshape` fails for an empty array."""
    shape = array.shape
    return array.reshape(*shape[:first], math.prod(shape[first:last]), *(() if last is None else shape[last:]))
