"""The mediation model: column names and a frame in, labelled fits out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxmix.arguments import whole_number
from jaxmix.data.frames import Data, as_frame, without_missing
from jaxmix.data.params import Params
from jaxmix.errors import ConvergenceWarning, DataError, DataWarning, ModelError, suggestion, warn
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square
from jaxmix.mediation.batch import joint_names, omnibus_of
from jaxmix.mediation.batched import Batched
from jaxmix.mediation.bayes.priors import Priors, assign
from jaxmix.mediation.design import checks, nesting, reading
from jaxmix.mediation.design.estimands import Estimands, MultilevelEstimands
from jaxmix.mediation.design.groups import Layout
from jaxmix.mediation.design.params import read_params
from jaxmix.mediation.design.roles import Names, Roles, as_names, read_covariates, read_family, read_moderation
from jaxmix.mediation.design.samples import Units, summarize_rows
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.design.simulation import Noise, simulate
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.records import Estimate, Status
from jaxmix.mediation.fit import MediationFit
from jaxmix.mediation.methods import kernels
from jaxmix.mediation.methods.averages import with_error_of_centring
from jaxmix.mediation.methods.dispatch import infer
from jaxmix.mediation.methods.options import Method
from jaxmix.mediation.methods.problem import Problem, fit_equations, pose
from jaxmix.mediation.results import predictive, report
from jaxmix.mediation.results.tables import formulas
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed
from jaxmix.numerics.streams import stream_key
from jaxmix.results.model import Covariates, Model
from jaxmix.results.response import Pairing, ResponseForm


class Mediation(Batched):
    """The effect of an exposure `x` on an outcome `y`, through the mediators `m` and past them.

    The columns of the mediators and the outcome may be absent, to plan a study. docs/mediation.md describes every
    option.
    """

    _responses: Floats | None
    _notes: list[str]

    def __init__(
        self,
        data: Data,
        x: str,
        m: Names = None,
        y: str | None = None,
        covariates: Names | Mapping[str, Names] = (),
        method: str | None = None,
        seed: Seed = 0,
        *,
        serial: bool = False,
        moderator: Names | Mapping[str, Names] = None,
        moderates: Names = None,
        interaction: bool = False,
        family: str = "gaussian",
        mediator_family: str = "gaussian",
        x_values: Any = None,
        w_values: Any = None,
        categorical: Names = (),
        centre: bool = False,
        missing: str = "drop",
        se: str = "model",
        cluster: str | None = None,
        group: str | None = None,
        separate: bool = True,
        group_level: Names = (),
        priors: Priors = None,
        interval: str = "percentile",
        draws: int | None = None,
        chains: int | None = None,
        warmup: int | None = None,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name not in ("self", "data")}
        if not isinstance(y, str):
            raise ModelError(
                f"y must be the name of one column, not {'None' if y is None else f'a {type(y).__name__}'}."
            )
        mediators = as_names(m, "m")
        self.roles = roles = Roles(
            x=x,
            m=mediators,
            y=y,
            adjusted_for=read_covariates(covariates, mediators, y),
            serial=serial,
            moderation=read_moderation(moderator, moderates, bool(mediators)),
            interaction=interaction,
            family=read_family(family, "family"),
            mediator_family=read_family(mediator_family, "mediator_family"),
            group=group,
            separate=separate,
            group_level=as_names(group_level, "group_level"),
            cluster=cluster,
            missing=str(missing).lower(),
            se=str(se).lower(),
        )
        frame = as_frame(data)
        self.rows, self._row_notes = reading.read_rows(roles, frame)
        self._columns, frame = tuple(frame.columns), self.rows.frame
        has_responses = all(name in self._columns for name in roles.responses)
        self._responses, self._notes = reading.read_responses(roles, frame) if has_responses else (None, [])
        self.design = Design(
            roles, frame, reading.read_categorical(roles, frame, categorical), self._responses, x_values
        )
        checks.check_size(self.design, self.nobs, self._row_notes)
        system = self.design.system
        self.estimands = (MultilevelEstimands if system.random else Estimands)(self.design, x_values, w_values)
        if centre and not system.products:
            raise ModelError(
                "centre=True centres the variables of products, but this model has no moderator or interaction."
            )
        self.priors, self.centre = priors, bool(centre)
        self.method = Method.of(system, method, interval, draws, chains, warmup, seed, assign(self.design, priors))
        if note := self.estimands.unsuited(self.design.values[x]):
            self._notes.append(note)
            warn(note, DataWarning)

    @property
    def estimand_notes(self) -> tuple[str, ...]:
        return (self.estimands.note,)

    @property
    def joint_tests(self) -> tuple[str, ...]:
        return joint_names(omnibus_of(self.estimands))

    def fit(self, y: ArrayLike | None = None) -> MediationFit:
        """Fit the data's mediators and outcome, or new ones of shape (rows, mediators + 1)."""
        responses = self._own_responses() if y is None else self._new_responses(y)
        problem, units, fitted = self._estimate(responses)
        inference = infer(self.method, problem, units, fitted, self.method.seed)
        inference = with_error_of_centring(problem, fitted, inference, self.method.seed)
        report.check_finite(self, inference)
        concerns = report.concerns(self, fitted, inference)
        for concern in concerns:
            warn(concern, ConvergenceWarning)
        notes = [*self._row_notes, *(self._notes if y is None else []), *concerns]
        return MediationFit(self, responses, problem, fitted, inference, notes)

    def prior_predictive(self, n: int = 500, seed: Seed = 0) -> predictive.PredictiveCheck:
        """Set the data beside `n` datasets drawn from the priors. The default priors take their units from the data."""
        problem, _, fitted = self._estimate(self._own_responses())
        draws = predictive.prior_draws(self.method, problem, fitted, n, seed)
        return predictive.check(problem, self._own_responses(), draws, seed, "prior")

    def simulate(
        self, params: Params, n: int = 1, seed: Seed = 0, *, start: int = 0, covariates: Covariates | None = None
    ) -> Floats:
        """Draw datasets of shape (n, rows, mediators + 1): the mediators in their order, and then the outcome."""
        whole_number("The number of datasets", n, 1)
        given, noise = self._encoded(self._variation(n, covariates)[0]), Noise(stream_key(seed), start, n)
        if self.design.pairs is not None:
            self._check_exposures(given, None)
        own = {} if self._responses is None else dict(zip(self.roles.responses, self._responses.T, strict=True))
        with np.errstate(invalid="ignore"):
            drawn = simulate(
                self.design, read_params(self.design, params), {**self.design.values, **own, **given}, noise
            )
        complete = without_missing(None, *given.values())
        return drawn if complete is None else np.where(complete[..., None], drawn, np.nan)

    def true_values(self, params: Params) -> dict[str, float]:
        """The effects that `params` imply, averaged over this design's covariates."""
        system, variables = self.design.system, self.design.matrix(self.design.values)
        variables = np.where(np.isnan(variables), np.nanmean(variables, axis=1, keepdims=True), variables)
        plain = Scaling(np.zeros(system.variables), np.ones(system.variables))
        problem = Problem.of(self.estimands, plain, summarize_rows(system.plain, system.expand(variables)))
        values = problem.effects_at(read_params(self.design, params).parameters)
        return dict(zip(self.estimands.names, values.tolist(), strict=True))

    def loglik(self, params: Params) -> float:
        """The joint log-likelihood of the mediators and the outcome. Incomplete predictors keep their fitted model."""
        problem, _ = self._pose(self._own_responses())
        system = problem.system
        parameters = problem.scaling.to_standard(system, read_params(self.design, params).parameters)
        if system.auxiliary and not system.latent:
            parameters = parameters._replace(auxiliary=fit_equations(problem).parameters.auxiliary)
        return float(problem.in_units(float(kernels.log_likelihood(system, parameters, problem.sample))))

    @property
    def response_form(self) -> ResponseForm:
        return ResponseForm(columns=tuple(self.roles.responses))

    def check_same_measure(self, other: Model) -> None:
        super().check_same_measure(other)
        if isinstance(other, Mediation):
            nesting.check_same_measure(self.design, other.design)

    def check_contains(self, smaller: Model, pairing: Pairing) -> None:
        if not isinstance(smaller, Mediation):
            raise ModelError("The models are of different kinds, so they are not nested. Use jaxmix.compare.")
        if self.roles.cluster or smaller.roles.cluster:
            raise ModelError(
                "A likelihood ratio takes the rows as independent, but cluster= says they are not. Use anova()."
            )
        nesting.check_contains(self.design, smaller.design, pairing)

    def null_distribution(self, smaller: "Mediation", pairing: Pairing, df: int, seed: Seed) -> NullDistribution | None:
        return None if self.roles.group and not smaller.roles.group else chi_square(df)

    def __repr__(self) -> str:
        return f"Mediation({'; '.join(formulas(self.design))}; {self.nobs} rows; method='{self.method.name}')"

    def _pose(self, responses: Floats) -> tuple[Problem, Units]:
        values = {**self.design.values, **dict(zip(self.roles.responses, responses.T, strict=True))}
        if reason := checks.wrong_level(self.design, values):
            raise DataError(reason)
        problem, units = pose(self.estimands, self.design.matrix(values), self.design.groups)
        checks.check_scales(self.design, problem.scaling)
        return problem, units

    def _estimate(self, responses: Floats) -> tuple[Problem, Units, Estimate]:
        """A multilevel posterior needs no maximum of the likelihood."""
        problem, units = self._pose(responses)
        fitted = fit_equations(problem)
        is_multilevel = self.design.layout in (Layout.SLOPES, Layout.LATENT) and self.method.name == "bayes"
        if fitted.status > (Status.NOT_CONVERGED if is_multilevel else Status.CONVERGED):
            fitted_to = dict(zip(self.roles.responses, responses.T, strict=True))
            checks.explain_failure(self.design, problem.sample, units, self.rows.frame.assign(**fitted_to))
        return problem.completed(fitted), units, fitted

    def _own_responses(self) -> Floats:
        if self._responses is None:
            absent = next(name for name in self.roles.responses if name not in self._columns)
            raise DataError(f"The data have no column '{absent}'. {suggestion(absent, self._columns)}")
        return self._responses

    def _new_responses(self, y: ArrayLike) -> Floats:
        responses = self._aligned(y, "y", leading=0).copy()
        for name, family, values in zip(self.roles.responses, self.design.system.families, responses.T, strict=True):
            known = values[~np.isnan(values)] if name in self.roles.may_be_missing else values
            if not np.isfinite(known).all() or (family != "gaussian" and reading.impossible(family, known).any()):
                kind = "finite" if family == "gaussian" else "0 or 1" if family in ("logit", "probit") else "counts"
                raise DataError(f"The new values of '{name}' must be {kind}.")
        return responses


def mediate(
    data: Data,
    x: str,
    m: Names = None,
    y: str | None = None,
    covariates: Names | Mapping[str, Names] = (),
    method: str | None = None,
    seed: Seed = 0,
    **options: Any,
) -> MediationFit:
    """Estimate the indirect and direct effects of `x` on `y`. The further options are those of `Mediation`."""
    return Mediation(data, x, m, y, covariates, method, seed, **options).fit()
