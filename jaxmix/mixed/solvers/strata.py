"""The route for balanced designs, in which the data reduce to one sum of squares per stratum.

A scalar random term whose groups all have the same Z_g'Z_g = c has ZZ' = cP for a projector P. If these projectors
and that of X commute, they share their eigenspaces, the strata. That is tested on one random vector, on which
matrices that differ also differ, so no matrix of rows by rows is formed.
"""

from typing import Self

import numpy as np

from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.likelihood import Strata
from jaxmix.mixed.solvers.group_basis import GroupBasis, sum_squares
from jaxmix.mixed.solvers.route import Readout, Reduced, Responses
from jaxmix.numerics.arrays import Floats, bucket, pad
from jaxmix.numerics.random import generator

_MOST_STRATA = 64
_EQUAL = 1e-11
_GLANCE = 64


class StrataRoute(Readout):
    """Strata in the order of `spaces`, followed by the residual one.

    `dimension` and `df` are their sizes before and after X is fitted, and a stratum's variance over σ² is
    1 + `replication` @ the relative variances.
    """

    lanes = 1024
    memory = 0.0
    needs_residuals = False

    def __init__(self, design: MixedDesign, spaces: list[GroupBasis], contains: Floats, replication: Floats) -> None:
        super().__init__(design.to_coef)
        self.spaces, self.replication = spaces, replication
        own = np.linalg.solve(contains, [space.rank for space in spaces])
        self.dimension = np.rint([*own, len(design.source.rows) - own.sum()])
        self._overlaps = {
            (outer, inner): spaces[inner].transposed @ spaces[outer].matrix
            for outer, inner in zip(*np.nonzero(np.tril(contains, -1)), strict=True)
        }
        self._embeddings = {pair: overlap.T for pair, overlap in self._overlaps.items()}
        *self._fixed_between, fixed_within = self._parts(design.basis.q, exact=True)
        self.fixed_parts = np.array([part.T @ part for part in (*self._fixed_between, fixed_within)])
        self.df = self.dimension - np.rint(np.trace(self.fixed_parts, axis1=1, axis2=2))
        self._variance_parts = (design.to_coef @ self.fixed_parts * design.to_coef).sum(2)
        self._size = bucket(len(self.df), smallest=2, steps=1)
        # Mean squares are linear in (σ², variances); where they determine them, this is the ANOVA estimator.
        root = np.sqrt(self.df)
        expected = np.column_stack([np.ones(len(root)), replication])
        self.moment_map = np.linalg.pinv(expected * root[:, None]) / np.maximum(root, 1)

    @classmethod
    def detect(cls, design: MixedDesign) -> Self | None:
        """Return the route if the design has strata."""
        if any(size > 1 for grouping in design.groupings for size in grouping.blocks):
            return None
        terms = []
        for grouping in design.groupings:
            for values in design.scaled_values(grouping):
                sizes = np.bincount(grouping.codes, values * values)
                sizes = sizes[sizes > 0]
                if sizes.max() - sizes.min() > _EQUAL * sizes.max():
                    return None
                terms.append((GroupBasis(grouping.codes, values[None], grouping.count), sizes.mean()))
        probe = generator(0).standard_normal((len(design.source.rows), 1))
        q = design.basis.q
        fitted, images = q @ (q.T @ probe), [space.project(probe) for space, _ in terms]
        for (space, _), image in zip(terms, images, strict=True):
            if not _equal(space.project(fitted), q @ (q.T @ image)):
                return None
        found = _intersections([space for space, _ in terms], images, probe)
        if found is None:
            return None
        spaces, contains, own = found
        replication = np.array([[*(size * contains[at]), 0.0] for at, (_, size) in zip(own, terms, strict=True)]).T
        return cls(design, spaces, contains, replication)

    def _parts(self, columns: Floats, exact: bool) -> list[Floats]:
        """Each stratum's part of the columns in its space's coordinates, and if `exact`, the residual part too.

        Only the spaces that no other contains are read from the rows.
        """
        parts: dict[int, Floats] = {}
        for index in reversed(range(len(self.spaces))):
            outer = min((outer for outer, inner in self._overlaps if inner == index), default=None)
            parts[index] = (
                self.spaces[index].transposed @ columns
                if outer is None
                else self._overlaps[outer, index] @ parts[outer]
            )
        for (outer, inner), embedding in self._embeddings.items():
            parts[outer] -= embedding @ parts[inner]
        ordered = [parts[index] for index in range(len(parts))]
        if not exact:
            return ordered
        return [*ordered, columns - sum(space.matrix @ part for space, part in zip(self.spaces, ordered, strict=True))]

    def structure(self, reml: bool) -> Strata:
        weight = self.df if reml else self.dimension
        return Strata(pad(self.replication, self._size), pad(weight, self._size), weight.sum())

    def reduce(self, responses: Responses) -> Reduced:
        parts = self._parts(responses.rows, responses.exact)
        if responses.fit is not None:
            for part, fixed in zip(parts, self._fixed_between, strict=True):
                part -= fixed.dot(responses.fit)
        sums = [sum_squares(part) for part in parts]
        squares = np.array(sums if responses.exact else [*sums, responses.squares - sum(sums)])
        squares[self.df == 0] = 0.0
        components = self.moment_map @ squares
        unexplained = squares[-1] if self.df[-1] else responses.squares
        error = unexplained / (self.df[-1] or 10 * self.df.sum())
        guess = np.eye(len(components) - 1)[:, :, None] * (components[1:] / error)
        return Reduced(pad(squares * responses.scale**2, self._size), guess, unexplained)

    def shift(self, shift: Floats) -> Floats:
        return np.zeros((self._columns, shift.shape[1]))

    def spread(self, spread: Floats) -> Floats:
        return np.einsum("sd,sij->dij", spread[: len(self.df)], self.fixed_parts)

    def variances(self, spread: Floats) -> Floats:
        return spread[: len(self.df)].T @ self._variance_parts


def _equal(left: Floats, right: Floats) -> bool:
    """Most vectors that differ do so in their first entries, which spares a pass over the rest."""
    differences = (left[part] - right[part] for part in (slice(_GLANCE), slice(None)))
    return left is right or all(max(difference.max(), -difference.min()) < _EQUAL for difference in differences)


def _intersections(
    terms: list[GroupBasis], projected: list[Floats], probe: Floats
) -> tuple[list[GroupBasis], Floats, list[int]] | None:
    """Return the terms' spaces and all their intersections, smallest first, or None if they do not commute.

    With them come a matrix of which space contains which, and the place of each term's own space.
    """
    spaces: list[GroupBasis] = []
    images: list[Floats] = []
    nothing = np.zeros_like(probe)
    for term, own in zip(terms, projected, strict=True):
        candidates: list[tuple[GroupBasis | None, Floats]] = [(None, own)]
        for space, image in zip(spaces, images, strict=True):
            common = term.project(image)
            if not _equal(common, space.project(own)):
                return None
            candidates.append((space, common))
        for other, image in candidates:
            if not any(_equal(image, known) for known in (nothing, *images)):
                spaces.append(term if other is None else _intersection(term, other, image))
                images.append(image)
                if len(spaces) > _MOST_STRATA or not (other is None or _equal(spaces[-1].project(probe), image)):
                    return None
    ranked = sorted(zip(spaces, images, strict=True), key=lambda pair: pair[0].rank)
    contains = [
        [one is space or (one.rank < space.rank and _equal(space.project(image), image)) for one, image in ranked]
        for space, _ in ranked
    ]
    places = [next(at for at, (_, image) in enumerate(ranked) if _equal(image, own)) for own in projected]
    return [space for space, _ in ranked], np.array(contains, float), places


def _intersection(first: GroupBasis, second: GroupBasis, image: Floats) -> GroupBasis:
    """The common space has one direction in each block of groups that meet, and `image` points along it."""
    values = np.where(np.abs(image[:, 0]) > _EQUAL, image[:, 0], 0.0)
    block = np.full(first.count, second.count - 1)
    np.minimum.at(block, first.codes[values != 0], second.codes[values != 0])
    used, codes = np.unique(block, return_inverse=True)
    return GroupBasis(codes[first.codes], values[None], len(used))
