"""A posterior as ArviZ reads it."""

from typing import Any

import numpy as np

from jaxmix.errors import DataWarning, import_extra, warn
from jaxmix.mediation.results import predictive
from jaxmix.mediation.results.tables import Tables
from jaxmix.numerics.arrays import Floats

_PRIOR_DRAWS = 500


def to_arviz(fit: Tables, with_data: bool) -> Any:
    run, arviz = fit._run("ArviZ exports"), import_extra("arviz", "arviz")
    shape = run.diverging.shape
    groups: dict[str, dict[str, Any]] = {
        "posterior": {name: values.to_numpy(copy=True).reshape(shape) for name, values in fit.draws.items()},
        "sample_stats": {"diverging": run.diverging.copy(), "energy": run.energy.copy(), "n_steps": run.steps.copy()},
    }
    if with_data and len(fit.draws) * fit.response.size > predictive.MOST_REPLICATED_VALUES:
        warn(
            f"{len(fit.draws):,} draws of {fit.nobs:,} rows are past the limit of "
            f"{predictive.MOST_REPLICATED_VALUES:,} values, so the export has no log-likelihood or replicates. "
            "Fit with fewer draws to get them.",
            DataWarning,
        )
    elif with_data:
        groups |= _data_groups(fit, shape)
    # xarray reads a slash as a path.
    groups = {group: {name.replace("/", "∕"): own for name, own in values.items()} for group, values in groups.items()}
    return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)


def _data_groups(fit: Tables, shape: tuple[int, ...]) -> dict[str, dict[str, Any]]:
    problem, method, draws, roles = fit._problem, fit.model.method, fit._inference.parameters, fit.model.roles
    assert draws is not None
    prior = predictive.prior_draws(method, problem, fit._fitted, _PRIOR_DRAWS, method.seed)

    def by_name(values: Floats) -> dict[str, Any]:
        """Each response in the rows that have it. ArviZ tells counts by their type."""
        own = {name: values[..., ~np.isnan(fit.response[:, i]), i] for i, name in enumerate(roles.responses)}
        discrete = {name for name, family in zip(roles.responses, roles.families, strict=True) if family != "gaussian"}
        return own | {name: np.minimum(np.nan_to_num(own[name]), 2.0**62).astype(np.int64) for name in discrete}

    replicates = predictive.replicate(problem, fit.response, draws, method.seed)
    return {
        "observed_data": by_name(fit.response),
        "posterior_predictive": by_name(replicates.reshape(*shape, *fit.response.shape)),
        "prior_predictive": by_name(predictive.replicate(problem, fit.response, prior, method.seed)[None]),
        "log_likelihood": {"joint": predictive.pointwise_loglik(problem, fit.response, draws).reshape(*shape, -1)},
    }
