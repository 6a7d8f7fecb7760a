"""The result of fitting a linear mixed model: its predictions, diagnostics and reports."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data
from jaxmix.errors import ModelError, silenced
from jaxmix.mixed.base.fit import Cluster, MixedFit
from jaxmix.mixed.base.new_rows import Random
from jaxmix.mixed.base.variances import r_squared
from jaxmix.mixed.linear.parameters import LMMParameters
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import Seed
from jaxmix.results.datasets import Datasets
from jaxmix.results.reported import Effect, Grid, Observed, Reported
from jaxmix.results.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxmix.inference.back_transform import Inverse
    from jaxmix.mixed.base.influence import Units
    from jaxmix.mixed.linear.inference.conditional_aic import ConditionalAIC
    from jaxmix.mixed.linear.inference.variance_test import VarianceTest


class LMMFit(LMMParameters):
    """A fitted linear mixed model. Everything beyond the estimates is computed when it is first asked for."""

    plot_kinds = (*MixedFit.plot_kinds, "residuals", "qq", "influence")

    @property
    def label(self) -> str:
        return ", ".join([self.formula, *(f"{name} {text}" for name, text in self._options.items())])

    @property
    def _options(self) -> dict[str, str]:
        """What the model has beyond its formula."""
        known, sigma = self.model.known, self.model.sigma
        related = {"known": " and ".join(known)} if known else {}
        return self.model.residual_options | related | ({"sigma": f"held at {sigma:g}"} if sigma else {})

    @cached_property
    def fitted(self) -> pd.Series:
        """The fitted values with the random effects, indexed like the rows that were used."""
        return pd.Series(self.linear_predictor, index=self.model.rows.frame.index, name="fitted", copy=True)

    @cached_property
    def residuals(self) -> pd.Series:
        return pd.Series(self.response - self.linear_predictor, index=self.model.rows.frame.index, name="residuals")

    @cached_property
    def normalized_residuals(self) -> pd.Series:
        """The residuals over their sds and, where they are correlated, given those of the subject's earlier visits."""
        if not self.sigma:
            raise ModelError("σ is estimated as zero, so the fit has no residuals.")
        values = self.residual.whiten(self.residuals.to_numpy()) / self.dispersion
        return pd.Series(values, index=self.residuals.index, name="normalized_residuals")

    def _scale_of_means(self, scale: str) -> tuple["Inverse", list[str]]:
        from jaxmix.inference.back_transform import back_transform

        response = self.design.source.formula.response[0]
        if response.is_column:
            return self.inverse_link, []
        if scale == "link":
            return self.inverse_link, [f"The means and the differences are those of {response}."]
        inverse = back_transform(response.tree, self.model.rows.frame)
        carried = f"The means are carried back to {inverse.response}, where they are medians."
        return inverse, [f"{carried} The differences are of {response}."]

    def rlrt(
        self, group: str | None = None, effect: str | None = None, *, n: int = 100_000, seed: Seed = 0
    ) -> "VarianceTest":
        """Test that one variance is zero by the restricted likelihood ratio, on `n` draws under the null."""
        from jaxmix.mixed.linear.inference.variance_test import restricted_test

        return restricted_test(self, self.reml_model, group, effect, n, seed)

    def r2(self) -> pd.Series:
        """The `marginal` and `conditional` R², and the intraclass correlations `icc_adjusted` and `icc_unadjusted`.

        With σ at zero only the first is given, since the others would say that the groups explain everything.
        """
        shares = r_squared(self.design, self._coef, self.dispersion * self.factor, self._noise)
        return shares if self.sigma else shares.where(shares.index == "marginal")

    @property
    def _noise(self) -> float:
        return self.sigma**2 * self.design.residual.mean_variance

    @property
    def icc(self) -> float:
        """The random effects' share of the variance that the fixed effects leave."""
        if not self.design.groupings:
            raise ModelError("icc is the share of the random terms, and the model has none. See fit.residual_cov.")
        return float(self.r2()["icc_adjusted"])

    def caic(self) -> "ConditionalAIC":
        """The conditional AIC: a float that also has `df`, `cond_loglik` and `hat_trace`. NaN with σ at zero."""
        from jaxmix.mixed.linear.inference.conditional_aic import ConditionalAIC, conditional_parts

        model, response = self.model, self.response
        data = model.prepare(response), self._estimates, Datasets(response[None])
        return ConditionalAIC(*conditional_parts(model.nesting, model.estimator, *data)[:, 0].tolist())

    def criterion(self, name: str) -> float:
        """An information criterion by name: AIC, AICc, BIC, GIC or cAIC."""
        return float(self.caic()) if name == "cAIC" else super().criterion(name)

    def influence(self, group: str | None = None, levels: Sequence[Any] | None = None) -> pd.DataFrame:
        """Refit without each level of a grouping factor, by default the one with the fewest, or without `levels`.

        The columns are Cook's distance, each coefficient's change in standard errors, and the refit's variances.
        """
        from jaxmix.mixed.base.influence import influence

        record = self._record
        standardize = np.linalg.solve(np.linalg.cholesky(record.unscaled_vcov), self.design.basis.r) / record.sigma
        return influence(self, standardize, self._units(group), levels)

    def _units(self, group: str | None) -> "Units":
        from jaxmix.mixed.base.influence import groups_of

        return groups_of(self.model.nesting, group)

    def _plot(self, kind: str, group: str | None, ax: Any) -> "Figure":
        from jaxmix.mixed.base import plots

        if kind == "influence":
            return plots.influence(self.influence(group)["cooks_distance"], ax)
        scaled = self.normalized_residuals.to_numpy()
        if kind == "residuals":
            return plots.residuals(self.linear_predictor, scaled, ax)
        return plots.qq(scaled, self._modes_of(group), ax)

    def _effect(self, grid: Grid, at: Grid, level: float, scale: str = "link", *args: Any, **options: Any) -> Effect:
        """A transformed response is shown as it was fitted, unless `scale="response"` carries it back."""
        return super()._effect(grid, at, level, scale, *args, **options)

    def _reported(self, level: float, options: Mapping[str, Any]) -> Reported:
        reported, term = super()._reported(level, options), self.model.residual_term
        subjects = {f"Groups: {':'.join(term.subject)}": int(self.model.visits.subject.max()) + 1} if term else {}
        names = {"Log-likelihood": "Restricted log-likelihood"} if self.reml else {}
        criteria = {names.get(name, name): value for name, value in reported.criteria.items()}
        return reported._replace(sizes={**reported.sizes, **subjects}, criteria=criteria)

    def _observed(self, scale: str) -> Observed:
        return Observed(self._scale_of_means(scale)[0](self.response)[0])

    def _label_on(self, scale: str) -> str:
        return getattr(self._scale_of_means(scale)[0], "response", self._response_name)

    def reml_model(self, formula: str, order: Ints | slice = slice(None)) -> Any:
        """Another REML model on this fit's rows, in `order`, and with their weights."""
        # The user has been told of any aliased columns once.
        with silenced():
            return self.model.rebuilt(formula=formula, rows=order, reml=True)

    def model_in_order(self, order: Ints) -> Any:
        return self.reml_model(self.formula, order) if self.reml and (np.diff(order) < 0).any() else self.model

    def predict(
        self,
        newdata: Data | None = None,
        *,
        random: Random = True,
        interval: str | None = None,
        level: float = 0.95,
        weights: str | ArrayLike | None = None,
        conditional: bool = False,
    ) -> Any:
        """Predict each row of `newdata`, or of the fitted data. A row with a missing value gives NaN.

        `random` says whose fitted effects to add: those of all grouping factors, none, or the named ones. A new
        group has an effect of zero. With `interval`, "confidence" for the mean or "prediction" for a new
        observation of the given `weights`, the Series becomes a table. With `residual`, `conditional` predicts
        each missing response of `newdata` from that subject's other responses there, as mmrm's does.
        """
        from jaxmix.mixed.linear.inference.prediction import predict

        if conditional:
            return self._predict_conditional(newdata, interval, level, weights)
        error = self._prediction_error
        return predict(self._record, self.linear_prediction, error, newdata, random, interval, level, weights)

    def _predict_conditional(self, *_: Any) -> pd.Series | pd.DataFrame:
        raise ModelError(
            "conditional=True is for a model with residual= and no random term. Without it, a fitted group's "
            "prediction has that group's random effects."
        )

    def _prediction_error(self, *rows: Any) -> tuple[Floats, Floats]:
        from jaxmix.mixed.linear.inference.prediction import prediction_error

        return prediction_error(self._record, self.curvature, *rows)

    def _variance_tables(self) -> dict[str, pd.DataFrame]:
        residual = {"effect": "", "levels": "", "variance": self.sigma**2, "sd": self.sigma}
        return {"Random effects": self._random_table(residual)}

    def summary(self, df: str | None = None, *, cluster: Cluster = None) -> Summary:
        """A report of the fit. `uncertainty` explains `df` and `cluster`."""
        facts = {
            "Formula": self.model.formula,
            **{name.replace("_", " ").capitalize(): text for name, text in self._options.items()},
            "Rows": f"{self.nobs:,}",
            **({"Subjects": f"{self.model.visits.subject.max() + 1:,}"} if self.model.visits else {}),
            "Restricted log-likelihood" if self.reml else "Log-likelihood": self.loglik,
            "AIC": self.aic,
            "BIC": self.bic,
        }
        facts |= {f"Heritability of {name}": float(self.estimands[f"h2[{name}]"][0]) for name in self.model.known or ()}
        fixed = {f"Fixed effects{self._method(df, cluster)}": self.table(df, cluster=cluster)}
        title = f"Linear {'mixed ' * bool(self.design.groupings)}model fitted by {'REML' if self.reml else 'ML'}"
        return Summary.of(title, facts, self._variance_tables() | fixed, self.notes)
