"""The mediation model: column names and a frame in, labelled fits out."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.columns import check_not_numbers, is_numeric
from jaxmix.data.frames import Data, as_frame, complete_rows, without_missing
from jaxmix.data.params import Params
from jaxmix.errors import ConvergenceWarning, DataError, DataWarning, ModelError, listed, silenced, suggestion, warn
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square
from jaxmix.mediation.batch import MediationBatch, fit_batch
from jaxmix.mediation.bayes.priors import Priors, assign
from jaxmix.mediation.design import checks, nesting
from jaxmix.mediation.design.estimands import Estimands, MultilevelEstimands
from jaxmix.mediation.design.params import read_params, simulate
from jaxmix.mediation.design.roles import Roles, as_names
from jaxmix.mediation.design.scaling import Scaling, summarize
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.estimate import Status
from jaxmix.mediation.fit import MediationFit
from jaxmix.mediation.methods import kernels
from jaxmix.mediation.methods.dispatch import Method, Problem, fit_equations, infer, pose
from jaxmix.mediation.results import report
from jaxmix.mediation.results.tables import Analysis, formulas
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.numerics.random import Seed
from jaxmix.results.batch import Failure
from jaxmix.results.model import Covariates, Model
from jaxmix.results.response import Pairing, ResponseForm

Names = str | Iterable[str] | None


class Mediation(Analysis):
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
        m: Names,
        y: str,
        covariates: Names = (),
        method: str = "bayes",
        seed: Seed = 0,
        *,
        serial: bool = False,
        moderator: str | None = None,
        moderates: Names = ("a",),
        interaction: bool = False,
        family: str = "gaussian",
        mediator_family: str = "gaussian",
        x_values: Any = None,
        w_values: Sequence[Any] | None = None,
        categorical: Names = (),
        group: str | None = None,
        separate: bool = True,
        priors: Priors = None,
        interval: str = "percentile",
        draws: int | None = None,
        chains: int | None = None,
        warmup: int | None = None,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name not in ("self", "data")}
        self.roles = roles = Roles(
            x=x,
            m=as_names(m, "m"),
            y=y,
            covariates=as_names(covariates, "covariates"),
            serial=serial,
            moderator=moderator,
            moderates=as_names(moderates, "moderates"),
            interaction=interaction,
            family=family,
            mediator_family=mediator_family,
            group=group,
            separate=separate,
        )
        frame = as_frame(data)
        present = [name for name in roles.responses if name in frame.columns]
        self.rows = complete_rows(
            frame, [*roles.predictors, *present, *([] if group is None else [group])], to_fit=True
        )
        self._columns = tuple(frame.columns)
        self._responses, self._notes = self._read_responses() if len(present) == len(roles.responses) else (None, [])
        self.design = Design(roles, self.rows.frame, self._categorical(categorical), self._responses, x_values)
        checks.check_size(self.design, self.nobs, self.rows.notes)
        self.estimands = (Estimands if group is None else MultilevelEstimands)(self.design, x_values, w_values)
        self.priors = priors
        system = self.design.system
        self.method = Method.of(system, method, interval, draws, chains, warmup, seed, assign(self.design, priors))
        if note := self.estimands.unsuited(self.design.values[x]):
            self._notes.append(note)
            warn(note, DataWarning)

    @property
    def estimand_notes(self) -> tuple[str, ...]:
        return (self.estimands.note,)

    def fit(self, y: ArrayLike | None = None) -> MediationFit:
        """Fit the data's mediators and outcome, or new ones of shape (rows, mediators + 1)."""
        responses = self._own_responses() if y is None else self._new_responses(y)
        problem, columns = self._pose(responses)
        fitted = fit_equations(problem)
        if fitted.status != Status.CONVERGED and not (self.roles.group and fitted.status == Status.NOT_CONVERGED):
            fitted_to = dict(zip(self.roles.responses, responses.T, strict=True))
            checks.explain_failure(self.design, columns, self.rows.frame.assign(**fitted_to))
        inference = infer(self.method, problem, columns, fitted, self.method.seed)
        concerns = report.concerns(self, fitted, inference)
        for concern in concerns:
            warn(concern, ConvergenceWarning)
        notes = [*self.rows.notes, *(self._notes if y is None else []), *concerns]
        return MediationFit(self, responses, problem, fitted, inference, notes)

    def fit_many(
        self, Y: ArrayLike, *, covariates: Covariates | None = None, observed: ArrayLike | None = None
    ) -> MediationBatch:
        """Fit every dataset of `Y`, of shape (datasets, rows, mediators + 1). NaN is a missing value."""
        responses = self._aligned(Y, "Y", leading=1)
        given, used = self._variation(len(responses), covariates, observed)
        varied = self._encoded(given)
        used = without_missing(used, responses, *given.values())
        if (x := varied.get(self.roles.x)) is not None and self.roles.x not in self.design.levels:
            seen = np.isfinite(x) if used is None else np.isfinite(x) & used
            if reason := self.estimands.unsuited(x if seen.all() else x[seen], reach=0):
                raise ModelError(f"The exposures of this batch are unlike those of the model's data. {reason}")
        batch = fit_batch(self.estimands, self.method, responses, varied, used)
        for index in np.flatnonzero(batch.failure == Failure.COLLINEAR)[:, None] if given or used is not None else ():
            present = np.ones((1, self.nobs), bool) if used is None else used[index]
            own = {name: values[index] for name, values in given.items()}
            with silenced(), suppress(DataError, ModelError):
                if (twin := self._without_absent_levels(own, present[0])) is not None:
                    own = {name: np.where(present, own[name], twin.rows.frame[name].to_numpy()) for name in own}
                    batch.put(index, twin.fit_many(responses[index], covariates=own, observed=present))
        return batch

    def _without_absent_levels(self, given: Mapping[str, NDArray[Any]], present: Bools) -> "Mediation | None":
        """This model without the covariates' levels that a dataset lacks, if it lacks any.

        Their rows stay under another label, so that the values compared and the compiled shapes are the model's.
        """
        frame, changed = self.rows.frame, {}
        for name in self.design.levels.keys() & self.roles.covariates:
            labels = (given[name][0] if name in given else frame[name].to_numpy())[present]
            if not (seen := frame[name].isin(labels)).all():
                changed[name] = frame[name].where(seen, labels[0])
        return Mediation(frame.assign(**changed), **self._arguments) if changed else None

    def simulate(
        self, params: Params, n: int = 1, seed: Seed = 0, *, start: int = 0, covariates: Covariates | None = None
    ) -> Floats:
        """Draw datasets of shape (n, rows, mediators + 1): the mediators in their order, and then the outcome."""
        given = self._variation(n, covariates)[0]
        values = {**self.design.values, **self._encoded(given)}
        drawn = simulate(self.design, read_params(self.design, params), values, n, seed, start)
        complete = without_missing(None, *given.values())
        return drawn if complete is None else np.where(complete[..., None], drawn, np.nan)

    def true_values(self, params: Params) -> dict[str, float]:
        """The effects that `params` imply, averaged over this design's covariates."""
        system = self.design.system
        plain = Scaling(np.zeros(system.variables), np.ones(system.variables))
        sample = summarize(system, system.expand(self.design.matrix(self.design.values)))
        scenarios = self.estimands.scenarios(plain) if isinstance(self.estimands, Estimands) else None
        values = Problem(self.estimands, plain, sample, scenarios).effects_at(read_params(self.design, params))
        return dict(zip(self.estimands.names, values.tolist(), strict=True))

    def loglik(self, params: Params) -> float:
        """The joint log-likelihood of the mediators and the outcome."""
        problem, _ = self._pose(self._own_responses())
        parameters = problem.scaling.to_standard(problem.system, read_params(self.design, params))
        return float(problem.in_units(float(kernels.log_likelihood(problem.system, parameters, problem.sample))))

    @property
    def response_form(self) -> ResponseForm:
        return ResponseForm(columns=tuple(self.roles.responses))

    def check_same_measure(self, other: Model) -> None:
        super().check_same_measure(other)
        if isinstance(other, Mediation) and len(other.design.system.gaussian) != len(self.design.system.gaussian):
            raise ModelError(
                "The models have different responses, or one takes as normal what the other takes as binary. A "
                "density cannot be compared with a probability."
            )

    def check_contains(self, smaller: Model, pairing: Pairing) -> None:
        if not isinstance(smaller, Mediation):
            raise ModelError("The models are of different kinds, so they are not nested. Use jaxmix.compare.")
        nesting.check_contains(self.design, smaller.design, pairing)

    def null_distribution(self, smaller: "Mediation", pairing: Pairing, df: int, seed: Seed) -> NullDistribution | None:
        return None if self.roles.group and not smaller.roles.group else chi_square(df)

    def __repr__(self) -> str:
        return f"Mediation({'; '.join(formulas(self.design))}; {self.nobs} rows; method='{self.method.name}')"

    def _pose(self, responses: Floats) -> tuple[Problem, Floats]:
        values = {**self.design.values, **dict(zip(self.roles.responses, responses.T, strict=True))}
        checks.check_variation(self.design, values)
        problem, columns = pose(self.estimands, self.design.matrix(values))
        checks.check_scales(self.design, problem.scaling)
        return problem, columns

    def _read_responses(self) -> tuple[Floats, list[str]]:
        roles = self.roles
        read = [
            checks.read_response(self.rows.frame[name], roles.mediator_family, "mediator_family") for name in roles.m
        ]
        read.append(checks.read_response(self.rows.frame[roles.y], roles.family, "family"))
        return np.array([values for values, _ in read]).T, [note for _, notes in read for note in notes]

    def _own_responses(self) -> Floats:
        if self._responses is None:
            absent = next(name for name in self.roles.responses if name not in self._columns)
            raise DataError(f"The data have no column '{absent}'. {suggestion(absent, self._columns)}")
        return self._responses

    def _aligned(self, values: ArrayLike, what: str, leading: int) -> Floats:
        shape = (*["datasets"] * leading, self.nobs, len(self.roles.responses))
        array = self.rows.align(values, what, leading)
        if array.shape[leading:] != shape[leading:]:
            raise DataError(
                f"{what} must have shape ({', '.join(map(str, shape))}), not {array.shape}. "
                f"Its last axis holds {listed(self.roles.responses)}."
            )
        return array

    def _new_responses(self, y: ArrayLike) -> Floats:
        responses = self._aligned(y, "y", leading=0).copy()
        for name, family, values in zip(self.roles.responses, self.design.system.families, responses.T, strict=True):
            if not (np.isfinite(values) if family == "gaussian" else (values == 0) | (values == 1)).all():
                raise DataError(f"The new values of '{name}' must be {'finite' if family == 'gaussian' else '0 or 1'}.")
        return responses

    def _encoded(self, covariates: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        encoded = {}
        for name, values in covariates.items():
            if name not in self.roles.predictors:
                raise DataError(f"Only {listed(self.roles.predictors)} can differ between datasets, not '{name}'.")
            if name in self.design.levels or values.dtype.kind not in "biuf":
                known = ~pd.isna(values)
                codes = self.design.encode(name, pd.Series(values[known], name=name))
                values = np.zeros(values.shape, codes.dtype)
                values[known] = codes
            encoded[name] = values if name in self.design.levels else values.astype(float, copy=False)
        return encoded

    def _categorical(self, declared: Names) -> list[str]:
        names = as_names(declared, "categorical")
        for name in names:
            if name not in self.roles.predictors:
                raise ModelError(f"categorical names '{name}', which is not the exposure, moderator or a covariate.")
        frame = self.rows.frame
        others = [name for name in self.roles.predictors if name not in names and not is_numeric(frame[name])]
        for name in others:
            check_not_numbers(frame[name], "name the column in `categorical`")
        return [*names, *others]


def mediate(
    data: Data, x: str, m: Names, y: str, covariates: Names = (), method: str = "bayes", seed: Seed = 0, **options: Any
) -> MediationFit:
    """Estimate the indirect and direct effects of `x` on `y`. The further options are those of `Mediation`."""
    return Mediation(data, x, m, y, covariates, method, seed, **options).fit()
