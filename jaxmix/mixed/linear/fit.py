"""The result of fitting a linear mixed model."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data
from jaxmix.errors import DataWarning, ModelError, check_choice
from jaxmix.inference.wald import check_level
from jaxmix.mixed.base.fit import Cluster, MixedFit
from jaxmix.mixed.base.new_rows import Random
from jaxmix.mixed.inference.estimands import Estimands, Parameters, linear_estimands
from jaxmix.mixed.inference.uncertainty import Satterthwaite, Uncertainty
from jaxmix.mixed.linear.curvature import Curvature, measure_curvature
from jaxmix.mixed.linear.engine import Datasets, Estimates
from jaxmix.mixed.solvers.equations import Equations
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import Seed
from jaxmix.results.summary import Summary

if TYPE_CHECKING:
    from jaxmix.mixed.inference.variance_test import VarianceTest
    from jaxmix.mixed.linear.inference.conditional_aic import ConditionalAIC
    from jaxmix.mixed.linear.model import LMM


class LMMFit(MixedFit):
    """A fitted linear mixed model. Everything beyond the estimates is computed when it is first asked for.

    `spread` is the covariance over σ² of the coefficients on the design's orthonormal basis.
    """

    model: "LMM"
    plot_kinds = (*MixedFit.plot_kinds, "residuals", "qq", "influence")

    def __init__(self, model: "LMM", response: Floats, estimates: Estimates, spread: Floats) -> None:
        self.sigma, self.spread, self._estimates = float(estimates.sigma[0]), spread, estimates
        super().__init__(
            model,
            response,
            estimates.coef[0],
            self.sigma**2 * model.design.to_coef.dot(spread).dot(model.design.to_coef.T),
            estimates.factor[0],
            dispersion=self.sigma,
            loglik=estimates.loglik[0],
            converged=estimates.converged[0],
            singular=estimates.singular[0],
        )

    @property
    def reml(self) -> bool:
        return self.model.reml

    @property
    def params(self) -> dict[str, Any]:
        return {**super().params, "sigma": self.sigma}

    @cached_property
    def equations(self) -> Equations:
        return Equations(self.model.nesting, self.factor, self.design.scale)

    @cached_property
    def modes(self) -> Floats:
        residuals = self.response - self.fixed_part
        scaled = residuals if self.design.scale is None else residuals * self.design.scale
        return self.equations.solve(self.equations.matrix.T @ scaled)

    @cached_property
    def fitted(self) -> pd.Series:
        """The fitted values with the random effects, indexed like the rows that were used."""
        return pd.Series(self.linear_predictor, index=self.model.rows.frame.index, name="fitted", copy=True)

    @cached_property
    def residuals(self) -> pd.Series:
        return pd.Series(self.response - self.linear_predictor, index=self.model.rows.frame.index, name="residuals")

    @cached_property
    def curvature(self) -> Curvature:
        engine = self.model.engine
        return measure_curvature(engine, self.model.prepare(self.response), self.factor[None], engine.readout.spread)

    def uncertainty(self, df: str | None = None, cluster: Cluster = None) -> Uncertainty:
        """What the tests rest on. Every method that tests takes these two arguments and passes them here.

        `df` is "satterthwaite", the default, "kenward_roger" or "asymptotic". `cluster`, a grouping factor or one
        label for each row, gives cluster-robust (CR2) standard errors with their own Satterthwaite df.
        """
        check_choice("df", "satterthwaite" if df is None else df, ["satterthwaite", "kenward_roger", "asymptotic"])
        if cluster is not None:
            from jaxmix.mixed.linear.inference.robust import ClusterRobust

            if df not in (None, "satterthwaite"):
                raise ModelError(f"Cluster-robust tests have their own degrees of freedom. Leave out df={df!r}.")
            return ClusterRobust(self, cluster)
        if df == "asymptotic":
            return Uncertainty(self._coef, self.sigma**2 * self.spread, self.design.to_coef)
        if df == "kenward_roger":
            return self._kenward_roger
        return Satterthwaite(self._coef, self.spread, self.sigma, self.design.to_coef, self.curvature)

    @cached_property
    def _kenward_roger(self) -> Uncertainty:
        from jaxmix.mixed.linear.inference.kenward_roger import KenwardRoger

        return KenwardRoger(self)

    @cached_property
    def estimands(self) -> Estimands:
        return linear_estimands(self.design, self._coef[None], self.factor[None], np.array([self.sigma]))

    def estimands_of(self, batch: Any) -> Estimands:
        return linear_estimands(self.design, batch.coef, batch.estimates.factor, batch.sigma)

    def confint(
        self,
        method: str = "profile",
        parameters: Parameters = None,
        *,
        level: float = 0.95,
        n: int = 2000,
        seed: Seed = 0,
    ) -> pd.DataFrame:
        """Intervals by "profile", "wald" or "bootstrap", the last from `n` refits.

        They cover the coefficients, standard deviations and correlations, or else `parameters`: any of their names,
        "icc", or a dict from labels to functions of a dict of all of those.
        """
        check_choice("method", method, ["profile", "wald", "bootstrap"])
        check_level(level)
        if method == "profile":
            from jaxmix.mixed.linear.inference.profile import profile_intervals

            return profile_intervals(self, self.estimands.choose(parameters), level)
        if method == "wald":
            from jaxmix.mixed.linear.inference.components import wald_intervals

            return wald_intervals(self, self.estimands.choose(parameters), level)
        return super().confint(method, parameters, level=level, n=n, seed=seed)

    def variance_components(self) -> pd.DataFrame:
        """The variances and covariances with their standard errors and, in a balanced design, the ANOVA estimates."""
        from jaxmix.mixed.linear.inference.components import variance_components

        return variance_components(self)

    def rlrt(
        self, group: str | None = None, effect: str | None = None, *, n: int = 100_000, seed: Seed = 0
    ) -> "VarianceTest":
        """Test that one variance is zero by the restricted likelihood ratio, on `n` draws under the null."""
        from jaxmix.mixed.inference.variance_test import restricted_test

        return restricted_test(self, group, effect, n, seed)

    def r2(self) -> pd.Series:
        """The `marginal` and `conditional` R², and the intraclass correlations `icc_adjusted` and `icc_unadjusted`."""
        from jaxmix.mixed.linear.inference.components import r_squared

        return r_squared(self)

    @property
    def icc(self) -> float:
        """The random effects' share of the variance that the fixed effects leave."""
        return float(self.estimands["icc"][0])

    def caic(self) -> "ConditionalAIC":
        """The conditional AIC: a float that also has `df`, `cond_loglik` and `hat_trace`."""
        from jaxmix.mixed.linear.inference.conditional_aic import ConditionalAIC, conditional_parts

        model, response = self.model, self.response
        data = model.prepare(response), self._estimates, Datasets(response[None])
        return ConditionalAIC(*conditional_parts(model.nesting, model.engine, *data)[0].tolist())

    def criterion(self, name: str) -> float:
        """An information criterion by name: AIC, AICc, BIC, GIC or cAIC."""
        return float(self.caic()) if name == "cAIC" else super().criterion(name)

    def influence(self, group: str | None = None, levels: Sequence[Any] | None = None) -> pd.DataFrame:
        """Refit without each level of a grouping factor, by default the one with the fewest, or without `levels`.

        The columns are Cook's distance, each coefficient's change in standard errors, and the refit's variances.
        """
        from jaxmix.mixed.linear.inference.influence import influence

        return influence(self, group, levels)

    def reml_model(self, formula: str, order: Ints | slice = slice(None)) -> "LMM":
        """Another REML model on this fit's rows, in `order`, and with their weights."""
        frame, weights = self.model.rows.frame.iloc[order], self.design.source.weights
        # The user has been told of any aliased columns once.
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            return type(self.model)(formula, frame, True, None if weights is None else weights[order])

    def model_in_order(self, order: Ints) -> "LMM":
        return self.reml_model(self.formula, order) if self.reml and (np.diff(order) < 0).any() else self.model

    def predict(
        self,
        newdata: Data | None = None,
        *,
        random: Random = True,
        interval: str | None = None,
        level: float = 0.95,
        weights: str | ArrayLike | None = None,
    ) -> Any:
        """Predict each row of `newdata`, or of the fitted data. A row with a missing value gives NaN.

        `random` says whose fitted effects to add: those of all grouping factors, none, or the named ones. A new
        group has an effect of zero. With `interval`, "confidence" for the mean or "prediction" for a new
        observation of the given `weights`, the Series becomes a table.
        """
        from jaxmix.mixed.linear.inference.prediction import predict

        return predict(self, newdata, random, interval, level, weights)

    def summary(self) -> Summary:
        facts = {
            "Formula": self.model.formula,
            "Rows": f"{self.nobs:,}",
            "Restricted log-likelihood" if self.reml else "Log-likelihood": self.loglik,
            "AIC": self.aic,
            "BIC": self.bic,
        }
        residual = {"effect": "", "levels": "", "variance": self.sigma**2, "sd": self.sigma}
        tables = {"Random effects": self._random_table(residual), "Fixed effects": self.table()}
        return Summary.of(f"Linear mixed model fitted by {'REML' if self.reml else 'ML'}", facts, tables, self.notes)
