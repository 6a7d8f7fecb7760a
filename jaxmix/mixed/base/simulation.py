"""Drawing the linear predictor of a mixed model, in NumPy or in compiled code."""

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
    For related levels, that is among what the grouping's sampler makes of the normals from its `first` on.
    """

    columns: Columns
    coef: AnyArray
    roots: list[AnyArray]
    places: list[AnyArray]
    samplers: list[Any]
    first: tuple[int, ...] = static()
    effects: int = static()

    @classmethod
    def of(cls, design: MixedDesign, columns: Columns, coef: Floats, factor: Floats) -> Self:
        places, first = [], [0]
        samplers = [grouping.relatedness.sampler if grouping.relatedness else None for grouping in design.groupings]
        for grouping, sampler in zip(design.groupings, samplers, strict=True):
            own = (0 if sampler else first[-1]) + grouping.count * np.arange(grouping.width)[:, None]
            places.append((own + grouping.codes).astype(np.uint32))
            first.append(first[-1] + (grouping.width * sampler.normals if sampler else grouping.size))
        roots = [factor[span, span] for span in design.spans]
        return cls(columns, design.basis.r @ coef, roots, places, samplers, tuple(first), first[-1])

    def draw(self, normals: AnyArray, rows: RowValues) -> AnyArray:
        """η, (rows, lanes), from the first `effects` of some normals, (values, lanes), and the values of `columns`."""
        total = rows.offset + namespace(normals).tensordot(self.coef, rows.x, 1)
        xp = namespace(normals)
        for index, (root, places, values) in enumerate(zip(self.roots, self.places, rows.values, strict=True)):
            loadings, effects = matmul(transpose(root)[..., None, None], values[:, None])[:, 0], normals
            if sampler := self.samplers[index]:
                own = normals[self.first[index] : self.first[index + 1]]
                effects = xp.concatenate([sampler(part) for part in xp.split(own, len(root))])
            for loading, place in zip(loadings, places, strict=True):
                total = total + loading * effects[place]
        return total if self.roots else xp.broadcast_to(total, (len(total), normals.shape[1]))
