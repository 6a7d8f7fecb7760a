"""A report that reads well in a terminal and in a notebook."""

import html
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxmix.inference.uncertainty import MOST_DF
from jaxmix.numerics.precision import InFloat64

_WIDTH = 100


class Summary(str):
    """The text of a report. A notebook shows it as HTML, in which users' labels stay text."""

    heading: str
    facts: dict[str, str]
    _parts: tuple[list[str], dict[str, pd.DataFrame], list[str]]

    @classmethod
    def of(
        cls,
        title: str,
        facts: Mapping[str, object] | None = None,
        tables: Mapping[str, pd.DataFrame] | None = None,
        notes: Iterable[str] = (),
    ) -> Self:
        """Lay out a title, one-line facts, titled tables and closing notes."""
        stated = {name: format_value(value, digits=7) for name, value in (facts or {}).items()}
        head = [title, *(f"{name}: {value}" for name, value in stated.items())]
        cells, notes = {name: format_table(table) for name, table in (tables or {}).items()}, list(notes)
        text = ["\n".join(head)]
        text += ["\n".join(line.rstrip() for line in [name, *_lines(table)]) for name, table in cells.items()]
        summary = cls("\n\n".join([*text, *map(_wrap, notes)]))
        summary.heading, summary.facts, summary._parts = title, stated, (head, cells, notes)
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html

    @cached_property
    def html(self) -> str:
        (title, *facts), cells, notes = self._parts
        page = [f"<p><strong>{html.escape(title)}</strong><br>{'<br>'.join(map(html.escape, facts))}</p>"]
        with _whole_labels():
            page += [f"<p><strong>{html.escape(name)}</strong></p>{table.to_html()}" for name, table in cells.items()]
        return without_math([*page, *(f"<p>{html.escape(note)}</p>" for note in notes)])


def _lines(table: pd.DataFrame) -> list[str]:
    """A table of text as pandas prints it. That takes longer than a small fit, so a plain one is laid out here."""
    labels, heads, rows = table.index.tolist(), table.columns.tolist(), table.to_numpy().tolist()
    corner = table.columns.name or ""
    texts = [corner, *heads, *(str(label) if type(label) is int else label for label in labels)]
    is_plain = table.size and table.index.name is None and all(type(text) is str for text in texts)
    whole = "".join([*texts, *map("".join, rows)]) if is_plain else "\n"
    if not (whole.isascii() and whole.isprintable()):
        with _whole_labels():
            return table.to_string().splitlines()
    first = [corner, *map(str, labels)]
    columns = [[head, *(f" {row[j]}" for row in rows)] for j, head in enumerate(heads)]
    padded = [[text.ljust(width) for text in first] for width in [max(map(len, first))]]
    padded += [[text.rjust(width) for text in column] for column in columns for width in [max(map(len, column))]]
    return [" ".join(line) for line in zip(*padded, strict=True)]


def _wrap(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False)


def _whole_labels() -> Any:
    return pd.option_context("display.unicode.east_asian_width", True, "display.max_colwidth", None)


class Summarized(InFloat64):
    """Prints as its `summary`, in a terminal and in a notebook."""

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().html


def without_math(parts: Iterable[str]) -> str:
    """Join pieces of HTML, marked so that a notebook's MathJax leaves the text between two dollar signs alone."""
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


def length_of(text: str) -> int:
    """The columns that text takes in a terminal. Korean and Japanese characters are twice as wide as others."""
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def format_value(value: Any, digits: int = 5) -> str:
    """Write a number to a few significant digits, without an exponent where it is of ordinary size."""
    if not isinstance(value, float | np.floating):
        return "" if value is None else str(value)
    if np.isnan(value):
        return ""
    return f"{value:.0f}" if 10**digits <= abs(float(value)) < 1e10 else f"{value + 0.0:.{digits}g}"


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Turn a table into text, with the decimal points of each column in line where its sizes allow."""
    columns = [_format_column(name, column.to_numpy()) for name, column in table.items()]
    cells = np.array(columns, object).reshape(table.shape[::-1]).T
    return pd.DataFrame(cells, table.index, table.columns, object, copy=False)


def _format_column(name: object, values: Any) -> list[str]:
    if values.dtype.kind != "f":
        return [format_value(value) for value in values]
    if name == "p" or str(name).startswith("p_"):
        return ["" if np.isnan(p) else "<0.0001" if p < 1e-4 else f"{p:.4f}" for p in values]
    values = np.where(values == MOST_DF, np.inf, values) if str(name).endswith("df") else values
    is_ordinary = (np.abs(values) >= 1e-4) & (np.abs(values) < 1e10)
    sizes = np.abs(values[is_ordinary])
    if not len(sizes):
        return [format_value(value) for value in values]
    largest, smallest = np.floor(np.log10([sizes.max(), sizes.min()]))
    decimals = 0 if (sizes % 1 == 0).all() else 1 if str(name).endswith("df") else max(3 - largest, 2 - smallest, 2)
    return [
        f"{value + 0.0:.{int(decimals)}f}" if ordinary or value == 0 else format_value(value, 3)
        for value, ordinary in zip(values, is_ordinary, strict=True)
    ]
