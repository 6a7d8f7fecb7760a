"""A first guess at a generalized model in every lane at once, by penalized quasi-likelihood."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.elimination.effects import identities
from jaxmix.mixed.generalized.likelihood import Observations, Structure, own_columns, own_response
from jaxmix.mixed.generalized.modes import approach
from jaxmix.numerics.arrays import namespace
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.lanes import sweep
from jaxmix.numerics.packing import Packed, pack

_FIRST_VARIANCE = 0.5
_FIRST_DISPERSION = 0.3
_CLOSE_ENOUGH = 0.4
_MOST_STEPS = 20


class Guess(NamedTuple):
    """Penalized quasi-likelihood estimates, with the lanes last.

    `vcov` is the covariance of `coef`, and `information` is about the dispersion. `curvature` is the mean of W.
    `doubtful` is false where the last step proves that the data are not separated.
    """

    predictor: Any
    coef: Any
    vcov: Any
    variances: Any
    dispersion: Any
    information: Any
    curvature: Any
    doubtful: Any


def first_guess(structure: Structure, data: Observations, lanes: int) -> Guess:
    """Under `jit` it is part of the kernel. NumPy arrays go through a kernel of their own, `lanes` at a time."""
    if namespace(data.y) is not np:
        return _iterate(structure, data)
    packed, count = pack(data), data.y.shape[-1]
    if count == lanes == 1:
        return jax.tree.map(np.asarray, _kernels[0](structure, packed)).unpack()
    tiles = [np.arange(first, first + lanes) % count for first in range(0, count, lanes)]
    parts = [_kernels[lanes > 1](structure, packed.take(tile)) for tile in tiles]
    return Packed(np.hstack([np.asarray(part.matrix) for part in parts])[:, :count], parts[0].layout).unpack()


def _iterate(structure: Structure, data: Observations) -> Guess:
    """Alternate Newton steps in (β, u) with the update σ² ← σ² u'u / edf of each variance."""
    family, groups, columns = structure.family, structure.groups, own_columns(structure, data)
    weight = own_response(structure, data, {}).weight
    width, lanes, present = len(columns.x), data.y.shape[-1], weight > 0
    ends = np.cumsum([0, *map(len, columns.values)])
    on_diagonal = np.diag(np.arange(width + 1) < width)[:, :, None]
    rows = jnp.sum(present, axis=(0, 1))
    one_sided = present & ((data.y == 0) | (family.bounded & (data.y == 1)))

    def iterate(state: tuple[Guess, Array, int]) -> tuple[Guess, Array, int]:
        old, moving, count = state
        deviations = jnp.split(jnp.sqrt(old.variances), ends)[1:-1]
        loadings = [sd[:, None, None] * values for sd, values in zip(deviations, columns.values, strict=True)]
        response = own_response(structure, data, family.others(old.dispersion))
        score, curvature = response.derivatives(old.predictor)
        working = curvature * (old.predictor - columns.offset) + score
        products = groups.products(loadings, curvature, columns.x)

        def linear_model(factors: list[Array], right: list[Array], border: Array) -> tuple[Array, Array]:
            schur, logdet = groups.eliminate(factors, groups.with_column(products, right, border))
            # Only the columns that pad X have nothing on the diagonal.
            swept = sweep(jnp.where(on_diagonal & (schur == 0), 1.0, schur), width)
            return -jnp.sum(swept.schur[0, 0] + logdet) / 2, swept.inverse

        # The derivative in a diagonal entry of Λ is u'u − edf, and those in the last column are the solution.
        arguments = identities(loadings), groups.collect(loadings, working), jnp.sum(columns.x * working, axis=(1, 2))
        (gains, effects, coef), vcov = jax.grad(linear_model, (0, 1, 2), has_aux=True)(*arguments)
        pairs = zip(effects, groups.penalized(effects), strict=True)
        squares = jnp.concatenate([full(0, 0), *(jnp.sum(u * own, axis=1) for u, own in pairs)])
        edf = squares - jnp.concatenate([full(0, 0), *(jnp.diagonal(gain).T for gain in gains)])
        variances = jnp.clip(old.variances * jnp.clip(squares / (edf + 1e-300), 0.1, 10.0), 1e-8, 25.0)
        target = columns.fixed_part(coef) + groups.random_part(loadings, effects)
        predictor, step = approach(old.predictor, target), jnp.where(present, target - old.predictor, 0.0)

        dispersion, information = old.dispersion, old.information
        if family.dispersion is not None:
            inflation = rows / jnp.maximum(rows - width - jnp.sum(edf, axis=0), rows / 4)
            dispersion, information = family.dispersion.moments(data.y, predictor, weight, dispersion, inflation)
        # The linearized scores are orthogonal to X. If none changed its sign, that rules out separation (Stiemke).
        unproven = (2 * jnp.abs(curvature * step) > jnp.abs(score)) | (jnp.abs(score) < 1e-10)
        doubtful = jnp.any(one_sided & unproven, axis=(0, 1)) & old.doubtful
        mean_curvature = jnp.sum(curvature, axis=(0, 1)) / rows
        new = Guess(predictor, coef, vcov, variances, dispersion, information, mean_curvature, doubtful)
        kept = jax.tree.map(lambda one, other: jnp.where(moving, one, other), new, old)
        unsettled = (jnp.max(jnp.abs(step), axis=(0, 1)) > _CLOSE_ENOUGH) | (2 * dispersion < old.dispersion)
        return kept, moving & unsettled, count + 1

    def full(value: float, *shape: int) -> Array:
        return jnp.full((*shape, lanes), value, data.y.dtype)

    start = (
        data.start,
        full(0, width),
        full(0, width, width),
        full(_FIRST_VARIANCE, ends[-1]),
        full(_FIRST_DISPERSION),
    )
    state = (Guess(*start, full(1), full(1), jnp.ones(lanes, bool)), jnp.ones(lanes, bool), 0)
    return jax.lax.while_loop(lambda s: jnp.any(s[1]) & (s[2] < _MOST_STEPS), iterate, state)[0]


def _iterate_packed(structure: Structure, data: Packed) -> Packed:
    return pack(_iterate(structure, data.unpack()))


_kernels = [compiled(_iterate_packed, many_small=True, one_thread=in_batch) for in_batch in (False, True)]
