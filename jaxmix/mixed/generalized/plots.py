"""The diagnostic plot of a generalized mixed model."""

from typing import Any

import numpy as np
from scipy import special

from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.plots import COLOURS, GREY, Plot, add_key, figure

_MANY = 1000


def residuals(shares: Floats, fixed: Floats, bins: Ints, link: str, ax: Any) -> Plot:
    """The simulated residuals against uniform quantiles, and against the fixed part with their means in bins."""
    many = len(shares) > _MANY
    dots = {"markersize": 2 if many else 3.5, "alpha": 0.35 if many else 0.7, "markeredgewidth": 0, "rasterized": many}
    counts, band = np.bincount(bins), special.kolmogi(0.05) / np.sqrt(len(shares))
    with figure(1, 2, size=(8.0, 3.8), ax=ax) as (plot, grid):
        left, right = grid[0]
        left.fill_between([0, 1], [-band, 1 - band], [band, 1 + band], color=GREY, alpha=0.25, lw=0, label="95% band")
        left.plot((np.arange(len(shares)) + 0.5) / len(shares), np.sort(shares), "o", **dots)
        left.set(title="Distribution", xlabel="Uniform quantile", ylabel="Simulated residual", xlim=(0, 1))
        right.axhline(0.5, color=GREY, linewidth=0.8)
        right.plot(fixed, shares, "o", **dots)
        centres, means = (np.bincount(bins, values) / counts for values in (fixed, shares))
        reach = special.ndtri(0.975) / np.sqrt(12 * counts)
        right.errorbar(
            centres, means, reach, fmt="o-", markersize=4, color=COLOURS[1], label="Binned mean, 95% interval"
        )
        right.set(title="Trend", xlabel=f"Fixed part of the prediction, {link} scale")
        for axes in grid[0]:
            axes.set_ylim(-0.02, 1.02)
        add_key(plot, grid, ax, "upper right", ncols=2)
    return plot
