"""Measuring the error of Laplace's approximation at a fit.

In a group whose effects have the posterior covariance P, let rows i and j covary by c_ij = z_i'Pz_j, and let l₃ and l₄
be the third and fourth derivatives of their log-likelihoods. The next term of Laplace's expansion is

    Σ l₄ c_ii² / 8 + ΣΣ l₃ l₃ (c_ii c_ij c_jj / 8 + c_ij³ / 12)

Expectation propagation lacks only the last sum, and that only over i ≠ j. Each grouping is taken in turn, with the
others at their modes. The gradient of the term, times the standard errors, says how far the estimates would move. It is
written out, so a small job runs in NumPy and compiles next to nothing.
"""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.fitting.information import Information
from jaxmix.mixed.fitting.optimum import Optimum, Search
from jaxmix.mixed.generalized.curvature import Local
from jaxmix.mixed.generalized.likelihood import own_columns
from jaxmix.mixed.generalized.search import Prepared, response_at
from jaxmix.numerics.arrays import AnyArray, Ints, namespace
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.eigen import inverse_root
from jaxmix.numerics.lanes import diagonal, identity, matmul, transpose
from jaxmix.numerics.linear_maps import linear_map
from jaxmix.numerics.packing import Packed
from jaxmix.numerics.stages import stage
from jaxmix.numerics.tiles import drain, take_lanes

_STEP = 0.02
# The five-point differences for the first three derivatives.
_OFFSETS = np.array([0.0, -2.0, -1.0, 1.0, 2.0])
_STENCILS = np.array([[0, 1, -8, 8, -1], [-30, -1, 16, 16, -1], [0, -6, 12, -12, 6]]) / 12


class Members(NamedTuple):
    """Each place's group in one grouping, and the map that sums the places by group."""

    codes: AnyArray
    matrix: Any

    @classmethod
    def of_each(cls, design: MixedDesign, source: Ints) -> list[Self]:
        places = np.arange(source.size)
        codes = [(grouping.codes[source.ravel()], grouping.count) for grouping in design.groupings]
        return [cls(own, linear_map(np.ones(1), own, places, (count, source.size))) for own, count in codes]

    def sum(self, values: AnyArray) -> AnyArray:
        """(..., places, lanes) to (..., groups, lanes)."""
        xp, flat = namespace(values), values.reshape(-1, *values.shape[-2:])
        # For one dataset, a call of SciPy takes longer than the sum.
        alone = xp is np and values.shape[-1] == 1
        sums = [np.bincount(self.codes, own[:, 0]) if alone else self.matrix @ own for own in flat]
        return xp.stack(sums).reshape(*values.shape[:-2], -1, values.shape[-1])

    def spread(self, values: AnyArray) -> AnyArray:
        return values.take(self.codes, axis=-2)


class Error(NamedTuple):
    """For each grouping, what the log-likelihood lacks, and by how many standard errors that `shifts` an
    estimate at most."""

    terms: AnyArray
    shifts: AnyArray


class Gauge(NamedTuple):
    """The search by Laplace's approximation, and each grouping's members."""

    search: Search
    members: list[Members]


class Fitted(NamedTuple):
    """Laplace's fits."""

    prepared: Prepared
    best: Optimum
    local: Local


@stage
def measure(gauge: Gauge, fitted: Fitted, wanted: AnyArray, of_laplace: AnyArray) -> Error:
    """The error `of_laplace`, or else of propagation, in the `wanted` lanes. It is zero in the others."""
    xp, lanes = namespace(fitted.best.free), gauge.search.criterion.lanes

    def step(_: Error, some: Fitted, stragglers: Any) -> tuple[Error, AnyArray]:
        if (count := len(some.best.deviance)) == lanes:
            return _measure(gauge, some, of_laplace), xp.zeros(count, bool)
        tiles = (np.arange(first, first + lanes) % count for first in range(0, count, lanes))
        parts = [_measure(gauge, take_lanes(some, tile), of_laplace) for tile in tiles]
        return jax.tree.map(lambda *own: np.concatenate(own, -1)[..., :count], *parts), np.zeros(count, bool)

    zeros = xp.zeros((len(gauge.members), len(wanted)))
    return drain(step, Error(zeros, zeros), fitted, wanted, lanes)


def _measure(gauge: Gauge, fitted: Fitted, of_laplace: AnyArray) -> Error:
    (search, members), (prepared, best, local) = gauge, fitted
    xp, information, structure = namespace(best.free), search.information, search.criterion.structure
    variances, axes = best.variances, best.spectrum.axes
    step = _STEP * xp.minimum(prepared.unit, np.inf if structure.family.link.name == "identity" else 1.0)
    rows = xp.asarray(_derivatives(structure, prepared.statistics, best.free, best.aux.predictor, step))
    columns = own_columns(structure, prepared.statistics.unpack()[0])
    x, *values = (xp.asarray(own).reshape(len(own), -1, own.shape[-1]) for own in (columns.x, *columns.values))

    # Laplace is exact at a variance of zero, but its interval is not. So each is at least a rough standard error.
    share, noise = xp.sqrt(2 / information.groups), information.error_variance(variances)
    least = xp.where(search.attempts.held[:, :1], 0.0, xp.minimum(share, 1.0) * noise)
    root, rough = (
        prepared.unit * axes * xp.sqrt(xp.maximum(variances, least)),
        prepared.unit**2 * share * (variances + noise),
    )
    tangents = _tangents(information, local)
    vcov = local.vcov[: len(tangents) + len(x), : len(tangents) + len(x)]

    terms, shifts, first = [], [], 0
    for own, z in zip(members, values, strict=True):
        span, first = slice(first, first + len(z)), first + len(z)
        term, in_covariance, in_rows = next_term(own, z, root[span, span], rows, of_laplace)
        gradient = xp.concatenate([(tangents[:, span, span] * in_covariance).sum((1, 2)), (x * in_rows).sum(1)])
        # The rough errors serve on a boundary, and where the Hessian gave none.
        in_variances = diagonal(matmul(transpose(axes[span, span]), matmul(in_covariance, axes[span, span])))
        square = xp.fmax((gradient * (vcov * gradient).sum(1)).sum(0), ((in_variances * rough[span]) ** 2).sum(0))
        terms.append(term)
        shifts.append(xp.sqrt(square))
    return Error(xp.stack(terms), xp.stack(shifts))


def _tangents(information: Information, local: Local) -> AnyArray:
    """The derivatives of the covariances in θ, (θ, K, K, lanes)."""
    xp, size, lanes = namespace(local.x), len(information.covariance.directions), local.x.shape[1]
    steps = _STEP * local.scale[:size]
    moved = local.x[:size, None] + np.eye(size, size + 1)[:, :, None] * steps[:, None]
    factor = information.factor(xp.tile(local.basis, size + 1), moved.reshape(size, -1))
    covariance = matmul(factor, transpose(factor)).reshape(*factor.shape[:2], size + 1, lanes).transpose(2, 0, 1, 3)
    return (covariance[:-1] - covariance[-1]) / steps[:, None, None]


@compiled
def _derivatives(structure: Any, statistics: Packed, free: Array, predictor: Array, step: Array) -> Array:
    """Each place's score, curvature W, and the next three derivatives of its log-likelihood, (5, places, lanes)."""
    response = response_at(structure, statistics.unpack()[0], free)
    scores, curvatures = jax.vmap(lambda offset: response.derivatives(predictor + offset * step))(_OFFSETS)
    higher = [-jax.numpy.tensordot(own, curvatures, 1) / step**power for power, own in enumerate(_STENCILS, 1)]
    return jax.numpy.stack([scores[0], curvatures[0], *higher]).reshape(5, -1, len(step))


def next_term(members: Members, z: AnyArray, factor: AnyArray, rows: AnyArray, of_laplace: Any) -> tuple[AnyArray, ...]:
    """One grouping's term in each lane, with its derivatives in the covariance and in the fixed part of each row."""
    xp, (score, weight, third, fourth, fifth), width = namespace(rows), rows, len(z)
    outer, factor = z[:, None] * z, factor[:, :, None]
    gram = members.sum(weight * outer)
    precision = matmul(transpose(factor), matmul(gram, factor)) + identity(width)[..., None]
    half = matmul(factor, inverse_root(precision.reshape(width, width, -1), 0.0)[0].reshape(gram.shape))
    covariance = matmul(half, transpose(half))

    def times(matrix: AnyArray, vector: AnyArray) -> AnyArray:
        return (members.spread(matrix) * vector).sum(1)

    moves = times(covariance, z)
    variance = (moves * z).sum(0)
    skew, quartic = members.sum(of_laplace * third * variance * z), of_laplace * fourth * variance
    along = (members.spread(skew) * moves).sum(0)
    # With T = Σ l₃ z ⊗ z ⊗ z, a row's `pulled` is T applied twice to its Pz.
    pulled = xp.stack([(times(members.sum(third * own * outer), moves) * moves).sum(0) for own in z])
    pulled = pulled - (1 - of_laplace) * third * variance**2 * z
    cubes = (pulled * moves).sum(0)
    term = (variance * (quartic + third * along) / 8 + third * cubes / 12).sum(0)

    in_p = members.sum(((quartic + third * along) * z + third * pulled)[:, None] * z) / 4 + skew[:, None] * skew / 8
    in_rows = of_laplace * fifth * variance**2 / 8 + fourth * (variance * along / 4 + cubes / 6)
    in_rows = in_rows + third * (times(in_p, moves) * moves).sum(0)
    # The modes move with the parameters, and take up part of any change in the fixed part.
    kept, collected = identity(width)[..., None] - matmul(gram, covariance), members.sum(in_rows * z)
    by_modes = (kept * collected).sum(1)[:, None] * members.sum(score * z)
    in_covariance = (matmul(kept, matmul(in_p, transpose(kept))) + by_modes).sum(2)
    return term, in_covariance, in_rows - weight * (members.spread(collected) * moves).sum(0)
