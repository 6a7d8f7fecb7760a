"""The normal linear model of a screening experiment, as pure JAX functions.

`columns` has one row for each term and one column for each run. A run that was not observed is zero there and in `y`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.linalg import inverse_and_logdet
from jaxmix.numerics.precision import pure


class LeastSquares(NamedTuple):
    """Coefficients, the inverse of X'X, and the residual sum of squares. NaN where the terms are not independent."""

    coef: AnyArray
    inverse: AnyArray
    rss: AnyArray


@pure
def loglik(coef: Array, sigma: Array, columns: Array, y: Array) -> Array:
    """Return −n/2 log(2πσ²) − |y − Xβ|² / 2σ², for shapes (terms,), (), (terms, n) and (n,)."""
    return -len(y) / 2 * jnp.log(2 * jnp.pi * sigma**2) - jnp.sum((y - coef @ columns) ** 2) / (2 * sigma**2)


@pure
def least_squares(columns: AnyArray, y: AnyArray, used: AnyArray) -> LeastSquares:
    """Return β = (X'X)⁻¹X'y for the terms where `used` is true, and zero for the others.

    The shapes are (terms, n), (n,) and (terms,). NumPy arrays are computed in NumPy.
    """
    xp = namespace(columns, y, used)
    columns = xp.where(used[:, None], columns, 0.0)
    information = columns @ columns.T + xp.diag(xp.where(used, 0.0, 1.0))
    inverse = _inverse(information)
    inflation = xp.diagonal(inverse) * xp.diagonal(information)
    inverse = xp.where(xp.max(inflation) < 1e11, inverse, np.nan)
    coef = inverse @ (columns @ y)
    return LeastSquares(coef, inverse, xp.sum((y - coef @ columns) ** 2))


def _inverse(information: AnyArray) -> AnyArray:
    if namespace(information) is not np:
        return inverse_and_logdet(information)[0]
    try:
        half = np.linalg.inv(np.linalg.cholesky(information))
    except np.linalg.LinAlgError:
        return np.full_like(information, np.nan)
    return half.T @ half
