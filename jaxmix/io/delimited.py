"""Splitting delimited text into cells.

A short file is all kept as text, to be typed word by word. Of a long one only the two ends are, and they tell which
columns hold plain numbers. pandas parses those in the middle, and any in which it meets something else is read again as
text. So both ways give the same table.
"""

import io
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.errors import DataError
from jaxmix.io.cells import Conventions, Plain, plain_columns
from jaxmix.io.grid import PARSED, Cells, Grid
from jaxmix.io.layout import Table, find_table
from jaxmix.io.records import Records
from jaxmix.numerics.arrays import Ints

END_ROWS = 500
CHUNK_CELLS = 1_000_000

_AS_WRITTEN = {"header": None, "skip_blank_lines": False, "skipinitialspace": True, "keep_default_na": False}
# Before version 3.1, pandas misses the last digits of a number unless it is asked not to.
_EXACTLY = {"float_precision": "round_trip"} if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1) else {}


def split_table(records: Records, rules: Conventions) -> Table:
    try:
        if len(records.widths) > 4 * END_ROWS:
            return _long_table(records, rules)
        return find_table(_text_grid(records))
    except pd.errors.ParserError as error:
        raise DataError(f"A quotation mark in line {records.lines[-1]} is never closed.") from error


def _text_grid(records: Records) -> Grid:
    encoded, separator, widths, lines = records
    options = {"names": range(max(widths.max(), 1)), "dtype": object, "na_filter": False, "low_memory": False}
    cells = pd.read_csv(io.BytesIO(encoded), sep=separator, **_AS_WRITTEN, **options).to_numpy()
    return Grid([Cells(*pd.factorize(column)) for column in cells.T], lines, widths)


def _long_table(records: Records, rules: Conventions) -> Table:
    file = _LongFile(records)
    with suppress(DataError):  # The ends alone may be no table. What is wrong with the whole is raised below.
        sketch = find_table(file.ends)
        mark, plain = plain_columns(sketch, rules, file.usual_gap)
        table = find_table(file.grid(mark, plain))
        if table.names == sketch.names and table.lines[[0, -1]].equals(sketch.lines[[0, -1]]):
            return table
    return find_table(file.grid(".", {}))


class _LongFile:
    """The first and last records as a grid of text, and the means to read those between them."""

    def __init__(self, records: Records) -> None:
        encoded, _, widths, lines = self.records = records
        self.start, stop = 0, len(encoded) - encoded.endswith(b"\n")
        for _ in range(lines[END_ROWS] - 1):
            self.start = encoded.index(b"\n", self.start) + 1
        for _ in range(encoded.count(b"\n", 0, stop) + 2 - lines[-END_ROWS]):
            stop = encoded.rindex(b"\n", 0, stop)
        self.outer, self.inner = np.r_[:END_ROWS, -END_ROWS:0], slice(END_ROWS, len(widths) - END_ROWS)
        text = encoded[: self.start] + encoded[stop + 1 :]
        self.ends = _text_grid(Records(text, records.separator, widths[self.outer], lines[self.outer]))

    def usual_gap(self) -> str:
        """Guess how the middle spells a missing number, where the ends have none."""
        encoded, separator = self.records[:2]
        return "NA" if f"{separator}NA".encode() in encoded or b"\nNA" in encoded else ""

    def grid(self, mark: str, plain: dict[int, Plain]) -> Grid:
        positions = range(self.records.widths.max())
        columns = self._read(positions, mark, plain)
        if failed := [position for position in positions if position not in columns]:
            columns |= self._read(failed, mark, {})
        return Grid([columns[position] for position in positions], self.records.lines, self.records.widths)

    def _read(self, positions: Collection[int], mark: str, plain: dict[int, Plain]) -> dict[int, Cells]:
        """Read some columns, and leave out those that are not as `plain` as their ends."""
        size = len(self.records.widths)
        numbers = {position: np.zeros(size, how.dtype) for position, how in plain.items()}
        ends = dict(enumerate(self.ends.columns))
        texts = {p: _Text(size, ends.get(p), self.outer) for p in positions if p not in plain}
        for rows, chunk in self._chunks(positions, mark, plain):
            for position in list(numbers):
                if position in chunk and chunk[position].dtype in (np.int64, plain[position].dtype):
                    numbers[position][rows] = chunk[position].to_numpy()
                else:
                    del numbers[position]
            for position in set(texts).intersection(chunk):
                texts[position].add(rows, chunk[position].to_numpy())
        columns = {p: self._parsed(p, values, plain[p]) for p, values in numbers.items() if plain[p].suits(values)}
        return columns | {position: texts.pop(position).cells() for position in list(texts)}

    def _chunks(self, wanted: Collection[int], mark: str, plain: dict[int, Plain]) -> Iterator[tuple[slice, Any]]:
        encoded, separator, widths, _ = self.records
        widths = widths[self.inner]
        present = range(max(widths.max(), 1))
        length = max(CHUNK_CELLS // len(present), 1)
        # pandas fails on a chunk that has only short rows.
        is_even = np.maximum.reduceat(widths, range(0, len(widths), length)).min() == len(present)
        (stream := io.BytesIO(encoded)).seek(self.start)
        chunks = pd.read_csv(
            stream,
            sep=separator,
            decimal=mark,
            names=present,
            usecols=None if set(present) <= set(wanted) else [position for position in present if position in wanted],
            dtype={position: object for position in present if position not in plain},
            na_values={position: [how.gap] for position, how in plain.items()},
            nrows=len(widths),
            chunksize=length if is_even else len(widths),
            low_memory=False,
            **_AS_WRITTEN,
            **_EXACTLY,
        )
        first = END_ROWS
        for chunk in chunks:
            yield slice(first, first := first + len(chunk)), chunk

    def _parsed(self, position: int, numbers: Any, how: Plain) -> Cells:
        ends = self.ends.columns[position]
        codes = np.full(len(numbers), PARSED, np.int16)
        codes[np.isnan(numbers)] = len(ends.words)
        codes[self.outer] = ends.codes
        return Cells(codes, np.array([*ends.words, how.gap, "0"], object), numbers)


class _Text:
    """Gathers a column of text chunk by chunk. A cell that no chunk reaches is empty."""

    def __init__(self, size: int, ends: Cells | None, outer: Ints) -> None:
        # Row labels never repeat, and looking for their repeats would take longer than reading them.
        self.is_unique = ends is not None and len(ends.words) == len(ends.codes)
        self.rows: NDArray[Any] = np.full(size, "", object) if self.is_unique else np.zeros(size, np.int32)
        self.known = defaultdict(count(1).__next__, {"": 0})
        if ends is not None:
            self.add(outer, ends.words[ends.codes])

    def add(self, rows: slice | Ints, cells: NDArray[Any]) -> None:
        if not self.is_unique:
            codes, words = pd.factorize(cells)
            cells = np.fromiter(map(self.known.__getitem__, words.tolist()), np.int32, len(words))[codes]
        self.rows[rows] = cells

    def cells(self) -> Cells:
        if self.is_unique:
            return Cells(np.arange(len(self.rows)), self.rows)
        return Cells(self.rows, np.fromiter(self.known, object, len(self.known)))
