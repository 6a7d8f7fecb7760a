"""The forms that a response takes, and what is wrong with one that cannot be fitted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.columns import factor, is_numeric
from jaxmix.data.frames import Data, as_frame
from jaxmix.errors import DataError, FormulaError, listed, suggestion
from jaxmix.formula.design import evaluate
from jaxmix.mixed.design.matrices import Source, read_source
from jaxmix.mixed.generalized.families import Family
from jaxmix.numerics.arrays import Bools, Floats

_WHOLE = 1e-8


@dataclass(frozen=True)
class Outcome:
    """How a response column stands to the family's y: it holds counts, successes (`cbind`) or proportions.

    `trials` is one for counts, and `prior` holds weights that are not trials. `levels` are the labels of failure and
    success, where the column holds labels.
    """

    family: Family
    name: str
    trials: Floats
    prior: Floats
    is_cbind: bool
    levels: tuple[Any, ...] | None

    @property
    def weight(self) -> Floats:
        return self.trials * self.prior

    @property
    def is_proportion(self) -> bool:
        return self.family.bounded and not self.is_cbind

    @property
    def is_bernoulli(self) -> bool:
        return self.family.bounded and bool((self.trials == 1).all())

    def counts(self, response: Floats) -> Floats:
        return response * self.trials if self.is_proportion else response

    def to_y(self, response: Floats) -> Floats:
        return np.rint(self.counts(response)) / self.trials

    def from_y(self, y: Floats) -> Floats:
        return np.rint(y * self.trials) if self.is_cbind else y

    def constant(self, y: Floats) -> Floats:
        """Each row's constant in the log-likelihood."""
        return np.zeros_like(y) if self.is_bernoulli else self.prior * self.family.constant(y, self.trials)

    def pearson(self, response: Floats, predictor: Floats, dispersion: Any) -> Floats:
        """The residuals from the means at η, over their standard deviations."""
        mean = self.family.link.mean(predictor)
        variance = np.maximum(self.family.variance(mean, dispersion), 1e-300)
        return (self.to_y(response) - mean) * np.sqrt(self.weight / variance)

    def invalid(self, response: Floats) -> Bools:
        """Which entries are impossible. A proportion may have been rounded to a few decimals."""
        counts = self.counts(response)
        whole = np.rint(counts)
        slack = np.minimum(0.005 * self.trials * (self.trials > 1), 0.1) if self.is_proportion else 0.0
        largest = self.trials if self.family.bounded else 1e15
        return ~((np.abs(counts - whole) <= slack + _WHOLE) & (whole >= 0) & (whole <= largest))

    def check(self, response: Floats, index: pd.Index) -> None:
        """Name the first impossible entry, and what to do about it."""
        invalid = self.invalid(response)
        if not invalid.any():
            return
        row = int(invalid.argmax())
        value, trials = response[row], self.trials[row]
        found = f"The response '{self.name}' is {value:g} in row {index[row]}"
        if self.is_proportion and self.is_bernoulli:
            advice = (
                "Give the numbers of trials as weights." if 0 < value < 1 else "Recode it, or use cbind for counts."
            )
            raise DataError(f"{found}, but a binary response is 0 or 1. {advice}")
        if value < 0:
            raise DataError(f"{found}, but a count or a proportion cannot be negative. Correct it or drop the row.")
        if self.is_proportion and value > 1:
            raise DataError(
                f"{found}, which is more successes than trials: with weights as trials, the response is a "
                "proportion. Divide it by the trials, or use cbind(successes, failures)."
            )
        if self.is_proportion:
            raise DataError(f"{found}, which is {value * trials:g} of its {trials:g} trials and not a whole number.")
        if self.is_cbind and value > trials:
            raise DataError(f"{found}, which is more successes than its {trials:g} trials. Correct it or drop the row.")
        if value > 1e15:
            raise DataError(f"{found}, past the largest count that can be fitted, 1e15.")
        advice = "" if self.is_cbind else " For a rate, fit the count with the logarithm of the exposure as offset."
        raise DataError(f"{found}, but a count must be a whole number.{advice}")

    def read(self, source: Source) -> Floats:
        """The data's own response."""
        if self.levels:
            return self.from_labels(source.rows.frame[source.formula.response[0].variables[0]])
        return evaluate(source.formula.response[0], source.rows.frame)

    def from_labels(self, y: Any) -> Any:
        """Turn the labels of failure and success into 0 and 1, and leave numbers as they are."""
        if not self.levels or np.ndim(y) != 1:
            return y
        labels = np.asarray(y)
        codes = pd.Index(self.levels).get_indexer(labels)
        return y if labels.dtype.kind in "biuf" and (codes < 0).any() else np.where(codes < 0, np.nan, codes)


def read_outcome(
    family: Family, formula: str, data: Data, weights: str | ArrayLike | None, offset: str | ArrayLike | None
) -> tuple[Source, Outcome]:
    """Take the rows to fit, and find the form of their response, whose columns may be absent."""
    source = read_source(formula, data, weights, offset)
    parts, frame = source.formula.response, source.rows.frame
    name, ones = str(parts[0]), np.ones(len(frame))
    given = ones if source.weights is None else source.weights
    if not family.bounded:
        if len(parts) == 2:
            raise FormulaError(f"cbind(successes, failures) needs family='binomial', not '{family.name}'.")
        return source, Outcome(family, name, ones, given, False, None)
    trials = _cbind_trials(source) if len(parts) == 2 else None
    if trials is None:
        _check_whole(given, "The weights of a binomial response are its numbers of trials, which", frame.index)
        return source, Outcome(family, name, np.rint(given), ones, len(parts) == 2, _levels(source))
    if not trials.all():
        # Rows without trials hold no information, and are dropped as those without weight are.
        stated = as_frame(data)[weights] if isinstance(weights, str) else 1.0 if weights is None else weights
        kept = np.array(pd.to_numeric(np.broadcast_to(stated, source.rows.total), errors="coerce"), float)
        kept[source.rows.kept[trials == 0]] = 0.0
        return read_outcome(family, formula, data, kept, offset)
    return source, Outcome(family, name, trials, given, True, None)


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
    bad = (values < 0) | (np.abs(values - np.rint(values)) > _WHOLE)
    if bad.any():
        row = int(bad.argmax())
        cause = "cannot be negative" if values[row] < 0 else "must be whole numbers"
        raise DataError(f"{what} {cause}, but row {index[row]} has {values[row]:g}.")


def _levels(source: Source) -> tuple[Any, ...] | None:
    """The labels of a binary response. As in R, the later one is the success."""
    response = source.formula.response[0]
    if not source.has_response or not response.is_column:
        return None
    column = source.rows.frame[response.variables[0]]
    if column.dtype.kind == "b":
        return (False, True)
    if is_numeric(column):
        return None
    levels = tuple(factor(column).levels)
    if len(levels) == 1:
        raise DataError(
            f"The response '{response}' takes the single value {listed(levels)}, so there is nothing to fit."
        )
    if len(levels) > 2:
        raise DataError(
            f"A binary response has two levels, but '{response}' has {len(levels)}: {listed(levels)}. Recode it."
        )
    return levels
