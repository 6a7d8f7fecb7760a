"""A beam search for the most probable models among all terms, for runs that the fold-over split cannot serve.

A model of k terms that leaves `rss` of a total of one, on ν degrees of freedom, has under Zellner's g-prior with the
best g a Bayes factor against the empty model of

    −2 log BF = (ν − k) log(rss / (ν − k)) + k log((1 − rss) / k) + ν log ν.

Its score is that less twice the log of its prior odds. Unlike AICc, the score does not reward the best of very many
near-saturated models. The functions take NumPy arrays, or JAX arrays under `vmap`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.control import repeat_while

EXACT = 1e-13
"""Sums of squares are updated by subtraction, so this much of the total is rounding."""
DEPENDENT = 1e-9
WIDTH = 32
_LEAST_DF = 2
_MOST_SECOND_ORDER = 32
_TIE_BREAK = 1e-3
_PATIENCE = 16
_RUNS_PER_OUTLIER = 10
# The prior odds of a term are the number expected of its kind over the number that there are, and at most one half.
_MOST_ODDS = 0.5
_MAIN_EFFECTS, _HEREDITARY, _NOT_HEREDITARY = 3.5, 3.0, 0.1


class Evidence(NamedTuple):
    """Of the models other than the empty one: the `best` and its `score`, their summed odds, and each term's share."""

    best: AnyArray
    score: AnyArray
    log_odds: AnyArray
    share: AnyArray


class _Beam(NamedTuple):
    """Models of one size, best first. `free` and `products` are a'a and a'y for what each leaves of every term a."""

    inside: AnyArray
    basis: AnyArray
    free: AnyArray
    products: AnyArray
    rss: AnyArray
    score: AnyArray


_State = tuple[AnyArray, _Beam, Evidence]


def search_depth(df: int, factors: int) -> int:
    """Room for every main effect, and for as many second-order terms as the two-stage method allows."""
    return max(1, min(df - _LEAST_DF, factors + int(np.clip(df // 4, 6, _MOST_SECOND_ORDER))))


def within_blocks(rows: AnyArray, forced: AnyArray) -> AnyArray:
    """Subtract each block's mean. `forced` holds the intercept and the indicators of the blocks after the first."""
    xp = namespace(rows, forced)
    members = xp.concatenate([forced[:1] - forced[1:].sum(axis=0), forced[1:]])
    return rows - (rows @ members.T / xp.maximum(members.sum(axis=1), 1)) @ members


def most_probable(
    candidates: AnyArray,
    y: AnyArray,
    df: AnyArray,
    floor: AnyArray,
    incidence: AnyArray,
    depth: int,
    outlier_costs: Floats | None = None,
    width: int = WIDTH,
) -> Evidence:
    """Extend the `width` best models of each size by every term, up to `depth` terms.

    `candidates`, (terms, n), and `y` are free of the intercept and blocks, which leave `df` degrees of freedom. The
    rows are the main effects, then the second-order terms, whose factors `incidence` (factors, second-order terms)
    marks with ones, then any indicators of single runs, whose −2 log prior odds are `outlier_costs[i, i]`, and
    `outlier_costs[i, j]` more beside run j.
    """
    xp, count = namespace(candidates, y), len(candidates)
    lengths, total = (candidates**2).sum(axis=1), xp.maximum(y @ y, floor)
    floor, earlier, terms = xp.maximum(floor / total, EXACT), np.tri(width, k=-1), np.arange(count)
    is_run, least_free = 1.0 * (terms >= sum(incidence.shape)), DEPENDENT * (1 + lengths)
    prior = _prior(incidence, np.zeros((0, 0)) if outlier_costs is None else outlier_costs)

    def step(state: _State) -> _State:
        size, beam, evidence = state
        # A model that an earlier one of the beam also leads to differs from that by the term to be added.
        is_new = (earlier * (beam.inside @ beam.inside.T == size - 1)) @ beam.inside == 0
        allowed = xp.isfinite(beam.score)[:, None] & (beam.free > least_free) & is_new
        rss = xp.maximum(beam.rss[:, None] - beam.products**2 / xp.maximum(beam.free, least_free), floor)
        cost = _fit_cost(rss, size + 1, df, (beam.inside @ is_run)[:, None] + is_run) + prior(beam.inside)
        scores = xp.where(allowed, cost, np.inf).ravel()
        kept = _lowest(scores, width)
        (parent, term), score = xp.divmod(kept, count), scores[kept]
        basis, column = beam.basis[parent], candidates[term]
        scale = (xp.isfinite(score) / xp.sqrt(xp.maximum(beam.free[parent, term], DEPENDENT)))[:, None]
        direction = scale * (column - ((basis @ column[:, :, None]).swapaxes(1, 2) @ basis)[:, 0])
        along = direction @ candidates.T
        beam = _Beam(
            xp.maximum(beam.inside[parent], term[:, None] == terms),
            np.hstack([basis, direction[:, None]]) if xp is np else basis.at[:, size].set(direction),
            beam.free[parent] - along**2,
            beam.products[parent] - along * (scale * beam.products[parent, term][:, None]),
            rss[parent, term],
            score,
        )
        return size + 1, beam, _updated(evidence, beam.inside, score)

    def is_promising(state: _State) -> AnyArray:
        # Terms of one size hide each other, so the score can rise for some steps before it falls.
        size, beam, evidence = state
        return (size < depth) & (df - size > _LEAST_DF) & (beam.score[0] - _PATIENCE - df / 3 < evidence.score)

    across = xp.ones((width, 1))
    start = _Beam(
        xp.zeros((width, count)),
        xp.zeros((width, 0 if xp is np else depth, len(y))),
        across * lengths,
        across * (candidates @ y) / xp.sqrt(total),
        across[:, 0],
        xp.where(np.arange(width) == 0, 0.0, np.inf),
    )
    nothing = Evidence(xp.zeros(count, bool), total + np.inf, 0 * total - 1e6, xp.zeros(count))
    return repeat_while(is_promising, step, (0, start, nothing))[2]


def _fit_cost(rss: AnyArray, size: AnyArray, df: AnyArray, runs: AnyArray) -> AnyArray:
    """−2 log BF. Where F is below one, the best g is zero and the model is the empty one.

    Of the terms, `runs` are outliers. Their size goes with the noise, not with the effects, so g does not apply.
    """
    xp = namespace(rss)
    left = xp.maximum(df - size, 1)
    rss = xp.minimum(rss, left / (left + size))
    unexplained, explained = rss * ((left + size) / left), (1 - rss) * ((left + size) / size)
    return (left + runs) * xp.log(unexplained) + (size - runs) * xp.log(explained)


def _prior(incidence: AnyArray, outlier_costs: Floats) -> Callable[[AnyArray], AnyArray]:
    """From a beam's (models, terms) to −2 log of the prior odds of each model with each further term."""
    (factors, seconds), end = incidence.shape, sum(incidence.shape)
    most_outliers, each_run = max(2, len(outlier_costs) // _RUNS_PER_OUTLIER), np.diagonal(outlier_costs)
    together = outlier_costs - np.diag(each_run)

    def each(expected: float, among: Any) -> Any:
        return 2 * np.log(np.maximum(among / expected, 1 / _MOST_ODDS))

    not_hereditary = each(_NOT_HEREDITARY, seconds)
    costs = np.concatenate([np.repeat([each(_MAIN_EFFECTS, factors), not_hereditary], incidence.shape), each_run])
    costs += _TIE_BREAK * np.sqrt(np.arange(len(costs)) / len(costs))
    # What a second-order term saves by having its factors in a model, by the number of main effects there.
    savings = not_hereditary - each(_HEREDITARY, np.cumsum(np.arange(factors + 2)))

    def cost(inside: AnyArray) -> AnyArray:
        xp, main, second, runs = namespace(inside), inside[:, :factors], inside[:, factors:end], inside[:, end:]
        lacking, mains = (1 - main) @ incidence, main.sum(axis=1, keepdims=True).astype(int)
        saving, next_saving, is_hereditary = xp.asarray(savings)[mains], xp.asarray(savings)[mains + 1], lacking == 0
        hereditary = (second * is_hereditary).sum(axis=1, keepdims=True)
        with_main = (hereditary + (second * (lacking == 1)) @ incidence.T) * next_saving
        beside = runs @ together
        # Setting many runs apart would let any model fit the rest.
        with_run = xp.where(runs.sum(axis=1, keepdims=True) < most_outliers, hereditary * saving - beside, -np.inf)
        saved = xp.concatenate([with_main, (hereditary + is_hereditary) * saving, with_run], axis=1)
        return (inside @ costs + (beside * runs).sum(axis=1) / 2)[:, None] + costs - saved

    return cost


def _lowest(scores: AnyArray, width: int) -> AnyArray:
    """The positions of the lowest few, in order. XLA selects quickly only in single precision."""
    rounded = scores.astype(np.float32)
    if namespace(scores) is not np:
        return jax.lax.top_k(-rounded, width)[1]
    near = np.flatnonzero(rounded <= np.partition(rounded, width - 1)[width - 1])
    return near[np.argsort(rounded[near], kind="stable")[:width]]


def _updated(evidence: Evidence, inside: AnyArray, score: AnyArray) -> Evidence:
    """Take in the models of one more size."""
    xp = namespace(score)
    top = xp.maximum(evidence.log_odds, -score[0] / 2)
    old, new = xp.exp(evidence.log_odds - top), xp.exp(-score / 2 - top)
    total, better = old + new.sum(), score[0] < evidence.score
    return Evidence(
        xp.where(better, inside[0] > 0, evidence.best),
        xp.minimum(score[0], evidence.score),
        top + xp.log(total),
        (old * evidence.share + new @ inside) / total,
    )
