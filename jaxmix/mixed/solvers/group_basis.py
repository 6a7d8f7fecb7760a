"""An orthonormal basis for the columns that each group of a factor has in Z."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from jaxmix.mixed.design.matrices import effects_matrix
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.linear_maps import LinearMap, is_small, linear_map

_NEGLIGIBLE = 1e-11


class GroupBasis:
    """Z_g = Q_g R_g for every group g. Where a group has too few rows, Q_g has zero columns and R_g zero rows.

    `values` holds Q with shape (effects, rows), and `root` holds R with shape (effects, effects, groups).
    """

    def __init__(self, codes: Ints, values: Floats, count: int) -> None:
        width = len(values)
        self.codes, self.count = codes, count
        self.values, self.root = np.empty_like(values), np.zeros((width, width, count))
        for j, column in enumerate(values):
            size = squares = np.bincount(codes, column * column, count)
            # A second pass removes what rounding left of the earlier columns.
            for i in [*range(j), *range(j)]:
                weights = np.bincount(codes, self.values[i] * column, count)
                column = column - weights[codes] * self.values[i]
                self.root[i, j] += weights
            if j:
                squares = np.bincount(codes, column * column, count)
            length = np.sqrt(np.where(squares > _NEGLIGIBLE**2 * size, squares, 0.0))
            self.root[j, j] = length
            self.values[j] = column * (1 / np.where(length > 0, length, np.inf))[codes]
        self.rank = int(np.count_nonzero(np.diagonal(self.root)))

    @cached_property
    def sparse(self) -> csr_array:
        return effects_matrix(self.codes, self.values, self.count)

    @cached_property
    def matrix(self) -> LinearMap:
        width, rows = self.values.shape
        if not is_small(rows, width * self.count):
            return self.sparse
        columns = self.codes + self.count * np.arange(width)[:, None]
        return linear_map(self.values, np.arange(rows), columns, (rows, width * self.count))

    @cached_property
    def transposed(self) -> LinearMap:
        return self.matrix.T

    def project(self, columns: Floats) -> Floats:
        """QQ' times columns of shape (rows, n)."""
        return self.matrix @ (self.transposed @ columns)

    def split(self, columns: Floats) -> tuple[Floats, Floats]:
        """Return Q' times the columns, with shape (effects × groups, n), and what is left of them within groups."""
        between = self.transposed @ columns
        explained = self.matrix @ between
        return between, np.subtract(columns, explained, out=explained)
