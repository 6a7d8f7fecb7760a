"""The distribution of the range of k standard normals over an independent estimate s of their standard deviation.

SciPy integrates each value by itself, which takes longer than a fit. Here the tail of the plain range is tabulated
once, and every value is a trapezoid sum over log s.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy import special

from jaxmix.numerics.arrays import Floats

_RANGES = np.linspace(0, np.sqrt(50), 4001) ** 2
_NODES = np.linspace(-16, 9, 126)
_NEWTON_STEPS = 12


@lru_cache(maxsize=16)
def _log_range_tail(k: int) -> Floats:
    """log P(range > w) = log k ∫ φ(z) [Φ(z)^(k−1) − (Φ(z) − Φ(z − w))^(k−1)] dz, for w in `_RANGES`."""
    w, spacing = _RANGES[:, None], 0.2
    z = w / 2 + np.arange(-8, 8, spacing)
    below = special.ndtr(z)
    with np.errstate(divide="ignore"):
        outside = -np.expm1((k - 1) * np.log1p(-special.ndtr(z - w) / below))
    density = np.exp(-z * z / 2) / np.sqrt(2 * np.pi) * below ** (k - 1)
    return np.log(k * spacing * (density * outside).sum(1))


def tail(q: Floats, k: int, df: Any) -> Floats:
    """P(range / s > q), elementwise in q and in the degrees of freedom of s, which may be infinite."""
    df = np.minimum(np.broadcast_to(df, np.shape(q)), 1e12)[..., None]
    q = np.asarray(q)[..., None]
    # The integrand is about s^df exp(−(df + q²/2) s²/2). The nodes sit around its mode, and thin out to the left.
    mode, width = -np.log1p(q * q / (2 * df)) / 2, 1 / np.sqrt(2 * df)
    stretch = np.exp(-_NODES / 4) / np.maximum(df, 1) ** 0.5
    offset = width * (_NODES - 4 * stretch)

    def weight(log_s: Floats) -> Floats:
        return np.log1p(stretch) + df * (log_s - np.expm1(2 * log_s) / 2)

    log_tail = np.interp(q * np.exp(mode + offset), _RANGES, _log_range_tail(k), right=-np.inf)
    return np.minimum(np.exp(weight(mode + offset) + log_tail).sum(-1) / np.exp(weight(offset)).sum(-1), 1.0)


def quantile(level: float, k: int, df: Floats) -> Floats:
    """The q that the studentized range stays below with probability `level`, by Newton's method on log tails."""
    q = -np.sqrt(2) * special.stdtrit(df, (1 - level) / (k * (k - 1)))
    for _ in range(_NEWTON_STEPS):
        here, further = np.log(tail(q, k, df)), np.log(tail(q * np.exp(1e-3), k, df))
        step = np.clip(1e-3 * (np.log1p(-level) - here) / (further - here), -1, 1)
        q = q * np.exp(step)
        if not (np.abs(step) > 1e-8).any():
            break
    return q
