"""Long labels neither collide, nor leave the figure, nor squeeze the panels."""

from itertools import combinations

import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from jaxmix.results.lettering import add_legend
from jaxmix.results.plots import draw_intervals, label_ticks, panels
from jaxmix.results.summary import format_table

LONG = "Reaction time on the vigilance task, in $ms$ and <b>corrected</b> for the baseline"


@pytest.mark.parametrize("label", [LONG, LONG.replace(" ", "")])
def test_long_labels_get_room(label):
    table = pd.DataFrame({"estimate": 1, "lower": 0, "upper": 2}, index=[f"{label} {i}" for i in range(3)])
    with panels(2, (3.0, 3.0)) as (plot, grid):
        draw_intervals(grid[0], table)
        label_ticks(grid[1].set_xticks, table.index)
        grid[1].set(xlim=(-0.5, 2.5), yticks=[])
        for axes in grid:
            axes.set(title=label, xlabel=label, ylabel=label)
        heading = plot.suptitle(label * 3)
        add_legend(plot, grid[0].lines[-1:], [label], label)
    FigureCanvasAgg(plot).draw()
    texts = [heading, *plot.legends, *grid[0].get_yticklabels(), *grid[1].get_xticklabels()]
    texts += [text for axes in grid for text in (axes.title, axes.xaxis.label, axes.yaxis.label)]
    boxes = [text.get_window_extent() for text in texts]
    assert all(plot.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(min(axes.bbox.size) / plot.dpi > 1.5 for axes in grid)
    assert "".join(grid[0].get_title().split()) == label.replace(" ", "")


def test_one_tiny_number_leaves_the_others_in_line():
    cells = format_table(pd.DataFrame({"se": [12.5, 0.25, 5.6789e-7, 0.0, float("nan")]}))["se"]
    assert cells.tolist() == ["12.500", "0.250", "5.68e-07", "0.000", ""]
