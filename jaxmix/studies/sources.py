"""Finding and reading a study's TOML file, the user's own or a shipped one."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from jaxmix.errors import DataError, JaxmixError, suggestion
from jaxmix.studies import keys

SHIPPED = Path(__file__).with_name("shipped")

_PLAIN_KEYS = ("title", "replicates", "seed", "tests", "alpha", "criteria", "lrt")


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def locate(source: str | os.PathLike[str]) -> Path:
    """The file of a shipped study's name, or else of a path."""
    path = SHIPPED / f"{source}.toml" if source in shipped_names() else Path(source).expanduser()
    if not path.exists() or path.is_dir():
        hint = f" Nor is it a shipped study. {suggestion(source, shipped_names())}" if not path.suffix else ""
        raise DataError(f"There is no study file '{source}'.{hint}")
    return path


def read_text(source: str | os.PathLike[str]) -> str:
    try:
        return locate(source).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"Cannot read '{source}'. Save it as UTF-8, as TOML requires.") from error
    except OSError as error:
        raise DataError(f"Cannot read '{source}'. {error.strerror}.") from error


def read_source(source: Any) -> tuple[dict[str, Any], Path]:
    """Return the keys of a study, and the folder in which its relative paths start."""
    if not isinstance(source, str | os.PathLike):
        return keys.table({} if source is None else source, "The study"), Path.cwd()
    text = read_text(source)
    try:
        stated = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DataError(f"Cannot read '{source}' as TOML: {error}.{_hint(str(error), text)}") from error
    if not stated:
        raise DataError(f"'{source}' is empty. To start from an example, run: jaxmix study power-lmm --show")
    return stated, locate(source).absolute().parent


def _hint(error: str, text: str) -> str:
    """Explain the slips that an editor hides, or that come with pasted text."""
    if error.startswith(("Unescaped", "Invalid hex")):
        return " Write a path with / in place of \\, or put it in single quotes."
    if not (place := re.search(r"line (\d+), column (\d+)", error)):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    rest = line[int(place[2]) - 1 :]
    if not rest[:1].isascii() and not rest[0].isalnum():
        return f" That is a {unicodedata.name(rest[0], 'special character').lower()}. Type the plain one instead."
    if error.startswith("Invalid value") and re.match(r"True\b|False\b|TRUE\b|FALSE\b", rest):
        return " Write true and false in lower case."
    needs_quotes = rest[:1].isalpha() if error.startswith("Invalid value") else re.match(r"[^\W\x00-\x7f]|[:\[^]", rest)
    return f" The line is: {line.strip()[:80]}" + ("\nPut such a name or text in quotes." if needs_quotes else "")


@contextmanager
def noting_misplaced(stated: Mapping[str, Any]) -> Iterator[None]:
    """Explain the commonest slip in TOML where it is the cause of an error: a plain key written below a table."""
    try:
        yield
    except JaxmixError as error:
        for table, key in product(stated, _PLAIN_KEYS):
            if isinstance(stated[table], Mapping) and key in stated[table] and re.search(rf"\b{key}\b", str(error)):
                advice = f"If '{key}' is meant for the whole study, move it from [{table}] to above the first table."
                raise type(error)(f"{error} {advice}") from error
        raise
