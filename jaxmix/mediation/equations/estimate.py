"""Point estimates of all the equations, and their covariance. Failure is a status code."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxmix.mediation.equations.maximum import maximize_multilevel, maximize_pooled
from jaxmix.mediation.equations.records import Estimate, Parameters, Sample, Status
from jaxmix.mediation.equations.regressions import least_squares, newton
from jaxmix.mediation.equations.sandwich import influence, sandwich
from jaxmix.mediation.equations.system import System
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.linalg import cholesky
from jaxmix.numerics.precision import pure

_RIDGE = 1e-12
_SINGULAR = 1e-3


@pure
def estimate(
    system: System, sample: Sample, whole: Estimate | None = None, stuck_at: Parameters | None = None
) -> Estimate:
    """Fit each equation to standardized columns. On complete, single rows, residual variances divide by n − p.

    For a resample, the estimates of the `whole` sample are the starting point, and the covariates' own coefficients
    need not be identified: a resample may well lack a rare level.
    Where a search with random slopes got `stuck_at` some point, Optax's L-BFGS goes on from there.
    """
    fits = []
    for equation, own in system.spans():
        lenient = np.isin(equation.predictors, system.covariates) & (whole is not None)
        checked = ~lenient
        checked[0] = not lenient.any()
        ridge = np.diag(_RIDGE * lenient) * sample.gram[0, 0]
        fit = least_squares(equation, sample, ridge, checked)
        if equation.discrete:
            position = system.position[own.start, list(equation.predictors)]
            start = whole and (whole.parameters.coef[position], whole.parameters.sigma[own.start] ** 2)
            collinear, fit = jnp.isnan(fit.coef[0]), newton(equation, sample, start, ridge, checked)
            fit = fit._replace(status=jnp.where(collinear, Status.COLLINEAR.value, fit.status))
        fits.append(fit)
    sigmas = [jnp.sqrt(jnp.diagonal(fit.residual_cov)) for fit in fits]
    correlation = cholesky(fits[0].residual_cov / jnp.outer(sigmas[0], sigmas[0]))
    result = Estimate(
        Parameters(jnp.concatenate([fit.coef for fit in fits]), jnp.concatenate(sigmas), correlation),
        block_diag(*(jnp.kron(fit.scale, fit.unscaled_vcov) for fit in fits)),
        sum(fit.loglik for fit in fits),
        jnp.max(jnp.stack([fit.status for fit in fits])),
    )
    if system.pooled:
        return maximize_pooled(system, sample, result, whole)
    if system.random:
        return maximize_multilevel(system, sample, result, stuck_at)
    if system.errors == "model" or whole is not None:
        return result
    influences = [influence(system, *pair, sample) for pair in zip(system.equations, fits, strict=True)]
    return result._replace(vcov=sandwich(system, jnp.concatenate(influences), sample))


def is_singular(system: System, parameters: Parameters) -> AnyArray:
    """Whether a dispersion, or a covariance between groups in standardized variables, is on its boundary."""
    if system.random:
        return np.linalg.svd(parameters.random)[1][-1] < _SINGULAR * parameters.sigma.min()
    return (parameters.sigma[system.scaled[system.may_vanish]] < _SINGULAR).any()


def covariance_roots(system: System, fitted: Estimate) -> list[tuple[Array, Array]]:
    """For each equation of a separable system, the R and U that give its coefficients' covariance RR' ⊗ UU'."""
    roots, sigma, correlation = [], fitted.parameters.sigma, fitted.parameters.correlation
    factor = np.linalg.cholesky if namespace(fitted.vcov) is np else cholesky
    for equation, own in system.spans():
        first = system.position[own.start, 0] + np.array([0, len(equation.predictors)])
        unscaled = factor(fitted.vcov[slice(*first), slice(*first)]) / sigma[own.start]
        roots.append((sigma[own, None] * (1.0 if own.start else correlation), unscaled))
    return roots
