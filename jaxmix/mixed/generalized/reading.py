"""From a formula and a frame to the rows of a generalized model, and the form of their response."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.categories import Categories, declared_categories, found_categories
from jaxmix.data.columns import check_not_numbers, is_numeric
from jaxmix.data.frames import Data, as_frame, select
from jaxmix.distributions.record import Family
from jaxmix.errors import DataError, FormulaError, ModelError, suggestion
from jaxmix.formula.design import evaluate
from jaxmix.formula.parser import Formula
from jaxmix.mixed.design.source import Source, read_source
from jaxmix.mixed.generalized.response import WHOLE, Outcome, response_values
from jaxmix.numerics.arrays import Floats


def read_outcome(
    family: Family,
    formula: str | Formula,
    data: Data,
    weights: str | ArrayLike | None,
    offset: str | ArrayLike | None,
    categories: Sequence[Any] | None = None,
) -> tuple[Source, Outcome]:
    """Take the rows to fit, and find the form of their response, whose columns may be absent."""
    source = read_source(formula, data, weights, offset)
    parts, frame = source.formula.response, source.rows.frame
    if not family.bounded and len(parts) == 2:
        raise FormulaError(
            f"cbind(successes, failures) needs family='binomial' or 'beta_binomial', not '{family.name}'."
        )
    if family.categories:
        return source, Outcome.of(family, source, None).with_categories(_categories(source, data, categories))
    if categories is not None:
        raise ModelError(f"categories is for family='ordinal', not '{family.name}'.")
    trials = _cbind_trials(source) if len(parts) == 2 else None
    if family.bounded and trials is None and source.weights is not None:
        _check_whole(source.weights, "The weights of a binomial response are its numbers of trials, which", frame.index)
    if trials is None or trials.all():
        return source, Outcome.of(family, source, trials)
    # Rows without trials hold no information, and are dropped as those without weight are.
    stated = as_frame(data)[weights] if isinstance(weights, str) else 1.0 if weights is None else weights
    kept = np.array(pd.to_numeric(np.broadcast_to(stated, source.rows.total), errors="coerce"), float)
    kept[source.rows.kept[trials == 0]] = 0.0
    if isinstance(weights, str):
        return read_outcome(family, formula, as_frame(data).assign(**{weights: kept}), weights, offset)
    return read_outcome(family, formula, data, kept, offset)


def _categories(source: Source, data: Data, listed: Sequence[Any] | None) -> Categories:
    """Those that the caller lists, or that the column's type declares, or else its sorted numbers."""
    response, frame = source.formula.response[0], source.rows.frame
    name = response.variables[0] if response.is_column else str(response)
    if not source.has_response and listed is None:
        raise DataError(
            f"The data have no column '{name}'. {suggestion(name, source.columns)} To plan a study without the "
            "response, list its `categories`."
        )
    values = response_values(source) if source.has_response else None
    if listed is not None:
        found = declared_categories("ordinal", name, listed, values)
    else:
        if response.is_column and not is_numeric(frame[name]):
            check_not_numbers(frame[name], "list them in `categories`")
        dtype = select(as_frame(data, [name]), [name])[name].dtype if response.is_column else None
        found = found_categories("ordinal", name, response_values(source), dtype)
    if values is not None:
        found.checked_code(values, frame.index, stand_ins=False)
    return found


def _cbind_trials(source: Source) -> Floats | None:
    """Add up the two columns. Without the response, `cbind(y, n - y)` still states the trials, or else weights do."""
    parts, frame = source.formula.response, source.rows.frame
    if source.has_response:
        successes, failures = (evaluate(part, frame) for part in parts)
        _check_whole(successes, f"The successes '{parts[0]}'", frame.index)
        if (failures < 0).any():
            row = int((failures < 0).argmax())
            raise DataError(
                f"Row {frame.index[row]} has more successes than trials: its failures '{parts[1]}' are negative, at "
                f"{failures[row]:g}. Correct it or drop the row."
            )
        _check_whole(failures, f"The failures '{parts[1]}'", frame.index)
        return np.rint(successes + failures)
    absent = [name for name in source.formula.response_columns if name not in frame]
    one, other = (sum(evaluate(part, frame.assign(**dict.fromkeys(absent, y))) for part in parts) for y in (0.0, 1.0))
    if np.allclose(one, other):
        _check_whole(np.asarray(one), "The numbers of trials", frame.index)
        return np.rint(one)
    if source.weights is None:
        raise DataError(
            f"The data have no column '{absent[0]}'. {suggestion(absent[0], source.columns)} To plan a study without "
            "the response, state the trials as weights, or as in cbind(y, n - y)."
        )
    return None


def _check_whole(values: Floats, what: str, index: pd.Index) -> None:
    bad = (values < 0) | (np.abs(values - np.rint(values)) > WHOLE)
    if bad.any():
        row = int(bad.argmax())
        cause = "cannot be negative" if values[row] < 0 else "must be whole numbers"
        raise DataError(f"{what} {cause}, but row {index[row]} has {values[row]:g}.")
