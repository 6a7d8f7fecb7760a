"""Ordered categories y = 1, ..., K, with P(y ≤ k) = F(cutpoint k − η). A larger η means a higher category."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.distributions.links import LOGIT, Link
from jaxmix.distributions.record import Family, Shape, Split
from jaxmix.distributions.shares import LEAST_SHARE, LOG_SHARES
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.elementary import expm1, log, softplus
from jaxmix.numerics.variates import Variates

# The outer ends of the first and last categories.
_FAR = 1e4
_MOST_SELECTED = 12


def cutpoints(free: AnyArray) -> AnyArray:
    """The free parameters are the first cutpoint and the logarithms of the gaps."""
    xp = namespace(free)
    points = [free[0]]
    for log_gap in free[1:]:
        points.append(points[-1] + xp.exp(log_gap))
    return xp.stack(points)


def free_cutpoints(values: AnyArray) -> AnyArray:
    xp, gaps = namespace(values), values[1:] - values[:-1]
    return xp.concatenate([values[:1], xp.log(xp.where(gaps > 0, gaps, np.nan))])


def weighted_sum(values: AnyArray, weight: AnyArray) -> AnyArray:
    """Over the rows of each lane."""
    products = values * weight
    return products.reshape(-1, products.shape[-1]).sum(0)


def _by_category(category: Array, table: Sequence[AnyArray]) -> Array:
    """Each row's entry of a table that counts from zero. Selecting is faster than gathering, for a short one."""
    if len(table) > _MOST_SELECTED:
        stacked = jnp.stack(jnp.broadcast_arrays(*table))
        ndim = max(category.ndim, stacked.ndim - 1)
        stacked = jnp.expand_dims(stacked, range(1, 2 + ndim - stacked.ndim))
        index = jnp.expand_dims(category.astype(int), range(1 + ndim - category.ndim))
        return jnp.take_along_axis(stacked, index, axis=0, mode="clip")[0]
    chosen = table[0]
    for k, entry in enumerate(table[1:], 1):
        chosen = jnp.where(category == k, entry, chosen)
    return chosen


def interval_ends(category: Array, points: Array) -> dict[str, Array]:
    """The cutpoints below and above each row's category, which counts from zero."""
    return {"lower": _by_category(category, [-_FAR, *points]), "upper": _by_category(category, [*points, _FAR])}


def _split(link: Link, y: Array, trials: Array, shape: Array) -> Split:
    """Under the logit link, a category's probability has a factor 1 − exp(lower − upper)."""
    ends = interval_ends(y - 1, cutpoints(shape))
    if link is not LOGIT or len(shape) == 1:
        return ends, 0.0
    return ends, _by_category(y - 1, [0.0, *log(LEAST_SHARE - expm1(-jnp.exp(shape[1:]))), 0.0])


def log_interval(link: Link, mean: Array, lower: Array, upper: Array) -> Array:
    """log(F(upper − η) − F(lower − η)), but for that factor. Otherwise it is a difference in the nearer tail."""
    if link is LOGIT:
        return -softplus(mean - upper) - softplus(lower - mean)
    turned = lower + upper > 2 * mean
    near, far = (
        LOG_SHARES[link](jnp.where(turned, mean - one, other - mean))[0]
        for one, other in ((lower, upper), (upper, lower))
    )
    return near + log(LEAST_SHARE - expm1(jnp.maximum(far - near, -100.0)))


def interval_probabilities(link: Link, mean: AnyArray, points: AnyArray) -> AnyArray:
    """Of the categories between the cutpoints of a symmetric link, on a first axis."""
    xp, gaps = namespace(mean, points), [point - mean for point in points]
    below, above = [link.mean(gap) for gap in gaps], [link.mean(-gap) for gap in gaps]
    inner = [xp.where(gaps[k] > 0, above[k] - above[k + 1], below[k + 1] - below[k]) for k in range(len(gaps) - 1)]
    return xp.stack([below[0], *inner, above[-1]])


def draw_interval(link: Link, variates: Variates, mean: AnyArray, points: AnyArray) -> AnyArray:
    """The number of cutpoints below a latent response."""
    latent = mean + link.apply(variates.uniform())
    return sum((latent > point for point in points), 0 * latent)


@cache
def ordinal(link: Link, labels: tuple[str, ...]) -> Family:
    """Its mean and variance are those of the category's number."""
    categories = len(labels)
    numbers = range(1, categories + 1)

    def start(y: AnyArray, weight: AnyArray) -> AnyArray:
        counts = namespace(y).stack([weighted_sum(y == k, weight) + 0.1 for k in numbers])
        return free_cutpoints(link.apply(counts.cumsum(0)[:-1] / counts.sum(0)))

    def moment(power: int, mean: AnyArray, shape: AnyArray, centre: AnyArray = 0.0) -> Floats:
        shares = interval_probabilities(link, mean, cutpoints(shape))
        return sum((k - centre) ** power * share for k, share in zip(numbers, shares, strict=True))

    names = tuple(map("|".join, pairwise(labels)))
    return Family(
        "ordinal",
        link,
        holds="ordered categories",
        log_density=lambda y, trials, mean, lower, upper: log_interval(link, mean, lower, upper),
        split=partial(_split, link),
        mean=lambda mean, shape: moment(1, mean, shape),
        variance=lambda trials, mean, shape: moment(2, mean, shape, moment(1, mean, shape)),
        probabilities=lambda mean, shape: interval_probabilities(link, mean, cutpoints(shape)),
        draw=lambda variates, trials, mean, shape: 1 + draw_interval(link, variates, mean, cutpoints(shape)),
        check=lambda y, trials: {"not one of the categories": (y < 1) | (y > categories) | (y != y.round())},
        needs=lambda y: {f"the category '{label}'": y == k for k, label in enumerate(labels, 1)},
        start=lambda y, trials: 0 * y,
        shape=Shape("cutpoints", names, "rising", cutpoints, free_cutpoints, start, replaces_intercept=True),
        filler=1.0,
        linked=False,
        lowest=1.0,
        highest=float(categories),
        discrete=True,
        concave=True,
        labels=labels,
    )
