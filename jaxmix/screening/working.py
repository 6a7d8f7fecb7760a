"""Testing the main effects of any runs, beside the terms of a working model.

In a fold-over, the main effects are free of every second-order term. Elsewhere they are free only of those in the
model, so the most probable model is found first. The function takes NumPy arrays, or JAX arrays under `vmap`.
"""

from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.control import repeat
from jaxmix.screening.beam import DEPENDENT, EXACT, most_probable, search_depth, within_blocks

_LEAST_ODDS = 25.0
"""Against the empty model. Pure noise reaches these in less than one experiment in ten."""


class WorkingTests(NamedTuple):
    """`model` marks the working model among the terms after the blocks. It is empty where nothing stands out.

    Each main effect has its `estimate` and `variance` in that model or, if it is not in it, when added to it. `pooled`
    is what the active factors and the model's `products`, its second-order terms, leave. `possible` is false where
    the runs cannot tell the main effects and blocks apart.
    """

    model: AnyArray
    estimate: AnyArray
    variance: AnyArray
    df: AnyArray
    active: AnyArray
    error_ss: AnyArray
    error_df: AnyArray
    pooled_ss: AnyArray
    pooled_df: AnyArray
    products: AnyArray
    possible: AnyArray


def marked(mask: AnyArray, count: int) -> tuple[AnyArray, AnyArray]:
    """The positions of the first `count` true entries, and which of those there are."""
    before = (mask.cumsum() <= np.arange(count)[:, None]).sum(axis=1)
    return namespace(mask).minimum(before, len(mask) - 1), before < len(mask)


def working_tests(
    columns: AnyArray, y: AnyArray, floor: AnyArray, incidence: AnyArray, critical_f: AnyArray
) -> WorkingTests:
    """`columns` is (terms, n), and zero in runs that were not observed. `critical_f[d]` is for 1 and d df."""
    xp, factors, forced = namespace(columns, y), len(incidence), len(columns) - sum(incidence.shape)
    candidates, y = (within_blocks(rows, columns[:forced]) for rows in (columns[forced:], y))
    df, depth = columns[0].sum().astype(int) - forced, search_depth(len(y) - forced, factors)
    evidence = most_probable(candidates, y, df, floor, incidence, depth)
    model, floor = evidence.best & (evidence.score < -2 * np.log(_LEAST_ODDS)), xp.maximum(floor, EXACT)

    positions, used = marked(model & (np.arange(len(model)) >= factors), depth)
    rows = xp.concatenate([candidates[:factors], candidates[positions], y[None]])
    gram = rows @ rows.T
    beside_products, products = _sweep(gram, used, factors)
    swept, mains = _sweep(beside_products, model[:factors])
    error_ss, error_df = xp.maximum(swept[-1, -1], floor), df - products - mains
    pivot, product, is_in = xp.abs(xp.diagonal(swept)[:factors]), swept[:factors, -1], model[:factors]
    pivot = xp.where(is_in | (pivot > DEPENDENT), pivot, np.nan)
    extra_ss, own_df = product**2 / pivot, xp.maximum(error_df - ~is_in, 1)
    mean_square = xp.maximum(error_ss - xp.where(is_in, 0.0, extra_ss), floor) / own_df
    active = xp.any(model) & (extra_ss > critical_f[own_df] * mean_square) & (extra_ss > floor)
    pooled, actives = _sweep(beside_products, active)
    runs_in_blocks = columns[:forced].sum(axis=1)
    has_blocks = xp.all(runs_in_blocks > 0) & (runs_in_blocks[0] > runs_in_blocks[1:].sum())
    return WorkingTests(
        model,
        xp.where(is_in, product, product / pivot),
        mean_square * xp.where(is_in, pivot, 1 / pivot),
        own_df,
        active,
        error_ss,
        error_df,
        xp.maximum(pooled[-1, -1], floor),
        df - products - actives,
        products,
        has_blocks & (_sweep(gram[:factors, :factors], xp.ones(factors, bool))[1] == factors),
    )


def _sweep(gram: AnyArray, wanted: AnyArray, first: int = 0) -> tuple[AnyArray, AnyArray]:
    """Sweep the pivots from `first` on that are `wanted` and not dependent, and count them.

    [[A, B], [B', D]] becomes [[−A⁻¹, A⁻¹B], [B'A⁻¹, D − B'A⁻¹B]].
    """
    xp = namespace(gram)

    def step(index: AnyArray, state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        (matrix, count), j = state, first + index
        here, takes = np.arange(len(gram)) == j, wanted[index] & (matrix[j, j] > DEPENDENT)
        row = xp.where(here, -1.0, matrix[j])
        swept = xp.where(here[:, None] | here, 0.0, matrix) - row[:, None] * row / xp.where(takes, matrix[j, j], 1.0)
        return xp.where(takes, swept, matrix), count + takes

    return repeat(len(wanted), step, (gram, xp.zeros((), int)))
