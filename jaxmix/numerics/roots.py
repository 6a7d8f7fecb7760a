"""Roots by Newton's method, with derivatives of every order by implicit differentiation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.numerics.precision import broadcasting

System = Callable[[Array, Any], tuple[Array, Callable[[Array], Array]]]

# The step that ends the loop is still taken, and leaves an error of about its square.
_LAST_STEP = 1e-6
_MOST_STEPS = 60


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def newton(system: System, start: Array, arguments: Any) -> Array:
    """Solve F(x, arguments) = 0. `system(x, arguments)` returns F and the function r ↦ (∂F/∂x)⁻¹ r.

    `arguments` must hold everything that is differentiated. Entries that have not settled are NaN.
    """

    def iterate(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        x, _, count = state
        residual, solve = system(x, arguments)
        step = solve(residual)
        return x - step, step, count + 1

    def unsettled(state: tuple[Array, Array, int]) -> Array:
        return jnp.any(jnp.abs(state[1]) > _LAST_STEP) & (state[2] < _MOST_STEPS)

    root, step, _ = jax.lax.while_loop(unsettled, iterate, (start, jnp.ones_like(start), 0))
    return jnp.where(jnp.abs(step) > _LAST_STEP, jnp.nan, root)


@broadcasting
def _newton_jvp(system: System, primals: tuple[Array, Any], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    """dx = −(∂F/∂x)⁻¹ dF. The rule calls `newton` again, so it can be differentiated in its turn."""
    root = newton(system, *primals)
    leaves = jax.tree.leaves(primals[1])
    tree: Any = jax.tree.structure(primals[1])
    changes = tree.flatten_up_to(tangents[1])
    moving = [i for i, change in enumerate(changes) if not isinstance(change, jax.custom_derivatives.SymbolicZero)]

    def residual(*values: Array) -> Array:
        replaced = dict(zip(moving, values, strict=True))
        return system(root, tree.unflatten([replaced.get(i, leaf) for i, leaf in enumerate(leaves)]))[0]

    _, change = jax.jvp(residual, [leaves[i] for i in moving], [changes[i] for i in moving])
    return root, -system(root, primals[1])[1](change)


newton.defjvp(_newton_jvp, symbolic_zeros=True)
