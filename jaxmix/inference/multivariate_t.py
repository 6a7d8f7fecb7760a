"""The distribution of the largest of several correlated t statistics, as in Dunnett's test.

With a correlation AA' of rank r, T = R·Au for a direction u that is uniform on the sphere, and R²/r ~ F(r, df). So

    P(max T > c) = E P(R·m > c),    m = max Au

and one histogram of m, from fixed Sobol' points, serves every c and df. The same points estimate Σ P(T_j > c), which
is known. Dividing by that estimate takes away most of the error, and all of it for one statistic.
"""

from functools import lru_cache

import numpy as np
from scipy import optimize, special

from jaxmix.errors import SizeLimitError
from jaxmix.numerics.arrays import Floats

MOST_STATISTICS = 500

_POINTS, _POINTS_AT_ONCE = 1 << 16, 1 << 13
_BINS = 1024


@lru_cache(maxsize=4)
def _directions(rank: int) -> Floats:
    from scipy.stats import qmc

    points = qmc.Sobol(rank, rng=np.random.default_rng(0)).random(_POINTS)
    normals = special.ndtri(np.clip(points, 1e-12, 1 - 1e-12))
    return (normals / np.linalg.norm(normals, axis=1, keepdims=True)).astype(np.float32)


class LargestT:
    """Of the statistics themselves or, with two `tails`, of their absolute values. The error is about 10⁻⁴."""

    def __init__(self, correlation: Floats, tails: int) -> None:
        if len(correlation) > MOST_STATISTICS:
            raise SizeLimitError(
                f"The multivariate t takes up to {MOST_STATISTICS} contrasts, not {len(correlation):,}. "
                "Use adjust='holm'."
            )
        variances, axes = np.linalg.eigh(correlation)
        root = (axes * np.sqrt(np.maximum(variances, 0)))[:, variances > 1e-10 * variances[-1]][:, ::-1]
        self._count, self._rank, self._tails = len(root), len(root.T), tails
        counts = np.zeros((2, 2 * _BINS + 1))
        for directions in np.split(_directions(self._rank), _POINTS // _POINTS_AT_ONCE):
            each = np.rint(_BINS * (root @ directions.T)).astype(int)
            for signed in [np.abs(each)] if tails == 2 else [each, -each]:
                for row, values in zip(counts, [signed.max(0), signed.ravel()], strict=True):
                    row += np.bincount(values + _BINS, minlength=len(row))
        used = np.flatnonzero(counts[1])
        self._m, self._counts = used / _BINS - 1, counts[:, used]

    def tail(self, c: float, df: float) -> float:
        """P(max T > c)."""
        rank, m = self._rank, self._m
        with np.errstate(divide="ignore", invalid="ignore"):
            square = np.where(m == 0, np.inf, (c / m) ** 2)
        beyond = special.chdtrc(rank, square) if np.isinf(df) else special.fdtrc(rank, df, square / rank)
        largest, each = self._counts @ (beyond * (m > 0) if c > 0 else 1 - beyond * (m < 0))
        single = self._tails * special.stdtr(df, -c)
        # Far out, no two statistics pass c together, which is Bonferroni's bound.
        return float(min(single * self._count * (largest / each if each > 1e-280 else 1.0), 1.0))

    def quantile(self, level: float, df: float) -> float:
        """The c that the largest stays below with probability `level`."""
        low, high = -special.stdtrit(df, (1 - level) / self._tails / np.array([1, self._count]))
        return float(optimize.brentq(lambda c: self.tail(c, df) - (1 - level), 0.99 * low, 1.01 * high, xtol=1e-9))
