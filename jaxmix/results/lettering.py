"""Room for users' labels in a figure: long headings are wrapped, and the figure grows by what the rest need.

All lengths are in inches. Text is measured from its font, which costs far less than drawing the figure.
"""

import re
from typing import Any

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator

_LINE = 0.17
_USUAL_TICK = 0.7
_DECORATION = 0.75
_LEGEND_KEY = 0.6
_HINTING = 1.08  # Fitted to pixels, text comes out a little wider than its outline.
_PIECE = re.compile(r"[^\s:_]*[\s:_]*")


def width_of(text: str, font: FontProperties | None = None) -> float:
    """The width of the longest line."""
    lines = [line for line in text.splitlines() if line]
    sizes = [text_to_path.get_text_width_height_descent(line, font or FontProperties(), False) for line in lines]
    return _HINTING * max((size[0] for size in sizes), default=0.0) / 72


def wrapped(text: str, width: float, font: FontProperties | None = None) -> str:
    """Break text after spaces, colons and underscores, and elsewhere only within a word that is too wide."""
    if width_of(text, font) <= width:
        return text
    lines = [""]
    for word in _PIECE.findall(" ".join(text.split())):
        for piece in [word] if width_of(word.rstrip(), font) <= width else word:
            if lines[-1] and width_of((lines[-1] + piece).rstrip(), font) > width:
                lines.append("")
            lines[-1] += piece
    return "\n".join(line.strip() for line in lines)


def make_room(plot: Any, grid: Any, size: tuple[float, float]) -> None:
    """Keep the panels as large as they are with short labels in a figure of that `size`."""
    rows, columns = grid.shape
    across, up = size[0] / columns - _DECORATION, size[1] / rows - _DECORATION
    wider, taller = [0.0] * columns, [0.0] * rows
    for row, column, axes in ((r, c, grid[r, c]) for r in range(rows) for c in range(columns)):
        left = _wrap(axes.yaxis.label, max(up, 1.0)) + max(_widest(_tick_labels(axes.yaxis)) - _USUAL_TICK, 0)
        below = _wrap(axes.title, across) + _wrap(axes.xaxis.label, across) + _fit_ticks_across(axes, across)
        wider[column], taller[row] = max(wider[column], left), max(taller[row], below)
    width, height = plot.get_figwidth() + sum(wider), plot.get_figheight() + sum(taller)
    plot.set_size_inches(width, height + sum(_wrap(text, width - _DECORATION) for text in plot.texts))


def add_legend(plot: Any, handles: list[Any], labels: list[str], title: str = "", ax: Any = None) -> None:
    """Put a legend of users' labels to the right of the panels, which keep their size, or inside the user's `ax`."""
    *labels, title = (wrapped(text, 2.2) for text in [*labels, title])
    if ax is not None:
        np.ravel(ax)[-1].legend(handles, labels, title=title, alignment="left", frameon=False)
        return
    plot.legend(handles, labels, title=title, alignment="left", loc="outside right center")
    width, height = plot.get_size_inches()
    needed = _DECORATION + sum(_LINE * (text.count("\n") + 1.4) for text in [*labels, title])
    plot.set_size_inches(width + _LEGEND_KEY + max(map(width_of, [*labels, title])), max(height, needed))


def _wrap(text: Any, width: float) -> float:
    """Wrap a piece of text in place, and return the height that this adds."""
    before = text.get_text()
    text.set_text(wrapped(before, width, text.get_fontproperties()))
    return _LINE * (text.get_text().count("\n") - before.count("\n"))


def _tick_labels(axis: Any) -> list[Any]:
    """The labels that were put there by name. The others are numbers, which always fit."""
    return axis.get_ticklabels() if isinstance(axis.get_major_locator(), FixedLocator) else []


def _widest(texts: list[Any]) -> float:
    return max((width_of(text.get_text(), text.get_fontproperties()) for text in texts), default=0.0)


def _fit_ticks_across(axes: Any, across: float) -> float:
    """Wrap the labels below a panel where they would collide, or else stand them up. Return the height added."""
    texts = _tick_labels(axes.xaxis)
    if not texts:
        return 0.0
    slot, font = 0.9 * across / len(texts), texts[0].get_fontproperties()
    if not texts[0].get_rotation():
        if _widest(texts) <= slot:
            return 0.0
        if all(width_of(word, font) <= slot for text in texts for word in text.get_text().split()):
            labels = [wrapped(text.get_text(), slot, font) for text in texts]
            axes.set_xticks(axes.get_xticks(), labels, parse_math=False)
            return _LINE * max(label.count("\n") for label in labels)
        axes.tick_params(axis="x", labelrotation=90)
    return max(_widest(texts) - _USUAL_TICK, 0)
