"""The covariance σ²R of the residuals, R = LL'.

Whitening multiplies y, X and Z by L⁻¹. That leaves a model with independent residuals, whose deviance lacks only
log det R, so nothing that follows knows R. Z keeps its pattern of zeros if correlated rows share all their groups.
"""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from jaxmix.data.columns import parents_of
from jaxmix.errors import ModelError
from jaxmix.numerics.arrays import AnyArray, Floats, Ints
from jaxmix.numerics.packing import tree_of_arrays


class Residual(ABC):
    """A tree of arrays. It acts on a vector or on columns, (rows, n), of NumPy or JAX."""

    @abstractmethod
    def whiten(self, columns: AnyArray) -> AnyArray:
        """L⁻¹ times the columns."""

    @abstractmethod
    def unwhiten(self, columns: AnyArray) -> AnyArray:
        """L times the columns, which makes residuals of independent normals."""

    @property
    @abstractmethod
    def logdet(self) -> float:
        """log det R."""

    @property
    @abstractmethod
    def mean_variance(self) -> float:
        """The mean of R's diagonal."""

    def stays_within(self, codes: Ints) -> bool:
        """Whether rows that are correlated always have the same code, so that whitening keeps Z's pattern."""
        return True

    def require_independent(self, task: str) -> None:
        """Refuse a task that treats each row by its own weight, as when a lost row gets a weight of zero."""
        raise ModelError(f"{task} needs independent residuals.")


@tree_of_arrays
class Independent(Residual):
    """R = diag(1 / `scale`²), or the identity."""

    scale: AnyArray = None

    @classmethod
    def of(cls, weights: Floats | None) -> Self:
        return cls(None if weights is None else np.sqrt(weights))

    def whiten(self, columns: AnyArray) -> AnyArray:
        return columns if self.scale is None else columns * self._beside(columns)

    def unwhiten(self, columns: AnyArray) -> AnyArray:
        return columns if self.scale is None else columns / self._beside(columns)

    @property
    def logdet(self) -> float:
        return 0.0 if self.scale is None else -2 * float(np.log(self.scale).sum())

    @property
    def mean_variance(self) -> float:
        return 1.0 if self.scale is None else float(np.mean(self.scale**-2))

    def require_independent(self, task: str) -> None:
        pass

    def _beside(self, columns: AnyArray) -> AnyArray:
        return self.scale if columns.ndim == 1 else self.scale[:, None]


@tree_of_arrays
class Serial(Residual):
    """L = diag(`sd`) `root`, for a sparse `root` of the correlations within each `subject`, and its `inverse`."""

    sd: Floats
    root: Any
    inverse: Any
    subject: Ints

    def whiten(self, columns: AnyArray) -> AnyArray:
        return (self.inverse * (1 / self.sd)).tocsr() @ columns

    def unwhiten(self, columns: AnyArray) -> AnyArray:
        return (self.sd * (self.root @ columns).T).T

    @property
    def logdet(self) -> float:
        return 2 * float(np.log(self.sd * self.root.diagonal()).sum())

    @property
    def mean_variance(self) -> float:
        return float(np.mean(self.sd**2))

    def stays_within(self, codes: Ints) -> bool:
        return parents_of(self.subject, codes) is not None
