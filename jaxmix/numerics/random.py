"""Random streams in which a replicate depends only on the seed and its own number."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError

Seed = int | Sequence[int]

STREAM = "counter-1"
"""The name that a study stores with its replicates. It must change whenever a seed gives other datasets."""

_VALUES_PER_BLOCK = 1 << 15
_MOST_PER_BLOCK = 64


def seed_sequence(seed: Seed, *stream: int) -> np.random.SeedSequence:
    """Check a seed. Each further number picks an independent stream of it."""
    parts = list(seed) if isinstance(seed, Sequence) else [seed]
    if not parts or not all(isinstance(part, int | np.integer) and part >= 0 for part in parts):
        raise ModelError(f"The seed must be a whole number, zero or more, not {seed!r}.")
    return np.random.SeedSequence(parts[0], spawn_key=(*parts[1:], *stream))


def generator(seed: Seed, *stream: int) -> np.random.Generator:
    """Return NumPy's generator for a stream of a seed."""
    return np.random.Generator(np.random.SFC64(seed_sequence(seed, *stream)))


def draw_replicates(
    draw: Callable[[np.random.Generator, int], NDArray[Any]], n: int, seed: Seed, start: int, size: int
) -> NDArray[Any]:
    """Return replicates `start` to `start + n - 1` of a seed, the same however they are split among calls.

    `draw(rng, count)` gives `count` replicates along its first axis, each of about `size` values. Seeding a
    generator costs as much as thousands of draws, so one generator serves a fixed block of replicates.
    """
    whole_number("The number of datasets", n, 1)
    block = min(_MOST_PER_BLOCK, max(1, _VALUES_PER_BLOCK // max(size, 1)))
    replicates = None
    for index in range(start // block, (start + n - 1) // block + 1):
        values = draw(generator(seed, index), block)
        if replicates is None:
            replicates = np.empty((n, *values.shape[1:]), values.dtype)
        first, last = max(start, index * block), min(start + n, (index + 1) * block)
        replicates[first - start : last - start] = values[first - index * block : last - index * block]
    assert replicates is not None
    return replicates
