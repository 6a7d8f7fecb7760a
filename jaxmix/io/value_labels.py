"""Whether a column of codes with value labels is a factor or numbers."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxmix.data.columns import AS_CODES, Undecided
from jaxmix.data.spelling import tidy
from jaxmix.errors import DataWarning, listed, warn
from jaxmix.io.cells import Conventions

_USUAL_FOR_MISSING = re.compile(r"[89]|9+[0-9]|9+\.9+|66+|77+|88+|9+0+[0-9]")
_AS_MISSING = "name it with --missing (in Python, read_table's missing=)"


def with_labels(column: pd.Series, labels: Mapping[Any, str], measure: str | None, rules: Conventions) -> pd.Series:
    """A column whose values all have labels is a factor in the order of its codes. Any other keeps its numbers.

    Where that could be wrong, the column is `Undecided`. `measure` is SPSS's nominal, ordinal or scale.
    """
    name = str(column.name)
    labels = {code: word for code, word in zip(labels, tidy(list(labels.values())), strict=True) if word}
    if column.dtype.kind in "Mm":
        return column
    if rules.missing:
        named = [code for code, word in labels.items() if word in rules.missing]
        column = column.mask(column.isin([*rules.missing, *rules.missing_numbers, *named]))
    if not labels:
        return column
    codes = sorted(column.dropna().unique().tolist())
    labelled, bare = [code for code in codes if code in labels], [code for code in codes if code not in labels]
    if not labelled:
        return column
    if column.dtype.kind not in "iuf":
        return column if name in rules.codes else _factor(column, codes, labels)
    stray = listed(f"{_spelled(code)} = {labels[code]}" for code in _apart(codes, labels))
    if name in rules.codes:
        if stray:
            warn(
                f"Column '{name}' keeps {stray} as a number. If that stands for no answer, {_AS_MISSING}.", DataWarning
            )
        return column
    if not bare:
        is_open = measure == "scale" and len(codes) > 2
        doubt = "is marked as a scale, yet all its values have labels" if is_open else None
    elif len(bare) < len(labelled) and (measure == "nominal" or bare[0] < labelled[0] or bare[-1] > labelled[-1]):
        doubt = f"has labels for all its values but {listed(map(_spelled, bare))}. If that is a slip, {_AS_MISSING}"
    elif stray:
        doubt = f"holds {stray} among its numbers. If that stands for no answer, {_AS_MISSING}"
    else:
        return column
    undecided = Undecided(f"Column '{name}' {doubt}. {AS_CODES}") if doubt else None
    return _factor(column, codes, labels, measure == "ordinal", undecided)


def _apart(codes: list[Any], labels: Mapping[Any, str]) -> list[Any]:
    """The labelled codes, such as -9 and 99, that stand apart from a scale as those for missing values do."""
    low = [code for code in codes if code < 0]
    if low and (any(code not in labels for code in low) or _is_bipolar(low, codes, labels)):
        low = [code for code in low if code in labels and _USUAL_FOR_MISSING.fullmatch(_spelled(-code))]
    high: list[Any] = []
    rest = [code for code in codes if code not in low]
    while rest and rest[-1] in labels and _USUAL_FOR_MISSING.fullmatch(_spelled(rest[-1])):
        high.insert(0, rest.pop())
    while high and rest and high[0] - rest[-1] <= 1:
        rest.append(high.pop(0))
    if bare := [code for code in rest if code not in labels]:
        # The first label above the unlabelled values marks the scale's end, so one after it lies beyond the scale.
        high = [code for code in rest if code > bare[-1]][1:] + high
    return low + high if rest else []


def _is_bipolar(low: list[Any], codes: list[Any], labels: Mapping[Any, str]) -> bool:
    """Whether the codes reach as far below zero as above it, as in -1, 0, 1."""
    return -codes[-1] in low and codes[-1] in labels


def _factor(
    column: pd.Series,
    codes: list[Any],
    labels: Mapping[Any, str],
    ordered: bool = False,
    doubt: Undecided | None = None,
) -> pd.Series:
    """Codes that share a label stay different levels."""
    words = [labels.get(code, _spelled(code)) for code in codes]
    uses = Counter(words)
    levels = [
        word if uses[word] == 1 else f"{word} ({_spelled(code)})" for word, code in zip(words, codes, strict=True)
    ]
    values = pd.Categorical.from_codes(pd.Index(codes).get_indexer(column), pd.Index(levels, name=doubt), ordered)
    return pd.Series(values, column.index, name=column.name)


def _spelled(code: Any) -> str:
    return code if isinstance(code, str) else str(code).removesuffix(".0")
