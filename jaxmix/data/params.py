"""Checking the plain nested dicts that state a model's parameters."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxmix.errors import ModelError, listed, suggestion
from jaxmix.numerics.arrays import Floats

Params = Mapping[str, Any]


def check_keys(table: object, where: str, required: Collection[str], optional: Collection[str] = ()) -> None:
    """Refuse anything but a dict with all the required keys and no unknown one."""
    if not isinstance(table, Mapping):
        raise ModelError(f"{where} must be a dict with the keys {listed([*required, *optional])}, not {table!r}.")
    for key in table:
        if key not in required and key not in optional:
            raise ModelError(f"{where} has the unknown key '{key}'. {suggestion(key, [*required, *optional])}")
    missing = [key for key in required if key not in table]
    if missing:
        raise ModelError(f"{where} lacks {listed(missing)}.")


def numbers(value: object, where: str, shape: tuple[int, ...] = (), least: float = -np.inf) -> Floats:
    """Return a finite number, or an array of them with the given shape, none below `least`."""
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.shape != shape or not (np.isfinite(array) & (array >= least)).all():
        wanted = f"finite numbers of shape {shape}" if shape else "a finite number"
        raise ModelError(f"{where} must be {wanted}{f', {least:g} or more' if least > -np.inf else ''}, not {value!r}.")
    return array


def named_values(table: Any, names: Sequence[str], where: str) -> Floats:
    """Return the values of a dict or Series in the order of `names`, all of which it must have."""
    table = table.to_dict() if hasattr(table, "to_dict") else table
    check_keys(table, where, names)
    return np.array([numbers(table[name], f"{where}['{name}']") for name in names], float)


def coefficients(table: Any, names: Sequence[str], where: str) -> Floats:
    """The same for the coefficients of a regression, which are zero where they are not named."""
    table = table.to_dict() if hasattr(table, "to_dict") else table
    return named_values({**dict.fromkeys(names, 0.0), **table} if isinstance(table, Mapping) else table, names, where)
