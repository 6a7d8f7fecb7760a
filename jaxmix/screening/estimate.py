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

from jaxmix.numerics.linalg import cholesky
from jaxmix.numerics.precision import pure
from jaxmix.screening.experiment.split import Split
from jaxmix.screening.likelihood import squared_length

_DEPENDENT = 1e-9
_TIED = 1e-9


class Forward(NamedTuple):
    """The terms in their order of entry. The first `size` are chosen; one more, unless it is −1, was turned down."""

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
    basis: Array
    residual: Array
    free: Array
    inside: Array
    criterion: Array
    running: Array


@pure
def forward(
    columns: Array, y: Array, floor: Array, penalty: Array, parents: Array, needed: Array, forced: int
) -> Forward:
    """Add the term that lowers the RSS most until n log RSS + penalty rises. Of tied terms the first enters.

    `columns` is (terms, n), with the intercept first; the first `forced` enter unconditionally. `penalty[i]` belongs
    to a model of i + 1 coefficients, and is infinite where that is too many. Term j may enter once `needed[j]` of the
    two terms `parents[j]` have.
    """
    room, runs, terms = len(penalty), jnp.sum(columns[0]), np.arange(len(columns))
    lengths = jnp.sum(columns**2, axis=1)

    def step(state: _Search) -> _Search:
        order, size = state.found
        parents_in = state.inside[parents[:, 0]].astype(int) + state.inside[parents[:, 1]]
        allowed = (state.free > _DEPENDENT * lengths) & (parents_in >= needed) & ((size >= forced) | (terms == size))
        gain = jnp.where(allowed, (columns @ state.residual) ** 2 / state.free, -1.0)
        term = jnp.argmax(gain >= jnp.max(gain) * (1 - _TIED) - floor)
        direction = columns[term] - (state.basis @ columns[term]) @ state.basis
        direction /= jnp.sqrt(squared_length(direction))
        residual = state.residual - direction * (direction @ state.residual)
        criterion = runs * jnp.log(jnp.maximum(residual @ residual, floor)) + penalty[size]
        possible = allowed[term] & ((size < forced) | jnp.isfinite(criterion))
        enters = possible & ((size < forced) | (criterion < state.criterion))
        slot = np.arange(room) == size
        return _Search(
            Forward(jnp.where(slot & possible, term, order), size + enters),
            jnp.where(slot[:, None], direction, state.basis),
            residual,
            state.free - (columns @ direction) ** 2,
            state.inside | (terms == term),
            criterion,
            enters & (size + 1 < room),
        )

    nothing = Forward(jnp.full(room, -1), jnp.array(0))
    start = _Search(nothing, jnp.zeros((room, len(y))), y, lengths, jnp.array(terms < 0), jnp.inf + floor, floor >= 0)
    return jax.lax.while_loop(lambda state: state.running, step, start).found


@pure
def main_effects(
    split: Split, y: Array, floor: Array, critical_f: Array, by_rank: bool, orthogonal: bool
) -> MainEffects:
    """Find the active factors, and pool the others into the error.

    A factor is active where t² = β² / (σ² (X'X)⁻¹) passes `critical_f`. Where the design leaves no error, the effects
    are ranked, each is tested against the mean square of the smaller ones, and those down to the smallest p are
    active. `by_rank` says whether that can happen, and `orthogonal` whether X'X is diagonal.
    """
    estimate, even = jnp.dot(split.slopes, y), jnp.dot(split.even, y)
    error_ss = squared_length(jnp.dot(split.error, y))
    size = estimate**2 / jnp.sum(split.slopes**2, axis=1)
    active = size * split.error_df > critical_f * jnp.maximum(error_ss, floor)
    # Single precision makes equal effects equal, so that their order does not turn on rounding.
    rounded, earlier = size.astype(jnp.float32), np.tri(len(size), k=-1, dtype=bool)
    follows = jnp.where(earlier, rounded[:, None] <= rounded, rounded[:, None] < rounded)
    rank = jnp.sum(follows, axis=1)
    sequential_ss = size
    if not orthogonal:
        order = jnp.argsort(rank)
        sequential_ss = ((estimate[order] @ cholesky(jnp.asarray(split.information)[order][:, order])) ** 2)[rank]
    ranked_p = jnp.full(len(size), jnp.nan)
    if by_rank:
        smaller_df, smaller_ss = len(size) - 1 - rank, jnp.maximum(sequential_ss @ follows, floor)
        p = betainc(jnp.maximum(smaller_df, 1) / 2, 0.5, smaller_ss / (smaller_ss + sequential_ss))
        ranked_p = jnp.where(smaller_df > 0, p, jnp.nan)
        last = jnp.min(jnp.where(ranked_p > jnp.nanmin(ranked_p), len(size), rank))
        active = jnp.where(split.error_df > 0, active, (rank <= last) & (size > floor))
    pooled_ss = error_ss + jnp.sum(jnp.where(active, 0.0, sequential_ss))
    return MainEffects(estimate, active, ranked_p, error_ss, jnp.maximum(pooled_ss, floor), even)
