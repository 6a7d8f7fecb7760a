"""The covariance of one subject's residuals over the visits, with the names and meaning of R's mmrm.

    Σ[i, j] = sd[i] sd[j] C[i, j]

The parameters φ are the logs of the sds and then those of the correlation, which have no bounds. `us` is the exception:
its φ are the entries of Σ, in which Fisher scoring takes one step on complete data. Arrays are NumPy's or JAX's, and
have the parameters or the cells on their last axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxmix.numerics.arrays import AnyArray, Floats, Ints, namespace

_LEAST_START, _MOST_START = 0.05, 0.95


class Cells(NamedTuple):
    """Entries of Σ, each between a `first` and a `second` visit that is no earlier, and `gap` apart."""

    first: Ints
    second: Ints
    gap: AnyArray


@dataclass(frozen=True)
class Correlation(ABC):
    """Among `visits` visits that span `lags` steps. `typical` is the usual gap between a subject's visits."""

    visits: int
    lags: int
    typical: float
    needs_order: ClassVar[bool] = True
    parameter: ClassVar[str] = "rho"

    @cached_property
    def size(self) -> int:
        return len(self.labels(range(self.visits)))

    def labels(self, visits: Sequence[Any]) -> list[str]:
        """What tells the parameters apart, one for each."""
        return [""]

    def reported(self, phi: AnyArray) -> AnyArray:
        """The parameters as a user reads and states them."""
        return namespace(phi).tanh(phi)

    @abstractmethod
    def at(self, rho: AnyArray, cells: Cells) -> AnyArray:
        """C in the cells, from the `reported` parameters."""

    def start(self, adjacent: Floats) -> Floats:
        """φ, from the correlation of visits that are a typical gap apart, (..., 1)."""
        size = np.clip(abs(adjacent), _LEAST_START, _MOST_START) ** (1 / self.typical)
        return np.arctanh(np.where((adjacent < 0) & (self.typical % 2 == 1), -size, size))

    def read_off(self, matrix: Floats, positions: Ints) -> Floats:
        """The `reported` parameters of a correlation matrix that has this structure."""
        return matrix[0, 1:2]


class Uncorrelated(Correlation):
    def labels(self, visits: Sequence[Any]) -> list[str]:
        return []

    def at(self, rho: AnyArray, cells: Cells) -> AnyArray:
        return rho.sum(-1, keepdims=True) + 1.0

    def start(self, adjacent: Floats) -> Floats:
        return adjacent[..., :0]


class CompoundSymmetry(Correlation):
    """ρ lies between −1 / (visits − 1) and 1."""

    needs_order = False

    def reported(self, phi: AnyArray) -> AnyArray:
        return 1 - self.visits / (namespace(phi).exp(2 * phi) + self.visits - 1)

    def at(self, rho: AnyArray, cells: Cells) -> AnyArray:
        return namespace(rho).where(cells.gap == 0, 1.0, rho)

    def start(self, adjacent: Floats) -> Floats:
        rho = np.clip(adjacent, -0.5 / (self.visits - 1), _MOST_START)
        return np.log1p(self.visits * rho / (1 - rho)) / 2


class Autoregressive(Correlation):
    def at(self, rho: AnyArray, cells: Cells) -> AnyArray:
        return (rho ** np.arange(self.lags + 1))[..., cells.gap]

    def read_off(self, matrix: Floats, positions: Ints) -> Floats:
        nearest = int(np.diff(positions).argmin())
        rho = matrix[nearest, nearest + 1, None]
        return np.sign(rho) * abs(rho) ** (1 / np.diff(positions)[nearest])


class Exponential(Correlation):
    """C = exp(−gap / range). The range is reported, since ρ for one unit of time can underflow."""

    parameter = "range"

    def reported(self, phi: AnyArray) -> AnyArray:
        return self.typical * namespace(phi).exp(phi)

    def at(self, rho: AnyArray, cells: Cells) -> AnyArray:
        return namespace(rho).exp(-cells.gap / rho)

    def start(self, adjacent: Floats) -> Floats:
        return -np.log(-np.log(np.clip(adjacent, 4 * _LEAST_START, _MOST_START)))


class Toeplitz(Correlation):
    """φ gives the partial autocorrelations, any of which make a positive definite C (Durbin and Levinson)."""

    def labels(self, visits: Sequence[Any]) -> list[str]:
        return [f"lag {lag + 1}" for lag in range(self.lags)]

    def reported(self, phi: AnyArray) -> AnyArray:
        xp, partial = namespace(phi), namespace(phi).tanh(phi)
        rho = weights = partial[..., :1]
        for lag in range(1, self.lags):
            own, left = partial[..., lag, None], 1 - (weights * rho).sum(-1, keepdims=True)
            rho = xp.concatenate([rho, (weights * rho[..., ::-1]).sum(-1, keepdims=True) + own * left], -1)
            weights = xp.concatenate([weights - own * weights[..., ::-1], own], -1)
        return rho

    def at(self, rho: AnyArray, cells: Cells) -> AnyArray:
        return _after_one(rho)[..., cells.gap]

    def start(self, adjacent: Floats) -> Floats:
        return super().start(adjacent) * np.eye(1, self.lags)[0]

    def read_off(self, matrix: Floats, positions: Ints) -> Floats:
        rho = np.zeros(self.lags + 1)
        rho[abs(positions[:, None] - positions)] = matrix
        return rho[1:]


class Antedependence(Correlation):
    """The correlations of adjacent visits multiply along the way."""

    def labels(self, visits: Sequence[Any]) -> list[str]:
        return [f"{visits[i]},{visits[i + 1]}" for i in range(self.visits - 1)]

    def at(self, rho: AnyArray, cells: Cells) -> AnyArray:
        xp, is_ahead = namespace(rho), np.arange(self.visits)[:, None] <= np.arange(self.visits - 1)
        return _after_one(xp.cumprod(xp.where(is_ahead, rho[..., None, :], 1.0), -1))[..., cells.first, cells.second]

    def start(self, adjacent: Floats) -> Floats:
        return super().start(adjacent) * np.ones(self.visits - 1)

    def read_off(self, matrix: Floats, positions: Ints) -> Floats:
        return np.diagonal(matrix, 1)


class General(Correlation):
    """Any correlations. φ fills a triangle with a unit diagonal, whose rows are scaled to make a root of C."""

    needs_order = False

    @cached_property
    def size(self) -> int:
        return self.visits * (self.visits - 1) // 2

    def labels(self, visits: Sequence[Any]) -> list[str]:
        return [f"{visits[i]},{visits[j]}" for i, j in combinations(range(self.visits), 2)]

    def reported(self, phi: AnyArray) -> AnyArray:
        root = _after_one(namespace(phi).sinh(phi))[..., self._places] * np.tri(self.visits)
        root = root / ((root * root).sum(-1, keepdims=True)) ** 0.5
        return (root @ root.mT)[(..., *np.triu_indices(self.visits, 1))]

    def at(self, rho: AnyArray, cells: Cells) -> AnyArray:
        return _after_one(rho)[..., namespace(rho).asarray(self._places)[cells.first, cells.second]]

    def start(self, adjacent: Floats) -> Floats:
        return np.zeros((*adjacent.shape[:-1], self.visits * (self.visits - 1) // 2))

    def read_off(self, matrix: Floats, positions: Ints) -> Floats:
        return matrix[np.triu_indices(self.visits, 1)]

    @property
    def _places(self) -> Ints:
        places, upper = np.zeros((self.visits, self.visits), int), np.triu_indices(self.visits, 1)
        places[upper] = 1 + np.arange(len(upper[0]))
        return places + places.T


CORRELATIONS: dict[str, type[Correlation]] = {
    "us": General,
    "cs": CompoundSymmetry,
    "ar1": Autoregressive,
    "toep": Toeplitz,
    "ad": Antedependence,
    "sp_exp": Exponential,
}


@dataclass(frozen=True)
class VisitCovariance:
    """A correlation with `sds` standard deviations: one, one for each visit, or none where the scale is given."""

    correlation: Correlation
    sds: int

    @property
    def size(self) -> int:
        return self.sds + self.correlation.size

    @property
    def is_linear(self) -> bool:
        """Whether φ holds the cells themselves."""
        return isinstance(self.correlation, General) and self.sds > 0

    @property
    def is_stationary(self) -> bool:
        """Whether a cell depends on its gap alone. Otherwise the cells are the upper triangle."""
        return self.sds <= 1 and not isinstance(self.correlation, General | Antedependence)

    def cell(self, one: Ints, other: Ints) -> Ints:
        """The place of a pair of visits in the upper triangle."""
        first = np.minimum(one, other)
        return first * (2 * self.correlation.visits - first - 1) // 2 + np.maximum(one, other)

    def reported(self, phi: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The sds and the parameters of the correlation."""
        if not self.is_linear:
            return namespace(phi).exp(phi[..., : self.sds]), self.correlation.reported(phi[..., self.sds :])
        first, second = np.triu_indices(self.sds)
        sd = phi[..., first == second] ** 0.5
        return sd, (phi / (sd[..., first] * sd[..., second]))[..., first != second]

    def stated(self, sd: AnyArray, rho: AnyArray, cells: Cells) -> AnyArray:
        """Σ in the cells, from the `reported` parameters."""
        scale = sd[..., cells.first] * sd[..., cells.second] if self.sds > 1 else sd * sd if self.sds else 1.0
        return scale * self.correlation.at(rho, cells)

    def at(self, phi: AnyArray, cells: Cells) -> AnyArray:
        return phi if self.is_linear else self.stated(*self.reported(phi), cells)


def _after_one(values: AnyArray) -> AnyArray:
    xp = namespace(values)
    return xp.concatenate([xp.ones((*values.shape[:-1], 1)), values], -1)
