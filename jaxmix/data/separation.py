"""Separation: a direction in which the coefficients of a categorical regression can grow and only fit better.

Everything here works on a *signed* matrix A, with one row a for each inequality that the responses set, such as
x for a success and −x for a failure. The data are separated when some d has A d ≥ 0 and A d ≠ 0.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import special

from jaxmix.data.conditioning import orthonormalize
from jaxmix.errors import DataError, listed
from jaxmix.numerics.arrays import Bools, Floats

_NEWTON_STEPS = 20
_LEAST_MARGIN = 1e-6
_MOST_CELLS = 8


def signed_rows(matrix: NDArray[Any], successes: ArrayLike, failures: ArrayLike) -> NDArray[Any]:
    """Return the signed matrix of a binomial regression. A row with both outcomes stands twice."""
    return np.concatenate([matrix[np.asarray(successes) > 0], -matrix[np.asarray(failures) > 0]])


def is_separated(signed: Floats) -> bool:
    """Whether the likelihood has no finite maximum. The answer does not depend on the units of the columns."""
    basis = orthonormalize(signed).q * np.sqrt(len(signed))
    return bool(basis.size and not _proves_overlap(basis) and _raised(basis).any())


def separating_terms(signed: Floats, labels: Sequence[str]) -> tuple[str, ...]:
    """Return terms that separate the data together, none of which can be spared; or none if the data overlap.

    `labels` names the term of each column, and columns may share a label. The intercept is named only where it
    separates alone.
    """
    if not is_separated(signed):
        return ()
    needed = list(dict.fromkeys(labels))
    for label in reversed(needed.copy()):
        rest = [other for other in needed if other != label]
        if label != "Intercept" and is_separated(signed[:, np.isin(labels, rest)]):
            needed = rest
    return tuple(label for label in needed if label != "Intercept") or ("Intercept",)


def separating_directions(signed: Floats) -> Floats:
    """Return directions, one to a row, from the middle and from near the edges of the cone of those that separate.

    Each has a largest A d of one. There are none if the data overlap.
    """
    from scipy import linalg, optimize, sparse

    if not is_separated(signed):
        return np.empty((0, signed.shape[1]))
    basis = orthonormalize(signed)
    q, (rows, width) = basis.q * np.sqrt(len(signed)), basis.q.shape
    # Maximizing Σt subject to A d ≥ t and 0 ≤ t ≤ 1 finds all the rows that any direction separates.
    cost, bounds = np.repeat([0.0, -1.0], [width, rows]), [(None, None)] * width + [(0, 1)] * rows
    solution = optimize.linprog(cost, sparse.hstack([-q, sparse.eye_array(rows)]), np.zeros(rows), bounds=bounds).x
    if solution is None or not (separated := solution[width:] > 0.5).any():
        return np.empty((0, signed.shape[1]))
    axes = linalg.null_space(np.linalg.qr(q[~separated], mode="r"), 1e-9)
    middle, sideways = axes @ (axes.T @ solution[:width]), np.vstack([axes.T, -axes.T])
    closing = (-sideways @ q[separated].T / (q[separated] @ middle)).max(1)
    found = np.vstack([middle, middle + 0.99 * sideways / np.maximum(closing, 1e-3)[:, None]])
    directions = np.zeros((len(found), signed.shape[1]))
    directions[:, basis.kept] = found @ basis.r_inverse.T
    directions /= (directions @ signed.T).max(1, keepdims=True)
    return np.where(np.abs(directions) * np.abs(signed).max(0) > 1e-9, directions, 0.0)


def refuse_separation(signed: Floats, labels: Sequence[str], response: str, rows: pd.DataFrame) -> None:
    """Raise a `DataError` that names the separating terms and where they do so. `rows` has each signed row's data."""
    terms = separating_terms(signed, labels)
    if terms == ("Intercept",):
        raise DataError(f"The response '{response}' takes one value only, so there is nothing to estimate.")
    if terms:
        subject = f"the term {listed(terms)} predicts" if len(terms) == 1 else f"the terms {listed(terms)} predict"
        # The margins of an interaction can separate further cells of it.
        named = _variables(" ".join(terms), rows)
        within = [set(_variables(label, rows)) <= set(named) for label in labels]
        place = _place(rows[named], _predicted(signed[:, within]))
        raise DataError(
            f"The data are separated: {subject} '{response}' without error {place}, so "
            "the likelihood has no finite maximum. Leave out the term, merge its levels, or drop those rows."
        )


def check_separation(
    matrix: Floats, labels: Sequence[str], successes: ArrayLike, failures: ArrayLike, response: str, rows: pd.DataFrame
) -> None:
    """Refuse a binary or binomial regression that is separated. For a 0/1 response, give `y` and `1 - y`."""
    signed = rows.iloc[np.abs(signed_rows(np.arange(len(rows)), successes, failures))]
    refuse_separation(signed_rows(matrix, successes, failures), labels, response, signed)


def _predicted(signed: Floats) -> Bools:
    """The rows that some separating direction raises. Those found stop binding, as that direction can outgrow any."""
    found = np.zeros(len(signed), bool)
    while not found.all() and is_separated(signed[~found]):
        found[~found] = _raised(orthonormalize(signed[~found]).q * np.sqrt((~found).sum()))
    return found


def _variables(label: str, rows: pd.DataFrame) -> list[Any]:
    return [name for name in rows if re.search(rf"(?<![\w.]){re.escape(str(name))}(?![\w.])", label)]


def _place(rows: pd.DataFrame, predicted: Bools) -> str:
    """Name the levels or cells that hold the predicted rows, or else the rows themselves."""
    labels, total = rows.index[predicted].unique(), rows.index.nunique()
    factors = [name for name in rows if rows[name].dtype.kind not in "iuf" or 2 * rows[name].nunique() <= total]
    cells = rows.loc[predicted, factors].drop_duplicates()
    if factors and (len(cells) < len(rows[factors].drop_duplicates()) or len(cells) <= _MOST_CELLS):
        described = [
            " and ".join(f"{name} is '{value}'" for name, value in zip(factors, cell, strict=True))
            for cell in cells.head(_MOST_CELLS).itertuples(index=False)
        ]
        more = f", and in {len(cells) - _MOST_CELLS} more cells" if len(cells) > _MOST_CELLS else ""
        return f"where {', and where '.join(described)}{more}"
    return "in every row" if len(labels) == total else f"in the rows {listed(labels)}"


def _proves_overlap(signed: Floats) -> bool:
    """Look for u > 0 with A'u = 0, which rules out separation (Stiemke's lemma) far faster than a linear program.

    With r = expit(−Aβ) and Newton's step δ of the logistic likelihood, u = r (1 − (1 − r) Aδ) has A'u = 0.
    """
    margin = np.zeros(len(signed))
    for _ in range(_NEWTON_STEPS):
        residual = special.expit(-margin)
        try:
            change = signed @ np.linalg.solve((signed.T * (residual * (1 - residual))) @ signed, residual @ signed)
        except np.linalg.LinAlgError:
            return False
        if ((1 - residual) * change).max() < 0.5:
            return bool(margin.max() < 30) or _spans_all(signed[margin < 30])
        margin += change
    return False


def _spans_all(signed: Floats) -> bool:
    """Rows whose residual is lost in rounding prove nothing, so the others must pin every direction."""
    return len(orthonormalize(signed).kept) == signed.shape[1]


def _raised(signed: Floats) -> Bools:
    """Maximize the sum of A d subject to A d ≥ 0 and |d| ≤ 1, and mark the rows that end above zero."""
    from scipy.optimize import linprog

    result = linprog(-signed.mean(axis=0), A_ub=-signed, b_ub=np.zeros(len(signed)), bounds=(-1, 1))
    return np.zeros(len(signed), bool) if result.x is None else signed @ result.x > _LEAST_MARGIN
