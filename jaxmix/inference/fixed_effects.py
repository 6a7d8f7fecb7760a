"""The fixed part of a regression: how to build rows of X, and which of them the data can estimate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.conditioning import Basis
from jaxmix.formula.design import Design
from jaxmix.numerics.arrays import Bools, Floats

_ESTIMABLE = 1e-6


class FixedEffects(NamedTuple):
    """The `design` of the fitted rows `frame`. `basis` orthonormalizes its matrix after `whiten`.

    With `adds_intercept`, a column of ones that the formula lacks goes first, as for ordinal cut-points.
    """

    design: Design
    frame: pd.DataFrame
    basis: Basis
    whiten: Callable[[Floats], Floats] = np.asarray
    adds_intercept: bool = False

    @property
    def names(self) -> list[str]:
        """The columns that have a coefficient."""
        names = ("Intercept",) * self.adds_intercept + self.design.names
        return [names[column] for column in self.basis.kept]

    @property
    def aliased(self) -> set[str]:
        return set(self.design.names) - set(self.names)

    def estimable(self, matrix: Floats) -> tuple[Floats, Bools]:
        """Drop the aliased columns of new rows, and say which rows keep the relation that made them aliased.

        The mean of any other row, such as an empty cell of an interaction, depends on which columns were dropped.
        """
        basis, kept = self.basis, matrix[:, self.basis.kept]
        if kept.shape == matrix.shape:
            return kept, np.ones(len(matrix), bool)
        fitted = np.delete(self.design.matrix(self.frame), basis.kept[self.adds_intercept :] - self.adds_intercept, 1)
        gap = np.delete(matrix, basis.kept, axis=1) - (kept @ basis.r_inverse) @ (basis.q.T @ self.whiten(fitted))
        return kept, (np.abs(gap) <= _ESTIMABLE * np.abs(fitted).max(0)).all(1)
