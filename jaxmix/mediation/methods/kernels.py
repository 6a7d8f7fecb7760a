"""The compiled steps that the methods are made of."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.mediation.bayes.sampler import run_chains
from jaxmix.mediation.equations.effects import Scenarios, effects
from jaxmix.mediation.equations.estimate import Estimate, estimate
from jaxmix.mediation.equations.likelihood import Parameters, Sample, loglik
from jaxmix.mediation.equations.system import System
from jaxmix.numerics.batching import map_lanes
from jaxmix.numerics.compilation import compiled

_BINARY_LANES = 16


def _delta(system: System, fitted: Estimate, sample: Sample, scenarios: Scenarios) -> tuple[Array, Array]:
    """The effects at the estimates and their covariance J V J', which for one product is Sobel's formula."""

    def named(coef: Array) -> tuple[Array, Array]:
        values = effects(system, fitted.parameters._replace(coef=coef), sample, scenarios)
        return values, values

    jacobian, values = jax.jacfwd(named, has_aux=True)(fitted.parameters.coef)
    return values, jacobian @ fitted.vcov @ jacobian.T


def _sobel_many(system: System, samples: Sample, scenarios: Scenarios) -> tuple[Array, ...]:
    def one(dataset: tuple[Sample, Scenarios]) -> tuple[Array, ...]:
        fitted = estimate(system, dataset[0])
        values, vcov = _delta(system, fitted, *dataset)
        return values, jnp.sqrt(jnp.diagonal(vcov)), fitted.loglik, fitted.status

    return map_lanes(one, (samples, scenarios), _BINARY_LANES if system.binary else len(samples.gram))


def _effects_of_draws(system: System, draws: Parameters, sample: Sample, scenarios: Scenarios) -> Array:
    lanes = 1 if system.binary and system.covariates else len(draws.coef)
    return map_lanes(lambda parameters: effects(system, parameters, sample, scenarios), draws, lanes)


def _refit(
    system: System, grams: Array, weights: Array | None, columns: Array | None, whole: Array, scenarios: Scenarios
) -> tuple[Parameters, Array, Array]:
    def one(resample: tuple[Array, Array | None]) -> tuple[Parameters, Array, Array]:
        sample = Sample(resample[0], columns, resample[1])
        fitted = estimate(system, sample, whole)
        values = effects(system, fitted.parameters, sample, scenarios)
        # An empty array cannot be mapped in lanes.
        return fitted.parameters._replace(random=None), values, fitted.status

    return map_lanes(one, (grams, weights), _BINARY_LANES if system.binary else len(grams))


point_estimate = compiled(estimate, ["system"], many_small=True)
log_likelihood = compiled(loglik, ["system"], many_small=True)
delta = compiled(_delta, ["system"], many_small=True)
sobel_many = compiled(_sobel_many, ["system"], many_small=True)
effects_of_draws = compiled(_effects_of_draws, ["system"], many_small=True)
refit = compiled(_refit, ["system"], many_small=True)
sample_posterior = compiled(run_chains, ["system", "warmup", "draws"], many_small=True)
