"""A file's cells, before anything is known of its header or its types."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import compact
from jaxmix.errors import SizeLimitError
from jaxmix.numerics.arrays import Bools, Floats, Ints

MOST_CELLS = 200_000_000


class Cells(NamedTuple):
    """One column: row i holds `words[codes[i]]`. An empty cell is ''.

    Cells that were parsed at once read '0', and have their value in `numbers`, which is NaN in the other rows.
    """

    codes: Ints
    words: NDArray[Any]
    numbers: Floats | None = None

    def at(self, row: int) -> Any:
        return self.words[self.codes[row]]

    def holds(self, word: Any) -> Bools:
        return (self.words == word)[self.codes]

    def filled(self, rows: Ints) -> Bools:
        codes, used = compact(self.codes[rows], len(self.words))
        return np.fromiter(map(str.strip, map(str, self.words[used].tolist())), bool)[codes]

    def take(self, rows: Ints) -> "Cells":
        """Keep some rows, given in rising order. Where they are consecutive, nothing is copied."""
        which = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows
        return Cells(self.codes[which], self.words, None if self.numbers is None else self.numbers[which])


class Grid(NamedTuple):
    """All columns of a file, with the line on which each row starts and its count of cells."""

    columns: list[Cells]
    lines: pd.Index
    widths: Ints

    def row(self, row: int) -> list[Any]:
        return [column.at(row) for column in self.columns]


def check_size(rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise SizeLimitError(
            f"The file has {rows:,} rows of {columns:,} cells, past the limit of {MOST_CELLS:,} cells."
        )
