"""Natural direct and indirect effects of a single-level model, derived from its equations. Every method uses this."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mediation.equations.likelihood import Parameters, Sample, coefficient_matrix
from jaxmix.mediation.equations.system import System

# Monahan and Stefanski's normal scale mixture: expit(η) = Σ p Φ(sη), to within 3e-9.
_MIXTURE = (
    (0.003246343272134, 1.365340806296348),
    (0.051517477033972, 1.059523971016916),
    (0.195077912673858, 0.830791313765644),
    (0.315569823632818, 0.650732166639391),
    (0.274149576158423, 0.508135425366489),
    (0.131076880695470, 0.396313345166341),
    (0.027912418727972, 0.308904252267995),
    (0.001449567805354, 0.238212616409306),
)
_LEAST_SHIFT = 1e-7


class Scenarios(NamedTuple):
    """The comparisons to make, each of two exposures at one value of the moderator, and how to report them.

    `columns` has the shape (scenarios, 2, 1 + mediators, columns): under control and under treatment, the columns
    with every mediator and covariate at zero, and then their change with each mediator. `readout`, of shape
    (effects, scenarios × parts), combines the parts that `decompose` gives into the named effects in the data's units.
    """

    columns: Any
    readout: Any


def chains_of(mediators: int, serial: bool) -> list[tuple[int, ...]]:
    """The mediators along each specific indirect path, in the order in which `decompose` gives them."""
    chains: list[tuple[int, ...]] = []
    for last in range(mediators):
        chains += [(last,), *((*chain, last) for chain in chains if serial)]
    return chains if mediators > 1 else []


def effects(system: System, parameters: Parameters, sample: Sample, scenarios: Scenarios) -> Array:
    """Return the named effects, averaged over the sample's covariates."""
    return jnp.sum(scenarios.readout * decompose(system, parameters, sample, scenarios.columns).reshape(-1), axis=-1)


def decompose(system: System, parameters: Parameters, sample: Sample, columns: Array) -> Array:
    """Return, by scenario, the indirect and then the direct effect under control and treatment, and those of paths.

    With μ(t, s) = E Y(t, M(s)), the indirect effect under t is μ(t, 1) − μ(t, 0), and the direct effect under s is
    μ(1, s) − μ(0, s).
    """
    coef = coefficient_matrix(system, parameters.coef)
    parts = jnp.sum(columns[:, :, None] * coef[:, None], axis=-1)
    offsets, weights = _covariate_part(system, coef, sample)
    # Axes: scenario, exposure, response, and then rows for the constants and mediators for the slopes.
    constants, slopes = parts[..., :1] + offsets, parts[..., 1:]
    if system.equations[0].binary:
        means, paths = _means_with_binary_mediator(system, constants, slopes, weights), parts[:, 0, 0, :0]
    else:
        shifts = parts[:, 1, :-1, 0] - parts[:, 0, :-1, 0]
        means, paths = _means_with_gaussian_mediators(system, parameters, constants, slopes, shifts, weights)
    return jnp.concatenate([means[:, :, 1] - means[:, :, 0], means[:, 1] - means[:, 0], paths], axis=-1)


def mean_response(family: str, eta: Array, variance: Array | None = None) -> Array:
    """Return E g(η + e) for the inverse link g and a normal e: for the probit, Φ(η / √(1 + variance))."""
    if family == "gaussian":
        return eta
    if family == "logit" and variance is None:
        return jax.nn.sigmoid(eta)
    spread = 0.0 if variance is None else variance
    mixture = _MIXTURE if family == "logit" else ((1.0, 1.0),)
    terms = [p * jax.lax.erfc(eta * (-s / jnp.sqrt(2 + 2 * s**2 * spread))) for p, s in mixture]
    return 0.5 * sum(terms[1:], terms[0])


def _covariate_part(system: System, coef: Array, sample: Sample) -> tuple[Array, Array]:
    """The covariates' share of each linear predictor, of shape (responses, rows), and the weights of those rows."""
    own = coef * np.isin(np.arange(system.width), system.covariates)
    if system.binary and system.covariates:
        return own @ sample.columns, sample.weights / sample.gram[0, 0]
    return jnp.sum(own * sample.gram[0], axis=-1, keepdims=True) / sample.gram[0, 0], jnp.ones(1)


def _means_with_binary_mediator(system: System, constants: Array, slopes: Array, weights: Array) -> Array:
    """μ(t, s) = mean of P(M = 1 | s) E(Y | t, 1) + P(M = 0 | s) E(Y | t, 0)."""
    chance = mean_response(system.families[0], constants[:, None, :, 0])
    without = mean_response(system.families[1], constants[:, :, None, 1])
    present = mean_response(system.families[1], constants[:, :, None, 1] + slopes[:, :, None, 1])
    return jnp.sum(weights * (without + chance * (present - without)), axis=-1)


def _means_with_gaussian_mediators(
    system: System, parameters: Parameters, constants: Array, slopes: Array, shifts: Array, weights: Array
) -> tuple[Array, Array]:
    """The outcome's linear predictor is normal, and treating the mediators shifts it by the sum of the path products.

    On the probability scale the paths share the indirect effect in proportion to their products.
    """
    count, family = len(system.responses) - 1, system.families[-1]
    untreated, reach, through = constants[:, 0, :-1], slopes[:, :, -1], shifts
    last_slopes = reach
    if system.serial:
        links = slopes[:, 0, :-1]
        arrivals: list[Array] = []
        for j in range(count):
            arrivals.append(
                jnp.concatenate([shifts[:, j, None], *(arrivals[i] * links[:, j, i, None] for i in range(j))], axis=-1)
            )
        for j in reversed(range(1, count)):
            reach = reach + reach[:, :, j, None] * links[:, None, j]
        through = jnp.concatenate(arrivals, axis=-1)
        last_slopes = last_slopes[..., np.array([chain[-1] for chain in chains_of(count, True)])]
    products = through[:, None] * last_slopes
    shift = jnp.sum(products, axis=-1)
    eta = constants[:, :, -1] + jnp.sum(reach[..., None] * untreated[:, None], axis=-2)
    if family == "gaussian":
        before, rate = jnp.sum(weights * eta, axis=-1), jnp.ones_like(shift)
    else:
        loading = reach * parameters.sigma[:-1]
        loading = loading @ parameters.correlation if system.correlated > 1 else loading
        variance = jnp.sum(loading**2, axis=-1, keepdims=True)
        step = jnp.where(jnp.abs(shift) < _LEAST_SHIFT, _LEAST_SHIFT, shift)
        both = jnp.stack([eta, eta + step[..., None]])
        before, after = jnp.sum(weights * mean_response(family, both, variance), axis=-1)
        rate = (after - before) / step
    paths = jnp.mean(products * rate[..., None], axis=1)
    return jnp.stack([before, before + rate * shift], axis=-1), paths[:, : len(chains_of(count, system.serial))]
