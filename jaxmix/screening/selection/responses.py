"""Responses on a common scale, so that no tolerance depends on their units."""

from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import AnyArray, namespace

_RELATIVE_FLOOR = 1e-24
_ROUNDING = 8 * np.finfo(float).eps


class Response(NamedTuple):
    """`y` has mean zero and length one, and is zero where not observed. All else is one number.

    `floor` is the sum of squares of `y` that rounding alone can leave. A `usable` response is finite and not constant.
    """

    y: AnyArray
    mean: AnyArray
    scale: AnyArray
    floor: AnyArray
    runs: AnyArray
    finite: AnyArray
    usable: AnyArray

    def residual_summary(self, rss: AnyArray, size: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The residual sd and the maximized log-likelihood, in the response's units, of fits of `size` coefficients."""
        xp = namespace(self.y)
        rss, runs = xp.maximum(rss, self.floor), xp.maximum(self.runs, 1)
        sigma = self.scale * xp.sqrt(rss / xp.maximum(runs - size, 1))
        return sigma, -runs * (xp.log(self.scale) + (xp.log(2 * np.pi * rss / runs) + 1) / 2)


def standardize(y: AnyArray, observed: AnyArray | None = None) -> Response:
    """Centre and scale a response, in NumPy or JAX. One that is not usable becomes zeros."""
    xp = namespace(y)
    observed = np.ones(len(y), bool) if observed is None else observed
    finite = xp.all(xp.isfinite(y) | ~observed)
    values = xp.where(observed & finite, y, 0.0)
    runs = xp.sum(observed)
    largest = xp.maximum(xp.abs(values).max(), np.finfo(float).tiny)
    values /= largest
    mean = values.sum() / xp.maximum(runs, 1)
    values = xp.where(observed, values - mean, 0.0)
    total, noise = (values**2).sum(), runs * _ROUNDING**2
    usable = total > noise
    total = xp.where(usable, total, 1.0)
    floor = xp.maximum(noise / total, _RELATIVE_FLOOR)
    return Response(
        values * (usable / xp.sqrt(total)), mean * largest, xp.sqrt(total) * largest, floor, runs, finite, usable
    )
