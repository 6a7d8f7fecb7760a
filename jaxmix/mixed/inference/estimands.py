"""What intervals can be asked for: the parameters by name, and functions of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxmix.errors import ModelError, suggestion
from jaxmix.mixed.covariance.parameters import named_components
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import Floats

Function = Callable[[Mapping[str, Floats]], Any]
Parameters = str | Sequence[str] | Mapping[str, str | Function] | None
"""Parameters by name, or a dict from labels to names or to functions of a dict of all the parameters."""


class Estimands(dict[str, Floats]):
    """Arrays of equal shape by name: the coefficients, then the others. A coefficient that has the name of one of
    those, such as `sigma`, is called `coef[sigma]`."""

    def __init__(self, names: Sequence[str], coef: Floats, others: Mapping[str, Floats]) -> None:
        self.coefficients = [f"coef[{name}]" if name in others else name for name in names]
        super().__init__({**dict(zip(self.coefficients, coef.T, strict=True)), **others})

    def __missing__(self, name: str) -> NoReturn:
        raise ModelError(f"The model has no parameter '{name}'. {suggestion(name, self)}")

    def compute(self, target: str | Function) -> Floats:
        """One parameter, or a function of them."""
        if isinstance(target, str):
            return self[target]
        with np.errstate(all="ignore"):
            values = np.asarray(target(self), float)
        if values.shape != next(iter(self.values())).shape:
            raise ModelError("A function of the parameters must work elementwise on the NumPy arrays that it is given.")
        return values

    def choose(self, parameters: Parameters) -> dict[str, str | Function]:
        """The targets by label. By default they are all the parameters, without the derived `icc`."""
        if parameters is None:
            return {name: name for name in self if name != "icc"}
        if isinstance(parameters, str) or not np.iterable(parameters):
            parameters = [parameters]
        targets: dict[str, Any] = (
            dict(parameters) if isinstance(parameters, Mapping) else {name: name for name in parameters}
        )
        if not all(isinstance(label, str) and (isinstance(v, str) or callable(v)) for label, v in targets.items()):
            raise ModelError("parameters must be names, or a dict from labels to functions, as in {'ratio': function}.")
        return targets


def linear_estimands(design: MixedDesign, coef: Floats, factor: Floats, sigma: Floats) -> Estimands:
    """The parameters of a linear model and its intraclass correlation, from arrays with one row per point."""
    random = random_variance(design, factor)
    others = {"sigma": sigma, "icc": random / (random + mean_noise(design))}
    return Estimands(design.names, coef, {**named_components(design, factor * sigma[:, None, None]), **others})


def mean_noise(design: MixedDesign) -> float:
    """The residual variance over σ², averaged over the rows, so that the units of the weights do not matter."""
    return 1.0 if design.source.weights is None else float((1 / design.source.weights).mean())


def random_variance(design: MixedDesign, root: Floats) -> Floats:
    """The variance of Zb, averaged over the rows, for square roots of the covariances of shape (..., K, K)."""
    total = np.zeros(root.shape[:-2])
    for grouping, span in zip(design.groupings, design.spans, strict=True):
        moments = grouping.values @ grouping.values.T / len(grouping.codes)
        total += (moments @ root[..., span, span] * root[..., span, span]).sum((-2, -1))
    return total
