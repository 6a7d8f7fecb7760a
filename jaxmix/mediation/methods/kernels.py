"""The compiled steps that the methods are made of."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mediation.bayes.sampler import run_chain
from jaxmix.mediation.design.samples import in_units
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.equations.coordinates import unpack
from jaxmix.mediation.equations.effects import Scenarios, effects, sums_over_counts
from jaxmix.mediation.equations.estimate import estimate
from jaxmix.mediation.equations.likelihood import loglik
from jaxmix.mediation.equations.records import Estimate, Parameters, Sample, Status
from jaxmix.mediation.equations.regressions import dispersion_error
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods.draws import draw_parameters
from jaxmix.numerics import streams
from jaxmix.numerics.batching import map_lanes
from jaxmix.numerics.compilation import compiled

ITERATING_LANES = 16
_LEAST_DISPERSION = 1e-10
_MOST_FORWARD = 32
_VALUES_AT_ONCE = 1 << 23

_kernel = partial(compiled, static=["system"], many_small=True)
_counted = partial(_kernel, static=["system", "count"])
point_estimate, log_likelihood = _kernel(estimate), _kernel(loglik)
sample_posterior = _kernel(run_chain, static=["system", "warmup", "iterations"])


@_kernel
def delta(system: System, fitted: Estimate, sample: Sample, scenarios: Scenarios) -> tuple[Array, Array]:
    """The effects at the estimates and their covariance J V J', which for one product is Sobel's formula."""

    def named(coef: Array) -> tuple[Array, Array]:
        values = effects(system, fitted.parameters._replace(coef=coef), sample, scenarios)
        return values, values

    # Memory grows with the directions that are differentiated, so a large model takes the fewer.
    # The sum over a mediator's counts is a loop of unknown length, which can only be differentiated forwards.
    backwards = len(fitted.vcov) > max(_MOST_FORWARD, len(scenarios.readout)) and not sums_over_counts(system)
    jacobian, values = (jax.jacrev if backwards else jax.jacfwd)(named, has_aux=True)(fitted.parameters.coef)
    vcov = jacobian @ fitted.vcov @ jacobian.T
    if system.spread_moves_mean:

        def with_spread(steps: Array) -> Array:
            moved = _rescaled(system, fitted.parameters, fitted.parameters, sample, steps)
            return effects(system, moved, sample, scenarios)

        root = jax.jacfwd(with_spread)(jnp.zeros(len(system.equations) - 1))
        vcov += root @ root.T
    return values, vcov


def _rescaled(system: System, fitted: Parameters, parameters: Parameters, sample: Sample, steps: Array) -> Parameters:
    """Move the spread of each of the mediators' equations by some standard errors.

    A Gaussian σ moves in its logarithm. A negative binomial's α = σ² moves as it stands, since it may well be zero.
    """
    if (first := system.equations[0]).discrete:
        # The Poisson limit itself would divide by zero.
        alpha = jnp.maximum(parameters.sigma[..., :1] ** 2, 10 * _LEAST_DISPERSION)
        error = dispersion_error(first, sample, fitted.coef[: system.sizes[0]], fitted.sigma[0] ** 2)
        sigma = jnp.sqrt(jnp.maximum(alpha + error * steps, _LEAST_DISPERSION))
        return parameters._replace(sigma=jnp.asarray(parameters.sigma).at[..., :1].set(sigma))
    equation_of = np.repeat(np.arange(len(system.equations)), [len(eq.responses) for eq in system.equations])[:-1]
    change = steps[..., equation_of] / jnp.sqrt(2 * (sample.gram[0, 0] - system.sizes[:-1]))
    return parameters._replace(sigma=jnp.asarray(parameters.sigma).at[..., :-1].multiply(jnp.exp(change)))


def _block(count: int, values_each: int) -> int:
    """The most draws to work on at once. It divides `count`, since a remainder would be compiled a second time."""
    return next(size for size in range(max(1, min(count, _VALUES_AT_ONCE // values_each)), 0, -1) if count % size == 0)


@_kernel
def effects_of_draws(system: System, draws: Parameters, sample: Sample, scenarios: Scenarios) -> Array:
    each = scenarios.columns.size * len(system.responses) + scenarios.readout.size
    lanes = 1 if system.discrete and system.covariates else _block(len(draws.coef), each)
    return map_lanes(lambda parameters: effects(system, parameters, sample, scenarios), draws, lanes)


@_counted
def draw(
    system: System, count: int, fitted: Estimate, sample: Sample, scenarios: Scenarios, key: Array, chi: Array | None
) -> tuple[Parameters, Array, Array]:
    """`draw_parameters` with their effects, and the estimates: plug-in, or with `chi` the posterior means."""
    size = _block(count, 8 * system.npar)
    block = partial(draw_parameters, system, fitted, sample.gram[0, 0], key, count=size, chi=chi)
    blocks = map_lanes(block, jnp.arange(0, count, size), 1)
    draws = jax.tree.map(lambda values: values.reshape(count, *values.shape[2:]), blocks)
    if system.spread_moves_mean and chi is None:
        steps = streams.normal(streams.substream(key, 0), jnp.zeros((), int), len(system.equations) - 1, count)
        draws = _rescaled(system, fitted.parameters, draws, sample, steps.T)
    values = effects_of_draws(system, draws, sample, scenarios)
    return draws, values, effects(system, fitted.parameters, sample, scenarios) if chi is None else values.mean(axis=0)


def refit_one(system: System, sample: Sample, whole: Estimate, scenarios: Scenarios) -> tuple[Any, ...]:
    """A resample's parameters, effects, status, and the standard deviations of its variables."""
    fitted = estimate(system, sample, whole)
    gram = (sample := fitted.completed(sample)).gram[: system.variables, : system.variables]
    values = effects(system, fitted.parameters, sample, scenarios)
    status = jnp.maximum(fitted.status, Status.NOT_FINITE.value * ~jnp.isfinite(values).all())
    return fitted.parameters, values, status, jnp.sqrt(jnp.diagonal(gram) / gram[0, 0] - (gram[0] / gram[0, 0]) ** 2)


@_kernel
def refit(system: System, resamples: Sample, shared: Sample, whole: Estimate, scenarios: Scenarios) -> tuple[Any, ...]:
    """`refit_one` for each of the `resamples`, whose fields that are None are those of the `shared` sample."""

    def one(own: Sample) -> tuple[Any, ...]:
        sample = Sample(*(kept if new is None else new for new, kept in zip(own, shared, strict=True)))
        return refit_one(system, sample, whole, scenarios)

    return map_lanes(one, resamples, ITERATING_LANES if system.discrete or system.pooled else len(resamples.gram))


@_kernel
def pointwise_loglik(system: System, draws: Parameters, sample: Sample, scaling: Scaling) -> Array:
    """(draws, units), for a sample that `by_unit` gave."""

    def of_draw(parameters: Parameters) -> Array:
        def of_unit(own: Sample) -> Array:
            return in_units(system, own, scaling, loglik(system, parameters, own))

        if sample.gram.ndim > 2:
            return jax.vmap(of_unit)(sample)
        return jax.vmap(lambda row: of_unit(sample.row(row)))(jnp.arange(len(sample.weights)))

    return map_lanes(of_draw, draws, 1)


@_kernel
def unpack_draws(system: System, coordinates: Array) -> Parameters:
    return jax.vmap(lambda vector: unpack(system, vector)[0])(coordinates)
