"""Describing the values of a specification as JSON."""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

OPAQUE = "python_object"


def by_name(value: Any) -> dict[str, Any]:
    return {OPAQUE: getattr(value, "__qualname__", type(value).__name__)}


def by_address(value: Any) -> dict[str, Any]:
    """Tell objects apart for as long as they live. Equal records, such as two `AR1()`, stay equal."""
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    fields = [getattr(value, field.name) for field in dataclasses.fields(value)] if is_record else None
    return {**by_name(value), "is": describe(fields, True, by_address) if is_record else id(value)}


def describe(value: Any, canonical: bool = False, opaque: Callable[[Any], Any] = by_name) -> Any:
    """Return plain values as they are, and what `opaque` makes of data, functions and other objects.

    With `canonical`, 1 and 1.0 are described alike.
    """
    if isinstance(value, np.generic | np.ndarray) and value.size <= 1000:
        value = value.tolist()
    if isinstance(value, float):
        return str(value) if not math.isfinite(value) else int(value) if canonical and value.is_integer() else value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): describe(item, canonical, opaque) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [describe(item, canonical, opaque) for item in value]
    return opaque(value)


def is_plain(described: Any) -> bool:
    """Whether a description holds all of what it describes."""
    if isinstance(described, dict):
        return OPAQUE not in described and all(map(is_plain, described.values()))
    return all(map(is_plain, described)) if isinstance(described, list) else True


def digest(value: Any, opaque: Callable[[Any], Any] = by_address) -> str:
    """The SHA-256 hash of a value's canonical description."""
    return hashlib.sha256(json.dumps(describe(value, True, opaque)).encode()).hexdigest()
