"""The files of SPSS, Stata and SAS to frames."""

import codecs
import io
import re
from collections.abc import Callable
from datetime import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.spelling import tidy
from jaxmix.errors import DataError, import_extra
from jaxmix.io.cells import Conventions
from jaxmix.io.grid import check_size
from jaxmix.io.value_labels import with_labels

_SIGNATURES = {
    "sav": re.compile(rb"\$FL[23]"),
    "dta": re.compile(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01"),
    "sas7bdat": re.compile(rb"\0{12}\xc2\xea\x81\x60"),
    "xport": re.compile(rb"HEADER RECORD\*{7}LIB"),
}
_TITLES = {"sav": "an SPSS", "dta": "a Stata", "sas7bdat": "a SAS", "xport": "a SAS transport"}
_RECORD = 80
_MOST_RESPELLED = 10_000


def package_format(content: bytes) -> str | None:
    """pyreadstat's name for the format of a file, if it reads that."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(content)), None)


def read_package(
    content: bytes, form: str, path: Path | None, encoding: str | None, rules: Conventions
) -> pd.DataFrame:
    """Declared missing values are gaps. A SAS file has its value labels in a catalog beside its `path`."""
    readstat = import_extra("pyreadstat", "readstat")
    read = partial(_read, getattr(readstat, f"read_{form}"), content, f"as {_TITLES[form]} file", encoding)
    _, about = read(metadataonly=True)
    if form == "xport":
        _check_transport(content, sum(about.variable_storage_width.values()))
    check_size(about.number_rows or 0, about.number_columns)
    frame, about = read(dates_as_pandas_datetime=True)
    if frame.empty:
        raise DataError("The file has no rows.")
    # pyreadstat would give 36 hours as noon.
    if clocks := [name for name, column in frame.items() if _holds_times(column)]:
        for name, column in read(usecols=clocks, disable_datetime_conversion=True)[0].items():
            frame[name] = pd.to_timedelta(column.astype(float), "ms" if form == "dta" else "s")
    labels = about.variable_value_labels
    if form in ("sas7bdat", "xport") and path is not None:
        labels = _catalog_labels(readstat.read_sas7bcat, path, about.original_variable_types, encoding)
    frame.index = pd.RangeIndex(1, len(frame) + 1, name="file row")
    columns = {}
    for name, column in frame.items():
        is_single = about.readstat_variable_types[name] == "float"
        own = {_plain(code, is_single): label for code, label in labels.get(name, {}).items()}
        columns[name] = with_labels(_stored(column, is_single), own, about.variable_measure.get(name), rules)
    return pd.DataFrame(columns, copy=False)


def _read(reader: Callable[..., Any], content: bytes, what: str, encoding: str | None, **options: Any) -> Any:
    try:
        return reader(io.BytesIO(content), encoding=encoding and codecs.lookup(encoding).name, **options)
    except MemoryError:
        raise
    except Exception as error:  # ReadStat's own errors, and Python's for text or dates that it cannot convert.
        is_text = isinstance(error, UnicodeError) or re.search("encoding|character set", str(error))
        remedy = "Name its encoding, such as cp1252, cp949 or cp932, with --encoding (in Python, encoding=)."
        raise DataError(
            f"It cannot be opened {what}: {str(error).rstrip('.')}. {remedy if is_text else 'It may be damaged.'}"
        ) from error


def _check_transport(content: bytes, row_bytes: int) -> None:
    """The format states no count of rows, so ReadStat would miss lost ones, and take a further dataset for more."""
    if (members := content.count(b"HEADER RECORD*******MEMB")) > 1:
        raise DataError(f"It is a SAS transport file of {members} datasets. Export each to a file of its own.")
    left_over = (len(content) - content.find(b"HEADER RECORD*******OBS") - _RECORD) % max(row_bytes, 1)
    if len(content) % _RECORD or content[len(content) - left_over :].strip(b" \0"):
        raise DataError("It is a SAS transport file that was cut short: it ends within a row or a record.")


def _holds_times(column: pd.Series) -> bool:
    return column.dtype == object and isinstance(column.get(column.first_valid_index()), time)


def _catalog_labels(
    reader: Callable[..., Any], path: Path, formats: dict[str, str | None], encoding: str | None
) -> dict[str, dict[Any, str]]:
    """The value labels of each column, from the catalog of the file's own name, or else SAS's `formats`."""
    beside = {own.name.lower(): own for own in path.parent.glob("*.sas7bcat", case_sensitive=False)}
    catalog = beside.get(f"{path.name.lower().removesuffix('.gz').rpartition('.')[0]}.sas7bcat")
    if (catalog := catalog or beside.get("formats.sas7bcat")) is None:
        return {}
    about = _read(reader, catalog.read_bytes(), f"with the catalog '{catalog.name}'", encoding)[1]
    known = {_format_name(form): labels for form, labels in about.value_labels.items()}
    return {name: known.get(_format_name(form), {}) for name, form in formats.items() if form}


def _format_name(form: str) -> str:
    """A SAS format's name may be followed by a width, and cannot itself end in a digit."""
    return form.upper().rstrip("0123456789.")


def _plain(code: Any, is_single: bool) -> Any:
    """Text without its padding, and a number as it was typed: 0.1 in single precision is 0.10000000149."""
    if isinstance(code, str):
        return tidy([code])[0]
    return float(str(np.float32(code))) if is_single else code


def _stored(column: pd.Series, is_single: bool) -> pd.Series:
    """Give a column the type that it would have from a text file."""
    if column.dtype.kind in "Mm":
        return column
    if pd.api.types.infer_dtype(column) == "string":
        codes, words = pd.factorize(column)
        text = pd.Series(pd.Index([*tidy(words.tolist()), ""]).take(codes), column.index, name=column.name)
        return text.mask(text == "")
    column = column.astype(float)
    is_whole = not (column.dropna() % 1).any()
    if is_whole and column.abs().max() >= 2 ** (24 if is_single else 53):
        # Identifiers this long may have merged, which a model sees by the type.
        return column.astype(np.float32) if is_single else column
    if is_whole:
        return column if column.hasnans else column.astype(np.int64)
    if is_single and len(distinct := column.dropna().unique()) <= _MOST_RESPELLED:
        return column.map({value: _plain(value, True) for value in distinct})
    return column
