"""Fitting on ever finer rules until the integration error is small enough, and judging where each fit ended."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from jaxmix.inference.hessian import newton
from jaxmix.marginalized.design.terms import Columns
from jaxmix.marginalized.fitting.host import HostIntegrator
from jaxmix.marginalized.fitting.integrator import Integrator
from jaxmix.marginalized.fitting.records import Controls, Estimate
from jaxmix.marginalized.fitting.start import starting_values
from jaxmix.marginalized.integration import rules
from jaxmix.numerics.arrays import Bools, Floats, Ints

# Information in θ's units, in which 1e-3 is a standard error of 30.
_FLAT = 1e-3
_LEAST_INFORMATION = 1e-6
# What Newton's method may still expect to gain, in log-likelihood, before a fit is resumed and after that.
_SETTLED, _CONVERGED = 2e-6, 1e-4
_RESUMPTIONS = 3
# Enough where σ is held at its last ceiling, which matters more than the rule, and before the last rules on pairs,
# which take minutes.
_LOOSE_ERROR = 0.01
_NEAR_END = 1e-6


class Boundary(IntEnum):
    """The edge of the parameter space at which a fit ended."""

    NONE = 0
    INFINITE_SD = 1
    ZERO_SD = 2
    CORRELATION = 3
    SINGULAR_COVARIANCE = 4
    FLAT = 5


class Fitted(NamedTuple):
    """One row per dataset. `inverse` and `sandwich` are covariances of θ, but not along what `flat` projects on.

    `error` is the integration error of the log-likelihood, and `shift` the most that it moves an estimate, in
    standard errors. `loosest` is the index in θ of the parameter that the data say least about. `rule` describes
    the last integration rule, and `scores` holds each subject's gradient in θ.
    """

    theta: Floats
    loglik: Floats
    inverse: Floats
    sandwich: Floats
    flat: Floats
    error: Floats
    shift: Floats
    sd_range: Floats
    converged: Bools
    boundary: Ints
    loosest: Ints
    rule: Any
    evaluations: Ints
    scores: Floats


def _faster(integrator: Integrator, matrix: Floats, datasets: int) -> Integrator | HostIntegrator:
    host = HostIntegrator(integrator.parameters, matrix, datasets)
    return host if host.suits() else integrator


def fit_datasets(compiled: Integrator, columns: Columns, codes: Ints, planned: int = 0) -> Fitted:
    """Fit `codes`, of shape (datasets, steps). Each dataset climbs the ladder by its own error alone.

    BFGS is resumed a few times from the observed information. Where it still has not converged, L-BFGS takes over.
    `planned` counts the datasets of the whole batch.
    """
    parameters, total = compiled.parameters, len(codes)
    matrix = parameters.matrix(columns)
    integrator = _faster(compiled, matrix, planned or total)
    theta, sd = starting_values(parameters, columns, codes)
    level, top = integrator.first_level(sd), len(integrator.ladder) - 1
    curvature, resumed = np.zeros((total, parameters.count, parameters.count)), np.zeros(total, int)
    pending, evaluations, result = np.ones(total, bool), np.zeros(total, int), None
    ceilings = [rules.largest_sd(integrator.structure, rung) for rung in integrator.ladder]
    highest = int(np.argmax(ceilings))
    while pending.any():
        current = int(level[pending].min())
        now = np.flatnonzero(pending & (level == current))
        rung, ceiling, can_rise = integrator.ladder[current], ceilings[current], current < highest
        enough = integrator.tolerances[current] if current < top else np.inf
        loose = max(enough, integrator.tolerance, _LOOSE_ERROR)
        enough = loose if integrator.structure.order == 2 and not can_rise else enough
        controls = Controls(100 + 10 * parameters.count, ceiling, enough, -1.0 if can_rise else loose)
        found = integrator.run(current, controls, _select(matrix, now), codes[now], theta[now], curvature[now])
        evaluations[now] += found.evaluations
        fitted, decrement, escape = _judge(integrator, found._replace(evaluations=evaluations[now]), current)
        result = result or Fitted._make(np.zeros((total, *each.shape[1:]), each.dtype) for each in fitted)
        for whole, part in zip(result, fitted, strict=True):
            whole[now] = part

        held_back = (found.sd_range[:, 1] > ceiling) & can_rise
        finer = found.error > controls.enough_for(found.sd_range[:, 1])
        unsettled, is_saddle = ~finer & np.isfinite(decrement), escape.any(axis=1)
        again = unsettled & ((decrement > _SETTLED) | is_saddle) & (resumed[now] < _RESUMPTIONS)
        stuck = unsettled & ((decrement >= _CONVERGED) | is_saddle) & (resumed[now] == _RESUMPTIONS)
        wider = max(rung.spacing / (3 if integrator.structure.axes == 1 else 1.5), integrator.ladder[highest].spacing)
        wanted = np.where(
            held_back, rules.first_as_fine(integrator.ladder, wider), _level_for(integrator, current, found.error)
        )
        level[now] = np.where(finer, np.maximum(current + 1, wanted), current)
        theta[now] = found.theta + escape * (again | stuck)[:, None]
        is_known = (again | finer & ~held_back) & ~is_saddle & np.isfinite(decrement) & found.information.any((1, 2))
        curvature[now] = np.where(is_known[:, None, None], fitted.inverse, 0.0)
        for own in now[stuck]:
            dataset = matrix[own % len(matrix)], codes[own], theta[own], result.inverse[own]
            theta[own] = integrator.second_try(current, controls, *dataset)
        resumed[now] = np.where(finer, np.minimum(resumed[now], _RESUMPTIONS), resumed[now] + (again | stuck))
        pending[now] = finer | again | stuck
    assert result is not None
    return result


def evaluate(compiled: Integrator, columns: Columns, codes: Ints, theta: Floats) -> tuple[Floats, float]:
    """Return the subjects' log-likelihoods at θ, and the integration error of their sum."""
    matrix = compiled.parameters.matrix(columns)
    integrator = _faster(compiled, matrix, 1)
    is_exact, top = integrator.structure.dimensions <= 2, len(integrator.ladder) - 1
    tolerances = np.minimum(
        integrator.tolerances, max(2e-7, 1e-9 * len(integrator.panel.labels)) if is_exact else np.inf
    )
    level = int(integrator.first_level(np.array([_largest_known_sd(compiled, matrix, theta)]))[0])
    # A curvature that is not zero spares the stage that would estimate one.
    arguments = (Controls(1, np.inf, -1.0, -1.0), matrix, codes[None], theta[None], np.eye(len(theta))[None])
    while True:
        found = integrator.run(level, *arguments)
        if found.error[0] <= tolerances[level] or level == top:
            return found.subject_logliks[0], float(found.error[0])
        level += 1


def _largest_known_sd(integrator: Integrator, matrix: Floats, theta: Floats) -> float:
    """The largest σ, or for a Cholesky model twice that of an innovation."""
    parts = integrator.structure.split(integrator.predictors(matrix, theta)[0, :-1])
    if "log_innovation_variance" in parts:
        return float(2 * np.exp(parts["log_innovation_variance"].max() / 2))
    return float(np.exp(np.max(parts.get("log_sd", 0.0))) * np.abs(parts.get("factor", 1.0)).max()) + 1e-3


def _select(matrix: Floats, datasets: Ints) -> Floats:
    return matrix if len(matrix) == 1 else matrix[datasets]


def _level_for(integrator: Integrator | HostIntegrator, level: int, error: Floats) -> Ints:
    """A subject's error falls like exp(−c / spacing), which says what level first meets its tolerance."""
    subjects, spacings = max(len(integrator.panel.labels), 100), np.array([rung.spacing for rung in integrator.ladder])
    expected = subjects * (np.clip(error, 1e-300, 0.1)[:, None] / subjects) ** (spacings[level] / spacings)
    return np.argmax(expected <= np.append(integrator.tolerances[:-1], np.inf), axis=1)


def _judge(integrator: Integrator | HostIntegrator, found: Estimate, level: int) -> tuple[Fitted, Floats, Floats]:
    """Return the fits, the gain that Newton's method still expects, and a step away from any saddle point."""
    parameters, ceiling = integrator.parameters, rules.largest_sd(integrator.structure, integrator.ladder[level])
    finite = np.isfinite(found.information).all(axis=(1, 2)) & np.isfinite(found.error)
    information = np.where(finite[:, None, None], (found.information + found.information.mT) / 2, 0.0)
    local = newton(information, found.score, _FLAT)
    values, vectors = local.curvatures, local.axes
    inverse = (vectors / np.maximum(np.abs(values), _LEAST_INFORMATION)[:, None]) @ vectors.mT
    decrement = np.where(finite, _quadratic(inverse, found.score) / 2, np.inf)
    is_saddle = values[:, 0] < -_FLAT

    # Separation leaves the marginal parameters without information, whatever the dependence does.
    marginal = slice(parameters.marginal_count)
    identified = np.linalg.eigvalsh(information[:, marginal, marginal])[:, 0] > _FLAT
    converged = (decrement < _CONVERGED) & ~is_saddle & identified
    # The information is at hand, so a last Newton step is free.
    polish = converged & (found.sd_range[:, 1] <= ceiling)
    theta = found.theta + np.where(polish[:, None], local.step, 0.0)
    loglik = found.subject_logliks.sum(axis=1) + np.where(polish, local.gain, 0.0)

    is_flat = values[:, 0] < _FLAT
    edges = {
        Boundary.INFINITE_SD: found.sd_range[:, 1] > ceiling,
        Boundary.ZERO_SD: is_flat & (found.sd_range[:, 0] < 0.05),
    }
    if "rho" in parameters.spans:
        edges[Boundary.CORRELATION] = np.abs(np.sin(theta[:, parameters.spans["rho"].start])) > 1 - _NEAR_END
    if "factor" in parameters.spans:
        smallest = np.linalg.svd(np.nan_to_num(parameters.factor(theta)), compute_uv=False)[:, -1]
        edges[Boundary.SINGULAR_COVARIANCE] = smallest**2 < 10 * _NEAR_END
    boundary = np.select([*edges.values(), is_flat], [*edges, Boundary.FLAT], Boundary.NONE) * (finite & identified)
    fitted = Fitted(
        theta=theta,
        loglik=np.where(finite, loglik, np.nan),
        inverse=inverse,
        sandwich=inverse @ (found.subject_scores.mT @ found.subject_scores) @ inverse,
        flat=local.flat,
        error=found.error,
        shift=np.sqrt(np.abs(_quadratic(local.inverse, found.score_error))),
        sd_range=found.sd_range,
        converged=converged,
        boundary=boundary,
        loosest=np.abs(vectors[:, :, 0]).argmax(axis=1),
        rule=np.full(len(theta), integrator.describe(level), object),
        evaluations=found.evaluations,
        scores=found.subject_scores,
    )
    return fitted, decrement, 0.3 * vectors[:, :, 0] * is_saddle[:, None]


def _quadratic(matrix: Floats, vector: Floats) -> Floats:
    return np.einsum("di,dij,dj->d", vector, matrix, vector)
