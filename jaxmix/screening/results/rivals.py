"""Finding the models that fit about as well as a chosen one."""

import heapq
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.screening.experiment.split import orthonormal, without

MOST_RIVALS = 50
TIED = 1e-8
_CANCELLATION = 1e-7

Subset = tuple[int, ...]


def rss_of(columns: Floats, y: Floats, subset: Iterable[int]) -> float:
    """The residual sum of squares of some terms."""
    return float((without(y, orthonormal(columns[list(subset)])) ** 2).sum())


def rss_of_each_step(columns: Floats, y: Floats, order: Iterable[int]) -> Iterator[Floats]:
    """Before each of some independent terms enters, the RSS that every term would give in its place."""
    others, residual, lengths = columns, y, _squared_lengths(columns)
    for term in order:
        yield _rss_with_each(others, residual, lengths)
        direction = others[term, None] / np.linalg.norm(others[term])
        others, residual = without(others, direction), without(residual, direction)


def _squared_lengths(rows: Floats) -> Floats:
    return np.einsum("ij,ij->i", rows, rows)


def _rss_with_each(others: Floats, residual: Floats, whole_lengths: Floats) -> Floats:
    """The RSS with each further term, given what a model leaves of it and of y; infinite if it leaves nothing."""
    lengths = _squared_lengths(others)
    free = lengths > 1e-9 * np.maximum(whole_lengths, 1e-9)
    slopes = others @ residual / np.where(free, lengths, 1.0)
    return np.where(free, _squared_lengths(residual - slopes[:, None] * others), np.inf)


def _exchanges(
    columns: Floats, y: Floats, subset: Subset, exchangeable: Bools, most_rss: float
) -> Iterator[tuple[float, Subset]]:
    """The subsets one exchange away with an RSS of at most `most_rss`, best first, from one factorization.

    Dropping a term frees one direction u, which adds (u'a)(u'b) to each product of residuals a'b. The difference
    of squares loses digits, so it only screens the exchanges.
    """
    inside, outside = list(subset), np.setdiff1d(np.flatnonzero(exchangeable), subset)
    basis, triangle = np.linalg.qr(columns[inside].T)
    freed = np.linalg.solve(triangle, basis.T)
    freed /= np.linalg.norm(freed, axis=1, keepdims=True)
    others, residual = without(columns[outside], basis.T), without(y, basis.T)
    along, lost, whole_lengths = freed @ columns[outside].T, (freed @ y)[:, None], _squared_lengths(columns[outside])
    lengths = np.maximum(_squared_lengths(others) + along**2, 1e-18)
    rough = residual @ residual + lost**2 - (others @ residual + along * lost) ** 2 / lengths
    close = exchangeable[inside, None] & (rough <= most_rss + _CANCELLATION * (y @ y))
    rss = np.full(close.shape, np.inf)
    for leaving in np.flatnonzero(close.any(axis=1)):
        near, direction = close[leaving], freed[leaving]
        left = others[near] + along[leaving, near, None] * direction
        rss[leaving, near] = _rss_with_each(left, residual + lost[leaving] * direction, whole_lengths[near])
    pairs = np.argwhere(rss <= most_rss)
    # A large model has thousands of these, so each is written out only when its turn comes.
    return (
        (float(rss[i, j]), tuple(sorted([*subset[:i], *subset[i + 1 :], int(outside[j])])))
        for i, j in pairs[np.argsort(rss[tuple(pairs.T)], kind="stable")]
    )


def by_exchange(
    columns: Floats,
    y: Floats,
    starts: Iterable[Subset],
    exchangeable: Bools,
    most_rss: float,
    admissible: Callable[[Subset], bool] = lambda _: True,
) -> dict[Subset, float]:
    """The subsets with an RSS of at most `most_rss` that exchanges of one term lead to, with that RSS, best first.

    Subsets that span the same space are all linked by such exchanges. The walk ends after `MOST_RIVALS`.
    """
    given = set(starts)
    first = sorted((rss, start) for start in given if (rss := rss_of(columns, y, start)) <= most_rss)
    waiting: Iterator[tuple[float, Subset]] = iter(first)
    found: dict[Subset, float] = {}
    while len(found) <= MOST_RIVALS and (best := next(waiting, None)):
        rss, subset = best
        if subset not in found and (subset in given or admissible(subset)):
            found[subset] = rss
            waiting = heapq.merge(waiting, _exchanges(columns, y, subset, exchangeable, most_rss))
    return {subset: found[subset] for subset in sorted(found, key=lambda one: (float(f"{found[one]:.7g}"), one))}
