"""The joint log-likelihood of the mediators and the outcome, as a pure function."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.distributions.record import Family
from jaxmix.mediation.equations import latent, patterns
from jaxmix.mediation.equations.records import Parameters, Sample, auxiliary_of, coefficient_matrix, residual_matrix
from jaxmix.mediation.equations.system import System, runs
from jaxmix.numerics import lanes
from jaxmix.numerics.linalg import inverse_and_logdet, matmul, transpose
from jaxmix.numerics.precision import pure

_LARGEST_FUSED = 1024


@pure
def loglik(system: System, parameters: Parameters, sample: Sample) -> Array:
    """Return log p(mediators, outcome | predictors), with group effects and missing values integrated out.

    A Gaussian equation with residuals E and their covariance Σ gives −(n log det 2πΣ + tr Σ⁻¹E'E) / 2, whose cost
    does not depend on n. A discrete one gives the sum of its rows' log densities.
    """
    if system.latent and system.incomplete:
        return latent.loglik_with_gaps(system, parameters, sample)
    if system.latent:
        within = loglik(*auxiliary_of(system, parameters), Sample(sample.within))
        return within + latent.loglik_of_means(system, parameters, sample)
    if system.incomplete:
        return patterns.observed_loglik(system, parameters, sample)
    scaled = residual_matrix(system, parameters.coef) / parameters.sigma[:, None]
    projected = times(sample.gram, scaled)
    n, total = sample.gram[0, 0], jnp.zeros(())
    for equation, own in system.spans():
        if equation.discrete:
            eta = coefficient_matrix(system, parameters.coef)[own.start] @ sample.columns
            y, alpha = sample.columns[equation.responses[0]], parameters.sigma[own.start] ** 2
            total += jnp.sum(sample.weights * log_density(equation.distribution, y, eta, alpha))
            continue
        cross = jnp.sum(projected[own, None, :] * scaled[own], axis=-1)
        logdet = jnp.sum(np.log(2 * np.pi) + 2 * jnp.log(parameters.sigma[own]))
        if len(equation.responses) > 1:
            inverse, extra = inverse_and_logdet(matmul(parameters.correlation, transpose(parameters.correlation)))
            cross, logdet = inverse * cross, logdet + extra
        total -= 0.5 * (n * logdet + jnp.sum(cross))
    if system.random:
        total += _gain_from_groups(system, parameters, scaled, sample.by_group)
    return total


def log_density(family: Family, y: Array, eta: Array, alpha: Array) -> Array:
    """Of each row's count, or of its one trial."""
    one = jnp.ones(())
    others, term = family.split(y, one, **family.others(alpha))
    density = family.log_density(y, one, mean=eta, **others) + term
    return density if family.bounded else density + family.constant(y, one)


def times(matrix: Any, vectors: Array) -> Array:
    """Multiply the vectors along the last axis. XLA fuses a small sum, but under `vmap` would store a large one."""
    return jnp.sum(vectors[..., None, :] * matrix, axis=-1) if matrix.size <= _LARGEST_FUSED else vectors @ matrix.T


def _gain_from_groups(system: System, parameters: Parameters, scaled: Array, by_group: Array) -> Array:
    """Σ (g'A⁻¹g − log det A) / 2 over groups, with A = I + L'Z'R⁻¹ZL and g = L'Z'R⁻¹e.

    e stacks both equations' residuals about the fixed part, and R is their diagonal covariance.
    """
    gain = jnp.zeros(())
    for block in runs(system.blocks):
        terms = list(system.random[block])
        response, size = system.response_of[terms], len(terms)
        factor = (parameters.random[block, block] / parameters.sigma[response, None])[..., None]
        zz = by_group[block][:, system.column_of[terms]] * (response[:, None] == response)[..., None]
        ze = jnp.sum(by_group[block] * scaled[response, :, None], axis=1, keepdims=True)
        if size == 1:
            precision = 1 + factor**2 * zz
            gain += 0.5 * jnp.sum((factor * ze) ** 2 / precision - jnp.log(precision))
            continue
        precision = lanes.matmul(lanes.transpose(factor), lanes.matmul(zz, factor)) + np.eye(size)[..., None]
        g = lanes.matmul(lanes.transpose(factor), ze)
        # Elimination gives −g'A⁻¹g with far less rounding than the inverse would, where σ is small.
        swept = lanes.sweep(lanes.extended(precision, jnp.concatenate([g[:, 0], jnp.zeros_like(g[0])])), size)
        gain -= 0.5 * jnp.sum(swept.schur[0, 0] + swept.logdet)
    return gain
