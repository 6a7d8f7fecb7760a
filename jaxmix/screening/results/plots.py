"""Plots of a design and of its analysis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.params import check_keys
from jaxmix.results.plots import COLOURS, GREY, Plot, draw_intervals, figure, label_ticks, panels
from jaxmix.results.summary import format_value
from jaxmix.screening.experiment.split import orthonormal, without
from jaxmix.screening.results.paths import Selection

_MOST_LABELLED = 70
_PANELS_IN_A_ROW = 4
_KIND_LABELS = {"main": "main effects", "interaction": "interactions", "quadratic": "squares"}


def plot_correlations(correlations: pd.DataFrame, kinds: Sequence[str]) -> Plot:
    """A map of absolute correlations, with lines between the kinds of term."""
    count = len(kinds)
    side = float(np.clip(2.5 + 0.12 * count, 5, 10)) if count <= _MOST_LABELLED else 7.0
    starts = np.array([kinds.index(kind) for kind in dict.fromkeys(kinds)])
    with figure(size=(side + 1, side)) as (plot, grid):
        axes = grid[0, 0]
        image = axes.imshow(correlations.abs().to_numpy(), cmap="Blues", vmin=0, vmax=1)
        for start in starts[1:]:
            axes.axhline(start - 0.5, color=GREY, linewidth=0.8)
            axes.axvline(start - 0.5, color=GREY, linewidth=0.8)
        for set_ticks in (axes.set_xticks, axes.set_yticks):
            if count <= _MOST_LABELLED:
                label_ticks(set_ticks, correlations.index)
            else:
                set_ticks((starts + np.append(starts[1:], count) - 1) / 2, [_KIND_LABELS[kinds[s]] for s in starts])
        axes.tick_params(length=0, labelsize=7 if count <= _MOST_LABELLED else 9)
        axes.tick_params(axis="x", labelrotation=90)
        axes.spines[:].set(visible=True, color=GREY)
        axes.set_title("Correlations between terms")
        plot.colorbar(image, ax=axes, shrink=0.6, label="Absolute correlation")
    return plot


def plot_effects(fit: Selection) -> Plot:
    """The chosen terms by size, then each main effect left out, at the estimate it would get beside them."""
    runs = fit.model.runs
    chosen = fit.table().loc[fit.terms].sort_values("estimate", key=abs, ascending=False)
    others = without(runs.columns[runs.terms.main], orthonormal(runs.columns[fit.positions]))
    lengths = (others**2).sum(axis=1)
    estimates = pd.Series(others @ fit.response / np.where(lengths > 1e-9, lengths, np.nan), runs.terms.main_names)
    left_out = estimates.dropna().sort_values(key=abs, ascending=False)
    table = chosen.reindex([*chosen.index, *left_out.index])
    with figure(size=(6.0, 1.5 + 0.25 * len(table))) as (plot, grid):
        axes = grid[0, 0]
        draw_intervals(axes, table)
        if len(left_out):
            rows = np.arange(len(chosen), len(table))
            axes.plot(left_out, rows, "o", color=GREY, markerfacecolor="white", markersize=4, label="left out")
            plot.legend(loc="outside lower right")
        axes.set(xlabel="Coded coefficient with 95% interval", title=f"Effects on {fit.name}")
    return plot


def plot_forward_path(fit: Selection) -> Plot:
    """The criterion after each step."""
    path, name = fit.path, fit.model.options.criterion
    values, last = path[name.lower()].replace(np.inf, np.nan), int(path["accepted"].sum()) - 1
    with figure(size=(6.0, 1.5 + 0.25 * len(path))) as (plot, grid):
        axes, steps = grid[0, 0], np.arange(len(path))
        axes.plot(values.iloc[last:], steps[last:], "o--", color=GREY, markerfacecolor="white")
        axes.plot(values.iloc[: last + 1], steps[: last + 1], "o-", color=COLOURS[0])
        axes.plot(values[last], last, "o", color=COLOURS[1], markersize=8, label="chosen")
        label_ticks(axes.set_yticks, [path["term"][0], *("+ " + path["term"][1:])])
        axes.set(ylim=(len(path) - 0.5, -0.5), xlabel=name, title=f"Selection path for {fit.name}")
        axes.legend()
    return plot


def plot_stages(fit: Selection) -> Plot:
    """The sizes of the main effects, and the lack of fit that each size of subset leaves."""
    from scipy import special

    first = fit.stage_one.sort_values("estimate", key=abs, ascending=False)
    path, options = fit.path[fit.path["df"] > 0], fit.model.options
    with figure(1, 2, size=(9.0, max(3.5, 1.2 + 0.2 * len(first)))) as (plot, grid):
        left, right = grid[0]
        rows = np.arange(len(first))
        left.barh(rows, first["estimate"].abs(), color=np.where(first["active"], COLOURS[0], GREY), height=0.6)
        if fit.error["df"]:
            cutoff = first["se"] * special.stdtrit(fit.error["df"], 1 - options.alpha_main / 2)
            left.vlines(cutoff, rows - 0.5, rows + 0.5, color=COLOURS[1], label=f"p = {options.alpha_main:g}")
            left.legend(loc="lower right")
        label_ticks(left.set_yticks, first.index)
        left.set(ylim=(len(first) - 0.5, -0.5), xlabel="Size of the coded coefficient", title="Stage one: main effects")

        error, by_rmse = fit.pooled_error, options.stop == "rmse"
        ratio = np.ones(len(path)) if by_rmse else special.fdtri(path["df"], error["df"], 1 - options.alpha_second)
        left_over, enough = np.sqrt(path["rss"] / path["df"]), error["sigma"] * np.sqrt(ratio)
        right.plot(left_over, "o-", color=COLOURS[0])
        label = "error sd" if by_rmse else f"p = {options.alpha_second:g}"
        right.hlines(enough, path.index - 0.5, path.index + 0.5, color=COLOURS[1], label=label)
        right.plot(left_over[path["chosen"]], "o", color=COLOURS[1], markersize=8, label="chosen")
        right.set(xlabel="Number of second-order terms", ylabel="Lack of fit, as an sd", xticks=path.index)
        right.set(title="Stage two: best subsets", ylim=(-0.03 * left_over.max(), None))
        right.legend()
    return plot


def plot_profile(fit: Selection, at: Mapping[str, Any]) -> Plot:
    """One panel for each factor in the model, with a 95% confidence band for the mean response."""
    runs = fit.model.runs
    check_keys(at, "at", [], [*fit.model.factors, *([runs.block] if runs.block else [])])
    held = {**{f.name: f.setting(-1 if f.two_level else 0) for f in runs.factors}, **at}
    shown = [runs.factors[index] for index in runs.terms.factors_in(fit.positions)] or list(runs.factors)
    here = fit.predict(held).iloc[0]
    with panels(len(shown), (2.5, 2.5), _PANELS_IN_A_ROW, sharey=True) as (plot, grid):
        for axes, factor in zip(grid, shown, strict=True):
            settings = [factor.setting(coded) for coded in np.linspace(-1, 1, 2 if factor.two_level else 41)]
            line = fit.predict(pd.DataFrame({**held, factor.name: settings}), interval="confidence")
            position = factor.code_column(pd.Series([held[factor.name]]), runs.rows.frame[factor.name].dtype)[0]
            if factor.two_level:
                axes.vlines([0, 1], line["lower"], line["upper"], color=COLOURS[0])
                axes.plot([0, 1], line["estimate"], "o:", color=COLOURS[0], markersize=4)
                label_ticks(axes.set_xticks, [format_value(setting) for setting in settings])
                axes.set_xlim(-0.4, 1.4)
                position = (position + 1) / 2
            else:
                along, position = np.linspace(factor.low, factor.high, 41), factor.middle + factor.half_range * position
                axes.fill_between(along, line["lower"], line["upper"], color=COLOURS[0], alpha=0.2, linewidth=0)
                axes.plot(along, line["estimate"], color=COLOURS[0])
                axes.set_xticks([factor.low, factor.middle, factor.high])
                if factor.origin is not None:
                    axes.set_xticks([factor.low, factor.high], [str(end) for end in settings[::40]], fontsize="x-small")
            axes.axhline(here, color=GREY, linewidth=0.6)
            axes.plot(position, here, "o", color=COLOURS[1])
            axes.set_xlabel(f"{factor.name} = {format_value(held[factor.name], 4)}")
            axes.set_ylabel(fit.name if axes.get_subplotspec().is_first_col() else "")
        plot.suptitle(f"Predicted {fit.name}: {format_value(here)}, with 95% confidence bands")
    return plot
