"""Gaussian likelihoods from cross-products pooled by pattern: of the missing values, or of the groups' sizes.

The patterns are the last axis of every array here.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxmix.mediation.equations.records import Parameters, Sample, auxiliary_of, residual_matrix
from jaxmix.mediation.equations.system import System
from jaxmix.numerics import lanes
from jaxmix.numerics.arrays import AnyArray
from jaxmix.numerics.linalg import inverse_and_logdet, matmul

_LOG_2PI = np.log(2 * np.pi)


def missing_in(system: System, sample: Sample) -> AnyArray:
    """1 where a pattern lacks a variable of `System.incomplete`: (incomplete, patterns)."""
    return sample.patterns[np.array(system.incomplete), np.arange(len(system.incomplete))]


def observed_loglik(system: System, parameters: Parameters, sample: Sample) -> Array:
    """A complete row v has the log density −(d + v'Qv) / 2, and an incomplete one is v = v₀ + Jz for its missing z.

    Integrating over z, with A = J'QJ, leaves −(d + log det(A / 2π) + v₀'(Q − QJA⁻¹J'Q)v₀) / 2.
    """
    form, logdet = _quadratic_form(system, parameters)
    reach, swept = _given_observed(system, form, sample)
    explained = lanes.matmul(reach, lanes.matmul(swept.inverse, lanes.transpose(reach)))
    constant = logdet + swept.logdet - _LOG_2PI * jnp.sum(missing_in(system, sample), axis=0)
    return -0.5 * (jnp.sum(sample.pooled[0, 0] * constant) + jnp.sum((form[..., None] - explained) * sample.pooled))


def expected_gram(system: System, parameters: Parameters, sample: Sample) -> Array:
    """E V'V given what is observed. A row's missing values are N(−A⁻¹J'Qv₀, A⁻¹)."""
    reach, swept = _given_observed(system, _quadratic_form(system, parameters)[0], sample)
    spread = lanes.matmul(sample.patterns, swept.inverse)
    fill = lanes.identity(system.width) - lanes.matmul(spread, lanes.transpose(reach))
    means = lanes.matmul(fill, lanes.matmul(sample.pooled, lanes.transpose(fill)))
    return jnp.sum(means + sample.pooled[0, 0] * lanes.matmul(spread, lanes.transpose(sample.patterns)), axis=-1)


def loglik_of_means(system: System, parameters: Parameters, sample: Sample) -> Array:
    """The mean of a group of n rows is its latent mean plus an error of covariance W / n, for W within groups.

    So its residuals Rv̄ have the covariance Σ + RWR' / n. Passing from the rows to their mean and their contrasts
    takes (log n) / 2 from each response that varies within groups.
    """
    inner, own = auxiliary_of(system, parameters)
    varying = np.array(inner.responses)
    within = inverse_and_logdet(_quadratic_form(inner, own)[0][varying[:, None], varying])[0]
    residual = residual_matrix(system, parameters.coef)
    error = matmul(matmul(residual[:, varying], within), residual[:, varying].T)
    factor = parameters.sigma[:, None] * _correlation_factor(system, parameters)
    swept = lanes.sweep(matmul(factor, factor.T)[..., None] + error[..., None] / sample.patterns, len(residual))
    cross = lanes.matmul(residual[..., None], lanes.matmul(sample.pooled, residual.T[..., None]))
    constant = len(residual) * _LOG_2PI + swept.logdet + len(varying) * jnp.log(sample.patterns)
    return -0.5 * (jnp.sum(sample.pooled[0, 0] * constant) + jnp.sum(swept.inverse * cross))


def _correlation_factor(system: System, parameters: Parameters) -> Array:
    return block_diag(parameters.correlation, jnp.eye(len(system.responses) - system.correlated))


def _quadratic_form(system: System, parameters: Parameters) -> tuple[Array, Array]:
    """Q = R'Σ⁻¹R and d = log det 2πΣ, over the equations and the auxiliary ones."""
    scaled = residual_matrix(system, parameters.coef) / parameters.sigma[:, None]
    weighted, logdet = scaled, jnp.sum(_LOG_2PI + 2 * jnp.log(parameters.sigma))
    if system.correlated > 1:
        factor = _correlation_factor(system, parameters)
        inverse, extra = inverse_and_logdet(matmul(factor, factor.T))
        weighted, logdet = matmul(inverse, scaled), logdet + extra
    form, further = _quadratic_form(*auxiliary_of(system, parameters)) if system.auxiliary else (0.0, 0.0)
    return matmul(scaled.T, weighted) + form, logdet + further


def _given_observed(system: System, form: Array, sample: Sample) -> tuple[Array, lanes.Swept]:
    """QJ, and the elimination of A, which has a row of the identity for each variable that is not missing."""
    count = len(system.incomplete)
    reach = lanes.matmul(form[..., None], sample.patterns)
    present = lanes.identity(count) * (1 - missing_in(system, sample))
    return reach, lanes.sweep(lanes.matmul(lanes.transpose(sample.patterns), reach) + present, count)
