"""The separator of delimited text, and the shape of its records."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.spelling import are_numbers
from jaxmix.errors import DataError
from jaxmix.io.grid import check_size
from jaxmix.numerics.arrays import Ints

_SAMPLE = 100
_SEPARATORS = "\t;|,"


class Records(NamedTuple):
    """UTF-8 text, with each record's count of cells and its first line, neither of which pandas tells."""

    encoded: bytes
    separator: str
    widths: Ints
    lines: pd.Index


def find_records(encoded: bytes) -> Records:
    if b"\r" in encoded:
        encoded = encoded.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    separator = max(_SEPARATORS, key=lambda candidate: _regularity(encoded, candidate))
    separator = separator if _regularity(encoded, separator) else ","
    widths, lines = _shape(encoded, separator)
    check_size(len(widths), widths.max())
    return Records(encoded, separator, widths, pd.Index(lines, name="file line"))


def _records(encoded: bytes, separator: str) -> Any:
    lines = io.TextIOWrapper(io.BytesIO(encoded), "utf-8", newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _shape(encoded: bytes, separator: str) -> tuple[Ints, Ints]:
    marks = encoded.translate(None, bytes(set(range(256)) - set(f'{separator}\n"'.encode())))
    # Where quotation marks pair up between the separators, none of them hides a separator or a line end.
    if marks.count(b'"') == 2 * marks.count(b'""'):
        cell_ends = marks.translate(None, b'"') + (b"" if encoded.endswith(b"\n") else b"\n")
        widths = np.diff(np.flatnonzero(np.frombuffer(cell_ends, np.uint8) == ord("\n")), prepend=-1)
    else:
        widths = np.fromiter(map(len, reader := _records(encoded, separator)), int)
        if reader.line_num != len(widths):
            return widths, np.fromiter(_first_lines(encoded, separator, int(np.bincount(widths).argmax())), int)
    return widths, np.arange(1, len(widths) + 1)


def _regularity(encoded: bytes, separator: str) -> int:
    """Score a separator by the first lines that it splits into equally many cells, and by their longest run."""
    widths = [len(record) for record in islice(filter(None, _records(encoded, separator)), _SAMPLE)]
    width, count = max(Counter(widths).items(), key=lambda item: (item[0] > 1, item[1]))
    if width == 1 or (count == 1 and widths[0] == 1) or 4 * count < widths.count(1):
        return 0
    return count + max(len(list(run)) for value, run in groupby(widths) if value == width)


def _first_lines(encoded: bytes, separator: str, width: int) -> Iterator[int]:
    """Yield the line on which each record starts, when quoted cells hold line breaks."""
    reader, start = _records(encoded, separator), 1
    for record in reader:
        if reader.line_num > start:
            inner = (line for cell in record for line in cell.splitlines()[1:])
            if any(
                line.count(separator) == width - 1 > 0 and are_numbers(line.split(separator)).any() for line in inner
            ):
                raise DataError(f"A quotation mark in line {start} is not closed there, and swallows the next rows.")
        yield start
        start = reader.line_num + 1
