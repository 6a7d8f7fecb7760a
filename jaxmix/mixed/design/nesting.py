"""How the grouping factors of a design nest, and the order of elimination that follows."""

import numpy as np

from jaxmix.data.columns import parents_of
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.elimination.effects import Order
from jaxmix.mixed.elimination.pairs import Pairs
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.model import Immutable


class Nesting(Immutable):
    """`parents[inner, outer]` gives each inner group's outer group, for the pairs of groupings that are nested.

    Related levels are not independent, so such a grouping is crossed with all others.
    """

    def __init__(self, design: MixedDesign) -> None:
        self.design = design
        groupings = design.groupings
        self.by_size = sorted(range(len(groupings)), key=lambda index: -groupings[index].size)
        self.parents: dict[tuple[int, int], Ints] = {}
        independent = {index: own for index, own in enumerate(groupings) if own.relatedness is None}
        for i, inner in independent.items():
            for j, outer in independent.items():
                if i != j and outer.count <= inner.count and (own := parents_of(inner.codes, outer.codes)) is not None:
                    self.parents[i, j] = own

    def order(self, chained: bool = True) -> Order:
        """Put the grouping with the most effects in a chain with those nested in or around it, or with none."""
        counts = tuple(grouping.count for grouping in self.design.groupings)
        independent = [index for index in self.by_size if self.design.groupings[index].relatedness is None]
        chain = independent[:1]
        for index in independent[1:] if chained else ():
            if all((index, other) in self.parents or (other, index) in self.parents for other in chain):
                chain.append(index)
        chain.sort(key=lambda index: -counts[index])
        return Order(tuple(chain), tuple(index for index in self.by_size if index not in chain), counts)

    def chain_parents(self, order: Order) -> tuple[Ints, ...]:
        return tuple(self.parents[pair] for pair in zip(order.nested, order.nested[1:], strict=False))

    def crossed_effects(self, order: Order) -> int:
        return sum(self.design.groupings[index].size for index in order.crossed)

    def crossed_pairs(self, order: Order, levels: int) -> tuple[Pairs, Ints]:
        """Where the chain's first `levels` meet the crossed effects, and each row's places there, (effects, rows)."""
        groupings, size, columns = self.design.groupings, 0, []
        for grouping in (groupings[index] for index in order.crossed):
            columns += [size + effect * grouping.count + grouping.codes for effect in range(grouping.width)]
            size += grouping.size
        return Pairs.of(groupings[order.nested[0]].codes, np.array(columns), size, self.chain_parents(order), levels)

    def free_groups(self, index: int) -> int:
        """A grouping's count, less that of the finest grouping that it is nested in, or less one for the mean."""
        groupings = self.design.groupings
        taken = max([groupings[outer].count for inner, outer in self.parents if inner == index], default=1)
        return max(groupings[index].count - taken, 1)

    def leak(self) -> Floats:
        """The share of each variance that shows in the groups around its own, (K, K) with the outer effect first."""
        groupings, spans = self.design.groupings, self.design.spans
        leak = np.zeros(2 * [self.design.covariance.size])
        for inner, outer in self.parents:
            if groupings[inner].count > groupings[outer].count:
                leak[spans[outer], spans[inner]] = groupings[outer].count / groupings[inner].size
        return leak
