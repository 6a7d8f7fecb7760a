"""The covariance of the coefficients together with the reference distribution of their tests."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.inference.wald import wald_table
from jaxmix.numerics.arrays import Floats

# A contrast that owes nothing to the estimated variances has so many, so that all of a table's are finite.
MOST_DF = 1e6

_SINGULAR = 1e-14


class JointTest(NamedTuple):
    """An F test that several contrasts are all zero. In a large-sample test `den_df` is infinite."""

    num_df: int
    den_df: float
    f: float
    p: float


class Uncertainty:
    """Large-sample inference, which the small-sample methods refine.

    The coefficients are `to_coef` @ γ, where γ has the covariance `vcov`. Working on a well-conditioned γ keeps the
    digits that the coefficients' own covariance loses. Contrasts are rows of weights on the coefficients.
    """

    def __init__(self, coef: Floats, vcov: Floats, to_coef: Floats) -> None:
        self.coef, self.vcov, self.to_coef = coef, vcov, to_coef

    @property
    def is_asymptotic(self) -> bool:
        return type(self)._df is Uncertainty._df

    def of_parameters(self, estimates: Floats, to_estimates: Floats | None = None) -> Self:
        """The same tests for other `estimates`, which are γ itself or else `to_estimates` @ γ."""
        other = copy(self)
        other.coef, other.to_coef = estimates, np.eye(len(self.vcov)) if to_estimates is None else to_estimates
        return other

    def se(self, contrasts: Floats) -> Floats:
        return np.sqrt(quadratic(contrasts @ self.to_coef, self.vcov))

    def df(self, contrasts: Floats) -> Floats | None:
        """The degrees of freedom of each contrast's t test, or None for the normal."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._df(contrasts @ self.to_coef)

    def table(self, index: Sequence[Any] | pd.Index, contrasts: Floats, level: float, shift: Any = 0.0) -> pd.DataFrame:
        """Estimate and test each contrast plus `shift`."""
        return wald_table(index, contrasts @ self.coef + shift, self.se(contrasts), self.df(contrasts), level)

    def joint(self, contrasts: Floats, shift: Any = 0.0) -> JointTest:
        """Test that linearly independent contrasts, plus `shift`, are all zero."""
        rows, count = contrasts @ self.to_coef, len(contrasts)
        den_df, scale = self._denominator(rows)
        q, r = np.linalg.qr(rows.T)
        estimates, vcov = np.linalg.solve(r.T, contrasts @ self.coef + shift), q.T @ self.vcov @ q
        if not (den_df > 0 and _is_positive_definite(vcov)):
            return JointTest(count, np.nan, np.nan, np.nan)
        f = scale * estimates @ np.linalg.solve(vcov, estimates) / count
        return JointTest(count, float(den_df), float(f), float(f_tail(count, den_df, f)))

    def _df(self, rows: Floats) -> Floats | None:
        return None

    def _denominator(self, rows: Floats) -> tuple[float, float]:
        """The denominator degrees of freedom of a joint test of rows on γ, and the factor on its F statistic."""
        return np.inf, 1.0


def f_tail(num_df: Any, den_df: Any, f: Any) -> Floats:
    """The p-values of F statistics, for denominator degrees of freedom that are all finite or all infinite."""
    return special.chdtrc(num_df, num_df * f) if np.isinf(den_df).any() else special.fdtrc(num_df, den_df, f)


def combined_df(each: Floats) -> Floats:
    """The denominator df from those of uncorrelated contrasts, on the first axis (Fai and Cornelius).

    The mean of F is matched to that of their squared t statistics, where those have one.
    """
    with np.errstate(divide="ignore"):
        return np.where(each.min(0) <= 2, np.minimum(each.max(0), 2.0), 2 + 1 / np.mean(1 / (each - 2), axis=0))


def hotelling_denominator(slopes: Floats) -> tuple[Floats, Floats]:
    """The denominator df of an F test and the factor on its statistic, or NaN if there are too many contrasts.

    `slopes`, (errors, q, q, datasets), are those of the standardized contrasts' covariance along independent errors.
    The result is exact where the contrasts share one variance, and where their covariance is a Wishart's.
    """
    q, traces, squares = slopes.shape[1], (np.trace(slopes, axis1=1, axis2=2) ** 2).sum(0), (slopes**2).sum((0, 1, 2))
    variance = (traces + 2 * squares) / (q * (q + 2))
    scale = 1 - (squares / q - variance)
    scale = np.where(scale > 1e-8, scale, np.nan)
    return np.minimum(2 * scale / np.maximum(variance, 1 / MOST_DF), MOST_DF), scale


def _is_positive_definite(vcov: Floats) -> bool:
    """A sandwich over fewer clusters than there are contrasts is not."""
    if not (np.isfinite(vcov).all() and np.diagonal(vcov).min() > 0):
        return False
    scale = np.diagonal(vcov) ** -0.5
    return bool(np.linalg.eigvalsh(vcov * np.outer(scale, scale))[0] > _SINGULAR)


def quadratic(rows: Floats, matrix: Floats) -> Floats:
    """a' matrix a for each row a."""
    return np.einsum("ij,ij->i", rows @ matrix, rows)
