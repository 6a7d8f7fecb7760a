"""A screening experiment, ready to be analysed for one response or for thousands."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.frames import Data, finite, without_missing
from jaxmix.data.params import Params, check_keys, numbers
from jaxmix.errors import DataError, ModelError, SizeLimitError, listed
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import Seed, draw_replicates
from jaxmix.results.batch import Failure
from jaxmix.results.model import Covariates, Model
from jaxmix.results.response import Pairing
from jaxmix.screening.batch import Estimates, ScreeningBatch
from jaxmix.screening.experiment import planning
from jaxmix.screening.experiment.runs import Runs
from jaxmix.screening.fit import ScreeningFit
from jaxmix.screening.results.report import notes
from jaxmix.screening.selection.options import Options
from jaxmix.screening.selection.responses import Responses, standardize
from jaxmix.screening.selection.search import loglik, refit
from jaxmix.screening.selection.selector import Selector

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_COEFFICIENTS = 10**8
_VALUES_AT_ONCE = 1 << 22


class Screening(Selector):
    """The runs of a screening experiment and a method for choosing their model.

    Without `factors`, every column is one but the response, the blocks, run numbers and fake factors. Without `block`,
    a column of that name gives the blocks; `block=""` leaves them out. `method` is `two_stage` (the default), `forward`
    or `main_effects`; `terms` fits the named terms instead. An option that the method has no use for is refused.

    `heredity` is `none`, `weak` or `strong`; left out, it is strong in the two-stage method and none in forward
    selection. `criterion` ends forward selection. `alpha_main` and `alpha_second` are the levels of the two stages,
    and `stop="rmse"` ends stage two at the first F below 1. `max_terms` limits the terms of forward selection, or the
    second-order terms of stage two. Where there are more than `max_subsets` subsets of a size, the search is bounded.
    """

    def __init__(
        self,
        data: Data,
        response: str | None = None,
        factors: Sequence[str] | None = None,
        method: str | None = None,
        block: str | None = None,
        *,
        heredity: str | None = None,
        criterion: str | None = None,
        alpha_main: float | None = None,
        alpha_second: float | None = None,
        stop: str | None = None,
        max_terms: int | None = None,
        max_subsets: int | None = None,
        terms: Sequence[str] | None = None,
    ) -> None:
        levels = {"alpha_main": alpha_main, "alpha_second": alpha_second, "stop": stop}
        limits = {"heredity": heredity, "max_terms": max_terms, "max_subsets": max_subsets}
        options = Options.of(terms is not None, method=method, criterion=criterion, **levels, **limits)
        super().__init__(Runs(data, response, factors, block), options, terms)

    def fit(self, y: ArrayLike | None = None) -> ScreeningFit:
        """Choose and fit a model for the data's response, or for a new one."""
        values = self._response(y)
        data = standardize(values[None])
        if not data.usable[0]:
            raise DataError(
                f"The response{f' {self.runs.response!r}' if y is None else ''} is constant: it is {values[0]:g} in "
                "every run, so no factor has an effect to find."
            )
        chosen = self.choose(data)
        positions, found = refit(self.runs.columns, data, chosen.positions, keep_inverse=True)
        return ScreeningFit(
            self, values, data, chosen, positions[0], found, notes(self, data, chosen, float(found.rss[0]))
        )

    def _response(self, y: ArrayLike | None) -> Floats:
        if y is None:
            if self.runs.y is None:
                raise DataError(self.runs.no_response)
            return self.runs.y
        values = self.rows.align(y, "y")
        if values.ndim != 1:
            raise DataError(f"y must have shape ({self.nobs},), not {values.shape}. For several, use fit_many.")
        return finite(values.copy(), "y", self.rows.frame.index)

    def fit_many(
        self, Y: ArrayLike, *, covariates: Covariates | None = None, observed: ArrayLike | None = None
    ) -> ScreeningBatch:
        """Analyse every row of `Y`, of shape (datasets, runs).

        `covariates` gives settings of factors that differ between datasets, and `observed` the runs that each has.
        NaN marks a missing run too. A dataset fails where its response is constant or infinite, or its runs do not
        suit the method.
        """
        responses = self.rows.align(Y, "Y", leading=1)
        if responses.ndim != 2:
            raise DataError(f"Y must have shape (datasets, {self.nobs}), not {responses.shape}.")
        total, terms = len(responses), self.runs.terms
        if total * len(terms) > MOST_COEFFICIENTS:
            raise SizeLimitError(
                f"One batch can hold {MOST_COEFFICIENTS // len(terms):,} datasets of this design, not {total:,}. "
                "Analyse them in several batches."
            )
        settings, seen = self._variation(total, covariates, observed)
        seen = without_missing(seen, responses, *settings.values())
        varies = bool(settings) or (seen is not None and not seen.all())
        each = self.nobs * (len(terms) + self.nobs) if varies else len(terms)
        step = 1 << max(_VALUES_AT_ONCE // each, 1).bit_length() - 1
        parts = []
        for rows in (slice(first, first + step) for first in range(0, total, step)):
            present = None if seen is None else seen[rows]
            data, columns = standardize(responses[rows], present), None
            if varies:
                coded = self.runs.coded_with({name: v[rows] for name, v in settings.items()}, len(data.y))
                columns = terms.columns(np.where(np.isfinite(coded), coded, np.nan), self.runs.blocks)
                columns = columns if present is None else np.where(present[:, None], columns, 0.0)
                sound = np.isfinite(columns).all(axis=(1, 2))
                columns[~sound], data = self.runs.columns, data._replace(finite=data.finite & sound)
            parts.append(self._estimate(data, columns))
        return ScreeningBatch(terms, Estimates(*map(np.concatenate, zip(*parts, strict=True))))

    def _estimate(self, data: Responses, columns: Floats | None) -> Estimates:
        terms, chosen = self.runs.terms, self.choose(data, columns)
        positions, found = refit(self.runs.columns if columns is None else columns, data, chosen.positions, False)
        size = (positions >= 0).sum(axis=1)
        enough_runs = (data.runs >= self.runs.least_runs(len(self.runs.factors))) & (data.runs > size)
        causes = {
            Failure.NOT_FINITE: ~data.finite,
            Failure.TOO_FEW_ROWS: ~enough_runs,
            Failure.NO_RESIDUAL: ~data.usable,
            Failure.UNSUITED_RUNS: size < terms.forced,
            Failure.ALIASED: ~np.isfinite(found.rss),
        }
        failure = np.select(list(causes.values()), list(causes))
        converged = failure == Failure.NONE
        sigma, loglik = data.residual_summary(np.where(converged, found.rss, np.nan), size)

        def by_term(values: Any, failed: Any) -> NDArray[Any]:
            # The padding, at position −1, lands in a last column that is cut off.
            by_term = np.zeros((len(values), len(terms) + 1), values.dtype)
            np.put_along_axis(by_term, positions, values, axis=1)
            by_term[~converged] = failed
            return by_term[:, :-1]

        coef = by_term(found.coef * data.scale[:, None], np.nan)
        coef[:, 0] += data.mean
        se = by_term(np.sqrt(np.abs(found.inverse)) * sigma[:, None], np.nan)
        exact = converged & (found.rss <= data.floor)
        selected = by_term(positions >= 0, False)
        return Estimates(coef, se, selected, sigma, loglik, data.runs, failure, exact, chosen.exhaustive | ~converged)

    def _parameters(self, params: Params) -> tuple[Floats, float]:
        check_keys(params, "params", ["coef", "sigma"])
        named = params["coef"].to_dict() if isinstance(params["coef"], pd.Series) else params["coef"]
        if not isinstance(named, Mapping):
            raise ModelError(f"params['coef'] must be a dict of terms and their coded coefficients, not {named!r}.")
        coef = np.zeros(len(self.runs.terms))
        for name, value in named.items():
            position, sign = self.runs.terms.locate(name)
            coef[position] += sign * numbers(value, f"params['coef']['{name}']")
        return coef, float(numbers(params["sigma"], "params['sigma']", least=0))

    def simulate(
        self, params: Params, n: int = 1, seed: Seed = 0, *, start: int = 0, covariates: Covariates | None = None
    ) -> Floats:
        """Draw responses from `{"coef": {term: coded coefficient}, "sigma": sd}`. A term not named is zero."""
        coef, sigma = self._parameters(params)
        noise = draw_replicates(lambda rng, count: rng.standard_normal((count, self.nobs)), n, seed, start, self.nobs)
        settings, _ = self._variation(n, covariates)
        if not settings:
            return coef @ self.runs.columns + sigma * noise
        positions, coded = np.flatnonzero(coef), self.runs.coded_with(settings, n).reshape(n * self.nobs, -1)
        columns = self.runs.terms.some_columns(positions, coded, np.tile(self.runs.blocks, (n, 1)))
        return (coef[positions] @ columns).reshape(noise.shape) + sigma * noise

    def true_values(self, params: Params) -> dict[str, float]:
        """Every coefficient, `sigma`, the number of `terms`, and 1 or 0 for whether each should be `selected`."""
        coef, sigma = self._parameters(params)
        values = dict(zip(self.runs.terms.names, coef.tolist(), strict=True))
        real = {f"selected[{name}]": float(values[name] != 0) for name in list(values)[self.runs.terms.forced :]}
        return {**values, "sigma": sigma, "terms": sum(real.values()), **real}

    def loglik(self, params: Params) -> float:
        """The normal log-likelihood of the data's response."""
        coef, sigma = self._parameters(params)
        if not sigma:
            raise ModelError("params['sigma'] must be above zero for a log-likelihood.")
        return float(loglik(coef, sigma, self.runs.columns, self._response(None)))

    def check_contains(self, smaller: Model, pairing: Pairing) -> None:
        if not isinstance(smaller, Screening):
            raise ModelError("The models are of different kinds, so they are not nested. Use jaxmix.compare.")
        if self.given is not None and smaller.given is not None:
            has, needs = ([model.runs.terms.names[i] for i in model.given] for model in (self, smaller))  # type: ignore[union-attr]
            if lacking := [name for name in needs if name not in has]:
                raise ModelError(f"The larger model lacks {listed(lacking)}, so they are not nested.")

    def power(self, effect: float = 1.0, sigma: float = 1.0, alpha: float = 0.05) -> pd.DataFrame:
        """The power to detect each term whose coded coefficient is `effect`, where the noise has the sd `sigma`."""
        return planning.power(self.runs, effect, sigma, alpha)

    def correlations(self) -> pd.DataFrame:
        """The correlations between the columns of the terms."""
        return planning.correlations(self.runs)

    def plot_correlations(self) -> "Figure":
        """Draw the absolute correlations between the terms."""
        from jaxmix.screening.results.plots import plot_correlations

        return plot_correlations(self.correlations(), self.runs.terms.kinds)

    def __repr__(self) -> str:
        return f"Screening({len(self.factors)} factors, {self.nobs} runs, method={self.method!r})"


def screen(
    data: Data,
    response: str,
    factors: Sequence[str] | None = None,
    method: str | None = None,
    block: str | None = None,
    **options: Any,
) -> ScreeningFit:
    """Choose and fit the model of a screening experiment. `Screening` describes the options."""
    return Screening(data, response, factors, method, block, **options).fit()
