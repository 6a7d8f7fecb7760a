"""The conditional modes of the random effects: those most probable given a subject's responses.

Every dependence is a linear state-space model, so Newton's step for all subjects is one pass of a smoother. It inverts
no covariance, and so holds at σ = 0 and ρ = ±1.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.errors import ModelError
from jaxmix.marginalized.design.panel import Panel
from jaxmix.marginalized.fitting.integrator import Integrator
from jaxmix.marginalized.integration.structure import Structure
from jaxmix.numerics.arrays import Floats, Ints

_MOST_STEPS = 200
_SETTLED = 1e-9


class _Chain(NamedTuple):
    """At each step, state = `carry` @ the state before + noise of the covariance `fresh`, and b = `loading` @ state."""

    carry: Floats
    fresh: Floats
    loading: Floats


def conditional_modes(integrator: Integrator, theta: Floats, codes: Ints) -> tuple[Floats, Floats]:
    """The modes and their standard deviations, each of shape (steps, axes). `codes` are the responses by step."""
    parameters, structure, panel = integrator.parameters, integrator.structure, integrator.panel
    if not structure.has_effects:
        raise ModelError("This dependence has no random effect. RandomIntercept, AR1 and Cholesky have one.")
    predictors = integrator.predictors(parameters.matrix(parameters.terms.columns), theta)
    delta, parts = integrator.delta_and_sd(predictors)[0][0], structure.split(predictors[0, :-1])
    if "transition" in parts:
        delta = delta + parts["transition"] * ((np.roll(codes, 1) == 1) & (panel.position > 0))[:, None]
    chain, modes = _chain(structure, panel, parts), np.zeros((len(panel), structure.axes))
    for _ in range(_MOST_STEPS):
        slope, curvature = _derivatives(structure.family, delta + modes, codes)
        target, variance = _smooth(chain, panel, slope + np.matvec(curvature, modes), curvature)
        size = 2 * np.maximum.reduceat(np.abs(target - modes).max(axis=1), panel.starts) + 1e-300
        # A logit's curvature changes by at most a factor exp(size) along the step, so this share of it always gains.
        modes += (np.log1p(size) / size)[panel.subject, None] * (target - modes)
        if size.max() < _SETTLED:
            break
    return modes, np.sqrt(np.maximum(variance, 0.0))


def labelled(integrator: Integrator, values: Floats, frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A row for each subject if the effect is shared, and otherwise for each subject and time."""
    structure, panel, categories = integrator.structure, integrator.panel, integrator.parameters.categories
    columns = list(categories.labels[:-1]) if structure.family == "nominal" else ["Intercept"]
    if structure.is_shared:
        return {panel.group: pd.DataFrame(values[panel.starts], panel.labels, columns)}
    made = panel.row >= 0
    index = pd.MultiIndex.from_frame(frame[[*panel.keys, panel.time]].iloc[panel.row[made]])
    return {panel.group: pd.DataFrame(values[made], index, columns)}


def _chain(structure: Structure, panel: Panel, parts: dict[str, Floats]) -> _Chain:
    later = (panel.position > 0)[:, None, None]
    if structure.kind == "cholesky":
        newest = np.eye(1, structure.order)
        carry = newest.T * parts["garp"][:, None] + np.eye(structure.order, k=-1)
        fresh = np.exp(parts["log_innovation_variance"])[..., None] * newest.T * newest
        return _Chain(later * carry, fresh, np.broadcast_to(newest, (len(panel), *newest.shape)))
    identity, factor = np.eye(structure.axes), np.zeros((structure.axes,) * 2)
    factor[np.tril_indices(structure.axes)] = parts["factor"][0] if "factor" in parts else 1.0
    correlation = 1.0 * later
    if "rho" in parts:
        correlation *= (structure.rho(np.sin(parts["rho"])) ** panel.gap[:, None])[..., None]
    return _Chain(correlation * identity, (1 - correlation**2) * identity, np.exp(parts["log_sd"])[..., None] * factor)


def _derivatives(family: str, logits: Floats, codes: Ints) -> tuple[Floats, Floats]:
    """The slope of log P(y | b) in b, and minus its curvature. Both are zero at a missed visit."""
    seen, size = (codes >= 0)[:, None], logits.shape[1]
    if family == "nominal":
        p = seen * special.softmax(np.pad(logits, [(0, 0), (0, 1)]), axis=1)[:, :-1]
        return (codes[:, None] == np.arange(size)) - p, p[..., None] * (np.eye(size) - p[:, None])
    # A binary 1 is the lower category, since its probability rises with the logit.
    category = np.where(codes < 0, 0, 1 - codes if family == "binary" else codes)
    cumulative = np.pad(special.expit(logits), [(0, 0), (1, 1)], constant_values=(0, 1))
    beside = np.take_along_axis(cumulative, category[:, None] + np.arange(2), axis=1)
    return seen * (1 - beside.sum(1, keepdims=True)), (seen * (beside * (1 - beside)).sum(1, keepdims=True))[..., None]


def _smooth(chain: _Chain, panel: Panel, linear: Floats, curvature: Floats) -> tuple[Floats, Floats]:
    """The mean and variance of each b under the chain's prior times Π exp(linear' b − b' curvature b / 2)."""
    carry, fresh, loading = chain
    by_position = np.split(np.argsort(panel.position, kind="stable"), np.cumsum(np.bincount(panel.position))[:-1])
    # Backwards, gather what a step and all later ones say of its state. A first step carries nothing further back.
    precision, shift = loading.mT @ curvature @ loading, np.matvec(loading.mT, linear)
    shrink = np.empty_like(fresh)
    for steps in reversed(by_position):
        shrink[steps] = np.linalg.inv(np.eye(fresh.shape[-1]) + fresh[steps] @ precision[steps])
        back = (shrink[steps] @ carry[steps]).mT
        precision[steps - 1] += back @ precision[steps] @ carry[steps]
        shift[steps - 1] += np.matvec(back, shift[steps])
    carry, cov = shrink @ carry, shrink @ fresh
    mean = np.matvec(cov, shift)
    for steps in by_position[1:]:
        mean[steps] += np.matvec(carry[steps], mean[steps - 1])
        cov[steps] += carry[steps] @ cov[steps - 1] @ carry[steps].mT
    return np.matvec(loading, mean), np.sum((loading @ cov) * loading, axis=-1)
