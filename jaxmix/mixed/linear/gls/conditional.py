"""Predicting a subject's missing responses from the observed ones, o.

    ŷ = Xβ + K(y − Xβ),    K = Σ[:, o] Σ[o, o]⁻¹

The errors are (X − KX) times that of β, that of K, and for a new response an independent one of covariance Σ − KΣ.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data
from jaxmix.errors import DataError
from jaxmix.formula.design import evaluate
from jaxmix.inference.prediction import rows_to_predict
from jaxmix.inference.uncertainty import quadratic
from jaxmix.mixed.base.new_rows import NewRows, read_rows
from jaxmix.mixed.design.visits import new_visits
from jaxmix.mixed.linear.gls.estimator import Estimates
from jaxmix.mixed.linear.gls.model import GLS
from jaxmix.mixed.linear.gls.parameters import Stated
from jaxmix.mixed.linear.gls.prediction import delta_variance, variance_places, with_df
from jaxmix.mixed.linear.gls.residuals import Residuals
from jaxmix.mixed.linear.inference.estimates import LinearEstimates
from jaxmix.mixed.linear.inference.prediction import check_interval, prediction_table, row_weights
from jaxmix.numerics.arrays import Bools, Floats


def predict_conditional(
    gls: GLS,
    found: Estimates,
    fit: LinearEstimates,
    newdata: Data | None,
    interval: str | None,
    level: float,
    weights: str | ArrayLike | None,
) -> pd.Series | pd.DataFrame:
    """See `LMMFit.predict`. An observed response is its own prediction."""
    check_interval(interval, level)
    if newdata is None:
        raise DataError("conditional=True needs newdata, with a missing response in each row to predict.")
    design, term, rows = gls.design, gls.model.residual_term, read_rows(gls.design, newdata, [])
    known, arm, visit, log_sd = variance_places(gls, newdata, rows)
    root_weights = np.sqrt(row_weights(fit, newdata, rows, weights)) * known
    complete = rows_to_predict(newdata, term.columns)[1]
    usable = np.isfinite(root_weights) & np.isin(rows.kept, complete.kept if complete else [])
    if complete is None or not usable.any():
        raise DataError("No row of newdata has all its predictors, its visit and its subject.")
    rows = rows._replace(kept=rows.kept[usable], x=rows.x[usable], offset=rows.offset[usable])
    visits = new_visits(term, complete.frame.iloc[np.searchsorted(complete.kept, rows.kept)], gls.residuals.visits)
    residuals = Residuals(design, visits, gls.residuals.covariance, gls.residuals.scale)
    x, y = rows.x @ design.to_coef, _responses(gls, newdata, rows)
    marginal, is_observed = x @ found.gamma[0] + rows.offset, ~np.isnan(y)
    columns = np.column_stack([x, np.where(is_observed, y - marginal, 0.0)])

    def regressed(step: Floats) -> tuple[Floats, Floats]:
        stated = gls.estimator.parameters.stated(found.phi[0] + step, found.unit[0])
        sd = (gls.residuals.sd(stated, arm, visit, log_sd) / root_weights)[usable, None]
        carried, left = _regress(residuals, stated, is_observed, columns / sd)
        return sd * carried, sd[:, 0] ** 2 * np.where(is_observed, 1.0, left)

    carried, left = regressed(0 * found.phi[0])
    mean = rows.expand(np.where(is_observed, y, marginal + carried[:, -1]))
    if interval is None:
        return pd.Series(mean, index=rows.index, name="estimate")
    # As in a regression, the error of K is a multiple of the variance that is left.
    multiple = delta_variance(lambda step: regressed(step)[0][:, -1], found.errors[0])[1] / left

    def variance(step: Floats) -> Floats:
        of_coef = quadratic(x - carried[:, :-1], found.vcov[0] + np.tensordot(step, found.vcov_slopes[0], 1))
        return ~is_observed * (of_coef + (multiple + (interval == "prediction")) * regressed(step)[1])

    return prediction_table(rows, mean, *with_df(variance, found.errors[0]), level)


def _responses(gls: GLS, newdata: Data, rows: NewRows) -> Floats:
    response, values = gls.design.source.formula.response[0], np.full(len(rows.index), np.nan)
    if (observed := rows_to_predict(newdata, response.variables)[1]) is not None:
        values[observed.kept] = evaluate(response, observed.frame, gls.design.source.rows.frame)
    return values[rows.kept]


def _regress(residuals: Residuals, stated: Stated, is_observed: Bools, columns: Floats) -> tuple[Floats, Floats]:
    """K times some columns, and the share of each row's variance that is left, at sds of one."""
    carried, left = np.zeros((len(columns) + 1, columns.shape[1])), np.zeros(len(columns) + 1)
    for rows, block in residuals.blocks(stated):
        seen = (is_observed[rows] & (rows >= 0))[..., None]
        gain = np.linalg.solve(np.where(seen & seen.mT, block, np.eye(rows.shape[1])), seen * block).mT
        carried[rows], left[rows] = gain @ columns[rows], 1 - np.vecdot(gain, block)
    return carried[:-1], left[:-1]
