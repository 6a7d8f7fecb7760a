"""Separation in a generalized mixed model, and where its estimates then go."""

from collections.abc import Iterator

import numpy as np

from jaxmix.data.separation import separating_directions
from jaxmix.distributions.record import Family
from jaxmix.inference.bootstrap import Directions
from jaxmix.inference.estimands import Estimands
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import AnyArray, Floats, Ints


def is_one_sided(family: Family, y: AnyArray) -> AnyArray:
    """The rows that an η of −∞ or of ∞ fits best."""
    lowest, highest = (np.nan if end is None else end for end in (family.lowest, family.highest))
    return (y == lowest) | (y == highest)


def signed(family: Family, x: Floats, y: Floats) -> tuple[Floats, Ints]:
    """The signed matrix of `data.separation`, and the row of the data behind each of its own.

    A response above the lowest keeps η from falling, and one below the highest keeps it from rising. Between
    cutpoints, which get further columns, it does so against the nearest one.
    """
    counted = (y != 0) | (not family.hurdle)
    above, below = (np.flatnonzero(counted & (y != end)) for end in (family.lowest, family.highest))
    matrix = np.concatenate([x[above], -x[below]])
    if family.categories:
        cutpoints, category = np.eye(family.categories - 1), y.astype(int)
        matrix = np.hstack([matrix, np.concatenate([-cutpoints[category[above] - 2], cutpoints[category[below] - 1]])])
    return matrix, np.concatenate([above, below])


def needs_mixed_groups(family: Family) -> bool:
    """Whether a variance has no finite estimate where every group keeps to one outcome."""
    return family.bounded or bool(family.categories)


def within_groups(family: Family, sum_groups: AnyArray, y: AnyArray, present: AnyArray) -> AnyArray:
    """Above zero for the groups with more than one outcome. `sum_groups` adds values up, and y is zero if absent."""
    if family.categories:
        return sum_groups(1.0 * present) * sum_groups(y * y) - sum_groups(y) ** 2
    return sum_groups(y) * sum_groups(present - y)


def unmixed_groupings(family: Family, design: MixedDesign, y: Floats) -> list[str]:
    """The groupings with an intercept in which no level has more than one outcome."""
    return [
        grouping.name
        for grouping in design.groupings
        if needs_mixed_groups(family) and "Intercept" in grouping.effects and not grouping.relatedness
        if not within_groups(family, lambda own, by=grouping.codes: np.bincount(by, own), y, np.ones(len(y))).any()
    ]


def divergent(family: Family, design: MixedDesign, estimands: Estimands, responses: Floats) -> Iterator[Directions]:
    """Yield the directions of each separated dataset among `responses`, which are on the scale of the family's y."""
    solved: dict[bytes, Floats] = {}
    for y in responses:
        if not np.isfinite(y).all() or not all(kind.any() for kind in family.needs(y).values()):
            continue
        unmixed = unmixed_groupings(family, design, y) if np.ptp(y) else []
        matrix = np.unique(signed(family, design.x, y)[0], axis=0)
        if (key := matrix.tobytes()) not in solved:
            solved[key] = separating_directions(matrix)
        if unmixed:
            # The coefficients can grow with such a standard deviation, in either direction.
            names = [
                name for group in unmixed for name in (f"sd[{group}]", f"sd[Intercept|{group}]") if name in estimands
            ]
            yield dict.fromkeys(names, np.ones(2)) | dict.fromkeys(estimands.coefficients, np.array([-1.0, 1.0]))
        elif len(solved[key]):
            names = [*estimands.coefficients, *(name for name in estimands if name.startswith("cutpoint["))]
            yield dict(zip(names, solved[key].T, strict=False))
