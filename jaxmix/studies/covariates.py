"""Columns that every replicate draws afresh, in NumPy or in compiled code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from jaxmix.data.columns import combine, factor
from jaxmix.data.frames import select
from jaxmix.errors import DataError, ModelError
from jaxmix.numerics import streams
from jaxmix.numerics.arrays import AnyArray, Ints, namespace
from jaxmix.numerics.packing import static, tree_of_arrays
from jaxmix.numerics.random import Seed, draw_replicates, generator
from jaxmix.studies import keys

_LARGEST_POISSON_MEAN = 1e10


class _Normal(NamedTuple):
    mean: Any
    sd: Any

    def draw(self, key: AnyArray, first: AnyArray, size: int, lanes: int) -> AnyArray:
        return self.mean + self.sd * streams.normal(key, first, size, lanes)


class _Lognormal(NamedTuple):
    logarithm: _Normal

    def draw(self, key: AnyArray, first: AnyArray, size: int, lanes: int) -> AnyArray:
        return namespace(key).exp(self.logarithm.draw(key, first, size, lanes))


class _Uniform(NamedTuple):
    low: Any
    high: Any

    def draw(self, key: AnyArray, first: AnyArray, size: int, lanes: int) -> AnyArray:
        return self.low + (self.high - self.low) * streams.uniform(key, first, size, lanes)


class _Discrete(NamedTuple):
    """`cumulative` is the distribution function at each of `values` but the last."""

    values: AnyArray
    cumulative: AnyArray

    def draw(self, key: AnyArray, first: AnyArray, size: int, lanes: int) -> AnyArray:
        return self.values[namespace(key).searchsorted(self.cumulative, streams.uniform(key, first, size, lanes))]


class _Shuffled(NamedTuple):
    """Deals the values out equally often, in a random order."""

    values: AnyArray

    def draw(self, key: AnyArray, first: AnyArray, size: int, lanes: int) -> AnyArray:
        order = namespace(key).argsort(streams.uniform(key, first, size, lanes), axis=0, stable=True)
        return self.values[order % len(self.values)]


def _normal(mean: float = 0.0, sd: float = 1.0) -> _Normal:
    return _Normal(keys.number(mean, "mean"), keys.number(sd, "sd", 0))


def _lognormal(log_mean: float = 0.0, log_sd: float = 1.0) -> _Lognormal:
    return _Lognormal(_Normal(keys.number(log_mean, "log_mean"), keys.number(log_sd, "log_sd", 0)))


def _uniform(low: float = 0.0, high: float = 1.0) -> _Uniform:
    return _Uniform(keys.number(low, "low"), keys.number(high, "high", low))


def _bernoulli(p: float = 0.5) -> _Discrete:
    return _Discrete(np.array([1.0, 0.0]), np.array([keys.probability(p, "p")]))


def _poisson(mean: float) -> _Discrete:
    reach = 8 * keys.number(mean, "mean", 0, _LARGEST_POISSON_MEAN) ** 0.5 + 12
    counts = np.arange(max(int(mean - reach), 0), int(mean + reach), dtype=float)
    return _Discrete(counts, special.pdtr(counts[:-1], mean))


def _choice(values: list[Any], p: list[float] | None = None) -> _Discrete:
    numbers = _coded(values)[0]
    shares = np.full(len(numbers), 1 / len(numbers)) if p is None else [keys.number(v, "p", 0) for v in keys.as_list(p)]
    if len(shares) != len(numbers) or abs(sum(shares) - 1) > 1e-8:
        raise ModelError(f"p must have a probability for each of the {len(numbers)} values, and they must sum to 1.")
    return _Discrete(numbers, np.cumsum(shares[:-1]))


def _shuffle(values: list[Any]) -> _Shuffled:
    return _Shuffled(_coded(values)[0])


def _coded(values: Any) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Numbers as they are, and labels as codes with their levels."""
    entries = keys.as_list(values)
    if len(entries) < 2:
        raise ModelError(f"values must list two or more values, not {values!r}.")
    if all(map(keys.is_number, entries)):
        return np.array(entries, float), None
    return pd.factorize(np.array(list(map(str, entries)), object))


DISTRIBUTIONS: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "lognormal": _lognormal,
    "uniform": _uniform,
    "bernoulli": _bernoulli,
    "poisson": _poisson,
    "choice": _choice,
    "shuffle": _shuffle,
}


def units_of(design: pd.DataFrame, names: Any, key: str) -> Ints:
    """Code the rows by the combinations of the named columns."""
    names = keys.texts(names, key)
    with keys.at_key(key):
        return combine([factor(column).codes for column in select(design, names).values()])


@tree_of_arrays
class ColumnSampler:
    """One draw from a `distribution` for each of `units`. `unit` is each row's."""

    distribution: Any
    unit: AnyArray
    units: int = static()

    def draw(self, key: AnyArray, first: AnyArray, lanes: int) -> AnyArray:
        return self.distribution.draw(key, first, self.units, lanes)[self.unit]


class Covariate:
    """One value for each row, or for each level of `per`.

    `sampler` is None where the user's own function draws them. If they are labels, it gives their codes in `levels`.
    """

    def __init__(self, name: str, options: Any, design: pd.DataFrame) -> None:
        self._key = f"covariates.{name}"
        stated = {"distribution": options} if isinstance(options, str) or callable(options) else options
        self._options = options = keys.table(stated, self._key, ["distribution"])
        per, self._function = options.pop("per", None), options.pop("distribution")
        self._unit = np.arange(len(design)) if per is None else units_of(design, per, f"{self._key}.per")
        self._units, self.sampler = int(self._unit.max()) + 1, None
        if not callable(self._function):
            make = DISTRIBUTIONS[keys.choice(self._function, f"{self._key}.distribution", DISTRIBUTIONS)]
            arguments = keys.arguments(make, options, self._key)
            with keys.at_key(self._key):
                self.sampler = ColumnSampler(make(**arguments), self._unit.astype(np.uint32), self._units)
        self.levels = _coded(options["values"])[1] if self.sampler and "values" in options else None

    def draw(self, count: int, seed: Seed, start: int) -> NDArray[Any]:
        """Return the column of `count` replicates, of shape (count, rows)."""
        if self.sampler is not None:
            values = self.sampler.draw(streams.stream_key(seed), start, count).T
            return values if self.levels is None else self.levels[values]

        def block(rng: np.random.Generator, size: int) -> NDArray[Any]:
            values = np.asarray(self._function(rng, shape := (size, self._units), **self._options))
            if values.shape != shape:
                raise DataError(f"The function must return the shape it is given, {shape}, not {values.shape}.")
            return values

        with keys.at_key(self._key):
            return draw_replicates(block, count, seed, start, self._units)[:, self._unit]

    def example(self, stream: int) -> Any:
        """A draw that stands in the design, from which a model learns the column's type and levels."""
        if self.levels is None:
            return max(self.draw(32, [0, stream], 0), key=lambda column: len(pd.unique(column)))
        dealt = generator(0, stream).permutation(np.resize(self.levels, self._units))
        return pd.Categorical(dealt[self._unit], self.levels)
