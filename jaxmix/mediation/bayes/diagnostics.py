"""Rank-normalized R-hat and effective sample sizes, by the definitions that ArviZ and Stan use."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxmix.numerics.arrays import Floats

LARGEST_RHAT = 1.01
LEAST_EFFECTIVE = 400
_VALUES_AT_ONCE = 1 << 19


class Diagnostics(NamedTuple):
    """One value for each quantity."""

    rhat: Floats
    ess_bulk: Floats
    ess_tail: Floats

    @property
    def good(self) -> bool:
        return bool(
            self.rhat.max() <= LARGEST_RHAT and np.minimum(self.ess_bulk, self.ess_tail).min() >= LEAST_EFFECTIVE
        )


def diagnose(draws: Floats) -> Diagnostics:
    """Diagnose draws of shape (quantities, chains, draws). Each chain is split in two."""
    # The spectra take many times the memory of the draws, so they are made for a few quantities at a time.
    pieces = np.array_split(draws, min(len(draws), -(-draws.size // _VALUES_AT_ONCE)))
    return Diagnostics(*map(np.concatenate, zip(*map(_diagnose, pieces), strict=True)))


def _diagnose(draws: Floats) -> Diagnostics:
    half = draws.shape[-1] // 2
    split = np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)
    scores, ordered = _normal_scores(split)
    count = ordered.shape[1]
    low, median, high = (ordered[:, int(p * (count - 1)), None, None] for p in (0.05, 0.5, 0.95))
    median = (median + ordered[:, count // 2, None, None]) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        rhat = np.maximum(_rhat(scores), _rhat(_normal_scores(np.abs(split - median))[0]))
        tail = np.minimum(_effective_size(split <= low), _effective_size(split <= high))
        return Diagnostics(np.nan_to_num(rhat, nan=np.inf), *np.nan_to_num([_effective_size(scores), tail], nan=1.0))


@lru_cache(maxsize=4)
def _scores_by_rank(count: int) -> Floats:
    """Blom's normal scores of the ranks 1, 1.5, 2, ..., count; ties give the halves."""
    return special.ndtri((np.arange(2, 2 * count + 1) / 2 - 0.375) / (count + 0.25))


def _normal_scores(draws: Floats) -> tuple[Floats, Floats]:
    """Replace each quantity's draws by the normal scores of their ranks. Also return them pooled and sorted."""
    pooled = draws.reshape(len(draws), -1)
    count = pooled.shape[1]
    scores, ordered = np.empty_like(pooled), np.empty_like(pooled)
    for row, order in enumerate(np.argsort(pooled, axis=1)):
        ordered[row] = pooled[row, order]
        edges = np.flatnonzero(np.r_[True, ordered[row, 1:] != ordered[row, :-1], True])
        scores[row, order] = np.repeat(_scores_by_rank(count)[edges[:-1] + edges[1:] - 1], np.diff(edges))
    return scores.reshape(draws.shape), ordered


def _rhat(draws: Floats) -> Floats:
    length = draws.shape[-1]
    within = draws.var(axis=-1, ddof=1).mean(axis=-1)
    return np.sqrt((length - 1) / length + draws.mean(axis=-1).var(axis=-1, ddof=1) / within)


def _effective_size(draws: np.ndarray) -> Floats:
    """N / (1 + 2 Σρ), with the sum cut off and smoothed by Geyer's initial monotone sequence of pairs."""
    _, chains, length = draws.shape
    means = draws.mean(axis=-1)
    spectrum = np.fft.rfft(draws - means[..., None], 2 * length)
    autocovariance = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1))[:, :length] / length
    total = autocovariance[:, :1] + means.var(axis=-1, ddof=1, keepdims=True)
    rho = 1 - (autocovariance[:, :1] * length / (length - 1) - autocovariance) / total
    rho[:, 0] = 1
    even, odd = rho[:, : length - 1 : 2], rho[:, 1::2]
    positive = np.logical_and.accumulate(even + odd > 0, axis=1)
    last = np.take_along_axis(even, np.minimum(positive.sum(axis=1), even.shape[1] - 1)[:, None], axis=1)[:, 0]
    time = 2 * (np.minimum.accumulate(even + odd, axis=1) * positive).sum(axis=1) - 1 + np.maximum(last, 0)
    return chains * length / np.maximum(time, 1 / np.log10(chains * length))
