"""Predictions of a generalized mixed model: for a group, at an effect of zero, or averaged over the population."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from jaxmix.data.frames import Data
from jaxmix.errors import DataError, ModelError, check_choice
from jaxmix.inference.wald import check_level
from jaxmix.mixed.base.new_rows import NewRows, Random, chosen_groupings, read_rows
from jaxmix.mixed.generalized.families import Link
from jaxmix.mixed.inference.uncertainty import quadratic
from jaxmix.mixed.linear.inference.prediction import linear_prediction
from jaxmix.numerics.arrays import Floats

if TYPE_CHECKING:
    from jaxmix.mixed.generalized.fit import GLMMFit

_STEP = 1e-5
_SPACING = 0.4
_REACH = 8.0


def predict(
    fit: "GLMMFit",
    newdata: Data | None,
    random: Random,
    average: bool,
    scale: str,
    interval: str | None,
    level: float,
    offset: str | ArrayLike | None,
) -> pd.Series | pd.DataFrame:
    """See `GLMMFit.predict`. Intervals are formed on the link scale, so they stay within the range of the mean."""
    check_choice("scale", scale, ["response", "link"])
    check_choice("interval", interval, [None, "confidence"])
    check_level(level)
    design, link = fit.design, fit.family.link
    used = chosen_groupings(design, random)
    varying = chosen_groupings(design, True) if average else used
    rows = read_rows(design, newdata, used, varying)
    conditional = linear_prediction(fit, rows) + _offset(fit, newdata, rows, offset)

    def on_link_scale(shift: float, factor: Floats) -> Floats:
        if not average:
            return conditional + shift
        return averaged(link, conditional + shift, rows.unseen_variance(design, factor, varying))

    linear = on_link_scale(0.0, fit.factor)
    estimate = linear if scale == "link" else link.mean(linear)
    if interval is None:
        return pd.Series(rows.expand(estimate), index=rows.index, name="estimate")

    local, engine = fit.local, fit.model.engine
    slope = (on_link_scale(_STEP, fit.factor) - linear) / _STEP
    fixed, variance = _error_parts(fit, rows)
    gradient = np.zeros((len(linear), local.x.shape[1]))
    gradient[:, engine.coef_span] = slope[:, None] * fixed
    if average:
        moved = local.x + _STEP * np.eye(local.x.shape[1])[: design.covariance_parameters]
        for index, factor in enumerate(engine.parameters(local.basis, moved)[1]):
            gradient[:, index] = (on_link_scale(0.0, factor) - linear) / _STEP
    else:
        # The mean of a new group is uncertain by the whole variance of its effects.
        variance = variance + rows.unseen_variance(design, fit.factor, used)
    se = np.sqrt(quadratic(gradient, local.spread[0]) + slope**2 * variance)
    lower, upper = (linear + sign * special.ndtri((1 + level) / 2) * se for sign in (-1, 1))
    if scale == "response":
        se, lower, upper = se * link.slope(linear), link.mean(lower), link.mean(upper)
    columns = {"estimate": estimate, "se": se, "lower": lower, "upper": upper}
    return pd.DataFrame({name: rows.expand(values) for name, values in columns.items()}, index=rows.index)


def averaged(link: Link, linear: Floats, variance: Floats) -> Floats:
    """link(E mean(η + √variance Z)) for a standard normal Z, by the trapezoid rule, whose error is below 1e-9 here."""
    if link.name == "log":
        return linear + variance / 2
    sd = np.sqrt(variance)
    spacing = _SPACING / max(1.0, sd.max(initial=0.0))
    nodes = spacing * np.arange(-(_REACH // spacing), _REACH // spacing + 1)
    weights = special.softmax(-(nodes**2) / 2)
    mean = sum(weight * link.mean(linear + node * sd) for node, weight in zip(nodes, weights, strict=True))
    return link.apply(np.clip(mean, 1e-300, 1 - 1e-16))


def _error_parts(fit: "GLMMFit", rows: NewRows) -> tuple[Floats, Floats]:
    """The derivative of η in the conditioned coefficients, and the variance of the fitted effects given those.

    The modes give way when the coefficients move, so the two errors partly cancel.
    """
    to_coef, fixed = fit.model.engine.preparation.to_coef, rows.x
    if not any(seen.any() for seen in rows.seen):
        return fixed @ to_coef, np.zeros(len(fixed))
    equations = fit.equations
    loadings = equations.rows(rows.codes, rows.seen_values)
    weighted = np.sqrt(fit.working[1])[:, None] * (fit.design.x @ to_coef)
    return fixed @ to_coef - loadings @ equations.solve(equations.matrix.T @ weighted), equations.variances(loadings)


def _offset(fit: "GLMMFit", newdata: Data | None, rows: NewRows, offset: str | ArrayLike | None) -> Floats | float:
    """The part of the offset that was an argument of the model, and so is not in the formula."""
    if newdata is None:
        if offset is not None:
            raise ModelError("The fitted rows keep their own offset. To predict at another, pass them as newdata.")
        return 0.0
    offset = fit.model.offset_column if offset is None else offset
    if offset is None and fit.model.has_offset:
        raise DataError(
            "The model has an offset. Give offset= for the new rows, as a column name, an array or a number."
        )
    return 0.0 if offset is None else rows.numbers(newdata, offset, "offset")
