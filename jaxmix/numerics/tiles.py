"""Working through many lanes a tile at a time, so that the work stays in the processor's cache.

Arrays have their lanes last. Only the first `count` are computed. That is data, so a short chunk compiles nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.control import unfused
from jaxmix.numerics.packing import Packed, pack


def take_lanes[T](tree: T, lanes: Any) -> T:
    """Select lanes of every array in a tree."""
    return jax.tree.map(lambda leaf: leaf[..., lanes], tree)


def tile_of[T](tree: T, first: Array, lanes: int) -> T:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, first, lanes, -1), tree)


def map_tiles[T](compute: Callable[[Any, int], T], count: AnyArray, size: int, lanes: int) -> T:
    """Join `compute(first lane, lanes)` over the tiles. In compiled code the result is padded to `size` lanes."""
    if namespace(count) is np:
        if count <= lanes:
            return compute(0, count)
        tiles = [compute(first, min(lanes, count - first)) for first in range(0, count, lanes)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, -1), *tiles)
    one = jax.jit(lambda tile: compute(tile * lanes, lanes))

    def fill(tile: Array, whole: T) -> T:
        return jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, tile * lanes, -1), whole, one(tile))

    blank = jax.tree.map(lambda leaf: jnp.zeros((*leaf.shape[:-1], size), leaf.dtype), jax.eval_shape(one, count))
    return jax.lax.fori_loop(jnp.zeros_like(count), -(-count // lanes), fill, blank)


type Step[T] = Callable[[T, Any, Any], tuple[T, AnyArray]]
"""Maps (state, constants, stragglers) to the next state and the lanes that are not finished.

A step that iterates may stop when only `stragglers` of its lanes need more, since those get another turn.
"""


def drain[T](step: Step[T], state: T, constants: Any, count: AnyArray, lanes: int) -> T:
    """Apply `step` to the lanes until all are finished. Those that need more are gathered, so none waits for another.

    In compiled code the lanes wait in a queue, from which `lanes` are taken at a time. NumPy takes them all at once.
    In place of their `count`, a mask may pick the lanes.
    """
    if namespace(count) is np:
        return _drain_on_host(step, state, constants, count if np.ndim(count) else None)
    order = jnp.argsort(~count) if count.ndim else None
    count = jnp.sum(count, dtype=np.int32)
    packed, fixed = pack(state), pack(constants)
    size, positions = packed.matrix.shape[1], jnp.arange(lanes, dtype=count.dtype)

    def turn(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        rows, queue, head, waiting = carry
        taken = jnp.minimum(waiting, lanes)
        own = queue[(head + jnp.minimum(positions, taken - 1)) % size]
        tile = Packed(rows[own].T, packed.layout).unpack(), _take_columns(fixed, own).unpack()
        stepped, unfinished = step(*tile, jnp.where(waiting > lanes, lanes // 4, 0))
        unfinished &= positions < taken
        rank = jnp.cumsum(unfinished, dtype=count.dtype)
        queue = queue.at[jnp.where(unfinished, (head + waiting + rank - 1) % size, size)].set(own, mode="drop")
        return rows.at[own].set(pack(stepped).matrix.T), queue, (head + taken) % size, waiting - taken + rank[-1]

    start = (
        packed.matrix.T,
        (jnp.arange(size) if order is None else order).astype(np.int32),
        jnp.zeros_like(count),
        count,
    )
    return Packed(jax.lax.while_loop(lambda carry: carry[3] > 0, turn, start)[0].T, packed.layout).unpack()


def _take_columns(packed: Packed, columns: Array) -> Packed:
    """Gather single values. XLA would transpose the whole matrix to gather its columns, which thrashes the cache."""
    values, size = packed.matrix.shape
    places = (size * jnp.arange(values)[:, None] + columns).astype(np.uint32)
    return Packed(unfused(packed.matrix.ravel().at[places].get(mode="promise_in_bounds")), packed.layout)


def _drain_on_host[T](step: Step[T], state: T, constants: Any, unfinished: AnyArray = None) -> T:
    if unfinished is None:
        state, unfinished = step(state, constants, 0)
    (lanes,) = unfinished.nonzero()
    if not len(lanes):
        return state
    if len(lanes) == len(unfinished):
        return _drain_on_host(step, state, constants)
    return put_lanes(state, lanes, _drain_on_host(step, *take_lanes((state, constants), lanes)))


def put_lanes[T](tree: T, lanes: Any, values: T) -> T:
    """A copy of a tree of NumPy arrays, with some lanes replaced."""

    def put(leaf: AnyArray, part: AnyArray) -> AnyArray:
        leaf = np.array(leaf)
        leaf[..., lanes] = part
        return leaf

    return jax.tree.map(put, tree, values)
