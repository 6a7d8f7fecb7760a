"""Variance components of a linear mixed model: standard errors, Wald intervals and ANOVA estimates."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmix.inference.estimands import Estimands, Targets
from jaxmix.inference.intervals import NO_ERROR, delta_error, delta_intervals
from jaxmix.mixed.design.identification import arbitrary_entries
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.parameters import user_covariances
from jaxmix.mixed.linear.curvature import Curvature
from jaxmix.mixed.linear.inference.estimates import LinearEstimates, Strata, linear_estimands
from jaxmix.numerics.arrays import Floats
from jaxmix.results.noted import NotedTable

_STEP = 1e-4
_AT_THE_EDGE = 2e-10


def _step(curvature: Curvature) -> float:
    return _STEP / curvature.longest_error


def _moved(fit: LinearEstimates, curvature: Curvature) -> tuple[Floats, Floats, Floats]:
    """The coefficients, factors and σ a small step ahead of and behind the estimates along each independent error."""
    size = len(curvature.errors)
    steps = _step(curvature) * np.kron([[1], [-1]], np.eye(size + 1 + len(fit.unscaled_vcov)))
    factor = curvature.factor(curvature.errors[..., 0] @ steps[:, :size].T).transpose(2, 0, 1)
    log_dispersion = steps[:, : size + 1] @ [*curvature.log_dispersion[:, 0], np.sqrt(2 / curvature.df[0])]
    root = fit.sigma * fit.design.to_coef @ np.linalg.cholesky(fit.unscaled_vcov)
    return fit.coef + steps[:, size + 1 :] @ root.T, factor, fit.sigma * np.exp(log_dispersion / 2)


def wald_intervals(
    fit: LinearEstimates,
    curvature: Curvature,
    estimands: Estimands,
    targets: Targets,
    tests: pd.DataFrame,
    level: float,
) -> pd.DataFrame:
    moved = linear_estimands(fit.design, *_moved(fit, curvature))
    return delta_intervals(estimands, targets, tests, moved, _step(curvature), level, arbitrary_names(fit.design))


def arbitrary_names(design: MixedDesign) -> list[str]:
    """The standard deviations and correlations that the design does not determine."""
    names = []
    for grouping in design.groupings:
        free = arbitrary_entries(grouping)
        entries = [(i, j) for i, j in grouping.covariance.entries if free[i, j] or free[i, i] or free[j, j]]
        names += [f"{'sd' if i == j else 'cor'}[{grouping.label(i, j)}]" for i, j in entries]
    return names


def variance_components(fit: LinearEstimates, curvature: Curvature, strata: Strata | None) -> NotedTable:
    """See `LMMFit.variance_components`."""
    (_, factor, sigma), step = _moved(fit, curvature), _step(curvature)
    residual = {"Residual": (0.0 if fit.sigma_at_zero else fit.sigma**2, delta_error(sigma**2, step))}
    if fit.design.source.sigma is not None:
        residual, strata = {}, None
    table = component_table(fit.design, fit.sigma * fit.factor, factor * sigma[:, None, None], step, residual)
    if (classical := strata and _anova_estimates(fit.design, strata)) is not None:
        table["anova"] = classical
    return table


def component_table(
    design: MixedDesign, root: Floats, moved: Floats, step: float, others: dict[str, Any]
) -> NotedTable:
    """From a `root` of the covariances, and those `moved` as `delta_error` needs. `others` are further rows."""
    rows, covariances = {}, (user_covariances(design, own) for own in (root, moved))
    for grouping, cov, around in zip(design.groupings, *covariances, strict=True):
        se = delta_error(around, step) * ~arbitrary_entries(grouping)
        for i, j in grouping.covariance.entries:
            is_perfect = i != j and cov[i, j] ** 2 >= (1 - _AT_THE_EDGE) * cov[i, i] * cov[j, j]
            rows[f"{'var' if i == j else 'cov'}[{grouping.label(i, j)}]"] = cov[i, j], 0.0 if is_perfect else se[i, j]
    numbers = np.reshape([*rows.values(), *others.values()], (-1, 2))
    numbers[(numbers == 0).any(1), 1] = np.nan
    table = NotedTable(numbers, index=[*rows, *others], columns=["estimate", "se"])
    table.attrs["notes"] = [NO_ERROR] * bool(np.isnan(numbers).any())
    return table


def _anova_estimates(design: MixedDesign, strata: Strata) -> Floats | None:
    """Equate the mean squares of a balanced design to their expectations, where that has exactly one solution."""
    present = strata.df > 0
    expected = np.column_stack([strata.replication, np.ones(len(strata.df))])[present]
    if not len(expected) == expected.shape[1] == np.linalg.matrix_rank(expected):
        return None
    units = [*(unit for grouping in design.groupings for unit in np.diagonal(grouping.to_user)), 1.0]
    return np.linalg.solve(expected, strata.squares[present] / strata.df[present]) * np.square(units)
