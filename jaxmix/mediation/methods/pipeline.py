"""Many datasets of independent or clustered rows, in two compiled stages: reduce the rows, then fit and test."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mediation.design.estimands import Plan
from jaxmix.mediation.design.reading import impossible
from jaxmix.mediation.design.samples import in_units, summarize_rows
from jaxmix.mediation.design.scaling import Scaling, standardize
from jaxmix.mediation.design.simulation import Template
from jaxmix.mediation.equations.effects import effects
from jaxmix.mediation.equations.estimate import estimate, is_singular
from jaxmix.mediation.equations.records import Estimate, Sample, Status
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods import kernels
from jaxmix.mediation.methods.omnibus import Hypotheses, wald_statistics
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.batching import map_lanes
from jaxmix.numerics.compilation import compiled
from jaxmix.results.batch import Failure
from jaxmix.results.datasets import Tile, Tiled


@dataclass(frozen=True)
class Job:
    """What is fixed at compile time. `draws` is zero for the delta method."""

    system: System
    draws: int
    resampled: bool
    hypotheses: Hypotheses | None


class Reduced(NamedTuple):
    """Each array has a leading axis of datasets. `flaw` is a `Failure` that the values alone show."""

    sample: Sample
    scaling: Scaling
    flaw: AnyArray


class Shared(NamedTuple):
    """What all datasets have in common. `weights`, (rows, resamples), has the bootstrap's and then the jackknife's."""

    plan: Plan
    key: AnyArray
    cluster: AnyArray
    weights: AnyArray


class Answers(NamedTuple):
    """By dataset. `draws`, (effects, draws), are NaN where a resample failed. `statistics` are the omnibus tests'."""

    coef: Any
    se: Any
    loglik: Any
    status: Any
    singular: Any
    draws: Any
    statistics: Any


def flaw_of(system: System, variables: AnyArray, used: AnyArray) -> AnyArray:
    """The `Failure` of each dataset's variables, (..., variables, rows), among the entries `used`."""
    xp = namespace(variables)
    variables = variables if used is None else xp.where(used, variables, 0.0)
    flaw = Failure.NOT_FINITE.value * ~xp.isfinite(variables.sum(axis=(-2, -1)))
    for equation in (equation for equation in system.equations if equation.discrete):
        wrong = impossible(equation.family, variables[..., equation.responses[0], :])
        flaw = xp.where(wrong.any(axis=-1), Failure.IMPOSSIBLE_VALUE.value, flaw)
    return flaw


def reduce_tile(job: Job, template: Template, tile: Tile) -> Reduced:
    """In NumPy or in compiled code."""
    system, xp = job.system, namespace(tile.responses)
    variables = template.variables({name: values.T for name, values in tile.covariates.items()})
    for column, values in zip(system.responses, tile.responses, strict=True):
        variables[column] = values.T
    stacked, used = (
        xp.stack(xp.broadcast_arrays(*variables), axis=1),
        None if tile.observed is None else tile.observed.T[:, None],
    )
    flaw = flaw_of(system, stacked, used)
    columns, scaling = standardize(system, stacked, used)
    sample = summarize_rows(system, columns)
    return Reduced(sample._replace(columns=columns, weights=columns[:, 0]) if job.resampled else sample, scaling, flaw)


@partial(compiled, static=["job", "size", "lanes"], many_small=True, one_thread=True)
def reduce_tiles(job: Job, template: Template, datasets: Tiled, size: int, lanes: int) -> Reduced:
    """Read or draw `size` datasets, so few at a time that their rows stay in the cache."""
    tiles = jax.lax.map(
        lambda first: reduce_tile(job, template, datasets.tile(first, lanes)), jnp.arange(0, size, lanes)
    )
    return jax.tree.map(lambda values: values.reshape(size, *values.shape[2:]), tiles)


@partial(compiled, static=["job"], many_small=True, one_thread=True)
def answer(job: Job, shared: Shared, samples: Sample, scalings: Scaling, chi: Array | None) -> Answers:
    """Fit each dataset and apply the method. With the `bartlett_polynomials`, the draws are from the posterior."""
    system = job.system

    def one(dataset: tuple[Sample, Scaling, Array | None]) -> Answers:
        sample, scaling = dataset[0]._replace(cluster=shared.cluster), dataset[1]
        fitted, scenarios, draws = estimate(system, sample), shared.plan.scenarios(system, scaling), None
        if job.resampled:
            centre = effects(system, fitted.parameters, sample, scenarios)
            draws = _resampled(system, sample.columns, shared.weights, fitted, scenarios)
            se = jnp.nanstd(draws[:, : job.draws], axis=1, ddof=1)
        elif job.draws:
            _, draws, centre = kernels.draw(
                system, job.draws, fitted, sample, scenarios, shared.key ^ stream_name(fitted), dataset[2]
            )
            draws, se = draws.T, jnp.std(draws.T, axis=1, ddof=1)
        else:
            centre, vcov = kernels.delta(system, fitted, sample, scenarios)
            se = jnp.sqrt(jnp.diagonal(vcov))
        statistics = job.hypotheses and wald_statistics(system, job.hypotheses, fitted, sample, scenarios)
        loglik = in_units(system, sample, scaling, fitted.loglik)
        return Answers(centre, se, loglik, fitted.status, is_singular(system, fitted.parameters), draws, statistics)

    lanes = 1 if job.draws else kernels.ITERATING_LANES if system.needs_rows else len(samples.gram)
    return map_lanes(one, (samples, scalings, chi), lanes)


def _resampled(system: System, columns: Array, weights: Array, whole: Estimate, scenarios: Any) -> Array:
    """One product gives the cross-products of all resamples. The effects have the shape (effects, resamples)."""
    upper, place = np.triu_indices(len(columns)), np.zeros((len(columns),) * 2, int)
    place[upper] = place.T[upper] = np.arange(len(upper[0]))
    grams = ((columns[upper[0]] * columns[upper[1]]) @ weights)[place]

    def one(gram: Array) -> Array:
        _, values, status, _ = kernels.refit_one(system, Sample(gram), whole, scenarios)
        return jnp.where(status == Status.CONVERGED.value, values, jnp.nan)

    return jax.vmap(one, in_axes=-1, out_axes=-1)(grams)


def stream_name(fitted: Estimate) -> AnyArray:
    """Name a dataset's stream by its own estimates, so that it is independent of the others and of a study's chunks.

    Shared random numbers would give every dataset the same Monte Carlo error, which no study averages away. Single
    precision hides the rounding in which devices differ.
    """
    xp = namespace(fitted.vcov)
    return xp.stack([fitted.loglik, fitted.parameters.coef[-1]]).astype(np.float32).view(np.uint32)
