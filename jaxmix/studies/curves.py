"""Drawing a study's table as curves in panels."""

import math
import textwrap
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from jaxmix.errors import ModelError
from jaxmix.results.lettering import add_legend
from jaxmix.results.plots import COLOURS, GREY, Plot, figure, label_ticks, side_by_side
from jaxmix.results.summary import format_value, length_of
from jaxmix.studies.tables import Z

MOST_PANELS = 24

_SHARES = ("power", "share", "power_least", "power_most")
_DASHES, _MARKERS = ["-", "--", ":", "-."], "os^Dv"
_LEGEND_COLUMNS = 4
_LONGEST_TICK = 30

# In inches. Margins are fixed because a layout engine draws every panel twice.
_PANEL, _SINGLE_PANEL = (2.7, 2.2), (5.2, 3.4)
_LEFT, _RIGHT, _BOTTOM, _LINE = 0.8, 0.2, 0.6, 0.22


def draw_curves(
    table: pd.DataFrame,
    x: str,
    y: str,
    lines: Sequence[str],
    panels: Sequence[str],
    *,
    references: Sequence[float] = (),
    title: str = "",
    x_label: str | None = None,
    y_label: str | None = None,
    ax: Any = None,
) -> Plot:
    """Draw `y` against `x`, with bars for the 95% Monte Carlo limits. A ring marks a point with failed fits."""
    if table.empty:
        raise ModelError("No row of the table is left to draw.")
    groups = list(_split(table, panels).items())
    if len(groups) > MOST_PANELS:
        title, groups = f"{title} (the first {MOST_PANELS} of {len(groups)} panels)".strip(), groups[:MOST_PANELS]
    styles = {name: index for index, name in enumerate(_split(table, lines))}
    categories = None if table[x].dtype.kind in "iuf" else list(dict.fromkeys(table[x]))
    has_failures = "failed" in table and y != "failed" and table["failed"].any()
    entries = len(styles) * bool(lines) + has_failures

    columns = _panels_across(table, panels, len(groups)) if ax is None else len(groups)
    rows = math.ceil(len(groups) / columns)
    width, height = _SINGLE_PANEL if len(groups) == 1 else _PANEL
    longest = max(map(length_of, styles))
    across = max(1, min(_LEGEND_COLUMNS, int((columns * width + _LEFT) / (0.75 + 0.075 * max(longest, 12)))))
    headings = [_filled(name, width * 12) for name, _ in groups]
    heading = _LINE * (0.7 + 0.75 * (1 + max(text.count("\n") for text in headings))) if panels else 0.1
    title = _filled(title, 11 * (columns * width + _LEFT))
    banner = _LINE * (0.3 + 0.9 * len(title.splitlines())) if title else 0
    top = 0.1 + banner + _LINE * math.ceil(entries / across) + heading
    bottom = _BOTTOM + (0.06 * max(length_of(_shortened(str(name))) for name in categories) if categories else 0)
    size = (_LEFT + columns * width + _RIGHT, top + rows * height + (rows - 1) * heading + bottom)
    spacing = {
        "left": _LEFT / size[0],
        "right": 1 - _RIGHT / size[0],
        "bottom": bottom / size[1],
        "top": 1 - top / size[1],
        "hspace": (heading + 0.1) / height,
        "wspace": 0.1 if y in _SHARES else 0.28,
    }
    layout = {"layout": "none", "sharex": True, "sharey": y in _SHARES, "gridspec_kw": spacing}
    with figure(rows, columns, size, ax, **layout) as (plot, grid):
        handles: dict[str, Any] = {}
        for axes, (_, panel), text in zip(grid.flat, groups, headings, strict=False):
            for level in references:
                axes.axhline(level, color=GREY, linewidth=0.7)
            for name, curve in _split(panel, lines).items():
                handles |= _draw_curve(axes, curve, x, y, categories, name, styles[name], len(styles))
            axes.set_title(text, y=1.0)
            axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        handles.pop("", None)
        shown = dict(sorted(handles.items(), key=lambda item: styles.get(item[0], len(styles))))
        finish = partial(
            _finish_axes, categories=categories, whole_numbers=table[x].dtype.kind in "iu", is_share=y in _SHARES
        )
        if ax is not None:
            for axes in grid.flat:
                finish(np.array([[axes]]), 1)
                axes.set(xlabel=x_label or x, ylabel=y_label or y, title=axes.get_title() or title)
            if shown:
                add_legend(plot, list(shown.values()), list(shown), ax=ax)
            return plot
        finish(grid, len(groups))
        plot.supxlabel(x_label or x, y=0.08 / size[1], fontsize=10)
        plot.supylabel(y_label or y, x=0.08 / size[0], fontsize=10)
        if title:
            plot.suptitle(title, y=1 - 0.1 / size[1], fontsize=11)
        if shown:
            anchor = (0.5, 1 - (0.02 + banner) / size[1])
            plot.legend(shown.values(), shown, loc="upper center", bbox_to_anchor=anchor, ncols=across, handlelength=3)
    return plot


def _filled(text: str, length: float) -> str:
    return textwrap.fill(text, int(length * len(text) / length_of(text))) if text else ""


def _split(table: pd.DataFrame, names: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Split the rows by some columns, under headings such as "AIC, subjects = 20"."""
    positions: dict[str, list[int]] = {}
    for position, values in enumerate(zip(*(table[name].tolist() for name in names), strict=True)):
        parts = [
            value if name in ("model", "term", "criterion") else f"{name} = {format_value(value, 10)}"
            for name, value in zip(names, values, strict=True)
        ]
        positions.setdefault(", ".join(parts), []).append(position)
    return {heading: table.iloc[rows] for heading, rows in positions.items()} if names else {"": table}


def _panels_across(table: pd.DataFrame, panels: Sequence[str], count: int) -> int:
    last = table[panels[-1]].nunique() if panels else 1
    return min(count, last if len(panels) > 1 and 2 <= last <= 5 else 3 if count in (5, 6, 9) else 4)


def _draw_curve(
    axes: Any, curve: pd.DataFrame, x: str, y: str, categories: list[Any] | None, name: str, style: int, count: int
) -> dict[str, Any]:
    """Draw one of `count` curves, and return its entries for the legend."""
    positions = np.array([categories.index(value) for value in curve[x]] if categories else curve[x], float)
    positions += side_by_side(style, count) if categories else 0
    order = np.argsort(positions)
    positions, values = positions[order], curve[y].to_numpy(float)[order]
    colour = COLOURS[style % len(COLOURS)]
    dashes = "none" if categories else _DASHES[style % len(_DASHES)]
    marker = _MARKERS[style % len(_MARKERS)]
    handles = {name: axes.plot(positions, values, color=colour, linestyle=dashes, marker=marker, markersize=3.5)[0]}
    if limits := _limits(curve, y):
        ends = np.column_stack([*limits, np.full(len(values), np.nan)])[order]
        axes.plot(np.repeat(positions, 3), ends.ravel(), color=colour, linewidth=0.9)
    if "failed" in curve and y != "failed" and (failed := curve["failed"].to_numpy()[order] > 0).any():
        ring = {"marker": "o", "markersize": 9, "markerfacecolor": "none", "linestyle": "none", "color": GREY}
        handles["some fits failed"] = axes.plot(positions[failed], values[failed], **ring)[0]
    return handles


def _limits(curve: pd.DataFrame, y: str) -> list[pd.Series]:
    if f"{y}_lower" in curve:
        return [curve[f"{y}_lower"], curve[f"{y}_upper"]]
    return [curve[y] + z * curve[f"{y}_mcse"] for z in (-Z, Z)] if f"{y}_mcse" in curve else []


def _shortened(name: str) -> str:
    """Cut out the middle of a long name, since terms and models tend to differ at their ends."""
    half = _LONGEST_TICK // 2
    return name if len(name) <= _LONGEST_TICK else f"{name[: half - 1]}…{name[-half:]}"


def _finish_axes(grid: Any, used: int, categories: list[Any] | None, whole_numbers: bool, is_share: bool) -> None:
    first, columns = grid[0, 0], grid.shape[1]
    if is_share:
        first.set_ylim(-0.03, 1.03)
    if categories:
        label_ticks(first.set_xticks, [_shortened(str(name)) for name in categories])
        first.set_xlim(-0.5, len(categories) - 0.5)
    else:
        first.xaxis.set_major_locator(MaxNLocator(9 if used == 1 else 6, steps=[1, 2, 5, 10], integer=whole_numbers))
    for position, axes in enumerate(grid.flat):
        axes.set_visible(position < used)
        axes.tick_params("x", labelbottom=position + columns >= used)
        for text in axes.get_xticklabels() if categories else ():
            text.set(rotation=60, horizontalalignment="right", rotation_mode="anchor")
