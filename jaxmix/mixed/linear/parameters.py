"""The estimates of a linear mixed model, with their tests and intervals."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmix.errors import ModelError, check_choice
from jaxmix.inference.estimands import Estimands, Parameters, Targets
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.inference.wald import check_level
from jaxmix.mixed.base.fit import Cluster, MixedFit
from jaxmix.mixed.covariance.residual import Residual
from jaxmix.mixed.linear.curvature import Curvature, measure_curvature
from jaxmix.mixed.linear.estimator import Estimates, coordinates
from jaxmix.mixed.linear.inference.estimates import (
    SIGMA_AT_ZERO,
    LinearEstimates,
    Profiled,
    Strata,
    linear_estimands,
)
from jaxmix.mixed.linear.inference.satterthwaite import Satterthwaite
from jaxmix.mixed.solvers.equations import Equations
from jaxmix.mixed.solvers.strata import StrataRoute
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.random import Seed
from jaxmix.results.noted import NotedTable

if TYPE_CHECKING:
    from jaxmix.inference.bootstrap import Refits


class LMMParameters(MixedFit):
    """`unscaled_vcov` is the covariance over σ² of the coefficients on the design's orthonormal basis.

    Where `sigma` is zero, `dispersion` is a tiny stand-in, to which `factor` and `unscaled_vcov` are relative.
    """

    _default_df = "satterthwaite"

    def __init__(self, model: Any, response: Floats, estimates: Estimates, unscaled_vcov: Floats) -> None:
        self.unscaled_vcov, self._estimates, dispersion = unscaled_vcov, estimates, float(estimates.sigma[0])
        self.sigma = 0.0 if estimates.sigma_at_zero[0] else model.sigma or dispersion
        super().__init__(
            model,
            response,
            estimates.coef[:, 0],
            dispersion**2 * model.design.to_coef.dot(unscaled_vcov).dot(model.design.to_coef.T),
            estimates.factor[..., 0],
            dispersion=dispersion,
            loglik=estimates.loglik[0],
            converged=estimates.converged[0],
            singular=estimates.singular[0],
            notes=[] if self.sigma else [SIGMA_AT_ZERO],
        )

    @property
    def reml(self) -> bool:
        return bool(self.model.reml)

    @property
    def params(self) -> dict[str, Any]:
        return {**super().params, **self._residual_params}

    @property
    def _residual_params(self) -> dict[str, Any]:
        return {"sigma": self.sigma}

    @property
    def residual(self) -> Residual:
        """The covariance of the residuals over `dispersion`²."""
        return self.design.residual

    @property
    def residual_cov(self) -> pd.DataFrame | dict[Any, pd.DataFrame] | None:
        """None, since the residuals are independent."""
        return None

    @property
    def log_sd_coef(self) -> pd.Series | None:
        """None, since the model has no `log_sd`."""
        return None

    @cached_property
    def equations(self) -> Equations:
        return Equations(self.model.nesting, self.factor, self.residual)

    @cached_property
    def modes(self) -> Floats:
        return self.equations.solve(self.equations.matrix.T @ self._record.marginal_residuals)

    @property
    def _record(self) -> LinearEstimates:
        return LinearEstimates(
            self.model.nesting,
            self.model.estimator.search.information,
            self.response,
            self._coef,
            self.unscaled_vcov,
            self.factor,
            self.dispersion,
            not self.sigma,
        )

    def _criterion(self, with_slopes: bool = False) -> Callable[..., Profiled]:
        """A `Criterion`, or `Slopes`."""
        estimator, prepared = self.model.estimator, self.model.prepare(self.response)
        method = estimator.evaluate_with_slopes if with_slopes else estimator.evaluate

        @in_float64
        def evaluate(*point: Floats) -> Profiled:
            deviance, gradient, at = method(prepared, *point)
            gamma = np.broadcast_to(coordinates(estimator.readout, prepared, at), (len(self._coef), len(deviance)))
            return Profiled(prepared.loglik(deviance), gradient, prepared.sigma(at), gamma, estimator.readout.vcov(at))

        return evaluate

    def _strata(self) -> Strata | None:
        if not isinstance(route := self.model.estimator.route, StrataRoute):
            return None
        prepared = self.model.prepare(self.response)
        return Strata(
            prepared.unit[0] ** 2 * prepared.statistics.matrix[: len(route.df), 0], route.df, route.replication
        )

    @cached_property
    def curvature(self) -> Curvature:
        estimator, prepared = self.model.estimator, self.model.prepare(self.response)
        return measure_curvature(
            estimator.search, estimator.readout, prepared, self.factor[..., None], estimator.readout.vcov
        )

    def uncertainty(self, df: str | None = None, cluster: Cluster = None) -> Uncertainty:
        """What the tests rest on. Every method that tests takes these two arguments and passes them here.

        `df` is "satterthwaite", the default, "kenward_roger" or "asymptotic". `cluster`, a grouping factor or one
        label for each row, gives cluster-robust (CR2) standard errors with their own Satterthwaite df.
        """
        check_choice("df", "satterthwaite" if df is None else df, ["satterthwaite", "kenward_roger", "asymptotic"])
        if cluster is not None:
            from jaxmix.mixed.linear.inference.robust import ClusterRobust

            if df not in (None, "satterthwaite"):
                raise ModelError(f"Cluster-robust tests have their own degrees of freedom. Leave out df={df!r}.")
            effects = self.equations.matrix if self.design.groupings else sparse.csr_array((self.nobs, 0))
            return ClusterRobust(self._record, effects, cluster)
        if df == "asymptotic":
            return Uncertainty(self._coef, self.dispersion**2 * self.unscaled_vcov, self.design.to_coef)
        if df == "kenward_roger":
            return self._kenward_roger
        return Satterthwaite(self._coef, self.unscaled_vcov, self.dispersion, self.design.to_coef, self.curvature)

    @cached_property
    def _kenward_roger(self) -> Uncertainty:
        if not self.reml:
            raise ModelError("Kenward and Roger's method needs REML estimates. Fit the model with reml=True.")
        return self._adjusted()

    def _adjusted(self) -> Uncertainty:
        from jaxmix.mixed.linear.inference.kenward_roger import KenwardRoger

        estimator, prepared = self.model.estimator, self.model.prepare(self.response)
        blank = estimator.readout.blank(prepared.unit)
        in_factor = partial(estimator.search.criterion.gradient_in_factor, prepared.statistics, aux=blank)
        return KenwardRoger(self._record, self._criterion(), in_factor)

    @cached_property
    def estimands(self) -> Estimands:
        return linear_estimands(
            self.design, self._coef[None], self.factor[None], np.array([self.dispersion]), not self.sigma
        )

    def _refit(self, responses: Floats) -> "Refits":
        from jaxmix.inference.bootstrap import Refits

        batch = self.model.fit_many(responses)
        found = batch.estimates
        return Refits(
            linear_estimands(
                self.design, batch.coef, found.factor.transpose(2, 0, 1), found.sigma, found.sigma_at_zero
            ),
            batch.converged,
        )

    def _profile_intervals(self, targets: Targets, level: float) -> pd.DataFrame:
        from jaxmix.inference.profile import profile_intervals

        # The restricted likelihood has no coefficients.
        fit = self.model.by_ml.fit(self.response) if self.reml else self
        notes = ["The model was refitted by ML for the profiles, and these are its ML estimates."] * self.reml
        return profile_intervals(fit.estimands, targets, fit._region(), level, notes)

    def _region(self) -> Any:
        from jaxmix.mixed.linear.inference.profile import LinearRegion, slopes_repay

        df = float(self.model.prepare(self.response).df_of_sigma[0])
        slopes = self._criterion(with_slopes=True) if slopes_repay(self.model.estimator) else None
        return LinearRegion(self._record, self.loglik, self._criterion(), df, slopes)

    def _wald_intervals(self, parameters: Parameters, level: float) -> pd.DataFrame:
        from jaxmix.mixed.linear.inference.components import wald_intervals

        targets, tests = self.estimands.choose(parameters), self.table(level=level)
        return wald_intervals(self._record, self.curvature, self.estimands, targets, tests, level)

    def confint(
        self,
        method: str = "profile",
        parameters: Parameters = None,
        *,
        level: float = 0.95,
        n: int = 2000,
        seed: Seed = 0,
    ) -> pd.DataFrame:
        """As `MixedFit.confint`, by default from the profile. `parameters` may also name "icc"."""
        return super().confint(method, parameters, level=level, n=n, seed=seed)

    def variance_components(self) -> pd.DataFrame:
        """The variances and covariances with their standard errors and, in a balanced design, the ANOVA estimates."""
        from jaxmix.mixed.linear.inference.components import variance_components

        return variance_components(self._record, self.curvature, self._strata())

    @cached_property
    def pev(self) -> dict[str, pd.DataFrame]:
        """The prediction error variances of `ranef`. Unlike `ranef_sd`, they count the coefficients' errors."""
        equations = Equations(self.model.nesting, self.factor, self.residual, self._record.whitened_x)
        return self._by_group(lambda combinations: self.dispersion**2 * equations.variances(combinations), equations)

    def heritability(self, *, level: float = 0.95) -> pd.DataFrame:
        """Each `known` group's share of the variance that the fixed effects leave, with its profile interval.

        A REML fit profiles its restricted likelihood. `confint` has other intervals, under the name `h2[group]`.
        """
        from jaxmix.inference.profile import profile_intervals

        if not self.model.known:
            raise ModelError("Heritability needs known= relationships. For independent groups, see fit.icc.")
        check_level(level)
        targets = {name: f"h2[{name}]" for name in self.model.known}
        return NotedTable.of(profile_intervals(self.estimands, targets, self._region(), level))
