"""Splitting an lme4 formula into its response, fixed part, offsets and random terms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from jaxmix.errors import FormulaError
from jaxmix.formula.coding import Contrast
from jaxmix.formula.functions import FACTORS, LEARNING, check_arithmetic, operands
from jaxmix.formula.syntax import Node, parse
from jaxmix.formula.terms import Product, expand
from jaxmix.formula.tokens import Token, fail, quote

STRUCTURES = {"us": False, "diag": False, "cs": False, "ar1": True}
"""The structures of random terms, and whether each is homogeneous by default."""

_OTHER_STRUCTURES = {
    "homdiag": "Write it as diag(..., hom=TRUE).",
    "homcs": "Write it as cs(..., hom=TRUE).",
    "hetar1": "Write it as ar1(..., hom=FALSE).",
    **dict.fromkeys(
        ["csh", "ar1h", "toep", "toeph", "ad", "adh", "sp_exp"],
        "This is a structure of residuals: give it as residual=, or use jaxmix.mmrm. A random term may be us(), "
        "diag(), cs() or ar1(), with hom=FALSE for a variance of each effect.",
    ),
}


@dataclass(frozen=True)
class Expression:
    """A part of a formula: its text, the columns that it names, and those that it only ever wraps in `C()`.

    `contrasts` code its factors where the text does not: each for a column, or under None for all.
    """

    text: str
    variables: tuple[str, ...]
    categorical: frozenset[str] = frozenset()
    contrasts: tuple[tuple[str | None, Contrast], ...] = ()

    def __str__(self) -> str:
        return self.text

    @cached_property
    def tree(self) -> Node:
        return parse(self.text)

    @property
    def code(self) -> str:
        """The text with its columns numbered, which is the same for `log(y)` and `log(z)`."""

        def numbered(node: Node) -> Node:
            if node.kind == "column" and node.text in self.variables:
                return node._replace(text=f"column{self.variables.index(node.text)}")
            return node._replace(parts=tuple(map(numbered, node.parts)))

        return str(numbered(self.tree))

    @property
    def is_column(self) -> bool:
        return self.tree.kind == "column"


@dataclass(frozen=True)
class RandomTerm:
    """`structure(effects | group)`, where the group is the combination of one or more columns.

    `(x | g)` has the structure "us", and `(x || g)` "diag". A `homogeneous` one gives all its effects one variance.
    """

    effects: Expression
    group: tuple[str, ...]
    structure: str = "us"
    homogeneous: bool = False

    def __str__(self) -> str:
        group = ":".join(map(quote, self.group))
        if self.structure in ("us", "diag") and not self.homogeneous:
            return f"({self.effects} {'|' if self.structure == 'us' else '||'} {group})"
        hom = "" if self.homogeneous == STRUCTURES[self.structure] else f", hom={str(self.homogeneous).upper()}"
        return f"{self.structure}({self.effects} | {group}{hom})"


@dataclass(frozen=True)
class Formula:
    """A parsed formula. `response` is empty for `~ x`, and has two entries for `cbind(a, b) ~ x`."""

    text: str
    response: tuple[Expression, ...]
    fixed: Expression
    offsets: tuple[Expression, ...]
    random: tuple[RandomTerm, ...]

    @property
    def response_columns(self) -> tuple[str, ...]:
        return _columns(self.response)

    @property
    def predictor_columns(self) -> tuple[str, ...]:
        """The columns that the right side computes with."""
        return _columns(self._predictors)

    @property
    def group_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for term in self.random for name in term.group))

    @property
    def label_columns(self) -> tuple[str, ...]:
        """The columns that serve only as groups or in `C()`, which a file's reader must keep as they are written."""
        parts = [*self.response, *self._predictors]
        computed = {name for part in parts for name in part.variables if name not in part.categorical}
        return tuple(name for name in dict.fromkeys(self.group_columns + _columns(parts)) if name not in computed)

    @property
    def _predictors(self) -> list[Expression]:
        return [self.fixed, *self.offsets, *(term.effects for term in self.random)]


def _columns(expressions: Sequence[Expression]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for expression in expressions for name in expression.variables))


def parse_formula(text: str, response: bool = True) -> Formula:
    """Parse `y ~ x + (x | g)`, or with `response=False` a one-sided formula such as `~ x`."""
    if not isinstance(text, str):
        raise FormulaError(f"A formula is text such as 'y ~ x + (1 | g)', not a {type(text).__name__}.")
    return _parse(text, response)


@lru_cache(maxsize=256)
def _parse(text: str, needs_response: bool) -> Formula:
    left, right = _sides(text, needs_response)
    fixed: list[tuple[Token, Node]] = []
    offsets, random = [], []
    plus = Token("symbol", "+", right.start)
    summands = zip((plus, *right.signs), right.parts, strict=True) if right.is_chain("+", "-") else [(plus, right)]
    for sign, part in summands:
        inner = part.unbracketed()
        is_random = part.kind == "(" and inner.is_chain("|", "||")
        is_random |= (
            inner.kind == "call" and any(own.is_chain("|", "||") for own in inner.parts[:1]) and _is_term(inner)
        )
        if not is_random and not inner.is_call("offset"):
            fixed.append((sign, part))
        elif sign.text == "-":
            fail(text, sign.start, "A random term or an offset cannot be subtracted.")
        elif is_random:
            random += _structured_terms(text, inner) if inner.kind == "call" else _random_terms(text, inner)
        else:
            offsets.append(_offset(text, inner))
    if not fixed or fixed[0][0].text == "-":
        fixed.insert(0, (plus, Node("number", "1", right.start)))
    signs, parts = zip(*fixed, strict=True)
    tree = Node("chain", "", right.start, parts, signs[1:]) if len(parts) > 1 else parts[0]
    terms = expand(text, tree)
    for term in terms:
        if left is not None and [str(node) for node in term] == [str(left)]:
            fail(text, term[0].start, "The response cannot also be a predictor.")
    response = () if left is None else _response(text, left)
    return Formula(text, response, _terms(text, tree, terms), tuple(dict.fromkeys(offsets)), tuple(random))


def _sides(text: str, needs_response: bool) -> tuple[Node | None, Node]:
    if text.rstrip().endswith("~"):
        fail(text, len(text.rstrip()), "Nothing follows the '~'. Write '~ 1' for an intercept alone.")
    tree = parse(text)
    left, right = None, tree
    if tree.is_chain("~") or (tree.kind == "prefix" and tree.text == "~"):
        left, right = tree.parts[0] if tree.signs else None, tree.parts[-1]
    tildes = [sign.start for node in tree.walk() for sign in node.signs if sign.text == "~"]
    tildes += [node.start for node in tree.walk() if node.kind == "prefix" and node.text == "~"]
    if len(tildes) > (right is not tree):
        fail(text, max(tildes), "A formula has one '~', outside all brackets.")
    if needs_response and left is None:
        fail(text, 0, "The formula needs a response and a '~', as in 'y ~ x'.")
    if left is not None and not needs_response:
        fail(text, 0, "This formula takes no response. Write it as '~ x'.")
    return left, right


def _uses(node: Node, wrapped: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield each column that a node names, and whether it is asked for as a factor there."""
    if node.kind == "column":
        yield node.text, wrapped
    for part in operands(node):
        yield from _uses(part, node.is_call(*FACTORS))


def _expression(tree: Node) -> Expression:
    uses = list(_uses(tree))
    variables = tuple(dict.fromkeys(name for name, _ in uses))
    return Expression(str(tree), variables, frozenset(variables) - {name for name, wrapped in uses if not wrapped})


def _terms(text: str, tree: Node, terms: Sequence[Product]) -> Expression:
    """A column that is only subtracted counts among the variables, as in R, so a misspelt one is noticed."""
    for node in {node.start: node for term in terms for node in term}.values():
        check_arithmetic(text, node)
    return _expression(tree)


def _arithmetic(text: str, node: Node) -> Expression:
    check_arithmetic(text, node)
    return _expression(node)


def _offset(text: str, call: Node) -> Expression:
    if len(call.parts) != 1 or call.parts[0].kind == "keyword":
        fail(text, call.start, "offset() takes one column or expression.")
    for node in call.walk():
        if node.is_call(*LEARNING):
            fail(text, node.start, f"In an offset, {node.text}() would differ for new data. Compute it beforehand.")
    return _arithmetic(text, call.parts[0])


def _response(text: str, node: Node) -> tuple[Expression, ...]:
    if node.is_call("cbind") and len(node.parts) != 2:
        fail(text, node.start, "cbind takes two columns: successes and failures.")
    parts = (
        [part.parts[0] if part.kind == "keyword" else part for part in node.parts] if node.is_call("cbind") else [node]
    )
    expressions = tuple(_arithmetic(text, part.unbracketed()) for part in parts)
    if not all(expression.variables for expression in expressions):
        fail(text, node.start, "The response names no column. Put a name that is a number or quoted in `backticks`.")
    return expressions


def _random_terms(text: str, bar: Node) -> list[RandomTerm]:
    if len(bar.signs) > 1:
        fail(text, bar.signs[1].start, "A random term stands in its own brackets with one bar, as in '+ (x | group)'.")
    left, right = bar.parts
    terms = expand(text, left)
    if not terms:
        fail(text, left.start, "This random term has no effects.")
    effects = _terms(text, left, terms)
    return [RandomTerm(effects, group, "us" if bar.signs[0].text == "|" else "diag") for group in _groups(text, right)]


def _is_term(call: Node) -> bool:
    """In a function of columns, such as `I(a | b)`, the bar means "or"."""
    return call.text in STRUCTURES or call.text in _OTHER_STRUCTURES


def _structured_terms(text: str, call: Node) -> list[RandomTerm]:
    (bar, *options), name = call.parts, call.text
    if name not in STRUCTURES:
        fail(text, call.start, _OTHER_STRUCTURES[name])
    if bar.signs[0].text == "||":
        fail(text, bar.signs[0].start, f"{name}() takes a single bar.")
    homogeneous = STRUCTURES[name]
    for position, option in enumerate(options):
        value = option.parts[0] if option.kind == "keyword" and option.text == "hom" else option
        if name == "us" or position or value.kind != "constant" or value.text.upper() not in ("TRUE", "FALSE"):
            fail(text, option.start, f"{name}() takes {'no option' if name == 'us' else 'only hom=TRUE or hom=FALSE'}.")
        homogeneous = value.text.upper() == "TRUE"
    return [replace(term, structure=name, homogeneous=homogeneous) for term in _random_terms(text, bar)]


def _groups(text: str, tree: Node) -> list[tuple[str, ...]]:
    """Expand `a/b` into `a` and `a:b`. A group is a factor anyway, so `factor(a)` is `a`."""
    for node in tree.walk():
        is_wrapped = node.is_call(*FACTORS) and [part.kind for part in node.parts] == ["column"]
        wrong = [sign.start for sign in node.signs if sign.text not in (":", "/")]
        if wrong or not (is_wrapped or node.kind in ("column", "chain", "(")):
            fail(text, min(wrong, default=node.start), "After the bar come only columns, joined by ':' or '/'.")
    return [tuple(dict.fromkeys(next(_uses(node))[0] for node in term)) for term in expand(text, tree) if term]
