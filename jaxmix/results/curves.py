"""Estimates along a variable, as curves with bands or as points with intervals, in series and panels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.label_order import order_of_text
from jaxmix.errors import SizeLimitError, listed
from jaxmix.results.lettering import add_legend
from jaxmix.results.plots import COLOURS, Plot, add_caption, label_ticks, panels, side_by_side
from jaxmix.results.summary import format_value

MOST_SERIES = 21
MOST_TICKS = 200

_MARKERS, _DASHES = "os^", ["-", "--", ":"]

Key = tuple[Any, ...]
DrawData = Callable[[Any, Key, Key, pd.Series, str], None]
"""Takes the axes, the keys of the panel and of the series, the series' place at each tick, and its colour."""


def plot_curves(
    table: pd.DataFrame,
    x: int,
    series: Sequence[int],
    *,
    is_line: bool,
    label: str,
    notes: Sequence[str] = (),
    reference: float | None = None,
    draw_data: DrawData | None = None,
    ax: Any = None,
) -> Plot:
    """`x` and `series` are places among the levels of the table's index. Any other level gives the panels."""
    names = [name or "" for name in table.index.names]
    apart = [level for level in range(len(names)) if level != x and level not in series]
    along = table.index.get_level_values(x)
    ticks, in_series, in_panel = _in_order(along.unique()), _keys(table, series), _keys(table, apart)
    lines, parts = list(dict.fromkeys(in_series)), list(dict.fromkeys(in_panel))
    for levels, count, most in [(series, len(lines), MOST_SERIES), (apart, len(parts), MOST_SERIES)] + [
        ([x], len(ticks), MOST_TICKS)
    ] * (not is_line):
        if count > most:
            named = listed(names[level] for level in levels)
            raise SizeLimitError(f"{named} has {count} levels, past the limit of {most} in one plot. Use at=.")
    places = on_axis(along) if is_line else ticks.get_indexer(along)
    width = max(5.0 if len(parts) == 1 else 3.2, 0 if is_line else 0.2 * len(ticks))
    with panels(len(parts), (width, 3.5 if len(parts) == 1 else 2.9), sharey=True, ax=ax) as (plot, grid):
        handles = {}
        for axes, part in zip(grid, parts, strict=True):
            for number, line in enumerate(lines):
                rows = np.flatnonzero([pair == (part, line) for pair in zip(in_panel, in_series, strict=True)])
                rows, shift = rows[np.argsort(places[rows])], 0.0 if is_line else side_by_side(number, len(lines))
                where = places[rows] if is_line else places[rows] + shift
                handles[line] = _draw(axes, where, table.iloc[rows], is_line, number, len(lines))
                if draw_data:
                    draw_data(
                        axes, part, line, pd.Series(np.arange(len(ticks)) + shift, ticks), handles[line].get_color()
                    )
            if reference is not None:
                axes.axhline(reference, color="black", linewidth=0.5)
            if not is_line:
                label_ticks(axes.set_xticks, [short(tick) for tick in ticks])
                axes.set_xlim(-0.5, len(ticks) - 0.5)
            title = ", ".join(f"{names[level]} = {short(value)}" for level, value in zip(apart, part, strict=True))
            is_first = ax is not None or axes.get_subplotspec().is_first_col()
            in_days = ", in days" * (is_line and along.dtype.kind == "m")
            axes.set(xlabel=names[x] + in_days, ylabel=label * is_first, **({"title": title} if title else {}))
        if series:
            labels = [", ".join(map(short, line)) for line in handles]
            add_legend(plot, list(handles.values()), labels, ", ".join(names[level] for level in series), ax)
        add_caption(plot, notes, ax)
    return plot


def on_axis(values: pd.Index | pd.Series) -> Any:
    """Matplotlib draws dates, but no durations and no time zones."""
    values = pd.Index(values)
    if values.dtype.kind == "M":
        return values.tz_localize(None).to_numpy()
    return np.asarray(values / pd.Timedelta(days=1) if values.dtype.kind == "m" else values, float)


def short(value: Any) -> str:
    if isinstance(value, pd.Timedelta):
        return f"{value / pd.Timedelta(days=1):.4g} days"
    return (
        f"{value:%Y-%m-%d %H:%M}".removesuffix(" 00:00") if isinstance(value, pd.Timestamp) else format_value(value, 4)
    )


def _in_order(ticks: pd.Index) -> pd.Index:
    """Labels that were only sorted as text go by their numbers, so that "Week 2" stands before "Week 12"."""
    return ticks[order_of_text(list(ticks))] if all(isinstance(tick, str) for tick in ticks) else ticks


def _keys(table: pd.DataFrame, levels: Sequence[int]) -> list[Key]:
    columns = [table.index.get_level_values(level) for level in levels]
    return list(zip(*columns, strict=True)) if columns else [()] * len(table)


def _draw(axes: Any, places: Any, curve: pd.DataFrame, is_line: bool, number: int, count: int) -> Any:
    """Draw one of a panel's `count` series, and return its key for the legend."""
    estimate, lower, upper = (curve[name].to_numpy(float) for name in ("estimate", "lower", "upper"))
    repeats, colour = number // len(COLOURS), COLOURS[number % len(COLOURS)]
    if is_line:
        axes.fill_between(places, lower, upper, color=colour, alpha=0.2, linewidth=0, zorder=1.5)
        return axes.plot(places, estimate, _DASHES[repeats], color=colour)[0]
    axes.vlines(places, lower, upper, color=colour, linewidth=1.6)
    joined = {"linestyle": ":" if count > 1 else "none", "linewidth": 1.0}
    return axes.plot(
        places, estimate, marker=_MARKERS[repeats], color=colour, markersize=6, mec="white", mew=0.6, **joined
    )[0]
