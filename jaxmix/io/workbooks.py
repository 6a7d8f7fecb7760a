"""The cells of an Excel workbook, in and out."""

import io
import re
import zipfile
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.spelling import UNCOMPUTED
from jaxmix.errors import DataError, import_extra, listed, suggestion
from jaxmix.io.grid import Cells, Grid, check_size

_STRICT = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/")


def read_sheet(content: bytes, name: str | None) -> Grid:
    """Return the cells of the named sheet, or of the only one that holds a table."""
    openpyxl = import_extra("openpyxl", "excel")
    try:
        content = _as_transitional(content)
        book = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except Exception as error:  # A damaged workbook fails in whichever XML or zip reader meets the damage.
        raise DataError(
            f"It is not an Excel workbook that can be opened ({error}). Save it as .xlsx or CSV."
        ) from error
    sheet = _choose_sheet(book, name)
    # The public iterators make every cell up to the last formatted one, which can be a million rows down.
    filled = {place: cell.value for place, cell in sheet._cells.items() if cell.value is not None}
    filled |= dict.fromkeys(_uncomputed(openpyxl, content, sheet), UNCOMPUTED)
    rows, columns = np.array([*filled, (1, 1)]).T
    check_size(int(rows.max()), int(columns.max()))
    cells = np.full((rows.max(), columns.max()), "", object)
    cells[rows[:-1] - 1, columns[:-1] - 1] = np.fromiter(filled.values(), object, len(filled))
    for merged in sheet.merged_cells.ranges:
        # A label merged down several rows belongs to each of them.
        column = cells[merged.min_row - 1 : merged.max_row, merged.min_col - 1 : merged.min_col]
        column[:] = column[:1]
    lines = pd.RangeIndex(1, len(cells) + 1, name="sheet row")
    return Grid(
        [Cells(np.arange(len(cells)), column) for column in cells.T], lines, np.full(len(cells), cells.shape[1])
    )


def _as_transitional(content: bytes) -> bytes:
    """Give a workbook in the strict format of ISO 29500 the usual names for its XML, which alone openpyxl knows."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if not _STRICT.search(archive.read("_rels/.rels")):
            return content
        with zipfile.ZipFile(renamed := io.BytesIO(), "w") as target:
            for name in archive.namelist():
                target.writestr(name, _STRICT.sub(rb"http://schemas.openxmlformats.org/\1/2006/", archive.read(name)))
    return renamed.getvalue()


def _uncomputed(openpyxl: Any, content: bytes, sheet: Any) -> list[tuple[int, int]]:
    """The places of a sheet's formulas, if a program wrote them without values: all are then empty, or all zero."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if not any(b"f>" in archive.read(name) for name in archive.namelist() if "worksheets/" in name):
            return []
    written = openpyxl.load_workbook(io.BytesIO(content), read_only=True)[sheet.title]
    written.reset_dimensions()
    places = []
    for cell in (cell for row in written.iter_rows() for cell in row if cell.data_type == "f"):
        stored = sheet.cell(cell.row, cell.column)
        if stored.value or stored.data_type not in "nd":
            return []
        places.append((cell.row, cell.column))
    return places


def _choose_sheet(book: Any, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        if name not in sheets:
            raise DataError(f"It has no sheet '{name}'. {suggestion(name, sheets)}")
        return sheets[name]
    tables = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible" and _holds_table(sheet)]
    if len(tables) > 1:
        raise DataError(f"The sheets {listed(tables)} all hold tables. Choose one with --sheet (in Python, sheet=).")
    return sheets[tables[0]] if tables else book.worksheets[0]


def _holds_table(sheet: Any) -> bool:
    rows = sheet.iter_rows(max_row=100, max_col=min(sheet.max_column, 1000), values_only=True)
    return sum(len(row) - row.count(None) > 1 for row in rows) > 1


def workbook_bytes(frame: pd.DataFrame) -> bytes:
    """Write a workbook of one sheet, in which all text is stored as text."""
    openpyxl = import_extra("openpyxl", "excel")
    content = io.BytesIO()
    try:
        with pd.ExcelWriter(content, engine="openpyxl") as writer:
            frame.to_excel(writer, index=False)
            for row in writer.book.active.iter_rows():
                for cell in row:
                    cell.data_type = "s" if isinstance(cell.value, str) else cell.data_type
    except (ValueError, openpyxl.utils.exceptions.IllegalCharacterError) as error:
        raise DataError(f"Excel cannot hold this table: {error} Write a CSV file instead.") from error
    return content.getvalue()
