"""The result of fitting a linear mixed model to many datasets."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from jaxmix.errors import DataError
from jaxmix.mixed.base.batch import MixedBatch, map_datasets
from jaxmix.mixed.covariance.parameters import named_components
from jaxmix.mixed.linear.curvature import coefficient_df
from jaxmix.mixed.linear.engine import Datasets, Engine, Estimates, Prepared
from jaxmix.numerics.arrays import Floats

if TYPE_CHECKING:
    from jaxmix.mixed.linear.model import LMM

T = TypeVar("T")

_CALLS_PER_CHUNK = 16


class LMMBatch(MixedBatch):
    """Fits the datasets. It refers to them, without a copy, for what is computed only on request."""

    def __init__(self, model: "LMM", datasets: Datasets) -> None:
        self.model, self._datasets = model, datasets

        def fit(engine: Engine, prepared: Prepared, _: slice) -> tuple[Estimates, Floats]:
            return engine.fit(prepared)[0], _fingerprint(prepared)

        estimates, self._fingerprints = self._map(fit)
        self.sigma = estimates.sigma
        components = named_components(model.design, estimates.factor * estimates.sigma[:, None, None])
        super().__init__(model, datasets, estimates, {**components, "sigma": self.sigma}, self._satterthwaite)

    def _satterthwaite(self) -> Floats:
        def compute(engine: Engine, prepared: Prepared, found: Estimates, _: Datasets) -> Floats:
            df = coefficient_df(engine, prepared, np.nan_to_num(found.factor), (found.se / found.sigma[:, None]) ** 2)
            return np.where(found.converged[:, None], df, np.nan)

        return self.revisit(compute)

    @cached_property
    def caic(self) -> Floats:
        """The conditional AIC of each dataset."""
        from jaxmix.mixed.linear.inference.conditional_aic import conditional_parts

        cond_loglik, df, _ = self.revisit(partial(conditional_parts, self.model.nesting)).T
        return 2 * (df - cond_loglik)

    def criterion(self, name: str) -> Floats:
        """An information criterion by name: AIC, AICc, BIC, GIC or cAIC."""
        return self.caic if name == "cAIC" else super().criterion(name)

    def _map(self, work: Callable[[Engine, Prepared, slice], T]) -> T:
        datasets, count = self._datasets, len(self._datasets.responses)
        varies = datasets.covariates or datasets.observed is not None
        engine = self.model.varying_engine if varies else self.model.batch_engine
        sizes = count, engine.lanes, engine.memory, _CALLS_PER_CHUNK
        return map_datasets(lambda own: work(engine, engine.prepare(datasets.take(own)), own), *sizes)

    def revisit(self, compute: Callable[[Engine, Prepared, Estimates, Datasets], T]) -> T:
        """Compute more from each chunk of the datasets and its estimates, and join the arrays of the results."""

        def work(engine: Engine, prepared: Prepared, which: slice) -> T:
            if not np.allclose(_fingerprint(prepared), self._fingerprints[which], rtol=1e-7, atol=0, equal_nan=True):
                raise DataError("Y was changed after it was fitted. Call fit_many again.")
            found = Estimates._make(field[which] for field in self.estimates)
            return compute(engine, prepared, found, self._datasets.take(which))

        return self._map(work)


def _fingerprint(prepared: Prepared) -> Floats:
    """A number that changes with a dataset. Its spread alone would survive shuffling, as in a permutation test."""
    return prepared.unit * (1 + np.abs(prepared.guess).sum((0, 1)))
