"""Drawing the linear predictor of a mixed model, in NumPy or in compiled code."""

from typing import Self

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
