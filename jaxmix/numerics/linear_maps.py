"""Linear maps on the host, stored in the form that applies them fastest."""

from typing import TypeAlias

import numpy as np
from scipy import sparse

from jaxmix.numerics.arrays import Floats, Ints

LinearMap: TypeAlias = Floats | sparse.sparray

_LARGEST_DENSE = 8192


def is_small(rows: int, columns: int) -> bool:
    """Whether multiplying a matrix's zeros takes less time than one call of SciPy's sparse code."""
    return rows * columns <= _LARGEST_DENSE


def linear_map(values: Floats, rows: Ints, columns: Ints, shape: tuple[int, int]) -> LinearMap:
    """The matrix with these entries. The three arrays broadcast, and no place may occur twice."""
    if is_small(*shape):
        matrix = np.zeros(shape)
        matrix[rows, columns] = values
        return matrix
    values, rows, columns = (array.ravel() for array in np.broadcast_arrays(values, rows, columns))
    return sparse.coo_array((values, (rows, columns)), shape=shape)


def apply_each(matrix: LinearMap, stack: Floats) -> Floats:
    """Multiply each matrix of a stack, (count, columns, n)."""
    return matrix @ stack if isinstance(matrix, np.ndarray) else np.stack([matrix @ one for one in stack])
