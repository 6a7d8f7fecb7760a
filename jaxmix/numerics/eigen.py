"""Eigenvalues of many small symmetric matrices on the host."""

import numpy as np

from jaxmix.numerics.arrays import Floats

_FEW = 16


def descending_eigh(matrices: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues of matrices of shape (count, k, k), largest first, and the eigenvectors as columns."""
    if matrices.shape[1] != 2 or len(matrices) < _FEW:
        values, vectors = np.linalg.eigh(matrices)
        return values[:, ::-1], vectors[:, :, ::-1]
    # One rotation diagonalizes a 2 × 2 matrix, in a fraction of the time of a call of LAPACK for each.
    a, b, d = matrices[:, 0, 0], matrices[:, 1, 0], matrices[:, 1, 1]
    # A negative zero orders the axes of equal eigenvalues as LAPACK does.
    angle = np.arctan2(2 * b, -(d - a)) / 2
    cos, sin = np.cos(angle), np.sin(angle)
    cross, cos2, sin2 = 2 * b * cos * sin, cos * cos, sin * sin
    values = np.array([a * cos2 + cross + d * sin2, a * sin2 - cross + d * cos2])
    return values.T, np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
