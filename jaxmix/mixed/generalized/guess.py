"""A first guess at a generalized model in every lane at once, by penalized quasi-likelihood."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.distributions.record import Family
from jaxmix.mixed.elimination.effects import identities
from jaxmix.mixed.generalized.divergence import is_one_sided
from jaxmix.mixed.generalized.guess_others import Others, first_others, improve
from jaxmix.mixed.generalized.likelihood import Observations, Structure, own_columns, own_response
from jaxmix.mixed.generalized.modes import approach
from jaxmix.numerics.arrays import namespace
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.lanes import sweep
from jaxmix.numerics.packing import Packed, pack

_FIRST_VARIANCE = 0.5
_CLOSE_ENOUGH = 0.4
_MOST_STEPS = 20
_FALLING_FAST = 0.25
_STEPS_FOR_VARIANCES = 6


class Guess(NamedTuple):
    """Penalized quasi-likelihood estimates, with the lanes last.

    `vcov` is the covariance of `coef` given the `others`. `curvature` has the mean of W in η and, if it has random
    effects, in the zero part. `doubtful` is false where the last step proves that the data are not separated.
    """

    predictor: Any
    coef: Any
    vcov: Any
    variances: Any
    others: Others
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
    """Alternate Newton steps in (β, u), the update σ² ← σ² u'u / edf of each variance, and steps in the others."""
    family, groups, layout = structure.family, structure.groups, structure.layout.logarithmic
    columns, first = own_columns(structure, data), first_others(structure, data)
    response = own_response(structure, data, layout.predictors(first.others.values, columns.parts))[0]
    width, lanes, present = len(columns.x), data.y.shape[-1], response.weight > 0
    ends = np.cumsum([0, *map(len, columns.values)])
    on_diagonal = np.diag(np.arange(width + 1) < width)[:, :, None]
    rows = jnp.sum(present, axis=(0, 1))
    informative = jnp.sum(present & (data.y != 0), axis=(0, 1)) if family.hurdle else rows
    one_sided = present & is_one_sided(family, data.y)
    in_zero = np.array(layout.in_zero or ends[-1] * [False], bool)[:, None]
    units = jnp.where(in_zero, 1.0, first.unit**2)

    def iterate(state: tuple[Guess, Array, int]) -> tuple[Guess, Array, int]:
        old, moving, count = state
        deviations = jnp.split(jnp.sqrt(old.variances), ends)[1:-1]
        loadings = [sd[:, None, None] * values for sd, values in zip(deviations, columns.values, strict=True)]
        response = own_response(structure, data, layout.predictors(old.others.values, columns.parts))[0]
        score, curvature = response.derivatives(old.predictor)
        curvature = _positive(family, score, curvature, response.weight)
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
        growth = jnp.clip(squares / (edf + 1e-300), 0.1, 10.0)
        variances = jnp.clip(old.variances * growth, 1e-8 * units, 25.0 * units)
        target = columns.fixed_part(coef) + groups.random_part(loadings, effects)
        predictor = approach(old.predictor, target, first.unit)
        step = jnp.where(response.present, target - old.predictor, 0.0)

        # The linearized scores are orthogonal to X. If none changed its sign, that rules out separation (Stiemke).
        unproven = response.of_rows((2 * jnp.abs(curvature * step) > jnp.abs(score)) | (jnp.abs(score) < 1e-10))
        doubtful = jnp.any(one_sided & unproven, axis=(0, 1)) & old.doubtful
        unsettled = jnp.max(jnp.abs(step), axis=(0, 1)) > _CLOSE_ENOUGH * first.unit
        sums = jnp.sum(curvature.reshape(-1, *data.y.shape), axis=(1, 2))
        mean_curvature = (sums[:2] + sums[2] if response.is_stacked else sums) / rows

        others = old.others
        if layout.size:
            inflation = informative / jnp.maximum(informative - width - jnp.sum(edf, axis=0), informative / 4)
            left = (score - curvature * (predictor - old.predictor)) / jnp.maximum(curvature, mean_curvature[0])
            others, shift, far = improve(structure, data, old.others, predictor, left, inflation)
            if shift is not None:
                # Under far too large a dispersion the mean has all but no score, and would lean without limit.
                shift = jnp.clip(shift, -first.unit, first.unit)
                coef, predictor = coef + shift, predictor + columns.fixed_part(shift) - columns.offset
            unsettled |= far
        if not family.discrete:
            unsettled |= jnp.any(growth < _FALLING_FAST, axis=0) & (count < _STEPS_FOR_VARIANCES)
        new = Guess(predictor, coef, vcov, variances, others, mean_curvature, doubtful)
        return jax.tree.map(lambda one, other: jnp.where(moving, one, other), new, old), moving & unsettled, count + 1

    def full(value: Any, *shape: int) -> Array:
        return jnp.full((*shape, lanes), value, data.y.dtype)

    start = data.start - first.location, full(0, width), full(0, width, width), full(_FIRST_VARIANCE * units, ends[-1])
    guess = Guess(*start, first.others, full(1, 1 + response.is_stacked), jnp.ones(lanes, bool))
    state = (guess, jnp.ones(lanes, bool), 0)
    return jax.lax.while_loop(lambda s: jnp.any(s[1]) & (s[2] < _MOST_STEPS), iterate, state)[0]


def _positive(family: Family, score: Array, curvature: Array, weight: Array) -> Array:
    """Weights for a step that rises. Under heavy tails W vanishes just where the score is largest."""
    if family.concave:
        return curvature
    return jnp.maximum(jnp.abs(curvature), score**2 / (4 * weight + 1e-300) if family.heavy_tails else 0.0)


def _iterate_packed(structure: Structure, data: Packed) -> Packed:
    return pack(_iterate(structure, data.unpack()))


_kernels = [compiled(_iterate_packed, many_small=True, one_thread=in_batch) for in_batch in (False, True)]
