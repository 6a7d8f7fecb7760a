"""Plots of what the fits predict: profiles and contours."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from jaxmix.data.params import check_keys
from jaxmix.errors import ModelError, check_choice, silenced
from jaxmix.results.plots import COLOURS, GREY, Plot, figure, label_ticks, panels
from jaxmix.results.summary import format_value
from jaxmix.screening.experiment.factors import Coding
from jaxmix.screening.results.region import common_factors, number_of, used_factors
from jaxmix.screening.results.regression import Regression

_PANELS_IN_A_ROW = 4
_MOST_CONTOURED = 4
_STEPS = np.linspace(-1, 1, 41)


def plot_profiles(fits: Mapping[str, Regression], at: Mapping[str, Any]) -> Plot:
    """A panel for each response and each factor in any model, with a 95% confidence band for the mean response."""
    factors, used = common_factors(fits), used_factors(fits)
    held = _held(fits, at)
    shown = [factor for name, factor in factors.items() if name in used] or list(factors.values())
    here = {name: fit.predict(held).iloc[0] for name, fit in fits.items()}
    layout = (
        panels(len(shown), (2.5, 2.5), _PANELS_IN_A_ROW, sharey=True)
        if len(fits) == 1
        else figure(len(fits), len(shown), (0.6 + 2.4 * len(shown), 0.6 + 1.9 * len(fits)), sharey="row")
    )
    with layout as (plot, grid), silenced():
        for row, (name, fit) in zip(grid.reshape(len(fits), -1), fits.items(), strict=True):
            for axes, factor in zip(row, shown, strict=True):
                settings = [factor.setting(coded) for coded in (_STEPS[[0, -1]] if factor.two_level else _STEPS)]
                line = fit.predict(pd.DataFrame({**held, factor.name: settings}), interval="confidence")
                _draw_profile(axes, factor, line)
                axes.axhline(here[name], color=GREY, linewidth=0.6)
                axes.plot(_position(fits, factor, held), here[name], "o", color=COLOURS[1])
                if len(fits) == 1 or axes.get_subplotspec().is_last_row():
                    axes.set_xlabel(f"{factor.name} = {format_value(held[factor.name], 4)}")
                if axes.get_subplotspec().is_first_col():
                    axes.set_ylabel(name if len(fits) == 1 else f"{name} = {format_value(here[name], 4)}")
        alone = [f"Predicted {name}: {format_value(value)}" for name, value in here.items()]
        plot.suptitle(f"{alone[0] if len(fits) == 1 else 'Predictions'}, with 95% confidence bands")
    return plot


def _held(fits: Mapping[str, Regression], at: Mapping[str, Any]) -> dict[str, Any]:
    """The settings `at`, and for the other factors the middle or the first level."""
    factors = common_factors(fits)
    check_keys(at, "at", [], [*factors, *(fit.model.runs.block for fit in fits.values() if fit.model.runs.block)])
    return {**{name: f.setting(-1 if f.two_level else 0) for name, f in factors.items()}, **at}


def _position(fits: Mapping[str, Regression], factor: Coding, held: Mapping[str, Any]) -> float:
    """Where a held setting lies on its axis. Two levels are drawn at 0 and 1."""
    value = number_of(fits, factor, held[factor.name])
    return float((factor.code([value])[0] + 1) / 2 if factor.two_level else value)


def _draw_profile(axes: Any, factor: Coding, line: pd.DataFrame) -> None:
    if factor.two_level:
        axes.vlines([0, 1], line["lower"], line["upper"], color=COLOURS[0])
        axes.plot([0, 1], line["estimate"], "o:", color=COLOURS[0], markersize=4)
        label_ticks(axes.set_xticks, [format_value(factor.setting(end)) for end in (-1, 1)])
        axes.set_xlim(-0.4, 1.4)
    else:
        along = factor.middle + factor.half_range * _STEPS
        axes.fill_between(along, line["lower"], line["upper"], color=COLOURS[0], alpha=0.2, linewidth=0)
        axes.plot(along, line["estimate"], color=COLOURS[0])
        _mark_levels(axes.set_xticks, factor)


def _mark_levels(set_ticks: Any, factor: Coding) -> None:
    if factor.origin is None:
        levels = [factor.low, factor.middle, factor.high]
        set_ticks(levels, [format_value(level, 7) for level in levels])
    else:
        set_ticks([factor.low, factor.high], [str(factor.setting(end)) for end in (-1, 1)], fontsize="x-small")


def plot_contour(fit: Regression, x: str | None, y: str | None, at: Mapping[str, Any], ax: Any) -> Plot:
    """The prediction over pairs of factors, on one scale of colours."""
    fits, pairs = {fit.name: fit}, _pairs(fit, x, y)
    held = _held(fits, at)
    fit.predict(held)  # Any warning of extrapolation is given once, here.
    surfaces = []
    for across, up in pairs:
        x_settings, y_settings = ([factor.setting(coded) for coded in _STEPS] for factor in (across, up))
        points = {across.name: x_settings * len(_STEPS), up.name: [one for one in y_settings for _ in _STEPS]}
        with silenced():
            surfaces.append(fit.predict(pd.DataFrame(held | points)).to_numpy().reshape(len(_STEPS), -1))
    levels = MaxNLocator(12).tick_values(np.min(surfaces), np.max(surfaces))
    with panels(len(pairs), (4.6, 3.8) if len(pairs) == 1 else (3.0, 2.7), ax=ax) as (plot, grid):
        for axes, (across, up), values in zip(grid, pairs, surfaces, strict=True):
            mesh = [factor.middle + factor.half_range * _STEPS for factor in (across, up)]
            filled = axes.contourf(*mesh, values, levels, cmap="viridis")
            axes.contour(*mesh, values, levels, colors="white", linewidths=0.4, linestyles="solid")
            if across.name in at and up.name in at:
                point = [_position(fits, factor, held) for factor in (across, up)]
                axes.plot(*point, "o", color=COLOURS[1], markeredgecolor="white", clip_on=False, zorder=5)
            _mark_levels(axes.set_xticks, across)
            _mark_levels(axes.set_yticks, up)
            axes.set(xlabel=across.name, ylabel=up.name)
        plot.colorbar(filled, ax=list(grid), label=fit.name)
        varied = set.intersection(*({across.name, up.name} for across, up in pairs))
        used = used_factors(fits) - varied
        others = [f"{name} = {format_value(value, 4)}" for name, value in held.items() if name in used]
        title = f"Predicted {fit.name}" + f", other factors at {', '.join(others)}" * bool(others)
        (plot.suptitle if ax is None else grid[0].set_title)(title)
    return plot


def _pairs(fit: Regression, x: str | None, y: str | None) -> list[tuple[Coding, Coding]]:
    """The pairs that have the named factors, filled up from the continuous ones that move the response most."""
    factors = {factor.name: factor for factor in fit.model.runs.planned}
    for name in (name for name in (x, y) if name is not None):
        check_choice("factor", name, factors)
        if factors[name].two_level:
            raise ModelError(f"Factor '{name}' has only two levels, so it has no contours. Set it with `at`.")
    if x is not None and x == y:
        raise ModelError(f"A contour plot needs two different factors, not '{x}' twice.")
    reach = dict(zip(factors, np.abs(fit.surface.linear) + np.abs(fit.surface.quadratic).sum(axis=1), strict=True))
    ranked = sorted((name for name in factors if not factors[name].two_level), key=lambda name: -reach[name])
    if len(ranked) < 2:
        raise ModelError("A contour plot needs two factors with more than two levels. Use plot_profile.")
    leading = ranked[: int(np.clip(sum(reach[name] > 0 for name in ranked), 2, _MOST_CONTOURED))]
    leading = [name for name in factors if name in leading]
    names = [(x or other, y or other) for other in leading if other not in (x, y)]
    names = [(x, y)] if x and y else names if x or y else list(combinations(leading, 2))
    return [(factors[across], factors[up]) for across, up in names]
