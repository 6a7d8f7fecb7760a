"""Drawing the responses of a linear mixed model whose residuals are independent."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxmix.mixed.base.simulation import Predictor
from jaxmix.mixed.covariance.residual import Residual
from jaxmix.numerics import streams
from jaxmix.numerics.arrays import AnyArray, namespace


class NormalSampler(NamedTuple):
    predictor: Predictor
    sigma: AnyArray
    residual: Residual

    def draw(self, key: AnyArray, first: AnyArray, lanes: int, covariates: Mapping[str, AnyArray]) -> AnyArray:
        rows, effects = self.predictor.columns.at(covariates), self.predictor.effects
        normals = streams.normal(key, first, effects + len(rows.offset), lanes)
        xp, noise = namespace(key), self.sigma * normals[effects:]
        if self.predictor.columns.weights_name is None:
            return self.predictor.draw(normals, rows) + self.residual.unwhiten(noise)
        # A row with a weight of zero is not fitted, and gets no noise.
        return self.predictor.draw(normals, rows) + noise / xp.sqrt(xp.where(rows.weights == 0, np.inf, rows.weights))
