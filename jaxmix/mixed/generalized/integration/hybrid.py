"""Quadrature over the effects u of one grouping factor, and Laplace's approximation over the rest, v, in pure JAX.

Integrating u out leaves F(v), whose gradient holds each row's mean score under the posterior of u given v. Its
curvature holds E W − Cov(score), which joins all the rows of a group. Were the scores linear in h′(u), that would be
just what eliminating u under the weights E W leaves (Stein's identity). What else they vary is taken off those weights,
so that the diagonal is right. The usual elimination, dense or sparse, then serves F too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.mixed.elimination.effects import identities
from jaxmix.mixed.elimination.products import to_rows
from jaxmix.mixed.generalized.integration.one_factor import Factor, integrate
from jaxmix.mixed.generalized.integration.rules import Product, Rule
from jaxmix.mixed.generalized.modes import Effects, Groups
from jaxmix.mixed.generalized.rows import Response
from jaxmix.numerics.lanes import matmul, transpose

_TINY = 1e-30
# A rule that is too coarse can overrate the variance of a score, and must not make F convex.
_MOST_TAKEN = 0.9
_MOST_CANCELLED = 0.6
_STEPS_TO_MODE = 20


class Centred(NamedTuple):
    """The `effects` at the maximum of F, the rows' mean `score` and `weights` there, and that maximum."""

    effects: Effects
    score: Array
    weights: Array
    value: Array


def log_integral(
    rule: Rule, groups: Groups, response: Response, fixed: Array, loadings: Sequence[Array], modes: Effects
) -> Array:
    """Each lane's F(v̂) − log det(−F″) / 2."""
    (index, *_), centred = rule.scheme.levels, recentre(rule, groups, response, fixed, loadings, modes, steps=2)
    own = Factor(groups.codes[index], loadings[index], modes[index]).root(centred.weights)[1]
    return (
        centred.value - own - groups.eliminate(identities(loadings), groups.products(loadings, centred.weights))[1] / 2
    )


def recentre(
    rule: Rule, groups: Groups, response: Response, fixed: Array, loadings: Sequence[Array], modes: Effects, steps: int
) -> Centred:
    """Take Newton's steps on F from the joint modes. Their number is fixed, so the result is a smooth function."""
    index = rule.scheme.levels[0]
    nodes = rule.product(0, len(loadings[index]))

    def step(old: Centred, _: None) -> tuple[Centred, None]:
        grouping = Factor(groups.codes[index], loadings[index], old.effects[index])
        predictor = fixed + groups.random_part(loadings, old.effects)
        value, score, weights = _integrate(nodes, grouping, response, predictor, old.weights)
        penalized, collected = groups.penalized(old.effects), groups.collect(loadings, score)
        slopes = [(i != index) * (pull - own) for i, (pull, own) in enumerate(zip(collected, penalized, strict=True))]
        changes = _solve(groups, loadings, weights, slopes)
        for i, u in enumerate(old.effects):
            value += jnp.sum(slopes[i] * changes[i] - u * penalized[i], axis=(0, 1)) / 2 if i != index else 0.0
        return Centred(jax.tree.map(jnp.add, old.effects, changes), score, weights, value), None

    score, weights = response.derivatives(fixed + groups.random_part(loadings, modes))
    start = Centred(modes, score, weights, jnp.zeros(weights.shape[-1]))
    return jax.lax.scan(step, start, length=steps)[0] if steps > 1 else step(start, None)[0]


def given_the_rest(
    rule: Rule, groups: Groups, response: Response, fixed: Array, loadings: Sequence[Array], effects: Effects
) -> Effects:
    """Move u to its mode given v, from nearby."""
    index = rule.scheme.levels[0]

    def step(_: Array, effects: Effects) -> Effects:
        grouping = Factor(groups.codes[index], loadings[index], effects[index])
        score, weights = response.derivatives(fixed + groups.random_part(loadings, effects))
        root = grouping.root(jnp.maximum(weights, 0.0))[0]
        pull = matmul(transpose(root), (grouping.sum_rows(grouping.loadings * score) - grouping.centres)[:, None])
        change = matmul(root, pull)[:, 0] / (1 + jnp.sum(pull**2, axis=(0, 1))) ** 0.5
        return [own + change if i == index else own for i, own in enumerate(effects)]

    return jax.lax.fori_loop(0, _STEPS_TO_MODE, step, effects)


def _integrate(
    nodes: Product, grouping: Factor, response: Response, predictor: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Each lane's log ∫ over the grouping's effects, the rows' mean scores, and the weights that give F″."""
    value, score, variance, curvature = integrate(nodes, grouping, response, predictor, weights, moments=True)
    if response.is_stacked:
        # A stacked place's weight does not belong to its score alone.
        return value, score, curvature

    root, _, slopes = grouping.root(curvature, bounded=not response.family.concave)
    spread, moves = jnp.sum(slopes**2, axis=0), matmul(to_rows(root, grouping.codes), slopes[:, None])[:, 0]
    leverage = curvature * spread
    # This is how much of a change in the weights of a group's rows survives on the diagonal when u is eliminated.
    survives = jnp.maximum(1 - leverage - curvature * jnp.sum(moves**2, axis=0), (1 - leverage) ** 2 + _TINY)
    rest = (variance - curvature * leverage) / survives
    # The divisor keeps the group's curvature positive, and is exact for a group of one row.
    rest = rest / to_rows(1 + grouping.sum_rows(jnp.abs(rest) * spread), grouping.codes)
    if response.family.concave:
        return value, score, curvature - jnp.minimum(rest, _MOST_TAKEN * curvature)
    return value, score, _without_poles(grouping, curvature - rest)


def _without_poles(grouping: Factor, weights: Array) -> Array:
    """Shrink a group's negative weights, smoothly, so that they cancel only a share of its curvature.

    In a group with two modes they can cancel it all, and the search would run into the pole of its inverse.
    """
    positive, negative = jnp.maximum(weights, 0.0), jnp.maximum(-weights, 0.0)
    cancelled = grouping.sum_rows(negative * jnp.sum(grouping.root(positive)[2] ** 2, axis=0))
    return positive - negative * to_rows((1 + (cancelled / _MOST_CANCELLED) ** 4) ** -0.25, grouping.codes)


def _solve(groups: Groups, loadings: Sequence[Array], weights: Array, right: Effects) -> Effects:
    """H⁻¹r, with derivatives from H alone and not from its factor."""

    def multiply(u: Effects) -> Effects:
        pull = groups.collect(loadings, weights * groups.random_part(loadings, u))
        return jax.tree.map(jnp.add, groups.penalized(u), pull)

    products = groups.products(*jax.lax.stop_gradient((loadings, weights)))
    return jax.lax.custom_linear_solve(multiply, right, lambda _, r: groups.solve(products, r), symmetric=True)
