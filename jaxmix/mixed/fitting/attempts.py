"""The plan of a search: the first descent, the further starts, and the checks of the boundaries.

An unbalanced design can have several optima, because its large and small groups tell different stories. That takes
a variance that the data barely tell from zero, and it grows rare as the groups grow many. So can a slope that barely
varies within groups: a small variance lets it stand in for the intercept, and only a far larger one lets it act as a
slope. The plan is a table, so one compiled loop serves every design.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from jaxmix.mixed.covariance.correlated import Correlated
from jaxmix.mixed.covariance.structures import Spectrum
from jaxmix.mixed.fitting.information import Information
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, bucket
from jaxmix.numerics.random import generator

# A fit is tried again where a zero variance would cost less deviance than the reach. These are empirical values:
# benchmarks/optimum.py counts the better optima that they miss.
_REACH_OF_FEW_GROUPS = 100.0
_REACH_OF_IMBALANCE = 15.0
EVEN = 1.5
_UNEVEN = 3.0
_FEW_GROUPS = 8
_THIN_GROUPS_PER_EFFECT = 4
_SCATTERED_STARTS = 12
# Where rows are scarce or get lost, a few groups can be far less even than the plan knows.
_THOROUGHNESS_ON_THIN_DATA = 4
_INFLATED = 5.0
_CLEARLY_SEEN = 30.0
_MANY_GROUPS = 30
_DIRECTIONS = 24
_FAR_ABOVE_NOISE = 300.0


class When(IntEnum):
    """The datasets that get an attempt, judged by their best point so far."""

    NEVER = 0
    ALWAYS = 1
    WEAK = 2
    """A variance is within reach of zero."""
    SEEN_BY_LARGEST = 3
    """A weak variance stands out in the largest groups."""
    FAINT = 4
    """A variance looks negligible, but the largest groups might see it."""
    DWARFS_RESIDUAL = 5


class Goal(IntEnum):
    FIRST = 0
    """Descend from the guess."""
    RESTART = 1
    """Most restarts lead back to the optimum in hand, so they are first followed only far enough to tell."""
    SIMPLIFY = 2
    """Descend with an effect held at zero, and prefer the result if it is no worse."""
    CHECK_ZEROS = 3
    """Evaluate with the negligible variances at zero."""
    CHECK_RESIDUAL = 4
    """Evaluate with all variances far larger, which is σ near zero."""


class Attempt(NamedTuple):
    """A start, made from the best point so far. In a table, each field has the attempts on a last axis.

    Weak variances that are `reset` become `growth` × (variance + error variance). The `replaced` ones come from
    `fixed`, and the `held` ones are zero. With `by_largest` the coordinates suit the largest groups.
    """

    when: Any
    goal: Any
    reset: AnyArray
    growth: Any
    replaced: AnyArray
    fixed: Spectrum
    held: AnyArray
    by_largest: Any


def reach(information: Information, may_saturate: bool) -> Floats:
    """How far from zero, in deviance, a variance must be not to count as weak."""
    unevenness = np.log(np.maximum(information.imbalance / EVEN, 1.0))
    of_few_groups = _REACH_OF_FEW_GROUPS * _thoroughness(may_saturate) * information.imbalance / information.groups**2
    return of_few_groups + _REACH_OF_IMBALANCE * unevenness**2


def _thoroughness(may_saturate: bool) -> int:
    return _THOROUGHNESS_ON_THIN_DATA if may_saturate else 1


def plan_attempts(
    information: Information, held: Bools, multimodal: bool, may_saturate: bool, is_kinship: bool = False
) -> Attempt:
    """Tabulate the attempts in their order. `held` marks the effects whose variance stays at zero in all of them.

    `multimodal` designs can have local optima. In those that `may_saturate`, the effects can take all the variance.
    With a lone kinship, close and distant relatives can favour opposite ends of its range, and trying both is cheap.
    """
    none, size = np.zeros(len(held), bool), len(held)
    first = Attempt(When.ALWAYS, Goal.FIRST, none, 0.0, none, Spectrum(np.zeros(size), np.eye(size)), held, False)
    attempts = [first]
    if multimodal:
        restart = first._replace(goal=Goal.RESTART)
        attempts += _slope_starts(information, restart)
        attempts += _weak_starts(information, restart, _SCATTERED_STARTS * _thoroughness(may_saturate))
        for ratio in (0.0, _FAR_ABOVE_NOISE) if is_kinship else ():
            fixed = first.fixed._replace(variances=ratio * information.noise[:, 0])
            attempts.append(restart._replace(replaced=~none, fixed=fixed, by_largest=not ratio))
        attempts += _correlation_starts(information, restart)
        # Independent effects on nearly equal columns share their variance along a ridge too flat to follow.
        leak = information.leak[..., 0]
        for effect in np.flatnonzero((leak * leak.T).any(1)):
            attempts.append(first._replace(goal=Goal.SIMPLIFY, held=held | (np.arange(size) == effect)))
    attempts.append(first._replace(when=When.FAINT, goal=Goal.CHECK_ZEROS))
    attempts += [first._replace(when=When.DWARFS_RESIDUAL, goal=Goal.CHECK_RESIDUAL)] * may_saturate
    attempts += [first._replace(when=When.NEVER)] * (bucket(len(attempts), steps=1) - len(attempts))

    def table(entries: Any) -> AnyArray:
        array = np.array(entries)
        return array.transpose(*range(1, array.ndim), 0)

    fields = zip(*attempts, strict=True)
    return Attempt._make(
        Spectrum._make(map(table, zip(*own, strict=True))) if name == "fixed" else table(own)
        for name, own in zip(Attempt._fields, fields, strict=True)
    )


def _from_covariances(information: Information, base: Attempt, covariances: Floats) -> Iterator[Attempt]:
    variances, axes = information.covariance.spectrum(covariances.transpose(1, 2, 0))
    return (base._replace(fixed=Spectrum(variances[:, i], axes[..., i])) for i in range(len(covariances)))


def _slope_starts(information: Information, restart: Attempt) -> Iterator[Attempt]:
    """Make the inflated effects large enough to be seen within groups, and then each alone, large and small.

    Among few groups, a correlated block has further optima in which it has one direction, so those are tried too.
    """
    noise, inflation, groups = information.noise[:, 0], information.inflation[:, 0], information.groups[:, 0]
    if not (inflated := inflation > _INFLATED).any():
        return
    large, restart = _CLEARLY_SEEN * inflation * noise, restart._replace(replaced=inflated)
    for variances in (large, *np.diag(large)[inflated], *np.diag(noise)[inflated]):
        yield restart._replace(fixed=restart.fixed._replace(variances=variances))
    if any(inflated[span.start] and groups[span.start] < _MANY_GROUPS for span in information.covariance.correlated):
        rng = generator(0)
        directions = rng.normal(size=(_DIRECTIONS, len(large), 1)) * rng.lognormal(size=(_DIRECTIONS, 1, 1))
        roots = np.sqrt(large * inflated)[:, None] * directions
        yield from _from_covariances(information, restart, roots @ roots.mT)


def _correlation_starts(information: Information, restart: Attempt) -> Iterator[Attempt]:
    """A variance of zero can be a local optimum at one correlation and not at another, so several are tried.

    Effects with a variance each have further optima, in which some of them vanish and the rest go to an end of ρ.
    """
    noise, rng = information.noise[:, 0], generator(0)
    for block, span in information.covariance.placed:
        if isinstance(block, Correlated):
            rho = np.tile(
                [1.0, block.least_correlation, 0.5, block.least_correlation / 2], 1 if block.homogeneous else 4
            )
            scatter = 1.0 if block.homogeneous else rng.lognormal(0, np.arange(len(rho)) >= 4, (block.size, len(rho)))
            faint = noise[span.start] / np.sqrt(information.groups[span.start] * block.size)
            covariances, replaced = np.tile(np.diag(noise), (len(rho), 1, 1)), np.zeros(len(noise), bool)
            covariances[:, span, span], replaced[span] = block.matrix(np.sqrt(faint[None]) * scatter, rho).T, True
            yield from _from_covariances(information, restart._replace(when=When.WEAK, replaced=replaced), covariances)


def _weak_starts(information: Information, restart: Attempt, scattered: int) -> Iterator[Attempt]:
    """The weak variances are made large, and then small on the scale of the largest groups. A correlated block with
    few groups can point in quite another direction, so it also starts from scattered covariances.
    """
    groups, size = information.groups[:, 0], len(information.groups)
    every, restart = np.ones(size, bool), restart._replace(when=When.WEAK)
    yield restart._replace(reset=every, growth=4.0)
    if any(groups[s.start] <= _THIN_GROUPS_PER_EFFECT * (s.stop - s.start) for s in information.covariance.correlated):
        rng = generator(0)
        scatter = rng.normal(size=(scattered, size, size)) * rng.lognormal(0, 1.5, (scattered, 1, size))
        roots = np.sqrt(information.noise) * scatter
        yield from _from_covariances(information, restart._replace(replaced=every), roots @ roots.mT)
    small = restart._replace(when=When.WEAK if groups.min() <= _FEW_GROUPS else When.SEEN_BY_LARGEST, by_largest=True)
    yield small._replace(reset=every)
    # With several uneven groupings, each may be the one that the largest groups would do without.
    for effect in np.flatnonzero(information.imbalance > _UNEVEN) if size > 1 else ():
        yield small._replace(reset=np.arange(size) == effect)
