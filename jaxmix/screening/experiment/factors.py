"""Coding factors from −1 to +1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.columns import factor, numeric
from jaxmix.data.totals import may_end_in_total
from jaxmix.errors import DataError, listed
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.summary import format_value

_ROUNDING = 1e-6
_NEAR = 0.2
"""A setting counts as aimed at a level within this share of half the range."""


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
    coded = _rounded((values - (low + high) / 2) / ((high - low) / 2))
    # One setting far out puts all the others near one end, which does not make two levels of them.
    from_end, is_even = 1 - np.abs(coded).min(axis=0), np.abs(np.sign(coded).mean(axis=0)) <= 1 - 2 * _NEAR
    two_level = ((from_end == 0) | ((from_end < _NEAR) & is_even)).tolist()
    codings = tuple(
        Coding(name, levels[0], levels[1], flag, True)
        if (levels := labels.get(name))
        else Coding(name, lo, hi, flag, origin=origins.get(name))
        for name, flag, lo, hi in zip(names, two_level, low.tolist(), high.tolist(), strict=True)
    )
    return codings, coded


def planned_ends(values: Floats) -> tuple[float, float] | None:
    """The low and high level that a column was meant to have, if most of it is at its levels or all of it near them."""
    distinct, counts = np.unique(values, return_counts=True)
    common = np.sort(distinct[np.argsort(-counts, kind="stable")[:3]][: np.count_nonzero(counts > 1)]).tolist()
    for low, high in [(common[0], common[-1]), *pairwise(common)] if len(common) > 1 else []:
        coded = _rounded((2 * values - low - high) / (high - low))
        if np.isin(coded, [-1, 0, 1]).mean() >= 0.75 and min((coded == -1).mean(), (coded == 1).mean()) >= _NEAR:
            return low, high
    coded = 2 * (values - distinct[0]) / (np.ptp(distinct) or 1.0) - 1
    ends = [values[np.rint(coded) == end] for end in (-1, 1)]
    if np.abs(coded - np.rint(coded)).max() > _NEAR or min(map(len, ends)) < max(3, _NEAR * len(values)):
        return None
    return float(np.median(ends[0])), float(np.median(ends[1]))


def as_planned(coding: Coding, values: Floats) -> Coding:
    """A factor's range without the settings that overshot their level: by a little, or in a single run."""
    if not (ends := planned_ends(values)):
        return coding
    low, high = ends
    near, kept = _NEAR * (high - low) / 2, []
    # The axial runs of a central composite design lie beyond both levels on purpose.
    is_axial = abs(coding.code(ends).sum()) < _ROUNDING
    for planned, observed in [(low, coding.low), (high, coding.high)]:
        is_slip = abs(observed - planned) <= near or (np.count_nonzero(values == observed) == 1 and not is_axial)
        kept.append(planned if is_slip else observed)
    return replace(coding, low=kept[0], high=kept[1])


def _read_column(column: pd.Series) -> tuple[Floats | Ints, list[Any]]:
    """A column's numbers, or the position of each cell among its labels, and those labels."""
    if column.dtype.kind not in "bO" or numbers_as_text(column):
        return numeric(column), []
    codes, levels = factor(column)
    if len(levels) > 2:
        raise DataError(
            f"Factor '{column.name}' has the labels {listed(levels)}, but a categorical factor can have only two. "
            "Give a continuous factor as numbers."
        )
    return codes, levels.tolist()


def numbers_as_text(column: pd.Series) -> bool:
    """Whether a column of more than two labels is mostly numbers, so that any other cell is a slip."""
    return column.nunique() > 2 and pd.to_numeric(column.astype(object), errors="coerce").notna().mean() > 0.5


def check_distinct(names: Sequence[str], coded: Floats) -> None:
    """Refuse two factors that always move together."""
    centred = coded - coded.mean(axis=0)
    unit = centred / np.linalg.norm(centred, axis=0)
    twins = np.argwhere(np.triu(np.abs(unit.T @ unit), 1) > 1 - 1e-10)
    if len(twins):
        first, second = (names[index] for index in twins[0].tolist())
        raise DataError(
            f"Factors '{first}' and '{second}' move together in every run, so their effects cannot be told apart. "
            "Leave one of them out."
        )
