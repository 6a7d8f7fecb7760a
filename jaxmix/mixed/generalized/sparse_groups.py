"""The groups of a generalized model whose effects all go to a sparse factor. Each row is a tile of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.elimination.effects import Order, sum_groups
from jaxmix.mixed.elimination.sparse import Rows, Sparse
from jaxmix.mixed.generalized.modes import Effects, Groups
from jaxmix.numerics.lanes import extended, matmul, transpose


class SparseGroups(NamedTuple):
    """It has the methods of `Groups`, with `Rows` in place of the products.

    `precisions` has for each pedigree the rows, columns and values of its inverse relationship matrix, or None.
    """

    order: Order
    codes: tuple[Any, ...]
    factorization: Sparse
    precisions: tuple[Any, ...]

    @property
    def _groups(self) -> Groups:
        return Groups(self.order, self.codes, (), (), None)

    def random_part(self, loadings: Sequence[Array], effects: Effects) -> Array:
        return self._groups.random_part(loadings, effects)

    def collect(self, loadings: Sequence[Array], rows: Array) -> Effects:
        return self._groups.collect(loadings, rows)

    def penalized(self, effects: Effects) -> Effects:
        return [
            u if own is None else sum_groups(u[:, own[1]] * own[2][:, None], own[0], u.shape[1])
            for u, own in zip(effects, self.precisions, strict=True)
        ]

    def products(self, loadings: Sequence[Array], weights: Array, border: Array | None = None) -> Rows:
        lanes, flat = weights.shape[-1], [own[:, 0] for own in loadings]
        if border is None:
            size = sum(len(own) * count for own, count in zip(flat, self.order.counts, strict=True))
            return Rows(flat, weights[0], jnp.zeros((size, 0, lanes)), jnp.zeros((0, 0, lanes)))
        weighted = border * weights
        side = _joined([own.swapaxes(1, 2) for own in self.collect([own[:, None] for own in loadings], weighted)])
        return Rows(flat, weights[0], side, matmul(weighted[:, 0], transpose(border[:, 0])))

    def with_column(self, rows: Rows, right: Effects, *border: Array) -> Rows:
        last = jnp.concatenate([*border, jnp.zeros_like(rows.weights[:1])])
        side = jnp.concatenate([rows.side, _joined(right)[:, None]], axis=1)
        return rows._replace(side=side, corner=extended(rows.corner, last))

    def eliminate(self, factors: Sequence[Array], rows: Rows) -> tuple[Array, Array]:
        def scaled(arrays: Sequence[Array]) -> list[Array]:
            return [jnp.einsum("abl,a...l->b...l", factor, own) for factor, own in zip(factors, arrays, strict=True)]

        side = _joined(scaled(self._split(rows.side, rows)))
        return self.factorization.eliminate(rows._replace(loadings=scaled(rows.loadings), side=side), len(side))

    def solve(self, rows: Rows, right: Effects) -> Effects:
        return self._split(self.factorization.solve(rows, _joined(right)), rows)

    def _split(self, joined: Array, rows: Rows) -> Effects:
        shapes = [(len(own), count) for own, count in zip(rows.loadings, self.order.counts, strict=True)]
        parts = jnp.split(joined, np.cumsum(np.prod(shapes, axis=1))[:-1])
        return [part.reshape(*shape, *joined.shape[1:]) for part, shape in zip(parts, shapes, strict=True)]


def _joined(effects: Sequence[Array]) -> Array:
    """Each grouping's (k, groups, ...) as one array, (effects, ...)."""
    return jnp.concatenate([own.reshape(len(own) * own.shape[1], *own.shape[2:]) for own in effects])
