"""The variances that the equations imply, and effects in units of standard deviations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmix.errors import ModelError, check_choice
from jaxmix.mediation.design.comparison import is_continuous
from jaxmix.mediation.design.estimands import Estimands, MultilevelEstimands
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.equations.records import Estimate, Parameters, coefficient_matrix
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods.averages import widened
from jaxmix.mediation.methods.dispatch import Inference, restate, shift_sigma, with_uncertain_sigma
from jaxmix.mediation.methods.options import Method
from jaxmix.mediation.methods.problem import Problem
from jaxmix.numerics.arrays import Floats

_STEP = 1e-4
_DRAWS_AT_ONCE = 1000


def covariance_of_columns(problem: Problem, fitted: Estimate) -> Floats:
    """Of the standardized columns, with the divisor n. That of latent means is the one that the estimates imply."""
    system, gram = problem.system, problem.sample.gram / problem.sample.gram[0, 0]
    covariance = gram - np.outer(gram[0], gram[0])
    return implied_covariance(system, fitted.parameters, covariance) if system.latent else covariance


def implied_covariance(system: System, parameters: Parameters, covariance: Floats) -> Floats:
    """That of the columns under linear equations, given the `covariance` of those that are not responses."""
    mixing = _mixing(system, parameters)
    return mixing @ _with_white_residuals(system, covariance) @ mixing.T


def _with_white_residuals(system: System, covariance: Floats) -> Floats:
    is_response = np.isin(np.arange(system.width), system.responses)
    return np.where(is_response | is_response[:, None], np.eye(system.width), covariance)


def _loadings(system: System, parameters: Parameters) -> Floats:
    """The Gaussian responses as sums of the other columns and, in their own places, of whitened residuals."""
    own, count = np.array(system.responses)[system.gaussian], len(system.gaussian)
    coef = coefficient_matrix(system, parameters.coef)[..., system.gaussian, :]
    among, root = coef[..., own], np.tile(np.eye(count), (*coef.shape[:-2], 1, 1))
    root[..., : system.correlated, : system.correlated] = parameters.correlation
    coef[..., own] = parameters.sigma[..., system.gaussian, None] * root
    return np.linalg.solve(np.eye(count) - among, coef)


def _mixing(system: System, parameters: Parameters) -> Floats:
    mixing = np.eye(system.width)
    mixing[np.array(system.responses)[system.gaussian]] = _loadings(system, parameters)
    return mixing


def _implied_sd(problem: Problem, fitted: Estimate, draws: Parameters, covariance: Floats) -> Floats:
    """The outcome's, under each draw. The predictors keep their covariance, and at the estimates it is the sample's."""
    system = problem.system
    # Where a latent σ is zero, its residual cannot be read back from the columns. It is independent of them anyway.
    if system.latent:
        sources = _with_white_residuals(system, covariance)
    else:
        unmixing = np.linalg.inv(_mixing(system, fitted.parameters))
        sources = unmixing @ covariance @ unmixing.T
    blocks = (draws.at(slice(first, first + _DRAWS_AT_ONCE)) for first in range(0, len(draws.coef), _DRAWS_AT_ONCE))
    rows = np.concatenate([_loadings(system, block)[:, -1] for block in blocks])
    return np.sqrt(np.sum(rows @ sources * rows, axis=1))


def kind_of_standardizing(problem: Problem, standardized: bool | str) -> str:
    """Both kinds divide by the outcome's standard deviation, and the full one multiplies by the exposure's."""
    design = problem.design
    if design.roles.family != "gaussian":
        raise ModelError("Effects on a binary or count outcome are differences in its mean, and are not standardized.")
    if standardized is True:
        return "full" if is_continuous(design, design.roles.x) else "partial"
    check_choice("standardized", standardized, ["full", "partial"])
    if standardized == "full" and (len(design.columns.exposure) > 1 or design.pairs is not None):
        raise ModelError(f"The levels of '{design.roles.x}' have no standard deviation. Use standardized='partial'.")
    return str(standardized)


def _sample_correction(problem: Problem) -> float:
    """From the divisor n to n − 1, which maximum likelihood does not use."""
    n = problem.sample.gram[0, 0]
    return 1.0 if problem.system.pooled else float(np.sqrt(n / (n - 1)))


def standard_scaling(problem: Problem, fitted: Estimate, kind: str) -> Scaling:
    """The scaling under which every Gaussian response and continuous predictor has mean 0 and standard deviation 1."""
    design, system = problem.design, problem.system
    if system.random:
        raise ModelError(
            "These equations mix terms within and between groups, which have different standard deviations. "
            "table(standardized=True) has the paths of each level."
        )
    sd = np.sqrt(np.diagonal(covariance_of_columns(problem, fitted))[: system.variables]) * _sample_correction(problem)
    chosen = np.array([v.column in design.values and is_continuous(design, v.column) for v in design.variables])
    chosen[np.array(system.responses)[system.gaussian]], chosen[design.columns.exposure] = True, kind == "full"
    chosen[design.columns.mediator_means] = True
    chosen &= np.isin(np.arange(system.variables), [*system.column_of, *system.responses]) & (sd > 0)
    sd = np.where(chosen, sd, 1.0)
    mean = np.where(
        np.isin(np.arange(system.variables), system.uncentred), 0.0, problem.sample.means[: system.variables]
    )
    return Scaling(
        np.where(chosen, -mean / sd, problem.scaling.centre), np.where(chosen, 1 / sd, problem.scaling.scale)
    )


def standardized_effects(
    method: Method, problem: Problem, fitted: Estimate, inference: Inference, kind: str
) -> Inference:
    """Each resample is standardized by its own standard deviations, and each draw by those that it implies."""
    estimands, design, system = problem.estimands, problem.design, problem.system
    if isinstance(estimands, MultilevelEstimands):
        units = estimands.standard_units(*_sd_by_level(problem), full=kind == "full")
        return restate(inference, fitted, lambda draws, _: problem.effects_of(draws) / units)
    assert isinstance(estimands, Estimands)
    powers, y, change = np.zeros((len(estimands.names), system.variables)), system.responses[-1], 1.0
    powers[:, y] = -1
    if kind == "full":
        powers[:, design.columns.exposure], change = 1, np.diff(estimands.contrasts[""][:, 0])[0]
        change = abs(change)
    for name, (column, *_) in design.columns.moderators.items():
        powers[:, column] = (estimands.plan.powers[:, column] < 0) * is_continuous(design, name)
    covariance, used = covariance_of_columns(problem, fitted), powers.any(axis=0)
    unit = problem.scaling.scale * _sample_correction(problem)

    def factors(draws: Parameters, sd: Floats | None) -> Floats:
        if sd is None or system.latent:
            sd = np.tile(np.sqrt(np.abs(np.diagonal(covariance)[: system.variables])), (len(draws.coef), 1))
            sd[:, y] = _implied_sd(problem, fitted, draws, covariance)
        return np.exp(np.log((sd * unit)[:, used]) @ powers[:, used].T) / change

    if inference.parameters is None:
        return _by_delta_method(
            problem, widened(problem, fitted), lambda draws: problem.effects_of(draws) * factors(draws, None)
        )
    if method.name == "monte_carlo":
        inference = inference._replace(
            parameters=with_uncertain_sigma(problem, fitted, inference.parameters, method.seed)
        )

    def evaluate(draws: Parameters, sd: Floats | None) -> Floats:
        known: Any = inference.effects if draws is inference.parameters else problem.effects_of(draws)
        return known * factors(draws, sd)

    return restate(inference, fitted, evaluate)


def _sd_by_level(problem: Problem) -> tuple[Floats, Floats]:
    """Each variable's pooled standard deviation within the groups, and that of the groups' means, in its own units."""
    sample = problem.sample
    sums = sample.by_group[-1][:, sample.by_group[-1, 0] > 0]
    means = sums / sums[0]
    squares = np.maximum(np.diagonal(sample.gram) - np.sum(sums * means, axis=1), 0)
    within = np.sqrt(squares / (sample.gram[0, 0] - sums.shape[1]))
    return within * problem.scaling.scale, means.std(axis=1, ddof=1) * problem.scaling.scale


def _by_delta_method(problem: Problem, fitted: Estimate, evaluate: Callable[[Parameters], Floats]) -> Inference:
    """Central differences along a root of the coefficients' covariance, and in each σ."""
    values, vectors = np.linalg.eigh(fitted.vcov)
    size, count = len(values), len(values) + len(fitted.parameters.sigma)
    steps = _STEP * np.vstack([np.zeros(count), np.eye(count), -np.eye(count)])
    held = fitted.parameters.at(None).at(np.zeros(len(steps), int))
    moved = held._replace(coef=held.coef + steps[:, :size] @ (vectors * np.sqrt(np.maximum(values, 0))).T)
    found = evaluate(shift_sigma(problem, fitted, moved, steps[:, size:]))
    root = (found[1 : count + 1] - found[count + 1 :]) / (2 * _STEP)
    return Inference(found[0], root.T @ root)
