"""The options and the steps that several commands have in common."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer

from jaxmix.errors import JaxmixError

DataFile = Annotated[
    str,
    typer.Argument(
        metavar="DATA", help="A CSV, spreadsheet, Parquet, SPSS, Stata or SAS file, or - for standard input."
    ),
]
Encoding = Annotated[str, typer.Option(help="The encoding of the file's text, such as cp949, cp932 or cp1252.")]
Decimal = Annotated[str | None, typer.Option(help="The decimal mark, where the file leaves it open.")]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook.")]
Missing = Annotated[
    list[str] | None, typer.Option(help="A spelling of a missing value, in place of the usual ones; may be repeated.")
]
Distinct = Annotated[
    list[str] | None, typer.Option(help="Columns whose labels may differ by case alone, with commas between.")
]
Codes = Annotated[
    list[str] | None, typer.Option(help="Columns to read as numbers despite their value labels, with commas between.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

DEFAULT_ENCODING = "utf-8-sig"


def read_data(
    data: str,
    labels: Sequence[str],
    encoding: str,
    decimal: str | None,
    sheet: str | None,
    missing: list[str] | None,
    distinct: list[str] | None,
    codes: list[str] | None,
) -> Any:
    """Read a command's file with the options that all commands share."""
    from jaxmix.io.files import read_table

    declared = [*(distinct or []), *split_commas(distinct)]
    return read_table(
        data,
        labels=labels,
        encoding=encoding,
        decimal=decimal,
        sheet=sheet,
        missing=missing,
        distinct=declared,
        codes=split_commas(codes),
    )


def choice(word: str) -> str:
    """Spell a choice as the library does: Monte-Carlo is monte_carlo."""
    return word.lower().replace("-", "_")


def start_engine() -> None:
    """Keep compiled code between runs. Without a usable cache folder a command is only slower."""
    from jaxmix.numerics.compilation import enable_cache

    try:
        with suppress(OSError):
            enable_cache()
    except JaxmixError as error:
        print(f"Warning: {error}", file=sys.stderr)


def split_commas(values: list[str] | None, known: Any = ()) -> list[str]:
    """Split at commas, except in a value that is itself one of the `known`."""
    whole = set(known) if any("," in value for value in values or []) else set()
    parts = (part for value in values or [] for part in ([value] if value in whole else value.split(",")))
    return [part.strip() for part in parts if part.strip()]


def show(result: Any, as_json: bool, **options: Any) -> None:
    """Print a result's summary with its `options`, or its `to_dict()` as JSON, in which a missing number is null."""
    print(json.dumps(plain(result.to_dict()), indent=2, ensure_ascii=False) if as_json else result.summary(**options))


def plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
