"""Many datasets of one design, as a model's compiled code reads them: a tile of lanes at a time."""

__lazy_modules__ = ["jax"]

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.batching import take_chunk


class Tile(NamedTuple):
    """Each array has shape (rows, lanes). `covariates` are encoded as in `formula.varying`.

    Several responses lie along a further first axis, with the outcome last.
    """

    responses: AnyArray
    covariates: Mapping[str, AnyArray]
    observed: AnyArray


class Tiled(Protocol):
    def tile(self, first: AnyArray, lanes: int) -> Tile: ...


class Source(Tiled, Protocol):
    """Yields datasets: ones that it holds, or ones that it draws when they are asked for."""

    @property
    def count(self) -> Any: ...

    @property
    def varied(self) -> frozenset[str]:
        """The columns that differ between the datasets."""

    @property
    def lacks_rows(self) -> bool: ...

    @property
    def bytes_held(self) -> int:
        """The bytes that it holds for each dataset."""

    def take(self, which: slice) -> Self: ...

    def on_device(self, size: int) -> Tiled:
        """The same as a tree of arrays, for a kernel that is compiled for `size` datasets."""


class Sampler(Protocol):
    """A model with its parameters, as a tree of arrays."""

    def draw(self, key: AnyArray, first: AnyArray, lanes: int, covariates: Mapping[str, AnyArray]) -> AnyArray:
        """The responses of `lanes` replicates from `first` on, (rows, lanes). See `numerics.streams` for the key."""


class Datasets(NamedTuple):
    """Responses of shape (datasets, rows), with the covariates and the rows present where those differ too.

    As a `Source`, its covariates must be encoded.
    """

    responses: AnyArray
    covariates: Mapping[str, AnyArray] = {}
    observed: AnyArray = None

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.responses)

    @property
    def varied(self) -> frozenset[str]:
        return frozenset(self.covariates)

    @property
    def lacks_rows(self) -> bool:
        return self.observed is not None

    @property
    def bytes_held(self) -> int:
        return int(8 * self.responses.shape[1] * (1 + len(self.covariates)))

    def take(self, which: Any) -> Self:
        is_whole = isinstance(which, slice) and which.indices(self.count) == (0, self.count, 1)
        return self if is_whole else jax.tree.map(lambda array: array[which], self)

    def on_device(self, size: int) -> Self:
        return jax.tree.map(lambda array: array if len(array) == size else take_chunk(array, slice(None), size), self)

    def tile(self, first: AnyArray, lanes: int) -> Tile:
        if namespace(first) is not np:
            return Tile(*jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, first, lanes).T, self))
        if self.covariates or self.lacks_rows:
            return Tile(*jax.tree.map(lambda array: np.asarray(array[first : first + lanes]).T, self))
        return Tile(np.asarray(self.responses[first : first + lanes]).T, {}, None)

    @classmethod
    def read_from(cls, source: Source) -> Self:
        """A source's datasets as NumPy arrays."""
        return cls(*jax.tree.map(np.transpose, source.tile(0, source.count)))
