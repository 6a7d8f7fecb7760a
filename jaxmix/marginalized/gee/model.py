"""Generalized estimating equations: a formula and a frame in, a labelled fit out."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.columns import place
from jaxmix.data.frames import Data, as_frame, without_missing
from jaxmix.data.params import Params
from jaxmix.data.separation import refuse_separation
from jaxmix.errors import DataError, ModelError, check_choice
from jaxmix.formula.design import evaluate
from jaxmix.formula.parser import parse_formula
from jaxmix.marginalized.design.dependence import Independence
from jaxmix.marginalized.design.subjects import Group
from jaxmix.marginalized.gee.base import EquationsModel
from jaxmix.marginalized.gee.batch import GEEBatch
from jaxmix.marginalized.gee.correlations import CORRELATIONS
from jaxmix.marginalized.gee.datasets import Responses, failures, signed
from jaxmix.marginalized.gee.equations import Equations
from jaxmix.marginalized.gee.fit import GEEFit
from jaxmix.marginalized.gee.moments import Moments
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.blas import blas_for
from jaxmix.results.batch import Failure
from jaxmix.results.model import NO_LIKELIHOOD, Covariates, Model
from jaxmix.results.response import ResponseForm

_NO_DISTRIBUTION = (
    "GEE states only the means, so it cannot be simulated from. Draw from mrem, lmer or glmer; in a study, make that "
    "the model and GEE a candidate."
)


class _Ordered(Independence):
    """A panel with no regression for its dependence, whose times must have an order."""

    is_serial = True


class GEE(EquationsModel):
    """A marginal regression for repeated responses, fitted by Liang and Zeger's estimating equations.

    `group` is the column of subjects, or a list of columns. `family` is `binary`, `poisson` or `gaussian`, and `link`
    by default its canonical one. The working `correlation` is `exchangeable`, `independence` or `ar1`, whose lags are
    steps among the distinct values of `time`. `categories` lists a binary response's two values, with the event last.
    """

    def __init__(
        self,
        formula: str,
        data: Data,
        group: Group,
        time: str | None = None,
        family: str = "binary",
        correlation: str = "exchangeable",
        *,
        link: str | None = None,
        categories: Sequence[Any] | None = None,
        contrasts: Any = None,
    ) -> None:
        moments, parsed, whole = Moments.named(family, link), parse_formula(formula), as_frame(data)
        correlation = "independence" if correlation == "independent" else correlation
        check_choice("correlation", correlation, CORRELATIONS)
        if parsed.random:
            raise ModelError("GEE takes no random term in its formula. Name the subjects with `group`.")
        if len(parsed.response) > 1:
            raise ModelError("GEE needs one response for each row, not counts in cbind(). Give each trial a row.")
        if correlation == "ar1" and time is None:
            raise ModelError("The correlation 'ar1' needs `time`, the column that orders a subject's visits.")
        if categories is not None and moments.family != "binary":
            raise ModelError(f"`categories` is for a binary response, not for the family '{moments.family}'.")
        self.group, self.time, self.family, self.correlation = group, time, moments.family, correlation
        self.discrete, self.takes_labels = moments.family != "gaussian", moments.family == "binary"
        self._take_rows(parsed, whole, [], contrasts)
        if self.family == "binary":
            found, self._response = self._read_categories(whole, categories)
        else:
            found, self._response = None, None if self._absence else evaluate(parsed.response[0], self.rows.frame)
        self.categories = found or ()
        self._lay_out(whole, _Ordered() if correlation == "ar1" else Independence())
        if len(self.panel.labels) < 2:
            raise DataError(f"All rows are of one subject of '{self.panel.group}', and a sandwich needs several.")
        self.equations = Equations(moments, CORRELATIONS[correlation](self.panel))

    @property
    def response(self) -> NDArray[Any]:
        """The data's own response, as 0 and 1 if it is binary."""
        if self._response is None:
            raise DataError(self._absence)
        return self._response.astype(float)

    @property
    def response_form(self) -> ResponseForm:
        return ResponseForm(trials=np.ones(self.nobs) if self.family == "binary" else None)

    @property
    def marginal_scale(self) -> tuple[str, str]:
        return self.equations.moments

    def fit(self, y: ArrayLike | None = None) -> GEEFit:
        """Fit the data's response, or a new one."""
        response = self.response if y is None else self._read(y)
        self._check(response)
        ((_, data),) = Responses(self, response[None]).chunks(np.zeros(1, int))
        with blas_for(data.x.size):
            solution = self.equations.solve(data)
            failure = failures(self.family, data, solution)[0]
            if failure == Failure.SEPARATED:
                self._refuse_separated(response)
            if failure == Failure.NO_RESIDUAL:
                raise DataError(f"The terms fit '{self.response_name}' exactly, so there is no error to estimate.")
            if not np.isfinite(solution.scale + solution.theta.sum()).all():
                raise ModelError(
                    f"Under the {self.equations.moments.link_name} link the means run out of their range. Choose "
                    'another link; for risk ratios, take family="poisson".'
                )
            return GEEFit(self, response, data, solution)

    def _read(self, y: ArrayLike) -> Floats:
        values = self.rows.align(y, "y", dtype=None if self.categories else float)
        if values.ndim > 1:
            raise DataError(f"y must have shape ({self.nobs},), not {values.shape}. For many, use fit_many.")
        return np.array(
            self.categories.checked_code(values, self.rows.frame.index) if self.categories else values, float
        )

    def _check(self, response: Floats) -> None:
        if (bad := ~np.isfinite(response) | self.equations.moments.impossible(response)).any():
            row = int(bad.argmax())
            raise DataError(
                f"The response '{self.response_name}' is {response[row]:g} in {place(self.rows.frame.index, row)}, "
                f"which the family '{self.family}' cannot take. Correct it or drop the row."
            )
        if response.min() == response.max():
            raise DataError(
                f"The response '{self.response_name}' takes one value only, so there is nothing to estimate."
            )

    def _refuse_separated(self, response: Floats) -> None:
        regression, frame = self.terms.regressions["mean"], self.rows.frame
        rows = np.abs(signed(self.family, np.arange(self.nobs), response))
        inequalities = signed(self.family, regression.raw(frame), response)
        refuse_separation(inequalities, regression.term_of, self.response_name, frame.iloc[rows])

    def fit_many(
        self, Y: ArrayLike, *, covariates: Covariates | None = None, observed: ArrayLike | None = None
    ) -> GEEBatch:
        values = self.rows.align(Y, "Y", leading=1, dtype=None if self.categories else float)
        if values.ndim > 2:
            raise DataError(f"Y must have shape (datasets, {self.nobs}), not {values.shape}.")
        varied, seen = self._variation(len(values), covariates, observed)
        seen = without_missing(seen, values, *varied.values())
        y = self.categories.code(values).astype(float) if self.categories else values.copy()
        # The tests read these arrays again later. X is built for absent rows too, so they need some value.
        frame = self.rows.frame
        filled = {
            name: np.where(gaps, frame[name].to_numpy(), own) if (gaps := pd.isna(own)).any() else own.copy()
            for name, own in varied.items()
        }
        return GEEBatch(Responses(self, y, filled, None if seen is None else seen.copy()))

    def simulate(self, params: Params, *arguments: Any, **options: Any) -> NoReturn:
        raise ModelError(_NO_DISTRIBUTION)

    def true_values(self, params: Params) -> NoReturn:
        raise ModelError(_NO_DISTRIBUTION)

    def check_same_measure(self, other: Model) -> None:
        """Quasi-likelihoods of one family can be set side by side."""
        if not isinstance(other, GEE) or other.family != self.family:
            super().check_same_measure(other)

    def comparable_with(self, models: Sequence[Model]) -> NoReturn:
        raise ModelError(NO_LIKELIHOOD)


def gee(
    formula: str,
    data: Data,
    group: Group,
    time: str | None = None,
    family: str = "binary",
    correlation: str = "exchangeable",
    *,
    link: str | None = None,
    categories: Sequence[Any] | None = None,
    contrasts: Any = None,
) -> GEEFit:
    """Fit a marginal regression by generalized estimating equations. The arguments are those of `GEE`."""
    options: dict[str, Any] = {"link": link, "categories": categories, "contrasts": contrasts}
    return GEE(formula, data, group, time, family, correlation, **options).fit()
