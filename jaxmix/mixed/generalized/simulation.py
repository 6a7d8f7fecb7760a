"""Drawing the responses of a generalized mixed model, in NumPy or in compiled code."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from jaxmix.distributions.record import Family
from jaxmix.mixed.base.simulation import Predictor
from jaxmix.mixed.design.columns import Columns
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.response import Outcome
from jaxmix.mixed.generalized.values import Values
from jaxmix.numerics import streams
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.packing import tree_of_arrays
from jaxmix.numerics.variates import Variates

_LARGEST_LOGIT = 700.0


def to_predictors(family: Family, linear: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
    """The family's predictors from those of the regressions, which give log φ in place of α, and may be infinite."""
    found = dict(linear)
    if family.zero:
        found["zero"] = namespace(found["zero"]).maximum(found["zero"], -_LARGEST_LOGIT)
    if family.dispersion:
        found["dispersion"] = namespace(found["dispersion"]).exp(family.dispersion.power * found["dispersion"])
    return found


@tree_of_arrays
class Sampler:
    """The predictors that have a formula are `regressions`, and the others `constants`."""

    regressions: dict[str, Predictor]
    constants: dict[str, AnyArray]
    outcome: Outcome

    @classmethod
    def of(cls, design: MixedDesign, columns: Columns, outcome: Outcome, values: Values) -> Self:
        family, regressions = outcome.family, {"mean": Predictor.of(design, columns, values.coef, values.factor)}
        for name, part in design.parts.items():
            regressions[name] = Predictor.of(part, columns.parts[name], getattr(values, name), values.zero_factor)
        constants = {"shape": values.shape[:, None]} if family.shape else {}
        if family.dispersion and "dispersion" not in regressions:
            constants["dispersion"] = np.float64(values.dispersion[0])
        return cls(regressions, constants, outcome)

    def draw(self, key: AnyArray, first: AnyArray, lanes: int, covariates: Mapping[str, AnyArray]) -> AnyArray:
        """The zero part takes its effects from the normals after the mean's."""
        mean, linear = self.regressions["mean"], dict(self.constants)
        normals = streams.normal(key, first, max(sum(own.effects for own in self.regressions.values()), 1), lanes)
        rows = mean.columns.at(covariates)
        for name, own in self.regressions.items():
            linear[name] = own.draw(normals if own is mean else normals[mean.effects :], rows.parts.get(name, rows))
        variates = Variates(key, first, *linear["mean"].shape)
        return self.outcome.at(covariates).draw(variates, **to_predictors(self.outcome.family, linear))
