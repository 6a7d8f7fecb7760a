"""Eliminating a lone grouping whose groups differ from lane to lane, as when subjects drop out.

With Z_g = Q_g R_g, C_g = Q_g'[X y] and M_g = (I + R_g Σ R_g')⁻¹, the part of [X y]'V⁻¹[X y] between groups is
Σ C_g'M_g C_g, and log det V = −Σ log det M_g. R has shape (k, k, groups, lanes), and C' (m, k, groups, lanes).
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.numerics.control import unfused
from jaxmix.numerics.entrywise import invert
from jaxmix.numerics.lanes import sum_products, transpose, unrolled_matmul


def _forward(covariance: Array, root: Array, coupling: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    grown = unrolled_matmul(unrolled_matmul(root, covariance[:, :, None]), transpose(root))
    effects = range(len(root))
    entries, logdet = invert([[grown[i, j] + (i == j) for j in effects] for i in effects])
    inverse = jnp.array(entries)
    weighted = unfused(unrolled_matmul(coupling, inverse))
    flat = (len(coupling), -1, coupling.shape[-1])
    return (sum_products(coupling.reshape(flat), weighted.reshape(flat)), logdet), (root, inverse, weighted)


def _backward(saved: tuple[Array, ...], cotangents: tuple[Array, Array]) -> tuple[Array, None, None]:
    """With E_g = R_g'M_g C_g, the cotangents A of the sum and a of log det V give Σ (a R_g'M_g R_g − E_g A E_g')."""
    (root, inverse, weighted), (of_sum, of_logdet) = saved, cotangents
    moved = unrolled_matmul(transpose(weighted), unrolled_matmul(of_sum[:, :, None], weighted))
    half = unrolled_matmul(transpose(root), unfused(of_logdet * inverse - moved))
    flat = (len(root), -1, root.shape[-1])
    return sum_products(half.reshape(flat), transpose(root).reshape(flat)), None, None


@jax.custom_vjp
def eliminate_lone_grouping(covariance: Array, root: Array, coupling: Array) -> tuple[Array, Array]:
    """Return Σ C_g'M_g C_g and log det V, as functions of Σ alone. The groups are a multiple of `LOGARITHM_SHARING`.

    Autodiff's own gradient has sums over matrix axes that XLA does not vectorize, and takes up to ten times as long.
    """
    return _forward(covariance, root, coupling)[0]


eliminate_lone_grouping.defvjp(_forward, _backward)
