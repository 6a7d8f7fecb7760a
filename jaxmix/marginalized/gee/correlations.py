"""The working correlations, with geepack's estimators of their parameter α.

Arrays have datasets on the first axis and the panel's steps on the last. `seen` marks the steps that each dataset has,
or is None if all have all. Values are zero at the others.
"""

from functools import cached_property

import numpy as np

from jaxmix.errors import SizeLimitError
from jaxmix.marginalized.design.panel import Panel
from jaxmix.numerics.arrays import Bools, Floats, Ints

LARGEST = 0.9999
"""The size at which α is held."""

_MOST_PRODUCTS = 100_000_000
# A cell of the Fourier transform costs about as much as this many products.
_COST_OF_A_CELL = 8
_STARTS = np.exp(-np.logspace(-4, 0.7, 48)) * np.array([[1], [-1]])
_NEWTON_STEPS = 50
_MOST_WEIGHT = 2.0


class Independent:
    name = "independence"

    def __init__(self, panel: Panel) -> None:
        self.panel = panel

    def by_subject(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.panel.starts, axis=-1)

    def visits(self, seen: Bools | None) -> Floats:
        return self.panel.lengths[None].astype(float) if seen is None else self.by_subject(seen.astype(float))

    def estimate(self, residuals: Floats, seen: Bools | None) -> Floats:
        """α from Pearson residuals with a mean square of one. NaN where it is too negative to use."""
        return np.zeros(len(residuals))

    def whiten(self, values: Floats, alpha: Floats, seen: Bools | None) -> Floats:
        """Multiply each subject's values, (datasets, columns, steps), by a root of the inverse correlation matrix."""
        return values


class Exchangeable(Independent):
    name = "exchangeable"

    def estimate(self, residuals: Floats, seen: Bools | None) -> Floats:
        """The mean product of two residuals of one subject."""
        visits, sums = self.visits(seen), self.by_subject(residuals)
        alpha = (np.vecdot(sums, sums) - np.vecdot(residuals, residuals)) / np.vecdot(visits, visits - 1)
        # A row's weight is 1 / (1 + (visits − 1) α). As α nears its least value, the largest subject takes it all.
        largest, average = (1 + (n - 1) * alpha for n in (visits.max(axis=1), visits.sum(1) / (visits > 0).sum(1)))
        return np.where(largest > np.maximum(average / _MOST_WEIGHT, 1 - LARGEST), np.minimum(alpha, LARGEST), np.nan)

    def whiten(self, values: Floats, alpha: Floats, seen: Bools | None) -> Floats:
        visits, alpha = np.maximum(self.visits(seen), 1), alpha[:, None]
        share = (1 - np.sqrt((1 - alpha) / (1 + (visits - 1) * alpha))) / visits
        centred = values - (share[:, None] * self.by_subject(values)).take(self.panel.subject, axis=-1)
        centred *= ((1.0 if seen is None else seen) / np.sqrt(1 - alpha))[:, None]
        return centred


class Autoregressive(Independent):
    """α to the power of the lag, which counts steps among the distinct times of the data."""

    name = "ar1"

    def __init__(self, panel: Panel) -> None:
        super().__init__(panel)
        wave = np.unique(panel.times, return_inverse=True)[1]
        self._wave = wave - wave[panel.starts][panel.subject]
        self._lags = np.arange(self._wave.max() + 1)
        pairs, cells = int(panel.lengths @ (panel.lengths - 1)) // 2, len(panel.starts) * len(self._lags)
        self._by_transform = pairs > _COST_OF_A_CELL * cells
        if min(pairs, cells if self._by_transform else pairs) > _MOST_PRODUCTS:
            raise SizeLimitError(
                f"The subjects have {pairs:,} pairs of visits at {len(self._lags):,} distinct lags, past the limit of "
                f"{_MOST_PRODUCTS:,} for an ar1 working correlation. Number each subject's visits in '{panel.time}'."
            )

    @cached_property
    def _pairs(self) -> tuple[Ints, Ints, Ints, Ints]:
        """The earlier and later step of each pair in the order of their lags, the lags, and where each begins."""
        position = self.panel.position
        later = np.repeat(np.arange(len(position)), position)
        earlier = later - (np.repeat(np.cumsum(position), position) - np.arange(len(later)))
        lag = self._wave[later] - self._wave[earlier]
        order = np.argsort(lag, kind="stable")
        return earlier[order], later[order], *np.unique(lag[order], return_index=True)

    def _products(self, values: Floats) -> Floats:
        """The sum over pairs at each lag from 1 on."""
        size = len(self._lags)
        if self._by_transform:
            grid = np.zeros((len(values), len(self.panel.starts), size))
            grid[:, self.panel.subject, self._wave] = values
            power = (np.abs(np.fft.rfft(grid, 2 * size)) ** 2).sum(axis=1)
            return np.fft.irfft(power)[:, 1:size]
        (earlier, later, lags, starts), sums = self._pairs, np.zeros((len(values), size))
        sums[:, lags] = np.add.reduceat(values.take(earlier, axis=1) * values.take(later, axis=1), starts, axis=1)
        return sums[:, 1:]

    @cached_property
    def _counts(self) -> Floats:
        return self._products(np.ones((1, len(self.panel))))

    @cached_property
    def _powers_at_starts(self) -> Floats:
        return _STARTS.reshape(-1) ** self._lags[1:, None]

    def estimate(self, residuals: Floats, seen: Bools | None) -> Floats:
        """The least-squares fit of α^lag to the products of all pairs of residuals."""
        sums, counts = self._products(residuals), self._counts if seen is None else self._products(1.0 * seen)
        lags, powers = self._lags[1:], self._powers_at_starts
        alpha = _STARTS.reshape(-1)[np.argmin(counts @ powers**2 - 2 * sums @ powers, axis=1)]
        for _ in range(_NEWTON_STEPS):
            lower = alpha[:, None] ** (lags - 1)
            slopes, misfit = lags * lower, sums - counts * lower * alpha[:, None]
            outer, bend = np.vecdot(counts * slopes, slopes), np.vecdot(misfit, (lags - 1) * slopes) / (alpha + 1e-300)
            step = np.vecdot(misfit, slopes) / (np.maximum(outer - bend, outer / 2) + 1e-300)
            alpha, before = np.clip(alpha + np.clip(step, -0.1, 0.1), -LARGEST, LARGEST), alpha
            if not (np.abs(alpha - before) > 1e-7).any():
                break
        return alpha

    def whiten(self, values: Floats, alpha: Floats, seen: Bools | None) -> Floats:
        steps, present = np.arange(len(self.panel)), np.ones((1, 1), bool) if seen is None else seen
        before = np.roll(np.maximum.accumulate(np.where(present, steps, -1), axis=1), 1, axis=1)
        follows = present & (before >= steps - self.panel.position) & (before < steps)
        # A first visit takes the place of lag zero in these tables, with no correlation.
        lag, carried = np.where(follows, self._wave - self._wave[before], 0), alpha[:, None] ** self._lags
        carried[:, 0] = 0.0
        if seen is None:
            earlier, places = np.roll(values, 1, axis=-1), (slice(None), lag[0])
        else:
            earlier, places = np.take_along_axis(values, before[:, None], -1), (np.arange(len(lag))[:, None], lag)
        earlier *= -carried[places][:, None]
        earlier += values
        earlier *= ((1 - carried**2) ** -0.5)[places][:, None]
        return earlier


CORRELATIONS = {kind.name: kind for kind in (Independent, Exchangeable, Autoregressive)}
