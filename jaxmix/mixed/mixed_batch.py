"""What the batch fits of linear and generalized mixed models share."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxmix.mixed.engine import Datasets
from jaxmix.numerics.arrays import Floats
from jaxmix.results.batch import BatchFit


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
