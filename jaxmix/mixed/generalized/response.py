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
from jaxmix.mixed.generalized.modes import Response
from jaxmix.numerics.arrays import Bools, Floats

_WHOLE = 1e-8
_VAST_TRIALS = 1e4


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
    def density(self) -> Family:
        """The form of the family in which to compute."""
        return self.family.precise if self.family.precise and self.trials.max() > _VAST_TRIALS else self.family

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
        return np.zeros_like(y) if self.is_bernoulli else self.prior * self.density.constant(y, self.trials)

    def rows(self, response: Floats, dispersion: float) -> Response:
        """One response's log-likelihood as a function of η."""
        return Response(self.density, self.to_y(response), self.trials, self.prior, self.family.others(dispersion))

    def pearson(self, response: Floats, predictor: Floats, dispersion: Any) -> Floats:
        """The residuals from the means at η, over their standard deviations."""
        predictors = {"mean": predictor, **self.family.others(dispersion)}
        variance = np.maximum(self.family.variance(**predictors), 1e-300)
        return (self.to_y(response) - self.family.mean(**predictors)) * np.sqrt(self.trials * self.prior / variance)

    def _faults(self, response: Floats) -> dict[str, Bools]:
        """The family's check, made after rounding, since a proportion may have been written to a few decimals."""
        counts = self.counts(response)
        slack = np.minimum(0.005 * self.trials * (self.trials > 1), 0.1) if self.is_proportion else 0.0
        whole = np.rint(counts)
        return self.family.check(np.where(np.abs(counts - whole) <= slack + _WHOLE, whole, counts), self.trials)

    def invalid(self, response: Floats) -> Bools:
        """Which entries are impossible."""
        return np.logical_or.reduce(list(self._faults(response).values()))

    def check(self, response: Floats, index: pd.Index) -> None:
        """Name the first impossible entry, and what to do about it."""
        invalid = self.invalid(response)
        if not invalid.any():
            return
        row = int(invalid.argmax())
        value, trials = response[row], self.trials[row]
        cause = next(cause for cause, entries in self._faults(response).items() if entries[row])
        advice = "Correct it or drop the row."
        if self.is_proportion and self.is_bernoulli:
            cause = "not 0 or 1"
            advice = "Give the numbers of trials as weights." if 0 < value < 1 else "Recode it, or use cbind."
        elif self.is_proportion and value > 1:
            cause = "more successes than trials, since with weights as trials the response is a proportion"
            advice = "Divide it by the trials, or use cbind(successes, failures)."
        elif self.is_proportion and value > 0:
            cause = f"{value * trials:g} of its {trials:g} trials and {cause}"
        elif not self.family.bounded and value > 0 and value % 1:
            advice = "For a rate, fit the count with the logarithm of the exposure as offset."
        raise DataError(f"The response '{self.name}' is {value:g} in row {index[row]}, which is {cause}. {advice}")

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
