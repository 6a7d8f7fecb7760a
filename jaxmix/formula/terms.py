"""Wilkinson and Rogers' algebra, as R has it: `a * b`, `a / b` and `(a + b)^2` to lists of terms."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NoReturn

from jaxmix.formula.syntax import Node, parse
from jaxmix.formula.tokens import fail

MOST_TERMS = 5000
_MOST_STEPS = 1_000_000

Product = tuple[Node, ...]
"""The factors of one term. The intercept has none."""

_Terms = dict[frozenset[str], tuple[str, ...]]


@lru_cache(maxsize=256)
def parse_terms(text: str) -> tuple[Product, ...]:
    """Expand the text of an `Expression` into its terms."""
    return expand(text, parse(text))


def expand(formula: str, tree: Node) -> tuple[Product, ...]:
    """Return the terms in order of their degree, and otherwise as written. `formula` is what errors point into."""
    algebra = _Algebra(formula)
    terms = sorted(algebra.terms(tree, adding=True).values(), key=len)
    return ((),) * algebra.intercept + tuple(tuple(algebra.factors[name] for name in term) for term in terms)


class _Algebra:
    def __init__(self, formula: str) -> None:
        self.formula = formula
        self.intercept = True
        self.factors: dict[str, Node] = {}
        self.steps = 0

    def terms(self, node: Node, adding: bool) -> _Terms:
        """Expand a node. `adding` is false behind a minus, where 1 removes the intercept and 0 restores it."""
        if node.kind in ("column", "call", "{"):
            self.factors.setdefault(name := str(node), node)
            return {frozenset([name]): (name,)}
        if node.kind == "number" and float(node.text) in (0, 1):
            self.intercept = adding == bool(float(node.text))
            return {}
        if node.kind == "(" or (node.kind == "prefix" and node.text == "+"):
            return self.terms(node.parts[0], adding)
        if node.kind == "prefix" and node.text == "-":
            self.terms(node.parts[0], not adding)
            return {}
        if node.is_chain("+", "-"):
            return self.sum(node, adding)
        if node.is_chain("^", "**"):
            return self.power(node, adding)
        if node.is_chain(":", "*", "/", "%in%"):
            return self.product(node, adding)
        if node.kind == "chain":
            self.misplaced(node.signs[0].start, node.signs[0].text)
        if node.kind in ("string", "constant"):
            fail(self.formula, node.start, f"If {node} is a column, write it in backticks: `{node.text}`.")
        if node.kind == "number":
            fail(self.formula, node.start, "Only 0 and 1 are terms. Put arithmetic in I(), and a name in `backticks`.")
        return self.misplaced(node.start, node.text)

    def misplaced(self, position: int, sign: str) -> NoReturn:
        if sign in ("|", "||"):
            fail(
                self.formula, position, "A random term stands in its own brackets with one bar, as in '+ (x | group)'."
            )
        fail(self.formula, position, f"'{sign}' can only stand inside a function such as I().")

    def sum(self, node: Node, adding: bool) -> _Terms:
        total = self.terms(node.parts[0], adding)
        for sign, part in zip(node.signs, node.parts[1:], strict=True):
            if sign.text == "+":
                self.add(total, self.terms(part, adding).values(), part)
            else:
                for key in self.terms(part, not adding):
                    total.pop(key, None)
        return total

    def product(self, node: Node, adding: bool) -> _Terms:
        left = self.operand(node.parts[0], adding)
        for sign, part in zip(node.signs, node.parts[1:], strict=True):
            if sign.text in ("%%", "%/%"):
                self.misplaced(sign.start, sign.text)
            right = self.operand(part, adding)
            outer = [_union(left)] if sign.text == "/" else list(left.values())
            inner = [_union(right)] if sign.text == "%in%" else list(right.values())
            left = left if sign.text in ("*", "/") else {}
            if sign.text == "*":
                self.add(left, inner, part)
            self.add(left, (first + second for first in outer for second in inner), part)
        return left

    def power(self, node: Node, adding: bool) -> _Terms:
        base, order = self.operand(node.parts[0], adding), node.parts[1].unbracketed()
        if order.kind != "number" or not float(order.text).is_integer() or float(order.text) < 1:
            fail(self.formula, order.start, "The order of interactions is a whole number. Put arithmetic in I().")
        if len(base) == 1 and float(order.text) > 1:
            problem = f"Outside I() this crosses a term with itself and adds nothing. For a power, write I({node})."
            fail(self.formula, node.signs[0].start, problem)
        total = dict(base)
        for _ in range(min(int(float(order.text)), len(base)) - 1):
            known = list(total.values())
            self.add(total, (first + second for first in known for second in base.values()), node)
        return total

    def operand(self, node: Node, adding: bool) -> _Terms:
        terms = self.terms(node, adding)
        if not terms:
            fail(self.formula, node.start, "This holds no term to cross with another. Put arithmetic in I().")
        return terms

    def add(self, total: _Terms, terms: Iterable[tuple[str, ...]], node: Node) -> None:
        for term in terms:
            total.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
            self.steps += len(term)
            if len(total) > MOST_TERMS or self.steps > _MOST_STEPS:
                fail(self.formula, node.start, f"This expands past the limit of {MOST_TERMS:,} terms.")


def _union(terms: _Terms) -> tuple[str, ...]:
    return tuple(name for term in terms.values() for name in term)
