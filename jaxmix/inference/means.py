"""Estimated marginal means and slopes, on the scale of the link or carried to another by the delta method."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse, special

from jaxmix.errors import ModelError, check_choice
from jaxmix.inference.back_transform import Inverse
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.inference.prediction import COLUMNS, through_link
from jaxmix.inference.reference_grid import ReferenceGrid
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.inference.wald import wald_table
from jaxmix.numerics.arrays import Bools, Floats, Ints

_ROUNDING = 1e-13
_SCALES = ("link", "difference", "ratio", "odds_ratio", "risk_ratio", "rate_ratio")


class Linearized(NamedTuple):
    """Estimates with their gradients in the parameters, and their `gap` from being estimable, as of `FixedEffects`."""

    value: Floats
    gradient: Floats
    gap: Floats

    @property
    def estimable(self) -> Bools:
        return (np.abs(self.gap) <= 1).all(1) & np.isfinite(self.value)

    def combined(self, weights: sparse.csr_array) -> "Linearized":
        """Weighted sums. What cancels must be zero, or a test would divide one rounding error by another."""

        def total(part: Floats) -> Floats:
            sums = weights @ part
            return np.where(np.abs(sums) < _ROUNDING * (abs(weights) @ np.abs(part)), 0.0, sums)

        return Linearized(*map(total, self))

    def through(self, function: Inverse) -> "Linearized":
        """A function of each estimate. A difference of those is estimable only if both are."""
        with np.errstate(all="ignore"):
            value, slope = function(np.where(self.estimable, self.value, np.nan))
            return Linearized(value, slope[:, None] * self.gradient, self.gap[:, :0])

    def errors(self, uncertainty: Uncertainty) -> tuple[Floats, Floats, Floats]:
        """The estimates, standard errors and degrees of freedom, which are infinite for the normal."""
        exists = self.estimable
        columns, gradient = np.full((3, len(exists)), np.nan), self.gradient[exists]
        if exists.any():
            df = uncertainty.df(gradient)
            columns[0, exists], columns[1, exists] = self.value[exists], uncertainty.se(gradient)
            columns[2, exists] = np.inf if df is None else df
        return columns[0], columns[1], columns[2]

    def vcov(self, uncertainty: Uncertainty) -> Floats:
        rows = np.where(self.estimable[:, None], self.gradient, np.nan) @ uncertainty.to_coef
        return rows @ uncertainty.vcov @ rows.T


class Link(NamedTuple):
    """`inverse` gives what carries means to the response, if that can be done. `ratio` names exp(difference)."""

    inverse: Callable[[], Inverse]
    ratio: str | None = None
    is_probability: bool = False


class Cells(NamedTuple):
    """The rows `x` of a grid's cells, with their `gap` and `offset`. The first `by` labels of `index` name a family."""

    index: pd.MultiIndex
    by: int
    x: Floats
    gap: Floats
    offset: Floats

    @classmethod
    def of(cls, fixed: FixedEffects, grid: ReferenceGrid, offset: float | None) -> tuple[Self, list[str]]:
        """The cells, and sentences that say where they stand. `offset` replaces the model's own."""
        offsets, notes = grid.offsets(), grid.notes()
        total = sum(offsets.values(), np.zeros(len(grid.cells)))
        if offset is not None:
            if not offsets or not isinstance(offset, int | float | np.number) or not np.isfinite(offset):
                raise ModelError(f"offset must be one number, for a model that has an offset, not {offset!r}.")
            total = np.full_like(total, offset)
        if offsets:
            name, is_even = " + ".join(offsets).replace("(offset)", "the given array"), np.allclose(total, total[0])
            value = f"= {total[0]:.5g}" if is_even else f"from {total.min():.5g} to {total.max():.5g}"
            advice = " Give offset= for another, such as 0 for rates." * (offset is None)
            notes.append(f"The means include the offset, {name} {value}.{advice}")
        return cls(grid.cells, len(grid.by), *fixed.split(grid.matrix(fixed)), total), notes


class Means(NamedTuple):
    """The `linear` predictor of each of `cells`, whose first `by` labels name a family. Slopes have no `link`.

    A response with several categories has their probabilities in `categories`, each category being a family.
    `is_linear` says that `linear` is its gradient times the parameters, plus an offset.
    """

    uncertainty: Uncertainty
    cells: pd.MultiIndex
    by: int
    linear: Linearized
    link: Link | None
    categories: Any = None
    is_linear: bool = True

    @property
    def index(self) -> pd.Index:
        return self.cells if self.cells.nlevels > 1 else self.cells.get_level_values(0)

    @property
    def families(self) -> list[Ints]:
        """The cells of each family."""
        labels = np.array([np.zeros(len(self.cells)), *self.cells.codes[: self.by]])
        return np.split(np.arange(len(self.cells)), 1 + np.flatnonzero(np.diff(labels).any(0)))

    def table(self, level: float, on_response: bool = False) -> pd.DataFrame:
        """The means with their intervals, and slopes with their tests too."""
        if on_response and self.categories is not None:
            return self.categories.table(level, True)
        estimate, se, df = self.linear.errors(self.uncertainty)
        own = None if self.uncertainty.is_asymptotic else df
        table = wald_table(self.index, estimate, np.where(se > 0, se, np.nan), own, level).assign(se=se)
        if self.link is None:
            return table
        if on_response:
            table[COLUMNS] = through_link(estimate, se, level, self.link.inverse(), own)
        return table.drop(columns=["statistic", "p"])

    def on_scale(self, scale: str) -> tuple["Means", str | None]:
        """The means whose differences are the contrasts of a scale or, if a ratio's name comes too, their logs."""
        scale = "difference" if scale == "response" else scale
        check_choice("scale", scale, _SCALES)
        link, name = self.link, scale.replace("_", " ")
        if scale == "link" or (link is None and scale == "difference"):
            return self, None
        if link is None:
            raise ModelError(f"Slopes are compared by their differences. Leave out scale={scale!r}.")
        if link.ratio and (scale == "ratio" or name == link.ratio):
            return self, link.ratio
        if self.categories is not None:
            return self.categories.on_scale(scale)
        if scale.endswith("_ratio") and link.is_probability == (scale == "rate_ratio"):
            kind = "probabilities" if link.is_probability else "not probabilities"
            raise ModelError(f"These means are {kind}, so they have no {name}. Use scale='ratio'.")
        response = self.linear.through(link.inverse())
        if scale == "difference":
            return self._replace(linear=response), None
        if (response.value <= 0).any():
            raise ModelError(f"A ratio needs means above zero, and one is {np.nanmin(response.value):.4g}.")
        name = "risk ratio" if scale == "ratio" and link.is_probability else name
        return self._replace(linear=response.through(logit if scale == "odds_ratio" else _log)), name


def slopes(ahead: Means, behind: Means, step: float, extent: float, is_linear: bool) -> Means:
    """Central differences of means that lie `step` apart in a variable, whose values spread over `extent`."""
    value, gradient, gap = ((one - other) / step for one, other in zip(ahead.linear, behind.linear, strict=True))
    # The difference of two large means would lose digits.
    value = gradient @ ahead.uncertainty.coef if is_linear else value
    return Means(ahead.uncertainty, ahead.cells, ahead.by, Linearized(value, gradient, gap * extent), None)


def for_each(categories: list[str], name: str, cells: pd.MultiIndex) -> pd.MultiIndex:
    """The cells again for each category."""
    repeated = cells[np.tile(np.arange(len(cells)), len(categories))]
    levels = [pd.Index(categories).repeat(len(cells)), *map(repeated.get_level_values, cells.names)]
    return pd.MultiIndex.from_arrays(levels, names=[name, *cells.names])


def logit(p: Floats) -> tuple[Floats, Floats]:
    return special.logit(p), 1 / (p * (1 - p))


def expit(linear: Floats) -> tuple[Floats, Floats]:
    return special.expit(linear), special.expit(linear) * special.expit(-linear)


def _log(mean: Floats) -> tuple[Floats, Floats]:
    return np.log(mean), 1 / mean


def _constant[T](value: T) -> T:
    return value


LOGIT = Link(partial(_constant, expit), "odds ratio", True)
