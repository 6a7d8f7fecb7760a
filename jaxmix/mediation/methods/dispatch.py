"""The four ways from one dataset to effects with intervals. Failure is a status here too."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmix.mediation.bayes.diagnostics import Diagnostics, diagnose
from jaxmix.mediation.bayes.priors import build_prior
from jaxmix.mediation.bayes.sampler import Chains, adapts, approximate_posterior, factored, stretches
from jaxmix.mediation.design.samples import Units
from jaxmix.mediation.equations.coordinates import layout
from jaxmix.mediation.equations.records import Estimate, Parameters, Status, auxiliary_of
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods import kernels, resampling
from jaxmix.mediation.methods.draws import bartlett_polynomials
from jaxmix.mediation.methods.intervals import bca_curve, percentile_curve
from jaxmix.mediation.methods.options import Method
from jaxmix.mediation.methods.problem import Problem
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.batching import map_chunks, on_cpu
from jaxmix.numerics.random import Seed, generator
from jaxmix.numerics.streams import stream_key
from jaxmix.progress import counting

MOST_FAILED_SHARE = 0.05

_CAUTIOUS_ACCEPTANCE = 0.99


class Run(NamedTuple):
    """The sampler's records, of shape (chains, draws), and the diagnostics of the effects and the parameters."""

    diverging: Any
    energy: Any
    steps: Any
    diagnostics: Diagnostics


class Inference(NamedTuple):
    """What a method says of the effects. `trusted` is false after poor sampling or many failed resamples."""

    estimate: Floats
    vcov: Floats
    curve: Floats | None = None
    effects: Floats | None = None
    parameters: Parameters | None = None
    trusted: bool = True
    run: Run | None = None
    resamples: resampling.Refits | None = None
    jackknife: resampling.Refits | None = None


def infer(
    method: Method,
    problem: Problem,
    units: Units,
    fitted: Estimate,
    seed: Seed,
    resamples: resampling.Weigher | None = None,
) -> Inference:
    """Apply the method to a dataset whose equations could be fitted. A batch may bring the seed's `resamples`."""
    if method.name == "bayes":
        return _nuts(method, problem, fitted, seed)
    if method.name == "bootstrap":
        return _bootstrap(method, problem, units, fitted, resamples or resampling.bootstrap_weights(units.count, seed))
    if method.name == "monte_carlo":
        return closed_form(problem, fitted, seed, method.draws, posterior=False)
    return delta_method(problem, fitted)


def delta_method(problem: Problem, fitted: Estimate) -> Inference:
    return Inference(*jax.device_get(kernels.delta(problem.system, fitted, problem.sample, problem.scenarios)))


def closed_form(problem: Problem, fitted: Estimate, seed: Seed, count: int, posterior: bool) -> Inference:
    """From normal draws of the coefficients or, for a separable system, the `posterior` under flat priors."""
    chi = bartlett_polynomials(problem.system, problem.sample.gram[:1, 0])[0] if posterior else None
    drawn = kernels.draw(problem.system, count, fitted, problem.sample, problem.scenarios, stream_key(seed), chi)
    return _from_draws(*jax.tree.map(np.asarray, drawn))


def restate(
    inference: Inference, fitted: Estimate, evaluate: Callable[[Parameters, Floats | None], Floats]
) -> Inference:
    """What the same draws say of other quantities. `evaluate` takes draws and, of resamples, their variables' `sd`."""
    assert inference.parameters is not None
    values = evaluate(inference.parameters, inference.resamples and inference.resamples.sd)
    estimate = None if inference.run else evaluate(fitted.parameters.at(None), None)[0]
    curve = None
    if (jackknife := inference.jackknife) is not None and estimate is not None:
        curve = bca_curve(values, estimate, evaluate(jackknife.parameters, jackknife.sd))
    return _from_draws(inference.parameters, values, estimate, curve)


def _sigma_errors(problem: Problem, fitted: Estimate) -> Floats:
    """The standard error of each Gaussian response's log σ or, with latent means, of σ itself."""
    system, errors = problem.system, np.zeros(len(problem.system.responses))
    errors[system.gaussian] = 1 / np.sqrt(2 * (problem.sample.gram[0, 0] - system.sizes[system.gaussian]))
    if fitted.end is not None:
        errors = np.sqrt(np.diagonal(fitted.end.covariance)[layout(system).log_sigma])
    return errors


def shift_sigma(problem: Problem, fitted: Estimate, draws: Parameters, steps: Floats) -> Parameters:
    """Move each σ of the draws by some of its standard errors."""
    shift = _sigma_errors(problem, fitted) * steps
    return draws._replace(sigma=np.abs(draws.sigma + shift) if problem.system.latent else draws.sigma * np.exp(shift))


def with_uncertain_sigma(problem: Problem, fitted: Estimate, draws: Parameters, seed: Seed) -> Parameters:
    """Draws in which σ was held fixed, now with its own error."""
    return shift_sigma(problem, fitted, draws, generator(seed, 0, 1).standard_normal(draws.sigma.shape))


def monitored(system: System, parameters: Parameters) -> Floats:
    """The coefficients and each σ side by side, and after them those within groups."""
    within = [monitored(*auxiliary_of(system, parameters))] if system.latent else []
    return np.concatenate([parameters.coef, parameters.sigma[..., system.scaled], *within], axis=-1)


def _from_draws(
    parameters: Parameters, effects: Floats, estimate: Floats | None = None, curve: Floats | None = None
) -> Inference:
    by_effect = np.ascontiguousarray(effects.T)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = by_effect.mean(axis=1)
        deviation = by_effect - mean[:, None]
        vcov = deviation @ deviation.T / (len(effects) - 1)
        curve = percentile_curve(by_effect.T) if curve is None else curve
    return Inference(mean if estimate is None else estimate, vcov, curve, effects, parameters)


def _nuts(method: Method, problem: Problem, fitted: Estimate, seed: Seed) -> Inference:
    """Sample, and once more with small steps if any transition diverged."""
    system, rng = problem.system, generator(seed)
    centre, root = approximate_posterior(system, fitted, problem.sample)
    prior, centre = build_prior(system, method.priors, problem.scaling, problem.sample, centre, root)
    starts = rng.uniform(-2, 2, (method.chains, len(centre)))
    keys = rng.integers(1 << 32, size=(method.chains, 2), dtype=np.uint32)
    length, scale = method.draws // method.chains, factored(system, fitted, root)

    count, iterations = stretches(system, method.warmup + length)

    def run_chains(acceptance: float) -> Chains:
        def work(own: slice) -> Chains:
            given = (prior, problem.sample, (centre, scale), starts[own.start], keys[own.start], acceptance)
            advance, parts = partial(kernels.sample_posterior, system, *given, method.warmup), []
            # A chain is a long series of tiny steps, on which a GPU is many times slower.
            with on_cpu():
                state = advance(0)[0] if count > 1 else None
                for _ in range(count):
                    state, part = advance(iterations, state)
                    parts.append(jax.tree.map(np.asarray, part))
                    progress.add(iterations)
            return jax.tree.map(lambda *each: np.concatenate(each)[None, method.warmup :][:, :length], *parts)

        with counting(method.chains * count * iterations, "iterations") as progress:
            return map_chunks(work, method.chains, 1)

    chains = run_chains(0.85 if adapts(system) or method.priors else 0.8)
    if chains.diverging.any():
        chains = run_chains(_CAUTIOUS_ACCEPTANCE)
    draws = jax.tree.map(lambda values: values.reshape(method.draws, *values.shape[2:]), chains.parameters)
    effects = problem.effects_of(draws)
    watched = np.vstack([effects.T, monitored(system, problem.scaling.to_units(system, draws)).T])
    run = Run(*chains[1:], diagnose(np.nan_to_num(watched).reshape(-1, method.chains, length)))
    return _from_draws(draws, effects)._replace(run=run, trusted=run.diagnostics.good and not run.diverging.any())


def _bootstrap(
    method: Method, problem: Problem, units: Units, fitted: Estimate, resamples: resampling.Weigher
) -> Inference:
    def refit(weigh: resampling.Weigher, count: int) -> resampling.Refits:
        assert problem.scenarios is not None
        return resampling.refit(problem.system, units, problem.sample, fitted, problem.scenarios, weigh, count)

    estimate, refits = problem.effects_at(fitted.parameters), refit(resamples, method.draws)
    if len(refits.effects) < 2:
        return Inference(estimate, np.full((len(estimate),) * 2, np.nan), trusted=False, resamples=refits)
    jackknife = refit(*resampling.jackknife_weights(units.count, method.seed)) if method.interval == "bca" else None
    curve = jackknife and bca_curve(refits.effects, estimate, jackknife.effects)
    trusted = bool(np.mean(refits.status != Status.CONVERGED) <= MOST_FAILED_SHARE)
    inference = _from_draws(refits.parameters, refits.effects, estimate, curve)
    return inference._replace(trusted=trusted, resamples=refits, jackknife=jackknife)
