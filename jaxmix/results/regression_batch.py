"""Contrasts and F tests for a batch of fits of a regression."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxmix.errors import DataError, ModelError, suggestion
from jaxmix.inference.adjustments import NAMES, adjusted, read_adjustment
from jaxmix.inference.alternatives import Alternative
from jaxmix.inference.contrasts import independent_rows, read_contrasts
from jaxmix.inference.many_tests import Answer, Covariances, Hypotheses, Hypothesis, Pairs, symmetric_places
from jaxmix.inference.small_sample import Adjustment, RatioReference, is_small_sample
from jaxmix.inference.uncertainty import f_tail, hotelling_denominator
from jaxmix.inference.wald import Wald, wald
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.results.batch import BatchFit
from jaxmix.results.noted import NotedTable

_VALUES_AT_ONCE = 1 << 22

type Question = str | Floats
"""A term's name, or rows of weights on the coefficients that are tested together."""

Reduce = Callable[[slice, Covariances], Floats]
"""Maps some datasets and their covariances to an array that has them on its last axis."""


class RegressionBatch(BatchFit):
    """Fits of a `RegressionModel`. The coefficients are `_to_coef` @ γ.

    A family keeps the covariance of γ in `_vcov`, with the datasets last, or else overrides `_covariances`. One
    that was fitted by ML has its `_adjustment` for few clusters too. `df="asymptotic"` gives large-sample tests.
    A dataset that was fitted again, perhaps without some columns, is answered by the batch of that refit.
    """

    model: Any
    _to_coef: Floats
    _vcov: Floats
    _refits: tuple[tuple[Ints, Self], ...] = ()
    _fit_one: Callable[[int, Any], Any] | None = None
    shares_design = True
    """Whether every dataset has the model's own rows and predictors."""

    def _covariances(self, pairs: Pairs, reduce: Reduce) -> Floats:
        """Join what `reduce` makes of the covariances, a chunk of datasets at a time."""
        step = max(1, _VALUES_AT_ONCE // (len(pairs.first) * len(self.names)))
        chunks = (slice(first, min(first + step, len(self))) for first in range(0, len(self), step))
        return np.concatenate([reduce(own, Covariances(pairs.of(self._vcov[..., own]))) for own in chunks], axis=-1)

    @cached_property
    def _adjustment(self) -> Adjustment | None:
        return None

    def _covariances_of_tests(self, pairs: Pairs, reduce: Reduce, df: str | None) -> Floats:
        if not is_small_sample(df):
            return self._covariances(pairs, lambda some, found: reduce(some, Covariances(found.values)))
        if (adjustment := self._adjustment) is None:
            return self._covariances(pairs, reduce)

        def adjusted(some: slice, _: Covariances) -> Floats:
            slopes = np.array([pairs.of(slope[..., some]) for slope in adjustment.slopes])
            return reduce(some, Covariances(pairs.of(adjustment.vcov[..., some]), slopes))

        return self._covariances(pairs, adjusted)

    @cached_property
    @np.errstate(all="ignore")
    def _adjusted_errors(self) -> Floats:
        """The standard error and the degrees of freedom of each coefficient's test, (2, terms, datasets)."""

        def own() -> Floats:
            if (adjustment := self._adjustment) is None:
                return np.array([self.se.T, np.full(self.se.T.shape, np.inf)])
            each = np.arange(len(self.names))
            variances, *slopes = map(Pairs(self._to_coef, each, each).of, [adjustment.vcov, *adjustment.slopes])
            return np.array([np.sqrt(variances), hotelling_denominator((slopes / variances)[:, None, None])[0]])

        def again(_: Ints, refit: Self) -> Floats:
            return self._by_name(refit, refit._adjusted_errors.T).T

        return self._gathered((2, len(self.names)), own, again)

    @property
    def adjusted_se(self) -> Floats:
        """The standard errors that the default tests use, where `se` has the plain ones."""
        return self._adjusted_errors[0].T if self._is_adjusted else self.se

    @property
    def df(self) -> Floats | None:
        return self._adjusted_errors[1].T if self._is_adjusted else self._df

    @property
    def _is_adjusted(self) -> bool:
        return self._adjustment is not None or any(refit._is_adjusted for _, refit in self._refits)

    def tests(self, level: float = 0.95, df: str | None = None) -> Wald:
        se, degrees = (self.adjusted_se, self.df) if is_small_sample(df) else (self.se, None)
        return wald(self.coef, se, degrees, level, self._on_device)

    def ratio_reference(self, rows: Floats) -> RatioReference | None:
        """For the likelihood ratio of some contrasts, unless the tests are those of large samples."""

        def own() -> Floats:
            if self._adjustment is None or not len(rows):
                return np.full((len(RatioReference._fields), len(self)), np.nan)
            return np.array(RatioReference.of(rows @ self._to_coef, self._vcov, self._adjustment))

        def again(which: Ints, refit: Self) -> Floats:
            return np.array(refit.ratio_reference(self._translated(rows, which, refit)) or np.nan)

        return (
            RatioReference(*self._gathered((len(RatioReference._fields),), own, again)) if self._is_adjusted else None
        )

    def name_datasets(self, labels: pd.Index, fit_one: Callable[[int, Any], Any]) -> None:
        """`fit_one` gives the single fit of a dataset, from its position and its name."""
        self.labels, self._fit_one = labels.rename("dataset"), fit_one

    def __getitem__(self, name: Any) -> Any:
        """The full fit of one response of `fit_each`."""
        if self._fit_one is None:
            raise ModelError("Only a batch from fit_each keeps its responses. For one dataset, use model.fit(Y[i]).")
        if name not in self.labels:
            raise DataError(f"The batch has no response '{name}'. {suggestion(name, self.labels)}")
        return self._fit_one(self.labels.get_loc(name), name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.labels)

    def put(self, which: Ints, refit: Self, estimable: Bools | None = None) -> None:
        super().put(which, refit, estimable)
        self._refits += ((which, refit),)

    def _translated(self, rows: Floats, which: Ints, refit: Self) -> Floats:
        """The same contrasts on a refit's coefficients, or none of them if it cannot estimate all."""
        if refit.names == self.names:
            return rows
        kept = [name in refit.names and self.estimable[which[0], i] for i, name in enumerate(self.names)]
        translated = rows @ np.equal.outer(self.names, refit.names)
        return translated[:0] if rows[:, np.logical_not(kept)].any() else translated

    def _gathered(self, shape: tuple[int, ...], own: Callable[[], Floats], again: Callable[..., Floats]) -> Floats:
        """Join this batch's `own` values and those `again` of each refit, with NaN for the fits that failed."""
        is_own = self.converged.copy()
        for which, _ in self._refits:
            is_own[which] = False
        values = own() if is_own.any() else np.empty((*shape, len(self)))
        for which, refit in self._refits:
            values[..., which] = again(which, refit)
        return values if self.converged.all() else np.where(self.converged, values, np.nan)

    def answer(self, questions: Sequence[Question], type: int | str = 3, df: str | None = None) -> list[Answer]:
        """Test all the questions in one pass over the datasets."""
        return [Answer(*fields) for fields in self._answers(questions, type, df)]

    def _answers(self, questions: Sequence[Question], kind: int | str, df: str | None) -> Floats:
        def own() -> Floats:
            asked = [self._hypothesis(one, kind) if isinstance(one, str) else Hypothesis(one) for one in questions]
            if not any(len(one.rows) for one in asked):
                return np.full((len(asked), len(Answer._fields), len(self)), np.nan)
            tests, needs_gram = Hypotheses(asked, self._to_coef), any(one.ignored for one in asked)

            def reduce(some: slice, found: Covariances) -> Floats:
                return tests.answers(self.coef[some].T, found, self._gram(some) if needs_gram else None)

            return self._covariances_of_tests(tests.pairs, reduce, df)

        def again(which: Ints, refit: Self) -> Floats:
            asked = [one if isinstance(one, str) else self._translated(one, which, refit) for one in questions]
            return refit._answers(asked, kind, df)

        return self._gathered((len(questions), len(Answer._fields)), own, again)

    def _hypothesis(self, term: str, kind: int | str) -> Hypothesis:
        rows = self.model.hypotheses(kind).rows
        if kind in (3, "III") or self.shares_design:
            return Hypothesis(rows[term])
        factors = {own.name: set(own.factors) for own in self.model.fixed_effects.design.terms}
        larger = [own for name, own in rows.items() if factors[name] > factors[term]]
        return Hypothesis(np.vstack([*larger, rows[term]]), sum(map(len, larger)))

    def _gram(self, some: slice) -> Floats:
        """X'X of some datasets, on the columns of γ."""
        raise NotImplementedError

    def t_tests(self, answer: Answer, level: float, alternative: Alternative | None = None) -> Wald:
        """The test and the interval of one contrast."""
        df = None if np.isinf(answer.den_df).any() else answer.den_df
        return (alternative or Alternative()).test(answer.estimate, answer.se, df, level, self._on_device)

    def contrast(
        self,
        weights: Any,
        *,
        alternative: str | None = None,
        null: float | None = None,
        margin: Any = None,
        adjust: str | None = "fdr",
        level: float = 0.95,
        df: str | None = None,
    ) -> pd.DataFrame:
        """Estimate and test weighted sums of the coefficients, with a row for each dataset and contrast.

        `p_adjusted` allows for the number of datasets, within each contrast. The intervals are not adjusted.
        """
        labels, rows = read_contrasts(self.names, weights, self.model.fixed_effects.aliased)
        claim, method = Alternative.read(alternative, null, margin), read_adjustment(adjust)
        tables = []
        for answer in self.answer(list(rows[:, None]), df=df):
            tests = self.t_tests(answer, level, claim)
            columns = {"estimate": answer.estimate, "se": answer.se, "df": answer.den_df}
            tables.append(columns | {name: getattr(tests, name) for name in ["lower", "upper", "statistic", "p"]})
        return self._long("contrast", labels, tables, method, claim.sentence())

    def joint_test(self, weights: Any, *, adjust: str | None = "fdr", df: str | None = None) -> pd.DataFrame:
        """Each dataset's F test that several contrasts, or coefficients by name, are all zero."""
        rows = independent_rows(read_contrasts(self.names, weights, self.model.fixed_effects.aliased)[1])[0]
        return self._long(None, [""], map(_f_test, self.answer([rows], df=df)), read_adjustment(adjust), [])

    def anova(self, type: int | str = 3, *, adjust: str | None = "fdr", df: str | None = None) -> pd.DataFrame:
        """The F test of each fixed term, with a row for each dataset and term.

        `p_adjusted` allows for the number of datasets, within each term.
        """
        (rows, notes), method = self.model.hypotheses(type), read_adjustment(adjust)
        if not rows:
            raise ModelError("The fixed part has only an intercept, so there is no term to test.")
        return self._long("term", list(rows), map(_f_test, self.answer(list(rows), type, df)), method, notes)

    def _long(self, name: str | None, labels: list[Any], tables: Any, method: str, notes: list[str]) -> pd.DataFrame:
        """Interleave the columns of each label, so that a dataset's rows stand together."""
        tables = [table | {"p_adjusted": adjusted(table["p"], method)} for table in tables]
        front = {"dataset": self.labels.repeat(len(labels))}
        front |= {name: pd.Index(labels).take(np.tile(np.arange(len(labels)), len(self)))} if name else {}
        table = NotedTable(front | {key: np.column_stack([own[key] for own in tables]).ravel() for key in tables[0]})
        within = f" of each {name}" * bool(name)
        said = [f"p_adjusted is by {NAMES[method]}, among the datasets' tests{within}."] * (method != "none")
        table.attrs["notes"] = [*notes, *said, *self.failure_notes]
        return table

    @cached_property
    def vcov(self) -> Floats:
        """The covariance of each dataset's coefficients, (datasets, terms, terms)."""
        size = len(self.names)

        def own() -> Floats:
            pairs = Pairs(self._to_coef, *np.tril_indices(size))
            return self._covariances(pairs, lambda _, found: found.values)[symmetric_places(size)]

        def again(_: Ints, refit: Self) -> Floats:
            return self._by_name(refit, self._by_name(refit, refit.vcov).mT).T

        return self._gathered((size, size), own, again).T


def _f_test(answer: Answer) -> dict[str, Floats]:
    return {"num_df": answer.num_df, "den_df": answer.den_df, "f": answer.f, "p": f_tail(*answer[2:])}
