"""Products and inverses of matrices that may be small and many, one for each group, or large and few.

Arrays are NumPy's or JAX's, with the matrix axes first, then any groups, and the lanes last.
"""

__lazy_modules__ = ["jaxmix.numerics.lanes"]

from collections.abc import Sequence

import numpy as np

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.lanes import LARGEST_UNROLLED, matmul, sum_products, sweep, transpose

_LARGEST_WITHOUT_BLAS = 36
_SINGULAR = 1e-14


def invert(matrix: AnyArray) -> AnyArray:
    """Of positive definite matrices. That of any other is of no use, but raises no error."""
    if namespace(matrix) is not np:
        return sweep(matrix, len(matrix)).inverse
    flat = matrix.reshape(*matrix.shape[:2], -1)
    if len(matrix) <= 2 * LARGEST_UNROLLED and flat.shape[2] > len(matrix) ** 2:
        root = inverse_root(flat, _SINGULAR)[0]
        return matmul(root, transpose(root)).reshape(matrix.shape)
    stack = flat.transpose(2, 0, 1)
    try:
        inverse = np.linalg.inv(stack)
    except np.linalg.LinAlgError:
        inverse = np.linalg.pinv(np.where(np.isfinite(stack), stack, 0.0), hermitian=True)
    return inverse.transpose(1, 2, 0).reshape(matrix.shape)


def contract(left: AnyArray, right: AnyArray) -> AnyArray:
    """left right' for (i, n, lanes) and (j, n, lanes), by BLAS where that pays."""
    if namespace(left, right) is np and len(left) * len(right) > _LARGEST_WITHOUT_BLAS:
        left, right = (np.ascontiguousarray(own.transpose(2, 0, 1)) for own in (left, right))
        return (left @ right.mT).transpose(1, 2, 0)
    return sum_products(left, right)


def times(left: AnyArray, right: AnyArray) -> AnyArray:
    """`matmul` for (i, k, lanes) and (k, j, lanes), by BLAS where that pays."""
    is_large = namespace(left, right) is np and len(left) * len(right) > _LARGEST_WITHOUT_BLAS
    return contract(left, transpose(right)) if is_large else matmul(left, right)


def times_by_group(left: AnyArray, right: AnyArray) -> AnyArray:
    """`matmul` for arrays by group, of which a single one may be large."""
    return (
        times(left[:, :, 0], right[:, :, 0])[:, :, None]
        if left.shape[2] == right.shape[2] == 1
        else matmul(left, right)
    )


def sum_over_groups(left: AnyArray, right: AnyArray) -> AnyArray:
    """Σ left_g' right_g for arrays of shape (k, columns, groups, lanes)."""
    return contract(*(transpose(own).reshape(own.shape[1], -1, own.shape[3]) for own in (left, right)))


def entrywise_products(left: AnyArray, right: AnyArray) -> AnyArray:
    """The sum of the products of the entries of each of `left` with each of `right`, (left, right, lanes)."""
    return contract(*(own.reshape(len(own), int(np.prod(own.shape[1:-1])), own.shape[-1]) for own in (left, right)))


def traces_along(tangents: AnyArray, matrix: AnyArray) -> AnyArray:
    """Σ_g tr(tangent_g matrix_g), (tangents, lanes)."""
    matrix = matrix.sum(2, keepdims=True) if tangents.shape[3] == 1 else matrix
    return (tangents * matrix).sum((1, 2, 3))


def stack_like(arrays: Sequence[AnyArray], like: AnyArray) -> AnyArray:
    """Stack arrays of the shape of `like`, of which there may be none."""
    return namespace(like).stack(arrays) if arrays else like[None][:0]
