"""The one plot style. Figures are made without pyplot, so no global Matplotlib state changes."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from jaxmix.results.lettering import make_room

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
GREY = "#888888"

_FALLBACK_FONTS = [
    *["Noto Sans CJK JP", "Noto Sans CJK KR", "Hiragino Sans", "Apple SD Gothic Neo"],
    *["Yu Gothic", "Malgun Gothic", "Microsoft YaHei", "NanumGothic", "IPAGothic"],
]


class Plot(Figure):
    """A Matplotlib figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@cache
def _style() -> dict[Any, Any]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return {
        "font.family": ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed)],
        "font.size": 9,
        "figure.titlesize": 10,
        "figure.labelsize": 9,
        "date.converter": "concise",
        "text.parse_math": False,
        "text.usetex": False,
        "axes.formatter.use_mathtext": False,
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "legend.frameon": False,
    }


@contextmanager
def figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.0, 4.0), **options: Any
) -> Iterator[tuple[Plot, Any]]:
    """Give a figure and its axes, of shape (rows, columns). Text drawn inside the block is literal: `$` is a dollar."""
    with matplotlib.rc_context(_style()):
        layout = options.pop("layout", "constrained")
        plot = Plot(figsize=size, dpi=120, layout=layout)
        grid = plot.subplots(rows, columns, squeeze=False, **options)
        yield plot, grid
        if layout == "constrained":
            make_room(plot, grid, size)


@contextmanager
def panels(count: int, each: tuple[float, float], across: int = 3, **options: Any) -> Iterator[tuple[Plot, Any]]:
    """Give a figure and a flat array of `count` axes, of about the size `each`, in rows of even length."""
    rows = -(-count // across)
    columns = -(-count // rows)
    with figure(rows, columns, (0.6 + each[0] * columns, 0.3 + each[1] * rows), **options) as (plot, grid):
        yield plot, grid.ravel()[:count]
        for axes in grid.ravel()[count:]:
            axes.set_visible(False)


def label_ticks(set_ticks: Callable[..., Any], labels: Any) -> None:
    """Put users' labels at 0, 1, ... with `axes.set_xticks` or `axes.set_yticks`."""
    set_ticks(range(len(labels)), [str(label) for label in labels], parse_math=False)


def side_by_side(number: int, count: int) -> float:
    """How far to move one of `count` series from a category's tick, so that none hides another."""
    return (number - (count - 1) / 2) * min(0.15, 0.7 / count)


def draw_intervals(axes: Any, table: pd.DataFrame, reference: float | None = 0.0) -> None:
    """Draw each row's `estimate` with its `lower` and `upper` ends, first row on top."""
    positions = np.arange(len(table))
    if reference is not None:
        axes.axvline(reference, color=GREY, linewidth=0.8)
    axes.hlines(positions, table["lower"], table["upper"], color=COLOURS[0])
    axes.plot(table["estimate"], positions, "o", color=COLOURS[0], markersize=4)
    label_ticks(axes.set_yticks, table.index)
    axes.set_ylim(len(table) - 0.5, -0.5)
