"""Natural direct and indirect effects of a single-level model, derived from its equations. Every method uses this."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mediation.equations.likelihood import times
from jaxmix.mediation.equations.records import Parameters, Sample, coefficient_matrix
from jaxmix.mediation.equations.system import DISCRETE, System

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
_MOST_COUNTS = 20_000
_NEGLIGIBLE = 1e-11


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


def sums_over_counts(system: System) -> bool:
    """Whether a count mediator acts on a binary outcome."""
    first, last = (DISCRETE.get(system.families[own]) for own in (0, -1))
    return first is not None and last is not None and last.bounded and not first.bounded


def effects(system: System, parameters: Parameters, sample: Sample, scenarios: Scenarios) -> Array:
    """Return the named effects, averaged over the sample's covariates."""
    return times(scenarios.readout, decompose(system, parameters, sample, scenarios.columns).reshape(-1))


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
    if len(system.responses) > 1 and system.equations[0].discrete:
        means = jnp.sum(weights * _means_with_discrete_mediator(system, parameters, constants, slopes), axis=-1)
        paths = parts[:, 0, 0, :0]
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
    if not DISCRETE[family].bounded:
        return jnp.exp(eta + spread / 2)
    mixture = _MIXTURE if family == "logit" else ((1.0, 1.0),)
    terms = [p * jax.lax.erfc(eta * (-s / jnp.sqrt(2 + 2 * s**2 * spread))) for p, s in mixture]
    return 0.5 * sum(terms[1:], terms[0])


def _covariate_part(system: System, coef: Array, sample: Sample) -> tuple[Array, Array]:
    """The covariates' share of each linear predictor, of shape (responses, rows), and the weights of those rows."""
    own = coef * np.isin(np.arange(system.width), system.covariates)
    if system.discrete and system.covariates:
        return own @ sample.columns, sample.weights / sample.gram[0, 0]
    return jnp.sum(own * sample.gram[0], axis=-1, keepdims=True) / sample.gram[0, 0], jnp.ones(1)


def _means_with_discrete_mediator(system: System, parameters: Parameters, constants: Array, slopes: Array) -> Array:
    """Each row's μ(t, s) = Σₖ P(M = k | s) g(η(t) + b(t) k), for the outcome's inverse link g."""
    (mediator, outcome), alpha = system.families, parameters.sigma[0] ** 2
    mean = mean_response(mediator, constants[:, None, :, 0])
    eta, b = constants[:, :, None, 1], slopes[:, :, None, 1]
    if outcome == "gaussian" or DISCRETE[mediator].bounded:
        without = mean_response(outcome, eta)
        return without + mean * (mean_response(outcome, eta + b) - without)

    def log_generating(t: Array) -> Array:
        """log E tᴹ at 1 + t. That of the negative binomial is infinite, and here NaN, past a limit."""
        return -jnp.log1p(-alpha * mean * t) / alpha if DISCRETE[mediator].dispersion else mean * t

    if not sums_over_counts(system):
        return jnp.exp(eta + log_generating(jnp.expm1(b)))
    spread = alpha if DISCRETE[mediator].dispersion else 0.0
    return _sum_over_counts(outcome, eta, b, log_generating(-jnp.ones(())), mean / (1 + spread * mean), spread)


def _sum_over_counts(family: str, eta: Array, b: Array, log_zero: Array, ratio: Array, alpha: Any) -> Array:
    """E g(η + bM) = g(η) + Σₖ P(M > k) (g(η + bk + b) − g(η + bk)), summed until the rest is negligible.

    log P(M = 0) is given, and P(M = k + 1) = P(M = k) ratio (1 + αk) / (k + 1).
    """

    def add(state: Any) -> Any:
        k, log_mass, above, last, total = state
        following = mean_response(family, eta + b * (k + 1))
        log_mass += jnp.log(ratio) + jnp.log((1 + alpha * k) / (k + 1))
        return k + 1, log_mass, above - jnp.exp(log_mass), following, total + above * (following - last)

    def is_open(state: tuple[Array, ...]) -> Array:
        return jnp.any(state[2] * jnp.abs((b > 0) - state[3]) > _NEGLIGIBLE)

    first = mean_response(family, eta)
    start = (jnp.zeros(()), log_zero, -jnp.expm1(log_zero), first, first + 0 * log_zero)
    end = jax.lax.while_loop(lambda state: is_open(state) & (state[0] < _MOST_COUNTS), add, start)
    return jnp.where(is_open(end), jnp.nan, end[-1])


def _means_with_gaussian_mediators(
    system: System, parameters: Parameters, constants: Array, slopes: Array, shifts: Array, weights: Array
) -> tuple[Array, Array]:
    """The outcome's linear predictor is normal, and treating the mediators shifts it by the sum of the path products.

    On the scale of a probability or a count, the paths share the indirect effect in proportion to their products.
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
