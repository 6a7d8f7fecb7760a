"""Tests that allow for variances which maximum likelihood estimated from few clusters.

One step of Fisher's scoring takes the variances from their ML estimates towards REML's, and the covariance of the
coefficients follows in a line. That removes its bias. The step may cross a boundary, since variances that are cut off
at zero are too large on average. Satterthwaite's degrees of freedom come from REML's information. In a balanced linear
model the results are the exact t, F and T² tests. Arrays are NumPy's or JAX's, with the lanes last.
"""

__lazy_modules__ = ["jaxmix.numerics.lanes"]

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxmix.errors import check_choice
from jaxmix.inference.uncertainty import Uncertainty, hotelling_denominator
from jaxmix.inference.working_model import Sensitivity, Working
from jaxmix.numerics.arrays import AnyArray, Floats, namespace
from jaxmix.numerics.eigen import inverse_root, symmetric_root
from jaxmix.numerics.grouped import invert
from jaxmix.numerics.lanes import along_diagonal, diagonal, identity, matmul, transpose

# Counts can agree between clusters exactly, which must not give an error of zero.
_LEAST_SHARE = 0.25

_SINGULAR = 1e-14
_UNINFORMED = 1e-6


def is_small_sample(df: str | None) -> bool:
    """Read the argument `df` of a test."""
    check_choice("df", "satterthwaite" if df is None else df, ["satterthwaite", "asymptotic"])
    return df != "asymptotic"


class Adjustment(NamedTuple):
    """The adjusted `vcov`, and its `slopes` along independent errors of the variances, each of unit variance.

    ML falls short of REML by `bias` along each of those.
    """

    vcov: AnyArray
    slopes: AnyArray
    bias: AnyArray

    def of_functions(self, rows: Floats) -> "Adjustment":
        """For the linear functions with these weights, (functions, columns) or (functions, columns, lanes)."""
        rows = rows.reshape(*rows.shape[:2], -1)
        return Adjustment(both_sides(rows, self.vcov), both_sides(rows, self.slopes), self.bias)

    def beside(self, other: "Adjustment", plain: Floats) -> "Adjustment":
        """For these coefficients and then the `other` ones, which have variances of their own. Together they have the
        `plain` covariance. Each set keeps its adjustment, and the correlations between the sets stay."""
        first, moves = len(self.vcov), []
        for own, span in ((self, slice(first)), (other, slice(first, None))):
            whiten = transpose(inverse_root(plain[span, span], _SINGULAR)[0])
            moves.append(matmul(_carried((matmul(plain[span, span], transpose(whiten)), whiten), own.vcov), whiten))
        between = matmul(moves[0], matmul(plain[:first, first:], transpose(moves[1])))
        vcov = along_diagonal([self.vcov, other.vcov])
        vcov[:first, first:], vcov[first:, :first] = between, transpose(between)
        slopes = [along_diagonal([own, 0 * other.vcov]) for own in self.slopes]
        slopes += [along_diagonal([0 * self.vcov, own]) for own in other.slopes]
        return Adjustment(vcov, np.stack(slopes), np.concatenate([self.bias, other.bias]))

    def widened(self, whole: Floats, rows: Floats) -> "Adjustment":
        """For all the parameters, of covariance `whole`, given the `rows` of weights that make the adjusted ones of
        them. What those do not explain of the others keeps its variance."""
        rows = rows.reshape(*rows.shape[:2], -1)
        plain = both_sides(rows, whole)
        regression = matmul(matmul(whole, transpose(rows)), invert(plain))
        # The adjusted ones explain themselves exactly, however unequal their errors are.
        missed = identity(len(rows)) - matmul(rows, regression)
        regression += matmul(transpose(rows), matmul(invert(matmul(rows, transpose(rows))), missed))
        change = self._replace(vcov=self.vcov - plain).of_functions(regression)
        return change._replace(vcov=whole + change.vcov)


def both_sides(rows: AnyArray, matrices: AnyArray) -> AnyArray:
    """rows M rows' for a matrix M of shape (n, n, lanes), or for each of several."""
    if matrices.ndim == 3:
        return matmul(rows, matmul(matrices, transpose(rows)))
    xp, rows = namespace(rows, matrices), rows[:, :, None]
    return xp.moveaxis(matmul(rows, matmul(xp.moveaxis(matrices, 0, 2), transpose(rows))), 2, 0)


def adjust(vcov: AnyArray, working: Working) -> Adjustment:
    """Change the `vcov` of a model's own likelihood in the proportions that its working linear model gives."""
    xp, (root, slopes, errors) = namespace(vcov), _standardized(working.at_estimates)
    step = _bias(slopes) + (errors * working.score[:, None]).sum(0)
    factor = identity(len(vcov)) + (step[:, None, None] * slopes).sum(0)
    root = matmul(_carried(root, vcov), symmetric_root(factor, _LEAST_SHARE))
    adjusted = xp.where(xp.isfinite((vcov + factor).sum((0, 1))), matmul(root, transpose(root)), np.nan)
    root, slopes, _ = _standardized(working.at_rejection)
    return Adjustment(adjusted, both_sides(_carried(root, adjusted), slopes), _bias(slopes))


def _standardized(working: Sensitivity) -> tuple[tuple[AnyArray, AnyArray], AnyArray, AnyArray]:
    """A root of Φ with its inverse, Φ's slopes in those coordinates, and the independent errors that they follow."""
    whiten = transpose(inverse_root(working.vcov, _SINGULAR)[0])
    relative = both_sides(whiten, working.slopes)
    # Of a variance that the coefficients absorb, only rounding errors are left in REML's information.
    known = diagonal(working.information) > _UNINFORMED * (relative**2).sum((1, 2))
    errors = inverse_root(working.information * (known[:, None] & known), _UNINFORMED)[0]
    slopes = matmul(transpose(errors), relative.reshape(len(errors), len(whiten) ** 2, -1)).reshape(relative.shape)
    return (matmul(working.vcov, transpose(whiten)), whiten), slopes, errors


def _bias(slopes: AnyArray) -> AnyArray:
    """What REML adds to the score: half the slope of log det Φ."""
    return (slopes * identity(slopes.shape[1])).sum((1, 2)) / 2


def _carried(root: tuple[AnyArray, AnyArray], vcov: AnyArray) -> AnyArray:
    """The root of `vcov` that is nearest to that of Φ, and so the same in any coding of the predictors."""
    return matmul(root[0], symmetric_root(both_sides(root[1], vcov), 0.0))


class SmallSample(Uncertainty):
    """The tests of one fit, whose `adjustment` of the `plain` covariance has a single lane."""

    def __init__(self, coef: Floats, plain: Floats, to_coef: Floats, adjustment: Adjustment) -> None:
        super().__init__(coef, adjustment.vcov[..., 0], to_coef)
        self.plain, self.adjustment = plain, adjustment

    def ratio_reference(self, contrasts: Floats) -> "RatioReference":
        return RatioReference.of(contrasts @ self.to_coef, self.plain[..., None], self.adjustment)

    def _df(self, rows: Floats) -> Floats:
        slopes = np.vecdot(rows @ self.adjustment.slopes[..., 0], rows) / np.vecdot(rows @ self.vcov, rows)
        return hotelling_denominator(slopes[:, None, None])[0]

    def _denominator(self, rows: Floats) -> tuple[float, float]:
        own = self.adjustment.of_functions(np.linalg.qr(rows.T)[0].T)
        df, scale = hotelling_denominator(both_sides(transpose(inverse_root(own.vcov, _SINGULAR)[0]), own.slopes))
        return df.item(), scale.item()


class RatioReference(NamedTuple):
    """What turns the likelihood ratio of `count` contrasts into an F statistic, for each dataset.

    The adjustment multiplies their variance by `inflation`. Off the boundaries, `clusters` is the number of units that
    ML divides by, where REML divides by `den_df` / `scale`.
    """

    count: AnyArray
    den_df: AnyArray
    scale: AnyArray
    inflation: AnyArray
    clusters: AnyArray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, rows: Floats, plain: Floats, adjustment: Adjustment) -> "RatioReference":
        rows, count = np.linalg.qr(rows.T)[0].T[..., None], len(rows)
        own = adjustment.of_functions(rows)
        whiten = transpose(inverse_root(own.vcov, _SINGULAR)[0])
        slopes, share = both_sides(whiten, own.slopes), diagonal(both_sides(matmul(whiten, rows), plain)).mean(0)
        den_df, scale = hotelling_denominator(slopes)
        interior = 1 + (own.bias * np.trace(slopes, axis1=1, axis2=2)).sum(0) / count
        return cls(count + 0 * scale, den_df, scale, 1 / share, interior * den_df / scale)

    @np.errstate(all="ignore")
    def p(self, statistic: AnyArray) -> Floats:
        """In a balanced linear model of m clusters, LR = m log(a + Wald / m) + m (1 − a) until it reaches Wald's
        statistic, where a < 1 is the share of ML's variance that the clusters show if it lies on the boundary."""
        m = self.clusters
        a = np.minimum(self.inflation * self.den_df / self.scale / m, 1.0)
        beyond = np.maximum(statistic / m - (1 - a), 0.0)
        wald = statistic + m * (np.expm1(beyond) - beyond)
        return special.fdtrc(self.count, self.den_df, wald * self.scale / (self.inflation * self.count))
