"""The likelihood of a marginalized model, as pure functions that work under `jit`, `grad`, `hessian` and `vmap`.

`predictors` maps each of `structure.slots` to an array of shape (visits, lanes, width):

| Slot | Meaning |
| --- | --- |
| `mean` | The marginal logit; for an ordinal response that of the first category; for a nominal one each logit |
| `log_spacing` | The logarithms of the distances between the cut-points |
| `departure` | What the terms without proportional odds add to each cumulative logit after the first |
| `log_sd` | log σ; for a nominal response the logarithm of a multiplier of `factor` |
| `factor` | The lower triangle, by rows, of L in Σ = L L' |
| `rho` | The angle whose sine gives the AR(1) correlation, by `structure.rho` |
| `garp`, `log_innovation_variance` | The autoregressive parameters by lag, and log Var(e_t) |
| `transition` | γ, the effect of the previous response |
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.marginalized.integration import filters
from jaxmix.marginalized.integration.delta import (
    conditional_probability,
    logistic_delta,
    multinomial_delta,
    outer,
    transition_delta,
)
from jaxmix.marginalized.integration.formulas import FAR, clip_logits, cumulative_logits
from jaxmix.marginalized.integration.rules import Rule, Rung, make_rule
from jaxmix.marginalized.integration.structure import Structure, Visits
from jaxmix.numerics.precision import pure

__all__ = ["Rung", "Structure", "Visits", "delta_and_sd", "loglik", "make_rule", "visit_logliks"]

Predictors = Mapping[str, Array]

_YES: Any = np.array(True)


def loglik(structure: Structure, predictors: Predictors, visits: Visits, rule: Rule) -> Array:
    """Σ_subjects log ∫ Π_t P(y_t | Δ_t + b_t) dN(b), where each Δ_t gives y_t its marginal probability."""
    return jnp.sum(visit_logliks(structure, predictors, visits, rule)[0])


@pure
def visit_logliks(structure: Structure, predictors: Predictors, visits: Visits, rule: Rule) -> tuple[Array, Array]:
    """Return log P(y_t | the subject's earlier responses) and the largest sd of b_t, each of shape (visits, lanes)."""
    if structure.kind == "independence":
        return _independent_logliks(structure, predictors, visits.response), jnp.zeros(visits.response.shape)
    rule = jax.tree.map(jnp.asarray, rule)
    observed = visits.response >= 0
    predictors, beyond = clip_logits(structure, predictors, visits.response)
    if structure.family == "nominal":
        emission, sd = _nominal_emission(structure, predictors, visits.response, rule)
        sd = sd.max(axis=-1)
    elif "transition" in predictors:
        emission, _, sd = _transition_emission(predictors, visits, rule)
    else:
        sd, *steps = _scalar_effect(structure, predictors, visits.first)
        if structure.order > 2:
            lower, upper = _interval(structure, predictors, visits.response, sd, rule)
            innovation = jnp.exp(predictors["log_innovation_variance"][..., 0])
            chain = (predictors["garp"], innovation, visits.draw)
            return jnp.log(filters.sampling_filter(lower, upper, visits.first, *chain, rule)) - beyond, sd
        emission = _cumulative_emission(structure, predictors, visits.response, sd, rule)
    emission = jnp.where(observed[..., None], emission, 1.0)

    if structure.kind == "ar1":
        rho = structure.rho(jnp.sin(predictors["rho"][..., 0]))
        markov = filters.mirrored_filter if structure.axes == 1 else filters.markov_filter
        probability = markov(emission, visits.first, rho, visits.gap, rule)
    elif structure.order == 1:
        probability = filters.mirrored_filter(emission, visits.first, jnp.cos(steps[0]), jnp.ones_like(sd), rule)
    elif structure.order == 2:
        probability = filters.pair_filter(emission, visits.first, steps[0], steps[1], rule)
    else:
        probability = filters.shared_filter(emission, visits.first, rule)
    return jnp.log(probability) - beyond, sd


@pure
def delta_and_sd(structure: Structure, predictors: Predictors, visits: Visits, rule: Rule) -> tuple[Array, Array]:
    """Return Δ, of shape (visits, lanes, categories − 1), and sd(b_t), of shape (visits, lanes, axes)."""
    if structure.kind == "independence":
        return cumulative_logits(predictors), jnp.zeros_like(predictors["mean"])
    if structure.family == "nominal":
        odds, sd = _nominal_effect(structure, predictors, rule)
        return multinomial_delta(predictors["mean"], odds, rule.weights), sd
    if "transition" in predictors:
        _, delta, sd = _transition_emission(predictors, visits, rule)
        return delta[..., None], sd[..., None]
    sd = _scalar_effect(structure, predictors, visits.first)[0][..., None]
    return logistic_delta(cumulative_logits(predictors), sd, rule.nodes[0], rule.weights), sd


def _scalar_effect(structure: Structure, predictors: Predictors, first: Array) -> tuple[Array, ...]:
    """sd(b_t), followed for a Cholesky model of order 1 or 2 by the steps of its lattice."""
    if structure.kind != "cholesky":
        return (jnp.exp(predictors["log_sd"][..., 0]),)
    chain = (predictors["garp"], jnp.exp(predictors["log_innovation_variance"][..., 0]), first)
    return filters.lattice(*chain) if structure.order <= 2 else (filters.autoregressive_sd(*chain),)


def _independent_logliks(structure: Structure, predictors: Predictors, response: Array) -> Array:
    """log P(y_t) by the marginal model alone."""
    logits, chosen = cumulative_logits(predictors), response[..., None] == np.arange(structure.categories)
    zero = jnp.zeros_like(logits[..., :1])
    if structure.family != "ordinal":
        logits = jnp.concatenate([zero, logits] if structure.family == "binary" else [logits, zero], axis=-1)
        return jnp.sum(chosen * jax.nn.log_softmax(logits), axis=-1)
    ends, far = jnp.concatenate([zero - FAR, logits, zero + FAR], axis=-1), FAR * (response < 0)
    lower, upper = jnp.sum(chosen * ends[..., :-1], axis=-1) - far, jnp.sum(chosen * ends[..., 1:], axis=-1) + far
    return jax.nn.log_sigmoid(upper) + jax.nn.log_sigmoid(-lower) + jnp.log(-jnp.expm1(lower - upper))


def _interval(
    structure: Structure, predictors: Predictors, response: Array, sd: Array, rule: Rule
) -> tuple[Array, Array]:
    """(Δ_(y−1), Δ_y): only the two cut-points beside a response matter, however many categories there are."""
    logits, last = cumulative_logits(predictors), structure.categories - 1
    # A binary 1 is the lower category, since its probability rises with the logit.
    category = jnp.where(response < 0, -1, 1 - response) if structure.family == "binary" else response
    if last > 1:
        beside = jnp.clip(category[..., None] + np.array([-1, 0]), 0, last - 1)
        logits = jnp.sum(jnp.where(beside[..., None] == np.arange(last), logits[..., None, :], 0.0), axis=-1)
    delta = logistic_delta(logits, sd[..., None], rule.nodes[0], rule.weights)
    is_open = (category < 0) | (category == last)
    return jnp.where(category <= 0, -FAR, delta[..., 0]), jnp.where(is_open, FAR, delta[..., -1])


def _cumulative_emission(structure: Structure, predictors: Predictors, response: Array, sd: Array, rule: Rule) -> Array:
    nodes = rule.nodes[0]
    if structure.family == "binary":
        delta = logistic_delta(predictors["mean"][..., 0], sd, nodes, rule.weights)
        return conditional_probability(response == 1, delta, sd, nodes)
    lower, upper = _interval(structure, predictors, response, sd, rule)
    # expit(u) − expit(l) = expit(u) (1 − expit(l)) (1 − exp(l − u)), which has no cancellation.
    below, above = conditional_probability(_YES, upper, sd, nodes), conditional_probability(~_YES, lower, sd, nodes)
    return below * above * -jnp.expm1(lower - upper)[..., None]


def _nominal_effect(structure: Structure, predictors: Predictors, rule: Rule) -> tuple[list[Array], Array]:
    """Each entry of exp(L z) at the nodes, of shape (visits, lanes, nodes), and the standard deviations."""
    rows = jnp.split(jnp.exp(predictors["log_sd"]) * predictors["factor"], np.arange(1, structure.axes).cumsum(), -1)
    odds = [jnp.exp(sum(outer(row[..., j], rule.nodes[j]) for j in range(row.shape[-1]))) for row in rows]
    return odds, jnp.sqrt(jnp.stack([jnp.sum(row**2, axis=-1) for row in rows], axis=-1) + 1e-300)


def _nominal_emission(structure: Structure, predictors: Predictors, response: Array, rule: Rule) -> tuple[Array, Array]:
    odds, sd = _nominal_effect(structure, predictors, rule)
    level = jnp.exp(multinomial_delta(predictors["mean"], odds, rule.weights))
    scaled = [level[..., k, None] * each for k, each in enumerate(odds)]
    chosen = jnp.ones_like(scaled[0])
    for k, each in enumerate(scaled):
        chosen = jnp.where(response[..., None] == k, each, chosen)
    return chosen / sum(scaled, 1.0), sd


def _transition_emission(predictors: Predictors, visits: Visits, rule: Rule) -> tuple[Array, Array, Array]:
    """P(y_t | y_(t−1), b) at the nodes, Δ and σ. Δ_t needs P(y_(t−1) = 1 | b), so the visits are taken in turn."""
    logit, gamma = predictors["mean"][..., 0], predictors["transition"][..., 0]
    sd = jnp.exp(predictors["log_sd"][..., 0]) if "log_sd" in predictors else jnp.zeros_like(logit)
    nodes = rule.nodes[0]

    def step(state: tuple[Array, Array], visit: tuple[Array, ...]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        logit, gamma, sd, response, begins = visit
        previous, lagged = jnp.where(begins[:, None], 0.0, state[0]), state[1] & ~begins
        delta = transition_delta(logit, gamma, sd[:, None] * nodes, previous, rule.weights)
        after_one, after_zero = (conditional_probability(_YES, each, sd, nodes) for each in (delta + gamma, delta))
        current = previous * after_one + (1 - previous) * after_zero
        missed = response < 0
        return (jnp.where(missed[:, None], previous, current), jnp.where(missed, lagged, response == 1)), (
            delta,
            lagged,
        )

    start = (jnp.zeros((logit.shape[1], len(nodes))), jnp.zeros(logit.shape[1], bool))
    delta, lagged = jax.lax.scan(step, start, (logit, gamma, sd, visits.response, visits.first))[1]
    return conditional_probability(visits.response == 1, delta + gamma * lagged, sd, nodes), delta, sd
