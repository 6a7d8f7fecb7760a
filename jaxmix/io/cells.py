"""A file's cells to typed columns."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import compact
from jaxmix.data.spelling import NEVER_LABELS, NO_NUMBER, YEAR_FIRST, is_plain, read_numbers, tidy
from jaxmix.errors import DataError
from jaxmix.io.grid import PARSED, Cells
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
_CODE = re.compile(r"[A-Z]{2,5}")
_ONE_GROUP = re.compile(r"[+-]?\d{1,3}[., ]\d{3}")
_TOWERING = 30


@dataclass(frozen=True)
class Conventions:
    """What the user said about a file, and its separator, which is None for a spreadsheet."""

    labels: Collection[str] | None
    decimal: str | None
    missing: Collection[str] | None
    separator: str | None = None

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
        codes, _, numbers = table.columns[position]
        if numbers is not None:
            numbers[codes != PARSED] = column.spread(next(iter(column.readings.values())))
            arrays[position] = numbers
        elif column.name in (rules.labels or ()):
            arrays[position] = _labels(column, lines, rules, writes_na)
        elif column.readings:
            mark = _decimal_mark(column, marks, lines, rules)
            _check_grouping(column, mark, lines, rules)
            arrays[position] = _measurements(column, mark, rules)
        else:
            arrays[position] = _words(column, rules, writes_na)
    return pd.DataFrame(dict(sorted(arrays.items())), index=lines, copy=False).set_axis(table.names, axis=1)


class Plain(NamedTuple):
    """How to parse a column of plain numbers. `gap` spells a missing one, and `suits` passes the parsed values."""

    dtype: np.dtype
    gap: str
    suits: Callable[[NDArray[np.number]], bool]


def plain_columns(sample: Table, rules: Conventions, usual_gap: Callable[[], str]) -> tuple[str, dict[int, Plain]]:
    """From some rows, choose a decimal mark and, by position, the columns whose spelling will not be needed."""

    def suits(values: NDArray[np.number]) -> bool:
        has_codes = bool(rules.missing_numbers) and np.isin(values, rules.missing_numbers).any()
        return not has_codes and not _may_name_groups(values, len(values), rules)

    found = zip(sample.positions, sample.names, sample.columns, strict=True)
    columns = {p: _scan(name, cells, rules) for p, name, cells in found if name not in (rules.labels or ())}
    marks = Counter(mark for column in columns.values() if len(column.readings) == 1 for mark in column.readings)
    mark = max(".,", key=marks.__getitem__)
    plain, usual_gap = {}, cache(usual_gap)
    for position, column in columns.items():
        values, gaps = column.readings.get(mark), column.words[column.absent].tolist()
        if values is None or not len(values) or not is_plain("".join(column.present).replace(mark, ".")):
            continue
        is_fraction = values.dtype == float and len(column.readings) == 1
        is_whole = values.dtype == np.int64 and not gaps
        # A few repeats among these rows foretell many in the whole column.
        repeats = _may_name_groups(values, 2 * len(column.codes) - 2 * len(column.codes) // 100, rules)
        if (is_fraction or is_whole) and not repeats:
            gap = gaps[0] if gaps else usual_gap() if rules.missing is None else ""
            plain[position] = Plain(values.dtype, gap, suits)
    return mark, plain


def _stored(cells: NDArray[Any], is_label: bool, rules: Conventions) -> NDArray[Any]:
    """Take a spreadsheet's fractions and dates as they are stored, and anything else as the text that it shows."""
    kinds = {type(cell) for cell in cells if cell != ""}
    if kinds == {datetime}:
        return np.array([cell or None for cell in cells], "datetime64[us]")
    if kinds == {timedelta}:
        return np.array([None if cell == "" else cell for cell in cells], "timedelta64[us]")
    if float in kinds and kinds <= {int, float} and not is_label and not rules.missing:
        return np.where(cells == "", np.nan, cells).astype(float)
    mark = rules.decimal or "."
    return np.array([str(cell).replace(".", mark) if type(cell) is float else str(cell) for cell in cells], object)


def _scan(name: str, cells: Cells, rules: Conventions) -> _Column:
    """Look at the words that occur, and so only at the rows that were not parsed as numbers."""
    spelled = cells.codes if cells.numbers is None else cells.codes[cells.codes != PARSED]
    codes, used = compact(spelled, len(cells.words))
    distinct = cells.words[used]
    written = distinct.tolist()
    if rules.missing is None and is_plain("".join(written)):
        # Most long columns hold only digits, signs and points, and so have no padding or case to remove.
        words, absent = distinct, _among(written, NO_NUMBER)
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
    if _may_name_groups(values, len(column.codes), rules) and _merges(values, column.present):
        # As numbers, the groups 7.1 and 7.10 would be one.
        return column.spread(_strings(column.present))
    is_long = values.dtype.kind != "f" and np.abs(values).max(initial=0) > 2**53
    return column.spread(pd.array(values) if is_long and column.absent.any() else values)


def _may_name_groups(values: NDArray[np.number], rows: int, rules: Conventions) -> bool:
    """Whether nobody has said which columns name groups, and these numbers could: they repeat, and have no minus."""
    return rules.labels is None and not np.signbit(values).any() and 2 * len(pd.unique(values)) <= rows


def _merges(values: NDArray[np.number], words: list[str]) -> bool:
    return len(pd.unique(values)) < len(set(words))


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
    spellings = [word.replace(",", ".").removesuffix(".0") for word in present]
    is_open = len(column.readings) > 1 and "," in "".join(present)
    for values in () if is_open else column.readings.values():
        if spellings == [str(value).removesuffix(".0") for value in values.tolist()] and not _merges(values, present):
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
