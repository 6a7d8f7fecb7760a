"""The result of one mediation analysis."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.arguments import whole_number
from jaxmix.errors import check_choice
from jaxmix.mediation.equations.system import DISCRETE
from jaxmix.mediation.results import export, moderation, predictive, report
from jaxmix.mediation.results.sensitivity import Sensitivity, sensitivity
from jaxmix.mediation.results.tables import Tables
from jaxmix.numerics.random import Seed, generator
from jaxmix.results.reported import Block, Reported
from jaxmix.results.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MediationFit(Tables):
    """`coef`, `se`, `vcov` and `table()` are those of the effects; `equations()` has the regressions behind them.

    `loglik` is the maximum of the joint log-likelihood of the mediators and the outcome, whatever the method.
    """

    plot_kinds = ("paths", "effects", "posterior", "trace", *Tables.plot_kinds)

    def sensitivity(self, rho: ArrayLike | None = None, *, level: float = 0.95) -> Sensitivity:
        """The indirect effect if the errors of the mediator and the outcome had each correlation in `rho`."""
        return sensitivity(self.model.method, self._problem, self._fitted, self._inference, rho, level)

    def simple_slopes(self, *, level: float = 0.95) -> pd.DataFrame:
        """The slope of each moderated arrow at the moderators' values, tested as in `equations()`."""
        return moderation.simple_slopes(self, level)

    def johnson_neyman(
        self, effect: str | None = None, *, moderator: str | None = None, level: float = 0.95
    ) -> moderation.JohnsonNeyman:
        """Where along a continuous moderator an effect is significant: the indirect one, unless another is named."""
        return moderation.johnson_neyman(self, effect, moderator, level)

    def posterior_predictive(self, n: int = 500, seed: Seed = 0) -> predictive.PredictiveCheck:
        """Set the data beside `n` datasets, each drawn from one draw of the posterior."""
        count, draws = self._run("Predictive checks").diverging.size, self._inference.parameters
        assert draws is not None
        whole_number("n", n, 1)
        chosen = np.resize(generator(seed, 0, 4).permutation(count), n)
        return predictive.check(self._problem, self.response, draws.at(chosen), seed, "posterior")

    def prior_predictive(self, n: int = 500, seed: Seed = 0) -> predictive.PredictiveCheck:
        """The same for draws of the priors."""
        draws = predictive.prior_draws(self.model.method, self._problem, self._fitted, n, seed)
        return predictive.check(self._problem, self.response, draws, seed, "prior")

    def summary(self, *, standardized: bool | str = False) -> Summary:
        return report.summary(self, standardized)

    def plot(self, kind: str = "paths", *, ax: Any = None, **options: Any) -> "Figure":
        """Draw the path diagram, or the `effects` with their intervals, their `posterior` or their `trace`.

        "effect" is that of `Fit.plot`, for the equation of the outcome or of the mediator `y`.
        """
        from jaxmix.mediation.results import plots

        check_choice("kind", kind, self.plot_kinds)
        if kind in ("effects", *Tables.plot_kinds):
            return super().plot(kind, ax=ax, **options)
        if kind == "trace":
            self._run("Trace plots")
        return getattr(plots, kind)(self, ax, **options)

    def _plot_coefficients(self, *, terms: Sequence[str] | None = None, **options: Any) -> "Figure":
        return super()._plot_coefficients(terms=self._names if terms is None else terms, **options)

    def _plot_effect(self, y: str | None = None, x: str | None = None, **options: Any) -> "Figure":
        from jaxmix.mediation.results import effect
        from jaxmix.results.effect_plot import plot_effect

        roles = self.model.roles
        predictors = effect.predictors(self, y := y or roles.y)
        x = roles.x if x is None and options.get("by") != roles.x else x
        return plot_effect(predictors, effect.fitted_frame(self), partial(effect.effect, self, y), x, **options)

    def _blocks(self, level: float, options: Mapping[str, Any]) -> list[Block]:
        roles, blocks = self.model.roles, [Block("Effects", self.table(level=level, **options))]
        links = {
            name: DISCRETE[own].link
            for name, own in zip(roles.responses, roles.families, strict=True)
            if own in DISCRETE
        }
        # With random slopes only the effects, which hold the paths, can be standardized.
        if not (self._problem.system.random and options.get("standardized")):
            equations = self.equations(level=level, **options)
            for name in equations.index.unique("response"):
                ratio = links[name].ratio if name in links else None
                blocks.append(Block(f"Equation of {name}", equations.loc[name], ratio))
        if self._inference.run is None:
            return blocks
        return [block._replace(table=block.table[["estimate", "se", "lower", "upper"]]) for block in blocks]

    def _reported(self, level: float, options: Mapping[str, Any]) -> Reported:
        return report.reported(self, super()._reported(level, options), options.get("standardized", False))

    @property
    def _response_name(self) -> str:
        return self.model.roles.y

    def to_arviz(self, *, predictive: bool = True) -> Any:
        """The posterior and the sampler's records: an `InferenceData` on ArviZ 0.x, and a `DataTree` on 1.x.

        With `predictive` it also holds the data, their replicates and the pointwise log-likelihood.
        """
        return export.to_arviz(self, predictive)

    def to_dict(self) -> dict[str, Any]:
        extra: dict[str, Any] = (
            {"failed_resamples": self.failed_resamples} if self.model.method.name == "bootstrap" else {}
        )
        if self._inference.run is not None:
            extra = {"diagnostics": self.diagnostics.to_dict("index"), "divergences": self.divergences}
        tables = {"equations": self.equations()}
        if not self.model.design.system.random:
            tables |= {"regressions": self.regressions(), "anova": self.anova()}
        if len(self.model.design.columns.exposure) > 1:
            tables["omnibus"] = self.omnibus().rename_axis("test")
        if self.model.roles.moderators:
            tables["simple_slopes"] = self.simple_slopes()
        return {
            "method": self.model.method.name,
            "exposure": self.model.estimands.comparison,
            "effects": self.table().to_dict("index"),
            "proportion_mediated": self.proportion_mediated.to_dict("index"),
            "errors": {"effects": self.effect_errors, "equations": self.equation_errors},
            **{name: table.reset_index().to_dict("records") for name, table in tables.items()},
            **super().to_dict(),
            **extra,
        }
