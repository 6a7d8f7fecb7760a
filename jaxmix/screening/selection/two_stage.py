"""The two-stage method for a batch, and its search over subsets."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.arrays import AnyArray, Ints, bucket, namespace
from jaxmix.screening.beam import within_blocks
from jaxmix.screening.experiment.split import Split
from jaxmix.screening.experiment.terms import PARENTS_NEEDED, Terms, admitted
from jaxmix.screening.likelihood import least_squares
from jaxmix.screening.selection.datasets import Chosen, Dataset, Datasets
from jaxmix.screening.selection.forward import select_forward
from jaxmix.screening.selection.options import Options
from jaxmix.screening.selection.stage_one import StageOne, stage_one
from jaxmix.screening.subsets import best_subsets
from jaxmix.screening.working import marked

_NOTHING_LEFT = 1e-8


class Stages(NamedTuple):
    """The two stages of a single fit. `finalists` are those of `best_subsets`, counted among all second-order terms."""

    first: StageOne
    finalists: Ints | None = None


def select_two_stage(
    data: Datasets, split: Split | None, terms: Terms, options: Options, go_on: bool = False
) -> Chosen:
    """`stage_one` describes `split`. With `go_on`, the sizes past the chosen one are searched too."""
    first = stage_one(data, split, terms, options)
    if first.overruled is None or not first.overruled.any():
        return _second_stage(data, first, split, terms, options, go_on)
    rows = np.flatnonzero(first.overruled)
    again = select_two_stage(data.take(rows), None, terms, options, go_on)
    if len(rows) == len(data.y):
        return again
    chosen = _second_stage(data, first._replace(wanting=first.wanting & ~first.overruled), split, terms, options, go_on)
    chosen.selected[rows], chosen.exhaustive[rows] = again.selected, again.exhaustive
    return chosen


def _second_stage(
    data: Datasets, first: StageOne, split: Split | None, terms: Terms, options: Options, go_on: bool
) -> Chosen:
    stages = Stages(jax.tree.map(lambda leaf: leaf[0], first)) if data.whole == 1 else None
    if options.second_stage == "forward":
        chosen = select_forward(data, terms, options, first.first_order[:, terms.main])
        return chosen._replace(selected=chosen.selected & first.first_order[:, :1], stages=stages)
    selected, exhaustive = np.zeros((len(data.y), len(terms)), bool), np.ones(len(data.y), bool)
    selected[:, : terms.second.start] = first.first_order
    # Datasets with about as many candidates are searched together.
    widths = np.array([_padded_count(count) for count in range(first.count.max() + 1)])[first.count]
    widths[~(first.limit > 0 if go_on else first.wanting)] = 0
    shared = {"parents": terms.parents, "needed": PARENTS_NEEDED[options.heredity]}
    shared |= {"most": float(options.max_subsets), "go_on": go_on}
    for width in (np.flatnonzero(np.bincount(widths)[1:]) + 1).tolist():
        rows, starts = np.flatnonzero(widths == width), _start_count(width)
        each = {"first_order": first.first_order, "limit": first.limit, "enough": first.enough[:, : width + 1]}
        own = {name: array[rows] for name, array in each.items()}
        floats = 4 * width * starts
        if split is not None:
            own["even"] = first.even[rows]
            (own if split.error_df.ndim else shared)["second"] = split.second[rows if split.error_df.ndim else ...]
            floats += split.second[0].size
        static = {"width": width, "starts": starts, "forced": terms.forced, "keep": stages is not None}
        found = data.take(rows).run(_stage_two, shared, own, floats, lanes=1, needs_jax=True, **static)
        selected[rows, terms.second], exhaustive[rows], finalists = found
        stages = stages and stages._replace(finalists=finalists[0])
    return Chosen(selected, exhaustive, stages=stages)


def beside_first_order(
    rows: AnyArray, y: AnyArray, first_order: AnyArray, used: AnyArray, forced: int
) -> tuple[AnyArray, AnyArray]:
    """What the `used` terms of `first_order` leave of some rows, scaled to length one, and of the response."""
    xp = namespace(rows, y)
    main = xp.where(used[forced:, None], within_blocks(first_order[forced:], first_order[:forced]), 0.0)
    both = within_blocks(xp.concatenate([rows, y[None]]), first_order[:forced])
    both -= both @ main.T @ least_squares(main, y, used[forced:]).inverse @ main
    lengths = xp.sqrt((both[:-1] ** 2).sum(axis=1, keepdims=True))
    return both[:-1] / xp.where(lengths > _NOTHING_LEFT, lengths, np.inf), both[-1]


def _stage_two(
    one: Dataset,
    first_order: Array,
    parents: Array,
    needed: Array,
    width: int,
    starts: int,
    forced: int,
    keep: bool,
    second: Any = None,
    even: Any = None,
    **rules: Any,
) -> tuple[Array, Array, Array | None]:
    which, exists = marked(admitted(first_order[forced:], parents, needed), width)
    if second is None:
        rows, before = one.columns(which + len(first_order)), one.columns(slice(len(first_order)))
        candidates, y = beside_first_order(rows, one.response.y, before, first_order, forced)
    else:
        candidates, y = second[which], even
    found = best_subsets(jnp.where(exists[:, None], candidates, 0.0), exists.sum(), y, lanes=starts, **rules)
    chosen = jnp.where(np.arange(len(found.chosen)) < found.size, which[found.chosen], -1)
    finalists = jnp.where(found.finalists < 0, -1, which[found.finalists]) if keep else None
    return (chosen[:, None] == np.arange(len(parents))).any(axis=0), found.exhaustive, finalists


def _padded_count(candidates: int) -> int:
    """Room for the second-order terms of 4, 6, 8, 12, ... factors, so that few shapes are compiled."""
    factors = bucket(int(np.ceil((np.sqrt(8 * candidates + 1) - 1) / 2)), smallest=4)
    return factors * (factors + 1) // 2


def _start_count(width: int) -> int:
    """Few lanes waste little on a short search; more give a bounded search more starts, while they stay in cache."""
    return 40 if width <= 10 else 64 if width <= 21 else 128 if width <= 136 else 64
