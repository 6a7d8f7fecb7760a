"""A file's cells to typed columns."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import cached_property
from itertools import compress
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import compact
from jaxmix.data.conversion import durations
from jaxmix.data.spelling import (
    NEVER_LABELS,
    NO_NUMBER,
    YEAR_FIRST,
    is_plain,
    read_numbers,
    tidy,
    without_zero_decimals,
)
from jaxmix.errors import DataError
from jaxmix.io.grid import Cells
from jaxmix.io.layout import Table
from jaxmix.numerics.arrays import Bools, Ints

RUNS_AS_FORMULA = re.compile(r"'*(?:\s*[=+\-@＝＋－＠]|[\t\r])")
"""Text that a spreadsheet would run. In a CSV file one more apostrophe before it keeps it text."""

_ROUNDED_IDENTIFIER = re.compile(r"[1-9](?:[.,][0-9]+)?[eE]\+[1-9][0-9]")
_DATE_FORMATS = {
    YEAR_FIRST.pattern: ["ISO8601"],
    r"\d\d?\.\d\d?\.\d{4}": ["%d.%m.%Y"],
    r"\d\d?[-/]\d\d?[-/]\d{4}": ["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"],
    r"\d\d?[./]\d\d?[./]\d{4} \d\d?:\d\d": ["%d.%m.%Y %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"],
    r"[A-Za-z]{3} \d\d?, \d{4}": ["%b %d, %Y"],
    r"\d\d?[- ][A-Za-z]{3}[- ]\d{4}": ["%d %b %Y", "%d-%b-%Y"],
    r"\d{4}\D+\d\d?\D+\d\d?[.일日]": ["%Y. %m. %d.", "%Y년 %m월 %d일", "%Y年%m月%d日"],
}
_CLOCK = re.compile(r"[0-9]{1,4}:[0-5][0-9](?::[0-5][0-9](?:\.[0-9]+)?)?")
_CODE = re.compile(r"[A-Z]{2,5}")
_ONE_GROUP = re.compile(r"[+-]?\d{1,3}[., ]\d{3}")
_TOWERING = 30
_DAY_ZERO = datetime(1899, 12, 31)


@dataclass(frozen=True)
class Conventions:
    """What the user said about a file, and its separator, which is None for a spreadsheet."""

    labels: Collection[str] | None
    decimal: str | None
    missing: Collection[str] | None
    distinct: Collection[str] = ()
    separator: str | None = None
    codes: Collection[str] = ()

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The values of codes such as -999, which are missing however many decimals they are written with."""
        readings = (read_numbers([word], self.decimal or ".,") for word in self.missing or () if word)
        return [next(iter(reading.values())).tolist()[0] for reading in readings if reading]


@dataclass
class _Column:
    """A column as its `words`. `readings` has those that are not `absent` as numbers, by decimal mark."""

    name: str
    codes: Ints
    words: NDArray[np.object_]
    absent: Bools
    readings: dict[str, NDArray[np.number]]

    @property
    def present(self) -> list[str]:
        return self.words[~self.absent].tolist()

    def first(self, which: Bools, lines: pd.Index) -> tuple[str, str]:
        """Of some present words, the one that stands highest in the file, and its place."""
        row = int(np.argmax(self.spread(which.astype(float)) == 1))
        return self.words[self.codes[row]], f"{lines.name} {lines[row]}"

    def spread(self, values: Any) -> Any:
        """Turn one value for each present word into one for each row."""
        if not self.absent.any():
            return values.take(self.codes)
        positions = np.where(self.absent, -1, np.cumsum(~self.absent) - 1)
        return pd.api.extensions.take(values, positions[self.codes], allow_fill=True)


def typed_frame(table: Table, rules: Conventions) -> pd.DataFrame:
    """Give each column of cells its type. Only a spreadsheet has cells that are not text."""
    arrays, columns, lines = {}, {}, table.lines
    for position, (name, cells) in enumerate(zip(table.names, table.columns, strict=True)):
        if rules.separator:
            columns[position] = _scan(name, cells, rules)
        elif (stored := _stored(cells.words[cells.codes], name in (rules.labels or ()), rules)).dtype == object:
            columns[position] = _scan(name, Cells(*pd.factorize(stored)), rules)
        else:
            arrays[position] = stored
    measured = [column for column in columns.values() if column.readings and column.name not in (rules.labels or ())]
    marks = {mark for column in measured if len(column.readings) == 1 for mark in column.readings}
    writes_na = any("NA" in column.words[column.absent] for column in measured)
    for position, column in columns.items():
        if column.name in (rules.labels or ()):
            arrays[position] = _labels(column, lines, rules, writes_na)
        elif column.readings:
            mark = _decimal_mark(column, marks, lines, rules)
            _check_grouping(column, mark, lines, rules)
            arrays[position] = _measurements(column, mark, rules)
        else:
            arrays[position] = _words(column, rules, writes_na)
        if (parsed := table.columns[position].numbers) is not None:
            if column.name in (rules.labels or ()) or arrays[position].dtype != float:
                raise DataError(f"Column '{column.name}' must be read as it is written.")
            arrays[position] = np.where(np.isnan(parsed), arrays[position], parsed)
    return pd.DataFrame(dict(sorted(arrays.items())), index=lines, copy=False).set_axis(table.names, axis=1)


def _stored(cells: NDArray[Any], is_label: bool, rules: Conventions) -> NDArray[Any]:
    """Take a spreadsheet's fractions, dates and times as they are stored, and anything else as the text it shows."""
    gaps = NO_NUMBER if rules.missing is None else {"", *map(str.casefold, rules.missing)}
    values = [None if isinstance(cell, str) and cell.strip().casefold() in gaps else cell for cell in cells]
    kinds = set(map(type, values)) - {NoneType}
    if kinds and kinds <= {date, datetime}:
        return np.array(values, "datetime64[us]")
    # A time formatted h:mm comes as a date in 1900 once it passes 24 hours.
    if kinds and kinds <= {time, timedelta, datetime} and all(getattr(cell, "year", 0) <= 1900 for cell in values):
        return durations(cell - _DAY_ZERO if isinstance(cell, datetime) else cell for cell in values)
    if float in kinds and kinds <= {int, float} and not is_label and not rules.missing and "NA" not in cells:
        return np.array(values, float)
    mark = rules.decimal or "."
    return np.array([str(cell).replace(".", mark) if type(cell) is float else str(cell) for cell in cells], object)


def _scan(name: str, cells: Cells, rules: Conventions) -> _Column:
    codes, used = compact(cells.codes, len(cells.words))
    distinct = cells.words[used]
    written = distinct.tolist()
    if rules.missing is None and is_plain("".join(written).replace("NA", "").replace(",", "")):
        # Most long columns hold only plain numbers and NA, and so have no padding or case to remove.
        words, absent = distinct, _among(written, NO_NUMBER | {"NA"})
    else:
        words = np.array(written := tidy(written), object)
        known = NO_NUMBER if rules.missing is None else {"", *rules.missing}
        absent = _among(map(str.casefold, written) if rules.missing is None else written, known)
    present = list(compress(written, (~absent).tolist())) if absent.any() else written
    readings = read_numbers(present, rules.decimal or ".,")
    if readings and rules.missing_numbers:
        is_code = np.all([np.isin(values, rules.missing_numbers) for values in readings.values()], axis=0)
        absent[~absent] = is_code
        readings = {mark: values[~is_code] for mark, values in readings.items()}
    return _Column(name, codes, words, absent, readings)


def _among(words: Iterable[str], known: Collection[str]) -> Bools:
    return np.fromiter(map(known.__contains__, words), bool)


def _decimal_mark(column: _Column, shown_elsewhere: set[str], lines: pd.Index, rules: Conventions) -> str:
    """Choose between 1.234 and 1234: by the column itself, then by the other columns, then by the separator."""
    if len(column.readings) == 1 or np.array_equal(column.readings["."], column.readings[","]):
        return next(iter(column.readings))
    marked = column.readings["."] != column.readings[","]
    word, place = column.first(marked, lines)
    mark = "." if "." in word else ","
    if mark == "." and rules.separator in (",", None) and "," not in shown_elsewhere:
        return mark
    if len(shown_elsewhere) == 1 and not (mark == "." and rules.separator in (",", None)):
        return next(iter(shown_elsewhere))
    # Numbers with a fixed three decimals all carry the mark, whereas counts below a thousand do not.
    if marked.all() and mark == ("," if rules.separator == ";" else "."):
        return mark
    raise DataError(
        f"Column '{column.name}' holds '{word}' in {place}, where '{mark}' may be the decimal mark or may group "
        "thousands. Name the decimal mark with --decimal . or --decimal , (in Python, decimal=)."
    )


def _check_grouping(column: _Column, mark: str, lines: pd.Index, rules: Conventions) -> None:
    """Refuse a few cells like 414,690 or 414 690 that tower over the rest: their decimal mark was likely mistyped."""
    present = column.present
    joined = "".join(present)
    if rules.decimal or not any(sign in joined for sign in "., ".replace(mark, "")):
        return
    grouped = np.array([mark not in word and bool(_ONE_GROUP.fullmatch(word)) for word in present])
    sizes = np.abs(column.readings[mark].astype(float))
    if 0 < 10 * grouped.sum() <= len(present) and sizes[grouped].min() > _TOWERING * sizes[~grouped].max():
        word, place = column.first(grouped, lines)
        raise DataError(
            f"Column '{column.name}' holds '{word}' in {place}, which as thousands is far above the other values. "
            f"Correct it or, if it is meant so, name the decimal mark with --decimal {mark} (in Python, decimal=)."
        )


def _measurements(column: _Column, mark: str, rules: Conventions) -> Any:
    values = column.readings[mark]
    if rules.labels is None and _may_name_groups(values, len(column.codes)) and _merges(values, column, rules):
        # As numbers, the groups 7.1 and 7.10 would be one.
        return column.spread(_strings(column.present))
    is_long = values.dtype.kind != "f" and np.abs(values).max(initial=0) > 2**53
    return column.spread(pd.array(values) if is_long and column.absent.any() else values)


def _may_name_groups(values: NDArray[np.number], rows: int) -> bool:
    """Whether numbers repeat and have no minus."""
    return not np.signbit(values).any() and 2 * len(pd.unique(values)) <= rows


def _merges(values: NDArray[np.number], column: _Column, rules: Conventions) -> bool:
    """Whether different labels would be one number. 308.0 is 308, but 1.000 may be a thousand."""
    count, words = len(pd.unique(values)), column.present
    as_written = column.name in rules.distinct or len(column.readings) > 1
    return count < len(words) and count < len(set(words if as_written else without_zero_decimals(words)))


def _labels(column: _Column, lines: pd.Index, rules: Conventions, writes_na: bool) -> Any:
    """Labels are numbers only where that changes nothing: 7 and 7.5 are, but 007 and 7.10 are not."""
    if not column.readings:
        return _text(column, rules, writes_na)
    present = column.present
    if rounded := _rounded_identifiers(present):
        word, place = column.first(_among(present, set(rounded)), lines)
        raise DataError(
            f"Column '{column.name}' names groups, but {place} holds '{word}': a long identifier "
            "whose last digits a spreadsheet has rounded away. Export the column again, formatted as text."
        )
    spellings = [word.replace(",", ".") for word in without_zero_decimals(present)]
    is_open = len(column.readings) > 1 and "," in "".join(present)
    for values in () if is_open else column.readings.values():
        if spellings == [str(value).removesuffix(".0") for value in values.tolist()] and not _merges(
            values, column, rules
        ):
            return column.spread(pd.array(values) if values.dtype.kind != "f" and column.absent.any() else values)
    return column.spread(_strings(present))


def _rounded_identifiers(words: list[str]) -> list[str]:
    """Find those written as 1.23457E+18, or else as a spreadsheet keeps them: 15 digits, and zeros for the rest."""
    if len(words) > 3 and min(map(len, words)) > 15 == max(len(word.rstrip("0")) for word in words):
        return words
    return list(filter(_ROUNDED_IDENTIFIER.fullmatch, words)) if "+" in "".join(words) else []


def _words(column: _Column, rules: Conventions, writes_na: bool) -> Any:
    present = column.present
    if all(word.lower() in ("true", "false") for word in present):
        truths = np.array([word.lower() == "true" for word in present])
        return column.spread(pd.array(truths) if column.absent.any() else truths)
    # Without seconds or a zero, as in 8:00 and 08:30, these may be ratios such as 1:20.
    if all(map(_CLOCK.fullmatch, present)) and any(re.search(r"^0|:0|:.*:", word) for word in present):
        return column.spread(pd.to_timedelta([word + ":00" * (word.count(":") == 1) for word in present]).to_numpy())
    for pattern, formats in _DATE_FORMATS.items():
        if all(map(re.compile(pattern).fullmatch, present)):
            readings = [pd.to_datetime(present, format=form, utc=True, errors="coerce") for form in formats]
            complete = [dates for dates in readings if not dates.hasnans]
            if len(complete) == 1:  # Where both the day and the month could come first, the dates stay text.
                return column.spread(complete[0].tz_localize(None).to_numpy())
    return _text(column, rules, writes_na)


def _text(column: _Column, rules: Conventions, writes_na: bool) -> Any:
    if rules.missing is None:
        column.absent = _among(column.words, NEVER_LABELS)
        # Among codes such as EU and APAC, NA is one more, unless the file uses it for missing numbers.
        if not writes_na and all(map(_CODE.fullmatch, column.present)):
            column.absent &= column.words != "NA"
    present = column.present
    is_escaped = rules.separator and "'" in "".join(present)
    return column.spread(_strings(list(map(unescaped, present)) if is_escaped else present))


def _strings(words: list[str]) -> Any:
    """Give words the type that this version of pandas has for text."""
    return pd.Index(words).values


def unescaped(word: str) -> str:
    return word[1:] if word.startswith("'") and RUNS_AS_FORMULA.match(word) else word
