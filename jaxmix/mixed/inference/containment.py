"""Whether one mixed model is a special case of another, and on how many boundaries of it the special case lies.

Covariances are compared by what they do to random vectors, so labels and codings do not matter, and
`(1 | g) + (1 | g:f)` is found inside `(0 + f | g)`.
"""

import numpy as np

from jaxmix.errors import ModelError, listed
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square, chi_square_mixture
from jaxmix.mixed.covariance.unstructured import Pattern
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.inference.boundary import DRAWS, variance_null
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
    shift = pairing.sign * _column(small.source.offset, 0.0, len(order))[order]
    shift -= _column(big.source.offset, 0.0, len(order))
    columns = np.column_stack([(small.basis.q / _column(small.scale, 1.0, len(order))[:, None])[order], shift])
    columns *= _column(big.scale, 1.0, len(order))[:, None]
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


def _column(values: Floats | None, default: float, rows: int) -> Floats:
    return np.full(rows, default) if values is None else values


def lost_directions(larger: MixedDesign, smaller: MixedDesign, order: Ints) -> list[slice]:
    """Write a typical covariance of the smaller model in the larger one's terms, and return the block of each
    direction in which it has no variance."""
    random = generator(0)
    probes = random.standard_normal((_PROBES, len(order)))
    pattern, own = (Pattern(tuple(group.blocks for group in design.groupings)) for design in (larger, smaller))
    typical = np.where(own.on_diagonal, random.uniform(1, 2, len(own.on_diagonal)), 0.0)
    typical += random.uniform(0.1, 0.5, len(typical)) / own.spans[-1].stop
    target = _images(smaller, own.entries, probes, order) @ typical
    images = _images(larger, pattern.entries, probes, np.arange(len(order)))
    length = np.linalg.norm(images, axis=0)
    length[length == 0] = 1.0
    weights = np.linalg.lstsq(images / length, target)[0] / length
    triangle = pattern.triangle(weights[None])[0]
    variances = [np.linalg.eigvalsh(triangle[span, span]) for span in pattern.spans]
    reproduced = np.linalg.norm(images @ weights - target) <= _OUTSIDE * np.linalg.norm(target)
    if not reproduced or min(values[0] for values in variances) < -_ZERO:
        raise ModelError(f"The larger model's random terms do not include those of the smaller one, {_NOT_NESTED}")
    return [span for span, values in zip(pattern.spans, variances, strict=True) for value in values if value < _ZERO]


def _images(design: MixedDesign, entries: tuple[Ints, Ints], probes: Floats, order: Ints) -> Floats:
    """Z E Z' times the probes, for the symmetric E of each variance and covariance: (probes × rows, parameters)."""
    values, sums = [], []
    for grouping in design.groupings:
        codes = grouping.codes[order]
        for column in grouping.values[:, order]:
            values.append(column)
            sums.append(np.array([np.bincount(codes, column * probe)[codes] for probe in probes]))
    pairs = zip(*entries, strict=True)
    return np.array([(values[i] * sums[j] + values[j] * sums[i]).ravel() / (1 + (i == j)) for i, j in pairs]).T
