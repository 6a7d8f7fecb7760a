"""Plots that check a fit."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from jaxmix.results.plots import COLOURS, GREY, Plot, add_key, figure


def plot_residuals(table: pd.DataFrame, response: str, ax: Any) -> Plot:
    """The residuals of `diagnostics` against the predictions and in the order of the runs, with outliers named."""
    table = table.sort_values("run")
    outliers = table[table["outlier"]]
    with figure(1, 2, size=(8.5, 3.4), sharey=True, ax=ax) as (plot, grid):
        for axes, along, label in zip(grid[0], ["fitted", "run"], [f"Predicted {response}", "Run"], strict=True):
            axes.axhline(0, color=GREY, linewidth=0.8)
            if along == "run":
                axes.plot(table[along], table["residual"], color=GREY, linewidth=0.6)
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.plot(table[along], table["residual"], "o", color=COLOURS[0], markersize=4)
            axes.plot(outliers[along], outliers["residual"], "D", color=COLOURS[1], markersize=6, label="outlier")
            for x, y, run in zip(outliers[along], outliers["residual"], outliers["run"], strict=True):
                axes.annotate(f"run {run}", (x, y), (0, 7), textcoords="offset points", ha="center", color=COLOURS[1])
            axes.set_xlabel(label)
            axes.margins(0.07, 0.12)
        grid[0, 0].set_ylabel("Residual")
        if len(outliers):
            add_key(plot, grid, ax, "lower right")
        if ax is None:
            plot.suptitle(f"Residuals of {response}")
    return plot


def plot_box_cox(profile: pd.Series, cutoff: float, level: float, response: str, ax: Any) -> Plot:
    """The log-likelihood of each power."""
    inside = profile[profile >= cutoff]
    with figure(size=(5.5, 3.5), ax=ax) as (plot, grid):
        axes = grid[0, 0]
        axes.axvspan(
            *inside.index[[0, -1]], color=COLOURS[0], alpha=0.2, linewidth=0, label=f"{level * 100:g}% interval"
        )
        axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--", label="no transformation")
        axes.plot(profile, color=COLOURS[0])
        axes.plot(profile.idxmax(), np.max(profile), "o", color=COLOURS[1], label=f"best: {profile.idxmax():g}")
        axes.set(xlabel="Power (0 is the logarithm)", ylabel="Log-likelihood", title=f"Box-Cox check of {response}")
        add_key(plot, grid, ax, "lower center", ncols=3)
    return plot
