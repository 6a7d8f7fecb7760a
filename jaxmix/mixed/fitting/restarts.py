"""Where to look for a better optimum than the one found.

An unbalanced design can have several optima, because its large and small groups tell different stories. That takes
a variance that the data barely tell from zero, and it grows rare as the groups grow many. So can a
slope that barely varies within groups: a small variance lets it stand in for the intercept, and only a far larger one
lets it act as a slope.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxmix.mixed.covariance.unstructured import Information
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.random import generator

# A fit is tried again where a zero variance would cost less deviance than the reach. These are empirical values:
# benchmarks/optimum.py counts the better optima that they miss.
_REACH_OF_FEW_GROUPS = 100.0
_REACH_OF_IMBALANCE = 15.0
_EVEN = 1.5
_UNEVEN = 3.0
_FEW_GROUPS = 8
_THIN_GROUPS_PER_EFFECT = 4
_SCATTERED_STARTS = 12
_INFLATED = 5.0
_CLEARLY_SEEN = 30.0
_MANY_GROUPS = 30
_DIRECTIONS = 24


def safe_distance(information: Information) -> Floats:
    """How far from zero, in deviance, every principal variance must be for a fit to get no further start."""
    always = (information.inflation > _INFLATED).any() or len(_collinear(information))
    return np.full(len(information.noise), np.inf) if always else _reach(information)


def _reach(information: Information) -> Floats:
    unevenness = np.log(np.maximum(information.imbalance / _EVEN, 1.0))
    return _REACH_OF_FEW_GROUPS * information.imbalance / information.groups**2 + _REACH_OF_IMBALANCE * unevenness**2


def _collinear(information: Information) -> Ints:
    return np.flatnonzero((information.leak * information.leak.T).any(1))


def further_starts(information: Information, factor: Floats) -> Iterator[tuple[Information, Ints, Floats]]:
    """Yield the scales to search on, the datasets to try again, and their covariances, (starts, datasets, K, K).

    `factor` is read anew for each kind of start, so that it may be improved in between.
    """
    if (information.inflation > _INFLATED).any():
        yield information, np.arange(len(factor)), _slope_starts(information, factor)
    yield from _starts_near_zero(information, factor)


def ridge_ends(information: Information, factor: Floats) -> Iterator[tuple[Bools, Floats]]:
    """Yield each effect to do without, as a mask, with covariances to start from, (datasets, K, K).

    Independent effects on nearly equal columns share their variance along a ridge too flat for a search to follow.
    """
    for effect in _collinear(information):
        yield np.arange(factor.shape[1]) == effect, factor @ factor.mT


def _slope_starts(information: Information, factor: Floats) -> Floats:
    """Make the inflated effects large enough to be seen within groups, and then each alone, large and small.

    Among few groups, a correlated block has further optima in which it has one direction, so those are tried too.
    """
    inflated = information.inflation > _INFLATED
    variances = (factor * factor).sum(2)
    large = _CLEARLY_SEEN * information.inflation * information.noise
    starts = np.vstack([large, np.diag(large)[inflated], np.diag(information.noise)[inflated]])
    covariances = np.where(inflated, starts[:, None], variances)[..., None] * np.eye(len(inflated))
    if any(inflated[s.start] and information.groups[s.start] < _MANY_GROUPS for s in information.pattern.correlated):
        rng = generator(0)
        directions = rng.normal(size=(_DIRECTIONS, 1, len(inflated), 1)) * rng.lognormal(size=(_DIRECTIONS, 1, 1, 1))
        roots = np.sqrt(large * inflated)[:, None] * directions
        covariances = np.concatenate([covariances, covariances[0] * ~inflated + roots @ roots.mT])
    return covariances


def _starts_near_zero(information: Information, factor: Floats) -> Iterator[tuple[Information, Ints, Floats]]:
    """The weak variances are made large, and then small on the scale of the largest groups. A correlated block with
    few groups can point in quite another direction, so it also starts from scattered covariances.
    """
    pattern, size = information.pattern, factor.shape[1]
    variances, axes = pattern.principal_axes(factor @ factor.mT)
    variances = np.maximum(variances, 0.0)
    near = information.distance_from_zero(variances) < _reach(information)
    datasets = np.flatnonzero(near.any(1))
    if not len(datasets):
        return
    variances, axes, near = variances[datasets], axes[datasets], near[datasets]

    def covariances(changed: Floats, which: Bools) -> Floats:
        return (axes * np.where(which, changed, variances)[..., None, :]) @ axes.mT

    starts = covariances(4 * (variances + information.error_variance(variances)), near[None])
    if any(information.groups[s.start] <= _THIN_GROUPS_PER_EFFECT * (s.stop - s.start) for s in pattern.correlated):
        rng = generator(0)
        scatter = rng.normal(size=(_SCATTERED_STARTS, 1, size, size)) * rng.lognormal(
            0, 1.5, (_SCATTERED_STARTS, 1, 1, size)
        )
        roots = np.sqrt(information.noise)[:, None] * scatter
        starts = np.concatenate([starts, np.repeat(roots @ roots.mT, len(datasets), axis=1)])
    yield information, datasets, starts

    largest = replace(
        information,
        noise=information.noise / information.imbalance,
        groups=np.maximum(information.groups / information.imbalance, 1),
    )
    # A variance that even the largest groups barely see is already where this start would put it.
    visible = near & (information.imbalance > _EVEN) & (variances > largest.error_variance(variances))
    again = visible.any(1) | (information.groups.min() <= _FEW_GROUPS)
    if again.any():
        # With several uneven groupings, each may be the one that the largest groups would do without.
        uneven = [near & (np.arange(size) == k) for k in np.flatnonzero(information.imbalance > _UNEVEN) if size > 1]
        yield largest, datasets[again], covariances(np.zeros(size), np.array([near, *uneven]))[:, again]
