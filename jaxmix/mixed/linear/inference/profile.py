"""The likelihood region of a linear mixed model, for profile intervals.

In coordinates x for the covariances, τ = log(σ² / σ²(x)) and δ for the standardized distance of the coefficients
from their estimates at x, the deviance is

    profiled(x) + rows (τ + exp(−τ) − 1) + δ'δ
"""

from collections.abc import Sequence

import numpy as np

from jaxmix.inference.estimands import Estimands
from jaxmix.mixed.linear.estimator import Estimator
from jaxmix.mixed.linear.inference.estimates import Criterion, LinearEstimates, Profiled, Slopes, linear_estimands
from jaxmix.numerics.arrays import Floats

_LEAST_START = 0.02
_HALVINGS = 16
_NEARLY_AS_WELL = 0.1
_FARTHEST = 1e6
_FARTHEST_LOG = 30.0
_FEWEST_FOR_SLOPES = 4
_WORK_THAT_REPAYS = 3e7


def slopes_repay(estimator: Estimator) -> bool:
    """Whether an evaluation for each covariance parameter, in each step, costs more than compiling their slopes."""
    size = len(estimator.search.information.covariance.directions)
    is_dear = size >= _FEWEST_FOR_SLOPES and size**2 * estimator.route.memory > _WORK_THAT_REPAYS
    return is_dear and not estimator.on_host


class LinearRegion:
    """The coordinates are z = (x, τ, δ), around maximum-likelihood estimates whose log-likelihood is `loglik`.

    Around REML estimates, whose σ² has `df` in place of the rows, it serves only for the variances. A fixed σ has an
    infinite `df`, and no τ moves it.
    """

    def __init__(
        self, estimates: LinearEstimates, loglik: float, criterion: Criterion, df: float, slopes: Slopes | None
    ) -> None:
        self._df, self._slopes = df if df < np.inf else 0.0, slopes
        self._design, self._loglik, self._criterion = estimates.design, loglik, criterion
        self._information = information = estimates.information
        spectrum = information.covariance.spectrum_of_root(estimates.factor[..., None])
        if estimates.sigma_at_zero:
            # σ = 0 lies at infinity in x, where nothing has a slope. Start from a σ that fits nearly as well.
            basis, theta, *_ = information.chart(spectrum)
            shrinks = 0.5 ** np.arange(_HALVINGS)
            near = criterion(basis * shrinks, theta.repeat(_HALVINGS, axis=1)).loglik > loglik - _NEARLY_AS_WELL
            spectrum = spectrum._replace(variances=spectrum.variances * shrinks[near].min(initial=1.0) ** 2)
        # A variance of zero is a stationary point, so the searches start just beside it.
        self._basis, theta, curvature, _ = information.chart(spectrum, _LEAST_START / np.sqrt(information.groups.max()))
        self._centre, self._scale = theta[:, 0], np.sqrt(2 / curvature[:, 0])

    def limits(self, coefficients: Sequence[int]) -> Floats:
        return np.repeat([_FARTHEST, _FARTHEST_LOG], [len(self._centre), 1 + len(coefficients)])

    def _profile(self, bases: Floats, x: Floats, coefficients: Sequence[int]) -> Profiled:
        """With `slopes`, the points after the first are extrapolated, and right only in σ and the one coefficient."""
        if self._slopes is None or len(coefficients) > 1:
            return self._criterion(bases, x)
        contrast = self._design.to_coef[coefficients].sum(0)
        found = self._slopes(bases[..., :1], x[:, :1], contrast)
        sigma, estimate, variance = found.gradient[1:, :, 0] @ (x - x[:, :1])
        along = contrast / (contrast @ contrast or 1.0)
        gamma = found.gamma + np.outer(along, estimate)
        vcov = found.unscaled_vcov + np.outer(along, along)[..., None] * variance
        return Profiled(found.loglik, found.gradient[0], found.sigma + sigma, gamma, vcov)

    def evaluate(self, points: Floats, coefficients: Sequence[int]) -> tuple[Estimands, float, Floats]:
        design, size, rows = self._design, len(self._centre), self._df
        x, bases = (self._centre + self._scale * points[: size + 1, :size]).T, self._basis.repeat(size + 1, axis=2)
        found, rate = self._profile(bases, x, coefficients), np.sqrt(2 / rows) if rows else 0.0
        # The points that move τ or δ share the first one's x.
        source = np.where(np.arange(len(points)) <= size, np.arange(len(points)), 0)
        tau, delta = rate * points[:, size], points[:, size + 1 :]
        sigma, gamma = found.sigma[source] * np.exp(tau / 2), found.gamma.T[source]
        if coefficients:
            contrasts = design.to_coef[coefficients] if len(coefficients) == 1 else np.eye(len(design.names))
            image = contrasts @ found.unscaled_vcov.T
            roots = np.linalg.solve(np.linalg.cholesky(image @ contrasts.T), image)
            shift = np.vstack([(delta[: size + 1, None] @ roots)[:, 0], delta[size + 1 :] @ roots[0]])
            gamma = gamma + sigma[:, None] * shift
        parameters = linear_estimands(
            design, gamma @ design.to_coef.T, self._information.factor(bases, x).transpose(2, 0, 1)[source], sigma
        )
        rise = 2 * (self._loglik - found.loglik[0]) + rows * (tau[0] + np.expm1(-tau[0])) + delta[0] @ delta[0]
        gradient = [*(found.gradient[:, 0] * self._scale), -rows * rate * np.expm1(-tau[0]), *(2 * delta[0])]
        return parameters, rise, np.array(gradient)
