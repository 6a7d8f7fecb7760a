"""A fitted model as a quadratic function of the factors, in coded or in natural units."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.screening.experiment.runs import Runs


class Surface(NamedTuple):
    """f(x) = constant + linear'x + x' quadratic x, with a symmetric `quadratic`."""

    constant: float
    linear: Floats
    quadratic: Floats

    def __call__(self, x: Floats) -> Floats:
        """The values at points of shape (..., factors)."""
        return self.constant + ((self.linear + x @ self.quadratic) * x).sum(axis=-1)

    def gradient(self, x: Floats) -> Floats:
        return self.linear + 2 * x @ self.quadratic


def coded_surface(runs: Runs, positions: Ints, coef: Floats) -> Surface:
    """The surface in coded units, averaged over the blocks."""
    terms, full = runs.terms, np.zeros(len(runs.terms))
    full[positions] = coef
    upper = np.zeros((len(runs.factors), len(runs.factors)))
    upper[terms.parents[:, 0], terms.parents[:, 1]] = full[terms.second]
    return Surface(full[0] + full[1 : terms.forced].sum() / terms.forced, full[terms.main], (upper + upper.T) / 2)


def natural_coefficients(runs: Runs, positions: Ints, coef: Floats) -> pd.Series:
    """Put x = (setting − middle) / half range into the model. A product brings in its factors' linear terms."""
    terms, surface = runs.terms, coded_surface(runs, positions, coef)
    middle, half = np.array([(factor.middle, factor.half_range) for factor in runs.factors]).T
    origin = -middle / half
    full = np.zeros(len(terms))
    full[positions] = coef
    full[0] += surface(origin) - surface.constant
    full[terms.main] = surface.gradient(origin) / half
    full[terms.second] /= half[terms.parents].prod(axis=1)
    shown = np.union1d(positions, np.flatnonzero(full))
    return pd.Series(full[shown], index=terms.label(shown), name="coef")


def write_equation(response: str, coef: pd.Series, digits: int) -> str:
    """Write `Y = 3 + 2*A - 1.5*A:B`, from coefficients whose first is the intercept."""
    parts = [f"{'-' if value < 0 else '+'} {abs(value):.{digits}g}*{name}" for name, value in coef.iloc[1:].items()]
    return " ".join([f"{response} = {coef.iloc[0]:.{digits}g}", *parts])
