"""Checks of a fit, run by run."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from jaxmix.errors import JaxmixError
from jaxmix.numerics.arrays import Floats
from jaxmix.results.summary import format_value
from jaxmix.screening.experiment.split import orthonormal, without
from jaxmix.screening.results.box_cox import BoxCox, box_cox
from jaxmix.screening.results.outliers import DOUBTED_FROM, NAMED_FROM, Outliers, find_outliers
from jaxmix.screening.results.paths import Selection

_FITTED_ALONE = 1e-9
_BOX_COX_LEVEL = 0.99


class Diagnosed(Selection):
    """A fit with its residuals, leverages and outliers."""

    @cached_property
    def _basis(self) -> Floats:
        return orthonormal(self.model.runs.columns[self.positions])

    @cached_property
    def _outliers(self) -> Outliers:
        return find_outliers(self.model.runs, self.scaled)

    def _residuals(self) -> tuple[Floats, Floats, Floats]:
        """The scaled residuals e, the leverages h, and 1 − h, which is NaN where a run decides a term alone."""
        leverage = np.minimum((self._basis**2).sum(axis=0), 1.0)
        rest = np.where(leverage < 1 - _FITTED_ALONE, 1 - leverage, np.nan)
        return without(self.scaled.y, self._basis), leverage, rest

    @property
    def press(self) -> float:
        """The sum of the squared errors in predicting each run from the others, with these terms."""
        residual, _, rest = self._residuals()
        return float(((residual / rest * self.scaled.scale) ** 2).sum())

    @property
    def r2_predicted(self) -> float:
        """1 − PRESS / total sum of squares."""
        residual, _, rest = self._residuals()
        return float(1 - ((residual / rest) ** 2).sum())

    def diagnostics(self) -> pd.DataFrame:
        """One row for each run. `studentized` scales a residual by the sd of the fit without that run.

        `outlier` does not rest on the chosen terms, which can hide one: it comes from a search over models and runs.
        """
        runs, (residual, leverage, rest) = self.model.runs, self._residuals()
        rss = np.nan if self.singular else residual @ residual
        own = residual**2 / rest
        others = np.maximum(rss - own, self.scaled.floor) / (self.df - 1 or np.nan)
        columns = {
            "run": runs.numbers,
            "observed": self.response,
            "fitted": self.response - residual * self.scaled.scale,
            "residual": residual * self.scaled.scale,
            "studentized": residual / np.sqrt(others * rest),
            "leverage": leverage,
            "cooks_distance": own * leverage / rest * self.df / (rss * len(self.positions)),
            "outlier_probability": self._outliers.probability,
            "outlier": self._outliers.probability >= NAMED_FROM,
        }
        return pd.DataFrame(columns, index=runs.rows.frame.index)

    def without_runs(self, runs: int | Sequence[int]) -> Self:
        """Analyse the experiment again without some runs, given by their numbers in `diagnostics()["run"]`."""
        model = self.model.without_runs(runs)
        return model.fit(self.response[np.isin(self.model.runs.numbers, model.runs.numbers)])

    def box_cox(self, *, level: float = 0.95) -> BoxCox:
        """The power of a positive response that these terms fit best, with its interval."""
        return box_cox(self.name, self.response, self._basis, level)

    @cached_property
    def cautions(self) -> list[str]:
        """Sentences on outliers or, without any, on a response that calls for a transformation."""
        sentences = self._outlier_notes()
        if not sentences and not self.singular and self.df > 1 and self.response.min() > 0:
            check = self.box_cox(level=_BOX_COX_LEVEL)
            if not check.lower <= 1 <= check.upper:
                sentences.append(
                    f"These terms fit {check.suggestion} of '{self.name}' better (Box-Cox, p < {1 - check.level:.2f}). "
                    "Consider analysing that instead."
                )
        return sentences

    def _outlier_notes(self) -> list[str]:
        runs, (probability, excess) = self.model.runs, self._outliers
        named = np.flatnonzero(probability >= NAMED_FROM).tolist()
        if not named:
            return []
        sentences = [
            f"{runs.name_of(row).replace('r', 'R', 1)} looks like an outlier, with probability {probability[row]:.2f}: "
            f"'{self.name}' is {format_value(self.response[row])}, where the other runs suggest "
            f"{format_value(self.response[row] - excess[row])}."
            + " In a centre run, that may be curvature instead."
            * (not runs.coded[row].round().any())
            for row in named
        ]
        if doubted := np.flatnonzero((probability >= DOUBTED_FROM) & (probability < NAMED_FROM)).tolist():
            sentences.append(f"The fault may instead lie in {' or '.join(map(runs.name_of, doubted))}.")
        numbers = runs.numbers[named].tolist()
        sentences.append(
            f"The fit above includes {'them' if numbers[1:] else 'it'}.{self._terms_without(numbers)} Check the "
            f"records; without_runs({numbers}) or --leave-out {','.join(map(str, numbers))} gives the analysis without."
        )
        return [" ".join(sentences)]

    def _terms_without(self, numbers: list[int]) -> str:
        if self.model.given is not None:
            return ""
        try:
            terms = self.without_runs(numbers).terms
        except JaxmixError:
            return " The other runs cannot be analysed alone."
        found = "the same terms" if set(terms) == set(self.terms) else ", ".join(terms) or "no terms"
        return f" The other runs give {found}."
