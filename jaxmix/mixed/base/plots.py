"""Diagnostic plots of a mixed model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.numerics.arrays import Floats
from jaxmix.results.lettering import add_legend
from jaxmix.results.plots import COLOURS, GREY, Plot, draw_intervals, figure, label_ticks, panels

_MOST_LABELLED = 40
_NAMED_GROUPS = 3
_TREND_BINS = 12


def caterpillar(ranef: Mapping[str, pd.DataFrame], sd: Mapping[str, pd.DataFrame]) -> Plot:
    """Each group's conditional mode with its 95% interval, one panel per effect, sorted by the first effect."""
    tables = []
    for name, modes in ranef.items():
        reach = special.ndtri(0.975) * sd[name]
        for position, effect in enumerate(modes):
            # Panels share one order only where the labels show it.
            order = np.argsort(
                -modes.iloc[:, 0 if len(modes) <= _MOST_LABELLED else position].to_numpy(), kind="stable"
            )
            mode, half = modes[effect].iloc[order], reach[effect].iloc[order]
            table = pd.DataFrame({"estimate": mode, "lower": mode - half, "upper": mode + half})
            tables.append((f"{effect} | {name}", table))
    labelled = max((len(table) for _, table in tables if len(table) <= _MOST_LABELLED), default=0)
    with panels(len(tables), (3.2, max(2.6, 0.8 + 0.17 * labelled))) as (plot, grid):
        for axes, (title, table) in zip(grid, tables, strict=True):
            if len(table) <= _MOST_LABELLED:
                draw_intervals(axes, table)
            else:
                ranks = np.arange(len(table), 0, -1)
                axes.hlines(ranks, table["lower"], table["upper"], color=COLOURS[5], linewidth=0.6, rasterized=True)
                axes.plot(table["estimate"], ranks, ".", color=COLOURS[0], markersize=2, rasterized=True)
                axes.axvline(0, color=GREY, linewidth=0.8)
                axes.set_ylabel("Rank")
            axes.set(title=title, xlabel="Effect with 95% interval")
    return plot


def residuals(fitted: Floats, scaled: Floats) -> Plot:
    """The scaled residuals and their size against the fitted values, each with its means in bins."""
    bins = np.array_split(np.argsort(fitted), max(2, min(_TREND_BINS, len(fitted) // 20)))
    shown = {"Residual / σ": scaled, "√|Residual / σ|": np.sqrt(np.abs(scaled))}
    with figure(1, 2, size=(8.0, 3.4)) as (plot, grid):
        grid[0, 0].axhline(0, color=GREY, linewidth=0.8)
        for axes, (label, values), title in zip(grid[0], shown.items(), ["Trend", "Spread"], strict=True):
            _scatter(axes, fitted, values)
            trend = [[column[rows].mean() for rows in bins] for column in (fitted, values)]
            axes.plot(*trend, color=COLOURS[1], label="Binned mean")
            axes.set(xlabel="Fitted value", ylabel=label, title=title)
        plot.legend(handles=grid[0, 1].lines[-1:], loc="outside upper right")
    return plot


def qq(scaled: Floats, ranef: Mapping[str, pd.DataFrame]) -> Plot:
    """Normal quantile plots of the residuals and of each effect's conditional modes."""
    samples = {"Residual / σ": scaled}
    samples |= {f"{effect} | {name}": modes.to_numpy() for name in ranef for effect, modes in ranef[name].items()}
    with panels(len(samples), (3.1, 2.9)) as (plot, grid):
        for axes, (title, values) in zip(grid, samples.items(), strict=True):
            normal = special.ndtri((np.arange(len(values)) + 0.5) / len(values))
            low, high = np.quantile(values, [0.25, 0.75])
            line = (low + high) / 2 + normal[[0, -1]] * (high - low) / (2 * special.ndtri(0.75))
            axes.plot(normal[[0, -1]], line, color=GREY, linewidth=0.8)
            _scatter(axes, normal, np.sort(values))
            axes.set(title=title, xlabel="Normal quantile", ylabel="Sample quantile")
    return plot


def influence(distances: pd.Series) -> Plot:
    """Cook's distance of each group, largest first. Of many groups only the largest are named."""
    distances = distances.sort_values(ascending=False)
    is_labelled, ranks = len(distances) <= _MOST_LABELLED, np.arange(len(distances))
    with figure(size=(5.0, 1.1 + 0.17 * len(distances) if is_labelled else 3.4)) as (plot, grid):
        axes = grid[0, 0]
        axes.hlines(ranks, 0, distances, color=COLOURS[0], linewidth=1.0)
        if is_labelled:
            axes.plot(distances, ranks, "o", color=COLOURS[0], markersize=4)
            label_ticks(axes.set_yticks, distances.index)
        else:
            largest = distances.head(_NAMED_GROUPS)
            dots = [axes.plot(value, rank, "o", color=COLOURS[1 + rank])[0] for rank, value in enumerate(largest)]
            add_legend(plot, dots, [str(level) for level in largest.index], "Largest")
            axes.set_ylabel("Rank")
        axes.set(xlabel="Cook's distance", title=f"Influence of each {distances.index.name}", xlim=(0, None))
        axes.invert_yaxis()
    return plot


def _scatter(axes: Any, x: Floats, y: Floats) -> None:
    many = len(x) > 2000
    style = {"markersize": 1.5 if many else 3.5, "alpha": 0.25 if many else 0.7, "markeredgewidth": 0}
    axes.plot(x, y, "o", color=COLOURS[0], rasterized=many, **style)
