"""How the grouping factors of a design nest, and what follows: the order of elimination, and what the data can tell."""

from functools import cached_property

import numpy as np

from jaxmix.mixed.covariance.unstructured import Information, Pattern
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.mixed.elimination.effects import Order
from jaxmix.mixed.elimination.pairs import Pairs
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.model import Immutable

_CONSTANT = 1e-14
_NEARLY_COLLINEAR = 0.98


class Nesting(Immutable):
    """`parents[inner, outer]` gives each inner group's outer group, for the pairs of groupings that are nested."""

    def __init__(self, design: MixedDesign) -> None:
        self.design = design
        groupings = design.groupings
        self.by_size = sorted(range(len(groupings)), key=lambda index: -groupings[index].size)
        self.parents: dict[tuple[int, int], Ints] = {}
        for i, inner in enumerate(groupings):
            for j, outer in enumerate(groupings):
                if i != j and outer.count <= inner.count:
                    parent = np.zeros(inner.count, np.int32)
                    parent[inner.codes] = outer.codes
                    if np.array_equal(parent[inner.codes], outer.codes):
                        self.parents[i, j] = parent

    def order(self, chained: bool = True) -> Order:
        """Put the grouping with the most effects in a chain with those nested in or around it, or with none."""
        counts = tuple(grouping.count for grouping in self.design.groupings)
        chain = self.by_size[:1]
        for index in self.by_size[1:] if chained else ():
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

    @cached_property
    def information(self) -> Information:
        groupings, spans = self.design.groupings, self.design.spans
        size = spans[-1].stop
        (groups, noise, imbalance, inflation), leak = np.ones((4, size)), np.zeros((size, size))
        for i, (grouping, span) in enumerate(zip(groupings, spans, strict=True)):
            # The variances are relative to σ², whose own error takes a share of what the groups tell.
            groups[span] = self.free_groups(i) * max(1 - grouping.count / len(grouping.codes), 0.5)
            values = self.design.scaled_values(grouping)
            sizes = np.bincount(grouping.codes, np.einsum("ij,ij->j", values, values)) / grouping.width
            noise[span] = np.exp(-np.log(sizes[sizes > 0]).mean())
            imbalance[span] = sizes.max() * noise[span]
            if grouping.effects != ("Intercept",):
                inflation[span] = 1 / _least_spread(grouping, self.design.scale)
            if len(grouping.blocks) == grouping.width > 1:
                overlap = (values @ values.T / len(grouping.codes)) ** 2 - np.eye(grouping.width)
                leak[span, span] = overlap * (overlap > _NEARLY_COLLINEAR)
        for inner, outer in self.parents:
            if groupings[inner].count > groupings[outer].count:
                # Where the inner variance is large, an outer group tells as much as it has inner groups.
                members = np.bincount(self.parents[inner, outer])
                imbalance[spans[outer]] = np.maximum(
                    imbalance[spans[outer]], members.max() / np.exp(np.log(members).mean())
                )
                leak[spans[outer], spans[inner]] = groupings[outer].count / groupings[inner].size
        pattern = Pattern(tuple(grouping.blocks for grouping in groupings))
        return Information(pattern, groups, noise, leak, imbalance, inflation)


def _least_spread(grouping: Grouping, scale: Floats | None) -> float:
    """The least variance within groups of any combination of the effects' values that is not constant there."""
    codes, weights = grouping.codes, None if scale is None else scale**2
    values = grouping.values[grouping.effects[0] == "Intercept" :]
    sums = np.array([np.bincount(codes, row if weights is None else weights * row) for row in values])
    within = values - (sums / np.bincount(codes, weights)).take(codes, axis=1)
    spreads = np.linalg.eigvalsh((within if weights is None else within * weights) @ within.T / len(codes))
    return float(spreads[spreads > _CONSTANT].min(initial=1.0))
