"""Whether one mixed model is a special case of another, and on how many boundaries of it the special case lies.

Covariances are compared by what they do to random vectors, so labels and codings do not matter, and
`(1 | g) + (1 | g:f)` is found inside `(0 + f | g)`.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmix.errors import ModelError, listed
from jaxmix.mixed.covariance.unstructured import Pattern
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.inference.boundary import DRAWS, mixture_test, simulated_test
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.random import Seed, generator
from jaxmix.results.alignment import match_rows
from jaxmix.results.comparison import NEEDS_BOOTSTRAP

if TYPE_CHECKING:
    from jaxmix.mixed.base.fit import MixedFit

_OUTSIDE = 1e-6
_ZERO = 1e-5
_PROBES = 2
_NOT_NESTED = "so the models are not nested. Use jaxmix.compare."


def check_contains(larger: "MixedFit", smaller: Any) -> None:
    """Raise `ModelError` unless some values of the larger model's parameters give the smaller model."""
    if type(smaller) is not type(larger):
        raise ModelError(f"The fits are of different kinds, {_NOT_NESTED}")
    order, big, small = match_rows(larger, smaller), larger.design, smaller.design
    ratio = _column(small.source.weights, 1.0, len(order))[order] / _column(big.source.weights, 1.0, len(order))
    if np.ptp(ratio) > 1e-10 * ratio[0]:
        raise ModelError(f"The fits have different weights, {_NOT_NESTED}")
    shift = _column(small.source.offset, 0.0, len(order))[order] - _column(big.source.offset, 0.0, len(order))
    columns = np.column_stack([(small.basis.q / _column(small.scale, 1.0, len(order))[:, None])[order], shift])
    columns *= _column(big.scale, 1.0, len(order))[:, None]
    left = np.linalg.norm(columns - big.basis.q @ (big.basis.q.T @ columns), axis=0)
    outside = np.flatnonzero(left > _OUTSIDE * np.linalg.norm(columns, axis=0))
    if len(outside):
        what = f"the column {listed([small.names[outside[0]]])}" if outside[0] < len(small.names) else "the offset"
        raise ModelError(f"The larger model lacks {what} of the smaller one, {_NOT_NESTED}")
    _lost_directions(larger, smaller, order)


def boundary_test(
    larger: "MixedFit", smaller: "MixedFit", statistic: float, seed: Seed, reml: bool | None = None
) -> tuple[float, str] | None:
    """The p-value and its method where the smaller model sets a variance to zero. `reml` is given by linear models."""
    lost = _lost_directions(larger, smaller, match_rows(larger, smaller))
    if len(lost) != 1:
        return NEEDS_BOOTSTRAP if lost else None
    df = larger.npar - smaller.npar
    if reml is not None and df == 1 and lost[0].stop - lost[0].start == 1:
        return simulated_test(larger.design, lost[0].start, reml, statistic, DRAWS, seed)[:2]
    return mixture_test(statistic, df)


def _column(values: Floats | None, default: float, rows: int) -> Floats:
    return np.full(rows, default) if values is None else values


def _lost_directions(larger: "MixedFit", smaller: "MixedFit", order: Ints) -> list[slice]:
    """Write a typical covariance of the smaller model in the larger one's terms, and return the block of each
    direction in which it has no variance."""
    random = generator(0)
    probes = random.standard_normal((_PROBES, len(order)))
    pattern, own = (Pattern(tuple(group.blocks for group in fit.design.groupings)) for fit in (larger, smaller))
    typical = np.where(own.on_diagonal, random.uniform(1, 2, len(own.on_diagonal)), 0.0)
    typical += random.uniform(0.1, 0.5, len(typical)) / own.spans[-1].stop
    target = _images(smaller.design, own.entries, probes, order) @ typical
    images = _images(larger.design, pattern.entries, probes, np.arange(len(order)))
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
