"""Adaptive quadrature over the effects of one grouping factor, or of a chain of nested ones, in pure JAX.

With h(u) = log p(y | u) − u'u / 2, a centre c and RR' = H⁻¹ in a group, its likelihood is

    det R Σ_q w_q exp(h(c + Rz_q) + z_q'z_q / 2)

In a chain, R is block triangular: a node of an outer group moves the centres of the groups within it, and each of
those then has a sum of its own. The nodes are visited one at a time, so memory does not grow with their number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.elimination.effects import sum_groups
from jaxmix.mixed.elimination.products import sum_rows, to_rows
from jaxmix.mixed.generalized.integration.rules import Product, Rule
from jaxmix.mixed.generalized.modes import Effects, Groups
from jaxmix.mixed.generalized.rows import Response
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.lanes import across, diagonal, matmul, sweep, transpose
from jaxmix.numerics.precision import broadcasting

_TINY = 1e-300


class _Chain(NamedTuple):
    """`rules` has one for each level, the innermost first, up to that whose sum is being taken."""

    rules: tuple[Product, ...]
    groups: Groups
    response: Response

    @property
    def level(self) -> int:
        return len(self.rules) - 1

    def sum_rows(self, values: Array) -> Array:
        innermost = self.groups.order.nested[0]
        return sum_rows(values, self.groups.codes[innermost], self.groups.order.counts[innermost])

    def sum_innermost(self, values: Array) -> Array:
        """Add up values of the innermost groups by their groups at this level."""
        return sum_groups(values, self.groups.ancestors[self.level - 1][0], self.size) if self.level else values

    @property
    def size(self) -> int:
        return self.groups.order.counts[self.groups.order.nested[self.level]]


class _ByRow(NamedTuple):
    """`slopes` are the changes in η along each z."""

    predictor: Array
    slopes: Array
    others: dict[str, Array]


class _ByGroup(NamedTuple):
    """Each innermost group's part of c and of R, with its own effects first and then those of the groups around it."""

    centre: Array
    root: Array


def lower_triangular(factor: Array) -> Array:
    """The triangular square root of ΛΛ'. A coarse rule is not invariant to turning u, so this fixes its axes."""
    columns = list(transpose(factor))
    for i, j in zip(*np.triu_indices(len(factor), 1), strict=True):
        kept, lost = columns[i][i], columns[j][i]
        kept = jnp.where(kept**2 + lost**2 < 1e-200, 1.0, kept)
        cos, sin = jnp.stack([kept, lost]) * jax.lax.rsqrt(kept**2 + lost**2)
        columns[i], columns[j] = cos * columns[i] + sin * columns[j], cos * columns[j] - sin * columns[i]
    return jnp.stack(columns, axis=1)


def posterior_root(gram: Array) -> tuple[Array, Array]:
    """The lower triangular R with RR' = (gram + I)⁻¹ and log det R, for arrays of shape (k, k, groups, lanes)."""
    precision = gram + across(np.eye(len(gram)), gram)
    if len(gram) == 1:
        return jax.lax.rsqrt(precision), -jnp.log(precision[0, 0]) / 2
    root = inverse_root(precision[::-1, ::-1].reshape(len(gram), len(gram), -1), 0.0)[0][::-1, ::-1].reshape(gram.shape)
    return root, jnp.log(jnp.prod(diagonal(root), axis=0))


def log_integral(
    rule: Rule,
    groups: Groups,
    response: Response,
    fixed: Array,
    loadings: Sequence[Array],
    centres: Effects,
    weights: Array,
) -> Array:
    """Each lane's log ∫ p(y | u) φ(u) du, by rules at `centres` whose curvature is that of the rows' `weights`."""
    levels, predictor = groups.order.nested, fixed + groups.random_part(loadings, centres)
    widths = [len(loadings[index]) for index in levels]
    rules = tuple(rule.product(level, width) for level, width in enumerate(widths))
    chain = _Chain(rules, groups, response)
    root, logdet = _chain_root(chain, widths, groups.products(loadings, weights).chain)
    outer = [centres[index][:, group] for index, (group, _) in zip(levels[1:], groups.ancestors, strict=True)]
    stacked = jnp.concatenate([loadings[index] for index in levels])
    slopes = matmul(transpose(to_rows(root, groups.codes[levels[0]])), stacked[:, None])[:, 0]
    others = {name: values + jnp.zeros((1, *predictor.shape[1:])) for name, values in response.others.items()}
    peak = chain.sum_rows(response.loglik(predictor)) - jnp.sum(centres[levels[0]] ** 2, axis=0) / 2
    peak, by_group = jax.lax.stop_gradient(peak), _ByGroup(jnp.concatenate([centres[levels[0]], *outer]), root)
    sums = _log_sums(chain, peak, _ByRow(predictor, slopes, others), by_group)
    return logdet + jnp.sum(peak, axis=0) + jnp.sum(sums, axis=0)


def within_prior(gram: Array) -> Array:
    """Raise each eigenvalue λ of gram + I by (1 + λ)⁻⁸, which matters only well below one.

    Rows of negative curvature can leave a mode all but flat, while the posterior's tails stay within the prior's.
    """
    shrunk = sweep(gram + 2 * across(np.eye(len(gram)), gram), len(gram)).inverse
    for _ in range(3):
        shrunk = matmul(shrunk, shrunk)
    return gram + shrunk


def _chain_root(chain: _Chain, widths: Sequence[int], gram: Array, level: int = 0) -> tuple[Array, Array]:
    """R for each group of a level, from the products of its effects and those around it, and each lane's log det."""
    groups, width = chain.groups, widths[level]
    own = gram[:width, :width]
    root, logdet = posterior_root(own if chain.response.family.concave else within_prior(own))
    if level + 1 == len(widths):
        return root, jnp.sum(logdet, axis=0)
    coupling, parents = matmul(transpose(root), gram[:width, width:]), groups.parents[level]
    left = gram[width:, width:] - matmul(transpose(coupling), coupling)
    count = groups.order.counts[groups.order.nested[level + 1]]
    around, outer_logdet = _chain_root(chain, widths, sum_groups(left, parents, count), level + 1)
    around = around[:, :, parents]
    upper = jnp.concatenate([root, -matmul(root, matmul(coupling, around))], axis=1)
    lower = jnp.concatenate([jnp.zeros_like(transpose(coupling)), around], axis=1)
    return jnp.concatenate([upper, lower]), jnp.sum(logdet, axis=0) + outer_logdet


def _exponent(chain: _Chain, peak: Array, index: Array, rows: _ByRow, by_group: _ByGroup) -> Array:
    """The logarithm of one node's term in each group's sum. The innermost are measured from their `peak`."""
    node, log_weight = chain.rules[-1].node(index)
    first = len(rows.slopes) - len(node)
    predictor = rows.predictor + sum(z * rows.slopes[j] for j, z in enumerate(node, first))
    effects = by_group.centre + sum(z * by_group.root[:, j] for j, z in enumerate(node, first))
    prior = jnp.sum(effects[first:] ** 2, axis=0) / 2
    if not chain.level:
        loglik = chain.response._replace(others=rows.others).loglik(predictor)
        return chain.sum_rows(loglik) - prior - peak + log_weight
    within = (
        _ByRow(predictor, rows.slopes[:first], rows.others),
        _ByGroup(effects[:first], by_group.root[:first, :first]),
    )
    sums = _log_sums(chain._replace(rules=chain.rules[:-1]), peak, *within)
    parents, (_, share) = chain.groups.parents[chain.level - 1], chain.groups.ancestors[chain.level - 1]
    return sum_groups(sums, parents, chain.size) - chain.sum_innermost(share * prior) + log_weight


def _add_nodes(
    chain: _Chain, peak: Array, arguments: tuple[_ByRow, _ByGroup], differentiate: bool
) -> tuple[Array, ...]:
    """Each group's logarithm of its sum, the scaled sum, and beside that its derivatives in the `arguments`."""
    innermost = chain.groups.codes[chain.groups.order.nested[0]]

    def add(index: Array, state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        largest, total, gradients = state
        exponent, pull_back = jax.vjp(lambda own: _exponent(chain, peak, index, *own), arguments)
        if chain.level:
            # A sum over thousands of inner groups has no safe scale that is known beforehand.
            largest, shrink = (raised := jnp.maximum(largest, exponent)), jnp.exp(largest - raised)
            total, by_group = shrink * total, shrink[chain.groups.ancestors[chain.level - 1][0]]
            scales = (to_rows(by_group, innermost), by_group)[: len(gradients)]
            gradients = tuple(jax.tree.map(by.__mul__, own) for by, own in zip(scales, gradients, strict=True))
        term = jnp.exp(exponent - largest if chain.level else exponent)
        return largest, total + term, gradients and jax.tree.map(jnp.add, gradients, pull_back(term)[0])

    nothing = jnp.zeros((chain.size, peak.shape[-1]), peak.dtype)
    start = (
        nothing - (1 / _TINY if chain.level else 0.0),
        nothing,
        jax.tree.map(jnp.zeros_like, arguments * differentiate),
    )
    largest, total, gradients = jax.lax.fori_loop(0, chain.rules[-1].size, add, start)
    return largest + jnp.log(total + _TINY), total + _TINY, *gradients


@jax.custom_jvp
def _log_sums(chain: _Chain, peak: Array, rows: _ByRow, by_group: _ByGroup) -> Array:
    return _add_nodes(chain, peak, (rows, by_group), differentiate=False)[0]


@_log_sums.defjvp
@broadcasting
def _log_sums_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Every entry of the arguments bears on one group, so its derivative is summed over the nodes beside the total."""
    chain, peak, *_ = primals
    value, total, *gradients = _add_nodes(chain, peak, primals[2:], differentiate=True)
    rows, by_group = map(jax.tree.leaves, jax.tree.map(jnp.multiply, tuple(gradients), tangents[2:]))
    changes = [*map(chain.sum_rows, rows), *by_group]
    return value, chain.sum_innermost(sum(own.reshape(-1, *peak.shape).sum(0) for own in changes)) / total
