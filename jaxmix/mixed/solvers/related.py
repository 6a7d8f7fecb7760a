"""What blocked elimination does for groupings whose levels are related by a dense K.

A crossed one has its columns of Z multiplied by a root of K. The leading one needs every group's R to be a multiple of
one matrix, R_g = a_g R, as that of a single effect is. Turning the groups by the eigenvectors of AKA = USU' then leaves
independent groups with the roots √S R. So one decomposition serves every value of the variances, and every response.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxmix.mixed.design.matrices import Grouping, MixedDesign, effects_matrix
from jaxmix.mixed.elimination.effects import Order
from jaxmix.mixed.elimination.factorization import Dense
from jaxmix.mixed.elimination.related import RelatedDense, Roots
from jaxmix.mixed.solvers.group_basis import GroupBasis
from jaxmix.numerics.arrays import AnyArray, Floats
from jaxmix.numerics.linear_maps import apply_each

_EQUAL = 1e-11


def may_lead(design: MixedDesign, grouping: Grouping) -> bool:
    if grouping.relatedness is None:
        return True
    values = design.whitened_values(grouping)
    grams = (effects_matrix(grouping.codes, values, grouping.count).T @ values.T).reshape(len(values), -1, len(values))
    grams = grams / grouping.relatedness.lengths[:, None] ** 2
    return bool(grams[:, 0].any() and abs(grams - grams[:, :1]).max() < _EQUAL)


def crossed_roots(design: MixedDesign, order: Order) -> Roots | None:
    crossed = [design.groupings[index] for index in order.crossed]
    roots = Roots.of([(own.width, own.count, own.relatedness.root if own.relatedness else None) for own in crossed])
    return roots if roots.blocks else None


def dense_factorization(design: MixedDesign, indices: Sequence[int]) -> Dense:
    """For the equations of some groupings on the host, which also have the levels without rows."""
    if not design.has_related:
        return Dense()
    crossed = [design.groupings[index] for index in indices]
    parts = [own.relatedness.extended_root if own.relatedness else (None, np.zeros(own.count)) for own in crossed]
    roots = Roots.of([(own.width, own.levels, root) for own, (root, _) in zip(crossed, parts, strict=True)])
    rest = [np.tile(variances, own.width) for own, (_, variances) in zip(crossed, parts, strict=True)]
    return RelatedDense(roots, np.concatenate(rest))


class TurnedSums(NamedTuple):
    """The `sums` of a form, taken after the groups are turned by U'."""

    turn: AnyArray
    sums: Any

    def __call__(self, between: AnyArray, inside: AnyArray, scale: AnyArray) -> tuple[AnyArray, AnyArray]:
        return self.sums(apply_each(self.turn, between), inside, scale)


class RootedEffects(NamedTuple):
    """T'Z', which is dense, as its two factors."""

    roots: Roots
    transposed: Any

    def __matmul__(self, columns: AnyArray) -> AnyArray:
        return self.roots.gather(self.transposed @ columns)


class Related:
    """Takes the arrays that independent groups would have to those of the related ones."""

    def __init__(self, design: MixedDesign, order: Order) -> None:
        self._roots = crossed_roots(design, order)
        self._leading = design.groupings[order.nested[0]].relatedness if order.nested else None

    def leading(self, basis: GroupBasis) -> GroupBasis:
        """Only the `root` of the result belongs to the turned groups."""
        if self._leading is not None:
            basis = copy.copy(basis)
            basis.root = basis.root[:, :, :1] / self._leading.lengths[0] * np.sqrt(self._leading.spectrum[0])
        return basis

    def between(self, columns: Floats) -> Floats:
        """Turn Q' times some columns, (effects × groups, n)."""
        if self._leading is None:
            return columns
        by_effect = columns.reshape(len(columns) // self._leading.count, self._leading.count, columns.shape[1])
        return (self._leading.spectrum[1].T @ by_effect).reshape(columns.shape)

    def crossed_between(self, columns: sparse.csr_array) -> sparse.csr_array:
        dense = self.between(columns.toarray())
        return sparse.csr_array(dense if self._roots is None else self._roots.gather(dense.T).T)

    def within(self, products: Floats) -> Floats:
        return products if self._roots is None else self._roots.both_sides(products)

    def sums(self, sums: Any) -> Any:
        return sums if self._leading is None else TurnedSums(self._leading.spectrum[1].T, sums)

    def crossed(self, transposed: Any) -> Any:
        return transposed if self._roots is None else RootedEffects(self._roots, transposed)
