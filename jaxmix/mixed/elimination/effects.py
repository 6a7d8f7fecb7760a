"""Blocked elimination of the random effects from cross-products, in pure JAX.

With b = Λu, the penalized cross-product of the columns [Z border] is [[Λ'Z'ZΛ + I, Λ'Z'border], [·, border'border]].
Eliminating u gives log det(Λ'Z'ZΛ + I) and the Schur complement border'V⁻¹border, where V = I + ZΛΛ'Z'. A chain of
nested factors is block diagonal and goes group by group, innermost first. The crossed remainder goes to a
`Factorization`.

Arrays have their matrix axes first, then groups, then one axis of lanes (see `numerics.lanes`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.elimination.factorization import Dense, Factorization
from jaxmix.mixed.elimination.pairs import SparseCoupling
from jaxmix.numerics.lanes import across, matmul, sweep, transpose

_LARGEST_ELEMENTWISE = 8


@jax.tree_util.register_static
@dataclass(frozen=True)
class Order:
    """The groupings in the `nested` chain, innermost first, and the `crossed` ones, with every one's group count."""

    nested: tuple[int, ...]
    crossed: tuple[int, ...]
    counts: tuple[int, ...]
    factorization: Factorization = field(default_factory=Dense)


class Products(NamedTuple):
    """The cross-products of [Z border]. Crossed effects are ordered by grouping, effect and group.

    `dense` has those of [crossed effects, border] with themselves: (m, m, lanes). `chain` has, for each innermost
    group, those of the K nested effects with [nested effects, crossed effects, border]: (K, K + m, groups, lanes).
    It may leave out the columns of the crossed effects, which `sparse` then holds.
    """

    dense: Array
    chain: Any = None
    sparse: SparseCoupling | None = None


def eliminate_effects(
    factors: Sequence[Array], order: Order, parents: Sequence[Array], products: Products
) -> tuple[Array, Array]:
    """Return border'V⁻¹border, of shape (border, border, lanes), and log det V.

    `factors` holds each grouping's Λ, of shape (k, k, lanes). `parents[i]` maps the groups of the i-th nested factor
    to those of the next.
    """
    _, dense, logdet = _eliminate_nested(factors, order, parents, products)
    if not order.crossed:
        return dense, logdet
    border, crossed_logdet = order.factorization.eliminate(*_penalize_crossed(factors, order, dense))
    return border, logdet + crossed_logdet


def inverse_form(order: Order, parents: Sequence[Array], products: Products, right: Sequence[Array]) -> Array:
    """Return r'(Z'Z + I)⁻¹r from products without a border, and each grouping's part of r, (k, groups, lanes).

    As a border, r would share its arrays with the crossed effects, and its gradient would cost as much as theirs.
    """
    factors, chain = identities(right), products.chain
    steps, dense, _ = _eliminate_nested(factors, order, parents, products)
    lanes = dense.shape[-1]
    crossed = jnp.concatenate([jnp.zeros((0, lanes)), *(right[index].reshape(-1, lanes) for index in order.crossed)])
    total, carried = jnp.zeros(lanes), jnp.zeros((len(chain), *chain.shape[2:]) if steps else ())
    for level, (gain, coupling, sparse) in enumerate(steps):
        own, carried = right[order.nested[level]] + carried[: len(gain)], carried[len(gain) :]
        head = matmul(gain, own[:, None])
        total += jnp.sum(own * head[:, 0], axis=(0, 1))
        if sparse is not None:
            crossed -= sparse.times(head, len(crossed))[:, 0]
        elif order.crossed:
            crossed -= _sum_products(coupling[:, len(carried) :], head)[:, 0]
        if len(carried):
            carried -= matmul(transpose(coupling[:, : len(carried)]), head)[:, 0]
            carried = sum_groups(carried, parents[level], order.counts[order.nested[level + 1]])
    if order.crossed:
        penalized, _ = _penalize_crossed(factors, order, dense)
        total += jnp.sum(crossed * order.factorization.solve(penalized, crossed), axis=0)
    return total


def identities(like: Sequence[Array]) -> list[Array]:
    """A Λ of one for each grouping, from arrays of shape (k, ..., lanes)."""
    return [jnp.broadcast_to(np.eye(len(a))[:, :, None], (len(a), len(a), a.shape[-1])) for a in like]


class _Step(NamedTuple):
    """One level's Λ(Λ'Z'ZΛ + I)⁻¹Λ', and its coupling to the rest, in the two parts of `Products`."""

    gain: Array
    coupling: Array
    sparse: SparseCoupling | None


def _eliminate_nested(
    factors: Sequence[Array], order: Order, parents: Sequence[Array], products: Products
) -> tuple[list[_Step], Array, Array]:
    """Return each level's step, what is left of `dense`, and log det."""
    steps, logdet, (dense, chain, sparse) = [], jnp.zeros(()), products
    for level, grouping in enumerate(order.nested):
        factor = factors[grouping][:, :, None]
        width = len(factor)
        penalized = matmul(transpose(factor), matmul(chain[:width, :width], factor))
        swept = sweep(penalized + across(np.eye(width), penalized), width)
        gain, coupling = matmul(factor, matmul(swept.inverse, transpose(factor))), chain[:width, width:]
        own = sparse and sparse._replace(values=sparse.values[:, :, :width])
        steps.append(_Step(gain, coupling, own))
        taken = weigh_groups(coupling, gain, len(chain) - width, own, len(dense))
        logdet, dense = logdet + jnp.sum(swept.logdet, axis=0), dense - taken.dense
        if level + 1 < len(order.nested):
            crossed = len(dense) + len(chain) - chain.shape[1]
            left = chain[width:, width:] - taken.chain
            chain = sum_groups(left, parents[level], order.counts[order.nested[level + 1]])
            if sparse and taken.sparse:
                rest = sparse._replace(values=sparse.values[:, :, width:] - taken.sparse.values)
                chain, sparse = rest.pass_up(chain, crossed)
    return steps, dense, logdet


def _penalize_crossed(factors: Sequence[Array], order: Order, dense: Array) -> tuple[Array, int]:
    """Λ' dense Λ with the identity added for the crossed effects, and their number."""
    crossed = [(factors[grouping], order.counts[grouping]) for grouping in order.crossed]
    size = sum(len(factor) * count for factor, count in crossed)
    penalty = jnp.eye(len(dense), dtype=dense.dtype) * (np.arange(len(dense)) < size)
    return _scale_crossed(dense, crossed, size) + penalty[:, :, None], size


def weigh_groups(
    coupling: Array, weight: Array, nested: int, sparse: SparseCoupling | None = None, size: int = 0
) -> Products:
    """Form C_g' W_g C_g from C of shape (k, nested + m, groups, lanes) and W of shape (k, k, groups, lanes).

    Return its first `nested` rows for each group, and the sum over groups of its last m rows and columns.
    With `sparse`, C lacks the columns of the crossed effects, and `size` is m with those.
    """
    weighted = matmul(weight, coupling)
    upper = matmul(transpose(coupling[:, :nested]), weighted)
    corner = _sum_products(coupling[:, nested:], weighted[:, nested:])
    if sparse is None:
        return Products(corner, upper)
    dense = sparse.quadratic(weight, size - len(corner))
    if len(corner):
        side = sparse.times(weighted[:, nested:], len(dense))
        dense = jnp.concatenate([jnp.concatenate([dense, side], 1), jnp.concatenate([transpose(side), corner], 1)])
    return Products(dense, upper, sparse._replace(values=sparse.weighted(transpose(weighted[:, :nested]))))


def _sum_products(left: Array, right: Array) -> Array:
    """Σ left_g'right_g, for arrays of shape (k, columns, groups, lanes)."""
    if left.shape[1] <= _LARGEST_ELEMENTWISE and left.shape[-1] > 1:
        return jnp.sum(matmul(transpose(left), right), axis=2)
    if left.shape[-1] == right.shape[-1] == 1:
        # One product for each effect needs no transposed copies.
        return jnp.sum(jnp.einsum("aig,ajg->aij", left[..., 0], right[..., 0]), axis=0)[..., None]
    return jnp.einsum("aigl,ajgl->ijl", left, right)


def sum_groups(values: Array, parent: Array, count: int) -> Array:
    """Add up values of shape (..., groups, lanes) by each group's parent."""
    return jnp.moveaxis(jax.ops.segment_sum(jnp.moveaxis(values, -2, 0), parent, count), 0, -2)


def _scale_crossed(dense: Array, crossed: Sequence[tuple[Array, int]], size: int) -> Array:
    """Λ' dense Λ, where Λ is each factor repeated over its groups, and the identity on the border."""
    lanes = crossed[0][0].shape[-1]
    if all(len(factor) == 1 for factor, _ in crossed):
        repeated = [jnp.broadcast_to(factor[0], (count, lanes)) for factor, count in crossed]
        scale = jnp.concatenate([*repeated, jnp.ones((len(dense) - size, lanes), dense.dtype)])
        return scale[:, None] * dense * scale[None]

    def scale_rows(matrix: Array) -> Array:
        parts, first = [], 0
        for factor, count in crossed:
            rows = matrix[first : first + len(factor) * count].reshape(len(factor), -1, lanes)
            parts.append(matmul(transpose(factor), rows).reshape(-1, len(matrix), lanes))
            first += len(factor) * count
        return jnp.concatenate([*parts, matrix[size:]])

    return scale_rows(transpose(scale_rows(dense)))
