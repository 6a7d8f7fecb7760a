"""Expected outcomes, and the clustering of the residuals."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.data.columns import factor
from jaxmix.data.frames import Data, Rows, as_frame, complete_rows
from jaxmix.errors import DataError, ModelError, listed
from jaxmix.mediation.design.groups import Groups
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.records import Parameters, coefficient_matrix
from jaxmix.mediation.equations.system import DISCRETE
from jaxmix.numerics.arrays import Floats

_LARGEST_ICC = 0.99


def predict(design: Design, fitted: Rows, responses: Floats, parameters: Parameters, newdata: Data | None) -> pd.Series:
    roles = design.roles
    if newdata is None:
        expected = _expected(design, {**design.values, **dict(zip(roles.m, responses.T, strict=False))}, parameters)
        index = (
            fitted.frame.index
            if design.pairs is None
            else pd.Index(fitted.frame[roles.group].iloc[design.pairs.max(axis=0)])
        )
        return pd.Series(expected[-1], index, name=roles.y)
    if design.pairs is not None:
        raise ModelError("The two-condition model predicts only the differences of the persons that it was fitted to.")
    grouping = [roles.group] if roles.group is not None and roles.separate else []
    names = [*roles.predictors, *roles.m, *grouping]
    whole = as_frame(newdata, names)
    rows = complete_rows(whole, names)
    values = {name: encoded(design, fitted.frame, rows.frame[name]) for name in [*roles.predictors, *roles.m]}
    full = np.full(rows.total, np.nan)
    full[rows.kept] = _expected(
        design, values, parameters, Groups(factor(rows.frame[grouping[0]]).codes) if grouping else None
    )[-1]
    return pd.Series(full, whole.index, name=roles.y)


def residual_icc(design: Design, responses: Floats, parameters: Parameters) -> dict[str, float]:
    """The intraclass correlation of each response's residuals, by the analysis of variance.

    For a binary or count response it is put on the scale of the normal whose rank the response takes, to first order.
    """
    roles, found = design.roles, {}
    assert design.groups is not None
    means = _expected(design, {**design.values, **dict(zip(roles.responses, responses.T, strict=True))}, parameters)
    for name, family, residual in zip(roles.responses, roles.families, responses.T - means, strict=True):
        known = ~np.isnan(residual)
        residual, codes = residual[known] - residual[known].mean(), design.groups.codes[known]
        sizes = np.bincount(codes)
        rows, count = len(codes), np.count_nonzero(sizes)
        between = np.sum(np.bincount(codes, residual) ** 2 / np.maximum(sizes, 1))
        within = (residual @ residual - between) / max(rows - count, 1)
        shared = (between / max(count - 1, 1) - within) * (count - 1) / max(rows - sizes @ sizes / rows, 1e-9)
        icc = shared / (shared + within) if shared > 0 and rows > count else 0.0
        if family in DISCRETE:
            icc /= _normal_share(responses[:, roles.responses.index(name)])
        found[name] = float(min(icc, _LARGEST_ICC))
    return found


def _normal_share(values: Floats) -> float:
    """The squared correlation of a discrete variable with the normal of the same rank."""
    levels, counts = np.unique(values, return_counts=True)
    density = np.exp(-(special.ndtri(np.cumsum(counts)[:-1] / len(values)) ** 2) / 2) / np.sqrt(2 * np.pi)
    return float((np.diff(levels) @ density) ** 2 / values.var())


def _expected(design: Design, values: dict[str, Any], parameters: Parameters, groups: Groups | None = None) -> Floats:
    """Each response's mean given its predictors, (responses, rows). It is NaN where one of those is missing."""
    system, variables = design.system, design.matrix(values, groups=groups)
    coef = coefficient_matrix(system, np.atleast_2d(parameters.coef).mean(axis=0))
    columns, inner = system.expand(variables), system.auxiliary
    if inner is not None and (system.latent or system.halves):
        auxiliary = coefficient_matrix(inner, np.atleast_2d(parameters.auxiliary).mean(axis=0)[: len(inner.column_of)])
        if system.halves:
            columns[list(inner.responses)] -= auxiliary[:, :1]
    if system.latent and inner is not None:
        groups = groups or design.groups
        assert groups is not None
        means = groups.known_means(columns)
        eta = _combined(coef, means)
        eta[np.isin(system.responses, inner.responses)] += _combined(auxiliary, columns - means)
    else:
        eta = _combined(coef, columns)
    return np.array(
        [
            DISCRETE[family].link.mean(own) if family in DISCRETE else own
            for family, own in zip(system.families, eta, strict=True)
        ]
    )


def _combined(coef: Floats, columns: Floats) -> Floats:
    """`coef @ columns`, which a gap spoils only where its coefficient is not zero."""
    return np.where((coef != 0) @ np.isnan(columns), np.nan, coef @ np.nan_to_num(columns))


def encoded(design: Design, fitted: pd.DataFrame, column: pd.Series) -> Floats:
    """New values of a predictor or a mediator, coded as the fitted ones are."""
    is_binary = column.name in design.roles.m and design.roles.mediator_family in ("logit", "probit")
    if not is_binary or column.name not in fitted:
        return design.encode(str(column.name), column)
    levels = list(factor(fitted[column.name]).levels)
    if not column.isin(levels).all():
        raise DataError(f"Column '{column.name}' must hold {listed(levels)}, as in the fitted data.")
    return (column == levels[1]).to_numpy(float)
