"""Predictive checks, and the log-likelihood of each row or group under each draw."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError, SizeLimitError
from jaxmix.mediation.bayes.priors import build_prior, draw_prior
from jaxmix.mediation.bayes.sampler import approximate_posterior
from jaxmix.mediation.design.params import Population
from jaxmix.mediation.design.samples import by_unit
from jaxmix.mediation.design.simulation import Noise, simulate
from jaxmix.mediation.equations.records import Estimate, Parameters
from jaxmix.mediation.equations.system import DISCRETE
from jaxmix.mediation.methods import kernels
from jaxmix.mediation.methods.options import Method
from jaxmix.mediation.methods.problem import Problem, pose
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed, generator
from jaxmix.numerics.streams import stream_key
from jaxmix.results.summary import Summarized, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_REPLICATED_VALUES = 100_000_000

_ROUNDING = 1e-12
_VALUES_AT_ONCE = 1 << 20
_STATISTICS = {
    "mean": lambda values: values.mean(axis=-1),
    "sd": lambda values: values.std(axis=-1, ddof=1),
    "skewness": lambda values: (
        ((values - values.mean(-1, keepdims=True)) ** 3).mean(axis=-1) / values.std(axis=-1) ** 3
    ),
    "zeros": lambda values: (values == 0).mean(axis=-1),
    "min": lambda values: values.min(axis=-1),
    "max": lambda values: values.max(axis=-1),
}


@dataclass(frozen=True, repr=False)
class PredictiveCheck(Summarized):
    """The `observed` mediators and outcome, beside `replicates` of them of shape (datasets, rows, responses)."""

    observed: pd.DataFrame
    replicates: Floats
    families: tuple[str, ...]
    kind: str

    @cached_property
    def table(self) -> pd.DataFrame:
        """Each response's statistics: as observed, the middle 95% of the replicates', and their share `above` it."""
        rows = {}
        for (name, observed, replicates), family in zip(self.by_response(), self.families, strict=True):
            chosen = ["mean", "sd", "skewness", "min", "max"]
            if family in DISCRETE:
                chosen = ["mean"] if DISCRETE[family].bounded else ["mean", "sd", "zeros", "max"]
            for statistic in chosen:
                with np.errstate(all="ignore"):
                    own, drawn = _STATISTICS[statistic](observed), _STATISTICS[statistic](replicates)
                    ends = np.nanquantile(drawn, [0.025, 0.975], method="nearest")
                    # Replicates of two conditions keep the mean, but for rounding.
                    tied = np.abs(drawn - own) <= _ROUNDING * (abs(own) + observed.std())
                rows[name, statistic] = [own, *ends, np.mean(np.where(tied, 0.5, drawn > own))]
        index = pd.MultiIndex.from_tuples(rows, names=["response", "statistic"])
        return pd.DataFrame(list(rows.values()), index, ["observed", "lower", "upper", "above"])

    def by_response(self) -> list[tuple[str, Floats, Floats]]:
        """Each response's name, values and replicates, in the rows that have it."""
        known = self.observed.notna().to_numpy().T
        return [
            (str(name), own.to_numpy()[known[i]], self.replicates[:, known[i], i])
            for i, (name, own) in enumerate(self.observed.items())
        ]

    def summary(self) -> Summary:
        tables = {name: self.table.loc[name].rename_axis(None) for name in self.observed}
        note = (
            "lower and upper bound the middle 95% of the replicates' statistics, and above is the share of those that "
            "exceed the observed one. A share near 0 or 1 marks a feature of the data that the model does not give."
        )
        return Summary.of(
            f"{self.kind.capitalize()} predictive check", {"Replicates": len(self.replicates)}, tables, [note]
        )

    def plot(self, *, ax: Any = None) -> "Figure":
        """Draw each response's cumulative distribution over those of some replicates."""
        from jaxmix.mediation.results.plots import predictive_distributions

        return predictive_distributions(self.by_response(), self.kind, ax)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "replicates": len(self.replicates),
            "table": self.table.reset_index().to_dict("records"),
        }


def prior_draws(method: Method, problem: Problem, fitted: Estimate, n: int, seed: Seed) -> Parameters:
    if method.name != "bayes":
        raise ModelError(f"Priors belong to method='bayes', and this model uses '{method.name}'.")
    whole_number("n", n, 1)
    system, approximation = problem.system, approximate_posterior(problem.system, fitted, problem.sample)
    prior, _ = build_prior(system, method.priors, problem.scaling, problem.sample, *approximation)
    return jax.tree.map(np.asarray, kernels.unpack_draws(system, draw_prior(system, prior, n, generator(seed, 0, 2))))


def replicate(problem: Problem, responses: Floats, draws: Parameters, seed: Seed) -> Floats:
    """One dataset from each draw of the standardized parameters. A multilevel model draws new groups."""
    design, count = problem.design, len(draws.coef)
    if count * responses.size > MOST_REPLICATED_VALUES:
        raise SizeLimitError(
            f"{count:,} replicates of these data are past the limit of {MOST_REPLICATED_VALUES:,} values."
        )
    draws, key = problem.scaling.to_units(design.system, draws), stream_key(seed, 0, 3)
    values = {**design.values, **dict(zip(design.roles.responses, responses.T, strict=True))}
    drawn, step = np.empty((count, *responses.shape)), max(1, _VALUES_AT_ONCE // responses.size)
    for first in range(0, count, step):
        own = draws.at(slice(first, first + step))
        with np.errstate(all="ignore"):
            drawn[first : first + step] = simulate(design, Population(own), values, Noise(key, first, len(own.coef)))
    return drawn


def check(problem: Problem, responses: Floats, draws: Parameters, seed: Seed, kind: str) -> PredictiveCheck:
    roles = problem.design.roles
    observed = pd.DataFrame(responses, columns=list(roles.responses), copy=True)
    return PredictiveCheck(observed, replicate(problem, responses, draws, seed), roles.families, kind)


def pointwise_loglik(problem: Problem, responses: Floats, draws: Parameters) -> Floats:
    """Of the mediators and the outcome jointly, (draws, units). A unit is a row or, in a multilevel model, a group."""
    design, system = problem.design, problem.system
    values = {**design.values, **dict(zip(design.roles.responses, responses.T, strict=True))}
    posed, units = pose(problem.estimands, design.matrix(values), design.groups)
    return np.asarray(kernels.pointwise_loglik(system, draws, by_unit(system, posed.sample, units), problem.scaling))
