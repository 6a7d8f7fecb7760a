"""A formula and a frame to the rows of a mixed model, with what else the user states of them."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmix.data.columns import numeric, place
from jaxmix.data.frames import Data, Rows, as_frame, check_order, complete_rows, select
from jaxmix.data.spelling import tidy
from jaxmix.errors import DataError, ModelError
from jaxmix.formula.design import evaluate
from jaxmix.formula.parser import Expression, Formula, parse_formula
from jaxmix.formula.rewriting import with_contrasts
from jaxmix.mixed.relatedness.matrix import Relationships, read_known
from jaxmix.numerics.arrays import Floats


class Source(NamedTuple):
    """The rows that a formula uses, with their weights and offset, which are None where there are none.

    `columns` names the data's columns, to suggest one in place of a response that is absent. `roles` names the
    columns of `rows` that were given as the weights and the offset. `known` has the relationships of some groups,
    and `sigma` is the residual sd where that is held fixed. `visits` has the distinct values of each column of an
    `ar1` term, with those of the dropped rows.
    """

    formula: Formula
    rows: Rows
    weights: Floats | None
    offset: Floats | None
    zero_weights: int
    columns: tuple[object, ...]
    roles: dict[str, str]
    known: Mapping[frozenset[str], Relationships] = {}
    sigma: float | None = None
    visits: Mapping[str, pd.DataFrame] = {}

    @property
    def has_response(self) -> bool:
        return all(name in self.rows.frame for name in self.formula.response_columns)

    def coded(self, contrasts: Any) -> "Source":
        """The same with other codes for its factors."""
        return self._replace(formula=with_contrasts(self.formula, contrasts, self.rows.frame))

    def given(self, known: Any, sigma: Any = None) -> "Source":
        """The same with the user's `known` and `sigma`."""
        is_number = isinstance(sigma, Real) and not isinstance(sigma, bool)
        if sigma is not None and not (is_number and 0 < sigma < np.inf):
            raise ModelError(
                f"sigma must be one number above zero, not {sigma!r}. For a known variance v of each row, "
                "give sigma=1 and weights of 1/v."
            )
        relationships = read_known(known, [term.group for term in self.formula.random])
        return self._replace(known=relationships, sigma=sigma and float(sigma))

    def for_part(self, formula: Formula) -> "Source":
        """The same rows under another formula, with none of the weights, offsets and relationships of this one."""
        offsets = [evaluate(term, self.rows.frame) for term in formula.offsets]
        return Source(formula, self.rows, None, np.sum(offsets, axis=0) if offsets else None, 0, self.columns, {})

    def offset_without(self, terms: Sequence[Expression], argument: bool) -> Floats:
        """The offset less some of the formula's terms and, with `argument`, less the one given beside the formula."""
        frame = self.rows.frame
        parts = [evaluate(term, frame) for term in self.formula.offsets if term not in terms]
        given = [numeric(frame[self.roles["offset"]])] if "offset" in self.roles and not argument else []
        return sum([*parts, *given], np.zeros(len(frame)))


def read_source(
    formula: str | Formula, data: Data, weights: str | ArrayLike | None, offset: str | ArrayLike | None = None
) -> Source:
    """Take the complete rows with a positive weight. The response, or a part of it, may be absent."""
    parsed = formula if isinstance(formula, Formula) else parse_formula(formula)
    given = {"weights": weights, "offset": offset}
    keys = {role: v if isinstance(v, str) else f"({role})" for role, v in given.items() if v is not None}
    arrays = {key: given[role] for role, key in keys.items() if not isinstance(given[role], str)}
    names = [*parsed.predictor_columns, *parsed.group_columns, *(key for key in keys.values() if key not in arrays)]
    frame = as_frame(data, [*parsed.response_columns, *names])
    names = [name for name in parsed.response_columns if _has_column(frame, name)] + names
    for key, array in arrays.items():
        check_order(key.strip("()"), array, frame.index)
    rows = complete_rows(frame, names, arrays, to_fit=True)
    zeros = 0
    if weights is not None:
        values = numeric(rows.frame[keys["weights"]])
        if (values < 0).any():
            row = int((values < 0).argmax())
            raise DataError(f"Weights cannot be negative, but {place(rows.frame.index, row)} has {values[row]:g}.")
        zeros = int((values == 0).sum())
        if zeros == len(rows):
            raise DataError("No rows are left to fit, since every weight is zero.")
        if zeros:
            positive = np.ones(rows.total, bool)
            positive[rows.kept[values == 0]] = False
            rows = complete_rows(frame, names, arrays, keep=positive)
    columns = {role: numeric(rows.frame[key]) for role, key in keys.items()}
    offsets = [evaluate(term, rows.frame) for term in parsed.offsets] + ([] if offset is None else [columns["offset"]])
    total = np.sum(offsets, axis=0) if offsets else None
    visits = distinct_visits(parsed, frame)
    return Source(parsed, rows, columns.get("weights"), total, zeros, tuple(frame.columns), keys, visits=visits)


def distinct_visits(formula: Formula, data: Data) -> dict[str, pd.DataFrame]:
    """The values of each column of the formula's `ar1` terms that the data have."""
    names = [name for term in formula.random if term.structure == "ar1" for name in term.effects.variables]
    frame = as_frame(data, names) if names else pd.DataFrame()
    found = select(frame, [name for name in dict.fromkeys(names) if _has_column(frame, name)])
    return {name: column.drop_duplicates().to_frame(name) for name, column in found.items()}


def _has_column(frame: pd.DataFrame, name: str) -> bool:
    """Whether a column has this name, or one that prints the same."""
    return name in frame.columns or tidy([name])[0] in tidy([str(label) for label in frame.columns])
