"""A study's `tests`: coefficients, whole terms and named contrasts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxmix.errors import ModelError
from jaxmix.inference.alternatives import Alternative
from jaxmix.inference.contrasts import independent_rows, read_contrasts
from jaxmix.inference.uncertainty import f_tail
from jaxmix.numerics.arrays import Bools, Floats
from jaxmix.results.batch import BatchFit
from jaxmix.results.regression_batch import Question, RegressionBatch
from jaxmix.results.regression_model import RegressionModel
from jaxmix.studies import keys

Test = str | dict[str, Any]
"""The name of a coefficient or a term, or a table with a `name`, its `contrasts` and the options of its t test."""

_OPTIONS = ("alternative", "null", "margin")
_ROUNDING = 1e-10


def read_tests(stated: Any) -> bool | tuple[Test, ...]:
    """Read true, false, a name, a table of contrasts by name, or a list of names and such tables."""
    if isinstance(stated, bool):
        return stated
    tests: dict[str, Test] = {}
    for entry in keys.as_list(stated):
        if isinstance(entry, Mapping):
            own: dict[str, Test] = {name: _named(name, value) for name, value in keys.table(entry, "tests").items()}
        else:
            own = {keys.text(entry, "tests"): entry}
        for name, test in own.items():
            if tests.setdefault(name, test) != test:
                raise ModelError(f"tests has two tests named '{name}'. Rename one.")
    return tuple(tests.values())


def _named(name: str, stated: Any) -> dict[str, Any]:
    key, options = f"tests.{name}", {}
    if not name.strip():
        raise ModelError("tests has a contrast without a name. Give it one.")
    if isinstance(stated, Mapping) and "weights" in stated and not keys.is_number(stated["weights"]):
        options = keys.table(stated, key, ["weights"], _OPTIONS)
        stated = options.pop("weights")
    contrasts = []
    for weights in keys.as_list(stated.to_dict() if hasattr(stated, "to_dict") else stated):
        if not isinstance(weights, str | Mapping):
            raise ModelError(f'{key} needs weights by coefficient, such as {{ "arm[T.drug]" = 1 }}, not {stated!r}.')
        table = {weights: 1.0} if isinstance(weights, str) else keys.table(weights, key)
        contrasts.append({term: keys.number(weight, f"{key}.{term}") for term, weight in table.items()})
    if not contrasts or not all(any(weights.values()) for weights in contrasts):
        raise ModelError(f"{key} needs at least one weight that is not zero.")
    if options and len(contrasts) > 1:
        raise ModelError(f"{key} is an F test of several contrasts, so it takes no {', '.join(options)}.")
    with keys.at_key(key):
        _alternative(options)
    return {"name": name, "contrasts": contrasts, **options}


def _alternative(test: Test) -> Alternative:
    options = {} if isinstance(test, str) else test
    return Alternative.read(options.get("alternative"), options.get("null"), options.get("margin"))


def name_of(test: Test) -> str:
    return test if isinstance(test, str) else test["name"]


def _term(name: str, model: Any) -> str | None:
    """The model's term of this name, with its factors in any order."""
    terms = model.fixed_effects.design.terms if isinstance(model, RegressionModel) else ()
    factors = sorted(part.strip() for part in name.split(":"))
    return next((t.name for t in terms if t.factors and (name == t.name or factors == sorted(t.factors))), None)


def _questions(tests: Sequence[Test], model: Any, names: Sequence[str]) -> list[tuple[Test, Question]]:
    """The tests that a model with these coefficients can answer, apart from those of single coefficients."""
    found: list[tuple[Test, Question]] = []
    for test in tests if isinstance(model, RegressionModel) else ():
        if isinstance(test, str):
            found += [(test, term)] if test not in names and (term := _term(test, model)) else []
        elif all(name in names for weights in test["contrasts"] for name in weights):
            found.append((test, independent_rows(read_contrasts(names, test["contrasts"])[1])[0]))
    return found


def check_tests(tests: Sequence[Test], candidates: Collection[tuple[Any, Sequence[str]]]) -> None:
    """Refuse a test that none of the models, each given with the names of its coefficients, can answer."""
    known = dict.fromkeys(name for _, names in candidates for name in names)
    for test in tests:
        if isinstance(test, str) and test in known:
            continue
        if (name := name_of(test)) in known:
            raise ModelError(f"tests.{name} has the name of a coefficient. Give the contrast another.")
        if any(_questions([test], model, names) for model, names in candidates):
            continue
        regressions = [model for model, _ in candidates if isinstance(model, RegressionModel)]
        if isinstance(test, str):
            terms = (term.name for model in regressions for term in model.fixed_effects.design.terms if term.factors)
            keys.choice(test, "tests", known | dict.fromkeys(terms))
        elif regressions:
            for term in (term for weights in test["contrasts"] for term in weights):
                keys.choice(term, f"A coefficient in tests.{name}", known)
        raise ModelError(f"tests.{name} needs a mixed or marginalized model that has all of its coefficients.")


def answers(
    tests: Sequence[Test], batch: BatchFit, alpha: float, df: str, truth: Mapping[str, float]
) -> Iterator[tuple[str, dict[str, Floats], float]]:
    """Each term and contrast that the batch can test, with its results by quantity and its true value."""
    if not isinstance(batch, RegressionBatch) or not (asked := _questions(tests, batch.model, batch.names)):
        return
    for (test, question), answer in zip(asked, batch.answer([question for _, question in asked], df=df), strict=True):
        if (name := name_of(test)) in batch.parameters:
            raise ModelError(f"tests.{name} has the name of a parameter. Give the test another.")
        rows = batch.model.hypotheses().rows[question] if isinstance(question, str) else question
        true = _true_values(rows, np.array([truth.get(term, np.nan) for term in batch.names]))
        if isinstance(question, str) or len(rows) > 1:
            size = np.linalg.norm(true) if len(rows) else np.nan
            yield name, {"p": f_tail(*answer[2:])}, truth.get(name, float(size))
        else:
            _, p, lower, upper = batch.t_tests(answer, 1 - alpha, _alternative(test))
            results = {"estimate": answer.estimate, "se": answer.se, "p": p, "lower": lower, "upper": upper}
            yield name, results, truth.get(name, float(true[0]))


def null_holds(test: Test, true: Floats) -> Bools:
    """At which true values a rejection is an error."""
    claim = _alternative(test)
    return claim.evidence(claim.statistic(true, np.ones(()))) <= _ROUNDING * np.abs(true)


def _true_values(rows: Floats, coef: Floats) -> Floats:
    """Each contrast of the true coefficients, of which those without weight may be unknown. Rounding counts as zero."""
    terms = np.where(np.abs(rows) > _ROUNDING * np.abs(rows).max(axis=1, keepdims=True, initial=0), rows * coef, 0.0)
    total = terms.sum(1)
    return np.where(np.abs(total) <= _ROUNDING * np.abs(terms).sum(1), 0.0, total)
