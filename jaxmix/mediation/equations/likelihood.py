"""The joint log-likelihood of the mediators and the outcome, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mediation.equations.system import System, runs
from jaxmix.numerics import lanes
from jaxmix.numerics.linalg import inverse_and_logdet, matmul, transpose
from jaxmix.numerics.precision import pure

# The normal distribution function underflows beyond this.
_FARTHEST_PROBIT = 37.0
_LARGEST_FUSED = 1024


class Parameters(NamedTuple):
    """A model's parameters, or draws of them along leading axes.

    `coef` follows `System.column_of`. `sigma` has a residual standard deviation for each response, 1 for a binary
    one. `correlation` is a factor C of the correlation matrix CC' of the first equation's residuals, and `random`
    a factor L of the covariance LL' of the group effects, of shape (0, 0) in a single-level model.
    """

    coef: Any
    sigma: Any
    correlation: Any
    random: Any


class Sample(NamedTuple):
    """What the likelihood needs of the data. With V the matrix of all columns, `gram` is V'V.

    Only a binary response needs the `columns`, of shape (columns, rows), and the `weights` of the rows. Only a
    multilevel model needs `by_group`, each group's Z'V for the columns Z of `System.random`, of shape
    (5, columns, groups). Rows of zero weight and groups of zeros are padding.
    """

    gram: Any
    columns: Any = None
    weights: Any = None
    by_group: Any = None


@pure
def loglik(system: System, parameters: Parameters, sample: Sample) -> Array:
    """Return log p(mediators, outcome | exposure, moderator, covariates), with any group effects integrated out.

    A Gaussian equation with residuals E and their covariance Σ gives −(n log det 2πΣ + tr Σ⁻¹E'E) / 2, whose cost
    does not depend on n. A binary one gives the sum of log F(±η).
    """
    coef = coefficient_matrix(system, parameters.coef)
    residual = np.eye(system.width)[list(system.responses)] - coef
    scaled = residual / parameters.sigma[:, None]
    projected = times(sample.gram, scaled)
    n, total = sample.gram[0, 0], jnp.zeros(())
    for equation, own in system.spans():
        if equation.binary:
            signed = (2 * sample.columns[equation.responses[0]] - 1) * (coef[own.start] @ sample.columns)
            total += jnp.sum(sample.weights * log_cdf(equation.family, signed))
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


def coefficient_matrix(system: System, coef: Array) -> Array:
    """Spread the coefficients over a matrix of shape (responses, columns)."""
    return jnp.concatenate([coef, jnp.zeros(1)])[system.position]


def times(matrix: Any, vectors: Array) -> Array:
    """Multiply the vectors along the last axis. XLA fuses a small sum, but under `vmap` would store a large one."""
    return jnp.sum(vectors[..., None, :] * matrix, axis=-1) if matrix.size <= _LARGEST_FUSED else vectors @ matrix.T


def log_cdf(family: str, eta: Array) -> Array:
    """Return log F(η) for the logistic or the normal distribution function."""
    if family == "logit":
        return jax.nn.log_sigmoid(eta)
    return jnp.log(0.5 * jax.lax.erfc(-jnp.maximum(eta, -_FARTHEST_PROBIT) / np.sqrt(2)))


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
