"""The covariance of a marginalized model's estimates, from the observed information and from the sandwich."""

import numpy as np

from jaxmix.inference.hessian import undetermined
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.fitting.refine import Boundary, Fitted
from jaxmix.numerics.arrays import Floats

_AT_THE_BOUNDARY = {
    Boundary.INFINITE_SD: ("log_sd", "log_innovation_variance", "cov"),
    Boundary.CORRELATION: ("rho",),
    Boundary.SINGULAR_COVARIANCE: ("cov",),
}


def covariances(parameters: Parameters, fitted: Fitted) -> Floats:
    """Both covariances of the natural parameters, (2, ..., n, n). One on a boundary or without curvature has NaN."""
    jacobian = parameters.jacobian(fitted.theta)
    groups = np.repeat(list(parameters.labels), [len(names) for names in parameters.labels.values()])
    blank = undetermined(jacobian, fitted.flat)
    for boundary, held in _AT_THE_BOUNDARY.items():
        blank |= np.isin(groups, held) & np.asarray(fitted.boundary == boundary)[..., None]
    both = jacobian @ np.array([fitted.inverse, fitted.sandwich]) @ jacobian.mT
    return np.where(blank[..., None] | blank[..., None, :], np.nan, both)
