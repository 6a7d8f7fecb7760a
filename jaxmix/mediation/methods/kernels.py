"""The compiled steps that the methods are made of."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.mediation.bayes.sampler import run_chains
from jaxmix.mediation.equations.effects import Scenarios, effects
from jaxmix.mediation.equations.estimate import Estimate, estimate
from jaxmix.mediation.equations.likelihood import Parameters, Sample, loglik
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods.draws import draw_parameters
from jaxmix.numerics.batching import map_lanes
from jaxmix.numerics.compilation import compiled

_BINARY_LANES = 16
_MOST_FORWARD = 32
_VALUES_AT_ONCE = 1 << 23

_kernel = partial(compiled, static=["system"], many_small=True)
_counted = partial(_kernel, static=["system", "count"])
point_estimate, log_likelihood = _kernel(estimate), _kernel(loglik)
sample_posterior = _kernel(run_chains, static=["system", "warmup", "draws"])


@_kernel
def delta(system: System, fitted: Estimate, sample: Sample, scenarios: Scenarios) -> tuple[Array, Array]:
    """The effects at the estimates and their covariance J V J', which for one product is Sobel's formula."""

    def named(coef: Array) -> tuple[Array, Array]:
        values = effects(system, fitted.parameters._replace(coef=coef), sample, scenarios)
        return values, values

    # Memory grows with the directions that are differentiated, so a large model takes the fewer.
    differentiate = jax.jacrev if len(fitted.vcov) > max(_MOST_FORWARD, len(scenarios.readout)) else jax.jacfwd
    jacobian, values = differentiate(named, has_aux=True)(fitted.parameters.coef)
    return values, jacobian @ fitted.vcov @ jacobian.T


def _block(count: int, values_each: int) -> int:
    """The most draws to work on at once. It divides `count`, since a remainder would be compiled a second time."""
    return next(size for size in range(max(1, min(count, _VALUES_AT_ONCE // values_each)), 0, -1) if count % size == 0)


@_kernel
def effects_of_draws(system: System, draws: Parameters, sample: Sample, scenarios: Scenarios) -> Array:
    each = scenarios.columns.size * len(system.responses) + scenarios.readout.size
    lanes = 1 if system.binary and system.covariates else _block(len(draws.coef), each)
    return map_lanes(lambda parameters: effects(system, parameters, sample, scenarios), draws, lanes)


@_counted
def draw(
    system: System, count: int, fitted: Estimate, sample: Sample, scenarios: Scenarios, key: Array, chi: Array | None
) -> tuple[Parameters, Array, Array]:
    """`draw_parameters` with their effects, and the estimates: plug-in, or with `chi` the posterior means."""
    size = _block(count, 8 * system.npar)
    block = partial(draw_parameters, system, fitted, sample.gram[0, 0], key, count=size, chi=chi)
    blocks = map_lanes(block, jnp.arange(0, count, size), 1)
    draws = Parameters(*(values.reshape(count, *values.shape[2:]) for values in blocks))
    values = effects_of_draws(system, draws, sample, scenarios)
    return draws, values, effects(system, fitted.parameters, sample, scenarios) if chi is None else values.mean(axis=0)


@_counted
def fit_many(system: System, count: int, *datasets: Any) -> tuple[Any, ...]:
    """The estimates, standard errors, log-likelihood, status and (effects, count) draws of each dataset.

    `datasets` are the arguments of `draw` from `sample` on, or with a `count` of zero those of `delta`.
    """

    def one(dataset: tuple[Any, ...]) -> tuple[Any, ...]:
        fitted = estimate(system, dataset[0])
        if not count:
            centre, vcov = delta(system, fitted, *dataset)
            return centre, jnp.sqrt(jnp.diagonal(vcov)), fitted.loglik, fitted.status, None
        _, values, centre = draw(system, count, fitted, *dataset)
        return centre, jnp.std(values.T, axis=1, ddof=1), fitted.loglik, fitted.status, values.T

    return map_lanes(one, datasets, 1 if count else _BINARY_LANES if system.binary else len(datasets[0].gram))


@_kernel
def refit(
    system: System, grams: Array, weights: Array | None, columns: Array | None, whole: Array, scenarios: Scenarios
) -> tuple[Parameters, Array, Array]:
    def one(resample: tuple[Array, Array | None]) -> tuple[Parameters, Array, Array]:
        sample = Sample(resample[0], columns, resample[1])
        fitted = estimate(system, sample, whole)
        values = effects(system, fitted.parameters, sample, scenarios)
        # An empty array cannot be mapped in lanes.
        return fitted.parameters._replace(random=None), values, fitted.status

    return map_lanes(one, (grams, weights), _BINARY_LANES if system.binary else len(grams))
