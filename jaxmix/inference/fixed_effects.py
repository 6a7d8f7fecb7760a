"""The fixed part of a regression: how to build rows of X, and which of them the data can estimate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.conditioning import Basis
from jaxmix.formula.design import Design
from jaxmix.formula.terms import parse_terms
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
        kept, gap = self.split(matrix)
        return kept, (np.abs(gap) <= 1).all(1)

    def split(self, matrix: Floats) -> tuple[Floats, Floats]:
        """The columns that have a coefficient, and the others' gap from their relation to those, over its limit."""
        basis, kept = self.basis, matrix[:, self.basis.kept]
        if kept.shape == matrix.shape:
            return kept, matrix[:, :0]
        fitted = np.delete(self.design.matrix(self.frame), basis.kept[self.adds_intercept :] - self.adds_intercept, 1)
        lost, size = np.delete(matrix, basis.kept, axis=1), np.abs(fitted).max(0)
        gap = lost - (kept @ basis.r_inverse) @ (basis.q.T @ self.whiten(fitted))
        size = np.where(size > 0, size, np.fmax.reduce(np.abs(lost), initial=1e-200))
        return kept, gap / (_ESTIMABLE * size)

    @property
    def term_variables(self) -> list[list[str]]:
        """The columns of the data that each term uses."""
        known = self.design.variables
        parts = ([part for node in nodes for part in node.walk()] for nodes in parse_terms(self.design.expression.text))
        return [list(dict.fromkeys(p.text for p in own if p.kind == "column" and p.text in known)) for own in parts]
