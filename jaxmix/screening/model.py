"""A screening experiment, ready to be analysed for one response or for thousands."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.frames import Data, finite, without_missing
from jaxmix.data.params import Params, check_keys, numbers
from jaxmix.errors import DataError, ModelError, SizeLimitError, listed
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.random import Seed, draw_replicates
from jaxmix.progress import in_steps
from jaxmix.results.model import Covariates, Model
from jaxmix.results.response import Pairing
from jaxmix.screening import likelihood
from jaxmix.screening.batch import ScreeningBatch
from jaxmix.screening.experiment.departures import check_no_stray_factor
from jaxmix.screening.experiment.runs import Runs
from jaxmix.screening.fit import ScreeningFit
from jaxmix.screening.plan import Plan
from jaxmix.screening.results.notes import notes
from jaxmix.screening.selection.datasets import Datasets
from jaxmix.screening.selection.options import Options
from jaxmix.screening.selection.refit import Estimates, refit
from jaxmix.screening.selection.responses import standardize
from jaxmix.screening.selection.selector import Selector

MOST_COEFFICIENTS = 10**8
_VALUES_AT_ONCE = 1 << 22
_loglik = compiled(likelihood.loglik)


class Screening(Selector, Plan):
    """The runs of a screening experiment and a method for choosing their model.

    Without `factors`, every column is one but the response, the blocks, run numbers, fake factors, remarks and further
    responses. Without `block`, a column of that name gives the blocks; `block=""` leaves them out. `leave_out` holds
    the numbers of runs to leave out. `method` is `two_stage` (the default), `forward` or `main_effects`; `terms` fits
    the named terms instead. An option that the method has no use for is refused.

    `heredity` is `none`, `weak` or `strong`; left out, it is strong in the two-stage method and none in forward
    selection. `criterion` ends forward selection, or with `p_enter` chooses along the path of the terms whose p is
    below that. `alpha_main` and `alpha_second` are the levels of the two stages, `stop="rmse"` ends stage two at the
    first F below 1, and `second_stage="forward"` makes it a forward selection. `max_terms` limits the terms of forward
    selection, or those of stage two. Where there are more than `max_subsets` subsets of a size, the search is bounded.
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
        p_enter: float | None = None,
        alpha_main: float | None = None,
        second_stage: str | None = None,
        alpha_second: float | None = None,
        stop: str | None = None,
        max_terms: int | None = None,
        max_subsets: int | None = None,
        terms: Sequence[str] | None = None,
        leave_out: int | Sequence[int] = (),
    ) -> None:
        stages = {"alpha_main": alpha_main, "second_stage": second_stage, "alpha_second": alpha_second, "stop": stop}
        limits = {"heredity": heredity, "max_terms": max_terms, "max_subsets": max_subsets}
        options = Options.of(terms is not None, method=method, criterion=criterion, p_enter=p_enter, **stages, **limits)
        super().__init__(Runs(data, response, factors, block, leave_out), options, terms)
        if self.method == "two_stage" and not self.runs.factors_named and self.split is None:
            check_no_stray_factor(self.runs)

    def fit(self, y: ArrayLike | None = None) -> ScreeningFit:
        """Choose and fit a model for the data's response, or for a new one."""
        values, runs = self._response(y), self.runs
        response = standardize(values)
        if not response.usable:
            raise DataError(
                f"The response{f' {runs.response!r}' if y is None else ''} is constant: it is {values[0]:g} in "
                "every run, so no factor has an effect to find."
            )
        chosen = self.choose(Datasets(values[None], None, runs.columns, 1))
        positions: Ints = np.flatnonzero(chosen.selected[0])
        if not len(positions):
            raise DataError(
                f"These {self.nobs} runs cannot tell the main effects of {len(runs.factors)} factors from each other"
                f"{' and from the blocks' * (runs.terms.forced > 1)}, as the two-stage method needs. "
                + " ".join([*runs.notes, "Add runs, name fewer factors, or use the method 'forward'."])
            )
        positions = positions if chosen.order is None else chosen.order[: len(positions)]
        found = likelihood.least_squares(runs.columns[positions], response.y, np.ones(len(positions), bool))
        if not np.isfinite(found.rss):
            raise DataError(f"These runs can hardly tell {listed(runs.terms.label(positions[1:]))} apart. Add runs.")
        return ScreeningFit(self, values, response, chosen, positions, found, notes(self, response, chosen, found.rss))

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
        seen = None if seen is None or seen.all() else seen
        each = self.nobs * (len(terms) + self.nobs) if settings or seen is not None else len(terms)
        step = 1 << max(_VALUES_AT_ONCE // each, 1).bit_length() - 1
        parts = []
        for rows in in_steps(total, step, "datasets"):
            data = Datasets(responses[rows], None if seen is None else seen[rows], self.runs.columns, min(total, step))
            if settings:
                data = self._with_settings(data, {name: values[rows] for name, values in settings.items()})
            chosen = self.choose(data)
            found = refit(data, chosen.selected, terms.forced, self.runs.least_runs(len(self.runs.factors)))
            parts.append((*found, chosen.exhaustive))
        *estimates, exhaustive = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        return ScreeningBatch(terms, Estimates(*estimates), exhaustive)

    def _with_settings(self, data: Datasets, settings: Mapping[str, Any]) -> Datasets:
        """Give each dataset its own columns. One with an infinite setting fails as if its response were infinite."""
        coded = self.runs.coded_with(settings, len(data.y))
        coded = coded if data.observed is None else np.where(data.observed[..., None], coded, 0.0)
        sound = np.isfinite(coded).all(axis=(1, 2))
        columns = self.runs.terms.columns(np.where(sound[:, None, None], coded, self.runs.coded), self.runs.blocks)
        return data._replace(y=np.where(sound[:, None], data.y, np.inf), columns=columns)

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
        return float(_loglik(coef, sigma, self.runs.columns, self._response(None)))

    def check_contains(self, smaller: Model, pairing: Pairing) -> None:
        if not isinstance(smaller, Screening):
            raise ModelError("The models are of different kinds, so they are not nested. Use jaxmix.compare.")
        if self.given is not None and smaller.given is not None:
            has, needs = ([model.runs.terms.names[i] for i in model.given] for model in (self, smaller))  # type: ignore[union-attr]
            if lacking := [name for name in needs if name not in has]:
                raise ModelError(f"The larger model lacks {listed(lacking)}, so they are not nested.")

    def _runs(self) -> Runs:
        return self.runs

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
