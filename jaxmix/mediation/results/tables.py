"""The numbers of a fit, as labelled tables."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.frames import Data
from jaxmix.errors import ModelError
from jaxmix.inference.wald import wald
from jaxmix.mediation.bayes.priors import Priors
from jaxmix.mediation.design.comparison import Comparison
from jaxmix.mediation.design.estimands import Estimands
from jaxmix.mediation.design.params import write_params
from jaxmix.mediation.design.roles import Roles
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.estimate import is_singular
from jaxmix.mediation.equations.records import Estimate, Parameters, Status
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods.averages import widened
from jaxmix.mediation.methods.dispatch import Inference, Run, monitored
from jaxmix.mediation.methods.intervals import read_tests
from jaxmix.mediation.methods.omnibus import Omnibus, compiled_statistics, total_regression
from jaxmix.mediation.methods.options import Method
from jaxmix.mediation.methods.problem import Problem
from jaxmix.mediation.results import prediction, spread
from jaxmix.mediation.results.regressions import Regressions
from jaxmix.numerics.arrays import Floats
from jaxmix.results.fit import Fit
from jaxmix.results.model import Model

_INTERVAL = ["estimate", "se", "lower", "upper"]
_TESTS = ("estimate", "se", "statistic", "p", "lower", "upper")


class Analysis(Model):
    """What a fit needs to know of its model."""

    roles: Roles
    design: Design
    estimands: Comparison
    method: Method
    priors: Priors
    centre: bool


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
            singular=is_singular(problem.system, fitted.parameters),
            notes=notes,
        )
        self._problem, self._fitted, self._inference = problem, fitted, inference

    @cached_property
    def effects(self) -> pd.DataFrame:
        """Each effect with its standard error and 95% interval; under `bayes` the posterior mean, sd and quantiles."""
        return self._tests(self._inference, self._names, 0.95, _INTERVAL)

    def table(self, *, level: float = 0.95, standardized: bool | str = False) -> pd.DataFrame:
        """The effects at any level. Zero is outside the interval exactly when `p` is below 1 − level.

        `standardized` effects are in standard deviations of the outcome: for one of the exposure ("full"), or for the
        exposures compared ("partial"). True means the first for a continuous exposure, and the second for any other.
        """
        problem, inference = self._problem, self._inference
        if standardized:
            kind = spread.kind_of_standardizing(problem, standardized)
            inference = spread.standardized_effects(self.model.method, problem, self._fitted, inference, kind)
        return self._tests(inference, self._names, level)

    def _tests(
        self, inference: Inference, names: Sequence[str], level: float, columns: Sequence[str] = _TESTS
    ) -> pd.DataFrame:
        """Without a mediator the effects are those of one regression, and have its t distribution."""
        se, df = np.sqrt(np.diagonal(inference.vcov)), None if self.model.roles.m else self._regressions[0].df[0]
        count = 1 if inference.effects is None else len(inference.effects)
        tests = read_tests(inference.estimate, se, inference.curve, count, level, df)
        values = {"estimate": inference.estimate, "se": se, **tests._asdict()}
        return pd.DataFrame(np.column_stack([values[name] for name in columns]), list(names), list(columns))

    @property
    def effect_errors(self) -> str:
        """Where the effects' standard errors and intervals come from."""
        method, roles = self.model.method, self.model.roles
        if method.name == "bootstrap":
            units = "rows" if roles.grouping is None else f"whole groups of {roles.grouping}"
            return f"bootstrapped, by resampling {units}"
        kinds = {"bayes": "", "monte_carlo": "Monte Carlo draws, ", "sobel": "delta method, " * bool(roles.m)}
        return kinds[method.name] + self.equation_errors

    @property
    def equation_errors(self) -> str:
        """Where those of the regression coefficients come from, which is never the bootstrap."""
        system, roles = self._problem.system, self.model.roles
        if self._inference.run is not None:
            return "from the posterior"
        if system.errors != "model":
            return f"robust to clustering by {roles.cluster}" if roles.cluster else f"robust ({system.errors.upper()})"
        return "by maximum likelihood" if system.pooled or system.discrete else "by least squares"

    @cached_property
    def plug_in(self) -> pd.Series:
        """The effects at the least-squares or maximum likelihood estimates, whatever the method."""
        return pd.Series(self._problem.effects_at(self._fitted.parameters), list(self._names), name="plug_in")

    def equations(self, *, level: float = 0.95, standardized: bool | str = False) -> pd.DataFrame:
        """Every regression coefficient, by response and term: its posterior under `bayes`, else its t test.

        `standardized` gives those of the standardized variables, with the standard deviations taken as known.
        """
        problem, parts = self._problem, self._regressions
        if standardized:
            scaling = spread.standard_scaling(
                problem, self._fitted, spread.kind_of_standardizing(problem, standardized)
            )
            return parts[0].coefficients(scaling, self._centred, level)
        return _stacked([own.coefficients(problem.scaling, self._centred, level) for own in parts if len(own.coef)])

    def regressions(self, *, total: bool = False) -> pd.DataFrame:
        """Each equation's R² and the F test of all its slopes. `total` adds the outcome's without the mediators."""
        parts = self._classical("R² and F tests")
        if total:
            if (system := total_regression(self.model.design)) is None:
                raise ModelError(
                    "The total effect is a regression coefficient only in a linear, single-level model of complete "
                    "rows, with a mediator, no moderator, and the same covariates in every equation."
                )
            parts = [*parts, parts[0].refitted(system, " (total)")]
        return _stacked([own.overall() for own in parts])

    def anova(self) -> pd.DataFrame:
        """The F test of each term of each equation, and the R² that it adds to the other terms."""
        return _stacked([own.terms(self._centred) for own in self._classical("F tests") if len(own.coef)])

    def omnibus(self) -> pd.DataFrame:
        """Test each arrow, the total effect and each indirect path, for all the levels of the exposure at once."""
        self._classical("Omnibus tests")
        problem, groups = self._problem, self.model.design.groups
        assert isinstance(problem.estimands, Estimands)
        omnibus, fitted = Omnibus(problem.estimands), widened(problem, self._fitted)
        found = compiled_statistics(problem.system, omnibus.hypotheses, fitted, problem.sample, problem.scenarios)
        columns = omnibus.tests(np.asarray(found), problem.sample.gram[0, 0], groups.count if groups else 0)
        return pd.DataFrame(columns, list(omnibus.names))

    def _classical(self, what: str) -> list[Regressions]:
        if self._problem.system.random:
            raise ModelError(f"{what} are not given for slopes that vary by group. See the posterior of each effect.")
        return self._regressions

    @cached_property
    def _regressions(self) -> list[Regressions]:
        return Regressions.of(self._problem, self._fitted, self._inference.run and self._inference.parameters)

    @property
    def _centred(self) -> list[int]:
        """The numeric factors of products, where the model centres them."""
        design = self.model.design
        factors = {factor for pair in design.system.products for factor in pair} if self.model.centre else set()
        return [factor for factor in factors - set(design.system.uncentred) if design.variables[factor].level is None]

    @cached_property
    def _parameters(self) -> Parameters:
        """In the data's units: the posterior draws under `bayes`, and otherwise the estimates."""
        drawn = self._inference.parameters if self._inference.run is not None else None
        return self._problem.scaling.to_units(self._problem.system, drawn or self._fitted.parameters)

    @property
    def params(self) -> dict[str, Any]:
        """The estimates, or the posterior means, as the dict that `simulate` takes."""
        design, params = self.model.design, write_params(self.model.design, self._parameters)
        return params | (
            {"icc": prediction.residual_icc(design, self.response, self._parameters)} if design.roles.cluster else {}
        )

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
        resamples = self._inference.resamples
        return 0 if resamples is None else int(np.count_nonzero(resamples.status))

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
        for suffix, (indirect, total, obstacle) in shares(self.model.estimands, self.effects).items():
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

        Group effects are set to zero. The two-condition design gives each person's expected difference.
        """
        return prediction.predict(self.model.design, self.model.rows, self.response, self._parameters, newdata)


def _stacked(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return tables[0] if len(tables) == 1 else pd.concat(tables)


def formulas(design: Design) -> list[str]:
    terms = ([term for term in design.terms(own) if term != "Intercept"] for own in range(len(design.roles.responses)))
    return [f"{name} ~ {' + '.join(own)}" for name, own in zip(design.roles.responses, terms, strict=True)]


def quantities(model: Analysis) -> list[str]:
    """The names of the effects and of what `monitored` gives."""
    design = model.design

    def named(system: System, suffix: str) -> list[str]:
        responses = [design.names[column] + suffix for column in system.responses]
        coefs = [f"{name} ~ {term}" for own, name in enumerate(responses) for term in design.terms(own, system)]
        return [*coefs, *(f"sigma[{responses[own]}]" for own in system.scaled)]

    within = named(design.system.auxiliary, " (within)") if design.system.latent and design.system.auxiliary else []
    return [*model.estimands.names, *named(design.system, ""), *within]


def shares(estimands: Comparison, effects: pd.DataFrame) -> dict[str, tuple[str, str, str | None]]:
    """By suffix, the names of an indirect and a total effect, and why their ratio is no share, if it is none."""
    found = {}
    for total in (name for name in effects.index if name.startswith("total")):
        indirect = estimands.indirect_in(total)
        whole, part = effects.loc[total], effects.loc[indirect, "estimate"]
        obstacle = None
        if not (whole["lower"] > 0 or whole["upper"] < 0):
            obstacle = "the interval of the total effect includes zero"
        elif not 0 <= part / whole["estimate"] <= 1:
            obstacle = "the direct and indirect effects have opposite signs"
        found[total.removeprefix("total")] = (indirect, total, obstacle)
    return found
