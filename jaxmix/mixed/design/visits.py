"""Which subject, visit and arm each row belongs to, and the order of the visits."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.data.columns import Factor, FromText, combine, factor, group_labels, numeric, place, positions
from jaxmix.data.frames import Data, Rows, as_frame, complete_rows, select
from jaxmix.data.label_order import order_by_number
from jaxmix.errors import DataError, DataWarning, FormulaError, listed, warn
from jaxmix.formula.coding import Coded
from jaxmix.formula.evaluation import Evaluator
from jaxmix.formula.parser import Expression
from jaxmix.formula.residual import ResidualTerm
from jaxmix.mixed.covariance.correlations import CORRELATIONS
from jaxmix.numerics.arrays import AnyArray, Floats, Ints

_BY_LAG = ("ar1", "toep")


class Visits(NamedTuple):
    """Each row's `subject`, `visit` and `arm`, as codes.

    `labels` names the visits, in their order. `positions` are their places among all visits, or for `sp_exp` their
    coordinates, (visits, columns). `arms` names the arms, where there are any.
    """

    subject: Ints
    visit: Ints
    arm: Ints
    labels: pd.Index
    positions: AnyArray
    arms: pd.Index | None
    notes: tuple[str, ...] = ()

    @classmethod
    def independent(cls, rows: int) -> "Visits":
        """Every row is a subject of its own."""
        return cls(np.arange(rows), np.zeros(rows, int), np.zeros(rows, int), pd.RangeIndex(1), np.zeros(1, int), None)

    def gap(self, first: Ints, second: Ints) -> AnyArray:
        apart = self.positions[second] - self.positions[first]
        return abs(apart) if self.positions.ndim == 1 else np.sqrt((apart * apart).sum(-1))

    def placed_among(self, others: "Visits") -> "Visits":
        """The same visits with the positions that they have among `others`, if those are of the same column."""
        if self.positions.ndim > 1 or others.positions.ndim > 1 or self.labels.name != others.labels.name:
            return self
        found = positions(self.labels, others.labels)
        is_same = found[0] >= 0 and (np.diff(found) > 0).all()
        return self._replace(positions=others.positions[found] - others.positions[found[0]]) if is_same else self


def read_visits(term: ResidualTerm, rows: Rows, data: Data) -> Visits:
    """`data` also has the rows that were dropped. A visit that only those have still counts in the lags."""
    frame, notes = rows.frame, list[str]()
    places: AnyArray
    if term.kind == "sp_exp":
        visit, labels, places = _coordinates(term, frame)
    else:
        visit, labels = visits_in_order(term.visit[0], frame, term.kind, notes)
        places = visit_positions(term.visit[0], labels, data if len(rows) < rows.total else None, term.kind, notes)
    subject = combine([factor(frame[name]).codes for name in term.subject])
    arm, arms = factor(frame[term.arm]) if term.arm else (np.zeros(len(frame), int), None)
    if arms is not None:
        subject = _within_arms(term, frame, subject, visit, arm)
    _check_repeats(term, frame, subject, visit, labels)
    if subject.max() == len(frame) - 1:
        raise DataError(
            f"No subject of '{':'.join(term.subject)}' has more than one row, so {term.text} has no correlation to "
            "estimate. Leave it out."
        )
    return Visits(subject, visit, arm, labels, places, arms if arms is None else arms.rename(term.arm), tuple(notes))


def new_visits(term: ResidualTerm, frame: pd.DataFrame, fitted: Visits) -> Visits:
    """Those of rows to predict, whose subjects may be new. Only `sp_exp` also takes new times."""
    if term.kind == "sp_exp":
        visit, labels, places = _coordinates(term, frame)
    else:
        visit, labels, places = fitted_codes(frame, fitted.labels), fitted.labels, fitted.positions
    arm = np.zeros(len(frame), int) if fitted.arms is None else fitted_codes(frame, fitted.arms)
    subject = combine([arm, *(factor(frame[name]).codes for name in term.subject)])
    _check_repeats(term, frame, subject, visit, labels)
    return Visits(subject, visit, arm, labels, places, fitted.arms)


def fitted_codes(frame: pd.DataFrame, levels: pd.Index) -> Ints:
    """The places of new rows among the fitted visits or arms, which are named after their column."""
    codes, labels = factor(frame[levels.name])
    if ((found := positions(labels, levels)) < 0).any():
        raise DataError(
            f"The residual covariance at {listed(labels[found < 0])} of '{levels.name}' was not estimated, so it has "
            f"no prediction interval or conditional prediction. The fitted levels are {listed(levels)}."
        )
    return found[codes]


def _coordinates(term: ResidualTerm, frame: pd.DataFrame) -> tuple[Ints, pd.Index, Floats]:
    names = [part.variables[0] for part in term.visit]
    if not all(part.is_column for part in term.visit):
        raise DataError(f"{term.text} needs times or coordinates as numbers, not a factor.")
    values = np.column_stack([numeric(frame[name]) for name in names])
    codes = combine([np.unique(column, return_inverse=True)[1] for column in values.T])
    first = np.unique(codes, return_index=True)[1]
    labels = frame[names].iloc[first]
    return codes, pd.MultiIndex.from_frame(labels) if names[1:] else pd.Index(labels[names[0]]), values[first]


def visits_in_order(visit: Expression, frame: pd.DataFrame, kind: str, notes: list[str]) -> Factor:
    """Numbers and dates have their order, and a factor the one that it declares. Text goes by its numbers."""
    name = visit.variables[0]
    column, is_stated = frame[name], not visit.is_column and (len(visit.tree.parts) > 1)
    coded = Evaluator(frame, {}, {}).term_factor(visit.tree) if is_stated else None
    codes, labels = coded.factor if isinstance(coded, Coded) else factor(column)
    labels = labels.rename(name)
    if is_stated or labels.dtype.kind in "biufMm" or not isinstance(column.dtype, pd.CategoricalDtype):
        return Factor(codes, labels)
    words, is_text = [str(label) for label in labels.tolist()], isinstance(column.dtype.categories.name, FromText)
    # pandas sorts the categories of astype("category") by the alphabet, which is no statement of an order.
    if not is_text and (column.dtype.ordered or words != sorted(words)):
        return Factor(codes, labels)
    order, needs_order = order_by_number(words), CORRELATIONS[kind.removesuffix("h")].needs_order and len(words) > 2
    if order is None and needs_order:
        problem = (
            f"{kind} depends on the order of the visits, which the labels {listed(words)} of '{name}' do not show. "
            f"Number the visits, make the column an ordered categorical, or write factor({name}, levels = c(...))."
        )
        if is_text:
            raise DataError(problem)
        notes.append(f"The visits are taken in alphabetical order. {problem}")
        warn(notes[-1], DataWarning)
    if order is None or (np.diff(order) > 0).all():
        return Factor(codes, labels)
    notes += [f"The visits are taken in the order of their numbers: {listed(labels[order], 12)}."] * needs_order
    return Factor(np.argsort(order)[codes], labels[order])


def visit_positions(visit: Expression, labels: pd.Index, data: Data | None, kind: str, notes: list[str]) -> Ints:
    """The places of the visits in use, which are in order, among those of any `data` that have further rows."""
    places, missed = (np.arange(len(labels)), []) if data is None else _among_all_visits(visit, data, labels)
    if kind.removesuffix("h") not in _BY_LAG:
        return places
    if len(missed):
        notes.append(f"No row is left at the visit {listed(missed)}, which still counts in the lags.")
    if labels.dtype.kind in "iuf" and len(labels) > 2:
        steps = np.diff(labels.to_numpy(float)) / np.diff(places)
        notes += [
            f"The visits of '{labels.name}' are unevenly spaced, and {kind} counts each as one step from the "
            "last. sp_exp uses the time between them."
        ] * bool(np.ptp(steps) > 0.01 * steps.max())
    return places


def _among_all_visits(visit: Expression, data: Data, labels: pd.Index) -> tuple[Ints, Sequence[Any]]:
    """The positions of the visits in use, and the visits between them that only dropped rows have."""
    names = visit.variables
    with suppress(DataError, FormulaError):
        if select(as_frame(data, names), names)[names[0]].nunique() > len(labels):
            known = visits_in_order(visit, complete_rows(data, names).frame, "us", []).levels
            if labels.dtype.kind not in "biufMm" and order_by_number(list(map(str, labels))) is not None:
                # A dropped "Baseline" must not put the numbered visits in alphabetical order.
                alike = known[
                    [own == labels[0] or order_by_number([str(labels[0]), str(own)]) is not None for own in known]
                ]
                known = labels if (order := order_by_number(list(map(str, alike)))) is None else alike[order]
            if (places := positions(labels, known))[0] >= 0 and (np.diff(places) > 0).all():
                return places - places[0], list(known[np.setdiff1d(np.arange(places[0], places[-1]), places)])
    return np.arange(len(labels)), []


def _within_arms(term: ResidualTerm, frame: pd.DataFrame, subject: Ints, visit: Ints, arm: Ints) -> Ints:
    """Subjects may be numbered afresh in each arm, which shows in their having the same visits there."""
    nested = combine([subject, arm])
    if nested.max() > subject.max() and combine([subject, visit]).max() == len(frame) - 1:
        moved = np.bincount(subject[np.unique(nested, return_index=True)[1]]).argmax()
        raise DataError(
            f"The subject '{group_labels(frame, term.subject, subject)[moved]}' is in more than one level of "
            f"'{term.arm}'. {term.text} needs each subject in one arm."
        )
    return nested


def _check_repeats(term: ResidualTerm, frame: pd.DataFrame, subject: Ints, visit: Ints, labels: pd.Index) -> None:
    seen = combine([subject, visit])
    if seen.max() < len(frame) - 1:
        rows = np.flatnonzero(seen == np.bincount(seen).argmax()).tolist()
        who = ":".join(str(frame[name].iloc[rows[0]]) for name in term.subject)
        raise DataError(
            f"The subject '{who}' has the visit '{labels[visit[rows[0]]]}' more than once, in "
            f"{place(frame.index, rows[0])} and {place(frame.index, rows[1])}. {term.text} allows one row for each "
            "visit. Remove or average the repeats or, if subjects are numbered within sites, write 'site:subject'."
        )
