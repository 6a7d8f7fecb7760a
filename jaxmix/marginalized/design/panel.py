"""Rows to each subject's visits in the order of time, packed for the filters."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import check_kind, factor, numeric, place
from jaxmix.errors import DataError, SizeLimitError
from jaxmix.marginalized.design.dependence import Cholesky, Dependence
from jaxmix.marginalized.design.lanes import pack
from jaxmix.marginalized.design.subjects import subjects
from jaxmix.numerics.arrays import Bools, Floats, Ints, bucket, pad

_LONG_SUBJECT = 24
_MOST_STEPS_PER_ROW = 25
_MOST_STEPS_PER_GAP = 100
_VALUES_PER_BLOCK = 1 << 18
_LEAST_CELLS = 4096


class Lanes(NamedTuple):
    """A tier of subjects: the step in each cell, of shape (lanes, visits), with −1 for padding."""

    cells: Ints
    longest: int

    def blocked(self, values_per_visit: int) -> tuple[Ints, int]:
        """Cut into cache-sized blocks, (blocks, visits, lanes), padded to a common size. Also count those in use."""
        total, visits = self.cells.shape
        wanted = 64 if total >= 512 else 16 if total > 8 else 1 if total < 3 else 4
        lanes = min(wanted, 1 << max(_VALUES_PER_BLOCK // (visits * values_per_visit), 1).bit_length() - 1)
        used = -(-total // lanes)
        blocks = bucket(used, max(1, _LEAST_CELLS // (visits * lanes)))
        return pad(self.cells, blocks * lanes, fill=-1).reshape(blocks, lanes, visits).swapaxes(1, 2), used


class Panel:
    """The steps of every subject's random effect, sorted by subject and time.

    A step is a row of the data. A Cholesky model also has one for each scheduled visit that a subject missed before
    its last, where `row` is −1. `gap` is the time since the step before, in multiples of `unit`. `keys` are the
    columns that name a subject, and `group` joins their names.
    """

    def __init__(self, frame: pd.DataFrame, keys: list[str], time: str | None, dependence: Dependence) -> None:
        self.keys, self.group, self.time = keys, ":".join(keys), time
        subject, self.labels = subjects(frame, keys)
        times = _times(frame, time, dependence)
        order = np.lexsort((times, subject))
        self.row, self.subject, self.times = order, subject[order].astype(np.int64), times[order]
        self._check(frame)
        self.schedule = None
        if isinstance(dependence, Cholesky):
            self._add_missed_visits(frame, dependence)
        self.lengths = np.bincount(self.subject)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.position = np.arange(len(self.row)) - self.starts[self.subject]
        self.step_of_row = np.empty(len(frame), np.int64)
        self.step_of_row[self.row[self.row >= 0]] = np.flatnonzero(self.row >= 0)

        gaps = np.diff(self.times, prepend=0.0)
        self.unit, self.whole_gaps = _unit(gaps[self.position > 0])
        self.gap = np.where(self.position > 0, gaps / self.unit, 1.0)

    @cached_property
    def tiers(self) -> tuple[Lanes, ...]:
        """Long subjects need long lanes and fine grids, so they get a tier of their own."""
        is_long = self.lengths > max(_LONG_SUBJECT, 4 * np.median(self.lengths))
        return tuple(
            Lanes(pack(self.starts[members], self.lengths[members]), int(self.lengths[members].max()))
            for members in (~is_long, is_long)
            if members.any()
        )

    def __len__(self) -> int:
        return len(self.row)

    def name(self, subject: int) -> str:
        label = self.labels[subject]
        return ":".join(map(str, label)) if len(self.keys) > 1 else str(label)

    def _check(self, frame: pd.DataFrame) -> None:
        same_subject = np.diff(self.subject) == 0
        if not same_subject.any():
            raise DataError(
                f"Every subject in '{self.group}' has one visit only, so the dependence between visits cannot be "
                "estimated. Check that the group column names the subjects, or use an ordinary regression."
            )
        repeated = np.flatnonzero(same_subject & (np.diff(self.times) == 0))
        if len(repeated):
            one, other = self.row[repeated[0] : repeated[0] + 2]
            raise DataError(
                f"Subject '{self.name(self.subject[repeated[0]])}' of '{self.group}' has the time "
                f"'{frame[self.time].iloc[one]}' of '{self.time}' more than once, in {place(frame.index, one)} "
                f"and {place(frame.index, other)}. A subject has one row per time: drop or correct the repeated rows. "
                f"If the same ids are used in several centres, name both columns, as in group={['centre', *self.keys]}."
            )

    def _add_missed_visits(self, frame: pd.DataFrame, dependence: Cholesky) -> None:
        column = frame[self.time]
        planned = column.drop_duplicates() if dependence.schedule is None else _like(column, dependence.schedule)
        times, where = np.unique(_as_numbers(planned), return_index=True)
        self.schedule = planned.iloc[where].reset_index(drop=True)
        slot = pd.Index(times).get_indexer(self.times)
        if (slot < 0).any():
            raise DataError(
                f"The time '{column.iloc[self.row[slot.argmin()]]}' of '{self.time}' is not in the schedule."
            )
        lengths = np.zeros(len(self.labels), np.int64)
        np.maximum.at(lengths, self.subject, slot + 1)
        if dependence.order >= lengths.max():
            raise DataError(
                f"A Cholesky model of order {dependence.order} needs at least {dependence.order + 1} times, but "
                f"'{self.time}' has {lengths.max()}. Lower the order."
            )
        if lengths.sum() > _MOST_STEPS_PER_ROW * len(frame):
            raise SizeLimitError(
                f"A Cholesky model needs a schedule that the subjects share, but '{self.time}' has {len(times):,} "
                f"distinct times, and more than {_MOST_STEPS_PER_ROW} missed visits for each one made. Number the "
                "visits, or use AR1, which takes any times."
            )
        starts = np.cumsum(lengths) - lengths
        row = np.full(lengths.sum(), -1)
        row[starts[self.subject] + slot] = self.row
        self.row, self.subject = row, np.repeat(np.arange(len(lengths)), lengths)
        self.times = times[np.arange(len(row)) - starts[self.subject]]

    @property
    def nearest_row(self) -> Ints:
        """For each step its own row, or else the subject's latest row before it, or else the subject's first."""
        made = np.flatnonzero(self.row >= 0)
        before = made[np.maximum(np.searchsorted(made, np.arange(len(self)), side="right") - 1, 0)]
        after = made[np.searchsorted(made, np.arange(len(self)))]
        return self.row[np.where(self.subject[before] == self.subject, before, after)]

    def steps_frame(self, used: pd.DataFrame, whole: pd.DataFrame, names: list[str]) -> tuple[pd.DataFrame, list[str]]:
        """The named covariates at every step, and those among them that had to be carried over to a missed visit.

        A missed visit takes a value that the time determines, or that is in a row of `whole` which was dropped.
        """
        if not names:
            return pd.DataFrame(index=pd.RangeIndex(len(self))), []
        frame = used[names].iloc[self.nearest_row]
        missed = self.row < 0
        if not missed.any():
            return frame, []
        assert self.schedule is not None
        labels, times = self.labels[self.subject[missed]], self.schedule.iloc[self.position[missed]]
        keys = [*map(labels.get_level_values, self.keys), times]
        carried = []
        for name in names:
            values = np.array(frame[name], object)
            by_time = used[name].groupby(used[self.time], observed=True)
            if name == self.time:
                known = times.to_numpy(object)
            elif by_time.nunique().max() == 1:
                known = by_time.first().reindex(times).to_numpy(object)
            elif used[name].groupby([used[key] for key in self.keys], observed=True).nunique().max() == 1:
                continue
            else:
                stated = whole[name].groupby([whole[key] for key in [*self.keys, self.time]], observed=True).first()
                known = stated.reindex(pd.MultiIndex.from_arrays(keys)).to_numpy(object)
            values[missed] = np.where(pd.isna(known), values[missed], known)
            carried += [name] * bool(pd.isna(known).any())
            frame = frame.assign(**{name: _like(used[name], values).array})
        return frame, carried

    def by_step(self, codes: Ints) -> Ints:
        """Put codes of shape (..., rows) in the order of the panel's steps, with −1 at missed visits."""
        return np.where(self.row >= 0, codes[..., self.row], -1)

    def changes(self, matrix: Floats) -> Bools:
        """Where columns of shape (..., steps, columns), with unit mean square, differ at a subject's next step."""
        return (np.abs(np.diff(matrix, axis=-2)) > 1e-9) & (self.position[1:, None] > 0)


def _like(column: pd.Series, values: Any) -> pd.Series:
    """Give values the type of a column, except that whole numbers may become fractions."""
    if column.dtype.kind in "Mm" and (given := pd.Series(list(values))).dtype.kind != "O":
        check_kind(column.name, given.dtype, column.dtype)
    try:
        return pd.Series(list(values), name=column.name, dtype=float if column.dtype.kind in "biuf" else column.dtype)
    except (TypeError, ValueError) as error:
        raise DataError(f"The values given for '{column.name}' are not of that column's kind: {error}.") from error


def _as_numbers(column: pd.Series) -> Floats:
    is_ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered
    is_text = is_ordered and column.dtype.categories.dtype.kind not in "biuf"
    return column.array.codes.astype(float) if is_text else numeric(column)


def _times(frame: pd.DataFrame, time: str | None, dependence: Dependence) -> Floats:
    if time is None:
        return np.arange(len(frame), dtype=float)
    # A shared intercept uses the times only to find repeated rows, so any labels will do.
    return _as_numbers(frame[time]) if dependence.is_serial else factor(frame[time]).codes.astype(float)


def _unit(gaps: Floats) -> tuple[float, bool]:
    """The span of time whose correlation is estimated, and whether a negative one has a meaning: ρ^gap must be real."""
    typical = float(np.median(gaps))
    if (gaps == gaps.round()).all() and gaps.max() < 2**53:
        common = int(np.gcd.reduce(gaps.astype(np.int64)))
        if common % 2 and typical <= _MOST_STEPS_PER_GAP * common:
            return float(common), True
    return typical, False
