"""Branches and loops that serve NumPy and JAX arrays alike.

A small job runs in NumPy, which compiles nothing. A large one runs the same code under `jit`, on the device.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.batching import on_accelerator

_MOST_UNROLLED = 4


def if_any[T](mask: AnyArray, compute: Callable[[], T], otherwise: T) -> T:
    """Skip work that no lane needs. `compute` must leave the other lanes as `otherwise` has them."""
    if namespace(mask) is np:
        return compute() if np.count_nonzero(mask) else otherwise
    return jax.lax.cond(jnp.any(mask), compute, lambda: otherwise)


def select[T](mask: AnyArray, chosen: T, otherwise: T) -> T:
    """`where` on trees of arrays whose last axis runs over the lanes of `mask`."""
    xp = namespace(mask)
    if xp is np and (count := np.count_nonzero(mask)) in (0, mask.size):
        return chosen if count else otherwise
    return jax.tree.map(lambda one, other: xp.where(mask, one, other), chosen, otherwise)


def map_first_axis[T](function: Callable[[AnyArray], T], values: AnyArray) -> T:
    """Stack the results of a function of each of `values`. Under `jit` it is compiled once."""
    if namespace(values) is np:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *map(function, values))
    return jax.lax.map(function, values)


def repeat[T](count: int, step: Callable[[AnyArray, T], T], state: T) -> T:
    """Apply `step(index, state)` for each index below `count`. Under `jit`, only a few steps are written out."""
    if count > _MOST_UNROLLED and namespace(*jax.tree.leaves(state)) is not np:
        return jax.lax.fori_loop(0, count, step, state)
    for index in range(count):
        state = step(index, state)
    return state


def repeat_while[T](goes_on: Callable[[T], AnyArray], step: Callable[[T], T], state: T) -> T:
    """Apply `step` for as long as the state `goes_on`."""
    if namespace(*jax.tree.leaves(state)) is not np:
        return jax.lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def unfused[T](arrays: T) -> T:
    """Have XLA store the arrays, where on a CPU it would compute them again inside every loop that reads them.

    It ignores `optimization_barrier` there, but cannot fuse across a branch, here one that adds a zero.
    """
    corner = jax.tree.leaves(arrays)[0].ravel()[0]
    if namespace(corner) is np or on_accelerator():
        return arrays
    return jax.lax.cond(corner == 0, lambda: jax.tree.map(lambda array: array + corner, arrays), lambda: arrays)
