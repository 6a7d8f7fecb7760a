"""Fitting many datasets on one panel."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.conditioning import null_projector
from jaxmix.inference.small_sample import Adjustment
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.design.separation import separates
from jaxmix.marginalized.design.terms import Columns
from jaxmix.marginalized.fitting.covariance import covariances
from jaxmix.marginalized.fitting.refine import Boundary, fit_datasets
from jaxmix.marginalized.results import small_sample
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.results.batch import BatchFit, Failure
from jaxmix.results.regression_batch import RegressionBatch

_VALUES_AT_ONCE = 1 << 23
_STEPS_TESTED_AT_ONCE = 1 << 15


class _Fits(NamedTuple):
    """What the tests need of some datasets."""

    which: Ints
    codes: Ints
    theta: Floats
    vcov: Floats
    covariates: dict[str, NDArray[Any]]


class MREMBatch(RegressionBatch):
    """A batch fit that also has `robust_se`, each dataset's `integration_error`, and the standard errors of
    `parameters` in `parameter_se` and `parameter_robust_se`."""

    per_dataset = (*BatchFit.per_dataset, "integration_error")
    per_term = (*BatchFit.per_term, "robust_se")
    per_parameter = (*BatchFit.per_parameter, "parameter_se", "parameter_robust_se")
    grams: Floats
    """Each dataset's X'X, where they differ in their rows or predictors."""
    fits: Sequence[_Fits] = ()

    def __init__(self, model: Any, estimates: Floats, vcov: Floats, totals: Floats, nobs: Ints, failure: Ints) -> None:
        self.model, parameters = model, model.parameters
        count, names = len(parameters.labels["coef"]), parameters.names
        self._vcov, self._to_coef = vcov.T, np.eye(count)
        values, se, robust_se = (dict(zip(names[count:], each.T[count:], strict=True)) for each in estimates)
        loglik, self.integration_error, converged, boundary = totals
        super().__init__(
            names[:count],
            estimates[0, :, :count],
            estimates[1, :, :count],
            loglik=loglik,
            npar=parameters.count,
            nobs=nobs,
            converged=converged == 1,
            singular=boundary > Boundary.NONE,
            parameters=values,
            failure=failure,
        )
        self.robust_se, self.parameter_se, self.parameter_robust_se = estimates[2, :, :count], se, robust_se

    @cached_property
    def _adjustment(self) -> Adjustment | None:
        """It can cost as much as the fits, so it waits for a test to ask."""
        parameters, count = self.model.parameters, len(self.names)
        if not self.model.adjusts_tests or not self.fits:
            return None

        def adjust(fits: _Fits) -> Adjustment:
            columns = self.model.columns_for(fits.covariates, slice(None))
            found = small_sample.adjustment(parameters, columns, fits.codes, fits.theta, fits.vcov)
            return found.of_functions(parameters.jacobian(fits.theta)[:, :count].transpose(1, 2, 0))

        def gathered(parts: Sequence[Floats]) -> Floats:
            whole = np.full((*parts[0].shape[:-1], len(self)), np.nan)
            whole[..., np.concatenate([fits.which for fits in self.fits])] = np.concatenate(parts, axis=-1)
            return whole

        return Adjustment._make(map(gathered, zip(*map(adjust, self.fits), strict=True)))

    def _gram(self, some: slice) -> Floats:
        return self.model.parameters.marginal.gram(self.grams[some]).T


def fit_batch(
    model: Any, values: NDArray[Any], covariates: Mapping[str, NDArray[Any]], observed: Bools | None
) -> MREMBatch:
    """Fit each row of `values` with all the model's terms. One that cannot be fitted so gets NaN and a `Failure`."""
    integrator, columns_for = model.integrator, model.columns_for
    parameters, panel, total = integrator.parameters, integrator.panel, len(values)
    count = len(parameters.labels["coef"])
    vcov = np.full((total, count, count), np.nan)
    estimates, totals = np.full((3, total, parameters.count), np.nan), np.full((4, total), np.nan)
    varies, failure = bool(covariates) or observed is not None, np.zeros(total, int)
    grams = np.full((total * varies, *[len(set(parameters.marginal.column[:count]))] * 2), np.nan)
    observed = np.broadcast_to(True, values.shape) if observed is None else observed
    chunk = max(2, _VALUES_AT_ONCE // (parameters.size * max(len(panel), parameters.size)))
    kept: list[_Fits] = []
    for first in range(0, total, chunk):
        rows = slice(first, first + chunk)
        known = parameters.categories.code(values[rows])
        codes = panel.by_step(np.where(observed[rows], known, -1))
        gaps = [
            ~np.isfinite(each[rows]) if each.dtype.kind == "f" else pd.isna(each[rows]) for each in covariates.values()
        ]
        causes = {
            Failure.IMPOSSIBLE_VALUE: ((known < 0) & observed[rows]).any(axis=1),
            Failure.TOO_FEW_ROWS: np.add.reduceat((codes >= 0).astype(np.int32), panel.starts, axis=1).max(axis=1) < 2,
            Failure.EMPTY_CATEGORY: ~np.all([(codes == k).any(axis=1) for k in range(len(parameters.categories))], 0),
            Failure.NOT_FINITE: np.any([gap.any(axis=1) for gap in gaps], axis=0),
        }
        failure[rows] = np.select(list(causes.values()), list(causes))
        now = first + np.flatnonzero(failure[rows] == Failure.NONE)
        if not len(now):
            continue
        columns = columns_for(covariates, now)
        if varies and (aliased := unseen_directions(parameters, columns, codes[now - first] >= 0).any((1, 2))).any():
            failure[now[aliased]], now = Failure.ALIASED, now[~aliased]
            if not len(now):
                continue
            columns = columns_for(covariates, now)
        fitted = fit_datasets(integrator, columns, codes[now - first], total)
        if varies:
            grams[now] = _gram_of_mean(parameters, columns, codes[now - first] >= 0)
        with np.errstate(all="ignore"):
            both = covariances(parameters, fitted)
            errors, vcov[now] = np.sqrt(np.diagonal(both, axis1=-2, axis2=-1)), both[0, :, :count, :count]
            estimates[:, now] = np.where(
                np.isnan(fitted.loglik)[:, None], np.nan, [parameters.natural(fitted.theta), *errors]
            )
        totals[:, now] = fitted.loglik, fitted.error, fitted.converged, fitted.boundary
        done = np.flatnonzero(~np.isnan(fitted.loglik))
        for some in np.array_split(done, len(done) * len(panel) // _STEPS_TESTED_AT_ONCE + 1):
            varied = {name: each[now[some]] for name, each in covariates.items()}
            own_codes = codes[now[some] - first].astype(np.int16)
            kept += [_Fits(now[some], own_codes, fitted.theta[some], fitted.inverse[some], varied)] * bool(len(some))
        for own in np.flatnonzero(~fitted.converged):
            x = columns.by_slot["mean"][own % len(columns.by_slot["mean"])]
            is_separated = separates(parameters, x, codes[now[own] - first])
            failure[now[own]] = Failure.SEPARATED if is_separated else Failure.NOT_CONVERGED
    batch = MREMBatch(model, estimates, vcov, totals, observed.sum(axis=1), failure)
    batch.shares_design, batch.grams, batch.fits = not varies, grams, kept
    return batch


def _gram_of_mean(parameters: Parameters, columns: Columns, used: Bools) -> Floats:
    """X'X of the marginal regression at the `used` steps. Cut-points stand for the intercept, so they centre X."""
    x = columns.by_slot["mean"] @ np.linalg.inv(parameters.terms.regressions["mean"].transform)
    if parameters.structure.family == "ordinal":
        x = (x - (used / used.sum(1, keepdims=True))[:, None] @ x)[..., 1:]
    return (x * used[..., None]).mT @ x


def unseen_directions(parameters: Parameters, columns: Columns, used: Bools) -> Floats:
    """Project on the directions of θ that change no regression at the `used` steps, (datasets, count, count)."""
    unseen = np.zeros((len(used), parameters.count, parameters.count))
    for slot, x in columns.by_slot.items():
        x = np.where(used[:, None, :, None], x.reshape(len(x), -1, *x.shape[-2:]), 0.0)
        null, span = null_projector(x.reshape(len(used), -1, x.shape[-1])), parameters.spans[slot]
        # A nominal model keeps the constant part of log σ elsewhere.
        null = null[:, 1:, 1:] if span.stop - span.start < null.shape[1] else null
        unseen[:, span, span] = np.kron(np.eye((span.stop - span.start) // max(null.shape[1], 1)), null)
    return unseen
