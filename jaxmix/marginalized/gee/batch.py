"""Fitting many datasets on one panel by GEE."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from jaxmix.inference.many_tests import Answer, Hypothesis
from jaxmix.inference.small_sample import is_small_sample
from jaxmix.marginalized.gee.datasets import Responses, failures, is_aliased
from jaxmix.marginalized.gee.equations import Datasets, Linearization, Solution
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.results.batch import Failure
from jaxmix.results.regression_batch import Question, RegressionBatch


class GEEBatch(RegressionBatch):
    """`se` and `vcov` are those of the plain sandwich, and `naive_se` those of the working correlation.

    The tests are a single fit's default. They cost more than the fits, and are computed when first asked for.
    """

    def __init__(self, responses: Responses) -> None:
        self.model = model = responses.model
        self._responses = responses
        total, size, failure = len(responses.y), len(model.names), responses.unusable()
        self.shares_design, self._to_coef = not responses.covariates and responses.observed is None, model.to_coef
        found = Solution(np.full((total, size), np.nan), *np.full((2, total), np.nan), *np.zeros((2, total), bool))
        both = np.full((2, total, size, size), np.nan)
        with single_threaded_blas(), np.errstate(all="ignore"):
            for now, data in responses.chunks(np.flatnonzero(failure == Failure.NONE)):
                if not self.shares_design and (aliased := is_aliased(data)).any():
                    failure[now[aliased]], now, data = Failure.ALIASED, now[~aliased], data.take(~aliased)
                if len(now):
                    solution = model.equations.solve(data)
                    failure[now] = failures(model.family, data, solution)
                    both[:, now] = model.equations.linearized(data, solution).covariances()
                    for whole, part in zip(found, solution, strict=True):
                        whole[now] = part
        fitted = failure == Failure.NONE
        for each in (*found[:3], *both):
            each[~fitted] = np.nan
        se, self.naive_se = np.sqrt(np.maximum(np.vecdot(self._to_coef @ both, self._to_coef), 0.0))
        self._solution, self._vcov = found, both[0].T
        correlation = {"alpha": found.alpha} if model.equations.working.name != "independence" else {}
        super().__init__(
            model.names,
            found.theta @ self._to_coef.T,
            se,
            loglik=np.full(total, np.nan),
            npar=size,
            nobs=model.nobs if responses.observed is None else responses.observed.sum(axis=1),
            converged=fitted,
            singular=found.singular & fitted,
            parameters={**correlation, "scale": found.scale},
            failure=failure,
        )

    def _linearizations(self) -> Iterator[tuple[Ints, Datasets, Linearization]]:
        for now, data in self._responses.chunks(np.flatnonzero(self.converged)):
            yield now, data, self.model.equations.linearized(data, self._solution.take(now))

    def _t_tests(self, rows: Floats) -> Floats:
        """The corrected standard error and the degrees of freedom of each row of weights, (2, datasets, rows)."""
        found, rows = np.full((2, len(self), len(rows)), np.nan), rows @ self._to_coef
        for now, _, own in self._linearizations() if len(rows) else ():
            found[:, now] = own.t_tests(rows)
        return found

    @cached_property
    def _of_coefficients(self) -> Floats:
        return self._t_tests(np.eye(len(self.names)))

    @property
    def df(self) -> Floats:
        return self._of_coefficients[1]

    @property
    def adjusted_se(self) -> Floats:
        return self._of_coefficients[0]

    def _answers(self, questions: Sequence[Question], kind: int | str, df: str | None) -> Floats:
        if not is_small_sample(df):
            return super()._answers(questions, kind, df)
        asked = [self._hypothesis(one, kind) if isinstance(one, str) else Hypothesis(one) for one in questions]
        answers = np.full((len(asked), len(Answer._fields), len(self)), np.nan)
        single = [index for index, one in enumerate(asked) if len(one.rows) == 1 and not one.ignored]
        rows = np.reshape([asked[index].rows for index in single], (len(single), len(self.names)))
        estimate, (se, df) = rows @ self.coef.T, self._t_tests(rows).mT
        answers[single] = np.stack([estimate, se, 1 + 0 * estimate, df, (estimate / se) ** 2], axis=1)
        joint = [index for index, one in enumerate(asked) if index not in single and len(one.rows) > one.ignored]
        for now, data, linearized in self._linearizations() if joint else ():
            for place, own in enumerate(now):
                uncertainty = linearized.uncertainty(place, self.coef[own], self._to_coef)
                for index in joint:
                    test = uncertainty.joint(self._tested(asked[index], data, place))
                    answers[index, 2:, own] = test[:3]
        return answers

    def _tested(self, hypothesis: Hypothesis, data: Datasets, place: int) -> Floats:
        """The rows of a hypothesis, made orthogonal to those that it ignores in one dataset's own X."""
        ignored, rows = np.split(hypothesis.rows, [hypothesis.ignored])
        if not len(ignored):
            return rows
        x = data.x[place % len(data.x)] * (1 if data.seen is None else data.seen[place])
        metric = self._to_coef @ np.linalg.solve(x @ x.T, self._to_coef.T @ ignored.T)
        return rows - rows @ metric @ np.linalg.solve(ignored @ metric, ignored)
