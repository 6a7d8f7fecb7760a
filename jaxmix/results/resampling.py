"""Drawing the datasets of a parametric bootstrap."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from jaxmix.arguments import whole_number
from jaxmix.numerics.random import Seed
from jaxmix.progress import in_steps
from jaxmix.results.fit import Fit

_VALUES_AT_ONCE = 1 << 23


def simulate_in_chunks(fit: Fit, n: int, seed: Seed) -> Iterator[NDArray[Any]]:
    """Yield the `n` datasets of `fit.simulate(n, seed)` a chunk at a time, so that memory stays flat."""
    whole_number("The number of simulated datasets", n, 1)
    params, step = fit.params, max(1, _VALUES_AT_ONCE // fit.nobs)
    for own in in_steps(n, step, "refits"):
        yield fit.model.simulate(params, own.stop - own.start, seed, start=own.start)
