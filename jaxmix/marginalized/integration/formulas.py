"""Formulas that the compiled likelihood and the tabulated one share. They take NumPy or JAX arrays."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxmix.marginalized.integration.structure import Structure
from jaxmix.numerics.arrays import AnyArray, namespace

Predictors = Mapping[str, AnyArray]

FAR = 1e4
"""The open end of a category's interval: beyond every effect, yet finite so that derivatives stay so."""
# Beyond these logits, exponentials overflow, and Δ's equations are singular for want of a baseline category.
_MOST_LOGIT, _MOST_OVER_BASELINE = 150.0, 20.0
# expit(x) is close to Φ(x √0.346), so averaging over N(0, σ²) shrinks a logit by about √(1 + 0.346 σ²).
_SHRINKAGE = 0.346


def clip_logits(structure: Structure, predictors: Predictors, response: AnyArray) -> tuple[Predictors, AnyArray]:
    """Pull in extreme logits, and return how much that raises the log probability of each response.

    So far out, a rare category's probability given b is proportional to exp(−|logit|), and a common one's is 1.
    """
    mean, xp = predictors["mean"], namespace(predictors["mean"], response)
    if structure.family == "nominal":
        top = xp.maximum(mean.max(axis=-1, keepdims=True), 0.0)
        raised, baseline = xp.maximum(top - _MOST_LOGIT - mean, 0.0), xp.maximum(top - _MOST_OVER_BASELINE, 0.0)
        chosen = response[..., None] == np.arange(structure.categories)
        beyond = xp.sum(chosen * xp.concatenate([raised, baseline], axis=-1), axis=-1)
        return {**predictors, "mean": mean + raised - baseline}, beyond
    clipped = xp.clip(mean, -_MOST_LOGIT, _MOST_LOGIT)
    excess = (mean - clipped)[..., 0]
    rising, falling = (1, 0) if structure.family == "binary" else (0, structure.categories - 1)
    is_rare = (response >= 0) & (response != xp.where(excess > 0, rising, falling))
    return {**predictors, "mean": clipped}, xp.where(is_rare, xp.abs(excess), 0.0)


def cumulative_logits(predictors: Predictors) -> AnyArray:
    """The marginal logits: for an ordinal response, one at each cut-point."""
    if "log_spacing" not in predictors:
        return predictors["mean"]
    spacing = namespace(predictors["log_spacing"]).exp(predictors["log_spacing"])
    size = spacing.shape[-1]
    logits = predictors["mean"] + spacing @ np.tri(size + 1, size, -1).T
    return logits + predictors["departure"] @ np.eye(size, size + 1, 1) if "departure" in predictors else logits


def first_guess(logit: AnyArray, variance: AnyArray) -> AnyArray:
    """A guess at Δ, which undoes the shrinkage. In the far tails averaging only shifts the logit, by σ²/2."""
    xp = namespace(logit, variance)
    stretch = logit * (xp.sqrt(1 + _SHRINKAGE * variance) - 1)
    return logit + xp.clip(stretch, -variance / 2, variance / 2)


def lattice_step(
    state: Sequence[AnyArray], garp: AnyArray, innovation: AnyArray
) -> tuple[list[AnyArray], tuple[AnyArray, ...]]:
    """One step of b_t = φ₁ b_(t−1) + φ₂ b_(t−2) + e_t. `garp` holds φ₁ and perhaps φ₂.

    The state is sd(b_(t−1)), and the `slope` and `rest` with which b_(t−2) is slope b_(t−1) plus an independent part of
    standard deviation `rest`. Returns the next state; the parts of sd(b_t) along b_(t−1) and across it; and
    Corr(b_t, b_(t−2) | b_(t−1)).
    """
    xp, (before, slope, rest) = namespace(innovation, *state), state
    second = garp[..., 1] if garp.shape[-1] > 1 else 0.0
    carried, fresh = (garp[..., 0] + second * slope) * before, xp.sqrt((second * rest) ** 2 + innovation)
    sd = xp.sqrt(carried**2 + fresh**2)
    return [sd, carried * before / sd**2, before * fresh / sd], (carried, fresh, second * rest / fresh)
