"""Where the estimates of a generalized mixed model go when its data are separated."""

from collections.abc import Iterator

import numpy as np

from jaxmix.data.separation import separating_directions, signed_rows
from jaxmix.inference.bootstrap import Directions
from jaxmix.inference.estimands import Estimands
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import Floats


def unmixed_groupings(design: MixedDesign, y: Floats) -> list[str]:
    """The groupings with an intercept in which no level has both outcomes of the proportions y."""
    return [
        grouping.name
        for grouping in design.groupings
        if "Intercept" in grouping.effects and not grouping.relatedness
        if not (np.bincount(grouping.codes, y) * np.bincount(grouping.codes, 1 - y)).any()
    ]


def divergent(design: MixedDesign, estimands: Estimands, means: Floats, bounded: bool) -> Iterator[Directions]:
    """Yield the directions of each separated dataset among `means`, which are proportions if `bounded`, or counts."""
    x, place = np.unique(design.x, axis=0, return_inverse=True)
    solved: dict[bytes, Floats] = {}
    for y in means:
        # A mean count cannot grow without limit, so every row is also a failure.
        outcomes = np.array([y > 0, (y < 1) | (not bounded)])
        unmixed = unmixed_groupings(design, y) if bounded and outcomes.any(1).all() else []
        pattern = np.array([np.bincount(place.ravel(), own) > 0 for own in outcomes])
        if (key := pattern.tobytes()) not in solved:
            solved[key] = separating_directions(signed_rows(x, *pattern))
        if unmixed:
            # The coefficients can grow with such a standard deviation, in either direction.
            names = [
                name for group in unmixed for name in (f"sd[{group}]", f"sd[Intercept|{group}]") if name in estimands
            ]
            yield dict.fromkeys(names, np.ones(2)) | dict.fromkeys(estimands.coefficients, np.array([-1.0, 1.0]))
        elif len(solved[key]):
            yield dict(zip(estimands.coefficients, solved[key].T, strict=True))
