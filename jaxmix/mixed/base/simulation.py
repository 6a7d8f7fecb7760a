"""Drawing the linear predictor of a mixed model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxmix.formula.design import evaluate
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed, draw_replicates


def varied_columns(design: MixedDesign, covariates: Mapping[str, NDArray[Any]]) -> tuple[Floats, list[Floats], Floats]:
    """Return X, each grouping's values and the offset, for predictors of shape (datasets, rows).

    Their shapes are (datasets, rows, columns), (effects, datasets, rows) and (datasets, rows).
    """
    source = design.source
    frame, shape = source.rows.stacked(covariates), next(iter(covariates.values())).shape
    x = design.fixed.matrix(frame)[:, design.basis.kept].reshape(*shape, -1)
    values = [grouping.values_for(frame).reshape(-1, *shape) for grouping in design.groupings]
    offset = np.zeros(shape) if source.offset is None else np.tile(source.offset, (shape[0], 1))
    for term in source.formula.offsets:
        offset += evaluate(term, frame).reshape(shape) - evaluate(term, source.rows.frame)
    return x, values, offset


def draw_responses(
    design: MixedDesign,
    coef: Floats,
    factor: Floats,
    noise: Floats | float,
    n: int,
    seed: Seed,
    start: int,
    covariates: Mapping[str, NDArray[Any]],
) -> Floats:
    """Draw Xβ + offset + Zb + noise × e, of shape (n, rows), where the conditioned effects have the root `factor`."""
    rows = len(design.source.rows)
    size = rows + sum(grouping.size for grouping in design.groupings)
    step = max(1, (1 << 16) // size // 64) * 64
    responses = np.empty((max(int(n), 0) if isinstance(n, int | np.integer) else 0, rows))
    for first in range(0, max(len(responses), 1), step):
        own = slice(first, first + step)
        count = len(responses[own]) or n
        normals = draw_replicates(
            lambda rng, count: rng.standard_normal((count, size)), count, seed, start + first, size
        )
        total = np.multiply(normals[:, :rows], noise, out=responses[own])
        add_predictor(total, design, coef, factor, normals[:, rows:], {name: v[own] for name, v in covariates.items()})
    return responses


def add_predictor(
    total: Floats,
    design: MixedDesign,
    coef: Floats,
    factor: Floats,
    normals: Floats,
    covariates: Mapping[str, NDArray[Any]],
) -> None:
    """Add Xβ + offset + Zb to `total`, (datasets, rows), making each dataset's b from its row of standard normals."""
    x, values, offset = design.x, [grouping.values for grouping in design.groupings], design.source.offset
    if covariates:
        x, values, offset = varied_columns(design, covariates)
    total += x @ coef + (0.0 if offset is None else offset)
    used = 0
    for grouping, span, columns in zip(design.groupings, design.spans, values, strict=True):
        standard = normals[:, used : used + grouping.size].reshape(len(total), grouping.width, grouping.count)
        for effects, column in zip(np.einsum("ab,dbg->adg", factor[span, span], standard), columns, strict=True):
            term = effects.take(grouping.codes, axis=1)
            total += np.multiply(term, column, out=term)
        used += grouping.size
