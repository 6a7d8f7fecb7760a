"""The one plot style. Figures are made without pyplot, so no global Matplotlib state changes."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from jaxmix.errors import ModelError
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
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.0, 4.0), ax: Any = None, **options: Any
) -> Iterator[tuple[Plot, Any]]:
    """Give a figure and its axes, of shape (rows, columns). Text drawn inside the block is literal: `$` is a dollar.

    With the user's `ax`, the figure is theirs, and keeps its size and layout.
    """
    if ax is not None:
        grid = _given(ax, rows * columns).reshape(rows, columns)
        with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
            yield grid[0, 0].get_figure(root=True), grid
        # These were made before the block.
        for text in (text for axes in grid.flat for text in (axes.title, axes.xaxis.label, axes.yaxis.label)):
            text.set(parse_math=False, usetex=False)
        return
    with matplotlib.rc_context(_style()):
        layout = options.pop("layout", "constrained")
        plot = Plot(figsize=size, dpi=120, layout=layout)
        grid = plot.subplots(rows, columns, squeeze=False, **options)
        yield plot, grid
        if layout == "constrained":
            make_room(plot, grid, size)


def _given(ax: Any, count: int) -> Any:
    given = np.ravel(np.array(ax, object))
    if not all(isinstance(axes, Axes) for axes in given):
        raise ModelError(f"ax must be a Matplotlib Axes, or a list of them, not {type(ax).__name__}.")
    if len(given) != count:
        needs = f"{count} panels, so ax must be a list of {count} axes" if count > 1 else "one panel, so give one ax"
        raise ModelError(f"This plot has {needs}, not {len(given)}.")
    return given


@contextmanager
def panels(
    count: int, each: tuple[float, float], across: int = 3, ax: Any = None, **options: Any
) -> Iterator[tuple[Plot, Any]]:
    """Give a figure and a flat array of `count` axes, of about the size `each`, in rows of even length."""
    rows = -(-count // across) if ax is None else 1
    columns = -(-count // rows)
    with figure(rows, columns, (0.6 + each[0] * columns, 0.3 + each[1] * rows), ax, **options) as (plot, grid):
        yield plot, grid.ravel()[:count]
        for axes in grid.ravel()[count:]:
            axes.set_visible(False)


def add_caption(plot: Plot, sentences: Sequence[str], ax: Any) -> None:
    """Say below the panels how to read them. A figure that is the user's own gets none."""
    if sentences and ax is None:
        plot.supxlabel(" ".join(sentences), fontsize=7.5, color="#555555")
        plot.set_figheight(plot.get_figheight() + 0.2)


def add_key(plot: Any, grid: Any, ax: Any, place: str, **options: Any) -> None:
    """A legend of what is labelled in the panels: at a `place` outside them, or else inside the user's last one."""
    found = {
        label: handle
        for axes in np.ravel(grid)
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if ax is None:
        plot.legend(found.values(), found, loc=f"outside {place}", **options)
    else:
        np.ravel(grid)[-1].legend(found.values(), found, frameon=False)


def label_ticks(set_ticks: Callable[..., Any], labels: Any) -> None:
    """Put users' labels at 0, 1, ... with `axes.set_xticks` or `axes.set_yticks`."""
    set_ticks(range(len(labels)), [str(label) for label in labels], parse_math=False)


def side_by_side(number: int, count: int) -> float:
    """How far to move one of `count` series from a category's tick, so that none hides another."""
    return (number - (count - 1) / 2) * min(0.15, 0.7 / count)


def draw_intervals(axes: Any, table: pd.DataFrame, reference: float | None = 0.0) -> None:
    """Draw each row's `estimate` with its `lower` and `upper` ends, first row on top. An open end gets an arrow."""
    positions, ends = np.arange(len(table)), table[["lower", "upper"]].to_numpy(float)
    is_open = np.isinf(ends) | ((ends == 0) & (axes.get_xscale() == "log"))
    if reference is not None:
        axes.axvline(reference, color=GREY, linewidth=0.8)
    ends = np.where(is_open, table[["estimate"]].to_numpy(float), ends)
    axes.hlines(positions, *ends.T, color=COLOURS[0])
    axes.plot(table["estimate"], positions, "o", color=COLOURS[0], markersize=4)
    if is_open.any():
        axes.margins(x=0.15)
        for side, (limit, arrow) in enumerate(zip(axes.set_xlim(axes.get_xlim()), "<>", strict=True)):
            rows = positions[is_open[:, side]]
            axes.hlines(rows, ends[rows, side], limit, color=COLOURS[0])
            axes.plot(np.full(len(rows), limit), rows, arrow, color=COLOURS[0], clip_on=False, in_layout=False)
    label_ticks(axes.set_yticks, table.index)
    axes.set_ylim(len(table) - 0.5, -0.5)
