"""The columns of a design for datasets in which some of its variables differ, in NumPy or in compiled code.

A variable that differs does so in every role that it has: in X, in Z, as an offset and as the weights.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmix.formula.varying import Part, VaryingMatrix, varying_matrices
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.lanes import matmul
from jaxmix.numerics.packing import static, tree_of_arrays


class RowValues(NamedTuple):
    """X times `to_coef`, (columns, rows, lanes); each grouping's values, likewise; the offset and the weights;
    any columns of `log_sd`; and the same of a generalized model's other `parts`.

    An array that all lanes share has a last axis of length one.
    """

    x: AnyArray
    values: list[AnyArray]
    offset: AnyArray
    weights: AnyArray
    log_sd: AnyArray = None
    parts: Mapping[str, Any] = {}


class _Conditioned(NamedTuple):
    """`conditioning` times the columns of `matrices` or, where none of those varies, the `shared` columns."""

    matrices: list[VaryingMatrix]
    conditioning: AnyArray
    shared: AnyArray

    def at(self, covariates: Mapping[str, AnyArray]) -> AnyArray:
        if not self.matrices:
            return self.shared[..., None]
        columns = [matrix.matrix(covariates) for matrix in self.matrices]
        stacked = namespace(*columns).concatenate(columns)
        flat = matmul(self.conditioning[..., None], stacked.reshape(len(stacked), 1, -1))
        return flat.reshape(-1, *stacked.shape[1:])


@tree_of_arrays
class Columns:
    """`offset` is the part that does not vary. The weights and a further offset may be covariates, by name."""

    x: _Conditioned
    values: list[_Conditioned]
    offsets: list[VaryingMatrix]
    offset: AnyArray
    weights: AnyArray
    log_sd: _Conditioned | None
    parts: dict[str, "Columns"]
    names: frozenset[str] = static()
    offset_name: str | None = static()
    weights_name: str | None = static()

    @classmethod
    def of(cls, design: MixedDesign, names: Collection[str] = ()) -> Self:
        source, frame = design.source, design.source.rows.frame
        names = frozenset(name for name in names if name in frame)
        parts = formula_parts(design)
        matrices = dict(zip(map(id, parts), varying_matrices(parts, frame, names), strict=True)) if names else {}

        def conditioned(recipes: Collection[Part], conditioning: AnyArray, shared: AnyArray) -> _Conditioned:
            own = [matrices[id(recipe)] for recipe in recipes] if names else []
            varies = any(any(matrix.varies) for matrix in own)
            return _Conditioned(own, conditioning, None) if varies else _Conditioned([], None, shared)

        roles = {role: name if (name := source.roles.get(role)) in names else None for role in ("offset", "weights")}
        offsets = [term for term in source.formula.offsets if names and any(matrices[id(term)].varies)]
        return cls(
            conditioned([design.fixed], design.conditioning, design.residual.unwhiten(design.basis.q).T),
            [conditioned(grouping.recipes, grouping.conditioning.T, grouping.values) for grouping in design.groupings],
            [matrices[id(term)] for term in offsets],
            source.offset_without(offsets, argument=bool(roles["offset"]))[:, None],
            (np.ones(len(frame)) if source.weights is None else source.weights)[:, None],
            design.log_sd and conditioned([design.log_sd.recipe], design.log_sd.to_user.T, design.log_sd.values),
            {name: cls.of(part, names) for name, part in design.parts.items()},
            names,
            roles["offset"],
            roles["weights"],
        )

    @property
    def on_device(self) -> bool:
        """Whether `at` can be compiled. A spline of a varying covariate cannot."""
        parts = [self.x, *self.values, *([self.log_sd] if self.log_sd else [])]
        matrices = [*self.offsets, *(matrix for part in parts for matrix in part.matrices)]
        return all(own.on_device for own in matrices) and all(part.on_device for part in self.parts.values())

    def at(self, covariates: Mapping[str, AnyArray]) -> RowValues:
        """The columns for encoded covariates, each of shape (rows, lanes)."""
        offset = sum((matrix.matrix(covariates)[0] for matrix in self.offsets), self.offset)
        return RowValues(
            self.x.at(covariates),
            [values.at(covariates) for values in self.values],
            offset if self.offset_name is None else offset + covariates[self.offset_name],
            self.weights if self.weights_name is None else covariates[self.weights_name],
            self.log_sd and self.log_sd.at(covariates),
            {name: part.at(covariates) for name, part in self.parts.items()},
        )


def formula_parts(design: MixedDesign) -> list[Part]:
    """All that the formula computes from the predictors."""
    recipes = [recipe for grouping in design.groupings for recipe in grouping.recipes]
    recipes += [design.log_sd.recipe] if design.log_sd else []
    theirs = [own for part in design.parts.values() for own in formula_parts(part)]
    return [design.fixed, *recipes, *design.source.formula.offsets, *theirs]
