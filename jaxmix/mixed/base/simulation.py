"""Drawing the linear predictor of a mixed model, in NumPy or in compiled code."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxmix.mixed.design.columns import Columns, RowValues
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.lanes import matmul, transpose
from jaxmix.numerics.packing import static, tree_of_arrays


@tree_of_arrays
class Predictor:
    """η = offset + Xβ + ZΛu, from `effects` standard normals u.

    `coef` is on the conditioned X. Each grouping has its Λ in `roots`, and in `places` where each row finds its u.
    """

    columns: Columns
    coef: AnyArray
    roots: list[AnyArray]
    places: list[AnyArray]
    effects: int = static()

    @classmethod
    def of(cls, design: MixedDesign, columns: Columns, coef: Floats, factor: Floats) -> Self:
        places, effects = [], 0
        for grouping in design.groupings:
            first = effects + grouping.count * np.arange(grouping.width)[:, None]
            places.append((first + grouping.codes).astype(np.uint32))
            effects += grouping.size
        return cls(columns, design.basis.r @ coef, [factor[span, span] for span in design.spans], places, effects)

    def draw(self, normals: AnyArray, rows: RowValues) -> AnyArray:
        """η, (rows, lanes), from the first `effects` of some normals, (values, lanes), and the values of `columns`."""
        total = rows.offset + namespace(normals).tensordot(self.coef, rows.x, 1)
        for root, places, values in zip(self.roots, self.places, rows.values, strict=True):
            loadings = matmul(transpose(root)[..., None, None], values[:, None])[:, 0]
            for loading, place in zip(loadings, places, strict=True):
                total = total + loading * normals[place]
        return total


def varied_columns(design: MixedDesign, covariates: Mapping[str, Any]) -> tuple[Floats, list[Floats], Floats]:
    """Return X, each grouping's values and the offset, for encoded covariates of shape (datasets, rows).

    Their shapes are (datasets, rows, columns), (effects, datasets, rows) and (datasets, rows).
    """
    shape = next(iter(covariates.values())).shape
    rows = Columns.of(design, covariates).at({name: values.T for name, values in covariates.items()})
    x = np.broadcast_to(rows.x.T, (*shape, len(rows.x))) @ design.basis.r
    return x, [np.broadcast_to(v.mT, (len(v), *shape)) for v in rows.values], np.broadcast_to(rows.offset.T, shape)


def add_predictor(
    total: Floats,
    design: MixedDesign,
    coef: Floats,
    factor: Floats,
    normals: Floats,
    covariates: Mapping[str, AnyArray],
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
