"""Estimates with their intervals, one to a row: coefficients and contrasts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker

from jaxmix.errors import ModelError, SizeLimitError, check_choice
from jaxmix.results.plots import Plot, add_caption, draw_intervals, figure
from jaxmix.results.reported import Block, is_intercept

MOST_ROWS = 500


def plot_coefficients(
    blocks: Sequence[Block], level: float, ratios: bool, intercept: bool, terms: Sequence[str] | None, ax: Any
) -> Plot:
    """The rows of the first block under their own names, and those of the others after their block's title."""
    if ratios and not blocks[0].ratio:
        raise ModelError("Under this model's link, the coefficients are not the logarithms of ratios.")
    blocks = [block for block in blocks if block.ratio or not ratios]
    tables = [block.as_ratios() if ratios else block.table for block in blocks]
    is_slope = [not is_intercept(name) for own in tables for name in own.index]
    further = (own.rename(index=lambda name, b=b: f"{b.title}: {name}") for b, own in zip(blocks, tables, strict=True))
    table = pd.concat(tables := [tables[0], *list(further)[1:]])
    if terms is not None:
        for name in (terms := [terms] if isinstance(terms, str) else list(terms)):
            check_choice("term", name, table.index)
        table = table.loc[terms]
    elif not intercept and any(is_slope):
        table = table[is_slope]
    drawn = [block for block, own in zip(blocks, tables, strict=True) if own.index.isin(table.index).any()]
    kinds = " or ".join(dict.fromkeys(str(block.ratio) for block in drawn))
    return plot_forest(table, kinds if ratios else None, f"{100 * level:g}% interval", ax=ax)


def plot_forest(
    table: pd.DataFrame, ratio: str | None, interval: str, notes: Sequence[str] = (), ax: Any = None
) -> Plot:
    """Ratios stand on a logarithmic axis."""
    if table.empty:
        raise ModelError("There is no estimate to draw.")
    if len(table) > MOST_ROWS:
        raise SizeLimitError(f"{len(table):,} estimates are past the limit of {MOST_ROWS} in one plot.")
    with figure(size=(6.0, 1.2 + (0.3 if len(table) < 25 else 0.18) * len(table)), ax=ax) as (plot, grid):
        axes = grid[0, 0]
        if ratio:
            axes.set_xscale("log")
        draw_intervals(axes, table, 1.0 if ratio else 0.0)
        if ratio:
            _mark_ratios(axes)
        axes.set_xlabel(f"{(ratio or 'estimate').capitalize()} with {interval}")
        add_caption(plot, notes, ax)
    return plot


def _mark_ratios(axes: Any) -> None:
    """Plain numbers, as many as the width of the range allows."""
    decades = np.ptp(np.log10(axes.get_xlim()))
    steps = (1, 1.5, 2, 3, 5, 7) if decades < 1.3 else (1, 2, 5) if decades < 3 else (1,)
    axes.xaxis.set_major_locator(
        ticker.MaxNLocator(7, steps=[1, 2, 5, 10]) if decades < 0.6 else ticker.LogLocator(subs=steps)
    )
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
