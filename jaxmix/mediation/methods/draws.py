"""Draws of the parameters from closed-form distributions, made on the device."""

from functools import lru_cache, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from jaxmix.mediation.equations.estimate import covariance_roots
from jaxmix.mediation.equations.records import Estimate, Parameters
from jaxmix.mediation.equations.system import System, runs
from jaxmix.numerics import lanes, streams
from jaxmix.numerics.arrays import Floats, pad
from jaxmix.numerics.control import unfused
from jaxmix.numerics.linalg import cholesky

_FARTHEST_NORMAL = 6.7
_DEGREE = 32
_JITTER = 1e-10


@lru_cache(maxsize=4096)
def chi_polynomial(df: int) -> Floats:
    """The coefficients, highest first, of the polynomial that maps a standard normal to the χ of equal rank.

    Within ±5 its relative error is below 1e-6. Unlike rejection sampling, XLA can vectorize it.
    """

    def chi(x: Floats) -> Floats:
        tail = special.ndtr(-_FARTHEST_NORMAL * np.abs(x))
        return np.sqrt(2 * np.where(x < 0, special.gammaincinv(df / 2, tail), special.gammainccinv(df / 2, tail)))

    return pad(Chebyshev.interpolate(chi, _DEGREE).convert(kind=Polynomial).coef, _DEGREE + 1)[::-1]


def bartlett_polynomials(system: System, rows: Floats) -> Floats:
    """For each number of `rows` and each response, that of its diagonal entry in Bartlett's decomposition."""
    used = [len(equation.predictors) + i for equation in system.equations for i in range(len(equation.responses))]
    counts, which = np.unique(rows, return_inverse=True)
    return np.array([[chi_polynomial(max(int(count) - lost, 1)) for lost in used] for count in counts])[which]


def draw_parameters(
    system: System, fitted: Estimate, rows: Array, key: Array, first: Array, count: int, chi: Array | None
) -> Parameters:
    """Draw each equation's B ~ N(B̂, Σ ⊗ (X'X)⁻¹), with Σ held at its estimate.

    Given the `bartlett_polynomials`, Σ ~ inverse Wishart(n − p, E'E) is drawn too. For Gaussian equations that is the
    posterior under flat priors on the coefficients and the log standard deviations.
    """
    if not system.separable:
        return _draw_jointly(fitted, key, first, count)
    shapes = [(len(equation.predictors), len(equation.responses)) for equation in system.equations]
    places = runs([k * (p + k * (chi is not None)) for p, k in shapes])
    normal = unfused(streams.normal(key, first, places[-1].stop, count))
    coefs, roots = [], []
    for (_, own), place, (root, unscaled) in zip(system.spans(), places, covariance_roots(system, fitted), strict=True):
        p, k = len(unscaled), len(root)
        z, root = normal[place].reshape(-1, k, count), root[..., None]
        if chi is not None:
            x = z[p + np.arange(k), np.arange(k)] / _FARTHEST_NORMAL
            diagonal = reduce(
                lambda total, coefficient: total * x + coefficient[:, None], chi[own].T, jnp.zeros_like(x)
            )
            root = jnp.sqrt(rows - p) * _over_bartlett(root, z[p:], diagonal)
        noise = lanes.matmul(unscaled[..., None], z[:p])
        coefs.append(lanes.matmul(root, lanes.transpose(noise)).reshape(k * p, count))
        roots.append(jnp.broadcast_to(root, (k, k, count)))
    sigmas = [jnp.sqrt(jnp.sum(root**2, axis=1)) for root in roots]
    correlation = jnp.moveaxis(roots[0] / sigmas[0][:, None], -1, 0)
    coef = fitted.parameters.coef[:, None] + jnp.concatenate(coefs)
    return Parameters(coef.T, jnp.concatenate(sigmas).T, correlation)


def _draw_jointly(fitted: Estimate, key: Array, first: Array, count: int) -> Parameters:
    """All the coefficients from one normal. A sandwich of few clusters is singular, and so gets a trace of noise."""
    root = cholesky(fitted.vcov + _JITTER * jnp.diag(jnp.diagonal(fitted.vcov) + _JITTER))
    noise = root @ unfused(streams.normal(key, first, len(root), count))
    held = jax.tree.map(lambda values: jnp.broadcast_to(values, (count, *values.shape)), fitted.parameters)
    return held._replace(coef=held.coef + noise.T)


def _over_bartlett(root: Array, normal: Array, diagonal: Array) -> Array:
    """R A⁻ᵀ = R (AA')⁻¹A, for the triangle A with this diagonal and normals below it. The draws are the last axis."""
    k = len(root)
    if k == 1:
        return root / diagonal
    bartlett = normal * np.tri(k, k=-1)[..., None] + diagonal * np.eye(k)[..., None]
    inverse = lanes.sweep(lanes.matmul(bartlett, lanes.transpose(bartlett)), k).inverse
    return lanes.matmul(root, lanes.matmul(inverse, bartlett))
