"""Data that a model cannot be fitted to, and the cause in words."""

from collections.abc import Mapping
from typing import NoReturn

import numpy as np
import pandas as pd

from jaxmix.data.columns import factor, is_numeric, numeric
from jaxmix.data.separation import check_separation
from jaxmix.errors import DataError, listed
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.estimate import LEAST_SHARE
from jaxmix.mediation.equations.system import Equation
from jaxmix.numerics.arrays import Floats

# With fewer residual degrees of freedom, a coefficient's posterior has no variance.
SPARE_ROWS = 3
LEAST_GROUPS = 5


def read_response(column: pd.Series, family: str, option: str) -> tuple[Floats, list[str]]:
    """Return a mediator or the outcome as numbers, a binary one as 0 and 1, and notes on how it was read."""
    if family == "gaussian":
        if not is_numeric(column) and len(factor(column).levels) == 2:
            raise DataError(f"Column '{column.name}' holds two labels. Give {option}='logit' or 'probit'.")
        values = numeric(column)
        binary = values.min() == 0 and values.max() == 1 and ((values == 0) | (values == 1)).all()
        note = f"'{column.name}' holds only 0 and 1 but is modelled as Gaussian. See {option}='logit'."
        return values, [note] if binary else []
    codes, levels = factor(column)
    if len(levels) == 1:
        raise DataError(f"Column '{column.name}' is constant: every row holds {listed(levels)}.")
    if len(levels) > 2:
        raise DataError(
            f"With {option}='{family}', column '{column.name}' must hold two values, but it holds {listed(levels)}."
        )
    note = f"The probability modelled is that '{column.name}' is '{levels[1]}' rather than '{levels[0]}'."
    return codes.astype(float), [] if list(levels) == [0, 1] else [note]


def least_rows(design: Design) -> int:
    return max(len(eq.predictors) + len(eq.responses) - 1 for eq in design.system.equations) + SPARE_ROWS


def least_groups(design: Design) -> int:
    return max(LEAST_GROUPS, sum(variable.part == "between" for variable in design.variables) + SPARE_ROWS)


def check_size(design: Design, rows: int, notes: list[str]) -> None:
    """Refuse too few rows or groups. `notes` say what was dropped."""
    if rows < least_rows(design):
        many = [
            f"'{name}' is read as {len(own)} categories." for name, own in design.levels.items() if len(own) > rows / 4
        ]
        raise DataError(
            f"There are too few rows: {rows}, and the equation of '{design.roles.y}' has "
            f"{len(design.terms(len(design.roles.m)))} coefficients, so this model needs {least_rows(design)}. "
            + " ".join([*notes, *many, "Give more rows or fewer terms."])
        )
    if design.groups is None:
        return
    count, group = design.groups.count, design.roles.group
    if count < (needed := least_groups(design)):
        raise DataError(
            f"There are too few groups: '{group}' has {count}, and this model needs {needed}. "
            "With so few, make the group a categorical covariate instead."
        )
    if rows <= 2 * count:
        raise DataError(
            f"There are too few rows in each group: {rows} in the {count} groups of '{group}'. "
            "Slopes that vary by group need more than two rows a group."
        )


def check_variation(design: Design, values: Mapping[str, Floats]) -> None:
    """Refuse a multilevel model whose exposure, mediator or outcome varies only between groups."""
    if design.groups is None:
        return
    for name in [design.roles.x, *design.roles.responses]:
        own = values[name] - values[name][0]
        if np.std(own - design.groups.means(own)) <= 1e-9 * np.std(own):
            raise DataError(
                f"'{name}' is constant within every group of '{design.roles.group}', but a 1-1-1 model needs the "
                "exposure, the mediator and the outcome to vary within groups. Analyse the group means instead."
            )


def check_scales(design: Design, scaling: Scaling) -> None:
    """Refuse a constant variable, which is one that could not be standardized."""
    for index in np.flatnonzero(np.isnan(scaling.scale)):
        _refuse_constant(design.names[index])


def explain_failure(design: Design, columns: Floats, frame: pd.DataFrame) -> NoReturn:
    """Name the cause of a failed estimation: collinearity, a perfect fit or separation."""
    for equation in design.system.equations:
        _check_collinearity(design, equation, columns)
        if equation.binary:
            (response,), predictors = equation.responses, list(equation.predictors)
            labels, y = [design.names[column] for column in predictors], columns[response]
            check_separation(columns[predictors].T, labels, y, 1 - y, design.names[response], frame)
    raise DataError(
        "The equations could not be fitted, because their terms are nearly collinear or nearly separate a binary "
        "response. Leave out a term."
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
    if equation.binary and order[at] in equation.responses:
        return
    advice = "It has no variation of its own to analyse" if order[at] in equation.responses else "Leave out one of them"
    raise DataError(f"'{name}' is collinear with {others}: it can be computed from them without error. {advice}.")


def _refuse_constant(name: str) -> NoReturn:
    raise DataError(f"'{name}' is constant in the rows used, so no effect of it or on it can be estimated.")
