"""Columns of any library and type to a few standard ones."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, time, timedelta
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import FromText
from jaxmix.errors import DataError


def foreign_frame(data: Any, names: Collection[str] | None) -> pd.DataFrame:
    """Convert a dict, or a frame that narwhals knows. Only `names` are converted, if all of them are there."""
    if isinstance(data, Mapping):
        present: Collection[Any] = data.keys()
    else:
        import narwhals as nw

        try:
            data = nw.from_native(data, eager_only=True)
        except TypeError as error:
            hint = "Call its collect() first." if hasattr(data, "collect") else "To read a file, use jaxmix.read_table."
            raise DataError(
                "data must be a pandas or polars frame, an Arrow table or a dict of arrays, "
                f"not a {type(data).__name__}. {hint}"
            ) from error
        except ValueError as error:
            raise DataError(f"The data cannot be used: {error}") from error
        present = data.columns
    wanted = names if names and all(name in present for name in names) else present
    try:
        return pd.DataFrame({name: _foreign_column(data[name]) for name in wanted}, copy=False)
    except (TypeError, ValueError) as error:
        raise DataError(f"The data must hold one-dimensional columns of equal length: {error}.") from error


def _foreign_column(values: Any) -> Any:
    library = type(values).__module__.partition(".")[0]
    if isinstance(values, pd.Series):
        return values.array
    if isinstance(values, list | tuple) and any(value is None for value in values):
        return np.array(values, object)  # As floats, long integers would lose digits.
    if library == "pyarrow":
        return pd.arrays.ArrowExtensionArray(values)
    if library not in ("narwhals", "polars"):
        return np.asarray(values) if library.startswith("jax") else values
    import narwhals as nw

    series = nw.from_native(values, series_only=True)
    if series.implementation.is_pyarrow():
        return _foreign_column(series.to_native())
    if series.dtype == nw.Enum or series.dtype == nw.Categorical:
        order = series.dtype.categories if isinstance(series.dtype, nw.Enum) else None
        return pd.Categorical(series.cast(nw.String).to_numpy(), order)
    if series.dtype == nw.Int128 or series.dtype.is_nested():
        return np.fromiter(series.to_list(), object)
    if series.dtype.is_integer() and series.null_count():
        return pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    return series.to_numpy()


def standard(name: str, column: pd.Series) -> Any:
    """Return a column as a NumPy array, nullable integers or booleans, dates, or a Categorical. It may be a view."""
    dtype, array = column.dtype, column.array
    if isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "index_type"):
        return array.__arrow_array__().to_pandas().array
    if isinstance(dtype, pd.CategoricalDtype):
        return array
    if dtype.kind == "f" or (dtype.kind in "biu" and isinstance(dtype, np.dtype | pd.SparseDtype)):
        return column.to_numpy() if isinstance(dtype, np.dtype) else np.asarray(column.astype(float))
    if dtype.kind in "biu":
        return array
    if dtype.kind in "Mm":
        is_arrow = isinstance(dtype, pd.ArrowDtype)
        return array.__arrow_array__().to_pandas(date_as_object=False).array if is_arrow else array
    if dtype.kind == "c":
        raise DataError(f"Column '{name}' holds complex numbers. Give it real ones.")
    try:
        codes, distinct = pd.factorize(np.asarray(array) if isinstance(dtype, np.dtype) else array)
        labels = distinct.tolist()
        keys = labels if len(set(map(type, labels))) == 1 else [(isinstance(label, str), label) for label in labels]
        order = sorted(range(len(labels)), key=keys.__getitem__)
    except (TypeError, NotImplementedError) as error:
        raise DataError(f"Column '{name}' holds values that are neither numbers nor labels: {error}.") from error
    ranks = np.append(np.argsort(order), -1).astype(np.min_scalar_type(-len(order) - 1))
    return _from_objects(ranks[codes], np.fromiter(labels, object)[order])


def durations(cells: Iterable[time | timedelta | None]) -> Any:
    """A time of day is the time since midnight."""
    midnight = datetime.min
    spans = [datetime.combine(midnight, cell, None) - midnight if isinstance(cell, time) else cell for cell in cells]
    return np.array(spans, "timedelta64[us]")


def _from_objects(codes: Any, distinct: Any) -> Any:
    kind = pd.api.types.infer_dtype(distinct)
    if kind == "decimal" and all(value.is_finite() and value == int(value) for value in distinct):
        kind, distinct = "integer", np.array([int(value) for value in distinct], object)
    values = None
    if kind == "boolean":
        values = pd.array(distinct.astype(bool))
    elif kind == "integer" and distinct[0] >= -(2**63) and distinct[-1] < (2**63 if distinct[0] < 0 else 2**64):
        values = pd.array(distinct.astype(np.int64 if distinct[-1] < 2**63 else np.uint64))
    elif kind in ("floating", "mixed-integer-float", "decimal"):
        values = distinct.astype(float)
    elif kind in ("date", "datetime", "datetime64"):
        values = pd.to_datetime(distinct, utc=True).tz_localize(None).array
    elif kind in ("time", "timedelta", "timedelta64"):
        values = durations(distinct)
    if values is not None:
        return pd.api.extensions.take(values, codes, allow_fill=True)
    blank = [
        position for position, label in enumerate(distinct.tolist()) if isinstance(label, str) and not label.strip()
    ]
    codes = np.where(np.isin(codes, blank), -1, codes) if blank else codes
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object, name=FromText()), validate=False)
