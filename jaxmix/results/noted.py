"""A table with remarks."""

import html
import textwrap
from typing import Self

import pandas as pd

from jaxmix.results.summary import without_math


class NotedTable(pd.DataFrame):
    """A DataFrame that prints the sentences in `attrs["notes"]` below itself. What is derived from it is plain."""

    @classmethod
    def of(cls, table: pd.DataFrame) -> Self:
        noted = cls(table)
        noted.attrs = table.attrs
        return noted

    def __repr__(self) -> str:
        return "\n\n".join([super().__repr__(), *(textwrap.fill(note, 100) for note in self.attrs.get("notes", ()))])

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(note)}</p>" for note in self.attrs.get("notes", ()))
        return without_math([super()._repr_html_() or self.to_html(), *notes])


def at_level(table: pd.DataFrame, level: float) -> pd.DataFrame:
    """Record the level of a table's intervals, which `jaxmix.table` puts in their heading."""
    table.attrs["level"] = level
    return table
