"""The words of a formula, and errors that point to one of them."""

import re
import unicodedata
from typing import NamedTuple, NoReturn

from jaxmix.errors import FormulaError

CONSTANTS = {"TRUE": True, "FALSE": False, "True": True, "False": False}
MOST_CHARACTERS = 100_000
_MOST_SHOWN = 60

_WORD = r"[^\s`'\"~+\-*/:^|()\[\]{},=<>!&%;@#$?\\]"
_NUMBER = r"(?>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
_TOKEN = re.compile(
    rf"""`(?P<quoted>[^`]+)`
    |(?P<string>"[^"\\\n]*"|'[^'\\\n]*')
    |(?P<number>{_NUMBER}(?!{_WORD}))
    |(?P<name>{_WORD}+)
    |(?P<symbol>\|\||\*\*|%in%|%/%|%%|[=!<>]=|[~+\-*/:^|()\[\]{{}},=<>&!])
    |(?P<other>\S)""",
    re.VERBOSE,
)
CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    """A word or sign, and where it starts."""

    kind: str
    text: str
    start: int

    def is_symbol(self, *symbols: str) -> bool:
        return self.kind == "symbol" and self.text in symbols


def quote(name: str) -> str:
    """Write a column's name as a formula must hold it."""
    return name if name not in CONSTANTS and re.fullmatch(rf"(?![0-9.]){_WORD}+", name) else f"`{name}`"


def fail(formula: str, position: int, problem: str) -> NoReturn:
    """Raise an error that points to a place in the formula."""
    line = "".join(letter if letter.isprintable() else " " for letter in formula)
    before, after = line[:position], line[position:]
    before = before if len(before) <= _MOST_SHOWN else f"...{before[-_MOST_SHOWN:]}"
    after = after if len(after) <= _MOST_SHOWN else f"{after[:_MOST_SHOWN]}..."
    indent = " " * sum(map(_cells, unicodedata.normalize("NFC", before)))
    if wide := re.search("[～〜＋＊｜]", re.sub("`[^`]*`", "", formula)):
        problem += f" The full-width '{wide[0]}' counts as part of a name, so type any sign in half width."
    raise FormulaError(f"{problem}\n    {before}{after}\n    {indent}^")


def _cells(letter: str) -> int:
    """How many cells of a terminal a letter takes."""
    if unicodedata.category(letter) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(letter) in "WF" else 1


def tokenize(formula: str) -> list[Token]:
    """Split a formula into tokens, checking that its brackets and quotes are closed. The last token marks the end."""
    if len(formula) > MOST_CHARACTERS:
        fail(formula, MOST_CHARACTERS, f"A formula has at most {MOST_CHARACTERS:,} characters.")
    tokens: list[Token] = []
    opened: list[Token] = []
    for match in _TOKEN.finditer(formula):
        kind = str(match.lastgroup)
        token = Token(kind, match[kind], match.start())
        if kind == "other" and token.text in "`'\"":
            fail(formula, token.start, f"This {token.text} is never closed.")
        if kind == "other":
            fail(formula, token.start, f"A formula cannot hold '{token.text}'. Put a name that has it in `backticks`.")
        if token.is_symbol(*CLOSERS):
            opened.append(token)
        elif token.is_symbol(*CLOSERS.values()) and (not opened or CLOSERS[opened.pop().text] != token.text):
            fail(formula, token.start, f"This '{token.text}' closes nothing.")
        tokens.append(token)
    if opened:
        fail(formula, opened[-1].start, f"This '{opened[-1].text}' is never closed.")
    return [*tokens, Token("end", "", len(formula.rstrip()))]
