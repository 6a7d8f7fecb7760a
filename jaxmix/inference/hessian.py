"""What the Hessian at an optimum says: Newton's last step, and which parameters the data leave undetermined."""

from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import Bools, Floats

_LOADING = 1e-3


class Newton(NamedTuple):
    """The quadratic model of an objective, for each of some datasets. `curvatures` ascend, along the columns of `axes`.

    `inverse` inverts the Hessian on the directions in which it is clearly positive, and `flat` projects on the others.
    Moving by −`step` lowers the objective by `gain`.
    """

    curvatures: Floats
    axes: Floats
    inverse: Floats
    flat: Floats
    step: Floats
    gain: Floats


def newton(hessian: Floats, gradient: Floats, least: float) -> Newton:
    """From the lower triangles of Hessians (..., n, n) and gradients (..., n). A curvature below `least` is flat."""
    curvatures, axes = np.linalg.eigh(hessian, UPLO="L")
    positive = (curvatures > least)[..., None, :]
    inverse = (axes / np.where(positive, curvatures[..., None, :], np.inf)) @ axes.mT
    step = np.vecdot(inverse, gradient[..., None, :])
    return Newton(curvatures, axes, inverse, (axes * ~positive) @ axes.mT, step, np.vecdot(step, gradient) / 2)


def undetermined(jacobian: Floats, flat: Floats) -> Bools:
    """Which functions, with the rows of `jacobian` for gradients, change along a direction that is flat or falls."""
    return ~(np.vecdot(jacobian @ flat, jacobian) < _LOADING * np.vecdot(jacobian, jacobian))
