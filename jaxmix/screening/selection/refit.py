"""Least squares on the chosen terms of each dataset of a batch."""

from typing import NamedTuple

import numpy as np

from jaxmix.numerics.arrays import AnyArray, bucket, namespace
from jaxmix.results.batch import Failure
from jaxmix.screening.likelihood import least_squares
from jaxmix.screening.selection.datasets import Dataset, Datasets
from jaxmix.screening.working import marked


class Estimates(NamedTuple):
    """One row for each dataset. `coef`, `se` and `selected` have a column for every term of the design."""

    coef: AnyArray
    se: AnyArray
    selected: AnyArray
    size: AnyArray
    sigma: AnyArray
    loglik: AnyArray
    runs: AnyArray
    failure: AnyArray
    exact: AnyArray


def refit(data: Datasets, selected: AnyArray, forced: int, least_runs: int) -> Estimates:
    """Fit the `selected` terms, (datasets, terms), or say why that fails."""
    room = bucket(int(np.count_nonzero(selected, axis=1).max()), smallest=12)
    floats = room * (data.y.shape[1] + 2 * room) + 4 * selected.shape[1]
    return data.run(_refit, {"least_runs": least_runs}, {"selected": selected}, floats, forced=forced, room=room)


def _refit(one: Dataset, selected: AnyArray, least_runs: AnyArray, forced: int, room: int) -> Estimates:
    xp, response = namespace(one.y), one.response
    positions, used = marked(selected, room)
    fit, size = least_squares(one.columns(positions), response.y, used), used.sum()
    causes = {
        Failure.NOT_FINITE: ~response.finite,
        Failure.TOO_FEW_ROWS: (response.runs < least_runs) | (response.runs <= size),
        Failure.NO_RESIDUAL: ~response.usable,
        Failure.UNSUITED_RUNS: size < forced,
        Failure.ALIASED: ~xp.isfinite(fit.rss),
    }
    failure = xp.select(list(causes.values()), [int(cause) for cause in causes])
    converged = failure == int(Failure.NONE)
    sigma, loglik = response.residual_summary(xp.where(converged, fit.rss, np.nan), size)

    def by_term(values: AnyArray) -> AnyArray:
        return xp.where(converged, xp.where(selected, values[selected.cumsum() - 1], 0.0), np.nan)

    coef = by_term(fit.coef * response.scale + xp.where(np.arange(room) == 0, response.mean, 0.0))
    se = by_term(xp.sqrt(xp.abs(xp.diagonal(fit.inverse))) * sigma)
    exact = converged & (fit.rss <= response.floor)
    return Estimates(coef, se, selected & converged, size * converged, sigma, loglik, response.runs, failure, exact)
