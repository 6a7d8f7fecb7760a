"""Factors in a model matrix: their contrasts, and which of them a term must code in full."""

from collections.abc import Mapping, Sequence
from itertools import combinations, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import Factor, positions
from jaxmix.data.params import numbers
from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.formula.syntax import Node
from jaxmix.numerics.arrays import Floats

CONTRASTS = {name: name.lower() for name in ["Treatment", "Sum", "Helmert", "Diff", "Poly"]}
CONTRASTS |= {f"contr.{name}": name for name in [*CONTRASTS.values(), "SAS"]}
"""How a formula names each contrast, and how formulaic does."""


class Contrast(NamedTuple):
    """With `codes`, it is the user's own: for each column its name, the levels if they are named, and their values."""

    name: str = "treatment"
    base: Any = None
    codes: tuple[tuple[str, tuple[Any, ...] | None, tuple[float, ...]], ...] = ()


UNSTATED = Contrast("treatment")
"""That of a factor for which the formula names none."""


def read_contrast(stated: Any) -> Contrast:
    """Read a name, one column of codes, a matrix with a row for each level, or a dict of columns by their names.

    A column is a list in the order of the levels, or a dict by level.
    """
    if isinstance(stated, str):
        by_name = {name.lower(): kind for name, kind in CONTRASTS.items()} | {"sas": "SAS"}
        check_choice("contrast", stated.lower(), by_name)
        return Contrast(by_name[stated.lower()])
    if isinstance(stated, pd.DataFrame) or (isinstance(stated, Mapping) and all(map(np.iterable, stated.values()))):
        columns = dict(stated.items())
    elif isinstance(stated, Mapping | pd.Series) or not np.iterable(stated) or not any(map(np.iterable, stated)):
        columns = {1: stated}
    else:
        columns = dict(enumerate(zip_longest(*map(np.ravel, stated)), 1))
    codes = []
    for name, column in columns.items():
        is_named = isinstance(column, Mapping | pd.Series)
        values = [value for _, value in column.items()] if is_named else column
        values = numbers(values, "The codes of a factor", (max(np.size(values), 2),))
        codes.append((str(name), tuple(column.keys()) if is_named else None, tuple(values.tolist())))
    if not codes:
        raise ModelError("The codes of a factor need at least one column.")
    return Contrast("custom", None, tuple(codes))


def _custom_columns(contrast: Contrast, levels: pd.Index) -> tuple[list[str], Floats]:
    """As in R, too few columns are completed by orthonormal ones, so that every level keeps a mean of its own."""
    rows = [np.ones(len(levels))]
    for _, named, values in contrast.codes:
        order = np.arange(len(values)) if named is None else positions(levels, pd.Index(named))
        if (order < 0).any() or len(order) != len(levels):
            raise ValueError(f"the codes need one number for each of the levels {listed(levels)}")
        rows.append(np.array(values)[order])
    if np.linalg.matrix_rank(rows) < len(rows):
        raise ValueError("the codes are constant, or a column of them follows from the others")
    rest = np.linalg.qr(np.transpose(rows), mode="complete")[0].T[len(rows) :]
    names = [*(name for name, _, _ in contrast.codes), *map(str, range(len(rows), len(levels)))]
    return names, np.vstack([*rows[1:], *rest])


class Coded(NamedTuple):
    """A factor with its contrast. A logical one is named as a number is, wherever it takes one column."""

    factor: Factor
    contrast: Contrast = UNSTATED
    logical: bool = False

    def columns(self, name: str, full: bool) -> tuple[list[str], Floats]:
        """Return the names, and the value of each column at each level, of shape (columns, levels)."""
        levels = self.factor.levels.tolist()
        if full:
            return [f"{name}[{level}]" for level in levels], np.eye(len(levels))
        if self.contrast.name == "treatment":
            base = 0 if self.contrast.base is None else position(self.contrast.base, self.factor.levels)
            others = [index for index in range(len(levels)) if index != base]
            return [name if self.logical else f"{name}[T.{levels[i]}]" for i in others], np.eye(len(levels))[others]
        if self.contrast.codes:
            fields, matrix = _custom_columns(self.contrast, self.factor.levels)
            return [f"{name}[{field}]" for field in fields], matrix
        from formulaic.transforms.contrasts import ContrastsRegistry

        contrast = getattr(ContrastsRegistry, self.contrast.name)()
        # Levels count as equally spaced, as in R, whatever their labels.
        matrix = np.asarray(contrast.get_coding_matrix(list(range(len(levels)))), float)
        fields = contrast.get_coding_column_names(levels)
        return [contrast.get_factor_format(levels).format(name=name, field=field) for field in fields], matrix.T


def position(level: Any, levels: pd.Index) -> int:
    """Find a level that a formula names."""
    if not isinstance(level, str | float | bool):
        raise ValueError("a level is one number, or a label in quotation marks")
    level = int(level) if isinstance(level, float) and level.is_integer() else level
    found = int(positions(pd.Index([level]), levels)[0])
    if found < 0:
        raise ValueError(f"there is no level '{level}' among {listed(levels)}")
    return found


def full_rank_parts(
    covariates: Sequence[Node], factors: Sequence[Node], spanned: set[frozenset[Node]]
) -> list[dict[Node, bool]]:
    """Split a term into parts that add to the `spanned` ones without repeating them, and add them there.

    A part says of each factor in it whether it is coded in full or by contrasts. With contrasts a⁻, a:b spans 1, a⁻, b⁻
    and a⁻:b⁻. Those that no earlier term spans are merged by the rule x + x:a⁻ = x:a, as patsy and formulaic do.
    """
    parts: list[dict[Node, bool]] = []
    for size in range(len(factors) + 1):
        for subset in combinations(factors, size):
            if (key := frozenset([*covariates, *subset])) not in spanned:
                spanned.add(key)
                _merge(parts, dict.fromkeys(subset, False))
    return parts


def _merge(parts: list[dict[Node, bool]], part: dict[Node, bool]) -> None:
    for other in parts:
        if len(other) == len(part) - 1 and other.items() < part.items():
            (extra,) = part.keys() - other.keys()
            if not part[extra]:
                parts.remove(other)
                return _merge(parts, {**part, extra: True})
    return parts.append(part)
