"""Refits to resampled rows, clusters or groups: the bootstrap and the jackknife."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmix.mediation.design.samples import Units, reweighting
from jaxmix.mediation.equations.effects import Scenarios
from jaxmix.mediation.equations.records import Estimate, Parameters, Sample, Status
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods import kernels
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.batching import chunk_size, map_chunks
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.numerics.random import Seed, draw_replicates, generator

_MOST_JACKKNIFE = 1024

Weigher = Callable[[int, int], Floats]
"""Gives the units' weights, of shape (count, units), in `count` resamples from number `first` on."""


class Refits(NamedTuple):
    """The parameters, effects and variables' `sd` of the resamples that could be fitted, and the `Status` of all."""

    parameters: Parameters
    effects: Floats
    sd: Floats
    status: Ints


def bootstrap_weights(rows: int, seed: Seed) -> Weigher:
    """How often each row, or each other unit, is drawn."""

    def counts(rng: np.random.Generator, count: int) -> Floats:
        drawn = rng.integers(rows, size=(count, rows), dtype=np.int32) + rows * np.arange(count)[:, None]
        return np.bincount(drawn.ravel(), minlength=count * rows).reshape(count, rows).astype(float)

    return lambda first, count: draw_replicates(counts, count, seed, first, rows)


def jackknife_weights(rows: int, seed: Seed) -> tuple[Weigher, int]:
    """Leave out each row in turn, or in a large sample each of some random groups; also give their number."""
    count = min(rows, _MOST_JACKKNIFE)
    group = generator(seed, 0, 0).permutation(rows) % count
    return lambda first, size: 1.0 * (group != np.arange(first, first + size)[:, None]), count


def refit(
    system: System, units: Units, sample: Sample, whole: Estimate, scenarios: Scenarios, weigh: Weigher, total: int
) -> Refits:
    """Fit `total` reweightings of the units, starting from the `whole` sample's estimates."""
    (width, rows), patterns = units.columns.shape, sample.pooled.shape[-1] if system.pooled else 1
    size = chunk_size(total, 8 * (3 * rows + (3 + patterns) * width**2))
    reweight, shared = reweighting(system, sample, units)

    def work(chunk: slice) -> tuple[Any, ...]:
        return kernels.refit(system, reweight(weigh(chunk.start, size)), shared, whole, scenarios)

    with single_threaded_blas():
        parameters, effects, status, sd = map_chunks(work, total, size, "resamples")
    good = status == Status.CONVERGED
    return Refits(parameters.at(good), effects[good], sd[good], status)
