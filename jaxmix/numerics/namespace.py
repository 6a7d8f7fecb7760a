"""One function for NumPy and JAX arrays alike.

A small job runs in NumPy, which compiles nothing. A large one runs the same code under `jit`, on the device.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmix.numerics.batching import on_accelerator

T = TypeVar("T")

AnyArray = Any
"""A NumPy array, a JAX array or a tracer."""


def namespace(*arrays: AnyArray) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise NumPy."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def if_any(mask: AnyArray, compute: Callable[[], T], otherwise: T) -> T:
    """Skip work that no lane needs. `compute` must leave the other lanes as `otherwise` has them."""
    if namespace(mask) is np:
        return compute() if np.count_nonzero(mask) else otherwise
    return jax.lax.cond(jnp.any(mask), compute, lambda: otherwise)


def select(mask: AnyArray, chosen: T, otherwise: T) -> T:
    """`where` on trees of arrays whose last axis runs over the lanes of `mask`."""
    xp = namespace(mask)
    if xp is np and (count := np.count_nonzero(mask)) in (0, mask.size):
        return chosen if count else otherwise
    return jax.tree.map(lambda one, other: xp.where(mask, one, other), chosen, otherwise)


def map_first_axis(function: Callable[[AnyArray], T], values: AnyArray) -> T:
    """Stack the results of a function of each of `values`. Under `jit` it is compiled once."""
    if namespace(values) is np:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *map(function, values))
    return jax.lax.map(function, values)


def unfused(arrays: T) -> T:
    """Have XLA store the arrays, where on a CPU it would compute them again inside every loop that reads them.

    It ignores `optimization_barrier` there, but cannot fuse across a branch, here one that adds a zero.
    """
    corner = jax.tree.leaves(arrays)[0].ravel()[0]
    if namespace(corner) is np or on_accelerator():
        return arrays
    return jax.lax.cond(corner == 0, lambda: jax.tree.map(lambda array: array + corner, arrays), lambda: arrays)
