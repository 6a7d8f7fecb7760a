"""The records by which a fit of any family enters a table or a plot."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.numerics.arrays import Floats
from jaxmix.results.response import ResponseForm
from jaxmix.results.summary import Summary

Grid = Mapping[str, Sequence[Any]]
"""The values of some predictors, by name."""


class Block(NamedTuple):
    """Rows with the columns of `Fit.table`. `ratio` names exp(estimate), where that has a name."""

    title: str
    table: pd.DataFrame
    ratio: str | None = None

    @property
    def has_df(self) -> bool:
        return bool(np.isfinite(self.table.get("df", np.inf)).any())

    def name_tests(self, df: str, is_robust: bool, plain_se: pd.Series) -> str:
        """A sentence on the tests that these options of `Fit.table` gave, for a fit whose own errors are `plain_se`."""
        tests = "Two-sided t tests" if self.has_df else "Wald z tests"
        method = {"satterthwaite": "Satterthwaite's", "kenward_roger": "Kenward and Roger's"}.get(df)
        if not (method and self.has_df):
            return f"{tests}{' with cluster-robust standard errors' * is_robust}."
        if is_robust:
            return f"{tests} with bias-reduced cluster-robust standard errors and Satterthwaite's degrees of freedom."
        if df == "satterthwaite" and not np.allclose(self.table["se"], plain_se, rtol=1e-6, atol=0, equal_nan=True):
            return f"{tests} with standard errors corrected for few clusters and {method} degrees of freedom."
        return f"{tests} by {method} method."

    def as_ratios(self) -> pd.DataFrame:
        """The standard errors are by the delta method, and the tests stay those of the logarithms."""
        with np.errstate(over="ignore", invalid="ignore"):
            ratios = {name: np.exp(self.table[name]) for name in ("estimate", "lower", "upper")}
            return self.table.assign(**ratios, se=ratios["estimate"] * self.table["se"])


class Reported(NamedTuple):
    """What a table shows of a fit. `components` has the names of `confint`, and the head of `summary` is its note."""

    blocks: Sequence[Block]
    summary: Summary
    sizes: Mapping[str, int]
    criteria: Mapping[str, float]
    components: Mapping[str, float] = {}
    notes: Sequence[str] = ()


class Observed(NamedTuple):
    """Each row's response. With `trials` it is a share of those, and with `categories` one of their numbers."""

    values: Floats
    trials: Floats | None = None
    categories: Mapping[str, float] | None = None

    @classmethod
    def of(cls, form: ResponseForm, response: Floats) -> "Observed":
        if form.trials is None:
            return cls(response, form.weights if form.categories else None, form.categories)
        shares = form.to_counts(response) / np.maximum(form.trials, 1)
        return cls(shares, form.trials * (1.0 if form.weights is None else form.weights))


class Effect(NamedTuple):
    """`curves` has `estimate`, `lower` and `upper`, indexed by the category if there are any and then by the grid.

    `observed` is None where the data have no place on the scale of the curves.
    """

    curves: pd.DataFrame
    label: str
    observed: Observed | None
    notes: Sequence[str] = ()


def is_intercept(term: str) -> bool:
    """A nominal response has one for each category, such as `low:Intercept`."""
    return term.rpartition(":")[2] == "Intercept"
