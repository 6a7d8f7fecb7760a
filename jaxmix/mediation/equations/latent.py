"""The likelihood of rows in groups whose true means are latent. The last axis of an array is patterns or groups."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mediation.equations.patterns import (
    LOG_2PI,
    marginal_forms,
    missing_in,
    pooled_loglik,
    quadratic_form,
    residual_correlation,
)
from jaxmix.mediation.equations.records import Parameters, Sample, auxiliary_of, coefficient_matrix, residual_matrix
from jaxmix.mediation.equations.system import System
from jaxmix.numerics import lanes
from jaxmix.numerics.arrays import AnyArray
from jaxmix.numerics.linalg import inverse_and_logdet, matmul


def loglik_of_means(system: System, parameters: Parameters, sample: Sample) -> Array:
    """The mean of a group of n rows is its latent mean plus an error of covariance W / n, for W within groups.

    So its residuals Rv̄ have the covariance Σ + RWR' / n. Passing from the rows to their mean and their contrasts
    takes (log n) / 2 from each response that varies within groups.
    """
    inner, own = auxiliary_of(system, parameters)
    varying = np.array(inner.responses)
    within = inverse_and_logdet(quadratic_form(inner, own)[0][varying[:, None], varying])[0]
    residual = residual_matrix(system, parameters.coef)
    error = matmul(matmul(residual[:, varying], within), residual[:, varying].T)
    factor = parameters.sigma[:, None] * residual_correlation(system, parameters)
    swept = lanes.sweep(matmul(factor, factor.T)[..., None] + error[..., None] / sample.patterns, len(residual))
    cross = lanes.matmul(residual[..., None], lanes.matmul(sample.pooled, residual.T[..., None]))
    constant = len(residual) * LOG_2PI + swept.logdet + len(varying) * jnp.log(sample.patterns)
    return -0.5 * (jnp.sum(sample.pooled[0, 0] * constant) + jnp.sum(swept.inverse * cross))


def seen_in_groups(system: System, sample: Sample) -> AnyArray:
    """Whether any row of a group has a response: (responses, groups)."""
    return (1 - missing_in(system, sample)) @ sample.by_group[0] > 0


def loglik_with_gaps(system: System, parameters: Parameters, sample: Sample) -> Array:
    """The rows' likelihood if the latent means η were zero, times what each group gains from η ~ N(m, B).

    With the `marginal_forms` F within groups, the rows bear on η through g = Σ Fv, which is N(Aη, A) for A = Σ F. So
    the gain is N(g; Am, ABA + A) / N(g; 0, A). A response of the whole group is an entry of η seen without error.
    """
    inner, own = auxiliary_of(system, parameters)
    responses, count = np.array(system.responses), len(system.responses)
    varies = np.isin(responses, inner.responses)
    forms, constants = marginal_forms(
        replace(inner, incomplete=inner.responses), own, sample._replace(patterns=sample.patterns[:, varies])
    )
    rows, seen = sample.by_group[0], seen_in_groups(system, sample)
    precision, score = forms[responses[:, None], responses] @ rows, jnp.tensordot(forms[responses], sample.by_group, 2)
    means, exact = sample.by_group.sum(axis=1) / jnp.maximum(rows.sum(axis=0), 1), seen & ~varies[:, None]
    centre, root = _between_groups(system, parameters, means)

    def deviance(covariance: Array, unused: Array, residual: Array) -> Array:
        bordered = jnp.concatenate([residual, jnp.zeros_like(residual[:1])])
        swept = lanes.sweep(lanes.extended(covariance + lanes.identity(count) * unused, bordered), count)
        return swept.logdet - swept.schur[0, 0]

    reach = precision + lanes.identity(count) * exact
    spread = lanes.matmul(reach, root[..., None])
    residual = score + exact * means[responses] - jnp.sum(reach * centre, axis=1)
    joint = deviance(lanes.matmul(spread, lanes.transpose(spread)) + precision, ~seen, residual)
    loss = joint + LOG_2PI * exact.sum(axis=0) - deviance(precision, ~seen | exact, score)
    return pooled_loglik(forms, constants, sample) - 0.5 * jnp.sum(sample.weights * loss)


def _between_groups(system: System, parameters: Parameters, means: Array) -> tuple[Array, Array]:
    """The latent means' expectation m in each group, given the `means` of its predictors, and a root of B."""
    coef, responses = coefficient_matrix(system, parameters.coef), np.array(system.responses)
    total = jnp.eye(len(responses))
    for _ in system.equations[1:]:
        total = np.eye(len(responses)) + matmul(coef[:, responses], total)
    expected = matmul(total, coef.at[:, responses].set(0.0)) @ means
    return expected, matmul(total, parameters.sigma[:, None] * residual_correlation(system, parameters))
