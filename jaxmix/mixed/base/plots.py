"""Diagnostic plots of a mixed model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.errors import check_choice
from jaxmix.inference.wald import wald_table
from jaxmix.numerics.arrays import Floats
from jaxmix.results.lettering import add_legend, wrapped
from jaxmix.results.plots import COLOURS, GREY, Plot, add_key, draw_intervals, figure, label_ticks, panels

_MOST_LABELLED = 40
_MOST_IN_A_CATERPILLAR = 150
_LEAST_LINE, _LEAST_GIVEN_LINE = 0.11, 0.05  # Inches for a label, in a figure of our own and in the user's.
_NAMED_GROUPS = 3
_TREND_BINS = 12


def caterpillar(
    ranef: Mapping[str, pd.DataFrame],
    sd: Mapping[str, pd.DataFrame],
    *,
    effect: str | None = None,
    level: float = 0.95,
    ax: Any = None,
) -> Plot:
    """Each group's conditional mode with its interval, one panel per effect, sorted by the first effect.

    Where the groups are too many to label, each panel is sorted by itself and names its highest and lowest.
    """
    if effect is not None:
        check_choice("effect", effect, dict.fromkeys(name for modes in ranef.values() for name in modes))
        ranef = {name: modes[[effect]] for name, modes in ranef.items() if effect in modes}
    shown = [(name, own) for name, modes in ranef.items() for own in modes]
    labelled = max((len(modes) for modes in ranef.values() if len(modes) <= _MOST_IN_A_CATERPILLAR), default=0)
    height = max(2.6, 0.8 + max(0.17 * min(labelled, _MOST_LABELLED), _LEAST_LINE * labelled))
    with panels(len(shown), (3.2, height), ax=ax) as (plot, grid):
        for axes, (name, own) in zip(grid, shown, strict=True):
            modes = ranef[name]
            line = (height - 0.8 if ax is None else axes.bbox.height / plot.dpi) / len(modes)
            has_labels = len(modes) <= _MOST_IN_A_CATERPILLAR and line >= _LEAST_GIVEN_LINE
            table = wald_table(modes.index, modes[own].to_numpy(), sd[name][own].to_numpy(), level=level)
            table = table.iloc[np.argsort(-(modes.iloc[:, 0] if has_labels else modes[own]).to_numpy(), kind="stable")]
            if has_labels:
                draw_intervals(axes, table)
                axes.tick_params(axis="y", labelsize=min(9.0, 64 * line))
            else:
                _draw_ranks(axes, table)
            axes.set(title=f"{own} | {name}", xlabel=f"Effect with {100 * level:g}% interval")
    return plot


def _draw_ranks(axes: Any, table: pd.DataFrame) -> None:
    ranks = np.arange(len(table), 0, -1)
    axes.hlines(ranks, table["lower"], table["upper"], color=COLOURS[5], linewidth=0.6, rasterized=True)
    axes.plot(table["estimate"], ranks, ".", color=COLOURS[0], markersize=2, rasterized=True)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set_ylabel("Rank")
    # The curve leaves these two corners empty.
    corners = {"Highest": (0.02, 0.98, "left", "top"), "Lowest": (0.98, 0.02, "right", "bottom")}
    for (title, (x, y, ha, va)), levels in zip(corners.items(), [table.index, table.index[::-1]], strict=True):
        names = [wrapped(str(level), 1.3) for level in levels[:_NAMED_GROUPS]]
        axes.text(x, y, "\n".join([f"{title}:", *names]), ha=ha, va=va, fontsize=7, transform=axes.transAxes)


def residuals(fitted: Floats, scaled: Floats, ax: Any) -> Plot:
    """The scaled residuals and their size against the fitted values, each with its means in bins."""
    bins = np.array_split(np.argsort(fitted), max(2, min(_TREND_BINS, len(fitted) // 20)))
    shown = {"Residual / σ": scaled, "√|Residual / σ|": np.sqrt(np.abs(scaled))}
    with figure(1, 2, size=(8.0, 3.4), ax=ax) as (plot, grid):
        grid[0, 0].axhline(0, color=GREY, linewidth=0.8)
        for axes, (label, values), title in zip(grid[0], shown.items(), ["Trend", "Spread"], strict=True):
            _scatter(axes, fitted, values)
            trend = [[column[rows].mean() for rows in bins] for column in (fitted, values)]
            axes.plot(*trend, color=COLOURS[1], label="Binned mean")
            axes.set(xlabel="Fitted value", ylabel=label, title=title)
        add_key(plot, grid, ax, "upper right")
    return plot


def qq(scaled: Floats, ranef: Mapping[str, pd.DataFrame], ax: Any) -> Plot:
    """Normal quantile plots of the residuals and of each effect's conditional modes."""
    samples = {"Residual / σ": scaled}
    samples |= {f"{effect} | {name}": modes.to_numpy() for name in ranef for effect, modes in ranef[name].items()}
    with panels(len(samples), (3.1, 2.9), ax=ax) as (plot, grid):
        for axes, (title, values) in zip(grid, samples.items(), strict=True):
            normal = special.ndtri((np.arange(len(values)) + 0.5) / len(values))
            low, high = np.quantile(values, [0.25, 0.75])
            line = (low + high) / 2 + normal[[0, -1]] * (high - low) / (2 * special.ndtri(0.75))
            axes.plot(normal[[0, -1]], line, color=GREY, linewidth=0.8)
            _scatter(axes, normal, np.sort(values))
            axes.set(title=title, xlabel="Normal quantile", ylabel="Sample quantile")
    return plot


def influence(distances: pd.Series, ax: Any) -> Plot:
    """Cook's distance of each group, largest first. Of many groups only the largest are named."""
    distances = distances.sort_values(ascending=False)
    is_labelled, ranks = len(distances) <= _MOST_LABELLED, np.arange(len(distances))
    with figure(size=(5.0, 1.1 + 0.17 * len(distances) if is_labelled else 3.4), ax=ax) as (plot, grid):
        axes = grid[0, 0]
        axes.hlines(ranks, 0, distances, color=COLOURS[0], linewidth=1.0)
        if is_labelled:
            axes.plot(distances, ranks, "o", color=COLOURS[0], markersize=4)
            label_ticks(axes.set_yticks, distances.index)
        else:
            largest = distances.head(_NAMED_GROUPS)
            dots = [axes.plot(value, rank, "o", color=COLOURS[1 + rank])[0] for rank, value in enumerate(largest)]
            add_legend(plot, dots, [str(level) for level in largest.index], "Largest", ax)
            axes.set_ylabel("Rank")
        axes.set(xlabel="Cook's distance", title=f"Influence of each {distances.index.name}", xlim=(0, None))
        axes.invert_yaxis()
    return plot


def _scatter(axes: Any, x: Floats, y: Floats) -> None:
    many = len(x) > 2000
    style = {"markersize": 1.5 if many else 3.5, "alpha": 0.25 if many else 0.7, "markeredgewidth": 0}
    axes.plot(x, y, "o", color=COLOURS[0], rasterized=many, **style)
