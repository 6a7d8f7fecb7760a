"""One dataset in standardized variables, and its point estimates."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmix.mediation.design.comparison import Comparison
from jaxmix.mediation.design.estimands import Estimands, MultilevelEstimands
from jaxmix.mediation.design.groups import Groups
from jaxmix.mediation.design.samples import Units, in_units, summarize
from jaxmix.mediation.design.scaling import Scaling, standardize
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.effects import Scenarios
from jaxmix.mediation.equations.records import Estimate, Parameters, Sample, Status
from jaxmix.mediation.equations.system import System
from jaxmix.mediation.methods import kernels
from jaxmix.numerics.arrays import Floats


class Problem(NamedTuple):
    """The data with the effects that are wanted of them."""

    estimands: Comparison
    scaling: Scaling
    sample: Sample
    scenarios: Scenarios | None

    @classmethod
    def of(cls, estimands: Comparison, scaling: Scaling, sample: Sample) -> "Problem":
        system = estimands.design.system
        scenarios = estimands.plan.scenarios(system, scaling) if isinstance(estimands, Estimands) else None
        return cls(estimands, scaling, sample, scenarios)

    @property
    def design(self) -> Design:
        return self.estimands.design

    @property
    def system(self) -> System:
        return self.estimands.design.system

    def effects_of(self, draws: Parameters) -> Floats:
        """The named effects, of shape (draws, effects), of draws of the standardized parameters."""
        if isinstance(self.estimands, MultilevelEstimands):
            return self.estimands.evaluate(self.scaling.to_units(self.system, draws))
        sample = Sample(*self.sample[: 3 if self.system.discrete else 1])
        draws = draws._replace(auxiliary=None)
        return np.asarray(kernels.effects_of_draws(self.system.plain, draws, sample, self.scenarios))

    def effects_at(self, parameters: Parameters) -> Floats:
        return self.effects_of(parameters.at(None))[0]

    def in_units(self, loglik: Any) -> Any:
        return in_units(self.system, self.sample, self.scaling, loglik)

    def completed(self, fitted: Estimate) -> "Problem":
        """With the cross-products that the data are expected to have, where some are missing."""
        return self._replace(sample=fitted.completed(self.sample))


def pose(estimands: Comparison, variables: Floats, groups: Groups | None) -> tuple[Problem, Units]:
    """Standardize and summarize variables of shape (variables, rows), whose rows lie in these `groups`."""
    design = estimands.design
    seen = ~np.isnan(variables) if design.system.incomplete else None
    columns, scaling = standardize(design.system, variables, seen)
    sample, units = summarize(design.system, columns, groups if design.pairs is None else None, seen)
    return Problem.of(estimands, scaling, sample), units


def fit_equations(problem: Problem) -> Estimate:
    """Estimate the parameters. A search with random slopes that does not converge gets a second try."""
    fitted = jax.tree.map(np.asarray, kernels.point_estimate(problem.system, problem.sample))
    if not problem.system.random or fitted.status != Status.NOT_CONVERGED:
        return fitted
    again = jax.tree.map(np.asarray, kernels.point_estimate(problem.system, problem.sample, stuck_at=fitted.parameters))
    return again if again.status == Status.CONVERGED else fitted


def residual_df(system: System, rows: Any, clusters: Any) -> Floats:
    """The degrees of freedom of each response's t and F tests, (..., responses). Those of a likelihood are infinite."""
    rows, clusters = (np.asarray(count, float)[..., None] for count in (rows, clusters))
    exact = np.isin(np.arange(len(system.responses)), system.gaussian) & (not system.pooled)
    return np.where(exact, rows - system.sizes, np.inf) if system.errors != "cluster" else clusters - 1 + 0 * exact
