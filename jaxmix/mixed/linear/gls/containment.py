"""Whether one model's covariance includes another's. They are compared by what they do to random vectors."""

from collections.abc import Callable

import numpy as np

from jaxmix.errors import ModelError
from jaxmix.mixed.base.containment import image_of_effects
from jaxmix.mixed.linear.gls.parameters import Parameters
from jaxmix.mixed.linear.gls.residuals import Residuals
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.random import generator

_OUTSIDE = 1e-6
_NO_EFFECT = 1e-3
_VALUES_PER_PARAMETER = 16


def lost_parameters(larger: tuple[Residuals, Bools], smaller: tuple[Residuals, Bools], order: Ints) -> int:
    """Give the larger model a typical covariance of the smaller one, and count its parameters that then have no effect.

    That is one for a variance of zero. Each model comes with its `held` effects.
    """
    from scipy import optimize

    own, other = (residuals.parameters(held) for residuals, held in (larger, smaller))
    probes = generator(0).standard_normal((len(order), 1 + _VALUES_PER_PARAMETER * own.size // len(order)))
    image, unit = _image(larger[0], own, probes), other.scale
    target = _image(smaller[0], other, probes, order)(other.typical(unit, seed=1), unit)
    norm = np.linalg.norm(target)
    unit *= (norm / np.linalg.norm(image(own.typical(unit), unit))) ** 0.5
    with np.errstate(all="ignore"):
        found = optimize.least_squares(
            lambda phi: (image(phi, unit) - target) / norm,
            own.typical(unit),
            ftol=1e-10,
            xtol=1e-12,
            gtol=1e-15,
            max_nfev=100,
        )
    if np.linalg.norm(found.fun) > _OUTSIDE:
        raise ModelError(
            "The larger model's covariance does not include that of the smaller one, so the models are not nested. "
            "Use jaxmix.compare."
        )
    return own.size - int(np.linalg.matrix_rank(found.jac, rtol=_NO_EFFECT))


def _image(
    residuals: Residuals, parameters: Parameters, probes: Floats, order: Ints | slice = slice(None)
) -> Callable[[Floats, float], Floats]:
    """The map from φ and its unit to V times the probes, flattened, with the rows in `order`."""
    own, of_effects = np.empty_like(probes), image_of_effects(residuals.design, probes, order)
    own[order] = probes

    def image(phi: Floats, unit: float) -> Floats:
        stated = parameters.stated(phi, np.array(unit))
        return residuals.times(stated, own)[order].ravel() + of_effects(stated.factor @ stated.factor.T)

    return image
