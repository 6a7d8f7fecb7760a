"""The model chosen for one response of a screening experiment."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxmix.results.summary import Summary
from jaxmix.screening.results import report
from jaxmix.screening.results.paths import Selection
from jaxmix.screening.results.settings import BestSettings, Goal, best_settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ScreeningFit(Selection):
    """The chosen `terms` and their least-squares fit, in coded units. `singular` marks an exact fit.

    `sigma` is the residual sd on `df` degrees of freedom. `exhaustive` is false where the subsets were too many to
    search them all.
    """

    def refit(self, terms: Sequence[str]) -> "ScreeningFit":
        """Fit the named terms, such as a rival's, to the same response."""
        return self.model.with_terms(terms).fit(self.response)

    def best_settings(self, goal: Goal = "maximum", *, level: float = 0.95) -> BestSettings:
        """The settings within the factors' ranges that give the `maximum`, the `minimum` or a target value."""
        return best_settings([self], [goal], level=level)

    def plot(self) -> "Figure":
        """Draw the chosen effects with their intervals, and the main effects that were left out."""
        from jaxmix.screening.results.plots import plot_effects

        return plot_effects(self)

    def plot_path(self) -> "Figure":
        """Draw the steps by which the terms were chosen."""
        from jaxmix.screening.results.plots import plot_forward_path, plot_stages

        return plot_stages(self) if self.model.method == "two_stage" else plot_forward_path(self)

    def plot_profile(self, at: Mapping[str, Any] | pd.Series | None = None) -> "Figure":
        """Draw the prediction along each factor, with the others held `at` some settings or at their middle."""
        from jaxmix.screening.results.plots import plot_profile

        return plot_profile(self, {} if at is None else dict(at))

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
