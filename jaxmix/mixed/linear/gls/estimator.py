"""Datasets to estimates: reduce, search and read out. One fit and a batch run the same code."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxmix.data.columns import parents_of
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.fitting.information import Information
from jaxmix.mixed.linear.gls import likelihood
from jaxmix.mixed.linear.gls.device import LEAST_SHARE
from jaxmix.mixed.linear.gls.layout import Layout
from jaxmix.mixed.linear.gls.likelihood import Evaluated, Solved
from jaxmix.mixed.linear.gls.newton import NO_CURVATURE, TOLERANCE, Evaluation, Newton
from jaxmix.mixed.linear.gls.parameters import Linearized, Stated
from jaxmix.mixed.linear.gls.reduction import Reduced
from jaxmix.mixed.linear.gls.residuals import Residuals
from jaxmix.mixed.linear.reduction import reml_constants
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.random import generator
from jaxmix.numerics.stacks import cholesky, merged
from jaxmix.results.batch import Failure

# The random effects' share of the variance at the first start, and at those that a doubtful fit gets besides. These
# also scatter the residuals' parameters.
_SHARES = (0.3, 0.02, 0.9, 0.5)
_SCATTER = 0.8
# A random effect of the subjects can stand in for nearly all the variance at any one visit, and each such visit makes
# an optimum. The starts for those have this share and correlation, and this much less of that visit's log sd.
_VANISHING = (0.6, 0.7, 2.0)
_MOST_VANISHING = 12
_WEAK = 0.25
_MANY_GROUPS = 200
_BETTER = 1e-6
_DEPENDENT = 1e-10
_NO_VARIANCE = 1e-20
_SMALL = 1e-3


class Estimates(NamedTuple):
    """Arrays with the datasets first, and NaN where a dataset could not be fitted.

    `gamma` and `vcov` are those of the coefficients on the design's orthonormal basis. Each column of `errors` is an
    independent error of φ, and `vcov_slopes`, (datasets, parameters, p, p), are the derivatives in φ itself.
    `on_edge` marks the parameters of the residuals that have gone to an end of their range.
    """

    gamma: Floats
    vcov: Floats
    vcov_slopes: Floats
    phi: Floats
    errors: Floats
    unit: Floats
    stated: Stated
    loglik: Floats
    nobs: Ints
    on_edge: Bools
    singular: Bools
    failure: Ints


class Estimator:
    """The `held` random effects stay at zero."""

    def __init__(self, nesting: Nesting, residuals: Residuals, held: Bools, reml: bool) -> None:
        self.nesting, self.design, self.reml = nesting, nesting.design, reml
        self.layout = Layout(self.design, residuals.visits, residuals.covariance)
        self.parameters = residuals.parameters(held, self.layout.cells)
        self.cells = self.parameters.arms * len(self.layout.cells.gap) + 1
        is_within = any(parents_of(own.codes, residuals.visits.subject) is not None for own in self.design.groupings)
        self._may_vanish = is_within and residuals.covariance.sds > 1 and not self._is_linear

    def solve(self, reduced: Reduced, phi: Floats) -> tuple[Solved, Linearized]:
        linearized = self.parameters.linearize(phi, reduced.unit)
        return Solved(reduced.stacks, self.layout.outer, linearized.point, self.reml), linearized

    def evaluate(
        self, reduced: Reduced, phi: Floats, observed: Floats, exact: bool = True, lanes: Ints | None = None
    ) -> Evaluated:
        """With the whole Hessian in φ: the expected one, or where `observed` is one the observed."""
        lanes = np.arange(len(phi)) if lanes is None else lanes
        point, tangents, curvature = self.parameters.linearize(phi, reduced.unit[lanes])
        if reduced.placed and len(lanes) >= LEAST_SHARE * reduced.placed.size:
            found = reduced.placed.evaluate(lanes, point, tangents, observed, self.reml, exact)
        else:
            stacks = reduced.stacks if len(lanes) == len(reduced.unit) else [own.take(lanes) for own in reduced.stacks]
            found = likelihood.evaluate(stacks, self.layout.outer, point, tangents, observed, self.reml, exact)
        if observed.any() and (len(self.parameters.free) or not self._is_linear):
            found.derivatives.hessian[:] += observed[:, None, None] * curvature(found.derivatives.slope)
        found.deviance[~self.parameters.is_valid(phi)] = np.nan
        return found

    def loglik(self, reduced: Reduced, deviance: Floats) -> Floats:
        columns, conditioning = reml_constants(self.design, self.reml)
        constant = (reduced.nobs - columns) * (np.log(2 * np.pi) + 2 * np.log(reduced.unit))
        return conditioning + (reduced.log_weights - deviance - constant) / 2

    @np.errstate(all="ignore")
    def fit(self, reduced: Reduced) -> Estimates:
        moments = reduced.moments(self.cells)
        failure = np.where(self.lacks_variance(*moments).any((1, 2)), Failure.NO_RESIDUAL.value, Failure.NONE.value)
        reduced = reduced._replace(failure=np.where(reduced.failure, reduced.failure, failure))
        lanes = np.flatnonzero(reduced.failure == Failure.NONE.value)
        starts = self._starts(moments, reduced.unit)
        best = self._search(reduced, *next(starts), lanes)
        while len(doubtful := lanes[self._is_doubtful(best)[lanes]]) and (start := next(starts, None)):
            other = self._search(reduced, *start, doubtful)
            gain = np.nan_to_num(other.loglik, nan=-np.inf) - np.nan_to_num(best.loglik, nan=-np.inf)
            wins = (other.failure == Failure.NONE.value) & (gain > np.where(best.failure, -_BETTER, _BETTER))
            best = _chosen(wins, other, best)
        return best

    def lacks_variance(self, sums: Floats, counts: Floats) -> Bools:
        """The variances of Σ, (datasets, arms, sds), in whose rows X leaves no residual."""
        own, sds = self.layout.cells.gap == 0, self.parameters.covariance.sds
        sums, counts = (part[:, :-1].reshape(len(part), self.parameters.arms, -1)[..., own] for part in (sums, counts))
        if sds <= 1:
            sums, counts = (part.sum(-1, keepdims=True)[..., :sds] for part in (sums, counts))
        return sums < _NO_VARIANCE * counts

    @property
    def _is_linear(self) -> bool:
        return self.parameters.covariance.is_linear

    def _is_doubtful(self, found: Estimates) -> Bools:
        """Further optima arise where the data say little of a log sd or a correlation, as when a random effect can
        stand in for it."""
        errors = found.errors[:, self.parameters.residual]
        is_weak = (np.vecdot(errors, errors) > _WEAK**2).any(1) & (errors.shape[1] > 1 and not self._is_linear)
        is_small = min((grouping.count for grouping in self.design.groupings), default=0) < _MANY_GROUPS
        return self._may_vanish | is_weak | found.singular & is_small | (found.failure == Failure.NOT_CONVERGED.value)

    def _starts(self, moments: tuple[Floats, Floats], unit: Floats) -> Iterator[tuple[Floats, Floats]]:
        """A safe and a bold φ for each search."""
        parameters, covariance = self.parameters, self.parameters.covariance
        yield parameters.start(*moments, unit, _SHARES[0])
        for attempt in range(1, len(_SHARES)) if len(parameters.free) or not self._is_linear else [1]:
            safe, own = parameters.start(*moments, unit, _SHARES[attempt])[0], parameters.residual
            bold = safe.copy()
            bold[:, own] += generator(attempt).normal(0, _SCATTER * (not self._is_linear), own.stop)
            yield safe, bold
        if self._may_vanish:
            share, correlation, fall = _VANISHING
            safe = parameters.start(*moments, unit, share, correlation)[0]
            sds = np.flatnonzero(np.arange(parameters.residual.stop) % covariance.size < covariance.sds)
            for place in sds[np.argsort(safe[:, sds])].T[:_MOST_VANISHING]:
                yield safe, safe - fall * (np.arange(parameters.size) == place[:, None])

    def _search(self, reduced: Reduced, safe: Floats, bold: Floats, lanes: Ints) -> Estimates:
        def evaluate(lanes: Ints, phi: Floats, observed: Floats, exact: bool) -> Evaluation:
            deviance, coef, vcov, found = self.evaluate(reduced, phi, observed, exact, lanes)
            return Evaluation(deviance, found.gradient, found.hessian, (coef, vcov, found.vcov_slopes) if exact else ())

        newton = Newton(evaluate, safe, bold, self.parameters.reach)
        newton.run(lanes, roughly_first=not self.design.groupings)
        return self._read(reduced, newton)

    def _read(self, reduced: Reduced, newton: Newton) -> Estimates:
        parameters, (lanes, p) = self.parameters, reduced.least_squares.shape
        blanks = [np.full((lanes, *shape), np.nan) for shape in [(p,), (p, p), (parameters.size, p, p)]]
        shift, vcov, slopes = newton.details or blanks
        of_residual = np.ones(parameters.size, bool)
        of_residual[parameters.random] = False
        failure = np.where(newton.converged, Failure.NONE.value, Failure.NOT_CONVERGED.value)
        information = newton.expected[:, of_residual][..., of_residual]
        # Each cell of us needs only some subjects of its own, however closely the visits are correlated.
        failure[is_dependent(information * np.eye(of_residual.sum()) if self._is_linear else information)] = (
            Failure.UNIDENTIFIED.value
        )
        failure[newton.deviance == np.inf] = Failure.NOT_FINITE.value
        failure = np.where(reduced.failure, reduced.failure, failure)
        fitted = failure <= Failure.NOT_CONVERGED.value
        unit, phi = np.where(fitted, reduced.unit, np.nan), np.where(fitted[:, None], newton.phi, np.nan)
        on_edge = of_residual & (abs(newton.curvature) < NO_CURVATURE) & fitted[:, None]
        factor, at_zero = self._with_zeros(phi, unit)
        return Estimates(
            reduced.least_squares + unit[:, None] * shift,
            unit[:, None, None] ** 2 * vcov,
            unit[:, None, None, None] ** 2 * slopes,
            phi,
            newton.errors,
            unit,
            parameters.stated(phi, unit)._replace(factor=factor * unit[:, None, None]),
            self.loglik(reduced._replace(unit=unit), newton.deviance),
            reduced.nobs,
            on_edge,
            (on_edge.any(1) | at_zero) & fitted,
            failure,
        )

    def _with_zeros(self, phi: Floats, unit: Floats) -> tuple[Floats, Bools]:
        """Λ on its principal axes, with the negligible variances at zero, and whether there are any."""
        factor, structure = self.parameters.factor(phi[:, self.parameters.random]), self.design.covariance
        if not structure.size:
            return factor, np.zeros(len(phi), bool)
        spectrum = structure.spectrum_of_root(np.nan_to_num(factor.transpose(1, 2, 0)))
        is_zero = spectrum.variances < _SMALL
        if is_zero.any():
            information, noise = self._information, self._least_noise(self.parameters.stated(phi, unit)) / unit**2
            is_zero &= spectrum.variances < noise * information.negligible(
                information.error_variance(spectrum.variances / noise), TOLERANCE
            )
        root = spectrum._replace(variances=spectrum.variances * ~is_zero).root
        return root.transpose(2, 0, 1) + 0 * factor, is_zero.any(0)

    def _least_noise(self, stated: Stated) -> Floats:
        """About the least variance of a residual, given those at the other visits."""
        parameters, cells, log_sd = self.parameters, self.layout.cells, self.design.log_sd
        variance = merged(stated.sd, 1).min(1) ** 2 if parameters.covariance.sds else parameters.scale**2
        correlation = merged(parameters.covariance.correlation.at(stated.rho, cells) * (cells.gap > 0), 1).max(1)
        return variance * (1 - correlation) * (np.exp(2 * (stated.log_sd @ log_sd.values).min(1)) if log_sd else 1.0)

    @cached_property
    def _information(self) -> Information:
        return Information.of(self.nesting)


def is_dependent(information: Floats) -> Bools:
    """Whether some parameters can stand in for the others, for matrices (datasets, k, k)."""
    scale = information.diagonal(0, 1, 2) ** -0.5
    root = cholesky(information * scale[:, None] * scale[..., None])
    return ~(root.diagonal(0, 1, 2) ** 2 > _DEPENDENT).all(1)


def _chosen[T: tuple](mask: Bools, chosen: T, otherwise: T) -> T:
    parts = (
        _chosen(mask, one, other) if isinstance(one, tuple) else np.where(mask, one.T, other.T).T
        for one, other in zip(chosen, otherwise, strict=True)
    )
    return type(chosen)(*parts)
