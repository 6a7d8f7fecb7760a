"""Conference matrices: square, with zeros on the diagonal, ±1 elsewhere, and C'C = (n − 1) I."""

from itertools import count, product

import numpy as np

from jaxmix.numerics.arrays import Ints

_FIRST_ROWS_36 = ["0+++-+---", "+++-++-++", "++-+--+-+", "+---++---"]


def conference_matrix(columns: int) -> Ints:
    """Return the smallest conference matrix with at least this many columns that can be constructed here.

    Orders 22 and 34 do not exist and order 46 is not constructed, so they give way to 24, 36 and 48.
    """
    matrices = (_of_order(order) for order in count(max(4, columns + columns % 2), 2))
    return next(matrix for matrix in matrices if matrix is not None)


def _of_order(order: int) -> Ints | None:
    """Every matrix returned for a multiple of four is skew, which is what doubling needs."""
    prime = next(divisor for divisor in range(2, order) if (order - 1) % divisor == 0)
    degree = round(np.log(order - 1) / np.log(prime))
    if prime**degree == order - 1:
        return _paley(prime, degree)
    if order == 36:
        return _goethals_seidel(_FIRST_ROWS_36)
    half = _of_order(order // 2) if order % 8 == 0 else None
    if half is None:
        return None
    identity = np.eye(len(half), dtype=int)
    return np.block([[half, half + identity], [half - identity, -half]])


def _paley(prime: int, degree: int) -> Ints:
    """Border the matrix χ(a − b), where χ is +1 on the squares of the field of prime^degree elements, else −1."""
    size = prime**degree
    place_values = prime ** np.arange(degree)
    elements = np.arange(size)[:, None] // place_values % prime
    character = np.zeros(size, int)
    character[_powers_of_generator(prime, degree) @ place_values] = (-1) ** np.arange(size - 1)
    matrix = np.zeros((size + 1, size + 1), int)
    matrix[0, 1:], matrix[1:, 0] = 1, 1 if size % 4 == 1 else -1
    matrix[1:, 1:] = character[(elements[:, None] - elements) % prime @ place_values]
    return matrix


def _powers_of_generator(prime: int, degree: int) -> Ints:
    """The coefficients of 1, x, x², ... under the first rule for x^degree by which they reach all but zero."""

    def powers(rule: tuple[int, ...]) -> Ints:
        times_x = np.vstack([np.eye(degree, dtype=int)[1:], rule])
        rows = [np.eye(degree, dtype=int)[0]]
        for _ in range(prime**degree - 2):
            rows.append(rows[-1] @ times_x % prime)
        return np.array(rows)

    cycles = (powers(rule) for rule in product(range(prime), repeat=degree) if rule[0])
    return next(cycle for cycle in cycles if len(np.unique(cycle, axis=0)) == len(cycle))


def _goethals_seidel(first_rows: list[str]) -> Ints:
    """Assemble four circulant matrices, three of them with their columns reversed."""
    signs = np.array([["-0+".index(sign) - 1 for sign in row] for row in first_rows])
    index = np.arange(signs.shape[1])
    a, *others = signs[:, (index - index[:, None]) % len(index)]
    b, c, d = (circulant[:, ::-1] for circulant in others)
    return np.block([[a, b, c, d], [-b, a, d, -c], [-c, -d, a, b], [-d, c, -b, a]])
