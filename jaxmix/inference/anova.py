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
from scipy.linalg import solve_triangular

from jaxmix.data import conditioning
from jaxmix.errors import listed
from jaxmix.formula.bases import Basis
from jaxmix.formula.coding import Coded
from jaxmix.formula.evaluation import Evaluator
from jaxmix.formula.terms import parse_terms
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.inference.uncertainty import JointTest
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.progress import counted

_RANK = 1e-9
_NO_WEIGHT = 1e-12
_VALUES_AT_ONCE = 1 << 22
_CENTRED = ("center(", "scale(", "poly(")


class _Term(NamedTuple):
    """`columns` are all the term's cells times its covariates, on the orthonormal basis of X.

    `kept` are the positions of the term's coefficients, and `lost` counts its aliased columns.
    """

    name: str
    factors: frozenset[str]
    covariates: frozenset[str]
    columns: Floats
    kept: list[int]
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
    rows |= {name: own @ fixed.basis.r for name, own in _hypotheses(terms, fixed.basis, third)}
    return TermHypotheses(rows, _notes(rows, terms if third else []))


def anova(hypotheses: Mapping[Any, Floats], notes: list[str], test: Callable[[Floats], JointTest]) -> pd.DataFrame:
    """Apply `test` to each hypothesis, by its label. One without rows has `num_df` 0."""
    tests = {
        name: test(rows) if len(rows) else JointTest(0, np.nan, np.nan, np.nan)
        for name, rows in counted(hypotheses.items(), "tests")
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


def _hypotheses(terms: list[_Term], basis: conditioning.Basis, third: bool) -> Iterator[tuple[str, Floats]]:
    """Yield each term but the intercept with the rows of its hypothesis, as weights on the orthonormal basis of X."""
    if not terms:
        return
    cells = np.hstack([term.columns for term in terms])
    length = np.linalg.norm(cells, axis=0)
    length[length == 0] = 1.0
    of_cell, of_coef = np.repeat(np.arange(len(terms)), [term.columns.shape[1] for term in terms]), _owners(terms)
    r, r_inverse = basis.r, basis.r_inverse
    # Which coefficients each cell is made of.
    uses = np.abs(r_inverse @ cells) * np.linalg.norm(r, axis=0)[:, None] > _NO_WEIGHT * length
    for index, term in enumerate(counted(terms, "terms")):
        if not term.factors:
            continue
        # Type III tests a factor where the covariates are zero, so its products with them do not contain it.
        contains = np.array(
            [term.factors <= other.factors and (not third or term.covariates == other.covariates) for other in terms]
        )
        free = _free_of_the_others(r, r_inverse, contains[of_coef])
        # Where a lower term is absent or aliased, the other terms' cells span more than their coefficients do.
        if (beyond := uses[contains[of_coef]].any(0) & ~contains[of_cell]).any():
            spanned = _span(free.T @ cells[:, beyond] / length[beyond])
            free = free @ np.linalg.qr(spanned, "complete").Q[:, spanned.shape[1] :]
        rows = _span(free.T @ term.columns / length[of_cell == index])
        if third and 0 < rows.shape[1] < len(rows):
            # With G the weights on the cells, (G G')⁻¹ takes the rows to those orthogonal to the rest on the cells.
            root = np.linalg.qr(cells[:, contains[of_cell]].T @ free, "r")
            rows = solve_triangular(root, np.linalg.qr(solve_triangular(root, rows, trans="T")).Q)
        rows = free @ rows
        # The denominator df depend on the rows chosen. Rows that are orthonormal on the cells treat all levels alike.
        yield term.name, np.linalg.solve(np.linalg.qr(term.columns.T @ rows, "r").T, rows.T)


def _owners(terms: list[_Term]) -> Ints:
    """The term of each coefficient."""
    owners = np.empty(sum(len(term.kept) for term in terms), int)
    for index, term in enumerate(terms):
        owners[term.kept] = index
    return owners


def _free_of_the_others(r: Floats, r_inverse: Floats, chosen: Bools) -> Floats:
    """An orthonormal basis of what is orthogonal to the columns of X that are not chosen: the chosen rows of R⁻¹."""
    free = np.linalg.qr(r_inverse[chosen].T).Q
    # Rows that are nearly parallel leave a rounding error, which one step of refinement takes out.
    return np.linalg.qr(free - r_inverse.T @ np.where(chosen[:, None], 0.0, r.T @ free)).Q


def _span(columns: Floats) -> Floats:
    """An orthonormal basis of columns whose lengths are at most one."""
    axes, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return axes[:, sizes >= _RANK]


def _terms(fixed: FixedEffects) -> list[_Term]:
    """The cells of many terms go to the basis in one product, since each product reads all of it."""
    terms: list[_Term] = []
    waiting: list[_Term] = []

    def move_to_basis() -> None:
        cells = fixed.basis.q.T @ fixed.whiten(np.hstack([term.columns for term in waiting]))
        parts = np.hsplit(cells, np.cumsum([term.columns.shape[1] for term in waiting[:-1]], dtype=int))
        terms.extend(term._replace(columns=own) for term, own in zip(waiting, parts, strict=True))
        waiting.clear()

    held = 0
    for term in _terms_by_row(fixed):
        waiting.append(term)
        if (held := held + term.columns.size) > _VALUES_AT_ONCE:
            move_to_basis()
            held = 0
    if waiting:
        move_to_basis()
    return terms


def _terms_by_row(fixed: FixedEffects) -> Iterator[_Term]:
    """The terms, with their cells in each row of the data as their `columns`."""
    design, frame = fixed.design, fixed.frame
    evaluator = Evaluator(frame, dict(design.levels), dict(design.states))
    constant = np.ones((len(frame), 1))
    position = {column - fixed.adds_intercept: own for own, column in enumerate(fixed.basis.kept.tolist())}
    if fixed.adds_intercept:
        yield _Term("Intercept", frozenset(), frozenset(), constant, [0], 0)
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
        kept = [position[column] for column in term.columns if column in position]
        variables = frozenset(map(str, nodes)), frozenset(covariates)
        yield _Term(term.name, *variables, columns, kept, len(term.columns) - len(kept))
