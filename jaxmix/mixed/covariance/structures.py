"""The forms that the covariance of some random effects can take.

A structure is a square root Λ = basis × root(θ), where θ has no bounds, so that a variance of zero is an ordinary
minimum. Only the structure itself reads θ. The basis is chosen for each dataset from a guess at the answer, and makes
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

AT_ZERO = 1e-6


class Spectrum(NamedTuple):
    """A covariance as its principal `variances`, (k, lanes), and their `axes`, the columns of (k, k, lanes).

    It is on the boundary of its structure where one of the variances is zero.
    """

    variances: AnyArray
    axes: AnyArray

    @property
    def root(self) -> AnyArray:
        return self.axes * namespace(self.axes).sqrt(self.variances)


class Chart(NamedTuple):
    """Coordinates around a covariance, which is `basis` × root(`theta`) times its transpose.

    `curvature` is the expected second derivative of the deviance along each of θ, and `noise_share` the part of each
    basis vector's variance that is error.
    """

    basis: AnyArray
    theta: AnyArray
    curvature: AnyArray
    noise_share: AnyArray


@dataclass(frozen=True)
class Covariance(ABC):
    """The structure of `size` effects."""

    size: int

    @property
    def is_linear(self) -> bool:
        """Whether `root` is linear in θ, so that sums of such matrices have the structure too."""
        return True

    @property
    def may_rotate(self) -> bool:
        """Whether any linear combinations of the effects have this structure too, so they may be made orthogonal.

        Otherwise conditioning only divides them, by one number unless they `may_rescale`.
        """
        return self.size == 1

    @property
    def may_rescale(self) -> bool:
        return self.may_rotate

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

    def tangents(self, covariance: Floats) -> Floats:
        """The changes, (parameters, k, k), that keep a covariance of shape (k, k) in this structure to first order."""
        axes = self.spectrum(identity(self.size)).axes[..., 0]
        return axes @ self.patterns @ axes.T

    @cached_property
    def patterns(self) -> Floats:
        """The entries, (parameters, k, k), that each of θ fills in a linear structure, and their mirror images."""
        roots = self.root(np.eye(len(self.directions))).transpose(2, 0, 1)
        return np.maximum(roots, roots.mT)

    def chart(self, spectrum: Spectrum, error: AnyArray, groups: AnyArray, least: AnyArray) -> Chart:
        """Around a covariance whose principal variances `groups` groups show, each with noise of variance `error`.

        It is first moved off its boundaries, to variances of at `least` that many times the error's.
        """
        xp, is_scale = namespace(spectrum.axes), self.is_scale[:, None]
        variances = xp.maximum(spectrum.variances, least * error)
        signal = variances / (total := variances + error)
        # The expected curvature vanishes at a zero variance. There the observed one is of the order of √groups.
        curvature = xp.maximum(groups * signal, groups**0.5 / 2)[self.directions] * (2.0 + 2 * is_scale)
        theta = xp.sqrt(signal)[self.directions] * is_scale
        return Chart(spectrum.axes * xp.sqrt(total), theta, curvature, error / total)

    def on_boundary(self, theta: AnyArray) -> AnyArray:
        """Which of a chart's θ are at an end of their range, or have no effect because another is."""
        return abs(theta[np.flatnonzero(self.is_scale)[self.directions]]) < AT_ZERO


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
class Spherical(Diagonal):
    """Independent effects with one variance. θ is their standard deviation."""

    @property
    def entries(self) -> list[tuple[int, int]]:
        return [(0, 0)]

    @cached_property
    def directions(self) -> Ints:
        return np.zeros(1, int)

    @cached_property
    def is_scale(self) -> Bools:
        return np.ones(1, bool)

    def root(self, theta: AnyArray) -> AnyArray:
        return theta[0] * identity(self.size)

    def spectrum(self, covariance: AnyArray) -> Spectrum:
        return super().spectrum(diagonal(covariance).mean(0) * identity(self.size))

    def chart(self, spectrum: Spectrum, error: AnyArray, groups: AnyArray, least: AnyArray) -> Chart:
        pooled = self.spectrum(spectrum.variances * identity(self.size))
        return super().chart(pooled, error, groups * self.size, least)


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
