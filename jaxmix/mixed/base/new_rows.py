"""Rows to predict, coded as the fitted rows are."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.columns import combine, factor, group_labels, numeric, positions
from jaxmix.data.frames import Data, as_frame, select
from jaxmix.errors import DataError, ModelError, suggestion
from jaxmix.formula.design import evaluate
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.inference.prediction import rows_to_predict
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.numerics.arrays import Bools, Floats, Ints

Random = bool | str | Sequence[str]
"""The groupings whose effects a prediction includes: all, none, or those named."""


class NewRows(NamedTuple):
    """The rows at the positions `kept` of `index`: those that are complete and whose mean the model determines.

    For each grouping, `values` has shape (effects, rows) and `seen` says where `codes` names a fitted group whose
    effects are to be used. `offset` holds the formula's offsets.
    """

    index: pd.Index
    kept: Ints
    x: Floats
    offset: Floats
    codes: list[Ints]
    values: list[Floats]
    seen: list[Bools]

    @property
    def seen_values(self) -> list[Floats]:
        return [values * seen for values, seen in zip(self.values, self.seen, strict=True)]

    def unseen_variance(self, design: MixedDesign, root: Floats, among: Sequence[int]) -> Floats:
        """The variance of the effects of the groupings `among` that are not used, given a root of their covariances."""
        total = np.zeros(len(self.kept))
        for index in among:
            span = design.spans[index]
            total += ((root[span, span].T @ self.values[index]) ** 2).sum(0) * ~self.seen[index]
        return total

    def numbers(self, data: Data, given: str | ArrayLike, what: str) -> Floats:
        """Read a column's name, an array or one number as a value for each kept row. A missing one is NaN."""
        if isinstance(given, str):
            column = select(as_frame(data, [given]), [given])[given]
        elif np.shape(given) in [(), (len(self.index),)]:
            column = pd.Series(np.broadcast_to(given, len(self.index)), index=self.index, name=what)
        else:
            raise DataError(f"{what} must have a value for each of the {len(self.index)} rows, not {np.shape(given)}.")
        column = column.iloc[self.kept]
        values, present = np.full(len(column), np.nan), column.notna().to_numpy()
        values[present] = numeric(column[present])
        return values

    def expand(self, values: Floats) -> Floats:
        """Give the kept rows their values, with NaN in the others."""
        full = np.full(len(self.index), np.nan)
        full[self.kept] = values
        return full


def chosen_groupings(design: MixedDesign, random: Random) -> list[int]:
    """The positions of the groupings that `random` selects."""
    if isinstance(random, bool | np.bool_):
        return list(range(len(design.groupings))) if random else []
    if not isinstance(random, Sequence):
        raise ModelError(f"random must be True, False or the names of grouping factors, not {random!r}.")
    return sorted({find_grouping(design, name) for name in ([random] if isinstance(random, str) else random)})


def find_grouping(design: MixedDesign, name: str) -> int:
    """The position of a grouping factor. `a:b` and `b:a` are the same one."""
    for index, grouping in enumerate(design.groupings):
        if set(grouping.name.split(":")) == set(str(name).split(":")):
            return index
    known = [grouping.name for grouping in design.groupings]
    raise ModelError(f"The model has no grouping factor '{name}'. {suggestion(name, known)}")


def needed_columns(design: MixedDesign, used: Iterable[int], varying: Iterable[int]) -> list[str]:
    """The columns of the fixed part and the offsets, the effects of the groupings `varying`, and the groups `used`."""
    effects = [recipe.expression for position in varying for recipe in design.groupings[position].recipes]
    names = [
        name for part in [design.fixed.expression, *effects, *design.source.formula.offsets] for name in part.variables
    ]
    return names + [name for position in used for name in design.groupings[position].columns]


def read_rows(design: MixedDesign, newdata: Data | None, used: Sequence[int], varying: Sequence[int] = ()) -> NewRows:
    """Code `newdata`, or the fitted rows. Only the columns that are needed must be there.

    The groupings `used` take their fitted effects. Those in `varying` only add their variance, so their groups need
    not be named. The others get values of zero.
    """
    groupings, formula = design.groupings, design.source.formula
    if newdata is None:
        index, offset = design.source.rows.frame.index, design.source.offset
        codes, values = [group.codes for group in groupings], [group.values for group in groupings]
        seen = [np.full(len(index), position in used) for position in range(len(groupings))]
        offset = np.zeros(len(index)) if offset is None else offset
        return NewRows(index, np.arange(len(index)), design.x, offset, codes, values, seen)

    needed = {*used, *varying}
    names = needed_columns(design, used, needed)
    index, rows = rows_to_predict(newdata, names)
    if rows is None:
        none = read_rows(design, None, used)
        empty: Any = ([part[..., :0] for part in parts] for parts in none[4:])
        return NewRows(index, none.kept[:0], none.x[:0], none.offset[:0], *empty)

    x, estimable = fixed_effects(design).estimable(design.fixed.matrix(rows.frame))
    offset = sum(
        (evaluate(term, rows.frame, design.source.rows.frame) for term in formula.offsets), np.zeros(len(rows))
    )
    codes, values = [], []
    for position, group in enumerate(groupings):
        own = _group_codes(design, group, rows.frame) if position in used else np.full(len(rows), -1)
        effects = group.values_for(rows.frame) if position in needed else np.zeros((group.width, len(rows)))
        codes.append(own[estimable])
        values.append(effects[:, estimable])
    known = ([np.maximum(own, 0) for own in codes], values, [own >= 0 for own in codes])
    return NewRows(index, rows.kept[estimable], x[estimable, int(design.has_cutpoints) :], offset[estimable], *known)


def fixed_effects(design: MixedDesign) -> FixedEffects:
    return FixedEffects(design.fixed, design.source.rows.frame, design.whole_basis, design.residual.whiten)


def _group_codes(design: MixedDesign, grouping: Grouping, frame: pd.DataFrame) -> Ints:
    """Each row's fitted group, or −1 for a new one."""
    if grouping.relatedness is not None:
        codes = combine([factor(frame[name]).codes for name in grouping.columns])
        return positions(group_labels(frame, grouping.columns, codes), grouping.relatedness.labels)[codes]
    examples = np.empty(grouping.count, int)
    examples[grouping.codes] = np.arange(len(grouping.codes))
    joint = []
    for name in grouping.columns:
        fitted, new = factor(design.source.rows.frame[name].iloc[examples]), factor(frame[name])
        joint.append(1 + np.concatenate([fitted.codes, positions(new.levels, fitted.levels)[new.codes]]))
    combined = combine(joint)
    group_of = np.full(combined.max() + 1, -1)
    group_of[combined[: grouping.count]] = np.arange(grouping.count)
    return group_of[combined[grouping.count :]]
