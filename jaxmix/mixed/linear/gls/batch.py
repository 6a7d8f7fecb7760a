"""The result of fitting many datasets by generalized least squares."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from jaxmix.errors import DataError
from jaxmix.inference.many_tests import Covariances, Pairs
from jaxmix.mixed.base.batch import MixedBatch
from jaxmix.mixed.design.columns import RowValues
from jaxmix.mixed.linear.gls.device import Placed
from jaxmix.mixed.linear.gls.estimator import Estimates
from jaxmix.mixed.linear.gls.inference import unconditional_parts
from jaxmix.mixed.linear.gls.model import GLS
from jaxmix.mixed.linear.gls.parameters import Stated
from jaxmix.mixed.solvers.planning import MOST_BYTES
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.batching import map_chunks, on_accelerator, power_of_four, threads_at_hand
from jaxmix.numerics.precision import in_float64
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Source
from jaxmix.results.regression_batch import Reduce

_VALUES_PER_CHUNK = 1 << 24
_MOST_PER_CHUNK = 256
_ACCELERATOR_WIDENING = 16
_MOST_VALUES_KEPT = 1 << 25


class _Slopes(NamedTuple):
    """The changes in the covariance of γ along each error, (datasets, errors, entries of a triangle)."""

    gamma: Floats
    tracked: Floats

    @classmethod
    def of(cls, found: Estimates) -> "_Slopes":
        return cls(found.gamma, found.errors.mT @ found.vcov_slopes[(..., *np.tril_indices(found.gamma.shape[1]))])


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
        self._gls, self._source, to_coef, count = gls, source, gls.design.to_coef, source.count
        layout = gls.estimator.layout
        self._is_compiled = on_device and on_accelerator() and layout.outer is None
        most = min(_VALUES_PER_CHUNK // layout.values, _MOST_PER_CHUNK)
        sizes = (
            (_ACCELERATOR_WIDENING * most, power_of_four(count))
            if self._is_compiled
            else (most, -(-count // threads_at_hand()))
        )
        self._size = int(max(min(sizes), 1))
        self._kept: dict[int, _Slopes] = {}
        keeps = count * gls.estimator.parameters.size * to_coef.size / 2 <= _MOST_VALUES_KEPT

        def fit(own: slice) -> tuple[Any, Floats, Floats]:
            found = self._fit(own)
            slopes, blank = _Slopes.of(found), cast(Floats, None)
            self._kept |= {own.start: slopes} if keeps else {}
            variances, changes, _ = _of_pairs(found.vcov, slopes, Pairs(to_coef, *np.diag_indices(len(to_coef))))
            with np.errstate(all="ignore"):
                df = 2 * variances**2 / (0.0 if changes is None else (changes**2).sum(0))
            return found._replace(vcov_slopes=blank, errors=blank), np.sqrt(variances).T, df.T

        found, se, self._own_df = self._map(fit)
        self.estimates: Estimates = found
        converged = found.failure == Failure.NONE
        columns = _Columns(to_coef @ found.gamma.T, se.T, found.loglik, converged, found.singular, found.failure)
        varies = source.lacks_rows or gls.model.columns(source.varied).names or (found.nobs < gls.model.nobs).any()
        super().__init__(
            gls.model, columns, found.nobs if varies else gls.model.nobs, gls.named(found.stated), on_device
        )

    def _fit(self, own: slice) -> Estimates:
        reduced = self._gls.reduce(self._source.take(own))
        if self._is_compiled:
            reduced = reduced._replace(placed=Placed(reduced.stacks, own.stop - own.start, self._size))
        return self._gls.estimator.fit(reduced)

    def _map[T](self, work: Callable[[slice], T]) -> T:
        """Join what `work` gives for each chunk, with the datasets first. Large fits take turns."""
        room = threading.Semaphore(max(1, int(MOST_BYTES / (8 * self._gls.estimator.layout.values * self._size))))

        def work_in_turn(own: slice) -> T:
            with room, self._gls.blas():
                return work(own)

        return map_chunks(work_in_turn, self._source.count, self._size)

    @cached_property
    def sigma(self) -> Floats:
        """The root mean variance of a residual with a weight of one."""

        def compute(own: slice) -> Floats:
            return self._gls.residuals.typical_sd(Stated(*(part[own] for part in self.estimates.stated)))

        return self._gathered((), lambda: self._map(compute), lambda _, refit: refit.sigma)

    def _components(self, own: slice, rows: RowValues, responses: Floats, present: Floats) -> tuple[Floats, Floats]:
        stated, residuals = Stated(*(part[own] for part in self.estimates.stated)), self._gls.residuals
        if rows.log_sd is None:
            sd = residuals.own_sd(stated).T
        else:
            sd = residuals.scale * np.exp((rows.log_sd * stated.log_sd.T[:, None]).sum(0))
        return stated.factor.transpose(1, 2, 0), np.where(present, sd**2 / rows.weights, 0.0).sum(0) / present.sum(0)

    def _covariances(self, pairs: Pairs, reduce: Reduce) -> Floats:
        def compute(own: slice) -> Floats:
            slopes = self._kept.get(own.start) or _Slopes.of(self._fit(own))
            if not np.allclose(slopes.gamma, self.estimates.gamma[own], rtol=1e-7, atol=0, equal_nan=True):
                raise DataError("Y was changed after it was fitted. Call fit_many again.")
            return reduce(own, _of_pairs(self.estimates.vcov[own], slopes, pairs)).T

        return self._map(compute).T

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


def _of_pairs(vcov: Floats, slopes: _Slopes, pairs: Pairs) -> Covariances:
    (i, j), first, second = np.tril_indices(vcov.shape[1]), pairs.rows[pairs.first], pairs.rows[pairs.second]
    weights = (first[:, i] * second[:, j] + (i != j) * first[:, j] * second[:, i]).T
    if not slopes.tracked.shape[1]:
        return Covariances((vcov[:, i, j] @ weights).T)
    return Covariances(
        (vcov[:, i, j] @ weights).T, (slopes.tracked @ weights).transpose(1, 2, 0), np.full(len(vcov), np.inf)
    )
