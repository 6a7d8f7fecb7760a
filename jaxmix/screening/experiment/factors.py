"""Finding the factors among a table's columns, and coding them from −1 to +1."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.columns import factor, numeric
from jaxmix.data.frames import Data, as_frame, select
from jaxmix.data.totals import may_end_in_total
from jaxmix.errors import DataError, listed
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.summary import format_value

RUN, BLOCK, FAKE = "run", "block", "fake"
BLOCK_NAMES = [spell(name) for name in (BLOCK, "blocks") for spell in (str.lower, str.title, str.upper)]

# Minitab marks the kind of each run in PtType or CenterPt.
_BOOKKEEPING = re.compile(
    rf"{RUN}|blocks?|(run|std|standard)[ _.]?order|pttype|centerpt|{FAKE}[ _.]?\d*", re.IGNORECASE
)
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Coding:
    """One factor: the settings that stand for −1 and +1. They are labels where it is `categorical`.

    Dates and durations count in days from their `origin`.
    """

    name: str
    low: Any
    high: Any
    two_level: bool = False
    categorical: bool = False
    origin: pd.Timestamp | pd.Timedelta | None = None

    @property
    def middle(self) -> float:
        return 0.0 if self.categorical else (self.low + self.high) / 2

    @property
    def half_range(self) -> float:
        return 1.0 if self.categorical else (self.high - self.low) / 2

    def code(self, settings: ArrayLike) -> Floats:
        """Turn settings into coded values."""
        if self.categorical:
            labels = np.asarray(settings).astype(str)
            high = labels == str(self.high)
            unknown = labels[~high & (labels != str(self.low))]
            if unknown.size:
                raise DataError(f"Factor '{self.name}' is '{self.low}' or '{self.high}', not '{unknown[0]}'.")
            return np.where(high, 1.0, -1.0)
        return _rounded((np.asarray(settings, float) - self.middle) / self.half_range)

    def code_column(self, column: pd.Series, fitted: Any) -> Floats:
        """Code a column without missing values, or name the cell that cannot be coded."""
        return self.code(column if self.categorical else numeric(column, fitted))

    def setting(self, coded: float) -> Any:
        """The setting that a coded value stands for, as the data would hold it."""
        end = self.high if coded > 0 else self.low
        value = end if abs(coded) == 1 else self.middle + self.half_range * float(coded)
        return value if self.origin is None else self.origin + pd.Timedelta(np.timedelta64(round(value * 864e5), "ms"))


def _rounded(coded: Floats) -> Floats:
    """Put a value that misses −1, 0 or +1 only by rounding there."""
    nearest = np.rint(coded) + 0.0
    return np.where(np.abs(coded - nearest) < _ROUNDING, nearest, coded)


def plain_numbers(frame: pd.DataFrame, names: Sequence[str]) -> Floats | None:
    """The named columns at once, if the frame holds only numbers and these are all finite.

    Taking columns from pandas one by one costs more than the whole analysis of a small experiment.
    """
    present = frame.columns.tolist()
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes.to_numpy())
    if not is_plain or not len(frame) or any(present.count(name) != 1 for name in names):
        return None
    values = frame.to_numpy(float)[:, [present.index(name) for name in names]]
    return values if np.isfinite(values).all() and not may_end_in_total(values.T) else None


def read_factors(frame: pd.DataFrame, names: Sequence[str], values: Floats | None) -> tuple[tuple[Coding, ...], Floats]:
    """Code columns from their observed ranges or by their two labels. `values` holds them, if they are plain."""
    labels, origins = {}, {}
    if values is None:
        values = np.empty((len(frame), len(names)))
        for position, name in enumerate(names):
            values[:, position], labels[name] = _read_column(column := frame[name])
            if (kind := column.dtype.kind) in "Mm":
                origins[name] = (pd.Timestamp(0, tz=column.dt.tz) if kind == "M" else pd.Timedelta(0)).as_unit("s")
    low, high = values.min(axis=0), values.max(axis=0)
    for name in compress(names, low == high):
        raise DataError(
            f"Factor '{name}' is constant: it is '{format_value(frame[name].iloc[0], 10)}' in every run, so it has "
            "no effect to estimate. Leave it out of the factors."
        )
    two_level = ((values == low) | (values == high)).all(axis=0).tolist()
    codings = tuple(
        Coding(name, levels[0], levels[1], flag, True)
        if (levels := labels.get(name))
        else Coding(name, lo, hi, flag, origin=origins.get(name))
        for name, flag, lo, hi in zip(names, two_level, low.tolist(), high.tolist(), strict=True)
    )
    return codings, _rounded((values - (low + high) / 2) / ((high - low) / 2))


def _read_column(column: pd.Series) -> tuple[Floats | Ints, list[Any]]:
    """A column's numbers, or the position of each cell among its labels, and those labels."""
    if column.dtype.kind not in "bO" or _numbers_as_text(column):
        return numeric(column), []
    codes, levels = factor(column)
    if len(levels) > 2:
        raise DataError(
            f"Factor '{column.name}' has the labels {listed(levels)}, but a categorical factor can have only two. "
            "Give a continuous factor as numbers."
        )
    return codes, levels.tolist()


def check_labels_kept(frame: pd.DataFrame, names: Iterable[str]) -> None:
    """Refuse a factor that has one value or none, as when its other label was taken for a missing value."""
    for name, column in select(frame, names).items():
        if column.nunique() == 1 and column.isna().any():
            raise DataError(
                f"Factor '{name}' is '{column.dropna().iloc[0]}' or missing in every run. If its other label, such as "
                "NA or None, was read as missing, rename that label, or read the file with --missing '' "
                "(in Python, read_table with missing=[''])."
            )


def _numbers_as_text(column: pd.Series) -> bool:
    """Whether a column of more than two labels is mostly numbers, so that any other cell is a slip."""
    return column.nunique() > 2 and pd.to_numeric(column.astype(object), errors="coerce").notna().mean() > 0.5


def with_text_names(data: Data) -> pd.DataFrame:
    """Return the data as a frame whose column names are all strings, as the names of terms are."""
    frame = as_frame(data)
    return frame if all(isinstance(name, str) for name in frame.columns.tolist()) else frame.rename(columns=str)


def is_bookkeeping(name: str) -> bool:
    """Whether a run sheet uses the name for its run numbers, its blocks or a fake factor."""
    return _BOOKKEEPING.fullmatch(name.strip()) is not None


def find_block(frame: pd.DataFrame, taken: Collection[str | None]) -> str | None:
    """The column that a run sheet would hold its blocks in, unless it has another use."""
    return next((name for name in frame.columns.tolist() if name.strip() in BLOCK_NAMES and name not in taken), None)


def last_column(frame: pd.DataFrame, taken: Collection[str | None]) -> str:
    """The last column that has no other use, which is where a run sheet holds its response."""
    free = [name for name in frame.columns.tolist() if name not in taken and not is_bookkeeping(name)]
    if not free or frame[free[-1]].nunique() in (2, 3) or _holds_remarks(frame[free[-1]]):
        raise DataError("The last column does not look like a response. Name the response with `response`.")
    return free[-1]


def _holds_remarks(column: pd.Series) -> bool:
    """Whether a column holds dates or words, as opposed to numbers with a slip."""
    if column.dtype.kind != "O" or column.isna().all():
        return column.dtype.kind == "M"
    return bool(column.dropna().astype(str).str.match(r"\W?\d").mean() < 0.5)


def find_factors(frame: pd.DataFrame, responses: Collection[str | None], block: str | None) -> list[str]:
    """Take every column for a factor but the responses, the block, empty ones, run numbers and fake factors.

    A column that is not plainly a factor is neither used nor passed over: either could be wrong unnoticed.
    """
    taken = [*responses, block]
    names = [name for name in frame.columns.tolist() if name not in taken and not is_bookkeeping(name)]
    columns, distinct, missing = {}, {}, {}
    for name, column in select(frame, names).items():
        codes, levels = column.array.factorize()
        if len(levels) and not _names_runs(column, len(levels)):
            columns[name], distinct[name], missing[name] = column, len(levels), (codes < 0).mean()
    check_labels_kept(frame, [name for name in columns if 0 < missing[name] < 2 / 3])
    doubtful = [name for name in columns if distinct[name] > 3 or missing[name] > 0.5]
    if doubtful:
        # A misspelt response leaves the real one among these, and is the mistake to name. So is one garbled setting.
        select(frame, [name for name in taken if name is not None])
        for column in (columns[name].dropna() for name in doubtful):
            if column.nunique() == 4 and _numbers_as_text(column):
                numeric(column)
        plain, named = [name for name in columns if name not in doubtful], [name for name in responses if name]
        raise DataError(
            f"Cannot tell whether {listed(doubtful)} {'is a factor' if len(doubtful) == 1 else 'are factors'}"
            f"{f' for the response {listed(named)}' if named else ''}: a screening factor takes two or three values "
            "and has one in every run. Name the factors with `factors` and, if some runs are off their levels, use "
            "the method 'forward'." + (f" These look like factors: {listed(plain, 50)}." if plain else "")
        )
    return list(columns)


def _names_runs(column: pd.Series, distinct: int) -> bool:
    """Whether a column numbers the runs, or spells out their settings as JMP's column Pattern does."""
    if column.dtype.kind not in "iu":
        return column.name == "Pattern" and distinct > 3
    return distinct == len(column) > 3 and np.ptp(column) == len(column) - 1


def check_distinct(names: Sequence[str], coded: Floats) -> None:
    """Refuse two factors that always move together."""
    centred = coded - coded.mean(axis=0)
    unit = centred / np.linalg.norm(centred, axis=0)
    twins = np.argwhere(np.triu(np.abs(unit.T @ unit), 1) > 1 - 1e-10)
    if len(twins):
        first, second = (names[index] for index in twins[0])
        raise DataError(
            f"Factors '{first}' and '{second}' move together in every run, so their effects cannot be told apart. "
            "Leave one of them out."
        )
