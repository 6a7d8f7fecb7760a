"""Student's t for very many values at once, by formulas of a fixed length in compiled code.

SciPy takes about a microsecond for a tail and a quantile, and `jax.scipy.special.betainc` several, which is as long as
a whole fit of a balanced design.
"""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from jaxmix.numerics.arrays import Floats, bucket
from jaxmix.numerics.batching import on_accelerator
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.control import unfused
from jaxmix.numerics.stages import to_host
from jaxmix.numerics.tiles import map_tiles, tile_of

_VALUES_PER_TILE = 1 << 11
_TURNS, _TERMS_PER_TURN = 12, 4
_DEGREE = 40
_MOST_DF = 1e6
_SHIFT = 12


def tail_and_quantile(statistic: Floats, df: Floats, level: float) -> tuple[Floats, Floats]:
    """P(|T| > |statistic|), and the q with P(|T| < q) = level, for arrays of one shape. Ten digits are right."""
    count = statistic.size
    padded = np.ones((2, bucket(count, _VALUES_PER_TILE, steps=1)))
    both = padded[:, :count]
    both[0], both[1] = statistic.T.ravel(), df.T.ravel()
    found = to_host(_kernel(padded, _quantile_series(level), np.int32(count)), count)
    (beyond,) = ((both[1] < 1) | (both[1] > _MOST_DF)).nonzero()
    if len(beyond):
        (t, own), found = both[:, beyond], found.copy()
        found[:, beyond] = 2 * special.stdtr(own, -np.abs(t)), special.stdtrit(own, (1 + level) / 2)
    tail, quantile = found.reshape(2, *statistic.T.shape)
    return tail.T, quantile.T


@lru_cache(maxsize=16)
def _quantile_series(level: float) -> Floats:
    """The log of the quantile is smooth in 1 / df. These are its Chebyshev coefficients for df above one."""
    return np.polynomial.chebyshev.chebinterpolate(
        lambda x: np.log(-special.stdtrit(2 / (x + 1), (1 - level) / 2)), _DEGREE
    )


def _two_sided_tail(t: Array, df: Array) -> Array:
    """I_x(df / 2, 1 / 2) at x = df / (df + t²), by its continued fraction or, for a small t, that of its complement."""
    ratio = jnp.minimum(t * t / df, 1e300)
    far, x, rest = ratio * (df + 2) > 3, 1 / (1 + ratio), ratio / (1 + ratio)
    a, b, z = unfused((jnp.where(far, df / 2, 0.5), jnp.where(far, 0.5, df / 2), jnp.where(far, x, rest)))

    def outwards(turn: Array, fraction: Array) -> Array:
        # Numerator and denominator are kept apart, which leaves one division in a turn.
        above, below = fraction, jnp.ones_like(fraction)
        for step in range(_TERMS_PER_TURN):
            m = (_TURNS - turn) * _TERMS_PER_TURN - step - 1.0
            s = a + 2 * m
            above, below = (s + 2) * (s + 1) * above + (m + 1) * (b - m - 1) * z * below, (s + 2) * (s + 1) * above
            above, below = s * (s + 1) * above - (a + m) * (a + b + m) * z * below, s * (s + 1) * above
        return above / below

    fraction = jax.lax.fori_loop(0, _TURNS, outwards, jnp.ones_like(t))
    part = jnp.exp(-df / 2 * jnp.log1p(ratio)) * jnp.sqrt(rest / np.pi) * _gamma_ratio(df / 2) / (a * fraction)
    return jnp.where(far, part, 1 - part)


def _gamma_ratio(a: Array) -> Array:
    """Γ(a + 1/2) / Γ(a), by Stirling's series a dozen steps further out."""
    z, above, below = a + _SHIFT, a, a + 0.5
    for step in range(1, _SHIFT):
        above, below = above * (a + step), below * (a + step + 0.5)
    series = jnp.polyval(np.array([-31 / 18432, 17 / 14336, -1 / 640, 1 / 192, -1 / 8]), 1 / (z * z)) / z
    return jnp.sqrt(z) * jnp.exp(series) * above / below


def _both(values: Array, series: Array) -> Array:
    statistic, df = values
    x = 2 / df - 1
    later: Any = 0.0
    latest: Any = 0.0
    for coefficient in series[:0:-1]:
        later, latest = coefficient + 2 * x * later - latest, later
    return jnp.stack([_two_sided_tail(statistic, df), jnp.exp(series[0] + x * later - latest)])


def _in_tiles(values: Array, series: Array, count: Array) -> Array:
    size = values.shape[1]
    lanes = size if on_accelerator() else _VALUES_PER_TILE
    return map_tiles(lambda first, lanes: _both(tile_of(values, first, lanes), series), count, size, lanes)


_kernel = compiled(_in_tiles, many_small=True, one_thread=True)
