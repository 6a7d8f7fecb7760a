"""Covariances that need neither a constant variance nor, within a cluster, independent rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mediation.equations.records import Sample
from jaxmix.mediation.equations.regressions import Regression
from jaxmix.mediation.equations.system import Equation, System

_FITTED_EXACTLY = 1e-9


def influence(system: System, equation: Equation, fit: Regression, sample: Sample) -> Array:
    """What each row adds to the coefficients, (coefficients, rows): (X'WX)⁻¹ x times its score.

    HC3 divides by one less the row's leverage. A row that has a coefficient to itself adds nothing to the others.
    """
    x = sample.columns[np.array(equation.predictors)]
    (score, weight), pull = fit.rows(), fit.unscaled_vcov @ x
    if system.errors == "hc3":
        rest = 1 - weight * jnp.sum(x * pull, axis=0)
        score = jnp.where(rest > _FITTED_EXACTLY, score / rest, 0.0)
    return (score[:, None] * pull).reshape(len(fit.coef), -1)


def sandwich(system: System, influences: Array, sample: Sample) -> Array:
    """Σ uu' over the rows' influences u, or G / (G − 1) times that over their sums in each of G clusters."""
    if system.errors != "cluster":
        return influences @ influences.T
    sums = jax.ops.segment_sum(jnp.vstack([sample.weights, influences]).T, sample.cluster, len(sample.cluster))
    count = jnp.sum(sums[:, 0] > 0)
    return sums[:, 1:].T @ sums[:, 1:] * count / (count - 1)
