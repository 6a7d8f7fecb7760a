"""Marginal means as a table that prints with its differences."""

from typing import ClassVar, Self

import pandas as pd

from jaxmix.inference.back_transform import Inverse
from jaxmix.inference.means import Means
from jaxmix.results.summary import Summarized, Summary

_MOST_PAIRS_SHOWN = 45


class MarginalMeans(Summarized, pd.DataFrame):
    """The means, one row per level. `pairs` compares them, and prints below them."""

    _metadata: ClassVar[list[str]] = ["_means", "_notes"]
    _means: Means
    _notes: list[str]

    @classmethod
    def of(cls, means: Means, inverse: Inverse | None, notes: list[str]) -> Self:
        result = cls(means.table(inverse))
        blank = ["A blank mean needs a combination of levels that the data do not have."]
        result._means, result._notes = means, notes + blank * bool(result["estimate"].isna().any())
        return result

    @property
    def means(self) -> pd.DataFrame:
        return pd.DataFrame(self)

    @property
    def pairs(self) -> pd.DataFrame:
        """Each difference `a` − `b` with its own `p` and interval, and with those that allow for the other pairs."""
        return self._means.pairs()

    def summary(self) -> Summary:
        tables, notes, count = {"Means": self.means}, list(self._notes), self._means.pair_count
        if count > _MOST_PAIRS_SHOWN:
            notes.append(f"The {count:,} differences are in `.pairs`.")
        elif count:
            pairs = self.pairs
            hidden = ["statistic", "lower", "upper", "lower_tukey", "upper_tukey"]
            labels = list(pairs.columns[: pairs.columns.get_loc("estimate")])
            tables["Differences, a − b"] = pairs.drop(columns=hidden).set_index(labels)
        return Summary.of("Estimated marginal means", tables=tables, notes=notes)
