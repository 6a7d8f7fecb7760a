"""Computing the factors of a formula's terms from a frame."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import AS_CODES, Factor, check_not_numbers, factor, finite, is_numeric, numeric, recode
from jaxmix.data.frames import select
from jaxmix.errors import DataError, FormulaError, JaxmixError, listed
from jaxmix.formula.bases import Basis, State
from jaxmix.formula.coding import UNSTATED, Coded, Contrast, position, read_contrast
from jaxmix.formula.functions import ELEMENTWISE, FACTORS, LEARNING, OTHERS, of_one, of_two, split_arguments
from jaxmix.formula.syntax import Node
from jaxmix.formula.tokens import CONSTANTS
from jaxmix.numerics.arrays import Bools, Floats, namespace

_SIGNS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "^": "power", "**": "power"}
_SIGNS |= {"%%": "mod", "%/%": "floor_divide", "<": "less", ">": "greater", "<=": "less_equal", ">=": "greater_equal"}
_SIGNS |= {"==": "equal", "!=": "not_equal", "&": "logical_and", "|": "logical_or"}
_PREFIXES = {"+": "positive", "-": "negative", "!": "logical_not"}
TRUTHS = pd.Index([False, True])


class Evaluator:
    """Computes with one frame. It fills `levels`, `states` and `types` from the fitted data, and then obeys them."""

    contrasts: tuple[tuple[str | None, Contrast], ...] = ()
    """Those of an `Expression`."""

    def __init__(
        self, frame: pd.DataFrame, levels: dict[str, pd.Index], states: dict[str, State], types: Mapping[Any, Any] = {}
    ) -> None:
        self.frame, self.levels, self.states, self.types = frame, levels, states, dict(types)

    def term_factor(self, node: Node) -> Floats | Basis | Coded:
        """Compute one factor of a term. New data are taken as the fitted data were, whatever their own types."""
        with _own_errors(node):
            value = self._factor_value(node)
            return self._recoded(value, node) if isinstance(value, Coded) else value

    def _factor_value(self, node: Node) -> Floats | Basis | Coded:
        value = self.value(node)
        if isinstance(value, Basis | Coded):
            return value
        state = self.states.setdefault(f"use of {node}", {})
        if not state:
            state["use"] = _use(value)
        if state["use"] == "labels":
            return Coded(self.column_factor(value))
        values = self.per_row(value, node)
        if state["use"] == "numbers":
            return values
        return Coded(self.truths(values, node), logical=True)

    def _recoded(self, value: Coded, node: Node) -> Coded:
        """A contrast in the formula goes before one for the whole model."""
        column = node.parts[0] if node.is_call(*FACTORS) else node
        for name, contrast in self.contrasts:
            if name in (None, column.text) and value.contrast is UNSTATED:
                value = value._replace(contrast=contrast)
            elif name == column.text:
                raise ValueError(f"'{name}' has a contrast both in the formula and in contrasts=")
        if value.contrast.codes:
            value.columns("", False)
        return value

    def truths(self, values: Floats, node: Node) -> Factor:
        if not np.all((values == 0) | (values == 1)):
            raise DataError(f"'{node}' must be true or false in every row, as it is in the fitted data.")
        if node.kind == "column":
            self.levels.setdefault(node.text, TRUTHS)
        return Factor(values.astype(int), TRUTHS)

    def numbers(self, node: Node) -> Floats:
        """Compute one finite number for each row."""
        with _own_errors(node):
            return self.per_row(self.value(node), node)

    def per_row(self, value: Any, node: Node) -> Floats:
        values = self.floats(value)
        if isinstance(value, pd.Series):
            return values
        return finite(values if values.ndim else np.full(len(self.frame), values), f"'{node}'", self.frame.index)

    def floats(self, value: Any) -> Any:
        """Everything is computed in floating point, so no power can take long."""
        if isinstance(value, pd.Series):
            values = numeric(value, self.types.get(value.name))
            self.types.setdefault(value.name, value.dtype)
            return values
        if not isinstance(value, float | bool) and not hasattr(value, "dtype"):
            kinds = {str: f"the text '{value}'", list: "a list", Basis: "several columns", Coded: "a factor"}
            raise ValueError(f"one number for each row is needed, not {kinds.get(type(value), 'a contrast')}")
        return namespace(value).asarray(value, float)[()]

    def value(self, node: Node) -> Any:
        """A column stays a Series until something needs it as numbers or as labels."""
        match node.kind:
            case "column":
                return select(self.frame, [node.text])[node.text]
            case "number":
                return float(node.text)
            case "string":
                return node.text
            case "constant":
                return CONSTANTS[node.text]
            case "list":
                return [_scalar(self.value(part)) for part in node.parts]
            case "prefix":
                return of_one(_PREFIXES[node.text])(self.floats(self.value(node.parts[0])))
            case "call":
                return self.call(node)
        value = self.value(node.parts[0])
        for sign, part in zip(node.signs, node.parts[1:], strict=True):
            value = self.combine(sign.text, value, self.value(part))
        return value

    def combine(self, sign: str, left: Any, right: Any) -> Any:
        if sign == "%in%":
            return self.among(left, right if isinstance(right, list) else [_scalar(right)])
        if sign in ("==", "!="):
            left, right = (right, left) if isinstance(left, str | float) else (left, right)
            if isinstance(right, str) or (isinstance(right, float) and _has_labels(left)):
                return self.among(left, [right]) == (sign == "==")
        return of_two(_SIGNS[sign])(self.floats(left), self.floats(right))

    def among(self, value: Any, options: list[Any]) -> Bools:
        if not _has_labels(value):
            return namespace(value).isin(self.floats(value), np.array([self.floats(option) for option in options]))
        codes, levels = value.factor if isinstance(value, Coded) else self.column_factor(value)
        return namespace(codes).isin(codes, np.array([position(option, levels) for option in options]))

    def call(self, node: Node) -> Any:
        positional, named = split_arguments(node)
        values, options = [self.value(part) for part in positional], {k: self.value(v) for k, v in named.items()}
        if node.text == "as.numeric" and any(map(_has_labels, [*values, *options.values()])):
            raise ValueError(
                f"labels could stand for their values or for their ranks. Convert the column beforehand. {AS_CODES}"
            )
        if node.text in ELEMENTWISE:
            return ELEMENTWISE[node.text](*map(self.floats, values), **{k: self.floats(v) for k, v in options.items()})
        if node.text in FACTORS:
            return self.coded(node, *FACTORS[node.text](*values, **options))
        if node.text in LEARNING:
            x = self.per_row(values[0], positional[0])
            for option in [*values[1:], *options.values()]:
                if not isinstance(option, list):
                    _scalar(option)
            return LEARNING[node.text](self.states.setdefault(str(node), {}), x, *values[1:], **options)
        return OTHERS[node.text](*values, **options)

    def column_factor(self, column: pd.Series) -> Factor:
        name = str(column.name)
        if name in self.levels:
            return recode(column, self.levels[name])
        coded = factor(column)
        self.levels[name] = coded.levels
        return coded

    def coded(self, node: Node, x: Any, contrast: Any, order: Any, first: Any) -> Coded:
        if isinstance(x, Coded):
            codes, levels = x.factor
        elif isinstance(x, pd.Series):
            codes, levels = self.column_factor(x)
        else:
            is_logical = _use(x) == "logical"
            column = pd.Series(self.per_row(x, node), name=str(node)).astype(bool if is_logical else float)
            state = self.states.setdefault(str(node), {})
            codes, levels = recode(column, state["levels"]) if state else factor(column)
            state["levels"] = levels
        contrast = read_contrast(contrast) if isinstance(contrast, list) else contrast
        if not isinstance(contrast, Contrast | None):
            raise ValueError("the second argument is a contrast, such as Sum, Treatment('control') or c(-0.5, 0.5)")
        if contrast is not None and contrast.base is not None:
            position(contrast.base, levels)
        ranked = list(range(len(levels)))
        if first is not None:
            ranked.insert(0, ranked.pop(position(first, levels)))
        elif order is not None:
            ranked = [position(level, levels) for level in (order if isinstance(order, list) else [order])]
            if sorted(ranked) != list(range(len(levels))):
                raise ValueError(f"levels must list each of {listed(levels)} once")
        return Coded(Factor(np.argsort(ranked)[codes], levels[ranked]), contrast or UNSTATED)


def _has_labels(value: Any) -> bool:
    return isinstance(value, Coded) or (isinstance(value, pd.Series) and not is_numeric(value))


def _use(value: Any) -> str:
    if _has_labels(value):
        check_not_numbers(value, f"write C({value.name}) or declare the column categorical")
        return "labels"
    return "logical" if getattr(value, "dtype", np.dtype(float)).kind == "b" else "numbers"


def _scalar(value: Any) -> Any:
    if not isinstance(value, str | float | bool):
        raise ValueError("options and lists hold single numbers or labels in quotation marks, not columns")
    return value


@contextmanager
def _own_errors(node: Node) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except JaxmixError:
        raise
    except (ValueError, TypeError) as error:
        raise FormulaError(f"'{node}' cannot be computed: {str(error).rstrip('.')}.") from error
