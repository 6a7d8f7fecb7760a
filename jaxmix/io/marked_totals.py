"""Refusing rows that a word marks as totals, where the numbers alone prove nothing: they are few, or out of date."""

import re
from itertools import pairwise

import numpy as np
import pandas as pd

from jaxmix.data.columns import place
from jaxmix.errors import DataError
from jaxmix.numerics.arrays import Floats

_SAMPLE = 100
_SUMMARY_ROWS = 10
_TOTAL = re.compile(
    r"(?:(?:grand |sub-?|overall )?(?:totals?|sum|mean|average)|avg\.?|median|overall|summe|gesamt|mittelwert|moyenne"
    r"|[합총소] *계|평 *균|전 *체|[合総总小]?[計计]|平均値?|全体)(?: *\(.*\))?:?",
    re.IGNORECASE,
)
_SUBTOTAL = re.compile(rf"(?:.* )?(?:{_TOTAL.pattern}|all|요약|集計)", re.IGNORECASE)


def check_marked_totals(frame: pd.DataFrame) -> None:
    """The word alone is never enough, since Total can be a firm and Average a level."""
    ends = [*range(len(frame))[-_SUMMARY_ROWS:], 0]
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind != "O" or not len(frame):
            continue
        column = frame.iloc[:, position]
        for row, word in zip(ends, map(str, column.array[ends].tolist()), strict=True):
            is_marked = _TOTAL.fullmatch(word) and frame.iloc[row, :position].isna().all()
            if is_marked and column.isin([word]).sum() == 1 and not _is_ordinary(frame, column, row):
                raise _sums_up(frame, row, word)
        words = list(map(str, column.array[:_SAMPLE].tolist()))
        if marks := set(filter(_SUBTOTAL.fullmatch, set(words))):
            rows, values = [row for row, word in enumerate(words) if word in marks], _numbers(frame[:_SAMPLE])
            if all(_ends_in_summary(values[start + 1 : end + 1]) for start, end in pairwise([-1, *rows])):
                raise _sums_up(frame, rows[0], words[rows[0]])


def _numbers(frame: pd.DataFrame) -> Floats:
    return frame.loc[:, [dtype.kind in "iuf" for dtype in frame.dtypes]].to_numpy(float, na_value=np.nan)


def _is_ordinary(frame: pd.DataFrame, labels: pd.Series, row: int) -> bool:
    """Whether every row has its own label, and this one's numbers lie among the others but away from their middle."""
    marks = list(filter(_TOTAL.fullmatch, map(str, labels)))
    if len(frame) < 5 or not labels.is_unique or len(marks) > 1 or frame.iloc[row].isna().any():
        return False
    values = _numbers(frame)
    own, others = values[row], pd.DataFrame(np.delete(values, row, axis=0))
    away = np.minimum(abs(own - others.mean()), abs(own - others.median())) > others.std() / 2
    is_like_sum = (own > others.max()) | (own < others.min()) | (abs(own - others.sum()) < others.std())
    return bool(away.any() and not is_like_sum.any())


def _ends_in_summary(block: Floats) -> bool:
    """Whether, of the columns that vary, the last has their mean or sum in the block's last row."""
    for values in block.T[::-1] if len(block) > 2 else ():
        if np.isfinite(values).all() and np.ptp(values[:-1]):
            rounding = 0.51 * 0.1 ** sum(round(values[-1], digits) != values[-1] for digits in range(12))
            return bool(np.isclose([values[:-1].mean(), values[:-1].sum()], values[-1], 1e-9, rounding).any())
    return False


def _sums_up(frame: pd.DataFrame, row: int, word: str) -> DataError:
    return DataError(
        f"The row in {place(frame.index, row)} is marked '{word}' and seems to hold sums or averages of other rows. "
        "Delete such rows, or give them another label if they are observations."
    )
