"""The estimates of a fitted generalized mixed model: every part's, with their errors, and the conditional modes."""

from abc import abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError, check_choice
from jaxmix.inference.estimands import Estimands, Parameters, Targets
from jaxmix.inference.small_sample import is_small_sample
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.inference.wald import wald_table
from jaxmix.mixed.base.fit import Cluster, MixedFit
from jaxmix.mixed.base.report import singular_notes
from jaxmix.mixed.covariance.residual import Independent
from jaxmix.mixed.design.joint import zero_groupings
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.design.nesting import Nesting
from jaxmix.mixed.design.parameters import user_covariances
from jaxmix.mixed.generalized.divergence import divergent
from jaxmix.mixed.generalized.integration.report import Integration
from jaxmix.mixed.generalized.marginal_modes import marginal_modes
from jaxmix.mixed.generalized.readout import Estimates, State
from jaxmix.mixed.generalized.rows import curvatures_by_predictor
from jaxmix.mixed.generalized.uncertainty import asymptotic, robust, small_sample
from jaxmix.mixed.generalized.values import (
    Values,
    flat_names,
    has_theta,
    labels,
    named_parameters,
    reported,
    write_params,
)
from jaxmix.mixed.solvers.equations import Equations
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.tiles import take_lanes

if TYPE_CHECKING:
    from jaxmix.inference.bootstrap import Refits


class GLMMEstimates(MixedFit):
    """`values` holds all the estimates as arrays, and `local` the same in the coordinates of the search.

    `boundaries` names those of "zero", "dispersion" and "shape" that ran to a limit. A part that the model lacks has
    None for its estimates and errors. An estimate at a limit has an error of NaN, or a vast one if it only nears it.
    """

    _default_df = "satterthwaite"

    def __init__(self, model: Any, response: Floats, estimates: Estimates, state: State) -> None:
        estimator, self.family, self.local = model.estimator, model.family, take_lanes(state.local, 0)
        self.integration = Integration.of(model.ladder, estimates, state)
        self.nagq, self.integration_error = self.integration.nagq, self.integration.error
        self._is_exact = self.integration.method.is_exact
        self.values = Values._make(own[0] for own in estimator.values(self.local.basis, self.local.x[None]))
        self.boundaries = frozenset(estimator.boundaries(estimates, 0))
        self._tiled_predictor, self._at_modes = state.best.aux.predictor, estimator.restore(state)
        self.predictor = self._at_modes[0, 0]
        zero_is_known = zero_groupings(model.design) and estimates.singular[0] and "zero" not in self.boundaries
        zero_notes = (
            singular_notes(model.parts["zero"], self.values.zero_factor, self._is_exact) if zero_is_known else []
        )
        super().__init__(
            model,
            response,
            estimates.coef[:, 0],
            estimator.to_coef @ self.local.vcov[estimator.coef_span, estimator.coef_span] @ estimator.to_coef.T,
            self.values.factor,
            dispersion=1.0,
            loglik=estimates.loglik[0],
            converged=estimates.converged[0],
            singular=estimates.singular[0],
            notes=[note.replace("Singular fit:", "Singular fit: in the zero part,") for note in zero_notes],
        )
        self.__dict__["notes"] += tuple(self._own_notes())

    @abstractmethod
    def _own_notes(self) -> list[str]: ...

    def uncertainty(self, df: str | None = None, cluster: Cluster = None) -> Uncertainty:
        """What the tests rest on. Every method that tests takes these two arguments and passes them here.

        `df` is "satterthwaite", the default, which allows for few clusters, or "asymptotic". `cluster`, a grouping
        factor or one label for each row, gives cluster-robust standard errors.
        """
        if cluster is not None:
            return robust(self, self._tiled_predictor, cluster, df)
        return self._small_sample if is_small_sample(df) else asymptotic(self)

    @cached_property
    @in_float64
    def _small_sample(self) -> Uncertainty:
        return small_sample(self, self._tiled_predictor)

    def values_at(self, x: Floats) -> Values:
        """At points of shape (points, n) in the coordinates of `local`."""
        return self.model.estimator.values(self.local.basis, x)

    @property
    def params(self) -> dict[str, Any]:
        return write_params(self.family, self.design, self.values)

    @property
    def theta(self) -> float:
        """The negative binomial's shape: a count of mean μ has the variance μ + μ²/θ. Infinite for other families."""
        if has_theta(self.family, self.design):
            return float(np.exp(self.values.dispersion[0]))
        if self.family.dispersion and self.family.dispersion.name == "theta":
            raise ModelError(
                "With a dispersion formula, theta differs between rows. See dispersion_coef, its logarithm."
            )
        return np.inf

    @cached_property
    def _estimates(self) -> dict[str, pd.Series]:
        return self._labelled(reported(self.family, self.values), "estimate")

    @property
    def _free(self) -> tuple[Floats, Floats]:
        """The search's parameters after the covariances, and their covariance, as a single point."""
        own = slice(self.model.joint.covariance_parameters, None)
        return self.local.x[None, own], self.local.vcov[None, own, own]

    @cached_property
    def _errors(self) -> dict[str, pd.Series]:
        errors = self.model.estimator.conversion.errors(*self._free)
        return self._labelled({part: values[0] for part, values in errors.items()}, "se")

    def _labelled(self, by_part: dict[str, Floats], name: str) -> dict[str, pd.Series]:
        return {
            part: pd.Series(values, list(labels(self.family, self.design, part)), name=name)
            for part, values in by_part.items()
        }

    def part_table(
        self, part: str, level: float = 0.95, *, df: str | None = None, cluster: Cluster = None
    ) -> pd.DataFrame:
        """Wald's tests and intervals for "zero", "dispersion", "cutpoints" or "shape".

        `uncertainty` explains `df` and `cluster`. Only a part whose level varies between groups allows for few of them.
        """
        check_choice("part", part, self._estimates)
        estimates, errors = self._estimates[part], self._errors[part].to_numpy()
        varies = {"zero": zero_groupings(self.design), "cutpoints": self.family.categories}.get(part)
        if cluster is None and not (is_small_sample(df) and varies):
            return wald_table(estimates.index, estimates.to_numpy(), errors, None, level)
        slopes = self.model.estimator.conversion.slopes(*self._free)[part][0].T
        gradients = np.pad(np.nan_to_num(slopes), [(0, 0), (len(self.local.x) - slopes.shape[1], 0)])
        tests = self.uncertainty(df, cluster).of_parameters(self.local.x)
        se = np.where(np.isnan(errors), np.nan, tests.se(gradients))
        return wald_table(estimates.index, estimates.to_numpy(), se, tests.df(gradients), level)

    @property
    def zero_coef(self) -> pd.Series | None:
        """The coefficients of the logit of the probability of an extra zero."""
        return self._estimates.get("zero")

    @property
    def zero_se(self) -> pd.Series | None:
        return self._errors.get("zero")

    @property
    def dispersion_coef(self) -> pd.Series | None:
        """The coefficients of the logarithm of the family's dispersion, φ or θ."""
        return self._estimates.get("dispersion")

    @property
    def dispersion_se(self) -> pd.Series | None:
        return self._errors.get("dispersion")

    @property
    def cutpoints(self) -> pd.Series | None:
        """On the scale of the link."""
        return self._estimates.get("cutpoints")

    @property
    def cutpoints_se(self) -> pd.Series | None:
        return self._errors.get("cutpoints")

    @property
    def shape(self) -> pd.Series | None:
        """Tweedie's `power` or Student's `df`."""
        return self._estimates.get("shape")

    @property
    def shape_se(self) -> pd.Series | None:
        return self._errors.get("shape")

    @cached_property
    def zero_varcorr(self) -> dict[str, pd.DataFrame]:
        """The counterpart of `varcorr` for the random terms of `zero`."""
        groupings = zero_groupings(self.design)
        covariances = user_covariances(self.design.parts["zero"], self.values.zero_factor) if groupings else []
        return {
            grouping.name: pd.DataFrame(cov, list(grouping.effects), list(grouping.effects))
            for grouping, cov in zip(groupings, covariances, strict=True)
        }

    @cached_property
    def zero_ranef(self) -> dict[str, pd.DataFrame]:
        """The counterpart of `ranef` for the random terms of `zero`."""
        if not zero_groupings(self.design):
            return {}
        return self._by_group(
            lambda combinations: combinations @ self.zero_modes, self.zero_equations, self.design.parts["zero"]
        )

    @cached_property
    def others(self) -> dict[str, Floats]:
        """The family's predictors besides η for the fitted rows, with the zero part's random effects."""
        others = self.model.others(self.values)
        if zero_groupings(self.design):
            others["zero"] = (
                others["zero"] + _loadings(self.zero_equations, self.design.parts["zero"]) @ self.zero_modes
            )
        return {name: own if name == "shape" else np.broadcast_to(own, self.nobs) for name, own in others.items()}

    @property
    def predictors(self) -> dict[str, Floats]:
        return {"mean": self.linear_predictor, **self.others}

    @cached_property
    def _derivatives(self) -> list[tuple[Floats, Floats, Floats]]:
        """The predictor, score and curvature of each row: in η, and in any sum of the zero part's random effects."""
        return list(zip(self._at_modes[:, 0], *self.row_derivatives("mean", 0.0), strict=True))

    @in_float64
    def row_derivatives(self, moved: str, step: Any) -> list[Floats]:
        """The scores and curvatures of `_derivatives`, where one of the family's predictors has taken a step."""
        outcome, others, predictor = self.model.outcome, self.model.others(self.values), self._at_modes.copy()
        if moved == "mean":
            predictor[0] += step
        else:
            others[moved] = others[moved] + step
        rows = outcome.to_y(self.response), outcome.trials, outcome.prior
        return [np.asarray(own)[:, 0] for own in curvatures_by_predictor(outcome.density, *rows, others, predictor)]

    @cached_property
    def working(self) -> tuple[Floats, Floats]:
        """Each row's score and curvature W in η at the conditional modes."""
        _, score, curvature = self._derivatives[0]
        return score, _without_negative(self.design, curvature)

    @cached_property
    def equations(self) -> Equations:
        return Equations(self.model.nesting, self.factor, Independent.of(self.working[1]))

    @cached_property
    def modes(self) -> Floats:
        score, curvature = self.working
        loadings, levels = _loadings(self.equations, self.design).T, self.integration.method.scheme.levels
        if not levels or len(self.design.groupings) < 2 or zero_groupings(self.design):
            return self.equations.solve(loadings @ (curvature * (self.predictor - self.fixed_part) + score))
        estimator, own = self.model.estimator, self.equations.positions[levels[0]]
        criterion, statistics, aux = estimator.near_fit(self.response, self._tiled_predictor, self.integration.place)
        found = marginal_modes(criterion, statistics, self.local.basis, self.local.x, aux)
        random, score, mean_score = (estimator.tiling.restore(rows)[0] for rows in found)
        # Each effect equals its pull by the scores. Solving for it once more keeps the digits that those lose.
        effects = loadings @ mean_score
        effects[own] = (loadings @ score)[own]
        return self.equations.solve(loadings @ (curvature * random) + effects)

    @cached_property
    def zero_weights(self) -> Floats:
        """Each row's curvature in the zero part's random effects."""
        return _without_negative(self.design.parts["zero"], self._derivatives[1][2])

    @cached_property
    def zero_equations(self) -> Equations:
        return Equations(Nesting(self.design.parts["zero"]), self.values.zero_factor, Independent.of(self.zero_weights))

    @cached_property
    def zero_modes(self) -> Floats:
        (effects, score, _), part = self._derivatives[1], self.design.parts["zero"]
        pull = self.zero_weights * effects + score
        return self.zero_equations.solve(_loadings(self.zero_equations, part).T @ pull)

    @cached_property
    def estimands(self) -> Estimands:
        return self.estimands_at(self.local.x[None])

    def estimands_at(self, x: Floats) -> Estimands:
        """The named parameters at points of shape (points, n) in the coordinates of `local`."""
        values = self.values_at(x)
        return Estimands(self._names, values.coef, named_parameters(self.family, self.design, values))

    def _refit(self, responses: Floats) -> "Refits":
        from jaxmix.inference.bootstrap import Refits

        batch = self.model.fit_many(responses)
        separated = divergent(
            self.family, self.design, self.estimands, self.model.outcome.to_y(responses)[~batch.converged]
        )
        return Refits(Estimands(self._names, batch.coef, batch.parameters), batch.converged, list(separated))

    def _wald_intervals(self, parameters: Parameters, level: float) -> pd.DataFrame:
        from jaxmix.inference.intervals import coefficient_intervals

        tables = [self.table(level=level).set_axis(self.estimands.coefficients)]
        for part in [] if parameters is None else [part for part in self._estimates if part != "shape"]:
            names = flat_names(self.family, self.design, {part: self._estimates[part].to_numpy()})
            tables.append(self.part_table(part, level).set_axis(list(names)))
        targets = self.estimands.choose(self.estimands.coefficients if parameters is None else parameters)
        return coefficient_intervals(self.estimands, targets, pd.concat(tables))

    @in_float64
    def _profile_intervals(self, targets: Targets, level: float) -> pd.DataFrame:
        from jaxmix.mixed.generalized.profile import generalized_intervals

        estimator, local = self.model.estimator, self.local
        deviance = estimator.objective(self.response, self._tiled_predictor, local.basis, self.integration.place)
        return generalized_intervals(estimator.conversion.layout, local, deviance, self.estimands_at, targets, level)


def _loadings(equations: Equations, design: MixedDesign) -> Any:
    return equations.rows([own.codes for own in design.groupings], [own.values for own in design.groupings])


def _without_negative(design: MixedDesign, curvature: Floats) -> Floats:
    """Weights for least squares. Rows of negative curvature get none, and take it from the others of their group."""
    positive = np.maximum(curvature, 0.0)
    if not design.groupings or curvature.min() >= 0:
        return positive
    codes = max(design.groupings, key=lambda grouping: grouping.count).codes
    left = np.maximum(np.bincount(codes, curvature), 0.0) / np.maximum(np.bincount(codes, positive), 1e-300)
    return positive * left[codes]
