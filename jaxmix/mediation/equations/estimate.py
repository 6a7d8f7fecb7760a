"""Point estimates: least squares, binary regression and multilevel maximum likelihood. Failure is a status code."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike

from jaxmix.mediation.equations.likelihood import Parameters, Sample, log_cdf, loglik
from jaxmix.mediation.equations.system import Equation, System
from jaxmix.numerics import optimize
from jaxmix.numerics.arrays import namespace
from jaxmix.numerics.linalg import cholesky, inverse_and_logdet, solve, sweep
from jaxmix.numerics.precision import pure

LEAST_SHARE = 1e-10
"""A column counts as explained by others when less than this share of its variance is left."""

_RIDGE = 1e-12
_DECREMENT = 1e-9
_MOST_NEWTON_STEPS = 60
_RUNAWAY_STEP = 1e-2
_REACH = 2.0
_SINGULAR = 1e-3


class Status(IntEnum):
    """How an estimation ended. Of several failures the one with the largest code is kept."""

    CONVERGED = 0
    NOT_CONVERGED = 1
    SEPARATED = 2
    COLLINEAR = 3


class Estimate(NamedTuple):
    """The parameters, the covariance of their `coef`, the maximum of the log-likelihood and a `Status`."""

    parameters: Parameters
    vcov: Any
    loglik: Any
    status: Any


class _Regression(NamedTuple):
    coef: Array
    residual_cov: Array
    unscaled_vcov: Array
    loglik: Array
    status: Array


@pure
def estimate(
    system: System, sample: Sample, resampled_from: Array | None = None, stuck_at: Parameters | None = None
) -> Estimate:
    """Fit each equation to standardized columns. Residual variances divide by n − p, as in least squares.

    For a resample, `resampled_from` gives the whole sample's coefficients. They are the starting point, and the
    covariates' own coefficients then need not be identified: a resample may well lack a rare level.
    Where a multilevel search got `stuck_at` some point, Optax's L-BFGS goes on from there.
    """
    fits = []
    for equation, own in system.spans():
        lenient = np.isin(equation.predictors, system.covariates) & (resampled_from is not None)
        checked = ~lenient
        checked[0] = not lenient.any()
        ridge = np.diag(_RIDGE * lenient) * sample.gram[0, 0]
        fit = _least_squares(equation, sample.gram, ridge, checked)
        if equation.binary:
            position = system.position[own.start, list(equation.predictors)]
            start = jnp.zeros(len(position)) if resampled_from is None else resampled_from[position]
            binary = _binary_regression(equation, sample, start, ridge, checked)
            fit = binary._replace(status=jnp.where(jnp.isnan(fit.coef[0]), Status.COLLINEAR.value, binary.status))
        fits.append(fit)
    sigmas = [jnp.sqrt(jnp.diagonal(fit.residual_cov)) for fit in fits]
    correlation = cholesky(fits[0].residual_cov / jnp.outer(sigmas[0], sigmas[0]))
    coef = jnp.concatenate([fit.coef for fit in fits])
    result = Estimate(
        Parameters(coef, jnp.concatenate(sigmas), correlation, jnp.zeros((0, 0))),
        block_diag(*(jnp.kron(fit.residual_cov, fit.unscaled_vcov) for fit in fits)),
        sum(fit.loglik for fit in fits),
        jnp.max(jnp.stack([fit.status for fit in fits])),
    )
    return _maximize_multilevel(system, sample, result, stuck_at) if system.random else result


def is_singular(parameters: Parameters) -> bool:
    """Whether the covariance of the group effects, in standardized variables, is on its boundary."""
    random = parameters.random
    return bool(random.size and np.linalg.svd(random)[1][-1] < _SINGULAR * parameters.sigma.min())


def covariance_roots(system: System, fitted: Estimate) -> list[tuple[Array, Array]]:
    """For each equation of a single-level model, the R and U that give its coefficients' covariance RR' ⊗ UU'."""
    roots, (_, sigma, correlation, _) = [], fitted.parameters
    factor = np.linalg.cholesky if namespace(fitted.vcov) is np else cholesky
    for equation, own in system.spans():
        first = system.position[own.start, 0] + np.array([0, len(equation.predictors)])
        unscaled = factor(fitted.vcov[slice(*first), slice(*first)]) / sigma[own.start]
        roots.append((sigma[own, None] * (1.0 if own.start else correlation), unscaled))
    return roots


def _least_squares(equation: Equation, gram: Array, ridge: Array, checked: ArrayLike) -> _Regression:
    """B = (X'X)⁻¹X'Y by sweeping. The coefficients are NaN where a checked predictor is collinear."""
    n, p, count = gram[0, 0], len(equation.predictors), len(equation.responses)
    columns = np.array([*equation.predictors, *equation.responses])
    swept, _ = sweep(gram[columns[:, None], columns] + jnp.pad(ridge, (0, count)), p)
    inverse, cross = -swept[:p, :p], swept[p:, p:]
    precision, logdet = inverse_and_logdet(cross / n)
    inflation = n * jnp.diagonal(inverse)
    identified = jnp.all(jnp.where(checked, (inflation > 0) & (inflation < 1 / LEAST_SHARE), True))
    good = identified & jnp.all(jnp.diagonal(precision) < 1 / LEAST_SHARE) & (n >= p + count)
    return _Regression(
        jnp.where(identified, swept[p:, :p].reshape(-1), jnp.nan),
        cross / (n - p),
        inverse,
        -0.5 * n * (logdet + count * (1 + np.log(2 * np.pi))),
        jnp.where(good, Status.CONVERGED.value, Status.COLLINEAR.value),
    )


def _hazard(family: str, eta: Array) -> Array:
    """λ(η) = f(η) / F(η)."""
    if family == "logit":
        return jax.nn.sigmoid(-eta)
    return jnp.exp(-0.5 * eta**2 - log_cdf(family, eta)) / np.sqrt(2 * np.pi)


def _binary_regression(
    equation: Equation, sample: Sample, start: Array, ridge: Array, checked: ArrayLike
) -> _Regression:
    """Newton's method. The covariance is the inverse of the expected information Σ λ(η) λ(−η) x x'."""
    family = equation.family
    signed = sample.columns[np.array(equation.predictors)] * (2 * sample.columns[equation.responses[0]] - 1)

    def information(curvature: Array) -> Array:
        return (signed * (sample.weights * curvature)) @ signed.T + ridge

    def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        coef, _, _, count = state
        eta = coef @ signed
        hazard = _hazard(family, eta)
        score = signed @ (sample.weights * hazard)
        step = solve(information(hazard * (1 - hazard if family == "logit" else hazard + eta)), score)
        return coef + step, step, jnp.sum(score * step), count + 1

    coef, step, decrement, _ = jax.lax.while_loop(
        lambda state: (state[2] > _DECREMENT) & (state[3] < _MOST_NEWTON_STEPS),
        advance,
        (start, start, jnp.full((), jnp.inf), jnp.zeros((), int)),
    )
    # Under separation the gain dies away while the steps do not.
    runaway = jnp.any(checked & ~(jnp.abs(step) < _RUNAWAY_STEP))
    status = jnp.where(decrement <= _DECREMENT, Status.CONVERGED.value, Status.NOT_CONVERGED.value)
    eta = coef @ signed
    return _Regression(
        coef,
        jnp.ones((1, 1)),
        inverse_and_logdet(information(_hazard(family, eta) * _hazard(family, -eta)))[0],
        jnp.sum(sample.weights * log_cdf(family, eta)),
        jnp.where(runaway, Status.SEPARATED.value, status),
    )


def _maximize_multilevel(system: System, sample: Sample, pooled: Estimate, stuck_at: Parameters | None) -> Estimate:
    """Maximize over a free triangular factor, in which a singular covariance is an ordinary point.

    The covariance of the coefficients is BFGS's rough one, which serves only to scale the sampler.
    """
    size, q = len(system.column_of), len(system.random)
    block = np.repeat(np.arange(len(system.blocks)), system.blocks)
    rows, columns = np.nonzero(np.tril(block[:, None] == block))

    def unpack(x: Array) -> Parameters:
        random = jnp.zeros((q, q)).at[rows, columns].set(x[size + 2 :])
        return Parameters(x[:size], jnp.exp(x[size : size + 2]), jnp.ones((1, 1)), random)

    sigma = pooled.parameters.sigma
    spread = 0.3 * sigma[system.response_of[list(system.random)]][rows]
    groups = jnp.sum(sample.by_group[-1, 0] > 0)

    def objective(x: Array) -> Array:
        return -loglik(system, unpack(x), sample)

    start = jnp.concatenate([pooled.parameters.coef, jnp.log(sigma), spread * (rows == columns)])
    if stuck_at is not None:
        stuck = jnp.concatenate([stuck_at.coef, jnp.log(stuck_at.sigma), stuck_at.random[rows, columns]])
        # Its long trial steps must not reach a σ so small that the likelihood is all rounding error.
        start = optimize.minimize_lbfgs(lambda z: objective(stuck + _REACH * jnp.tanh(z)), jnp.zeros_like(stuck))
        start = stuck + _REACH * jnp.tanh(start)
    best = optimize.minimize(
        objective,
        start,
        block_diag(pooled.vcov, jnp.eye(2) / (2 * sample.gram[0, 0]), jnp.diag(spread**2 / groups)),
        tolerance=1e-8,
        max_evaluations=2000,
        max_step=0.5,
    )
    reached = (best.status == optimize.Status.CONVERGED.value) | (best.decrement < 1e-4)
    status = jnp.where(reached, Status.CONVERGED.value, Status.NOT_CONVERGED.value)
    return Estimate(unpack(best.x), best.inverse_hessian[:size, :size], -best.value, jnp.maximum(status, pooled.status))
