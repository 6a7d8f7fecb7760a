"""Maximum likelihood where no formula gives it: with missing values, latent means or random slopes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxmix.mediation.equations.coordinates import layout, starting_point, unpack
from jaxmix.mediation.equations.likelihood import loglik
from jaxmix.mediation.equations.patterns import expected_gram, missing_in
from jaxmix.mediation.equations.records import Approximation, Estimate, Parameters, Sample, Status
from jaxmix.mediation.equations.regressions import LEAST_SHARE
from jaxmix.mediation.equations.sandwich import sandwich
from jaxmix.mediation.equations.system import System
from jaxmix.numerics import optimize
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.batching import map_lanes
from jaxmix.numerics.linalg import inverse_and_logdet

LEAST_TOGETHER = 3
"""The rows in which a response and each of its predictors must be seen together."""

_REACH = 2.0
_MOST_EVALUATIONS = 2000
_MOST_IN_A_RESAMPLE = 300
_STALLED_NEAR = 1e-4
_MOST_INFLATION = 1e6
_FLAT = 1e-6
_VALUES_AT_ONCE = 1 << 22


def maximize_pooled(system: System, sample: Sample, guess: Estimate, whole: Estimate | None) -> Estimate:
    """Search from the least-squares `guess` or, for a resample, from the estimates of the `whole` sample.

    A σ between groups is a coordinate as it stands, sign and all, so that zero is an ordinary point. The covariance is
    the inverse of the observed information.
    """
    places = layout(system)

    def parameters_of(x: Array) -> Parameters:
        logged = x.at[places.log_sigma].set(jnp.log(jnp.abs(x[places.log_sigma]))) if system.latent else x
        return unpack(system, logged)[0]

    def objective(x: Array, sample: Sample = sample) -> Array:
        return -loglik(system, parameters_of(x), sample)

    start = _first_guess(system, sample, guess)
    x, inverse = start if whole is None or whole.end is None else whole.end
    if system.latent:
        sigma = guess.parameters.sigma
        x = x.at[places.log_sigma].set(sigma if whole is None else jnp.maximum(whole.parameters.sigma, 0.3 * sigma))
    most = _MOST_EVALUATIONS if whole is None else _MOST_IN_A_RESAMPLE
    best = optimize.minimize(
        objective, x, inverse, tolerance=1e-11 if whole is None else 1e-8, max_evaluations=most, max_step=0.5
    )
    inverse, determined = best.inverse_hessian, jnp.all(seen_together(system, sample) >= LEAST_TOGETHER)
    if whole is None:
        lanes = max(1, min(places.size, _VALUES_AT_ONCE // sample.pooled.size))
        hessian = map_lanes(lambda e: jax.jvp(jax.grad(objective), (best.x,), (e,))[1], jnp.eye(places.size), lanes)
        # A correlation on its boundary leaves its coordinate flat, and the coefficients as well determined as before.
        flat = np.diag(_FLAT * (np.arange(places.size) >= places.coef.stop))
        inverse = inverse_and_logdet((hessian + hessian.T) / 2 + flat)[0]
        determined &= jnp.all(jnp.diagonal(inverse)[places.coef] < _MOST_INFLATION * jnp.diagonal(guess.vcov))
    parameters, vcov = parameters_of(best.x), inverse[places.coef, places.coef]
    single_level = not system.latent
    if single_level:
        determined &= jnp.min(parameters.sigma) ** 2 > LEAST_SHARE
    if whole is None and system.errors != "model":
        rows, lanes = jnp.arange(len(sample.weights)), max(1, _VALUES_AT_ONCE // (8 * sample.gram.size))
        scores = map_lanes(lambda row: jax.grad(objective)(best.x, sample.row(row)), rows, lanes)
        vcov = sandwich(system, inverse[places.coef] @ scores.T, sample)
    status = jnp.maximum(jnp.where(determined, _status(best), Status.UNDETERMINED.value), guess.status)
    gram = expected_gram(system, parameters, sample) if single_level else None
    return Estimate(parameters, vcov, -best.value, status, start, Approximation(best.x, inverse), gram)


def seen_together(system: System, sample: Sample) -> AnyArray:
    """The rows that have both a response and a variable of its equation: (responses, variables), infinite if none."""
    xp = namespace(sample.gram)
    if not system.incomplete:
        return xp.full((1, 1), np.inf)
    seen = 1 - np.eye(system.variables)[:, list(system.incomplete)] @ missing_in(system, sample)
    counts = (seen[np.array(system.responses)] * sample.pooled[0, 0]) @ seen.T
    needed = system.position[:, : system.variables] < len(system.column_of)
    needed[: system.correlated, list(system.equations[0].responses)] = True
    return xp.where(needed, counts, np.inf)


def _first_guess(system: System, sample: Sample, guess: Estimate) -> Approximation:
    """The auxiliary equations start with no slopes."""
    places = layout(system)
    centre, spread = starting_point(system, guess.parameters, sample.gram[0, 0])
    if inner := system.auxiliary:
        squares = jnp.diagonal(sample.within if system.latent else sample.gram)
        variance = squares[np.array(inner.responses)] / squares[0]
        errors = [
            variance[inner.response_of] / jnp.maximum(squares[inner.column_of], 1),
            0 * variance + 0.5 / squares[0],
        ]
        centre = centre.at[places.size - len(variance) :].set(jnp.log(variance) / 2)
        spread = spread.at[places.auxiliary].set(jnp.sqrt(jnp.concatenate(errors)))
    return Approximation(centre, block_diag(guess.vcov, jnp.diag(spread[places.coef.stop :] ** 2)))


def maximize_multilevel(system: System, sample: Sample, pooled: Estimate, stuck_at: Parameters | None) -> Estimate:
    """Maximize over a free triangular factor, in which a singular covariance is an ordinary point.

    The covariance of the coefficients is BFGS's rough one, which serves only to scale the sampler.
    """
    size, q = len(system.column_of), len(system.random)
    block = np.repeat(np.arange(len(system.blocks)), system.blocks)
    rows, columns = np.nonzero(np.tril(block[:, None] == block))

    def parameters_of(x: Array) -> Parameters:
        random = jnp.zeros((q, q)).at[rows, columns].set(x[size + 2 :])
        return Parameters(x[:size], jnp.exp(x[size : size + 2]), jnp.ones((1, 1)), random)

    sigma = pooled.parameters.sigma
    spread = 0.3 * sigma[system.response_of[list(system.random)]][rows]
    groups = jnp.sum(sample.by_group[-1, 0] > 0)

    def objective(x: Array) -> Array:
        return -loglik(system, parameters_of(x), sample)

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
        max_evaluations=_MOST_EVALUATIONS,
        max_step=0.5,
    )
    status = jnp.maximum(_status(best), pooled.status)
    return Estimate(parameters_of(best.x), best.inverse_hessian[:size, :size], -best.value, status)


def _status(best: optimize.Minimum) -> Array:
    reached = (best.status == optimize.Status.CONVERGED.value) | (best.decrement < _STALLED_NEAR)
    return jnp.where(reached, Status.CONVERGED.value, Status.NOT_CONVERGED.value)
