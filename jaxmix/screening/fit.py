"""The model chosen for one response of a screening experiment."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmix.data.frames import Data
from jaxmix.data.params import numbers
from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.inference.wald import wald, wald_table
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.fit import Fit
from jaxmix.results.response import Pairing
from jaxmix.results.summary import Summary
from jaxmix.screening.experiment.factors import with_text_names
from jaxmix.screening.results import paths, report
from jaxmix.screening.results.settings import BestSettings, Goal, best_settings
from jaxmix.screening.results.surface import Surface, coded_surface, natural_coefficients, write_equation
from jaxmix.screening.selection.responses import Responses

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxmix.screening.model import Screening
    from jaxmix.screening.selection.search import Chosen


class ScreeningFit(Fit):
    """The chosen `terms` and their least-squares fit, in coded units. `singular` marks an exact fit.

    `sigma` is the residual sd on `df` degrees of freedom. `exhaustive` is false where the subsets were too many to
    search them all.
    """

    model: "Screening"

    def __init__(
        self, model: "Screening", y: Floats, scaled: Responses, chosen: "Chosen", positions: Ints, found: Any
    ) -> None:
        self.positions = positions[positions >= 0]
        size = len(self.positions)
        sigma, loglik = scaled.residual_summary(found.rss, np.array([size]))
        self.scaled, self.steps, self.exhaustive = scaled, chosen.steps, bool(chosen.exhaustive[0])
        self.sigma, self.df, self.r2 = float(sigma[0]), model.nobs - size, float(1 - found.rss[0])
        self.name = model.runs.response or "y"
        coef = found.coef[0, :size] * scaled.scale[0]
        coef[0] += scaled.mean[0]
        super().__init__(
            model,
            y,
            model.runs.terms.label(self.positions),
            coef,
            found.inverse[0, :size, :size] * self.sigma**2,
            loglik=loglik[0],
            npar=size + 1,
            singular=found.rss[0] <= scaled.floor[0],
            notes=report.notes(model, scaled, chosen, found.rss[0]),
        )

    @property
    def terms(self) -> list[str]:
        """The chosen terms, without the intercept and blocks. Forward selection lists them in their order of entry."""
        return list(self._names[self.model.runs.terms.forced :])

    @property
    def params(self) -> dict[str, Any]:
        return {"coef": self.coef.to_dict(), "sigma": self.sigma}

    @property
    def label(self) -> str:
        return f"{self.name} ~ {' + '.join(self.terms) or '1'}"

    @property
    def aicc(self) -> float:
        return self.criterion("AICc")

    @property
    def fitted(self) -> pd.Series:
        return self.predict().rename("fitted")

    @property
    def residuals(self) -> pd.Series:
        return (self.response - self.fitted).rename("residuals")

    def table(self, *, level: float = 0.95) -> pd.DataFrame:
        """Each coefficient with its t test and interval, which take the chosen terms as given."""
        return wald_table(self.coef.index, self._coef, self.se.to_numpy(), self.df, level)

    @cached_property
    def path(self) -> pd.DataFrame:
        """The steps of forward selection, the last of them turned down, or the best subset of each size."""
        if self.model.method == "two_stage":
            return paths.stage_two(self)
        return paths.forward_path(self, self.positions if self.steps is None else self.steps[self.steps >= 0])

    @cached_property
    def stage_one(self) -> pd.DataFrame:
        """The test of every main effect in the two-stage method."""
        self._check_two_stage("stage_one")
        return paths.stage_one(self)

    @property
    def error(self) -> dict[str, float]:
        """The `sigma` and `df` that fake factors and centre runs give. Without any, `sigma` is NaN."""
        self._check_two_stage("error")
        return self._error(self.steps.main.error_ss[0], int(self.model.split.error_df))

    @property
    def pooled_error(self) -> dict[str, float]:
        """The `sigma` and `df` once the inactive factors have joined the error."""
        self._check_two_stage("pooled_error")
        main = self.steps.main
        return self._error(main.pooled_ss[0], int(self.model.split.error_df + (~main.active).sum()))

    def _error(self, squares: float, df: int) -> dict[str, float]:
        variance = max(squares, self.scaled.floor[0]) / df if df else np.nan
        return {"sigma": float(self.scaled.scale[0] * np.sqrt(variance)), "df": df}

    def _check_two_stage(self, name: str) -> None:
        if self.model.method != "two_stage":
            raise NotTwoStageError(f"Only a fit by the method 'two_stage' has `{name}`.")

    def rivals(self, within: float = 0.0) -> pd.DataFrame:
        """The other models of this size that fit equally well, or within so many units of AICc."""
        return paths.rivals(self, float(numbers(within, "within", least=0)))

    def refit(self, terms: Sequence[str]) -> "ScreeningFit":
        """Fit the named terms, such as a rival's, to the same response."""
        return self.model.with_terms(terms).fit(self.response)

    @cached_property
    def surface(self) -> Surface:
        """The fit as a quadratic function of the coded factors, averaged over the blocks."""
        return coded_surface(self.model.runs, self.positions, self._coef)

    @cached_property
    def natural_coef(self) -> pd.Series:
        """The coefficients in the factors' own units. A categorical factor stays −1 or +1."""
        return natural_coefficients(self.model.runs, self.positions, self._coef)

    def equation(self, units: str = "coded") -> str:
        """The fitted equation in `coded` or `natural` units. Natural terms offset each other and get more digits."""
        check_choice("units", units, ["coded", "natural"])
        return write_equation(self.name, *((self.coef, 5) if units == "coded" else (self.natural_coef, 10)))

    def predict(self, newdata: Data | None = None, *, interval: str | None = None, level: float = 0.95) -> Any:
        """Predict the response at settings in the data's units. Only the factors in the chosen terms are needed.

        With `interval`, the result is a table: `confidence` bounds the mean response and `prediction` one new run.
        """
        check_choice("interval", interval, [None, "confidence", "prediction"])
        runs = self.model.runs
        if newdata is None:
            columns, index = runs.columns[self.positions], runs.rows.frame.index
        else:
            one_run = isinstance(newdata, Mapping | pd.Series) and not any(map(np.ndim, dict(newdata).values()))
            frame = with_text_names(pd.DataFrame([dict(newdata)]) if one_run else newdata)
            columns, index = runs.columns_at(frame, self.positions), frame.index
        estimate = self._coef @ columns
        if interval is None:
            return pd.Series(estimate, index=index, name=self.name)
        se = np.sqrt(((self._vcov @ columns) * columns).sum(axis=0) + (interval == "prediction") * self.sigma**2)
        bounds = wald(estimate, se, self.df, level)
        return pd.DataFrame({"estimate": estimate, "se": se, "lower": bounds.lower, "upper": bounds.upper}, index=index)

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

    def check_contains(self, smaller: Fit, pairing: Pairing) -> None:
        super().check_contains(smaller, pairing)
        if lacking := [name for name in smaller.coef.index if name not in self.coef.index]:
            raise ModelError(f"The larger model lacks {listed(lacking)}, so they are not nested. Use jaxmix.compare.")


class NotTwoStageError(ModelError, AttributeError):
    """A fit by another method was asked for a result of the two stages. `hasattr` sees it as absent."""
