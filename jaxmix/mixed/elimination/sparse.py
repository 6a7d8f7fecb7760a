"""The `Factorization` of all the random effects at once by a sparse Cholesky factor.

The factor is made on the host, even when compiled code asks for it: its shapes differ for every design, and would each
be compiled. A kernel holds only a key to the design's `Pattern`, so designs of equal size share their compiled code.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg, sparse

from jaxmix.mixed.elimination.factorization import Factored, Factorization
from jaxmix.mixed.elimination.pattern import Pattern, SparseFactor
from jaxmix.numerics.arrays import Floats, pad
from jaxmix.numerics.packing import tree_of_arrays

_keys = itertools.count()
_hosts: "weakref.WeakValueDictionary[int, Host]" = weakref.WeakValueDictionary()


class Rows(NamedTuple):
    """[[A'WA + P, side], [side', corner]] by its rows, with the lanes last.

    `loadings` holds each grouping's columns of A, (k, rows, lanes). Rows beyond those of the design are padding.
    """

    loadings: list[Array]
    weights: Array
    side: Array
    corner: Array


class Host:
    """What a key leads to, for as long as someone holds this. It remembers its last factor, since a determinant, its
    gradient and a solve ask for the same one in turn."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.key = pattern, next(_keys)
        self._last: tuple[list[Floats], SparseFactor] | None = None
        _hosts[self.key] = self

    def _factor(self, loadings: list[Floats], weights: Floats) -> SparseFactor:
        given, last = [*loadings, weights], self._last
        if last is None or not all(map(np.array_equal, given, last[0])):
            rows, last, self._last = len(self.pattern.terms[0].codes), None, None
            blocks = self.pattern.products([own[:, :rows] for own in loadings], weights[:rows])
            self._last = last = [own.copy() for own in given], self.pattern.factor(blocks)
        return last[1]

    def solve(self, loadings: list[Floats], weights: Floats, right: Floats) -> tuple[Floats, Floats]:
        factor = self._factor(loadings, weights)
        return factor.solve(right) if right.size else right, np.array(factor.logdet)

    def pull_back(
        self, loadings: list[Floats], weights: Floats, solution: Floats, weighted: Floats, of_logdet: Floats
    ) -> tuple[list[Floats], Floats]:
        """The gradient in A and W of tr(MH), where M = `of_logdet` H⁻¹ + `weighted` `solution`' is held fixed."""
        pattern, rows = self.pattern, len(self.pattern.terms[0].codes)
        own = [values[:, :rows] for values in loadings]
        moved = [np.zeros_like(values) for values in own]
        for (i, j, cells, _), block in zip(
            pattern.blocks, self._factor(loadings, weights).inverse_blocks(), strict=True
        ):
            by_row = (of_logdet * block).take(cells, axis=2)
            moved[i] += np.einsum("abr,br->ar", by_row, own[j])
            if i != j:
                moved[j] += np.einsum("abr,ar->br", by_row, own[i])
        if solution.size:
            fitted = pattern.columns(own) @ solution
            for part, term, effects in zip(moved, pattern.terms, pattern.by_term(weighted), strict=True):
                part += np.einsum("arm,rm->ar", effects.take(term.codes, axis=1), fitted)
        of_weights = sum((part * values).sum(0) for part, values in zip(moved, own, strict=True))
        of_loadings = [pad(2 * weights[:rows] * part, len(part), len(weights)) for part in moved]
        return of_loadings, pad(np.asarray(of_weights), len(weights))


@tree_of_arrays
class Sparse(Factorization):
    """Its compiled methods take the matrix as `Rows`, and can be differentiated once, in reverse mode."""

    key: Any

    @classmethod
    def of(cls, host: Host) -> Self:
        return cls(np.int32(host.key))

    @property
    def pattern(self) -> Pattern:
        return _hosts[int(self.key)].pattern

    def cost(self, size: float) -> tuple[float, float]:
        analysis = self.pattern.analysis
        return analysis.flops, analysis.values + max(size - self.pattern.size, 0) * size

    def eliminate(self, matrix: Rows, size: int) -> tuple[Array, Array]:
        quadratic, logdet = _eliminate(self.key, *matrix[:3])
        return matrix.corner - quadratic, logdet

    def solve(self, matrix: Rows, right: Array) -> Array:
        return _solve(self.key, *matrix[:2], right[:, None])[0][:, 0]

    def on_host(self, matrix: sparse.csr_array) -> Factored:
        """Columns after the effects' are dense, and are eliminated last."""
        size, threads = self.pattern.size, self.pattern.layout.threads
        with threads():
            factor, border = self.pattern.factor_matrix(matrix[:size, :size]), matrix[size:].toarray().T
            reduced = factor.solve(border[:size]) if border.size else border[:size]
            root = linalg.cholesky(border[size:] - border[:size].T @ reduced, lower=True, check_finite=False)

        def solve(right: Floats) -> Floats:
            head, rest = right[:size], right[size:]
            with threads():
                rest = linalg.cho_solve((root, True), rest - reduced.T @ head, check_finite=False)
                return np.concatenate([factor.solve(head.reshape(size, -1)).reshape(head.shape) - reduced @ rest, rest])

        def forms(rows: sparse.csr_array) -> Floats:
            head = rows[:, :size]
            rest = rows[:, size:].toarray() - head @ reduced
            with threads():
                half = linalg.solve_triangular(root, rest.T, lower=True, check_finite=False)
                return factor.inverse_forms(head) + np.einsum("ij,ij->j", half, half)

        return Factored(solve, lambda count: forms)


def _solve(key: Array, loadings: list[Array], weights: Array, right: Array) -> tuple[Array, Array]:
    return _by_lane(Host.solve, key, (loadings, weights, right), (right, weights[0]))


def _forward(key: Array, loadings: list[Array], weights: Array, side: Array) -> tuple[tuple[Array, Array], Any]:
    solution, logdet = _solve(key, loadings, weights, side)
    return (jnp.einsum("eil,ejl->ijl", side, solution), logdet), (key, loadings, weights, solution)


def _backward(saved: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    """With S = H⁻¹B, d(B'H⁻¹B) = S'dB + dB'S − S'dH S, and d log det H = tr(H⁻¹dH)."""
    (key, loadings, weights, solution), (of_quadratic, of_logdet) = saved, cotangents
    of_side = jnp.einsum("eil,ijl->ejl", solution, of_quadratic + of_quadratic.swapaxes(0, 1))
    arguments = loadings, weights, solution, -of_side / 2, of_logdet
    return None, *_by_lane(Host.pull_back, key, arguments, (loadings, weights)), of_side


@jax.custom_vjp
def _eliminate(key: Array, loadings: list[Array], weights: Array, side: Array) -> tuple[Array, Array]:
    """side'H⁻¹side and log det H."""
    return _forward(key, loadings, weights, side)[0]


_eliminate.defvjp(_forward, _backward)


def _by_lane[T](method: Callable[..., Any], key: Array, arguments: tuple[Any, ...], like: T) -> T:
    """Call a method of the key's `Host` for each lane, for a result of the shapes of `like`.

    Numbers cross as pairs of integers. The thread that takes the call has JAX's default single precision, and would
    round them.
    """

    def on_host(key: Array, words: Any) -> Any:
        host, numbers = _hosts[int(np.asarray(key))], jax.tree.map(lambda a: np.asarray(a).view(float)[..., 0], words)
        with np.errstate(all="ignore"), host.pattern.layout.threads():
            lanes = [
                method(host, *jax.tree.map(lambda a, lane=lane: a[..., lane], numbers))
                for lane in range(numbers[1].shape[-1])
            ]
        return jax.tree.map(lambda *own: np.ascontiguousarray(np.stack(own, -1))[..., None].view(np.uint32), *lanes)

    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((*a.shape, 2), np.uint32), like)
    words = jax.tree.map(lambda a: jax.lax.bitcast_convert_type(a, np.uint32), arguments)
    result = jax.pure_callback(on_host, shapes, key, words, vmap_method="sequential")
    return jax.tree.map(lambda a: jax.lax.bitcast_convert_type(a, np.float64), result)
