"""The result of fitting many datasets by generalized least squares."""

import threading
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxmix.errors import DataError
from jaxmix.inference.many_tests import Covariances, Pairs
from jaxmix.mixed.base.batch import MixedBatch
from jaxmix.mixed.design.columns import RowValues
from jaxmix.mixed.linear.gls.estimator import Estimates
from jaxmix.mixed.linear.gls.inference import unconditional_parts
from jaxmix.mixed.linear.gls.model import GLS
from jaxmix.mixed.linear.gls.parameters import Stated
from jaxmix.mixed.solvers.planning import MOST_BYTES
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.batching import map_chunks, threads_at_hand
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.stacks import merged
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Source
from jaxmix.results.regression_batch import Reduce

_VALUES_PER_CHUNK = 1 << 24
_MOST_PER_CHUNK = 256
_MOST_VALUES_KEPT = 1 << 24


class _Columns(NamedTuple):
    coef: Floats
    se: Floats
    loglik: Floats
    converged: Bools
    singular: Bools
    failure: Ints


class GLSBatch(MixedBatch):
    """Fits the datasets. Where the slopes that a contrast's df need are too many to keep, it fits them again."""

    def __init__(self, gls: GLS, source: Source, on_device: bool) -> None:
        self._gls, self._source, to_coef = gls, source, gls.design.to_coef
        values, count = gls.estimator.layout.values, source.count
        self._size = int(np.clip(_VALUES_PER_CHUNK // values, 1, min(_MOST_PER_CHUNK, -(-count // threads_at_hand()))))
        self._room = max(1, int(MOST_BYTES / (8 * values * self._size)))
        keeps = count * gls.estimator.parameters.size * to_coef.size <= _MOST_VALUES_KEPT
        self._kept: dict[int, Estimates] = {}
        room = threading.Semaphore(self._room)

        def fit(own: slice) -> tuple[Estimates, Floats, Floats]:
            with room:
                found = gls.estimator.fit(gls.reduce(source.take(own)))
            self._kept |= {own.start: found} if keeps else {}
            variances, slopes, _ = _of_pairs(found, Pairs(to_coef, *np.diag_indices(len(to_coef))))
            with np.errstate(all="ignore"):
                df = 2 * variances**2 / (0.0 if slopes is None else (slopes**2).sum(0))
            return found._replace(vcov_slopes=None, errors=None), np.sqrt(variances).T, df.T

        self.estimates, se, self._own_df = found, *_ = map_chunks(fit, count, self._size)
        columns = _Columns(
            to_coef @ found.gamma.T, se.T, found.loglik, found.failure == Failure.NONE, found.singular, found.failure
        )
        varies = (
            source.lacks_rows or bool(gls.model.columns(source.varied).names) or (found.nobs < gls.model.nobs).any()
        )
        super().__init__(
            gls.model, columns, found.nobs if varies else gls.model.nobs, gls.named(found.stated), on_device
        )

    @property
    def sigma(self) -> Floats:
        """The root mean variance of a residual with a weight of one."""
        return (
            self.parameters["sigma"]
            if "sigma" in self.parameters
            else self._gathered((), self._own_sigma, lambda _, own: own.sigma)
        )

    def _own_sigma(self) -> Floats:
        def compute(own: slice) -> Floats:
            return self._gls.residuals.typical_sd(Stated(*(part[own] for part in self.estimates.stated)))

        return map_chunks(compute, len(self), self._size)

    def _components(self, own: slice, rows: RowValues, responses: Floats, present: Floats) -> tuple[Floats, Floats]:
        stated, residuals = Stated(*(part[own] for part in self.estimates.stated)), self._gls.residuals
        if rows.log_sd is None:
            sd = residuals.own_sd(stated).T
        else:
            sd = residuals.scale * np.exp((rows.log_sd * stated.log_sd.T[:, None]).sum(0))
        return stated.factor.transpose(1, 2, 0), np.where(present, sd**2 / rows.weights, 0.0).sum(0) / present.sum(0)

    def _covariances(self, pairs: Pairs, reduce: Reduce) -> Floats:
        room = threading.Semaphore(self._room)

        def compute(own: slice) -> Floats:
            with room:
                found = self._kept.get(own.start) or self._gls.estimator.fit(self._gls.reduce(self._source.take(own)))
            if not np.allclose(found.gamma, self.estimates.gamma[own], rtol=1e-7, atol=0, equal_nan=True):
                raise DataError("Y was changed after it was fitted. Call fit_many again.")
            return reduce(own, _of_pairs(found, pairs)).T

        return map_chunks(compute, len(self), self._size).T

    @cached_property
    @in_float64
    def df(self) -> Floats | None:
        """Satterthwaite's degrees of freedom of each coefficient, unless all the variances are known."""
        if not self._gls.estimator.parameters.size:
            return None
        return self._gathered(
            self._own_df.T.shape[:1], self._own_df.T.copy, lambda _, own: self._by_name(own, own.df).T
        ).T

    @cached_property
    def caic(self) -> Floats:
        cond_loglik, df, _ = unconditional_parts(self._gls, self.estimates)
        return self._gathered((), lambda: 2 * (df - cond_loglik), lambda _, refit: refit.caic)

    def criterion(self, name: str) -> Floats:
        """An information criterion by name: AIC, AICc, BIC, GIC or cAIC."""
        return self.caic if name == "cAIC" else super().criterion(name)


def _of_pairs(found: Estimates, pairs: Pairs) -> Covariances:
    weights = merged(pairs.rows[pairs.first][:, :, None] * pairs.rows[pairs.second][:, None], 1).T
    values = (merged(found.vcov, 1) @ weights).T
    if not found.phi.shape[1]:
        return Covariances(values)
    slopes = found.errors.mT @ (merged(found.vcov_slopes, 2) @ weights)
    return Covariances(values, slopes.transpose(1, 2, 0), np.full(len(found.vcov), np.inf))
