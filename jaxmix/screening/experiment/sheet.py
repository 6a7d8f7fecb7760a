"""What the columns of a run sheet hold: factors, responses, blocks, run numbers or remarks."""

import re
from collections.abc import Collection, Iterable
from enum import Enum, auto
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import numeric
from jaxmix.data.frames import Data, as_frame, select
from jaxmix.errors import DataError, listed
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.screening.experiment.factors import numbers_as_text, planned_ends

RUN, BLOCK, FAKE = "run", "block", "fake"
BLOCK_NAMES = [spell(name) for name in (BLOCK, "blocks") for spell in (str.lower, str.title, str.upper)]

_RUN_ORDER = re.compile(rf"{RUN}([ _.]?order)?", re.IGNORECASE)
# Minitab marks the kind of each run in PtType or CenterPt.
_BOOKKEEPING = re.compile(
    rf"{RUN}|blocks?|(run|std|standard)[ _.]?order|pttype|centerpt|{FAKE}[ _.]?\d*", re.IGNORECASE
)
_REMARKS = re.compile(r"(note|comment|remark)s?", re.IGNORECASE)
_MOST_LEVELS = 5
_MOST_CORRELATION = 0.8
_MOST_EVEN, _LEAST_UNEXPLAINED = 0.1, 0.7


class _Role(Enum):
    FACTOR = auto()
    EMPTY = auto()
    REMARKS = auto()
    DOUBTFUL = auto()


def with_text_names(data: Data) -> pd.DataFrame:
    """Return the data as a frame whose column names are all strings, as the names of terms are."""
    frame = as_frame(data)
    return frame if all(isinstance(name, str) for name in frame.columns.tolist()) else frame.rename(columns=str)


def is_bookkeeping(name: str) -> bool:
    """Whether a run sheet uses the name for its run numbers, its blocks or a fake factor."""
    return _BOOKKEEPING.fullmatch(name.strip()) is not None


def find_block(frame: pd.DataFrame, taken: Collection[str | None]) -> str | None:
    """The column that a run sheet would hold its blocks in, unless it has another use."""
    return next((name for name in frame.columns.tolist() if name.strip() in BLOCK_NAMES and name not in taken), None)


def as_numbers(column: pd.Series) -> Floats:
    """A column's numbers, with NaN for any other cell."""
    return pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)


def with_first_block(column: pd.Series) -> pd.Series | None:
    """Blocks that are numbered from 2, with a 1 in the blanks, as when further runs were put below a sheet."""
    blank = column.isna().to_numpy()
    if not blank.any() or blank.all():
        return None
    values = np.where(blank, 1, as_numbers(column))
    return pd.Series(values, column.index) if values[~blank].min() == 2 else None


def find_run_column(frame: pd.DataFrame) -> str | None:
    """The column that is named as the runs' numbers."""
    return next((name for name in frame.columns.tolist() if _RUN_ORDER.fullmatch(name.strip())), None)


def run_numbers(frame: pd.DataFrame) -> Ints:
    """The numbers that a sheet gives its runs or, unless each has its own, their places in it from 1 on."""
    if name := find_run_column(frame):
        values = as_numbers(select(frame, [name])[name])
        if (np.abs(values) < 2**53).all() and (values % 1 == 0).all() and len(set(values.tolist())) == len(values):
            return values.astype(np.int64)
    return np.arange(1, len(frame) + 1)


def find_factors(
    frame: pd.DataFrame, responses: Collection[str | None], block: str | None
) -> tuple[list[str], list[str]]:
    """The factors, and notes on the remarks and further responses. Empty columns and bookkeeping need none.

    A column that is not plainly one of those is neither used nor passed over: either could be wrong unnoticed.
    """
    taken = [*responses, block]
    roles = _roles(frame, taken)
    factors, remarks, doubtful = (
        [name for name in roles if roles[name] is role] for role in (_Role.FACTOR, _Role.REMARKS, _Role.DOUBTFUL)
    )
    named = [name for name in responses if name]
    notes = [f"Passed over as remarks: {listed(remarks)}."] if remarks else []
    if doubtful and factors and named and all(name in frame for name in named):
        measured = find_responses(frame, named, block)
        if further := [name for name in doubtful if name in measured and frame[name].nunique() > _MOST_LEVELS]:
            notes.append(further_responses_note(further))
            doubtful = [name for name in doubtful if name not in further]
    if doubtful:
        # A misspelt response leaves the real one among these, and is the mistake to name. So is one garbled setting.
        select(frame, [name for name in taken if name is not None])
        for column in (column.dropna() for column in select(frame, doubtful).values()):
            if column.nunique() == 4 and numbers_as_text(column):
                numeric(column)
        raise DataError(
            f"Cannot tell whether {listed(doubtful)} {'is a factor' if len(doubtful) == 1 else 'are factors'}"
            f"{f' for the response {listed(named)}' if named else ''}: a screening factor is at or near two or three "
            "levels, and has a setting in every run. Name the factors with `factors`."
            + (f" These look like factors: {listed(factors, 50)}." if factors else "")
        )
    return factors, notes


def further_responses_note(names: list[str]) -> str:
    return f"Taken for further responses, and not analysed: {listed(names)}."


def find_responses(frame: pd.DataFrame, named: Collection[str], block: str | None) -> list[str]:
    """The columns of measurements that follow the factors, filled in or not, other than those already `named`.

    One with few values could be a factor, so it counts only if no filled-in response comes after it. One that is
    mirrored as the factors are is a factor that was badly held.
    """
    roles, responses, is_last = _roles(frame, [*named, block]), [], True
    factors = [name for name in roles if roles[name] is _Role.FACTOR]
    for name in reversed(frame.columns.tolist()):
        role = roles.get(name, _Role.REMARKS)
        if role in (_Role.DOUBTFUL, _Role.FACTOR):
            distinct = frame[name].nunique()
            if not (is_last and distinct == 1) and (role is _Role.FACTOR or not (is_last or distinct > _MOST_LEVELS)):
                break
            if _is_mirrored(frame, name, factors):
                break
        responses += [name] * (role is not _Role.REMARKS)
        is_last &= name not in named and role in (_Role.EMPTY, _Role.REMARKS)
    return responses[::-1]


def last_column(frame: pd.DataFrame, taken: Collection[str | None]) -> list[str]:
    """The last column with values and no other use, if it could be a response."""
    roles = _roles(frame, taken)
    free = [name for name in roles if roles[name] is not _Role.REMARKS]
    last = [name for name in free if roles[name] is not _Role.EMPTY][-1:] or free[-1:]
    return [name for name in last if frame[name].nunique() not in (2, 3)]


def check_labels_kept(frame: pd.DataFrame, names: Iterable[str]) -> None:
    """Refuse a factor that has one value or none, as when its other label was taken for a missing value."""
    for name, column in select(frame, names).items():
        if column.nunique() == 1 and column.isna().any():
            raise DataError(
                f"Factor '{name}' is '{column.dropna().iloc[0]}' or missing in every run. If its other label, such as "
                "NA or None, was read as missing, rename that label, or read the file with --missing '' "
                "(in Python, read_table with missing=[''])."
            )


def _roles(frame: pd.DataFrame, taken: Collection[str | None]) -> dict[str, _Role]:
    """What each column without another use seems to hold."""
    names = [name for name in frame.columns.tolist() if name not in taken and not is_bookkeeping(name)]
    columns, off_level = select(frame, names), []
    roles: dict[str, _Role] = {}
    for name, column in columns.items():
        codes, levels = column.array.factorize()
        missing = (codes < 0).mean() if len(levels) else 1.0
        if _REMARKS.fullmatch(name.strip()) and (missing > 0.5 or column.dtype.kind == "O"):
            roles |= {name: _Role.REMARKS} if len(levels) else {}
        elif not len(levels):
            roles[name] = _Role.EMPTY
        elif not _names_runs(column, len(levels)):
            check_labels_kept(frame, [name] if 0 < missing < 2 / 3 else [])
            if column.dtype.kind == "O" and _holds_words(column, codes):
                roles[name] = _Role.REMARKS
            elif len(levels) <= 3 and missing <= 0.5:
                roles[name] = _Role.FACTOR
            elif missing <= 0.5 and _is_near_levels(column):
                roles[name] = _Role.FACTOR
                off_level.append(name)
            else:
                roles[name] = _Role.REMARKS if column.dtype.kind == "M" else _Role.DOUBTFUL
    if off_level:
        factors = {name: _centred(columns[name]) for name in roles if roles[name] is _Role.FACTOR}
        roles |= {name: _Role.DOUBTFUL for name in off_level if _follows_others(name, factors)}
    return roles


def _names_runs(column: pd.Series, distinct: int) -> bool:
    """Whether a column numbers the runs, or spells out their settings as JMP's column Pattern does."""
    if column.dtype.kind not in "iu":
        return column.name == "Pattern" and distinct > 3
    return distinct == len(column) > 3 and np.ptp(column) == len(column) - 1


def _holds_words(column: pd.Series, codes: Ints) -> bool:
    """Whether text is remarks, as opposed to numbers with a slip or the labels of a factor, two of which are common."""
    if column.dropna().astype(str).str.match(r"\W?\d").mean() > 0.5:
        return False
    counts = np.sort(np.bincount(codes[codes >= 0], minlength=2))
    is_rare = counts[-2] < min(3, len(codes) / 4)
    return bool(is_rare or counts[-2:].sum() < len(codes) * (0.75 if len(counts) > 3 else 0.5))


def _is_near_levels(column: pd.Series) -> bool:
    present = column.dropna()
    values = numeric(present) if column.dtype.kind in "Mm" else as_numbers(present)
    return bool(np.isfinite(values).all()) and planned_ends(values) is not None


def _centred(column: pd.Series) -> Floats:
    """A factor's settings less their mean, and zero where one is missing."""
    codes, levels = pd.factorize(column)
    values: Any = as_numbers(pd.Series(levels)) if column.dtype.kind not in "Mm" else numeric(pd.Series(levels))
    values = (values if np.isfinite(values).all() else np.arange(len(levels)))[codes]
    return np.where(codes < 0, 0.0, values - values[codes >= 0].mean())


def _follows_others(name: str, factors: dict[str, Floats]) -> bool:
    """A response that one term dominates is near three levels too, but moves with that term, as no factor does."""
    own = factors[name]
    others = np.array([np.ones(len(own)), *(values for other, values in factors.items() if other != name)])
    left, right = np.triu_indices(len(others))
    terms = others[left] * others[right]
    terms -= terms.mean(axis=1, keepdims=True)
    return bool((np.abs(terms @ own) > _MOST_CORRELATION * np.linalg.norm(terms, axis=1) * np.linalg.norm(own)).any())


def _is_mirrored(frame: pd.DataFrame, name: str, factors: list[str]) -> bool:
    """Whether a column turns over between mirrored runs without following the factors, which no response does."""
    if not factors or not np.isfinite(own := as_numbers(frame[name])).all():
        return False
    settings = np.array([_centred(frame[factor]) for factor in factors]).T
    settings = np.rint(settings / np.maximum(np.abs(settings).max(axis=0), 1e-300))
    mirrors = settings @ settings.T == -(settings**2).sum(axis=1)
    first, second = np.nonzero(np.triu(mirrors & mirrors.T, 1))
    if len(first) < len(frame) / 3:
        return False
    own = own - own.mean()
    free = own - settings @ np.linalg.lstsq(settings, own)[0]
    odd, even = own[first] - own[second], own[first] + own[second]
    return bool(even @ even < _MOST_EVEN * (odd @ odd) and free @ free > _LEAST_UNEXPLAINED * (own @ own))
