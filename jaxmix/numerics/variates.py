"""Exact binomial, Poisson, gamma and beta draws from the counter-based streams, in NumPy or in compiled code.

Each try of a rejection sampler has a counter of its own, so no value depends on how many tries another took.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmix.numerics import elementary, streams
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.control import if_any, select, unfused
from jaxmix.numerics.tiles import drain

Arrays = tuple[AnyArray, ...]

_LARGEST_INVERTED = 24.0
_TERMS_PER_STEP = 8
_FEW_VALUES = 4096
_MOST_TRIES_AT_ONCE = 16
_INVERSION, _BOOST, _COUNT_TRIES, _GAMMA_TRIES, _UNIFORM, _NORMAL, _PARTS = range(7)


class Variates(NamedTuple):
    """`size` values for each of the replicates `first` to `first + lanes - 1`. All draws have shape (size, lanes).

    They are independent of each other and of what `streams` gives for the same key. A second count, or a second draw
    of any one kind, needs a `part` of its own. A NaN parameter gives NaN.
    """

    key: AnyArray
    first: AnyArray
    size: int
    lanes: int

    def part(self, number: int) -> "Variates":
        """Independent variates of the same shape."""
        return self._replace(key=streams.substream(self.key, _PARTS + number))

    def uniform(self) -> AnyArray:
        return self._uniform(_UNIFORM)

    def normal(self) -> AnyArray:
        return streams.normal(streams.substream(self.key, _NORMAL), self.first, self.size, self.lanes)

    def bernoulli(self, p: AnyArray) -> AnyArray:
        """`binomial` for one trial."""
        return (self._uniform(_INVERSION) > 1 - p) + 0 * p

    def binomial(self, trials: AnyArray, p: AnyArray) -> AnyArray:
        xp, u = namespace(self.key), self._uniform(_INVERSION)
        lesser = xp.minimum(p, 1 - p)
        rarer = self._counts(xp.where(p > 0.5, 1 - u, u), trials * lesser, trials * _log1p(-lesser), lesser, trials)
        return xp.where(p > 0.5, trials - rarer, rarer)

    def poisson(self, mean: AnyArray) -> AnyArray:
        return self._counts(self._uniform(_INVERSION), mean, -mean, 0.0)

    def gamma(self, shape: AnyArray) -> AnyArray:
        """With a mean of one."""
        log_boost, raised = self._gamma_factors(shape)
        return namespace(self.key).exp(log_boost) * (1 + 1 / shape) * raised

    def beta(self, a: AnyArray, b: AnyArray) -> AnyArray:
        """A ratio of gammas, whose small factors stay in logarithms, since with tiny shapes both would underflow."""
        xp = namespace(self.key)
        (boost_a, raised_a), (boost_b, raised_b) = self.part(0)._gamma_factors(a), self.part(1)._gamma_factors(b)
        return 1 / (1 + xp.exp(xp.minimum(boost_b - boost_a, 600.0)) * ((b + 1) * raised_b) / ((a + 1) * raised_a))

    def _gamma_factors(self, shape: AnyArray) -> Arrays:
        """Cheng's (1977) sampler needs a shape above one. Return log of what undoes raising it by one, and the draw."""
        xp = namespace(self.key)

        def propose(u: AnyArray, v: AnyArray, shape: AnyArray) -> tuple[AnyArray, AnyArray]:
            logit = _log1p((2 * u - 1) / (1 - u))
            log_ratio = logit / xp.sqrt(2 * shape - 1)
            bound = xp.exp(logit - shape * (xp.expm1(log_ratio) - log_ratio))
            return xp.exp(log_ratio), 4 * u * u * v <= bound

        log_boost = _log1p(self._uniform(_BOOST) - 1) / shape
        return log_boost, self._reject(_GAMMA_TRIES, propose, log_boost, xp.isfinite(log_boost * shape), shape + 1)

    def _uniform(self, stream: int) -> AnyArray:
        return streams.uniform(streams.substream(self.key, stream), self.first, self.size, self.lanes)

    def _counts(self, u: AnyArray, mean: AnyArray, log_at_zero: AnyArray, p: AnyArray, *trials: AnyArray) -> AnyArray:
        """Binomial counts with p ≤ ½ or, without trials, Poisson ones. Small ones invert their distribution at u."""
        xp = namespace(u)
        large, mass = xp.broadcast_to(mean > _LARGEST_INVERTED, u.shape), xp.exp(log_at_zero) + 0 * u
        counts = _each_until(_invert, (u - mass, mass, 0 * mass), (mean / (1 - p), p / (1 - p)), ~large & (u > mass))[2]

        @np.errstate(all="ignore")
        def redraw() -> AnyArray:
            peak = _log_mass(xp.floor(mean + p), mean, *trials)
            return self._reject(_COUNT_TRIES, _propose_count, counts, large, peak, p, mean, *trials)

        return if_any(large, redraw, counts)

    def _reject(
        self, stream: int, propose: Callable[..., AnyArray], values: AnyArray, wanted: AnyArray, *parameters: AnyArray
    ) -> AnyArray:
        """Replace the `wanted` values by the first that `propose`(u, v, *parameters) accepts."""
        xp, key, size = namespace(wanted), streams.substream(self.key, stream), np.uint32(self.size)

        def step(state: Arrays, constants: Arrays) -> tuple[Arrays, AnyArray]:
            (chosen, counter), (replicate, *own) = state, constants
            # NumPy takes as long for a few values as for thousands, so those get several tries at once.
            tries = min(1 + _FEW_VALUES // counter.size, _MOST_TRIES_AT_ONCE) if xp is np else 1
            counters = counter + size * np.arange(tries, dtype=np.uint32).reshape(-1, *[1] * counter.ndim)
            proposed, accepted = propose(*streams.uniform_pair(key, counters, replicate), *own)
            for one, is_accepted in zip(proposed[::-1], accepted[::-1], strict=True):
                chosen = xp.where(is_accepted, one, chosen)
            return (chosen, counters[-1] + size), ~accepted.any(0)

        rows, lanes = xp.indices(wanted.shape, np.uint32)
        return _each_until(step, (values, rows), (lanes + xp.uint32(self.first), *parameters), wanted)[0]


def _each_until(step: Callable[..., Any], state: Arrays, constants: Arrays, unfinished: AnyArray) -> Arrays:
    """Step each entry until it is finished. NumPy gathers those that are not, and compiled code masks the others."""
    if namespace(unfinished) is np:
        state, constants = jax.tree.map(lambda a: np.broadcast_to(a, unfinished.shape).ravel(), (state, constants))
        ended = drain(lambda state, constants, _: step(state, constants), state, constants, unfinished.ravel(), 1)
        return tuple(array.reshape(unfinished.shape) for array in ended)

    def masked(carry: tuple[Arrays, AnyArray]) -> tuple[Arrays, AnyArray]:
        stepped, more = step(carry[0], constants)
        return select(carry[1], stepped, carry[0]), carry[1] & more

    return jax.lax.while_loop(lambda carry: carry[1].any(), masked, (state, unfinished))[0]


def _invert(state: Arrays, constants: Arrays) -> tuple[Arrays, AnyArray]:
    """Take further masses off the `rest` of a uniform. Each is the last times (a − bk) / (k + 1)."""
    (rest, mass, counts), (a, b) = state, constants
    for k in [counts + term for term in range(_TERMS_PER_STEP)]:
        mass, counts = mass * ((a - k * b) / (k + 1)), counts + (rest > 0)
        rest = rest - mass
    return (rest, mass, counts), (rest > 0) & (mass > 0)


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
    """In a form that keeps its digits at vast means. Where Stirling's series errs by 10⁻⁹, the mass is below 10⁻⁶."""
    xp = namespace(k)
    n = xp.maximum(k, 1.0)
    inverse = 1 / n
    square = inverse * inverse
    remainder = inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))
    log_mass = (n - mean) - n * _log1p((n - mean) / mean) - _log1p(2 * np.pi * n - 1) / 2 - remainder
    return xp.where(k > 0, log_mass, xp.where(k < 0, -np.inf, -mean))


def _log1p(x: AnyArray) -> AnyArray:
    return np.log1p(x) if namespace(x) is np else elementary.log1p(x)
