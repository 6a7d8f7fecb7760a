"""Marginal means of a generalized mixed model over the population of groups."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxmix.inference.means import Linearized, Means
from jaxmix.inference.reference_grid import ReferenceGrid
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.mixed.design.matrices import Grouping
from jaxmix.mixed.generalized.prediction import Predictor, averaged
from jaxmix.numerics.arrays import Floats

_STEP = 1e-5


def population_means(fit: Predictor, means: Means, grid: ReferenceGrid) -> Means:
    """link(E mean(η + z'b)) in each cell. Its error allows for the estimated covariances of b."""
    design, local, linear = fit.design, fit.local, means.linear
    moments = [_second_moments(grouping, grid) for grouping in design.groupings]
    eta = np.where(linear.estimable, linear.value, np.nan)

    def at(shift: float, factor: Floats) -> Floats:
        parts = zip(moments, (factor[span, span] for span in design.spans), strict=True)
        return averaged(fit.link, eta + shift, np.sum([(own @ root * root).sum((1, 2)) for own, root in parts], 0))

    def slope(moved: Callable[[float], Floats]) -> Floats:
        return (moved(_STEP) - moved(-_STEP)) / (2 * _STEP)

    factor, gradient = fit.factors(local.x[None])[0], np.zeros((len(eta), len(local.x)))
    gradient[:, fit.coef_span] = slope(lambda step: at(step, factor))[:, None] * linear.gradient @ fit.to_coef
    for index, axis in enumerate(np.eye(len(local.x))[: design.covariance_parameters]):
        gradient[:, index] = slope(lambda step, axis=axis: at(0.0, fit.factors(local.x + step * axis[None])[0]))  # type: ignore[misc]
    uncertainty = Uncertainty(local.x, local.vcov, np.eye(len(local.x)))
    return means._replace(uncertainty=uncertainty, linear=Linearized(at(0.0, factor), gradient, linear.gap[:, :0]))


def _second_moments(grouping: Grouping, grid: ReferenceGrid) -> Floats:
    """The mean of zz' in each cell, (cells, effects, effects)."""

    def products(frame: pd.DataFrame) -> Floats:
        values = grouping.values_for(frame)
        return (values[:, None] * values).reshape(grouping.width**2, -1).T

    variables = dict.fromkeys(name for recipe in grouping.recipes for name in recipe.variables)
    return grid.average(list(variables), products).reshape(-1, grouping.width, grouping.width)
