"""How a fold-over design splits a response into main effects, second-order effects and error."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import place
from jaxmix.errors import listed
from jaxmix.numerics.arrays import Bools, Floats, Ints, pad
from jaxmix.screening.experiment.terms import Terms

_ZERO = 1e-8
_UNBALANCED = 1e-4
_ROWS_NAMED = 4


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


def split_design(columns: Floats, terms: Terms) -> Split | None:
    """Split a design, if it is a fold-over. The columns of a run that was not observed are all zero.

    Runs with equal or opposite settings form a set. Whatever is constant in each set is even, and holds every
    second-order term. So the spread among centre runs, like that among any replicates, counts as error.
    """
    observed, forced, main = columns[0], columns[: terms.forced], columns[terms.main]
    (members, unmatched), information = _mirror_sets(main), main @ main.T
    if unmatched.any() or np.abs(forced @ main.T).max() > _UNBALANCED or np.linalg.eigvalsh(information)[0] < _ZERO:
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


def _mirror_sets(main: Floats) -> tuple[Bools, Bools]:
    """Which runs belong to each set, as (sets, n), and which outnumber their mirror images."""
    leading = np.sign(main[main.astype(bool).argmax(axis=0), np.arange(main.shape[1])])
    seen: dict[bytes, int] = {}
    sets = np.array([seen.setdefault(run.tobytes(), len(seen)) for run in np.round(main * leading, 6).T + 0.0])
    members = sets == np.arange(len(seen))[:, None]
    return members, leading * (members @ leading)[sets] > 0


def why_no_split(columns: Floats, terms: Terms, labels: pd.Index) -> str:
    """Say which runs or factors keep a design from being split."""
    main = columns[terms.main]
    if _mirror_sets(main)[1].any():
        cause = _describe_unmatched(main, terms.names[terms.main], labels)
    elif np.abs(columns[: terms.forced] @ main.T).max() > _UNBALANCED:
        cause = "the blocks are not balanced: some runs are in another block than their mirror image"
    else:
        cause = f"there are too few pairs of runs to tell {len(main)} main effects apart: some runs are missing"
    return (
        f"The two-stage method needs every run beside its mirror image, in fold-over pairs, but {cause}. "
        "Use the method 'forward', which takes any runs."
    )


def _describe_unmatched(main: Floats, names: tuple[str, ...], labels: pd.Index) -> str:
    rows = [place(labels, row) for row in np.flatnonzero(_mirror_sets(main)[1]).tolist()]
    more = f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else ""
    off_level = [name for name, values in zip(names, main, strict=True) if (values % 1).any()]
    at_fault = [
        name for j, name in enumerate(names) if len(names) > 1 and not _mirror_sets(np.delete(main, j, 0))[1].any()
    ]
    if off_level:
        cause = f"some settings of {listed(off_level)} are off the three levels low, midway and high"
    elif at_fault and 2 * len(rows) > len(labels):
        cause = f"they pair up without {listed(at_fault)}. If that holds the blocks, name it with `block`"
    else:
        cause = (
            f"a run is missing, has no response or has a wrong setting{f' of {listed(at_fault)}' if at_fault else ''}"
        )
    return f"there is no mirror image for {', '.join(rows[:_ROWS_NAMED])}{more}: {cause}"
