"""The tables that show how a model was chosen, and which others could have been."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.data.params import numbers
from jaxmix.errors import ModelError
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.results.criteria import information_criterion
from jaxmix.screening.experiment.split import Split
from jaxmix.screening.results.regression import Regression
from jaxmix.screening.results.rivals import TIED, Subset, by_exchange, rss_of, rss_of_each_step
from jaxmix.screening.selection.datasets import Datasets
from jaxmix.screening.selection.two_stage import Stages, beside_first_order

CLOSE = 2.0
"""Models within this much AICc count as rivals."""


class Selection(Regression):
    """A fit with the steps by which its terms were chosen."""

    @property
    def by_subsets(self) -> bool:
        """Whether the last terms were chosen as a best subset, as opposed to one at a time."""
        return self.chosen.order is None

    @property
    def split(self) -> Split | None:
        """The split that the two stages tested against, or None if that was a working model."""
        return None if self.chosen.stages.first.main is None else self.model.split

    @cached_property
    def path(self) -> pd.DataFrame:
        """The steps of forward selection, the last of them turned down, or the best subset of each size."""
        if self.chosen.order is not None:
            return _forward_path(self, self.chosen.order)
        data = Datasets(self.response[None], None, self.model.runs.columns, 1)
        return _stage_two(self, self.model.choose(data, go_on=True).stages)

    @cached_property
    def path_taken(self) -> pd.DataFrame:
        """`path` without the sizes of subset past the chosen one, which can take far longer to search."""
        return _stage_two(self, self.chosen.stages) if self.by_subsets else self.path

    @cached_property
    def stage_one(self) -> pd.DataFrame:
        """The test of every main effect in the two-stage method."""
        self._check_two_stage("stage_one")
        return _stage_one(self)

    @property
    def error(self) -> dict[str, float]:
        """The `sigma` and `df` that fake factors and centre runs give, or outside a fold-over the working model.

        Without any, `sigma` is NaN.
        """
        self._check_two_stage("error")
        first, split = self.chosen.stages.first, self.split
        if split is None:
            return self._error(first.working.error_ss, first.working.error_df)
        return self._error(first.main.error_ss, split.error_df)

    @property
    def pooled_error(self) -> dict[str, float]:
        """The `sigma` and `df` once the inactive factors have joined the error."""
        self._check_two_stage("pooled_error")
        first, split = self.chosen.stages.first, self.split
        if split is None:
            return self._error(first.working.pooled_ss, first.working.pooled_df)
        return self._error(first.main.pooled_ss, split.error_df + (~first.main.active).sum())

    def _error(self, squares: float, df: Any) -> dict[str, float]:
        variance = max(squares, self.scaled.floor) / df if df > 0 else np.nan
        return {"sigma": float(self.scaled.scale * np.sqrt(variance)), "df": int(df)}

    def _check_two_stage(self, name: str) -> None:
        if self.model.method != "two_stage":
            raise NotTwoStageError(f"Only a fit by the method 'two_stage' has `{name}`.")

    def rivals(self, within: float = 0.0) -> pd.DataFrame:
        """The other models of this size that fit equally well, or within so many units of AICc."""
        return _rivals(self, float(numbers(within, "within", least=0)))


class NotTwoStageError(ModelError, AttributeError):
    """A fit by another method was asked for a result of the two stages. `hasattr` sees it as absent."""


def _forward_path(fit: Selection, order: Ints) -> pd.DataFrame:
    """One row for the start and for each further term in `order`, with the terms that tied with it."""
    runs, data, is_second_stage = fit.model.runs, fit.scaled, fit.model.method == "two_stage"
    terms = runs.terms
    start = int((fit.positions < terms.second.start).sum()) if is_second_stage else terms.forced
    sizes = np.arange(start, len(order) + 1)
    steps = list(rss_of_each_step(runs.columns, data.y, order))
    rss: Floats = np.stack(steps)[sizes - 1, order[sizes - 1]]
    ties: list[list[str]] = [[] for _ in sizes]
    for step in range(1, len(sizes) if fit.model.given is None else 0):
        before = start + step - 1
        tied = (steps[before] <= rss[step] * (1 + TIED) + data.floor) & _allowed_after(fit, order[:before])
        tied[: terms.second.start if is_second_stage else 0] = False
        ties[step] = terms.label(term for term in np.flatnonzero(tied).tolist() if term != order[before])
    loglik, df = data.residual_summary(rss, sizes)[1], fit.nobs - sizes
    drop: Floats = -np.diff(rss, prepend=np.nan)
    gain: Floats = drop.clip(0) / rss.clip(data.floor)
    columns: dict[str, Any] = {
        "term": ["Main effects" if is_second_stage else "Intercept", *terms.label(order[start:])],
        "rss": rss * data.scale**2,
        **({"p": special.fdtrc(1, df, gain * df)} if fit.model.options.p_enter else {}),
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
    """Each main effect with its test against the design's error, the smaller effects, or the working model's error."""
    split, first, scale = fit.split, fit.chosen.stages.first, fit.scaled.scale
    if split is None:
        estimate, se, df = first.working.estimate * scale, np.sqrt(first.working.variance) * scale, first.working.df
    else:
        estimate, df = first.main.estimate * scale, split.error_df
        se = fit.error["sigma"] * np.sqrt(np.diagonal(np.linalg.inv(split.information)))
    p = 2 * special.stdtr(df, -abs(estimate / se)) if np.all(df) else first.main.ranked_p
    columns: dict[str, Any] = {"estimate": estimate, "se": se, "statistic": estimate / se, "p": p}
    if split is not None and not split.error_df:
        working = first.working
        columns["p_working"] = special.fdtrc(1, working.df, working.estimate**2 / working.variance)
    terms = fit.model.runs.terms
    return pd.DataFrame({**columns, "active": first.first_order[terms.main]}, index=terms.main_names)


def _stage_two(fit: Selection, stages: Stages) -> pd.DataFrame:
    """One row for each number of second-order terms: the best subset, its lack of fit, and the subsets it ties with.

    In a fold-over, `rss` and `df` are those of the even part. Elsewhere they are the whole fit's, and hold the error.
    """
    model, data, terms, first = fit.model, fit.scaled, fit.model.runs.terms, stages.first
    pooled, all_columns = fit.pooled_error, model.runs.columns
    if fit.split is None:
        before, df = all_columns[: terms.second.start], fit.nobs - first.first_order.sum()
        second, y = beside_first_order(all_columns[terms.second], data.y, before, first.first_order, terms.forced)
    else:
        second, y, df = fit.split.second, first.even, fit.split.even_df
    chosen = tuple((fit.positions[fit.positions >= terms.second.start] - terms.second.start).tolist())
    admitted = terms.admitted(first.first_order[terms.main], model.options.heredity)
    rows: list[tuple[list[Subset], float]] = [([()], float(y @ y))]
    for size, lanes in enumerate([] if stages.finalists is None else stages.finalists, start=1):
        subsets = lanes[:size, lanes[0] >= 0].T
        if not len(subsets):
            break
        starts = {start: rss_of(second, y, start) for start in set(map(tuple, np.sort(subsets).tolist()))}
        least = min(starts.values())
        most_rss = least * (1 + TIED) + data.floor
        tied = sorted(by_exchange(second, y, [s for s in starts if starts[s] <= most_rss], admitted, most_rss))
        rows.append(([chosen, *(s for s in tied if s != chosen)] if size == len(chosen) else tied, least))
    named = [[terms.label(term + terms.second.start for term in subset) for subset in tied] for tied, _ in rows]
    sizes, rss = np.arange(len(rows)), np.array([rss for _, rss in rows]) * data.scale**2
    error_df = pooled["df"] if fit.split is None else 0
    lack_df = df - sizes - error_df
    lack: Floats = rss / pooled["sigma"] ** 2 - error_df
    ratio = lack.clip(0) / np.where(lack_df > 0, lack_df, np.nan)
    columns: dict[str, Any] = {
        "terms": [tied[0] for tied in named],
        "rss": rss,
        "df": df - sizes,
        "F": ratio,
        "p": special.fdtrc(lack_df, pooled["df"], ratio),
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
    if fit.by_subsets:
        first_order = [term for term in own if term < terms.second.start]
        ties = fit.path_taken.loc[len(own) - len(first_order), "ties"]
        starts += [tuple(sorted([*first_order, *map(terms.position, tie)])) for tie in ties]

    def admissible(subset: Subset) -> bool:
        return fit.model.given is not None or bool(_allowed_after(fit, subset)[list(subset)].all())

    floor = data.floor
    least = max(rss_of(runs.columns, data.y, own), floor)
    most_rss = least * np.exp(min(within / fit.nobs, 700)) * (1 + TIED) + floor
    found = by_exchange(runs.columns, data.y, starts, exchangeable, most_rss, admissible)
    found.pop(own, None)
    rss = np.array(list(found.values()))
    tied = np.abs(rss - least) <= least * TIED + floor
    columns: dict[str, Any] = {
        "terms": [terms.label(subset[terms.forced :]) for subset in found],
        "drops": [terms.label(term for term in own if term not in subset) for subset in found],
        "adds": [terms.label(term for term in subset if term not in own) for subset in found],
        "rss": rss * data.scale**2,
        "delta_aicc": np.where(tied, 0.0, fit.nobs * np.log(np.maximum(rss, floor) / least)),
        "tied": tied,
    }
    return pd.DataFrame(columns, index=pd.RangeIndex(1, len(found) + 1, name="rival"))
