"""The result of fitting a linear model by generalized least squares."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
import pandas as pd

from jaxmix.data.columns import group_labels
from jaxmix.errors import ModelError
from jaxmix.inference.estimands import Estimands, Parameters
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.mixed.base.fit import MixedFit
from jaxmix.mixed.covariance.residual import Residual
from jaxmix.mixed.linear.curvature import Curvature
from jaxmix.mixed.linear.fit import LMMFit
from jaxmix.mixed.linear.gls import inference, report
from jaxmix.mixed.linear.gls.estimator import Estimates
from jaxmix.mixed.linear.gls.model import GLS
from jaxmix.mixed.linear.gls.parameters import Stated
from jaxmix.mixed.linear.gls.reduction import Reduced
from jaxmix.mixed.linear.gls.stating import named_residuals, residual_names, write_residuals
from jaxmix.mixed.linear.inference.estimates import LinearEstimates
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.datasets import Datasets

if TYPE_CHECKING:
    from jaxmix.inference.bootstrap import Refits
    from jaxmix.mixed.base.influence import Units
    from jaxmix.mixed.linear.inference.conditional_aic import ConditionalAIC

_STEP = 1e-4


@dataclass(frozen=True)
class _Record(LinearEstimates):
    residual: Residual
    subjects: dict[str, Ints]

    def whiten(self, columns: Floats) -> Floats:
        return self.residual.whiten(columns)

    @property
    def whitened_x(self) -> Floats:
        return self.whiten(self.design.residual.unwhiten(self.design.basis.q))

    @property
    def units(self) -> dict[str, Ints]:
        return super().units | self.subjects


class GLSFit(LMMFit):
    """The variances are absolute, so `dispersion` is one. `sigma` is the root of the mean residual variance."""

    def __init__(self, model: Any, response: Floats, found: Estimates) -> None:
        self._found, self.unscaled_vcov, to_coef = found, found.vcov[0], model.design.to_coef
        self._stated = Stated(*(part[0] for part in found.stated))
        self.sigma = float(model.residuals.typical_sd(self._stated))
        kind, on_edge = model.residual_term and model.residual_term.kind, found.on_edge[0]
        self._on_edge = np.array(residual_names(model.residuals), str)[
            np.delete(on_edge, model.gls.estimator.parameters.random)
        ].tolist()
        MixedFit.__init__(
            self,
            model,
            response,
            to_coef @ found.gamma[0],
            to_coef @ found.vcov[0] @ to_coef.T,
            self._stated.factor,
            dispersion=1.0,
            loglik=found.loglik[0],
            converged=not found.failure[0],
            singular=found.singular[0],
            notes=[*report.scale_notes(model.residuals, kind), *report.edge_notes(self._on_edge)],
        )

    not_converged = report.NOT_CONVERGED

    @property
    def _gls(self) -> GLS:
        return self.model.gls

    @property
    def _reduced(self) -> Reduced:
        return self._gls.reduce(Datasets(self.response[None]))

    @property
    def _residual_params(self) -> dict[str, Any]:
        return write_residuals(self.model.residuals, self._stated)

    @cached_property
    def residual_cov(self) -> pd.DataFrame | dict[Any, pd.DataFrame] | None:
        """The covariance of a subject's residuals by visit, at weights of one, or a dict of them by arm.

        With `log_sd`, it is their correlation.
        """
        if not self.model.residuals.is_correlated:
            return None
        frames, arms = report.covariance_frames(self.model.residuals, self._stated), self.model.residuals.visits.arms
        return frames[0] if arms is None else dict(zip(arms.tolist(), frames, strict=True))

    @cached_property
    def log_sd_coef(self) -> pd.Series | None:
        """The coefficients of the regression for the log of the residual sd."""
        return pd.Series(self._residual_params["log_sd"], name="log_sd") if self.design.log_sd else None

    @cached_property
    def residual(self) -> Residual:
        return self.model.residuals.at(self._stated)

    @property
    def _noise(self) -> float:
        return float(self.model.residuals.mean_variance(self._stated))

    @property
    def _record(self) -> LinearEstimates:
        residuals, term = self.model.residuals, self.model.residual_term
        subjects = {":".join(term.subject): residuals.visits.subject} if term else {}
        estimates = self.response, self._coef, self.unscaled_vcov, self.factor
        return _Record(self.model.nesting, cast(Any, None), *estimates, 1.0, False, self.residual, subjects)

    @cached_property
    def curvature(self) -> Curvature:
        return inference.curvature(self._found, self._found.errors[0])

    def _adjusted(self) -> Uncertainty:
        if not self._found.phi.size:
            return self.uncertainty("asymptotic")
        with self._gls.blas():
            return inference.LinearKenwardRoger(
                self._gls, self._reduced, self._found, self.model.residuals.is_correlated
            )

    @cached_property
    def estimands(self) -> Estimands:
        return inference.estimands(self._gls, self._coef[None], self._found.stated)

    def _refit(self, responses: Floats) -> "Refits":
        from jaxmix.inference.bootstrap import Refits

        batch = self.model.fit_many(responses)
        return Refits(inference.estimands(self._gls, batch.coef, batch.estimates.stated), batch.converged)

    def _region(self) -> Any:
        return inference.Region(self._gls, self._reduced, self._found)

    def _moved(self) -> tuple[Floats, Stated, float]:
        """The coefficients and the others a step ahead of and behind the estimates along each independent error."""
        errors, found = self._found.errors[0], self._found
        step = _STEP / max(1.0, abs(errors).max(initial=0.0))
        steps = step * np.kron([[1], [-1]], np.eye(len(errors) + len(self._coef)))
        coef = self._coef + steps[:, len(errors) :] @ (self.design.to_coef @ np.linalg.cholesky(self.unscaled_vcov)).T
        phi = found.phi + steps[:, : len(errors)] @ errors.T
        return coef, self._gls.estimator.parameters.stated(phi, found.unit[0]), step

    def _wald_intervals(self, parameters: Parameters, level: float) -> pd.DataFrame:
        from jaxmix.inference.intervals import delta_intervals
        from jaxmix.mixed.linear.inference.components import arbitrary_names

        (coef, stated, step), targets = self._moved(), self.estimands.choose(parameters)
        moved, blank = inference.estimands(self._gls, coef, stated), [*arbitrary_names(self.design), *self._on_edge]
        return delta_intervals(self.estimands, targets, self.table(level=level), moved, step, level, blank)

    def variance_components(self) -> pd.DataFrame:
        """The variances and covariances of the random effects, and the residuals' parameters, with standard errors."""
        from jaxmix.inference.intervals import delta_error
        from jaxmix.mixed.linear.inference.components import component_table

        (_, moved, step), rows = self._moved(), {}
        at, around = (named_residuals(self.model.residuals, own) for own in (self._stated, moved))
        for name, value in at.items():
            power = 1 + name.startswith("sigma")
            se = 0.0 if name in self._on_edge else delta_error(around[name] ** power, step)
            rows[name.replace("sigma", "Residual", power - 1)] = value**power, se
        return component_table(self.design, self.factor, moved.factor, step, rows)

    def rlrt(self, *_: Any, **__: Any) -> NoReturn:
        """Its null distribution holds for independent residuals of one variance."""
        if not self.design.groupings:
            raise ModelError("rlrt tests the variance of a random term, and the model has none.")
        raise ModelError(
            "rlrt does not allow for residual= or log_sd=. Fit the model without the term, and use jaxmix.lrt."
        )

    def caic(self) -> "ConditionalAIC":
        """That of a model with no random term, which is the AIC at this fit's σ."""
        from jaxmix.mixed.linear.inference.conditional_aic import ConditionalAIC

        return ConditionalAIC(*inference.unconditional_parts(self._gls, self._found)[:, 0].tolist())

    def _units(self, group: str | None) -> "Units":
        from jaxmix.mixed.base.influence import Units

        term, frame, cost = self.model.residual_term, self.model.rows.frame, self._gls.estimator.layout.values / 8
        if term and group in (None, ":".join(term.subject)):
            codes = self.model.residuals.visits.subject
            labels = group_labels(frame, term.subject, codes)
            labels = labels if labels.is_unique else group_labels(frame, [term.arm, *term.subject], codes)
            return Units(codes, labels, cost)
        if group is None and not self.design.groupings:
            return Units(np.arange(self.nobs), frame.index.to_flat_index().rename("row"), cost)
        return super()._units(group)._replace(cost=cost)

    def _predict_conditional(self, *request: Any) -> pd.Series | pd.DataFrame:
        from jaxmix.mixed.linear.gls.conditional import predict_conditional

        if self.design.groupings or not self.model.residual_term:
            return super()._predict_conditional(*request)
        return predict_conditional(self._gls, self._found, self._record, *request)

    def _prediction_error(self, *rows: Any) -> tuple[Floats, Floats]:
        from jaxmix.mixed.linear.gls.prediction import prediction_error

        return prediction_error(self._gls, self._found, *rows)

    def _variance_tables(self) -> dict[str, pd.DataFrame]:
        random = {"Random effects": self._random_table()} if self.design.groupings else {}
        return random | report.residual_tables(self.model.residuals, self._stated)
