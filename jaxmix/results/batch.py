"""The result of fitting many datasets."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from jaxmix.errors import listed
from jaxmix.inference.wald import Wald, wald
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.results.criteria import information_criterion
from jaxmix.results.summary import Summarized, Summary


class Failure(IntEnum):
    """Why a dataset of a batch has no answer. A study's folder stores the numbers, so they must stay."""

    NONE = 0
    NOT_CONVERGED = 1
    NOT_FINITE = 2
    NO_RESIDUAL = 3
    TOO_FEW_ROWS = 4
    ALIASED = 5
    COLLINEAR = 6
    SEPARATED = 7
    IMPOSSIBLE_VALUE = 8
    POOR_DRAWS = 9
    UNSUITED_RUNS = 10
    UNIDENTIFIED = 11
    EMPTY_CATEGORY = 12
    WRONG_LEVEL = 13


REASONS = {
    Failure.NONE: "",
    Failure.NOT_CONVERGED: "the optimizer did not converge",
    Failure.NOT_FINITE: "a value or the likelihood is not finite",
    Failure.NO_RESIDUAL: "the response is constant or fitted exactly",
    Failure.TOO_FEW_ROWS: "too few rows are left",
    Failure.ALIASED: "the predictors are aliased",
    Failure.COLLINEAR: "a variable is constant or collinear with others",
    Failure.SEPARATED: "the predictors separate the response",
    Failure.IMPOSSIBLE_VALUE: "the response has a value that its family cannot take",
    Failure.POOR_DRAWS: "the chains or resamples did not pass their checks",
    Failure.UNSUITED_RUNS: "the runs that are left do not suit the method",
    Failure.UNIDENTIFIED: "the rows that are left cannot tell the variances apart",
    Failure.EMPTY_CATEGORY: "no row has one of the response's categories",
    Failure.WRONG_LEVEL: "a column varies within groups where the model takes it as constant, or the reverse",
}


class BatchFit(Summarized):
    """Arrays with one row per dataset. `coef` and `se` have one column for each of `names`.

    `parameters` holds the other estimates by name, such as variances, each of shape (datasets,). `df` gives the
    degrees of freedom of the t tests, or a function that computes them when a test is first asked for. `failure`
    holds a `Failure` for each dataset. A batch that was fitted `on_device` is tested there too.

    `estimable`, of the shape of `coef`, is false where a dataset does not determine what a name means in the model, as
    with an empty cell. That coefficient is NaN or, as in the dataset's single fit, stands for something else.
    """

    notes: Sequence[str] = ()
    approximation: Any = None
    """Where a family chooses one for each dataset's likelihood, their names."""
    joint_tests: Mapping[str, Floats] = MappingProxyType({})
    """The p-values of the model's `joint_tests`."""
    # What `put` replaces: arrays of shape (datasets,), those of the shape of `coef`, and dicts like `parameters`.
    per_dataset: ClassVar[tuple[str, ...]] = ("loglik", "nobs", "sample_size", "converged", "singular", "failure")
    per_term: ClassVar[tuple[str, ...]] = ("coef", "se")
    per_parameter: ClassVar[tuple[str, ...]] = ("parameters",)

    def __init__(
        self,
        names: Sequence[str],
        coef: Floats,
        se: Floats,
        *,
        loglik: Floats,
        npar: ArrayLike,
        nobs: ArrayLike,
        converged: Bools,
        singular: Bools,
        parameters: Mapping[str, NDArray[Any]] | None = None,
        df: Floats | None = None,
        sample_size: ArrayLike | None = None,
        failure: Ints | None = None,
        on_device: bool = False,
    ) -> None:
        self.names, self.coef, self.se, self.loglik = tuple(names), coef, se, loglik
        self.npar: Any = npar
        self.nobs: Any = nobs
        self.sample_size: Any = nobs if sample_size is None else sample_size
        self.converged, self.singular = converged, singular
        self.parameters = dict(parameters or {})
        self.estimable: Bools = np.broadcast_to(True, coef.shape)
        self._df, self._on_device = df, on_device
        self.failure = np.where(converged, Failure.NONE, Failure.NOT_CONVERGED) if failure is None else failure

    def __len__(self) -> int:
        return len(self.converged)

    @cached_property
    def labels(self) -> pd.Index:
        """The datasets' names, which are their numbers unless they came as the columns of a frame."""
        return pd.RangeIndex(len(self), name="dataset")

    def put(self, which: Ints, refit: Self, estimable: Bools | None = None) -> None:
        """Replace some fits by those of `refit`, whose model may lack terms, so that only some are `estimable`."""
        for name in [*self.per_dataset, *(["npar"] if np.ndim(self.npar) or np.any(refit.npar != self.npar) else [])]:
            self._place(name, which, getattr(refit, name))
        for name in self.per_term:
            self._place(name, which, self._by_name(refit, getattr(refit, name)))
        for name in self.per_parameter:
            self._place_by_key(name, which, getattr(refit, name))
        self._place("estimable", which, refit.estimable if estimable is None else estimable)

    def fail(self, which: Ints, failure: Failure) -> None:
        """Take back the fits of some datasets."""
        blanks = dict.fromkeys(["loglik", *self.per_term], np.nan)
        for name, value in {**blanks, "converged": False, "singular": False, "failure": failure}.items():
            self._place(name, which, value)
        for name in self.per_parameter:
            self._place_by_key(name, which, {})

    def _placed(self, whole: Any, which: Ints, part: Any) -> NDArray[Any]:
        """Arrays are copied first, since they may be views of the estimator's own."""
        whole = np.array(np.broadcast_to(whole, (len(self), *np.shape(whole)[1:])))
        whole[which] = part
        return whole

    def _place(self, name: str, which: Ints, part: Any) -> None:
        setattr(self, name, self._placed(getattr(self, name), which, part))

    def _place_by_key(self, name: str, which: Ints, parts: Mapping[str, Any]) -> None:
        wholes = getattr(self, name).items()
        setattr(self, name, {key: self._placed(whole, which, parts.get(key, np.nan)) for key, whole in wholes})

    def _by_name(self, refit: Self, values: Floats) -> Floats:
        """A refit's columns in this batch's order, with NaN for those that it dropped."""
        places = [refit.names.index(name) if name in refit.names else -1 for name in self.names]
        return np.concatenate([values, np.full((len(values), 1, *values.shape[2:]), np.nan)], axis=1)[:, places]

    @property
    def reason(self) -> NDArray[Any]:
        """Why each dataset failed, in words, or "" where it did not."""
        return np.array([REASONS[failure] for failure in Failure], object)[self.failure]

    @property
    def failure_notes(self) -> list[str]:
        """A sentence on each reason for which datasets failed, and on coefficients that some cannot estimate."""
        counts = np.bincount(self.failure)
        notes = [f"{n:,} failed because {REASONS[Failure(code)]}." for code, n in enumerate(counts) if code and n]
        if (lacking := self.converged[:, None] & ~self.estimable).any():
            names = listed(np.array(self.names)[lacking.any(0)])
            notes.append(
                f"{lacking.any(1).sum():,} datasets cannot estimate some of {names}, which are left out there."
            )
        return notes

    @property
    def df(self) -> Floats | None:
        return self._df

    def criterion(self, name: str) -> Floats:
        """An information criterion by name: AIC, AICc, BIC or GIC."""
        return information_criterion(name, self.loglik, self.npar, np.maximum(self.sample_size, 1))

    @property
    def aic(self) -> Floats:
        return self.criterion("AIC")

    @property
    def bic(self) -> Floats:
        return self.criterion("BIC")

    def contains(self, smaller: "BatchFit") -> Any:
        """Where this batch's model contains that of `smaller`, for models that choose their terms by the data."""
        return True

    def tests(self, level: float = 0.95) -> Wald:
        """The statistic, p-value and interval of every coefficient, each of the shape of `coef`."""
        return wald(self.coef, self.se, self.df, level, self._on_device)

    @property
    def p(self) -> Floats:
        return self.tests().p

    def to_frame(self, tests: bool = False, level: float = 0.95) -> pd.DataFrame:
        """One row per dataset. With `tests`, also each coefficient's statistic and interval."""
        found = self.tests(level)
        by_term = {"coef": self.coef, "se": self.se, **(found._asdict() if tests else {"p": found.p})}
        columns = {f"{kind}[{name}]": v[:, i] for kind, v in by_term.items() for i, name in enumerate(self.names)}
        totals = {name: getattr(self, name) for name in ["loglik", "aic", "bic", "converged", "singular"]}
        return pd.DataFrame({**columns, **self.parameters, **totals, "reason": self.reason}, self.labels)

    def summary(self) -> Summary:
        """The counts of failed and singular fits, and the spread of the estimates among those that converged."""
        coef = np.where(self.estimable, self.coef, np.nan)
        estimates = pd.DataFrame({**dict(zip(self.names, coef.T, strict=True)), **self.parameters}, dtype=float)
        moments = estimates[self.converged].agg(["mean", "std", "min", "max"]).T.rename(columns={"std": "sd"})
        facts = {"Failed": int((~self.converged).sum()), "Singular": int(self.singular.sum())}
        tables, notes = {"Estimates of the converged fits": moments}, [*self.notes, *self.failure_notes]
        return Summary.of(f"Fits of {len(self):,} datasets", facts, tables, notes)
