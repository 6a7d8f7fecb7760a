"""Delta: the conditional intercept at which a conditional probability averages to the marginal one.

Each function integrates over the `nodes` z with the given `weights`, and can be differentiated any number of times.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.marginalized.integration.formulas import first_guess
from jaxmix.numerics.linalg import solve
from jaxmix.numerics.precision import broadcasting
from jaxmix.numerics.roots import newton

_HUGE = 1e150

Linearized = tuple[Array, Callable[[Array], Array]]


def outer(values: Array, along_nodes: Array) -> Array:
    """`values[..., None] * along_nodes`. Its gradient is a matrix-vector product, several times faster than a sum."""
    return values[..., None] @ along_nodes[None]


def _odds_against(intercept: Array, sd: Array, nodes: Array) -> Array:
    """exp(−intercept − sd z). Exponentials at the nodes are the main cost; in this form all callers share one."""
    return jnp.minimum(jnp.exp(-intercept)[..., None] * jnp.exp(-sd[..., None] * nodes), _HUGE)


@jax.custom_jvp
def conditional_probability(event: Array, intercept: Array, sd: Array, nodes: Array) -> Array:
    """expit(intercept + sd z) at each node where `event` is true, and its complement where it is not."""
    against = _odds_against(intercept, sd, nodes)
    return jnp.where(event[..., None], 1.0, against) / (1 + against)


@conditional_probability.defjvp
@broadcasting
def _conditional_probability_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    event, _, _, nodes = primals
    p = conditional_probability(*primals)
    shift, stretch = (jnp.where(event, each, -each) for each in jnp.broadcast_arrays(*tangents[1:3]))
    return p, p * (1 - p) * (outer(shift, jnp.ones_like(nodes)) + outer(stretch, nodes))


@jax.custom_jvp
def logistic_delta(logit: Array, sd: Array, nodes: Array, weights: Array) -> Array:
    """Solve E expit(Δ + sd Z) = expit(logit), elementwise. The nodes must be symmetric about zero."""
    # Δ is odd in the logit, and the lower tail keeps its digits.
    lower = -jnp.abs(logit)
    against = jnp.exp(-sd[..., None] * nodes)
    return -jnp.sign(logit) * newton(_logistic_system, first_guess(lower, sd**2), (lower, against, weights))


def _logistic_system(delta: Array, arguments: tuple[Array, ...]) -> Linearized:
    logit, against, weights = arguments
    p = 1 / (1 + jnp.exp(-delta)[..., None] * against)
    mean, square = p @ weights, (p * p) @ weights
    return jnp.log(mean / (1 - mean)) - logit, lambda residual: residual * (1 - mean) / (1 - square / mean)


@logistic_delta.defjvp
@broadcasting
def _logistic_delta_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """E[p(1 − p)] dΔ = μ(1 − μ) d logit − E[p(1 − p) Z] d sd. Written out, it keeps no array over the nodes."""
    logit, sd, nodes, weights = primals
    delta = logistic_delta(*primals)
    against = _odds_against(delta, sd, nodes)
    slopes = against / (1 + against) ** 2
    mean, moment = slopes @ weights, slopes @ (weights * nodes)
    variance = jax.nn.sigmoid(logit) * jax.nn.sigmoid(-logit)
    return delta, variance / mean * tangents[0] - moment / mean * tangents[1]


def multinomial_delta(logits: Array, odds: list[Array], weights: Array) -> Array:
    """Solve E softmax(Δ + b) = softmax(logits), where the baseline category has a logit of zero.

    `logits` and Δ have shape (..., categories − 1), and `odds` holds each category's exp(b), of shape (..., nodes).
    """
    # Rows mostly share their odds, and then matrix products solve all at once. That leaves each row one step to take.
    common = jax.lax.stop_gradient((logits, [each.reshape(-1, len(weights))[0] for each in odds], weights))
    return newton(_multinomial_system, newton(_multinomial_system, common[0], common), (logits, odds, weights))


def _multinomial_system(delta: Array, arguments: tuple[Any, ...]) -> Linearized:
    logits, odds, weights = arguments
    size, level = logits.shape[-1], jnp.exp(delta)
    baseline = 1 / sum((level[..., k, None] * odds[k] for k in range(size)), jnp.ones(()))

    def average(rows: Array, factors: list[Array]) -> Array:
        if factors[0].ndim == 1:
            return rows @ (jnp.stack(factors) * weights).T
        return jnp.stack([(rows * each) @ weights for each in factors], axis=-1)

    mean = level * average(baseline, odds)
    products = [odds[max(pair)] * odds[min(pair)] for pair in np.ndindex(size, size)]
    pairs = average(baseline**2, products).reshape(*mean.shape, size)

    def step(residual: Array) -> Array:
        curvature = mean[..., None] * jnp.eye(size) - level[..., None] * pairs * level[..., None, :]
        return solve(curvature, mean * (residual - jnp.sum(mean * residual, axis=-1, keepdims=True)))

    return jnp.log(mean / (baseline @ weights)[..., None]) - logits, step


def transition_delta(logit: Array, gamma: Array, shift: Array, previous: Array, weights: Array) -> Array:
    """Solve E[m expit(Δ + γ + b) + (1 − m) expit(Δ + b)] = expit(logit).

    `shift` is b and `previous` is m = P(previous response is 1 | b), both of shape (..., nodes).
    """
    # Where ones are the common response, solve for the zeros, whose small probability keeps its digits.
    sign = jnp.where(logit > 0, -1.0, 1.0)
    variance = (shift**2) @ weights
    start = sign * (first_guess(logit, variance) - gamma * (previous @ weights))
    arguments = (sign * logit, jnp.exp(-sign * gamma), jnp.exp(-sign[..., None] * shift), previous, weights)
    return sign * newton(_transition_system, jax.lax.stop_gradient(start), arguments)


def _transition_system(delta: Array, arguments: tuple[Array, ...]) -> Linearized:
    logit, carried, against, previous, weights = arguments
    against = jnp.exp(-delta)[..., None] * against
    after_one, after_zero = 1 / (1 + carried[..., None] * against), 1 / (1 + against)
    mean = (previous * after_one + (1 - previous) * after_zero) @ weights
    slope = (previous * after_one * (1 - after_one) + (1 - previous) * after_zero * (1 - after_zero)) @ weights
    residual = jnp.log(mean / (1 - mean)) - logit
    # A strong γ leaves a plateau between the two curves, from which a full step would fly off.
    return residual, lambda r: r / jnp.maximum(slope / (mean * (1 - mean)), jax.lax.stop_gradient(abs(residual)) / 2)
