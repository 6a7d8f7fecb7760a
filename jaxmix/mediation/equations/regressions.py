"""One equation on complete rows: least squares, or Newton's method for a binary or count response."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmix.mediation.equations.likelihood import log_density
from jaxmix.mediation.equations.records import Sample, Status
from jaxmix.mediation.equations.system import Equation
from jaxmix.numerics.linalg import inverse_and_logdet, solve, sweep

LEAST_SHARE = 1e-10
"""A column counts as explained by others when less than this share of its variance is left."""

_DECREMENT = 1e-9
_MOST_NEWTON_STEPS = 100
_RUNAWAY_STEP = 1e-2
_LONGEST_LOG_STEP = 1.5
_LEAST_START_DISPERSION = 0.05
_NEARLY_POISSON = 1e-2


class Regression(NamedTuple):
    """The coefficients' covariance is `scale` ⊗ `unscaled_vcov`. `residual_cov` is σ², or the residuals' covariance.

    `rows()` gives each row's score in the linear predictors, (responses, rows), and its weight in the information.
    """

    coef: Array
    residual_cov: Array
    scale: Array
    unscaled_vcov: Array
    loglik: Array
    status: Array
    rows: Callable[[], tuple[Array, Any]]


def least_squares(equation: Equation, sample: Sample, ridge: Array, checked: ArrayLike) -> Regression:
    """B = (X'X)⁻¹X'Y by sweeping. The coefficients are NaN where a checked predictor is collinear."""
    n, p, count = sample.gram[0, 0], len(equation.predictors), len(equation.responses)
    columns = np.array([*equation.predictors, *equation.responses])
    swept, _ = sweep(sample.gram[columns[:, None], columns] + jnp.pad(ridge, (0, count)), p)
    inverse, coef, cross = -swept[:p, :p], swept[p:, :p], swept[p:, p:]
    precision, logdet = inverse_and_logdet(cross / n)
    inflation = n * jnp.diagonal(inverse)
    identified = jnp.all(jnp.where(checked, (inflation > 0) & (inflation < 1 / LEAST_SHARE), True))
    good = identified & jnp.all(jnp.diagonal(precision) < 1 / LEAST_SHARE) & (n >= p + count)
    return Regression(
        jnp.where(identified, coef.reshape(-1), jnp.nan),
        cross / (n - p),
        cross / (n - p),
        inverse,
        -0.5 * n * (logdet + count * (1 + np.log(2 * np.pi))),
        jnp.where(good, Status.CONVERGED.value, Status.COLLINEAR.value),
        lambda: (sample.columns[columns[p:]] - coef @ sample.columns[columns[:p]], 1.0),
    )


def newton(
    equation: Equation, sample: Sample, start: tuple[Array, Array] | None, ridge: Array, checked: ArrayLike
) -> Regression:
    """Step in the coefficients and in log α together, which are orthogonal. `start` has the coefficients and α.

    The covariance is the inverse of the expected information, which is the observed one with each y at its mean.
    """
    family, weights = equation.distribution, sample.weights
    x, y = sample.columns[np.array(equation.predictors)], sample.columns[equation.responses[0]]

    def in_eta(y: Any, eta: Array, alpha: Array) -> tuple[Array, Array]:
        return _two_derivatives(lambda eta: family.log_density(y, jnp.ones(()), mean=eta, **family.others(alpha)), eta)

    def information(curvature: Array) -> Array:
        return (x * (weights * -curvature)) @ x.T + ridge

    def advance(state: Any) -> Any:
        coef, alpha, _, _, count = state
        eta = coef @ x
        slope, curvature = in_eta(y, eta, alpha)
        score = x @ (weights * slope)
        step = solve(information(curvature), score)
        decrement = jnp.sum(score * step)
        if not family.bounded:
            # A full step from below a rate can overshoot it by any amount.
            step /= jnp.maximum(1, jnp.max((step @ x) * (weights > 0)) / _LONGEST_LOG_STEP)
        if family.dispersion:
            rise, bend = _two_derivatives(
                lambda log: jnp.sum(weights * log_density(family, y, eta, jnp.exp(log))), jnp.log(alpha)
            )
            change = rise / jnp.maximum(-bend, jnp.abs(rise) / _LONGEST_LOG_STEP + 1e-300)
            alpha, decrement = alpha * jnp.exp(change), decrement + rise * change
        return coef + step, alpha, step, decrement, count + 1

    if start is None:
        level = 0.0 if family.bounded else jnp.log((jnp.sum(weights * y) + 0.1) / jnp.sum(weights))
        start = (jnp.asarray(np.eye(len(x))[0] * level), jnp.ones(()))
    coef, alpha, step, decrement, _ = jax.lax.while_loop(
        lambda state: (state[3] > _DECREMENT) & (state[4] < _MOST_NEWTON_STEPS),
        advance,
        (start[0], jnp.maximum(start[1], _LEAST_START_DISPERSION), start[0], jnp.full((), jnp.inf), jnp.zeros((), int)),
    )
    # Under separation the gain dies away while the steps do not.
    runaway = jnp.any(checked & ~(jnp.abs(step) < _RUNAWAY_STEP))
    status = jnp.where(decrement <= _DECREMENT, Status.CONVERGED.value, Status.NOT_CONVERGED.value)
    eta = coef @ x
    expected = in_eta(family.link.mean(eta), eta, alpha)[1]
    return Regression(
        coef,
        alpha.reshape(1, 1),
        jnp.ones((1, 1)),
        inverse_and_logdet(information(expected))[0],
        jnp.sum(weights * log_density(family, y, eta, alpha)),
        jnp.where(runaway, Status.SEPARATED.value, status),
        lambda: (weights * in_eta(y, eta, alpha)[0][None], -expected),
    )


def dispersion_error(equation: Equation, sample: Sample, coef: Array, alpha: Array) -> Array:
    """The standard error of a negative binomial's α = 1 / θ, from the observed information.

    On the boundary α = 0 that need not be positive, so near it the expected one of a Poisson serves: Σ μ² / 2.
    """
    family, weights = equation.distribution, sample.weights
    eta, y = coef @ sample.columns[np.array(equation.predictors)], sample.columns[equation.responses[0]]
    mean = weights * family.link.mean(eta)
    bend = _two_derivatives(lambda alpha: jnp.sum(weights * log_density(family, y, eta, alpha)), alpha)[1]
    inside = (alpha * jnp.max(mean) > _NEARLY_POISSON) & (bend < 0)
    return jnp.where(inside, -bend, jnp.sum(mean**2) / 2) ** -0.5


def _two_derivatives(function: Callable[[Array], Array], at: Array) -> tuple[Array, Array]:
    """Of a function that acts on each entry alone."""
    ones = jnp.ones_like(at)
    return jax.jvp(lambda at: jax.jvp(function, (at,), (ones,))[1], (at,), (ones,))
