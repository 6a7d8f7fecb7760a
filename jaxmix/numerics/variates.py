"""Exact binomial, Poisson and gamma draws from the counter-based streams, in NumPy or in compiled code.

Each try of a rejection sampler has a stream of its own, so no value depends on how many tries another took.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmix.numerics import elementary, streams
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.control import if_any, unfused, while_any

_LARGEST_INVERTED = 24.0
_INVERSION, _BOOST, _COUNT_TRIES, _GAMMA_TRIES = range(4)


class Variates(NamedTuple):
    """`size` values for each of the replicates `first` to `first + lanes - 1`. All draws have shape (size, lanes).

    They are independent of each other and of what `streams` gives for the same key. A NaN parameter gives NaN.
    """

    key: AnyArray
    first: AnyArray
    size: int
    lanes: int

    def bernoulli(self, p: AnyArray) -> AnyArray:
        """`binomial` for one trial."""
        return (self._uniform(_INVERSION)[0] > 1 - p) + 0 * p

    def binomial(self, trials: AnyArray, p: AnyArray) -> AnyArray:
        xp, u = namespace(self.key), self._uniform(_INVERSION)[0]
        lesser = xp.minimum(p, 1 - p)
        rarer = self._counts(xp.where(p > 0.5, 1 - u, u), trials * lesser, trials * _log1p(-lesser), lesser, trials)
        return xp.where(p > 0.5, trials - rarer, rarer)

    def poisson(self, mean: AnyArray) -> AnyArray:
        return self._counts(self._uniform(_INVERSION)[0], mean, -mean, 0.0)

    def gamma(self, shape: AnyArray) -> AnyArray:
        """With a mean of one. Cheng's (1977) sampler needs a shape above one, so it is raised by one and undone."""
        xp = namespace(self.key)

        def propose(u: AnyArray, v: AnyArray, shape: AnyArray) -> tuple[AnyArray, AnyArray]:
            logit = _log1p((2 * u - 1) / (1 - u))
            log_ratio = logit / xp.sqrt(2 * shape - 1)
            bound = xp.exp(logit - shape * (xp.expm1(log_ratio) - log_ratio))
            return xp.exp(log_ratio), 4 * u * u * v <= bound

        boost = xp.exp(_log1p(self._uniform(_BOOST)[0] - 1) / shape) * (1 + 1 / shape)
        return boost * self._reject(_GAMMA_TRIES, propose, boost, xp.isfinite(boost * shape), shape + 1)

    def _uniform(self, stream: AnyArray, count: int = 1) -> AnyArray:
        values = streams.uniform(streams.substream(self.key, stream), self.first, count * self.size, self.lanes)
        return values.reshape(count, self.size, self.lanes)

    def _counts(self, u: AnyArray, mean: AnyArray, log_at_zero: AnyArray, p: AnyArray, *trials: AnyArray) -> AnyArray:
        """Binomial counts with p ≤ ½ or, without trials, Poisson ones. Small ones invert their distribution at u."""
        xp = namespace(u)
        large, odds = xp.broadcast_to(mean > _LARGEST_INVERTED, u.shape), 1 / (1 - p)

        def step(state: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
            rest, mass, counts, k = state
            mass = mass * (mean - k * p) * odds * (1 / (k + 1))
            return xp.where(mass > 0, rest - mass, 0.0), mass, counts + (rest > 0), k + 1

        mass = xp.exp(log_at_zero) + 0 * u
        start = xp.where(large, 0.0, u - mass), mass, 0 * mass, np.float64(0)
        counts = while_any(lambda state: state[0] > 0, step, start)[2]

        @np.errstate(all="ignore")
        def redraw() -> AnyArray:
            peak = _log_mass(xp.floor(mean + p), mean, *trials)
            return self._reject(_COUNT_TRIES, _propose_count, counts, large, peak, p, mean, *trials)

        return if_any(large, redraw, counts)

    def _reject(
        self, stream: int, propose: Callable[..., AnyArray], values: AnyArray, wanted: AnyArray, *parameters: AnyArray
    ) -> AnyArray:
        """Replace the `wanted` values by the first that `propose`(u, v, *parameters) accepts."""
        xp = namespace(wanted)

        def step(state: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
            values, wanted, stream = state
            arguments = (*self._uniform(stream, 2), *parameters)
            if xp is np:
                proposed, accepted = values.copy(), ~wanted
                proposed[wanted], accepted[wanted] = propose(*(a[wanted] for a in np.broadcast_arrays(*arguments)))
            else:
                proposed, accepted = propose(*arguments)
            return xp.where(wanted, proposed, values), wanted & ~accepted, stream + 2

        return while_any(lambda state: state[1], step, (values, wanted, np.uint32(stream)))[0]


def _propose_count(u: AnyArray, v: AnyArray, peak: AnyArray, p: AnyArray, mean: AnyArray, *n: AnyArray) -> AnyArray:
    """Stadlober's (1990) ratio of uniforms. `peak` is the `_log_mass` of the mode."""
    xp = namespace(u)
    width = xp.sqrt(2 / math.e * (mean * (1 - p) + 0.5)) + 1.5 - math.sqrt(3 / math.e)
    counts = xp.floor(mean + 0.5 + width * (2 * v - 1) / u)
    return counts, unfused(u * u <= xp.exp(_log_mass(counts, mean, *n) - peak))


def _log_mass(k: AnyArray, mean: AnyArray, *trials: AnyArray) -> AnyArray:
    """Up to a constant. Binomial counts are two Poisson counts, given their sum."""
    return sum((_log_poisson(n - k, n - mean) for n in trials), _log_poisson(k, mean))


def _log_poisson(k: AnyArray, mean: AnyArray) -> AnyArray:
    """In a form that keeps its digits at vast means."""
    xp = namespace(k)
    n = xp.maximum(k, 1.0)
    saturated = -_log1p(2 * np.pi * n - 1) / 2 - elementary.stirling_remainder(n)
    return xp.where(k > 0, saturated + (n - mean) - n * _log1p((n - mean) / mean), xp.where(k < 0, -np.inf, -mean))


def _log1p(x: AnyArray) -> AnyArray:
    return np.log1p(x) if namespace(x) is np else elementary.log1p(x)
