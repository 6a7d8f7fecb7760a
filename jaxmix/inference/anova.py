"""Type II and III tests of the fixed terms.

The hypotheses are stated on one column for every level of every factor, so no contrast coding enters them. A term's
hypothesis is free of the terms that do not contain it, and orthogonal to the hypotheses of those that do: in the
space of the data for type II, and in that of the cell parameters for type III.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.errors import listed
from jaxmix.formula.bases import Basis
from jaxmix.formula.coding import Coded
from jaxmix.formula.evaluation import Evaluator
from jaxmix.formula.terms import parse_terms
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.inference.uncertainty import JointTest
from jaxmix.numerics.arrays import Floats

_RANK = 1e-9
_CENTRED = ("center(", "scale(", "poly(")


class _Term(NamedTuple):
    """`columns` are all the term's cells times its covariates, on the orthonormal basis of X.

    `kept` and `lost` count the term's coefficients and its aliased columns.
    """

    name: str
    factors: frozenset[str]
    covariates: frozenset[str]
    columns: Floats
    kept: int
    lost: int


class TermHypotheses(NamedTuple):
    """Each term's rows of weights on the coefficients, of which a term that the others explain has none."""

    rows: dict[str, Floats]
    notes: list[str]


def term_hypotheses(fixed: FixedEffects, third: bool) -> TermHypotheses:
    """Those of type III, or else of type II."""
    terms = _terms(fixed)
    rows: dict[str, Floats] = {term.name: np.zeros((0, len(fixed.names))) for term in terms if term.factors}
    # A term that lost all its columns is not in the fitted model, so it takes nothing from the others' tests.
    terms = [term for term in terms if term.kept]
    rows |= {name: own @ fixed.basis.r for name, own in _hypotheses(terms, third)}
    return TermHypotheses(rows, _notes(rows, terms if third else []))


def anova(hypotheses: Mapping[Any, Floats], notes: list[str], test: Callable[[Floats], JointTest]) -> pd.DataFrame:
    """Apply `test` to each hypothesis, by its label. One without rows has `num_df` 0."""
    tests = {
        name: test(rows) if len(rows) else JointTest(0, np.nan, np.nan, np.nan) for name, rows in hypotheses.items()
    }
    table = pd.DataFrame(list(tests.values()), index=pd.Index(list(tests)), columns=list(JointTest._fields))
    blank = [name for name, test in tests.items() if test.num_df and np.isnan(test.p)]
    table.attrs["notes"] = notes + [f"There are too few groups for this method to test {listed(blank)}."] * bool(blank)
    table.index.names = [*table.index.names[:-1], "term"]
    return table


def _notes(rows: dict[str, Floats], third: list[_Term]) -> list[str]:
    """Explain the blanks, and what a reader of a type III table of the terms `third` could mistake."""
    at_zero = {
        covariate
        for term, other in permutations(third, 2)
        if term.factors and term.factors <= other.factors
        for covariate in other.covariates - term.covariates
        if not covariate.startswith(_CENTRED)
    }
    sentences = {
        "The data cannot tell {} from the other terms.": [name for name, own in rows.items() if not len(own)],
        "Terms that interact with {} are tested where that is zero. If zero means nothing, centre it.": sorted(at_zero),
        "{} lost aliased columns, as from empty cells, so type III tests cover only what the data estimate.": [
            term.name for term in third if term.lost
        ],
    }
    return [sentence.format(listed(names)) for sentence, names in sentences.items() if names]


def _hypotheses(terms: list[_Term], third: bool) -> Iterator[tuple[str, Floats]]:
    """Yield each term but the intercept with the rows of its hypothesis, as weights on the orthonormal basis of X."""
    for term in terms:
        if not term.factors:
            continue
        # Type III tests a factor where the covariates are zero, so its products with them do not contain it.
        contains = [
            term.factors <= other.factors and (not third or term.covariates == other.covariates) for other in terms
        ]
        others = [other.columns for other, inside in zip(terms, contains, strict=True) if not inside]
        size = len(term.columns)
        with_term, without = _free_of(others, size), _free_of([*others, term.columns], size)
        overlap = without.T @ with_term
        if third:
            cells = np.hstack([other.columns for other, inside in zip(terms, contains, strict=True) if inside])
            overlap = np.linalg.qr(cells.T @ without)[0].T @ (cells.T @ with_term)
        rows = np.linalg.svd(overlap)[2][len(overlap) :] @ with_term.T
        # The denominator df depend on the rows chosen. Rows that are orthonormal on the cells treat all levels alike.
        rows = np.linalg.solve(np.linalg.qr(term.columns.T @ rows.T).R.T, rows)
        yield term.name, rows


def _free_of(blocks: list[Floats], size: int) -> Floats:
    """An orthonormal basis of the vectors that are orthogonal to all the columns."""
    columns = np.hstack([np.zeros((size, size)), *blocks])
    length = np.linalg.norm(columns, axis=0)
    axes, sizes, _ = np.linalg.svd(columns / np.where(length > 0, length, 1.0), full_matrices=False)
    return axes[:, sizes < _RANK]


def _terms(fixed: FixedEffects) -> list[_Term]:
    design, frame, aliased = fixed.design, fixed.frame, fixed.aliased
    evaluator = Evaluator(frame, dict(design.levels), dict(design.states))
    constant = np.ones((len(frame), 1))

    def coordinates(columns: Floats) -> Floats:
        return fixed.basis.q.T @ fixed.whiten(columns)

    terms = [_Term("Intercept", frozenset(), frozenset(), coordinates(constant), 1, 0)] * fixed.adds_intercept
    for term, nodes in zip(design.terms, parse_terms(design.expression.text), strict=True):
        columns, covariates = constant, set()
        for node in nodes:
            value = evaluator.term_factor(node)
            if isinstance(value, Coded):
                own: Floats = np.eye(len(value.factor.levels))[value.factor.codes]
            else:
                own = value.columns.T if isinstance(value, Basis) else value[:, None]
                covariates.add(str(node))
            columns = (columns[:, :, None] * own[:, None]).reshape(len(frame), -1)
        lost = sum(design.names[column] in aliased for column in term.columns)
        variables = frozenset(map(str, nodes)), frozenset(covariates)
        terms.append(_Term(term.name, *variables, coordinates(columns), len(term.columns) - lost, lost))
    return terms
