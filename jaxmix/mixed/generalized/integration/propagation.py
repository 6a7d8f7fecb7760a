"""Expectation propagation, for the designs in which quadrature has no small groups to work on, in pure JAX.

Each row's log-likelihood is replaced by a parabola in η, its site, which makes the posterior normal. Laplace takes
the parabola that touches it at the mode. Here it is the one under which η keeps its mean and variance when the row's
true likelihood is put back. With ρ the row's log-likelihood less its site, and H = A'WA + I under the sites' weights,

    log L = Σ log E exp ρ(η) + max_u (Σ sites − u'u / 2) − log det H / 2

This is stationary in the sites, so its gradient holds them fixed.

What it misses lies mostly between the rows of one group. With the other effects held at their modes, a factor's
integral can be had both by quadrature and by propagation, so the difference of the two corrects for that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.mixed.elimination.effects import Order, identities
from jaxmix.mixed.elimination.products import sum_rows
from jaxmix.mixed.generalized.integration.one_factor import Factor, integrate
from jaxmix.mixed.generalized.integration.quadrature import posterior_root
from jaxmix.mixed.generalized.integration.rules import Product, Rule
from jaxmix.mixed.generalized.modes import Effects, Groups, sum_lanes
from jaxmix.mixed.generalized.rows import Response
from jaxmix.numerics.lanes import matmul, transpose

_MOST_SWEEPS = 200
_SETTLED = 1e-11
_DAMPING = 0.85


class _Sites(NamedTuple):
    """Parabolas that are zero at `anchor`, with the `slope` there and the curvature `weights`."""

    anchor: Array
    slope: Array
    weights: Array


class _Sweep(NamedTuple):
    """Sites anchored at the normal posterior that they give, with its `effects` and each row's `sd`, and their update.

    `gradient` holds the derivatives of Σ log E exp ρ in the family's other predictors.
    """

    sites: _Sites
    effects: Effects
    log_mass: Array
    gradient: dict[str, Array]
    change: Array
    damping: Array
    following: _Sites


class _Alone(Groups):
    """One grouping without the others. H has a block for each group, and its products are those blocks."""

    def products(self, loadings: Sequence[Array], weights: Array, border: Array | None = None) -> Any:
        return sum_rows(loadings[0][:, None] * (loadings[0] * weights), self.codes[0], self.order.counts[0])

    def eliminate(self, factors: Sequence[Array], products: Any) -> Any:
        return None, -2 * jnp.sum(posterior_root(products)[1], axis=0)

    @jax.jit
    def solve(self, products: Any, right: Effects) -> Effects:
        root = posterior_root(products)[0]
        return [matmul(root, matmul(transpose(root), right[0][:, None]))[:, 0]]


def corrected_log_integral(
    rule: Rule, groups: Groups, response: Response, fixed: Array, loadings: Sequence[Array], modes: Effects
) -> Array:
    """Each lane's log L by propagation, plus what quadrature adds to propagation for each factor alone."""
    total = log_integral(rule, groups, response, fixed, loadings, modes)
    predictor = fixed + groups.random_part(loadings, modes)
    weights = response.derivatives(predictor)[1]
    for codes, own, centres in zip(groups.codes, loadings, modes, strict=True):
        alone = _Alone(Order((), (0,), (centres.shape[1],)), (codes,), (), (), None)
        total += integrate(rule.product(1, len(own)), Factor(codes, own, centres), response, predictor, weights)[0]
        total -= log_integral(rule, alone, response, predictor - alone.random_part([own], [centres]), [own], [centres])
    return total


def log_integral(
    rule: Rule, groups: Groups, response: Response, fixed: Array, loadings: Sequence[Array], modes: Effects
) -> Array:
    """Each lane's log L, from sites that start as Laplace's. NaN in a lane where they do not settle."""
    frozen = jax.lax.stop_gradient((response, fixed, loadings, modes))
    found = _propagate(rule.product(0, 1), groups, *frozen)
    (anchor, slope, weights), effects = found.sites, found.effects
    gap = fixed + groups.random_part(loadings, effects) - anchor
    rows = found.log_mass + gap * (slope - weights * gap / 2)
    rows += sum(found.gradient[name] * (values - frozen[0].others[name]) for name, values in response.others.items())
    prior = sum(jnp.sum(u * own, axis=(0, 1)) for u, own in zip(effects, groups.penalized(effects), strict=True))
    total = sum_lanes(rows) - (prior + _logdet(groups, loadings, weights)) / 2
    return total * jnp.where(found.change < _SETTLED, 1.0, np.nan)


def _logdet(groups: Groups, loadings: Sequence[Array], weights: Array) -> Array:
    return groups.eliminate(identities(loadings), groups.products(loadings, weights))[1]


def _propagate(
    nodes: Product, groups: Groups, response: Response, fixed: Array, loadings: Sequence[Array], modes: Effects
) -> _Sweep:
    def sweep(state: tuple[_Sweep, int]) -> tuple[_Sweep, int]:
        old, count = state
        (anchor, slope, weights), current = old.following, fixed + groups.random_part(loadings, old.effects)
        pull = groups.collect(loadings, slope + weights * (anchor - current))
        right = jax.tree.map(jnp.subtract, pull, groups.penalized(old.effects))
        effects = jax.tree.map(jnp.add, old.effects, groups.solve(groups.products(loadings, weights), right))
        mean = fixed + groups.random_part(loadings, effects)
        variance = jnp.maximum(jax.grad(lambda w: jnp.sum(_logdet(groups, loadings, w)))(weights), 0.0)
        sites = _Sites(mean, slope - weights * (mean - anchor), weights)

        log_mass, shift, narrowing, gradient = _tilted(nodes, response, sites, jnp.sqrt(variance))
        change = sum_lanes(variance * shift**2 + (variance * narrowing) ** 2)
        # All sites move at once, so those that share their effects can overshoot together.
        damping = jnp.where(change > old.change, jnp.maximum(0.7 * old.damping, 0.2), old.damping)
        step = damping / jnp.maximum(1 - variance * narrowing, 0.05)
        following = _Sites(mean, sites.slope + step * shift, weights + step * narrowing)
        new = _Sweep(sites, effects, log_mass, gradient, change, damping, following)
        return jax.tree.map(lambda one, other: jnp.where(old.change >= _SETTLED, one, other), new, old), count + 1

    predictor = fixed + groups.random_part(loadings, modes)
    sites, zeros = _Sites(predictor, *response.derivatives(predictor)), jnp.zeros_like(predictor)
    ones, gradient = jnp.ones(predictor.shape[-1]), dict.fromkeys(response.others, zeros)
    start = _Sweep(sites, modes, zeros, gradient, np.inf * ones, _DAMPING * ones, sites)
    return jax.lax.while_loop(lambda s: jnp.any(s[0].change >= _SETTLED) & (s[1] < _MOST_SWEEPS), sweep, (start, 0))[0]


def _tilted(
    nodes: Product, response: Response, sites: _Sites, sd: Array
) -> tuple[Array, Array, Array, dict[str, Array]]:
    """log E exp ρ, its first derivative and minus its second in the mean of η, and its gradient in the `others`."""
    peak, zeros = response.loglik(sites.anchor), jnp.zeros_like(sd)
    others = {name: values + zeros for name, values in response.others.items()}

    def add(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        (z,), log_weight = nodes.node(index)
        gap = sd * z
        loglik, pull_back = jax.vjp(lambda own: response._replace(others=own).loglik(sites.anchor + gap), others)
        mass = jnp.exp(loglik - peak - gap * (sites.slope - sites.weights * gap / 2) + log_weight - z * z / 2)
        score, curvature = response.derivatives(sites.anchor + gap)
        slope = score - sites.slope + sites.weights * gap
        terms = mass, mass * slope, mass * (curvature - sites.weights - slope**2), pull_back(mass)[0]
        return jax.tree.map(jnp.add, sums, terms)

    mass, *sums = jax.lax.fori_loop(0, nodes.size, add, (zeros, zeros, zeros, dict.fromkeys(others, zeros)))
    shift, second, gradient = jax.tree.map(lambda own: own / mass, sums)
    return peak + jnp.log(mass), shift, second + shift**2, gradient
