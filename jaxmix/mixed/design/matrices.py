"""A formula and a frame to the conditioned arrays that linear and generalized mixed models share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmix.data.columns import combine, factor, group_labels
from jaxmix.data.conditioning import Basis, orthonormalize, report_aliased
from jaxmix.errors import DataError, ModelError, SizeLimitError, listed
from jaxmix.formula.bases import State
from jaxmix.formula.design import Design, build_design
from jaxmix.formula.parser import Formula, RandomTerm
from jaxmix.formula.parts import GeneralizedFormula, parts_of
from jaxmix.mixed.covariance.blocks import BlockDiagonal, block_diagonal
from jaxmix.mixed.covariance.residual import Independent, Residual
from jaxmix.mixed.design.log_sd import read_log_sd
from jaxmix.mixed.design.source import Source
from jaxmix.mixed.design.terms import term_structures
from jaxmix.mixed.relatedness.levels import Relatedness
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.results.model import Immutable

MOST_COVARIANCE_PARAMETERS = 500


@dataclass(frozen=True)
class Grouping:
    """All the random effects of one grouping factor.

    `values` has shape (effects, rows). Whitened, each block's rows have a mean square of one, and are orthogonal if
    its structure allows. Effects b on `values` are `conditioning @ b` on the formula's own columns, and their
    covariance Σ is `to_user` Σ `to_user`' there. The two differ by the unit of the levels' `relatedness`.
    """

    columns: tuple[str, ...]
    codes: Ints
    count: int
    effects: tuple[str, ...]
    covariance: BlockDiagonal
    values: Floats
    to_user: Floats
    recipes: tuple[Design, ...]
    notes: tuple[str, ...] = ()
    relatedness: Relatedness | None = None

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    @property
    def width(self) -> int:
        return len(self.effects)

    @property
    def size(self) -> int:
        return self.count * self.width

    @property
    def levels(self) -> int:
        """The `count` of those that have rows, and any others that are related to them."""
        return self.relatedness.levels if self.relatedness else self.count

    @property
    def conditioning(self) -> Floats:
        return self.to_user * self.relatedness.unit**0.5 if self.relatedness else self.to_user

    def label(self, i: int, j: int) -> str:
        """What names an entry of the covariance: `g` for a lone intercept, `x|g` and `Intercept,x|g`."""
        effects = self.effects[i] if i == j else f"{self.effects[i]},{self.effects[j]}"
        return self.name if self.effects == ("Intercept",) else f"{effects}|{self.name}"

    def values_for(self, frame: pd.DataFrame) -> Floats:
        """The counterpart of `values` for other rows."""
        return (np.hstack([recipe.matrix(frame) for recipe in self.recipes]) @ self.conditioning).T

    def related(self, sums: Floats) -> Floats:
        """I ⊗ K times columns of shape (effects × groups, n)."""
        if self.relatedness is None:
            return sums
        return np.vstack([self.relatedness.times(own) for own in np.split(sums, self.width)])

    def covariance_times(self, values: Floats, vectors: Floats) -> Callable[[Floats], Floats]:
        """The map from a covariance E of the effects to ZEZ' times vectors (rows, n), where Z has these `values`."""
        z = effects_matrix(self.codes, values, self.count)
        sums = self.related(z.T @ vectors).reshape(self.width, -1)
        return lambda covariance: z @ (covariance @ sums).reshape(self.size, -1)


def effects_matrix(codes: Ints, values: Floats, count: int) -> sparse.csr_array:
    """Z from values of shape (effects, rows). Its column `effect * count + group` is one random effect."""
    width, rows = values.shape
    entries, columns = np.empty((rows, width)), np.empty((rows, width), np.int32)
    for effect in range(width):
        entries[:, effect], columns[:, effect] = values[effect], codes + count * effect
    starts = np.arange(0, width * rows + 1, width, dtype=np.int32)
    return sparse.csr_array((entries.ravel(), columns.ravel(), starts), shape=(rows, width * count))


class MixedDesign(Immutable):
    """The fixed columns as an orthonormal `basis`, and the random effects as `groupings` in the formula's order.

    Both are conditioned after whitening by the `residual`, and `basis.q` is already whitened. Where cutpoints take
    the place of the intercept, only `whole_basis` has it. `parts` are the designs of a generalized model's other
    formulas.
    """

    def __init__(self, source: Source, residual: Residual | None = None, states: Mapping[str, State] = {}) -> None:
        self.source, self.residual = source, residual or Independent()
        frame = source.rows.frame
        self.fixed, matrix = build_design(source.formula.fixed, frame, states)
        self.whole_basis = orthonormalize(self.residual.whiten(matrix))
        self.has_cutpoints = isinstance(source.formula, GeneralizedFormula) and source.formula.has_cutpoints
        self.basis = _without_first_column(self.whole_basis) if self.has_cutpoints else self.whole_basis
        self.names = tuple(self.fixed.names[index] for index in self.basis.kept)
        self.aliased, aliased_notes = report_aliased(self.fixed.names, self.whole_basis)
        self.notes = [*_row_notes(source), *aliased_notes]
        self.log_sd = read_log_sd(source.formula, frame, states)
        by_group: dict[frozenset[str], list[RandomTerm]] = {}
        for term in source.formula.random:
            terms = by_group.setdefault(frozenset(term.group), [])
            terms += [] if any(replace(term, group=other.group) == other for other in terms) else [term]
        groupings = (_grouping(terms, source, self.residual, states) for terms in by_group.values())
        self.groupings = tuple(
            self._with_relatedness(own) if frozenset(own.columns) in source.known else own for own in groupings
        )
        self.notes.extend(self.term_notes)
        self.parts = {name: self._part(name, formula, states) for name, formula in parts_of(source.formula).items()}
        self.has_related = any(grouping.relatedness for grouping in self.groupings)
        if len({grouping.name for grouping in self.groupings}) < len(self.groupings):
            raise DataError("A grouping column has the name of an interaction of others. Rename it without ':'.")
        self.covariance = block_diagonal(*(grouping.covariance.blocks for grouping in self.groupings))
        self.spans, self.covariance_parameters = self.covariance.spans, len(self.covariance.directions)
        if (count := self.covariance_parameters) > MOST_COVARIANCE_PARAMETERS:
            raise SizeLimitError(
                f"The random terms have {count:,} variances and covariances, past the limit of "
                f"{MOST_COVARIANCE_PARAMETERS}. For a factor f, '(1 | g) + (1 | g:f)' is a lean form of '(f | g)'."
            )

    def _part(self, name: str, formula: Formula, states: Mapping[str, State]) -> "MixedDesign":
        part = MixedDesign(self.source.for_part(formula), states=states)
        if not part.names:
            raise DataError(f"The terms of {name} are zero in every row, so it has nothing to estimate.")
        self.notes.extend(f"In {name}: {note}" for note in part.notes if note not in self.source.rows.notes)
        return part

    def _with_relatedness(self, grouping: Grouping) -> Grouping:
        relationships, codes = self.source.known[frozenset(grouping.columns)], grouping.codes
        lengths = np.sqrt(np.bincount(codes, (self.whitened_values(grouping) ** 2).mean(0)))
        own = Relatedness(relationships, group_labels(self.source.rows.frame, grouping.columns, codes), codes, lengths)
        self.notes.extend(relationships.notes)
        return replace(grouping, to_user=grouping.to_user / own.unit**0.5, relatedness=own)

    @property
    def term_notes(self) -> list[str]:
        return [note for grouping in self.groupings for note in grouping.notes]

    @property
    def states(self) -> dict[str, State]:
        """What the formula learned from the data, such as a spline's knots."""
        recipes = [self.fixed, *(recipe for grouping in self.groupings for recipe in grouping.recipes)]
        recipes += [self.log_sd.recipe] if self.log_sd else []
        learned = [*(recipe.states for recipe in recipes), *(part.states for part in self.parts.values())]
        return {call: state for own in learned for call, state in own.items()}

    @cached_property
    def to_coef(self) -> Floats:
        """The matrix that turns coefficients on `basis.q` into those of `names`."""
        return self.basis.r_inverse

    @cached_property
    def conditioning(self) -> Floats:
        """The matrix that turns the columns of `fixed`, as rows, into those of `basis.q` without `scale`."""
        matrix = np.zeros((len(self.names), len(self.fixed.names)))
        matrix[:, self.basis.kept] = self.to_coef.T
        return matrix

    @cached_property
    def x(self) -> Floats:
        """The model matrix without its aliased columns."""
        return self.fixed.matrix(self.source.rows.frame)[:, self.basis.kept]

    @cached_property
    def labels(self) -> tuple[pd.Index, ...]:
        """The labels of each grouping's levels."""
        return tuple(group_labels(self.source.rows.frame, group.columns, group.codes) for group in self.groupings)

    def advice_on_single_rows(self, grouping: Grouping) -> str:
        """What to do where every level has one row. A sheet that labels only each group's first row ends so."""
        rows = self.source.rows
        if set(grouping.columns).isdisjoint(rows.incomplete_columns):
            return "Remove the term."
        return f"{rows.notes[0]} If a label is only in its group's first row, write it in every row."

    def whitened_values(self, grouping: Grouping) -> Floats:
        return self.residual.whiten(grouping.values.T).T


def _without_first_column(basis: Basis) -> Basis:
    turn, r = np.linalg.qr(basis.r[:, 1:])
    signs = np.sign(np.diagonal(r))
    return Basis(basis.q @ (turn * signs), signs[:, None] * r, basis.kept[1:])


def _row_notes(source: Source) -> list[str]:
    if not source.zero_weights:
        return source.rows.notes
    rows = source.rows
    missing = rows.total - len(rows) - source.zero_weights
    also = f" and {missing} for missing values in {listed(rows.incomplete_columns)}" if missing else ""
    cause = "having no trials or weight" if len(source.formula.response) == 2 else "a weight of zero"
    return [f"{source.zero_weights} of {rows.total} rows were dropped for {cause}{also}."]


def _grouping(terms: Sequence[RandomTerm], source: Source, residual: Residual, states: Mapping[str, State]) -> Grouping:
    columns, frame, notes = terms[0].group, source.rows.frame, list[str]()
    name = ":".join(columns)
    codes = combine([factor(frame[column]).codes for column in columns])
    count = int(codes.max()) + 1
    if count < 2:
        raise DataError(f"The grouping factor '{name}' has a single level, so its variance cannot be estimated.")
    recipes, matrices = zip(*(build_design(term.effects, frame, states) for term in terms), strict=True)
    effects = tuple(effect for recipe in recipes for effect in recipe.names)
    repeated = [effect for index, effect in enumerate(effects) if effect in effects[:index]]
    if repeated:
        raise ModelError(
            f"The random terms give '{name}' the effect {listed(repeated)} twice. "
            f"Leave it out of all terms but one, as in '(1 | {name}) + (0 + x | {name})'."
        )
    blocks = [term_structures(term, recipe, source, notes) for term, recipe in zip(terms, recipes, strict=True)]
    covariance = block_diagonal(sum(blocks, ()))
    matrix = np.hstack(matrices)
    to_user, values = np.zeros((len(effects), len(effects))), np.empty((len(effects), len(frame)))
    for structure, block in covariance.placed:
        basis = orthonormalize(residual.whiten(matrix[:, block]))
        if len(basis.kept) < structure.size:
            lost = [effect for index, effect in enumerate(effects[block]) if index not in basis.kept]
            raise DataError(
                f"The random effect {listed(lost)} of '{name}' is zero or a combination of the term's other effects, "
                "so its variance cannot be estimated. Remove it from the term."
            )
        if not structure.may_rotate:
            squares = (basis.r**2).sum(0)
            length = np.sqrt(squares if structure.may_rescale else squares.mean())
            basis = basis._replace(q=basis.q @ basis.r / length, r=length * np.eye(structure.size))
        to_user[block, block] = basis.r_inverse * np.sqrt(len(frame))
        values[block] = residual.unwhiten(basis.q).T * np.sqrt(len(frame))
    return Grouping(columns, codes, count, effects, covariance, values, to_user, recipes, tuple(notes))
