"""A frame to the rows that a model uses, and its responses to numbers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import check_not_numbers, factor, is_numeric, numeric, place
from jaxmix.data.conversion import standard
from jaxmix.data.frames import Rows, complete_rows, select
from jaxmix.data.totals import check_totals, may_end_in_total
from jaxmix.errors import DataError, ModelError, listed
from jaxmix.mediation.design.groups import Groups, Layout, layout_of
from jaxmix.mediation.design.roles import Names, Roles, as_names
from jaxmix.mediation.equations.system import DISCRETE
from jaxmix.numerics.arrays import AnyArray, Bools, Floats


def read_rows(roles: Roles, frame: pd.DataFrame) -> tuple[Rows, list[str]]:
    """The rows to fit, with notes on those that were dropped and on the gaps that were kept."""
    names = [*roles.predictors, *(name for name in roles.responses if name in frame.columns)]
    names += [roles.grouping] if roles.grouping else []
    optional = [name for name in names if name in roles.may_be_missing]

    def read(keep: Bools | None) -> tuple[Rows, list[str]]:
        if roles.missing == "fiml":
            return _with_gaps(frame, names, optional, keep, drop_blank=roles.group is None)
        rows = complete_rows(frame, names, to_fit=keep is None, keep=keep)
        return rows, rows.notes

    rows, notes = read(None)
    # A person's only row is of use where nothing but responses are missing from the other.
    if roles.group is None or (roles.missing == "fiml" and not roles.covariates):
        return rows, notes
    groups = Groups(factor(rows.frame[roles.group]).codes)
    alone = groups.sizes[groups.codes] == 1
    if not alone.any() or layout_of(roles, groups, factor(rows.frame[roles.x]).codes) is not Layout.PAIRS:
        return rows, notes
    note = f"{alone.sum()} rows were dropped because their '{roles.group}' lacks the other value of '{roles.x}'."
    paired, later = read(np.isin(np.arange(rows.total), rows.kept[~alone]))
    return paired, [*rows.notes, note, *later[len(paired.notes) :]]


def _with_gaps(
    frame: pd.DataFrame, names: list[str], optional: list[str], keep: Bools | None, drop_blank: bool
) -> tuple[Rows, list[str]]:
    arrays = {name: standard(name, column) for name, column in select(frame, names).items()}
    if may_end_in_total(arrays.values()):
        check_totals(pd.DataFrame(dict(enumerate(arrays.values())), index=frame.index))
    gaps = {name: np.asarray(pd.isna(array)) for name, array in arrays.items()}
    blank = np.all([gaps[name] for name in optional], axis=0) if optional and drop_blank else np.zeros(len(frame), bool)
    gappy = [name for name in optional if gaps[name].any()]
    rows = complete_rows(frame, [name for name in names if name not in gappy], keep=~blank if keep is None else keep)
    used, columns = np.isin(np.arange(len(frame)), rows.kept), {}
    for name in gappy:
        own = complete_rows(frame, [name], keep=used)
        columns[name] = own.frame[name].set_axis(own.kept).reindex(rows.kept).set_axis(rows.frame.index)
    causes = (*rows.incomplete_columns, *(gappy if blank.any() else ()))
    rows = replace(rows, frame=rows.frame.assign(**columns), incomplete_columns=causes)
    counts = [f"{name} {count}" for name in gappy if (count := gaps[name][used].sum())]
    kept = (
        f"{rows.frame.isna().any(axis=1).sum()} incomplete rows are used by full-information maximum likelihood, which "
        f"takes the values to be missing at random. Missing values: {', '.join(counts)}."
    )
    return rows, [*rows.notes, *[kept] * bool(counts)]


def around_gaps(read: Callable[[pd.Series], NDArray[Any]], column: pd.Series) -> NDArray[Any]:
    """Read the values that a column has, and put NaN for the others."""
    if (known := ~np.asarray(column.array.isna())).all():
        return read(column)
    values = np.full(len(column), np.nan)
    values[known] = read(column[known])
    return values


def read_categorical(roles: Roles, frame: pd.DataFrame, declared: Names) -> list[str]:
    """The predictors that stand for categories."""
    names = as_names(declared, "categorical")
    for name in names:
        if name not in roles.predictors:
            raise ModelError(f"categorical names '{name}', which is not the exposure, moderator or a covariate.")
    others = [name for name in roles.predictors if name not in names and not is_numeric(frame[name])]
    for name in others:
        check_not_numbers(frame[name].dropna(), "name the column in `categorical`")
    return [*names, *others]


def read_responses(roles: Roles, frame: pd.DataFrame) -> tuple[Floats, list[str]]:
    """The mediators and the outcome as numbers, (rows, responses), with notes on how they were read."""
    columns, notes = [], []
    for name, family in zip(roles.responses, roles.families, strict=True):

        def read(column: pd.Series, family: str = family) -> Floats:
            values, own = _read_response(column, family, "family" if column.name == roles.y else "mediator_family")
            notes.extend(own)
            return values

        columns.append(around_gaps(read, frame[name]))
    return np.array(columns).T, notes


def impossible(family: str, values: AnyArray) -> AnyArray:
    """The entries that a binary or count response cannot take."""
    first, *others = DISCRETE[family].check(values, 1.0).values()
    return sum(others, 1 * first) > 0


def _read_response(column: pd.Series, family: str, option: str) -> tuple[Floats, list[str]]:
    if family == "gaussian":
        if not is_numeric(column) and len(factor(column).levels) == 2:
            raise DataError(f"Column '{column.name}' holds two labels. Give {option}='logit' or 'probit'.")
        values = numeric(column)
        binary = values.min() == 0 and values.max() == 1 and ((values == 0) | (values == 1)).all()
        note = f"'{column.name}' holds only 0 and 1 but is modelled as Gaussian. See {option}='logit'."
        return values, [note] if binary else []
    if not DISCRETE[family].bounded:
        values = numeric(column)
        for cause, faults in DISCRETE[family].check(values, 1.0).items():
            for row in np.flatnonzero(faults):
                raise DataError(
                    f"With {option}='{family}', column '{column.name}' must hold counts, but "
                    f"{place(column.index, int(row))} holds {values[row]:g}, which is {cause}."
                )
        return values, []
    codes, levels = factor(column)
    if len(levels) == 1:
        raise DataError(f"Column '{column.name}' is constant: every row holds {listed(levels)}.")
    if len(levels) > 2:
        raise DataError(
            f"With {option}='{family}', column '{column.name}' must hold two values, but it holds {listed(levels)}."
        )
    note = f"The probability modelled is that '{column.name}' is '{levels[1]}' rather than '{levels[0]}'."
    return codes.astype(float), [] if list(levels) == [0, 1] else [note]
