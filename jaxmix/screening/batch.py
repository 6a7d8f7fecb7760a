"""The result of analysing many experiments on one design."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxmix.inference.wald import Wald, check_level, wald
from jaxmix.numerics.arrays import Bools
from jaxmix.results.batch import BatchFit
from jaxmix.results.summary import Summary
from jaxmix.screening.experiment.terms import Terms
from jaxmix.screening.selection.refit import Estimates

_MOST_SHOWN = 30


class ScreeningBatch(BatchFit):
    """Every term of the design has a column, and `selected` says where it was chosen.

    A term left out is estimated as zero: its standard error is 0, its p-value is 1 and its interval is the point 0.
    `singular` marks exact fits, and `exhaustive` is false where the search over subsets was bounded.
    """

    def __init__(self, terms: Terms, estimates: Estimates, exhaustive: Bools) -> None:
        self._terms = terms
        self.selected, self.sigma, size = estimates.selected, estimates.sigma, estimates.size
        self.exhaustive = exhaustive | (estimates.failure > 0)
        choices = {f"selected[{terms.names[j]}]": self.selected[:, j] for j in range(terms.forced, len(terms))}
        super().__init__(
            terms.names,
            estimates.coef,
            estimates.se,
            loglik=estimates.loglik,
            npar=size + 1,
            nobs=estimates.runs,
            converged=estimates.failure == 0,
            failure=estimates.failure,
            singular=estimates.exact,
            parameters={"sigma": self.sigma, "terms": np.maximum(size - terms.forced, 0), **choices},
            df=np.broadcast_to(
                np.where(estimates.failure, np.nan, estimates.runs - size)[:, None], self.selected.shape
            ),
        )

    @property
    def terms(self) -> list[list[str]]:
        """The chosen terms of each dataset."""
        return [self._terms.label(np.flatnonzero(row)[self._terms.forced :]) for row in self.selected]

    def found(self, terms: Iterable[str], exactly: bool = True) -> Bools:
        """Where the chosen terms are these, or with `exactly=False` include these. A failed fit found nothing."""
        wanted = np.isin(np.arange(len(self.names)), self._terms.positions(terms))
        return np.asarray((self.selected == wanted if exactly else self.selected[:, wanted]).all(axis=1))

    def contains(self, smaller: BatchFit) -> Bools:
        assert isinstance(smaller, ScreeningBatch)
        places = pd.Index(self.names).get_indexer(smaller.names)
        return np.asarray(((self.selected[:, places] & (places >= 0)) >= smaller.selected).all(axis=1))

    def tests(self, level: float = 0.95) -> Wald:
        """The tests of the chosen terms. A term left out is not rejected."""
        assert self.df is not None
        check_level(level)
        left_out = np.where(self.converged[:, None], np.zeros(self.coef.shape), np.nan)
        tests = Wald(left_out.copy(), left_out + 1, left_out.copy(), left_out)
        # A t quantile costs far more than a test, so it is computed once for each number of degrees of freedom.
        for df in np.unique(self.df[self.converged, 0]):
            own = np.flatnonzero(self.selected & (self.df == df))
            for whole, part in zip(tests, wald(self.coef.take(own), self.se.take(own), df, level), strict=True):
                whole.put(own, part)
        return tests

    def summary(self) -> Summary:
        """How often each term was chosen, and its mean estimate when it was."""
        facts: dict[str, object] = {"Failed": int((~self.converged).sum()), "Exact fits": int(self.singular.sum())}
        times = self.selected.sum(axis=0)
        table = pd.DataFrame(
            {
                "share chosen": times / max(self.converged.sum(), 1),
                "mean when chosen": np.where(self.selected, self.coef, 0).sum(axis=0) / np.maximum(times, 1),
            },
            index=list(self.names),
        ).iloc[self._terms.forced :]
        table = table[table["share chosen"] > 0].sort_values("share chosen", ascending=False, kind="stable")
        notes = self.failure_notes
        if len(table) > _MOST_SHOWN:
            notes.append(f"{len(table) - _MOST_SHOWN} terms that were chosen less often are not shown.")
        if not self.exhaustive.all():
            notes.append(f"In {(~self.exhaustive).sum():,} datasets the subsets were too many to search them all.")
        tables = {"Terms of the fits that did not fail": table.head(_MOST_SHOWN).round(4)} if len(table) else {}
        return Summary.of(f"Analyses of {len(self):,} experiments", facts, tables, notes)
