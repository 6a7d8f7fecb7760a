"""A Parquet file to a frame with the types that were saved."""

import base64
from typing import Any

import pandas as pd

from jaxmix.errors import DataError, import_extra
from jaxmix.io.cells import Conventions


def read_parquet(content: bytes, rules: Conventions) -> pd.DataFrame:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        file = parquet.ParquetFile(arrow.BufferReader(content))
        table, saved = file.read(), _saved_schema(arrow, file)
    except (OSError, ValueError, arrow.ArrowException) as error:
        raise DataError(f"It is a damaged Parquet file: {error}") from error
    # Without pandas' metadata a stored index is a column like any other.
    frame = table.to_pandas(ignore_metadata=True, date_as_object=False)
    codes = [*(rules.missing or ()), *rules.missing_numbers]
    for position, (field, (_, column)) in enumerate(zip(saved, list(frame.items()), strict=True)):
        # Long integers with gaps must not be floats.
        if (stored := table.column(position)).null_count and arrow.types.is_integer(stored.type):
            values = stored.fill_null(0).to_numpy()
            column = pd.Series(pd.arrays.IntegerArray(values, stored.is_null().to_numpy(), copy=True))
        if codes and column.dtype.kind in "iufO" and (absent := column.isin(codes)).any():
            column = (column.convert_dtypes() if column.dtype.kind in "iu" else column).mask(absent)
        if arrow.types.is_dictionary(field.type) and column.dtype != "category":
            column = column.astype(pd.CategoricalDtype(ordered=field.type.ordered))
        elif any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ()):
            # polars stores these levels as they happened to appear, and sorts them when it uses them.
            column = column.cat.reorder_categories(column.cat.categories.sort_values())
        frame.isetitem(position, column)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="file row"))


def _saved_schema(arrow: Any, file: Any) -> Any:
    """Arrow reads back categoricals of text only. The schema that it stores still knows those of numbers and dates."""
    stored = (file.metadata.metadata or {}).get(b"ARROW:schema")
    schema = arrow.ipc.read_schema(arrow.py_buffer(base64.b64decode(stored))) if stored else file.schema_arrow
    return schema if schema.names == file.schema_arrow.names else file.schema_arrow
