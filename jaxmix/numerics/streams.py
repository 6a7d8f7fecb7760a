"""Counter-based random numbers: value i of replicate r is a function of a key, i and r, and of nothing else.

So a replicate is the same on every device, however the work is split. The bits are Threefry-2x32 (Salmon et al. 2011),
written out here because JAX's own streams may change between its versions, and are several times slower on a CPU.

Under `jit`, pass the key as an argument, and the draws are part of the kernel. With a NumPy key the same numbers come
back as a NumPy array, from a kernel that serves every shape.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.control import unfused
from jaxmix.numerics.random import Seed, seed_sequence

MOST_REPLICATES = 1 << 31

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_PAIRS_PER_CALL = 1 << 14
# Padé's approximant of log(1 + x) / x, which is right to rounding for 1 + x within a factor of √2 of one.
_LOG_BELOW = [math.comb(8, k) * math.comb(16 - k, 8) for k in range(9)]
_LOG_ABOVE = [float(sum(Fraction((-1) ** j * _LOG_BELOW[k - j], j + 1) for j in range(k + 1))) for k in range(8)]
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]

Transform = Callable[[Array, Array], Array]


def stream_key(seed: Seed, *stream: int) -> AnyArray:
    """The key of a seed. Each further number picks an independent stream of it."""
    return seed_sequence(seed, *stream).generate_state(2, np.uint32)


def substream(key: AnyArray, number: AnyArray) -> AnyArray:
    """The key of an independent stream, made from a counter that no replicate has."""
    xp = namespace(key)
    return xp.concatenate(threefry(key, xp.full(1, number, np.uint32), xp.full(1, MOST_REPLICATES, np.uint32)))


def uniform(key: AnyArray, first: AnyArray, size: int, lanes: int) -> AnyArray:
    """The first `size` values of replicates `first` to `first + lanes - 1`, uniform in (0, 1): (size, lanes)."""
    return _draw(_uniform_pair, key, first, size, lanes)


def uniform_pair(key: AnyArray, counters: AnyArray, replicates: AnyArray) -> list[AnyArray]:
    """Values 2i and 2i + 1 of `uniform`, for any counters i and replicates, as 32-bit arrays that broadcast."""
    return [(bits.astype(float) + 0.5) * 2.0**-32 for bits in unfused(threefry(key, counters, replicates))]


def normal(key: AnyArray, first: AnyArray, size: int, lanes: int) -> AnyArray:
    """The same as `uniform`, for standard normals. None is beyond 6.7, as one in 4 × 10¹⁰ would be."""
    return _draw(_normal_pair, key, first, size, lanes)


def threefry(key: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """Encrypt pairs of 32-bit counters in twenty rounds."""
    keys = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    left, right = left + keys[0], right + keys[1]
    for cycle in range(5):
        for bits in _ROTATIONS[cycle % 2]:
            left = left + right
            right = ((right << bits) | (right >> (32 - bits))) ^ left
        left, right = left + keys[(cycle + 1) % 3], right + keys[(cycle + 2) % 3] + (cycle + 1)
    return left, right


def _uniform_pair(left: Array, right: Array) -> Array:
    return (jnp.where(np.array([[True], [False]]), left, right).astype(float) + 0.5) * 2.0**-32


def _normal_pair(radial: Array, angular: Array) -> Array:
    """Box and Muller's √(−2 log u) (cos θ, −sin θ). XLA's CPU logarithm and sine are not vectorized; series are."""
    zeros = jax.lax.clz(radial | 1)
    x = ((radial | 1) << zeros).astype(float) * 2.0**-31.5 - 1
    log_u = x * _series(_LOG_ABOVE, x) / _series(_LOG_BELOW, x) - (zeros.astype(float) + 0.5) * math.log(2)
    turned = (angular + np.array([[0], [1 << 30]], np.uint32)).astype(np.int32).astype(float) + 0.5
    angle = (2.0**30 - jnp.abs(turned)) * (math.pi * 2.0**-31)
    return jnp.sqrt(-2 * log_u) * (angle * _series(_SINE, angle * angle))


def _series(coefficients: list[Any], x: AnyArray) -> AnyArray:
    return reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _block(transform: Transform, pairs: int, lanes: int, key: Array, first: Array, skipped: AnyArray) -> Array:
    pair, replicate = (jax.lax.broadcasted_iota(np.uint32, (pairs, 1, lanes), axis) for axis in (0, 2))
    bits = threefry(key, pair + jnp.uint32(skipped), replicate + jnp.uint32(first))
    return transform(*unfused(bits)).reshape(2 * pairs, lanes)


_compiled_block = compiled(_block, static=["transform", "pairs", "lanes"], many_small=True, one_thread=True)


def _draw(transform: Transform, key: AnyArray, first: AnyArray, size: int, lanes: int) -> AnyArray:
    if namespace(key) is not np:
        return _block(transform, -(-size // 2), lanes, key, first, 0)[:size]
    width = 1 if lanes < 16 and size > 256 else 256 if lanes > 128 else 32
    pairs, values = _PAIRS_PER_CALL // width, np.empty((size, lanes))
    for row in range(0, size, 2 * pairs):
        for lane in range(0, lanes, width):
            part = values[row : row + 2 * pairs, lane : lane + width]
            block = _compiled_block(transform, pairs, width, key, np.uint32(first + lane), np.uint32(row // 2))
            part[:] = np.asarray(block)[: len(part), : part.shape[1]]
    return values
