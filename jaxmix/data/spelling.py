"""How people write numbers, missing values and labels."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxmix.numerics.arrays import Bools

NEVER_LABELS = frozenset(
    ["", "NA", "N/A", "n/a", "N.A.", "n.a.", "#N/A", "#NA", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N", "."]
)
"""Cells that are missing in any column."""

NO_NUMBER = frozenset(
    [word.casefold() for word in NEVER_LABELS]
    + ["n.a", "none", "nil", "missing", "(null)", "#null!", "#nv", "-", "--", "–", "—", "－", "?", "..", "..."]
    + ["결측", "결측치", "없음", "欠損", "欠測", "なし"]
)
"""Cells, in lower case, that are missing where all the others are numbers. Among words they are labels."""

YEAR_FIRST = re.compile(r"\d{4}([/.-])\d\d?\1\d\d?(?:[T ][\d:.]+(?:Z|[+-][\d:]+)?)?")
"""A date in the order of ISO 8601, with or without a time."""

UNCOMPUTED = "#UNCOMPUTED FORMULA"
"""What stands in for a workbook's formula whose value was never stored."""

NO_LABEL = {
    **dict.fromkeys(['"', "〃", "″", "同上"], "That means 'as above': write the value out in every row."),
    **dict.fromkeys(
        ["#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#SPILL!", "#CALC!"],
        "That is a spreadsheet's error. Correct it, or leave the cell empty to drop the row.",
    ),
    UNCOMPUTED: "Open the workbook in a spreadsheet program and save it, so that its formulas get their values.",
}
"""Cells that must not become a level, each with what to do about it."""

_INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"
_PADDING = "".join(filter(str.isspace, map(chr, range(0x3001)))) + _INVISIBLE
_FINAL_STOP = re.compile(r"[.,;。](?<=[^\W\d_].)(?![^\0])")
_WHOLE = re.compile(r"(-?[0-9]+)[.,]0+")
_TO_ASCII = str.maketrans("０１２３４５６７８９．，＋－−–\u00a0\u202f\u2009’", "0123456789.,+---   '")


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{other} '][0-9]{{3}})+|[1-9][0-9]?(?:[{other}][0-9]{{2}})+[{other}][0-9]{{3}}"
    digits = rf"(?:(?:{grouped}|[0-9]+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[+-]?[0-9]+)?"
    return re.compile(rf"[+-]?(?:{digits}|inf|infinity)", re.IGNORECASE)


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PLAIN = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def tidy(words: Sequence[str]) -> list[str]:
    """Remove padding, and compose the letters that macOS stores in parts, as it does Hangul."""
    stripped = [word.strip(_PADDING) for word in words]
    return stripped if "".join(stripped).isascii() else [unicodedata.normalize("NFC", word) for word in stripped]


def without_zero_decimals(labels: Sequence[str]) -> list[str]:
    """Write 308.0 and 308,00 as 308."""
    return [whole[1] if label[-1:] == "0" and (whole := _WHOLE.fullmatch(label)) else label for label in labels]


def folded(labels: Sequence[str]) -> list[str]:
    """Return what is left of labels without their case, spaces, character widths and final full stops."""
    # One long string is folded many times faster than thousands of short ones.
    joined = unicodedata.normalize("NFKC", "\0".join([label.replace("\0", "") for label in labels])).casefold()
    joined = "".join(re.sub(f"[{_INVISIBLE}]", "", joined).split())
    return _FINAL_STOP.sub("", joined).split("\0")


def are_numbers(words: Sequence[str], marks: str = ".,") -> Bools:
    """Which words are numbers under one of the decimal marks."""
    patterns = [_NUMBER[mark].fullmatch for mark in marks]
    plain = (word if word.isascii() else word.translate(_TO_ASCII) for word in words)
    return np.array([any(matches(word) for matches in patterns) for word in plain], bool)


def is_plain(text: str) -> bool:
    """Whether text has only the characters of numbers as programs write them."""
    return text.isascii() and not text.encode().translate(None, b"0123456789eE.+-")


def read_numbers(words: Sequence[str], marks: str) -> dict[str, NDArray[np.number]]:
    """Read words under each of the decimal marks that makes numbers of them all.

    Whole numbers stay exact. Those past 64 bits can only be identifiers, and count as no numbers.
    """
    readings: dict[str, Any] = {}
    joined = "".join(words)
    if is_plain(joined) and ("." in marks or "." not in joined):
        values = _parse_plain(words, joined)
        readings = dict.fromkeys(marks.replace(",", "") if "." in joined else marks, values)
    for mark in (mark for mark in marks if mark not in readings):
        narrow = words if joined.isascii() else [word.translate(_TO_ASCII) for word in words]
        if all(map(_NUMBER[mark].fullmatch, narrow)):
            plain = "\n".join(narrow).translate(_TO_PLAIN[mark])
            readings[mark] = _parse_plain(plain.split("\n"), plain)
    return {mark: values for mark, values in readings.items() if values is not None}


def _parse_plain(words: Sequence[str], joined: str) -> NDArray[np.number] | None:
    is_whole = not any(letter in joined for letter in ".eEiI")
    for dtype in [np.int64, np.uint64] if is_whole else [np.float64]:
        with suppress(ValueError, OverflowError):
            return np.fromiter(map(int if is_whole else float, words), dtype, len(words))
    return None
