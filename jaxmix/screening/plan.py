"""The questions that a design and a model of its runs both answer before any run is made."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxmix.data.frames import Data
from jaxmix.numerics.precision import InFloat64
from jaxmix.screening.experiment import planning
from jaxmix.screening.experiment.runs import Runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Plan(InFloat64):
    """`terms` states a model. Without it, the model is that of all main effects."""

    def _runs(self) -> Runs:
        raise NotImplementedError

    def power(
        self, effect: planning.Effect = 1.0, sigma: float = 1.0, alpha: float = 0.05, terms: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """The power to detect each term whose coded coefficient is `effect`, where the noise has the sd `sigma`.

        A dict of terms and their coefficients states a model too.
        """
        return planning.power(self._runs(), effect, sigma, alpha, terms)

    def prediction_variance(self, at: Data | None = None, terms: Sequence[str] | None = None) -> pd.Series:
        """The variance of the predicted mean, in units of that of the noise, `at` some settings or at the runs."""
        return planning.prediction_variance(self._runs(), at, terms)

    def plot_prediction_variance(self, terms: Sequence[str] | None = None, *, ax: Any = None) -> "Figure":
        """Draw the fraction of the region in which the prediction variance is at most so large."""
        from jaxmix.screening.results.plots import plot_prediction_variance

        return plot_prediction_variance(planning.variances_in_region(self._runs(), terms), ax)

    def correlations(self) -> pd.DataFrame:
        """The correlations between the columns of the terms."""
        return planning.correlations(self._runs())

    def plot_correlations(self, *, ax: Any = None) -> "Figure":
        """Draw the absolute correlations between the terms."""
        from jaxmix.screening.results.plots import plot_correlations

        return plot_correlations(self.correlations(), self._runs().terms.kinds, ax)
