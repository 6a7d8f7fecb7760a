"""The search for the best subset of second-order terms, in fixed shapes.

A number of lanes each take a subset and add the one term that suits it best. To search all subsets of k terms, the
lanes work through all subsets of k − 1. Where those are too many, each lane extends the best subset that it has met
and then exchanges its terms one at a time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import comb

from jaxmix.numerics.precision import pure

_DEPENDENT = 1e-9
_EXACT = 1e-13
_TIE_BREAK = 1e-11
_ROUNDS_OF_EXCHANGE = 2
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Subsets(NamedTuple):
    """The first `size` entries of `chosen` are the terms. `exhaustive` is false where the search for them was bounded.

    `finalists[k - 1]`, of shape (room, lanes), holds each lane's best subset of k terms, and −1 where it has none.
    """

    chosen: Array
    size: Array
    exhaustive: Array
    finalists: Array


class _Lanes(NamedTuple):
    terms: Array
    rss: Array
    score: Array


@pure
def best_subsets(
    candidates: Array, count: Array, y: Array, enough: Array, limit: Array, most: Array, go_on: Array, lanes: int
) -> Subsets:
    """Return the subset with the least RSS for the first k at which that RSS is below `enough[k]`, or k is `limit`.

    `candidates` is (terms, c): `count` rows of length one, then zeros. `y` is (c,) and `enough` is (room + 1,).
    All subsets of a size are searched if there are at most `most`. With `go_on`, such sizes are also searched
    past the chosen one, for `finalists`. Of tied subsets, the one with the earlier terms is chosen.
    """
    room, total = len(enough) - 1, y @ y
    rows = jnp.vstack([candidates, y * jax.lax.rsqrt(jnp.maximum(total, 1e-200))])
    gram = rows @ rows.T
    binomial = jnp.asarray(comb(np.arange(len(candidates) + 1), np.arange(room + 2)[:, None]).round())
    slots = np.arange(room)[:, None]

    def is_exhaustive(size: Array) -> Array:
        return (size == 1) | (binomial[size, count] <= most)

    def grow(size: Array, previous: Array) -> _Lanes:
        exhaustive, starts = is_exhaustive(size), binomial[size - 1, count - 1]

        def turn(number: Array, best: _Lanes) -> _Lanes:
            rank = jnp.minimum(number * lanes + np.arange(float(lanes)), starts - 1)
            kept = jnp.where(number == 0, best.terms, jnp.roll(best.terms, -1, axis=0))
            new = _extend(gram, jnp.where(exhaustive, _unrank(rank, size - 1, binomial, room), kept), size - 1)
            better = ~exhaustive | (new.score < best.score)
            return jax.tree.map(lambda one, other: jnp.where(better, one, other), new, best)

        turns = jnp.where(exhaustive, jnp.ceil(starts / lanes), 1 + _ROUNDS_OF_EXCHANGE * size).astype(int)
        return jax.lax.fori_loop(0, turns, turn, _Lanes(previous, jnp.full(lanes, jnp.inf), jnp.full(lanes, jnp.inf)))

    State = tuple[Array, Array, Array, Subsets]

    def unfinished(state: State) -> Array:
        size, wanting, _, _ = state
        return (size < limit) & (wanting | (go_on & is_exhaustive(size + 1)))

    def next_size(state: State) -> State:
        size, wanting, previous, found = state
        size += 1
        best = grow(size, previous)
        winner = jnp.argmin(best.score)
        rss, takes = best.rss[winner], wanting & jnp.isfinite(best.score[winner])
        finalists = jnp.where(jnp.isfinite(best.score) & (slots < size), best.terms, -1)
        found = Subsets(
            jnp.where(takes, best.terms[:, winner], found.chosen),
            jnp.where(takes, size, found.size),
            found.exhaustive & (~takes | is_exhaustive(size)),
            jnp.where(slots[..., None] == size - 1, finalists, found.finalists),
        )
        return size, takes & (rss > _EXACT) & (rss * total >= enough[size]), best.terms, found

    zero, empty = jnp.array(0), jnp.zeros((room, lanes), jnp.int32)
    nothing = Subsets(empty[:, 0], zero, jnp.array(True), jnp.full((room, room, lanes), -1, jnp.int32))
    return jax.lax.while_loop(unfinished, next_size, (zero, total >= enough[0], empty, nothing))[3]


def _unrank(rank: Array, size: Array, binomial: Array, room: int) -> Array:
    """The subsets s₁ < s₂ < ... with Σ C(sᵢ, i) = rank. Those of the first p terms are the first C(p, size)."""

    def step(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, terms = state
        counts = binomial[size - done]
        term = jnp.sum(counts[:, None] <= left, axis=0, dtype=jnp.int32) - 1
        return left - counts[term], jnp.where(np.arange(room)[:, None] == done, term, terms)

    return jax.lax.fori_loop(0, size, step, (rank, jnp.zeros((room, len(rank)), jnp.int32)))[1]


def _extend(gram: Array, terms: Array, size: Array) -> _Lanes:
    """Add the best further term to the first `size` of each lane. `gram` has the response in its last row.

    With L the Cholesky columns of a lane's terms, G − LL' holds what they leave: the squared lengths d of the other
    terms on its diagonal, and their products b with the response. Term j then lowers the RSS by b_j² / d_j.
    """
    room, lanes = terms.shape
    preference = _TIE_BREAK * jnp.sqrt(np.arange(len(gram) - 1) / len(gram))

    def step(i: Array, state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        factor, lengths, products, cost = state
        term = terms[i]
        own = _pick(factor, term)
        pivot = _pick(lengths, term)
        scale = jax.lax.rsqrt(jnp.maximum(pivot, _DEPENDENT))
        own, column = own * scale, gram.at[:, term].get(**_IN_BOUNDS) * scale
        column = jax.lax.fori_loop(0, i, lambda j, column: column - factor[j] * own[j], column)
        cost += jnp.where(pivot > _DEPENDENT, preference[term], jnp.inf)
        return factor.at[i].set(column), lengths - column**2, products - column * column[-1], cost

    across = jnp.ones(lanes)
    start = (
        jnp.zeros((max(room - 1, 1), len(gram), lanes)),
        jnp.diagonal(gram)[:, None] * across,
        gram[:, -1:] * across,
        jnp.zeros(lanes),
    )
    _, lengths, products, cost = jax.lax.fori_loop(0, size, step, start)
    rss = jnp.where(lengths[:-1] > _DEPENDENT, lengths[-1] - products[:-1] ** 2 / lengths[:-1], jnp.inf)
    term = jax.lax.argmin(rss + preference[:, None], 0, jnp.int32)
    least = _pick(rss, term)
    score = jnp.where(jnp.isfinite(cost), least + cost + preference[term], jnp.inf)
    return _Lanes(jnp.where(np.arange(room)[:, None] == size, term, terms), least, score)


def _pick(values: Array, term: Array) -> Array:
    """Each lane's own term: (..., terms, lanes) gives (..., lanes)."""
    return values.at[..., term, np.arange(len(term))].get(**_IN_BOUNDS)
