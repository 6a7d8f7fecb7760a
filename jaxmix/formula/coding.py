"""Factors in a model matrix: their contrasts, and which of them a term must code in full."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import Factor, positions
from jaxmix.errors import listed
from jaxmix.formula.syntax import Node
from jaxmix.numerics.arrays import Floats

CONTRASTS = {name: name.lower() for name in ["Treatment", "Sum", "Helmert", "Diff", "Poly"]}
CONTRASTS |= {f"contr.{name}": name for name in [*CONTRASTS.values(), "SAS"]}
"""How a formula names each contrast, and how formulaic does."""


class Contrast(NamedTuple):
    name: str = "treatment"
    base: Any = None


class Coded(NamedTuple):
    """A factor with its contrast. A logical one is named as a number is, wherever it takes one column."""

    factor: Factor
    contrast: Contrast = Contrast()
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
    numbers: Sequence[Node], factors: Sequence[Node], spanned: set[frozenset[Node]]
) -> list[dict[Node, bool]]:
    """Split a term into parts that add to the `spanned` ones without repeating them, and add them there.

    A part says of each factor in it whether it is coded in full or by contrasts. With contrasts a⁻, a:b spans 1, a⁻, b⁻
    and a⁻:b⁻. Those that no earlier term spans are merged by the rule x + x:a⁻ = x:a, as patsy and formulaic do.
    """
    parts: list[dict[Node, bool]] = []
    for size in range(len(factors) + 1):
        for subset in combinations(factors, size):
            if (key := frozenset([*numbers, *subset])) not in spanned:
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
