"""The data that a model was first built on, from which its updates take further columns and rows."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from jaxmix.data.frames import Data, as_frame, select
from jaxmix.errors import DataError
from jaxmix.numerics.arrays import Ints


class Origin(NamedTuple):
    """The user's `data`, or None in a saved model, and the `arrays` that were given beside them, such as weights.

    `places` says where in them each row that a model was given stands, and is None if it was given all.
    """

    data: Data | None
    arrays: Mapping[str, Any]
    total: int
    places: Ints | None = None

    def narrowed(self, rows: Ints) -> Self:
        return self._replace(places=rows if self.places is None else self.places[rows])

    def columns(self, needed: list[str], wanted: list[str]) -> dict[str, Any]:
        """The `needed` columns at `places`, and those of the `wanted` ones that the data have."""
        if self.data is None and needed:
            raise DataError(f"This model was saved without the column '{needed[0]}'. Give data= again.")
        if self.data is None or not wanted:
            return {}
        whole = as_frame(self.data)
        try:
            found = select(whole, [name for name in wanted if name in needed or name in whole])
        except DataError as error:
            raise DataError(f"{error} For a column that was added after the model was built, give data=.") from None
        return {name: column.array[self.places] for name, column in found.items()}

    def with_array(self, name: str, values: Any) -> tuple[Self, Any]:
        """Remember an array that has all the rows or those at `places`, and return it with only the latter."""
        assert self.places is not None
        if np.shape(values) == self.places.shape:
            whole = pd.Series(np.asarray(values), self.places).reindex(range(self.total)).to_numpy()
        elif np.shape(values) == (self.total,):
            whole = snapshot(values)
            values = values.iloc[self.places] if isinstance(values, pd.Series) else np.asarray(values)[self.places]
        else:
            raise DataError(
                f"{name} must have one value for each of the fit's {len(self.places)} rows or of the data's "
                f"{self.total}, not {np.shape(values)}."
            )
        return self._replace(arrays={**self.arrays, name: whole}), values


def snapshot(value: Any) -> Any:
    """An argument that the caller's later changes do not reach. pandas and polars copy only what is changed."""
    if isinstance(value, dict):
        return {key: snapshot(entry) for key, entry in value.items()}
    return copy.copy(value) if isinstance(value, list) or hasattr(type(value), "__copy__") else value
