"""The parameters as one unconstrained vector, which is what the sampler and the optimizer move."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxmix.mediation.equations.records import Parameters
from jaxmix.mediation.equations.system import System, runs
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.linalg import matmul

_LEAST_START_SD = 0.02


class Layout(NamedTuple):
    """The places of the coefficients, the log standard deviations, the correlations and `Parameters.auxiliary`.

    A correlation matrix is held as the inverse hyperbolic tangents of its partial correlations: first that of the
    first equation's residuals, and then that of each block of group effects.
    """

    coef: slice
    log_sigma: slice
    log_sd: slice
    correlations: tuple[slice, ...]
    auxiliary: slice

    @property
    def size(self) -> int:
        return self.auxiliary.stop


def layout(system: System) -> Layout:
    pairs = [size * (size - 1) // 2 for size in (system.correlated, *system.blocks)]
    sizes = [len(system.column_of), len(system.scaled), len(system.random), *pairs]
    coef, log_sigma, log_sd, *correlations, auxiliary = runs([*sizes, system.auxiliary.npar if system.auxiliary else 0])
    return Layout(coef, log_sigma, log_sd, tuple(correlations), auxiliary)


def unpack(system: System, vector: Array) -> tuple[Parameters, Array]:
    """Return the parameters, and the log density in these coordinates of uniform correlation matrices."""
    places = layout(system)
    sigma = jnp.exp(vector[places.log_sigma])
    if system.discrete:
        sigma = jnp.ones(len(system.responses)).at[system.scaled].set(sigma)
    sizes = (system.correlated, *system.blocks)
    factors, densities = zip(*map(correlation_factor, (vector[p] for p in places.correlations), sizes), strict=True)
    random = jnp.exp(vector[places.log_sd, None]) * block_diag(*factors[1:]) if system.random else None
    auxiliary = vector[places.auxiliary] if system.auxiliary else None
    return Parameters(vector[places.coef], sigma, factors[0], random, auxiliary), sum(densities[1:], densities[0])


def starting_point(system: System, parameters: Parameters, n: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The coordinates of estimates from `n` rows, and rough standard errors of all but the coefficients.

    The group effects start uncorrelated, and no standard deviation starts at zero.
    """
    xp, places = namespace(parameters.coef), layout(system)
    vanishing = np.isin(np.arange(len(system.scaled)), system.may_vanish)
    log_sigma = xp.log(xp.maximum(parameters.sigma[system.scaled], _LEAST_START_SD * vanishing))
    log_sd = np.zeros(0)
    if system.random:
        floor = _LEAST_START_SD * parameters.sigma[system.response_of[list(system.random)]]
        log_sd = xp.log(xp.maximum(xp.linalg.norm(parameters.random, axis=1), floor))
    factor, below = parameters.correlation, np.tril_indices(system.correlated, -1)
    rest = xp.sqrt(xp.cumsum(factor[:, ::-1] ** 2, axis=1)[:, ::-1])
    partial, others = xp.arctanh(factor[below] / rest[below]), np.zeros(places.size - places.correlations[0].stop)
    log_sigma_se = xp.where(vanishing, 0.3, 1 / xp.sqrt(2 * (n - system.sizes[system.scaled])))
    spreads = [0 * parameters.coef, log_sigma_se, 0 * log_sd + 0.3, 0 * partial + 1 / xp.sqrt(n), others + 0.3]
    return xp.concatenate([parameters.coef, log_sigma, log_sd, partial, others]), xp.concatenate(spreads)


def correlation_factor(free: Array, size: int) -> tuple[Array, Array]:
    """Return Cᵢⱼ = zᵢⱼ Πₖ₍ₖ<ⱼ₎ √(1 − zᵢₖ²) with z = tanh(free) and zᵢᵢ = 1, and the LKJ(1) log density of `free`."""
    if size == 1:
        return jnp.ones((1, 1)), jnp.zeros(())
    rows, columns = np.tril_indices(size, -1)
    angle = jnp.zeros((size, size)).at[rows, columns].set(free)
    log_rest = np.log(2) - jnp.logaddexp(angle, -angle)
    earlier = matmul(log_rest, jnp.asarray(np.tri(size, k=-1).T))
    return (jnp.tanh(angle) + np.eye(size)) * jnp.exp(earlier), jnp.sum((size - np.arange(size)) * log_rest)
