"""A beam search for the most probable models among all terms, for runs that the fold-over split cannot serve.

A model of k terms that leaves `rss` of a total of one, on ν degrees of freedom, has under Zellner's g-prior with the
best g a Bayes factor against the empty model of

    −2 log BF = (ν − k) log(rss / (ν − k)) + k log((1 − rss) / k) + ν log ν.

Its score is that less twice the log of its prior odds. Unlike AICc, the score does not reward the best of very many
near-saturated models. The functions take NumPy arrays, or JAX arrays under `vmap`.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.control import repeat

EXACT = 1e-13
"""Sums of squares are updated by subtraction, so this much of the total is rounding."""
DEPENDENT = 1e-9
WIDTH = 32
_LEAST_DF = 2
_MOST_SECOND_ORDER = 32
_TIE_BREAK = 1e-3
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
    alive: AnyArray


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
    outlier_odds: float = 1.0,
) -> Evidence:
    """Extend the best models of each size by every term, up to `depth` terms.

    `candidates`, (terms, n), and `y` are free of the intercept and blocks, which leave `df` degrees of freedom. The
    rows are the main effects, then the second-order terms, whose factors `incidence` (factors, second-order terms)
    marks with ones, then any indicators of single runs, each with the prior `outlier_odds`.
    """
    xp, count = namespace(candidates, y), len(candidates)
    lengths, total = (candidates**2).sum(axis=1), xp.maximum(y @ y, floor)
    floor, earlier = xp.maximum(floor / total, EXACT), np.tri(WIDTH, k=-1)
    is_run = 1.0 * (np.arange(count) >= sum(incidence.shape))
    preference = _TIE_BREAK * np.sqrt(np.arange(count) / count)

    def step(size: AnyArray, state: tuple[_Beam, Evidence]) -> tuple[_Beam, Evidence]:
        beam, evidence = state
        # A model that an earlier one of the beam also leads to differs from that by the term to be added.
        met = (earlier * (beam.inside @ beam.inside.T == size - 1)) @ beam.inside > 0
        allowed = beam.alive[:, None] & (beam.free > DEPENDENT * (1 + lengths)) & ~met & (df - size > _LEAST_DF)
        rss = xp.maximum(beam.rss[:, None] - beam.products**2 / xp.where(allowed, beam.free, np.inf), floor)
        cost = _prior_cost(beam.inside, incidence, outlier_odds) + (beam.inside @ preference)[:, None] + preference
        scores = xp.where(
            allowed, _fit_cost(rss, size + 1, df, (beam.inside @ is_run)[:, None] + is_run) + cost, np.inf
        ).ravel()
        kept = _lowest(scores)
        (parent, term), score = xp.divmod(kept, count), scores[kept]
        basis, column = beam.basis[parent], candidates[term]
        length = xp.sqrt(xp.maximum(beam.free[parent, term], DEPENDENT))[:, None]
        overlap = (basis @ column[:, :, None]).swapaxes(1, 2)
        direction = xp.where(xp.isfinite(score)[:, None], (column - (overlap @ basis)[:, 0]) / length, 0.0)
        along = direction @ candidates.T
        beam = _Beam(
            beam.inside[parent] + (term[:, None] == np.arange(count)),
            xp.where((np.arange(depth) == size)[:, None], direction[:, None], basis),
            beam.free[parent] - along**2,
            beam.products[parent] - along * (beam.products[parent, term][:, None] / length),
            rss[parent, term],
            xp.isfinite(score),
        )
        return beam, _updated(evidence, beam.inside, score)

    across = xp.ones((WIDTH, 1))
    start = _Beam(
        xp.zeros((WIDTH, count)),
        xp.zeros((WIDTH, depth, len(y))),
        across * lengths,
        across * (candidates @ y) / xp.sqrt(total),
        across[:, 0],
        xp.arange(WIDTH) == 0,
    )
    nothing = Evidence(xp.zeros(count, bool), total + np.inf, 0 * total - 1e6, xp.zeros(count))
    return repeat(depth, step, (start, nothing))[1]


def _fit_cost(rss: AnyArray, size: AnyArray, df: AnyArray, runs: AnyArray) -> AnyArray:
    """−2 log BF. Where F is below one, the best g is zero and the model is the empty one.

    Of the terms, `runs` are outliers. Their size goes with the noise, not with the effects, so g does not apply.
    """
    xp = namespace(rss)
    left = xp.maximum(df - size, 1)
    rss = xp.minimum(rss, left / (left + size))
    return (left + runs) * xp.log(rss * ((left + size) / left)) + (size - runs) * xp.log(
        (1 - rss) * ((left + size) / size)
    )


def _prior_cost(inside: AnyArray, incidence: AnyArray, outlier_odds: float) -> AnyArray:
    """−2 log of the prior odds of each model of the beam with each further term, as (models, terms)."""
    xp, (factors, seconds) = namespace(inside), incidence.shape
    main, second, runs = inside[:, :factors], inside[:, factors : factors + seconds], inside[:, factors + seconds :]
    lacking = (1 - main) @ incidence
    mains, products, hereditary, outliers = (
        part.sum(axis=1, keepdims=True) for part in (main, second, second * (lacking == 0), runs)
    )

    def each(expected: float, among: AnyArray) -> AnyArray:
        return 2 * xp.log(xp.maximum(among / expected, 1 / _MOST_ODDS))

    def cost(mains: AnyArray, hereditary: AnyArray) -> AnyArray:
        among_mains = hereditary * each(_HEREDITARY, mains * (mains + 1) / 2)
        return mains * each(_MAIN_EFFECTS, factors) + among_mains + (products - hereditary) * not_hereditary

    not_hereditary, outlier = each(_NOT_HEREDITARY, seconds), -2 * np.log(outlier_odds)
    own = cost(mains, hereditary)
    with_main = cost(mains + 1, hereditary + (second * (lacking == 1)) @ incidence.T)
    with_second = own + xp.where(lacking == 0, each(_HEREDITARY, mains * (mains + 1) / 2), not_hereditary)
    # Setting many runs apart would let any model fit the rest.
    with_run = xp.where(outliers < max(2, runs.shape[1] // _RUNS_PER_OUTLIER), own + outlier, np.inf) + 0 * runs
    return outliers * outlier + xp.concatenate([with_main, with_second, with_run], axis=1)


def _lowest(scores: AnyArray) -> AnyArray:
    """The positions of the lowest few, in order. XLA selects quickly only in single precision."""
    rounded = scores.astype(np.float32)
    if namespace(scores) is not np:
        return jax.lax.top_k(-rounded, WIDTH)[1]
    near = np.flatnonzero(rounded <= np.partition(rounded, WIDTH - 1)[WIDTH - 1])
    return near[np.argsort(rounded[near], kind="stable")[:WIDTH]]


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
