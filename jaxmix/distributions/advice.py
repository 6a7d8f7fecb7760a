"""Which family would suit a response that another cannot hold, by asking each for its check."""

import numpy as np

from jaxmix.distributions.families import FAMILIES, find_family
from jaxmix.distributions.record import Family
from jaxmix.numerics.arrays import Floats


def better_suited(family: Family, values: Floats) -> list[str]:
    """Sentences that name what can hold all the values: extra zeros, other units, and the nearest other families."""

    def holds(candidate: Family, values: Floats = values) -> bool:
        return not candidate.impossible(values).any() and all(rows.any() for rows in candidate.needs(values).values())

    sentences = []
    if not family.zero and holds(find_family(family.name, family.link.name, "fixed")):
        sentences.append("To give the zeros a probability of their own, add zero='~ 1'.")
    if not family.discrete and values.max() > 1 and family.impossible(np.float64(2)) and values.max() <= 100:
        sentences.append("If these are percentages, divide them by 100.")

    def distance(other: Family) -> tuple[bool, ...]:
        return other.link.name != family.link.name, other.discrete != family.discrete, other.has_zeros == values.all()

    others = [other for other in FAMILIES if not other.categories and other.name != family.name and holds(other)]
    # A family that holds any number is the last resort.
    others = [other for other in others if other.impossible(np.float64(-1))] or others
    if others:
        nearest = min(others, key=distance)
        names = dict.fromkeys(f"'{other.name}'" for other in others if other.holds == nearest.holds)
        linear = "" if nearest.impossible(np.float64(-1)) else "lmer or "
        sentences.append(f"For {nearest.holds}, use {linear}family={' or '.join(names)}.")
    return sentences
