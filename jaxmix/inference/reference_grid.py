"""The reference grid of marginal means: the values of each variable, and the weights of their combinations."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import combine, factor, is_numeric, numeric, positions
from jaxmix.errors import ModelError, listed, suggestion
from jaxmix.formula.evaluation import Evaluator
from jaxmix.formula.parser import Expression
from jaxmix.formula.terms import parse_terms
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.numerics.arrays import Floats, Ints

_WEIGHT = " weight"


class ReferenceGrid:
    """The `cells` of the `focal` variables, each averaged over the others with equal weights.

    A nested factor takes only the levels that occur with its parents, and they share their parents' weight.
    `offsets` are the formula's, and `offset_column` holds one that was given beside it.
    """

    def __init__(
        self,
        fixed: FixedEffects,
        offsets: Sequence[Expression],
        offset_column: str | None,
        factors: str | Sequence[str],
        by: str | Sequence[str],
        at: Any,
    ) -> None:
        if not isinstance(at, Mapping):
            raise ModelError(f"at must be a dict from column to values, as in {{'dose': [0, 10]}}, not {at!r}.")
        self._fixed, self._offsets, self._offset_column = fixed, offsets, offset_column
        known = [*fixed.design.variables, *(name for term in offsets for name in term.variables)]
        known += [offset_column] if offset_column else []
        self.by, compared = _variables(known, by), _variables(known, factors)
        self.focal = [*self.by, *compared]
        if not compared or len(set(self.focal)) < len(self.focal):
            named = listed(self.focal) or "none"
            raise ModelError(f"Name one or more factors to compare, and each only once, not {named}.")
        given = dict(zip(_variables(known, list(at)), at.values(), strict=True))
        self._values = _reference_values(fixed, given, self.focal)
        self._terms = [
            [part.text for node in nodes for part in node.walk() if part.kind == "column" and part.text in self._values]
            for nodes in parse_terms(fixed.design.expression.text)
        ]
        self._parents, self._nested = self._nesting()
        self.cells = pd.MultiIndex.from_frame(self._grid([])[0][self.focal])

    def matrix(self) -> Floats:
        """The mean row of X in each cell. Each term is averaged over its own variables, since all can be too many."""
        design, grids = self._fixed.design, [self._grid(own) for own in self._terms]
        ends = np.cumsum([len(cell) for _, cell, _ in grids])[:-1]
        blocks = np.split(design.matrix(pd.concat([rows for rows, _, _ in grids])), ends)
        matrix = np.zeros((len(self.cells), len(design.names)))
        for term, block, (_, cell, weight) in zip(design.terms, blocks, grids, strict=True):
            matrix[:, term.columns] = _cell_sums(block[:, term.columns] * weight[:, None], cell)
        return np.hstack([np.ones((len(matrix), int(self._fixed.adds_intercept))), matrix])

    def offsets(self) -> dict[str, Floats]:
        """Each offset's mean in each cell: over the grid for its variables that are in it, else over the data."""
        frame, column, means = self._fixed.frame, self._offset_column, {}
        for term in self._offsets:
            fitted = Evaluator(frame, {}, {})
            fitted.numbers(term.tree)
            held = [name for name in term.variables if name in self._values]
            rows, cell, weight = self._grid(held)
            data = frame[[name for name in term.variables if name not in held]]
            data = data if len(data.columns) else data.iloc[:1]
            points, place = (
                (rows[held].drop_duplicates(), rows.groupby(held, sort=False).ngroup()) if held else (None, 0)
            )
            crossed = data if points is None else points.merge(data, how="cross")
            values = Evaluator(crossed, fitted.levels, fitted.states).numbers(term.tree).reshape(-1, len(data))
            means[str(term)] = _cell_sums(values.mean(1)[place] * weight, cell)
        if column:
            rows, cell, weight = self._grid([column] * (column in self._values))
            means[column] = _cell_sums(
                weight * (numeric(rows[column]) if column in rows else frame[column].mean()), cell
            )
        return means

    def notes(self) -> list[str]:
        others = {name: own for name, own in self._values.items() if name not in self.focal}
        averaged = [name for name, own in others.items() if len(own) > 1]
        held = [f"{name} = {_shown(own[0])}" for name, own in others.items() if len(own) == 1]
        sentences = [
            *[f"Averaged with equal weights over {listed(averaged)}."] * bool(averaged),
            *(f"'{name}' is nested in {listed(parents)}." for name, parents in self._parents.items() if parents),
            *[f"At {', '.join(held)}."] * bool(held),
        ]
        return [" ".join(sentences)] if sentences else []

    def _grid(self, own: list[str]) -> tuple[pd.DataFrame, Ints, Floats]:
        """Rows in which the focal and `own` variables vary, sorted by cell, with each one's cell and weight in it."""
        varied = list(dict.fromkeys([*self.focal, *own]))
        crossed = [name for name in varied if name not in self._nested]
        codes = pd.DataFrame(list(product(*(range(len(self._values[name])) for name in crossed))), columns=crossed)
        if nested := [name for name in varied if name in self._nested]:
            codes = codes.merge(self._nested.groupby(nested)[_WEIGHT].sum().reset_index(), how="cross")
        codes = codes.sort_values(varied)
        cell = codes.groupby(self.focal).ngroup().to_numpy()
        weight = codes[_WEIGHT].to_numpy() if nested else np.ones(len(codes))
        rows = {name: pd.Index(own)[codes[name]] if name in varied else own[0] for name, own in self._values.items()}
        return pd.DataFrame(rows), cell, weight / np.bincount(cell, weight)[cell]

    def _nesting(self) -> tuple[dict[str, list[str]], pd.DataFrame]:
        """The parents of each factor in a nest, and the weight of each combination, as positions in the values.

        A factor is nested in another if it has no term without the other, or if its levels determine the other's.
        """
        codes, chosen = {}, {}
        for name in self._fixed.design.variables:
            if not _is_covariate(self._fixed, name):
                own, levels = factor(self._fixed.frame[name])
                if (found := positions(pd.Index(self._values[name]), levels)).min() >= 0:
                    codes[name], chosen[name] = own, found

        def determines(inner: str, outer: str) -> bool:
            return bool(combine([codes[inner], codes[outer]]).max() == codes[inner].max())

        def only_with(inner: str, outer: str) -> bool:
            return all(outer in own for own in self._terms if inner in own)

        def is_parent(outer: str, inner: str) -> bool:
            if determines(inner, outer):
                return not determines(outer, inner) or list(codes).index(outer) < list(codes).index(inner)
            # Labels that recur under several parents can be compared only across all of those.
            compared_across = inner in self.focal and outer not in self.focal
            return only_with(inner, outer) and not (
                only_with(outer, inner) or determines(outer, inner) or compared_across
            )

        parents = {inner: [outer for outer in codes if outer != inner and is_parent(outer, inner)] for inner in codes}
        involved = {name for inner, outer in parents.items() if outer for name in (inner, *outer)}
        data, table, order = pd.DataFrame(codes), pd.DataFrame(index=[0]), {}
        while waiting := [name for name in codes if name in involved and name not in order]:
            name = min(waiting, key=lambda name: len(set(parents[name]) - set(order)))
            order[name] = on = [outer for outer in parents[name] if outer in order]
            present = data[[*on, name]].drop_duplicates()
            # Parents that never meet are an empty cell, which stays in the grid to blank the means that need it.
            table = table.merge(present, "left", on) if on else table.merge(present, "cross")
            table[name] = pd.Index(chosen[name]).get_indexer(table[name].fillna(chosen[name][0]))
            data[name] = pd.Index(chosen[name]).get_indexer(data[name])
            table = table[table[name] >= 0]
        if table.empty and order:
            raise ModelError(f"The data have none of the combinations of {listed(order)} that at= asks for.")
        table[_WEIGHT] = 1.0
        for name, on in order.items():
            table[_WEIGHT] /= table.groupby(on)[name].transform("nunique") if on else 1
        return order, table


def _cell_sums(values: Floats, cell: Ints) -> Floats:
    return np.add.reduceat(values, np.flatnonzero(np.diff(cell, prepend=-1)))


def _is_covariate(fixed: FixedEffects, name: str) -> bool:
    """Whether a variable is held at its mean. A numeric column with two values counts as a factor."""
    return name not in fixed.design.levels and is_numeric(fixed.frame[name]) and fixed.frame[name].nunique() != 2


def _variables(known: list[str], names: str | Sequence[str]) -> list[str]:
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
        if name in fixed.design.levels:
            values[name] = list(fixed.design.levels[name])
        elif not _is_covariate(fixed, name):
            values[name] = sorted(column.unique()) if is_numeric(column) else list(factor(column).levels)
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
