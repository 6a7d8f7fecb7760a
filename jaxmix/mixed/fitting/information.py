"""Roughly what a design tells about each variance, and the coordinates that make its likelihood nearly spherical."""

from typing import NamedTuple, Self

from jaxmix.mixed.covariance.blocks import BlockDiagonal, block_diagonal
from jaxmix.mixed.covariance.structures import Spectrum
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.lanes import matmul


class Chart(NamedTuple):
    """Coordinates around a covariance, which is `basis` × root(`theta`) times its transpose.

    `curvature` is the expected second derivative of the deviance along each of θ, and `noise_share` the part of each
    basis vector's variance that is error.
    """

    basis: AnyArray
    theta: AnyArray
    curvature: AnyArray
    noise_share: AnyArray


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
        old = nesting.information
        arrays = (array[..., None] for array in (old.groups, old.noise, old.leak, old.imbalance, old.inflation))
        return cls(block_diagonal(old.pattern.blocks), *arrays)

    def error_variance(self, variances: AnyArray) -> AnyArray:
        return self.noise + (self.leak * variances).sum(1)

    def negligible(self, error: AnyArray, tolerance: AnyArray) -> AnyArray:
        """The variances below which the deviance differs by less than `tolerance` from that at zero."""
        return error * (2 * tolerance / self.groups) ** 0.5

    def distance_from_zero(self, variances: AnyArray, error: AnyArray) -> AnyArray:
        """About how much the deviance would rise if each variance were zero."""
        ratio = variances / error
        return self.groups * (ratio - namespace(ratio).log1p(ratio))

    def chart(self, spectrum: Spectrum, least: AnyArray = 0.0) -> Chart:
        """Choose coordinates around a covariance, raising its variances to `least` times their error variance."""
        xp, directions = namespace(spectrum.axes), self.covariance.directions
        error = self.error_variance(xp.maximum(spectrum.variances, 0.0))
        variances = xp.maximum(spectrum.variances, least * error)
        basis, theta = self.covariance.start(Spectrum(variances, spectrum.axes), error)
        noise_share = error / (variances + error)
        # The expected curvature vanishes at a zero variance. There the observed one is of the order of √groups.
        curvature = xp.maximum(self.groups * (1 - noise_share), self.groups**0.5 / 2)
        return Chart(basis, theta, curvature[directions] * (2.0 + 2 * self.covariance.is_scale[:, None]), noise_share)

    def factor(self, basis: AnyArray, theta: AnyArray) -> AnyArray:
        """Λ, (K, K, lanes). `theta` may go on with other parameters."""
        return matmul(basis, self.covariance.root(theta))
