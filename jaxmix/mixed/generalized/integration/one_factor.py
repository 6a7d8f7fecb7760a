"""Sums over the nodes of one grouping factor, with all other effects held fixed, in pure JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.mixed.elimination.products import sum_rows, to_rows
from jaxmix.mixed.generalized.integration.quadrature import posterior_root, within_prior
from jaxmix.mixed.generalized.integration.rules import Product
from jaxmix.mixed.generalized.rows import Response
from jaxmix.numerics.lanes import matmul, transpose
from jaxmix.numerics.precision import broadcasting


class Factor(NamedTuple):
    """The grouping to integrate over, with its columns of A and the `centres` of its rules."""

    codes: Any
    loadings: Array
    centres: Array

    def sum_rows(self, values: Array) -> Array:
        return sum_rows(values, self.codes, self.centres.shape[1])

    def root(self, weights: Array, bounded: bool = False) -> tuple[Array, Array, Array]:
        """R, each lane's log det R, and each row's R'a. If `bounded`, R is never much wider than the prior."""
        gram = self.sum_rows(self.loadings[:, None] * (self.loadings * weights))
        root, logdet = posterior_root(within_prior(gram) if bounded else gram)
        return root, jnp.sum(logdet, axis=0), matmul(transpose(to_rows(root, self.codes)), self.loadings[:, None])[:, 0]


def integrate(
    nodes: Product, factor: Factor, response: Response, predictor: Array, weights: Array, moments: bool = False
) -> tuple[Array, ...]:
    """Each lane's log ∫ over the factor's effects, by rules whose curvature is that of the rows' `weights`.

    With `moments`, the posterior mean and variance of each row's score follow, and its mean curvature.
    """
    root, logdet, slopes = factor.root(weights, bounded=not response.family.concave)
    peak = factor.sum_rows(response.loglik(predictor)) - jnp.sum(factor.centres**2, axis=0) / 2
    peak, origin = jax.lax.stop_gradient((peak, response.score(predictor) if moments else None))
    constants = nodes, factor.codes, response._replace(others={}), peak, origin
    mass, *sums = _sum_nodes(_terms, constants, (predictor, slopes, response.others, factor.centres, root))
    value = logdet + jnp.sum(peak + jnp.log(mass), axis=0)
    if not moments:
        return (value,)
    mean, square, curvature = (own * to_rows(1 / mass, factor.codes) for own in sums)
    return value, origin + mean, square - mean**2, curvature


def _terms(index: Array, constants: tuple[Any, ...], arguments: tuple[Any, ...]) -> tuple[Array, ...]:
    """A node's mass in each group. Given an origin, also that times each row's score, its square, and its curvature."""
    (nodes, codes, response, peak, origin), (predictor, slopes, others, centres, root) = constants, arguments
    (node, log_weight), response = nodes.node(index), response._replace(others=others)
    predictor = predictor + sum(z * slope for z, slope in zip(node, slopes, strict=True))
    effects = centres + sum(z * root[:, j] for j, z in enumerate(node))
    loglik = sum_rows(response.loglik(predictor), codes, len(peak))
    mass = jnp.exp(loglik - jnp.sum(effects**2, axis=0) / 2 - peak + log_weight)
    if origin is None:
        return (mass,)
    (score, curvature), by_row = response.derivatives(predictor), to_rows(mass, codes)
    return mass, by_row * (score - origin), by_row * (score - origin) ** 2, by_row * curvature


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_nodes(terms: Callable[..., Any], constants: tuple[Any, ...], arguments: Any) -> Any:
    """Σ `terms` over the nodes, which come first among the `constants`. The gradient visits them again."""
    return _accumulate(lambda index: terms(index, constants, arguments), constants[0].size)


@broadcasting
def _sum_nodes_backward(terms: Callable[..., Any], saved: Any, cotangents: Any) -> tuple[None, Any]:
    constants, arguments = saved
    return None, _accumulate(
        lambda index: jax.vjp(partial(terms, index, constants), arguments)[1](cotangents)[0], constants[0].size
    )


_sum_nodes.defvjp(lambda terms, *given: (_sum_nodes(terms, *given), given), _sum_nodes_backward)


def _accumulate(term: Callable[[Array], Any], count: Array) -> Any:
    term = jax.jit(term)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, count))
    return jax.lax.fori_loop(jnp.zeros_like(count), count, lambda i, sums: jax.tree.map(jnp.add, sums, term(i)), zeros)
