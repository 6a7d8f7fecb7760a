"""The errors of predictions from a fit by generalized least squares."""

from collections.abc import Callable

import numpy as np

from jaxmix.data.frames import Data
from jaxmix.inference.prediction import rows_to_predict
from jaxmix.inference.uncertainty import quadratic
from jaxmix.mixed.base.new_rows import NewRows
from jaxmix.mixed.design.visits import fitted_codes
from jaxmix.mixed.linear.gls.estimator import Estimates
from jaxmix.mixed.linear.gls.model import GLS
from jaxmix.mixed.linear.gls.parameters import Stated
from jaxmix.mixed.solvers.equations import Equations
from jaxmix.numerics.arrays import Floats, Ints

_STEP = 1e-5


def prediction_error(
    gls: GLS, found: Estimates, newdata: Data | None, rows: NewRows, varying: list[int], weights: Floats | None
) -> tuple[Floats, Floats]:
    """The variance of each prediction's error, with Satterthwaite's degrees of freedom.

    With `weights`, it adds that of a new residual, which is independent of the fitted ones.
    """
    design, residuals = gls.design, gls.residuals
    fixed, conditional = rows.x @ design.to_coef, np.any([0 * rows.kept, *rows.seen], axis=0)
    places = None if weights is None else variance_places(gls, newdata, rows)

    def variance(step: Floats) -> Floats:
        stated: Stated = gls.estimator.parameters.stated(found.phi[0] + step, found.unit[0])
        if conditional.any():
            residual = residuals.at(stated)
            equations = Equations(
                gls.model.nesting, stated.factor, residual, residual.whiten(design.x @ design.to_coef)
            )
            total = equations.variances(equations.rows(rows.codes, rows.seen_values, fixed))
        else:
            total = quadratic(fixed, found.vcov[0] + np.tensordot(step, found.vcov_slopes[0], 1))
        total = total + rows.unseen_variance(design, stated.factor, varying)
        return (
            total
            if places is None or weights is None
            else total + residuals.sd(stated, *places[1:]) ** 2 / (weights * places[0])
        )

    central, df = with_df(variance, found.errors[0])
    # Near a variance of zero the match of moments breaks down, and would give fewer df than any term has.
    least = min((gls.model.nesting.free_groups(index) for index in range(len(design.groupings))), default=1)
    return central, np.where(conditional, np.maximum(df, least), df)


def with_df(variance: Callable[[Floats], Floats], errors: Floats) -> tuple[Floats, Floats]:
    """Variances at the estimates and their Satterthwaite df, from the variances after a step in φ."""
    central, spread = delta_variance(variance, errors)
    with np.errstate(all="ignore"):
        return central, np.where(central == 0, np.inf, 2 * central**2 / spread)


def delta_variance(function: Callable[[Floats], Floats], errors: Floats) -> tuple[Floats, Floats]:
    """A function of a step in φ at the estimates, and its variance along their independent `errors`."""
    central, lengths = function(np.zeros(len(errors))), _STEP / np.maximum(abs(errors).max(0, initial=0.0), 1.0)
    slopes = ((function(length * error) - central) / length for length, error in zip(lengths, errors.T, strict=True))
    return central, sum((slope**2 for slope in slopes), 0 * central)


def variance_places(gls: GLS, newdata: Data | None, rows: NewRows) -> tuple[Floats, Ints, Ints, Floats | None]:
    """One where a row has all that its variance depends on, and NaN elsewhere; its arm, its visit and its `log_sd`."""
    visits, log_sd, sds = gls.residuals.visits, gls.design.log_sd, gls.residuals.covariance.sds
    if newdata is None:
        return np.ones(len(rows.kept)), visits.arm, visits.visit, log_sd and log_sd.values
    factors = [visits.arms if sds else None, visits.labels if sds > 1 else None]
    names = [*(str(own.name) for own in factors if own is not None), *(log_sd.recipe.variables if log_sd else ())]
    known, codes = np.full(len(rows.index), np.nan if names else 1.0), np.zeros((2, len(rows.index)), int)
    columns = np.tile(log_sd.values[:, :1] if log_sd else np.zeros((0, 1)), len(rows.index))
    if names and (complete := rows_to_predict(newdata, names)[1]) is not None:
        known[complete.kept] = 1.0
        for own, levels in zip(codes, factors, strict=True):
            own[complete.kept] = 0 if levels is None else fitted_codes(complete.frame, levels)
        if log_sd:
            columns[:, complete.kept] = (log_sd.recipe.matrix(complete.frame) @ log_sd.to_user).T
    return known[rows.kept], codes[0, rows.kept], codes[1, rows.kept], columns[:, rows.kept]
