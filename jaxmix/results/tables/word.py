"""What maketables' Word table lacks: columns as wide as their text, and numbers in line."""

from collections.abc import Sequence
from typing import Any

from jaxmix.errors import import_extra
from jaxmix.results.summary import length_of

STYLE: dict[str, Any] = {
    "font_size_pt": 10,
    "notes_align": "left",
    "align_center_cells": False,
    "prevent_page_breaks": False,
}
STYLE |= {"cell_margins_dxa": {"left": 0, "right": 0, "top": 25, "bottom": 25}}

_POINTS_A_CHARACTER, _WIDEST_LABEL = 5.2, 36


def finish(document: Any, rows: Sequence[Sequence[str]], head_rows: int) -> None:
    """`rows` has the last line of the head and then the body, in which a section's title is a row of one cell."""
    points, align = (
        import_extra("docx.shared", "tables").Pt,
        import_extra("docx.enum.text", "tables").WD_ALIGN_PARAGRAPH,
    )
    table, page = document.tables[0], document.sections[0]
    lengths = [max(map(length_of, column)) for column in zip(*(row for row in rows if len(row) > 1), strict=True)]
    widths = [points(_POINTS_A_CHARACTER * (min(max(length, 5), _WIDEST_LABEL) + 2)) for length in lengths]
    page.left_margin = page.right_margin = points(72)
    if sum(widths) > page.page_width - 2 * page.left_margin:
        page.orientation = import_extra("docx.enum.section", "tables").WD_ORIENT.LANDSCAPE
        page.page_width, page.page_height = page.page_height, page.page_width
    scale = min(1.0, (page.page_width - 2 * page.left_margin) / sum(widths))
    table.autofit, table.alignment = False, import_extra("docx.enum.table", "tables").WD_TABLE_ALIGNMENT.CENTER
    for column, width in zip(table.columns, widths, strict=True):
        column.width = int(scale * width)
    lines = list(table.rows)
    for line in lines[: head_rows - 1]:
        for cell in line.cells:
            cell.paragraphs[0].alignment = align.CENTER
    corner = lines[head_rows - 1].cells[0].paragraphs[0].add_run(rows[0][0])
    corner.font.name, corner.font.size = "Times New Roman", points(STYLE["font_size_pt"])
    for line, row in zip(lines[head_rows - 1 :], rows, strict=False):
        cells = line.cells
        for place, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            cell.width = int(scale * width)
            cell.paragraphs[0].alignment = align.RIGHT if place else align.LEFT
        if len(row) == 1:
            # A merged cell keeps the paragraph of every cell that has one with a run, even an empty one.
            for cell in cells[1:]:
                cell.paragraphs[0].clear()
            for run in cells[0].merge(cells[-1]).paragraphs[0].runs:
                run.italic = True
