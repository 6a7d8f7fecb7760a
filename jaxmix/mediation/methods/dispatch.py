"""The four ways from one dataset to effects with intervals. Failure is a status here too."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError, SizeLimitError, check_choice
from jaxmix.mediation.bayes.diagnostics import Diagnostics, diagnose
from jaxmix.mediation.bayes.priors import build_prior
from jaxmix.mediation.bayes.sampler import Chains, approximate_posterior, factored
from jaxmix.mediation.design.estimands import Comparison, Estimands, MultilevelEstimands
from jaxmix.mediation.design.scaling import Scaling, standardize, summarize
from jaxmix.mediation.equations.effects import Scenarios
from jaxmix.mediation.equations.estimate import Estimate, Status
from jaxmix.mediation.equations.likelihood import Parameters, Sample
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods import kernels, resampling
from jaxmix.mediation.methods.draws import bartlett_polynomials
from jaxmix.mediation.methods.intervals import bca_curve, percentile_curve
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.batching import map_chunks, on_cpu
from jaxmix.numerics.random import Seed, generator
from jaxmix.numerics.streams import stream_key

METHODS = ("bayes", "bootstrap", "monte_carlo", "sobel")
MOST_DRAWN_VALUES = 200_000_000
MOST_FAILED_SHARE = 0.05

_LEAST_DRAWS = 100
_CAUTIOUS_ACCEPTANCE = 0.99


@dataclass(frozen=True)
class Method:
    """A method with its settings. `draws` counts those of all chains together."""

    name: str
    interval: str
    draws: int
    chains: int
    warmup: int
    seed: Seed
    priors: list[tuple[Any, list[int]]]

    @classmethod
    def of(
        cls,
        system: System,
        name: str,
        interval: str,
        draws: int | None,
        chains: int | None,
        warmup: int | None,
        seed: Seed,
        priors: list[tuple[Any, list[int]]],
    ) -> "Method":
        """Check the options and fill in the defaults."""
        check_choice("method", name, METHODS)
        check_choice("interval", interval, ["percentile", "bca"])
        generator(seed)
        if system.random and name != "bayes":
            raise ModelError(f"method='{name}' is for single-level models. With a group, use method='bayes'.")
        if interval == "bca" and name != "bootstrap":
            raise ModelError(f"interval='bca' needs method='bootstrap', not '{name}'.")
        if priors and name != "bayes":
            raise ModelError(f"Priors have no part in method='{name}'. Leave them out, or use method='bayes'.")
        for option, value in {"chains": chains, "warmup": warmup}.items():
            if value is not None and name != "bayes":
                raise ModelError(f"method='{name}' runs no Markov chain and has no use for {option}. Leave it out.")
        chains = 4 if chains is None else chains
        usual = {"bayes": 4000 if system.binary or system.random else 8000, "bootstrap": 5000}.get(name, 10_000)
        draws = usual if draws is None else draws
        warmup = (700 if priors else 400 if system.random else 200) if warmup is None else warmup
        whole_number("chains", chains, 1)
        whole_number("warmup", warmup, 20)
        whole_number("draws", draws, max(_LEAST_DRAWS, 10 * chains))
        if (draws + chains * warmup) * (system.npar + system.width) > MOST_DRAWN_VALUES:
            raise SizeLimitError(
                f"{draws:,} draws of this model are past the limit of {MOST_DRAWN_VALUES:,} values. Ask for fewer."
            )
        draws = -(-draws // chains) * chains if name == "bayes" else draws
        return cls(name, interval, int(draws), int(chains), int(warmup), seed, priors)


class Problem(NamedTuple):
    """One dataset in standardized variables, with the effects that are wanted of it."""

    estimands: Comparison
    scaling: Scaling
    sample: Sample
    scenarios: Scenarios | None

    @property
    def system(self) -> System:
        return self.estimands.design.system

    def effects_of(self, draws: Parameters) -> Floats:
        """The named effects, of shape (draws, effects), of draws of the standardized parameters."""
        if isinstance(self.estimands, MultilevelEstimands):
            return self.estimands.evaluate(self.scaling.to_units(self.system, draws))
        return np.asarray(kernels.effects_of_draws(self.system, draws, self.sample, self.scenarios))

    def effects_at(self, parameters: Parameters) -> Floats:
        return self.effects_of(Parameters(*(value[None] for value in parameters)))[0]

    def in_units(self, loglik: Any) -> Any:
        """A standardized log-likelihood in the data's units."""
        return loglik + self.sample.gram[..., 0, 0] * self.scaling.log_jacobian(self.system)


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
    resample_status: Ints | None = None


def pose(estimands: Comparison, variables: Floats, weights: Floats | None = None) -> tuple[Problem, Floats]:
    """Standardize and summarize variables of shape (..., variables, rows). Also return the columns."""
    design = estimands.design
    columns, scaling = standardize(design.system, variables, weights)
    scenarios = estimands.scenarios(scaling) if isinstance(estimands, Estimands) else None
    return Problem(estimands, scaling, summarize(design.system, columns, design.groups), scenarios), columns


def fit_equations(problem: Problem) -> Estimate:
    """Estimate the parameters. A multilevel search that does not converge gets a second try."""
    fitted = jax.tree.map(np.asarray, kernels.point_estimate(problem.system, problem.sample))
    if not problem.system.random or fitted.status != Status.NOT_CONVERGED:
        return fitted
    again = jax.tree.map(np.asarray, kernels.point_estimate(problem.system, problem.sample, stuck_at=fitted.parameters))
    return again if again.status == Status.CONVERGED else fitted


def infer(
    method: Method,
    problem: Problem,
    columns: Floats,
    fitted: Estimate,
    seed: Seed,
    resamples: resampling.Weigher | None = None,
) -> Inference:
    """Apply the method to a dataset whose equations could be fitted. A batch may bring the seed's `resamples`."""
    if method.name == "bayes":
        return _nuts(method, problem, fitted, seed)
    if method.name == "bootstrap":
        resamples = resamples or resampling.bootstrap_weights(columns.shape[1], seed)
        return _bootstrap(method, problem, columns, fitted, resamples)
    if method.name == "monte_carlo":
        return _from_draws(*closed_form_draws(problem, fitted, seed, method.draws, posterior=False))
    return Inference(*jax.device_get(kernels.delta(problem.system, fitted, problem.sample, problem.scenarios)))


def closed_form_draws(
    problem: Problem, fitted: Estimate, seed: Seed, count: int, posterior: bool
) -> tuple[Parameters, Floats, Floats]:
    """Normal draws of the coefficients, or the `posterior` under flat priors; their effects; and the estimates."""
    chi = bartlett_polynomials(problem.system, problem.sample.gram[:1, 0])[0] if posterior else None
    drawn = kernels.draw(problem.system, count, fitted, problem.sample, problem.scenarios, stream_key(seed), chi)
    return jax.tree.map(np.asarray, drawn)


def monitored(system: System, parameters: Parameters) -> Floats:
    """The coefficients and residual standard deviations, side by side."""
    return np.concatenate([parameters.coef, parameters.sigma[..., system.gaussian]], axis=-1)


def _from_draws(
    parameters: Parameters, effects: Floats, estimate: Floats | None = None, curve: Floats | None = None
) -> Inference:
    by_effect = np.ascontiguousarray(effects.T)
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

    def run_chains(acceptance: float) -> Chains:
        def work(own: slice) -> Chains:
            arguments = (prior, problem.sample, (centre, scale), starts[own], keys[own], acceptance)
            # A chain is a long series of tiny steps, on which a GPU is many times slower.
            with on_cpu():
                return kernels.sample_posterior(system, *arguments, method.warmup, length)

        return map_chunks(work, method.chains, 1)

    chains = run_chains(0.85 if system.random or method.priors else 0.8)
    if chains.diverging.any():
        chains = run_chains(_CAUTIOUS_ACCEPTANCE)
    draws = Parameters(*(value.reshape(method.draws, *value.shape[2:]) for value in chains.parameters))
    effects = problem.effects_of(draws)
    watched = np.vstack([effects.T, monitored(system, problem.scaling.to_units(system, draws)).T])
    run = Run(*chains[1:], diagnose(watched.reshape(-1, method.chains, length)))
    return _from_draws(draws, effects)._replace(run=run, trusted=run.diagnostics.good and not run.diverging.any())


def _bootstrap(
    method: Method, problem: Problem, columns: Floats, fitted: Estimate, resamples: resampling.Weigher
) -> Inference:
    def refit(weigh: resampling.Weigher, count: int) -> resampling.Refits:
        assert problem.scenarios is not None
        whole = fitted.parameters.coef
        return resampling.refit(problem.system, columns, problem.sample, whole, problem.scenarios, weigh, count)

    rows, estimate = columns.shape[1], problem.effects_at(fitted.parameters)
    refits, curve = refit(resamples, method.draws), None
    if len(refits.effects) < 2:
        blank = np.full((len(estimate),) * 2, np.nan)
        return Inference(estimate, blank, trusted=False, resample_status=refits.status)
    if method.interval == "bca":
        curve = bca_curve(refits.effects, estimate, refit(*resampling.jackknife_weights(rows, method.seed)).effects)
    trusted = bool(np.mean(refits.status != Status.CONVERGED) <= MOST_FAILED_SHARE)
    inference = _from_draws(refits.parameters, refits.effects, estimate, curve)
    return inference._replace(trusted=trusted, resample_status=refits.status)
