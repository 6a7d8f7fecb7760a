"""Standardized variables, in which everything is estimated, and the way back to the data's units."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxmix.mediation.equations.records import Parameters, auxiliary_of
from jaxmix.mediation.equations.system import System
from jaxmix.numerics.arrays import AnyArray, Floats, namespace, pad

_ROUNDING = 1e-14


class Scaling(NamedTuple):
    """A standardized variable is (variable − centre) / scale. Both have the shape (..., variables)."""

    centre: Floats
    scale: Floats

    def coefficient_map(self, system: System, centred: Collection[int] = ()) -> tuple[Floats, Floats]:
        """Return T and c such that T β + c are the coefficients in the data's units, with some predictors `centred`."""
        centre = np.where(np.isin(np.arange(system.variables), list(centred)), 0.0, self.centre)
        single = np.diag(1 / self.scale)
        single[0] -= centre / self.scale
        columns = pad(single, system.width, system.width).copy()
        for index, (i, j) in enumerate(system.products, system.variables):
            weights = [1, -centre[j], -centre[i], centre[i] * centre[j]]
            columns[[index, i, j, 0], index] = np.array(weights) / (self.scale[i] * self.scale[j])
        response = np.array(system.responses)[system.response_of]
        matrix = columns[np.ix_(system.column_of, system.column_of)] * (response[:, None] == response)
        return self.scale[response, None] * matrix, self.centre[response] * (system.column_of == 0)

    def to_units(self, system: System, parameters: Parameters) -> Parameters:
        """Take parameters, or draws of them, to the data's units."""
        return self._convert(system, parameters, back=False)

    def to_standard(self, system: System, parameters: Parameters) -> Parameters:
        return self._convert(system, parameters, back=True)

    def _convert(self, system: System, parameters: Parameters, back: bool) -> Parameters:
        (matrix, offset), scale = self.coefficient_map(system), self.scale[list(system.responses)]
        if back:
            matrix, scale = np.linalg.inv(matrix), 1 / scale
        coef = (parameters.coef - offset) @ matrix.T if back else parameters.coef @ matrix.T + offset
        converted, random = parameters._replace(coef=coef, sigma=parameters.sigma * scale), list(system.random)
        if random:
            converted = converted._replace(random=matrix[random][:, random] @ parameters.random)
        if parameters.auxiliary is not None:
            inner = self._convert(*auxiliary_of(system, parameters), back)
            converted = converted._replace(auxiliary=np.concatenate([inner.coef, np.log(inner.sigma)], axis=-1))
        return converted


def standardize(system: System, variables: AnyArray, used: AnyArray = None) -> tuple[AnyArray, Scaling]:
    """Return all columns, (..., columns, rows), from the variables. A NumPy array is standardized in place.

    `used` marks the rows, or the single entries, to take. The others become zeros. A discrete response stays as it
    is, and a constant variable becomes NaN.
    """
    xp, index = namespace(variables), np.arange(system.variables)
    slopes = [slope for *_, slope in system.halves]
    unscaled = np.isin(index, [0, *slopes, *(eq.responses[0] for eq in system.equations if eq.discrete)])
    count = variables.shape[-1] if used is None else used.sum(axis=-1)
    with np.errstate(all="ignore"):
        variables = variables if used is None else xp.where(used, variables, 0.0)
        centre = xp.where(np.isin(index, [0, *slopes, *system.uncentred]), 0.0, variables.sum(axis=-1) / count)
        variables -= centre[..., None]
        if used is not None:
            variables *= used
        squares = np.vecdot(variables, variables) if xp is np else xp.sum(variables * variables, axis=-1)
        scale = xp.sqrt(squares / count)
        scale = xp.where(unscaled, 1.0, xp.where((scale > _ROUNDING * abs(centre)) & (scale < np.inf), scale, np.nan))
        variables *= 1 / scale[..., None]
        for difference, average, slope in system.halves:
            variables[slope] *= scale[difference] / scale[average]
    return system.expand(variables), Scaling(centre, scale)
