"""Very many symmetric matrices of order three or less, as nested lists with one array per entry.

Written out like this, each step is one plain loop over the matrices. On a CPU that is about four times faster
than with small matrix axes, whose loops XLA does not vectorize well.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.numerics.precision import broadcasting

LARGEST_ENTRYWISE = 3
LOGARITHM_SHARING = 4

Entries = list[list[Array]]


def symmetric(size: int, entry: Callable[[int, int], Array]) -> Entries:
    """Build a matrix from `entry(i, j)`, which is called for j ≤ i."""
    lower = [[entry(i, j) for j in range(i + 1)] for i in range(size)]
    return [[lower[max(i, j)][min(i, j)] for j in range(size)] for i in range(size)]


def total(terms: Iterable[Array]) -> Array:
    return reduce(add, terms)


def times(matrix: Entries, vector: Sequence[Array]) -> list[Array]:
    return [total(entry * value for entry, value in zip(row, vector, strict=True)) for row in matrix]


@jax.custom_jvp
def invert(matrix: Entries) -> tuple[Entries, Array]:
    """Return the inverses, and the sum of the log determinants over the entries' first axis.

    That axis is a multiple of `LOGARITHM_SHARING` long: so many determinants are multiplied before a logarithm,
    which costs more than an inversion.
    """
    pivots = []
    for k in range(len(matrix)):
        pivots.append(matrix[k][k])
        matrix = _sweep(matrix, k)
    determinants = reduce(jnp.multiply, pivots)
    shared = reduce(jnp.multiply, jnp.split(determinants, LOGARITHM_SHARING))
    return symmetric(len(matrix), lambda i, j: -matrix[i][j]), jnp.sum(jnp.log(shared), axis=0)


def _sweep(matrix: Entries, k: int) -> Entries:
    reciprocal = 1 / matrix[k][k]

    def entry(i: int, j: int) -> Array:
        if i == j == k:
            return -reciprocal
        return matrix[i][j] * reciprocal if k in (i, j) else matrix[i][j] - matrix[i][k] * matrix[k][j] * reciprocal

    return symmetric(len(matrix), entry)


@invert.defjvp
@broadcasting
def _invert_jvp(
    primals: tuple[Entries], tangents: tuple[Entries]
) -> tuple[tuple[Entries, Array], tuple[Entries, Array]]:
    """dA⁻¹ = −A⁻¹ dA A⁻¹ and d log det A = tr(A⁻¹ dA). Plain autodiff takes twice as long."""
    inverse, logdet = invert(primals[0])
    half = [times(tangents[0], column) for column in inverse]
    change = symmetric(len(inverse), lambda i, j: -times([inverse[i]], half[j])[0])
    return (inverse, logdet), (change, jnp.sum(total(half[i][i] for i in range(len(half))), axis=0))
