"""The result of fitting a linear mixed model to many datasets."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmix.errors import DataError
from jaxmix.inference.many_tests import Pairs
from jaxmix.mixed.base.batch import Chunks, MixedBatch
from jaxmix.mixed.base.variances import heritabilities
from jaxmix.mixed.design.columns import RowValues
from jaxmix.mixed.design.parameters import name_components
from jaxmix.mixed.linear.contrast_covariances import contrast_covariances
from jaxmix.mixed.linear.estimator import Estimates, Estimator
from jaxmix.mixed.linear.reduction import Prepared
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.stages import Placed, to_host
from jaxmix.numerics.tiles import take_lanes
from jaxmix.results.datasets import Datasets, Source
from jaxmix.results.regression_batch import Reduce

_MOST_BYTES_KEPT = 1 << 28


class LMMBatch(MixedBatch):
    """Fits the datasets. For what is computed only on request, it keeps their statistics or, where those are large,
    refers to the datasets without a copy."""

    def __init__(
        self, model: Any, estimator: Estimator, reduction: Placed[Any], source: Source, on_device: bool
    ) -> None:
        self.model, self._estimator, self._reduction, self._source = model, estimator, reduction, source
        on_device = on_device and not estimator.on_host
        self._chunks = Chunks(source, estimator.lanes, estimator.route.memory, on_device)
        self._kept: dict[int, Prepared] = {}

        def fit(own: slice) -> Estimates:
            prepared = estimator.prepare(reduction, source.take(own), self._chunks.device_size)
            if len(self._chunks) * sum(leaf.nbytes for leaf in jax.tree.leaves(prepared)) <= _MOST_BYTES_KEPT:
                self._kept[own.start] = prepared
            return estimator.fit(prepared, own.stop - own.start)[0]

        self.estimates = found = self._chunks.map(fit)
        parameters = {
            **name_components(model.design, found.deviations, found.correlations),
            "sigma": np.where(found.sigma_at_zero, 0.0 * found.sigma, found.sigma),
        }
        noise = np.where(found.sigma_at_zero, 0.0, model.design.residual.mean_variance) + 0 * found.sigma
        parameters |= heritabilities(model.design, found.factor.transpose(2, 0, 1), noise)
        nobs = found.nobs.astype(int) if estimator.varies else model.nobs
        super().__init__(model, found, nobs, parameters, on_device)

    @property
    def sigma(self) -> Floats:
        return self.parameters["sigma"]

    def _prepare_again(self, own: slice, size: int | None) -> Prepared:
        prepared = self._estimator.prepare(self._reduction, self._source.take(own), size)
        fingerprint = to_host(prepared._replace(statistics=None), own.stop - own.start).fingerprint
        if not np.allclose(fingerprint, self.estimates.fingerprint[own], rtol=1e-7, atol=0, equal_nan=True):
            raise DataError("Y was changed after it was fitted. Call fit_many again.")
        return prepared

    def _components(self, own: slice, rows: RowValues, responses: Floats, present: Floats) -> tuple[Floats, Floats]:
        noise = np.where(present, 1 / rows.weights, 0.0).sum(0) / present.sum(0)
        return self.estimates.factor[..., own] * self.estimates.sigma[own], self.sigma[own] ** 2 * noise

    def _prepared(self, own: slice) -> Prepared:
        return self._kept.get(own.start) or self._prepare_again(own, self._chunks.device_size)

    def _covariances(self, pairs: Pairs, reduce: Reduce) -> Floats:
        def compute(own: slice) -> Floats:
            found = take_lanes(self.estimates, own)
            return reduce(own, contrast_covariances(self._estimator, self._prepared(own), found, pairs))

        return self._chunks.map(compute)

    @cached_property
    @in_float64
    def df(self) -> Floats:
        """Satterthwaite's degrees of freedom of each coefficient."""

        def compute(own: slice) -> Floats:
            return self._estimator.satterthwaite(self._prepared(own), take_lanes(self.estimates, own))

        df = self._chunks.map(compute).T
        for which, refit in self._refits:
            df[which] = self._by_name(refit, refit.df)
        return np.where(self.converged[:, None], df, np.nan)

    @cached_property
    @in_float64
    def caic(self) -> Floats:
        """The conditional AIC of each dataset."""
        from jaxmix.mixed.linear.inference.conditional_aic import conditional_parts

        def compute(own: slice) -> Floats:
            found, datasets = take_lanes(self.estimates, own), Datasets.read_from(self._source.take(own))
            return conditional_parts(
                self.model.nesting, self._estimator, self._prepare_again(own, None), found, datasets
            )

        cond_loglik, df, _ = Chunks(self._source, self._estimator.lanes, self._estimator.route.memory, False).map(
            compute
        )
        caic = 2 * (df - cond_loglik)
        for which, refit in self._refits:
            caic[which] = refit.caic
        return np.where(np.isnan(self.loglik), np.nan, caic)

    def criterion(self, name: str) -> Floats:
        """An information criterion by name: AIC, AICc, BIC, GIC or cAIC."""
        return self.caic if name == "cAIC" else super().criterion(name)
