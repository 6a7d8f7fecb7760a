"""Refusing rows that sum up others, which would be fitted as observations. They are known by their numbers.

A cell may equal a sum or a mean by chance, so a match counts as its surprise: −log of the chance that an observation
falls so close, by the density of the other values there. The surprises of a row's cells add up, as do those of rows
that close one group after another. A label unlike the others adds to them, but is never enough.
"""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import place
from jaxmix.errors import DataError
from jaxmix.numerics.arrays import Bools, Floats, Ints

_TOTAL, _SUBTOTALS, _MOST_FOR_A_LABEL = np.log([1e6, 1e8, 1e4])
"""The surprise at which one row, or a series of rows, is refused, and the most that a label adds."""

_END_ROWS = 5000
_SUMMARY_ROWS = 6
_MOST_COLUMNS = 50
_FEW_VALUES = 5
_MOST_DECIMALS = 10
_TRAITS = [re.compile(pattern) for pattern in (r"\d", r"[^\W\d]", r"[^\W\d]{2}", r"\s")]


class _Match(NamedTuple):
    """Rows against their blocks: the tolerance within which each cell is a statistic, or NaN, and if that is the sum.

    `misses` counts a row's cells that are no statistic and look like observations, and `hits` those that speak against.
    """

    tolerance: Floats
    is_sum: Bools
    misses: Ints
    hits: Ints


def check_totals(frame: pd.DataFrame) -> None:
    """Refuse sums, means or medians at either end of a table, and sums or means after or before each group."""
    is_number = np.array([dtype.kind in "iuf" for dtype in frame.dtypes], bool)
    numbers = (frame.iloc[:, position].to_numpy(float, na_value=np.nan) for position in np.flatnonzero(is_number))
    measured = list(
        islice((values for values in numbers if len(values) > 3 and not _counts_rows(values)), _MOST_COLUMNS)
    )
    if not measured:
        return
    with np.errstate(all="ignore"):
        table = _Table(measured, [frame.iloc[:, position] for position in np.flatnonzero(~is_number)])
        downward = np.arange(len(table.rows))
        for order in (downward[::-1], downward):
            if (row := table.total(order)) is not None or (row := table.subtotal(order[::-1][:_END_ROWS])) is not None:
                raise DataError(
                    f"It seems that {place(frame.index, table.rows[row])} holds the sums or averages of other rows. "
                    "Delete such rows, which would be fitted as observations. If it is one, move it among the others."
                )


def may_end_in_total(columns: Iterable[Any]) -> bool:
    """A test cheap enough for every fit: whether an end row is the sum of some column, or the mean of all."""
    is_mean = []
    for values in columns:
        if values.dtype.kind in "iuf" and len(values) > 3:
            numbers = values if isinstance(values, np.ndarray) else values.to_numpy(float, na_value=np.nan)
            with np.errstate(all="ignore"):
                total, count = float(numbers.sum(dtype=float)), len(numbers)
                if total != total:
                    total, count = float(np.nansum(numbers)), int(np.isfinite(numbers).sum())
            ends = float(numbers[0]), float(numbers[-1])
            if any(abs(total - 2 * end) < 1e-3 * abs(end) for end in ends):
                return True
            is_mean.append([abs(total - count * end) <= 1e-6 * abs(total) for end in ends])
    return any(map(all, zip(*is_mean, strict=True)))


def _counts_rows(values: Floats) -> bool:
    return bool(values[1] - values[0] == 1 and np.all(np.diff(values) == 1))


class _Table:
    """The `rows` at both ends of a table. `values` has their numbers, of shape (rows, columns)."""

    def __init__(self, numbers: list[Floats], others: list[pd.Series]) -> None:
        size = len(numbers[0])
        self.rows = np.arange(size) if size <= 2 * _END_ROWS else np.r_[:_END_ROWS, size - _END_ROWS : size]
        values = np.array([column[self.rows] for column in numbers]).T
        self.sums, self.counts = np.array([(x.sum(where=(k := np.isfinite(x))), k.sum()) for x in numbers]).T
        self.known = np.isfinite(values)
        self.values, self.filled = np.where(self.known, values, np.nan), np.where(self.known, values, 0)
        ranked, count = np.sort(self.values, axis=0), self.known.sum(axis=0)
        self.low, self.high = ranked[0], np.fmax.reduce(ranked)
        self.inside = (ranked[1] <= values) & (values <= ranked[count - 2, np.arange(len(count))])
        self.is_varied = (np.diff(ranked, axis=0) > 0).sum(axis=0) > _FEW_VALUES
        decimals = sum(np.round(self.filled, digits) != self.filled for digits in range(_MOST_DECIMALS))
        self.rounding = np.where(decimals < _MOST_DECIMALS, 0.5 * 0.1**decimals, 0) + 1e-7 * np.abs(values)
        self.fractions = np.count_nonzero(decimals, axis=0) / count
        self.unit = self.is_varied * 0.1 ** np.ceil(np.sum(decimals, axis=0) / count)
        self.oddness, self.is_familiar = self._judge_labels(others)

    def _judge_labels(self, others: list[pd.Series]) -> tuple[Floats, Bools]:
        """The surprise of each row's most unusual label, and whether all its labels stand in other rows too."""
        surprise, repeated = np.zeros(len(self.rows)), []
        # Whole numbers may be labels, whereas a gap among fractions is an ordinary missing value.
        forms = list(self.known.T[self.fractions < 0.35].astype(int))
        for column in others:
            codes, words = pd.factorize(np.array(column.array[self.rows], object).astype(str))
            traits = [sum(2**bit for bit, trait in enumerate(_TRAITS) if trait.search(word)) for word in words]
            forms.append(np.where(pd.isna(column.array[self.rows]), 2 ** len(_TRAITS), np.take(traits, codes)))
            counts = np.bincount(codes)
            repeated.append(counts[codes] > 1)
            surprise = np.maximum(surprise, np.where(repeated[-1], 0, -np.log(np.mean(counts == 1))))
        for form in forms:
            share = np.bincount(form)[form] / len(form)
            surprise = np.maximum(surprise, np.where(share < 0.35, 3 - 2 * np.log(share), 0))
        return np.minimum(surprise, _MOST_FOR_A_LABEL), np.all(repeated or [surprise < 0], axis=0)

    def total(self, order: Ints) -> int | None:
        """Find among the first rows one that sums up all that follow it, or follow a few more rows of statistics."""
        own, cut = np.triu_indices(min(_SUMMARY_ROWS, len(order) - 3))
        sums = self.sums - np.cumsum(self.filled[order[:_SUMMARY_ROWS]], axis=0)[cut]
        counts = self.counts - np.cumsum(self.known[order[:_SUMMARY_ROWS]], axis=0)[cut]
        rest, last = np.sort(self.values[order[1:]], axis=0), self.known[order[1:]].sum(axis=0) - 1
        medians = np.take_along_axis(rest, np.array([last // 2, (last + 1) // 2]), axis=0).mean(axis=0)
        # Observations often equal a median, so only a row with an unusual label is taken for one.
        medians = np.where(((cut == 0) & (self.oddness[order[0]] > 0))[:, None], medians, np.nan)
        match = self.match(order[own], sums, counts, medians)
        for index in np.flatnonzero(match.is_sum.any(axis=1) | (match.hits > match.misses)).tolist():
            row, block = order[own[index]], order[cut[index] + 1 :]
            surprise = self.surprise(row, block, match, index).sum()
            if surprise and surprise + self.oddness[row] > _TOTAL + np.log(1 + 10 * cut[index]):
                return int(row)
        return None

    def subtotal(self, order: Ints) -> int | None:
        """Follow rows that each sum up those since the last, for as long as they surprise, and return the first."""
        found: list[int] = []
        seen: set[tuple[int, bytes]] = set()
        total, size = 0.0, 0
        while len(order) > 2 and total > len(found) / 2 - 3:
            sums, counts = (np.cumsum(part[order], axis=0)[1:-1] for part in (self.filled, self.known))
            match = self.match(order[2:], sums, counts)
            if not np.any(match.hits >= np.maximum(match.misses, 1)):
                return None
            labels, steps = self.oddness[order[2:]], []
            likely = np.flatnonzero((match.hits > 0) & (match.misses <= match.hits * (labels > 0)))
            promise = (match.hits + match.is_sum.sum(axis=1) + labels)[likely]
            for index in {*likely[np.argsort(-promise, kind="stable")[:3]], *likely[:2], *likely[likely + 2 == size]}:
                row, block = order[index + 2], order[: index + 2]
                # A design repeats its values in every group, and what held for them once is no surprise again.
                contents = [(j, column.tobytes()) for j, column in enumerate(np.sort(self.values[block], axis=0).T)]
                gain = self.surprise(row, block, match, index)[[key not in seen for key in contents]].sum()
                gain = min(gain, _SUBTOTALS / 2) if len(block) < 5 else gain  # As in the doses 0, 10, 20, 30.
                # A group of a new size was picked from all the rows with such a label, and from all the sizes.
                tries = 1 if len(block) == size else 2 * np.sum(labels[: index + 1] >= labels[index]) ** 2
                steps.append((gain - np.log(tries), labels[index], len(block), contents))
            if not steps:
                return None
            gain, _, size, contents = max(steps, key=lambda step: (*step[:2], -step[2]))
            found.append(int(order[size]))
            seen.update(contents)
            total, order = total + gain, order[size + 1 :]
            if total + self.oddness[found].min() / 2 > _SUBTOTALS:
                return found[0]
        return None

    def match(self, rows: Ints, sums: Floats, counts: Floats, medians: Floats | float = np.nan) -> _Match:
        """Compare rows with their blocks' statistics, which may have been taken before the numbers were rounded."""
        values, rounding, tolerances = self.values[rows], self.rounding[rows], []
        for statistic, slack in [(sums, counts**0.5), (sums / counts, counts**-0.5), (medians, 0)]:
            gap, loose = np.where(counts > 1, np.abs(values - statistic), np.nan), rounding + self.unit * slack
            tolerances.append(np.where(gap <= rounding, rounding, np.where(gap <= loose, loose, np.nan)))
        tolerance, is_sum = np.fmin.reduce(tolerances), np.isfinite(tolerances[0])
        misses = (np.isnan(tolerance) & self.inside[rows]).sum(axis=1)
        hits = np.isfinite(tolerance) & (is_sum | self.is_varied | (misses == 0)[:, None])
        return _Match(tolerance, is_sum, misses, hits.sum(axis=1))

    def surprise(self, row: int, block: Ints, match: _Match, index: int) -> Floats:
        """The surprise of each cell of a row, which has this `index` in the match."""
        tolerance, misses = match.tolerance[index], match.misses[index]
        values, others = self.values[row], self.values[block]
        low, high = np.fmin.reduce(others), np.fmax.reduce(others)
        beyond = match.is_sum[index] & ((values < low) | (values > high)) & (others != 0).any(axis=0)
        # A design's centre run is the mean of its factors, and a gap that was filled in is the mean of its column.
        is_centre = np.abs(values - (self.low + self.high) / 2) < 1e-6 * (self.high - self.low)
        within = np.isfinite(tolerance) & (low < values) & (values < high) & ~is_centre
        if not beyond.any() and within.sum() <= misses:
            return np.zeros(len(values))
        label, is_familiar = self.oddness[row], self.is_familiar[row]
        within &= self.is_varied | (label > 0 and not misses)
        size = self.known[block].sum(axis=0)
        nearest = np.ceil(np.sqrt(size)).astype(int)
        reach = np.take_along_axis(np.sort(np.abs(others - values), axis=0), nearest[None] - 1, axis=0)[0]
        peers = self.values[(self.oddness < label) | (label == 0)]
        ties = ((np.abs(peers - values) <= tolerance).sum(axis=0) - (label == 0)) / np.isfinite(peers).sum(axis=0)
        chance = nearest / size * tolerance / reach
        # Observations rarely lie several ranges beyond the others, or are fractions among whole numbers.
        chance *= np.minimum((high - low + 2 * tolerance) / reach, 1) * np.where(values % 1, self.fractions, 1)
        chance = np.clip(np.fmax(chance, ties), 1e-12, 1)
        sums, means = (np.where(cells, -np.log(chance), 0) for cells in (beyond, within))
        most = 0 if within.sum() <= misses else _SUBTOTALS / 2 if is_familiar else np.inf
        return sums + means * min(1, most / max(means.sum(), 1))
