"""Running the pure estimators over a batch of responses: scaling, critical values, padding and chunks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxmix.numerics.arrays import Bools, Floats, Ints, bucket, pad
from jaxmix.numerics.batching import chunk_size, map_chunks, map_lanes
from jaxmix.numerics.compilation import compiled
from jaxmix.results.criteria import PENALTIES
from jaxmix.screening import estimate, likelihood
from jaxmix.screening.experiment.split import Split
from jaxmix.screening.experiment.terms import PARENTS_NEEDED, Terms
from jaxmix.screening.likelihood import LeastSquares, least_squares
from jaxmix.screening.selection.options import Options
from jaxmix.screening.selection.responses import Responses
from jaxmix.screening.subsets import Subsets, best_subsets

_FULL_QUADRATIC_FACTORS = 3
_FULL_QUADRATIC_TERMS = 6
_MOST_BY_DEFAULT = 32
_LANES = 64


class Chosen(NamedTuple):
    """The positions of each dataset's terms, filled up with −1, and what the search left to report."""

    positions: Ints
    exhaustive: Bools
    steps: Any = None


class Stages(NamedTuple):
    """The two stages of each dataset. `candidates` and `finalists` are kept only for a single one."""

    main: estimate.MainEffects
    candidates: Ints | None
    finalists: Ints | None


def _over_datasets(function: Callable[..., Any], lanes: int, static: Any, shared: Any, batch: Any) -> Any:
    return map_lanes(lambda one: function(**shared, **one, **dict(static)), batch, lanes)


_kernel = compiled(_over_datasets, static=["function", "lanes", "static"], many_small=True)
loglik = compiled(likelihood.loglik)


def _run(
    function: Callable[..., Any], shared: dict[str, Any], batch: dict[str, Any], lanes: int, size: int, /, **static: Any
) -> Any:
    """Call `function` for each dataset, `size` at a time. The last chunk is filled with zeros, which take no search."""

    def work(rows: slice) -> Any:
        chunk = jax.tree.map(lambda array: pad(array[rows], size), batch)
        return _kernel(function, lanes, tuple(static.items()), shared, chunk)

    return map_chunks(work, len(batch["y"]), size)


def _chunk(data: Responses, floats_each: int) -> int:
    """The chunk size follows the whole batch, so that its parts share one compiled shape."""
    return chunk_size(len(data.y), 8 * floats_each)


def _arguments(name: str, value: Any, varies: bool, **batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Put the design among the shared arguments or, where each dataset has its own, in the batch."""
    return ({}, {name: value, **batch}) if varies else ({name: value}, batch)


def select_forward(columns: Floats, data: Responses, terms: Terms, options: Options) -> Chosen:
    """Forward selection. `columns` is (terms, runs), or has a first axis for the datasets."""
    runs = columns.shape[-1]
    most = len(terms) if options.max_terms is None else terms.forced + options.max_terms
    sizes = np.arange(1, min(runs - 1, len(terms), most) + 1)
    counts, of_dataset = np.unique(np.maximum(data.runs, 1), return_inverse=True)
    penalty = np.where(sizes < counts[:, None], PENALTIES[options.criterion](sizes + 1, counts[:, None]), np.inf)
    shared, batch = _arguments(
        "columns", columns, columns.ndim == 3, y=data.y, floor=data.floor, penalty=penalty[of_dataset]
    )
    shared["parents"] = np.vstack([np.zeros((terms.second.start, 2), int), terms.parents + terms.main.start])
    shared["needed"] = np.where(np.arange(len(terms)) < terms.second.start, 0, PARENTS_NEEDED[options.heredity])
    floats = runs * (len(sizes) + len(terms) * (columns.ndim - 2)) + 4 * len(terms)
    found = _run(estimate.forward, shared, batch, _LANES, _chunk(data, floats), forced=terms.forced)
    positions = np.where(np.arange(len(sizes)) < found.size[:, None], found.order, -1)
    return Chosen(positions, np.ones(len(data.y), bool), found.order)


def select_two_stage(split: Split, data: Responses, terms: Terms, options: Options, go_on: bool = False) -> Chosen:
    """The two-stage method. The arrays of `split` may have a first axis for the datasets."""
    varies, total, factors = split.error_df.ndim == 1, len(data.y), split.information.shape[-1]
    critical = _critical_f(1, split.error_df, options.alpha_main) * np.ones(total)
    shared, batch = _arguments("split", split, varies, y=data.y, floor=data.floor, critical_f=critical)
    floats = 4 * factors**2 + (sum(array[0].size for array in split) if varies else 0)
    kind = {"by_rank": not split.error_df.all(), "orthogonal": not np.triu(split.information, 1).any()}
    main = _run(estimate.main_effects, shared, batch, _LANES, _chunk(data, floats), **kind)

    admitted = terms.admitted(main.active, options.heredity)
    second = Chosen(np.empty((total, 0), int), np.ones(total, bool), Stages(main, None, None))
    if admitted.any():
        second = _select_second_order(split, data, main, admitted, terms, options, go_on)
    forced = np.broadcast_to(np.arange(terms.forced), (total, terms.forced))
    positions = np.hstack([forced, np.where(main.active, np.arange(factors) + terms.forced, -1), second.positions])
    positions = np.sort(np.where(positions < 0, len(terms), positions), axis=1)
    return second._replace(positions=np.where(positions < len(terms), positions, -1))


def _select_second_order(
    split: Split,
    data: Responses,
    main: estimate.MainEffects,
    admitted: Bools,
    terms: Terms,
    options: Options,
    go_on: bool,
) -> Chosen:
    """Stage two. Datasets with about as many candidates are searched together."""
    varies, (total, factors) = split.error_df.ndim == 1, main.active.shape
    counts, active = admitted.sum(axis=1), np.count_nonzero(main.active, axis=1)
    limit = np.minimum(counts, _most_terms(split.even_df, active, options))
    room = max(1, min(len(terms.parents), int(_most_terms(split.even_df.max(), np.arange(factors + 1), options).max())))
    pooled_df = np.maximum(split.error_df + factors - active, 1)
    left_df = np.maximum(split.even_df[..., None] - np.arange(room + 1), 1)
    ratio = 1.0 if options.stop == "rmse" else _critical_f(left_df, pooled_df[:, None], options.alpha_second)
    enough = ratio * left_df * (main.pooled_ss / pooled_df)[:, None]
    wanting = (limit > 0) & (go_on | ((main.even**2).sum(axis=1) >= enough[:, 0]))

    second, exhaustive = np.full((total, room), -1), np.ones(total, bool)
    stages = Stages(main, None, None)
    widths = np.array([_padded_count(count) for count in range(counts.max() + 1)])[counts]
    for width in np.unique(widths[wanting]).tolist():
        rows = np.flatnonzero(wanting & (widths == width))
        candidates = pad(np.argsort(~admitted[rows], axis=1, kind="stable")[:, :width], len(rows), width)
        shared, batch = _arguments("second", split.second[rows] if varies else split.second, varies)
        shared |= {"most": float(options.max_subsets), "go_on": go_on}
        batch |= {"which": candidates, "count": counts[rows], "y": main.even[rows], "limit": limit[rows]}
        batch["enough"] = enough[rows, : width + 1]
        lanes = _lane_count(width)
        floats = width * lanes * 4 + (split.second[0].size if varies else 0)
        found = _run(_stage_two, shared, batch, 1, _chunk(data, floats), lanes=lanes, keep_finalists=total == 1)
        chosen = np.take_along_axis(candidates, found.chosen, axis=1) + terms.second.start
        second[rows, : chosen.shape[1]] = np.where(np.arange(chosen.shape[1]) < found.size[:, None], chosen, -1)
        exhaustive[rows] = found.exhaustive
        if total == 1:
            stages = Stages(main, candidates[0] + terms.second.start, found.finalists[0])
    return Chosen(second, exhaustive, stages)


def _stage_two(second: Any, which: Any, count: Any, keep_finalists: bool, **others: Any) -> Subsets:
    found = best_subsets(jnp.where(np.arange(len(which))[:, None] < count, second[which], 0.0), count, **others)
    return found if keep_finalists else found._replace(finalists=found.size)


def _most_terms(even_df: Any, active: Ints, options: Options) -> Ints:
    """Half the even degrees of freedom, or the full quadratic model in a few factors, unless the user says."""
    if options.max_terms is not None:
        return np.minimum(even_df, np.full_like(active, min(options.max_terms, np.max(even_df))))
    full = np.where(active <= _FULL_QUADRATIC_FACTORS, np.minimum(even_df, _FULL_QUADRATIC_TERMS), 0)
    return np.maximum(np.minimum(even_df // 2, _MOST_BY_DEFAULT), full)


def _critical_f(numerator_df: Any, denominator_df: Any, alpha: float) -> Floats:
    """The F that has an upper tail of `alpha`, computed once for each pair of degrees of freedom."""
    base = np.max(denominator_df) + 1
    pairs, inverse = np.unique(numerator_df * base + denominator_df, return_inverse=True)
    return special.fdtri(pairs // base, np.maximum(pairs % base, 1), 1 - alpha)[inverse]


def _padded_count(candidates: int) -> int:
    """Room for the second-order terms of 4, 6, 8, 12, ... factors, so that few shapes are compiled."""
    factors = bucket(int(np.ceil((np.sqrt(8 * candidates + 1) - 1) / 2)), smallest=4)
    return factors * (factors + 1) // 2


def _lane_count(width: int) -> int:
    """Few lanes waste little on a short search; more give a bounded search more starts, while they stay in cache."""
    return 40 if width <= 10 else 64 if width <= 21 else 128 if width <= 136 else 64


def refit(columns: Floats, data: Responses, positions: Ints, keep_inverse: bool) -> tuple[Ints, LeastSquares]:
    """Least squares on each dataset's terms. Without `keep_inverse`, only the diagonal of (X'X)⁻¹ is returned."""
    size = bucket(int((positions >= 0).sum(axis=1).max()), smallest=12)
    positions = pad(positions[:, :size], len(positions), size, fill=-1)
    shared, batch = _arguments("columns", columns, columns.ndim == 3, y=data.y, positions=positions)
    floats = (size + columns.shape[-2] * (columns.ndim - 2)) * columns.shape[-1] + 2 * size**2
    return positions, _run(_refit, shared, batch, _LANES, _chunk(data, floats), keep_inverse=keep_inverse)


def _refit(columns: Any, y: Any, positions: Any, keep_inverse: bool) -> LeastSquares:
    fit = least_squares(columns[positions], y, positions >= 0)
    return fit if keep_inverse else fit._replace(inverse=jnp.diagonal(fit.inverse))
