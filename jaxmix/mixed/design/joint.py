"""The random effects of the mean and of the zero part as those of one design, to be integrated out together."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from jaxmix.errors import ModelError
from jaxmix.mixed.covariance.blocks import block_diagonal
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.numerics.arrays import Ints


class JointDesign(MixedDesign):
    """A factor of both formulas is one grouping, whose two sets of effects are independent of each other.

    Each grouping's `members` number the mean's groupings and then the zero part's. `places` has the position of each
    of their effects, in that order too.
    """

    members: tuple[tuple[int, ...], ...]
    places: Ints

    def __init__(self, design: MixedDesign) -> None:
        theirs = [replace(own, effects=tuple(f"zero:{name}" for name in own.effects)) for own in zero_groupings(design)]
        every, by_factor = [*design.groupings, *theirs], dict[frozenset[str], list[int]]()
        for index, grouping in enumerate(every):
            by_factor.setdefault(frozenset(grouping.columns), []).append(index)
        members = tuple(map(tuple, by_factor.values()))
        groupings = tuple(_merged([every[index] for index in own]) for own in members)
        covariance = block_diagonal(*(grouping.covariance.blocks for grouping in groupings))
        owners = [index for own in members for index in own for _ in every[index].effects]
        self.__dict__.update(design.__getstate__(), groupings=groupings, covariance=covariance, spans=covariance.spans)
        self.__dict__.update(covariance_parameters=len(covariance.directions), members=members)
        self.__dict__.update(places=np.argsort(owners, kind="stable"))


def zero_groupings(design: MixedDesign) -> tuple[Grouping, ...]:
    return design.parts["zero"].groupings if "zero" in design.parts else ()


def _merged(groupings: list[Grouping]) -> Grouping:
    first, *others = groupings
    if others and first.relatedness:
        raise ModelError(f"zero cannot have random effects of '{first.name}', whose levels are related by known=.")
    return replace(
        first,
        effects=sum((own.effects for own in groupings), ()),
        covariance=block_diagonal(sum((own.covariance.blocks for own in groupings), ())),
        values=np.vstack([own.values for own in groupings]),
        to_user=linalg.block_diag(*(own.to_user for own in groupings)),
        recipes=sum((own.recipes for own in groupings), ()),
    )
