"""Predictions of a linear mixed model, with confidence and prediction intervals."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data
from jaxmix.errors import DataError, check_choice
from jaxmix.inference.uncertainty import quadratic
from jaxmix.inference.wald import check_level, wald_table
from jaxmix.mixed.base.new_rows import NewRows, Random, chosen_groupings, read_rows
from jaxmix.mixed.linear.curvature import Curvature
from jaxmix.mixed.linear.inference.estimates import SIGMA_AT_ZERO, LinearEstimates
from jaxmix.mixed.solvers.equations import Equations
from jaxmix.numerics.arrays import Floats
from jaxmix.results.noted import NotedTable

_STEP = 1e-4
_LONG = 10.0
_LEAST_DF = 1.0

Error = Callable[[Data | None, NewRows, list[int], Floats | None], tuple[Floats, Floats]]
"""The variance of each prediction's error and its df, from the new data, its rows, the groupings whose effects vary
and, for new observations, their weights."""


def predict(
    fit: LinearEstimates,
    linear_prediction: Callable[[NewRows], Floats],
    error: Error,
    newdata: Data | None,
    random: Random,
    interval: str | None,
    level: float,
    weights: str | ArrayLike | None,
) -> pd.Series | pd.DataFrame:
    """See `LMMFit.predict`."""
    check_interval(interval, level)
    design = fit.design
    used = chosen_groupings(design, random)
    varying = chosen_groupings(design, True) if interval == "prediction" else used
    rows = read_rows(design, newdata, used, varying)
    mean = rows.expand(linear_prediction(rows))
    if interval is None:
        return pd.Series(mean, index=rows.index, name="estimate")
    variance, df = error(
        newdata, rows, varying, row_weights(fit, newdata, rows, weights) if interval == "prediction" else None
    )
    table = prediction_table(rows, mean, variance, df, level)
    if fit.sigma_at_zero and np.any(rows.seen):
        table.attrs["notes"] = [SIGMA_AT_ZERO]
        return NotedTable.of(table)
    return table


def check_interval(interval: str | None, level: float) -> None:
    if interval is not None:
        check_choice("interval", interval, ["confidence", "prediction"])
    check_level(level)


def prediction_table(rows: NewRows, mean: Floats, variance: Floats, df: Floats, level: float) -> pd.DataFrame:
    """`mean` is of all the rows, and the others are of those that are kept."""
    table = wald_table(rows.index, mean, rows.expand(np.sqrt(variance)), rows.expand(df), level)
    return table.drop(columns=["statistic", "p"])


def prediction_error(
    fit: LinearEstimates,
    curvature: Curvature,
    _: Data | None,
    rows: NewRows,
    varying: list[int],
    weights: Floats | None,
) -> tuple[Floats, Floats]:
    """The variance of each prediction's error, with Satterthwaite's degrees of freedom.

    It counts the errors of the coefficients and of the fitted groups' effects jointly, since they partly cancel.
    """
    design, noise = fit.design, 0.0 if weights is None else 1 / weights
    fixed, values = rows.x @ design.to_coef, rows.seen_values
    conditional = np.any(rows.seen, axis=0)

    def variance(step: Floats) -> Floats:
        factor = curvature.factor(step @ curvature.errors)[..., 0]
        if conditional.any():
            equations = Equations(fit.nesting, factor, design.residual, design.basis.q)
            estimated = equations.variances(equations.rows(rows.codes, values, fixed))
        else:
            estimated = quadratic(
                fixed, fit.unscaled_vcov + (step @ curvature.tracked[..., 0]).reshape(fit.unscaled_vcov.shape)
            )
        return estimated + rows.unseen_variance(design, factor, varying) + noise

    length = _STEP / curvature.longest_error
    steps = length * np.eye(len(curvature.errors))
    central = variance(0 * steps[0])
    # Along a long error, the slope nearly cancels against that of σ², which takes central differences.
    is_long = curvature.longest_error > _LONG
    changes = [(variance(step) - variance(-step)) / 2 if is_long else variance(step) - central for step in steps]
    slopes = np.array(changes) / (length * np.where(central > 0, central, np.inf))
    df = curvature.satterthwaite(slopes[..., None])[:, 0]
    # Near a variance of zero the match of moments breaks down, and would give fewer df than any term has. That
    # is no breakdown where σ itself has so few.
    of_sigma = curvature.satterthwaite(np.zeros((len(steps), 1, 1)))[0, 0]
    least = min(fit.information.groups.min(), max(of_sigma, _LEAST_DF))
    # With σ fixed, it also breaks down for a new group, where one variance is then all that is estimated.
    is_new = design.source.sigma is not None and rows.unseen_variance(design, fit.factor, varying) > 0
    df = np.where(conditional | is_new, np.maximum(df, least), df)
    return tuple(np.where(conditional & fit.sigma_at_zero, np.nan, [fit.sigma**2 * central, df]))


def row_weights(fit: LinearEstimates, newdata: Data | None, rows: NewRows, weights: str | ArrayLike | None) -> Floats:
    fit.design.residual.require_independent("A prediction interval")
    fitted = fit.design.source.weights
    if weights is None and fitted is None:
        return np.ones(len(rows.kept))
    if weights is None and fitted is not None and newdata is None:
        return fitted
    if weights is None:
        raise DataError(
            "The model has weights, so the variance of a new row depends on its weight. "
            "Give weights= as a column name, an array or one number."
        )
    values = rows.numbers(fit.design.source.rows.frame if newdata is None else newdata, weights, "weights")
    if (bad := np.flatnonzero(values <= 0)).size:
        raise DataError(f"Weights must be above zero, but row {rows.index[rows.kept[bad[0]]]} has {values[bad[0]]:g}.")
    return values
