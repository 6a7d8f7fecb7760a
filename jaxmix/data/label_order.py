"""The order that text labels show by their numbers."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxmix.data.spelling import YEAR_FIRST
from jaxmix.numerics.arrays import Ints

# A dash is a minus only where it does not join the number to a word, as it does in "V-2".
_NUMBER = re.compile(r"((?:(?<![^\s(])[-−](?=\d))?\d+(?:\.\d+)?)")


def order_by_number(words: Sequence[str]) -> Ints | None:
    """The order of labels that differ only in their numbers, such as "Week 2" and "Week 10"."""
    if all(map(YEAR_FIRST.fullmatch, words)):
        return np.argsort(pd.to_datetime(list(words), format="ISO8601", utc=True, errors="coerce"), kind="stable")
    parts, frames = [_NUMBER.split(word) for word in words], set(map(_wording, words))
    keys = [tuple(float(number.replace("−", "-")) for number in own[1::2]) for own in parts]
    # Several bare numbers may be a date with the day first.
    if len(frames) > 1 or len(set(keys)) < len(keys) or (len(keys[0]) > 1 and not parts[0][0].strip()):
        return None
    return np.array(sorted(range(len(keys)), key=keys.__getitem__))


def order_of_text(words: Sequence[str]) -> Ints:
    """The alphabet puts "Week 10" before "Week 2", which is no statement of an order. Any other order is kept.

    Labels of one wording go by their numbers, in the places that they hold among the rest, such as "Baseline".
    """
    order, alike = np.arange(len(words)), defaultdict(list)
    for place, word in enumerate(words if list(words) == sorted(words) else ()):
        alike[_wording(word)].append(place)
    for places in alike.values():
        if (own := order_by_number([words[place] for place in places])) is not None:
            order[places] = np.array(places)[own]
    return order


def _wording(word: str) -> tuple[str, ...]:
    """The text around the numbers. That of "1 week" is that of "2 weeks"."""
    return tuple(text.strip().casefold().removesuffix("s") for text in _NUMBER.split(word)[::2])
