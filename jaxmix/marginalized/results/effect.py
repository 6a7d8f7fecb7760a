"""The marginal probabilities along one or two covariates."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import factor, is_numeric
from jaxmix.errors import check_choice, listed
from jaxmix.inference.prediction import COLUMNS
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.results.prediction import intervals, probabilities_and_gradient
from jaxmix.numerics.arrays import Floats
from jaxmix.results.reported import Grid


def predictors(parameters: Parameters, frame: pd.DataFrame) -> dict[str, Sequence[Any] | None]:
    """The covariates, with the levels of each that is a factor or has two values."""
    factors = parameters.terms.regressions["mean"].design.levels
    return {
        name: list(factor(frame[name]).levels)
        if name in factors or not is_numeric(frame[name]) or frame[name].nunique() == 2
        else None
        for name in parameters.terms.formula.predictor_columns
    }


def average_probabilities(
    parameters: Parameters,
    frame: pd.DataFrame,
    estimates: Floats,
    uncertainty: Uncertainty,
    grid: Grid,
    at: Grid,
    level: float,
) -> tuple[pd.DataFrame, list[str]]:
    """Set the grid's variables to each of their values in every row of the data, and average the probabilities."""
    covariates = parameters.terms.formula.predictor_columns
    for name in at:
        check_choice("covariate", name, covariates)
    rest = [name for name in covariates if name not in grid and name not in at]
    shares = frame[rest].value_counts(normalize=True, sort=False).loc[lambda s: s > 0] if rest else pd.Series([1.0])
    base = shares.index.to_frame(index=False) if rest else pd.DataFrame(index=[0])
    weights = shares.to_numpy()
    for name, values in at.items():
        base = base.merge(pd.DataFrame({name: values}), how="cross")
        weights = weights.repeat(len(values)) / len(values)

    def average(point: tuple[Any, ...]) -> Floats:
        rows = base.assign(**dict(zip(grid, point, strict=True)))
        p, gradient = probabilities_and_gradient(parameters, estimates, rows)
        return intervals(weights @ p, np.tensordot(weights, gradient, 1), uncertainty, level)

    values, categories = np.stack([average(point) for point in product(*grid.values())], 1), parameters.categories
    axes = list(grid.items()) or [("", [""])]
    if categories.family == "binary":
        values = values[1]
    else:
        axes.insert(0, (categories.response, list(categories.labels)))
    index = pd.MultiIndex.from_product([own for _, own in axes], names=[name for name, _ in axes])
    return pd.DataFrame(values.reshape(len(index), -1), index, COLUMNS), [
        *[f"Averaged over the data's {listed(rest)}."] * bool(rest),
        *(f"At {name} = {', '.join(map(str, own))}." for name, own in at.items()),
    ]
