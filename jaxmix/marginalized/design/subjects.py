"""The columns that name a subject, and the signs that one name covers several people."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import combine, factor, parents_of
from jaxmix.errors import ModelError
from jaxmix.numerics.arrays import Ints

Group = str | Sequence[str]
"""A column, or several whose combinations are the subjects."""

_PLACE = re.compile(
    r"cent(er|re|ro)|zentrum|site|clinic(?!al)|hospital|school|country|village|study(?!.?(day|week|visit))|cohort", re.I
)
_MOST_COLUMNS = 60


class Subjects(NamedTuple):
    codes: Ints
    labels: pd.Index


class Merger(NamedTuple):
    """The ids seem to be used again across the levels of `column`, which would make so many `subjects`."""

    column: Any
    subjects: int
    is_certain: bool


def group_columns(group: Any, time: Any) -> list[str]:
    """Check the arguments `group` and `time`, and list the columns of the first."""
    names = list(group) if isinstance(group, list | tuple) else [group]
    if not names or not all(isinstance(name, str) for name in names) or not isinstance(time, str | None):
        raise ModelError("`group` must be the name of a column or a list of names, and `time` the name of one column.")
    if len({*names, time}) <= len(names):
        raise ModelError(f"`group` and `time` name one column twice, among {[*names, *filter(None, [time])]}.")
    return names


def subjects(frame: pd.DataFrame, names: Sequence[str]) -> Subjects:
    factors = [factor(frame[name]) for name in names]
    if len(names) == 1:
        return Subjects(factors[0].codes, factors[0].levels.rename(names[0]))
    codes = combine([each.codes for each in factors])
    first = np.unique(codes, return_index=True)[1]
    return Subjects(codes, pd.MultiIndex.from_arrays([own.levels[own.codes[first]] for own in factors], names=names))


def merged_subjects(
    whole: pd.DataFrame, kept: Ints, ignored: Sequence[Any], subject: Ints, times: Any
) -> Merger | None:
    """Look among the columns of the `kept` rows for one across whose levels the ids are used again.

    It must split ids into parts with several rows each, which do not simply follow one another in `times`. Two eyes or
    two periods of one patient do that too. So the column must also be named like a place, or else have two others
    that describe its parts while none describes the ids. Both signs together leave no doubt.
    """
    others = [name for name in whole.columns.drop_duplicates(keep=False) if name not in ignored]
    places = [name for name in others if _PLACE.search(str(name))][:_MOST_COLUMNS]
    codes, describes_ids = {}, False
    for name in dict.fromkeys([*places, *others[:_MOST_COLUMNS]]):
        if describes_ids and name not in places:
            break
        try:
            own = pd.factorize(whole[name].array[kept], use_na_sentinel=False)[0]
        except TypeError:  # Cells that hold lists are no labels.
            continue
        if parents_of(subject, own) is None:
            codes[name] = own
        else:
            describes_ids |= 0 < own.max() < subject.max()
    for name in sorted(codes, key=lambda name: (name not in places, codes[name].max())):
        if describes_ids and name not in places:
            break
        parts = combine([subject, codes[name]])
        is_nested = parts.max() == codes[name].max()
        if is_nested or 2 * (parts.max() + 1) > len(parts) or not _overlap(parts, subject, times):
            continue
        traits = (
            own for own in codes.values() if parents_of(parts, own) is not None and parents_of(codes[name], own) is None
        )
        signs = [name in places, not describes_ids and sum(1 for _ in traits) >= 2]
        if any(signs):
            return Merger(name, int(parts.max()) + 1, all(signs))
    return None


def _overlap(parts: Ints, subject: Ints, times: Any) -> bool:
    """Whether some subject's parts cover the same span of time, or the times are not known."""
    if times is None:
        return True
    order = np.lexsort((times, subject))
    return bool(np.count_nonzero(np.diff(parts[order])) > parts.max())
