"""Marginalized random-effects models: a formula and a frame in, a labelled fit out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.categories import FAMILIES, found_categories, implied_categories
from jaxmix.data.conditioning import is_estimable
from jaxmix.data.frames import Data, as_frame, without_missing
from jaxmix.data.params import Params
from jaxmix.errors import DataError, FormulaError, ModelError, check_choice, silenced
from jaxmix.formula.parser import Formula, parse_formula
from jaxmix.formula.rewriting import updated
from jaxmix.inference.likelihood_ratio import NullDistribution
from jaxmix.marginalized import simulation
from jaxmix.marginalized.base import PanelModel
from jaxmix.marginalized.batch import MREMBatch, fit_batch, unseen_directions
from jaxmix.marginalized.design.dependence import Dependence, as_dependence
from jaxmix.marginalized.design.marginal import MarginalLogits, nonproportional_columns, terms_within
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.design.separation import refuse_separated
from jaxmix.marginalized.design.subjects import Group
from jaxmix.marginalized.design.terms import Columns, dependence_columns
from jaxmix.marginalized.fit import MREMFit
from jaxmix.marginalized.fitting import refine
from jaxmix.marginalized.fitting.integrator import Integrator
from jaxmix.marginalized.integration.structure import Structure
from jaxmix.marginalized.results import nesting, prediction
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.random import Seed
from jaxmix.results.batch import Failure
from jaxmix.results.model import Covariates, Model
from jaxmix.results.response import Pairing, ResponseForm


class MREM(PanelModel):
    """A marginal regression for repeated categorical responses, whose dependence gives it a full likelihood.

    `group` is the column of subjects, or a list of columns, and `time` orders their visits.
    `family` is `binary`, `ordinal` or `nominal`.
    `dependence` is `RandomIntercept` (the default), `AR1`, `Cholesky`, `Transition` or `Independence`, or a dict that
    states one. `categories` lists the response's values in order: the last is the event of a binary response, the
    highest of an ordinal one and the baseline of a nominal one. `nonproportional`, such as `"~ arm"`, names the terms
    of an ordinal model that have a coefficient at each cut-point. The response may be absent until it is needed.
    """

    discrete = takes_labels = True

    def __init__(
        self,
        formula: str,
        data: Data,
        group: Group,
        time: str | None = None,
        family: str = "binary",
        dependence: Dependence | Mapping[str, Any] | str | None = None,
        categories: Sequence[Any] | None = None,
        *,
        nonproportional: str | None = None,
        contrasts: Any = None,
    ) -> None:
        family = "binary" if family == "binomial" else family
        check_choice("family", family, FAMILIES)
        parsed, self.dependence = parse_formula(formula), as_dependence(dependence)
        self.group, self.time, self.family = group, time, family
        _check_arguments(parsed, time, family, self.dependence)
        whole = as_frame(data)
        self._take_rows(parsed, whole, dependence_columns(self.dependence.formulas), contrasts)
        self.categories, self._codes = self._read_categories(whole, categories)
        self._lay_out(whole, self.dependence)
        self._check_sd(self.terms.columns)
        self.nonproportional = nonproportional
        self._nonproportional_columns = nonproportional_columns(nonproportional, family, self.terms.regressions["mean"])

    def _data_for(self, frame: pd.DataFrame, rows: Any) -> pd.DataFrame:
        """The rows of missed visits stay, with an empty response, where the dependence reads its covariates there."""
        whole, names = self._arguments["data"], list(self.formula.response_columns)
        is_needed = dependence_columns(self.dependence.formulas) and self.rows.total > self.nobs
        if whole is None or not is_needed or self._absence:
            return frame
        whole = as_frame(whole)
        changed = frame[[*names, *frame.columns.difference(self.rows.frame.columns)]].set_axis(self.rows.kept[rows])
        return whole.assign(**changed.reindex(range(len(whole))).set_axis(whole.index))

    def rebuilt(self, change: str | None = None, **arguments: Any) -> Self:
        """A term that leaves the formula leaves `nonproportional` too."""
        if change and self.nonproportional and "nonproportional" not in arguments:
            arguments["nonproportional"] = terms_within(self.nonproportional, updated(self.formula_text, change))
        return super().rebuilt(change, **arguments)

    def _check_sd(self, columns: Columns) -> None:
        if Structure(kind=self.dependence.kind).is_shared:
            self.terms.refuse_varying_sd(columns)

    @cached_property
    def parameters(self) -> Parameters:
        assert self.categories is not None
        negative = self.panel.whole_gaps or self.dependence.kind != "ar1"
        marginal = MarginalLogits(self.categories, self.terms.regressions["mean"], self._nonproportional_columns)
        structure = Structure(
            self.family, self.dependence.kind, len(self.categories), self.terms.order, negative, marginal.is_partial
        )
        return Parameters(structure, self.terms, self.categories, marginal)

    @property
    def adjusts_tests(self) -> bool:
        return self.dependence.kind != "independence"

    @cached_property
    def integrator(self) -> Integrator:
        return Integrator(self.parameters)

    def _with_categories(
        self, *, values: NDArray[Any] | None = None, dtype: Any = None, params: Params | None = None
    ) -> "MREM":
        """This model, or for a plan that lists no categories a copy with those of the responses or parameters."""
        if self.categories is not None:
            return self
        settled = self.twin()
        if values is None:
            settled.__dict__["categories"] = implied_categories(self.family, self.response_name, params)
        else:
            settled.__dict__["categories"] = found_categories(self.family, self.response_name, values, dtype)
        return settled

    def _own_codes(self) -> Ints:
        if self._codes is None:
            raise DataError(self._absence)
        return self._codes

    @property
    def response(self) -> NDArray[Any]:
        """The data's own response, as the numbers that `simulate` returns."""
        codes = self._own_codes()
        return self.parameters.categories.numbers[codes]

    def columns_for(self, covariates: Mapping[str, NDArray[Any]], datasets: slice | Ints) -> Columns:
        columns = super().columns_for(covariates, datasets)
        if covariates:
            self._check_sd(columns)
        return columns

    def fit(self, y: ArrayLike | None = None) -> MREMFit:
        """Fit the data's response, or a new one, given as labels or as the numbers that `simulate` returns."""
        if y is None:
            model, codes = self, self._own_codes()
        else:
            values = self.rows.align(y, "y", dtype=None)
            if values.ndim > 1:
                raise DataError(f"y must have shape ({self.nobs},), not {values.shape}. For many, use fit_many.")
            model = self._with_categories(values=values, dtype=getattr(y, "dtype", None))
            codes = model.parameters.categories.checked_code(values, self.rows.frame.index)
        integrator, steps = model.integrator, model.panel.by_step(codes)
        model.parameters.categories.refuse_empty(codes)
        refuse_separated(model.parameters, steps, self.rows.frame)
        fitted = refine.fit_datasets(integrator, self.terms.columns, steps[None])
        return MREMFit(model, codes, refine.Fitted._make(each[0] for each in fitted))

    def fit_many(
        self, Y: ArrayLike, *, covariates: Covariates | None = None, observed: ArrayLike | None = None
    ) -> MREMBatch:
        values = self.rows.align(Y, "Y", leading=1, dtype=None)
        if values.ndim > 2:
            raise DataError(f"Y must have shape (datasets, {self.nobs}), not {values.shape}.")
        varied, seen = self._variation(len(values), covariates, observed)
        seen = without_missing(seen, values, *varied.values())
        known = values if seen is None else values[seen]
        model = self._with_categories(values=known[np.isfinite(known)] if known.dtype.kind == "f" else known)
        batch = fit_batch(model, values, varied, seen)
        for index in np.flatnonzero(np.isin(batch.failure, [Failure.ALIASED, Failure.NOT_FINITE])).tolist():
            present = np.ones(self.nobs, bool) if seen is None else seen[index]
            with silenced(), suppress(DataError, FormulaError):
                model._fit_alone(batch, index, values[index], {k: v[index] for k, v in varied.items()}, present)
        return batch

    def _fit_alone(
        self, batch: MREMBatch, index: int, values: NDArray[Any], varied: Mapping[str, NDArray[Any]], present: Bools
    ) -> None:
        """Put in the batch the single fit of a dataset that has an empty cell, or a gap in a covariate."""
        frame, parameters = (
            self.rows.frame.drop(columns=list(self.formula.response_columns), errors="ignore"),
            self.parameters,
        )
        filled = {name: np.where(present, own, frame[name].to_numpy()) for name, own in varied.items()}
        columns = self.terms.varied(frame, {k: v[None] for k, v in filled.items()}) if varied else self.terms.columns
        frame = frame.assign(**{name: _like(frame[name], own) for name, own in filled.items()})
        settings = self.group, self.time, self.family, self.dependence, parameters.categories.labels
        alone = MREM(
            self.formula.text, frame[present], *settings, nonproportional=self.nonproportional, contrasts=self.contrasts
        )
        refit = fit_batch(alone, values[None, present], {}, None)
        unseen = unseen_directions(parameters, columns, self.panel.by_step(np.where(present, 0, -1)[None]) >= 0)[0]
        estimable = is_estimable(parameters.jacobian(np.full(parameters.count, 0.5)), unseen)
        for name in np.array(parameters.names)[~estimable]:
            for own in MREMBatch.per_parameter:
                getattr(refit, own).pop(name, None)
        batch.put(np.array([index]), refit, estimable[: len(batch.names)])

    def simulate(
        self, params: Params, n: int = 1, seed: Seed = 0, *, start: int = 0, covariates: Covariates | None = None
    ) -> NDArray[Any]:
        """Draw responses, (n, rows): 0 and 1 if binary, else numeric categories as such and text as 1, 2, ..."""
        model = self._with_categories(params=params)
        varied = self._variation(n, covariates)[0]
        columns = partial(model.columns_for, varied) if varied else model.terms.columns
        theta = model.parameters.read(params)
        if model.parameters.marginal.is_partial:
            prediction.refuse_crossing(
                model.parameters, theta, self.rows.stacked(varied) if varied else self.rows.frame
            )
        return simulation.simulate(model.integrator, theta, columns, n, seed, start)

    def true_values(self, params: Params) -> dict[str, float]:
        parameters = self._with_categories(params=params).parameters
        return dict(zip(parameters.names, parameters.flatten(params).tolist(), strict=True))

    @property
    def response_form(self) -> ResponseForm:
        if self.family == "binary" or self.categories is None:
            return ResponseForm(trials=np.ones(self.nobs) if self.family == "binary" else None)
        return ResponseForm(categories=dict(zip(self.categories.labels, self.categories.numbers, strict=True)))

    @property
    def marginal_scale(self) -> tuple[str, str] | None:
        return ("binary", "logit") if self.family == "binary" else None

    def check_contains(self, smaller: Model, pairing: Pairing) -> None:
        if not isinstance(smaller, MREM):
            raise ModelError("Only another marginalized model can be nested in one. Use jaxmix.compare.")
        nesting.check_contains(self, smaller, pairing)

    def null_distribution(self, smaller: "MREM", pairing: Pairing, df: int, seed: Seed) -> NullDistribution | None:
        return nesting.null_distribution(self, smaller, df)

    def loglik(self, params: Params) -> float:
        """The log-likelihood of the data's response at `params`."""
        return float(self.group_loglik(params).sum(skipna=False))

    def group_loglik(self, params: Params) -> pd.Series:
        """Each subject's log-likelihood. `attrs["integration_error"]` estimates the error of their sum."""
        codes = self.panel.by_step(self._own_codes())
        logliks, error = refine.evaluate(self.integrator, self.terms.columns, codes, self.parameters.read(params))
        if not np.isfinite(error):
            raise ModelError("The parameters are too extreme for the likelihood to be computed.")
        series = pd.Series(logliks, index=self.panel.labels, name="loglik")
        series.attrs["integration_error"] = error
        return series

    def delta(self, params: Params) -> Floats:
        """The conditional intercepts Δ: one for each row, or (rows, categories − 1) unless the response is binary."""
        delta = self._describe(params)[0]
        return delta[:, 0] if self.family == "binary" else delta

    def sd(self, params: Params) -> Floats:
        """The standard deviation of each row's random effect; for a nominal response, (rows, categories − 1)."""
        sd = self._describe(params)[1]
        return sd if self.family == "nominal" else sd[:, 0]

    def _describe(self, params: Params) -> list[Floats]:
        model = self._with_categories(params=params)
        predictors = model.integrator.predictors(
            model.parameters.matrix(self.terms.columns), model.parameters.read(params)
        )
        return [each[0, self.panel.step_of_row] for each in model.integrator.delta_and_sd(predictors)]


def _like(column: pd.Series, values: NDArray[Any]) -> Any:
    """Labels keep the order of the column's levels."""
    return pd.Categorical(values, dtype=column.dtype) if isinstance(column.dtype, pd.CategoricalDtype) else values


def _check_arguments(formula: Formula, time: Any, family: str, dependence: Dependence) -> None:
    if formula.random:
        raise ModelError(
            "A marginalized model takes no random term in its formula. Name the subjects with `group`, and choose "
            "the random effects with `dependence`."
        )
    if len(formula.response) > 1:
        raise ModelError("A marginalized model needs one response for each visit, not counts in cbind().")
    if time is None and dependence.is_serial:
        raise ModelError(f"{type(dependence).__name__} needs `time`, the column that orders a subject's visits.")
    if dependence.kind.startswith("transition") and family != "binary":
        raise ModelError(f"Transition is for a binary response. For the family '{family}', use RandomIntercept or AR1.")
    if family == "nominal" and dependence.kind == "cholesky":
        raise ModelError("Cholesky is for a binary or ordinal response. For a nominal one, use RandomIntercept or AR1.")
    if family == "nominal" and formula.offsets:
        raise ModelError("A nominal model has a logit for each category, so it takes no offset.")


def mrem(
    formula: str,
    data: Data,
    group: Group,
    time: str | None = None,
    family: str = "binary",
    dependence: Dependence | Mapping[str, Any] | str | None = None,
    categories: Sequence[Any] | None = None,
    *,
    nonproportional: str | None = None,
    contrasts: Any = None,
) -> MREMFit:
    """Fit a marginalized random-effects model. The arguments are those of `MREM`."""
    options: dict[str, Any] = {"nonproportional": nonproportional, "contrasts": contrasts}
    return MREM(formula, data, group, time, family, dependence, categories, **options).fit()
