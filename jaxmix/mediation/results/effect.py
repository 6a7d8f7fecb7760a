"""What one equation predicts along one or two of its predictors."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import factor
from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.mediation.design.variables import Design, coded
from jaxmix.mediation.equations.system import DISCRETE
from jaxmix.mediation.results.prediction import encoded
from jaxmix.mediation.results.tables import Tables
from jaxmix.numerics.arrays import Floats
from jaxmix.results.reported import Effect, Grid, Observed


def fitted_frame(fit: Tables) -> pd.DataFrame:
    """The model's rows with the mediators that were fitted, which `fit(y)` may have put in place of the data's."""
    design, frame = fit.model.design, fit.model.rows.frame
    if design.pairs is not None:
        raise ModelError("The two-condition model has only each person's differences to draw. Use plot('effects').")
    for name, values in zip(design.roles.m, fit.response.T, strict=False):
        if name not in frame or not np.array_equal(encoded(design, frame, frame[name]), values, equal_nan=True):
            frame = frame.assign(**{name: values})
    return frame


def predictors(fit: Tables, y: str) -> dict[str, Sequence[Any] | None]:
    """Those of the equation of `y`, with the levels of each that has some or takes only two values."""
    design, frame = fit.model.design, fitted_frame(fit)
    check_choice("response", y, design.roles.responses)
    system, found = design.system, dict[str, Sequence[Any] | None]()
    columns = system.column_of[(system.response_of == design.roles.responses.index(y)) & (system.column_of > 0)]
    for name in (design.variables[own].column for column in columns for own in system.factors(column)):
        if name in design.levels:
            found[name] = list(design.levels[name])
        else:
            found[name] = list(factor(frame[name].dropna()).levels) if frame[name].nunique() == 2 else None
    return found


def effect(fit: Tables, y: str, grid: Grid, at: Grid, level: float) -> Effect:
    """The linear predictor's mean over the rows, with the grid's variables set in each, carried through the link."""
    design, frame, known = fit.model.design, fitted_frame(fit), predictors(fit, y)
    system, response = design.system, design.roles.responses.index(y)
    for name in at:
        check_choice("predictor", name, known)
    values = {**design.values, **dict(zip(design.roles.responses, fit.response.T, strict=True))}
    codes = {name: encoded(design, frame, pd.Series(list(own), name=name)) for name, own in {**grid, **at}.items()}
    own = system.response_of == response
    points = (_set(design, values, dict(zip(codes, point, strict=True))) for point in product(*codes.values()))
    rows = [np.nanmean(system.expand(point)[system.column_of[own]], axis=1) for point in points]
    cells = pd.MultiIndex.from_product(list(grid.values()), names=list(grid))
    x, (matrix, offset) = (
        np.reshape(rows, (len(cells), -1, own.sum())).mean(1),
        fit._problem.scaling.coefficient_map(system),
    )
    curves = fit._regressions[0].combinations(x @ matrix[own], x @ offset[own], response, cells, level)
    curves, family = curves[["estimate", "lower", "upper"]], DISCRETE.get(system.families[response])
    is_share, others = bool(family and family.bounded), [name for name in known if name not in codes]
    through = [name for name in others if name in design.roles.m and design.roles.x in grid]
    is_split = any(own.part == "within" for own in design.variables)
    notes = [
        *[f"With {listed(others)} at the mean."] * bool(others),
        *[f"This leaves out the effect through {listed(through)}."] * bool(through),
        *["The slopes are those within groups."] * (is_split and not system.latent),
        *["The slopes are those between the groups' latent means."] * system.latent,
        *(f"At {name} = {', '.join(map(str, given))}." for name, given in at.items()),
    ]
    observed = Observed(fit.response[:, response], np.ones(len(frame)) if is_share else None)
    curves = curves.apply(lambda column: family.link.mean(column.to_numpy())) if family else curves
    event = f" = {factor(frame[y].dropna()).levels[-1]}" if is_share and y in frame else ""
    return Effect(curves, f"Probability of {y}{event}" if is_share else y, observed, notes)


def _set(design: Design, values: Mapping[str, Floats], settings: Mapping[str, float]) -> Floats:
    """Give some columns one value in every row.

    One that is split moves within the groups, whose means stay. Equations of latent means have only the means to move.
    """
    moved = design.matrix(values)
    for index, variable in enumerate(design.variables[1:], 1):
        if variable.column in settings:
            value = coded(np.array([settings[variable.column]]), variable.level)
            between, within = (variable._replace(part=part) for part in ("between", "within"))
            if variable == within:
                moved[index] = value - np.nanmean(coded(values[variable.column], variable.level))
            elif variable != between or within not in design.variables or design.system.latent:
                moved[index] = value
    return moved
