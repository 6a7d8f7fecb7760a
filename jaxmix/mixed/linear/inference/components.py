"""Variance components of a linear mixed model: standard errors, Wald intervals, ANOVA estimates and R²."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.mixed.covariance.parameters import user_covariances
from jaxmix.mixed.inference.estimands import linear_estimands, mean_noise, random_variance
from jaxmix.mixed.inference.intervals import Targets, interval_table
from jaxmix.mixed.solvers.strata import StrataRoute
from jaxmix.numerics.arrays import Floats
from jaxmix.results.noted import NotedTable

if TYPE_CHECKING:
    from jaxmix.mixed.linear.fit import LMMFit

_STEP = 1e-4
_AT_THE_EDGE = 1e-10
_NO_ERROR = "A blank belongs to an estimate on its boundary, where a standard error means nothing. Use the profile."
_Map = Callable[[Floats], Floats]
_UNBOUNDED: dict[str, tuple[_Map, _Map, _Map]] = {
    "sd": (np.log, lambda value: 1 / value, np.exp),
    "sigma": (np.log, lambda value: 1 / value, np.exp),
    "cor": (np.arctanh, lambda value: 1 / (1 - value**2), np.tanh),
    "icc": (special.logit, lambda value: 1 / (value * (1 - value)), special.expit),
}
"""For each kind of parameter: the scale of its Wald interval, that function's derivative, and its inverse."""


def _shaken(fit: "LMMFit") -> tuple[Floats, Floats, Floats]:
    """The coefficients, factors and σ a small step ahead of and behind the estimates along each independent error."""
    curvature, size = fit.curvature, fit.curvature.errors.shape[2]
    steps = _STEP * np.kron([[1], [-1]], np.eye(size + 1 + len(fit.spread)))
    factor = curvature.chart.factor(curvature.chart.x + steps[:, :size] @ curvature.errors[0].T)
    log_dispersion = steps[:, : size + 1] @ [*curvature.log_dispersion[0], np.sqrt(2 / curvature.df[0])]
    root = fit.sigma * fit.design.to_coef @ np.linalg.cholesky(fit.spread)
    return fit.coef.to_numpy() + steps[:, size + 1 :] @ root.T, factor, fit.sigma * np.exp(log_dispersion / 2)


def _standard_error(values: Floats) -> Floats:
    """The delta method, from values at the points of `_shaken` along the first axis."""
    ahead, behind = np.split(values, 2)
    return np.linalg.norm(ahead - behind, axis=0) / (2 * _STEP)


def wald_intervals(fit: "LMMFit", targets: Targets, level: float) -> NotedTable:
    """t intervals for coefficients. The others are normal, on a scale that keeps them inside their range."""
    shaken, table = linear_estimands(fit.design, *_shaken(fit)), fit.table(level=level)
    reach, rows = special.ndtri((1 + level) / 2) * np.array([-1, 1]), []
    for target in targets.values():
        if target in fit.estimands.coefficients:
            rows.append(table[["se", "lower", "upper"]].iloc[fit.estimands.coefficients.index(target)].tolist())
            continue
        value, se = fit.estimands.compute(target), _standard_error(shaken.compute(target))
        kind = target.partition("[")[0] if isinstance(target, str) else None
        if kind is None:
            rows.append([se, *(value + reach * se)])
        elif (kind == "cor" and not abs(value) < 1 - _AT_THE_EDGE) or (kind != "cor" and value == 0):
            rows.append([np.nan] * 3)
        else:
            forward, slope, back = _UNBOUNDED[kind]
            with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
                rows.append([se, *back(forward(value) + reach * se * slope(value))])
    numbers = np.reshape(rows, (-1, 3))
    result = interval_table(fit, targets, numbers[:, 1:], [_NO_ERROR] * bool(np.isnan(numbers).any()))
    result.insert(1, "se", numbers[:, 0])
    return result


def variance_components(fit: "LMMFit") -> NotedTable:
    """See `LMMFit.variance_components`."""
    _, factor, sigma = _shaken(fit)
    rows = {}
    for grouping, shaken in zip(
        fit.design.groupings, user_covariances(fit.design, factor * sigma[:, None, None]), strict=True
    ):
        cov, se, effects = fit.varcorr[grouping.name].to_numpy(), _standard_error(shaken), grouping.effects
        block, lone = np.repeat(np.arange(len(grouping.blocks)), grouping.blocks), effects == ("Intercept",)
        for i, effect in enumerate(effects):
            rows[f"var[{grouping.name}]" if lone else f"var[{effect}|{grouping.name}]"] = cov[i, i], se[i, i]
        for i, j in zip(*np.nonzero(np.triu(block[:, None] == block, 1)), strict=True):
            rows[f"cov[{effects[i]},{effects[j]}|{grouping.name}]"] = cov[i, j], se[i, j]
    numbers = np.array([*rows.values(), (fit.sigma**2, _standard_error(sigma**2))])
    numbers[numbers[:, 0] == 0, 1] = np.nan
    table = NotedTable(numbers, index=[*rows, "Residual"], columns=["estimate", "se"])
    table.attrs["notes"] = [_NO_ERROR] * bool(np.isnan(numbers).any())
    if (classical := _anova_estimates(fit)) is not None:
        table["anova"] = classical
    return table


def _anova_estimates(fit: "LMMFit") -> Floats | None:
    """Equate the mean squares of a balanced design to their expectations, where that has exactly one solution."""
    route = fit.model.engine.readout
    if not isinstance(route, StrataRoute):
        return None
    present = route.df > 0
    expected = np.column_stack([route.replication, np.ones(len(route.df))])[present]
    if not len(expected) == expected.shape[1] == np.linalg.matrix_rank(expected):
        return None
    prepared = fit.model.prepare(fit.response)
    squares = prepared.unit[0] ** 2 * prepared.statistics.matrix[: len(route.df), 0]
    units = [*(unit for grouping in fit.design.groupings for unit in np.diagonal(grouping.to_user)), 1.0]
    return np.linalg.solve(expected, squares[present] / route.df[present]) * np.square(units)


def r_squared(fit: "LMMFit") -> pd.Series:
    """Nakagawa and Schielzeth's shares of the variance, with Johnson's mean over the rows for random slopes."""
    explained = fit.design.x @ fit.coef.to_numpy()
    fixed = (explained - explained[0]).var(ddof=1)
    random = float(random_variance(fit.design, fit.sigma * fit.factor))
    residual = fit.sigma**2 * mean_noise(fit.design)
    total = fixed + random + residual
    shares = [fixed / total, (fixed + random) / total, fit.icc, random / total]
    return pd.Series(shares, index=["marginal", "conditional", "icc_adjusted", "icc_unadjusted"], name="r2")
