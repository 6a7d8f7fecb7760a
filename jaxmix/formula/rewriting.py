"""A formula with some changes: other terms, as by R's `update`, or other codes for its factors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from jaxmix.data.columns import is_numeric
from jaxmix.errors import FormulaError, ModelError, suggestion
from jaxmix.formula.coding import read_contrast
from jaxmix.formula.functions import FUNCTIONS
from jaxmix.formula.parser import Formula
from jaxmix.formula.parts import GeneralizedFormula, parts_of
from jaxmix.formula.syntax import Node, parse
from jaxmix.formula.terms import parse_terms

_DOT = re.compile(r"""(`[^`]*`|"[^"]*"|'[^']*')|(?<![\w.])\.(?![\w.])""")
_OLD = "(as before)"


def updated(old: str, change: str) -> str:
    """The formula `change`, in which a dot stands for that side of `old`. A random term can be subtracted too."""
    if not isinstance(change, str):
        raise FormulaError(f"A change of formula is text such as '. ~ . + x', not a {type(change).__name__}.")
    left, right = parse(old).parts
    change = f". {change}" if change.lstrip().startswith("~") else change if "~" in change else f". ~ . {change}"
    tree = parse(_DOT.sub(lambda found: found[1] or f"`{_OLD}`", change))
    if not tree.is_chain("~") or len(tree.parts) != 2:
        raise FormulaError(f"'{change}' must have one '~', as in '. ~ . + x'.")
    before, whole = _sum(own for own in _summands(right) if not _stands_apart(own[1])), []
    fixed: list[tuple[str, Any]] = []
    for sign, part in _summands(tree.parts[1]):
        if sign == "+" and any(node.kind == "column" and node.text == _OLD for node in part.walk()):
            whole += [str(own) for _, own in _summands(right) if _stands_apart(own)]
        if not _stands_apart(part):
            text = str(part).replace(f"`{_OLD}`", f"({before})")
            if sign == "-" and _terms(text) and not _terms(text) & _terms(_sum(fixed)):
                raise FormulaError(f"'{old}' has no term {part} to take away.")
            fixed.append((sign, text))
        elif sign == "+":
            whole.append(str(part))
        elif str(part) in whole:
            whole.remove(str(part))
        else:
            raise FormulaError(f"'{old}' has no term {part} to take away.")
    terms = parse_terms(_sum(fixed))
    written = ["0"] * (() not in terms) + [":".join(map(str, term)) for term in terms if term]
    response = str(tree.parts[0]).replace(f"`{_OLD}`", str(left) if left.kind != "chain" else f"({left})")
    return f"{response} ~ {' + '.join([*(written or ['1']), *dict.fromkeys(whole)])}"


def _summands(side: Node) -> list[tuple[str, Node]]:
    if not side.is_chain("+", "-"):
        return [("+", side)]
    return list(zip(["+", *(sign.text for sign in side.signs)], side.parts, strict=True))


def _sum(summands: Any) -> str:
    return " ".join(["1", *(f"{sign} {part}" for sign, part in summands)])


def _terms(text: str) -> set[frozenset[str]]:
    return {frozenset(map(str, term)) for term in parse_terms(text) if term}


def _stands_apart(part: Node) -> bool:
    """Whether a summand is an offset, or a term with a bar."""
    inner = part.unbracketed()
    if inner.kind == "call" and inner.text not in FUNCTIONS:
        return inner.text == "offset" or any(own.is_chain("|", "||") for own in inner.parts[:1])
    return inner.is_chain("|", "||")


def with_contrasts(formula: Formula, contrasts: Any, frame: pd.DataFrame) -> Formula:
    """Code the factors of the fixed and the random terms by one contrast, or by a dict of them by column."""
    if contrasts is None:
        return formula
    if isinstance(contrasts, str):
        stated: Any = ((None, read_contrast(contrasts)),)
    elif isinstance(contrasts, Mapping):
        formulas = [formula, *parts_of(formula).values()]
        parts = [part for own in formulas for part in (own.fixed, *(term.effects for term in own.random))]
        known = dict.fromkeys(name for part in parts for name in part.variables)
        for name in contrasts:
            if name not in known:
                raise ModelError(f"contrasts names '{name}', which no term uses. {suggestion(name, known)}")
            is_number = is_numeric(frame[name]) and frame[name].dtype.kind != "b"
            if is_number and not any(name in part.categorical for part in parts):
                raise ModelError(f"contrasts names '{name}', which is numeric. Write C({name}) to make it a factor.")
        stated = tuple((name, read_contrast(own)) for name, own in contrasts.items())
    else:
        raise ModelError(f"contrasts must be a name such as 'sum', or a dict by column, not {contrasts!r}.")
    return _coded(formula, stated)


def _coded(formula: Formula, stated: Any) -> Formula:
    if isinstance(formula, GeneralizedFormula):
        formula = replace(formula, parts=tuple((name, _coded(part, stated)) for name, part in formula.parts))
    random = tuple(replace(term, effects=replace(term.effects, contrasts=stated)) for term in formula.random)
    return replace(formula, fixed=replace(formula.fixed, contrasts=stated), random=random)
