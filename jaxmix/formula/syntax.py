"""A formula's tokens to a tree, with R's precedence. No part of a formula is ever run as Python."""

from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from jaxmix.formula.tokens import CLOSERS, CONSTANTS, Token, fail, quote, tokenize

COMPARISONS = ("==", "!=", "<", ">", "<=", ">=")
_LEVELS = [("~",), ("|", "||"), ("&",), ("!",), COMPARISONS, ("+", "-"), ("*", "/"), ("%in%", "%%", "%/%"), (":",)]
_BINDING = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs if sign != "!"}
_POWER = len(_LEVELS)
_BINDING |= {"^": _POWER, "**": _POWER}
_PREFIX_BINDING = {"~": 1, "!": _BINDING["=="], "+": _POWER, "-": _POWER}
_MOST_DEPTH = 60
_TOO_DEEP = "The formula is nested too deeply here."


class Node(NamedTuple):
    """A part of a formula.

    `kind` is one of the leaves "column", "number", "string" and "constant"; "call" or "keyword", named by `text`;
    "(" or "{"; "list" or "prefix", opened by `text`; or "chain": `parts` joined by `signs` that bind equally.
    """

    kind: str
    text: str
    start: int
    parts: tuple["Node", ...] = ()
    signs: tuple[Token, ...] = ()

    def __str__(self) -> str:
        """The one spelling, whatever spaces were typed. It is formulaic's, and names the terms."""
        inner = [str(part) for part in self.parts]
        match self.kind:
            case "column":
                return quote(self.text)
            case "string":
                return f'"{self.text}"' if "'" in self.text else f"'{self.text}'"
            case "call":
                return f"{self.text}({', '.join(inner)})"
            case "keyword":
                return f"{self.text}={inner[0]}"
            case "(" | "{":
                return self.kind + inner[0] + CLOSERS[self.kind]
            case "list":
                return self.text + ", ".join(inner) + CLOSERS[self.text[-1]]
            case "prefix":
                return self.text + inner[0]
            case "chain":
                signs = [{":": ":", "^": " ** "}.get(sign.text, f" {sign.text} ") for sign in self.signs]
                return inner[0] + "".join(sign + part for sign, part in zip(signs, inner[1:], strict=True))
        return self.text

    def is_chain(self, *signs: str) -> bool:
        return self.kind == "chain" and self.signs[0].text in signs

    def is_call(self, *names: str) -> bool:
        return self.kind == "call" and self.text in names

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def unbracketed(self) -> "Node":
        return self.parts[0].unbracketed() if self.kind == "(" else self


def parse(formula: str) -> Node:
    """Read a whole formula, or a part of one."""
    parser = _Parser(formula)
    tree = parser.expression(0, 0)
    parser.expect("")
    level = [tree]
    for _ in range(_MOST_DEPTH):
        level = [part for node in level for part in node.parts]
    if level:
        fail(formula, level[0].start, _TOO_DEEP)
    return tree


class _Parser:
    """Precedence climbing. A run of equal signs becomes one flat chain, so a long sum needs no deep recursion."""

    def __init__(self, formula: str) -> None:
        self.formula = formula
        self.waiting = tokenize(formula)[::-1]

    def binding(self) -> int:
        """How tightly the next token binds, or -1 if it is no sign between two terms."""
        return _BINDING.get(self.waiting[-1].text, -1) if self.waiting[-1].kind == "symbol" else -1

    def expression(self, weakest: int, depth: int) -> Node:
        if depth > _MOST_DEPTH:
            self.fail(_TOO_DEEP)
        tree = self.operand(depth + 1)
        while (level := self.binding()) >= weakest:
            parts, signs = [tree], []
            while self.binding() == level:
                signs.append(self.waiting.pop())
                parts.append(self.expression(min(level + 1, _POWER), depth + 1))
            tree = Node("chain", "", tree.start, tuple(parts), tuple(signs))
        return tree

    def operand(self, depth: int) -> Node:
        if self.waiting[-1].kind in ("end", "symbol") and not self.waiting[-1].is_symbol(*CLOSERS, *_PREFIX_BINDING):
            self.fail("A term is missing here.")
        token = self.waiting.pop()
        if token.is_symbol(*_PREFIX_BINDING):
            return Node("prefix", token.text, token.start, (self.expression(_PREFIX_BINDING[token.text], depth),))
        if token.is_symbol("["):
            return Node("list", "[", token.start, self.arguments("]", depth, named=False))
        if token.kind == "symbol":
            inner = self.expression(0, depth)
            self.expect(CLOSERS[token.text])
            return Node(token.text, "", token.start, (inner,))
        if token.kind == "name" and self.waiting[-1].is_symbol("("):
            self.waiting.pop()
            if token.text == "c":
                return Node("list", "c(", token.start, self.arguments(")", depth, named=False))
            return Node("call", token.text, token.start, self.arguments(")", depth))
        if token.kind == "name" and token.text == ".":
            fail(self.formula, token.start, "'.' for all other columns is not supported. Name the columns.")
        if token.kind == "name" and token.text in CONSTANTS:
            return Node("constant", token.text, token.start)
        if token.kind == "string":
            return Node("string", token.text[1:-1], token.start)
        return Node("number" if token.kind == "number" else "column", token.text, token.start)

    def arguments(self, closer: str, depth: int, named: bool = True) -> tuple[Node, ...]:
        found: list[Node] = []
        while not self.waiting[-1].is_symbol(closer):
            if found:
                self.expect(",")
            if self.waiting[-1].kind == "name" and self.waiting[-2].is_symbol("=") and named:
                name, _ = self.waiting.pop(), self.waiting.pop()
                value = self.expression(0, depth)
                if value.kind == "column" and value.text in ("T", "F") and name.text not in ("x", "yes", "no"):
                    value = Node("constant", "TRUE" if value.text == "T" else "FALSE", value.start)
                found.append(Node("keyword", name.text, name.start, (value,)))
            else:
                found.append(self.expression(0, depth))
        self.waiting.pop()
        return tuple(found)

    def expect(self, symbol: str) -> None:
        token = self.waiting[-1]
        if token.kind in ("symbol", "end") and token.text == symbol:
            self.waiting.pop()
        elif token.is_symbol("="):
            self.fail("'=' cannot stand here. The response is followed by '~', and a comparison is written '=='.")
        elif token.is_symbol(",", "[", "!"):
            self.fail(f"'{token.text}' cannot stand here. Put a name that has it in `backticks`.")
        else:
            self.fail("A sign such as '+' is missing here. Put a name with spaces in `backticks`.")

    def fail(self, problem: str) -> NoReturn:
        fail(self.formula, self.waiting[-1].start, problem)
