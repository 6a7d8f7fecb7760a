"""The result of fitting a generalized mixed model to many datasets."""

from typing import Any

from jaxmix.mixed.base.batch import MixedBatch, map_datasets
from jaxmix.mixed.generalized.preparation import Flaw
from jaxmix.results.datasets import Datasets

_CALLS_PER_CHUNK = 8


class GLMMBatch(MixedBatch):
    """Fits the datasets. `nagq` has each one's nodes per effect, and `separated` marks those with no finite maximum."""

    def __init__(self, model: Any, datasets: Datasets) -> None:
        engine, count = model.batch_engine, len(datasets.responses)
        sizes = count, engine.lanes, engine.tiling.memory, _CALLS_PER_CHUNK
        found = map_datasets(lambda own: engine.fit(datasets.take(own))[0], *sizes)
        self.nagq, self.separated = found.nodes, found.flaws >= Flaw.SEPARATED
        parameters = model.named_parameters(found.factor, found.dispersion)
        if model.family.dispersion:
            self.theta = parameters["theta"]
        nobs = model.nobs if datasets.observed is None else datasets.observed.sum(1)
        super().__init__(model, found._replace(coef=found.coef.T, se=found.se.T), nobs, parameters)
