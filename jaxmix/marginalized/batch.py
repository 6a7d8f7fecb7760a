"""Fitting many datasets on one panel."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxmix.marginalized.covariance import covariances
from jaxmix.marginalized.engine import Engine
from jaxmix.marginalized.parameters import Parameters
from jaxmix.marginalized.refine import Boundary, fit_datasets
from jaxmix.marginalized.terms import Columns
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.results.batch import BatchFit

_VALUES_AT_ONCE = 1 << 23


class MREMBatch(BatchFit):
    """A batch fit that also has `robust_se`, each dataset's `integration_error`, and the standard errors of
    `parameters` in `parameter_se` and `parameter_robust_se`."""

    def __init__(self, parameters: Parameters, estimates: Floats, totals: Floats, nobs: Ints) -> None:
        count, names = len(parameters.labels["coef"]), parameters.names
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
        )
        self.robust_se, self.parameter_se, self.parameter_robust_se = estimates[2, :, :count], se, robust_se


def fit_batch(
    engine: Engine,
    columns_for: Callable[..., Columns],
    values: NDArray[Any],
    covariates: Mapping[str, NDArray[Any]],
    observed: Bools | None,
) -> MREMBatch:
    """Fit each row of `values`. One with an unknown value, an empty category or no repeated visit gets NaN."""
    parameters, panel, total = engine.parameters, engine.panel, len(values)
    estimates, totals = np.full((3, total, parameters.count), np.nan), np.full((4, total), np.nan)
    observed = np.broadcast_to(True, values.shape) if observed is None else observed
    chunk = max(2, _VALUES_AT_ONCE // (parameters.size * max(len(panel), parameters.size)))
    for first in range(0, total, chunk):
        rows = slice(first, first + chunk)
        codes = parameters.categories.code(values[rows])
        usable = ((codes >= 0) | ~observed[rows]).all(axis=1)
        codes = panel.by_step(np.where(observed[rows], codes, -1))
        for category in range(len(parameters.categories)):
            usable &= (codes == category).any(axis=1)
        usable &= np.add.reduceat((codes >= 0).astype(np.int32), panel.starts, axis=1).max(axis=1) > 1
        for each in covariates.values():
            usable &= np.isfinite(each[rows]).all(axis=1) if each.dtype.kind == "f" else True
        now = first + np.flatnonzero(usable)
        if not len(now):
            continue
        fitted = fit_datasets(engine, columns_for(covariates, now), codes[usable])
        with np.errstate(all="ignore"):
            errors = np.sqrt(np.diagonal(covariances(parameters, fitted), axis1=-2, axis2=-1))
            estimates[:, now] = np.where(
                np.isnan(fitted.loglik)[:, None], np.nan, [parameters.natural(fitted.theta), *errors]
            )
        totals[:, now] = fitted.loglik, fitted.error, fitted.converged, fitted.boundary
    return MREMBatch(parameters, estimates, totals, observed.sum(axis=1))
