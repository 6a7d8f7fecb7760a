"""Checks of a generalized mixed model by simulation, since its plain residuals have no known distribution."""

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError
from jaxmix.mixed.base.fit import MixedFit
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.batching import map_chunks
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.random import Seed, generator
from jaxmix.numerics.streams import stream_key
from jaxmix.numerics.variates import Variates
from jaxmix.results.datasets import Datasets
from jaxmix.results.noted import NotedTable

_VALUES_AT_ONCE = 1 << 20
_FEWEST_DRAWS = 20
_MOST_BINS = 10
_ROWS_PER_BIN = 10


@in_float64
def simulated_residuals(fit: MixedFit, alpha: float, n: int, seed: Seed) -> pd.Series:
    """Rank each response among `n` draws, with ties broken at random.

    All draws share one sample of the random effects from their posterior, taken as normal about the modes. That
    makes the ranks independent: new effects would leave them correlated within groups, and the modes would leave
    them too close to the middle.
    """
    whole_number("The number of simulations", n, _FEWEST_DRAWS)
    outcome, equations, rng = fit.model.outcome, fit.equations, generator(seed, 0, 2)
    noise, prior = rng.standard_normal(fit.nobs), equations.correlated(rng.standard_normal(equations.effects), rng)
    effects = prior + equations.solve(equations.matrix.T @ (noise - equations.matrix @ prior))
    groupings = fit.design.groupings
    loadings = equations.rows([group.codes for group in groupings], [group.values for group in groupings])
    predictor, key = (fit.linear_predictor + loadings @ effects)[:, None], stream_key(seed, 0, 3)
    y, below, ties = outcome.to_y(fit.response)[:, None], np.zeros(fit.nobs), np.zeros(fit.nobs)
    step, outcome = max(1, _VALUES_AT_ONCE // fit.nobs), outcome.in_lanes(fit.design.source, ())
    for first in range(0, n, step):
        draws = outcome.to_y(
            outcome.draw(
                Variates(key, first, fit.nobs, min(step, n - first)), mean=predictor, **outcome.family.others(alpha)
            )
        )
        below, ties = below + (draws < y).sum(1), ties + (draws == y).sum(1)
    shares = (below + rng.random(fit.nobs) * (ties + 1)) / (n + 1)
    return pd.Series(shares, index=fit.model.rows.frame.index, name="simulated_residuals")


def bins_along(values: Floats) -> Ints:
    """Number the rows by up to ten bins of about equal size. Equal values share a bin."""
    count = max(1, min(_MOST_BINS, len(values) // _ROWS_PER_BIN))
    edges = np.quantile(values, np.arange(1, count) / count)
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]


def check_residuals(shares: Floats, fixed_part: Floats, n: int) -> pd.DataFrame:
    """See `GLMMFit.check_residuals`."""
    rows, ordered = len(shares), np.sort(shares)
    distance = np.abs(ordered - (np.arange(rows) + 0.5) / rows).max() + 0.5 / rows
    outliers = int(((shares < 1 / (n + 1)) | (shares > n / (n + 1))).sum())
    bins = bins_along(fixed_part)
    trend = 12 * (np.bincount(bins, shares - 0.5) ** 2 / np.bincount(bins)).sum()
    tests = {
        "uniformity": (distance, special.kolmogorov(distance * np.sqrt(rows))),
        "outliers": (outliers, special.bdtrc(outliers - 1, rows, 2 / (n + 1))),
        "trend": (trend, special.chdtrc(bins.max() + 1, trend)),
    }
    table = NotedTable(list(tests.values()), index=list(tests), columns=["statistic", "p"], dtype=float)
    table.attrs["notes"] = [
        f"Uniformity is the Kolmogorov-Smirnov distance. Outliers lie outside all {n:,} draws, as "
        f"{2 * rows / (n + 1):.1f} rows would by chance. Trend is the chi-square of the mean residual in "
        f"{bins.max() + 1} bins of the fixed part."
    ]
    return table


def check_overdispersion(fit: MixedFit, observed: float, n: int, seed: Seed) -> pd.DataFrame:
    """See `GLMMFit.check_overdispersion`. Refitting allows for all that the estimates and the modes absorb."""
    whole_number("The number of simulations", n, _FEWEST_DRAWS)
    model = fit.model
    if model.outcome.is_bernoulli:
        raise ModelError(
            "A binary response cannot be overdispersed, as its mean fixes its variance. Use check_residuals."
        )
    params, estimator = fit.params, model.pipeline(frozenset())

    def refit(own: slice) -> Floats:
        responses = model.simulate(params, own.stop - own.start, seed, start=own.start)
        estimates, state = estimator.fit(Datasets(responses))
        pearson = model.outcome.pearson(
            responses,
            mean=estimator.restore(state)[0],
            **model.others(estimator.conversion.without_factors(estimates.free.T)),
        )
        return np.where(estimates.converged, (pearson**2).sum(1), np.nan)

    simulated = map_chunks(refit, n, estimator.lanes)
    simulated = simulated[~np.isnan(simulated)]
    expected = simulated.mean() if len(simulated) else np.nan
    p = ((simulated >= observed).sum() + 1) / (len(simulated) + 1)
    table = NotedTable({"observed": observed, "expected": expected, "ratio": observed / expected, "p": p}, ["Pearson"])
    table.attrs["notes"] = [
        f"The one-sided p is from {n:,} parametric bootstrap refits, of which {n - len(simulated):,} failed. A ratio "
        "well above one calls for a random effect of each row or, for Poisson counts, the negative binomial."
    ]
    return table
