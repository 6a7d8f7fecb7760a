"""The runs of an experiment, read from a table and coded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxmix.data.columns import factor, numeric
from jaxmix.data.frames import Data, Rows, complete_rows, select
from jaxmix.errors import DataError, ModelError, SizeLimitError, suggestion
from jaxmix.numerics.arrays import Floats
from jaxmix.screening.experiment.factors import (
    check_distinct,
    check_labels_kept,
    find_block,
    find_factors,
    plain_numbers,
    read_factors,
    with_text_names,
)
from jaxmix.screening.experiment.terms import Terms

MOST_FACTORS = 64
MOST_RUNS = 1000


class Runs:
    """The complete rows, each factor's `Coding`, the terms, and their `columns` of shape (terms, runs)."""

    def __init__(self, data: Data, response: str | None, factors: Sequence[str] | None, block: str | None) -> None:
        frame = with_text_names(data)
        self.response = None if response is None else str(response)
        names = [factors] if isinstance(factors, str) else [str(name) for name in (() if factors is None else factors)]
        self.block = block = find_block(frame, [self.response, *names]) if block is None else str(block) or None
        if factors is None:
            names = find_factors(frame, [self.response], block)
        _check_roles(names, self.response, block)
        if len(frame) > MOST_RUNS:
            raise SizeLimitError(f"A screening experiment can have {MOST_RUNS:,} runs, not {len(frame):,}.")
        named = [name for name in [*names, block, self.response] if name is not None]
        values = plain_numbers(frame, named)
        self.no_response = None if values is not None and self.response else _why_no_response(frame, self.response)
        if values is None:
            self.rows = complete_rows(
                frame, [name for name in named if name != self.response or not self.no_response], to_fit=True
            )
        else:
            private = pd.DataFrame(values, frame.index.copy(), pd.Index(named, dtype=object), copy=False)
            self.rows = Rows(private, np.arange(len(frame)), len(frame))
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

    def least_runs(self, factors: int) -> int:
        """Enough for the main effects and an error, and for AICc to judge a first term."""
        return len(self.block_levels) + max(factors + 1, 4)

    def _check_enough(self, factors: int) -> None:
        if len(self.rows) < self.least_runs(factors):
            blocks = f" in {len(self.block_levels)} blocks" if len(self.block_levels) > 1 else ""
            raise DataError(
                f"Too few runs: {factors} factors{blocks} need at least {self.least_runs(factors)}, but there are "
                f"{len(self.rows)}. {' '.join([*self.rows.notes, 'Add runs, or name fewer factors.'])}"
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

    def columns_at(self, frame: pd.DataFrame, positions: NDArray[Any]) -> Floats:
        """The columns of some terms at new settings, NaN where one is missing. Without blocks, their average."""
        coded = np.zeros((len(frame), len(self.factors)))
        for index in self.terms.factors_in(positions):
            coding = self.factors[index]
            column = select(frame, [coding.name])[coding.name]
            present = column.notna().to_numpy()
            coded[:, index] = np.nan
            coded[present, index] = coding.code_column(column[present], self.rows.frame[coding.name].dtype)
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
        return self.terms.some_columns(positions, coded, shares[:, 1:])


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
