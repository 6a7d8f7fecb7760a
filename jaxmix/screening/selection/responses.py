"""Responses on a common scale, so that no tolerance depends on their units."""

from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Bools, Floats, Ints

_RELATIVE_FLOOR = 1e-24
_ROUNDING = 8 * np.finfo(float).eps


class Responses(NamedTuple):
    """`y` has mean zero and length one, and is zero where not observed. All else has one entry for each dataset.

    `floor` is the sum of squares of `y` that rounding alone can leave. A `usable` dataset is finite and not constant.
    """

    y: Floats
    mean: Floats
    scale: Floats
    floor: Floats
    runs: Ints
    finite: Bools
    usable: Bools

    def residual_summary(self, rss: Floats, size: Ints) -> tuple[Floats, Floats]:
        """The residual sd and the maximized log-likelihood, in the response's units, of fits of `size` coefficients."""
        rss, runs = np.maximum(rss, self.floor), np.maximum(self.runs, 1)
        sigma = self.scale * np.sqrt(rss / np.maximum(runs - size, 1))
        return sigma, -runs * (np.log(self.scale) + (np.log(2 * np.pi * rss / runs) + 1) / 2)


def standardize(Y: Floats, observed: Bools | None = None) -> Responses:
    """Centre and scale each row of `Y`. A dataset that is not usable becomes zeros."""
    observed = np.ones(Y.shape, bool) if observed is None else observed
    finite = np.asarray((np.isfinite(Y) | ~observed).all(axis=1))
    values = np.where(observed & finite[:, None], Y, 0.0)
    runs = observed.sum(axis=1)
    largest = np.maximum(np.abs(values).max(axis=1), np.finfo(float).tiny)
    values /= largest[:, None]
    mean = values.sum(axis=1) / np.maximum(runs, 1)
    values = (values - mean[:, None]) * observed
    total, noise = np.einsum("ij,ij->i", values, values), runs * _ROUNDING**2
    usable = total > noise
    total = np.where(usable, total, 1.0)
    y = values * (usable / np.sqrt(total))[:, None]
    floor = np.maximum(noise / total, _RELATIVE_FLOOR)
    return Responses(y, mean * largest, np.sqrt(total) * largest, floor, runs, finite, usable)
