"""Finding the table among a file's cells: its header, and the rows that hold data."""

from collections.abc import Iterable, Sequence
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.spelling import NEVER_LABELS, are_numbers, tidy
from jaxmix.errors import DataError
from jaxmix.io.grid import Cells, Grid
from jaxmix.numerics.arrays import Bools, Ints

_SAMPLE = 100


class Table(NamedTuple):
    """The columns that hold data, and the lines of their rows."""

    names: list[str]
    columns: list[Cells]
    lines: pd.Index


def find_table(grid: Grid) -> Table:
    """Leave out titles, footers, repeated headers, empty rows, and columns with neither a name nor a value."""
    rows = np.flatnonzero(_filled_rows(grid.columns, np.arange(len(grid.lines))))
    if not len(rows):
        raise DataError("The file is empty.")
    sample = zip(*(_shown(column.words[column.codes[rows[:_SAMPLE]]]) for column in grid.columns), strict=True)
    start = _header_position(list(map(list, sample)), rows)
    header, rows = rows[start], rows[start + 1 :]
    titles = _shown(grid.row(header))
    names = [" ".join(name.split()) for name in titles]
    if are_numbers([name for name in names if name]).all():
        raise DataError(f"The table starts with numbers in {_place(grid, header)}. Put a row of column names above it.")
    width = max(position for position, name in enumerate(names) if name) + 1
    for _ in range(min(_SAMPLE, len(rows))):
        if not _is_note(grid, rows, names):
            break
        rows = rows[:-1]
    first, last = grid.columns[0], grid.columns[width - 1]
    skipped = [row for row in rows[last.holds(last.at(header))[rows]] if _shown(grid.row(row)) == titles]
    skipped += [row for row in rows[grid.widths[rows] < width] if first.at(row).startswith("# ")]
    rows = rows[~np.isin(rows, skipped)] if skipped else rows
    if not len(rows):
        raise DataError(f"The file has no rows below its header in {_place(grid, header)}.")
    _check_widths(grid, rows, header, width)
    _check_commented(grid, rows)
    kept = [i for i in range(grid.widths[header]) if names[i] or grid.columns[i].filled(rows).any()]
    columns = [grid.columns[i].take(rows) for i in kept]
    return Table([names[i] or f"Unnamed: {i}" for i in kept], columns, grid.lines[rows])


def _place(grid: Grid, row: int) -> str:
    return f"{grid.lines.name} {grid.lines[row]}"


def _shown(cells: Iterable[Any]) -> list[str]:
    return tidy([str(cell) for cell in cells])


def _filled_rows(columns: Sequence[Cells], rows: Ints) -> Bools:
    """Which rows hold anything. Each column is looked at only in the rows that are empty so far."""
    filled = np.zeros(len(rows), bool)
    for column in columns:
        if filled.all():
            break
        filled[~filled] = column.filled(rows[~filled])
    return filled


def _header_position(sample: list[list[str]], rows: Ints) -> int:
    """Find the first row that is as full as the data are, and is not a title."""
    counts = [0 if row[0].startswith("# ") and not all(row) else sum(map(bool, row)) for row in sample]
    usual = median_high([count for count in counts if count > 1] or [1])
    wide = [position for position, count in enumerate(counts) if 2 * count > usual] or [0]
    data = next((position for position in wide if counts[position] >= usual and _has_values(sample[position])), None)
    above = [p for p in wide[:10] if (data is None or p < data) and not _has_values(sample[p])]
    if not above:
        return next((position for position in wide if counts[position] + (not sample[position][0]) >= usual), wide[0])
    # Of equally full rows the first is the header, unless a gap or a '#' sets it apart from the next.
    fullest = [position for position in above if counts[position] == max(counts[other] for other in above)]
    attached = [p for p in fullest[:-1] if rows[p + 1] == rows[p] + 1 and not sample[p][0].startswith("# ")]
    return fullest[0] if data is None else [*attached, fullest[-1]][0]


def _has_values(row: list[str]) -> bool:
    return bool(are_numbers(row).any()) or not NEVER_LABELS.isdisjoint(filter(None, row))


def _is_note(grid: Grid, rows: Ints, names: list[str]) -> bool:
    """Whether the last row is a remark: a new word or a phrase at the start, and at most half of the columns filled."""
    row = _shown(grid.row(rows[-1]))
    words = [cell for cell in row if cell]
    if not words or 2 * len(words) > sum(map(bool, names)) or row[: len(words)] != words or are_numbers(words).any():
        return False
    is_phrase = len(words) == 1 or " " in words[0] or ":" in words[0]
    return is_phrase and _stands_once(grid.columns[0], rows[-1], rows)


def _stands_once(column: Cells, row: int, rows: Ints) -> bool:
    return bool(column.holds(column.at(row))[rows].sum() == 1)


def _check_widths(grid: Grid, rows: Ints, header: int, width: int) -> None:
    ragged = (grid.widths[rows] < width) | _filled_rows(grid.columns[grid.widths[header] :], rows)
    if ragged.any():
        row = rows[ragged.argmax()]
        has_row_names = ragged.all() and (grid.widths[rows] == width + 1).all()
        raise DataError(
            f"There are {grid.widths[row]} cells in {_place(grid, row)}, but {width} names in the header "
            f"({_place(grid, header)}). Give every row one cell for each name, and put quotation marks around a "
            "value that holds the separator." + (" In R, write it with row.names = FALSE." if has_row_names else "")
        )


def _check_commented(grid: Grid, rows: Ints) -> None:
    """Refuse a whole row behind a '#', which would otherwise be fitted, and as a group of its own."""
    first = grid.columns[0]
    words = list(map(str, first.words.tolist()))
    if "#" not in "".join(words):
        return
    marked = np.array([word.startswith("#") and word not in NEVER_LABELS for word in words])[first.codes[rows]]
    if not 0 < 2 * marked.sum() < len(rows):
        return
    for row in rows[marked][:_SAMPLE]:
        word, *rest = _shown(grid.row(row))
        others = _shown([word[1:], first.at(rows[~marked][0])])
        if any(rest) and (word.startswith("# ") or word[1:] in words or are_numbers(others).all()):
            raise DataError(
                f"The row in {_place(grid, row)} starts with '{word}' and seems to be commented out. "
                "Delete the row, or the '#' if it is an observation."
            )
