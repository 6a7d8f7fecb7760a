"""Intervals from draws, and the p-values that agree with them.

The draws of an effect are reduced to a *curve*: the interval's end at each of the probabilities in `GRID`. An
interval reads the curve forwards and a p-value reads it backwards, so p < 1 − level exactly when zero is outside.
"""

from typing import Any

import numpy as np
from scipy import special

from jaxmix.inference.wald import Wald, check_level, wald
from jaxmix.numerics.arrays import Floats

_TAIL = np.r_[0, 0.0005, 0.001, 0.0025, np.arange(0.005, 0.0999, 0.0025), np.arange(0.1, 0.499, 0.025)]
GRID = np.r_[_TAIL, 0.5, 1 - _TAIL[::-1]]


def percentile_curve(draws: Floats, probabilities: Floats = GRID) -> Floats:
    """The quantiles, of shape (effects, grid), of draws of shape (draws, effects). NaN is a draw that failed."""
    ordered = np.sort(np.ascontiguousarray(draws.T), axis=1)
    last, gappy = np.full((len(ordered), 1), len(draws) - 1), np.isnan(ordered[:, -1])
    last[gappy, 0] = np.maximum(len(draws) - 1 - np.isnan(ordered[gappy]).sum(axis=1), 1)
    place = np.nan_to_num(probabilities) * last
    below = np.minimum(place.astype(int), last - 1)
    flat = below + len(draws) * np.arange(len(ordered))[:, None]
    low, high = ordered.take(flat), ordered.take(flat + 1)
    return low + (place - below) * (high - low)


def bca_curve(draws: Floats, estimate: Floats, jackknife: Floats) -> Floats:
    """The bias-corrected and accelerated ends: quantiles at Φ(z₀ + (z₀ + z) / (1 − a (z₀ + z))).

    z₀ is the normal score of the estimate among the draws, and a = Σu³ / 6 (Σu²)^(3/2) for the jackknife's
    deviations u.
    """
    count, kept = np.maximum(np.sum(draws == draws, axis=0), 1), jackknife == jackknife
    share = (np.sum(draws < estimate, axis=0) + np.sum(draws <= estimate, axis=0)) / (2 * count)
    bias = special.ndtri(np.clip(share, 0.5 / count, 1 - 0.5 / count))[:, None]
    deviation = np.where(kept, np.sum(jackknife, axis=0, where=kept) / np.maximum(kept.sum(axis=0), 1) - jackknife, 0.0)
    deviation /= np.maximum(np.linalg.norm(deviation, axis=0), np.finfo(float).tiny)
    acceleration = (deviation * deviation * deviation).sum(axis=0)[:, None] / 6
    z = bias + special.ndtri(GRID[1:-1])
    inner = special.ndtr(bias + z / np.maximum(1 - acceleration * z, 1e-12))
    return percentile_curve(draws, np.pad(inner, ((0, 0), (1, 1)), constant_values=(0, 1)))


def read_tests(estimate: Floats, se: Floats, curve: Floats | None, draws: int, level: float, df: Any = None) -> Wald:
    """The interval and p-value of each effect, from its curve, or else from the normal or with `df` the t distribution.

    So many draws cannot show a p-value below 1 / `draws`, which is then given.
    """
    if curve is None:
        return wald(estimate, se, df, level)
    check_level(level)
    lower, upper = (_end(curve, (1 + sign * level) / 2) for sign in (-1, 1))
    p = np.clip(2 * np.minimum(_reach(curve), _reach(-curve[..., ::-1])), 1 / draws, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return Wald(estimate / se, np.where(np.isnan(lower), np.nan, p), lower, upper)


def _end(curve: Floats, probability: float) -> Floats:
    place = float(np.interp(probability, GRID, np.arange(len(GRID))))
    below = min(int(place), len(GRID) - 2)
    return curve[..., below] + (place - below) * (curve[..., below + 1] - curve[..., below])


def _reach(curve: Floats) -> Floats:
    """The largest probability at which the curve is not above zero."""
    above = np.clip((curve <= 0).sum(axis=-1), 1, len(GRID) - 1)
    before, after = (np.take_along_axis(curve, index[..., None], axis=-1)[..., 0] for index in (above - 1, above))
    share = np.divide(-before, after - before, out=1.0 * (before <= 0), where=after > before)
    return GRID[above - 1] + np.clip(share, 0, 1) * (GRID[above] - GRID[above - 1])
