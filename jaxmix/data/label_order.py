"""The order that text labels show by their numbers."""

import re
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
    parts = [_NUMBER.split(word) for word in words]
    # "1 week" goes with "2 weeks".
    frames = {tuple(text.strip().casefold().removesuffix("s") for text in own[::2]) for own in parts}
    keys = [tuple(float(number.replace("−", "-")) for number in own[1::2]) for own in parts]
    # Several bare numbers may be a date with the day first.
    if len(frames) > 1 or len(set(keys)) < len(keys) or (len(keys[0]) > 1 and not parts[0][0].strip()):
        return None
    return np.array(sorted(range(len(keys)), key=keys.__getitem__))
