"""Whether one mixed model is a special case of another, and on how many boundaries of it the special case lies.

Covariances are compared by what they do to random vectors, so labels and codings do not matter, and
`(1 | g) + (1 | g:f)` is found inside `(0 + f | g)`.
"""

from collections.abc import Callable

import numpy as np

from jaxmix.errors import ModelError, listed
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square, chi_square_mixture
from jaxmix.mixed.base.variance_null import DRAWS, variance_null
from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.mixed.covariance.correlated import Correlated
from jaxmix.mixed.covariance.structures import Covariance
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import Seed, generator
from jaxmix.results.response import Pairing

_OUTSIDE = 1e-6
_ZERO = 1e-5
_ROUNDING = 1e-11
_PROBES = 2
_NOT_NESTED = "so the models are not nested. Use jaxmix.compare."


def check_contains(big: MixedDesign, small: MixedDesign, pairing: Pairing) -> None:
    """Raise `ModelError` unless some values of the larger model's parameters give the smaller model."""
    check_fixed_part(big, small, pairing)
    lost_directions(big, small, pairing.order)


def check_fixed_part(big: MixedDesign, small: MixedDesign, pairing: Pairing) -> None:
    order = pairing.order
    offset, other = (np.zeros(len(order)) if own is None else own for own in (big.source.offset, small.source.offset))
    shift = pairing.sign * other[order] - offset
    columns = big.residual.whiten(np.column_stack([small.residual.unwhiten(small.basis.q)[order], shift]))
    left = np.linalg.norm(columns - big.whole_basis.q @ (big.whole_basis.q.T @ columns), axis=0)
    outside = np.flatnonzero(left > _OUTSIDE * np.linalg.norm(columns, axis=0))
    if len(outside):
        what = f"the column {listed([small.names[outside[0]]])}" if outside[0] < len(small.names) else "the offset"
        raise ModelError(f"The larger model lacks {what} of the smaller one, {_NOT_NESTED}")


def null_distribution(
    larger: MixedDesign, smaller: MixedDesign, order: Ints, df: int, seed: Seed, reml: bool | None = None
) -> NullDistribution | None:
    """By the number of variances that the smaller model sets to zero. `reml` is given by linear models."""
    lost = lost_directions(larger, smaller, order)
    if len(lost) != 1:
        return None if lost else chi_square(df)
    if reml is not None and df == 1 and lost[0].stop - lost[0].start == 1:
        return variance_null(larger, lost[0].start, reml, DRAWS, seed)[0]
    is_correlation = any(isinstance(own, Correlated) and span == lost[0] for own, span in larger.covariance.placed)
    return chi_square_mixture(df, "a parameter is at an end of its range") if is_correlation else chi_square_mixture(df)


def lost_directions(larger: MixedDesign, smaller: MixedDesign, order: Ints) -> list[slice]:
    """Write a typical covariance of the smaller model in the larger one's terms, and return the block of each
    boundary on which it lies, such as a direction in which it has no variance."""
    if not larger.groupings:
        if smaller.groupings:
            raise ModelError(f"The larger model lacks the random terms of the smaller one, {_NOT_NESTED}")
        return []
    covariance, probes = larger.covariance, generator(0).standard_normal((len(order), _PROBES))
    target, image = (
        image_of_effects(smaller, probes, order)(smaller.covariance.typical()),
        image_of_effects(larger, probes),
    )
    target, size = target / (np.linalg.norm(target) or 1.0), covariance.size
    linear = np.array([block.is_linear for block in covariance.blocks for _ in block.directions], bool)
    tangents = covariance.tangents(covariance.typical())[linear]
    images = np.reshape([image(tangent) for tangent in tangents], (len(tangents), len(target))).T
    length = np.linalg.norm(images, axis=0)
    length[length == 0] = 1.0
    solve = np.linalg.pinv(images / length, _ROUNDING) / length[:, None]

    def completed(matrix: Floats) -> Floats:
        """Give the linear structures what the others leave of the target."""
        return matrix + np.tensordot(solve @ (target - image(matrix)), tangents, 1)

    def misfit(matrix: Floats) -> Floats:
        return image(completed(matrix)) - target

    unit = 1 / np.linalg.norm(image(np.eye(size)))
    found = completed(np.zeros((size, size)) if linear.all() else _closest_correlated(covariance, misfit, unit))
    variances = covariance.spectrum(found[..., None]).variances[:, 0] / unit
    if np.linalg.norm(image(found) - target) > _OUTSIDE or variances.min() < -_ZERO:
        raise ModelError(f"The larger model's random terms do not include those of the smaller one, {_NOT_NESTED}")
    lost = [
        span
        for block, span in covariance.placed
        for _ in range(_boundaries(block, variances[span], found[span, span] / unit))
    ]
    if not linear.all():
        slopes = np.array([image(tangent) for tangent in covariance.tangents(found * (abs(found) > _ZERO * unit))])
        # Where a parameter has no effect under the smaller model, no mixture of chi-squares applies.
        lost += 2 * [slice(0, size)] * int(np.linalg.matrix_rank(slopes, rtol=_ZERO) < len(slopes))
    return lost


def _boundaries(block: Covariance, variances: Floats, matrix: Floats) -> int:
    if not isinstance(block, Correlated):
        return int((variances[block.directions[block.is_scale]] < _ZERO).sum())
    deviations, rho = block.parameters(matrix[..., None])
    return int((deviations**2 < _ZERO).sum() + (min(1 - rho[0], rho[0] - block.least_correlation) < _ZERO))


def _closest_correlated(covariance: BlockDiagonal, misfit: Callable[[Floats], Floats], unit: float) -> Floats:
    """The matrix with the least `misfit` among those that have only the blocks of compound symmetry and AR(1)."""
    from scipy import optimize

    blocks = [(block, span) for block, span in covariance.placed if isinstance(block, Correlated)]

    def matrix(parameters: Floats) -> Floats:
        whole = np.zeros(covariance.pattern.shape)
        for block, span in blocks:
            own, parameters = np.split(parameters, [len(block.directions)])
            whole[span, span] = unit * block.matrix(own[:-1, None], own[-1:])[..., 0]
        return whole

    start = np.concatenate([np.where(block.is_scale, 1.0, 0.5) for block, _ in blocks])
    tolerances = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-14)
    best = matrix(optimize.least_squares(lambda own: misfit(matrix(own)), start, max_nfev=200, **tolerances).x)
    return covariance.nearest(best)


def image_of_effects(
    design: MixedDesign, probes: Floats, order: Ints | slice = slice(None)
) -> Callable[[Floats], Floats]:
    """The map from a K × K matrix E to ZEZ' times the probes, flattened, with the rows in `order`."""
    own = np.empty_like(probes)
    own[order] = probes
    maps = [
        (group.covariance_times(group.values, own), span)
        for group, span in zip(design.groupings, design.spans, strict=True)
    ]
    return lambda e: sum((times(e[at, at]) for times, at in maps if e[at, at].any()), 0 * own)[order].ravel()


def same_fixed(one: MixedDesign, other: MixedDesign) -> bool:
    """Whether the model matrices span one space with the same volume, so that their REML constants agree."""
    if one is other:
        return True
    if one.basis.q.shape != other.basis.q.shape:
        return False
    overlap = one.basis.q.T @ other.basis.q
    volumes = [np.log(np.diagonal(d.basis.r) * d.residual.mean_variance**0.5).sum() for d in (one, other)]
    same_space = np.allclose(overlap.T @ overlap, np.eye(len(overlap)), rtol=0, atol=1e-10)
    same_offset = np.array_equal(one.source.offset, other.source.offset)
    return same_space and same_offset and abs(volumes[0] - volumes[1]) < 1e-8
