"""The result of fitting a generalized linear mixed model."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data
from jaxmix.errors import ModelError, check_choice
from jaxmix.inference.wald import check_level
from jaxmix.mixed.base.fit import Cluster, MixedFit
from jaxmix.mixed.base.variances import r_squared
from jaxmix.mixed.generalized import report
from jaxmix.mixed.generalized.estimates import GLMMEstimates
from jaxmix.mixed.generalized.quantities import Quantity
from jaxmix.mixed.generalized.values import Values, named_others
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.random import Seed
from jaxmix.results.regression_fit import Names
from jaxmix.results.reported import Block, Effect, Grid, Observed, Reported
from jaxmix.results.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxmix.inference.fixed_effects import FixedEffects
    from jaxmix.inference.means import Link, Means
    from jaxmix.inference.reference_grid import ReferenceGrid
    from jaxmix.mixed.base.new_rows import Random
    from jaxmix.results.means import MarginalMeans


class GLMMFit(GLMMEstimates):
    """A fitted generalized linear mixed model. Its coefficients are conditional: they compare rows within a group.

    `nagq` is the number of quadrature nodes per effect in the smallest groups, where one is Laplace.
    `integration_error` is how much a finer rule changed the log-likelihood, or for Laplace its estimated error. It is
    None where `nagq` was stated.
    """

    plot_kinds = (*MixedFit.plot_kinds, "residuals", "influence")

    def _own_notes(self) -> list[str]:
        notes = [*self.model.notes, *(report.limit_notes(self) if self.converged else ())]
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
        parts = "".join(f", {name} {getattr(self.model, name)}" for name in self.model.parts)
        return f"{self.formula} [{self.family.name}, {self.family.link.name}{parts}]"

    @property
    def approximation(self) -> str:
        """How the random effects were integrated out."""
        return self.integration.describe(self.model.joint)

    @cached_property
    def settled_model(self) -> Any:
        return self.model.with_ladder((self.integration.method,))

    @cached_property
    def fitted(self) -> pd.Series:
        """The overall means, given the random effects: for trials a probability, and for categories a mean number."""
        return pd.Series(self.model.outcome.mean(**self.predictors), self.model.rows.frame.index, name="fitted")

    @cached_property
    def residuals(self) -> pd.Series:
        """Pearson residuals, given the random effects. For discrete data, `simulated_residuals` say more."""
        pearson = self.model.outcome.pearson(self.response, **self.predictors)
        return pd.Series(pearson, self.model.rows.frame.index, name="residuals")

    def inverse_link(self, linear: Floats) -> tuple[Floats, Floats]:
        return self.family.link.mean(linear), self.family.link.slope(linear)

    def predict(
        self,
        newdata: Data | None = None,
        *,
        part: str | None = None,
        random: "Random | None" = None,
        average: bool = False,
        scale: str = "response",
        interval: str | None = None,
        level: float = 0.95,
        offset: str | ArrayLike | None = None,
        trials: str | ArrayLike | None = None,
        seed: Seed = 0,
        df: str | None = None,
    ) -> Any:
        """Predict each row of `newdata`, or of the fitted data. A row with a missing value gives NaN.

        By default this is the overall mean or each category's probability, and on the link scale it is η. `part` may
        ask for the "mean", the "conditional" mean without extra zeros, the probability of an extra "zero", or the
        "dispersion". `random` says whose fitted effects to add: those of all grouping factors, none, or the named ones.
        The other effects, and those of new groups, are zero, or with `average` are integrated out. By default `random`
        is all without `average`, and none with it. `interval` is "confidence", or "prediction" for a new response with
        so many `trials`, which is simulated from `seed`. `offset` is needed where the model's was given as an array.
        `df` is that of `uncertainty`, for a confidence interval.
        """
        from jaxmix.mixed.generalized import prediction

        check_choice("interval", interval, [None, "confidence", "prediction"])
        check_level(level)
        random, is_new = not average if random is None else random, interval == "prediction"
        if is_new and (part not in (None, "mean") or scale == "link"):
            raise ModelError(
                "A prediction interval is for a new response, so it takes no other part and no link scale."
            )
        quantity = Quantity.read(self, "mean" if is_new else part, scale)
        designs = {"mean": self.design, **self.model.parts} if is_new else quantity.designs
        request = prediction.Request.of(self, designs, newdata, random, offset, average or is_new)
        found = prediction.predict(request, quantity, average, scale, level if interval == "confidence" else None, df)
        if not is_new:
            return found
        trials = prediction.read_trials(self, newdata, request.rows, trials)
        ends = prediction.prediction_intervals(request, trials, level, seed)
        ends.insert(0, "estimate", found.to_numpy())
        return ends

    def emmeans(
        self, factor: Names, *, part: str | None = None, scale: str = "link", **arguments: Any
    ) -> "MarginalMeans":
        """As `RegressionFit.emmeans`, with the `part` and its defaults that `predict` has."""
        return super().emmeans(factor, scale=scale, part=Quantity.read(self, part, scale).part, **arguments)

    def emtrends(
        self, factor: Names = (), *, part: str | None = None, scale: str = "link", **arguments: Any
    ) -> "MarginalMeans":
        """As `RegressionFit.emtrends`, with the `part` and its defaults that `predict` has."""
        return super().emtrends(factor, scale=scale, part=Quantity.read(self, part, scale).part, **arguments)

    @property
    def _variables(self) -> "FixedEffects":
        from jaxmix.mixed.generalized.means import all_variables

        return all_variables(self.design)

    def _means_on(
        self, grid: "ReferenceGrid", offset: float | None, average: bool, options: Mapping[str, Any]
    ) -> tuple["Means", list[str]]:
        from jaxmix.mixed.generalized.means import part_means

        return part_means(self, grid, offset, average, **options)

    @property
    def _link(self) -> "Link":
        return super()._link._replace(ratio=self.family.link.ratio, is_probability=self.family.link.is_share)

    @property
    def _offset_column(self) -> str | None:
        return self.model.offset_column or ("(offset)" if self.model.has_offset else None)

    def simulated_residuals(self, n: int = 250, seed: Seed = 0) -> pd.Series:
        """Each response's rank among `n` simulated ones, as a share. Under the model they are independent uniforms."""
        from jaxmix.mixed.generalized.checks import simulate_ranks

        return pd.Series(simulate_ranks(self, n, seed)[0], self.model.rows.frame.index, name="simulated_residuals")

    def check_residuals(self, n: int = 250, seed: Seed = 0) -> pd.DataFrame:
        """Test the simulated residuals for uniformity, outliers, a curve along the fixed part, and excess zeros."""
        from jaxmix.mixed.generalized.checks import check_residuals

        return check_residuals(self, n, seed)

    def check_overdispersion(self, n: int = 200, seed: Seed = 0) -> pd.DataFrame:
        """Set Pearson's chi-square against its values in `n` refits to data simulated from this fit."""
        from jaxmix.mixed.generalized.checks import check_overdispersion

        return check_overdispersion(self, float((self.residuals**2).sum()), n, seed)

    @in_float64
    def proportional_odds_test(self) -> pd.DataFrame:
        """The likelihood-ratio test that each term of an ordinal model, and all together, move the cutpoints alike."""
        from jaxmix.mixed.generalized.proportional_odds import proportional_odds_test

        near = self.response, self._tiled_predictor, self.local.basis, self.integration.place
        return proportional_odds_test(self, partial(self.model.estimator.objective, *near))

    def influence(self, group: str | None = None, levels: Sequence[Any] | None = None) -> pd.DataFrame:
        """Refit without each level of a grouping factor, by default the one with the fewest, or without `levels`.

        The columns are Cook's distance, each coefficient's change in standard errors, and the refit's other estimates.
        """
        from jaxmix.mixed.base.influence import groups_of, influence

        if not self.model.joint.groupings:
            raise ModelError("The model has no random term, and so no groups to leave out.")
        if not np.isfinite(self._vcov).all():
            raise ModelError("The fit has no standard errors by which to measure a change. See its notes.")
        estimator = self.model.estimator
        root = np.linalg.cholesky(self.local.vcov[estimator.coef_span, estimator.coef_span])
        return influence(
            self, np.linalg.inv(estimator.to_coef @ root), groups_of(self.model.joint_nesting, group), levels
        )

    def _plot(self, kind: str, group: str | None, ax: Any) -> "Figure":
        from jaxmix.mixed.base.plots import influence
        from jaxmix.mixed.generalized.checks import bins_along
        from jaxmix.mixed.generalized.plots import residuals

        if kind == "influence":
            return influence(self.influence(group)["cooks_distance"], ax)
        shares, fixed = self.simulated_residuals().to_numpy(), self.fixed_part
        return residuals(shares, fixed, bins_along(fixed), self.family.link.name, ax)

    def _effect(self, grid: Grid, at: Grid, level: float, *args: Any, **options: Any) -> Effect:
        """Under a log link, the data are scaled to the offset of the curves."""
        from jaxmix.mixed.generalized.means import LATENT_SCALE

        effect, offset = super()._effect(grid, at, level, *args, **options), self.design.source.offset
        notes = ["The random effects are zero."] * bool(self.design.groupings and not options.get("average"))
        part, is_link = options.get("part"), options.get("scale") == "link"
        if part and part != Quantity.read(self, None, "response").part:
            effect = effect._replace(label=f"{self._response_name}: {part}{', link scale' * is_link}", observed=None)
        moved = {self._offset_column, *(name for term in self.model.offsets for name in term.variables)}
        is_scalable = offset is not None and self.family.link.name == "log"
        if effect.observed and is_scalable and moved.isdisjoint([*self._predictors, *at]):
            common = np.mean(offset) if options.get("offset") is None else options["offset"]
            effect = effect._replace(observed=Observed(self.response * np.exp(common - offset)))
            notes.insert(0, "The data are scaled to that offset.")
        return effect._replace(notes=[*(own for own in effect.notes if is_link or own != LATENT_SCALE), *notes])

    def r2(self) -> pd.Series:
        """The `marginal` and `conditional` R², and `icc_adjusted` and `icc_unadjusted`, on the scale of the link."""
        values = Values._make(own[None] for own in self.values)
        residual = report.latent_variance(self.model, values, self.model.outcome.to_y(self.response).mean()[None])[0]
        return r_squared(self.design, self._coef, self.factor, residual)

    def to_marginaleffects(self, **options: Any) -> Any:
        if self.model.has_offset:
            raise ModelError(
                "marginaleffects sees only the formula, so write the offset there, as in + offset(log(t))."
            )
        if not Quantity(self, "mean").is_linear:
            raise ModelError(
                "marginaleffects takes the mean to follow from the coefficients alone, which this model's does not. "
                "Use emmeans, emtrends or predict."
            )
        return super().to_marginaleffects(**options)

    def _label_on(self, scale: str) -> str:
        outcome = self.model.outcome
        if scale == "response" and (outcome.is_cbind or outcome.levels):
            return f"Probability of {outcome.name}" + (f" = {outcome.levels[1]}" if outcome.levels else "")
        return super()._label_on(scale)

    def _blocks(self, level: float, options: Mapping[str, Any]) -> list[Block]:
        return [*super()._blocks(level, options), *report.part_blocks(self, level, **options)]

    def _reported(self, level: float, options: Mapping[str, Any]) -> Reported:
        """What has a block of its own is no component."""
        reported = super()._reported(level, options)
        in_blocks = named_others(self.family, self.design, self.values)
        own = {name: value for name, value in reported.components.items() if name not in in_blocks}
        if (dispersion := self.family.dispersion) and not self.model.dispersion:
            own[dispersion.name] = float(np.exp(self.values.dispersion[0]))
        return reported._replace(components=own)

    def to_dict(self) -> dict[str, Any]:
        own = {"family": self.family.name, "link": self.family.link.name, "approximation": self.approximation}
        return {**super().to_dict(), **own, "nagq": self.nagq, **report.plain_parts(self)}

    def summary(self, df: str | None = None, *, cluster: Cluster = None) -> Summary:
        """A report of the fit. `uncertainty` explains `df` and `cluster`."""
        facts = {
            "Formula": self.formula,
            **report.family_facts(self),
            **({"Approximation": self.approximation} if self.model.joint.groupings else {}),
            "Rows": f"{self.nobs:,}",
            "Log-likelihood": self.loglik,
            "AIC": self.aic,
            "BIC": self.bic,
        }
        tables = {"Random effects": self._random_table()} if self.design.groupings else {}
        title = "Fixed effects, given the random effects" if self.design.groupings else "Coefficients"
        tables |= {title + self._method(df, cluster): self.table(df, cluster=cluster)}
        tables |= report.part_tables(self, df=df, cluster=cluster)
        kind = "mixed model" if self.model.joint.groupings else "model"
        return Summary.of(f"Generalized linear {kind} fitted by ML", facts, tables, self.notes)
