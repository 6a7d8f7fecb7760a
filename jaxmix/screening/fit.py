"""The model chosen for one response of a screening experiment."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxmix.numerics.random import Seed
from jaxmix.results.summary import Summary
from jaxmix.screening.results import report
from jaxmix.screening.results.diagnostics import Diagnosed
from jaxmix.screening.results.follow_up import augment
from jaxmix.screening.results.settings import BestSettings, Goal, best_settings, plot_profiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ScreeningFit(Diagnosed):
    """The chosen `terms` and their least-squares fit, in coded units. `singular` marks an exact fit.

    `sigma` is the residual sd on `df` degrees of freedom. `exhaustive` is false where the subsets were too many to
    search them all.
    """

    plot_kinds = ("effects", *Diagnosed.plot_kinds)

    def refit(self, terms: Sequence[str]) -> "ScreeningFit":
        """Fit the named terms, such as a rival's, to the same response."""
        return self.model.with_terms(terms).fit(self.response)

    def best_settings(
        self,
        goal: Goal = "maximum",
        *,
        fixed: Mapping[str, Any] | None = None,
        bounds: Mapping[str, Sequence[Any]] | None = None,
        level: float = 0.95,
    ) -> BestSettings:
        """The settings within the factors' ranges that give the `maximum`, the `minimum` or a target value.

        `fixed` holds factors at settings, and `bounds` keeps them within (low, high).
        """
        return best_settings([self], [goal], fixed=fixed, bounds=bounds, level=level)

    def augment(self, runs: int = 6, *, seed: Seed = 0) -> pd.DataFrame:
        """The run sheet of a new block that best tells this model and its rivals apart.

        Fill it in, put it below the first sheet with `pandas.concat`, and analyse the two together.
        """
        return augment([self], runs, seed)

    def plot(self, kind: str = "effects", *, ax: Any = None, **options: Any) -> "Figure":
        """Draw the chosen `effects` and the main effects that were left out, or one of the kinds of `Fit.plot`."""
        from jaxmix.screening.results.plots import plot_effects

        return plot_effects(self, ax, **options) if kind == "effects" else super().plot(kind, ax=ax, **options)

    def plot_path(self, *, ax: Any = None) -> "Figure":
        """Draw the steps by which the terms were chosen."""
        from jaxmix.screening.results.plots import plot_path

        return plot_path(self, ax)

    def plot_residuals(self, *, ax: Any = None) -> "Figure":
        """Draw the residuals against the predictions and in the order of the runs."""
        from jaxmix.screening.results.residual_plots import plot_residuals

        return plot_residuals(self.diagnostics(), self.name, ax)

    def plot_profile(self, at: Mapping[str, Any] | pd.Series | None = None) -> "Figure":
        """Draw the prediction along each factor, with the others held `at` some settings or at their middle."""
        return plot_profiles(self, at)

    def plot_contour(
        self,
        x: str | None = None,
        y: str | None = None,
        at: Mapping[str, Any] | pd.Series | None = None,
        *,
        ax: Any = None,
    ) -> "Figure":
        """Draw the prediction over two factors, or over each pair of the leading four, with the others held `at`."""
        from jaxmix.screening.results.surface_plots import plot_contour

        return plot_contour(self, x, y, {} if at is None else dict(at), ax)

    def summary(self) -> Summary:
        return report.summary(self)

    def to_dict(self) -> dict[str, Any]:
        stages = {}
        if self.model.method == "two_stage":
            stage_one = self.stage_one.to_dict("index")
            stages = {"error": self.error, "stage_one": stage_one, "pooled_error": self.pooled_error}
        return {
            **super().to_dict(),
            **{name: getattr(self, name) for name in ["terms", "sigma", "df", "r2", "aicc", "exhaustive"]},
            "press": self.press,
            "r2_predicted": self.r2_predicted,
            "notes": [*self.cautions, *self.notes],
            "diagnostics": self.diagnostics().to_dict("records"),
            "response": self.name,
            "method": self.model.method,
            "factors": {factor.name: [factor.low, factor.high] for factor in self.model.runs.factors},
            "p": self.table()["p"].to_dict(),
            "natural_coef": self.natural_coef.to_dict(),
            "equation": {units: self.equation(units) for units in ["coded", "natural"]},
            **stages,
            "path": self.path.to_dict("records"),
            "rivals": self.rivals()["terms"].tolist(),
        }
