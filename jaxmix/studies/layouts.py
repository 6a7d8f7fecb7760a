"""Data frames of common designs, without a response.

A factor is given by its levels. A number n makes the labels "1" to "n", a list of labels makes a factor with its
levels in that order, and a list of numbers makes a numeric column.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import combine
from jaxmix.data.frames import Data, as_frame, select
from jaxmix.errors import DataError, ModelError, SizeLimitError, listed
from jaxmix.numerics.arrays import Ints
from jaxmix.studies import keys

__all__ = [
    "counterbalanced",
    "crossed",
    "extend",
    "independent",
    "longitudinal",
    "nested",
    "split_plot",
    "stepped_wedge",
]

MOST_ROWS = 20_000_000

_MOST_CONDITIONS = 16

Levels = int | Sequence[Any]
Factors = Mapping[str, Levels]


def crossed(factors: Factors, repeats: int = 1) -> pd.DataFrame:
    """Every combination of the factors' levels, `repeats` times. The last factor changes fastest."""
    levels = _all_levels(factors, "factors")
    codes = _combinations([*map(len, levels.values()), keys.whole(repeats, "repeats")])
    return pd.DataFrame({name: values.take(code) for (name, values), code in zip(levels.items(), codes, strict=False)})


def nested(factors: Mapping[str, int], repeats: int = 1) -> pd.DataFrame:
    """Each factor has its number of levels within every level of the one before it, with `repeats` rows in the last.

    Inner labels are unique, so `(1 | room)` and `(1 | school:room)` mean the same.
    """
    sizes = {name: keys.whole(size, f"factors.{name}") for name, size in _some(factors, "factors").items()}
    rows = np.arange(_checked_rows([*sizes.values(), keys.whole(repeats, "repeats")]))
    counts = np.cumprod(list(sizes.values()))
    return pd.DataFrame(
        {name: _labels(n).take(rows // (len(rows) // n)) for name, n in zip(sizes, counts, strict=True)}
    )


def split_plot(blocks: int, whole: Factors, sub: Factors, repeats: int = 1) -> pd.DataFrame:
    """Each `block` has one `plot` for each combination of the `whole` factors, split among those of `sub`."""
    _check_distinct(["block", "plot", *_some(whole, "whole"), *_some(sub, "sub")])
    plots = crossed({"block": keys.whole(blocks, "blocks"), **whole})
    plots.insert(1, "plot", _labels(len(plots)))
    return _each_with_each(plots, crossed(sub, repeats))


def longitudinal(subjects: int, times: int | Sequence[float], between: Factors | None = None) -> pd.DataFrame:
    """Each `subject` is seen at every `time`: the given values, or 0 to `times` − 1.

    Subjects take the combinations of the `between` factors in turn, so the arms are as equal as they can be.
    """
    _check_distinct(["subject", "time", *keys.table(between or {}, "between")])
    people = independent(keys.whole(subjects, "subjects"), between)
    people.insert(0, "subject", _labels(len(people)))
    if np.ndim(times):
        visits = _levels([keys.number(time, "times") for time in keys.as_list(times)], "times")
    else:
        visits = np.arange(_checked_rows([keys.whole(times, "times")]), dtype=float)
    return _each_with_each(people, pd.DataFrame({"time": visits}))


def independent(rows: int, between: Factors | None = None) -> pd.DataFrame:
    """Unrelated rows, which take the combinations of the `between` factors in turn."""
    positions = np.arange(_checked_rows([keys.whole(rows, "rows")]))
    if not between:
        return pd.DataFrame(index=pd.RangeIndex(len(positions)))
    arms = crossed(_some(between, "between"))
    return arms.iloc[positions % len(arms)].reset_index(drop=True)


def counterbalanced(subjects: int, items: int, conditions: Factors, repeats: int = 1) -> pd.DataFrame:
    """Each `subject` sees every `item` in one combination of the `conditions`, which a Latin square rotates.

    Subjects take the square's rows, their `list`, in turn.
    """
    _check_distinct(["subject", "list", "item", *_some(conditions, "conditions")])
    cells, sizes = (
        crossed(conditions),
        {"subject": keys.whole(subjects, "subjects"), "item": keys.whole(items, "items")},
    )
    if min(sizes.values()) < len(cells):
        raise ModelError(f"A Latin square of {len(cells)} conditions needs at least as many subjects and items.")
    frame = crossed(sizes, repeats)
    subject, item = (frame[name].cat.codes.to_numpy(int) for name in sizes)
    frame.insert(1, "list", _labels(len(cells)).take(subject % len(cells)))
    return frame.join(cells.iloc[(subject + item) % len(cells)].reset_index(drop=True))


def stepped_wedge(clusters: int, steps: int, size: int = 1, baseline: int = 1, cohort: bool = False) -> pd.DataFrame:
    """After `baseline` periods, one more `sequence` of clusters becomes `treated` in each of `steps` periods.

    A `cluster` has `size` rows in each `period`, which is also the number `time`. In a `cohort` they are the same
    subjects in every period. `exposure` counts the periods of treatment so far.
    """
    steps, baseline = keys.whole(steps, "steps"), keys.whole(baseline, "baseline", least=0)
    size, clusters = keys.whole(size, "size"), keys.whole(clusters, "clusters", least=steps)
    cluster, time, member = _combinations([clusters, baseline + steps, size])
    exposure = np.maximum(time - baseline - cluster % steps + 1, 0)
    columns = {"cluster": _labels(clusters).take(cluster), "sequence": _labels(steps).take(cluster % steps)}
    columns |= {"subject": _labels(clusters * size).take(cluster * size + member)} if cohort else {}
    columns |= {"period": _labels(baseline + steps).take(time), "time": time.astype(float)}
    return pd.DataFrame(columns | {"treated": np.sign(exposure).astype(float), "exposure": exposure.astype(float)})


def extend(
    data: Data,
    size: int | Sequence[int] | Mapping[str, int],
    along: str | Sequence[str] | None = None,
    groups: Sequence[str] = (),
) -> pd.DataFrame:
    """Grow or shrink a design to `size` levels of the column `along`, or without it to `size` rows.

    For several columns, such as subjects and items, give a list of each, or `size` as a dict by column.

    The new levels are copies of the old ones. Copies are spread evenly over the data's order, so that arms keep
    their shares, also in data that are sorted by arm. Those of the grouping columns `groups` that are nested in
    `along` get new labels in every copy, so that a copied school has classes of its own.

    A column of numbers or dates that is not among `groups`, such as a time, goes on in its own even steps.
    """
    if isinstance(size, Mapping) and along is None:
        along, size = list(size), list(size.values())
    frame, columns, sizes = as_frame(data), keys.as_list(along), keys.as_list(size)
    if len(columns) != len(sizes) or len(set(columns)) < len(columns):
        raise ModelError(f"size must have one number for each of the different columns in along, not {size!r}.")
    for column, count in zip(columns, sizes, strict=True):
        frame = _extended(
            frame, keys.whole(count, "size"), column, groups, [other for other in columns if other != column]
        )
    for column, count in zip(columns[:-1], sizes, strict=False):
        if frame[column].nunique() != count:
            raise ModelError(f"The columns {listed(columns)} are not crossed, so one's size changes the other's.")
    return frame


def _extended(
    frame: pd.DataFrame, size: int, along: str | None, groups: Sequence[str], others: list[str]
) -> pd.DataFrame:
    column = None if along is None else select(frame, [along])[along]
    names = keys.texts(groups, "groups")
    is_measure = column is not None and column.dtype.kind in "iufMm" and along not in names
    codes, levels = (np.arange(len(frame)), frame.index) if column is None else pd.factorize(column, sort=is_measure)
    if not (codes >= 0).any():
        raise DataError("The data have no rows to copy.")
    counts = np.bincount(codes[codes >= 0])
    _checked_rows([size, round(counts.mean())])
    labels, copied = _labels(size), _copied_levels(_with_conditions(frame, codes, others), codes, size)
    if is_measure:
        # Where no groups are stated, whole numbers may as well be the identifiers of subjects.
        may_be_labels = not names and levels.dtype.kind in "iuf" and not np.mod(levels, 1).any()
        labels = _continued(levels, size, str(along), may_be_labels)
        if not may_be_labels:
            copied = np.arange(size) % len(counts)
            _check_untied(frame.drop(columns=[along, *names], errors="ignore"), codes, size, str(along))
    lengths = counts[copied]
    level = np.repeat(np.arange(size), lengths)
    within = np.arange(len(level)) - (np.cumsum(lengths) - lengths)[level]
    order = np.argsort(codes, kind="stable")[(codes < 0).sum() :]
    rows = order[(np.cumsum(counts) - counts)[copied][level] + within]
    grown = frame.iloc[rows].reset_index(drop=True)
    for name in [name for name in names if name in frame and name != along]:
        inner = pd.factorize(frame[name])[0]
        if inner.min() >= 0 and combine([inner, codes + 1]).max() == inner.max():
            own = combine([level, inner[rows]])
            grown[name] = _labels(own.max() + 1).take(own)
    return grown if along is None else grown.assign(**{along: labels.take(level)})


def _continued(values: Any, size: int, along: str, may_be_labels: bool) -> Any:
    """The first `size` of some sorted values, and of those that follow them in the same steps."""
    if size <= len(values):
        return values[:size]
    values = values.astype(np.int64) if values.dtype.kind in "iu" else values
    steps = values[1:] - values[:-1]
    if not may_be_labels and (not len(steps) or not np.allclose(steps / steps[0], 1)):
        raise DataError(
            f"along = '{along}' has the values {listed(values)}, which are in no even steps, so it is not plain how "
            "they go on. Give the whole design as data or, if they label groups, name the column in groups."
        )
    step = steps[-1] if len(steps) else 1
    return values.append(pd.Index(values[-1] + step * np.arange(1, size - len(values) + 1)))


def _check_untied(frame: pd.DataFrame, codes: Ints, size: int, along: str) -> None:
    """A column that is a function of the extended one, such as its square, would be wrong in the copies."""
    if size <= codes.max() + 1 or len(codes) == codes.max() + 1:
        return
    varies = frame[codes >= 0].groupby(codes[codes >= 0]).nunique().max() > 1
    for name in frame.columns[~varies & (frame.nunique() > 1)] if frame.shape[1] else ():
        raise DataError(
            f"Column '{name}' is set by along = '{along}', so it has no values for the new levels. Compute it in the "
            "formula, or give the whole design as data."
        )


def _with_conditions(frame: pd.DataFrame, codes: Ints, others: list[str]) -> pd.DataFrame:
    """Add what each level is like at the first level of the `others`, such as an item's condition for one subject.

    Evenly spaced copies would otherwise fall in step with a Latin square, and favour some of its columns.
    """
    if not others:
        return frame
    columns = pd.DataFrame(select(frame, others))
    is_first = (columns == columns.iloc[0]).all(axis=1).to_numpy()
    few = frame.loc[is_first, frame.nunique() <= _MOST_CONDITIONS].drop(columns=others, errors="ignore")
    seen = few.groupby(codes[is_first]).first().reindex(codes).set_axis(frame.index)
    return pd.concat([frame, seen], axis=1, ignore_index=True)


def _copied_levels(frame: pd.DataFrame, codes: Ints, size: int) -> Ints:
    """Choose `size` levels: each equally often, and the rest evenly spaced once like levels stand together."""
    levels = int(codes.max()) + 1
    by_level = frame[codes >= 0].groupby(codes[codes >= 0])
    distinct = frame.nunique()
    constant = [name for name in distinct.sort_values(kind="stable").index if by_level[name].nunique().max() <= 1]
    first = by_level[constant].first()
    order = np.lexsort([np.arange(levels), *(pd.factorize(first[name])[0] for name in reversed(constant))])
    copies, rest = divmod(size, levels)
    return np.concatenate(
        [np.tile(np.arange(levels), copies), order[(2 * np.arange(rest) + 1) * levels // (2 * rest or 1)]]
    )


def _some(factors: Any, key: str) -> dict[str, Any]:
    if not keys.table(factors, key):
        raise ModelError(f"{key} names no factor.")
    return dict(factors)


def _all_levels(factors: Factors, key: str) -> dict[str, Any]:
    return {name: _levels(levels, name) for name, levels in _some(factors, key).items()}


def _levels(levels: Any, key: str) -> Any:
    if not isinstance(levels, list | tuple | range | np.ndarray):
        return _labels(_checked_rows([keys.whole(levels, key)]))
    values = keys.as_list(levels)
    if not values or len(set(map(str, values))) < len(values):
        raise ModelError(f"{key} must list one or more levels, each once, not {values!r}.")
    if all(map(keys.is_number, values)):
        return np.array(values, float)
    names = list(map(str, values))
    return pd.Categorical(names, names)


def _labels(count: int) -> pd.Categorical:
    return pd.Categorical.from_codes(np.arange(count), [str(level + 1) for level in range(count)])


def _combinations(sizes: Sequence[int]) -> tuple[Ints, ...]:
    return np.unravel_index(np.arange(_checked_rows(sizes)), sizes)


def _each_with_each(outer: pd.DataFrame, inner: pd.DataFrame) -> pd.DataFrame:
    rows = _combinations([len(outer), len(inner)])
    return pd.concat(
        [part.iloc[at].reset_index(drop=True) for part, at in zip([outer, inner], rows, strict=True)], axis=1
    )


def _checked_rows(sizes: Sequence[int]) -> int:
    rows = math.prod(sizes)
    if rows > MOST_ROWS:
        raise SizeLimitError(f"The layout would have {rows:,} rows or more, past the limit of {MOST_ROWS:,}.")
    return rows


def _check_distinct(names: Sequence[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ModelError(f"The layout would have two columns named '{name}'. Rename the factor.")
