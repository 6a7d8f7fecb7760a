"""Minimizing a mixed model's deviance in every lane at once: pure JAX, with failure as a status code."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.mixed.covariance.unstructured import Pattern
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.optimize import minimize, minimize_lbfgs
from jaxmix.numerics.packing import Packed, pack

Criterion = Callable[..., tuple[Array, Any]]
"""Maps (each grouping's Λ, the parameters after the covariances', structure, statistics) to (deviance, aux).

One with a method `first_aux(statistics)` gets the aux of the best point so far as a fifth argument.
"""

TILES = 16

_LONGEST_STEP = 4.0


class Start(NamedTuple):
    """A basis for Λ, (K, K, lanes); the parameters, (n, lanes); and their inverse Hessian, (n, n, lanes)."""

    basis: Any
    x: Any
    inverse_hessian: Any


def _objective(
    criterion: Criterion, pattern: Pattern, structure: Any, statistics: Any, basis: Array
) -> Callable[..., tuple[Array, Any]]:
    return lambda x, *aux: criterion(
        pattern.factors(basis, x), x[len(pattern.on_diagonal) :], structure, statistics, *aux
    )


def estimate(
    criterion: Criterion, pattern: Pattern, structure: Any, statistics: Packed, start: Packed, controls: Array
) -> Packed:
    """Run BFGS from a packed `Start`, and return a packed `Minimum`.

    `controls` holds the tolerance, the most evaluations and the number of stragglers of `minimize`. One evaluation
    gives the deviance and its gradient at the start, so nothing else needs to be compiled for those.
    """
    basis, x, inverse_hessian = start.unpack()
    minimum = minimize(
        _objective(criterion, pattern, structure, statistics.unpack(), basis),
        x,
        inverse_hessian,
        tolerance=controls[0],
        max_evaluations=controls[1],
        stragglers=controls[2],
        max_step=_LONGEST_STEP * jnp.maximum(1.0, jnp.max(jnp.abs(x), axis=0)),
        has_aux=True,
        first_aux=criterion.first_aux(statistics.unpack()) if hasattr(criterion, "first_aux") else None,
    )
    return pack(minimum)


def estimate_tiles(
    criterion: Criterion, pattern: Pattern, structure: Any, statistics: Packed, start: Packed, controls: Array
) -> Packed:
    """Run `estimate` on the first `controls[3]` of `TILES` equal shares of the lanes, one after the other.

    A share stays in the processor's cache, and the cost of a call from Python is spread over all of them.
    """
    lanes = start.matrix.shape[1] // TILES

    @jax.jit
    def run(tile: Array) -> Packed:
        own = jax.tree.map(
            lambda matrix: jax.lax.dynamic_slice_in_dim(matrix, tile * lanes, lanes, 1), (statistics, start)
        )
        return estimate(criterion, pattern, structure, own[0], own[1], controls)

    def fill(tile: Array, matrix: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(matrix, run(tile).matrix, tile * lanes, 1)

    tiles = controls[3].astype(int)
    one = jax.eval_shape(run, tiles)
    return Packed(
        jax.lax.fori_loop(jnp.zeros_like(tiles), tiles, fill, jnp.zeros((len(one.matrix), TILES * lanes))), one.layout
    )


def second_try(criterion: Criterion, pattern: Pattern, structure: Any, statistics: Packed, start: Packed) -> Array:
    """Return where L-BFGS ends for a single lane on which BFGS failed."""
    basis, x, _ = start.unpack()
    objective = _objective(criterion, pattern, structure, statistics.unpack(), basis)
    return minimize_lbfgs(lambda x: objective(x)[0][0], x)


@cache
def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiled form of one of the functions above."""
    return compiled(function, static=["criterion"], many_small=True)
