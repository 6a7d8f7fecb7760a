"""The groups of a generalized model in which some are related by a dense K = LL'. Their effects are L times the u."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxmix.mixed.elimination.effects import Order, Products
from jaxmix.mixed.elimination.related import Roots
from jaxmix.mixed.generalized.modes import Effects, Groups


class RelatedGroups(NamedTuple):
    """It has the methods of `Groups`. `roots` has each grouping's L, or None."""

    independent: Groups
    roots: tuple[Any, ...]

    @property
    def order(self) -> Order:
        return self.independent.order

    def penalized(self, effects: Effects) -> Effects:
        return effects

    def random_part(self, loadings: Sequence[Array], effects: Effects) -> Array:
        mixed = [u if root is None else root @ u for root, u in zip(self.roots, effects, strict=True)]
        return self.independent.random_part(loadings, mixed)

    def collect(self, loadings: Sequence[Array], rows: Array) -> Effects:
        sums = self.independent.collect(loadings, rows)
        return [own if root is None else root.T @ own for root, own in zip(self.roots, sums, strict=True)]

    def products(self, loadings: Sequence[Array], weights: Array, border: Array | None = None) -> Products:
        roots = Roots.of([(len(loadings[i]), self.order.counts[i], self.roots[i]) for i in self.order.crossed])
        return roots.products(self.independent.products(loadings, weights, border))

    def with_column(self, products: Products, right: Effects, *border: Array) -> Products:
        return self.independent.with_column(products, right, *border)

    def eliminate(self, factors: Sequence[Array], products: Products) -> tuple[Array, Array]:
        return self.independent.eliminate(factors, products)

    def solve(self, products: Products, right: Effects) -> Effects:
        return self.independent.solve(products, right)
