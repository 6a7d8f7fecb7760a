"""What the models of a marginal regression share, and what a fit needs to know of its marginalized model."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.categories import Categories, declared_categories, found_categories
from jaxmix.data.columns import check_not_numbers, is_numeric
from jaxmix.data.conditioning import orthonormalize
from jaxmix.data.frames import complete_rows
from jaxmix.data.params import Params
from jaxmix.errors import DataError, DataWarning, suggestion, warn
from jaxmix.formula.design import evaluate
from jaxmix.formula.parser import Expression, Formula
from jaxmix.formula.rewriting import with_contrasts
from jaxmix.inference.contrasts import independent_rows
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.marginalized.design.dependence import Cholesky, Dependence
from jaxmix.marginalized.design.panel import Panel
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.design.subjects import Group, group_columns, merged_subjects
from jaxmix.marginalized.design.terms import Columns, Terms
from jaxmix.marginalized.fitting.integrator import Integrator
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.regression_model import RegressionModel


class MarginalModel(RegressionModel):
    """A regression for the mean of repeated responses, on a panel of subjects."""

    formula: Formula
    family: str
    group: Group
    time: str | None
    panel: Panel
    terms: Terms
    notes: list[str]
    """Sentences on the rows and the subjects, for a fit's summary."""

    def _take_rows(self, formula: Formula, whole: pd.DataFrame, further: Sequence[str], contrasts: Any) -> None:
        """Keep the rows that are complete in the columns of the model and in `further` ones."""
        self._keys = group_columns(self.group, self.time)
        absent = [name for name in formula.response_columns if name not in whole.columns]
        needed = [*formula.predictor_columns, *further, *self._keys, *filter(None, [self.time])]
        self.rows = complete_rows(whole, needed if absent else [*formula.response_columns, *needed], to_fit=True)
        self.formula = with_contrasts(formula, contrasts, self.rows.frame)
        self._absence = absent and f"The data have no column '{absent[0]}'. {suggestion(absent[0], whole.columns)}"

    def _lay_out(self, whole: pd.DataFrame, dependence: Dependence) -> None:
        """Build the panel and its terms, and point out ids that seem to cover several subjects."""
        frame, order = self.rows.frame, int(dependence.order) if isinstance(dependence, Cholesky) else 0
        self.panel = panel = Panel(frame, self._keys, self.time, dependence)
        self.terms = Terms(self.formula, dependence.formulas, self.family, order, panel, frame, whole)
        self.notes, steps = self.rows.notes, panel.step_of_row
        ignored, times = (
            [*self._keys, self.time, *self.formula.response_columns],
            panel.times[steps] if self.time else None,
        )
        if merger := merged_subjects(whole, self.rows.kept, ignored, panel.subject[steps], times):
            doubt = (
                f"The same ids of '{panel.group}' occur under several values of '{merger.column}'. If they are "
                f"different subjects there, {merger.subjects:,} subjects would be merged into {len(panel.labels):,}: "
                f"give group={[merger.column, *self._keys]}. If they are not, drop the column '{merger.column}'."
            )
            if merger.is_certain:
                raise DataError(doubt)
            self.notes.append(doubt)
            warn(doubt, DataWarning)

    def _read_categories(
        self, whole: pd.DataFrame, listed: Sequence[Any] | None
    ) -> tuple[Categories | None, Ints | None]:
        name, frame = self.response_name, self.rows.frame
        if self._absence:
            listed = [0, 1] if listed is None and self.family == "binary" else listed
            return None if listed is None else declared_categories(self.family, name, listed, None), None
        is_column = self.formula.response[0].is_column
        values = np.asarray(frame[name]) if is_column else evaluate(self.formula.response[0], frame)
        if listed is None:
            if is_column and not is_numeric(frame[name]):
                check_not_numbers(frame[name], "list them in `categories`")
            categories = found_categories(self.family, name, values, whole[name].dtype if is_column else None)
        else:
            categories = declared_categories(self.family, name, listed, values)
        return categories, categories.checked_code(values, frame.index, stand_ins=False)

    @property
    def ngroups(self) -> dict[str, int]:
        return {self.panel.group: len(self.panel.labels)}

    @property
    def layout(self) -> str:
        """The rows, subjects and visits, for a summary."""
        panel = self.panel
        visits = np.bincount(panel.subject[panel.row >= 0])
        each = " to ".join(map(str, np.unique([visits.min(), visits.max()])))
        return f"{self.nobs:,} in {len(panel.labels):,} subjects of '{panel.group}', with {each} visits each"

    def columns_for(self, covariates: Mapping[str, NDArray[Any]], datasets: slice | Ints) -> Columns:
        """The model's own columns, or those of some datasets of a batch with `covariates`."""
        if not covariates:
            return self.terms.columns
        if name := next((name for name in covariates if name in (*self._keys, self.time)), None):
            raise DataError(f"'{name}' lays out the visits, so it cannot differ between datasets. Use `observed`.")
        return self.terms.varied(self.rows.frame, {name: each[datasets] for name, each in covariates.items()})

    @property
    def response_name(self) -> str:
        (expression,) = self.formula.response
        return expression.variables[0] if expression.is_column else str(expression)

    @cached_property
    def fixed_effects(self) -> FixedEffects:
        mean, frame = self.terms.regressions["mean"], self.rows.frame
        basis = orthonormalize(mean.raw(frame))._replace(kept=mean.kept)
        return FixedEffects(mean.design, frame, basis, adds_intercept=mean.adds_constant)

    @property
    def offsets(self) -> tuple[Expression, ...]:
        return self.formula.offsets


class PanelModel(MarginalModel):
    dependence: Dependence
    nonproportional: str | None

    @property
    @abstractmethod
    def parameters(self) -> Parameters: ...

    @property
    @abstractmethod
    def integrator(self) -> Integrator: ...

    def on_coefficients(self, rows: Floats) -> Floats:
        marginal = self.parameters.marginal
        # No term's hypothesis involves the intercept, which an ordinal model has among its cut-points.
        each = marginal.each_logit(rows)[:, : len(marginal.names)]
        if self.family != "ordinal":
            return each
        return independent_rows(each)[0] if marginal.is_partial and len(rows) else each[: len(rows)]

    @abstractmethod
    def delta(self, params: Params) -> Floats:
        """The conditional intercepts Δ."""
