"""P(y | b) for each cell of a binary or ordinal response, at the nodes of a rule.

An emission's pullback takes the derivatives in log P(y | b), which are the expected numbers of subjects at each cell
and node. It returns those in each row's logits and, by name, in the values of each link.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from jaxmix.marginalized.integration.formulas import FAR, first_guess
from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.tabulated.layout import Layout
from jaxmix.marginalized.tabulated.patterns import distinct
from jaxmix.numerics.arrays import Floats

Slopes = tuple[Floats, dict[str, Floats]]
Emitted = tuple[Floats, Callable[[Floats], Slopes]]

_HUGE = 1e150
# The step that ends Newton's method is still taken, and leaves an error of about its square.
_LAST_STEP = 3e-6
_MOST_STEPS = 60


def newton(step: Callable[[Floats], Floats], start: Floats) -> Floats:
    """Subtract steps until all are small. Entries that have not settled are NaN."""
    for _ in range(_MOST_STEPS):
        change = step(start)
        start, unsettled = start - change, np.abs(change) > _LAST_STEP
        if not unsettled.any():
            return start
    return np.where(unsettled, np.nan, start)


def solve_logistic(logits: Floats, against: Floats, weights: Floats, start: Floats) -> Floats:
    """The δ at which 1 / (1 + exp(−δ) against) averages to expit(logit), for logits below zero."""

    def step(delta: Floats) -> Floats:
        p = np.exp(-delta)[:, None] * against
        p += 1
        np.divide(1.0, p, out=p)
        mean = p @ weights
        p *= p
        return (np.log(mean / (1 - mean)) - logits) * (1 - mean) / (1 - p @ weights / mean)

    return newton(step, start)


class Cumulative:
    """A response is the interval between two cuts, and each distinct cut has a Δ."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.is_binary = layout, layout.structure.family == "binary"
        last, code = layout.structure.categories - 1, layout.cell_code
        # A binary 1 is the lower category, since its probability rises with the logit.
        category = np.where(code < 0, -1, 1 - code) if self.is_binary else code
        ends = np.stack([category - 1, category])
        self.is_open = (ends < 0) | (ends == last)
        keys = (layout.cell_row * last + ends)[~self.is_open]
        number, example = distinct(keys)
        self.ends = np.zeros(ends.shape, int)
        self.ends[~self.is_open], self.cuts = number, keys[example]
        self.link, self.shape = layout.row_link[self.cuts // last], (layout.rows, last)
        self._excess: Any = 0.0

    def intervals(self, logits: Floats, sd: Floats, rule: Rule) -> tuple[Floats, Floats, Floats, Callable[..., Slopes]]:
        """Δ at both ends of each cell; each cut's P(y ≤ k | b) and its complement, of which `sign` > 0 puts that
        first; the sign; and the pullback from the ends' Δ and the links' sd."""
        logits, nodes, links = logits.ravel()[self.cuts], rule.nodes[0], len(sd)
        # Δ is odd in the logit, and the lower tail keeps its digits.
        sign, lower = np.where(logits > 0, -1.0, 1.0), -np.abs(logits)
        against = np.exp(np.multiply.outer(np.append(-sd, sd), nodes)).take(self.link + links * (logits > 0), axis=0)
        guess = first_guess(lower, sd[self.link] ** 2)
        delta = solve_logistic(lower, against, rule.weights, guess + sign * self._excess)
        self._excess = sign * kept_excess(delta - guess)

        count = len(delta)
        table = np.empty((2 * count + 2, len(nodes)))
        rare, common, table[-2], table[-1] = table[:count], table[count:-2], 0.0, 1.0
        np.minimum(np.multiply(against, np.exp(-delta)[:, None], out=against), _HUGE, out=against)
        np.divide(1.0, np.add(against, 1, out=rare), out=rare)
        np.multiply(against, rare, out=common)

        def pull_back(by_end: Floats, by_sd: Any) -> Slopes:
            by_delta = np.bincount(self.ends.ravel(), (by_end * ~self.is_open).ravel(), count)
            mean, moment = ((rare * common) @ np.column_stack([rule.weights, rule.weights * nodes])).T
            by_logit = np.zeros(self.shape)
            by_logit.ravel()[self.cuts] = by_delta * expit(logits) * expit(-logits) / mean
            return by_logit, {"sd": by_sd - np.bincount(self.link, by_delta * moment / mean, links)}

        return np.where(self.is_open, [[-FAR], [FAR]], (sign * delta)[self.ends]), table, sign, pull_back

    def __call__(self, logits: Floats, effects: dict[str, Floats], rule: Rule) -> Emitted:
        ends, table, sign, from_ends = self.intervals(logits, effects["sd"], rule)
        flipped = len(sign) * (sign < 0)[self.ends]
        below = np.where(self.is_open, [[-2], [-1]], self.ends + flipped)
        above = np.where(self.is_open, [[-1], [-2]], self.ends + len(sign) - flipped)
        powers, link = np.vander(rule.nodes[0], 2, increasing=True), self.layout.row_link[self.layout.cell_row]
        if self.is_binary:
            is_zero = ~self.is_open[0]
            emission = table.take(np.where(is_zero, above[0], below[1]), axis=0)
        else:
            # expit(u) − expit(l) = expit(u) (1 − expit(l)) (1 − exp(l − u)), which has no cancellation.
            emission = table.take(below[1], axis=0)
            emission *= table.take(above[0], axis=0)
            emission *= -np.expm1(ends[0] - ends[1])[:, None]

        def pull_back(mass: Floats) -> Slopes:
            if self.is_binary:
                moments = (mass * table.take(np.where(is_zero, below[0], above[1]), axis=0)) @ powers
                by_end = np.stack([-moments[:, 0], moments[:, 0]])
                by_sd = np.where(is_zero, -moments[:, 1], moments[:, 1])
            else:
                falling, rising = ((mass * table.take(each, axis=0)) @ powers for each in (below[0], above[1]))
                widening = mass @ powers[:, 0] / np.expm1(ends[1] - ends[0])
                by_end = np.stack([-falling[:, 0] - widening, rising[:, 0] + widening])
                by_sd = rising[:, 1] - falling[:, 1]
            return from_ends(by_end, np.bincount(link, by_sd, self.layout.links))

        return emission, pull_back


def kept_excess(excess: Floats) -> Floats:
    """How far Δ lay from its first guess says where to start next time, unless the parameters were wild."""
    return np.where(np.abs(excess) < 5, excess, 0.0)


class Transition:
    """Δ needs P(the previous response is 1 | b), so the rows are taken position by position."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.delta, self._excess = layout, np.zeros(layout.rows), np.zeros(layout.rows)

    def __call__(self, logits: Floats, effects: dict[str, Floats], rule: Rule) -> Emitted:
        layout, nodes, weights, logits = self.layout, rule.nodes[0], rule.weights, logits[:, 0]
        gamma, sd = effects["transition"][layout.row_link], effects["sd"][layout.row_link]
        # Where ones are the common response, solve for the zeros, whose small probability keeps its digits.
        sign, guess = np.where(logits > 0, -1.0, 1.0), first_guess(logits, sd**2)
        against = np.empty((2, layout.rows, len(nodes)))
        np.exp(np.multiply.outer(-sign * sd, nodes), out=against[0])
        np.multiply(against[0], np.exp(-sign * gamma)[:, None], out=against[1])
        # By response, previous response, row and node; and by previous response, its probability.
        table, before = np.empty((2, *against.shape)), np.empty_like(against)
        for position, (span, parent) in enumerate(layout.generations):
            if position:
                earlier = layout.generations[position - 1].span
                before[1, span] = parent.spread(_mixed(before[:, earlier], table[1, :, earlier]))
            else:
                before[1, span] = 0.0
            np.subtract(1, before[1, span], out=before[0, span])
            start, flip = guess[span] - gamma[span] * (before[1, span] @ weights), sign[span]
            arguments = flip * logits[span], against[:, span], before[:, span], weights
            delta = _solve_transition(*arguments, flip * (start + self._excess[span]))
            self.delta[span], self._excess[span] = flip * delta, kept_excess(flip * delta - start)
            odds = np.minimum(against[:, span] * np.exp(-delta)[:, None], _HUGE)
            np.divide(1.0, odds, out=odds, where=(flip < 0)[:, None])
            np.divide(1.0, odds + 1, out=table[1, :, span])
            np.multiply(odds, table[1, :, span], out=table[0, :, span])

        def pull_back(mass: Floats) -> Slopes:
            (zero, one), mass, ones = table, mass.reshape(table.shape), np.ones_like(nodes)
            by_logit, spread = mass[1] * zero - mass[0] * one, before * one * zero
            lift, multiplier = one[1] * zero[0] - one[0] * zero[1], np.empty(layout.rows)
            slope, by_current = (spread[0] + spread[1]) @ weights, np.zeros(())
            for position, (span, parent) in reversed(list(enumerate(layout.generations))):
                moved = by_logit[:, span] + by_current * spread[:, span]
                multiplier[span] = (moved[0] + moved[1]) @ ones / slope[span]
                by_current = by_current - np.multiply.outer(multiplier[span], weights)
                by_logit[:, span] += by_current * spread[:, span]
                if position:
                    by_current = parent(by_current * lift[span])
            by_row = {"transition": by_logit[1] @ ones, "sd": (by_logit[0] + by_logit[1]) @ nodes}
            by_link = {name: np.bincount(layout.row_link, each, layout.links) for name, each in by_row.items()}
            return (multiplier * expit(logits) * expit(-logits))[:, None], by_link

        return table.reshape(-1, len(nodes)), pull_back


def _mixed(shares: Floats, values: Floats) -> Floats:
    return shares[0] * values[0] + shares[1] * values[1]


def _solve_transition(logits: Floats, against: Floats, before: Floats, weights: Floats, start: Floats) -> Floats:
    def step(delta: Floats) -> Floats:
        p = against * np.exp(-delta)[:, None]
        p += 1
        np.divide(1.0, p, out=p)
        joint = before * p
        mean, square = (joint @ weights).sum(axis=0), (np.multiply(joint, p, out=p) @ weights).sum(axis=0)
        residual = np.log(mean / (1 - mean)) - logits
        # A strong γ leaves a plateau between the two curves, from which a full step would fly off.
        return residual / np.maximum((1 - square / mean) / (1 - mean), np.abs(residual) / 2)

    return newton(step, start)
