"""A chain of any order by quasi-Monte Carlo, as in `filters.sampling_filter`.

The Kalman filter's covariances do not depend on the responses, so they are found once for each link. A state holds,
for each draw, the means of the last p effects and then the draw's weight. All subjects share the draws, so the
probabilities of all series of responses still add up to one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from jaxmix.marginalized.integration.formulas import FAR
from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.tabulated.chains import Observed
from jaxmix.marginalized.tabulated.effects import companion
from jaxmix.marginalized.tabulated.layout import Layout, Level, Totals
from jaxmix.numerics.arrays import Floats

_TAILS = 1e-100, 1 - 1e-15


def _density(x: Floats) -> Floats:
    squares = np.square(x)
    squares *= -0.5
    squares -= np.log(2 * np.pi) / 2
    return np.exp(squares, out=squares)


def _times(matrix: Floats, cov: Floats) -> Floats:
    """Multiply along the first of two axes, in an array (links, p, p, draws)."""
    return (matrix @ cov.reshape(*cov.shape[:2], -1)).reshape(cov.shape)


class SampledChain:
    """`ends` holds each cell's interval, in which logistic noise − b must lie."""

    def __init__(self, layout: Layout, ends: Floats, effects: dict[str, Floats], rule: Rule) -> None:
        self.layout, self.uniforms, self.step = layout, rule.uniforms, companion(effects["garp"])
        # Mirror an interval that lies above zero, since the lower tail keeps its digits.
        self.sign = np.where(ends[0] + ends[1] > 0, -1.0, 1.0)
        self.ends = np.where(self.sign > 0, ends, -ends[::-1])
        (links, order), draws = effects["garp"].shape, rule.uniforms.shape[1]
        self.precision, self.gain = np.empty((links, draws)), np.empty((links, order, draws))
        self._carried, cov = [], np.zeros(0)
        for position, (span, parent) in enumerate(layout.generations):
            if position:
                self._carried.append(_times(self.step[span], parent.spread(cov)))
                cov = self.step[span, None] @ self._carried[-1]
            else:
                cov = np.zeros((span.stop, order, order, draws))
            cov[:, 0, 0] += effects["innovation"][span, None]
            self.precision[span] = 1 / np.sqrt(cov[:, 0, 0] + rule.noise_variances[position])
            gain = np.multiply(cov[:, 0], self.precision[span, None], out=self.gain[span])
            cov -= gain[:, :, None] * gain[:, None]
        self._by_gain, self._by_log_precision = np.zeros_like(self.gain), np.zeros_like(self.precision)
        self._by_end = np.zeros((len(layout.nodes_by_cell.index), 2))
        self._by_fork = np.zeros((len(layout.forks_by_link.index), order))

    def begin(self, level: Level) -> Floats:
        state = np.zeros((len(level.link), self.gain.shape[1] + 1, self.gain.shape[2]))
        state[:, -1] = 1.0
        return state

    def predict(self, state: Floats, scale: Floats, level: Level) -> tuple[Floats, Callable[[Floats], Floats]]:
        order = self.gain.shape[1]
        step = np.zeros((len(state), order + 1, order + 1))
        step[:, :-1, :-1], step[:, -1, -1] = self.step[level.link], scale
        # The last response needs only the current effect and the weight.
        step = step[:, [0, -1]] if level.is_last else step

        def pull_back(by_predicted: Floats) -> Floats:
            self._by_fork[level.forks] = np.matvec(state[:, :-1], by_predicted[:, 0])
            return step.mT @ by_predicted

        return step @ state, pull_back

    def observe(self, predicted: Floats, level: Level) -> Observed:
        span, draws = self.layout.generations[level.position].span, predicted.shape[2]
        link, sign = level.link[level.fork.index], self.sign[level.cell, None]
        (lower, upper), precision = self.ends[:, level.cell, None], self.precision[link]
        closed, mean, weight = np.flatnonzero(lower > -FAR), sign * predicted[:, 0], predicted[:, -1].copy()
        high, low = (upper + mean) * precision, (lower[closed] + mean[closed]) * precision[closed]
        inside, below = ndtr(high), ndtr(low)
        inside[closed] -= below
        predicted[:, -1] *= inside
        if not level.is_last:
            share, gain = 0.5 + sign * (self.uniforms[level.position] - 0.5), self.gain[link]
            cumulative = share * inside
            cumulative[closed] += below
            surprise = ndtri(np.clip(cumulative, *_TAILS))
            surprise *= -sign
            predicted[:, :-1] += gain * surprise[:, None]

        def pull_back(by_state: Any, by_mass: Floats) -> Floats:
            by_link = Totals(link - span.start, span.stop - span.start)
            by_state = np.zeros_like(predicted) if by_state is None else by_state
            by_state[:, -1] += by_mass[:, None] / draws
            by_inside = by_state[:, -1] * weight
            by_below = 0.0
            if not level.is_last:
                self._by_gain[span] = by_link(by_state[:, :-1] * surprise[:, None])
                by_cumulative = np.einsum("npd,npd->nd", by_state[:, :-1], gain) / _density(surprise)
                by_cumulative *= -sign * ((cumulative > _TAILS[0]) & (cumulative < _TAILS[1]))
                by_inside += by_cumulative * share
                by_below = by_cumulative[closed]
            by_high, by_low = by_inside * _density(high), (by_below - by_inside[closed]) * _density(low)
            by_end = self._by_end[level.nodes]
            by_end[closed, 0], by_end[:, 1] = np.vecdot(by_low, precision[closed]), np.vecdot(by_high, precision)
            stretch = by_high * high
            stretch[closed] += by_low * low
            self._by_log_precision[span] = by_link(stretch)
            by_high[closed] += by_low
            by_state[:, 0] += sign * by_high * precision
            by_state[:, -1] *= inside
            return by_state

        return predicted, predicted[:, -1].mean(axis=1), pull_back

    def slopes(self) -> tuple[Floats, dict[str, Floats]]:
        """The derivatives in `ends`, and in each link's autoregression."""
        by_garp, by_innovation = self.layout.forks_by_link(self._by_fork), np.empty(self.layout.links)
        by_cov = None
        for position, (span, parent) in reversed(list(enumerate(self.layout.generations))):
            gain, precision, by_gain = self.gain[span], self.precision[span], self._by_gain[span]
            if by_cov is None:
                by_cov = np.zeros((*gain.shape[:2], *gain.shape[1:]))
            by_gain -= 2 * np.einsum("lijd,ljd->lid", by_cov, gain)
            by_log_precision = self._by_log_precision[span] + np.einsum("lid,lid->ld", by_gain, gain)
            by_gain *= precision[:, None] / 2
            by_cov[:, 0] += by_gain
            by_cov[:, :, 0] += by_gain
            by_cov[:, 0, 0] -= by_log_precision * precision**2 / 2
            by_innovation[span] = by_cov[:, 0, 0].sum(axis=1)
            if position:
                by_garp[span] += 2 * np.matvec(self._carried[position - 1], by_cov[:, 0]).sum(axis=1)
                by_cov = parent(self.step[span, None].mT @ _times(self.step[span].mT, by_cov))
        by_end = self.layout.nodes_by_cell(self._by_end).T
        return np.where(self.sign > 0, by_end, -by_end[::-1]), {"garp": by_garp, "innovation": by_innovation}
