"""Percentile intervals from a parametric bootstrap, in which an estimate may be infinite."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmix.errors import ConvergenceWarning, warn
from jaxmix.inference.estimands import Estimands, Function, Targets
from jaxmix.inference.intervals import interval_table
from jaxmix.numerics.arrays import Bools, Floats

_FAILURES_THAT_MATTER = 0.01
_FAR, _FARTHER = 1e3, 1e6

Directions = Mapping[str, Floats]
"""Directions in which a likelihood keeps rising, as arrays of equal length for the parameters that move."""


class Refits(NamedTuple):
    """The estimates from some datasets. `divergent` has an entry for each whose likelihood has no finite maximum."""

    estimands: Estimands
    converged: Bools
    divergent: Sequence[Directions] = ()


def bootstrap_intervals(estimates: Estimands, targets: Targets, refits: Iterable[Refits], level: float) -> pd.DataFrame:
    """A divergent refit counts as the limit of each target that it moves, and is left out of the others."""
    draws: dict[str, list[Floats]] = {label: [] for label in targets}
    n = converged = divergent = 0
    for chunk in refits:
        n, converged = n + len(chunk.converged), converged + int(chunk.converged.sum())
        divergent += len(chunk.divergent)
        for label, target in targets.items():
            draws[label].append(np.tile(chunk.estimands.compute(target)[chunk.converged], (2, 1)))
            draws[label].extend(_limits(estimates, target, directions) for directions in chunk.divergent)
    failed, ends = n - converged - divergent, []
    notes = [f"Percentiles of {n:,} parametric bootstrap refits, of which {failed:,} failed."]
    if divergent:
        notes.append(
            f"In {divergent:,} refits the data are separated, and the estimates that diverge count as infinite."
        )
    if failed > _FAILURES_THAT_MATTER * n and targets:
        warn(f"{failed:,} of {n:,} bootstrap refits failed, so the intervals may be too narrow.", ConvergenceWarning)
    for label, parts in draws.items():
        values = np.hstack(parts)
        least, greatest = values[:, ~np.isnan(values[0])]
        if missing := values.shape[1] - len(least):
            notes.append(f"'{label}' has no estimate in {missing:,} refits, which it leaves out.")
        ends.append([lower_percentile(least, (1 - level) / 2), -lower_percentile(-greatest, (1 - level) / 2)])
    return interval_table(estimates, targets, np.array(ends) + 0.0, notes)


def lower_percentile(values: Floats, probability: float) -> float:
    """Interpolate between two order statistics, or where one is infinite, take the lower."""
    if not len(values):
        return np.nan
    place, ordered = probability * (len(values) - 1), np.sort(values)
    below, above = ordered[int(place)], ordered[int(np.ceil(place))]
    return below + place % 1 * (above - below) if np.isfinite([below, above]).all() else below


def _limits(estimates: Estimands, target: str | Function, directions: Directions) -> Floats:
    """The least and the greatest limit of a target along the directions, (2, 1), or NaN if none moves it."""
    central = estimates.compute(target)
    far, farther = (
        estimates.replaced({name: estimates[name] + length * step for name, step in directions.items()}).compute(target)
        for length in (_FAR, _FARTHER)
    )
    with np.errstate(invalid="ignore"):
        moves = np.abs(farther - central) > 1e-6 * np.abs(central)
        grows = np.abs(farther - central) > 1.5 * np.abs(far - central)
        limits = np.where(grows, np.inf * (farther - central), farther)[moves]
    return np.array([[limits.min()], [limits.max()]]) if len(limits) else np.full((2, 1), np.nan)
