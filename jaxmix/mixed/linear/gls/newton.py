"""Fisher scoring and then Newton's method, for many datasets at once. Arrays have the datasets first."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.stacks import cholesky, lower_inverse

TOLERANCE = 1e-8

_GOOD_ENOUGH = 1e-5
_NEAR = 10.0
_SUFFICIENT_DECREASE = 1e-4
_ROUNDING = 1e-14
_IDLE = 1e-9
_NO_DIGITS = 1e-13
NO_CURVATURE = 1e-4
_SADDLE = -1e-2
_MOST_EVALUATIONS = 120
_MOST_ROUGH = 8
_ROUGH_TOLERANCE = 3e-5


class Evaluation(NamedTuple):
    """`details` are arrays to keep of the best point."""

    deviance: Floats
    gradient: Floats
    hessian: Floats
    details: tuple[Floats, ...]


Evaluate = Callable[[Ints, Floats, Floats, bool], Evaluation]
"""Takes the datasets, their φ, which of them want the observed Hessian, and whether it must be exact."""


class Newton:
    """The best point `phi` of each dataset, with `errors`: a root of twice its Hessian's inverse.

    The search begins at `bold` and retreats towards `safe` if it must. No parameter moves much farther than its
    `reach` at once. `expected` is the Hessian at the first point.
    """

    def __init__(self, evaluate: Evaluate, safe: Floats, bold: Floats, reach: Floats) -> None:
        lanes, size = safe.shape
        self._evaluate, self._reach = evaluate, reach
        self.phi, self._step, self.deviance = safe.copy(), bold - safe, np.full(lanes, np.inf)
        self._fall = np.full(lanes, np.inf)
        self._is_near, self._is_minimum = np.zeros((2, lanes), bool)
        self._promised = np.zeros(lanes)
        self.errors, self.expected = np.full((2, lanes, size, size), np.nan)
        self.curvature = np.full((lanes, size), np.nan)
        self.details: list[Floats] = []

    @property
    def converged(self) -> Bools:
        return self._is_minimum & (self._fall < _GOOD_ENOUGH)

    def run(self, lanes: Ints, roughly_first: bool) -> None:
        if roughly_first:
            self._descend(lanes, _ROUGH_TOLERANCE, _MOST_ROUGH, exact=False)
            # The last step is still to be taken, and may gain less than rounding loses.
            self.deviance += _GOOD_ENOUGH
        self._descend(lanes, TOLERANCE, _MOST_EVALUATIONS, exact=True)

    def _descend(self, lanes: Ints, tolerance: float, most: int, exact: bool) -> None:
        self._is_minimum[:] = False
        for _ in range(most):
            if not len(lanes):
                return
            found = self._evaluate(lanes, self.phi[lanes] + self._step[lanes], self._is_near[lanes] * 1.0, exact)
            best, promised = self.deviance[lanes], self._promised[lanes]
            accepted = found.deviance <= best - _SUFFICIENT_DECREASE * promised + _ROUNDING * abs(found.deviance)
            accepted &= np.isfinite(found.deviance + found.hessian.sum((1, 2)))
            ended = ~accepted & (promised < 1e-3 * tolerance) & (best < np.inf)
            if not accepted.all():
                self._step[lanes[~accepted]] *= 0.4
                self._promised[lanes[~accepted]] *= 0.4
            if accepted.any():
                own = self._move(lanes, found, slice(None) if accepted.all() else accepted)
                ended[accepted] = (self._fall[own] < tolerance) & (self._is_minimum[own] | (not exact))
            lanes = lanes[~ended]

    def _move(self, lanes: Ints, found: Evaluation, accepted: Any) -> Ints:
        own, gradient, hessian = lanes[accepted], found.gradient[accepted], found.hessian[accepted]
        if (is_first := self.deviance[own] == np.inf).any():
            self.expected[own[is_first]] = hessian[is_first]
        self.phi[own] += self._step[own]
        self.deviance[own], self.curvature[own] = found.deviance[accepted], hessian.diagonal(0, 1, 2)
        if found.details and not self.details:
            self.details = [np.full((len(self.phi), *part.shape[1:]), np.nan) for part in found.details]
        for whole, part in zip(self.details, found.details, strict=False):
            whole[own] = part[accepted]
        # Towards a boundary the expected curvature vanishes faster than the slope.
        damping = np.maximum(abs(gradient) / self._reach - abs(hessian.diagonal(0, 1, 2)), 0.0)
        root, is_convex = inverse_root(hessian + damping[..., None] * np.eye(gradient.shape[1]), self._reach)
        half = np.vecmat(gradient, root)
        step, fall = -np.matvec(root, half), np.vecdot(half, half) / 2
        length = 1 / np.maximum((abs(step) / self._reach).max(1, initial=0.0) / 2, 1.0)
        self._is_minimum[own], self._is_near[own] = is_convex & self._is_near[own], fall < _NEAR + gradient.shape[1]
        self._step[own], self._fall[own], self._promised[own] = length[:, None] * step, fall, 2 * length * fall
        self.errors[own] = np.sqrt(2) * root
        return own


def inverse_root(hessian: Floats, reach: Floats, least: float = NO_CURVATURE) -> tuple[Floats, Bools]:
    """R with RR' = H⁻¹, where negative curvatures count by their size, and whether H shows a minimum.

    Parameters of a limited `reach` are idle on a boundary, and get a trace of curvature. Among the others, a lack of
    it means that H has lost its digits.
    """
    scale = (abs(hessian.diagonal(0, 1, 2)) + least) ** -0.5
    scaled = hessian * scale[:, None] * scale[..., None] + np.diag(_IDLE * (reach < np.inf))
    factor, is_minimum = cholesky(scaled), np.ones(len(hessian), bool)
    root = lower_inverse(factor).mT
    if (odd := ~(np.vecdot(root, root) < 1 / _NO_DIGITS).all(1)).any():
        values, axes = np.linalg.eigh(scaled[odd])
        root[odd] = axes / np.sqrt(np.maximum(abs(values), _NO_DIGITS))[:, None]
        is_minimum[odd] = (values[:, 0] > _SADDLE) & (abs(values) > _NO_DIGITS).all(1)
    return scale[..., None] * root, is_minimum
