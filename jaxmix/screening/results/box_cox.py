"""Whether a power of the response fits the chosen terms better."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.arguments import probability
from jaxmix.errors import DataError
from jaxmix.numerics.arrays import Floats
from jaxmix.results.summary import Summarized, Summary
from jaxmix.screening.experiment.split import without

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REACH = 3
_POWERS = np.arange(-100 * _REACH, 100 * _REACH + 1) / 100
_USUAL = {1.0: "none", 0.0: "the logarithm", 0.5: "the square root", -1.0: "the reciprocal", 2.0: "the square"}


@dataclass(frozen=True, repr=False)
class BoxCox(Summarized):
    """The best `power` of the response, with its interval and its `profile` of log-likelihoods, in steps of 0.01.

    An end of the interval that lies beyond ±3 is infinite. Powers above `cutoff` in the profile are in the interval.
    """

    response: str
    power: float
    lower: float
    upper: float
    level: float
    cutoff: float
    profile: pd.Series

    @property
    def suggestion(self) -> str:
        """The first of the usual transformations that lies in the interval, or else the best power."""
        usual = (name for power, name in _USUAL.items() if self.lower <= power <= self.upper)
        return next(usual, f"the power {self.power:g}")

    def summary(self) -> Summary:
        facts = {
            "Best power": f"{self.power:g}",
            f"{self.level * 100:g}% interval": f"{self.lower:g} to {self.upper:g}",
            "Suggested transformation": self.suggestion,
        }
        note = "This takes the terms as given. After transforming the response, choose its terms again."
        return Summary.of(f"Box-Cox check of {self.response}", facts, {}, [note])

    def plot(self, *, ax: Any = None) -> "Figure":
        """Draw the profile log-likelihood with the interval."""
        from jaxmix.screening.results.residual_plots import plot_box_cox

        return plot_box_cox(self.profile, self.cutoff, self.level, self.response, ax)


def box_cox(name: str, y: Floats, basis: Floats, level: float) -> BoxCox:
    """Profile z = g ((y / g)^λ − 1) / λ, with g the geometric mean, in the model of an orthonormal `basis`.

    The interval has RSS ≤ min RSS · (1 + F / d), with d the degrees of freedom left: in few runs, the chi-square's is
    too short.
    """
    level = probability("level", level)
    if y.min() <= 0:
        raise DataError(f"A Box-Cox check needs a response above zero, but '{name}' goes down to {y.min():g}.")
    logs, runs = np.log(y), len(y)
    centred = logs - logs.mean()
    z = centred * special.exprel(np.clip(_POWERS[:, None] * centred, None, 300))
    rss = np.maximum((without(z, basis) ** 2).sum(axis=1), 1e-24 * (z**2).sum(axis=1))
    loglik = -runs * (logs.mean() + (np.log(2 * np.pi * rss / runs) + 1) / 2)
    df = max(runs - len(basis) - 1, 1)
    cutoff = loglik.max() - runs / 2 * np.log1p(special.fdtri(1, df, level) / df)
    ends = _POWERS[loglik >= cutoff][[0, -1]]
    lower, upper = np.where(ends == [-_REACH, _REACH], [-np.inf, np.inf], ends).tolist()
    profile = pd.Series(loglik, pd.Index(_POWERS, name="power"), name="loglik")
    return BoxCox(name, float(_POWERS[loglik.argmax()]), lower, upper, level, float(cutoff), profile)
