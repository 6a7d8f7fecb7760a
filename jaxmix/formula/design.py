"""Terms and a frame to a model matrix, and the same columns again for new data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import finite
from jaxmix.errors import DataError, SizeLimitError, listed
from jaxmix.formula.bases import Basis, State
from jaxmix.formula.coding import Coded, full_rank_parts
from jaxmix.formula.evaluation import Evaluator
from jaxmix.formula.parser import Expression
from jaxmix.formula.syntax import Node
from jaxmix.formula.terms import parse_terms
from jaxmix.numerics.arrays import Floats

MOST_COLUMNS = 5000
MOST_CELLS = 500_000_000

_Value = Floats | Basis | Coded


class Term(NamedTuple):
    """A term such as `a:log(x)`: its name, its factors (`a`, `log(x)`) and its columns in the model matrix."""

    name: str
    factors: tuple[str, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True)
class Design:
    """The recipe for a model matrix.

    `levels` has the levels of each variable that is used as a factor, and `states` what else the formula learned
    from the fitted data, such as a spline's knots.
    """

    expression: Expression
    names: tuple[str, ...]
    terms: tuple[Term, ...]
    levels: Mapping[str, pd.Index]
    states: Mapping[str, State]

    @property
    def variables(self) -> tuple[str, ...]:
        return self.expression.variables

    def matrix(self, frame: pd.DataFrame) -> Floats:
        """Build the same columns for other rows, which must be complete. An unseen level is an error."""
        if not len(frame):
            return np.empty((0, len(self.names)))
        return _build(self.expression, Evaluator(frame, dict(self.levels), dict(self.states)))[1]


def build_design(expression: Expression, frame: pd.DataFrame) -> tuple[Design, Floats]:
    """Return the recipe and the model matrix, of shape (rows, columns), for a frame from `complete_rows`."""
    return _build(expression, Evaluator(frame, {}, {}))


def evaluate(expression: Expression, frame: pd.DataFrame) -> Floats:
    """Compute a response or an offset: one finite number per row."""
    return Evaluator(frame, {}, {}).numbers(expression.tree)


def _build(expression: Expression, evaluator: Evaluator) -> tuple[Design, Floats]:
    rows = len(evaluator.frame)
    values: dict[str, _Value] = {}
    labels: dict[str, str] = {}
    spanned: set[frozenset[str]] = set()
    terms, blocks, width = [], [], 0
    for nodes in parse_terms(expression.text):
        keys, least = [str(node) for node in nodes], 1
        for key, node in zip(keys, nodes, strict=True):
            if key not in values:
                values[key], labels[key] = evaluator.term_factor(node), _label(node)
                _check_levels(labels[key], values[key])
            least *= _width(values[key])
            _check_size(expression, least, rows)
        factors = [key for key in keys if isinstance(values[key], Coded)]
        numbers = [key for key in keys if key not in factors]
        _check_size(expression, 2 ** len(factors), rows)  # Each subset of the factors takes a column somewhere.
        start = width
        for part in full_rank_parts(numbers, factors, spanned):
            blocks.append([(key, part.get(key, False)) for key in keys if key in part or key in numbers])
            width += math.prod(_width(values[key]) + full for key, full in blocks[-1])
        _check_size(expression, width, rows)
        named = tuple(labels[key] for key in keys)
        terms.append(Term(":".join(named) or "Intercept", named, tuple(range(start, width))))

    names: list[str] = []
    matrix = np.empty((width, rows))
    for block in blocks:
        names += _fill(matrix[len(names) :], [_columns(labels[key], values[key], full) for key, full in block])
    _check_result(names, matrix, evaluator.frame.index)
    return Design(expression, tuple(names), tuple(terms), evaluator.levels, evaluator.states), matrix.T


def _label(node: Node) -> str:
    """Name a factor as formulaic does: a column has backticks only inside a call."""
    return node.text if node.kind == "column" else str(node.parts[0] if node.kind == "{" else node)


def _width(value: _Value) -> int:
    if isinstance(value, Coded):
        return len(value.factor.levels) - 1
    return value.columns.shape[1] if isinstance(value, Basis) else 1


def _columns(label: str, value: _Value, full: bool) -> tuple[list[str], Floats]:
    """Return one factor's names and columns, of shape (columns, rows)."""
    if isinstance(value, Coded):
        names, by_level = value.columns(label, full)
        return names, by_level.take(value.factor.codes, axis=1)
    if isinstance(value, Basis):
        return [f"{label}[{index + 1}]" for index in range(_width(value))], value.columns.T
    return [label], value[None]


def _fill(out: Floats, factors: Sequence[tuple[list[str], Floats]]) -> list[str]:
    """Write all products of one column from each factor to the first rows of `out`, the first factor fastest."""
    block = factors[0][1] if factors else np.ones((1, 1))
    with np.errstate(all="ignore"):
        for _, columns in factors[1:]:
            block = (columns[:, None] * block).reshape(-1, out.shape[1])
    out[: len(block)] = block
    return [":".join(parts[::-1]) or "Intercept" for parts in product(*(names for names, _ in factors[::-1]))]


def _check_levels(label: str, value: _Value) -> None:
    if isinstance(value, Coded) and len(value.factor.levels) < 2:
        raise DataError(f"'{label}' has the single level {listed(value.factor.levels)}, so it can explain nothing.")


def _check_size(expression: Expression, width: int, rows: int) -> None:
    if width > MOST_COLUMNS or width * rows > MOST_CELLS:
        raise SizeLimitError(
            f"'{expression}' gives at least {min(width, 10**12):,} columns for {rows:,} rows, past the limit of "
            f"{MOST_COLUMNS:,} columns or {MOST_CELLS:,} cells. A factor with many levels belongs in a random term."
        )


def _check_result(names: list[str], matrix: Floats, index: pd.Index) -> None:
    if len(set(names)) < len(names):
        twice = next(name for position, name in enumerate(names) if name in names[:position])
        raise DataError(f"Two terms would both be named '{twice}'. Rename the column that has this name.")
    if not np.isfinite(matrix).all():
        for name, column in zip(names, matrix, strict=True):
            finite(column, f"The term '{name}'", index)
