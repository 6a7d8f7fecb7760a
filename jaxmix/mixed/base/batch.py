"""What the batch fits of linear and generalized mixed models share."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.conditioning import is_estimable
from jaxmix.mixed.base.variances import share_names
from jaxmix.mixed.design.columns import RowValues
from jaxmix.mixed.design.lost_rows import RecodedDesign
from jaxmix.mixed.solvers.planning import MOST_BYTES
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.batching import map_chunks, most_per_chunk, power_of_four, threads_at_hand
from jaxmix.results.datasets import Datasets, Source
from jaxmix.results.regression_batch import RegressionBatch

_BYTES_PER_CHUNK = 1e9
_TILES_PER_CHUNK = 32
_VALUES_AT_ONCE = 1 << 21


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
    _weighs_rows = True
    """Whether the weights are those of least squares."""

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

    def _by_rows(self, some: slice, compute: Callable[[slice, RowValues, Floats, Floats], Floats]) -> Floats:
        """Join what `compute` makes of a few datasets at a time: their columns, their responses, and 1 or 0 for
        whether they have each row."""
        model, parts = self.model, []
        step = max(1, _VALUES_AT_ONCE // (model.nobs * (len(self.names) + 1)))
        for own in (slice(first, min(first + step, some.stop)) for first in range(some.start, some.stop, step)):
            datasets = model.without_empty_rows(Datasets.read_from(self.source.take(own)))
            tile = datasets.tile(0, datasets.count)
            with np.errstate(all="ignore"):
                rows = model.columns(datasets.varied).at(tile.covariates)
                present = (rows.weights != 0) & np.isfinite(tile.responses) & (tile.observed is None or tile.observed)
                x, *values = (np.nan_to_num(part) for part in (rows.x, *rows.values))
                parts.append(compute(own, rows._replace(x=x, values=values), tile.responses, 1.0 * present))
        return np.concatenate(parts, axis=-1)

    def _gram(self, some: slice) -> Floats:
        def compute(_: slice, rows: RowValues, __: Floats, present: Floats) -> Floats:
            weighted = (rows.x * present * (rows.weights if self._weighs_rows else 1.0)).T
            return (weighted.mT @ rows.x.T).T

        return self._by_rows(some, compute)

    def variance_shares(self) -> pd.DataFrame:
        """The shares of the fixed part, of each grouping factor and of the residual in each dataset's variance."""
        variances = self._variances()
        return pd.DataFrame((variances / variances.sum(0)).T, self.labels, share_names(self.model.design))

    def _variances(self) -> Floats:
        design = self.model.design

        def compute(own: slice, rows: RowValues, responses: Floats, present: Floats) -> Floats:
            count, (root, residual) = present.sum(0), self._components(own, rows, responses, present)
            fixed = (rows.x * (design.basis.r @ self.coef[own].T)[:, None]).sum(0)
            fixed = (present * (fixed - (present * fixed).sum(0) / count) ** 2).sum(0) / (count - 1)
            loadings = (
                np.einsum("il,irl->rl", column, values)
                for span, values in zip(design.spans, rows.values, strict=True)
                for column in root[span, span].swapaxes(0, 1)
            )
            each = np.reshape([(present * own**2).sum(0) / count for own in loadings], (len(root), len(count)))
            return np.array([fixed, *(each[span].sum(0) for span in design.spans), residual])

        own = partial(self._by_rows, slice(0, len(self)), compute)
        return self._gathered((len(design.groupings) + 2,), own, lambda _, refit: refit._variances())

    def _components(self, own: slice, rows: RowValues, responses: Floats, present: Floats) -> tuple[Floats, Floats]:
        """A square root of some datasets' conditioned covariances, and the mean variance of their residuals."""
        raise NotImplementedError
