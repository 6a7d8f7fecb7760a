"""Reading one column as numbers or as a factor."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.spelling import YEAR_FIRST, are_numbers, tidy, without_zero_decimals
from jaxmix.errors import DataError, listed
from jaxmix.numerics.arrays import Bools, Floats, Ints

_FILE_PLACES = ("file line", "sheet row", "file row")
_NUMBER_WITH_MARKS = re.compile(r"[\W_]{0,3}\d[\d\W_T]*[^\W\d]{0,3}\.?")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DAY_OR_MONTH_FIRST = re.compile(rf"(?i)\d\d?([/.-])(?:\d\d?|{_MONTH})\1(?:\d\d){{1,2}}(?: [\d:]+(?: ?[ap]m)?)?")
_TIME = re.compile(r"\d+:\d\d:\d\d")
_TIMES = {"M": "dates", "m": "durations"}
_FEW_LEVELS = 12
_MANY_LEVELS = 50

AS_CODES = (
    "To use the numbers behind a file's value labels, name the column with --codes (in Python, read_table's codes=)."
)


@dataclass(frozen=True)
class FromText:
    """The name of the categories of a column that came as text, which tells it from one declared as categorical.

    `stray` is the place and the text of a cell in a dropped row, without which the column would have been numbers.
    """

    stray: tuple[str, str] | None = None


@dataclass(frozen=True)
class Undecided:
    """The name of the categories of a column that may be meant as numbers or as a factor. `why` is for the user."""

    why: str

    def __repr__(self) -> str:
        return "undecided"


class Factor(NamedTuple):
    """Rows coded 0, 1, ... by level. Levels are sorted unless the column declares an order."""

    codes: Ints
    levels: pd.Index


def place(index: pd.Index, position: int) -> str:
    """Say where a row is: by its line, if the frame comes from a file, and otherwise by its label."""
    label = index[position : position + 1].tolist()[0]
    if index.name in _FILE_PLACES:
        return f"{index.name} {label}"
    return f"row {label}" if index.is_unique else f"row {label} (one of several with this label)"


def is_numeric(column: pd.Series) -> bool:
    """Whether the column holds numbers, booleans, dates or durations."""
    return column.dtype.kind in "biufMm"


def check_kind(name: Any, dtype: Any, fitted: Any) -> None:
    """Refuse numbers for dates or durations and the reverse: nothing says in what unit a number counts."""
    given, wanted = (_TIMES.get(own.kind, "text" if own.kind in "OUT" else "numbers") for own in (dtype, fitted))
    if given != wanted and {given, wanted} != {"text", "numbers"}:
        example = {"M": ", such as 2024-12-31", "m": ", such as pandas.Timedelta(hours=2)"}.get(fitted.kind, "")
        raise DataError(
            f"Column '{name}' held {wanted} when it was fitted, but is given {given}. Give {wanted}{example}."
        )


def numeric(column: pd.Series, fitted: Any = None) -> Floats:
    """Return finite numbers, or name the first cell that is not one. Dates count in days since 1970.

    For new data, `fitted` is the type that the column had in the fitted data.
    """
    _check_decided(column)
    if fitted is not None and len(column):
        if fitted.kind == "M" and column.dtype.kind == "O" and all(map(YEAR_FIRST.fullmatch, map(str, column))):
            column = pd.to_datetime(column.astype(str), format="ISO8601", utc=True, errors="coerce")
        check_kind(column.name, column.dtype, fitted)
    if column.dtype.kind in "Mm":
        days = column - pd.Timestamp(0, tz=column.dt.tz).as_unit("s") if column.dtype.kind == "M" else column
        values = (days / np.timedelta64(1, "D")).to_numpy(float)
    else:
        parsed = column if is_numeric(column) else pd.to_numeric(column.astype(object), errors="coerce")
        values = parsed.to_numpy(float)
    if not np.isfinite(values).all():
        bad = ~np.isfinite(values)
        if not is_numeric(column):
            # Among numbers with decimal commas, the cell at fault is the one that is no such number.
            odd = ~_like_most(tidy([str(cell) for cell in column.tolist()]), np.arange(len(column)))
            bad = odd if odd.any() else bad
        if column.dtype == "category" and not isinstance(column.dtype.categories.name, FromText):
            where, label = _cell(column, bad)
            raise DataError(f"Column '{column.name}' must hold finite numbers, but {where} holds '{label}'. {AS_CODES}")
        raise _misfit(column, "must hold finite numbers", _cell(column, bad))
    return values


def _check_decided(column: pd.Series, otherwise: str = "") -> None:
    if isinstance(column.dtype, pd.CategoricalDtype) and isinstance(origin := column.dtype.categories.name, Undecided):
        raise DataError(origin.why + otherwise)


def _like_most(words: Sequence[str], codes: Ints) -> Bools:
    """Which words are numbers under the decimal mark that suits most rows."""
    return max((are_numbers(words, mark) for mark in ".,"), key=lambda number: number[codes].sum())


def _cell(column: pd.Series, among: Bools) -> tuple[str, str]:
    """The place and the text of the first of some cells."""
    row = int(among.argmax())
    return place(column.index, row), str(column.iloc[row])


def _misfit(column: pd.Series, rule: str, cell: tuple[str, str], otherwise: str = "") -> DataError:
    return DataError(
        f"Column '{column.name}' {rule}, but {cell[0]} holds '{cell[1]}'. "
        f"Correct it, or leave the cell empty to drop the row.{otherwise}"
    )


def stray_cell(text: pd.Categorical, kept: Ints, index: pd.Index) -> tuple[str, str] | None:
    """Find a cell among the dropped rows, such as a unit below the header, that alone keeps a column text."""
    lost = np.ones(len(text.categories), bool)
    lost[text.codes[kept]] = False
    words = text.categories.to_numpy()
    if not lost.any() or not are_numbers(tidy([str(words[~lost][0])])).all():
        return None
    odd = ~are_numbers(tidy([str(word) for word in words]))
    if not odd.any() or odd[~lost].any():
        return None
    return _cell(pd.Series(text, index), np.append(odd, False)[text.codes])


def finite(values: Floats, what: str, index: pd.Index) -> Floats:
    """Return computed values, or name the first row in which one is not finite."""
    if not np.isfinite(values).all():
        row = int(np.argwhere(~np.isfinite(values))[0, 0])
        raise DataError(f"{what} is {values[row]} in {place(index, row)}. Every value must be finite.")
    return values


def check_not_numbers(column: pd.Series, remedy: str) -> None:
    """Refuse text that is about to become a factor although it seems meant as numbers. `remedy` says how to insist."""
    otherwise = f" If the values are labels, {remedy}."
    _check_decided(column, otherwise.replace(" or declare the column categorical", ""))
    if isinstance(column.dtype, pd.CategoricalDtype):
        origin = column.dtype.categories.name
        if not isinstance(origin, FromText) or not re.search(r"\d", str(column.dtype.categories.tolist())):
            return
        if origin.stray:
            raise _misfit(column, "must hold finite numbers", origin.stray, otherwise)
    codes, levels = factor(column)
    words = tidy([str(level) for level in levels.tolist()])
    number = _like_most(words, codes)
    odd = ~number[codes]
    if odd.any() and (_is_rare(odd) or number.sum() > max(_FEW_LEVELS, (~number).sum())):
        raise _misfit(column, "must hold finite numbers", _cell(column, odd), otherwise)
    if (odd := _unlike_the_dates(words, codes)).any():
        raise _misfit(
            column, "holds times" if any(map(_TIME.fullmatch, words)) else "holds dates", _cell(column, odd), otherwise
        )
    is_varied = len(words) > _MANY_LEVELS or (len(words) > _FEW_LEVELS and 2 * len(words) > len(codes))
    has_fractions = bool(are_numbers(words).all()) and any("." in word or "," in word for word in words)
    is_varied |= has_fractions and (len(words) > _FEW_LEVELS or _spells_a_number_twice(words))
    is_numbers = is_varied and 2 * sum(bool(_NUMBER_WITH_MARKS.fullmatch(word)) for word in words) > len(words)
    if is_numbers or all(map(_DAY_OR_MONTH_FIRST.fullmatch, words)):
        raise DataError(
            f"Column '{column.name}' holds text such as {listed(words, 3)}, and would become a factor with "
            f"{len(words)} levels. Give it plain numbers with one decimal mark and no units, or dates written as "
            f"2024-12-31.{otherwise}"
        )


def _unlike_the_dates(words: Sequence[str], codes: Ints) -> Bools:
    """Among dates, the rows that hold a few other cells, or any number of serial numbers or dates in another form."""
    patterns = (YEAR_FIRST, _DAY_OR_MONTH_FIRST, _TIME)
    forms = [np.array([bool(pattern.fullmatch(word)) for word in words]) for pattern in patterns]
    is_any_date = np.any(forms, axis=0) | are_numbers(words)
    if forms[0].any():
        forms[0] &= pd.to_datetime(words, format="ISO8601", utc=True, errors="coerce").notna()
    odd = ~max(forms, key=lambda form: form[codes].sum())[codes]
    return odd if _is_rare(odd) or (is_any_date.all() and not odd.all()) else np.zeros_like(odd)


def _is_rare(odd: Bools) -> bool:
    return bool(odd.sum() <= max(2, len(odd) // 10) and 2 * odd.sum() < len(odd))


def _spells_a_number_twice(words: Sequence[str]) -> bool:
    plain = [word.replace(",", ".") for word in words]
    return len({word.rstrip("0").rstrip(".") if "." in word else word for word in plain}) < len(words)


def factor(column: pd.Series) -> Factor:
    """Code a column without missing values by the levels that occur."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        _check_complete(column, column.array.codes)
        levels = column.dtype.categories
        codes, used = compact(column.array.codes, len(levels))
        return Factor(codes, (levels if len(used) == len(levels) else levels.take(used)).rename(None))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "i" and len(column):
        values = column.to_numpy(np.int64)
        lowest, span = values.min(), int(values.max()) - int(values.min()) + 1
        if span <= 8 * len(values) + 1024:
            codes, used = compact(values - lowest, span)
            return Factor(codes, pd.Index(used + lowest))
    try:
        codes, levels = pd.factorize(column, sort=True)
    except TypeError as error:
        raise DataError(f"Column '{column.name}' holds values that cannot serve as labels: {error}.") from error
    _check_complete(column, codes)
    return Factor(codes, _float_levels(column, levels) if levels.dtype.kind == "f" else levels)


def _check_complete(column: pd.Series, codes: Ints) -> None:
    if codes.min(initial=0) < 0:
        raise DataError(f"Column '{column.name}' has no value in {place(column.index, int(codes.argmin()))}.")


def _float_levels(column: pd.Series, levels: pd.Index) -> pd.Index:
    """Whole numbers become floats as soon as one is missing, which must neither rename nor merge them."""
    values = levels.to_numpy()
    finite(column.to_numpy(float), f"Column '{column.name}'", column.index)
    if np.any(values != np.round(values)):
        return levels
    if np.abs(values).max(initial=0) >= 2 ** (np.finfo(values.dtype).nmant + 1):
        raise DataError(
            f"Column '{column.name}' holds identifiers as floating-point numbers too long to be exact, so different "
            "ones may have merged. Read the column as text or as nullable integers, as jaxmix.read_table does."
        )
    return pd.Index(values.astype(np.int64))


def positions(labels: pd.Index, levels: pd.Index) -> Ints:
    """Find labels among levels, with -1 for an unseen one. 308, '308' and '308.0' are the same label."""
    found = levels.get_indexer(labels)
    if found.min(initial=0) >= 0:
        return found
    for spell in (list, without_zero_decimals):
        known, asked = (spell([str(label) for label in index.tolist()]) for index in (levels, labels))
        by_text = {word: position for position, word in enumerate(known)}
        found = np.where(found >= 0, found, [by_text.get(word, -1) for word in asked])
    return found


def recode(column: pd.Series, levels: pd.Index) -> Factor:
    """Code a column of new data by a model's levels."""
    own = factor(column)
    found = positions(own.levels, levels)
    if (found < 0).any():
        raise DataError(
            f"Column '{column.name}' has the level {listed(own.levels[found < 0])}, which the model has not seen. "
            f"Its levels are {listed(levels)}."
        )
    return Factor(found[own.codes], levels)


def compact(codes: Ints, size: int) -> tuple[Ints, Ints]:
    """Renumber codes in `range(size)` so that none is unused; also return the old code of each new one."""
    if size > 8 * len(codes) + 1024:
        used, codes = np.unique(codes, return_inverse=True)
        return codes, used
    codes = codes.astype(np.intp)
    present = np.zeros(size, bool)
    present[codes] = True
    return codes if present.all() else (np.cumsum(present) - 1)[codes], np.flatnonzero(present)


def combine(codes: Sequence[Ints]) -> Ints:
    """Code the combinations of several codings that occur, in their sorted order."""
    combined = codes[0]
    for inner in codes[1:]:
        width = int(inner.max()) + 1
        combined, _ = compact(combined.astype(np.int64) * width + inner, (int(combined.max()) + 1) * width)
    return combined


def parents_of(inner: Ints, outer: Ints) -> Ints | None:
    """The outer code of each inner one, or None unless the inner coding is nested in the outer."""
    parents = np.zeros(inner.max() + 1, np.int32)
    parents[inner] = outer
    return parents if np.array_equal(parents[inner], outer) else None


def group_labels(frame: pd.DataFrame, names: Sequence[str], codes: Ints) -> pd.Index:
    """Label each group of `combine`: a column's own values, or those of several joined by ':'."""
    rows = np.empty(int(codes.max()) + 1, int)
    rows[codes] = np.arange(len(codes))
    parts: list[Any] = [np.asarray(own.levels)[own.codes] for own in (factor(frame[name].take(rows)) for name in names)]
    labels = parts[0] if len(parts) == 1 else [":".join(map(str, values)) for values in zip(*parts, strict=True)]
    return pd.Index(labels, name=":".join(names))
