"""A screening experiment, ready to be analysed for one response or for thousands."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.data.frames import Data, finite
from jaxmix.data.params import Params, check_keys, numbers
from jaxmix.errors import DataError, ModelError, SizeLimitError, listed
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.numerics.random import Seed, draw_replicates
from jaxmix.results.model import Covariates, Model
from jaxmix.results.response import Pairing
from jaxmix.screening.batch import Estimates, ScreeningBatch
from jaxmix.screening.experiment import planning
from jaxmix.screening.experiment.runs import Runs
from jaxmix.screening.experiment.split import Split, orthonormal, split_design, why_no_split
from jaxmix.screening.fit import ScreeningFit
from jaxmix.screening.selection.options import Options
from jaxmix.screening.selection.responses import Responses, standardize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxmix.screening.selection.search import Chosen

MOST_COEFFICIENTS = 10**8
_VALUES_AT_ONCE = 1 << 22


class Screening(Model):
    """The runs of a screening experiment and a method for choosing their model.

    Without `factors`, every column is one but the response, run numbers, fake factors and a column `block`, which
    then gives the blocks. `method` is `two_stage`, `forward` or `main_effects`; `terms` fits the named terms instead.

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
        method: str = "two_stage",
        block: str | None = None,
        *,
        heredity: str | None = None,
        criterion: str = "AICc",
        alpha_main: float = 0.05,
        alpha_second: float = 0.2,
        stop: str = "f_test",
        max_terms: int | None = None,
        max_subsets: int = 1_000_000,
        terms: Sequence[str] | None = None,
    ) -> None:
        if heredity is None:
            heredity = "strong" if method == "two_stage" else "none"
        self.options = Options(method, heredity, criterion, alpha_main, alpha_second, stop, max_terms, max_subsets)
        self.runs = Runs(data, response, factors, block)
        self.rows = self.runs.rows
        if terms is None and method == "main_effects":
            terms = self.factors
        self.given = None if terms is None else self._estimable(terms)

    @property
    def factors(self) -> list[str]:
        """The names of the factors."""
        return [factor.name for factor in self.runs.factors]

    @property
    def method(self) -> str:
        """The method, which is `given` where other terms than the main effects were named."""
        if self.given is None:
            return self.options.method
        return "main_effects" if self.given.tolist() == list(range(self.runs.terms.second.start)) else "given"

    @cached_property
    def split(self) -> Split:
        """The parts of the response that the two-stage method works on."""
        split = split_design(self.runs.columns, self.runs.terms)
        if split is None:
            cause = why_no_split(self.runs.columns, self.runs.terms, self.rows.frame.index)
            raise DataError(" ".join([cause, *self.rows.notes]))
        return split

    def with_terms(self, terms: Sequence[str]) -> "Screening":
        """The same runs with a model of the named terms."""
        model = copy(self)
        vars(model)["given"] = self._estimable(terms)
        return model

    def _estimable(self, terms: Sequence[str]) -> Ints:
        positions = self.runs.terms.positions(terms)
        if len(positions) >= self.nobs:
            raise ModelError(f"Too few runs: {len(positions)} coefficients need more than the {self.nobs} there are.")
        for size in range(2, len(positions) + 1):
            if len(orthonormal(self.runs.columns[positions[:size]])) < size:
                raise ModelError(
                    f"These runs cannot tell '{self.runs.terms.names[positions[size - 1]]}' from the terms before it. "
                    "Fit fewer terms, or let the method 'forward' choose among them."
                )
        return positions

    def fit(self, y: ArrayLike | None = None) -> ScreeningFit:
        """Choose and fit a model for the data's response, or for a new one."""
        from jaxmix.screening.selection.search import refit

        values = self._response(y)
        data = standardize(values[None])
        if not data.usable[0]:
            raise DataError(
                f"The response{f' {self.runs.response!r}' if y is None else ''} is constant: it is {values[0]:g} in "
                "every run, so no factor has an effect to find."
            )
        chosen = self.choose(data)
        positions, found = refit(self.runs.columns, data, chosen.positions, keep_inverse=True)
        return ScreeningFit(self, values, data, chosen, positions[0], found)

    def _response(self, y: ArrayLike | None) -> Floats:
        if y is None:
            if self.runs.y is None:
                raise DataError(self.runs.no_response)
            return self.runs.y
        values = self.rows.align(y, "y")
        if values.ndim != 1:
            raise DataError(f"y must have shape ({self.nobs},), not {values.shape}. For several, use fit_many.")
        return finite(values.copy(), "y", self.rows.frame.index)

    def choose(self, data: Responses, columns: Floats | None = None, go_on: bool = False) -> "Chosen":
        """Run the method on scaled responses. `columns` gives each dataset a design of its own."""
        from jaxmix.screening.selection.search import Chosen, select_forward, select_two_stage

        terms, total = self.runs.terms, len(data.y)
        if self.given is not None:
            return Chosen(np.tile(self.given, (total, 1)), np.ones(total, bool))
        if self.method == "forward":
            return select_forward(self.runs.columns if columns is None else columns, data, terms, self.options)
        if columns is None:
            return select_two_stage(self.split, data, terms, self.options, go_on)
        splits, possible = self._splits(columns)
        if splits is None:
            return Chosen(np.full((total, 1), -1), np.ones(total, bool))
        chosen = select_two_stage(splits, data, terms, self.options)
        return chosen._replace(positions=np.where(possible[:, None], chosen.positions, -1))

    def _splits(self, columns: Floats) -> tuple[Split | None, Bools]:
        """Split each distinct design once. Another's split stands in where there is none."""
        keys = [design[: self.runs.terms.second.start].tobytes() for design in columns]
        distinct = dict(zip(keys, columns, strict=True))
        splits = {key: split for key, design in distinct.items() if (split := split_design(design, self.runs.terms))}
        possible = np.array([key in splits for key in keys])
        if not splits:
            return None, possible
        stand_in = next(iter(splits.values()))
        return Split(*map(np.array, zip(*(splits.get(key, stand_in) for key in keys), strict=True))), possible

    def fit_many(
        self, Y: ArrayLike, *, covariates: Covariates | None = None, observed: ArrayLike | None = None
    ) -> ScreeningBatch:
        """Analyse every row of `Y`, of shape (datasets, runs).

        `covariates` gives settings of factors that differ between datasets, and `observed` the runs that each has.
        A dataset fails where its response is constant or not finite, or its runs do not suit the method.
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
                columns[~sound], data = self.runs.columns, data._replace(usable=data.usable & sound)
            parts.append(self._estimate(data, columns))
        return ScreeningBatch(terms, Estimates(*map(np.concatenate, zip(*parts, strict=True))))

    def _estimate(self, data: Responses, columns: Floats | None) -> Estimates:
        from jaxmix.screening.selection.search import refit

        terms, chosen = self.runs.terms, self.choose(data, columns)
        positions, found = refit(self.runs.columns if columns is None else columns, data, chosen.positions, False)
        size = (positions >= 0).sum(axis=1)
        enough_runs = (data.runs >= self.runs.least_runs(len(self.runs.factors))) & (data.runs > size)
        converged = data.usable & enough_runs & (size >= terms.forced) & np.isfinite(found.rss)
        sigma, loglik = data.residual_summary(np.where(converged, found.rss, np.nan), size)

        def by_term(values: Any, failed: Any) -> NDArray[Any]:
            # The padding, at position −1, lands in a last column that is cut off.
            spread = np.zeros((len(values), len(terms) + 1), values.dtype)
            np.put_along_axis(spread, positions, values, axis=1)
            spread[~converged] = failed
            return spread[:, :-1]

        coef = by_term(found.coef * data.scale[:, None], np.nan)
        coef[:, 0] += data.mean
        se = by_term(np.sqrt(np.abs(found.inverse)) * sigma[:, None], np.nan)
        exact = converged & (found.rss <= data.floor)
        selected = by_term(positions >= 0, False)
        return Estimates(coef, se, selected, sigma, loglik, data.runs, converged, exact, chosen.exhaustive | ~converged)

    def _parameters(self, params: Params) -> tuple[Floats, float]:
        check_keys(params, "params", ["coef", "sigma"])
        named = params["coef"].to_dict() if isinstance(params["coef"], pd.Series) else params["coef"]
        if not isinstance(named, Mapping):
            raise ModelError(f"params['coef'] must be a dict of terms and their coded coefficients, not {named!r}.")
        coef = np.zeros(len(self.runs.terms))
        for name, value in named.items():
            coef[self.runs.terms.position(name)] += numbers(value, f"params['coef']['{name}']")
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
        from jaxmix.screening.selection.search import loglik

        coef, sigma = self._parameters(params)
        if not sigma:
            raise ModelError("params['sigma'] must be above zero for a log-likelihood.")
        return loglik(coef, sigma, self.runs.columns, self._response(None))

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
    method: str = "two_stage",
    block: str | None = None,
    **options: Any,
) -> ScreeningFit:
    """Choose and fit the model of a screening experiment. `Screening` describes the options."""
    return Screening(data, response, factors, method, block, **options).fit()
