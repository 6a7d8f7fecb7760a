"""Solving Σ D' V⁻¹ (y − μ) = 0 by Fisher scoring, for many datasets at once.

This is NumPy: a fit takes a few milliseconds, which compiling would take a hundred times over.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxmix.marginalized.gee.correlations import LARGEST, Independent
from jaxmix.marginalized.gee.linearization import Linearization, regular
from jaxmix.marginalized.gee.moments import Moments
from jaxmix.numerics.arrays import Bools, Floats

_MOST_STEPS = 100
# The squared length of a step, in standard errors, at which the start under independence and the fit are done.
_ROUGH, _SETTLED = 1.0, 1e-14
# Under separation the steps become short in standard errors, but not in the linear predictor.
_RUNAWAY = 1e-3
_ROUNDING = 1e-13
# α and β can chase each other in a cycle, which shorter steps end.
_DAMPED_FROM = 20


class Datasets(NamedTuple):
    """By step: `x` is (datasets, columns, steps), the rest (datasets, steps). One `x` or `offset` may serve all."""

    x: Floats
    offset: Floats
    y: Floats
    seen: Bools | None

    def take(self, which: Bools | slice) -> "Datasets":
        x, offset = (own if len(own) == 1 and len(self.y) > 1 else own[which] for own in self[:2])
        return Datasets(x, offset, self.y[which], None if self.seen is None else self.seen[which])

    @property
    def nobs(self) -> Floats:
        return np.full(len(self.y), self.y.shape[1]) if self.seen is None else self.seen.sum(axis=1)

    def linear(self, theta: Floats) -> Floats:
        return (theta @ self.x[0] if len(self.x) == 1 else (theta[:, None] @ self.x)[:, 0]) + self.offset


class Solution(NamedTuple):
    """`theta` is on the columns of `x`. `singular` marks an α that was held inside its range."""

    theta: Floats
    alpha: Floats
    scale: Floats
    converged: Bools
    singular: Bools

    def take(self, which: Any) -> "Solution":
        return Solution._make(each[which] for each in self)


class Equations(NamedTuple):
    moments: Moments
    working: Independent

    @np.errstate(all="ignore")
    def solve(self, data: Datasets) -> Solution:
        theta, safe = self._start(data)
        if self.working.name != Independent.name:
            theta = self._replace(working=Independent(self.working.panel))._iterate(data, theta, safe, _ROUGH).theta
        return self._iterate(data, theta, safe, _SETTLED)

    @np.errstate(all="ignore")
    def linearized(self, data: Datasets, solution: Solution) -> Linearization:
        rows = self._pearson_rows(data, data.linear(solution.theta)) / np.sqrt(solution.scale)[:, None, None]
        return Linearization(self.working.whiten(rows, solution.alpha, data.seen), self.working)

    def _pearson_rows(self, data: Datasets, linear: Floats) -> Floats:
        residuals, weights = self.moments.pearson(data.y, linear)
        if data.seen is not None:
            residuals, weights = np.where(data.seen, residuals, 0.0), np.where(data.seen, weights, 0.0)
        rows = np.empty((len(linear), data.x.shape[1] + 1, linear.shape[1]))
        np.multiply(data.x, weights[:, None], out=rows[:, :-1])
        rows[:, -1] = residuals
        return rows

    def _start(self, data: Datasets) -> tuple[Floats, Floats]:
        """A step from means halfway between the responses and their average; and a constant mean to fall back on."""
        link, present = self.moments.link, True if data.seen is None else data.seen
        average = (data.y.sum(axis=1) / data.nobs)[:, None]
        halfway = link.apply((data.y + average) / 2)
        halfway = np.where(np.isfinite(halfway), halfway, link.apply(average))
        rows = self._pearson_rows(data, halfway)
        rows[:, -1] += self.moments.pearson(data.y, halfway)[1] * (halfway - data.offset) * present
        x = data.x if data.seen is None else data.x * data.seen[:, None]
        return _regress(rows)[0], _solve(x @ x.mT, np.matvec(x, link.apply(average) - data.offset))

    def _iterate(self, data: Datasets, theta: Floats, safe: Floats, tolerance: float) -> Solution:
        total, safe = len(theta), safe.copy()
        found = Solution(theta.copy(), *np.zeros((2, total)), *np.zeros((2, total), bool))
        now, is_dropped = np.arange(total), np.zeros(total, bool)
        for turn in range(_MOST_STEPS):
            theta = found.theta[now]
            rows = self._pearson_rows(data, data.linear(theta))
            scale = np.vecdot(rows[:, -1], rows[:, -1]) / data.nobs
            alpha = self.working.estimate(rows[:, -1] / np.sqrt(scale)[:, None], data.seen)
            # An α that was once too negative stays at zero, or the fit would cycle.
            is_dropped[now] |= np.isnan(alpha) & np.isfinite(scale)
            alpha = np.where(is_dropped[now], 0.0, alpha)
            step, gain = _regress(self.working.whiten(rows, alpha, data.seen))

            length, is_valid = np.abs(step).max(axis=1), np.isfinite(gain)
            is_short = (length < _RUNAWAY) | (self.moments.link_name == "identity") | (tolerance == _ROUGH)
            done = ((gain <= tolerance * scale) & is_short) | (length <= _ROUNDING * np.abs(theta).max(axis=1))
            ahead = theta + step * (1.0 if turn < _DAMPED_FROM else 0.5)
            # A mean has left its range: go halfway back.
            found.theta[now] = np.where(is_valid[:, None], ahead, (theta + safe[now]) / 2)
            safe[now[is_valid]] = theta[is_valid]
            found.alpha[now], found.scale[now], found.converged[now] = alpha, scale, done
            if done.all():
                break
            if done.any():
                now, data = now[~done], data.take(~done)
        return found._replace(singular=found.converged & (is_dropped | (np.abs(found.alpha) >= LARGEST)))


def _regress(rows: Floats) -> tuple[Floats, Floats]:
    """The least-squares coefficients of the last of `rows` on the others, and the sum of squares that they explain."""
    products = rows[:, :-1] @ rows.mT
    step = _solve(products[..., :-1], products[..., -1])
    return step, np.vecdot(step, products[..., -1])


def _solve(gram: Floats, vector: Floats) -> Floats:
    return np.linalg.solve(regular(gram), vector[..., None])[..., 0]
