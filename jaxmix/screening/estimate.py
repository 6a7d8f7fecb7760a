"""Choosing terms for one response, in fixed shapes, so that `vmap` takes thousands at once.

The response is scaled to a total sum of squares of one. `floor` is the sum of squares that rounding alone can
leave: no residual is taken to be smaller, so an exact fit ends a search and gives finite statistics.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc
from scipy import special

from jaxmix.numerics.arrays import namespace
from jaxmix.numerics.linalg import cholesky
from jaxmix.numerics.precision import pure
from jaxmix.screening.experiment.split import Split

_DEPENDENT = 1e-9
_TIED = 1e-9


class Forward(NamedTuple):
    """The terms in their order of entry. The first `size` are chosen; the rest, up to a −1, were turned down."""

    order: Array
    size: Array


class MainEffects(NamedTuple):
    """Stage one. `even` is the part of the response that stage two explains, in the basis of the split."""

    estimate: Array
    active: Array
    ranked_p: Array
    error_ss: Array
    pooled_ss: Array
    even: Array


class _Search(NamedTuple):
    found: Forward
    entered: Array
    least: Array
    basis: Array
    residual: Array
    free: Array
    inside: Array
    criterion: Array
    running: Array


@pure
def forward(
    columns: Array,
    y: Array,
    floor: Array,
    penalty: Array,
    parents: Array,
    needed: Array,
    forced: int,
    choice: Array | None = None,
) -> Forward:
    """Add the term that lowers the RSS most until n log RSS + penalty rises. Of tied terms the first enters.

    `columns` is (terms, n), with the intercept first; the first `forced` enter unconditionally, as do those whose
    `needed` is negative. `penalty[i]` belongs to a model of i + 1 coefficients, and is infinite where that is too many.
    Term j may enter once `needed[j]` of the two terms `parents[j]` have. The last model of the path is chosen or,
    with a second penalty `choice`, the one that is best by that.
    """
    room, runs, terms = len(penalty), jnp.sum(columns[0]), np.arange(len(columns))
    lengths, is_forced = jnp.sum(columns**2, axis=1), (terms < forced) | (needed < 0)

    def step(state: _Search) -> _Search:
        size, waiting = state.entered, is_forced & ~state.inside
        must = jnp.any(waiting)
        parents_in = state.inside[parents[:, 0]].astype(int) + state.inside[parents[:, 1]]
        allowed = (state.free > _DEPENDENT * lengths) & jnp.where(
            must, terms == jnp.argmax(waiting), parents_in >= needed
        )
        gain = jnp.where(allowed, (columns @ state.residual) ** 2 / state.free, -1.0)
        term = jnp.argmax(allowed & (gain >= jnp.max(gain) * (1 - _TIED) - floor))
        direction = columns[term] - (state.basis @ columns[term]) @ state.basis
        direction /= jnp.sqrt(jnp.sum(direction**2))
        residual = state.residual - direction * (direction @ state.residual)
        deviance = runs * jnp.log(jnp.maximum(residual @ residual, floor))
        criterion, judged = deviance + penalty[size], deviance + (penalty if choice is None else choice)[size]
        possible = allowed[term] & (must | jnp.isfinite(criterion))
        enters = possible & (must | (criterion < state.criterion))
        is_best, slot = enters & (must | (judged < state.least)), np.arange(room) == size
        return _Search(
            Forward(
                jnp.where(slot & possible, term, state.found.order), jnp.where(is_best, size + 1, state.found.size)
            ),
            size + enters,
            jnp.where(is_best, judged, state.least),
            jnp.where(slot[:, None], direction, state.basis),
            residual,
            state.free - (columns @ direction) ** 2,
            state.inside | (terms == term),
            criterion,
            enters & (size + 1 < room),
        )

    zero, worst, basis = jnp.array(0), jnp.inf + floor, jnp.zeros((room, len(y)))
    nothing = Forward(jnp.full(room, -1), zero)
    start = _Search(nothing, zero, worst, basis, y, lengths, jnp.array(terms < 0), worst, floor >= 0)
    return jax.lax.while_loop(lambda state: state.running, step, start).found


@pure
def main_effects(
    split: Split,
    y: Array,
    floor: Array,
    critical_f: Array,
    by_rank: bool,
    orthogonal: bool,
    confirmed: Array | bool = True,
) -> MainEffects:
    """Find the active factors, and pool the others into the error.

    A factor is active where t² = β² / (σ² (X'X)⁻¹) passes `critical_f`. Where the design leaves no error, the effects
    are ranked, each is tested against the mean square of the smaller ones, and those down to the smallest p are
    active, less the smallest of them that are not `confirmed`. `by_rank` says whether that can happen, and
    `orthogonal` whether X'X is diagonal.
    """
    xp = namespace(y, floor, *split)
    estimate, even = xp.dot(split.slopes, y), xp.dot(split.even, y)
    error_ss = xp.sum(xp.dot(split.error, y) ** 2)
    size = estimate**2 / xp.sum(split.slopes**2, axis=1)
    active = size * split.error_df > critical_f * xp.maximum(error_ss, floor)
    # Single precision makes equal effects equal, so that their order does not turn on rounding.
    rounded, earlier = size.astype(np.float32), np.tri(len(size), k=-1, dtype=bool)
    follows = xp.where(earlier, rounded[:, None] <= rounded, rounded[:, None] < rounded)
    rank = xp.sum(follows, axis=1)
    sequential_ss = size
    if not orthogonal:
        order = xp.argsort(rank)
        factor = (np.linalg.cholesky if xp is np else cholesky)(xp.asarray(split.information)[order][:, order])
        sequential_ss = ((estimate[order] @ factor) ** 2)[rank]
    ranked_p = xp.full(len(size), np.nan)
    if by_rank:
        smaller_df, smaller_ss = len(size) - 1 - rank, xp.maximum(sequential_ss @ follows, floor)
        tail = special.betainc if xp is np else betainc
        p = tail(xp.maximum(smaller_df, 1) / 2, 0.5, smaller_ss / (smaller_ss + sequential_ss))
        ranked_p = xp.where(smaller_df > 0, p, np.nan)
        last = xp.min(xp.where(ranked_p > xp.min(xp.where(smaller_df > 0, p, 1.0)), len(size), rank))
        last = xp.max(xp.where(confirmed & (rank <= last), rank, -1))
        active = xp.where(split.error_df > 0, active, (rank <= last) & (size > floor))
    pooled_ss = error_ss + xp.sum(xp.where(active, 0.0, sequential_ss))
    return MainEffects(estimate, active, ranked_p, error_ss, xp.maximum(pooled_ss, floor), even)
