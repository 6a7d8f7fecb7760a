"""The parameters as one unconstrained vector, which is what the sampler moves."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from jaxmix.mediation.equations.likelihood import Parameters
from jaxmix.mediation.equations.system import System, runs
from jaxmix.numerics.linalg import matmul


class Layout(NamedTuple):
    """The places of the coefficients, the log standard deviations and the correlations.

    A correlation matrix is held as the inverse hyperbolic tangents of its partial correlations: first that of the
    first equation's residuals, and then that of each block of group effects.
    """

    coef: slice
    log_sigma: slice
    log_sd: slice
    correlations: tuple[slice, ...]

    @property
    def size(self) -> int:
        return self.correlations[-1].stop


def layout(system: System) -> Layout:
    pairs = [size * (size - 1) // 2 for size in (system.correlated, *system.blocks)]
    coef, log_sigma, log_sd, *rest = runs([len(system.column_of), len(system.gaussian), len(system.random), *pairs])
    return Layout(coef, log_sigma, log_sd, tuple(rest))


def unpack(system: System, vector: Array) -> tuple[Parameters, Array]:
    """Return the parameters, and the log density in these coordinates of uniform correlation matrices."""
    places = layout(system)
    sigma = jnp.exp(vector[places.log_sigma])
    if system.binary:
        sigma = jnp.ones(len(system.responses)).at[system.gaussian].set(sigma)
    sizes = (system.correlated, *system.blocks)
    factors, densities = zip(*map(correlation_factor, (vector[p] for p in places.correlations), sizes), strict=True)
    random = jnp.exp(vector[places.log_sd, None]) * block_diag(*factors[1:]) if system.random else jnp.zeros((0, 0))
    return Parameters(vector[places.coef], sigma, factors[0], random), sum(densities[1:], densities[0])


def correlation_factor(free: Array, size: int) -> tuple[Array, Array]:
    """Return Cᵢⱼ = zᵢⱼ Πₖ₍ₖ<ⱼ₎ √(1 − zᵢₖ²) with z = tanh(free) and zᵢᵢ = 1, and the LKJ(1) log density of `free`."""
    if size == 1:
        return jnp.ones((1, 1)), jnp.zeros(())
    rows, columns = np.tril_indices(size, -1)
    angle = jnp.zeros((size, size)).at[rows, columns].set(free)
    log_rest = np.log(2) - jnp.logaddexp(angle, -angle)
    earlier = matmul(log_rest, jnp.asarray(np.tri(size, k=-1).T))
    return (jnp.tanh(angle) + np.eye(size)) * jnp.exp(earlier), jnp.sum((size - np.arange(size)) * log_rest)
