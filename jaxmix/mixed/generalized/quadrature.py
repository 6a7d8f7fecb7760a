"""Adaptive Gauss-Hermite quadrature over the effects of one grouping factor, in pure JAX.

With the modes û and RR' = H⁻¹ in a group, its likelihood is Laplace's times

    Σ_q w_q exp(h(û + Rz_q) − h(û) + z_q'z_q / 2)

The nodes are visited one at a time and their number is data. So memory does not grow with it, and a finer rule
needs no compilation.
"""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from jaxmix.mixed.elimination.products import sum_rows, to_rows
from jaxmix.mixed.generalized.modes import Groups, Response
from jaxmix.numerics.arrays import pad
from jaxmix.numerics.lanes import matmul, transpose
from jaxmix.numerics.precision import broadcasting

LADDERS = {1: (9, 15, 25, 41, 67, 109, 177, 287), 2: (5, 9, 15, 25, 41, 67)}
"""By the number of effects, the nodes per effect of the rules that are tried in turn."""


class Rule(NamedTuple):
    """A ladder of rules, with its rungs on a last axis, and the `rung` that each lane uses.

    Each has `count` of the `nodes`, (size, effects, rungs), and of the `log_weights`, which are log w + z'z/2.
    """

    nodes: Any
    log_weights: Any
    count: Any
    rung: Any


@cache
def gauss_hermite_rules(ladder: tuple[int, ...], effects: int) -> Rule:
    """The product rules with these numbers of nodes per effect, padded to the sizes of the whole ladder."""
    size, rungs = LADDERS[effects][-1] ** effects, len(LADDERS[effects])
    nodes, log_weights = np.zeros((size, effects, rungs)), np.full((size, rungs), -np.inf)
    for rung, each in enumerate(ladder):
        points, weights = special.roots_hermitenorm(each)
        index = np.indices((each,) * effects).reshape(effects, -1).T
        nodes[: len(index), :, rung] = points[index]
        log_weights[: len(index), rung] = (np.log(weights / weights.sum()) + points**2 / 2)[index].sum(1)
    return Rule(nodes, log_weights, pad(np.array(ladder, np.int32) ** effects, rungs), np.zeros(1, np.int32))


class _ByRow(NamedTuple):
    predictor: Array
    slopes: Array
    others: dict[str, Array]


class _ByGroup(NamedTuple):
    """`peak` is h(û), and `root` is R."""

    modes: Array
    root: Array
    peak: Array


def lower_triangular(factor: Array) -> Array:
    """The triangular square root of ΛΛ'. A coarse rule is not invariant to turning u, so this fixes its axes."""
    if len(factor) == 1:
        return factor
    vanishes = jnp.sum(factor[0] ** 2, axis=0) < 1e-200
    first = jnp.where(vanishes, np.array([[1.0], [0.0]]), factor[0])
    cos, sin = first * jax.lax.rsqrt(jnp.sum(first**2, axis=0))
    return matmul(factor, jnp.stack([jnp.stack([cos, -sin]), jnp.stack([sin, cos])]))


def correction(
    rule: Rule, groups: Groups, response: Response, predictor: Array, loadings: Array, modes: Array, gram: Array
) -> Array:
    """What quadrature adds to Laplace's log-likelihood. `gram` is each group's A'WA, (k, k, groups, lanes)."""
    (codes,), (count,) = groups.codes, groups.order.counts
    root = _inverse_root(gram)
    slopes = matmul(transpose(to_rows(root, codes)), loadings[:, None])[:, 0]
    peak = sum_rows(response.loglik(predictor), codes, count) - jnp.sum(modes**2, axis=0) / 2
    others = {name: values + jnp.zeros(predictor.shape[1:]) for name, values in response.others.items()}
    return _log_sums(rule, groups, response, _ByRow(predictor, slopes, others), _ByGroup(modes, root, peak))


def _inverse_root(gram: Array) -> Array:
    """The lower triangular R with RR' = (gram + I)⁻¹, for one or two effects."""
    last = jax.lax.rsqrt(gram[-1, -1] + 1)
    if len(gram) == 1:
        return last[None, None]
    slope = gram[0, 1] * last**2
    first = jax.lax.rsqrt(gram[0, 0] + 1 - slope * gram[0, 1])
    return jnp.stack([jnp.stack([first, jnp.zeros_like(first)]), jnp.stack([-slope * first, last])])


def _term(rule: Rule, groups: Groups, response: Response, index: Array, rows: _ByRow, by_group: _ByGroup) -> Array:
    """One node's term of each group's sum."""
    node = rule.nodes[index][:, rule.rung]
    predictor = rows.predictor + sum(z * slope for z, slope in zip(node, rows.slopes, strict=True))
    effects = by_group.modes + sum(z * by_group.root[:, j] for j, z in enumerate(node))
    loglik = sum_rows(response._replace(others=rows.others).loglik(predictor), groups.codes[0], len(by_group.peak))
    return jnp.exp(loglik - jnp.sum(effects**2, axis=0) / 2 - by_group.peak + rule.log_weights[index, rule.rung])


@jax.custom_jvp
def _log_sums(rule: Rule, groups: Groups, response: Response, rows: _ByRow, by_group: _ByGroup) -> Array:
    def add(index: Array, total: Array) -> Array:
        return total + _term(rule, groups, response, index, rows, by_group)

    return jnp.sum(
        jnp.log(jax.lax.fori_loop(0, rule.count[rule.rung].max(), add, jnp.zeros_like(by_group.peak))), axis=0
    )


@_log_sums.defjvp
@broadcasting
def _log_sums_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Every entry of the arguments bears on one group, so its derivative is summed over the nodes beside the total."""
    rule, groups, response, rows, by_group = primals

    def add(index: Array, sums: Any) -> Any:
        term, pull_back = jax.vjp(lambda *arguments: _term(rule, groups, response, index, *arguments), rows, by_group)
        return jax.tree.map(jnp.add, sums, (term, *pull_back(jnp.ones_like(term))))

    zeros = jax.tree.map(jnp.zeros_like, (by_group.peak, rows, by_group))
    total, *gradients = jax.lax.fori_loop(0, rule.count[rule.rung].max(), add, zeros)
    scales = (to_rows(1 / total, groups.codes[0]), 1 / total)
    changes = [
        jnp.sum((scale * gradient * tangent).reshape(-1, total.shape[-1]), axis=0)
        for scale, own, moved in zip(scales, gradients, tangents[3:], strict=True)
        for gradient, tangent in zip(jax.tree.leaves(own), jax.tree.leaves(moved), strict=True)
    ]
    return jnp.sum(jnp.log(total), axis=0), sum(changes[1:], changes[0])
