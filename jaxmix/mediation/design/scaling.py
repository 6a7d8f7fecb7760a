"""Standardized variables, in which everything is estimated, and the way back to the data's units."""

from typing import NamedTuple

import numpy as np

from jaxmix.mediation.design.variables import CENTRED, Groups
from jaxmix.mediation.equations.likelihood import Parameters, Sample
from jaxmix.mediation.equations.system import System
from jaxmix.numerics.arrays import Floats, bucket, pad

_ROUNDING = 1e-14


class Scaling(NamedTuple):
    """A standardized variable is (variable − centre) / scale. Both have the shape (..., variables)."""

    centre: Floats
    scale: Floats

    def coefficient_map(self, system: System) -> tuple[Floats, Floats]:
        """Return T and c such that T β + c are the coefficients in the data's units, for one dataset."""
        single = np.diag(1 / self.scale)
        single[0] -= self.centre / self.scale
        columns = pad(single, system.width, system.width).copy()
        for index, (i, j) in enumerate(system.products, system.variables):
            weights = [1, -self.centre[j], -self.centre[i], self.centre[i] * self.centre[j]]
            columns[[index, i, j, 0], index] = np.array(weights) / (self.scale[i] * self.scale[j])
        response = np.array(system.responses)[system.response_of]
        matrix = columns[np.ix_(system.column_of, system.column_of)] * (response[:, None] == response)
        return self.scale[response, None] * matrix, self.centre[response] * (system.column_of == 0)

    def to_units(self, system: System, parameters: Parameters) -> Parameters:
        """Take parameters, or draws of them, to the data's units."""
        matrix, offset = self.coefficient_map(system)
        random = list(system.random)
        return Parameters(
            parameters.coef @ matrix.T + offset,
            parameters.sigma * self.scale[list(system.responses)],
            parameters.correlation,
            matrix[random][:, random] @ parameters.random,
        )

    def to_standard(self, system: System, parameters: Parameters) -> Parameters:
        """The inverse of `to_units`, for one set of parameters."""
        matrix, offset = self.coefficient_map(system)
        inverse, random = np.linalg.inv(matrix), list(system.random)
        return Parameters(
            inverse @ (parameters.coef - offset),
            parameters.sigma / self.scale[list(system.responses)],
            parameters.correlation,
            inverse[random][:, random] @ parameters.random,
        )

    def log_jacobian(self, system: System) -> Floats:
        """What each row adds to a standardized log-likelihood to put it in the data's units."""
        return -np.log(self.scale[..., list(system.responses)]).sum(axis=-1)


def standardize(system: System, variables: Floats, weights: Floats | None = None) -> tuple[Floats, Scaling]:
    """Return all columns, of shape (..., columns, rows), from variables that are standardized in place.

    Binary responses stay 0 and 1. Rows of zero weight become zeros, and a constant variable becomes NaN.
    """
    used = 1.0 if weights is None else weights[..., None, :]
    count = variables.shape[-1] if weights is None else weights.sum(axis=-1, keepdims=True)
    fixed = [0, *(eq.responses[0] for eq in system.equations if eq.binary)]
    with np.errstate(all="ignore"):
        centre = (variables if weights is None else variables * used).sum(axis=-1) / count
        centre[..., fixed] = 0
        variables -= centre[..., None]
        if weights is not None:
            variables *= used
        scale = np.sqrt(np.einsum("...n,...n->...", variables, variables) / count)
        scale[~(scale > _ROUNDING * np.abs(centre)) | np.isinf(scale)] = np.nan
        scale[..., fixed] = 1
        variables /= scale[..., None]
    return system.expand(variables), Scaling(centre, scale)


def summarize(system: System, columns: Floats, groups: Groups | None = None) -> Sample:
    """Reduce columns to what the likelihood needs. The constant column tells the rows in use from the others."""
    with np.errstate(all="ignore"):
        sample = Sample(columns @ np.swapaxes(columns, -1, -2))
    if system.binary:
        padded = pad(columns, *columns.shape[:-1], bucket(columns.shape[-1], steps=4))
        return sample._replace(columns=padded, weights=padded[..., 0, :])
    if groups is not None:
        sums = np.stack([groups.sums(columns * columns[z]) for z in system.column_of[list(system.random)]])
        return sample._replace(by_group=pad(sums, *sums.shape[:2], bucket(groups.count, steps=4)))
    return sample


def lost_to_centring(system: System, sample: Sample) -> Floats:
    """The degrees of freedom that each response of a multilevel model lost by being centred in groups beforehand.

    Its G group means are then all zero, and no evidence of a small residual variance. They would multiply the
    posterior by σ⁻ᴳ, of which each coefficient between groups and the intercept's spread take back one power.
    """
    lost = np.zeros(len(system.responses))
    if not system.random:
        return lost
    sums = sample.by_group[-1][:, sample.by_group[-1, 0] > 0]
    between = np.sum(sums**2 / sums[0], axis=1) / np.diagonal(sample.gram)
    groups, random = sums.shape[1], list(system.random[:3])
    centred = between < CENTRED**2 * groups / sample.gram[0, 0]
    for own, equation in enumerate(system.equations):
        slopes = system.column_of[random][system.response_of[random] == own]
        if centred[equation.responses[0]] and centred[slopes].all():
            lost[own] = groups - np.isclose(between[list(equation.predictors)], 1).sum() - 1
    return lost
