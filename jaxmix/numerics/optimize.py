"""Quasi-Newton minimization. Failure is a status code, so a batch can hold both good and bad fits."""

__lazy_modules__ = ["jax", "jax.numpy", "jax.typing", "jaxmix.numerics.lanes"]

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.lanes import across

_SUFFICIENT_DECREASE = 1e-4
_LEAST_CURVATURE = 0.2
_ROUNDING = 4e-15


class Status(IntEnum):
    """How a minimization ended."""

    RUNNING = -1
    CONVERGED = 0
    OUT_OF_EVALUATIONS = 1
    STALLED = 2
    NOT_FINITE = 3


class Minimum(NamedTuple):
    """The best point found. `decrement` is the further decrease that the quadratic model expects, g'Hg / 2."""

    x: AnyArray
    value: AnyArray
    gradient: AnyArray
    aux: Any
    inverse_hessian: AnyArray
    decrement: AnyArray
    evaluations: AnyArray
    status: AnyArray


class Descent(NamedTuple):
    """All that BFGS knows between two evaluations: its best point, and the step `length × direction` to try next."""

    best: Minimum
    direction: AnyArray
    length: AnyArray


def begin_descent(start: AnyArray, inverse_hessian: AnyArray, aux: Any) -> Descent:
    """The first turn takes a step of zero from an infinite value, which evaluates the start."""
    xp, lanes = namespace(start), start.shape[1:]
    zeros, infinite = xp.zeros(start.shape, start.dtype), xp.full(lanes, np.inf, start.dtype)
    counts = xp.zeros(lanes, np.int32)
    first = Minimum(start, infinite, zeros, aux, inverse_hessian, infinite, counts, counts + Status.RUNNING.value)
    return Descent(first, zeros, xp.ones(lanes, start.dtype))


def with_gradient(objective: Callable[..., tuple[Array, Any]]) -> Callable[..., tuple[Array, Array, Any]]:
    """Turn (x, ...) ↦ (value, aux) into (x, ...) ↦ (value, gradient, aux), for one problem or one in each lane."""

    def evaluate(x: Array, *others: Any) -> tuple[Array, Array, Any]:
        value, pull_back, aux = jax.vjp(lambda x: objective(x, *others), x, has_aux=True)
        return value, pull_back(jnp.ones_like(value))[0], aux

    return evaluate


def minimize(
    objective: Callable[..., Any],
    start: Array,
    inverse_hessian: Array | None = None,
    *,
    tolerance: ArrayLike = 1e-9,
    max_evaluations: ArrayLike = 200,
    max_step: ArrayLike = np.inf,
    has_aux: bool = False,
) -> Minimum:
    """Minimize by dense BFGS until the decrement is below `tolerance`, which is in the objective's units.

    The line search is folded into one flat loop with one call of the objective a turn. So the objective is
    compiled once, and in a batch no fit waits for another's line search. `inverse_hessian` is the first guess
    at the curvature; a good one saves most of the turns. No coordinate moves by more than `max_step` at once.
    With `has_aux`, the objective returns (value, aux), and the aux of the best point is kept.

    `start` has shape (n,), or (n, lanes) for independent problems whose values have shape (lanes,).
    """
    evaluate = jax.jit(with_gradient(objective if has_aux else lambda x: (objective(x), None)))
    aux = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, start)[2]) if has_aux else None
    if inverse_hessian is None:
        inverse_hessian = across(np.eye(len(start)), start[None]) * jnp.ones_like(start)
    descent = begin_descent(jnp.asarray(start), inverse_hessian, aux)
    return descend(lambda x, _: evaluate(x), descent, tolerance, max_evaluations, max_step).best


def descend(
    evaluate: Callable[[Array, Any], tuple[Array, Array, Any]],
    descent: Descent,
    tolerance: ArrayLike,
    max_evaluations: ArrayLike,
    max_step: ArrayLike,
    stragglers: ArrayLike = 0,
) -> Descent:
    """The loop of `minimize`. `evaluate(x, aux)` gets the aux of the best point so far.

    It ends when no more than `stragglers` lanes are still `RUNNING`. Those go on exactly as they would have when
    they are passed in again, so no lane's result depends on its neighbours. Each lane may have its own settings.
    """

    def turn(state: Descent) -> Descent:
        found = evaluate(state.best.x + state.length * state.direction, state.best.aux)
        return advance(state, *found, tolerance, max_evaluations, max_step)

    return jax.lax.while_loop(lambda s: jnp.sum(s.best.status == Status.RUNNING.value) > stragglers, turn, descent)


def advance(
    descent: Descent,
    value: AnyArray,
    gradient: AnyArray,
    aux: Any,
    tolerance: AnyArray,
    max_evaluations: AnyArray,
    max_step: AnyArray,
    inverse: AnyArray = None,
) -> Descent:
    """Accept or shorten the step whose end was just evaluated. An `inverse` Hessian from there replaces BFGS's."""
    xp, (best, direction, length) = namespace(gradient), descent
    step = length * direction
    slope = _dot(best.gradient, step)
    running = best.status == Status.RUNNING.value
    finite = xp.isfinite(value + _dot(gradient, gradient))
    accept = running & finite & (value <= best.value + _SUFFICIENT_DECREASE * slope + _ROUNDING * xp.abs(value))

    if inverse is None:
        inverse = _bfgs_update(best.inverse_hessian, step, gradient - best.gradient, -length * best.gradient)
    new_direction = -_dot(inverse, gradient[:, None])
    decrement = -0.5 * _dot(gradient, new_direction)
    moved = (best.x + step, value, gradient, aux, inverse, decrement)

    def choose(new: AnyArray, old: AnyArray) -> AnyArray:
        return xp.where(accept, new, old)

    pairs = zip(moved, best[:6], strict=True)
    kept = [choose(*pair) if hasattr(pair[0], "shape") else pair[0] and jax.tree.map(choose, *pair) for pair in pairs]

    parabola = -0.5 * slope / (value - best.value - slope)
    shorter = length * xp.where(finite, xp.clip(parabola, 0.1, 0.5), 0.1)
    full = xp.minimum(1.0, max_step / xp.max(xp.abs(new_direction), axis=0))
    evaluations = best.evaluations + running
    status = xp.where(evaluations >= max_evaluations, Status.OUT_OF_EVALUATIONS.value, Status.RUNNING.value)
    status = xp.where(~accept & (-slope < 1e-3 * tolerance), Status.STALLED.value, status)
    status = xp.where(~finite & (evaluations == 1), Status.NOT_FINITE.value, status)
    status = xp.where(accept & (xp.abs(decrement) < tolerance), Status.CONVERGED.value, status)
    return Descent(
        Minimum._make((*kept, evaluations, xp.where(running, status, best.status).astype(np.int32))),
        xp.where(accept, new_direction, direction),
        xp.where(accept, full, shorter),
    )


def _dot(left: Array, right: Array) -> Array:
    return (left * right).sum(0)


def _bfgs_update(inverse: Array, step: Array, change: Array, expected_change: Array) -> Array:
    """H ← (I − s y'/s'y) H (I − y s'/s'y) + s s'/s'y, with Powell's damping of y to keep H positive definite."""
    curvature, expected = _dot(step, change), _dot(step, expected_change)
    xp, flat = namespace(step), curvature < _LEAST_CURVATURE * expected
    share = xp.where(flat, (1 - _LEAST_CURVATURE) * expected / (expected - curvature), 1.0)
    change = share * change + (1 - share) * expected_change
    rate = xp.where(expected > 0, 1 / xp.maximum(curvature, _LEAST_CURVATURE * expected), 0.0)
    image = _dot(inverse, change[:, None])
    along = rate * (0.5 * (1 + rate * _dot(change, image)) * step - image)
    return inverse + step[:, None] * along[None] + along[:, None] * step[None]


def minimize_lbfgs(
    objective: Callable[[Array], Array], start: Array, *, tolerance: ArrayLike = 1e-9, max_iterations: int = 500
) -> Array:
    """Return the point that Optax's L-BFGS reaches, stopping when an iteration gains less than `tolerance`.

    Its Wolfe line search is surer than that of `minimize`, but several times slower under `vmap`. It is the
    second try for one fit, whose end point `minimize` then judges.
    """
    import optax

    solver = optax.lbfgs()
    evaluate = optax.value_and_grad_from_state(objective)

    def iterate(state: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        x, memory, _ = state
        value, gradient = evaluate(x, state=memory)
        update, memory = solver.update(gradient, memory, x, value=value, grad=gradient, value_fn=objective)
        gain = value - optax.tree.get(memory, "value")
        return jnp.where(gain > 0, x + update, x), memory, gain

    def unfinished(state: tuple[Array, Any, Array]) -> Array:
        return (state[2] > tolerance) & (optax.tree.get(state[1], "count") < max_iterations)

    return jax.lax.while_loop(unfinished, iterate, (start, solver.init(start), jnp.full((), jnp.inf, start.dtype)))[0]
