"""The forms that a response takes, and what is wrong with one that cannot be fitted."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.categories import Categories, declared_categories, found_categories
from jaxmix.data.columns import check_not_numbers, factor, is_numeric
from jaxmix.data.frames import Data, as_frame, select
from jaxmix.distributions.advice import better_suited
from jaxmix.distributions.families import find_family
from jaxmix.distributions.record import Family
from jaxmix.errors import DataError, FormulaError, ModelError, listed, suggestion
from jaxmix.formula.design import evaluate
from jaxmix.formula.parser import Expression, Formula
from jaxmix.formula.tokens import quote
from jaxmix.formula.varying import VaryingMatrix, varying_matrices
from jaxmix.mixed.design.source import Source, read_source
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.packing import static, tree_of_arrays
from jaxmix.numerics.variates import Variates

_WHOLE = 1e-8
_VAST_TRIALS = 1e4
_NO_CATEGORY = -1e300


@tree_of_arrays
class Outcome:
    """How a response column relates to the family's y: it holds y itself, successes (`cbind`) or categories.

    `trials` is one for a family that has none, and `prior` holds weights that are not trials. Where those differ
    between datasets, they are the sums of their `terms`. `density` is the form of the family in which to compute.
    `levels` are the labels of failure and success, where the column holds labels. `numbers` stand for the
    `categories` in arrays, where they are not 1, 2, ...
    """

    trials: AnyArray
    prior: AnyArray
    terms: dict[str, list[VaryingMatrix]]
    family: Family = static()
    density: Family = static()
    name: str = static()
    is_cbind: bool = static()
    is_bernoulli: bool = static()
    weights_role: str = static()
    levels: tuple[Any, ...] | None = static()
    categories: Categories | None = static(default=None)
    numbers: tuple[float, ...] | None = static(default=None)

    @classmethod
    def of(cls, family: Family, source: Source, trials: Floats | None) -> Self:
        """Without `trials`, those of a binomial response are its weights."""
        parts, ones = source.formula.response, np.ones(len(source.rows))
        weights = ones if source.weights is None else source.weights
        role = "trials" if family.bounded and trials is None else "prior"
        trials, prior = (np.rint(weights), ones) if role == "trials" else (ones if trials is None else trials, weights)
        density = family.precise if family.precise and trials.max() > _VAST_TRIALS else family
        binary, levels = family.bounded and bool((trials == 1).all()), _levels(source) if role == "trials" else None
        if binary and (family.dispersion or family.zero):
            raise ModelError(
                f"With one trial in every row, the mean of '{parts[0]}' fixes its whole distribution, so it cannot "
                f"show {'extra zeros' if family.zero else 'overdispersion'}. Use family='binomial' with no zero part, "
                "or give the trials as weights or by cbind(successes, failures)."
            )
        return cls(trials, prior, {}, family, density, str(parts[0]), len(parts) == 2, binary, role, levels)

    def with_categories(self, categories: Categories) -> Self:
        """Compiled code sees only their number."""
        name, link, numbers = self.family.name, self.family.link.name, tuple(map(float, categories.numbers))
        return replace(
            self,
            family=find_family(name, link, categories=categories.labels),
            density=find_family(name, link, categories=len(categories)),
            categories=categories,
            numbers=None if numbers == tuple(range(1, len(numbers) + 1)) else numbers,
        )

    def in_lanes(self, source: Source, varied: Collection[str]) -> Self:
        """The same for responses of shape (rows, lanes), of datasets in which the columns `varied` differ."""
        parts, frame, terms = source.formula.response, source.rows.frame, {}
        if (weights := source.roles.get("weights", "")) in varied:
            terms[self.weights_role] = varying_matrices([Expression(quote(weights), (weights,))], frame, varied)
        if self.is_cbind and not set(varied).isdisjoint(source.formula.response_columns):
            absent = {name: 0.0 for name in source.formula.response_columns if name not in frame}
            terms["trials"] = varying_matrices(parts, frame.assign(**absent), varied)
        own = replace(self, trials=self.trials[:, None], prior=self.prior[:, None], terms=terms)
        own = replace(own, name="", levels=None, categories=None, family=own.density if own.categories else own.family)
        precise = self.family.precise or self.family
        return replace(own, density=precise, is_bernoulli=False) if "trials" in terms else own

    def at(self, covariates: Mapping[str, AnyArray]) -> Self:
        """With each dataset's own trials and weights. Those that are impossible are NaN."""
        own: dict[str, Any] = {
            role: sum(term.matrix(covariates)[0] for term in terms) for role, terms in self.terms.items()
        }
        for role, values in own.items():
            xp = namespace(values)
            whole = xp.rint(values) if role == "trials" else values
            own[role] = xp.where((values >= 0) & (abs(values - whole) <= _WHOLE), whole, np.nan)
        return replace(self, **own) if own else self

    @property
    def is_proportion(self) -> bool:
        return self.family.bounded and not self.is_cbind

    def counts(self, response: AnyArray) -> AnyArray:
        return response * self.trials if self.is_proportion else response

    def to_y(self, response: AnyArray) -> AnyArray:
        """A number that stands for no category becomes zero."""
        if self.numbers:
            return sum((k * (response == number) for k, number in enumerate(self.numbers, 1)), 0 * response)
        return namespace(response).rint(self.counts(response)) / self.trials if self.family.discrete else response

    def draw(self, variates: Variates, **predictors: AnyArray) -> AnyArray:
        """Responses in the form of the column's own."""
        counts = self.family.draw(variates, None if self.is_bernoulli else self.trials, **predictors)
        if self.numbers:
            return sum((number * (counts == k) for k, number in enumerate(self.numbers, 1)), 0 * counts)
        return counts / namespace(counts).maximum(self.trials, 1) if self.is_proportion else counts

    def mean(self, **predictors: Floats) -> Floats:
        """That of y or, for categories, of the numbers that stand for them."""
        if self.numbers and self.family.probabilities:
            return np.tensordot(self.numbers, self.family.probabilities(**predictors), 1)
        return self.family.mean(**predictors)

    def pearson(self, response: Floats, **predictors: Floats) -> Floats:
        """The residuals from the means, over their standard deviations or, where those are infinite, the scale."""
        variance = np.maximum(self.family.variance(self.trials, **predictors), 1e-300)
        variance = np.where(variance < np.inf, variance, np.square(predictors.get("dispersion", np.inf)))
        return (self.to_y(response) - self.family.mean(**predictors)) * np.sqrt(self.prior / variance)

    def _checked_counts(self, response: AnyArray) -> AnyArray:
        """What the family's check sees. A proportion may have been written to a few decimals."""
        if self.numbers or not self.family.discrete:
            return self.to_y(response)
        xp, counts = namespace(response), self.counts(response)
        slack = xp.minimum(0.005 * self.trials * (self.trials > 1), 0.1) if self.is_proportion else 0.0
        whole = xp.rint(counts)
        return xp.where(abs(counts - whole) <= slack + _WHOLE, whole, counts)

    def invalid(self, response: AnyArray) -> AnyArray:
        """Which entries are impossible."""
        return self.family.impossible(self._checked_counts(response), self.trials)

    def check(self, response: Floats, index: pd.Index) -> None:
        """Name the first impossible entry, and what to do about it."""
        counts = self._checked_counts(response)
        invalid = self.family.impossible(counts, self.trials)
        if not invalid.any():
            return
        row = int(invalid.argmax())
        value, trials = response[row], self.trials[row]
        cause = next(cause for cause, entries in self.family.check(counts, self.trials).items() if entries[row])
        advice, holds = "Correct it or drop the row.", ""
        if self.is_proportion and self.is_bernoulli:
            cause = "not 0 or 1"
            advice = "Give the numbers of trials as weights." if 0 < value < 1 else "Recode it, or use cbind."
        elif self.is_proportion and value > 1:
            cause = "more successes than trials, since with weights as trials the response is a proportion"
            advice = "Divide it by the trials, or use cbind(successes, failures)."
        elif self.is_proportion and value > 0:
            cause = f"{value * trials:g} of its {trials:g} trials and {cause}"
        elif self.categories:
            cause = f"{cause} {listed(self.categories.labels)}"
        elif not self.is_cbind:
            holds = f", but the {self.family.name} family holds {self.family.holds}"
            if self.family.discrete and value > 0 and value % 1:
                advice = "For a rate, fit the count with the logarithm of the exposure as offset."
        others = [] if self.is_cbind or self.categories else better_suited(self.family, response)
        fault = f"The response '{self.name}' is {value:g} in row {index[row]}, which is {cause}{holds}."
        raise DataError(" ".join([fault, advice, *others]))

    def check_variety(self, response: Floats) -> None:
        """Refuse a possible response that lacks a kind of value without which a parameter has no estimate."""
        family, y = self.family, self.to_y(response)
        if self.categories:
            self.categories.refuse_empty(y.astype(int) - 1)
        for kind, rows in family.needs(y).items():
            if not rows.any():
                advice = " ".join(better_suited(family, response)) or "Choose another family."
                raise DataError(f"The {family.name} family needs {kind}, but '{self.name}' has none. {advice}")
        if family.zero and y.all():
            instead = "" if family.hurdle else " For counts that cannot be zero, use a truncated family."
            raise DataError(
                f"The response '{self.name}' has no zeros, so zero= has nothing to model. Leave it out, and fit "
                f"family='{family.name}' alone.{instead * (family.discrete and not family.bounded)}"
            )

    def read(self, source: Source) -> Floats:
        """The data's own response."""
        if self.categories:
            return self.from_labels(_values(source))
        if self.levels:
            return self.from_labels(source.rows.frame[source.formula.response[0].variables[0]])
        return evaluate(source.formula.response[0], source.rows.frame)

    def from_labels(self, y: Any) -> Any:
        """Turn labels into the numbers that stand for them, and leave numbers as they are."""
        if self.categories and (labels := np.asarray(y)).dtype.kind not in "iuf":
            codes = self.categories.code(labels)
            return np.where(codes < 0, np.where(pd.isna(labels), np.nan, _NO_CATEGORY), self.categories.numbers[codes])
        if not self.levels or np.ndim(y) != 1:
            return y
        labels = np.asarray(y)
        codes = pd.Index(self.levels).get_indexer(labels)
        return y if labels.dtype.kind in "biuf" and (codes < 0).any() else np.where(codes < 0, np.nan, codes)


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


def _values(source: Source) -> NDArray[Any]:
    response, frame = source.formula.response[0], source.rows.frame
    return np.asarray(frame[response.variables[0]]) if response.is_column else evaluate(response, frame)


def _categories(source: Source, data: Data, listed: Sequence[Any] | None) -> Categories:
    """Those that the caller lists, or that the column's type declares, or else its sorted numbers."""
    response, frame = source.formula.response[0], source.rows.frame
    name = response.variables[0] if response.is_column else str(response)
    if not source.has_response and listed is None:
        raise DataError(
            f"The data have no column '{name}'. {suggestion(name, source.columns)} To plan a study without the "
            "response, list its `categories`."
        )
    values = _values(source) if source.has_response else None
    if listed is not None:
        found = declared_categories("ordinal", name, listed, values)
    else:
        if response.is_column and not is_numeric(frame[name]):
            check_not_numbers(frame[name], "list them in `categories`")
        dtype = select(as_frame(data, [name]), [name])[name].dtype if response.is_column else None
        found = found_categories("ordinal", name, _values(source), dtype)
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
            f"A binary response has two levels, but '{response}' has {len(levels)}: {listed(levels)}. Recode it, or "
            "use family='ordinal' if they have an order."
        )
    return levels
