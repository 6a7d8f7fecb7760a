"""Refits to resampled rows: the bootstrap and the jackknife."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmix.mediation.equations.effects import Scenarios
from jaxmix.mediation.equations.estimate import Status
from jaxmix.mediation.equations.likelihood import Parameters, Sample
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods import kernels
from jaxmix.numerics.arrays import Floats, Ints, pad
from jaxmix.numerics.batching import chunk_size, map_chunks
from jaxmix.numerics.random import Seed, draw_replicates, generator

_MOST_JACKKNIFE = 1024
_MOST_PRODUCTS = 1 << 24

Weigher = Callable[[int, int], Floats]
"""Gives the row weights, of shape (count, rows), of `count` resamples from number `first` on."""


class Refits(NamedTuple):
    """The parameters and effects of the resamples that could be fitted, and the `Status` of all."""

    parameters: Parameters
    effects: Floats
    status: Ints


def bootstrap_weights(rows: int, seed: Seed) -> Weigher:
    """How often each row is drawn."""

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
    system: System, columns: Floats, sample: Sample, whole: Floats, scenarios: Scenarios, weigh: Weigher, total: int
) -> Refits:
    """Fit `total` reweightings of the rows of `columns`, starting from the `whole` sample's coefficients."""
    width, rows = columns.shape
    size = chunk_size(total, 8 * (3 * rows + 4 * width**2))
    # Where they fit in memory, the rows' products give all cross-product matrices in one multiplication.
    products = (columns[:, None] * columns).reshape(-1, rows).T if rows * width**2 <= _MOST_PRODUCTS else None

    def work(chunk: slice) -> tuple[Parameters, Floats, Ints]:
        weights = weigh(chunk.start, size)
        if products is None:
            grams = np.stack([(columns * own) @ columns.T for own in weights])
        else:
            grams = (weights @ products).reshape(size, width, width)
        padded = pad(weights, size, sample.columns.shape[1]) if system.binary else None
        return kernels.refit(system, grams, padded, sample.columns, whole, scenarios)

    parameters, effects, status = map_chunks(work, total, size)
    good = status == Status.CONVERGED
    kept = Parameters._make([*(values[good] for values in parameters[:3]), np.zeros((good.sum(), 0, 0))])
    return Refits(kept, effects[good], status)
