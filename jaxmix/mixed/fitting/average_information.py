"""Descents on the host, for a linear model with a sparse factor.

An evaluation is dear there, and its average information is cheap. So the first steps are Newton's, which takes about
half as many evaluations as BFGS. That goes on from the last of them where more are needed.
"""

from typing import Any

import jax
import numpy as np
from scipy import linalg

from jaxmix.mixed.fitting.criterion import Criterion, Run
from jaxmix.mixed.solvers.sparse import Dataset, Evaluation
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.optimize import advance
from jaxmix.numerics.packing import Packed, tree_of_arrays
from jaxmix.numerics.tiles import take_lanes

_NEWTON_STEPS = 10
# A step that gains less leaves the curvature as it was.
_SHORT_STEP = 1e-3
_STEP = 1e-5
_RIDGE = 1e-6


class _Point:
    """The deviance and its gradient at one θ, in one `basis`."""

    def __init__(self, covariance: Any, dataset: Dataset, basis: Floats, theta: Floats) -> None:
        steps = _STEP * np.eye(len(theta))
        roots = covariance.root(theta[:, None] + np.hstack([steps, -steps, 0 * steps[:, :1]]))
        factors = np.einsum("ab,bcn->acn", basis, roots)
        tangents = (factors[..., : len(theta)] - factors[..., len(theta) : -1]) / (2 * _STEP)
        self._factors, self._tangents = covariance.by_grouping(factors[..., -1]), covariance.by_grouping(tangents)
        self.evaluation = Evaluation(dataset, self._factors)
        self._slopes = self.evaluation.gradient()
        self.gradient = np.sum(list(map(np.tensordot, self._slopes, self._tangents)), axis=0)

    def inverse_hessian(self, ridge: Floats) -> Floats | None:
        """With G the gradient in Σ = ΛΛ', the curvature of Σ itself adds 2 tr(G dΛ dΛ'), which is all there is at a
        variance of zero. Only its positive part is taken."""
        if not np.isfinite(self.evaluation.deviance + self.gradient.sum()):
            return None
        hessian = self.evaluation.average_information(self._tangents) + np.diag(ridge)
        for factor, slope, tangent in zip(self._factors, self._slopes, self._tangents, strict=True):
            twice = slope @ np.linalg.pinv(factor)
            sizes, axes = np.linalg.eigh((twice + twice.T) / 2)
            hessian += np.einsum("ab,bci,acj->ij", axes * sizes.clip(0) @ axes.T, tangent, tangent, optimize=True)
        sizes, axes = np.linalg.eigh(hessian)
        return axes / sizes @ axes.T if sizes[0] > 0 else None


@tree_of_arrays
class AverageInformation(Criterion):
    """A `Criterion` whose structure is a `SparseStructure`. It takes NumPy arrays only."""

    def descend(self, run: Run, statistics: Packed, stragglers: Any = 0) -> Run:
        lanes = np.arange(len(run.tolerance))[:, None]
        with np.errstate(all="ignore"), self.structure.pattern.layout.threads():
            runs = [self._descend_lane(take_lanes(run, lane), statistics.take(lane)) for lane in lanes]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, -1), *runs)

    def _descend_lane(self, run: Run, statistics: Packed) -> Run:
        dataset = self.structure.dataset(take_lanes(statistics.unpack(), 0))
        ridge = _RIDGE / np.diagonal(run.descent.best.inverse_hessian[..., 0])
        newton_steps = min(_NEWTON_STEPS, run.max_evaluations[0] - 1)
        while run.running[0]:
            best, direction, length = run.descent
            point = _Point(self.covariance, dataset, run.basis[..., 0], np.asarray(best.x + length * direction)[:, 0])
            is_stale = best.evaluations[0] < newton_steps and best.decrement[0] > _SHORT_STEP
            inverse = point.inverse_hessian(ridge) if is_stale else None
            found = point.evaluation.deviance, point.gradient, point.evaluation.solution, inverse
            # The factor is freed before the next one is made.
            del point
            value, gradient, aux, inverse = jax.tree.map(lambda array: np.asarray(array)[..., None], found)
            run = run._replace(descent=advance(run.descent, value, gradient, aux, *run[2:], inverse))
        return run

    def gradient_in_factor(self, statistics: Packed, factor: Floats, aux: Any) -> Floats:
        dataset = self.structure.dataset(take_lanes(statistics.unpack(), 0))
        slopes = Evaluation(dataset, self.covariance.by_grouping(factor[..., 0])).gradient()
        return linalg.block_diag(*slopes)[..., None]

    def second_try(self, statistics: Packed, basis: Floats, x: Floats, aux: Any) -> Floats:
        """Where SciPy's L-BFGS ends."""
        from scipy import optimize

        dataset = self.structure.dataset(take_lanes(statistics.unpack(), 0))

        def evaluate(theta: Floats) -> tuple[float, Floats]:
            point = _Point(self.covariance, dataset, basis[..., 0], theta)
            return point.evaluation.deviance, point.gradient

        return optimize.minimize(evaluate, x[:, 0], jac=True, method="L-BFGS-B", options={"ftol": 1e-15}).x[:, None]
