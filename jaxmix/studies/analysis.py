"""What is computed from each replicate, and the chunk of results that it gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmix.errors import ModelError
from jaxmix.numerics.arrays import Floats
from jaxmix.results.batch import BatchFit
from jaxmix.results.criteria import PENALTIES
from jaxmix.results.regression_batch import RegressionBatch
from jaxmix.studies import keys, methods, questions
from jaxmix.studies.nested import Nested


class Column(NamedTuple):
    """One number of a replicate, such as ("M1", "se", "Days") or ("M1", "criterion", "AIC")."""

    model: str
    quantity: str
    term: str = ""


class Chunk(NamedTuple):
    """The results of consecutive replicates. `values` is (columns, replicates); `true` is NaN where not known."""

    columns: list[Column]
    values: Floats
    true: Floats

    @property
    def answers(self) -> list[Column]:
        """The columns that all chunks of a scenario must share. An older chunk does not say why a fit failed."""
        return [column for column in self.columns if column.quantity != "failure"]


class Analysis(NamedTuple):
    """`tests` is true for every coefficient, or lists some, and terms and contrasts."""

    criteria: tuple[str, ...]
    tests: bool | tuple[questions.Test, ...]
    alpha: float
    lrt: tuple[Nested, ...]
    df: str

    @property
    def listed(self) -> tuple[questions.Test, ...]:
        return () if isinstance(self.tests, bool) else self.tests

    def df_of(self, batch: BatchFit) -> str:
        return methods.df_of(methods.kind_of(batch.model) if isinstance(batch, RegressionBatch) else "other", self.df)

    @property
    def test_names(self) -> list[str]:
        return [*map(questions.name_of, self.listed), *(pair.term for pair in self.lrt)]


def read_analysis(stated: Mapping[str, Any], candidates: Sequence[str]) -> Analysis:
    named = keys.texts(stated.get("criteria", []), "criteria")
    criteria = [keys.choice(name, "criteria", [*PENALTIES, "cAIC"]) for name in named]
    if criteria and len(candidates) < 2:
        raise ModelError("criteria choose among models, so candidates must name two or more.")
    pairs = []
    for entry in keys.as_list(stated.get("lrt", [])):
        pair = Nested(**keys.table(entry, "lrt", ["smaller", "larger"], ["boundary"]))
        keys.choice(pair.smaller, "lrt.smaller", candidates)
        keys.choice(pair.larger, "lrt.larger", candidates)
        keys.flag(False if pair.boundary is None else pair.boundary, "lrt.boundary")
        pairs.append(pair)
    tests = questions.read_tests(stated.get("tests", True))
    alpha = keys.probability(stated.get("alpha", 0.05), "alpha")
    df = keys.choice(stated.get("df", "satterthwaite"), "df", ["satterthwaite", "asymptotic"])
    return Analysis(tuple(criteria), tests, alpha, tuple(dict.fromkeys(pairs)), df)


def analyse(
    analysis: Analysis,
    batches: Mapping[str, BatchFit],
    comparable: Mapping[str, BatchFit],
    p_values: Mapping[Nested, Floats],
    true_values: Callable[[str, BatchFit], Mapping[str, float]],
) -> Chunk:
    """Gather a chunk from each candidate's fits. Criteria come from the `comparable` ones."""
    questions.check_tests(
        analysis.listed,
        [(getattr(batch, "model", None), [*batch.names, *batch.joint_tests]) for batch in batches.values()],
    )
    truth = {name: dict(true_values(name, batch)) for name, batch in batches.items()}
    found: dict[Column, Any] = {}
    for name, batch in batches.items():
        found |= {Column(name, quantity, term): v for quantity, term, v in _estimates(batch, analysis)}
        answers = questions.answers(analysis.listed, batch, analysis.alpha, analysis.df_of(batch), truth[name])
        for term, results, value in answers:
            found |= {Column(name, quantity, term): values for quantity, values in results.items()}
            truth[name][term] = value
        for criterion in analysis.criteria:
            with keys.at_key("criteria"):
                values = comparable[name].criterion(criterion)
            found[Column(name, "criterion", criterion)] = np.where(comparable[name].converged, values, np.nan)
    found |= {Column(pair.larger, "p", pair.term): p for pair, p in p_values.items()}

    values = np.empty((len(found), len(next(iter(batches.values())))))
    for row, column in zip(values, found.values(), strict=True):
        row[:] = column
    true = [truth[c.model].get(c.term, np.nan) if c.quantity in ("estimate", "p") else np.nan for c in found]
    return Chunk(list(found), values, np.array(true, float))


def _estimates(batch: BatchFit, analysis: Analysis) -> Iterator[tuple[str, str, Any]]:
    for quantity in ["converged", "singular", "loglik", "nobs", "failure"]:
        yield quantity, "", getattr(batch, quantity)
    tested = [name for name in batch.names if analysis.tests is True or name in analysis.listed]
    options = {"df": analysis.df_of(batch)} if isinstance(batch, RegressionBatch) else {}
    tests = batch.tests(1 - analysis.alpha, **options) if tested else None
    for index, name in enumerate(batch.names):
        by_quantity = {"estimate": batch.coef, "se": batch.se}
        by_quantity |= {quantity: getattr(tests, quantity) for quantity in ["p", "lower", "upper"] if name in tested}
        estimable = batch.estimable[:, index]
        for quantity, values in by_quantity.items():
            yield quantity, name, values[:, index] if estimable.all() else np.where(estimable, values[:, index], np.nan)
    yield from (("p", name, p) for name, p in batch.joint_tests.items() if name in analysis.listed)
    for name, values in batch.parameters.items():
        if name not in batch.names and np.ndim(values) == 1 and values.dtype.kind in "biuf":
            yield "estimate", name, values
