"""A table of relationships, such as a kinship or a phylogeny, and the user's `known` argument."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import eigh, lapack

from jaxmix.data.columns import positions
from jaxmix.data.frames import as_frame
from jaxmix.errors import DataError, DataWarning, ModelError, SizeLimitError, listed, suggestion, warn
from jaxmix.mixed.relatedness.pedigree import MOST_IN_A_MATRIX, Pedigree, pedigree
from jaxmix.numerics.arrays import Floats, Ints

PEDIGREE_COLUMNS = ("id", "sire", "dam")

# These are shares of the mean of the diagonal. Rounding to two or three decimals stays within the last.
_SINGULAR = 1e-7
_ASYMMETRY = 1e-5
_SILENT = 1e-3
_CLEARLY_NEGATIVE = 0.03
_BLOCK = 128


class RelationshipMatrix:
    """A symmetric, positive semi-definite matrix, whose rows and columns both have the `labels`."""

    def __init__(self, labels: pd.Index, values: Floats, notes: Sequence[str] = ()) -> None:
        self.labels, self._values, self.notes = labels, values, tuple(notes)

    @property
    def diagonal(self) -> Floats:
        return np.diagonal(self._values)

    def times(self, columns: Floats) -> Floats:
        return self._values @ columns

    def between(self, rows: Ints, columns: Ints) -> Floats:
        return self._values.take(rows, axis=0).take(columns, axis=1)


Relationships = RelationshipMatrix | Pedigree


def read_known(known: Any, groups: Sequence[tuple[str, ...]]) -> dict[frozenset[str], Relationships]:
    """Match the keys of `known` with the formula's groups, and check each of its matrices."""
    if known is None:
        return {}
    if not isinstance(known, Mapping):
        raise ModelError(f"known must be a dict such as {{'line': matrix}}, not a {type(known).__name__}.")
    by_name, found = {frozenset(":".join(group).split(":")): group for group in groups}, {}
    for name, value in known.items():
        if (group := by_name.get(frozenset(str(name).split(":")))) is None:
            advice = suggestion(name, map(":".join, groups)) if groups else f"Add a term such as '(1 | {name})'."
            raise ModelError(f"known has the group '{name}', which no random term has. {advice}")
        found[frozenset(group)] = value if isinstance(value, Relationships) else _read(value, f"known['{name}']")
    return found


def _read(table: Any, where: str) -> Relationships:
    if not isinstance(table, pd.DataFrame | Mapping) and not hasattr(table, "columns"):
        raise DataError(
            f"{where} must be a DataFrame with the levels as its index and its columns, or jaxmix.pedigree(...), not a "
            f"{type(table).__name__}. For an array, write pandas.DataFrame(array, index=levels, columns=levels)."
        )
    frame = as_frame(table)
    if set(PEDIGREE_COLUMNS) <= set(frame.columns):
        return pedigree(frame)
    if frame.shape[1] == len(frame) + 1:
        frame = frame.iloc[:, 1:].set_axis(frame.iloc[:, 0])
    if frame.shape[1] != len(frame) or len(frame) < 2:
        raise DataError(
            f"{where} has {len(frame):,} rows and {frame.shape[1]:,} columns, but must be square, with one of each for "
            f"every level. A pedigree needs the columns {listed(PEDIGREE_COLUMNS)}."
        )
    if len(frame) > MOST_IN_A_MATRIX:
        raise SizeLimitError(f"{where} has {len(frame):,} levels, past the limit of {MOST_IN_A_MATRIX:,}.")
    labels, values = _aligned(frame, where)
    if not (unit := float(np.diagonal(values).mean())) > 0:
        raise DataError(f"{where} has no variance on its diagonal. Give covariances or relationships, not distances.")
    _make_symmetric(values, labels, unit, where)
    return RelationshipMatrix(labels, *_semi_definite(values, unit, where))


def _aligned(frame: pd.DataFrame, where: str) -> tuple[pd.Index, Floats]:
    """The labels, and a copy of the numbers with the columns in the order of the rows."""
    labels = pd.Index(frame.index.tolist(), tupleize_cols=False)
    for side in (labels, frame.columns):
        if not side.is_unique:
            raise DataError(f"{where} has the label {listed(side[side.duplicated()].unique())} more than once.")
    order = positions(labels, frame.columns)
    if (order < 0).any() or len(set(order.tolist())) < len(order):
        raise DataError(
            f"{where} must have the same labels on its rows and its columns, but has no column "
            f"{listed(labels[order < 0], 3)}. Read a file with pandas.read_csv(path, index_col=0)."
        )
    try:
        values = frame.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"{where} must hold only numbers: {error}.") from error
    values = values.T.take(order, axis=0)
    if not np.isfinite(values).all():
        column, row = np.argwhere(~np.isfinite(values))[0]
        raise DataError(f"{where} has no finite value for '{labels[row]}' and '{labels[column]}'. Fill both triangles.")
    return labels, values


def _make_symmetric(values: Floats, labels: pd.Index, unit: float, where: str) -> None:
    """Average the triangles, a few rows at a time, which keeps the transposed ones in the cache."""
    for first in range(0, len(values), _BLOCK):
        upper, lower = values[first : first + _BLOCK, first:], values[first:, first : first + _BLOCK].T
        gap = upper - lower
        if (largest := max(gap.max(), -gap.min())) > _ASYMMETRY * unit:
            i, j = first + np.array(np.unravel_index(abs(gap).argmax(), gap.shape))
            raise DataError(
                f"{where} is not symmetric: it relates '{labels[i]}' and '{labels[j]}' by {values[j, i]:g} one way "
                f"and by {values[i, j]:g} the other."
            )
        if largest:
            upper[...] = lower[...] = upper - gap / 2


def _semi_definite(values: Floats, unit: float, where: str) -> tuple[Floats, list[str]]:
    """Set eigenvalues that rounding has made negative to zero. A Cholesky factor shows cheaply that there are none."""
    lifted = values.copy()
    lifted[np.diag_indices(len(values))] += _SINGULAR * unit
    if not lapack.dpotrf(lifted.T, overwrite_a=True, clean=False)[1]:
        return values, []
    sizes, axes = eigh(values, driver="evd", check_finite=False)
    if sizes[0] < -_CLEARLY_NEGATIVE * unit:
        raise DataError(
            f"{where} is not positive semi-definite, as a covariance matrix is: it has an eigenvalue of "
            f"{sizes[0]:.3g}, beside a diagonal of about {unit:.3g}. Check its entries, and give them enough decimals."
        )
    notes = [f"{where} has negative eigenvalues down to {sizes[0]:.2g}, which were set to zero."]
    if is_material := sizes[0] < -_SILENT * unit:
        warn(notes[0], DataWarning)
    excess = axes[:, sizes < 0] * np.sqrt(-sizes[sizes < 0])
    return values + excess @ excess.T, notes * bool(is_material)
