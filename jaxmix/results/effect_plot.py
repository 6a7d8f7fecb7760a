"""The effect plot: what a fit predicts along one predictor, for each value of another, with the data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import positions
from jaxmix.errors import ModelError, check_choice
from jaxmix.inference.wald import check_level
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.curves import DrawData, Key, on_axis, plot_curves
from jaxmix.results.plots import Plot
from jaxmix.results.reported import Effect, Observed

_POINTS = 41
_FEW_VALUES = 5
_MOST_BINS = 10
_LEAST_IN_A_BIN = 15
_ENOUGH_TRIALS = 5
_DOTS = {60: (18, 0.6), 300: (11, 0.35), 2000: (8, 0.2), np.inf: (3, 0.1)}  # Size and opacity, by the most rows.

Predictors = Mapping[str, Sequence[Any] | None]
"""The levels of each factor, and None for a numeric predictor."""


def plot_effect(
    predictors: Predictors,
    frame: pd.DataFrame,
    compute: Callable[..., Effect],
    /,
    x: str | None = None,
    by: str | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    data: bool = True,
    level: float = 0.95,
    ax: Any = None,
    **options: Any,
) -> Plot:
    """`compute` takes the grid of `by` and `x`, the values `at` which others are held, the level and the options."""
    check_level(level)
    if not isinstance(at, Mapping | None):
        raise ModelError(f"at must be a dict from column to values, as in {{'dose': [0, 10]}}, not {at!r}.")
    given = {name: _as_list(name, values) for name, values in (at or {}).items()}
    x = _choose(predictors, frame, x, by)
    grid = {name: given.pop(name, []) or _values(frame[name], predictors[name], name == x) for name in (by, x) if name}
    effect = compute(grid, given, level, **options)
    curves, observed = effect.curves, effect.observed if data else None
    is_line = x is not None and predictors[x] is None and len(grid[x]) > 1
    depth = curves.index.nlevels
    notes, points = [f"{'Bands' if is_line else 'Bars'} are {100 * level:g}% intervals of the mean."], None
    if observed is not None:
        factors = {name: values for name, values in given.items() if predictors.get(name) is not None}
        points = _Points(observed, frame, grid, factors, {name for name in grid if predictors[name] is None})
        notes.append("Rings are observed proportions." if points.is_binned else "Dots are the data.")
        notes += [f"Each row goes with the nearest value of {by}."] * (by in points.numeric)
    return plot_curves(
        curves,
        depth - 1,
        [0] * (depth > 1),
        is_line=is_line,
        label=effect.label,
        notes=[*notes, *effect.notes],
        draw_data=points.drawer(is_line) if points else None,
        ax=ax,
    )


def _as_list(name: str, values: Any) -> list[Any]:
    found = list(dict.fromkeys(values)) if np.iterable(values) and not isinstance(values, str) else [values]
    if not found or pd.isna(found).any():
        raise ModelError(f"at['{name}'] must hold one or more values, and none that is missing.")
    return found


def _choose(predictors: Predictors, frame: pd.DataFrame, x: str | None, by: str | None) -> str | None:
    """By default, `x` is the predictor with the most values."""
    for name in (name for name in (x, by) if name is not None):
        if not predictors:
            raise ModelError(f"The model has no predictors, so its predictions do not change with '{name}'.")
        check_choice("predictor", name, predictors)
    if x is None and predictors:
        x = max([name for name in predictors if name != by] or predictors, key=lambda name: frame[name].nunique())
    if by is not None and by == x:
        raise ModelError(f"x and by must be different predictors, but both are '{x}'.")
    return x


def _values(column: pd.Series, levels: Sequence[Any] | None, is_x: bool) -> list[Any]:
    """A factor's levels. A numeric `x` runs across its range, and a numeric `by` takes its quartiles."""
    if levels is not None:
        return list(levels)
    distinct = column.dropna().drop_duplicates().sort_values()
    if is_x:
        even = distinct.iloc[[0, -1]].quantile(np.linspace(0, 1, _POINTS))
        # Whole numbers may enter the model as cases, as in I(x == 3), so each has to be on the curve.
        return sorted({*even, *(distinct if len(distinct) < _POINTS else ())})
    return list(distinct if len(distinct) <= _FEW_VALUES else column.quantile([0.25, 0.5, 0.75]).drop_duplicates())


class _Points:
    """The data of an effect plot. Rows at a level of a factor that the plot does not show are left out."""

    def __init__(
        self,
        observed: Observed,
        frame: pd.DataFrame,
        grid: Mapping[str, list[Any]],
        held: Mapping[str, list[Any]],
        numeric: set[str],
    ) -> None:
        self._observed, self._frame, self._grid, self.numeric = observed, frame, grid, numeric
        self._places = [_places(frame[name], values, name in numeric) for name, values in grid.items()]
        others = [_places(frame[name], values, False) for name, values in held.items()]
        self._shown = np.all([np.isfinite(observed.values), *(own >= 0 for own in [*self._places, *others])], axis=0)
        few_trials = observed.trials is not None and np.median(observed.trials) < _ENOUGH_TRIALS
        self.is_binned = bool(observed.categories or few_trials)

    def drawer(self, is_line: bool) -> DrawData:
        names, (values, trials, categories) = list(self._grid), self._observed
        along = self._places[-1] if names else np.zeros(len(values), int)
        along = on_axis(self._frame[names[-1]]) if is_line else along
        trials = np.ones(len(values)) if trials is None else trials

        def draw(axes: Any, panel: Key, series: Key, ticks: pd.Series, colour: str) -> None:
            group = panel if categories else series
            rows = self._shown & (trials > 0)
            rows &= self._places[0] == pd.Index(self._grid[names[0]]).get_loc(group[0]) if group else True
            x, y = along[rows], (values == categories[series[0]] if categories else values)[rows]
            x = x if is_line else (ticks.reindex(self._grid[names[-1]]) if names else ticks).to_numpy()[x]
            if self.is_binned:
                rings = {"facecolors": "none", "edgecolors": colour, "linewidths": 0.9, "zorder": 3}
                axes.scatter(*_shares(x, y, trials[rows], is_line), 34, **rings)
            else:
                count = self._shown.sum()
                size, alpha = next(style for most, style in _DOTS.items() if count <= most)
                x = x if is_line else x + _beside_the_bar(len(x))
                axes.scatter(x, y, size, color=colour, alpha=alpha, linewidths=0, rasterized=count > 2000, zorder=1)

        return draw


def _beside_the_bar(count: int) -> Floats:
    """Jitter that leaves the middle to the estimate and its interval, which the dots would hide."""
    jitter = np.random.default_rng(0).uniform(-0.035, 0.035, count)
    return jitter + np.copysign(0.025, jitter)


def _places(column: pd.Series, values: list[Any], is_numeric: bool) -> Ints:
    """Each row's place among the `values`: that of the nearest number, or of its own level. −1 is none."""
    if not is_numeric:
        return positions(pd.Index(column), pd.Index(values))
    index = pd.Index(values)
    order, own = index.argsort(), on_axis(column)
    ordered = on_axis(index[order])
    nearest = order[np.searchsorted(ordered[:-1] + np.diff(ordered) / 2, own)]
    return np.where(column.isna(), -1, nearest)


def _shares(x: Any, y: Floats, trials: Floats, is_line: bool) -> tuple[Any, Floats]:
    """The share at each value of x or, if it has many, in bins of about equal size."""
    distinct, codes, counts = np.unique(x, return_inverse=True, return_counts=True)
    if is_line and len(distinct) > 2 * _MOST_BINS:
        bins = np.clip(len(x) // _LEAST_IN_A_BIN, 2, _MOST_BINS)
        codes = np.unique((np.cumsum(counts) - counts / 2) * bins // len(x), return_inverse=True)[1][codes]
        distinct = pd.Series(x).groupby(codes).mean().to_numpy()
    return distinct, np.bincount(codes, y * trials) / np.bincount(codes, trials)
