"""The cells of an Excel or OpenDocument workbook, in and out."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.spelling import UNCOMPUTED
from jaxmix.errors import DataError, JaxmixError, import_extra, listed, suggestion
from jaxmix.io.grid import Cells, Grid, check_size

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
_DURATION = re.compile(r"(-?)PT(\d+)H(\d+)M([\d.]+)S")


def read_sheet(content: bytes, name: str | None) -> Grid:
    """Return the cells of the named sheet, or of the only one that holds a table."""
    _refuse_archive(content)
    calamine = import_extra("python_calamine", "excel")
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        is_opendocument = content.startswith(b"PK") and "content.xml" in zipfile.ZipFile(io.BytesIO(content)).namelist()
        sheet = _choose_sheet(calamine, book, name, with_merged=not is_opendocument)
        cells = _cells(calamine, sheet)
        if is_opendocument:
            _complete_opendocument(cells, content, sheet.name)
        else:
            for (top, left), (bottom, _) in sheet.merged_cell_ranges:
                _merge_down(cells[top : bottom + 1, left : left + 1])
            _mark_uncomputed(cells, content, sheet.name)
    except JaxmixError:
        raise
    except calamine.PasswordError as error:
        raise DataError("It is a password-protected workbook. Save it without the password.") from error
    except Exception as error:  # A damaged workbook fails in whichever reader meets the damage.
        raise DataError(f"It is not a workbook that can be opened ({error}). It may be damaged.") from error
    cells[np.equal(cells, None)] = ""
    lines = pd.RangeIndex(1, len(cells) + 1, name="sheet row")
    return Grid(
        [Cells(np.arange(len(cells)), column) for column in cells.T], lines, np.full(len(cells), cells.shape[1])
    )


def _refuse_archive(content: bytes) -> None:
    """A download of zipped files begins as a workbook does."""
    with suppress(zipfile.BadZipFile):
        names = zipfile.ZipFile(io.BytesIO(content)).namelist() if content.startswith(b"PK") else []
        if names and {"[Content_Types].xml", "content.xml"}.isdisjoint(names):
            raise DataError(f"It is a zip archive of {listed(names)}. Unpack it, and give the data file.")


def _choose_sheet(calamine: Any, book: Any, name: str | None, with_merged: bool) -> Any:
    def load(title: str) -> Any:
        sheet = book.get_sheet_by_name(title, load_merged_cells=with_merged)
        check_size(*(last + 1 for last in sheet.end or (0, 0)))
        return sheet

    sheets = {own.name: own for own in book.sheets_metadata if own.typ == calamine.SheetTypeEnum.WorkSheet}
    if name is not None:
        if name not in sheets:
            raise DataError(f"It has no sheet '{name}'. {suggestion(name, sheets)}")
        return load(name)
    visible = (load(title) for title, own in sheets.items() if own.visible == calamine.SheetVisibleEnum.Visible)
    tables = {sheet.name: sheet for sheet in visible if _holds_table(sheet)}
    if len(tables) > 1:
        raise DataError(f"The sheets {listed(tables)} all hold tables. Choose one with --sheet (in Python, sheet=).")
    return tables.popitem()[1] if tables else load(next(iter(sheets)))


def _holds_table(sheet: Any) -> bool:
    return sum(len(row) - row.count("") > 1 for row in sheet.to_python(nrows=100)) > 1


def _cells(calamine: Any, sheet: Any) -> NDArray[Any]:
    """An empty cell is None, and a whole number an integer."""

    def plain(cell: Any) -> Any:
        if type(cell) is float:
            return int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell
        return cell.value if type(cell) is calamine.CellError else cell

    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True) or [[None]]
    return np.array([list(map(plain, row)) for row in rows], object)


def _merge_down(column: NDArray[Any]) -> None:
    """A label merged down several rows belongs to each of them."""
    column[:] = column[:1]


def _mark_uncomputed(cells: NDArray[Any], content: bytes, title: str) -> None:
    """Mark an .xlsx sheet's formulas if a program wrote them without values: all are then empty, or all zero."""
    if not content.startswith(b"PK"):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = (archive.read(name) for name in archive.namelist() if "worksheets/" in name and name.endswith(".xml"))
        # openpyxl cannot open the strict format, which only spreadsheet programs write.
        if not any(b"f>" in part and b"purl.oclc.org" not in part for part in parts):
            return
    written = import_extra("openpyxl", "excel").load_workbook(io.BytesIO(content), read_only=True)[title]
    written.reset_dimensions()
    formulas = []
    for cell in (cell for row in written.iter_rows() for cell in row if cell.data_type == "f"):
        formulas.append(stored := cells[cell.row - 1 : cell.row, cell.column - 1 : cell.column])
        if stored.size and not (stored[0, 0] is None or (type(stored[0, 0]) is int and not stored[0, 0])):
            return
    for stored in formulas:
        stored[:] = UNCOMPUTED


def _complete_opendocument(cells: NDArray[Any], content: bytes, title: str) -> None:
    """calamine gives an .ods sheet's merged cells, errors and formulas without values as empty, and a duration of a
    day or more as text."""
    xml = zipfile.ZipFile(io.BytesIO(content)).read("content.xml")
    if not any(sign in xml for sign in (b"rows-spanned", b":formula", b":time-value")):
        return
    table = next(own for own in ElementTree.fromstring(xml).iter(f"{_TABLE}table") if own.get(f"{_TABLE}name") == title)
    for rows, row in _repeated(table.iter(f"{_TABLE}table-row"), "rows"):
        for columns, cell in _repeated(iter(row), "columns"):
            if cell.get(f"{_CALC}value-type") == "error":
                cells[rows, columns] = "".join(cell.itertext())
            elif cell.get(f"{_TABLE}formula") and not cell.get(f"{_OFFICE}value-type") and not len(cell):
                cells[rows, columns] = UNCOMPUTED
            elif duration := _DURATION.fullmatch(cell.get(f"{_OFFICE}time-value", "")):
                sign, *parts = duration.groups()
                cells[rows, columns] = timedelta(seconds=np.dot([3600, 60, 1], [float(sign + part) for part in parts]))
            if (span := int(cell.get(f"{_TABLE}number-rows-spanned", 1))) > 1:
                _merge_down(cells[rows.start : rows.start + span, columns])


def _repeated(elements: Iterator[ElementTree.Element], axis: str) -> Iterator[tuple[slice, ElementTree.Element]]:
    """Each element with the rows or columns that it stands for."""
    stop = 0
    for element in elements:
        start, stop = stop, stop + int(element.get(f"{_TABLE}number-{axis}-repeated", 1))
        yield slice(start, stop), element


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
