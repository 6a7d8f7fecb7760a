"""Estimated marginal means, and the differences between them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError, SizeLimitError
from jaxmix.inference import studentized_range
from jaxmix.inference.adjustments import adjusted
from jaxmix.inference.back_transform import Inverse
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.inference.prediction import COLUMNS, through_link
from jaxmix.inference.reference_grid import ReferenceGrid
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.numerics.arrays import Floats, Ints

MOST_PAIRS = 200_000

_PAIRS_AT_ONCE = 2048


class Means(NamedTuple):
    """The linear predictor `matrix` β + `offset` of each of `cells`, whose first `by` labels name a family."""

    fixed: FixedEffects
    uncertainty: Uncertainty
    cells: pd.MultiIndex
    by: int
    matrix: Floats
    offset: Floats
    level: float

    def estimate(self, index: pd.Index, combine: Callable[[Floats], Floats]) -> pd.DataFrame:
        """Estimate and test linear combinations of the cells. One that the data cannot estimate is blank."""
        rows, estimable = self.fixed.estimable(combine(self.matrix))
        table = self.uncertainty.table(index, rows, self.level, combine(self.offset))
        if not estimable.all():
            table.loc[~estimable] = np.nan
        return table

    def table(self, inverse: Inverse | None = None) -> pd.DataFrame:
        """The means with their intervals, carried through `inverse`."""
        index = self.cells if self.cells.nlevels > 1 else self.cells.get_level_values(0)
        table = self.estimate(index, lambda rows: rows).drop(columns=["statistic", "p"])
        if inverse is not None:
            df = table["df"].to_numpy() if "df" in table else None
            table[COLUMNS] = through_link(table["estimate"].to_numpy(), table["se"].to_numpy(), self.level, inverse, df)
        return table

    @property
    def families(self) -> Ints:
        """The family of each cell, numbered in order."""
        labels = np.array([np.zeros(len(self.cells)), *self.cells.codes[: self.by]])
        return np.append(0, np.diff(labels).any(0).cumsum())

    @property
    def pair_count(self) -> int:
        sizes = np.bincount(self.families)
        return int(sizes @ (sizes - 1)) // 2

    def pairs(self) -> pd.DataFrame:
        """Compare the cells of each family. Its adjustments count the differences that the data can estimate."""
        if not (count := self.pair_count):
            raise ModelError("There is a single mean to compare. Give two or more values in at=.")
        if count > MOST_PAIRS:
            raise SizeLimitError(f"{count:,} pairs are past the limit of {MOST_PAIRS:,}. Choose some levels with at=.")
        family, cells = self.families, self.cells
        sizes = np.bincount(family)
        starts = np.cumsum(sizes) - sizes
        first, second = np.hstack(
            [np.add(np.triu_indices(k, 1), start) for start, k in zip(starts, sizes, strict=True)]
        )
        chunks = np.split(np.arange(count), range(_PAIRS_AT_ONCE, count, _PAIRS_AT_ONCE))
        table = pd.concat(
            self.estimate(pd.Index(own), lambda rows, own=own: rows[first[own]] - rows[second[own]])  # type: ignore[misc]
            for own in chunks
        )
        exists = table["estimate"].notna().to_numpy()
        compared = np.bincount(family[np.union1d(first[exists], second[exists])], minlength=len(sizes))
        p, reach = _tukey(table, np.where(exists, compared[family[first]], 0), self.level)
        holm = np.concatenate(
            [adjusted(own, "holm") for own in np.split(table["p"].to_numpy(), np.cumsum(sizes * (sizes - 1) // 2))]
        )
        estimate = table["estimate"].to_numpy()
        allowing = {"p_tukey": p, "p_holm": holm, "lower_tukey": estimate - reach, "upper_tukey": estimate + reach}
        names = cells.droplevel(list(range(self.by)))
        labels = (
            pd.Index([":".join(map(str, own)) for own in names]) if names.nlevels > 1 else names.get_level_values(0)
        )
        front = {name: cells.get_level_values(name)[first] for name in cells.names[: self.by]}
        front = {f"by_{name}" if name in ("a", "b", *table) else name: column for name, column in front.items()}
        return pd.DataFrame(
            {
                **front,
                "a": labels[first],
                "b": labels[second],
                **dict(zip(table, table.to_numpy().T, strict=True)),
                **allowing,
            }
        )


def marginal_means(
    fixed: FixedEffects, uncertainty: Uncertainty, grid: ReferenceGrid, offset: float | None, level: float
) -> tuple[Means, list[str]]:
    """The means of a grid's cells, and sentences that say where they stand. `offset` replaces the model's own."""
    offsets, notes = grid.offsets(), grid.notes()
    total = sum(offsets.values(), np.zeros(len(grid.cells)))
    if offset is not None:
        if not offsets or not isinstance(offset, int | float | np.number) or not np.isfinite(offset):
            raise ModelError(f"offset must be one number, for a model that has an offset, not {offset!r}.")
        total = np.full_like(total, offset)
    if offsets:
        name = " + ".join(offsets).replace("(offset)", "the given array")
        value = f"= {total[0]:.5g}" if np.allclose(total, total[0]) else f"from {total.min():.5g} to {total.max():.5g}"
        advice = " Give offset= for another, such as 0 for rates." * (offset is None)
        notes.append(f"The means include the offset, {name} {value}.{advice}")
    return Means(fixed, uncertainty, grid.cells, len(grid.by), grid.matrix(), total, level), notes


def _tukey(table: pd.DataFrame, means: Ints, level: float) -> tuple[Floats, Floats]:
    """Each difference's p-value and half its interval, by the studentized range of its number of `means`."""
    df = table["df"].to_numpy() if "df" in table else np.full(len(table), np.inf)
    q, (p, critical) = np.sqrt(2) * table["statistic"].abs().to_numpy(), np.full((2, len(table)), np.nan)
    for k in np.unique(means[means > 0]).tolist():
        rows = np.flatnonzero(means == k)
        for own in np.split(rows, range(_PAIRS_AT_ONCE, len(rows), _PAIRS_AT_ONCE)):
            distinct, position = np.unique(df[own].round(6), return_inverse=True)
            p[own] = studentized_range.tail(q[own], k, df[own])
            critical[own] = studentized_range.quantile(level, k, distinct)[position]
    return p, critical / np.sqrt(2) * table["se"].to_numpy()
