"""P(y | b) for each cell of a nominal response.

P(y = k | b) is exp(Δ_k) exp(b_k) over its sum. The rows of a link share exp(b), so every sum over the categories or the
nodes is a matrix product. For that the rows stand in blocks of one size, each with a single link.
"""

from typing import Any

import numpy as np

from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.tabulated.emissions import Emitted, Slopes, kept_excess, newton
from jaxmix.marginalized.tabulated.layout import Layout, Totals
from jaxmix.marginalized.tabulated.patterns import ranges
from jaxmix.numerics.arrays import Floats

_LONGEST_STEP = 4.0


class Multinomial:
    def __init__(self, layout: Layout) -> None:
        self.layout, sizes, count = layout, np.bincount(layout.row_link), layout.structure.categories
        self.width = min(sizes.max(), -(-2 * layout.rows // layout.links))
        blocks = -(-sizes // self.width)
        self.link = Totals(np.repeat(np.arange(layout.links), blocks), layout.links)
        self.place = ranges((np.cumsum(blocks) - blocks) * self.width, sizes)
        place, code = self.place[layout.cell_row], np.maximum(layout.cell_code, 0)
        self.by_row = Totals(place, blocks.sum() * self.width)
        self.by_odds = Totals(place // self.width * count + code, blocks.sum() * count)
        self.level_of_cell, self.missed = place * count + code, np.flatnonzero(layout.cell_code < 0)
        self._excess: Any = 0.0

    def __call__(self, logits: Floats, effects: dict[str, Floats], rule: Rule) -> Emitted:
        """A rule may have other nodes and weights for each dataset, along a first axis."""
        count, size = self.layout.structure.categories, rule.weights.shape[-1]
        own = self.layout.link_dataset[self.link.index] if rule.nodes.ndim > 2 else ...
        nodes, weights = rule.nodes[own], rule.weights[own][..., None, :]
        marginal = np.zeros((self.by_row.size, count - 1))
        marginal[self.place] = logits
        marginal = marginal.reshape(-1, self.width, count - 1)
        odds = np.ones((len(marginal), count, size))
        np.exp(self.link.spread(effects["factor"]) @ nodes, out=odds[:, :-1])
        weighted, (one, other) = odds * weights, np.tril_indices(count - 1)
        products = np.empty((len(odds), len(one), size))
        for k in range(count - 1):
            np.multiply(weighted[:, k, None], odds[:, : k + 1], out=products[:, k * (k + 1) // 2 :][:, : k + 1])
        pair = np.zeros((count - 1, count - 1), int)
        pair[one, other] = pair[other, one] = np.arange(len(one))
        baseline, squares = np.empty((2, len(odds), self.width, size))

        def averages(delta: Floats) -> tuple[Floats, ...]:
            """exp(Δ), the marginal probabilities, and their derivatives in Δ. It leaves P(baseline | b) in place."""
            level = np.concatenate([np.exp(delta), np.ones((*delta.shape[:2], 1))], axis=-1)
            np.divide(1.0, np.matmul(level, odds, out=baseline), out=baseline)
            mean, own = level * (baseline @ weighted.mT), level[..., :-1]
            together = own[..., None] * (np.square(baseline, out=squares) @ products.mT)[..., pair] * own[..., None, :]
            return level, mean, mean[..., :-1, None] * np.eye(count - 1) - together

        def step(delta: Floats) -> Floats:
            _, mean, curvature = averages(delta)
            full = _solve(curvature, _softmax_slope(mean, np.log(mean[..., :-1] / mean[..., -1:]) - marginal))
            return full / np.maximum(np.abs(full).max(axis=-1, keepdims=True) / _LONGEST_STEP, 1.0)

        delta = newton(step, marginal + self._excess)
        self.delta, self._excess = delta.reshape(-1, count - 1)[self.place], kept_excess(delta - marginal)
        level, mean, curvature = averages(delta)
        emission = odds.reshape(-1, size).take(self.by_odds.index, axis=0)
        emission *= self.by_row.spread(baseline.reshape(-1, size))
        emission *= level.ravel()[self.level_of_cell, None]
        emission[self.missed] = 1.0

        def pull_back(mass: Floats) -> Slopes:
            mass[self.missed] = 0.0
            subjects = np.bincount(self.level_of_cell, mass @ np.ones(size), level.size).reshape(level.shape)
            share = self.by_row(mass).reshape(baseline.shape) * baseline
            multiplier = _solve(curvature, (subjects - level * (share @ odds.mT))[..., :-1])
            # Δ moves with b so as to hold the marginal probabilities, which the multipliers account for.
            tilted = multiplier * level[..., :-1]
            held = tilted @ odds[:, :-1]
            held *= squares
            by_effect = (tilted.mT @ baseline - level[..., :-1].mT @ held) * weights + level[..., :-1].mT @ share
            by_effect = self.by_odds(mass).reshape(odds.shape)[:, :-1] - by_effect * odds[:, :-1]
            by_logit = _softmax_slope(mean, multiplier).reshape(-1, count - 1)[self.place]
            return by_logit, {"factor": self.link(by_effect @ nodes.mT)}

        return emission, pull_back


def _softmax_slope(probability: Floats, change: Floats) -> Floats:
    """How the probabilities but the baseline's move with a change of their logits."""
    own = probability[..., :-1]
    return own * (change - np.sum(own * change, axis=-1, keepdims=True))


def _solve(matrix: Floats, vector: Floats) -> Floats:
    """Gauss-Jordan elimination for positive definite matrices. A singular one gives NaN, where LAPACK stops all."""
    rows = np.moveaxis(np.concatenate([matrix, vector[..., None]], axis=-1), (-2, -1), (0, 1)).copy()
    for k in range(len(rows)):
        pivot = rows[k] / rows[k, k]
        rows -= rows[:, k, None] * pivot
        rows[k] = pivot
    return np.moveaxis(rows[:, -1], 0, -1)
