"""Maximum likelihood for one dataset: pure JAX, with failure as a status code."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmix.marginalized.fitting.records import LONGEST_STEP, PROBE, TOLERANCE, Controls, Estimate
from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.integration.structure import Structure, Visits, Wiring
from jaxmix.marginalized.likelihood import visit_logliks
from jaxmix.numerics.batching import map_lanes
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.linalg import inverse_and_logdet
from jaxmix.numerics.optimize import Minimum, minimize, minimize_lbfgs

_SEARCH, _CHECK, _FIRST_PROBE = 1, 2, 3


class Tier(NamedTuple):
    """Subjects of like length, in arrays of shape (blocks, visits, lanes). Only the first `blocks` are in use.

    `subject` numbers the subjects within the tier, and `rules` stacks a rule and its companion.
    """

    first: Any
    gap: Any
    draw: Any
    subject: Any
    blocks: Any
    rules: Rule


class Dataset(NamedTuple):
    """Each tier's `columns` and `response`, the first θ, and a first inverse information, or zeros if none is known.

    `leader` names for each parameter the one whose probe gives its information, and is −1 for the padding of θ.
    """

    columns: Sequence[Any]
    response: Sequence[Any]
    start: Any
    curvature: Any
    leader: Any


class _Progress(NamedTuple):
    """`slopes` holds, for each tier, the derivatives in every visit's predictors at the end of the search."""

    stage: Array
    state: Estimate
    slopes: list[Array]


def estimate(
    structure: Structure, tiers: Sequence[Tier], wiring: Wiring, controls: Controls, dataset: Dataset
) -> Estimate:
    """Maximize the likelihood by BFGS, measure the integration error, and find the observed information.

    Every stage is a call of `minimize` in one loop, so the likelihood is compiled once. The first evaluates the
    subjects' scores, whose outer products start BFGS off; the second searches; the third evaluates the companion rule;
    and each further one is a probe, which differences the exact score in one parameter.
    """
    size = len(dataset.start)
    leads = dataset.leader == np.arange(size)
    probe_stage = jnp.where(leads, _CHECK + jnp.cumsum(leads), -1)

    def by_subject(rows: Sequence[Array]) -> Array:
        sums = [
            jax.ops.segment_sum(each.reshape(tier.subject.size, -1), tier.subject.ravel(), tier.subject.size)
            for tier, each in zip(tiers, rows, strict=True)
        ]
        return jnp.concatenate(sums)

    def visit_scores(slopes: Sequence[Array]) -> list[Array]:
        return [x * (slope @ wiring.slot.T) for x, slope in zip(dataset.columns, slopes, strict=True)]

    def keep(state: Estimate, found: Minimum, *_: Any) -> Estimate:
        logliks, slopes, sds = zip(*found.aux, strict=True)
        scores = by_subject(visit_scores(slopes))
        seen = jnp.concatenate([sd.ravel() for sd in sds])
        return state._replace(
            theta=found.x,
            subject_logliks=by_subject(logliks)[:, 0],
            score=-found.gradient,
            subject_scores=scores @ wiring.placement,
            sd_range=jnp.stack([jnp.min(jnp.where(seen > 0, seen, jnp.inf)), jnp.max(seen)]),
            evaluations=found.evaluations,
        )

    def check(state: Estimate, found: Minimum, *_: Any) -> Estimate:
        # The subjects' errors may cancel by luck, so their root sum of squares is a floor.
        errors = by_subject([logliks for logliks, _, _ in found.aux])[:, 0] - state.subject_logliks
        error = jnp.maximum(jnp.abs(errors.sum()), jnp.linalg.norm(errors)) / 2**0.5
        error = jnp.where(jnp.isfinite(found.value) & jnp.isfinite(error), error, jnp.inf)
        return state._replace(error=error, score_error=(found.gradient + state.score) / 2**0.5)

    def probe(state: Estimate, found: Minimum, step: Array, slopes: Sequence[Array]) -> Estimate:
        def for_followers() -> Array:
            # A covariate of the subject moves its predictor as the intercept does, times the covariate's value.
            changes = visit_scores([before - after for before, (_, after, _) in zip(slopes, found.aux, strict=True)])
            products = [jnp.einsum("bvli,bvlj->ij", *pair) for pair in zip(changes, dataset.columns, strict=True)]
            return wiring.placement.T @ sum(products) @ wiring.placement

        served = dataset.leader == jnp.argmax(step)
        followed = jax.lax.cond(jnp.any(served & ~leads), for_followers, lambda: state.information)
        change = jnp.where(leads, (found.gradient + state.score)[:, None], followed)
        columns = jnp.where(jnp.isfinite(found.value), change, jnp.nan) / step.sum()
        return state._replace(information=jnp.where(served, columns, state.information))

    def first_curvature(state: Estimate) -> Array:
        # The scores in ρ's angle vanish at ρ = ±1, where the bend of the sine is all the curvature there is.
        is_angle = structure.split(wiring.placement.T @ wiring.slot).get("rho", np.zeros((1, 1)))[:, 0]
        bend = is_angle * jnp.abs(state.score * jnp.tan(state.theta))
        return inverse_and_logdet(state.subject_scores.T @ state.subject_scores + jnp.diag(1 + bend))[0]

    def advance(carry: _Progress) -> _Progress:
        stage, state, slopes = carry
        step = jnp.where(probe_stage == stage, PROBE / jnp.sqrt(1 + jnp.sum(state.subject_scores**2, axis=0)), 0.0)
        curvature = jax.lax.cond(
            (stage == _SEARCH) & (dataset.curvature[0, 0] == 0),
            lambda: first_curvature(state),
            lambda: dataset.curvature,
        )
        rules = [jax.tree.map(lambda pair: pair[(stage == _CHECK).astype(int)], tier.rules) for tier in tiers]
        found = minimize(
            lambda theta: _objective(structure, tiers, rules, wiring, controls.ceiling, dataset, theta),
            state.theta + step,
            curvature,
            tolerance=TOLERANCE,
            max_evaluations=jnp.where(stage == _SEARCH, controls.max_evaluations, 1),
            max_step=LONGEST_STEP,
            has_aux=True,
        )
        action = jnp.clip(stage, _SEARCH, _FIRST_PROBE) - _SEARCH
        state = jax.lax.switch(action, [keep, check, probe], state, found, step, slopes)
        slopes = [jnp.where(stage == _SEARCH, new, old) for (_, new, _), old in zip(found.aux, slopes, strict=True)]
        return _Progress(stage + 1, state, slopes)

    def unfinished(carry: _Progress) -> Array:
        wanted = (carry.stage <= probe_stage.max()) & (
            carry.state.error <= controls.enough_for(carry.state.sd_range[1])
        )
        return (carry.stage < _FIRST_PROBE) | wanted

    vector, matrix, count = jnp.zeros(size), jnp.zeros((size, size)), jnp.zeros((), jnp.int32)
    logliks = jnp.zeros(sum(tier.subject.size for tier in tiers))
    scores = jnp.zeros((len(logliks), size))
    first = Estimate(dataset.start, logliks, vector, scores, matrix, jnp.zeros(()), vector, jnp.zeros(2), count)
    slopes = [jnp.zeros((*tier.subject.shape, wiring.slot.shape[1])) for tier in tiers]
    return jax.lax.while_loop(
        unfinished, advance, _Progress(count + (dataset.curvature[0, 0] > 0), first, slopes)
    ).state


def second_try(
    structure: Structure, tiers: Sequence[Tier], wiring: Wiring, controls: Controls, dataset: Dataset
) -> Array:
    """Where Optax's L-BFGS ends, for a dataset on which BFGS failed. The root of `curvature` scales its steps."""
    rules = [jax.tree.map(lambda pair: pair[0], tier.rules) for tier in tiers]
    objective = partial(_objective, structure, tiers, rules, wiring, controls.ceiling, dataset)
    variances, axes = jnp.linalg.eigh(dataset.curvature)
    root = axes * jnp.sqrt(jnp.maximum(variances, 0.0))
    return dataset.start + root @ minimize_lbfgs(lambda u: objective(dataset.start + root @ u)[0], 0 * dataset.start)


def _objective(
    structure: Structure,
    tiers: Sequence[Tier],
    rules: Sequence[Rule],
    wiring: Wiring,
    ceiling: Array,
    dataset: Dataset,
    theta: Array,
) -> tuple[Array, list[tuple[Array, Array, Array]]]:
    """Minus the penalized log-likelihood, to first order in θ, with what `_differentiate` gives for each tier."""
    total, details = jnp.zeros(()), []
    for tier, rule, columns, response in zip(tiers, rules, dataset.columns, dataset.response, strict=True):
        predictors = columns @ wiring.coefficients(theta)
        fixed = jax.lax.stop_gradient(predictors)
        value, (logliks, slopes, sd) = _differentiate(structure, tier, rule, ceiling, fixed, response)
        total += value + jnp.vdot(slopes, predictors - fixed)
        details.append((logliks, slopes, sd))
    return -total, details


def _differentiate(
    structure: Structure, tier: Tier, rule: Rule, ceiling: Array, predictors: Array, response: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """The penalized total and, for each visit, its log-likelihood, the slopes in its predictors and its sd.

    Each block is differentiated while it is in the cache, so memory does not grow with nodes × subjects.
    """

    def penalized(block: Array, visits: Visits) -> tuple[Array, tuple[Array, Array]]:
        logliks, sd = visit_logliks(structure, structure.split(block), visits, rule)
        sd = jnp.where(visits.response >= 0, sd, 0.0)
        return jnp.sum(logliks - jnp.log(jnp.maximum(sd / ceiling, 1.0)) ** 2), (logliks, sd)

    def add(index: Array, state: Any) -> Any:
        visits = Visits(response[index], tier.first[index], tier.gap[index], tier.draw[index])
        (value, (logliks, sd)), slopes = jax.value_and_grad(penalized, has_aux=True)(predictors[index], visits)
        filled = tuple(whole.at[index].set(part) for whole, part in zip(state[1], (logliks, slopes, sd), strict=True))
        return state[0] + value, filled

    zeros = jnp.zeros(response.shape)
    return jax.lax.fori_loop(0, tier.blocks, add, (jnp.zeros(()), (zeros, jnp.zeros_like(predictors), zeros)))


def _estimate_all(
    structure: Structure, tiers: Sequence[Tier], wiring: Wiring, controls: Controls, datasets: Dataset
) -> Estimate:
    return map_lanes(partial(estimate, structure, tiers, wiring, controls), datasets, lanes=1)


estimate_kernel = compiled(_estimate_all, static=["structure"], many_small=True)
second_try_kernel = compiled(second_try, static=["structure"], many_small=True)
