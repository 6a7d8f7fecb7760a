"""Running a function of one dataset over a batch: compiled and in chunks, or for a single one in NumPy."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints, namespace, pad
from jaxmix.numerics.batching import chunk_size, map_chunks, map_lanes
from jaxmix.numerics.compilation import compiled
from jaxmix.screening.selection.responses import Response, standardize

LANES = 64


class Dataset(NamedTuple):
    """What a stage is given of one dataset: its response, the runs that it has, and the columns of its terms."""

    y: AnyArray
    observed: AnyArray | None
    all_columns: AnyArray

    @property
    def response(self) -> Response:
        return standardize(self.y, self.observed)

    def columns(self, which: Any = slice(None)) -> AnyArray:
        """The columns of some terms, with zeros in the runs that were not observed."""
        columns = self.all_columns[which]
        return columns if self.observed is None else namespace(self.y).where(self.observed, columns, 0.0)


class Datasets(NamedTuple):
    """`y` and `observed` are (datasets, runs). `columns` is (terms, runs), with a first axis if it varies.

    `whole` is the size of the batch that these are part of. Chunks follow it, so that the parts share compiled code.
    """

    y: Floats
    observed: Bools | None
    columns: Floats
    whole: int

    def take(self, rows: Ints) -> "Datasets":
        """Some of the datasets, given in their order."""
        if len(rows) == len(self.y):
            return self
        observed = None if self.observed is None else self.observed[rows]
        return Datasets(
            self.y[rows], observed, self.columns[rows] if self.columns.ndim == 3 else self.columns, self.whole
        )

    def run(
        self,
        stage: Callable[..., Any],
        shared: dict[str, Any],
        each: dict[str, Any],
        floats: int,
        *,
        lanes: int = LANES,
        needs_jax: bool = False,
        most_on_host: int = 0,
        **static: Any,
    ) -> Any:
        """Call `stage(dataset, **shared, **each, **static)` for every dataset, which takes `floats` of memory.

        A single fit spares the compiler, unless the stage `needs_jax`, and so do up to `most_on_host` datasets of a
        batch. The last chunk is filled with zeros.
        """
        shared, each = dict(shared), {"y": self.y, "observed": self.observed, **each}
        (each if self.columns.ndim == 3 else shared)["all_columns"] = self.columns
        if (self.whole == 1 and not needs_jax) or len(self.y) <= most_on_host:
            found = [_call(stage, static, shared, jax.tree.map(itemgetter(row), each)) for row in range(len(self.y))]
            return jax.tree.map(lambda *leaves: np.array(leaves), *found)
        size = chunk_size(self.whole, 8 * (floats + (self.columns[0].size if self.columns.ndim == 3 else 0)))

        def work(rows: slice) -> Any:
            chunk = jax.tree.map(lambda array: pad(array[rows], size), each)
            return _kernel(stage, lanes, tuple(static.items()), shared, chunk)

        return map_chunks(work, len(self.y), size)


class Chosen(NamedTuple):
    """`selected` is (datasets, terms). For a single fit, `order` holds the steps of forward selection or the terms
    that were named, and `stages` what the two-stage method has to report."""

    selected: Bools
    exhaustive: Bools
    order: Ints | None = None
    stages: Any = None


def _call(stage: Callable[..., Any], static: dict[str, Any], shared: dict[str, Any], one: dict[str, Any]) -> Any:
    arguments = {**shared, **one, **static}
    return stage(Dataset(*(arguments.pop(name) for name in Dataset._fields)), **arguments)


def _over_datasets(stage: Callable[..., Any], lanes: int, static: Any, shared: Any, batch: Any) -> Any:
    return map_lanes(lambda one: _call(stage, dict(static), shared, one), batch, lanes)


_kernel = compiled(_over_datasets, static=["stage", "lanes", "static"], many_small=True)
