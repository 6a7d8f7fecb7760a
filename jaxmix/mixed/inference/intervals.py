"""Confidence intervals for a mixed model's parameters, and those among them that come from a bootstrap."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxmix.errors import ConvergenceWarning, ModelError, warn
from jaxmix.mixed.inference.estimands import Function
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed
from jaxmix.results.noted import NotedTable
from jaxmix.results.resampling import simulate_in_chunks

if TYPE_CHECKING:
    from jaxmix.mixed.base.fit import MixedFit

Targets = Mapping[str, str | Function]

_FAILURES_THAT_MATTER = 0.01


def interval_table(fit: "MixedFit", targets: Targets, ends: Floats, notes: Sequence[str]) -> NotedTable:
    """Set each target's estimate beside its row of `ends`."""
    estimates = [fit.estimands.compute(target)[0] for target in targets.values()]
    lower, upper = np.reshape(ends, (-1, 2)).T
    table = NotedTable({"estimate": estimates, "lower": lower, "upper": upper}, index=pd.Index(list(targets)))
    table.attrs["notes"] = list(notes)
    return table


def coefficient_intervals(fit: "MixedFit", targets: Targets, level: float) -> NotedTable:
    """The intervals of `table`, for targets that are all coefficients."""
    table = fit.table(level=level).set_axis(fit.estimands.coefficients)
    for label, target in targets.items():
        if target not in fit.estimands.coefficients:
            fit.estimands.compute(target)
            raise ModelError(f"This model has Wald intervals only for coefficients. For '{label}', use the bootstrap.")
    return interval_table(fit, targets, table.loc[list(targets.values()), ["lower", "upper"]].to_numpy(), [])


def bootstrap_intervals(fit: "MixedFit", targets: Targets, level: float, n: int, seed: Seed) -> NotedTable:
    """Percentiles of the estimates from `n` datasets that are drawn from the fit, with new random effects."""
    for target in targets.values():
        fit.estimands.compute(target)
    chunks = []
    for responses in simulate_in_chunks(fit, n, seed):
        batch = fit.model.fit_many(responses)
        refits = fit.estimands_of(batch)
        chunks.append(np.array([refits.compute(target)[batch.converged] for target in targets.values()], ndmin=2))
    draws = np.hstack(chunks)
    failed = n - draws.shape[1]
    notes = [f"Percentiles of {n:,} parametric bootstrap refits, of which {failed:,} failed."]
    if failed > _FAILURES_THAT_MATTER * n and targets:
        warn(f"{failed:,} of {n:,} bootstrap refits failed, so the intervals may be too narrow.", ConvergenceWarning)
    ends = []
    for label, values in zip(targets, draws, strict=False):
        defined = values[~np.isnan(values)]
        if len(defined) < len(values):
            notes.append(f"'{label}' does not exist in {len(values) - len(defined):,} refits, which it leaves out.")
        ends.append(np.quantile(defined, [(1 - level) / 2, (1 + level) / 2]) if len(defined) else [np.nan] * 2)
    return interval_table(fit, targets, np.array(ends), notes)
