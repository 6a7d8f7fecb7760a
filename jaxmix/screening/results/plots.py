"""Plots of a design and of its analysis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.numerics.arrays import Floats
from jaxmix.results.plots import COLOURS, GREY, Plot, add_key, draw_intervals, figure, label_ticks
from jaxmix.screening.experiment.split import orthonormal, without
from jaxmix.screening.results.paths import Selection

_MOST_LABELLED = 70
_KIND_LABELS = {"main": "main effects", "interaction": "interactions", "quadratic": "squares"}


def plot_correlations(correlations: pd.DataFrame, kinds: Sequence[str], ax: Any) -> Plot:
    """A map of absolute correlations, with lines between the kinds of term."""
    count = len(kinds)
    side = float(np.clip(2.5 + 0.12 * count, 5, 10)) if count <= _MOST_LABELLED else 7.0
    starts = np.array([kinds.index(kind) for kind in dict.fromkeys(kinds)])
    with figure(size=(side + 1, side), ax=ax) as (plot, grid):
        axes = grid[0, 0]
        image = axes.imshow(correlations.abs().to_numpy(), cmap="Blues", vmin=0, vmax=1)
        for start in starts[1:]:
            axes.axhline(start - 0.5, color=GREY, linewidth=0.8)
            axes.axvline(start - 0.5, color=GREY, linewidth=0.8)
        for set_ticks in (axes.set_xticks, axes.set_yticks):
            if count <= _MOST_LABELLED:
                label_ticks(set_ticks, correlations.index)
            else:
                set_ticks(
                    (starts + np.append(starts[1:], count) - 1) / 2,
                    [_KIND_LABELS[kind] for kind in dict.fromkeys(kinds)],
                )
        axes.tick_params(length=0, labelsize=7 if count <= _MOST_LABELLED else 9)
        axes.tick_params(axis="x", labelrotation=90)
        axes.spines[:].set(visible=True, color=GREY)
        axes.set_title("Correlations between terms")
        plot.colorbar(image, ax=axes, shrink=0.6, label="Absolute correlation")
    return plot


def plot_effects(fit: Selection, ax: Any) -> Plot:
    """The chosen terms by size, then each main effect left out, at the estimate it would get beside them."""
    runs = fit.model.runs
    chosen = fit.table().loc[fit.terms].sort_values("estimate", key=abs, ascending=False)
    others = without(runs.columns[runs.terms.main], orthonormal(runs.columns[fit.positions]))
    lengths = (others**2).sum(axis=1)
    estimates = pd.Series(others @ fit.response / np.where(lengths > 1e-9, lengths, np.nan), runs.terms.main_names)
    left_out = estimates.dropna().sort_values(key=abs, ascending=False)
    table = chosen.reindex([*chosen.index, *left_out.index])
    with figure(size=(6.0, 1.5 + 0.25 * len(table)), ax=ax) as (plot, grid):
        axes = grid[0, 0]
        draw_intervals(axes, table)
        if len(left_out):
            rows = np.arange(len(chosen), len(table))
            axes.plot(left_out, rows, "o", color=GREY, markerfacecolor="white", markersize=4, label="left out")
            add_key(plot, grid, ax, "lower right")
        axes.set(xlabel="Coded coefficient with 95% interval", title=f"Effects on {fit.name}")
    return plot


def plot_path(fit: Selection, ax: Any) -> Plot:
    """The steps of forward selection, or the two stages side by side."""
    if fit.model.method != "two_stage":
        with figure(size=(6.0, 1.5 + 0.25 * len(fit.path)), ax=ax) as (plot, grid):
            _draw_forward_path(grid[0, 0], fit, f"Selection path for {fit.name}")
        return plot
    with figure(1, 2, size=(9.0, max(3.5, 1.2 + 0.2 * len(fit.stage_one))), ax=ax) as (plot, grid):
        _draw_stage_one(grid[0, 0], fit)
        if fit.by_subsets:
            _draw_best_subsets(grid[0, 1], fit)
        else:
            _draw_forward_path(grid[0, 1], fit, "Stage two: forward selection")
    return plot


def _draw_forward_path(axes: Any, fit: Selection, title: str) -> None:
    """The criterion after each step."""
    path, name = fit.path, fit.model.options.criterion or "AICc"
    values, last = path[name.lower()].replace(np.inf, np.nan), int(path["accepted"].sum()) - 1
    steps = np.arange(len(path))
    axes.plot(values.iloc[last:], steps[last:], "o--", color=GREY, markerfacecolor="white")
    axes.plot(values.iloc[: last + 1], steps[: last + 1], "o-", color=COLOURS[0])
    axes.plot(values[last], last, "o", color=COLOURS[1], markersize=8, label="chosen")
    label_ticks(axes.set_yticks, [path["term"][0], *("+ " + path["term"][1:])])
    axes.set(ylim=(len(path) - 0.5, -0.5), xlabel=name, title=title)
    axes.legend()


def _draw_stage_one(axes: Any, fit: Selection) -> None:
    """The sizes of the main effects."""
    alpha = fit.model.options.alpha_main
    df = fit.error["df"] if fit.split else fit.chosen.stages.first.working.df
    first = fit.stage_one.assign(df=df).sort_values("estimate", key=abs, ascending=False)
    rows = np.arange(len(first))
    axes.barh(rows, first["estimate"].abs(), color=np.where(first["active"], COLOURS[0], GREY), height=0.6)
    if fit.error["df"]:
        cutoff = first["se"] * special.stdtrit(first["df"], 1 - alpha / 2)
        axes.vlines(cutoff, rows - 0.5, rows + 0.5, color=COLOURS[1], label=f"p = {alpha:g}")
        axes.legend(loc="lower right")
    label_ticks(axes.set_yticks, first.index)
    axes.set(ylim=(len(first) - 0.5, -0.5), xlabel="Size of the coded coefficient", title="Stage one: main effects")


def _draw_best_subsets(axes: Any, fit: Selection) -> None:
    """What the best subset of each size leaves, beside what would end the search."""
    path, options = fit.path[fit.path["df"] > 0], fit.model.options
    left_over = np.sqrt(path["rss"] / path["df"])
    enough = fit.scaled.scale * np.sqrt(fit.chosen.stages.first.enough[path.index] / path["df"])
    axes.plot(left_over, "o-", color=COLOURS[0])
    label = "error sd" if options.stop == "rmse" else f"p = {options.alpha_second:g}"
    axes.hlines(enough, path.index - 0.5, path.index + 0.5, color=COLOURS[1], label=label)
    axes.plot(left_over[path["chosen"]], "o", color=COLOURS[1], markersize=8, label="chosen")
    axes.set(xlabel="Number of second-order terms", xticks=path.index, title="Stage two: best subsets")
    axes.set(ylabel="Lack of fit, as an sd" if fit.split else "Residual sd", ylim=(-0.03 * left_over.max(), None))
    axes.legend()


def plot_prediction_variance(variances: Floats, ax: Any) -> Plot:
    """The fraction of the region in which the variance of a prediction is at most so large."""
    with figure(size=(5.5, 3.5), ax=ax) as (plot, grid):
        axes, shares = grid[0, 0], np.linspace(0, 1, 201)
        axes.plot(shares, np.quantile(variances, shares), color=COLOURS[0])
        axes.axhline(variances.mean(), color=GREY, linewidth=0.8, linestyle="--", label="average")
        axes.set(xlabel="Fraction of the region", ylabel="Variance, in units of the noise's", xlim=(0, 1))
        axes.set(title="Variance of the predicted mean", ylim=(0, None))
        axes.legend(loc="upper left")
    return plot
