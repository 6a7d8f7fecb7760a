"""Data that a model cannot be fitted to, and the cause in words."""

from collections.abc import Mapping
from typing import NoReturn

import numpy as np
import pandas as pd

from jaxmix.data.separation import check_separation
from jaxmix.errors import DataError, listed
from jaxmix.mediation.design.groups import Layout
from jaxmix.mediation.design.samples import Units
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.maximum import LEAST_TOGETHER, seen_together
from jaxmix.mediation.equations.patterns import missing_in
from jaxmix.mediation.equations.records import Sample
from jaxmix.mediation.equations.regressions import LEAST_SHARE
from jaxmix.mediation.equations.system import Equation, System
from jaxmix.numerics.arrays import Floats, Ints

# With fewer residual degrees of freedom, a coefficient's posterior has no variance.
SPARE_ROWS = 3
LEAST_GROUPS = 5


def least_rows(system: System) -> int:
    return max(len(eq.predictors) + len(eq.responses) - 1 for eq in system.equations) + SPARE_ROWS


def shortage(design: Design, sizes: Ints) -> str | None:
    """Why groups or clusters of these sizes are too few or too small, if they are."""
    system, name, count, rows = design.system, design.roles.grouping, np.count_nonzero(sizes), sizes.sum()
    needed = {
        Layout.ROWS: 0,
        Layout.SLOPES: sum(variable.part == "between" for variable in design.variables) + SPARE_ROWS,
    }.get(design.layout, least_rows(system))
    if count < (needed := max(needed, LEAST_GROUPS)):
        advice = " With so few, make it a categorical covariate instead." * (
            design.layout in (Layout.ROWS, Layout.SLOPES)
        )
        return f"There are too few groups: '{name}' has {count}, and this model needs {needed}.{advice}"
    few = f"There are too few rows in each group: {rows} in the {count} groups of '{name}'."
    if design.layout is Layout.SLOPES and rows <= 2 * count:
        return f"{few} Slopes that vary by group need more than two rows a group."
    if system.latent and system.auxiliary and rows - count < least_rows(system.auxiliary):
        return f"{few} The variation within groups cannot be estimated."
    return None


def check_size(design: Design, rows: int, notes: list[str]) -> None:
    """Refuse too few rows or groups. `notes` say what was dropped."""
    if rows < (needed := least_rows(design.system)):
        many = [
            f"'{name}' is read as {len(own)} categories." for name, own in design.levels.items() if len(own) > rows / 4
        ]
        raise DataError(
            f"There are too few rows: {rows}, and the equation of '{design.roles.y}' has "
            f"{len(design.terms(len(design.roles.m)))} coefficients, so this model needs {needed}. "
            + " ".join([*notes, *many, "Give more rows or fewer terms."])
        )
    if design.groups is not None and (reason := shortage(design, design.groups.sizes)):
        raise DataError(reason)


def wrong_level(design: Design, values: Mapping[str, Floats], used: Floats | None = None) -> str | None:
    """Why a column's variation within groups does not suit a multilevel model, if it does not."""
    roles, groups, inner = design.roles, design.groups, design.system.auxiliary
    if groups is None or design.layout not in (Layout.SLOPES, Layout.LATENT):
        return None
    between = [roles.x, *roles.moderators] if inner else []
    within = [design.names[own] for own in inner.responses] if inner else [roles.x, *roles.responses]
    for name in dict.fromkeys([*between, *within, *roles.responses]):
        own = values[name] if used is None else np.where(used, values[name], np.nan)
        if groups.vary(own) == (name in within):
            continue
        if name not in within:
            return f"'{name}' varies within '{roles.group}', but this model takes it as measured on the groups."
        advice = (
            "Name it in group_level."
            if inner
            else "Where the exposure varies within groups, so must the mediator and the outcome. Analyse the means."
        )
        return f"'{name}' is constant within every group of '{roles.group}'. {advice}"
    return None


def check_scales(design: Design, scaling: Scaling) -> None:
    """Refuse a constant variable, which is one that could not be standardized."""
    for index in np.flatnonzero(np.isnan(scaling.scale)):
        _refuse_constant(design.names[index])


def explain_failure(design: Design, sample: Sample, units: Units, frame: pd.DataFrame) -> NoReturn:
    """Name the cause of a failed estimation: collinearity, a perfect fit, separation or too little information."""
    system, columns = design.system, units.columns
    for response, variable in np.argwhere((together := seen_together(system, sample)) < LEAST_TOGETHER):
        pair = listed(dict.fromkeys(design.names[own] for own in (system.responses[response], variable) if own))
        raise DataError(
            f"The model is not identified: only {together[response, variable]:.0f} rows have values of {pair}."
        )
    has_gaps = system.incomplete and not system.latent
    if has_gaps:
        columns = columns[:, ~missing_in(system, sample).any(axis=0)[units.pattern]]
    for equation in system.equations if columns.shape[1] >= least_rows(system) else ():
        _check_collinearity(design, equation, columns)
        if equation.discrete:
            (own,), predictors = equation.responses, list(equation.predictors)
            labels, y = [design.names[column] for column in predictors], columns[own]
            others = 1 - y if equation.distribution.bounded else np.ones_like(y)
            check_separation(columns[predictors].T, labels, y, others, design.names[own], frame)
    if has_gaps:
        raise DataError(
            f"The model is not identified by these rows, of which {columns.shape[1]} are complete: the likelihood "
            "has no clear maximum. Leave out a term that is often missing or nearly collinear with others."
        )
    if system.latent and system.auxiliary and units.deviations is not None:
        for equation in system.auxiliary.equations:
            _check_collinearity(design, equation._replace(predictors=(0, *equation.predictors)), units.deviations)
        raise DataError(
            f"'{design.roles.x}' is constant within every group of '{design.roles.group}', so it acts through the "
            f"groups' means of {listed(design.roles.m)}. Given the exposure, those differ hardly more than chance "
            "makes them, and their effect is not identified. With cluster= in place of group=, the effect within "
            "groups stands in for it."
        )
    raise DataError(
        "The equations could not be fitted, because their terms are nearly collinear or nearly separate a binary or "
        "count response. Leave out a term."
    )


def _check_collinearity(design: Design, equation: Equation, columns: Floats) -> None:
    order = [*equation.predictors, *equation.responses]
    triangle = np.linalg.qr(columns[order].T, mode="r") / np.sqrt(columns.shape[1])
    # The margin catches a dependence whose share is spread over several columns.
    explained = np.flatnonzero(np.diagonal(triangle) ** 2 < 10 * LEAST_SHARE)
    if not len(explained):
        return
    at = explained[0]
    weights = np.linalg.solve(triangle[:at, :at], triangle[:at, at])
    name = design.names[order[at]]
    others = listed(design.names[order[i]] for i in range(1, at) if abs(weights[i]) > 1e-4)
    if not others:
        _refuse_constant(name)
    if equation.discrete and order[at] in equation.responses:
        return
    advice = "It has no variation of its own to analyse" if order[at] in equation.responses else "Leave out one of them"
    raise DataError(f"'{name}' is collinear with {others}: it can be computed from them without error. {advice}.")


def _refuse_constant(name: str) -> NoReturn:
    raise DataError(f"'{name}' is constant in the rows used, so no effect of it or on it can be estimated.")
