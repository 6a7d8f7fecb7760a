"""A deviance on one design, and BFGS descents on it for many datasets at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.numerics.arrays import AnyArray, namespace, pad
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.lanes import matmul
from jaxmix.numerics.optimize import Descent, Status, begin_descent, descend, minimize_lbfgs, with_gradient
from jaxmix.numerics.packing import Packed, pack, static, tree_of_arrays
from jaxmix.numerics.tiles import drain

Deviance = Callable[[list[Array], Array, Any, Any, Any], tuple[Array, Any]]
"""Maps (each grouping's Λ, the parameters after θ, structure, statistics, the best aux so far) to (deviance, aux)."""

_TILES_PER_CALL = 16
_LANES_PER_CALL = 1024


class Run(NamedTuple):
    """A descent in each lane, over θ in `basis` and then the other parameters, with the settings of `minimize`."""

    descent: Descent
    basis: AnyArray
    tolerance: AnyArray
    max_evaluations: AnyArray
    max_step: AnyArray

    @property
    def running(self) -> AnyArray:
        return self.descent.best.status == Status.RUNNING.value


@tree_of_arrays
class Criterion:
    """`structure` is what all datasets share, and `lanes` of them are fitted side by side.

    Under `jit` the methods are part of the kernel. Given NumPy arrays they call one kernel of their own, so a small
    job compiles the deviance once and nothing else.
    """

    structure: Any
    deviance: Deviance = static()
    covariance: BlockDiagonal = static()
    lanes: int = static()
    queued: bool = static(default=True)
    """Whether a call from the host takes many times `lanes`. That pays where a dataset's statistics are few.
    Otherwise `probe` shares the descent's kernel."""

    def objective(self, statistics: Packed, basis: Array) -> Callable[[Array, Any], tuple[Array, Any]]:
        covariance, unpacked = self.covariance, statistics.unpack()

        def at(x: Array, aux: Any) -> tuple[Array, Any]:
            pairs = zip(covariance.by_grouping(basis), covariance.by_grouping(covariance.root(x)), strict=True)
            factors = [matmul(*pair) for pair in pairs]
            return self.deviance(factors, x[len(covariance.directions) :], self.structure, unpacked, aux)

        return at

    def descend(self, run: Run, statistics: Packed, stragglers: AnyArray = 0) -> Run:
        """Go on until no more than `stragglers` lanes are running. With NumPy arrays all come to their end."""
        if namespace(run.basis) is np:
            return self._descend_from_host(run, statistics)
        evaluate = with_gradient(self.objective(statistics, run.basis))
        return run._replace(descent=descend(evaluate, run.descent, *run[2:], stragglers))

    def evaluate(self, statistics: Packed, basis: AnyArray, x: AnyArray, aux: Any) -> tuple[AnyArray, AnyArray, Any]:
        """The deviance, its gradient and its aux. The deviance is not finite where it cannot be computed."""
        if namespace(x) is not np:
            return with_gradient(self.objective(statistics, basis))(x, aux)
        best = self.descend(_one_evaluation(basis, x, aux), statistics).descent.best
        return best.value, best.gradient, best.aux

    def probe(self, statistics: Packed, basis: AnyArray, points: AnyArray, aux: Any) -> tuple[AnyArray, AnyArray]:
        """The deviance and its gradient at each of `points`, of shape (points, n, lanes)."""
        if namespace(points) is not np:
            return jax.lax.map(lambda x: self.evaluate(statistics, basis, x, aux)[:2], points)
        records = self._descend_from_each(pack(_one_evaluation(basis, points[0], aux)), statistics, points)[1]
        return records[: len(points), 0], records[: len(points), 1:]

    def gradient_in_factor(self, statistics: Packed, factor: AnyArray, aux: Any) -> AnyArray:
        """One lane's gradient in every entry of Λ, also in those that the structure ties to others."""
        return np.asarray(_gradient_in_factor(self, statistics, factor, aux))

    def _descend_from_each(self, packed: Packed, statistics: Packed, points: AnyArray) -> list[AnyArray]:
        """One kernel serves a descent and all the probes for a Hessian, in one call for each tile."""
        lanes, count, size, parts = self.lanes, np.int32(len(points)), points.shape[1], []
        arrays, kernel = (packed, statistics, pad(points, size + 1)), _descend_tile if lanes > 1 else _descend_lane
        if points.shape[2] == lanes:
            return [np.asarray(part) for part in kernel(self, *arrays, count)]
        for first in range(0, points.shape[2], lanes):
            own = jax.tree.map(lambda a, at=first: pad(a[..., at : at + lanes], *a.shape[:-1], lanes), arrays)
            parts.append(kernel(self, *own, count))
        return [np.concatenate(tiles, -1)[..., : points.shape[2]] for tiles in zip(*parts, strict=True)]

    def _descend_from_host(self, run: Run, statistics: Packed) -> Run:
        packed, count = pack(run), len(run.tolerance)
        if not self.queued:
            ended = self._descend_from_each(packed, statistics, run.descent.best.x[None])[0]
            return Packed(ended, packed.layout).unpack()
        if count == self.lanes == 1:
            return Packed(np.asarray(_descend_packed(self, packed, statistics, None)), packed.layout).unpack()
        width, parts = max(min(self.lanes * _TILES_PER_CALL, _LANES_PER_CALL), self.lanes) if self.lanes > 1 else 1, []
        for first in range(0, count, width):
            own = jax.tree.map(lambda m, at=first: pad(m[:, at : at + width], len(m), width), (packed, statistics))
            used = min(width, count - first)
            parts.append(np.asarray(_descend_packed(self, *own, np.int32(used) if width > 1 else None))[:, :used])
        return Packed(np.hstack(parts), packed.layout).unpack()

    def second_try(self, statistics: Packed, basis: AnyArray, x: AnyArray, aux: Any) -> AnyArray:
        """Where Optax's L-BFGS ends, for a single lane on which BFGS failed."""
        return np.asarray(_lbfgs(self, statistics, basis, x, aux))


def _one_evaluation(basis: AnyArray, x: AnyArray, aux: Any) -> Run:
    once = np.ones(x.shape[1])
    return Run(begin_descent(x, np.zeros((len(x), *x.shape)), aux), basis, once, once, once)


def _descend_all(criterion: Criterion, packed: Packed, statistics: Packed, count: Array | None) -> Array:
    def step(run: Run, statistics: Packed, stragglers: Array) -> tuple[Run, Array]:
        run = criterion.descend(run, statistics, stragglers)
        return run, run.running

    run = packed.unpack()
    ended = (
        criterion.descend(run, statistics) if count is None else drain(step, run, statistics, count, criterion.lanes)
    )
    return pack(ended).matrix


def _descend_each(criterion: Criterion, packed: Packed, statistics: Packed, points: Array, count: Array) -> Any:
    """The last of the runs from the first `count` points, and the deviance and gradient at the end of each."""
    run = packed.unpack()

    def visit(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        descent = run.descent._replace(best=run.descent.best._replace(x=points[index]))
        ended = criterion.descend(run._replace(descent=descent), statistics)
        record = jax.numpy.concatenate([ended.descent.best.value[None], ended.descent.best.gradient])
        return pack(ended).matrix, state[1].at[index].set(record)

    return jax.lax.fori_loop(0, count, visit, (packed.matrix, np.zeros((len(points), len(points), criterion.lanes))))


def _minimize_lbfgs(criterion: Criterion, statistics: Packed, basis: Array, x: Array, aux: Any) -> Array:
    objective = criterion.objective(statistics, basis)
    return minimize_lbfgs(lambda x: objective(x, aux)[0][0], x)


@compiled
def _gradient_in_factor(criterion: Criterion, statistics: Packed, factor: Array, aux: Any) -> Array:
    def at(factor: Array) -> Array:
        factors = criterion.covariance.by_grouping(factor)
        return criterion.deviance(factors, factor[0, :0], criterion.structure, statistics.unpack(), aux)[0][0]

    return jax.grad(at)(factor)


_descend_packed = compiled(_descend_all, many_small=True)
_descend_lane = compiled(_descend_each, many_small=True)
_descend_tile = compiled(_descend_each, many_small=True, one_thread=True)
_lbfgs = compiled(_minimize_lbfgs, many_small=True)
