"""Drawing responses with correlated residuals, in NumPy or in compiled code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmix.mixed.base.simulation import Predictor
from jaxmix.numerics import streams
from jaxmix.numerics.arrays import AnyArray, namespace


class SerialSampler(NamedTuple):
    """The residuals are `sd` × exp(`log_sd`) × `root` z over the roots of the weights. Arrays have the lanes last."""

    predictor: Predictor
    sd: AnyArray
    log_sd: AnyArray
    root: Any

    def draw(self, key: AnyArray, first: AnyArray, lanes: int, covariates: Mapping[str, AnyArray]) -> AnyArray:
        xp, rows, effects = namespace(key), self.predictor.columns.at(covariates), self.predictor.effects
        normals = streams.normal(key, first, effects + len(rows.offset), lanes)
        # A row with a weight of zero is not fitted, and gets no noise.
        sd = self.sd / xp.sqrt(xp.where(rows.weights == 0, np.inf, rows.weights))
        if rows.log_sd is not None:
            sd = sd * xp.exp(xp.tensordot(self.log_sd, rows.log_sd, 1))
        noise = normals[effects:] if self.root is None else self.root @ normals[effects:]
        return self.predictor.draw(normals, rows) + sd * noise
