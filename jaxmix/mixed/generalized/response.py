"""The forms that a response takes, and what is wrong with one that cannot be fitted."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.categories import Categories
from jaxmix.data.columns import factor, is_numeric
from jaxmix.distributions.advice import better_suited
from jaxmix.distributions.families import find_family
from jaxmix.distributions.record import Family
from jaxmix.errors import DataError, ModelError, listed
from jaxmix.formula.design import evaluate
from jaxmix.formula.parser import Expression
from jaxmix.formula.tokens import quote
from jaxmix.formula.varying import VaryingMatrix, varying_matrices
from jaxmix.mixed.design.source import Source
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.packing import static, tree_of_arrays
from jaxmix.numerics.variates import Variates

WHOLE = 1e-8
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
            own[role] = xp.where((values >= 0) & (abs(values - whole) <= WHOLE), whole, np.nan)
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
        return xp.where(abs(counts - whole) <= slack + WHOLE, whole, counts)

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
        if self.categories or self.levels:
            return np.asarray(self.from_labels(response_values(source)), float)
        return evaluate(source.formula.response[0], source.rows.frame)

    def from_labels(self, y: Any) -> Any:
        """Turn labels into the numbers that stand for them, and leave numbers as they are. A Series stays one."""
        if self.categories and (labels := np.asarray(y)).dtype.kind not in "iuf":
            codes, is_missing = self.categories.code(labels), pd.isna(labels)
            if labels.ndim == 1:
                self.categories.checked_code(labels[~is_missing], pd.Series(y).index[~is_missing])
            numbers = np.where(codes < 0, np.where(is_missing, np.nan, _NO_CATEGORY), self.categories.numbers[codes])
        elif self.levels and np.ndim(y) == 1:
            codes = pd.Index(self.levels).get_indexer(labels := np.asarray(y))
            if labels.dtype.kind in "biuf" and (codes < 0).any():
                return y
            numbers = np.where(codes < 0, np.nan, codes)
        else:
            return y
        return pd.Series(numbers, y.index) if isinstance(y, pd.Series) else numbers


def response_values(source: Source) -> NDArray[Any]:
    response, frame = source.formula.response[0], source.rows.frame
    return np.asarray(frame[response.variables[0]]) if response.is_column else evaluate(response, frame)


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
