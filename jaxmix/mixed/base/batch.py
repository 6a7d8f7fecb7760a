"""What the batch fits of linear and generalized mixed models share."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxmix.mixed.linear.engine import Datasets
from jaxmix.mixed.solvers.planning import MOST_BYTES
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.batching import map_lane_chunks
from jaxmix.results.batch import BatchFit

T = TypeVar("T")

_BYTES_PER_CHUNK = 1e9


def map_datasets(work: Callable[[slice], T], count: int, lanes: int, memory: float, most_calls: int) -> T:
    """`map_lane_chunks` for fits that each need `memory` bytes: large ones get short chunks and fewer threads."""
    each_call = max(lanes * memory, 1.0)
    room = threading.Semaphore(max(1, int(MOST_BYTES / each_call)))

    def work_in_turn(own: slice) -> T:
        with room:
            return work(own)

    return map_lane_chunks(work_in_turn, count, lanes, min(most_calls, max(1, int(_BYTES_PER_CHUNK / each_call))))


class MixedBatch(BatchFit):
    """`estimates` is the engine's result for all the datasets."""

    def __init__(
        self,
        model: Any,
        datasets: Datasets,
        estimates: Any,
        parameters: Mapping[str, Floats],
        df: Callable[[], Floats] | None = None,
    ) -> None:
        self.model, self.estimates = model, estimates
        super().__init__(
            model.names,
            estimates.coef,
            estimates.se,
            loglik=estimates.loglik,
            npar=model.npar,
            nobs=model.nobs if datasets.observed is None else datasets.observed.sum(1),
            converged=estimates.converged,
            singular=estimates.singular,
            parameters=parameters,
            df=df,
        )
