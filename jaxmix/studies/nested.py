"""A study's likelihood-ratio tests, which are those of `jaxmix.lrt`."""

import copy
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmix.errors import ModelError
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square, chi_square_mixture
from jaxmix.numerics.arrays import Floats
from jaxmix.results.alignment import check_same_sizes
from jaxmix.results.batch import BatchFit
from jaxmix.results.coefficient_ratio import CoefficientRatio
from jaxmix.results.comparison import batch_likelihood_ratio
from jaxmix.results.model import Model
from jaxmix.results.regression_model import RegressionModel
from jaxmix.results.response import Pairing
from jaxmix.studies import keys
from jaxmix.studies.methods import df_of


class Nested(NamedTuple):
    """Two candidates for a likelihood-ratio test. `boundary` is None where the models are to tell."""

    smaller: str
    larger: str
    boundary: bool | None = None

    @property
    def term(self) -> str:
        return f"LRT against {self.smaller}"


def comparable(models: Iterable[Model]) -> tuple[list[Model], list[str]]:
    """Bring models of one design to likelihoods that can be compared, with notes on what that took."""
    rivals = list(models)
    pairs = [model.comparable_with(rivals) for model in rivals]
    for index, model in enumerate(rivals):
        for other in rivals[:index]:
            check_same_sizes(model.response_form, other.response_form, model.nobs)
    return [model for model, _ in pairs], [note for _, note in pairs if note]


def on_one_footing(own: Sequence[BatchFit], refit: Callable[[], list[BatchFit]]) -> list[BatchFit]:
    """Comparable likelihoods: a dataset's `own` where those share an approximation, and else those of `refit`."""
    if not own or any(batch.approximation is None for batch in own):
        return refit()
    shared = np.all([batch.approximation == own[0].approximation for batch in own], axis=0)
    if shared.all():
        return list(own)
    mixed = [copy.copy(batch) for batch in refit()]
    for batch, kept in zip(mixed, own, strict=True):
        batch.loglik = np.where(shared, kept.loglik, batch.loglik)
        batch.converged = np.where(shared, kept.converged, batch.converged)
    return mixed


class NestedTest:
    """One pair's test on one design. Each null distribution is made once, whichever chunk asks first."""

    def __init__(self, pair: Nested, smaller: Model, larger: Model, df: str) -> None:
        self._pair, self._pairing = pair, Pairing(np.arange(larger.nobs))
        self._refusal = f"lrt: '{pair.larger}' must contain '{pair.smaller}'"
        with keys.at_key(self._refusal):
            (self.smaller, self.larger), self.notes = comparable([smaller, larger])
            self.larger.check_contains(self.smaller, self._pairing)
        if getattr(larger, "npar", np.inf) <= getattr(smaller, "npar", 0):
            raise ModelError(f"{self._refusal} and have more parameters.")
        self._ratios: dict[int, CoefficientRatio | None] = {}
        self._is_small_sample, self._candidate = pair.boundary is None and df_of("lrt", df) != "asymptotic", larger
        self._by_df: dict[int, NullDistribution | None] = {}
        self._by_scenario: dict[int, NullDistribution] = {}
        self._lock = threading.Lock()

    @property
    def is_of_coefficients(self) -> bool:
        """Whether `df` may change the test: it has no stated `boundary`, and the larger model has more coefficients."""
        models = [model for model in (self.smaller, self.larger) if isinstance(model, RegressionModel)]
        sizes = [len(model.fixed_effects.names) for model in models]
        return self._pair.boundary is None and len(sizes) == 2 and sizes[0] < sizes[1]

    def _coefficient_ratio(self, df: int) -> CoefficientRatio | None:
        """The test, if the models differ in so many coefficients and in nothing else."""
        if self._is_small_sample and df not in self._ratios:
            # The candidate itself is fitted anyway, and may be the linear model by REML.
            self._ratios[df] = CoefficientRatio.between(self._candidate, self.smaller, self._pairing, df)
        return self._ratios.get(df)

    def p(
        self,
        smaller: BatchFit,
        larger: BatchFit,
        fit: Callable[[Model], BatchFit],
        scenario: int,
        bootstrap: Callable[[], NullDistribution],
    ) -> Any:
        """The p-value of each replicate. One whose larger model fits worse has none: that is no non-rejection."""
        statistic = batch_likelihood_ratio(smaller, larger)
        if np.ndim(larger.npar) == np.ndim(smaller.npar) == 0 and larger.npar <= smaller.npar:
            raise ModelError(f"{self._refusal} and have more parameters.")
        p: Floats = np.full(len(statistic), np.nan)
        dfs = np.where(np.isnan(statistic), 0, np.subtract(larger.npar, smaller.npar))
        for df in np.unique(dfs[dfs > 0]).tolist():
            with self._lock:
                ratio = self._coefficient_ratio(df)
            if ratio:
                p[dfs == df] = ratio.of_batch(larger, ratio.restricted and fit(ratio.restricted), statistic)[dfs == df]
                continue
            with self._lock:
                if df not in self._by_df:
                    self._by_df[df] = self._null_distribution(df)
                if self._by_df[df] is None and scenario not in self._by_scenario:
                    self._by_scenario[scenario] = bootstrap()
                p[dfs == df] = (self._by_df[df] or self._by_scenario[scenario]).p(statistic[dfs == df])
        return p

    def _null_distribution(self, df: int) -> NullDistribution | None:
        if self._pair.boundary is None:
            return self.larger.null_distribution(self.smaller, self._pairing, df, seed=0)
        return chi_square_mixture(df) if self._pair.boundary else chi_square(df)
