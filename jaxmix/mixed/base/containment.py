"""Whether one mixed model is a special case of another, and on how many boundaries of it the special case lies.

Covariances are compared by what they do to random vectors, so labels and codings do not matter, and
`(1 | g) + (1 | g:f)` is found inside `(0 + f | g)`.
"""

import numpy as np

from jaxmix.errors import ModelError, listed
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square, chi_square_mixture
from jaxmix.mixed.base.variance_null import DRAWS, variance_null
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import Seed, generator
from jaxmix.results.response import Pairing

_OUTSIDE = 1e-6
_ZERO = 1e-5
_PROBES = 2
_NOT_NESTED = "so the models are not nested. Use jaxmix.compare."


def check_contains(big: MixedDesign, small: MixedDesign, pairing: Pairing) -> None:
    """Raise `ModelError` unless some values of the larger model's parameters give the smaller model."""
    order = pairing.order
    offset, other = (np.zeros(len(order)) if own is None else own for own in (big.source.offset, small.source.offset))
    shift = pairing.sign * other[order] - offset
    columns = big.residual.whiten(np.column_stack([small.residual.unwhiten(small.basis.q)[order], shift]))
    left = np.linalg.norm(columns - big.basis.q @ (big.basis.q.T @ columns), axis=0)
    outside = np.flatnonzero(left > _OUTSIDE * np.linalg.norm(columns, axis=0))
    if len(outside):
        what = f"the column {listed([small.names[outside[0]]])}" if outside[0] < len(small.names) else "the offset"
        raise ModelError(f"The larger model lacks {what} of the smaller one, {_NOT_NESTED}")
    lost_directions(big, small, order)


def null_distribution(
    larger: MixedDesign, smaller: MixedDesign, order: Ints, df: int, seed: Seed, reml: bool | None = None
) -> NullDistribution | None:
    """By the number of variances that the smaller model sets to zero. `reml` is given by linear models."""
    lost = lost_directions(larger, smaller, order)
    if len(lost) != 1:
        return None if lost else chi_square(df)
    if reml is not None and df == 1 and lost[0].stop - lost[0].start == 1:
        return variance_null(larger, lost[0].start, reml, DRAWS, seed)[0]
    return chi_square_mixture(df)


def lost_directions(larger: MixedDesign, smaller: MixedDesign, order: Ints) -> list[slice]:
    """Write a typical covariance of the smaller model in the larger one's terms, and return the block of each
    direction in which it has no variance."""
    random = generator(0)
    probes = random.standard_normal((_PROBES, len(order)))
    covariance, size = larger.covariance, smaller.covariance.size
    typical = np.diag(random.uniform(1, 2, size)) + random.uniform(0.1, 0.5, (size, size)) / size
    target = _images(smaller, smaller.covariance.nearest(np.maximum(typical, typical.T))[None], probes, order)[:, 0]
    axes = covariance.spectrum(np.eye(covariance.size)[..., None]).axes[..., 0]
    tangents = axes @ covariance.tangents() @ axes.T
    images = _images(larger, tangents, probes, np.arange(len(order)))
    length = np.linalg.norm(images, axis=0)
    length[length == 0] = 1.0
    weights = np.linalg.lstsq(images / length, target)[0] / length
    variances = covariance.spectrum(np.tensordot(weights, tangents, 1)[..., None]).variances[:, 0]
    reproduced = np.linalg.norm(images @ weights - target) <= _OUTSIDE * np.linalg.norm(target)
    if not reproduced or variances.min() < -_ZERO:
        raise ModelError(f"The larger model's random terms do not include those of the smaller one, {_NOT_NESTED}")
    lost = [direction for direction in covariance.directions[covariance.is_scale] if variances[direction] < _ZERO]
    return [span for _, span in covariance.placed for direction in lost if span.start <= direction < span.stop]


def _images(design: MixedDesign, matrices: Floats, probes: Floats, order: Ints) -> Floats:
    """Z E Z' times the probes, for each of the K × K `matrices` E: (probes × rows, matrices)."""
    values, sums = [], []
    for grouping in design.groupings:
        codes = grouping.codes[order]
        for column in grouping.values[:, order]:
            values.append(column)
            sums.append(np.array([np.bincount(codes, column * probe)[codes] for probe in probes]))
    return np.array([np.ravel(sum(e[i, j] * values[i] * sums[j] for i, j in np.argwhere(e))) for e in matrices]).T
