"""Fitting a generalized model in every lane at once, in pure JAX: a first guess, the criterion, and its minimum."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.covariance.unstructured import Pattern
from jaxmix.mixed.elimination.effects import identities
from jaxmix.mixed.fitting import estimate as shared
from jaxmix.mixed.generalized.likelihood import Columns, Observations, Structure, deviance_at
from jaxmix.mixed.generalized.modes import Response, approach
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.lanes import sweep
from jaxmix.numerics.packing import Packed, pack

_FIRST_VARIANCE = 0.5
_FIRST_DISPERSION = 0.3
_CLOSE_ENOUGH = 0.4
_MOST_STEPS = 20


@cache
def kernel(function: Callable[..., Any], lanes: bool) -> Callable[..., Any]:
    """The compiled form of `estimate` or `first_guess`, for one dataset or for `lanes` of them."""
    return compiled(function, many_small=True, one_thread=lanes)


class Statistics(NamedTuple):
    """The search sees Λ in units of `unit`, the error of one row's working response, as a linear model's is in σ."""

    data: Observations
    unit: Any


@jax.custom_vjp
def _fixed_part(columns: Columns, coef: Array) -> Array:
    """For columns that all lanes share. Autodiff would form the gradient as r'X, and XLA transpose all of r for it."""
    return columns.fixed_part(coef)


_fixed_part.defvjp(
    lambda columns, coef: (columns.fixed_part(coef), columns.x[..., 0]), lambda x, r: (None, jnp.tensordot(x, r, 2))
)


class _Criterion:
    """The deviance, with η̂ as its aux. The free parameters are the coefficients, and then √α if there is an α.

    As for a standard deviation, α = 0 is then an ordinary minimum. Given the last aux, the modes start from there.
    """

    def __call__(
        self, factors: list[Array], free: Array, structure: Structure, statistics: Statistics, aux: Array | None = None
    ) -> tuple[Array, Array]:
        data = statistics.data if aux is None else statistics.data._replace(start=aux)
        others = structure.family.others(free[-1] ** 2)
        coef = free[: len(free) - len(others)]
        fixed = _fixed_part(structure.columns, coef) if data.columns is None else data.columns.fixed_part(coef)
        return deviance_at([statistics.unit * factor for factor in factors], fixed, others, structure, data)

    def first_aux(self, statistics: Statistics) -> Array:
        return statistics.data.start


criterion = _Criterion()


def estimate(
    pattern: Pattern, structure: Structure, statistics: Packed, start: Packed, controls: Array, steps: Array
) -> tuple[Packed, Array]:
    """Run `mixed.estimate` from the start, and again from the end of each of `steps`, (n, n, lanes), that is not zero.

    Return the last packed `Minimum`, and each run's deviance and gradient, (1 + n, 1 + n, lanes). So the code that
    is compiled for the search also gives all the gradients for a Hessian, in one call.
    """
    basis, x, inverse_hessian = start.unpack()

    @jax.jit
    def run(x: Array) -> Packed:
        own = pack(shared.Start(basis, x, inverse_hessian))
        return shared.estimate(criterion, pattern, structure, statistics, own, controls)

    def visit(state: tuple[Array, Packed, Array]) -> tuple[Array, Packed, Array]:
        index, _, records = state
        ended = run(x + jnp.where(index > 0, steps[index - 1], 0.0))
        minimum = ended.unpack()
        following = jnp.min(jnp.where((positions > index) & jnp.any(steps != 0, axis=(1, 2)), positions, len(records)))
        return following, ended, records.at[index].set(jnp.concatenate([minimum.value[None], minimum.gradient]))

    positions = np.arange(1, len(x) + 1)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, x))
    state = (jnp.zeros((), positions.dtype), nothing, jnp.zeros((len(x) + 1, len(x) + 1, x.shape[1]), x.dtype))
    return jax.lax.while_loop(lambda state: state[0] <= len(x), visit, state)[1:]


class Guess(NamedTuple):
    """Penalized quasi-likelihood estimates, with the lanes last.

    `spread` is the covariance of `coef`, and `information` is about the dispersion. `curvature` is the mean of W.
    `doubtful` is false where the last step proves that the data are not separated.
    """

    predictor: Any
    coef: Any
    spread: Any
    variances: Any
    dispersion: Any
    information: Any
    curvature: Any
    doubtful: Any


def first_guess(structure: Structure, packed: Packed) -> Packed:
    """Alternate Newton steps in (β, u) with the update σ² ← σ² u'u / edf of each variance, and pack the `Guess`."""
    data: Observations = packed.unpack()
    family, groups = structure.family, structure.groups
    columns = structure.columns or data.columns
    assert columns is not None
    width, lanes, present = len(columns.x), data.y.shape[-1], data.weight > 0
    ends = np.cumsum([len(values) for values in columns.values])
    on_diagonal = np.diag(np.arange(width + 1) < width)[:, :, None]
    rows = jnp.sum(present, axis=(0, 1))
    one_sided = present & ((data.y == 0) | (family.bounded & (data.y == 1)))

    def iterate(state: tuple[Guess, Array, int]) -> tuple[Guess, Array, int]:
        old, moving, count = state
        deviations = jnp.split(jnp.sqrt(old.variances), ends[:-1])
        loadings = [sd[:, None, None] * values for sd, values in zip(deviations, columns.values, strict=True)]
        response = Response(family, data.y, structure.trials, data.weight, family.others(old.dispersion))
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
        (gains, effects, coef), spread = jax.grad(linear_model, (0, 1, 2), has_aux=True)(*arguments)
        squares = jnp.concatenate([jnp.sum(u * u, axis=1) for u in effects])
        edf = squares - jnp.concatenate([jnp.diagonal(gain).T for gain in gains])
        variances = jnp.clip(old.variances * jnp.clip(squares / (edf + 1e-300), 0.1, 10.0), 1e-8, 25.0)
        target = columns.fixed_part(coef) + groups.spread(loadings, effects)
        predictor, step = approach(old.predictor, target), jnp.where(present, target - old.predictor, 0.0)

        dispersion, information = old.dispersion, old.information
        if family.dispersion is not None:
            inflation = rows / jnp.maximum(rows - width - jnp.sum(edf, axis=0), rows / 4)
            dispersion, information = family.dispersion.moments(data.y, predictor, data.weight, dispersion, inflation)
        # The linearized scores are orthogonal to X. If none changed its sign, that rules out separation (Stiemke).
        unproven = (2 * jnp.abs(curvature * step) > jnp.abs(score)) | (jnp.abs(score) < 1e-10)
        doubtful = jnp.any(one_sided & unproven, axis=(0, 1)) & old.doubtful
        mean_curvature = jnp.sum(curvature, axis=(0, 1)) / rows
        new = Guess(predictor, coef, spread, variances, dispersion, information, mean_curvature, doubtful)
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
    return pack(jax.lax.while_loop(lambda s: jnp.any(s[1]) & (s[2] < _MOST_STEPS), iterate, state)[0])
