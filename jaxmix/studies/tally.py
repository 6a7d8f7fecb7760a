"""Running summaries of a scenario, whose size does not depend on the number of replicates.

Every answer of a study is the mean of a score over the replicates in which that score exists, and its Monte Carlo
standard error is the score's standard deviation over the root of their number.
"""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Floats
from jaxmix.studies.analysis import Chunk, Column

TIE = 1e-6
"""Candidates whose criteria lie this close to the best share the replicate evenly."""


class Tally(NamedTuple):
    """For each score: the number of replicates that have it, their sum, and their sum of squared deviations.

    `failures` counts the failed fits by model and `Failure`, where the chunks say why.
    """

    scores: list[Column]
    datasets: int
    fits: Floats
    total: Floats
    squares: Floats
    true: dict[tuple[str, str], float]
    failures: Counter[tuple[str, int]]

    def joined(self, other: "Tally") -> "Tally":
        fits = self.fits + other.fits
        gap = other.total / np.maximum(other.fits, 1) - self.total / np.maximum(self.fits, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            squares = self.squares + other.squares + gap**2 * self.fits * other.fits / np.maximum(fits, 1)
        datasets, total = self.datasets + other.datasets, self.total + other.total
        return Tally(self.scores, datasets, fits, total, squares, self.true, self.failures + other.failures)


def tally(chunk: Chunk, alpha: float) -> Tally:
    rows = _rows_of(tuple(chunk.columns))
    with np.errstate(over="ignore", invalid="ignore"):
        values = _scores(chunk, rows, alpha)
        absent = ~np.isfinite(values)
        values[absent] = 0
        fits, total = values.shape[1] - np.count_nonzero(absent, axis=1), values.sum(axis=1)
        values -= (total / np.maximum(fits, 1))[:, None]
        values[absent] = 0
        squares = np.einsum("ij,ij->i", values, values)
    true = {(c.model, c.term): v for c, v in zip(chunk.columns, chunk.true.tolist(), strict=True) if not math.isnan(v)}
    codes = ((c.model, own) for c, own in zip(chunk.columns, chunk.values, strict=True) if c.quantity == "failure")
    failures = Counter((model, int(code)) for model, own in codes for code in own[own > 0])
    return Tally(rows.scores, values.shape[1], fits, total, squares, true, failures)


class _Rows(NamedTuple):
    """Where a chunk has what each score needs."""

    scores: list[Column]
    converged: list[int]  # for every row, that of its model's status
    plain: list[int]
    estimates: list[int]
    intervals: tuple[list[int], list[int], list[int]]  # estimate, lower and upper
    tests: list[int]
    criteria: list[list[int]]


@lru_cache(maxsize=64)
def _rows_of(columns: tuple[Column, ...]) -> _Rows:
    at = {column: row for row, column in enumerate(columns)}

    def having(*quantities: str) -> list[int]:
        return [row for column, row in at.items() if column.quantity in quantities]

    def renamed(rows: list[int], quantity: str) -> list[Column]:
        return [columns[row]._replace(quantity=quantity) for row in rows]

    plain, estimates, lower, tests = (
        having("singular", "estimate", "se"),
        having("estimate"),
        having("lower"),
        having("p"),
    )
    centres, upper = ([at[column] for column in renamed(lower, quantity)] for quantity in ("estimate", "upper"))
    criteria: dict[str, list[int]] = {}
    for row in having("criterion"):
        criteria.setdefault(columns[row].term, []).append(row)
    scores = [
        *(columns[row] for row in plain),
        *renamed(estimates, "squared_error"),
        *renamed(lower, "covered"),
        *renamed(tests, "rejected"),
        *(score for rivals in criteria.values() for score in renamed(rivals, "selected")),
    ]
    converged = [at[Column(column.model, "converged")] for column in columns]
    return _Rows(scores, converged, plain, estimates, (centres, lower, upper), tests, list(criteria.values()))


def _scores(chunk: Chunk, rows: _Rows, alpha: float) -> Floats:
    """Each score of each replicate, in the order of `rows.scores`, with NaN where it has none, as a failed fit does."""
    values, true = np.where((chunk.values == 1)[rows.converged], chunk.values, np.nan), chunk.true[:, None]
    target, lower, upper = true[rows.intervals[0]], values[rows.intervals[1]], values[rows.intervals[2]]
    p = values[rows.tests]
    scores = [
        values[rows.plain],
        (values[rows.estimates] - true[rows.estimates]) ** 2,
        np.where(np.isnan(upper - lower + target), np.nan, (lower <= target) & (target <= upper)),
        np.where(np.isnan(p), np.nan, p < alpha),
    ]
    for rivals in (values[criterion] for criterion in rows.criteria):
        least = rivals.min(axis=0)
        best = rivals <= least + TIE
        scores.append(np.where(np.isfinite(least), best / np.maximum(best.sum(axis=0), 1), np.nan))
    return np.concatenate(scores)


class Tallies:
    """One tally for each scenario. Chunks are joined in the order of their replicates, in whatever order they come,
    so that rounding is the same in every run."""

    def __init__(self) -> None:
        self._joined: dict[int, Tally] = {}
        self._early: dict[tuple[int, int], Tally] = {}

    def add(self, scenario: int, start: int, part: Tally) -> None:
        self._early[scenario, start] = part
        while (
            next_up := (scenario, self._joined[scenario].datasets if scenario in self._joined else 0)
        ) in self._early:
            self._join(next_up)

    def _join(self, key: tuple[int, int]) -> None:
        part = self._early.pop(key)
        self._joined[key[0]] = self._joined[key[0]].joined(part) if key[0] in self._joined else part

    def finish(self) -> dict[int, Tally]:
        """Return the tallies by scenario. Those of an unfinished study may have gaps."""
        for key in sorted(self._early):
            self._join(key)
        return dict(sorted(self._joined.items()))
