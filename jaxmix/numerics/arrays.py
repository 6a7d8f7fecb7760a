"""Host arrays: their type names, and padding to a few sizes so that similar models share compiled code."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


_ON_HOST = (np.ndarray, np.generic, int, float)

AnyArray = Any
"""A NumPy array, a JAX array or a tracer."""


def namespace(*values: Any) -> Any:
    """Return `jax.numpy` if any of the values is a JAX array or a tracer, and otherwise NumPy."""
    for value in values:
        if not isinstance(value, _ON_HOST) and hasattr(value, "__array_namespace__"):
            return value.__array_namespace__()
    return np


def bucket(size: int, smallest: int = 8, steps: int = 2) -> int:
    """Round a size up to one of `steps` sizes per doubling: 8, 12, 16, 24, 32, 48, ... by default."""
    if size <= smallest:
        return smallest
    spacing = max(1, (1 << (size - 1).bit_length()) // (2 * steps))
    return -(-size // spacing) * spacing


def pad(array: NDArray[Any], *shape: int, fill: float = 0) -> NDArray[Any]:
    """Extend the leading axes to `shape` with a constant."""
    full_shape = (*shape, *array.shape[len(shape) :])
    if full_shape == array.shape:
        return array
    padded = np.full(full_shape, fill, array.dtype) if fill else np.zeros(full_shape, array.dtype)
    padded[tuple(slice(size) for size in array.shape)] = array
    return padded
