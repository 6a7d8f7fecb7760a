"""The likelihood-ratio statistic and its null distributions, for one dataset or an array of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxmix.numerics.arrays import Floats

BOOTSTRAP_DATASETS = 2000

ROUNDING = 1e-6
"""Statistics that differ by less are equal, and one below it is zero."""

_OPTIMIZER_ERROR = 1e-3


class NullDistribution(NamedTuple):
    """`p` gives the upper tail at each statistic, and NaN at NaN."""

    p: Callable[[Any], Floats]
    method: str


def likelihood_ratio(smaller: Any, larger: Any) -> Floats:
    """Twice the gain in log-likelihood. It is NaN where the larger model fits worse, having missed its maximum."""
    with np.errstate(invalid="ignore"):
        gain = 2 * (np.asarray(larger) - smaller)
    return np.where(gain > -_OPTIMIZER_ERROR, np.maximum(gain, 0), np.nan)


def chi_square(df: int) -> NullDistribution:
    return NullDistribution(partial(special.chdtrc, df), "chi-square")


def chi_square_mixture(df: int, cause: str = "a variance is zero", zero: float = ROUNDING) -> NullDistribution:
    """½ χ²(df − 1) + ½ χ²(df), the limit where one of `df` restrictions puts a parameter on its boundary.

    χ²(0) is a point mass, to which the statistics below `zero` belong.
    """

    def p(statistic: Any) -> Floats:
        fewer = special.chdtrc(df - 1, statistic) if df > 1 else np.less(statistic, zero)
        return (fewer + special.chdtrc(df, statistic)) / 2

    return NullDistribution(p, f"equal mixture of chi-squares with {df - 1} and {df} df, since {cause}")


def simulated_p(draws: Floats, statistic: Any) -> Floats:
    """(1 + the number of draws that reach the statistic) / (1 + their number). `draws` are sorted."""
    reached = len(draws) - np.searchsorted(draws, np.subtract(statistic, ROUNDING))
    return np.where(np.isnan(statistic) | (not len(draws)), np.nan, (reached + 1) / (len(draws) + 1))


def bootstrap_distribution(statistics: Floats) -> NullDistribution:
    """The distribution of the statistics of datasets from the smaller model, which are NaN where a fit failed."""
    draws, n = np.sort(statistics[~np.isnan(statistics)]), len(statistics)
    method = f"parametric bootstrap of {n:,} datasets, of which {n - len(draws)} failed"
    return NullDistribution(partial(simulated_p, draws), method)
