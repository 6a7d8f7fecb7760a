"""The variance parameters φ of a model: those of Σ in each arm, θ of the random effects, and λ of `log_sd`.

They describe a response that is divided by its dataset's `unit`. Arrays have the datasets first.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxmix.mixed.covariance.correlations import Cells, VisitCovariance
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.linear.gls.blocks import Point
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.random import generator
from jaxmix.numerics.stacks import cholesky, merged

_STEP = 3e-4
_LONGEST_STEP = 1.0
_LEAST_VARIANCE = 1e-12


class Stated(NamedTuple):
    """The parameters in the response's units, with any leading axes.

    `sd` and `rho`, (..., arms, values), are those that `VisitCovariance` reports. `factor`, (..., K, K), is a square
    root of the conditioned covariances of the random effects, and `log_sd` is on the conditioned columns.
    """

    sd: Floats
    rho: Floats
    factor: Floats
    log_sd: Floats


class Differenced:
    """A small function of parameters, (..., k), with its `slopes`, (..., k, values), by central differences."""

    def __init__(self, function: Callable[[Floats], Floats], x: Floats) -> None:
        self._size = k = x.shape[-1]
        self._values = function(x[..., None, :] + _stencil(k))
        self.value = self._values[..., 0, :]
        self.slopes = (self._values[..., 1 : k + 1, :] - self._values[..., k + 1 : 2 * k + 1, :]) / (2 * _STEP)

    def curvature(self, weights: Floats) -> Floats:
        """The Hessian of `weights` times the function."""
        k, rise = self._size, np.matvec(self._values[..., 1:, :] - self.value[..., None, :], weights) / _STEP**2
        own, pairs = rise[..., :k] + rise[..., k : 2 * k], rise[..., 2 * k :: 2] + rise[..., 2 * k + 1 :: 2]
        hessian, (i, j) = own[..., None] * np.eye(k), _upper(k)
        hessian[..., i, j] = hessian[..., j, i] = (pairs - own[..., i] - own[..., j]) / 2
        return hessian


@cache
def _upper(size: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(size, 1)


@cache
def _stencil(size: int) -> Floats:
    axes, (i, j) = np.eye(size), _upper(size)
    pairs = merged(np.stack([axes[i] + axes[j], -axes[i] - axes[j]], 1), 0, 2)
    return _STEP * np.vstack([np.zeros((1, size)), axes, -axes, pairs])


class Linearized(NamedTuple):
    """V's ingredients at φ with their `tangents`. `curvature` turns a slope in them into its share of the Hessian."""

    point: Point
    tangents: Point
    curvature: Callable[[Point], Floats]


class Parameters:
    """`scale` is the residual sd where Σ has none of its own: a fixed σ, or one. The `held` effects have no θ."""

    def __init__(
        self, design: MixedDesign, covariance: VisitCovariance, cells: Cells, arms: int, scale: float, held: Bools
    ) -> None:
        self.design, self.covariance, self.cells, self.arms, self.scale = design, covariance, cells, arms, scale
        structure, size = design.covariance, design.covariance.size
        self.free = np.flatnonzero(~held[structure.directions]) if size else np.zeros(0, int)
        if len(self.free):
            # The conditioned effects have mean squares of one, so together they begin with a variance of one.
            spectrum = structure.spectrum((structure.typical() if size > 1 else np.eye(1))[..., None])
            spectrum = spectrum._replace(variances=spectrum.variances / spectrum.variances.sum())
            basis, theta, *_ = structure.chart(spectrum, np.full((size, 1), _LEAST_VARIANCE), np.ones((size, 1)), 0.0)
            self._basis, self._theta = basis[..., 0] * ~held, theta[:, 0]
        ends = np.cumsum([arms * covariance.size, len(self.free), len(design.log_sd.values) if design.log_sd else 0])
        self.residual, self.random, self.log_sd = map(slice, [0, *ends], ends)
        self.size = int(ends[-1])
        self.reach = np.full(self.size, _LONGEST_STEP)
        self.reach[self.residual] = np.inf if covariance.is_linear else _LONGEST_STEP

    def _by_arm(self, phi: Floats) -> Floats:
        return phi[..., self.residual].reshape(*phi.shape[:-1], self.arms, self.covariance.size)

    def is_valid(self, phi: Floats) -> Bools:
        """No block need hold all the visits, and the whole of Σ must be a covariance all the same."""
        if not self.covariance.is_linear:
            return np.ones(len(phi), bool)
        whole = self._by_arm(phi)[..., self.covariance.cell(*np.indices(2 * [self.covariance.sds]))]
        return np.isfinite(cholesky(whole)[..., -1, -1]).all(1)

    def factor(self, theta: Floats) -> Floats:
        """Λ, (..., K, K)."""
        size = self.design.covariance.size
        if not len(self.free):
            return np.zeros((*theta.shape[:-1], size, size))
        full = np.zeros((len(self._theta), int(np.prod(theta.shape[:-1]))))
        full[self.free] = merged(theta, 0, -1).T
        return (self._basis @ self.design.covariance.root(full).transpose(2, 0, 1)).reshape(
            *theta.shape[:-1], size, size
        )

    def stated(self, phi: Floats, unit: Floats) -> Stated:
        sd, rho = self.covariance.reported(self._by_arm(phi))
        unit = unit[..., None, None]
        return Stated(sd * unit, rho, self.factor(phi[..., self.random]) * unit, phi[..., self.log_sd])

    def point(self, stated: Stated, unit: Floats) -> Point:
        table = self.covariance.stated(stated.sd / unit[:, None, None], stated.rho, self.cells) * self._given(unit)
        return Point(_then_zero(merged(table, 1)), _products(stated.factor / unit[:, None, None]), stated.log_sd)

    def _given(self, unit: Floats) -> Floats:
        return np.ones((1, 1, 1)) if self.covariance.sds else (self.scale / unit[:, None, None]) ** 2

    def linearize(self, phi: Floats, unit: Floats) -> Linearized:
        table, given, residual, random = self._by_arm(phi), self._given(unit)[..., None], None, None
        if not self.covariance.is_linear:
            residual = Differenced(lambda own: given * self.covariance.at(own, self.cells), table)
            table = residual.value
        if len(self.free):
            random = Differenced(lambda theta: _products(self.factor(theta)), phi[:, self.random])

        def curvature(slope: Point) -> Floats:
            hessian = np.zeros((len(phi), self.size, self.size))
            if residual:
                by_arm = residual.curvature(slope.residual[:, :-1].reshape(table.shape))
                hessian[:, self.residual, self.residual] = _along_diagonal(by_arm)
            if random:
                hessian[:, self.random, self.random] = random.curvature(slope.random)
            return hessian

        zeros = np.zeros((len(phi), 1, self.design.covariance.size**2 + 1))
        point = Point(_then_zero(merged(table, 1)), random.value if random else zeros[:, 0], phi[:, self.log_sd])
        slopes = _along_diagonal(residual.slopes) if residual else np.eye(self.residual.stop)[None]
        return Linearized(point, Point(_then_zero(slopes), random.slopes if random else zeros[:, :0], None), curvature)

    def typical(self, unit: float, seed: int = 0) -> Floats:
        """A φ that lies on no boundary and has no further structure by chance."""
        covariance, phi = self.covariance, generator(seed).uniform(0.3, 0.6, self.size)
        if covariance.is_linear:
            first, second = np.triu_indices(covariance.sds)
            own = self._by_arm(phi) * np.where(first == second, 3.0, 2 / covariance.sds) + 0.3
            phi[self.residual] = own.ravel()
        if len(self.free):
            phi[self.random] = self._theta[self.free] * (0.5 + phi[self.random]) + phi[self.random] / 10
        if self.design.log_sd:
            phi[self.log_sd] = phi[self.log_sd] / 3 + np.log(unit / self.scale) * self.design.log_sd.values.mean(1)
        return phi

    def start(
        self, sums: Floats, counts: Floats, unit: Floats, share: float, correlation: float | None = None
    ) -> tuple[Floats, Floats]:
        """A valid φ, and a better one that may not be, from each cell's sum and count of products of residuals.

        Both give the random effects a `share` of the variance. A `correlation` replaces that of adjacent visits.
        """
        covariance, cells, lanes = self.covariance, self.cells, len(unit)
        sums, counts = (own[:, :-1].reshape(len(own), self.arms, -1) for own in (sums, counts))
        share, is_own = share * bool(len(self.free)), cells.gap == 0
        means = sums / np.maximum(counts, 1)
        pooled = sums[..., is_own].sum(-1, keepdims=True) / np.maximum(counts[..., is_own].sum(-1, keepdims=True), 1)
        variances = np.maximum(means[..., is_own] if covariance.sds > 1 else pooled, _LEAST_VARIANCE)
        scales = (
            np.sqrt(variances[..., cells.first] * variances[..., cells.second]) if covariance.sds > 1 else variances
        )
        if covariance.is_linear:
            safe, bold = (1 - share) * scales * is_own, (1 - share) * np.where(is_own, scales, means)
        else:
            near = ~is_own & (cells.gap <= covariance.correlation.typical)
            adjacent = (sums / scales)[..., near].sum(-1) / np.maximum(counts[..., near].sum(-1), 1)
            adjacent = np.maximum((adjacent - share) / (1 - share), np.minimum(adjacent, 0.1))
            adjacent = adjacent if correlation is None else np.full(adjacent.shape, correlation)
            logs = np.log((1 - share) * variances[..., : covariance.sds]) / 2
            safe = bold = np.concatenate([logs, covariance.correlation.start(adjacent[..., None])], -1)
        others: list[Floats] = [np.zeros((lanes, 0))]
        if len(self.free):
            theta = np.where(self.design.covariance.is_scale, np.sqrt(share), 1.0) * self._theta
            others.append(np.tile(theta[self.free], (lanes, 1)))
        if self.design.log_sd:
            others.append(np.log(np.sqrt(1 - share) * unit / self.scale)[:, None] * self.design.log_sd.values.mean(1))
        return np.hstack([merged(safe, 1), *others]), np.hstack([merged(bold, 1), *others])


def _along_diagonal(blocks: Floats) -> Floats:
    """(datasets, arms, i, j) to (datasets, arms × i, arms × j)."""
    if (arms := blocks.shape[1]) == 1:
        return blocks[:, 0]
    return merged(merged(blocks[..., None, :] * np.eye(arms)[:, None, :, None], 3), 1, 3)


def _products(factor: Floats) -> Floats:
    return _then_zero(merged(factor @ factor.mT, -2))


def _then_zero(values: Floats) -> Floats:
    return np.concatenate([values, np.zeros((*values.shape[:-1], 1))], -1)
