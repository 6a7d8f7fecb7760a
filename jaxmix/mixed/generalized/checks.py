"""Checks of a generalized mixed model by simulation, since its plain residuals have no known distribution."""

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.mixed.generalized.estimates import GLMMEstimates
from jaxmix.mixed.generalized.prediction import effects_of
from jaxmix.mixed.solvers.equations import Equations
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
def simulate_ranks(fit: GLMMEstimates, n: int, seed: Seed) -> tuple[Floats, Ints]:
    """Rank each response among `n` draws, with ties broken at random, and count the zeros of each draw.

    All draws share one sample of the random effects from their posterior, taken as normal about the modes. That
    makes the ranks independent: new effects would leave them correlated within groups, and the modes would leave
    them too close to the middle.
    """
    whole_number("The number of simulations", n, _FEWEST_DRAWS)
    outcome, predictors, rng = fit.model.outcome, fit.predictors, generator(seed, 0, 2)
    for name, design in {"mean": fit.design, **fit.model.parts}.items():
        if name == "mean" or design.groupings:
            predictors[name] = predictors[name] + _posterior_noise(effects_of(fit, name)[0], design, rng)
    predictors = {name: own if name == "shape" else own[:, None] for name, own in predictors.items()}
    y, below, ties = outcome.to_y(fit.response)[:, None], np.zeros(fit.nobs), np.zeros(fit.nobs)
    step, outcome, zeros = max(1, _VALUES_AT_ONCE // fit.nobs), outcome.in_lanes(fit.design.source, ()), []
    for first in range(0, n, step):
        variates = Variates(stream_key(seed, 0, 3), first, fit.nobs, min(step, n - first))
        with np.errstate(all="ignore"):
            draws = outcome.to_y(outcome.draw(variates, **predictors))
        below, ties = below + (draws < y).sum(1), ties + (draws == y).sum(1)
        zeros.append((draws == 0).sum(0))
    return (below + rng.random(fit.nobs) * (ties + 1)) / (n + 1), np.concatenate(zeros)


def _posterior_noise(equations: Equations, design: MixedDesign, rng: np.random.Generator) -> Floats:
    """What one draw of the effects adds to each row's predictor at the modes."""
    noise = rng.standard_normal(len(design.source.rows))
    prior = equations.correlated(rng.standard_normal(equations.effects), rng)
    effects = prior + equations.solve(equations.matrix.T @ (noise - equations.matrix @ prior))
    groupings = design.groupings
    return equations.rows([group.codes for group in groupings], [group.values for group in groupings]) @ effects


def bins_along(values: Floats) -> Ints:
    """Number the rows by up to ten bins of about equal size. Equal values share a bin."""
    count = max(1, min(_MOST_BINS, len(values) // _ROWS_PER_BIN))
    edges = np.quantile(values, np.arange(1, count) / count)
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]


def check_residuals(fit: GLMMEstimates, n: int, seed: Seed) -> pd.DataFrame:
    """See `GLMMFit.check_residuals`."""
    shares, zeros = simulate_ranks(fit, n, seed)
    rows, ordered = len(shares), np.sort(shares)
    distance = np.abs(ordered - (np.arange(rows) + 0.5) / rows).max() + 0.5 / rows
    outliers = int(((shares < 1 / (n + 1)) | (shares > n / (n + 1))).sum())
    bins = bins_along(fit.fixed_part)
    trend = 12 * (np.bincount(bins, shares - 0.5) ** 2 / np.bincount(bins)).sum()
    tests = {
        "uniformity": (distance, special.kolmogorov(distance * np.sqrt(rows))),
        "outliers": (outliers, special.bdtrc(outliers - 1, rows, 2 / (n + 1))),
        "trend": (trend, special.chdtrc(bins.max() + 1, trend)),
    }
    notes = [
        f"Uniformity is the Kolmogorov-Smirnov distance. Outliers lie outside all {n:,} draws, as "
        f"{2 * rows / (n + 1):.1f} rows would by chance. Trend is the chi-square of the mean residual in "
        f"{bins.max() + 1} bins of the fixed part."
    ]
    # A hurdle's zeros, and those of a binary response, are fitted directly.
    if fit.family.has_zeros and not fit.model.outcome.is_bernoulli:
        observed = int((fit.response == 0).sum())
        tests["zeros"] = observed, ((zeros >= observed).sum() + 1) / (n + 1)
        notes.append(f"The draws have {zeros.mean():.1f} zeros on average, and p is one-sided, for an excess.")
    table = NotedTable(list(tests.values()), index=list(tests), columns=["statistic", "p"], dtype=float)
    table.attrs["notes"] = [" ".join(notes)]
    return table


def check_overdispersion(fit: GLMMEstimates, observed: float, n: int, seed: Seed) -> pd.DataFrame:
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
        predictors, (eta, *in_zero) = (
            model.others(estimator.conversion.without_factors(estimates.free.T)),
            estimator.restore(state),
        )
        predictors |= {"zero": predictors["zero"] + in_zero[0]} if in_zero else {}
        with np.errstate(all="ignore"):
            pearson = model.outcome.pearson(responses, mean=eta, **predictors)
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
