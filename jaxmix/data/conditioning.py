"""Well-conditioned coordinates for a model matrix, so that no answer depends on the units of its columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmix.errors import DataWarning, listed, warn
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.blas import blas_for

_ALIASED = 1e-7
_ROUNDING = 1e-13
_NULL = 1e-10
_PANEL = 64
_CANCELLED = 0.1


class Basis(NamedTuple):
    """`matrix[:, kept] = q @ r`, with q'q = I and r upper triangular with a positive diagonal.

    Coefficients γ on `q` are β = r⁻¹γ on the kept columns.
    """

    q: Floats
    r: Floats
    kept: Ints

    @property
    def r_inverse(self) -> Floats:
        return np.linalg.inv(self.r)


def orthonormalize(matrix: Floats) -> Basis:
    """Orthonormalize the columns in order, leaving out each one that the earlier ones explain.

    A column is judged by its spread about its mean, so that a large constant part, as in a time stamp, does not
    make it look aliased.
    """
    with blas_for(matrix.size):
        return _gram_schmidt(matrix)


def _gram_schmidt(matrix: Floats) -> Basis:
    rows, width = matrix.shape
    columns = np.ascontiguousarray(matrix.T)
    q, r = np.empty((min(rows, width), rows)), np.zeros((width, width))
    kept: list[int] = []

    def project(rest: Floats, first: int, own: int | slice) -> Floats:
        """Take the basis from `first` on out of some columns. A second pass removes what rounding left of it."""
        for _ in range(2 if len(kept) > first else 0):
            weights = rest @ q[first : len(kept)].T
            rest = rest - weights @ q[first : len(kept)]
            r[first : len(kept), own] += weights.T
        return rest

    for index, column in enumerate(columns):
        rank = len(kept)
        # A panel of columns meets the earlier ones in one matrix product, which is many times faster.
        if index % _PANEL == 0:
            before, own = rank, slice(index, index + _PANEL)
            panel = project(columns[own], 0, own)
        rest = project(start := panel[index % _PANEL], before, index)
        if before and rest @ rest < _CANCELLED**2 * (start @ start):
            rest = project(rest, 0, index)
        length, size = np.sqrt(rest @ rest), np.sqrt(column @ column)
        if length > _ALIASED * size or length > max(_ALIASED * np.sqrt(rows) * column.std(), _ROUNDING * size):
            q[rank], r[rank, index] = rest / length, length
            kept.append(index)
    return Basis(q[: len(kept)].T, r[: len(kept)][:, kept], np.array(kept, int))


def null_projector(matrices: Floats) -> Floats:
    """Project on the combinations of columns that vanish, for well-conditioned matrices (..., rows, columns)."""
    values, vectors = np.linalg.eigh(matrices.mT @ matrices)
    return (vectors * (values <= _NULL * values[..., -1:])[..., None, :]) @ vectors.mT


def is_estimable(functions: Floats, null: Floats) -> Bools:
    """Which rows of `functions` are blind to the directions that `null` projects on."""
    return np.linalg.norm(functions @ null, axis=-1) <= _ALIASED * np.linalg.norm(functions, axis=-1)


def report_aliased(names: Sequence[str], basis: Basis) -> tuple[tuple[str, ...], list[str]]:
    """Warn of the columns that `orthonormalize` left out. Return their names and a note for the summary."""
    kept = set(basis.kept.tolist())
    dropped = tuple(name for index, name in enumerate(names) if index not in kept)
    if not dropped:
        return (), []
    note = f"Dropped {listed(dropped)}: aliased with earlier columns, so the data cannot tell their effects apart."
    warn(note, DataWarning)
    return dropped, [note]
