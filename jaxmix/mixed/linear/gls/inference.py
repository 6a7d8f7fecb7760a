"""What inference needs of a fit by generalized least squares. Its variances are absolute, so σ stands at one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmix.errors import ModelError
from jaxmix.inference.estimands import Estimands
from jaxmix.mixed.base.variances import random_variance
from jaxmix.mixed.linear.curvature import Curvature
from jaxmix.mixed.linear.gls.estimator import Estimates
from jaxmix.mixed.linear.gls.model import GLS
from jaxmix.mixed.linear.gls.newton import inverse_root
from jaxmix.mixed.linear.gls.parameters import Stated
from jaxmix.mixed.linear.gls.reduction import Reduced
from jaxmix.mixed.linear.inference.kenward_roger import KenwardRoger
from jaxmix.mixed.linear.inference.satterthwaite import Satterthwaite
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.stacks import merged

_HALVINGS = 24
_NEARLY_AS_WELL = 0.1
_FARTHEST = 1e3
_FARTHEST_DISTANCE = 30.0


def curvature(found: Estimates, errors: Floats) -> Curvature:
    """Of one dataset, tracking the covariance of γ along some independent `errors` of φ."""
    tracked, no_chart = errors.T @ merged(found.vcov_slopes[0], 1), [None, None]
    parts = errors, np.zeros(errors.shape[1]), tracked, np.array(np.inf), found.vcov.ravel()
    return Curvature._make([*no_chart, *(part[..., None] for part in parts)])


class LinearKenwardRoger(KenwardRoger):
    """The form without second derivatives of V, which is the same in any parameters.

    It rests on the `observed` information, as in SAS, or else on the expected one, as in pbkrtest.
    """

    def __init__(self, gls: GLS, reduced: Reduced, found: Estimates, observed: bool) -> None:
        errors, to_coef = found.errors[0], gls.design.to_coef
        if not observed:
            errors = _expected_errors(gls, reduced, found)
        solved, linearized = gls.estimator.solve(reduced, found.phi)
        inflation = found.unit[0] ** 2 * solved.inflation(linearized.tangents, errors)
        Satterthwaite.__init__(self, to_coef @ found.gamma[0], found.vcov[0], 1.0, to_coef, curvature(found, errors))
        self.vcov = self.vcov + inflation + inflation.T


def _expected_errors(gls: GLS, reduced: Reduced, found: Estimates) -> Floats:
    information = gls.estimator.evaluate(reduced, found.phi, np.zeros(1)).derivatives.hessian
    return np.sqrt(2) * inverse_root(information, gls.estimator.parameters.reach, least=1e-300)[0][0]


def estimands(gls: GLS, coef: Floats, stated: Stated) -> Estimands:
    """From arrays with one row per point."""
    others = gls.named(stated)
    if gls.design.groupings:
        random = random_variance(gls.design, stated.factor)
        others["icc"] = random / (random + gls.residuals.mean_variance(stated))
    return Estimands(gls.design.names, coef, others)


def unconditional_parts(gls: GLS, found: Estimates) -> Floats:
    """The parts of the conditional AIC, (3, datasets), of a regression: its hat matrix has the trace p."""
    if gls.design.groupings or gls.residuals.is_correlated or gls.design.log_sd:
        raise ModelError("The conditional AIC does not allow for residual= or log_sd=. Use AIC or BIC.")
    columns, loglik = len(gls.design.names), found.loglik
    if gls.estimator.reml:
        of_coefficients = np.linalg.slogdet(2 * np.pi * np.nan_to_num(found.vcov))[1] / 2
        loglik = loglik - of_coefficients + np.log(np.diagonal(gls.design.basis.r)).sum()
    return np.array(np.broadcast_arrays(loglik, columns + found.phi.shape[1], columns))


class Region:
    """The likelihood region of an ML fit, in coordinates x for φ and δ for the coefficients' standardized distance
    from their estimates at φ. The deviance is profiled(x) + δ'δ."""

    def __init__(self, gls: GLS, reduced: Reduced, found: Estimates) -> None:
        self._gls, self._reduced, self._found = gls, reduced, found
        self._centre, self._errors = found.phi[0], found.errors[0]
        if found.singular[0]:
            # Nothing has a slope on a boundary, so the searches start from a point beside it that fits nearly as well.
            parameters, moves = gls.estimator.parameters, found.on_edge[0].copy()
            moves[parameters.random] = True
            inward = moves * (
                parameters.start(*reduced.moments(gls.estimator.cells), reduced.unit, 0.3)[0][0] - self._centre
            )
            shares = np.concatenate([np.linspace(1, 0.1, 19), 0.1 * 0.5 ** np.arange(_HALVINGS)])
            points = (self._centre + share * inward for share in shares)
            self._centre = next((phi for phi in points if self._rise(phi) < _NEARLY_AS_WELL), self._centre)
            hessian = gls.estimator.evaluate(reduced, self._centre[None], np.ones(1)).derivatives.hessian
            self._errors = np.sqrt(2) * inverse_root(hessian + 0.5 * np.diag(moves), parameters.reach)[0][0]

    @np.errstate(all="ignore")
    def _rise(self, phi: Floats) -> float:
        estimator = self._gls.estimator
        return (
            2
            * (
                self._found.loglik
                - estimator.loglik(self._reduced, estimator.solve(self._reduced, phi[None])[0].deviance)
            )[0]
        )

    def limits(self, coefficients: Sequence[int]) -> Floats:
        return np.repeat([_FARTHEST, _FARTHEST_DISTANCE], [len(self._centre), len(coefficients)])

    @np.errstate(all="ignore")
    def evaluate(self, points: Floats, coefficients: Sequence[int]) -> tuple[Estimands, float, Floats]:
        gls, reduced, size = self._gls, self._reduced, len(self._centre)
        phi, delta, unit = self._centre + points[:, :size] @ self._errors.T, points[:, size:], reduced.unit[0]
        exact = bool(coefficients) or gls.estimator.layout.outer is not None
        with gls.blas():
            solved = gls.estimator.evaluate(reduced, phi[:1], np.zeros(1), exact)
        found = solved.derivatives
        gamma: Any = np.tile(solved.coef, (len(phi), 1))
        if coefficients and np.isfinite(solved.deviance[0]):
            # The other points are so near the first that the estimates move in a line.
            moved = phi - phi[0]
            vcov = solved.vcov + np.tensordot(moved, found.vcov_slopes[0], 1)
            contrasts = gls.design.to_coef[coefficients] if len(coefficients) == 1 else np.eye(gamma.shape[1])
            image = contrasts @ vcov
            gamma += moved @ found.coef_slopes[0] + np.vecmat(
                delta, np.linalg.solve(np.linalg.cholesky(image @ contrasts.T), image)
            )
        coef = (reduced.least_squares + unit * gamma) @ gls.design.to_coef.T
        rise = 2 * (self._found.loglik - gls.estimator.loglik(reduced, solved.deviance))[0] + delta[0] @ delta[0]
        gradient = np.concatenate([found.gradient[0] @ self._errors, 2 * delta[0]])
        return estimands(gls, coef, gls.estimator.parameters.stated(phi, unit)), rise, gradient
