"""Long elementwise functions of the rows, with derivatives that XLA compiles well on a CPU.

Left to autodiff, every use of a number that all rows share gets a sum of its own in the gradient. XLA computes the
whole function again inside each such sum, and does not vectorize it. Here each argument has one vectorized loop, whose
result is stored and then summed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxmix.numerics.batching import on_accelerator
from jaxmix.numerics.precision import broadcasting


def stored[T](arrays: T, like: Array) -> T:
    """`control.unfused` as a linear function, so that derivatives pass it and are stored too. `like` is any array."""
    corner = jax.lax.stop_gradient(like).ravel()[0]
    return jax.lax.cond(corner == 0, lambda: jax.tree.map(lambda array: array * (1 + corner), arrays), lambda: arrays)


def rowwise[T](function: Callable[[Any, Any], T], data: Any, arguments: Any) -> T:
    """`function(data, arguments)`, of which each entry depends only on the `arguments`' entries that broadcast to it.

    The function must close over no arrays. The first of the `data` has the shape of the rows, and none is
    differentiated.
    """
    return function(data, arguments) if on_accelerator() else _rowwise(function, data, arguments)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rowwise(function: Callable[[Any, Any], Any], data: Any, arguments: Any) -> Any:
    return stored(function(data, arguments), jax.tree.leaves(data)[0])


@partial(_rowwise.defjvp, symbolic_zeros=True)
@broadcasting
def _rowwise_jvp(function: Callable[[Any, Any], Any], primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> Any:
    (leaves, tree), rows = jax.tree.flatten(primals[1]), jax.tree.leaves(primals[0])[0]
    results, layout = jax.tree.flatten(_rowwise(function, *primals))
    shape, changes = jnp.broadcast_shapes(*(own.shape for own in results)), dict[int, Array]()

    def with_leaf(k: int, own: Array) -> Any:
        return function(primals[0], jax.tree.unflatten(tree, [*leaves[:k], own, *leaves[k + 1 :]]))

    moved = {k: own for k, own in enumerate(jax.tree.leaves(tangents[1])) if not isinstance(own, SymbolicZero)}
    in_rows = stored({k: jnp.broadcast_to(own, shape) for k, own in moved.items()}, rows)
    for k, tangent in moved.items():
        for i, slope in _slopes(partial(with_leaf, k), leaves[k]).items():
            change = slope * (in_rows[k] if slope.shape == shape else tangent)
            changes[i] = changes[i] + change if i in changes else change
    filled = [changes.get(i, SymbolicZero(jax.typeof(own).to_tangent_aval())) for i, own in enumerate(results)]
    return jax.tree.unflatten(layout, results), jax.tree.unflatten(layout, filled)


def _slopes(function: Callable[[Array], Any], at: Array) -> dict[int, Array]:
    """The derivatives of those results that depend on the argument, by their positions."""
    depends: list[bool] = []

    @jax.custom_jvp
    def noted(results: list[Array]) -> list[Array]:
        return results

    @partial(noted.defjvp, symbolic_zeros=True)
    def note(primals: tuple[Any], tangents: tuple[Any]) -> Any:
        depends[:] = [not isinstance(own, SymbolicZero) for own in tangents[0]]
        return primals[0], tangents[0]

    slopes = jax.jvp(
        lambda own: noted(list(map(jnp.asarray, jax.tree.leaves(function(own))))), (at,), (jnp.ones_like(at),)
    )[1]
    return {i: slopes[i] for i, own in enumerate(depends) if own}
