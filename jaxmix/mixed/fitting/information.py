"""Roughly what a design tells about each variance, and the coordinates that make its likelihood nearly spherical."""

from typing import NamedTuple, Self

import numpy as np

from jaxmix.mixed.covariance.blocks import BlockDiagonal
from jaxmix.mixed.covariance.residual import Residual
from jaxmix.mixed.covariance.structures import Chart, Spectrum
from jaxmix.mixed.design.matrices import Grouping
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.lanes import matmul

# An sd that scales covariances with other effects still matters where its square does not.
_SEEN_BY_OTHERS = 0.02
_CONSTANT = 1e-14
_NEARLY_COLLINEAR = 0.98


class Information(NamedTuple):
    """Each array has a row for each of the K variances, equal within a block, and a last axis for the lanes.

    A variance is seen through `groups` independent estimates, with an error variance of `noise` + `leak` @ variances,
    where the leak comes from groupings nested in its own and from independent effects on nearly the same column.
    `imbalance` is how many times more the best of them tells than a typical one. `inflation` is how many times
    more noise there is in telling a grouping's effects apart within its groups, as with a slope in calendar years.
    """

    covariance: BlockDiagonal
    groups: AnyArray
    noise: AnyArray
    leak: AnyArray
    imbalance: AnyArray
    inflation: AnyArray

    @classmethod
    def of(cls, nesting: Nesting) -> Self:
        design, leak = nesting.design, nesting.leak()
        groups, noise, imbalance, inflation = np.ones((4, len(leak)))
        for i, (grouping, span) in enumerate(zip(design.groupings, design.spans, strict=True)):
            # The variances are relative to σ², whose own error takes a share of what the groups tell.
            taken = min(grouping.count / len(grouping.codes), 0.5) if design.source.sigma is None else 0.0
            groups[span] = nesting.free_groups(i) * (1 - taken)
            values = design.whitened_values(grouping)
            sizes: Floats = np.bincount(grouping.codes, np.einsum("ij,ij->j", values, values)) / grouping.width
            noise[span] = np.exp(-np.log(sizes[sizes > 0]).mean())
            if grouping.relatedness and not grouping.relatedness.is_pedigree:
                sizes = grouping.relatedness.spectrum[0]
                groups[span], noise[span] = _as_independent(sizes, len(grouping.codes), design.source.sigma is None)
            imbalance[span] = sizes.max() * noise[span]
            if grouping.effects != ("Intercept",):
                inflation[span] = 1 / _least_variance_within(grouping, values, design.residual)
            if len(grouping.covariance.blocks) == grouping.width > 1:
                overlap = (values @ values.T / len(grouping.codes)) ** 2 - np.eye(grouping.width)
                leak[span, span] = overlap * (overlap > _NEARLY_COLLINEAR)
        for (inner, outer), parents in nesting.parents.items():
            if design.groupings[inner].count > design.groupings[outer].count:
                # Where the inner variance is large, an outer group tells as much as it has inner groups.
                members, span = np.bincount(parents), design.spans[outer]
                imbalance[span] = np.maximum(imbalance[span], members.max() / np.exp(np.log(members).mean()))
        return cls(design.covariance, *(array[..., None] for array in (groups, noise, leak, imbalance, inflation)))

    def error_variance(self, variances: AnyArray) -> AnyArray:
        return self.noise + (self.leak * variances).sum(1)

    def negligible(self, error: AnyArray, tolerance: AnyArray) -> AnyArray:
        """The variances below which the deviance differs by less than `tolerance` from that at zero."""
        return error * (2 * tolerance / self.groups) ** 0.5 * np.where(self.covariance.has_own_sd, _SEEN_BY_OTHERS, 1.0)

    def distance_from_zero(self, variances: AnyArray, error: AnyArray) -> AnyArray:
        """About how much the deviance would rise if each variance were zero."""
        ratio = variances / error
        return self.groups * (ratio - namespace(ratio).log1p(ratio))

    def chart(self, spectrum: Spectrum, least: AnyArray = 0.0) -> Chart:
        """Choose coordinates around a covariance, raising its variances to `least` times their error variance."""
        error = self.error_variance(namespace(spectrum.axes).maximum(spectrum.variances, 0.0))
        return self.covariance.chart(spectrum, error, self.groups, least)

    def root_in_structure(self, spectrum: Spectrum) -> AnyArray:
        """Setting negligible principal variances to zero keeps only a linear structure, so another is restored."""
        return spectrum.root if self.covariance.is_linear else self.factor(*self.chart(spectrum)[:2])

    def factor(self, basis: AnyArray, theta: AnyArray) -> AnyArray:
        """Λ, (K, K, lanes). `theta` may go on with other parameters."""
        return matmul(basis, self.covariance.root(theta))


def _as_independent(sizes: Floats, rows: int, estimates_sigma: bool) -> tuple[float, float]:
    """How many independent groups, with what noise, tell as much as related ones whose ZKZ' has these eigenvalues."""
    signal = sizes / (sizes + sizes.mean())
    typical = signal @ signal / signal.sum()
    information = signal @ signal - estimates_sigma * signal.sum() ** 2 / rows
    return max(information / typical**2, 1.0), (1 / typical - 1) / sizes.mean()


def _least_variance_within(grouping: Grouping, values: Floats, residual: Residual) -> float:
    """The least variance within groups of any combination of the whitened `values` that is not constant there."""
    codes, constant = grouping.codes, residual.whiten(np.ones(len(grouping.codes)))
    values = values[grouping.effects[0] == "Intercept" :]
    means = np.array([np.bincount(codes, constant * row) for row in values]) / np.bincount(codes, constant * constant)
    within = values - constant * means.take(codes, axis=1)
    variances = np.linalg.eigvalsh(within @ within.T / len(codes))
    return float(variances[variances > _CONSTANT].min(initial=1.0))
