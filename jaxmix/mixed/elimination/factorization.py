"""Factoring A = Λ'(the crossed effects' products)Λ + I, which is what eliminating the nested groupings leaves.

The criterion does so in compiled code, under `grad`. What is asked of a fit afterwards does so on the host, where
nothing is compiled for a shape that is used once. `solvers.planning` chooses one factorization for both.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy import linalg, sparse

from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.lanes import matmul, sweep

InverseForms = Callable[[sparse.csr_array], Floats]
"""a'A⁻¹a for each row a, which reads only the entries of A⁻¹ that the rows select."""


class Factored(NamedTuple):
    """`solve` gives A⁻¹ times a vector or columns. `selected_inverse` prepares for a number of rows in all."""

    solve: Callable[[Floats], Floats]
    selected_inverse: Callable[[int], InverseForms]


@dataclass(frozen=True)
class Factorization(ABC):
    """It is part of what a kernel is compiled for, so it compares by value.

    Its compiled methods take the matrix in a form of its own: `Dense` as an array, and `Sparse` by its rows.
    """

    @abstractmethod
    def cost(self, size: float) -> tuple[float, float]:
        """About how many multiply-adds it takes for a matrix of this size, and how many values it keeps."""

    @abstractmethod
    def eliminate(self, matrix: Any, size: int) -> tuple[Array, Array]:
        """D − B'A⁻¹B and log det A, from [[A, B], [B', D]] of shape (m, m, lanes), where A has `size` rows."""

    @abstractmethod
    def solve(self, matrix: Any, right: Array) -> Array:
        """A⁻¹ times a vector of shape (size, lanes)."""

    @abstractmethod
    def on_host(self, matrix: sparse.csr_array) -> Factored: ...


@dataclass(frozen=True)
class Dense(Factorization):
    def cost(self, size: float) -> tuple[float, float]:
        return size**3, size**2

    def eliminate(self, matrix: Array, size: int) -> tuple[Array, Array]:
        swept = sweep(matrix, size)
        return swept.schur, swept.logdet

    def solve(self, matrix: Array, right: Array) -> Array:
        return matmul(sweep(matrix, len(matrix)).inverse, right[:, None])[:, 0]

    def on_host(self, matrix: sparse.csr_array) -> Factored:
        root = linalg.cholesky(matrix.toarray(), lower=True, check_finite=False)
        return Factored(partial(linalg.cho_solve, (root, True), check_finite=False), partial(_inverse_forms, root))


def _inverse_forms(root: Floats, count: int) -> InverseForms:
    solve = partial(linalg.solve_triangular, root, lower=True, check_finite=False)
    # With more rows than the matrix has, one inverse is less work than a solve for each, as rows are sparse.
    inverse = np.ascontiguousarray(solve(np.eye(len(root))).T) if count > 2 * len(root) else None

    def forms(rows: sparse.csr_array) -> Floats:
        half = solve(rows.toarray().T).T if inverse is None else rows @ inverse
        return np.einsum("ij,ij->i", half, half)

    return forms
