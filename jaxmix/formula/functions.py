"""The functions that a formula may call. Nothing else can be reached from one."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from jaxmix.errors import listed, suggestion
from jaxmix.formula import bases
from jaxmix.formula.coding import CONTRASTS, Contrast
from jaxmix.formula.syntax import COMPARISONS, Node
from jaxmix.formula.tokens import fail
from jaxmix.numerics.arrays import namespace

Function = Callable[..., Any]


def of_one(name: str) -> Function:
    """NumPy's or JAX's function, without further arguments such as `out`, which would write into a column."""
    return lambda x: getattr(namespace(x), name)(x)


def of_two(name: str) -> Function:
    return lambda x, y: getattr(namespace(x, y), name)(x, y)


_ONE = "log2 log10 log1p exp expm1 sqrt square abs sign sin cos tan arcsin arccos arctan tanh floor ceil"
_FROM_NUMPY: dict[str, Function] = {
    **{name: of_one(name) for name in _ONE.split()},
    **{name: of_two(name) for name in ["power", "minimum", "maximum"]},
    "log": lambda x, base=np.e: namespace(x).log(x) / namespace(base).log(base),
    "round": lambda x, digits=0: namespace(x).round(x, int(np.clip(digits, -300, 300))),
    "clip": lambda x, low, high: namespace(x, low, high).clip(x, low, high),
    "where": lambda test, yes, no: namespace(test, yes, no).where(test != 0, yes, no),
}
_R_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "ceiling": "ceil", "ifelse": "where"}
_R_NAMES |= {"pmin": "minimum", "pmax": "maximum"}

ELEMENTWISE: dict[str, Function] = {
    **_FROM_NUMPY,
    **{f"np.{name}": function for name, function in _FROM_NUMPY.items()},
    **{r_name: _FROM_NUMPY[name] for r_name, name in _R_NAMES.items()},
    "as.numeric": lambda x: x,
}
"""Functions of numbers, row by row."""

HOST_ONLY = ("cr", "cc")
"""Functions that JAX cannot trace."""

LEARNING: dict[str, Function] = {
    **{name: getattr(bases, name) for name in ["center", "scale", "poly", "bs", "ns"]},
    **{name: bases.regression_spline(name) for name in HOST_ONLY},
    **{name: bases.summary(getattr(np, name)) for name in ["mean", "median", "min", "max"]},
    "sd": bases.summary(lambda x: np.sqrt(np.sum((x - x.mean()) ** 2) / (len(x) - 1))),
}
"""Functions of a state and a column of numbers."""

FACTORS: dict[str, Function] = {
    "C": lambda x, contrasts=None, *, levels=None: (x, contrasts, levels, None),
    "factor": lambda x, levels=None: (x, None, levels, None),
    "as.factor": lambda x: (x, None, None, None),
    "relevel": lambda x, ref: (x, None, None, ref),
}
"""Ways to ask for a factor. Each gives the values, the contrast, the order of the levels and the first of them."""

OTHERS: dict[str, Function] = {
    "I": lambda x: x,
    **{name: partial(Contrast, kind, None) for name, kind in CONTRASTS.items()},
    "Treatment": lambda reference=None: Contrast(base=reference),
    "contr.treatment": lambda base=None: Contrast(base=base),
}

FUNCTIONS = {**ELEMENTWISE, **LEARNING, **FACTORS, **OTHERS}
_signature = cache(inspect.signature)


def split_arguments(call: Node) -> tuple[list[Node], dict[str, Node]]:
    """Return the positional and the named arguments. The contrast in `C(x, Sum)` is no column but `Sum()`."""
    positional = [part for part in call.parts if part.kind != "keyword"]
    named = {part.text.replace(".", "_"): part.parts[0] for part in call.parts if part.kind == "keyword"}

    def contrast(node: Node) -> Node:
        return node._replace(kind="call") if node.kind == "column" and node.text in CONTRASTS else node

    if call.text == "C":
        return positional[:1] + [contrast(node) for node in positional[1:]], {k: contrast(v) for k, v in named.items()}
    return positional, named


def operands(node: Node) -> list[Node]:
    """The nodes whose values a node needs."""
    if node.kind != "call":
        return list(node.parts)
    positional, named = split_arguments(node)
    return [*positional, *named.values()]


def check_arithmetic(formula: str, node: Node) -> None:
    """Point to whatever cannot be computed, whatever the data are."""
    if node.kind == "call":
        _check_call(formula, node)
    for sign in node.signs:
        if sign.text in (":", "||"):
            hint = "Multiply with '*', and list numbers as c(1, 2, 3)." if sign.text == ":" else "Write '|' for 'or'."
            fail(formula, sign.start, f"'{sign.text}' is not arithmetic. {hint}")
    if node.is_chain(*COMPARISONS) and len(node.signs) > 1:
        fail(formula, node.signs[1].start, "Join two comparisons with '&', as in (0 < x) & (x < 1).")
    for part in operands(node):
        check_arithmetic(formula, part)


def _check_call(formula: str, call: Node) -> None:
    if call.text in ("offset", "cbind"):
        place = "as a term of its own: y ~ x + offset(z)" if call.text == "offset" else "as the whole response"
        fail(formula, call.start, f"{call.text}() can only stand {place}.")
    if call.text not in FUNCTIONS:
        fail(formula, call.start, f"A formula cannot call '{call.text}'. {suggestion(call.text[:50], FUNCTIONS)}")
    signature, hidden = _signature(FUNCTIONS[call.text]), int(call.text in LEARNING)
    positional, named = split_arguments(call)
    try:
        signature.bind(*[None] * hidden, *positional, **named)
    except TypeError as error:
        names = [name.replace("Boundary_", "Boundary.") for name in list(signature.parameters)[hidden:]]
        fail(formula, call.start, f"{call.text}() takes {listed(names) or 'no arguments'}: {error}.")
    if len(positional) + len(named) < len(call.parts):
        fail(formula, call.start, f"{call.text}() is given an argument twice.")
    if hidden and not positional:
        fail(formula, call.start, f"{call.text}() takes its column first, without 'x='.")
