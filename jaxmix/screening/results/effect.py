"""What a screening fit predicts along one or two factors."""

import numpy as np
import pandas as pd

from jaxmix.errors import check_choice, listed
from jaxmix.inference.wald import wald_table
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.reported import Grid
from jaxmix.screening.experiment.runs import Runs


def predictions(
    runs: Runs, positions: Ints, coef: Floats, vcov: Floats, df: int, grid: Grid, at: Grid, level: float
) -> tuple[pd.DataFrame, list[str]]:
    """The other factors stand at their middle, and those with two levels, like the blocks, are averaged over."""
    factors = {factor.name: factor for factor in runs.factors}
    for name in at:
        check_choice("factor", name, factors)
    others = [name for name in factors if name not in {*grid, *at}]
    points = pd.MultiIndex.from_product([*grid.values(), *at.values()], names=[*grid, *at]).to_frame(index=False)
    coded = np.zeros((len(points), len(factors)))
    for index, (name, factor) in enumerate(factors.items()):
        if name in points:
            coded[:, index] = factor.code_column(points[name], runs.rows.frame[name].dtype)
    runs.warn_outside(np.abs(coded) > 1)
    shares = np.full((len(points), len(runs.block_levels) - 1), 1 / len(runs.block_levels))
    cells = pd.MultiIndex.from_product(list(grid.values()), names=list(grid))
    columns = runs.terms.some_columns(positions, coded, shares).reshape(len(positions), len(cells), -1).mean(-1)
    table = wald_table(cells, coef @ columns, np.sqrt((vcov @ columns * columns).sum(0)), df, level)
    used = [name for name in others if list(factors).index(name) in runs.terms.factors_in(positions)]
    middle, averaged = ([name for name in used if factors[name].two_level == two] for two in (False, True))
    return table, [
        *[f"{listed(middle)} at the middle of the range."] * bool(middle),
        *[f"Averaged over {listed(averaged)}."] * bool(averaged),
        *(f"At {name} = {', '.join(map(str, values))}." for name, values in at.items()),
    ]
