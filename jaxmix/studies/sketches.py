"""A few numbers that stand for a column of data: an edit changes them, and rounding does not."""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.numerics.arrays import Floats
from jaxmix.studies.description import OPAQUE, by_name, describe, digest

SKETCH = "mean_sd_projection"

_LARGEST_LISTED = 1000


def sketch(column: Any) -> dict[str, Any]:
    """The mean and standard deviation of a column, and its projection on fixed, irregular weights.

    Text counts by the codes of its levels, and dates in seconds, so that the way pandas stores them does not matter.
    """
    numbers, facts = _as_numbers(column.ravel() if isinstance(column, np.ndarray) else column)
    known = np.isfinite(numbers)
    weights = np.sin(np.arange(1, len(numbers) + 1) ** 1.5)
    if not known.all():
        facts["missing"] = digest(np.flatnonzero(~known).tolist())
    numbers, weights = (numbers[known], weights[known]) if known.any() else (np.zeros(1), np.zeros(1))
    centred = numbers - numbers.mean()
    moments = [numbers.mean(), numbers.std(), centred @ weights / math.sqrt(len(numbers))]
    return {"rows": len(known), **facts, SKETCH: describe(moments)}


def _as_numbers(column: Any) -> tuple[Floats, dict[str, Any]]:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return np.asarray(column, float), {}
    values, facts = pd.Series(column), {}
    if values.dtype.kind in "Mm":
        origin = pd.Timestamp(0, tz=values.dt.tz) if values.dtype.kind == "M" else pd.Timedelta(0)
        values = (values - origin).dt.total_seconds()
    elif values.dtype.kind not in "biuf":
        values = values if values.dtype == "category" else values.map(str, na_action="ignore").astype("category")
        values, facts = values.cat.codes, {"levels": digest(list(map(str, values.cat.categories)))}
    return values.to_numpy(float, na_value=np.nan), facts


def by_content(value: Any) -> Any:
    """Describe data and records by what they hold, jaxmix's own classes by their name, and the rest as opaque."""
    if isinstance(value, type):
        return value.__name__ if value.__module__.startswith("jaxmix.") else by_name(value)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jaxmix."):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return describe([type(value).__name__, fields], opaque=by_content)
    if isinstance(value, pd.Series) and len(value) <= _LARGEST_LISTED:
        return describe(value.to_dict(), opaque=by_content)
    if isinstance(value, pd.DataFrame):
        return {str(name): sketch(column) for name, column in value.items()}
    if hasattr(value, "__array__"):
        return sketch(np.asarray(value)) if np.size(value) > _LARGEST_LISTED else describe(np.asarray(value))
    return by_name(value)


def agree(one: Any, other: Any, tolerance: float) -> bool:
    """Whether two descriptions are equal, but for the order of keys and a relative `tolerance` of numbers."""
    if isinstance(one, dict) and isinstance(other, dict):
        if OPAQUE in one and OPAQUE in other:  # What such an object does is judged by running it.
            return True
        if one.keys() != other.keys():
            return False
        if SKETCH in one and all(isinstance(number, float) for number in [*one[SKETCH], *other[SKETCH]]):
            slack = tolerance * (one[SKETCH][1] + 1e-3 * abs(one[SKETCH][0]))
            is_near = np.abs(np.subtract(one[SKETCH], other[SKETCH])).max() <= slack
            return bool(is_near) and {**one, SKETCH: None} == {**other, SKETCH: None}
        return all(agree(one[key], other[key], tolerance) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(agree(a, b, tolerance) for a, b in zip(one, other, strict=True))
    if isinstance(one, int | float) and isinstance(other, int | float) and float in (type(one), type(other)):
        return math.isclose(one, other, rel_tol=tolerance, abs_tol=1e-9 * tolerance)
    return bool(one == other)
