"""Linear maps, stored in the form that applies them fastest: on the host, and through `to_device` in compiled code."""

from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxmix.numerics.arrays import AnyArray, Floats, Ints, namespace
from jaxmix.numerics.packing import static, tree_of_arrays

type LinearMap = Floats | sparse.sparray


_LARGEST_DENSE = 8192
_MOST_PADDING = 4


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


def apply_each(matrix: Any, stack: AnyArray) -> AnyArray:
    """Multiply each matrix of a stack, (count, columns, n)."""
    return matrix @ stack if isinstance(matrix, np.ndarray) else namespace(stack).stack([matrix @ one for one in stack])


@tree_of_arrays
class _EqualRows:
    """A sparse matrix whose rows are padded to one length, so that a product only gathers: (length, rows)."""

    columns: AnyArray
    values: AnyArray

    def __matmul__(self, right: jax.Array) -> jax.Array:
        return (right.at[self.columns].get(mode="promise_in_bounds") * self.values[..., None]).sum(0)


@tree_of_arrays
class _Entries:
    """A sparse matrix as its entries. Scattering them takes several times as long as gathering."""

    rows: AnyArray
    columns: AnyArray
    values: AnyArray
    height: int = static()

    def __matmul__(self, right: jax.Array) -> jax.Array:
        terms = right.at[self.columns].get(mode="promise_in_bounds") * self.values[:, None]
        return jax.ops.segment_sum(terms, self.rows, self.height, indices_are_sorted=True)


def to_device[T](tree: T) -> T:
    """Place a tree of arrays on the device. Its sparse matrices become ones that compiled code can multiply by."""
    return jax.device_put(jax.tree.map(lambda leaf: _for_jax(leaf.tocsr()) if sparse.issparse(leaf) else leaf, tree))


def _for_jax(matrix: sparse.csr_array) -> _EqualRows | _Entries:
    lengths, columns = np.diff(matrix.indptr), matrix.indices.astype(np.uint32)
    rows = np.repeat(np.arange(len(lengths), dtype=np.uint32), lengths)
    if lengths.max(initial=0) * len(lengths) > _MOST_PADDING * matrix.nnz:
        return _Entries(rows, columns, matrix.data, len(lengths))
    shape, place = (lengths.max(initial=0), len(lengths)), np.arange(matrix.nnz) - matrix.indptr[rows]
    padded = _EqualRows(np.zeros(shape, np.uint32), np.zeros(shape))
    padded.columns[place, rows], padded.values[place, rows] = columns, matrix.data
    return padded
