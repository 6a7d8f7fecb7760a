"""The coefficients, equation and predictions of a chosen model."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.frames import Data
from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.inference.wald import wald, wald_table
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.fit import Fit
from jaxmix.results.reported import Effect, Grid, Observed, Reported
from jaxmix.results.response import Pairing
from jaxmix.screening.results.effect import predictions
from jaxmix.screening.results.surface import Surface, coded_surface, natural_coefficients, write_equation
from jaxmix.screening.selection.datasets import Chosen
from jaxmix.screening.selection.responses import Response
from jaxmix.screening.selection.selector import Selector


class Regression(Fit):
    """The least-squares fit of the terms at `positions`, in coded units."""

    model: Selector

    def __init__(
        self,
        model: Selector,
        y: Floats,
        scaled: Response,
        chosen: Chosen,
        positions: Ints,
        found: Any,
        notes: Sequence[str],
    ) -> None:
        self.positions, size = positions, len(positions)
        sigma, loglik = scaled.residual_summary(found.rss, size)
        self.scaled, self.chosen, self.exhaustive = scaled, chosen, bool(chosen.exhaustive[0])
        self.sigma, self.df, self.r2 = float(sigma), model.nobs - size, float(1 - found.rss)
        self.name = model.runs.response or "y"
        coef = found.coef * scaled.scale
        coef[0] += scaled.mean
        super().__init__(
            model,
            y,
            model.runs.terms.label(self.positions),
            coef,
            found.inverse * self.sigma**2,
            loglik=loglik,
            npar=size + 1,
            singular=found.rss <= scaled.floor,
            notes=notes,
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
        Settings outside the experiment's range give a warning.
        """
        check_choice("interval", interval, [None, "confidence", "prediction"])
        runs = self.model.runs
        if newdata is None:
            columns, index = runs.columns[self.positions], runs.rows.frame.index
        else:
            columns, index = runs.columns_at(newdata, self.positions)
        estimate = self._coef @ columns
        if interval is None:
            return pd.Series(estimate, index=index, name=self.name)
        se = np.sqrt(((self._vcov @ columns) * columns).sum(axis=0) + (interval == "prediction") * self.sigma**2)
        bounds = wald(estimate, se, self.df, level)
        return pd.DataFrame({"estimate": estimate, "se": se, "lower": bounds.lower, "upper": bounds.upper}, index=index)

    def _reported(self, level: float, options: Mapping[str, Any]) -> Reported:
        notes = ["The coefficients are in coded units, and their t tests take the chosen terms as given."]
        reported, criteria = super()._reported(level, options), {"R²": self.r2, "AICc": self.aicc}
        return reported._replace(criteria=criteria, components={"sigma": self.sigma}, notes=notes)

    @property
    def _predictors(self) -> Mapping[str, Sequence[Any] | None]:
        """The factors of the chosen terms come first, and win a tie for the default axis."""
        factors, used = self.model.runs.factors, self.model.runs.terms.factors_in(self.positions)
        ordered = [factors[index] for index in dict.fromkeys([*used, *range(len(factors))])]
        return {f.name: [f.setting(-1), f.setting(1)] if f.two_level else None for f in ordered}

    def _effect(self, grid: Grid, at: Grid, level: float) -> Effect:
        curves, notes = predictions(self.model.runs, self.positions, self._coef, self._vcov, self.df, grid, at, level)
        return Effect(curves, self.name, Observed(self.response), notes)

    def check_contains(self, smaller: Fit, pairing: Pairing) -> None:
        super().check_contains(smaller, pairing)
        if lacking := [name for name in smaller.coef.index if name not in self.coef.index]:
            raise ModelError(f"The larger model lacks {listed(lacking)}, so they are not nested. Use jaxmix.compare.")
