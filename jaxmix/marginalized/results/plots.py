"""The plot of marginal probabilities."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import is_numeric
from jaxmix.errors import ModelError, SizeLimitError, check_choice
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.results.prediction import intervals, probabilities_and_gradient
from jaxmix.numerics.arrays import Floats
from jaxmix.results.lettering import add_legend
from jaxmix.results.plots import COLOURS, Plot, label_ticks, panels, side_by_side
from jaxmix.results.summary import format_value

MOST_PANELS = 12

_POINTS = 25


def plot_probabilities(
    parameters: Parameters,
    frame: pd.DataFrame,
    response: str,
    estimates: Floats,
    covariance: Floats,
    x: str | None,
    by: str | None,
    level: float,
) -> Plot:
    """Set `x` and `by` to each of their values in every row of the data, and draw the average probabilities."""
    covariates, time = parameters.terms.formula.predictor_columns, parameters.terms.panel.time
    factors = {
        name
        for name in covariates
        if name in parameters.terms.regressions["mean"].design.levels or not is_numeric(frame[name])
    }
    if x is None and covariates:
        others = [name for name in covariates if name != by] or list(covariates)
        x = time if time in others else max(others, key=lambda name: frame[name].nunique())
    for name in filter(None, [x, by]):
        if not covariates:
            raise ModelError(f"The formula has no covariates, so the probabilities do not change with '{name}'.")
        check_choice("covariate", name, covariates)
    if by is not None and by == x:
        raise ModelError(f"x and by must be different covariates, but both are '{x}'.")
    points, groups = _values(frame, factors, x, _POINTS), _values(frame, factors, by, 3)
    is_line = x is not None and x not in factors and len(points) > 2
    labels = parameters.categories.labels
    is_binary = parameters.structure.family == "binary"
    if len(groups) > MOST_PANELS:
        raise SizeLimitError(f"'{by}' has {len(groups)} levels, past the limit of {MOST_PANELS} in one plot.")
    rest = [name for name in covariates if name not in (x, by)]
    distinct = frame[rest].value_counts(normalize=True, sort=False).loc[lambda s: s > 0] if rest else pd.Series([1.0])
    base = distinct.index.to_frame(index=False) if rest else pd.DataFrame(index=[0])

    def average(settings: dict[Any, Any]) -> Floats:
        rows = base.assign(**{name: value for name, value in settings.items() if name is not None})
        p, gradient = probabilities_and_gradient(parameters, estimates, rows)
        return intervals(distinct.to_numpy() @ p, np.tensordot(distinct.to_numpy(), gradient, 1), covariance, level)

    # By panel, curve and point. A binary response has one panel, with a curve for each value of `by`.
    curves = np.array([[average({x: point, by: group}) for point in points] for group in groups]).swapaxes(1, 2)
    curves = curves[None, :, 1] if is_binary else curves
    if isinstance(points[0], pd.Timedelta):  # Matplotlib draws dates, but no durations.
        points, x = [point / pd.Timedelta(days=1) for point in points], f"{x}, in days"
    titles = [""] if is_binary or by is None else [f"{by} = {_short(group)}" for group in groups]
    width = max(5.0 if len(titles) == 1 else 3.2, 0 if is_line else 0.25 * len(points))
    with panels(len(titles), (width, 3.7 if len(titles) == 1 else 3.0), sharey=True) as (plot, grid):
        for axes, title, panel in zip(grid, titles, curves, strict=True):
            lines = [_draw(axes, points, curve, is_line, k, len(panel)) for k, curve in enumerate(panel)]
            axes.set(xlabel=x or "", title=title)
            axes.set_ylabel(f"Probability with {level:.0%} interval" if axes.get_subplotspec().is_first_col() else "")
        plot.suptitle(f"Marginal probability of {response}{f' = {labels[1]}' if is_binary else ''}")
        if not is_binary:
            add_legend(plot, lines, list(labels))
        elif by is not None:
            add_legend(plot, lines, [_short(group) for group in groups], by)
    return plot


def _values(frame: pd.DataFrame, factors: set[str], name: str | None, count: int) -> list[Any]:
    """A column's distinct values, or of one that has many, `count` points across its range or a few quantiles."""
    if name is None:
        return [None]
    column = frame[name]
    distinct = column.drop_duplicates().sort_values()
    if name in factors or len(distinct) <= max(count, 5):
        return list(distinct)
    if count == _POINTS:
        return list(distinct.iloc[[0, -1]].quantile(np.linspace(0, 1, count)))
    return list(column.quantile(np.arange(1, count + 1) / (count + 1)).drop_duplicates())


def _short(value: Any) -> str:
    return format_value(value, 4).removesuffix(" 00:00:00")


def _draw(axes: Any, points: list[Any], curve: Floats, is_line: bool, number: int, count: int) -> Any:
    """Draw one of a panel's `count` curves, and return its key for the legend."""
    estimate, _, lower, upper = curve.T
    repeats = number // len(COLOURS) % 2
    if is_line:
        (line,) = axes.plot(points, estimate, "--" if repeats else "-")
        axes.fill_between(points, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
        return line
    places = np.arange(len(points)) + side_by_side(number, count)
    (line,) = axes.plot(places, estimate, "s" if repeats else "o", markersize=4)
    axes.vlines(places, lower, upper, color=line.get_color())
    axes.set_xlim(-0.5, len(points) - 0.5)
    label_ticks(axes.set_xticks, ["" if point is None else _short(point) for point in points])
    return line
