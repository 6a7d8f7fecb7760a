"""The numbers of a fit, as labelled tables."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import factor
from jaxmix.data.frames import Data, as_frame, complete_rows
from jaxmix.errors import DataError, ModelError, listed
from jaxmix.inference.wald import wald, wald_table
from jaxmix.mediation.bayes.priors import Priors
from jaxmix.mediation.design.estimands import Comparison
from jaxmix.mediation.design.params import inverse_link, linear_predictor, write_params
from jaxmix.mediation.design.roles import Roles
from jaxmix.mediation.design.variables import Design, Groups
from jaxmix.mediation.equations.estimate import Estimate, Status, is_singular
from jaxmix.mediation.equations.likelihood import Parameters
from jaxmix.mediation.methods.dispatch import Inference, Method, Problem, Run, monitored
from jaxmix.mediation.methods.intervals import percentile_curve, read_tests
from jaxmix.numerics.arrays import Floats
from jaxmix.results.fit import Fit
from jaxmix.results.model import Model

_INTERVAL = ["estimate", "se", "lower", "upper"]


class Analysis(Model):
    """What a fit needs to know of its model."""

    roles: Roles
    design: Design
    estimands: Comparison
    method: Method
    priors: Priors


class Tables(Fit):
    """The estimates, draws and predictions of one analysis."""

    model: Analysis

    def __init__(
        self,
        model: Analysis,
        responses: Floats,
        problem: Problem,
        fitted: Estimate,
        inference: Inference,
        notes: Sequence[str],
    ) -> None:
        super().__init__(
            model,
            responses,
            model.estimands.names,
            inference.estimate,
            inference.vcov,
            loglik=problem.in_units(fitted.loglik),
            npar=problem.system.npar,
            converged=inference.trusted and fitted.status == Status.CONVERGED,
            singular=is_singular(fitted.parameters),
            notes=notes,
        )
        self._problem, self._fitted, self._inference = problem, fitted, inference

    @cached_property
    def effects(self) -> pd.DataFrame:
        """Each effect with its standard error and 95% interval; under `bayes` the posterior mean, sd and quantiles."""
        return self._table(0.95, _INTERVAL)

    def table(self, *, level: float = 0.95) -> pd.DataFrame:
        """The effects at any level. Zero is outside the interval exactly when `p` is below 1 − level."""
        return self._table(level, ["estimate", "se", "statistic", "p", "lower", "upper"])

    def _table(self, level: float, columns: list[str]) -> pd.DataFrame:
        inference, se = self._inference, np.sqrt(np.diagonal(self._vcov))
        count = 1 if inference.effects is None else len(inference.effects)
        values = {
            "estimate": self._coef,
            "se": se,
            **read_tests(self._coef, se, inference.curve, count, level)._asdict(),
        }
        return pd.DataFrame(np.column_stack([values[name] for name in columns]), list(self._names), columns)

    @cached_property
    def plug_in(self) -> pd.Series:
        """The effects at the least-squares or maximum likelihood estimates, whatever the method."""
        return pd.Series(self._problem.effects_at(self._fitted.parameters), list(self._names), name="plug_in")

    def equations(self, *, level: float = 0.95) -> pd.DataFrame:
        """Every regression coefficient, by response and term: its posterior under `bayes`, else the usual tests."""
        system, design = self._problem.system, self.model.design
        responses = [design.roles.responses[own] for own in system.response_of]
        index = pd.MultiIndex.from_arrays(
            [responses, [design.names[c] for c in system.column_of]], names=["response", "term"]
        )
        coef = self._parameters.coef
        if self._inference.run is not None:
            mean, sd = coef.mean(axis=0), coef.std(axis=0, ddof=1)
            tests = read_tests(mean, sd, percentile_curve(coef), len(coef), level)
            return pd.DataFrame({"estimate": mean, "se": sd, **tests._asdict()}, index)
        matrix = self._problem.scaling.coefficient_map(system)[0]
        se = np.sqrt(np.sum(matrix @ self._fitted.vcov * matrix, axis=1))
        df = np.where(np.array(system.families) == "gaussian", self.nobs - np.bincount(system.response_of), np.inf)
        return wald_table(index, coef, se, df[system.response_of], level)

    @cached_property
    def _parameters(self) -> Parameters:
        """In the data's units: the posterior draws under `bayes`, and otherwise the estimates."""
        drawn = self._inference.parameters if self._inference.run is not None else None
        return self._problem.scaling.to_units(self._problem.system, drawn or self._fitted.parameters)

    @property
    def params(self) -> dict[str, Any]:
        """The estimates, or the posterior means, as the dict that `simulate` takes."""
        return write_params(self.model.design, self._parameters)

    @property
    def label(self) -> str:
        return "; ".join(formulas(self.model.design))

    @cached_property
    def draws(self) -> pd.DataFrame:
        """One row for each draw or resample, chain after chain: the effects, and then the equations' parameters."""
        inference, system = self._inference, self._problem.system
        if inference.effects is None or inference.parameters is None:
            raise ModelError("This fit has no draws. Use method='bayes', 'bootstrap' or 'monte_carlo'.")
        parameters = monitored(system, self._problem.scaling.to_units(system, inference.parameters))
        return pd.DataFrame(np.hstack([inference.effects, parameters]), columns=quantities(self.model))

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        """The rank-normalized R-hat and the bulk and tail effective sizes of each column of `draws`."""
        return pd.DataFrame(self._run("Diagnostics").diagnostics._asdict(), index=quantities(self.model))

    @property
    def divergences(self) -> int:
        """The number of divergent transitions after warm-up."""
        return int(self._run("Divergences").diverging.sum())

    @property
    def failed_resamples(self) -> int:
        """The number of bootstrap resamples that could not be fitted."""
        status = self._inference.resample_status
        return 0 if status is None else int(np.count_nonzero(status))

    def _run(self, what: str) -> Run:
        if self._inference.run is None:
            raise ModelError(f"{what} belong to method='bayes', and this fit used '{self.model.method.name}'.")
        return self._inference.run

    @cached_property
    def proportion_mediated(self) -> pd.DataFrame:
        """Indirect over total, with a 95% interval, in one row for each total effect of which that is a share.

        It is one only if the total's interval excludes zero, and the direct and indirect effects have one sign.
        """
        rows, names, draws = {}, list(self._names), self._inference.effects
        for suffix, (indirect, total, obstacle) in shares(self.effects).items():
            if obstacle:
                continue
            pair = [names.index(indirect), names.index(total)]
            share = self._coef[pair[0]] / self._coef[pair[1]]
            if draws is None:
                gradient = np.array([1, -share]) / self._coef[pair[1]]
                ends = wald(share, np.sqrt(gradient @ self._vcov[np.ix_(pair, pair)] @ gradient))[2:]
            else:
                ends = tuple(np.quantile(draws[:, pair[0]] / draws[:, pair[1]], [0.025, 0.975]))
            rows["proportion" + suffix] = [share, *ends]
        return pd.DataFrame(list(rows.values()), list(rows), ["estimate", "lower", "upper"], dtype=float)

    def predict(self, newdata: Data | None = None) -> pd.Series:
        """The expected outcome of each row, given its exposure, mediators and covariates; NaN where one is missing.

        Group effects are set to zero.
        """
        design, roles, groups = self.model.design, self.model.roles, None
        if newdata is None:
            rows, values = None, {**design.values, **dict(zip(roles.m, self.response.T, strict=False))}
        else:
            grouping = [roles.group] if roles.group is not None and roles.separate else []
            names = [*roles.predictors, *roles.m, *grouping]
            whole = as_frame(newdata, names)
            rows = complete_rows(whole, names)
            values = {name: design.encode(name, rows.frame[name]) for name in roles.predictors}
            values |= {name: self._mediator_values(rows.frame[name]) for name in roles.m}
            groups = Groups(factor(rows.frame[grouping[0]]).codes) if grouping else None
        coef = np.atleast_2d(self._parameters.coef).mean(axis=0)
        columns = design.system.expand(design.matrix(values, groups=groups))
        expected = inverse_link(roles.family, linear_predictor(design.system, coef, columns, len(roles.m)))
        if rows is None:
            return pd.Series(expected, self.model.rows.frame.index, name=roles.y)
        full = np.full(rows.total, np.nan)
        full[rows.kept] = expected
        return pd.Series(full, whole.index, name=roles.y)

    def _mediator_values(self, column: pd.Series) -> Floats:
        own = self.model.rows.frame
        if self.model.roles.mediator_family == "gaussian" or column.name not in own:
            return self.model.design.encode(str(column.name), column)
        levels = list(factor(own[column.name]).levels)
        if not column.isin(levels).all():
            raise DataError(f"Column '{column.name}' must hold {listed(levels)}, as in the fitted data.")
        return (column == levels[1]).to_numpy(float)


def formulas(design: Design) -> list[str]:
    return [f"{name} ~ {' + '.join(design.terms(own)[1:])}" for own, name in enumerate(design.roles.responses)]


def quantities(model: Analysis) -> list[str]:
    """The names of the effects, the coefficients and the residual standard deviations."""
    design, responses = model.design, model.roles.responses
    coefs = [f"{name} ~ {term}" for own, name in enumerate(responses) for term in design.terms(own)]
    return [*model.estimands.names, *coefs, *(f"sigma[{responses[own]}]" for own in design.system.gaussian)]


def shares(effects: pd.DataFrame) -> dict[str, tuple[str, str, str | None]]:
    """By suffix, the names of an indirect and a total effect, and why their ratio is no share, if it is none."""
    found = {}
    for total in (name for name in effects.index if name.startswith("total")):
        suffix = total.removeprefix("total")
        indirect = max((name for name in effects.index if _pairs_with(name, suffix)), key=len)
        whole, part = effects.loc[total], effects.loc[indirect, "estimate"]
        obstacle = None
        if not (whole["lower"] > 0 or whole["upper"] < 0):
            obstacle = "the interval of the total effect includes zero"
        elif not 0 <= part / whole["estimate"] <= 1:
            obstacle = "the direct and indirect effects have opposite signs"
        found[suffix] = (indirect, total, obstacle)
    return found


def _pairs_with(name: str, suffix: str) -> bool:
    """Whether this is the indirect effect with the total's suffix, or one that the moderator leaves alone."""
    own = name.removeprefix("indirect")
    return own != name and (own == suffix or suffix.startswith(own + "@"))
