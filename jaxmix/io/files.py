"""Reading and writing data files."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmix.data.spelling import tidy
from jaxmix.data.totals import check_totals
from jaxmix.errors import DataError, SizeLimitError, check_choice, suggestion
from jaxmix.io.cells import RUNS_AS_FORMULA, Conventions, typed_frame, unescaped
from jaxmix.io.delimited import split_text
from jaxmix.io.layout import find_table
from jaxmix.io.marked_totals import check_marked_totals
from jaxmix.io.packages import package_format, read_package
from jaxmix.io.parquet import read_parquet
from jaxmix.io.workbooks import read_sheet, workbook_bytes
from jaxmix.progress import waiting

MOST_BYTES = 2_000_000_000
_NAME_THE_ENCODING = (
    "Name its encoding, such as cp949, cp932, cp1252 or utf-16, with --encoding (in Python, encoding=)."
)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_NOT_READ = {
    rb"\*\*COMPRESSED\*\*": "It is a SAS CPORT file, which only SAS reads. Export it with the XPORT engine.",
    rb"\0{12}\xc2\xea\x81\x63": "It is a SAS catalog of value labels. Give the .sas7bdat file beside it.",
    rb".{8}ENCRYPTEDSAV": "It is a password-protected SPSS file. Save it without the password.",
    rb".{40}ASCII SPSS PORT FILE": "It is an SPSS portable file. Save it as .sav.",
    rb"(?:RD[XA]\d\n)?X\n\0\0\0[\x02\x03]": "It is a data file of R. Save the frame there with write.csv.",
    rb"ARROW1\0|FEA1": "It is a Feather file. Save it as Parquet or CSV.",
    rb"BZh\d1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "It is compressed, and not by gzip. Unpack it.",
    rb"%PDF-": "It is a PDF document. Ask for the data as a spreadsheet or CSV.",
    rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:\?xml|!doctype|html|table)[\s>]": "It is a web page or XML, whatever its name. "
    "Open it in a spreadsheet program and save it as .xlsx or CSV.",
}


def read_table(
    source: str | os.PathLike[str],
    *,
    labels: Iterable[str] | None = None,
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
    sheet: str | None = None,
    missing: Iterable[str] | None = None,
    distinct: Iterable[str] = (),
    codes: Iterable[str] = (),
) -> pd.DataFrame:
    """Read a text, spreadsheet, Parquet, SPSS, Stata or SAS file, gzipped or not, or standard input for "-".

    The columns in `labels` name groups: they are kept as written, and may be absent. Those in `distinct` are labels
    too, and become categorical, which lets them differ by case alone. `missing` replaces the usual spellings of a
    missing value. A column with value labels is a factor, unless it is among the `codes`, which keep their numbers.
    The index holds each row's line in the file, so that a message about a row points to it.
    """
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"read_table takes a file's path, not a {type(source).__name__}.")
    if decimal is not None:
        check_choice("decimal mark", decimal, [".", ","])
    declared = _words(distinct)
    groups = None if labels is None and not declared else _words(() if labels is None else labels) | declared
    rules = Conventions(groups, decimal, None if missing is None else _words(missing), declared, codes=_words(codes))
    try:
        with waiting("read_table"):
            frame = _read(source, encoding, sheet, rules)
        for name in sorted(set(rules.codes) - set(frame.columns)):
            raise DataError(f"It has no column '{name}' to take the codes of. {suggestion(name, frame.columns)}")
    except DataError as error:
        name = "standard input" if source == "-" else f"'{source}'"
        raise DataError(f"Cannot read {name}. {error}") from error.__cause__
    return frame.astype(dict.fromkeys(declared & set(frame.columns), "category")) if declared else frame


def _read(source: str | os.PathLike[str], encoding: str, sheet: str | None, rules: Conventions) -> pd.DataFrame:
    content = _content(source)
    if form := package_format(content):
        path = None if source == "-" else Path(source).expanduser()
        return read_package(content, form, path, None if encoding == "utf-8-sig" else encoding, rules)
    if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
        frame = read_parquet(content, rules)
    elif content.startswith(_WORKBOOKS):
        frame = typed_frame(find_table(read_sheet(content, sheet)), rules)
    else:
        frame = _read_text(_as_utf8(content, encoding), rules)
    check_totals(frame)
    check_marked_totals(frame)
    return frame


def read_relationships(
    source: str | os.PathLike[str], *, encoding: str = "utf-8-sig", decimal: str | None = None, **options: Any
) -> pd.DataFrame:
    """Read a pedigree as `read_table` does, or a matrix whose header and first column hold labels, even numbers."""
    try:
        content = _content(source)
        is_binary = content.startswith((b"PAR1", *_WORKBOOKS)) or package_format(content)
        text = b"" if is_binary else _as_utf8(content, encoding)
        header = text[: text.find(b"\n")].decode()
        if text and not re.search(r"\bsire\b", header, re.IGNORECASE):
            separator = max(",;\t", key=header.count) if re.search("[,;\t]", header) else r"\s+"
            mark = decimal or ("," if separator != "," and b"," in text[len(header.encode()) :] else ".")
            frame = pd.read_csv(
                io.BytesIO(text), sep=separator, decimal=mark, converters={0: str}, header=None, skiprows=1
            )
            names = pd.read_csv(io.StringIO(header), sep=separator, header=None, dtype=str, na_filter=False).iloc[0]
            labels = tidy(names.tolist()[-(frame.shape[1] - 1) :])
            return frame.iloc[:, 1:].set_axis(tidy(frame[0].tolist())).set_axis(labels, axis=1)
    except ValueError as error:
        raise DataError(f"Cannot read '{source}'. {error}") from error.__cause__
    return read_table(source, encoding=encoding, decimal=decimal, **{**options, "labels": ["id", "sire", "dam"]})


def _read_text(encoded: bytes, rules: Conventions) -> pd.DataFrame:
    def read(parse: bool) -> pd.DataFrame:
        grid, separator = split_text(encoded, rules.missing_numbers, parse)
        table = find_table(grid)
        table = table._replace(names=[unescaped(name) for name in table.names])
        return typed_frame(table, replace(rules, separator=separator))

    with suppress(DataError):  # Labels, and messages about a cell, need every cell as it is written.
        return read(parse=True)
    return read(parse=False)


def _words(given: Iterable[str]) -> set[str]:
    return set(tidy([given] if isinstance(given, str) else [str(word) for word in given]))


def _content(source: str | os.PathLike[str]) -> bytes:
    try:
        if source == "-":
            content = sys.stdin.buffer.read(MOST_BYTES + 1)
        else:
            with open(os.path.expanduser(source), "rb") as file:
                content = file.read(MOST_BYTES + 1)
        if content.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{getattr(error, 'strerror', None) or error}.") from error
    if len(content) > MOST_BYTES:
        raise SizeLimitError(f"'{source}' is past the limit of {MOST_BYTES:,} bytes. Keep only the columns in use.")
    for signature, message in _NOT_READ.items():
        if re.match(signature, content[:1000], re.DOTALL):
            raise DataError(message)
    return content


def _as_utf8(content: bytes, encoding: str) -> bytes:
    not_text = f"It is not {encoding.removesuffix('-sig')} text"
    try:
        text = content.decode(encoding)
    except LookupError as error:
        raise DataError(f"There is no encoding '{encoding}'. {_NAME_THE_ENCODING}") from error
    except UnicodeError as error:
        raise DataError(f"{not_text}. {_NAME_THE_ENCODING}") from error
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise DataError(f"{not_text}, or it is damaged: line {line} holds a zero byte. {_NAME_THE_ENCODING}")
    content = content if encoding in ("utf-8", "utf-8-sig") else text.encode()
    del text
    content = content.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")
    if not content or content.isspace():
        raise DataError("The file is empty.")
    return content


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str] | None = None) -> None:
    """Write a frame without its index as CSV, TSV or Excel, by the suffix, or as CSV to standard output for None.

    Text that a spreadsheet would run as a formula stays text. The file appears whole or not at all, and replaces any
    file of that name, so the caller asks first.
    """
    if path is None:
        sys.stdout.write(_delimited(frame, ","))
        return
    target = Path(path).expanduser().resolve()
    suffix = target.suffix.lower()
    if suffix in (".xls", ".ods", ".parquet", ".gz", ".sav", ".dta", ".sas7bdat", ".xpt"):
        raise DataError(f"Cannot write '{path}'. End its name in .csv, .tsv or .xlsx.")
    if suffix == ".xlsx":
        content = workbook_bytes(frame)
    else:
        text = _delimited(frame, "\t" if suffix == ".tsv" else ",")
        content = text.encode("ascii" if text.isascii() else "utf-8-sig")  # Excel needs the mark to see UTF-8.
    try:
        _write_whole(content, target)
    except OSError as error:
        raise DataError(f"Cannot write '{path}'. {error.strerror}.") from error


def _write_whole(content: bytes, target: Path) -> None:
    if target.exists() and not target.is_file():  # A pipe or a device must be written to, not replaced.
        target.write_bytes(content)
        return
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _delimited(frame: pd.DataFrame, separator: str) -> str:
    def escaped(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and RUNS_AS_FORMULA.match(cell) else cell

    safe = frame.rename(columns=escaped)
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind not in "biufMm":
            safe.isetitem(position, pd.Series(map(escaped, column), frame.index, object))
    return safe.to_csv(sep=separator, index=False, lineterminator="\n")
