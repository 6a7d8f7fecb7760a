"""One fit for each column of a wide frame, as the response or as a further predictor."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.frames import Data, Rows, as_frame
from jaxmix.errors import DataError, ModelError, listed, silenced
from jaxmix.formula.parser import parse_formula
from jaxmix.formula.tokens import quote
from jaxmix.inference.adjustments import NAMES, adjusted, read_adjustment
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import generator
from jaxmix.progress import in_steps
from jaxmix.results.batch import REASONS, Failure
from jaxmix.results.noted import NotedTable

_VALUES_AT_ONCE = 1 << 23
_PREDICTOR = "(predictor)"


def fit_each(model: Any, responses: Data) -> Any:
    """See `RegressionModel.fit_each`."""
    formula = parse_formula(model.formula_text)
    if len(formula.response) == 1 and not formula.response[0].is_column:
        raise ModelError(
            f"fit_each takes the columns as they are, and would not compute {formula.response[0]} of them. Transform "
            "the frame, and write the formula as 'y ~ ...'."
        )
    model = model.without_response()
    frame = _wide(responses, model, "responses")
    values = _numbers(frame, model.rows, model.takes_labels)
    batch = model.fit_many(values)
    batch.name_datasets(frame.columns, partial(_fit_one, model, values))
    return batch


def _fit_one(model: Any, values: NDArray[Any], index: int, name: Any) -> Any:
    response, y = parse_formula(model.formula_text).response, values[index]
    if len(response) > 1:
        present = np.flatnonzero(~pd.isna(y))
        return model.rebuilt(rows=present).fit(y[present])
    name = str(name) if str(name) not in model.rows.frame and "`" not in str(name) else response[0].variables[0]
    return model.rebuilt(f"{quote(name)} ~ .", columns={name: y}).fit()


def scan(model: Any, predictors: Data, y: ArrayLike | None, adjust: str | None, level: float) -> pd.DataFrame:
    """See `RegressionModel.scan`."""
    model = model if y is None else model.without_response()
    frame, method, rows = _wide(predictors, model, "predictors"), read_adjustment(adjust), model.rows
    present: Ints | slice = slice(None)
    if y is not None:
        if isinstance(y, pd.Series):
            _wide(y, model, "values of y")
        y = rows.align(y, "y", dtype=None)
        present = np.flatnonzero(~pd.isna(y).reshape(len(y), -1).any(axis=1))
        model, y = model.rebuilt(rows=present) if len(present) < len(y) else model, y[present]
    response, fixed = (model.response if y is None else model.fit(y).response), model.fixed_effects
    ones = fixed.whiten(np.ones((model.nobs, 1)))
    has_constant = np.allclose(fixed.basis.q @ (fixed.basis.q.T @ ones), ones, rtol=0, atol=1e-9 * ones.max())
    with silenced():
        stand_in = {_PREDICTOR: generator(0).standard_normal(model.nobs)}
        larger = model.rebuilt(f". ~ . + {quote(_PREDICTOR)}", columns=stand_in)
    step, parts = max(1, _VALUES_AT_ONCE // model.nobs), []
    for own in in_steps(frame.shape[1], step, "predictors"):
        values, unit = _standardized(_numbers(frame.iloc[:, own], rows)[:, present], has_constant)
        batch = larger.fit_many(np.broadcast_to(response, values.shape), covariates={_PREDICTOR: values})
        parts.append(_tests_of_predictor(batch, unit, level))
    table = NotedTable(pd.concat(parts).set_axis(frame.columns.rename("predictor")))
    table.insert(table.columns.get_loc("p") + 1, "p_adjusted", adjusted(table["p"].to_numpy(), method))
    failed = table["reason"][table["reason"] != ""].value_counts()
    table.attrs["notes"] = [
        *[f"p_adjusted is by {NAMES[method]}, among the predictors."] * (method != "none"),
        *(f"{count:,} failed because {reason}." for reason, count in failed.items()),
    ]
    return table


def _standardized(values: Floats, centre: bool) -> tuple[Floats, Floats]:
    """Bring all predictors to the scale that the model was conditioned for. Return them with their units."""
    known = np.isfinite(values)
    if not (known | np.isnan(values)).all():
        raise DataError("A predictor has an infinite value. Correct it, or make it missing.")
    count = np.maximum(known.sum(1, keepdims=True), 1)
    if centre:
        # Taking one of its own values away first leaves a constant predictor exactly zero.
        values = values - np.take_along_axis(values, known.argmax(1)[:, None], 1)
        values -= np.nansum(values, axis=1, keepdims=True) / count
    unit = np.sqrt(np.nansum(values * values, axis=1, keepdims=True) / count)
    unit[unit == 0] = 1.0
    return values / unit, unit[:, 0]


def _tests_of_predictor(batch: Any, unit: Floats, level: float) -> pd.DataFrame:
    """A nominal response has a coefficient for each category, and so an F test."""
    names = [name for name in batch.names if name.endswith(_PREDICTOR)]
    if len(names) > 1:
        table = batch.joint_test(names, adjust="none")
    else:
        table = batch.contrast(names[0], adjust="none", level=level).drop(columns="contrast")
        table[["estimate", "se", "lower", "upper"]] /= unit[:, None]
    is_aliased = batch.converged & ~batch.estimable[:, batch.names.index(names[0])]
    reason = np.where(is_aliased, REASONS[Failure.ALIASED], batch.reason)
    return table.drop(columns=["dataset", "p_adjusted"]).assign(nobs=batch.nobs, singular=batch.singular, reason=reason)


def _wide(data: Data, model: Any, what: str) -> pd.DataFrame:
    """Check that a frame has the data's rows in their order, and columns of different names."""
    frame = pd.DataFrame(data) if isinstance(data, np.ndarray | pd.Series) else as_frame(data)
    rows = model.rows
    if not frame.shape[1] or len(frame) not in (len(rows), rows.total):
        turn = " Transpose it." * (frame.shape[1] in (len(rows), rows.total))
        raise DataError(
            f"The {what} need a row for each of the data's {rows.total:,} rows, and a column for each fit, not the "
            f"shape {frame.shape}.{turn}"
        )
    if isinstance(frame.columns, pd.MultiIndex):
        raise DataError(f"The {what} have several levels of column names. Give each column one name.")
    if frame.columns.has_duplicates:
        raise DataError(f"Several of the {what} are named {listed(frame.columns[frame.columns.duplicated()])}.")
    own, index = frame.index if len(frame) == len(rows) else frame.index[rows.kept], rows.frame.index
    if isinstance(data, pd.DataFrame | pd.Series) and not own.equals(index) and index.isin(frame.index).any():
        raise DataError(
            f"The {what} have the data's row labels in another order. Match them by label with .loc[data.index], or "
            "by position with .set_axis(data.index)."
        )
    if not own.equals(index) and not isinstance(frame.index, pd.RangeIndex):
        _check_sample_names(own, frame.index, model, what)
    return frame


def _check_sample_names(own: pd.Index, labels: pd.Index, model: Any, what: str) -> None:
    """A wide frame is often labelled by what is a column in the data. `own` are its `labels` in the rows in use."""
    origin = model.origin.narrowed(model.rows.kept)
    if origin.data is None or not labels.is_unique:
        return
    shuffled = []
    for name, column in as_frame(origin.data).select_dtypes(exclude="floating").items():
        names = pd.Index(column.array[origin.places])
        if names.is_unique and names.isin(labels).all():
            if names.tolist() == own.tolist():
                return
            shuffled.append(name)
    if shuffled:
        raise DataError(
            f"The {what} are labelled by the data's column '{shuffled[0]}', but stand in another order. Match them by "
            f"label with .loc[data[{shuffled[0]!r}]], or by position with .set_axis(data.index)."
        )


def _numbers(frame: pd.DataFrame, rows: Rows, labels: bool = False) -> NDArray[Any]:
    """A private array of shape (columns, rows in use), with NaN for what is missing."""
    is_number = {dtype: dtype.kind in "biuf" for dtype in set(frame.dtypes)}
    if all(is_number.values()):
        values = frame.to_numpy(float, na_value=np.nan)
    elif labels:
        values = frame.to_numpy(object)
    else:
        names = [name for name, dtype in frame.dtypes.items() if not is_number[dtype]]
        raise DataError(f"The column {listed(names)} does not hold numbers. Leave it out, or correct its cells.")
    return np.array(values.T if len(values) == len(rows) else values.T[:, rows.kept], order="C")
