"""A finished table in each format. maketables lays out LaTeX, HTML and Word, and tabulate Markdown."""

import os
import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmix.errors import DataError, MissingExtraError, SizeLimitError, import_extra
from jaxmix.results.summary import length_of, without_math
from jaxmix.results.tables import latex, word

MOST_CELLS = 50_000

_UNPRINTABLE = re.compile("[\\x00-\\x1f\\x7f-\\x9f\\u2028\\u2029\\ud800-\\udfff\\ufffe\\uffff]+")
_MARKDOWN = re.compile(r"[\\`*_\[\]|$~^@#&]|<(?![.\d ])")

PathLike = str | os.PathLike[str]


class Table:
    """`cells` is a DataFrame of text, by section and row and by fit and column. All of it is written as it stands."""

    def __init__(self, cells: pd.DataFrame, title: str | None, notes: Sequence[str]) -> None:
        if cells.size > MOST_CELLS:
            raise SizeLimitError(f"{cells.size:,} cells are past the limit of {MOST_CELLS:,}. Choose some rows.")
        cells = _mapped(cells, _printable)
        if cells.index.nlevels > 1:
            cells = cells.iloc[pd.factorize(cells.index.get_level_values(0))[0].argsort(kind="stable")]
        self.cells, self.title, self.notes = cells, title and _printable(title), [_printable(own) for own in notes]

    def __repr__(self) -> str:
        heads, rows = self._heads(), self._rows(str, str, "  ")
        widths = [
            max(length_of(row[j]) for row in [heads[-1], *rows] if j < len(row) > 1) for j in range(len(heads[-1]))
        ]
        lines = []
        if len(heads) > 1:
            spans = {name: [j for j, own in enumerate(heads[0]) if own == name and j] for name in heads[0][1:]}
            for name, span in spans.items():
                widths[span[0]] += max(length_of(name) - sum(widths[j] + 2 for j in span) + 2, 0) + (span[0] > 1)
            spanned = [sum(widths[j] + 2 for j in span) - 2 for span in spans.values()]
            lines.append(_line(["", *spans], [widths[0], *spanned]))
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        lines = [rule, *lines, _line(heads[-1], widths), rule, *(_line(row, widths) for row in rows), rule]
        notes = [textwrap.fill(note, max(len(rule), 80), break_on_hyphens=False) for note in self.notes]
        return "\n".join([*filter(None, [self.title]), *lines, *notes])

    def _repr_html_(self) -> str | None:
        try:
            return self.to_html()
        except MissingExtraError:
            return None

    def to_markdown(self, path: PathLike | None = None) -> str:
        """A pipe table, as GitHub, pandoc and Quarto read it. Each method also writes to `path`, if one is given."""
        heads = [" ".join(filter(None, map(_markdown, column))) for column in zip(*self._heads(), strict=True)]
        rows = [row + [""] * (len(heads) - len(row)) for row in self._rows(_markdown, "**{}**".format, "")]
        align = ["left"] + ["right"] * (len(heads) - 1)
        body = import_extra("tabulate", "tables").tabulate(rows, heads, "pipe", disable_numparse=True, colalign=align)
        title = [f"**{_markdown(self.title)}**"] if self.title else []
        notes = [" ".join(["*Note.*", *map(_markdown, self.notes)])] * bool(self.notes)
        return _saved("\n\n".join([*title, body, *notes]) + "\n", path)

    def to_latex(self, path: PathLike | None = None, *, label: str | None = None, standalone: bool = False) -> str:
        """A booktabs table to `\\input`, with a `label` to refer to, or with `standalone` a whole document."""
        cells = _mapped(self.cells, latex.escaped)
        made = self._made(cells).make("tex", tex_style=latex.style(1 + cells.shape[1]))
        width = len(repr(Table(self.cells, None, ())).partition("\n")[0])
        text = latex.finished(made, cells, self.title, self.notes, label, width)
        return _saved(latex.document(text) if standalone else text, path)

    def to_html(self, path: PathLike | None = None) -> str:
        """A fragment with its own styles. A file gets the line that declares its encoding, too."""
        style = {"align": "right", "table_font_size_all": "14px", "source_notes_font_size": "12px"}
        made = self._made(self.cells, self.title, self.notes).make(
            "gt", gt_style=style | {"row_striping_include_table_body": False}
        )
        made = made.tab_stubhead(self.cells.index.names[-1] or "").cols_align("left", self.cells.index.nlevels - 1)
        page = without_math([type(made).as_raw_html(made)])
        _saved(f'<!DOCTYPE html>\n<meta charset="utf-8">\n{page}\n', path)
        return page

    def to_docx(self, path: PathLike) -> None:
        """Write a Word file."""
        document = self._made(self.cells, self.title, self.notes).make("docx", docx_style=word.STYLE)
        word.finish(document, [self._heads()[-1], *self._rows(str, str, "")], self.cells.columns.nlevels)
        _write(path, lambda file: document.save(str(file)))

    def _made(self, cells: pd.DataFrame, title: str | None = None, notes: Sequence[str] = ()) -> Any:
        unnamed = cells.rename_axis([None] * cells.index.nlevels)
        return import_extra("maketables", "tables").MTable(unnamed, "\n".join(notes), title or None, rgroup_sep="t")

    def _heads(self) -> list[list[str]]:
        columns = self.cells.columns
        corner = [""] * (columns.nlevels - 1) + [self.cells.index.names[-1] or ""]
        return [[text, *columns.get_level_values(level)] for level, text in enumerate(corner)]

    def _rows(self, escape: Callable[[str], str], mark: Callable[[str], str], indent: str) -> list[list[str]]:
        """The body, in which a section's title is a row of one cell."""
        rows, section = [], None
        for label, cells in zip(self.cells.index, self.cells.to_numpy().tolist(), strict=True):
            if isinstance(label, tuple):
                rows += [[mark(escape(label[0]))]] * (label[0] != section)
                section, label = label[0], indent + label[1]
            rows.append([escape(text) for text in [label, *cells]])
        return rows


def _mapped(cells: pd.DataFrame, function: Callable[[str], str]) -> pd.DataFrame:
    """Apply a function to every cell and label."""
    names = [name and function(name) for name in cells.index.names]
    return cells.map(function).rename(index=function, columns=function).rename_axis(names)


def _printable(text: Any) -> str:
    """A line break or another control character would end a row, or spoil a Word file."""
    return _UNPRINTABLE.sub(" ", str(text))


def _markdown(text: str) -> str:
    is_number = re.fullmatch(r"\[[-+\d.,e∞ NA]+\]", text)
    return (
        text if is_number else _MARKDOWN.sub(lambda found: "&lt;" if found[0] == "<" else f"\\{found[0]}", text.strip())
    )


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    gaps = [" " * (width - length_of(cell)) for cell, width in zip(cells, widths, strict=False)]
    return "  ".join([cells[0] + gaps[0], *map(str.__add__, gaps[1:], cells[1:])]).rstrip()


def _saved(text: str, path: PathLike | None) -> str:
    if path is not None:
        _write(path, lambda file: file.write_text(text, encoding="utf-8"))
    return text


def _write(path: PathLike, write: Callable[[Path], Any]) -> None:
    try:
        write(Path(path).expanduser())
    except OSError as error:
        raise DataError(f"Cannot write '{path}': {error.strerror}.") from error
