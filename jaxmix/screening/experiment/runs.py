"""The runs of an experiment, read from a table and coded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import factor, is_numeric, numeric, place
from jaxmix.data.frames import Data, Rows, complete_rows, select
from jaxmix.errors import DataError, ModelError, SizeLimitError, suggestion, warn
from jaxmix.numerics.arrays import Bools, Floats, Ints
from jaxmix.results.summary import format_value
from jaxmix.screening.experiment.factors import Coding, as_planned, check_distinct, plain_numbers, read_factors
from jaxmix.screening.experiment.sheet import (
    check_labels_kept,
    find_block,
    find_factors,
    run_numbers,
    with_first_block,
    with_text_names,
)
from jaxmix.screening.experiment.split import orthonormal
from jaxmix.screening.experiment.terms import Terms

MOST_FACTORS = 64
MOST_RUNS = 1000


class Runs:
    """The complete rows, each factor's `Coding`, the terms, and their `columns` of shape (terms, runs).

    `sheet` is the table as it was given, and `notes` say what was not used of it.
    """

    def __init__(
        self, data: Data, response: str | None, factors: Sequence[str] | None, block: str | None, leave_out: Any = ()
    ) -> None:
        frame = with_text_names(data)
        if len(frame) > MOST_RUNS:
            raise SizeLimitError(f"A screening experiment can have {MOST_RUNS:,} runs, not {len(frame):,}.")
        self.sheet, self.factors_named = frame.copy(), factors is not None
        self.notes: list[str] = []
        self.response = None if response is None else str(response)
        names = [factors] if isinstance(factors, str) else [str(name) for name in (() if factors is None else factors)]
        self.block = block = find_block(frame, [self.response, *names]) if block is None else str(block) or None
        if factors is None:
            names, self.notes = find_factors(frame, [self.response], block)
        _check_roles(names, self.response, block)
        if block is not None and (filled := with_first_block(select(frame, [block])[block])) is not None:
            frame = frame.assign(**{block: filled.to_numpy()})
            self.notes.append(f"The runs without a value in '{block}' were taken as block 1.")
        self.left_out = _whole_numbers(leave_out)
        keep = _kept(frame, self.left_out) if self.left_out else None
        named = [name for name in [*names, block, self.response] if name is not None]
        values = plain_numbers(frame, named) if keep is None else None
        self.no_response = None if values is not None and self.response else _why_no_response(frame, self.response)
        if values is None:
            wanted = [name for name in named if name != self.response or not self.no_response]
            self.rows = complete_rows(frame, wanted, keep=keep, to_fit=True)
        else:
            private = pd.DataFrame(values, frame.index.copy(), pd.Index(named, dtype=object), copy=False)
            self.rows = Rows(private, np.arange(len(frame)), len(frame))
        self.notes += replace(self.rows, total=len(frame) - len(self.left_out)).notes
        if self.left_out:
            self.notes.append(f"Left out on request: run{'s' * bool(self.left_out[1:])} {str(self.left_out)[1:-1]}.")
        check_labels_kept(frame, [name for name in self.rows.incomplete_columns if name in names])
        used = self.rows.frame
        codes, levels = factor(used[block]) if block is not None else (np.zeros(len(used), int), [None])
        self.block_levels = [_label(level) for level in levels]
        self._check_enough(len(names))
        self.factors, self.coded = read_factors(used, names, None if values is None else values[:, : len(names)])
        check_distinct(names, self.coded)
        self.blocks = np.eye(len(levels))[codes, 1:]
        self.terms = Terms(self.factors, [f"{block}[{level}]" for level in self.block_levels[1:]])
        self.columns = self.terms.columns(self.coded, self.blocks)
        self.y = None if self.no_response else numeric(used[self.response]) if values is None else values[:, -1].copy()

    @cached_property
    def numbers(self) -> Ints:
        """The number of each run in use."""
        return run_numbers(self.sheet)[self.rows.kept]

    @cached_property
    def planned(self) -> list[Coding]:
        """The factors with the ranges that they were meant to have."""
        return [
            as_planned(coding, numeric(self.rows.frame[coding.name])) if (coded % 1).any() else coding
            for coding, coded in zip(self.factors, self.coded.T, strict=True)
        ]

    def name_of(self, row: int) -> str:
        """A run by its number and by where it stands in the data."""
        index = self.rows.frame.index
        return f"run {self.numbers[row]}" + (f" ({place(index, row)})" if index.is_unique else "")

    def without(self, numbers: Any) -> "Runs":
        """The same experiment with further runs left out."""
        names, left_out = [coding.name for coding in self.factors], [*self.left_out, *_whole_numbers(numbers)]
        return Runs(self.sheet, self.response, names, self.block or "", left_out)

    def estimable(self, terms: Sequence[str]) -> Ints:
        """The positions of a model of the named terms, if these runs can fit it."""
        positions = self.terms.positions(terms)
        if len(positions) >= len(self.rows):
            raise ModelError(
                f"Too few runs: {len(positions)} coefficients need more than the {len(self.rows)} there are."
            )
        for size in range(2, len(positions) + 1):
            if len(orthonormal(self.columns[positions[:size]])) < size:
                raise ModelError(
                    f"These runs cannot tell '{self.terms.names[positions[size - 1]]}' from the terms before it. "
                    "Fit fewer terms, or let the method 'forward' choose among them."
                )
        return positions

    def least_runs(self, factors: int) -> int:
        """Enough for the main effects and an error, and for AICc to judge a first term."""
        return len(self.block_levels) + max(factors + 1, 4)

    def _check_enough(self, factors: int) -> None:
        if len(self.rows) < self.least_runs(factors):
            blocks = f" in {len(self.block_levels)} blocks" if len(self.block_levels) > 1 else ""
            raise DataError(
                f"Too few runs: {factors} factors{blocks} need at least {self.least_runs(factors)}, but there are "
                f"{len(self.rows)}. {' '.join([*self.notes, 'Add runs, or name fewer factors.'])}"
            )

    def coded_with(self, covariates: Mapping[str, NDArray[Any]], datasets: int) -> Floats:
        """The coded runs of each dataset, (datasets, runs, factors), where some factors have other settings."""
        coded = np.repeat(self.coded[None], datasets, axis=0)
        positions = {coding.name: position for position, coding in enumerate(self.factors)}
        for name, settings in covariates.items():
            if name not in positions:
                raise DataError(f"Only factors can differ between datasets, not '{name}'.")
            if {settings.dtype.kind, (fitted := self.rows.frame[name].dtype).kind} & {"M", "m"}:
                settings = numeric(pd.Series(settings.ravel(), name=name), fitted).reshape(settings.shape)
            coded[..., positions[name]] = self.factors[positions[name]].code(settings)
        return coded

    def columns_at(self, settings: Data, positions: Ints) -> tuple[Floats, pd.Index]:
        """The columns of some terms at new settings, NaN where one is missing, and the index of those settings.

        Without blocks, their average is taken. Settings outside the experiment's range give a warning.
        """
        one_run = isinstance(settings, Mapping | pd.Series) and not any(map(np.ndim, dict(settings).values()))
        frame = with_text_names(pd.DataFrame([dict(settings)]) if one_run else settings)
        coded, needed = np.zeros((len(frame), len(self.factors))), self.terms.factors_in(positions)
        for index, coding in enumerate(self.factors):
            fitted = self.rows.frame[coding.name].dtype
            # A factor that showed no effect did so only within its range.
            if index in needed or (coding.name in frame and _is_codable(coding, frame[coding.name], fitted)):
                column = select(frame, [coding.name])[coding.name]
                present = column.notna().to_numpy()
                coded[:, index] = np.nan
                coded[present, index] = coding.code_column(column[present], fitted)
        self.warn_outside(np.abs(coded) > 1)
        count = len(self.block_levels)
        shares = np.full((len(frame), count), 1 / count)
        if self.block is not None and self.block in frame:
            column = select(frame, [self.block])[self.block]
            for level in column.dropna().unique():
                if _label(level) not in self.block_levels:
                    raise DataError(
                        f"The experiment has no block '{level}'. Leave out '{self.block}' to average over the blocks."
                    )
                shares[column.isin([level]).to_numpy()] = np.eye(count)[self.block_levels.index(_label(level))]
        return self.terms.some_columns(positions, coded, shares[:, 1:]), frame.index

    def warn_outside(self, outside: Bools) -> None:
        ranges = [
            f"'{coding.name}' ({' to '.join(format_value(coding.setting(end), 10) for end in (-1, 1))})"
            for coding, is_outside in zip(self.factors, outside.any(axis=0), strict=True)
            if is_outside
        ]
        if ranges:
            warn(
                f"{outside.any(axis=1).sum()} of {len(outside)} predictions extrapolate: their settings are outside "
                f"the experiment's range of {', '.join(ranges)}, where the model was never tested."
            )


def _is_codable(coding: Coding, column: Any, fitted: Any) -> bool:
    """Whether a column holds finite settings of a continuous factor, of the kind that it was fitted with."""
    if coding.categorical or not isinstance(column, pd.Series) or not is_numeric(column):
        return False
    kinds = {column.dtype.kind, fitted.kind}
    return len(kinds) == 1 if kinds & {"M", "m"} else not column.isin([np.inf, -np.inf]).any()


def _whole_numbers(numbers: Any) -> list[int]:
    given = np.ravel(list(numbers) if isinstance(numbers, set) else numbers).tolist()
    if not all(isinstance(number, Integral) and not isinstance(number, bool) for number in given):
        raise ModelError(f"Runs are left out by their numbers, as in diagnostics()['run'], not by {numbers!r}.")
    return sorted(set(given))


def _kept(frame: pd.DataFrame, left_out: Sequence[int]) -> Bools:
    numbers = run_numbers(frame)
    for number in set(left_out) - set(numbers.tolist()):
        raise ModelError(f"There is no run {number} to leave out. The runs are {numbers.min()} to {numbers.max()}.")
    return ~np.isin(numbers, left_out)


def _label(level: Any) -> str:
    """A block's name, the same whether its number was read as 2 or as 2.0."""
    return str(int(level)) if isinstance(level, float) and level.is_integer() else str(level)


def _check_roles(factors: Sequence[str], response: str | None, block: str | None) -> None:
    if not factors:
        raise ModelError("There are no factors. Name the columns that hold them with `factors`.")
    if len(factors) > MOST_FACTORS:
        raise SizeLimitError(f"An analysis can have {MOST_FACTORS} factors, not {len(factors)}.")
    named = [name for name in [*factors, response, block] if name is not None]
    for position, name in enumerate(named):
        if name in named[:position]:
            raise ModelError(f"Column '{name}' is named twice among the factors, the response and the block.")


def _why_no_response(frame: pd.DataFrame, response: str | None) -> str | None:
    """A design can be planned without a response, so this becomes an error only when one is needed."""
    if response is None:
        return "The model has no response. Name its column with `response`, or give the values to `fit`."
    if response not in frame.columns:
        return f"The data have no column '{response}'. {suggestion(response, frame.columns)}"
    if len(frame) and pd.isna(select(frame, [response])[response].to_numpy()).all():
        return f"The response '{response}' is empty. Fill in the result of each run."
    return None
