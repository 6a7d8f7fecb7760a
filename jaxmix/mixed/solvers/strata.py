"""The route for balanced designs, in which the data reduce to one sum of squares per stratum.

A scalar random term whose groups all have the same Z_g'Z_g = c has ZZ' = cP for a projector P. If these projectors
and that of X commute, they share their eigenspaces, the strata. That is tested on one random vector, on which
matrices that differ also differ, so no matrix of rows by rows is formed.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.likelihood import Solution, Strata
from jaxmix.mixed.solvers.group_basis import GroupBasis
from jaxmix.mixed.solvers.route import Readout, Reduced
from jaxmix.numerics.arrays import AnyArray, Floats, bucket, namespace, pad
from jaxmix.numerics.control import if_any
from jaxmix.numerics.lanes import sum_squares
from jaxmix.numerics.packing import static, tree_of_arrays
from jaxmix.numerics.random import generator

_MOST_STRATA = 64
_EQUAL = 1e-11
_GLANCE = 64
_SUBTRACTION_LOSS = 1e-4


@tree_of_arrays
class _Parts:
    """Splits columns among the strata. Stratum i lies in a space with the basis `to_rows[i]`.

    The coordinates of a space are `readers[i]` times those of the space `sources[i]` around it or, if that is None,
    times the rows. An embedding takes a smaller space's part away from one of the `pairs` (outer, inner).
    """

    readers: list[Any]
    embeddings: list[Any]
    to_rows: list[Any]
    sources: tuple[int | None, ...] = static()
    pairs: tuple[tuple[int, int], ...] = static()

    @classmethod
    def of(cls, spaces: list[GroupBasis], contains: Floats) -> Self:
        pairs = tuple((outer, inner) for outer, inner in np.argwhere(np.tril(contains, -1)).tolist())
        overlaps = {(outer, inner): spaces[inner].transposed @ spaces[outer].matrix for outer, inner in pairs}
        sources = tuple(min((o for o, inner in pairs if inner == i), default=None) for i in range(len(spaces)))
        readers = [spaces[i].transposed if outer is None else overlaps[outer, i] for i, outer in enumerate(sources)]
        return cls(readers, [overlaps[pair].T for pair in pairs], [space.matrix for space in spaces], sources, pairs)

    def between(self, columns: AnyArray) -> list[AnyArray]:
        """Each stratum's part of the columns, in its space's coordinates."""
        parts: list[AnyArray] = [None] * len(self.sources)
        for index, outer in reversed(list(enumerate(self.sources))):
            parts[index] = self.readers[index] @ (columns if outer is None else parts[outer])
        for (outer, inner), embedding in zip(self.pairs, self.embeddings, strict=True):
            parts[outer] = parts[outer] - embedding @ parts[inner]
        return parts

    def within(self, columns: AnyArray, between: list[AnyArray]) -> AnyArray:
        """The part in the residual stratum."""
        return columns - sum(to_rows @ part for to_rows, part in zip(self.to_rows, between, strict=True))


class _StrataReducer(NamedTuple):
    """`present` marks the strata that X leaves a dimension. It is padded, as are the statistics.

    `moment_map` turns their sums of squares into the variances and, in its last row, a stand-in for σ². `unexplained`
    picks the residual stratum or, where that is empty, all of them.
    """

    parts: _Parts
    present: AnyArray
    moment_map: AnyArray
    unexplained: AnyArray

    def reduce(self, residuals: AnyArray, q: AnyArray) -> Reduced:
        xp, between, total = namespace(residuals), self.parts.between(residuals), sum_squares(residuals)
        sums = [sum_squares(part) for part in between]
        rest = total - sum(sums)
        shaky = rest < _SUBTRACTION_LOSS * total
        rest = if_any(shaky, lambda: xp.where(shaky, sum_squares(self.parts.within(residuals, between)), rest), rest)
        squares = xp.array([*sums, rest] + [0 * rest] * (len(self.present) - len(sums) - 1)) * self.present
        moments = self.moment_map.dot(squares)
        guess = np.eye(len(moments) - 1)[:, :, None] * (moments[:-1] / moments[-1])
        return Reduced(squares * (len(residuals) / total), guess, total, self.unexplained.dot(squares))


@tree_of_arrays
class _StrataReadout(Readout):
    """`fixed_parts` is X'X within each stratum, and `variance_parts` what it adds to each coefficient's variance."""

    fixed_parts: AnyArray
    variance_parts: AnyArray

    def blank(self, like: AnyArray) -> Solution:
        zeros = namespace(like).zeros((self.width, like.shape[-1]))
        return Solution(zeros[0], zeros[:0], zeros)

    def shift(self, solution: Solution) -> float:
        return 0.0

    def vcov(self, solution: Solution) -> AnyArray:
        return self.fixed_parts.dot(solution.vcov)

    def variances(self, solution: Solution) -> AnyArray:
        return self.variance_parts.dot(solution.vcov)


class StrataRoute:
    """Strata in the order of `spaces`, followed by the residual one.

    `dimension` and `df` are their sizes before and after X is fitted, and a stratum's variance over σ² is
    1 + `replication` @ the relative variances.
    """

    lanes = 512
    memory = 0.0

    def __init__(self, design: MixedDesign, spaces: list[GroupBasis], contains: Floats, replication: Floats) -> None:
        self.replication, parts, q, to_coef = replication, _Parts.of(spaces, contains), design.basis.q, design.to_coef
        own = np.linalg.solve(contains, [space.rank for space in spaces])
        self.dimension = np.rint([*own, len(q) - own.sum()])
        between = parts.between(q)
        fixed_parts = np.array([part.T @ part for part in (*between, parts.within(q, between))])
        self.df = df = self.dimension - np.rint(np.trace(fixed_parts, axis1=1, axis2=2))
        size, fixed_parts = (size := bucket(len(df), smallest=2, steps=1)), pad(fixed_parts, size)
        self.readout = _StrataReadout(to_coef, size, fixed_parts.T, (to_coef @ fixed_parts * to_coef).sum(2).T)
        # Mean squares are linear in (σ², variances); where they determine them, this is the ANOVA estimator.
        root, expected = np.sqrt(df), np.column_stack([np.ones(len(df)), replication])
        variances = (np.linalg.pinv(expected * root[:, None]) / np.maximum(root, 1))[1:]
        unexplained = np.eye(len(df))[-1] if df[-1] else np.ones(len(df))
        moment_map = pad(np.vstack([variances, unexplained / (df[-1] or 10 * df.sum())]), len(variances) + 1, size)
        self.reducer = _StrataReducer(parts, pad(df > 0, size)[:, None], moment_map, pad(unexplained, size))

    @classmethod
    def detect(cls, design: MixedDesign) -> Self | None:
        """Return the route if the design has strata."""
        if design.has_related or any(block.size > 1 for block in design.covariance.blocks):
            return None
        terms = []
        for grouping in design.groupings:
            for values in design.whitened_values(grouping):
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

    def structure(self, reml: bool) -> Strata:
        weight, size = self.df if reml else self.dimension, self.readout.width
        return Strata(pad(self.replication, size), pad(weight, size), weight.sum())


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
