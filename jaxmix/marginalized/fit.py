"""The result of fitting a marginalized model."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.frames import Data
from jaxmix.errors import ConvergenceWarning, ModelError, check_choice, warn
from jaxmix.inference.back_transform import Inverse
from jaxmix.inference.means import LOGIT, Cells, Link, Means, expit
from jaxmix.inference.small_sample import SmallSample, is_small_sample
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.inference.wald import wald_table
from jaxmix.marginalized import simulation
from jaxmix.marginalized.base import PanelModel
from jaxmix.marginalized.fitting.covariance import covariances
from jaxmix.marginalized.fitting.refine import Boundary, Fitted
from jaxmix.marginalized.results import effect, modes, notes, prediction, report, small_sample
from jaxmix.marginalized.results.means import NOTES, marginal_means
from jaxmix.marginalized.results.proportional_odds import proportional_odds_test
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import Seed
from jaxmix.results.noted import NotedTable
from jaxmix.results.regression_fit import Names, RegressionFit
from jaxmix.results.reported import Block, Effect, Grid
from jaxmix.results.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MREMFit(RegressionFit):
    """Population-averaged coefficients, with the cut-points and the dependence beside them.

    Standard errors come from the observed information. Those named `robust` come from the sandwich over subjects,
    with no small-sample factor. The tests correct both for few subjects. `integration_error` estimates the error of
    `loglik`, and `integration_shift` the most that it moves an estimate, in standard errors.
    """

    model: PanelModel
    _default_df = "satterthwaite"

    def __init__(self, model: PanelModel, codes: Ints, fitted: Fitted) -> None:
        parameters, count = model.parameters, len(model.parameters.labels["coef"])
        if np.isnan(fitted.loglik):
            raise ModelError(
                "The likelihood could not be computed for these data. Look for extreme values among the covariates, "
                "or choose a simpler dependence."
            )
        self._theta, self._estimates = fitted.theta, parameters.natural(fitted.theta)
        self._covariances, self._bread, self._scores = covariances(parameters, fitted), fitted.inverse, fitted.scores
        self.integration_error, self.integration_shift = float(fitted.error), float(fitted.shift)
        self._rule = str(fitted.rule)
        self.evaluations = int(fitted.evaluations)
        crossed = prediction.crossing(parameters, self._estimates, model.rows.frame)
        doubts = [*notes.doubts(fitted), *filter(None, [crossed])]
        remarks = [*notes.on_correlation(parameters, fitted, model.rows.frame), *notes.on_boundary(parameters, fitted)]
        super().__init__(
            model,
            parameters.categories.numbers[codes],
            parameters.labels["coef"],
            self._estimates[:count],
            self._covariances[0][:count, :count],
            loglik=float(fitted.loglik),
            npar=parameters.count,
            converged=bool(fitted.converged),
            singular=bool(fitted.boundary != Boundary.NONE),
            notes=[*model.notes, *notes.on_design(parameters), *remarks, *doubts],
        )
        for doubt in doubts:
            warn(doubt, ConvergenceWarning)

    @property
    def ngroups(self) -> dict[str, int]:
        return self.model.ngroups

    @property
    def categories(self) -> list[str]:
        return list(self.model.parameters.categories.labels)

    @property
    def params(self) -> dict[str, Any]:
        return self.model.parameters.as_dict(self._estimates)

    @property
    def label(self) -> str:
        family = "" if self.model.family == "binary" else f", {self.model.family}"
        family += f", nonproportional {self.model.nonproportional}" * self.model.parameters.marginal.is_partial
        return f"{self.model.formula.text}{family}, {notes.short_name(self.model.dependence)}"

    def _vcov_of(self, robust: bool) -> Floats:
        return self._covariances[1 if robust else 0]

    def _errors(self, robust: bool) -> Floats:
        return np.sqrt(np.maximum(np.diagonal(self._vcov_of(robust)), 0.0))

    def _series(self, group: str, values: Floats, name: str) -> pd.Series | None:
        parameters = self.model.parameters
        if group not in parameters.labels:
            return None
        return pd.Series(parameters.groups(values)[group], index=parameters.labels[group], name=name, copy=True)

    @cached_property
    def robust_se(self) -> pd.Series:
        return self._series("coef", self._errors(True), "robust_se")

    @cached_property
    def robust_vcov(self) -> pd.DataFrame:
        return self.covariance(robust=True).iloc[: len(self.coef), : len(self.coef)]

    @cached_property
    def cutpoints(self) -> pd.Series | None:
        """The cut-points of an ordinal response, named `lower|upper`; otherwise None."""
        return self._series("cutpoints", self._estimates, "cutpoints")

    @cached_property
    def cutpoints_se(self) -> pd.Series | None:
        return self._series("cutpoints", self._errors(False), "se")

    @cached_property
    def cutpoints_robust_se(self) -> pd.Series | None:
        return self._series("cutpoints", self._errors(True), "robust_se")

    @property
    def dependence_params(self) -> dict[str, Any]:
        return self.params["dependence"]

    @property
    def dependence_se(self) -> dict[str, Any]:
        return self.model.parameters.as_dict(self._errors(False))["dependence"]

    @property
    def dependence_robust_se(self) -> dict[str, Any]:
        return self.model.parameters.as_dict(self._errors(True))["dependence"]

    @cached_property
    def delta(self) -> Floats:
        """The conditional intercepts Δ, in the order of the data's rows."""
        return self.model.delta(self.params)

    @cached_property
    def fitted(self) -> pd.Series | pd.DataFrame:
        """The marginal probabilities of the rows that were used, in the form that `predict` gives."""
        fitted = self.predict()
        return fitted.rename("fitted") if self.model.family == "binary" else fitted

    @cached_property
    def residuals(self) -> pd.Series | pd.DataFrame:
        """Pearson residuals from `fitted`. Unless the response is binary, those of each category's indicator."""
        p, numbers = self.fitted, self.model.parameters.categories.numbers
        observed = self.response if self.model.family == "binary" else self.response[:, None] == numbers
        pearson = (observed - p) / np.sqrt(np.maximum(p * (1 - p), 1e-300))
        return pearson.rename("residuals") if self.model.family == "binary" else pearson

    @cached_property
    def _modes(self) -> list[dict[str, pd.DataFrame]]:
        model = self.model
        found = modes.conditional_modes(model.integrator, self._theta, self._codes)
        return [modes.labelled(model.integrator, values, model.rows.frame) for values in found]

    @property
    def ranef(self) -> dict[str, pd.DataFrame]:
        """The conditional modes of b: a row for each subject, or under `AR1` and `Cholesky` for each of its visits."""
        return self._modes[0]

    @property
    def ranef_sd(self) -> dict[str, pd.DataFrame]:
        """The conditional standard deviations that go with `ranef`, given the estimates."""
        return self._modes[1]

    def proportional_odds_test(self) -> pd.DataFrame:
        """The likelihood-ratio test of each term, and of all, against a coefficient at each cut-point."""
        return proportional_odds_test(self)

    def simulate(self, n: int = 1, seed: Seed = 0) -> NDArray[Any]:
        if self.model.parameters.marginal.is_partial:
            prediction.refuse_crossing(self.model.parameters, self._theta, self.model.rows.frame)
        # `params` would not do: in a very fine or coarse unit of time, its rho rounds to 1 or 0.
        return simulation.simulate(self.model.integrator, self._theta, self.model.terms.columns, n, seed, 0)

    def covariance(self, *, robust: bool = False) -> pd.DataFrame:
        """The covariance of all the estimates."""
        names = self.model.parameters.names
        return pd.DataFrame(self._vcov_of(robust), index=names, columns=names, copy=True)

    def table(
        self, df: str | None = None, *, level: float = 0.95, robust: bool = False, all_parameters: bool = False
    ) -> pd.DataFrame:
        """Each marginal coefficient, or every parameter, with its standard error, test and interval.

        `uncertainty` explains `df` and `robust`. The parameters of the dependence have large-sample tests.
        """
        errors, degrees, tests = self._errors(robust), None, self._marginal(df, robust)
        if not tests.is_asymptotic:
            each, degrees = np.eye(len(tests.coef)), np.full(len(errors), np.inf)
            errors[: len(each)], degrees[: len(each)] = tests.se(each), tests.df(each)
        table = wald_table(self.model.parameters.names, self._estimates, errors, degrees, level)
        if "rho" in self.model.parameters.labels:
            least = -1.0 if self.model.parameters.structure.negative else 0.0
            table.iloc[-1, -2:] = table.iloc[-1, -2:].clip(least, 1.0)
        if "cov" in self.model.parameters.labels:
            # The interval of a variance is symmetric in its logarithm, so that it stays above zero.
            variances = table.index.isin([f"cov[{name},{name}]" for name in self.categories])
            ratio = np.exp((table["upper"] / table["estimate"] - 1)[variances])
            table.loc[variances, "lower"], table.loc[variances, "upper"] = (
                table["estimate"] * ratio**k for k in (-1, 1)
            )
        return table if all_parameters else table.iloc[: len(self._coef)]

    def uncertainty(self, robust: bool = False, *, df: str | None = None) -> Uncertainty:
        """What the tests rest on: the observed information or, if `robust`, the sandwich.

        `df` is "satterthwaite", the default, which allows for few subjects, or "asymptotic".
        """
        return self._marginal(df, robust, len(self._coef))

    def _marginal(self, df: str | None = None, robust: bool = False, count: int | None = None) -> Uncertainty:
        """Of the coefficients and any cut-points, or of the first `count`."""
        parameters = self.model.parameters
        own = slice(parameters.marginal_count if count is None else count)
        estimates, se = self._estimates[own], self._errors(robust)[own]
        if is_small_sample(df) and (se > 0).all() and (robust or self.model.adjusts_tests):
            found = self._sandwich if robust else self._adjusted
            return found.of_parameters(estimates, parameters.jacobian(self._theta)[own])
        # On the scale of the standard errors, a test does not depend on the units of the covariates.
        return Uncertainty(estimates, self._vcov_of(robust)[own, own] / np.outer(se, se), np.diag(se))

    @property
    def _codes(self) -> Ints:
        return self.model.panel.by_step(pd.Index(self.model.parameters.categories.numbers).get_indexer(self.response))

    @cached_property
    def _adjusted(self) -> Uncertainty:
        model, theta, bread = self.model, self._theta, self._bread
        found = small_sample.adjustment(
            model.parameters, model.terms.columns, self._codes[None], theta[None], bread[None]
        )
        return SmallSample(theta, bread, np.eye(len(theta)), found)

    @cached_property
    def _sandwich(self) -> Uncertainty:
        return small_sample.sandwich(self.model.parameters, self._codes, self._theta, self._bread, self._scores)

    def _means(self, cells: Cells, options: Mapping[str, Any]) -> Means:
        return marginal_means(self.model.parameters, self._marginal(**options), cells, self.model.response_name)

    @property
    def _link(self) -> Link:
        return LOGIT

    def _scale_of_means(self, scale: str) -> tuple[Inverse, list[str]]:
        if self.model.family == "binary":
            return expit, super()._scale_of_means(scale)[1]
        kind = "partial" if self.model.parameters.marginal.is_partial else self.model.family
        on_response = "The means and the differences are those of each category's probability."
        return expit, [NOTES[kind] if scale == "link" else on_response]

    def anova(
        self, type: int | str = 3, *, by: Names = (), at: Mapping[str, Any] | None = None, **options: Any
    ) -> pd.DataFrame:
        """A type II or III Wald test of each term, or of the others at each level of `by`.

        `statistic` / `df` is an F with `den_df`. With `df="asymptotic"` the statistic is a chi-square.
        """
        tests = super().anova(type, by=by, at=at, **options)
        den_df = {} if self.uncertainty(**options).is_asymptotic else {"den_df": tests["den_df"]}
        table = NotedTable(
            {"statistic": tests["num_df"] * tests["f"], "df": tests["num_df"], **den_df, "p": tests["p"]}
        )
        table.attrs = tests.attrs
        return table

    def predict(
        self,
        newdata: Data | None = None,
        *,
        interval: str | bool | None = None,
        level: float = 0.95,
        robust: bool = False,
        df: str | None = None,
    ) -> pd.Series | pd.DataFrame:
        """Marginal probabilities: of the event if the response is binary, and otherwise a column for each category.

        With `interval="confidence"`, or true, the columns are `estimate`, `se`, `lower` and `upper`, and a response
        that is not binary has one row for each row and category. A row with a missing covariate gives NaN.
        """
        if isinstance(interval, str):
            check_choice("interval", interval, ["confidence"])
        model, data = self.model, self.model.rows.frame if newdata is None else newdata
        uncertainty = self._marginal(df, robust) if interval else None
        return prediction.predict(model.parameters, self._estimates, uncertainty, data, model.response_name, level)

    def plot(self, kind: str | None = None, by: str | None = None, *, ax: Any = None, **options: Any) -> "Figure":
        """As `Fit.plot`, by default the "effect" along time. A covariate's name in place of `kind` is its `x`."""
        covariates, time = self._predictors, self.model.parameters.terms.panel.time
        if kind is not None and "x" not in options and (kind in covariates or kind not in self.plot_kinds):
            check_choice("kind or covariate", kind, [*self.plot_kinds, *covariates])
            kind, options["x"] = "effect", kind
        if kind in (None, "effect"):
            options |= {"x": options.get("x") or (time if time in covariates and time != by else None), "by": by}
        return super().plot(kind or "effect", ax=ax, **options)

    @property
    def _predictors(self) -> Mapping[str, Sequence[Any] | None]:
        return effect.predictors(self.model.parameters, self.model.rows.frame)

    def _effect(
        self, grid: Grid, at: Grid, level: float, scale: str = "response", weights: str = "proportional", **options: Any
    ) -> Effect:
        """The probabilities, averaged over the data's rows."""
        check_choice("scale", scale, ["response"])
        check_choice("weights", weights, ["proportional"])
        parameters, frame, tests = self.model.parameters, self.model.rows.frame, self._marginal(**options)
        curves, notes = effect.average_probabilities(parameters, frame, self._estimates, tests, grid, at, level)
        return Effect(curves, self._label_on("response"), self._observed("response"), notes)

    def _label_on(self, scale: str) -> str:
        is_event = self.model.family == "binary" and scale == "response"
        return super()._label_on(scale) + f" = {self.categories[1]}" * is_event

    def _blocks(self, level: float, options: Mapping[str, Any]) -> list[Block]:
        table = self.table(level=level, all_parameters=True, **options)[["estimate", "se", "lower", "upper"]]
        others, cuts = table.iloc[len(self._coef) :], self.model.parameters.labels.get("cutpoints", [])
        parts = {"Cut-points": others.iloc[: len(cuts)].set_axis(cuts), "Dependence": others.iloc[len(cuts) :]}
        return [*super()._blocks(level, options), *(Block(title, own) for title, own in parts.items() if len(own))]

    def summary(self, df: str | None = None, *, robust: bool = False) -> Summary:
        """A report of the fit. `uncertainty` explains `df` and `robust`."""
        return report.summary(self, df, robust, self._errors(not robust), self._rule)

    def to_dict(self) -> dict[str, Any]:
        ordinal = ["cutpoints", "cutpoints_se", "cutpoints_robust_se"] if self.cutpoints is not None else []
        plain = ["dependence_se", "dependence_robust_se", "categories", "ngroups", "integration_error"]
        return {
            **super().to_dict(),
            **{name: getattr(self, name).to_dict() for name in ["robust_se", *ordinal]},
            **{name: getattr(self, name) for name in plain},
        }
