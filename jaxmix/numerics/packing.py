"""Trees of arrays, and packing one into a matrix with a column per lane, so that a kernel moves a single buffer."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, dataclass_transform

import jax
import numpy as np

from jaxmix.numerics.arrays import Ints, namespace


def static(**options: Any) -> Any:
    """Mark a field of a `tree_of_arrays` as fixed at compile time. It must be hashable, and compare by value."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def tree_of_arrays[T](cls: type[T]) -> type[T]:
    """Make a frozen dataclass that compiled code can take as an argument."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


@tree_of_arrays
class Packed:
    """`matrix` has shape (values, lanes). `layout` holds the tree, and each leaf's leading shape and type."""

    matrix: Any
    layout: Any = static()

    def take(self, lanes: Ints) -> "Packed":
        """Select lanes."""
        return Packed(self.matrix.take(lanes, axis=1), self.layout)

    def unpack(self) -> Any:
        """Return the tree. On the host its floating-point leaves are views of the matrix."""
        (tree, kinds), matrix, leaves = self.layout, self.matrix, []
        for rows, shape, dtype in _places(kinds):
            leaf = matrix[rows] if shape is None else matrix[rows].reshape(*shape, matrix.shape[1])
            leaves.append(leaf if dtype is None else leaf.astype(dtype))
        return tree.unflatten(leaves)


@lru_cache(maxsize=256)
def _places(kinds: Any) -> list[tuple[int | slice, Any, Any]]:
    """Each leaf's rows, with its shape and its type where those rows do not have them already."""
    places, used = [], 0
    for shape, dtype in kinds:
        size = math.prod(shape)
        rows = slice(used, used + size) if shape else used
        places.append((rows, shape if len(shape) > 1 else None, None if dtype == np.float64 else dtype))
        used += size
    return places


def pack(tree: Any) -> Packed:
    """Join NumPy or JAX arrays whose last axis runs over the lanes."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    rows = [leaf if leaf.ndim == 2 else leaf.reshape(math.prod(leaf.shape[:-1]), leaf.shape[-1]) for leaf in leaves]
    kinds = tuple([(leaf.shape[:-1], leaf.dtype) for leaf in leaves])
    return Packed(namespace(*leaves).concatenate(rows, dtype=float), (structure, kinds))
