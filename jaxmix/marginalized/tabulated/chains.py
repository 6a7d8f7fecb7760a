"""Integrating the effects out: all at once where a subject has one, and otherwise down the tree of the visits.

A filter returns the log-likelihood of each pattern. Its pullback is that of their sum over the subjects.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from scipy.linalg.blas import dger

from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.tabulated.grids import Waves
from jaxmix.marginalized.tabulated.layout import Layout, Level
from jaxmix.numerics.arrays import Floats

Filtered = tuple[Floats, Callable[[], tuple[Floats, dict[str, Floats]]]]
Observed = tuple[Floats, Floats, Callable[[Floats | None, Floats], Floats]]

_NEAR_UNDERFLOW = 1e-250
_PRODUCTS_PER_LOG, _MOST_FACTORS = 6, 32
# A mode that shrinks by more than exp of this in one step is left out.
_VANISHING = -30.0


def shared_filter(layout: Layout, emission: Floats, rule: Rule) -> Filtered:
    """One random effect for all of a subject's visits."""
    counts, transposed = layout.cell_counts
    weights = rule.weights if rule.weights.ndim == 1 else rule.weights[layout.dataset if len(rule.weights) > 1 else 0]
    # Cut-points that cross give a negative probability. A dense product would spread a NaN to the other datasets.
    if (failed := ~(emission[:, 0] >= 0)).any():
        emission = np.where(failed[:, None], 1.0, emission)
    # A logarithm takes as long as several products, so it pays only where the patterns share their cells.
    if _PRODUCTS_PER_LOG * layout.cells > len(layout.cell) and len(layout.by_position) <= _MOST_FACTORS:
        joint = emission[layout.cell[layout.starts]]
        for visits in layout.by_position[1:]:
            joint[slice(None) if len(visits) == len(joint) else layout.visit_pattern[visits]] *= emission[
                layout.cell[visits]
            ]
    else:
        joint = counts @ _logarithm(emission)
        np.exp(joint, out=joint)
    total, top = _average(joint, weights), np.zeros(len(joint))
    if (total < _NEAR_UNDERFLOW).any():
        joint = counts @ _logarithm(emission)
        top = joint.max(axis=1)
        total = _average(np.exp(joint - top[:, None], out=joint), weights)
    if failed.any():
        top[counts @ failed > 0] = np.nan

    def pull_back() -> tuple[Floats, dict[str, Floats]]:
        np.multiply(joint, (layout.patterns.count / total)[:, None], out=joint)
        if weights.ndim == 1 and layout.cells < len(joint):
            return (transposed @ joint) * weights, {}
        return transposed @ np.multiply(joint, weights, out=joint), {}

    return np.log(total) + top, pull_back


def _logarithm(probabilities: Floats) -> Floats:
    floored = np.fmax(probabilities, 1e-300)
    return np.log(floored, out=floored)


def _average(values: Floats, weights: Floats) -> Floats:
    return values @ weights if weights.ndim == 1 else np.vecdot(values, weights)


class Chain(Protocol):
    """How the law of the effects moves from visit to visit. Pullbacks keep the derivatives that `slopes` returns."""

    def begin(self, level: Level) -> Floats:
        """The law at the first visit, for each fork."""

    def predict(self, state: Floats, scale: Floats, level: Level) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Move each fork's state on, and multiply its mass by `scale`."""

    def observe(self, predicted: Floats, level: Level) -> Observed:
        """Each node's state after its response, and its mass. The pullback takes the derivatives in both."""

    def slopes(self) -> tuple[Floats, dict[str, Floats]]:
        """The derivatives by cell, and by link."""


def tree_filter(layout: Layout, chain: Chain) -> Filtered:
    levels, last = layout.tree
    logliks: list[Floats] = []
    tape, state, mass = [], np.zeros(0), np.zeros(0)
    for level in levels:
        if level.position:
            predicted, unmove = chain.predict(level.parent.spread(state), level.parent.spread(1 / mass), level)
        else:
            predicted, unmove = chain.begin(level), None
        state, mass, unobserve = chain.observe(level.fork.spread(predicted), level)
        logliks.append(np.log(mass) + (logliks[-1][level.parent.index[level.fork.index]] if level.position else 0.0))
        tape.append((level, mass, unmove, unobserve))

    def pull_back() -> tuple[Floats, dict[str, Floats]]:
        by_state = None
        for level, mass, unmove, unobserve in reversed(tape):
            by_predicted = unobserve(by_state, level.ends / mass)
            by_state = unmove and level.parent(unmove(level.fork(by_predicted)))
        return chain.slopes()

    return np.concatenate(logliks)[last], pull_back


class MarkovChain:
    """Independent AR(1) chains, one for each axis of a grid, in whose modes a step only rescales each coefficient."""

    def __init__(self, layout: Layout, emission: Floats, effects: dict[str, Floats], rule: Rule) -> None:
        self.layout, self.emission, self.root, self.axes = layout, emission, np.sqrt(rule.weights), len(rule.nodes)
        log_size, used = effects["log_size"], len(rule.rates)
        if self.axes == 1:
            used = max(2, np.count_nonzero(~(rule.rates * np.nan_to_num(log_size).max() < _VANISHING)))
        self.modes, self.rates = np.ascontiguousarray(rule.modes[:, :used]), rule.rates[:used]
        self.decay = np.exp(np.multiply.outer(log_size, self.rates))
        self.decay[np.ix_(effects["sign"] < 0, rule.odd[:used])] *= -1
        self._by_node, self._by_fork = np.zeros(0), np.zeros(len(layout.forks_by_link.index))

    def _transform(self, values: Floats, matrix: Floats) -> Floats:
        count, size = len(values), len(matrix)
        values = values.reshape(-1, size) @ matrix
        for axis in range(1, self.axes):
            values = matrix.T @ values.reshape(-1, size, size**axis)
        return values.reshape(count, -1)

    def begin(self, level: Level) -> Floats:
        return np.tile(self.root, (len(level.link), 1))

    def predict(self, state: Floats, scale: Floats, level: Level) -> tuple[Floats, Callable[[Floats], Floats]]:
        decay = self.decay.take(level.link, axis=0)
        decay *= scale[:, None]
        moved = self._transform(state, self.modes)
        moved *= decay

        def pull_back(by_predicted: Floats) -> Floats:
            by_moved = self._transform(by_predicted, self.modes)
            self._by_fork[level.forks] = np.multiply(moved, by_moved, out=moved) @ self.rates
            return self._transform(np.multiply(by_moved, decay, out=by_moved), self.modes.T)

        return self._transform(moved, self.modes.T), pull_back

    def observe(self, predicted: Floats, level: Level) -> Observed:
        emission = self.emission.take(level.cell, axis=0)
        state = np.multiply(predicted, emission, out=predicted)

        def pull_back(by_state: Floats | None, by_mass: Floats) -> Floats:
            if by_state is None:
                self._by_node, by_state = np.empty((level.nodes.stop, len(self.root))), np.zeros_like(state)
            # BLAS adds the outer product in place, in one pass.
            by_state = dger(1.0, self.root, by_mass, a=by_state.T, overwrite_a=True).T
            np.multiply(by_state, state, out=self._by_node[level.nodes])
            return np.multiply(by_state, emission, out=by_state)

        return state, state @ self.root, pull_back

    def slopes(self) -> tuple[Floats, dict[str, Floats]]:
        return self.layout.nodes_by_cell(self._by_node), {"log_size": self.layout.forks_by_link(self._by_fork)}


class PairChain:
    """A second-order chain, as in `filters.pair_filter`. A state is a square of Hermite coefficients, by the degree
    in what the earlier effect adds and then in the current one. A response multiplies it by a matrix of its cell."""

    def __init__(self, layout: Layout, emission: Floats, effects: dict[str, Floats], rule: Rule) -> None:
        self.layout, self.emission, self.size = layout, emission, rule.waves.degrees
        self.products: Floats = rule.products
        self.waves: Waves = rule.waves
        self.response = (emission @ self.products).reshape(-1, self.size, self.size)
        degrees, shrink = np.arange(self.size), -effects["partial"][:, None]
        self.phase = np.exp(-1j * np.multiply.outer(effects["angle"], degrees))[:, self.waves.speed]
        self.shrink = (shrink**degrees)[:, self.waves.second]
        self.shrink_slope = (-degrees * shrink ** np.maximum(degrees - 1, 0))[:, self.waves.second]
        self._by_node, self._by_fork = np.zeros(0), np.zeros((len(layout.forks_by_link.index), 2))

    def _turn(self, values: Floats, back: bool = False) -> Floats:
        result = np.empty_like(values)
        for span, block in self.waves.blocks:
            np.matmul(values[:, span], block.T if back else block, out=result[:, span])
        return result

    def begin(self, level: Level) -> Floats:
        prior = np.zeros((len(level.link), self.size, self.size))
        prior[:, 0, 0] = 1.0
        return prior

    def predict(self, state: Floats, scale: Floats, level: Level) -> tuple[Floats, Callable[[Floats], Floats]]:
        waves, count = self.waves, len(state)
        packed, shrink = state.reshape(count, -1).take(waves.in_square, axis=1), self.shrink.take(level.link, axis=0)
        phase = self.phase.take(level.link, axis=0)
        phase *= scale[:, None]
        turned: Any = self._turn(packed * shrink).view(complex)
        turned *= phase
        # The last response needs only the law of the current effect, which is the first row of the square.
        predicted = turned.view(float) @ waves.first_row if level.is_last else self._turn(turned.view(float), True)

        def pull_back(by_predicted: Floats) -> Floats:
            flat = by_predicted.reshape(count, -1)
            by_turned: Any = flat @ waves.first_row.T if level.is_last else self._turn(flat.take(waves.in_square, 1))
            by_turned = np.conjugate(by_turned.view(complex), out=by_turned.view(complex))
            self._by_fork[level.forks, 0] = np.multiply(turned, by_turned, out=turned).view(float) @ waves.imaginary
            by_turned *= phase
            by_shrunk = self._turn(np.conjugate(by_turned, out=by_turned).view(float), True)
            self._by_fork[level.forks, 1] = np.vecdot(
                np.multiply(packed, by_shrunk, out=packed), self.shrink_slope.take(level.link, axis=0)
            )
            return np.multiply(by_shrunk, shrink, out=shrink).take(waves.in_packed, axis=1).reshape(state.shape)

        square = predicted if level.is_last else predicted.take(waves.in_packed, axis=1)
        return square.reshape(count, -1, self.size), pull_back

    def observe(self, predicted: Floats, level: Level) -> Observed:
        if level.is_last:
            return self._observe_last(predicted[:, 0], level)
        response = self.response.take(level.cell, axis=0)
        state = predicted @ response

        def pull_back(by_state: Floats | None, by_mass: Floats) -> Floats:
            assert by_state is not None
            by_state[:, 0, 0] += by_mass
            np.matmul(predicted.mT, by_state, out=self._by_node[level.nodes])
            return by_state @ response

        return state, state[:, 0, 0], pull_back

    def _observe_last(self, predicted: Floats, level: Level) -> Observed:
        response = self.response[level.cell, 0]

        def pull_back(_: Floats | None, by_mass: Floats) -> Floats:
            self._by_node = np.empty((level.nodes.start, self.size, self.size))
            self._by_last = predicted * by_mass[:, None]
            return (response * by_mass[:, None])[:, None]

        return predicted, np.vecdot(predicted, response), pull_back

    def slopes(self) -> tuple[Floats, dict[str, Floats]]:
        before, last = self.layout.inner_and_last_by_cell
        by_emission = last(self._by_last) @ self.products[:, : self.size].T
        if len(self._by_node):
            by_emission += before(self._by_node).reshape(len(by_emission), -1) @ self.products.T
        angle, partial = self.layout.forks_by_link(self._by_fork).T
        return by_emission * self.emission, {"angle": angle, "partial": partial}
