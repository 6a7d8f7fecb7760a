"""Building a definitive screening design and its run sheet."""

import string
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError, SizeLimitError, listed, suggestion
from jaxmix.numerics.arrays import Ints
from jaxmix.numerics.random import Seed, generator
from jaxmix.results.summary import Summary
from jaxmix.screening.experiment import planning
from jaxmix.screening.experiment.conference import conference_matrix
from jaxmix.screening.experiment.factors import Coding
from jaxmix.screening.experiment.runs import MOST_RUNS, Runs
from jaxmix.screening.experiment.sheet import BLOCK, FAKE, RUN, is_bookkeeping
from jaxmix.screening.plan import Plan

LEAST_FACTORS, MOST_FACTORS, MOST_COLUMNS = 4, 48, 64
# The letters stop short of Y, the usual name of a response.
_LETTERS = string.ascii_uppercase[:24]


class Design(pd.DataFrame, Plan):
    """A DataFrame of runs, in the order in which to carry them out. What is derived from it is a plain DataFrame."""

    _metadata: ClassVar[list[str]] = ["_factors"]
    _factors: list[str] | None = None

    def _runs(self) -> Runs:
        return Runs(self, None, self._factors, None)

    def run_sheet(self, response: str | Sequence[str] = "Y") -> pd.DataFrame:
        """The runs with their numbers, and an empty column for each response."""
        names = [response] if isinstance(response, str) else list(response)
        sheet = pd.DataFrame(self, copy=True)
        sheet.insert(0, RUN, np.arange(1, len(sheet) + 1))
        for name in names:
            if name in sheet:
                raise ModelError(f"The run sheet already has a column '{name}'. Give the response another name.")
            sheet[name] = np.nan
        return sheet

    def summary(
        self, effect: planning.Effect = 1.0, sigma: float = 1.0, alpha: float = 0.05, terms: Sequence[str] | None = None
    ) -> Summary:
        """The size of the design, and its power and correlations by kind of term or in a stated model."""
        return planning.summary(self._runs(), effect, sigma, alpha, terms)


def dsd(
    factors: int | Sequence[str] | Mapping[str, Sequence[Any]],
    fake: int = 2,
    *,
    categorical: int | Sequence[str] = 0,
    blocks: int = 1,
    extra_centre: int = 0,
    randomize: bool = True,
    seed: Seed = 0,
    keep_fake: bool = False,
) -> Design:
    """Make a definitive screening design: a conference matrix, its mirror image and a centre run in each block.

    `factors` is a count or a list of names, for coded columns, or a dict from names to (low, high), for natural units.
    Two labels in place of numbers make a factor categorical. `categorical` is a number of further two-level factors,
    or names factors that take only their two ends. Each `fake` factor adds two runs and a degree of freedom for error,
    which the analysis needs to tell effects from noise.
    With categorical factors, centre runs come in mirrored pairs. The order is random within each block.
    """
    codings = _codings(factors, categorical)
    fake, blocks = whole_number("fake", fake), whole_number("blocks", blocks, 1)
    if len(codings) + fake > MOST_COLUMNS:
        raise SizeLimitError(f"Real and fake factors can number {MOST_COLUMNS} in all, not {len(codings) + fake}.")
    half = conference_matrix(len(codings) + fake)
    if blocks > len(half):
        raise ModelError(f"This design has {len(half)} pairs of runs, too few for {blocks} blocks.")
    two_level = [position for position, coding in enumerate(codings) if coding.two_level]
    centres = blocks + whole_number("extra_centre", extra_centre)
    if 2 * len(half) + centres * (2 if two_level else 1) > MOST_RUNS:
        raise SizeLimitError(f"A design can have {MOST_RUNS:,} runs. Ask for fewer centre runs.")
    block = np.concatenate([np.arange(len(half)), np.arange(centres)]) % blocks
    mirrored = np.where((np.arange(len(block)) < len(half)) | bool(two_level), 2, 1)
    rows = _fill_two_level(np.vstack([half, np.zeros((centres, len(half)), int)]), two_level, len(codings))
    signs = np.concatenate([[1, -1][:count] for count in mirrored])
    coded, block = np.repeat(rows, mirrored, axis=0) * signs[:, None], np.repeat(block, mirrored)

    order = generator(seed).permutation(len(coded)) if randomize else np.arange(len(coded))
    order = order[np.argsort(block[order], kind="stable")]
    columns = {coding.name: _settings(coding, coded[order, j]) for j, coding in enumerate(codings)}
    if keep_fake:
        columns |= {f"{FAKE}{j + 1}": column for j, column in enumerate(coded[order, len(codings) :].T)}
    design = Design(columns | ({BLOCK: block[order] + 1} if blocks > 1 else {}))
    design._factors = [coding.name for coding in codings]
    return design


def _fill_two_level(rows: Ints, two_level: Sequence[int], factors: int) -> Ints:
    """Replace the zeros of two-level factors by ±1, and change signs while that raises det X'X."""
    cells = [(row, column) for column in two_level for row in np.flatnonzero(rows[:, column] == 0)]
    rows = rows.astype(float)  # NumPy multiplies matrices of integers many times more slowly.
    for cell in cells:
        rows[cell] = 1
    real = rows[:, :factors]
    best, improved = np.linalg.slogdet(real.T @ real)[1], True
    while improved:
        improved = False
        for cell in cells:
            rows[cell] *= -1
            value = np.linalg.slogdet(real.T @ real)[1]
            if value > best + 1e-9:
                best, improved = value, True
            else:
                rows[cell] *= -1
    return rows.astype(int)


def _settings(coding: Coding, coded: Ints) -> list[Any] | pd.Categorical:
    if coding.categorical:
        # The declared order keeps the first label at −1 in the analysis, whichever sorts first.
        return pd.Categorical.from_codes((coded + 1) // 2, [coding.low, coding.high])
    middle: Any = None
    if not coding.two_level:
        # Fifteen digits turn 0.15000000000000002 into the 0.15 that the experimenter means.
        middle = float(f"{coding.middle:.15g}")
        middle = int(middle) if middle.is_integer() and isinstance(coding.low + coding.high, int) else middle
    return [(coding.low, middle, coding.high)[value + 1] for value in coded]


def _codings(factors: Any, categorical: Any) -> list[Coding]:
    named = [categorical] if isinstance(categorical, str) else categorical
    further = 0 if isinstance(named, Sequence) else whole_number("categorical", categorical)
    is_listed = isinstance(factors, Mapping | Sequence | pd.Index | np.ndarray) and not isinstance(factors, str)
    count = len(factors) if is_listed else whole_number("The number of factors", factors)
    if count + further < LEAST_FACTORS:
        raise ModelError(
            f"A definitive screening design needs at least {LEAST_FACTORS} factors, not {count + further}. "
            "With fewer, a factorial or a response-surface design serves better."
        )
    if count > MOST_FACTORS or count + further > MOST_COLUMNS:
        raise SizeLimitError(f"A design can have {MOST_FACTORS} factors, not {count + further}.")
    defaults = _LETTERS if count + further <= len(_LETTERS) else [f"X{j + 1}" for j in range(count + further)]
    names = [str(name) for name in factors] if is_listed else list(defaults[:count])
    names += [name for name in [*defaults[count:], *defaults] if name not in names][:further]
    two_level = [str(name) for name in named] if isinstance(named, Sequence) else names[count:]
    for name in two_level:
        if name not in names:
            raise ModelError(f"categorical names '{name}', which is not a factor. {suggestion(name, names)}")
    unusable = [n for j, n in enumerate(names) if n in names[:j] or not n.strip() or is_bookkeeping(n)]
    if unusable:
        raise ModelError(f"{listed(unusable)} cannot name a factor: it is empty, repeated or used by the run sheet.")
    ranges = {str(name): ends for name, ends in factors.items()} if isinstance(factors, Mapping) else {}
    return [_coding(name, ranges.get(name, (-1, 1)), name in two_level) for name in names]


def _coding(name: str, ends: Any, two_level: bool) -> Coding:
    values = list(ends) if isinstance(ends, Sequence | np.ndarray) and not isinstance(ends, str) else []
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if len(values) == 2 and values[0] != values[1]:
        if all(isinstance(value, str | bool) and value != "" for value in values):
            return Coding(name, values[0], values[1], two_level=True, categorical=True)
        if all(isinstance(value, Real) and np.isfinite(float(value)) for value in values) and values[0] < values[1]:
            return Coding(name, values[0], values[1], two_level)
    raise ModelError(f"Factor '{name}' needs a low and a higher number, or two different labels, not {ends!r}.")
