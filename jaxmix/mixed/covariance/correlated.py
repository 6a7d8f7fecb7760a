"""Covariances D R(ρ) D with one correlation: compound symmetry and AR(1).

D has one standard deviation if the structure is `homogeneous`, and otherwise one for each effect. Those are the squares
of their θ, since a negative one would turn the sign of its correlations. The last of θ is an angle that takes ρ
through its whole range, so that each end of the range is an ordinary minimum, as a variance of zero is.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from jaxmix.mixed.covariance.structures import AT_ZERO, Chart, Covariance, Spectrum
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, Ints, namespace
from jaxmix.numerics.eigen import principal_axes, principal_axes_of_root
from jaxmix.numerics.lanes import diagonal, identity, matmul, transpose

_SINGULAR = 1e-14
_NEAR_BOUNDARY = 1e-5
_STEP = 1e-5
_TINY = 1e-300


@dataclass(frozen=True)
class Correlated(Covariance):
    homogeneous: bool

    is_linear = False
    name = ""

    @property
    @abstractmethod
    def least_correlation(self) -> float: ...

    @abstractmethod
    def correlations(self, rho: AnyArray) -> AnyArray:
        """R, (k, k, lanes)."""

    @abstractmethod
    def _correlation_root(self, angle: AnyArray) -> AnyArray:
        """A square root of R where ρ = 1 − (1 − `least_correlation`) sin² angle."""

    @abstractmethod
    def _typical_correlation(self, covariance: AnyArray, products: AnyArray) -> AnyArray:
        """The ρ of a matrix near `products` × R(ρ)."""

    @property
    def may_rescale(self) -> bool:
        return not self.homogeneous

    @property
    def _deviations(self) -> int:
        return 1 if self.homogeneous else self.size

    @property
    def _neighbours(self) -> tuple[int, int]:
        return 0, 1

    @property
    def entries(self) -> list[tuple[int, int]]:
        return [*((i, i) for i in range(self._deviations)), self._neighbours]

    @cached_property
    def directions(self) -> Ints:
        return np.append(np.arange(self._deviations), self.size - 1)

    @cached_property
    def is_scale(self) -> Bools:
        return np.arange(self._deviations + 1) < self._deviations

    def root(self, theta: AnyArray) -> AnyArray:
        deviations = theta[: self._deviations]
        return (deviations if self.homogeneous else deviations**2)[:, None] * self._correlation_root(
            theta[self._deviations]
        )

    def matrix(self, deviations: AnyArray, rho: AnyArray) -> AnyArray:
        """From standard deviations of shape (k or 1, lanes)."""
        return deviations[:, None] * deviations * self.correlations(rho)

    def parameters(self, covariance: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The standard deviations, (k or 1, lanes), and ρ of a nearby matrix that has this structure."""
        xp, variances = namespace(covariance), diagonal(covariance)
        own = xp.sqrt(xp.maximum(variances, 0.0))
        rho = xp.clip(self._typical_correlation(covariance, own[:, None] * own), self.least_correlation, 1.0)
        return xp.sqrt(xp.maximum(variances.mean(0), 0.0))[None] if self.homogeneous else own, rho

    def spectrum(self, covariance: AnyArray) -> Spectrum:
        return Spectrum(*principal_axes(self.matrix(*self.parameters(covariance))))

    def spectrum_of_root(self, root: AnyArray) -> Spectrum:
        return Spectrum(*principal_axes_of_root(root))

    def tangents(self, covariance: Floats) -> Floats:
        point = np.vstack(self.parameters(covariance[..., None]))
        # Without any variance, the structure is taken to leave zero along its present correlation.
        point[:-1] += not point[:-1].any()
        steps = _STEP * np.diag(np.append(np.full(self._deviations, point[:-1].max()), 1.0))
        ahead, behind = (self.matrix(own[:-1], own[-1]) for own in (point + steps, point - steps))
        changes = (ahead - behind).transpose(2, 0, 1) / (2 * _STEP * point[:-1].max() ** 2)
        return changes * (self.is_scale | covariance.any())[:, None, None]

    def chart(self, spectrum: Spectrum, error: AnyArray, groups: AnyArray, least: AnyArray) -> Chart:
        xp, span = namespace(spectrum.axes), 1 - self.least_correlation
        spectrum = spectrum._replace(variances=xp.maximum(spectrum.variances, 0.0))
        deviations, rho = self.parameters(matmul(spectrum.root, transpose(spectrum.root)))
        # A spectrum with a zero has left the structure by a little, and is put back on the boundary that it is near.
        near = _NEAR_BOUNDARY * (spectrum.variances.min(0) <= _SINGULAR * spectrum.variances.max(0))
        variances, share = xp.where(deviations**2 < near * error[:1], 0.0, deviations**2), (1 - rho) / span
        share = xp.where(share < near, 0.0, xp.where(share > 1 - near, 1.0, share))
        variances = xp.maximum(variances, least * error[:1] / self.size)
        margin = least * error[0] / (variances.mean(0) + error[0]) / self.size
        angle = xp.arcsin(xp.sqrt(xp.clip(share, margin, 1 - margin)))
        total = variances + error
        scales = (variances / total)[: self._deviations] ** (0.5 if self.homogeneous else 0.25)
        theta = xp.concatenate([scales, angle[None]])
        whitening = transpose(spectrum.axes * xp.sqrt(total)[:, None] / xp.sqrt(spectrum.variances + error))
        curvature = self._curvature(theta, whitening, groups[0])
        return Chart(identity(self.size) * xp.sqrt(total), theta, curvature, error / total)

    def _curvature(self, theta: AnyArray, whitening: AnyArray, groups: AnyArray) -> AnyArray:
        """The expected groups × tr (W dΣ W')², and on a boundary, where that vanishes, the observed one's order."""
        xp, size = namespace(theta), len(theta)
        steps = (theta[:, None] + _STEP * np.eye(size, size + 1)[:, :, None]).reshape(size, -1)
        roots = matmul(whitening[:, :, None], self.root(steps).reshape(self.size, self.size, size + 1, -1))
        slopes = (roots[:, :, :-1] - roots[:, :, -1:]) / _STEP
        half = matmul(slopes, transpose(roots[:, :, -1:]))
        observed = xp.sqrt(groups) * xp.maximum((slopes**2).sum((0, 1)), 1.0)
        return xp.maximum(groups * ((half + transpose(half)) ** 2).sum((0, 1)), observed)

    def on_boundary(self, theta: AnyArray) -> AnyArray:
        xp, vanished = namespace(theta), abs(theta[: self._deviations]) < AT_ZERO
        at_end = abs(xp.sin(2 * theta[self._deviations])) < AT_ZERO
        return xp.concatenate([vanished, (at_end | ((~vanished).sum(0) < min(self._deviations, 2)))[None]])


@dataclass(frozen=True)
class CompoundSymmetry(Correlated):
    """All pairs of effects have the correlation ρ."""

    name = "cs"

    @property
    def least_correlation(self) -> float:
        return -1 / (self.size - 1)

    def correlations(self, rho: AnyArray) -> AnyArray:
        return rho + (1 - rho) * identity(self.size)

    def _correlation_root(self, angle: AnyArray) -> AnyArray:
        xp, axes = namespace(angle), linalg.helmert(self.size, full=True).T[:, :, None] * np.sqrt(self.size)
        is_mean = np.arange(self.size)[:, None] == 0
        return axes * xp.where(is_mean, xp.cos(angle), xp.sin(angle) / np.sqrt(self.size - 1))

    def _typical_correlation(self, covariance: AnyArray, products: AnyArray) -> AnyArray:
        pairs = (1 - identity(self.size)) * (products > 0)
        return (pairs * covariance).sum((0, 1)) / ((pairs * products).sum((0, 1)) + _TINY)


@dataclass(frozen=True)
class Autoregressive(Correlated):
    """Effects at the `times` i and j, whole numbers from zero in any order, have the correlation ρ^|i − j|."""

    times: tuple[int, ...]

    name = "ar1"

    @property
    def least_correlation(self) -> float:
        return -1.0

    @property
    def _neighbours(self) -> tuple[int, int]:
        nearest = int(np.diff(times := sorted(self.times)).argmin())
        first, second = sorted(map(self.times.index, times[nearest : nearest + 2]))
        return first, second

    @cached_property
    def _lags(self) -> Ints:
        return abs(np.subtract.outer(self.times, self.times))

    def correlations(self, rho: AnyArray) -> AnyArray:
        return _powers(rho, self._lags)

    def _correlation_root(self, angle: AnyArray) -> AnyArray:
        """Column t is what the innovation at the t-th time adds to each effect."""
        xp, times = namespace(angle), np.sort(self.times)
        rho, since, steps = xp.cos(2 * angle), np.subtract.outer(self.times, times), np.diff(times, prepend=-1)
        innovation = xp.where(np.arange(self.size)[:, None] == 0, 1.0, xp.sin(2 * angle))
        if steps.max() > 1:
            # Over d steps its variance is 1 − ρ²ᵈ = (1 − ρ²)(1 + ρ² + … + ρ²ᵈ⁻²), a form that is smooth at ρ = ±1.
            lags = np.arange(steps.max())[:, None]
            innovation = innovation * xp.sqrt((_powers(rho, 2 * lags) * (lags < steps)[:, :, None]).sum(0))
        return _powers(rho, np.maximum(since, 0)) * (since >= 0)[:, :, None] * innovation

    def _typical_correlation(self, covariance: AnyArray, products: AnyArray) -> AnyArray:
        """From the shortest lag at which two effects vary. Only the odd lags show the sign."""
        xp, lags = namespace(covariance), np.arange(1, max(self.times) + 1)[:, None]
        by_lag = (self._lags.ravel() == lags).astype(float)
        sums, weights = (by_lag @ part.reshape(self.size**2, -1) for part in (covariance * (products > 0), products))
        shortest = lags == 1 + (weights > _NEAR_BOUNDARY * weights.max(0)).argmax(0)
        size = (shortest * (abs(sums) / (weights + _TINY)) ** (1 / lags)).sum(0)
        return xp.where(((lags % 2) * sums * (1 + shortest / _NEAR_BOUNDARY)).sum(0) < 0, -size, size)


def _powers(base: AnyArray, exponents: Ints) -> AnyArray:
    """By repeated squaring, since the derivative of `**` is not finite at a base of zero."""
    xp, product = namespace(base), 1.0
    for bit in range(int(exponents.max()).bit_length()):
        product, base = product * xp.where((exponents >> bit & 1)[:, :, None] > 0, base, 1.0), base * base
    return product
