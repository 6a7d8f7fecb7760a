"""The result of fitting a generalized linear mixed model."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data
from jaxmix.errors import ModelError
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.mixed.base.fit import Cluster, MixedFit
from jaxmix.mixed.base.variances import r_squared
from jaxmix.mixed.generalized.estimates import GLMMEstimates
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed
from jaxmix.results.reported import Effect, Grid, Observed
from jaxmix.results.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxmix.inference.means import Link, Means
    from jaxmix.inference.reference_grid import ReferenceGrid
    from jaxmix.mixed.base.new_rows import Random
    from jaxmix.mixed.generalized.prediction import Predictor


class GLMMFit(GLMMEstimates):
    """A fitted generalized linear mixed model. Its coefficients are conditional: they compare rows within a group.

    `nagq` is the number of quadrature nodes per effect in the smallest groups, where one is Laplace.
    `integration_error` is how much a finer rule changed the log-likelihood, or for Laplace its estimated error. It is
    None where `nagq` was stated.
    """

    plot_kinds = (*MixedFit.plot_kinds, "residuals")

    @property
    def alpha(self) -> float:
        return float(np.mean(self.model.others(self.values).get("dispersion", 0.0)))

    def _own_notes(self) -> list[str]:
        notes = list(self.model.notes)
        if "dispersion" in self.boundaries:
            notes.append(
                "Singular fit: theta is infinite, since the counts vary no more than Poisson counts. That is a valid "
                "estimate, and family='poisson' gives the same fit."
            )
        notes += self.integration.notes(self.model)
        if self.family.bounded and self._is_classified_without_error():
            notes.append(
                "The data are separated within groups: with the random effects, the terms predict every response "
                "without error. Only the normal distribution of the effects can keep the estimates finite, so do not "
                "trust their sizes or the Wald tests. Leave out the term that orders the responses in every group."
            )
        return notes

    def _is_classified_without_error(self) -> bool:
        likelier = self.predictor > self.family.link.apply(np.array(0.5))
        return bool((likelier == self.model.outcome.to_y(self.response)).all())

    @property
    def label(self) -> str:
        return f"{self.formula} [{self.family.name}, {self.family.link.name}]"

    @property
    def approximation(self) -> str:
        """How the random effects were integrated out."""
        return self.integration.describe(self.model.joint)

    @cached_property
    def settled_model(self) -> Any:
        return self.model.with_ladder((self.integration.method,))

    @cached_property
    def fitted(self) -> pd.Series:
        """The fitted means with the random effects. For a binomial response they are probabilities."""
        return pd.Series(self.family.link.mean(self.linear_predictor), self.model.rows.frame.index, name="fitted")

    @cached_property
    def residuals(self) -> pd.Series:
        """Pearson residuals, given the random effects. For binary data, `simulated_residuals` say more."""
        pearson = self.model.outcome.pearson(
            self.response, mean=self.linear_predictor, **self.family.others(self.alpha)
        )
        return pd.Series(pearson, self.model.rows.frame.index, name="residuals")

    def uncertainty(self, df: str | None = None, cluster: Cluster = None) -> Uncertainty:
        estimator, coef = self.model.estimator, super().uncertainty(df, cluster).coef
        return Uncertainty(coef, self.local.vcov[estimator.coef_span, estimator.coef_span], estimator.to_coef)

    def inverse_link(self, linear: Floats) -> tuple[Floats, Floats]:
        return self.family.link.mean(linear), self.family.link.slope(linear)

    def predict(
        self,
        newdata: Data | None = None,
        *,
        random: "Random | None" = None,
        average: bool = False,
        scale: str = "response",
        interval: str | None = None,
        level: float = 0.95,
        offset: str | ArrayLike | None = None,
    ) -> Any:
        """Predict the mean of each row of `newdata`, or of the fitted data. A row with a missing value gives NaN.

        `random` says whose fitted effects to add: those of all grouping factors, none, or the named ones. The other
        effects, and those of new groups, are zero, or with `average` are integrated out. By default `random` is all
        without `average`, and none with it. `interval="confidence"` makes the Series a table. `offset` is needed
        where the model's was given as an array.
        """
        from jaxmix.mixed.generalized.prediction import predict

        random = not average if random is None else random
        return predict(self._predictor, newdata, random, average, scale, interval, level, offset)

    @property
    def _predictor(self) -> "Predictor":
        from jaxmix.mixed.generalized.prediction import Predictor

        estimator, local = self.model.estimator, self.local
        return Predictor(
            design=self.design,
            link=self.family.link,
            offset_column=self._offset_column,
            linear=self.linear_prediction,
            conditional=lambda: (self.equations, self.working[1]),
            local=local,
            coef_span=estimator.coef_span,
            to_coef=estimator.to_coef,
            factors=lambda x: self.values_at(x).factor,
        )

    @property
    def _link(self) -> "Link":
        return super()._link._replace(ratio=self.family.link.ratio, is_probability=self.family.bounded)

    def _averaged(self, means: "Means", grid: "ReferenceGrid", notes: list[str]) -> tuple["Means", list[str]]:
        from jaxmix.mixed.generalized.means import population_means

        return population_means(self._predictor, means, grid), [
            *notes,
            "The means are averaged over the random effects.",
        ]

    @property
    def _offset_column(self) -> str | None:
        return self.model.offset_column or ("(offset)" if self.model.has_offset else None)

    def simulated_residuals(self, n: int = 250, seed: Seed = 0) -> pd.Series:
        """Each response's rank among `n` simulated ones, as a share. Under the model they are independent uniforms."""
        from jaxmix.mixed.generalized.checks import simulated_residuals

        return simulated_residuals(self, self.alpha, n, seed)

    def check_residuals(self, n: int = 250, seed: Seed = 0) -> pd.DataFrame:
        """Test the simulated residuals for uniformity, for outliers, and for a curve along the fixed part."""
        from jaxmix.mixed.generalized.checks import check_residuals

        return check_residuals(self.simulated_residuals(n, seed).to_numpy(), self.fixed_part, n)

    def check_overdispersion(self, n: int = 200, seed: Seed = 0) -> pd.DataFrame:
        """Set Pearson's chi-square against its values in `n` refits to data simulated from this fit."""
        from jaxmix.mixed.generalized.checks import check_overdispersion

        return check_overdispersion(self, float((self.residuals**2).sum()), n, seed)

    def _plot(self, kind: str, group: str | None, ax: Any) -> "Figure":
        from jaxmix.mixed.generalized.checks import bins_along
        from jaxmix.mixed.generalized.plots import residuals

        shares, fixed = self.simulated_residuals().to_numpy(), self.fixed_part
        return residuals(shares, fixed, bins_along(fixed), self.family.link.name, ax)

    def _effect(self, grid: Grid, at: Grid, level: float, *args: Any, **options: Any) -> Effect:
        """Under a log link, the data are scaled to the offset of the curves."""
        effect, offset = super()._effect(grid, at, level, *args, **options), self.design.source.offset
        notes = ["The random effects are zero."] * bool(self.design.groupings and not options.get("average"))
        moved = {self._offset_column, *(name for term in self.model.offsets for name in term.variables)}
        is_scalable = offset is not None and self.family.link.name == "log"
        if effect.observed and is_scalable and moved.isdisjoint([*self._predictors, *at]):
            common = np.mean(offset) if options.get("offset") is None else options["offset"]
            effect = effect._replace(observed=Observed(self.response * np.exp(common - offset)))
            notes.insert(0, "The data are scaled to that offset.")
        return effect._replace(notes=[*effect.notes, *notes])

    def r2(self) -> pd.Series:
        """The `marginal` and `conditional` R², and `icc_adjusted` and `icc_unadjusted`, on the scale of the link."""
        mean = self.response.mean()
        residual = self.family.link.latent_variance(mean, mean + self.alpha * mean**2)
        return r_squared(self.design, self._coef, self.factor, residual)

    def to_marginaleffects(self, **options: Any) -> Any:
        if self.model.has_offset:
            raise ModelError(
                "marginaleffects sees only the formula, so write the offset there, as in + offset(log(t))."
            )
        return super().to_marginaleffects(**options)

    def to_dict(self) -> dict[str, Any]:
        own = {"family": self.family.name, "link": self.family.link.name, "approximation": self.approximation}
        return {
            **super().to_dict(),
            **own,
            "nagq": self.nagq,
            **({"theta": self.theta} if self.family.dispersion else {}),
        }

    def summary(self) -> Summary:
        levels = self.model.outcome.levels
        facts = {
            "Formula": self.formula,
            "Family": f"{self.family.name.replace('_', ' ')} with the {self.family.link.name} link",
            **({"Success": f"'{levels[1]}', against '{levels[0]}'"} if levels else {}),
            **({"Theta (variance = mean + mean²/theta)": self.theta} if self.family.dispersion else {}),
            **({"Approximation": self.approximation} if self.design.groupings else {}),
            "Rows": f"{self.nobs:,}",
            "Log-likelihood": self.loglik,
            "AIC": self.aic,
            "BIC": self.bic,
        }
        if not self.design.groupings:
            return Summary.of(
                "Generalized linear model fitted by ML", facts, {"Coefficients": self.table()}, self.notes
            )
        tables = {"Random effects": self._random_table(), "Fixed effects, given the random effects": self.table()}
        return Summary.of("Generalized linear mixed model fitted by ML", facts, tables, self.notes)
