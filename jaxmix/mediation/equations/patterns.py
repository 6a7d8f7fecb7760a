"""Gaussian likelihoods from cross-products pooled by the pattern of the missing values.

The patterns are the last axis of every array here.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxmix.mediation.equations.records import Parameters, Sample, auxiliary_of, coefficient_matrix, residual_matrix
from jaxmix.mediation.equations.system import System
from jaxmix.numerics import lanes
from jaxmix.numerics.arrays import AnyArray
from jaxmix.numerics.linalg import inverse_and_logdet, matmul

LOG_2PI = np.log(2 * np.pi)


def missing_in(system: System, sample: Sample) -> AnyArray:
    """1 where a pattern lacks a variable of `System.incomplete`: (incomplete, patterns)."""
    return sample.patterns[np.array(system.incomplete), np.arange(len(system.incomplete))]


def observed_loglik(system: System, parameters: Parameters, sample: Sample) -> Array:
    return pooled_loglik(*marginal_forms(system, parameters, sample), sample)


def pooled_loglik(forms: Array, constants: Array, sample: Sample) -> Array:
    return -0.5 * (jnp.sum(sample.pooled[0, 0] * constants) + jnp.sum(forms * sample.pooled))


def marginal_forms(system: System, parameters: Parameters, sample: Sample) -> tuple[Array, Array]:
    """The matrix F and the number c of each pattern, whose rows have the log density −(c + v₀'Fv₀) / 2.

    A complete row v has −(d + v'Qv) / 2, and an incomplete one is v = v₀ + Jz for its missing z. Integrating over z,
    with A = J'QJ, leaves F = Q − QJA⁻¹J'Q and c = d + log det(A / 2π).
    """
    form, logdet = quadratic_form(system, _about_zero(system, parameters, sample))
    reach, swept = _given_observed(system, form, sample)
    explained = lanes.matmul(reach, lanes.matmul(swept.inverse, lanes.transpose(reach)))
    return form[..., None] - explained, logdet + swept.logdet - LOG_2PI * jnp.sum(missing_in(system, sample), axis=0)


def expected_gram(system: System, parameters: Parameters, sample: Sample) -> Array:
    """E V'V given what is observed. A row's missing values are N(−A⁻¹J'Qv₀, A⁻¹)."""
    form, _ = quadratic_form(system, _about_zero(system, parameters, sample))
    reach, swept = _given_observed(system, form, sample)
    spread = lanes.matmul(sample.patterns, swept.inverse)
    fill = lanes.identity(system.width) - lanes.matmul(spread, lanes.transpose(reach))
    means = lanes.matmul(fill, lanes.matmul(sample.pooled, lanes.transpose(fill)))
    return jnp.sum(means + sample.pooled[0, 0] * lanes.matmul(spread, lanes.transpose(sample.patterns)), axis=-1)


def residual_correlation(system: System, parameters: Parameters) -> Array:
    """A factor of the correlation matrix of all the responses' residuals."""
    return block_diag(parameters.correlation, jnp.eye(len(system.responses) - system.correlated))


def quadratic_form(system: System, parameters: Parameters) -> tuple[Array, Array]:
    """Q = R'Σ⁻¹R and d = log det 2πΣ, over the equations and the auxiliary ones."""
    scaled = residual_matrix(system, parameters.coef) / parameters.sigma[:, None]
    weighted, logdet = scaled, jnp.sum(LOG_2PI + 2 * jnp.log(parameters.sigma))
    if system.correlated > 1:
        factor = residual_correlation(system, parameters)
        inverse, extra = inverse_and_logdet(matmul(factor, factor.T))
        weighted, logdet = matmul(inverse, scaled), logdet + extra
    form, further = quadratic_form(*auxiliary_of(system, parameters)) if system.auxiliary else (0.0, 0.0)
    return matmul(scaled.T, weighted) + form, logdet + further


def _about_zero(system: System, parameters: Parameters, sample: Sample) -> Parameters:
    """The ordinary intercepts of a two-condition model with gaps.

    Its effects hold at the means μ of the averages, which gaps make unknown. So the parameters have μ in place of the
    auxiliary intercepts, and the main intercepts at μ. Every method then allows for the error of μ.
    """
    if not system.halves:
        return parameters
    inner, own = auxiliary_of(system, parameters)
    averages, intercepts = np.array(inner.responses), inner.position[:, 0]
    coef, mu = coefficient_matrix(system, parameters.coef), own.coef[intercepts]
    means = jnp.asarray(sample.means).at[averages].set(0.0)
    for _, span in system.spans():
        means = means.at[np.array(system.responses[span])].set(coef[span] @ means)
    slopes = coefficient_matrix(inner, own.coef)[:, 1:]
    return parameters._replace(
        coef=parameters.coef.at[system.position[:, 0]].add(-coef[:, averages] @ mu),
        auxiliary=parameters.auxiliary.at[intercepts].add(-slopes @ means.at[averages].set(mu)[1:]),
    )


def _given_observed(system: System, form: Array, sample: Sample) -> tuple[Array, lanes.Swept]:
    """QJ, and the elimination of A, which has a row of the identity for each variable that is not missing."""
    count = len(system.incomplete)
    reach = lanes.matmul(form[..., None], sample.patterns)
    present = lanes.identity(count) * (1 - missing_in(system, sample))
    return reach, lanes.sweep(lanes.matmul(lanes.transpose(sample.patterns), reach) + present, count)
