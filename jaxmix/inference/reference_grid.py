"""The reference grid of marginal means: the values of each variable, and the weights of their combinations."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxmix.data.columns import combine, factor, is_numeric, numeric, positions
from jaxmix.errors import ModelError, listed, suggestion
from jaxmix.formula.evaluation import Evaluator
from jaxmix.formula.parser import Expression
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.inference.nested_factors import find_nest
from jaxmix.numerics.arrays import Floats, Ints

_SLOPE_STEP, _LEAST_RELATIVE_STEP = 1e-5, 1e-8


class ReferenceGrid:
    """The `cells` of the `focal` variables, each averaged over the others.

    The weights are equal, or `proportional` to the data's rows in each combination of the other factors.
    A nested factor takes only the levels that occur with its parents, and they share their parents' weight.
    `offsets` are the formula's, and `offset_column` holds one that was given beside it.
    """

    _unmoved: "ReferenceGrid | None" = None

    def __init__(
        self,
        fixed: FixedEffects,
        offsets: Sequence[Expression],
        offset_column: str | None,
        factors: str | Sequence[str],
        by: str | Sequence[str],
        at: Any,
        proportional: bool = False,
    ) -> None:
        if not isinstance(at, Mapping):
            raise ModelError(f"at must be a dict from column to values, as in {{'dose': [0, 10]}}, not {at!r}.")
        self._fixed, self._offsets, self._offset_column = fixed, offsets, offset_column
        known = [*fixed.design.variables, *(name for term in offsets for name in term.variables)]
        known += [offset_column] if offset_column else []
        self.by, compared = read_variables(known, by), read_variables(known, factors)
        self.focal = [*self.by, *compared]
        if not compared or len(set(self.focal)) < len(self.focal):
            named = listed(self.focal) or "none"
            raise ModelError(f"Name one or more factors to compare, and each only once, not {named}.")
        given = dict(zip(read_variables(known, list(at)), at.values(), strict=True))
        self._values = {name: pd.Index(own) for name, own in _reference_values(fixed, given, self.focal).items()}
        self._terms = fixed.term_variables
        levels = {
            name: own
            for name, own in self._values.items()
            if name in fixed.design.variables and not is_covariate(fixed, name)
        }
        self._nest = find_nest(fixed.frame, levels, self._terms, self.focal)
        self._proportional, self._observed = proportional, _observed(fixed.frame, levels) if proportional else {}
        if proportional and self._nest.parents:
            self._nest = self._nest._replace(weights=self._frequency(self._nest.codes))
        columns = self._grid([])[0]
        self.cells = pd.MultiIndex.from_arrays([columns[name] for name in self.focal], names=self.focal)

    def matrix(self, fixed: FixedEffects) -> Floats:
        """The mean row of X in each cell. Each term is averaged over its own variables, since all can be too many."""
        design, grids = fixed.design, [self._grid(own) for own in fixed.term_variables]
        ends = np.cumsum([len(cell) for _, cell, _ in grids])[:-1]
        rows = {name: own[:0].append([grid[0][name] for grid in grids]) for name, own in self._values.items()}
        blocks = np.split(design.matrix(pd.DataFrame(rows)), ends)
        matrix = np.zeros((len(self.cells), len(design.names)))
        for term, block, (_, cell, weight) in zip(design.terms, blocks, grids, strict=True):
            matrix[:, term.columns] = _cell_sums(block[:, term.columns] * weight[:, None], cell)
        return np.hstack([np.ones((len(matrix), int(fixed.adds_intercept))), matrix])

    def offsets(self) -> dict[str, Floats]:
        """Each offset's mean in each cell: over the grid for its variables that are in it, else over the data."""
        if self._unmoved is not None:
            return self._unmoved.offsets()
        frame, column, means = self._fixed.frame, self._offset_column, {}
        for term in self._offsets:
            fitted = Evaluator(frame, {}, {})
            fitted.numbers(term.tree)
            means[str(term)] = self.average(term.variables, partial(_offset_values, term, fitted))[:, 0]
        if column:
            columns, cell, weight = self._grid([column] * (column in self._values))
            means[column] = _cell_sums(
                weight * numeric(pd.Series(columns.get(column, frame[column].mean()), name=column)), cell
            )
        return means

    def average(self, variables: Sequence[str], compute: Callable[[pd.DataFrame], Floats]) -> Floats:
        """Each cell's mean of the columns that `compute` makes of some variables.

        It is over the grid for those that are in it, and over the data for the others.
        """
        held = [name for name in variables if name in self._values]
        columns, cell, weight = self._grid(held)
        data = self._fixed.frame[[name for name in variables if name not in held]]
        data = data if len(data.columns) else data.iloc[:1]
        points = pd.DataFrame({name: columns[name] for name in held}, range(len(cell)))
        place = combine([pd.factorize(columns[name])[0] for name in held]) if held else 0 * cell
        values = compute(points.iloc[np.unique(place, return_index=True)[1]].merge(data, how="cross"))
        return _cell_sums(values.reshape(-1, len(data), values.shape[1]).mean(1)[place] * weight[:, None], cell)

    def moved(self, name: str, step: Any) -> Self:
        """The same cells, with a numeric variable a step further, and without the offsets' change."""
        other = copy.copy(self)
        other._values, other._unmoved = {**self._values, name: self._values[name] + step}, self
        return other

    def _frequency(self, codes: Mapping[str, Ints]) -> Floats:
        """How often the data have each of some combinations, as far as their variables have levels."""
        joined = [np.append(self._observed[name], own) for name, own in codes.items() if name in self._observed]
        if not joined:
            return np.ones(1)
        observed, wanted = np.split(combination := combine(joined), [-len(next(iter(codes.values())))])
        return np.bincount(observed, minlength=combination.max() + 1)[wanted].astype(float)

    def notes(self) -> list[str]:
        others = {name: own for name, own in self._values.items() if name not in self.focal}
        averaged = [name for name, own in others.items() if len(own) > 1]
        held = [f"{name} = {_shown(own[0])}" for name, own in others.items() if len(own) == 1]
        sentences = [
            *[f"Averaged with {'proportional' if self._proportional else 'equal'} weights over {listed(averaged)}."]
            * bool(averaged),
            *(f"'{name}' is nested in {listed(parents)}." for name, parents in self._nest.parents.items() if parents),
            *[f"At {', '.join(held)}."] * bool(held),
        ]
        return [" ".join(sentences)] if sentences else []

    def _grid(self, own: list[str]) -> tuple[dict[str, Any], Ints, Floats]:
        """Columns in which the focal and `own` variables vary, sorted by cell, with each row's cell and weight."""
        varied = list(dict.fromkeys([*self.focal, *own]))
        crossed = [name for name in varied if name not in self._nest.parents]
        nested = {name: self._nest.codes[name] for name in varied if name not in crossed}
        combination = combine(list(nested.values())) if nested else np.zeros(len(self._nest.weights), int)
        first, weight = np.unique(combination, return_index=True)[1], np.bincount(combination, self._nest.weights)
        which, *others = np.indices([len(first), *(len(self._values[name]) for name in crossed)]).reshape(
            1 + len(crossed), -1
        )
        codes = dict(zip(crossed, others, strict=True)) | {
            name: column[first[which]] for name, column in nested.items()
        }
        cell = combine([codes[name] for name in self.focal])
        order = np.argsort(cell, kind="stable")
        columns = {name: own[codes[name][order] if name in codes else 0 * order] for name, own in self._values.items()}
        weight = weight[which]
        if self._proportional:
            weight = weight * self._frequency({name: codes[name] for name in crossed if name not in self.focal})
        with np.errstate(invalid="ignore"):
            return columns, cell[order], (weight / np.bincount(cell, weight)[cell])[order]


def _observed(frame: pd.DataFrame, levels: Mapping[str, pd.Index]) -> dict[str, Ints]:
    """The grid's codes of those rows of the data whose levels are all on it."""
    coded = {name: factor(frame[name]) for name in levels}
    codes = {
        name: positions(own.levels, levels[name])[own.codes]
        for name, own in coded.items()
        if positions(levels[name], own.levels).min() >= 0
    }
    inside = np.all([np.ones(len(frame), bool), *(own >= 0 for own in codes.values())], axis=0)
    if not inside.any():
        raise ModelError("No row of the data has the levels in at=, so there are no proportional weights.")
    return {name: own[inside] for name, own in codes.items()}


def _offset_values(term: Expression, fitted: Evaluator, frame: pd.DataFrame) -> Floats:
    return Evaluator(frame, fitted.levels, fitted.states).numbers(term.tree)[:, None]


def slope_step(fixed: FixedEffects, name: str) -> tuple[Any, Any, float, float]:
    """A numeric variable's mean and a short step in it, with that step and its standard deviation as numbers."""
    if read_variables(list(fixed.design.variables), name) != [name] or name in fixed.design.levels:
        raise ModelError(f"var must name one numeric column, and the model takes '{name}' as a factor.")
    column = fixed.frame[name]
    values = numeric(column)
    extent = float(values.std()) or 1.0
    # Values that lie far from zero need a longer step, or rounding would hide it.
    length = max(_SLOPE_STEP * extent, min(_LEAST_RELATIVE_STEP * abs(float(values.mean())), extent / 10))
    if column.dtype.kind in "Mm":
        step = pd.Timedelta(days=length)
        return column.mean(), step, step / pd.Timedelta(days=1), extent
    return values.mean(), length, length, extent


def _cell_sums(values: Floats, cell: Ints) -> Floats:
    return np.add.reduceat(values, np.flatnonzero(np.diff(cell, prepend=-1)))


def is_covariate(fixed: FixedEffects, name: str) -> bool:
    """Whether a variable is held at its mean. A numeric column with two values counts as a factor."""
    return name not in fixed.design.levels and is_numeric(fixed.frame[name]) and fixed.frame[name].nunique() != 2


def levels_of(fixed: FixedEffects, name: str) -> list[Any] | None:
    """The levels of a factor, or None for a covariate."""
    if name in fixed.design.levels:
        return list(fixed.design.levels[name])
    if is_covariate(fixed, name):
        return None
    column = fixed.frame[name]
    return sorted(column.unique()) if is_numeric(column) else list(factor(column).levels)


def read_variables(known: list[str], names: str | Sequence[str]) -> list[str]:
    """Read a column's name, several joined by ':', or a list of them."""
    wrapped = {f"{call}({name})": name for name in known for call in ("C", "factor")}
    if isinstance(names, str) or not np.iterable(names):
        names = [names] if names in known else [part.strip() for part in str(names).split(":")]
    chosen = [wrapped.get(name, name) for name in names]
    for name in chosen:
        if name not in known:
            advice = suggestion(name, known) if known else "It has only an intercept."
            raise ModelError(f"The fixed part of the model has no variable '{name}'. {advice}")
    return chosen


def _reference_values(fixed: FixedEffects, at: dict[str, Any], focal: list[str]) -> dict[str, list[Any]]:
    """All levels of a factor, both values of a two-valued column, and the mean of any other."""
    values = {}
    for name in fixed.design.variables:
        column = fixed.frame[name]
        if (levels := levels_of(fixed, name)) is not None:
            values[name] = levels
        elif name not in focal:
            values[name] = [column.mean() if column.dtype.kind in "Mm" else numeric(column).mean()]
    for name, given in at.items():
        values[name] = list(dict.fromkeys(given)) if np.iterable(given) and not isinstance(given, str) else [given]
        if not values[name] or pd.isna(values[name]).any():
            raise ModelError(f"at['{name}'] must hold one or more values, and none that is missing.")
    for name in focal:
        if name not in values:
            raise ModelError(
                f"'{name}' is numeric, so say at which values to compare it, as in at={{'{name}': [0, 1]}}."
            )
    return values


def _shown(value: Any) -> str:
    if isinstance(value, pd.Timedelta):
        return f"{value / pd.Timedelta(days=1):.5g} days"
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M}"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
