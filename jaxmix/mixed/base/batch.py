"""What the batch fits of linear and generalized mixed models share."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxmix.data.conditioning import is_estimable
from jaxmix.mixed.design.lost_rows import RecodedDesign
from jaxmix.mixed.solvers.planning import MOST_BYTES
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.batching import map_chunks, most_per_chunk, power_of_four, threads_at_hand
from jaxmix.results.datasets import Source
from jaxmix.results.regression_batch import RegressionBatch

_BYTES_PER_CHUNK = 1e9
_TILES_PER_CHUNK = 32


class Chunks:
    """Cuts a source's datasets into chunks, for fits of `lanes` at a time that each need about `memory` bytes.

    `device_size` is the count that the stages are compiled for, or None where they run in NumPy. With `tiles`, a
    chunk has at most so many times `lanes`, and that count is the same for a source of any length.
    """

    def __init__(self, source: Source, lanes: int, memory: float, on_device: bool, tiles: int = 0) -> None:
        self._count, each = source.count, max(memory, 1.0)
        fitting = min(_BYTES_PER_CHUNK / each, (tiles or _TILES_PER_CHUNK) * lanes)
        most = 1 << int(max(min(fitting, most_per_chunk(source.bytes_held * on_device)), lanes)).bit_length() - 1
        self._size = min(lanes * -(-source.count // (lanes * threads_at_hand())), most)
        padded = most if tiles else min(max(power_of_four(self._size), lanes), most)
        self.device_size = padded if on_device else None
        self._room = max(1, int(MOST_BYTES / (each * self._size)))

    def __len__(self) -> int:
        return -(-self._count // self._size)

    def map[T](self, work: Callable[[slice], T]) -> T:
        """Join what `work` gives for each chunk, a tree of arrays with the datasets last. Large fits take turns."""
        room = threading.Semaphore(self._room)

        def work_in_turn(own: slice) -> T:
            with room:
                return jax.tree.map(np.transpose, work(own))

        return jax.tree.map(np.transpose, map_chunks(work_in_turn, self._count, self._size))


class MixedBatch(RegressionBatch):
    """`found` is the estimator's result for all the datasets, which it has on the last axis."""

    source: Source

    def __init__(
        self,
        model: Any,
        found: Any,
        nobs: ArrayLike,
        parameters: Mapping[str, Floats],
        on_device: bool = False,
    ) -> None:
        self.model, self._to_coef = model, model.design.to_coef
        super().__init__(
            model.names,
            found.coef.T,
            found.se.T,
            loglik=found.loglik,
            npar=model.npar,
            nobs=nobs,
            converged=found.converged,
            singular=found.singular,
            parameters=parameters,
            failure=found.failure,
            on_device=on_device,
        )

    def _translated(self, rows: Floats, which: Ints, refit: Self) -> Floats:
        design = refit.model.design
        if design is self.model.design or not isinstance(design, RecodedDesign):
            return rows
        conditioned, seen = rows @ self.model.design.to_coef, np.linalg.qr(design.recoding)[0]
        estimable = is_estimable(conditioned, np.eye(len(seen)) - seen @ seen.T).all()
        return (conditioned if estimable else conditioned[:0]) @ design.recoding
