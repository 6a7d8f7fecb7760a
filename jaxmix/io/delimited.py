"""Splitting delimited text into cells, which stay text until their columns are typed.

pandas tells neither a row's line nor its count of cells, and is slow to give cells as they are written. It parses
only the fractions in the middle of a long file, which as Python strings would take most of the time.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, islice

import numpy as np
import pandas as pd

from jaxmix.data.columns import compact
from jaxmix.data.spelling import NEVER_LABELS, are_numbers, read_numbers
from jaxmix.errors import DataError
from jaxmix.io.grid import Cells, Grid, check_size
from jaxmix.numerics.arrays import Floats, Ints

_SAMPLE = 100
_END_ROWS = 500
# Before version 3.1, pandas misses the last digits of a number unless it is asked not to.
_EXACTLY = {"float_precision": "round_trip"} if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1) else {}
_SEPARATORS = "\t;|,"
_LONGEST_COMPARED = 200
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)
_IN_QUOTES = r' *+"([^"]*+(?:""[^"]*+)*+)("?)'
_QUOTED_WORD = re.compile(f"^{_IN_QUOTES}", re.MULTILINE)


def split_text(encoded: bytes, missing: list[float], parse: bool) -> tuple[Grid, str]:
    """Return the cells of UTF-8 text without zero bytes, and their separator. `missing` numbers are never parsed."""
    if b"\r" in encoded:
        encoded = encoded.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    head = b"".join(islice((line for line in io.BytesIO(encoded) if line != b"\n"), 2 * _SAMPLE))
    scores = {mark: _regularity(_masked(head, mark), mark) for mark in _SEPARATORS if mark.encode() in head}
    separator = max(scores, key=scores.__getitem__) if any(scores.values()) else ","
    text = _masked(encoded, separator)
    check_size(count := text.count(b"\n") - 1, 1 + text.count(separator.encode()) // count)
    octets = np.frombuffer(text, np.uint8)
    bounds = np.flatnonzero((octets == ord(separator)) | (octets == ord("\n")))
    bounds = bounds.astype(np.min_scalar_type(-len(text) - 2**16))
    first = np.flatnonzero(octets[bounds] == ord("\n"))
    widths, lines = np.diff(first), np.arange(1, len(first))
    check_size(len(widths), widths.max())
    if b"\r" in text:
        _check_quotes(encoded, separator, int(np.bincount(widths).argmax()))
        lines += np.searchsorted(np.flatnonzero(octets == ord("\r")), bounds[first[:-1]])
    spans, stops = [], bounds[first[:-1]]
    for position in range(widths.max()):
        starts, stops = stops + 1, bounds[first[:-1] + np.minimum(position + 1, widths)]
        spans.append((starts, np.maximum(stops - starts, 0)))
    is_long = len(widths) > 4 * _END_ROWS and widths[_END_ROWS:-_END_ROWS].min() == len(spans)
    parsed = _fractions(text, spans, separator) if parse and is_long else {}
    columns = []
    for position, (starts, lengths) in enumerate(spans):
        if (numbers := parsed.get(position)) is None:
            columns.append(_cells(text, starts, lengths, separator))
            continue
        numbers[np.isin(numbers, missing)] = np.nan
        rows = np.flatnonzero(np.isnan(numbers))
        rest = _cells(text, starts[rows], lengths[rows], separator)
        codes = np.full(len(numbers), len(rest.words), np.int32)
        codes[rows] = rest.codes
        columns.append(Cells(codes, np.array([*rest.words, "0"], object), numbers))
    return Grid(columns, pd.Index(lines, name="file line"), widths), separator


def _fractions(text: bytes, spans: Sequence[tuple[Ints, Ints]], separator: str) -> dict[int, Floats]:
    """Parse all but the ends of the columns whose first rows are different fractions and show their decimal mark."""
    marks, sample = {}, slice(_END_ROWS - _SAMPLE, _END_ROWS)
    for position, (starts, lengths) in enumerate(spans):
        words = list(set(_cells(text, starts[sample], lengths[sample], separator).words) - NEVER_LABELS)
        if 2 * len(words) > _SAMPLE and len(readings := read_numbers(words, ".,")) == 1:
            marks[position] = next(iter(readings))
    if len(set(marks.values())) != 1:
        return {}
    mark, middle = marks[min(marks)], text[spans[0][0][_END_ROWS] : spans[0][0][-_END_ROWS]].replace(b"\0", b" ")
    if mark == separator or (mark == "," and b"." in middle):
        return {}
    as_split = {"sep": separator, "lineterminator": "\n", "quoting": csv.QUOTE_NONE, "skip_blank_lines": False}
    as_numbers = {"decimal": mark, "na_values": NEVER_LABELS, "keep_default_na": False, "low_memory": False}
    frame = pd.read_csv(
        io.BytesIO(middle), names=range(len(spans)), usecols=list(marks), **as_split, **as_numbers, **_EXACTLY
    )
    return {
        position: np.pad(column.to_numpy(), _END_ROWS, constant_values=np.nan)
        for position, column in frame.items()
        # Numbers that repeat and have no minus may name groups, where 7.1 is not 7.10.
        if column.dtype == float and (column.min() < 0 or 2 * column.nunique() > len(column) + 2 * _END_ROWS)
    }


def _masked(encoded: bytes, separator: str) -> bytes:
    """Put text between line ends, pad it, and write a quoted separator as a zero byte and line break as \\r."""
    text = b"".join([b"\n", encoded, b"" if encoded.endswith(b"\n") else b"\n"])
    marks = text.translate(None, bytes(set(range(256)) - set(f'{separator}\n"'.encode()))) if b'"' in text else b""
    # Where quotation marks pair up between the separators, none of them hides a separator or a line end.
    if marks.count(b'"') != 2 * marks.count(b'""'):
        hidden = bytes.maketrans(f"{separator}\n".encode(), b"\0\r")
        text = _quoted(separator).sub(lambda cell: cell[0][:1] + cell[0][1:].translate(hidden), text)
    return b"".join([text, b"" if text.endswith(b"\n") else b"\n", bytes(8)])


def _quoted(separator: str) -> re.Pattern[bytes]:
    """A quoted cell with the separator before it. The groups are its text, and its closing mark if it has one."""
    return re.compile(f"[{separator}\n]{_IN_QUOTES}".encode())


def _cells(text: bytes, starts: Ints, lengths: Ints, separator: str) -> Cells:
    """Find equal cells by their bytes, eight at a time, so that only the different ones become Python strings."""
    eights = np.ndarray(len(text) - 7, "<u8", text, strides=1)
    codes, distinct = pd.factorize(eights[starts] & _FIRST_BYTES[np.minimum(lengths, 8)])
    rows, count, known = np.flatnonzero(lengths > 8), len(distinct), len(distinct)
    for offset in range(8, lengths.max(), 8):
        if 2 * known > len(codes) or offset > _LONGEST_COMPARED:  # Where few repeat, looking for them does not pay.
            codes[rows], count = count + np.arange(len(rows)), count + len(rows)
            break
        own, distinct = pd.factorize(
            eights[starts[rows] + offset] & _FIRST_BYTES[np.minimum(lengths[rows] - offset, 8)]
        )
        own, distinct = pd.factorize(codes[rows] * len(distinct) + own)
        codes[rows], count, known = count + own, count + len(distinct), len(distinct)
        rows = rows[lengths[rows] > offset + 8]
    codes, used = compact(codes, count)
    examples = np.empty(len(used), int)
    examples[codes] = np.arange(len(codes))
    spans = zip(starts[examples].tolist(), (starts + lengths)[examples].tolist(), strict=True)
    words = b"\n".join([text[start:stop] for start, stop in spans]).decode()
    if '"' in words:
        words = _QUOTED_WORD.sub(lambda word: word[1].replace('""', '"'), words)
    cells = words.replace("\0", separator).split("\n")
    cells = [cell.replace("\r", "\n") for cell in cells] if "\r" in words else cells
    return Cells(codes.astype(np.min_scalar_type(-len(cells))), np.array(cells, object))


def _regularity(text: bytes, separator: str) -> int:
    """Score a separator by the first lines that it splits into equally many cells, and by their longest run."""
    widths = [line.count(separator.encode()) + 1 for line in text.split(b"\n")[1:-1][:_SAMPLE]]
    width, count = max(Counter(widths).items(), key=lambda item: (item[0] > 1, item[1]))
    if width == 1 or (count == 1 and widths[0] == 1) or 4 * count < widths.count(1):
        return 0
    return count + max(len(list(run)) for value, run in groupby(widths) if value == width)


def _check_quotes(encoded: bytes, separator: str, width: int) -> None:
    """Refuse a quoted cell that never ends, or that holds what look like whole rows."""
    for cell in _quoted(separator).finditer(b"\n" + encoded):
        inner = [line.split(separator) for line in cell[1].decode().split("\n")[1:]]
        if not cell[2] or any(len(cells) == width > 1 and are_numbers(cells).any() for cells in inner):
            line = encoded.count(b"\n", 0, cell.start(1) - 1) + 1
            raise DataError(f"A quotation mark in line {line} is not closed there, and swallows the next rows.")
