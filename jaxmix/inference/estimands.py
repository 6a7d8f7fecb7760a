"""What intervals can be asked for: the parameters by name, and functions of them."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from scipy import special

from jaxmix.errors import ModelError, suggestion
from jaxmix.numerics.arrays import Floats

Function = Callable[[Mapping[str, Floats]], Any]
Parameters = str | Sequence[str] | Mapping[str, str | Function] | None
"""Parameters by name, or a dict from labels to names or to functions of a dict of all the parameters."""
Targets = Mapping[str, str | Function]

_AT_THE_EDGE = 1e-10


class Kind(NamedTuple):
    """A parameter's `range`, and a `power` of it that is smooth at the boundary. `link` maps the range to all numbers,
    and has the derivative `slope`."""

    range: tuple[float, float]
    power: float
    link: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]


_UNBOUNDED = Kind((-np.inf, np.inf), 1.0, np.positive, np.ones_like, np.positive)
_DEVIATION = Kind((0.0, np.inf), 2.0, np.log, np.reciprocal, np.exp)
_CORRELATION = Kind((-1.0, 1.0), 1.0, np.arctanh, lambda value: 1 / (1 - value**2), np.tanh)
_SHARE = Kind((0.0, 1.0), 1.0, special.logit, lambda value: 1 / (value * (1 - value)), special.expit)
_KINDS = {
    "sd": _DEVIATION,
    "sigma": _DEVIATION,
    "theta": _DEVIATION._replace(power=-1.0),
    "df": _DEVIATION._replace(power=-1.0),
    "zero_sd": _DEVIATION,
    "cor": _CORRELATION,
    "zero_cor": _CORRELATION,
    "rho": _CORRELATION,
    "range": _DEVIATION._replace(power=1.0),
    "icc": _SHARE,
    "h2": _SHARE,
}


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

    def replaced(self, values: Mapping[str, Floats]) -> Self:
        """A copy with other `values` for some parameters, all broadcast to one shape."""
        merged, other = {**self, **values}, copy.copy(self)
        other.update(zip(merged, np.broadcast_arrays(*merged.values()), strict=True))
        return other

    def kind(self, target: str | Function) -> Kind:
        if not isinstance(target, str) or target in self.coefficients:
            return _UNBOUNDED
        return _KINDS.get(target.partition("[")[0], _UNBOUNDED)

    def deviations_of(self, name: str) -> list[str]:
        """The two standard deviations that belong to a correlation, and none for any other parameter."""
        part = name.partition("cor[")[0]
        deviations = [other for other in self if other.startswith(f"{part}sd[")]
        effects = [(other, *other[len(part) + 3 : -1].rpartition("|")[::2]) for other in deviations]
        pairs = permutations(effects, 2) if self.kind(name) is _KINDS["cor"] else ()
        own = name.removeprefix(part)
        return next(([a[0], b[0]] for a, b in pairs if a[2] == b[2] and own == f"cor[{a[1]},{b[1]}|{a[2]}]"), [])

    def on_boundary(self) -> set[str]:
        """The parameters of a single fit that are at an end of their range, or do not exist."""
        ranges = {name: self.kind(name).range for name in self}
        margins = {name: _AT_THE_EDGE * (high == 1) for name, (_, high) in ranges.items()}
        return {n for n, (low, high) in ranges.items() if not low + margins[n] < self[n][0] < high - margins[n]}

    def inputs(self, target: str | Function) -> list[str]:
        """The parameters of a single fit that a target is computed from."""
        watched = _Watched((), np.empty((1, 0)), self)
        watched.read = {}
        watched.compute(target)
        return list(watched.read or self)

    def choose(self, parameters: Parameters) -> dict[str, str | Function]:
        """The targets by label. By default they are all the parameters, without the derived `icc`."""
        if parameters is None:
            return {name: name for name in self if name != "icc"}
        if isinstance(parameters, str) or not isinstance(parameters, Iterable):
            parameters = [parameters]
        targets: dict[str, Any] = (
            dict(parameters) if isinstance(parameters, Mapping) else {name: name for name in parameters}
        )
        if not all(isinstance(label, str) and (isinstance(v, str) or callable(v)) for label, v in targets.items()):
            raise ModelError("parameters must be names, or a dict from labels to functions, as in {'ratio': function}.")
        for target in targets.values():
            self.compute(target)
        return targets


class _Watched(Estimands):
    read: dict[str, None]

    def __getitem__(self, name: str) -> Floats:
        self.read[name] = None
        return super().__getitem__(name)
