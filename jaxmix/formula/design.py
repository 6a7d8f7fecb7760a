"""Terms and a frame to a model matrix, and the same columns again for new data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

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
from jaxmix.numerics.arrays import Floats, namespace

MOST_COLUMNS = 5000
MOST_CELLS = 500_000_000

type _Value = Floats | Basis | Coded
Block = tuple[tuple[Node, bool], ...]
"""Factors whose columns are multiplied, each with whether it is coded in full and not by contrasts."""


class Term(NamedTuple):
    """A term such as `a:log(x)`: its name, its factors (`a`, `log(x)`) and its columns in the model matrix."""

    name: str
    factors: tuple[str, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True)
class Design:
    """The recipe for a model matrix.

    `levels` has the levels of each variable that is used as a factor, `types` the dtype of each other one, and
    `states` what else the formula learned from the fitted data, such as a spline's knots. The matrix is its `blocks`
    side by side.
    """

    expression: Expression
    names: tuple[str, ...]
    terms: tuple[Term, ...]
    levels: Mapping[str, pd.Index]
    states: Mapping[str, State]
    types: Mapping[str, Any]
    blocks: tuple[Block, ...]

    @property
    def variables(self) -> tuple[str, ...]:
        return self.expression.variables

    def matrix(self, frame: pd.DataFrame) -> Floats:
        """Build the same columns for other rows, which must be complete. An unseen level is an error."""
        if not len(frame):
            return np.empty((0, len(self.names)))
        return _build(self.expression, Evaluator(frame, dict(self.levels), dict(self.states), self.types))[1]


def build_design(
    expression: Expression, frame: pd.DataFrame, states: Mapping[str, State] = {}
) -> tuple[Design, Floats]:
    """Return the recipe and the model matrix, of shape (rows, columns), for a frame from `complete_rows`.

    `states` are taken from another recipe in place of being learned.
    """
    return _build(expression, Evaluator(frame, {}, dict(states)))


def evaluate(expression: Expression, frame: pd.DataFrame, fitted: pd.DataFrame | None = None) -> Floats:
    """Compute a response or an offset: one finite number per row. For new data, also give the `fitted` frame."""
    return Evaluator(frame, {}, {}, {} if fitted is None else fitted.dtypes.to_dict()).numbers(expression.tree)


def _build(expression: Expression, evaluator: Evaluator) -> tuple[Design, Floats]:
    rows, evaluator.contrasts = len(evaluator.frame), expression.contrasts
    values: dict[Node, _Value] = {}
    spanned: set[frozenset[Node]] = set()
    terms, blocks, width = [], [], 0
    for nodes in parse_terms(expression.text):
        least = 1
        for node in nodes:
            if node not in values:
                values[node] = evaluator.term_factor(node)
                _check_levels(node, values[node])
            least *= _width(values[node])
            _check_size(expression, least, rows)
        factors = [node for node in nodes if isinstance(values[node], Coded)]
        numbers = [node for node in nodes if node not in factors]
        _check_size(expression, 2 ** len(factors), rows)  # Each subset of the factors takes a column somewhere.
        start = width
        for part in full_rank_parts(numbers, factors, spanned):
            blocks.append(tuple((node, part.get(node, False)) for node in nodes if node in part or node in numbers))
            width += math.prod(_width(values[node]) + full for node, full in blocks[-1])
        _check_size(expression, width, rows)
        named = tuple(map(_label, nodes))
        terms.append(Term(":".join(named) or "Intercept", named, tuple(range(start, width))))

    names: list[str] = []
    matrix = np.empty((width, rows))
    for block in blocks:
        crossed = [factor_columns(node, values[node], full) for node, full in block]
        own = [":".join(parts[::-1]) or "Intercept" for parts in product(*(labels for labels, _ in crossed[::-1]))]
        matrix[len(names) : len(names) + len(own)] = interaction([columns for _, columns in crossed])
        names += own
    _check_result(names, matrix, evaluator.frame.index)
    learned = evaluator.levels, evaluator.states, evaluator.types
    return Design(expression, tuple(names), tuple(terms), *learned, tuple(blocks)), matrix.T


def _label(node: Node) -> str:
    """Name a factor as formulaic does: a column has backticks only inside a call."""
    return node.text if node.kind == "column" else str(node.parts[0] if node.kind == "{" else node)


def _width(value: _Value) -> int:
    if isinstance(value, Coded):
        return len(value.factor.levels) - 1
    return len(value.columns) if isinstance(value, Basis) else 1


def factor_columns(node: Node, value: _Value, full: bool) -> tuple[list[str], Floats]:
    """Return one factor's names and columns, of shape (columns, rows)."""
    label = _label(node)
    if isinstance(value, Coded):
        names, by_level = value.columns(label, full)
        return names, namespace(value.factor.codes).take(by_level, value.factor.codes, axis=1)
    if isinstance(value, Basis):
        return [f"{label}[{index + 1}]" for index in range(_width(value))], value.columns
    return [label], value[None]


def interaction(factors: Sequence[Floats]) -> Any:
    """Return all products of one column from each factor, the first factor fastest. Of no factors, that is 1."""
    block = factors[0] if factors else np.ones(())
    with np.errstate(all="ignore"):
        for columns in factors[1:]:
            products = columns[:, None] * block[None]
            block = products.reshape(-1, *products.shape[2:])
    return block


def _check_levels(node: Node, value: _Value) -> None:
    if isinstance(value, Coded) and len(value.factor.levels) < 2:
        level = listed(value.factor.levels)
        raise DataError(f"'{_label(node)}' has the single level {level}, so it can explain nothing.")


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
