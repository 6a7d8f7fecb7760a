"""Running summaries of a scenario, whose size does not depend on the number of replicates.

Every answer of a study is the mean of a score over the replicates in which that score exists, and its Monte Carlo
standard error is the score's standard deviation over the root of their number.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxmix.numerics.arrays import Bools, Floats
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
    """One score at a time, which stays in the processor's cache. A score that is not finite counts as absent."""
    scores, moments = [], []
    with np.errstate(over="ignore", invalid="ignore"):
        for name, score, exists in _scores(chunk, alpha):
            exists = exists & np.isfinite(score)
            own = score if exists.all() else score[exists]
            total = own.sum()
            deviations = own - total / max(len(own), 1)
            scores.append(name)
            moments.append((len(own), total, np.einsum("i,i", deviations, deviations)))
    fits, totals, squares = np.array(moments, float).T
    true = {(c.model, c.term): v for c, v in zip(chunk.columns, chunk.true.tolist(), strict=True) if not math.isnan(v)}
    codes = ((c.model, own) for c, own in zip(chunk.columns, chunk.values, strict=True) if c.quantity == "failure")
    failures = Counter((model, int(code)) for model, own in codes for code in own[own > 0])
    return Tally(scores, chunk.values.shape[1], fits.astype(int), totals, squares, true, failures)


def _scores(chunk: Chunk, alpha: float) -> Iterator[tuple[Column, NDArray[Any], Bools]]:
    """Each score of every replicate, with the replicates in which it exists. A failed fit has none."""
    values, true = (
        dict(zip(chunk.columns, chunk.values, strict=True)),
        dict(zip(chunk.columns, chunk.true, strict=True)),
    )
    converged = {column.model: own == 1 for column, own in values.items() if column.quantity == "converged"}

    def having(*quantities: str) -> list[Column]:
        return [column for column in values if column.quantity in quantities]

    for column in having("singular", "estimate", "se"):
        yield column, values[column], converged[column.model]
    for column in having("estimate"):
        yield column._replace(quantity="squared_error"), (values[column] - true[column]) ** 2, converged[column.model]
    for column in having("lower"):
        lower, upper = values[column], values[column._replace(quantity="upper")]
        target = true[column._replace(quantity="estimate")]
        exists = converged[column.model] & ~np.isnan(upper - lower + target)
        yield column._replace(quantity="covered"), (lower <= target) & (target <= upper), exists
    for column in having("p"):
        p = values[column]
        yield column._replace(quantity="rejected"), p < alpha, converged[column.model] & ~np.isnan(p)
    for criterion in dict.fromkeys(column.term for column in having("criterion")):
        rivals = [column for column in having("criterion") if column.term == criterion]
        criteria = np.array([np.where(converged[column.model], values[column], np.nan) for column in rivals])
        least = criteria.min(axis=0)
        best = criteria <= least + TIE
        for column, share in zip(rivals, best / np.maximum(best.sum(axis=0), 1), strict=True):
            yield column._replace(quantity="selected"), share, np.isfinite(least)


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
