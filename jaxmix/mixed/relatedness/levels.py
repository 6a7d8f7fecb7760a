"""The relationships K among the levels of one grouping factor, whose effects then have the covariance K ⊗ Σ."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from jaxmix.data.columns import positions
from jaxmix.errors import DataError, SizeLimitError, listed
from jaxmix.mixed.relatedness.matrix import Relationships
from jaxmix.mixed.relatedness.pedigree import Pedigree
from jaxmix.numerics.arrays import AnyArray, Floats, Ints, namespace

MOST_DECOMPOSED = 15_000

NULL_EIGENVALUE = 1e-11


class Relatedness:
    """The `count` levels that have rows come first, and then the others of the `source`, at its `places`.

    K is the source over `unit`, so that Σ is the covariance of a typical level: for a matrix one with the mean
    diagonal, and for a pedigree a founder. `lengths` are those of the levels' columns in the whitened Z, or one.
    """

    def __init__(self, source: Relationships, labels: pd.Index, codes: Ints, lengths: Floats) -> None:
        found, kind = positions(labels, source.labels), "pedigree" if isinstance(source, Pedigree) else "matrix"
        if (found < 0).any():
            raise DataError(
                f"The {kind} of '{labels.name}' lacks the level {listed(labels[found < 0], 5)}. It has "
                f"{listed(source.labels, 3)}. Add what it lacks, or leave out those rows."
            )
        if len(np.unique(found)) < len(found):
            twice = labels[found == np.bincount(found).argmax()]
            raise DataError(
                f"The levels {listed(twice)} of '{labels.name}' are one level in its {kind}. Spell them alike."
            )
        self.source, self.count, self._fitted_labels = source, len(found), labels
        self.places = np.concatenate([found, np.setdiff1d(np.arange(len(source.labels)), found)])
        self.unit = 1.0 if isinstance(source, Pedigree) else float(source.diagonal[found][codes].mean())
        if not self.unit > 0:
            raise DataError(f"The matrix of '{labels.name}' gives none of the levels that have rows a variance.")
        self.lengths = np.where(lengths > 0, lengths, 1.0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if not hasattr(type(self), name)}

    @property
    def levels(self) -> int:
        return len(self.places)

    @property
    def is_pedigree(self) -> bool:
        return isinstance(self.source, Pedigree)

    @cached_property
    def labels(self) -> pd.Index:
        """Whole numbers are text in a file's header, and become numbers again where the data have numbers."""
        others = self.source.labels[self.places[self.count :]]
        if self._fitted_labels.dtype.kind in "iu" and all(
            str(own).isdecimal() and str(int(own)) == str(own) for own in others
        ):
            others = pd.Index([int(own) for own in others])
        fitted = self._fitted_labels
        return fitted.append(others).rename(fitted.name) if len(others) else fitted

    def times(self, columns: Floats) -> Floats:
        """K times columns, (count, n), among the levels that have rows."""
        full, fitted = np.zeros((self.levels, columns.shape[1])), self.places[: self.count]
        full[fitted] = columns
        return self.source.times(full)[fitted] / self.unit

    @property
    def inverse(self) -> tuple[sparse.csr_array, float]:
        """A pedigree's K⁻¹ among all the levels, and its log determinant."""
        assert isinstance(self.source, Pedigree)
        return self.source.inverse[self.places][:, self.places], -self.source.logdet

    def dense(self) -> Floats:
        """K among the levels that have rows."""
        if self.count > MOST_DECOMPOSED:
            raise SizeLimitError(
                f"'{self._fitted_labels.name}' has {self.count:,} related levels with rows, past the limit of "
                f"{MOST_DECOMPOSED:,} for a dense matrix of their relationships. Fit a subset of them."
            )
        matrix = self.source.between(*2 * [self.places[: self.count]])
        matrix /= self.unit
        return matrix

    @cached_property
    def spectrum(self) -> tuple[Floats, Floats]:
        """S and U in AKA = USU', where A has the `lengths`. With one effect, S has the eigenvalues of ZKZ'."""
        matrix = self.dense()
        matrix *= self.lengths
        matrix *= self.lengths[:, None]
        sizes, axes = linalg.eigh(matrix.T, driver="evd", overwrite_a=True, check_finite=False)
        return np.where(sizes > NULL_EIGENVALUE * sizes[-1], sizes, 0.0), axes

    @cached_property
    def root(self) -> Floats:
        """L with LL' = K among the levels that have rows. It is square, and has zero columns if K is singular."""
        sizes, axes = self.spectrum
        return axes * np.sqrt(sizes) / self.lengths[:, None]

    @cached_property
    def symmetric_root(self) -> Floats:
        """A⁻¹U√S U'. It has none of the eigenvectors' arbitrary signs, and is zero between unrelated families."""
        return self.root @ self.spectrum[1].T

    @cached_property
    def extended_root(self) -> tuple[Floats, Floats]:
        """L for all the levels, without its zero columns, and the variance of each level that L leaves out."""
        (sizes, axes), (fitted, others) = self.spectrum, np.split(self.places, [self.count])
        regression = axes[:, sizes > 0] / np.sqrt(sizes[sizes > 0]) * self.lengths[:, None] / self.unit
        root = self.source.between(others, fitted) @ regression
        rest = np.maximum(self.source.diagonal[others] / self.unit - np.einsum("ij,ij->i", root, root), 0.0)
        return np.vstack([self.root[:, sizes > 0], root]), np.concatenate([np.zeros(self.count), rest])

    @cached_property
    def sampler(self) -> "_Mixing | _Inheritance":
        """Turns `normals` independent normals into effects of the levels that have rows."""
        if isinstance(source := self.source, Pedigree):
            parents = [source.parents[:, own] for own in source.generations]
            return _Inheritance(np.sqrt(source.mendelian_variances)[:, None], parents, self.places[: self.count])
        return _Mixing(self.symmetric_root)


class _Mixing(NamedTuple):
    root: AnyArray

    @property
    def normals(self) -> int:
        return len(self.root)

    def __call__(self, normals: AnyArray) -> AnyArray:
        return self.root @ normals


class _Inheritance(NamedTuple):
    """Each animal gets the mean of its `parents`, which are listed by generation, and its Mendelian deviation."""

    deviations: AnyArray
    parents: list[AnyArray]
    recorded: AnyArray

    @property
    def normals(self) -> int:
        return len(self.deviations)

    def __call__(self, normals: AnyArray) -> AnyArray:
        xp, first = namespace(normals), 0
        # An unknown parent, −1, is the last row, which stays zero.
        values = xp.concatenate([normals * self.deviations, 0 * normals[:1]])
        for sires, dams in self.parents:
            own, inherited = slice(first, first := first + len(sires)), (values[sires] + values[dams]) / 2
            if xp is np:
                values[own] += inherited
            else:
                values = values.at[own].add(inherited)
        return values[self.recorded]
