"""The tables that show how a model was chosen, and which others could have been."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.data.params import numbers
from jaxmix.errors import ModelError
from jaxmix.numerics.arrays import Bools, Ints
from jaxmix.results.criteria import information_criterion
from jaxmix.screening.results.regression import Regression
from jaxmix.screening.results.rivals import TIED, Subset, by_exchange, rss_of, rss_of_each_step


class Selection(Regression):
    """A fit with the steps by which its terms were chosen."""

    @cached_property
    def path(self) -> pd.DataFrame:
        """The steps of forward selection, the last of them turned down, or the best subset of each size."""
        if self.model.method == "two_stage":
            return _stage_two(self)
        return _forward_path(self, self.positions if self.steps is None else self.steps[self.steps >= 0])

    @cached_property
    def stage_one(self) -> pd.DataFrame:
        """The test of every main effect in the two-stage method."""
        self._check_two_stage("stage_one")
        return _stage_one(self)

    @property
    def error(self) -> dict[str, float]:
        """The `sigma` and `df` that fake factors and centre runs give. Without any, `sigma` is NaN."""
        self._check_two_stage("error")
        return self._error(self.steps.main.error_ss[0], int(self.model.split.error_df))

    @property
    def pooled_error(self) -> dict[str, float]:
        """The `sigma` and `df` once the inactive factors have joined the error."""
        self._check_two_stage("pooled_error")
        main = self.steps.main
        return self._error(main.pooled_ss[0], int(self.model.split.error_df + (~main.active).sum()))

    def _error(self, squares: float, df: int) -> dict[str, float]:
        variance = max(squares, self.scaled.floor[0]) / df if df else np.nan
        return {"sigma": float(self.scaled.scale[0] * np.sqrt(variance)), "df": df}

    def _check_two_stage(self, name: str) -> None:
        if self.model.method != "two_stage":
            raise NotTwoStageError(f"Only a fit by the method 'two_stage' has `{name}`.")

    def rivals(self, within: float = 0.0) -> pd.DataFrame:
        """The other models of this size that fit equally well, or within so many units of AICc."""
        return _rivals(self, float(numbers(within, "within", least=0)))


class NotTwoStageError(ModelError, AttributeError):
    """A fit by another method was asked for a result of the two stages. `hasattr` sees it as absent."""


def _forward_path(fit: Selection, order: Ints) -> pd.DataFrame:
    """One row for the start and for each term in `order`, with the terms that tied with it."""
    runs, data = fit.model.runs, fit.scaled
    terms, y = runs.terms, data.y[0]
    sizes = np.arange(terms.forced, len(order) + 1)
    steps = list(rss_of_each_step(runs.columns, y, order))
    rss = np.array([steps[size - 1][order[size - 1]] for size in sizes])
    ties: list[list[str]] = [[] for _ in sizes]
    for step in range(1, len(sizes) if fit.model.method == "forward" else 0):
        before = sizes[step] - 1
        tied = (steps[before] <= rss[step] * (1 + TIED) + data.floor[0]) & _allowed_after(fit, order[:before])
        ties[step] = terms.label(term for term in np.flatnonzero(tied).tolist() if term != order[before])
    loglik = data.residual_summary(rss, sizes)[1]
    columns = {
        "term": ["Intercept", *terms.label(order[terms.forced :])],
        "rss": rss * data.scale[0] ** 2,
        **{name.lower(): information_criterion(name, loglik, sizes + 1, fit.nobs) for name in ["AICc", "AIC", "BIC"]},
        "accepted": sizes <= len(fit.positions),
        "ties": ties,
    }
    return pd.DataFrame(columns).rename_axis("step")


def _allowed_after(fit: Selection, positions: Ints | Subset) -> Bools:
    """The terms that heredity admits beside some others."""
    terms = fit.model.runs.terms
    active = np.isin(np.arange(len(terms))[terms.main], positions)
    return np.concatenate([np.ones(terms.second.start, bool), terms.admitted(active, fit.model.options.heredity)])


def _stage_one(fit: Selection) -> pd.DataFrame:
    """Each main effect with its test against the design's error or, where there is none, the smaller effects."""
    split, main, scale = fit.model.split, fit.steps.main, fit.scaled.scale[0]
    estimate = main.estimate[0] * scale
    columns = {"estimate": estimate, "se": np.nan, "statistic": np.nan, "p": main.ranked_p[0]}
    if split.error_df:
        se = fit.error["sigma"] * np.sqrt(np.diagonal(np.linalg.inv(split.information)))
        columns |= {"se": se, "statistic": estimate / se, "p": 2 * special.stdtr(split.error_df, -abs(estimate / se))}
    return pd.DataFrame({**columns, "active": main.active[0]}, index=fit.model.runs.terms.main_names)


def _stage_two(fit: Selection) -> pd.DataFrame:
    """One row for each number of second-order terms: the best subset, its lack of fit, and the subsets it ties with."""
    model, data, terms = fit.model, fit.scaled, fit.model.runs.terms
    stages = model.choose(data, go_on=True).steps
    even, pooled = stages.main.even[0], fit.pooled_error
    chosen = tuple((fit.positions[fit.positions >= terms.second.start] - terms.second.start).tolist())
    admitted = terms.admitted(stages.main.active[0], model.options.heredity)
    rows: list[tuple[list[Subset], float]] = [([()], float(even @ even))]
    for size, lanes in enumerate([] if stages.finalists is None else stages.finalists, start=1):
        subsets = stages.candidates[lanes[:size, lanes[0] >= 0].T] - terms.second.start
        if not len(subsets):
            break
        starts = {
            start: rss_of(model.split.second, even, start) for start in set(map(tuple, np.sort(subsets).tolist()))
        }
        least = min(starts.values())
        most_rss = least * (1 + TIED) + data.floor[0]
        tied = sorted(
            by_exchange(model.split.second, even, [s for s in starts if starts[s] <= most_rss], admitted, most_rss)
        )
        rows.append(([chosen, *(s for s in tied if s != chosen)] if size == len(chosen) else tied, least))
    named = [[terms.label(term + terms.second.start for term in subset) for subset in tied] for tied, _ in rows]
    sizes, rss = np.arange(len(rows)), np.array([rss for _, rss in rows]) * data.scale[0] ** 2
    df = model.split.even_df - sizes
    ratio = rss / np.where(df > 0, df, np.nan) / pooled["sigma"] ** 2
    columns = {
        "terms": [tied[0] for tied in named],
        "rss": rss,
        "df": df,
        "F": ratio,
        "p": special.fdtrc(df, pooled["df"], ratio),
        "chosen": sizes == len(chosen),
        "exhaustive": (sizes <= 1) | (special.comb(admitted.sum(), sizes).round() <= model.options.max_subsets),
        "ties": [tied[1:] for tied in named],
    }
    return pd.DataFrame(columns).rename_axis("size")


def _rivals(fit: Selection, within: float) -> pd.DataFrame:
    """The other models of the same size that the method allows, whose AICc is at most `within` above the fit's."""
    runs, data = fit.model.runs, fit.scaled
    terms, own = runs.terms, tuple(sorted(fit.positions.tolist()))
    exchangeable, starts = np.arange(len(terms)) >= terms.forced, [own]
    if fit.model.method == "two_stage":
        exchangeable[terms.main] = False
        first_order = [term for term in own if term < terms.second.start]
        ties = fit.path.loc[len(own) - len(first_order), "ties"]
        starts += [tuple(sorted([*first_order, *map(terms.position, tie)])) for tie in ties]

    def admissible(subset: Subset) -> bool:
        return fit.model.given is not None or bool(_allowed_after(fit, subset)[list(subset)].all())

    floor = data.floor[0]
    least = max(rss_of(runs.columns, data.y[0], own), floor)
    most_rss = least * np.exp(min(within / fit.nobs, 700)) * (1 + TIED) + floor
    found = by_exchange(runs.columns, data.y[0], starts, exchangeable, most_rss, admissible)
    found.pop(own, None)
    rss = np.array(list(found.values()))
    tied = np.abs(rss - least) <= least * TIED + floor
    columns = {
        "terms": [terms.label(subset[terms.forced :]) for subset in found],
        "drops": [terms.label(term for term in own if term not in subset) for subset in found],
        "adds": [terms.label(term for term in subset if term not in own) for subset in found],
        "rss": rss * data.scale[0] ** 2,
        "delta_aicc": np.where(tied, 0.0, fit.nobs * np.log(np.maximum(rss, floor) / least)),
        "tied": tied,
    }
    return pd.DataFrame(columns, index=pd.RangeIndex(1, len(found) + 1, name="rival"))
