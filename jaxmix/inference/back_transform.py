"""Undoing the transformation of a response, such as log(y + 1), one operation at a time from the outside in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError
from jaxmix.formula.evaluation import Evaluator
from jaxmix.formula.functions import split_arguments
from jaxmix.formula.syntax import Node
from jaxmix.numerics.arrays import Floats

Inverse = Callable[[Floats], tuple[Floats, Floats]]
"""A monotone function's values and its derivative."""


@dataclass(frozen=True)
class BackTransform:
    """`steps` lead from the transformed response to `response`."""

    response: str
    steps: tuple[Inverse, ...]

    def __call__(self, values: Floats) -> tuple[Floats, Floats]:
        slope = np.ones_like(values)
        with np.errstate(all="ignore"):
            for step in self.steps:
                values, own = step(values)
                slope = slope * own
        return values, slope


def back_transform(tree: Node, frame: pd.DataFrame) -> BackTransform:
    """Peel a response down to its column, or to an expression in several columns, such as a rate."""
    evaluator, node, steps = Evaluator(frame, {}, {}), tree, []
    while node.kind != "column" and (peeled := _peel(node, evaluator)):
        node, step = peeled
        steps.append(step)
    if node.kind != "column" and (node.kind == "call" or len(_columns(node)) < 2):
        raise ModelError(
            "scale='response' undoes logarithms, logits, powers, roots, arcsines, centring and arithmetic with "
            f"constants, but not {node}. Leave it out."
        )
    return BackTransform(str(node), tuple(steps))


def _columns(node: Node) -> set[str]:
    return {part.text for part in node.walk() if part.kind == "column"}


def _peel(node: Node, evaluator: Evaluator) -> tuple[Node, Inverse] | None:
    """The one operand of a node that varies, and the inverse of what the node does to it."""
    name = node.text.removeprefix("np.")
    if node.is_call("center", "scale") or node.kind in ("(", "{", "prefix") or node.is_call("I"):
        inner, outer = evaluator.numbers(node.parts[0]), evaluator.numbers(node)
        low, high = inner.argmin(), inner.argmax()
        slope = (inner[high] - inner[low]) / (outer[high] - outer[low])
        return None if name == "!" else (node.parts[0], partial(_linear, inner[low] - slope * outer[low], slope))
    if node.kind == "chain":
        if str(node) == f"{node.parts[0]} / (1 - {node.parts[0]})":
            return node.parts[0], _from_odds
        name, first = node.signs[-1].text, node._replace(parts=node.parts[:-1], signs=node.signs[:-1])
        operands = [first if first.signs else node.parts[0], node.parts[-1]]
    else:
        positional, named = split_arguments(node)
        operands = [*positional, *(named[key] for key in ("x", "y", "base") if key in named)]
    values = [evaluator.numbers(operand) for operand in operands]
    varying = [index for index, own in enumerate(values) if np.ptp(own) > 0]
    if len(varying) != 1:
        return None
    place, constant = varying[0], values[1 - varying[0]][0] if len(values) == 2 else np.e
    step = _inverse(name, place == 0, float(constant), values[place])
    return step and (operands[place], step)


def _inverse(name: str, first: bool, constant: float, operand: Floats) -> Inverse | None:
    """Undo `x name constant`, or without `first`, `constant name x`."""
    positive = bool(operand.min() >= 0)
    match name:
        case "+" | "-":
            sign = -1.0 if name == "-" else 1.0
            return partial(_linear, -sign * constant, 1.0) if first else partial(_linear, -sign * constant, sign)
        case "*":
            return partial(_linear, 0.0, 1 / constant)
        case "/" if first:
            return partial(_linear, 0.0, constant)
        case "/" if positive:
            return partial(_root, -1.0, constant)
        case "^" | "**" | "power" | "sqrt" | "square" if first and positive:
            return partial(_root, {"sqrt": 0.5, "square": 2.0}.get(name, constant), 1.0)
        case "log" | "log2" | "log10" if first:
            return partial(_exponential, np.log({"log2": 2.0, "log10": 10.0}.get(name, constant)))
    return {"log1p": _from_log1p, "asin": _sine, "arcsin": _sine}.get(name)


def _linear(intercept: float, slope: float, x: Floats) -> tuple[Floats, Floats]:
    return intercept + slope * x, np.full_like(x, slope)


def _exponential(rate: float, x: Floats) -> tuple[Floats, Floats]:
    return np.exp(rate * x), rate * np.exp(rate * x)


def _root(power: float, factor: float, x: Floats) -> tuple[Floats, Floats]:
    """Undo factor × y^power. A value that no y gives stands for the end of y's range: zero, or infinity."""
    base = np.maximum(x / factor, 0.0)
    return base ** (1 / power), base ** (1 / power - 1) / (power * factor)


def _from_log1p(x: Floats) -> tuple[Floats, Floats]:
    return np.expm1(x), np.exp(x)


def _from_odds(x: Floats) -> tuple[Floats, Floats]:
    return 1 / (1 + 1 / x), (1 + x) ** -2.0


def _sine(x: Floats) -> tuple[Floats, Floats]:
    angle = np.clip(x, -np.pi / 2, np.pi / 2)
    return np.sin(angle), np.cos(angle)
