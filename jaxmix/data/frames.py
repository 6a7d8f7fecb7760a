"""Any data frame to the complete rows of the columns that a model uses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.columns import FromText, compact, place, stray_cell
from jaxmix.data.columns import finite as finite
from jaxmix.data.conversion import foreign_frame, standard
from jaxmix.data.spelling import NO_LABEL, folded, tidy, without_zero_decimals
from jaxmix.data.totals import check_totals, may_end_in_total
from jaxmix.errors import DataError, listed, suggestion
from jaxmix.numerics.arrays import Bools, Ints, namespace

Data = Any
"""A pandas or polars frame, an Arrow table or a dict of arrays."""


@dataclass(frozen=True)
class Rows:
    """The rows that a model uses: a private copy with the caller's index, and where they stood among `total`."""

    frame: pd.DataFrame
    kept: Ints
    total: int
    incomplete_columns: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def notes(self) -> list[str]:
        """A sentence on the dropped rows, if there are any."""
        dropped = self.total - len(self)
        if not dropped:
            return []
        return [f"{dropped} of {self.total} rows were dropped for missing values in {listed(self.incomplete_columns)}."]

    def align(
        self, values: ArrayLike, what: str, leading: int = 0, dtype: Any = float, keep_jax: bool = False
    ) -> NDArray[Any]:
        """Check an array with one entry per row after `leading` axes, and cut it from all rows to the used ones."""
        try:
            array = (namespace(values) if keep_jax else np).asarray(values, dtype)
        except (TypeError, ValueError) as error:
            raise DataError(f"{what} must be a rectangular array of numbers: {error}.") from error
        if array.ndim <= leading or array.shape[leading] not in (len(self), self.total) or not array.size:
            shape = f"(datasets, {len(self)})" if leading else f"({len(self)},)"
            raise DataError(f"{what} must have shape {shape}, one entry for each row, not {array.shape}.")
        if isinstance(values, pd.Series):
            check_order(what, values if len(values) == len(self) else values.iloc[self.kept], self.frame.index)
        return array if array.shape[leading] == len(self) else array.take(self.kept, axis=leading)

    def stacked(self, covariates: Mapping[str, NDArray[Any]]) -> pd.DataFrame:
        """Repeat the frame once per dataset, with the given columns replaced by arrays of shape (datasets, rows)."""
        datasets = len(next(iter(covariates.values())))
        frame = self.frame.iloc[np.tile(np.arange(len(self)), datasets)]
        return frame.assign(**{name: values.reshape(-1) for name, values in covariates.items()})


def check_order(what: str, array: object, index: pd.Index) -> None:
    """Refuse a Series that would give another result by label than by position."""
    if not isinstance(array, pd.Series) or len(array) != len(index) or array.index.equals(index):
        return
    if array.index.isin(index).all():
        raise DataError(
            f"The Series of {what} has the data's row labels in another order. Make it a column of the data to match "
            "by label, or pass its to_numpy() to match by position."
        )


def as_frame(data: Data, names: Iterable[str] | None = None) -> pd.DataFrame:
    """Return the data as a pandas frame, which may be the caller's own and so must not be changed.

    With `names`, the other columns may be left out, which saves converting them.
    """
    return data if isinstance(data, pd.DataFrame) else foreign_frame(data, None if names is None else list(names))


def select(frame: pd.DataFrame, names: Iterable[str]) -> dict[str, pd.Series]:
    """Return the named columns, or name the one that is absent or stands twice."""
    if isinstance(frame.columns, pd.MultiIndex):
        raise DataError("The data have several levels of column names. Give each column one name.")
    columns = {}
    for name in names:
        columns[name] = frame[name] if name in frame.columns else frame[_respelled(frame, name)]
        if isinstance(columns[name], pd.DataFrame):
            raise DataError(f"The data have several columns named '{name}'. Rename all but one.")
    return columns


def _respelled(frame: pd.DataFrame, name: str) -> Any:
    """Find a column whose name prints the same: a number, a padded name, or letters composed in another way."""
    shown = tidy([str(label) for label in [name, *frame.columns]])
    if shown[1:].count(shown[0]) == 1:
        return frame.columns[shown[1:].index(shown[0])]
    if name in frame.index.names:
        raise DataError(f"'{name}' is in the data's index, not among its columns. Pass data.reset_index().")
    if frame.shape[1] == 1 and frame.index.name == "file line" and str(name) in str(frame.columns[0]).split():
        raise DataError(f"The file is one column, '{frame.columns[0]}'. Separate its cells by commas or tabs.")
    raise DataError(f"The data have no column '{name}'. {suggestion(name, frame.columns)}")


def complete_rows(
    frame: Data,
    names: Iterable[str],
    extra: Mapping[str, ArrayLike] | None = None,
    keep: Bools | None = None,
    to_fit: bool = False,
) -> Rows:
    """Keep the rows with a value in every named column, and among those only where `keep` is true.

    `extra` adds columns that were given as arrays. In the result numbers have NumPy types, and text is categorical
    with only the levels that occur. Data `to_fit` must not begin or end with a row of totals.
    """
    wanted = dict.fromkeys(names)
    frame = as_frame(frame, wanted)
    columns = select(frame, wanted)
    for name, values in (extra or {}).items():
        if name in columns:
            raise DataError(f"'{name}' is both a column in use and an array. Rename the column.")
        if np.ndim(values) != 1 or np.shape(values)[0] != len(frame):
            raise DataError(f"{name} must have one value for each of the {len(frame)} rows, not {np.shape(values)}.")
        columns[name] = as_frame({name: values})[name]
    arrays = {name: standard(name, column) for name, column in columns.items()}
    missing = {name: pd.isna(array) for name, array in arrays.items()}
    incomplete = tuple(name for name, mask in missing.items() if mask.any())
    used = np.ones(len(frame), bool) if keep is None else keep.copy()
    for name in incomplete:
        used &= ~missing[name]
    kept = np.flatnonzero(used)
    if not len(kept):
        for name in (name for name in incomplete if missing[name].all()):
            raise DataError(f"No rows are left to fit: column '{name}' has no value in any row.")
        cause = f" once those with missing values in {listed(incomplete)} are dropped" if incomplete else ""
        raise DataError(f"No rows are left to fit{cause}.")
    if to_fit and may_end_in_total(arrays.values()):
        check_totals(pd.DataFrame(dict(enumerate(arrays.values())), index=frame.index))
    is_whole = len(kept) == len(frame)
    index = frame.index.copy() if is_whole else frame.index[kept]
    cut = {name: array.copy() if is_whole else _cut(array, kept, frame.index) for name, array in arrays.items()}
    settled = [_settle(name, array, index) for name, array in cut.items()]
    private = pd.DataFrame(dict(enumerate(settled)), index=index, copy=False)
    private.columns = pd.Index(list(arrays), dtype=object)  # Looking up Arrow-backed names is several times slower.
    return Rows(private, kept, len(frame), incomplete)


def _cut(array: Any, kept: Ints, index: pd.Index) -> Any:
    """Keep some rows of a column, and remember a dropped cell that is all that makes it text."""
    is_text = isinstance(array, pd.Categorical) and isinstance(array.categories.name, FromText)
    if is_text and (stray := stray_cell(array, kept, index)):
        return pd.Categorical.from_codes(array.codes[kept], array.categories.rename(FromText(stray)), validate=False)
    return array[kept]


def _settle(name: str, array: Any, index: pd.Index) -> Any:
    """Give a standard column, now without missing values, its final type."""
    if not isinstance(array, pd.Categorical):
        is_nullable = not isinstance(array, np.ndarray) and array.dtype.kind in "biu"
        return np.array(array, array.dtype.numpy_dtype) if is_nullable else array
    codes, used = compact(array.codes, len(array.categories))
    if len(used) < len(array.categories):
        array = pd.Categorical.from_codes(codes, array.categories[used], array.ordered, validate=False)
    if isinstance(array.categories.name, FromText):
        _check_labels(name, array, index)
        _check_distinct(name, array, index)
    return array


def _check_labels(name: str, array: pd.Categorical, index: pd.Index) -> None:
    labels = array.categories.tolist()
    if label := min(NO_LABEL.keys() & labels, default=None):
        row = int(np.argmax(array.codes == labels.index(label)))
        raise DataError(f"Column '{name}' holds '{label}' in {place(index, row)}. {NO_LABEL[label]}")


def _check_distinct(name: str, array: pd.Categorical, index: pd.Index) -> None:
    labels = array.categories.tolist()
    keys = folded(without_zero_decimals(tidy([str(label) for label in labels])))
    if len(set(keys)) == len(keys):
        return
    first: dict[str, int] = {}
    pair = next((first[key], code) for code, key in enumerate(keys) if first.setdefault(key, code) != code)
    one, other = (f"{labels[code]!r} ({place(index, int(np.argmax(array.codes == code)))})" for code in pair)
    raise DataError(
        f"Column '{name}' has the labels {one} and {other}, which differ only by case, spaces, a full stop, "
        "decimal zeros or type. Spell them alike. If they are different groups, declare the column categorical, or "
        "read the file with --distinct (in Python, distinct=)."
    )


def present_rows(observed: NDArray[Any]) -> Bools:
    """Read an array of true and false, or of 1 and 0. A missing entry marks a row that is not present."""
    if observed.dtype.kind == "b":
        return observed
    known = np.where(pd.isna(observed), 0, observed) if observed.dtype.kind in "iufO" else None
    if known is None or not ((known == 0) | (known == 1)).all():
        raise DataError("observed must hold true and false, or 1 and 0, for whether each dataset has each row.")
    return np.asarray(known == 1)


def without_missing(observed: NDArray[Any] | None, *arrays: NDArray[Any]) -> NDArray[Any] | None:
    """Take out of `observed`, (datasets, rows) or None for all, the rows in which any of the arrays has a gap."""
    for array in arrays:
        if array.dtype.kind in "fOMm" and (missing := pd.isna(array)).any():
            present = ~missing.reshape(*array.shape[:2], -1).any(axis=-1)
            observed = present if observed is None else observed & present
    return observed
