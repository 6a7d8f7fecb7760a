"""Predictions of a generalized mixed model: for a group, at an effect of zero, or averaged over the population."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from jaxmix.data.frames import Data
from jaxmix.distributions.links import Link
from jaxmix.errors import DataError, ModelError, check_choice
from jaxmix.inference.prediction import COLUMNS, through_link
from jaxmix.inference.wald import check_level
from jaxmix.mixed.base.new_rows import NewRows, Random, chosen_groupings, read_rows
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.curvature import Local
from jaxmix.mixed.solvers.equations import Equations
from jaxmix.numerics.arrays import Floats

_STEP = 1e-5
_SPACING = 0.4
_REACH = 8.0


class Predictor(NamedTuple):
    """A fit as predictions need it. `linear` gives η, and `conditional` the effects' equations and their weights W.

    Of the parameters in `local`, those in `coef_span` are the coefficients before `to_coef`, and
    `factors` maps rows of parameters to square roots of the effects' covariances.
    """

    design: MixedDesign
    link: Link
    offset_column: str | None
    linear: Callable[[NewRows], Floats]
    conditional: Callable[[], tuple[Equations, Floats]]
    local: Local
    coef_span: slice
    to_coef: Floats
    factors: Callable[[Floats], Floats]


def predict(
    fit: Predictor,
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
    design, link, factor = fit.design, fit.link, fit.factors(fit.local.x[None])[0]
    used = chosen_groupings(design, random)
    varying = chosen_groupings(design, True) if average else used
    rows = read_rows(design, newdata, used, varying)
    conditional = fit.linear(rows) + _offset(fit, newdata, rows, offset)

    def on_link_scale(shift: float, factor: Floats) -> Floats:
        if not average:
            return conditional + shift
        return averaged(link, conditional + shift, rows.unseen_variance(design, factor, varying))

    linear = on_link_scale(0.0, factor)
    estimate = linear if scale == "link" else link.mean(linear)
    if interval is None:
        return pd.Series(rows.expand(estimate), index=rows.index, name="estimate")

    slope = (on_link_scale(_STEP, factor) - linear) / _STEP
    fixed, variance = _error_parts(fit, rows)
    gradient = np.zeros((len(linear), len(fit.local.x)))
    gradient[:, fit.coef_span] = slope[:, None] * fixed
    if average:
        moved = fit.local.x + _STEP * np.eye(len(fit.local.x))[: design.covariance_parameters]
        for index, other in enumerate(fit.factors(moved)):
            gradient[:, index] = (on_link_scale(0.0, other) - linear) / _STEP
    else:
        # The mean of a new group is uncertain by the whole variance of its effects.
        variance = variance + rows.unseen_variance(design, factor, used)
    se = np.sqrt(fit.local.variance_of(gradient) + slope**2 * variance)
    inverse = (
        (lambda eta: (eta, np.ones_like(eta))) if scale == "link" else lambda eta: (link.mean(eta), link.slope(eta))
    )
    columns = zip(COLUMNS, through_link(linear, se, level, inverse).T, strict=True)
    return pd.DataFrame({name: rows.expand(values) for name, values in columns}, index=rows.index)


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


def _error_parts(fit: Predictor, rows: NewRows) -> tuple[Floats, Floats]:
    """The derivative of η in the conditioned coefficients, and the variance of the fitted effects given those.

    The modes give way when the coefficients move, so the two errors partly cancel.
    """
    to_coef, fixed = fit.to_coef, rows.x
    if not any(seen.any() for seen in rows.seen):
        return fixed @ to_coef, np.zeros(len(fixed))
    equations, weights = fit.conditional()
    loadings = equations.rows(rows.codes, rows.seen_values)
    weighted = np.sqrt(weights)[:, None] * (fit.design.x @ to_coef)
    return fixed @ to_coef - loadings @ equations.solve(equations.matrix.T @ weighted), equations.variances(loadings)


def _offset(fit: Predictor, newdata: Data | None, rows: NewRows, offset: str | ArrayLike | None) -> Floats | float:
    """The part of the offset that was an argument of the model, and so is not in the formula."""
    if newdata is None:
        if offset is not None:
            raise ModelError("The fitted rows keep their own offset. To predict at another, pass them as newdata.")
        return 0.0
    offset = fit.offset_column if offset is None and fit.offset_column != "(offset)" else offset
    if offset is None and fit.offset_column:
        raise DataError(
            "The model has an offset. Give offset= for the new rows, as a column name, an array or a number."
        )
    return 0.0 if offset is None else rows.numbers(newdata, offset, "offset")
