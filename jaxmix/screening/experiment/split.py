"""How a fold-over design splits a response into main effects, second-order effects and error."""

from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Bools, Floats, Ints, pad
from jaxmix.screening.experiment.terms import Terms

_ZERO = 1e-8
_UNBALANCED = 1e-4


class Split(NamedTuple):
    """Linear maps of the response of n runs. X holds the m main effects, and c = n // 2 is room for the even part."""

    slopes: Floats
    """(X'X)⁻¹X', of shape (m, n)."""
    information: Floats
    """X'X, of shape (m, m)."""
    even: Floats
    """An orthonormal basis of what is equal in mirrored runs, less intercept and blocks; (c, n), padded with zeros."""
    error: Floats
    """The projector on what neither part holds, of shape (n, n)."""
    second: Floats
    """The second-order terms in the even basis, scaled to length one; (terms, c)."""
    even_df: Ints
    error_df: Ints


def orthonormal(rows: Floats) -> Floats:
    """An orthonormal basis of the span of some rows whose entries are of order one."""
    _, sizes, directions = np.linalg.svd(rows, full_matrices=False)
    return directions[sizes > _ZERO]


def without(rows: Floats, basis: Floats) -> Floats:
    """What is left of each row once the span of an orthonormal basis is taken out."""
    return rows - rows @ basis.T @ basis


def is_balanced(columns: Floats, terms: Terms) -> Bools:
    """Whether every factor sums to zero in every block, for columns of shape (..., terms, n)."""
    sums = columns[..., : terms.forced, :] @ np.swapaxes(columns[..., terms.main, :], -1, -2)
    return np.abs(sums).max(axis=(-2, -1)) <= _UNBALANCED


def split_design(columns: Floats, terms: Terms) -> Split | None:
    """Split a design, if it is a fold-over. The columns of a run that was not observed are all zero.

    Runs with equal or opposite settings form a set. Whatever is constant in each set is even, and holds every
    second-order term. So the spread among centre runs, like that among any replicates, counts as error.
    """
    observed, forced, main = columns[0], columns[: terms.forced], columns[terms.main]
    (members, unmatched), information = mirror_sets(main), main @ main.T
    if unmatched.any() or not is_balanced(columns, terms) or np.linalg.eigvalsh(information)[0] < _ZERO:
        return None
    base = orthonormal(forced)
    even = orthonormal(without(members * observed, base))
    slopes = np.linalg.solve(information, main)
    error = np.diag(observed) - base.T @ base - even.T @ even - main.T @ slopes
    room = len(observed) // 2
    second = columns[terms.second] @ pad(even, room).T
    lengths = np.linalg.norm(second, axis=1, keepdims=True)
    second /= np.where(lengths > _ZERO, lengths, np.inf)
    error_df = int(observed.sum()) - len(base) - len(even) - len(main)
    return Split(slopes, information, pad(even, room), error, second, np.array(len(even)), np.array(error_df))


def mirror_sets(main: Floats) -> tuple[Bools, Bools]:
    """Which runs belong to each set, as (sets, n), and which outnumber their mirror images."""
    leading = np.sign(main[main.astype(bool).argmax(axis=0), np.arange(main.shape[1])])
    seen: dict[bytes, int] = {}
    sets = np.array([seen.setdefault(run.tobytes(), len(seen)) for run in np.round(main * leading, 6).T + 0.0])
    members = sets == np.arange(len(seen))[:, None]
    return members, leading * (members @ leading)[sets] > 0
