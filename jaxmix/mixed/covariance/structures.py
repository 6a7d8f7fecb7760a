"""The forms that the covariance of some random effects can take.

A structure is a square root Λ = basis × root(θ), where θ has no bounds, so that a variance of zero is an ordinary
minimum. Nothing outside this module reads θ. The basis is chosen for each dataset from a guess at the answer, and makes
the problem nearly spherical whatever the sizes of the variances. Arrays are NumPy's or JAX's, with the lanes last.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints, namespace
from jaxmix.numerics.eigen import principal_axes, principal_axes_of_root
from jaxmix.numerics.lanes import diagonal, identity, matmul, transpose


class Spectrum(NamedTuple):
    """A covariance as its principal `variances`, (k, lanes), and their `axes`, the columns of (k, k, lanes).

    It is on the boundary of its structure where one of the variances is zero.
    """

    variances: AnyArray
    axes: AnyArray

    @property
    def root(self) -> AnyArray:
        return self.axes * namespace(self.axes).sqrt(self.variances)


@dataclass(frozen=True)
class Covariance(ABC):
    """The structure of `size` effects."""

    size: int

    @property
    def may_rotate(self) -> bool:
        """Whether any linear combinations of the effects have this structure too, so they may be made orthogonal.

        Otherwise conditioning only divides them all by one number.
        """
        return self.size == 1

    @cached_property
    def pattern(self) -> Bools:
        """The entries that can differ from zero, (k, k)."""
        return np.ones((self.size, self.size), bool)

    @property
    @abstractmethod
    def entries(self) -> list[tuple[int, int]]:
        """The entries i ≤ j that determine the matrix, one for each parameter. A fit reports these."""

    @property
    @abstractmethod
    def directions(self) -> Ints:
        """For each of θ, the principal direction that it belongs to. It has no effect once that has no variance."""

    @property
    @abstractmethod
    def is_scale(self) -> Bools:
        """Which of θ are the standard deviations of their directions."""

    @abstractmethod
    def root(self, theta: AnyArray) -> AnyArray:
        """(parameters, lanes) to (k, k, lanes)."""

    @abstractmethod
    def spectrum(self, covariance: AnyArray) -> Spectrum:
        """The spectrum of the nearest matrix of this structure, where a guess may have negative variances."""

    def spectrum_of_root(self, root: AnyArray) -> Spectrum:
        return self.spectrum(matmul(root, transpose(root)))

    def nearest(self, covariance: Floats) -> Floats:
        """The nearest matrix of this structure to one of shape (k, k)."""
        variances, axes = (part[..., 0] for part in self.spectrum(covariance[..., None]))
        return axes * variances @ axes.T

    def tangents(self) -> Floats:
        """Symmetric matrices, (parameters, k, k), that span this structure in the coordinates of its principal axes.

        This holds where `root` is linear in θ.
        """
        roots = self.root(np.eye(len(self.directions))).transpose(2, 0, 1)
        return np.maximum(roots, roots.mT)

    def start(self, spectrum: Spectrum, error: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The basis and θ of a covariance whose principal variances are seen through noise of variance `error`."""
        xp, total = namespace(spectrum.axes), spectrum.variances + error
        theta = xp.sqrt(spectrum.variances / total)[self.directions] * self.is_scale[:, None]
        return spectrum.axes * xp.sqrt(total), theta


@dataclass(frozen=True)
class Diagonal(Covariance):
    """Independent effects. θ holds their standard deviations."""

    @cached_property
    def pattern(self) -> Bools:
        return np.eye(self.size, dtype=bool)

    @property
    def entries(self) -> list[tuple[int, int]]:
        return [(i, i) for i in range(self.size)]

    @cached_property
    def directions(self) -> Ints:
        return np.arange(self.size)

    @cached_property
    def is_scale(self) -> Bools:
        return np.ones(self.size, bool)

    def root(self, theta: AnyArray) -> AnyArray:
        return theta * identity(self.size)

    def spectrum(self, covariance: AnyArray) -> Spectrum:
        return Spectrum(diagonal(covariance), namespace(covariance).zeros(covariance.shape) + identity(self.size))


@dataclass(frozen=True)
class Unstructured(Covariance):
    """Any covariance. θ is a lower triangle, column by column."""

    may_rotate = True

    @property
    def entries(self) -> list[tuple[int, int]]:
        return list(combinations_with_replacement(range(self.size), 2))

    @cached_property
    def directions(self) -> Ints:
        return np.triu_indices(self.size)[0]

    @cached_property
    def is_scale(self) -> Bools:
        return np.equal(*np.triu_indices(self.size))

    @cached_property
    def _places(self) -> Ints:
        """The place in θ of each entry of the triangle, or −1 above the diagonal."""
        places = np.full((self.size, self.size), -1)
        places.T[np.triu_indices(self.size)] = np.arange(len(self.directions))
        return places

    def root(self, theta: AnyArray) -> AnyArray:
        if (xp := namespace(theta)) is np:
            return theta[self._places] * (self._places >= 0)[:, :, None]
        # The gradient of a gather is a scatter, which XLA does not fuse.
        entries = [theta[place] if place >= 0 else xp.zeros_like(theta[0]) for place in self._places.ravel()]
        return xp.stack(entries).reshape(self.size, self.size, -1)

    def spectrum(self, covariance: AnyArray) -> Spectrum:
        return Spectrum(*principal_axes(covariance))

    def spectrum_of_root(self, root: AnyArray) -> Spectrum:
        return Spectrum(*principal_axes_of_root(root))
