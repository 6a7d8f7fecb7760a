"""Further runs that tell a fit's rival models apart."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.arguments import whole_number
from jaxmix.errors import SizeLimitError
from jaxmix.numerics.arrays import Floats, Ints
from jaxmix.numerics.blas import single_threaded_blas
from jaxmix.numerics.random import Seed, generator
from jaxmix.screening.beam import within_blocks
from jaxmix.screening.experiment.exchange import optimal_runs
from jaxmix.screening.experiment.factors import Coding, planned_ends
from jaxmix.screening.experiment.runs import MOST_RUNS, Runs
from jaxmix.screening.experiment.sheet import BLOCK, RUN, as_numbers, find_block, find_run_column, run_numbers
from jaxmix.screening.results.paths import CLOSE, Selection

# Prior standard deviations of coded coefficients, in units of the noise's.
_IN_A_MODEL, _POSSIBLE = 100.0, 0.5
_MOST_POSSIBLE = 120


def augment(fits: Sequence[Selection], count: int, seed: Seed) -> pd.DataFrame:
    """The run sheet of a Bayesian D-optimal new block (DuMouchel and Jones 1994) for fits to the same sheet."""
    count, runs, rng = whole_number("runs", count, 2), fits[0].model.runs, generator(seed)
    if len(runs.sheet) + count > MOST_RUNS:
        raise SizeLimitError(f"A screening experiment can have {MOST_RUNS:,} runs, not {len(runs.sheet) + count:,}.")
    positions, prior_sd = _terms_in_doubt(fits)
    # Centring takes out the old blocks. The new one's indicator comes first, and is zero in the old runs.
    old = np.vstack(
        [np.zeros(len(runs.rows)), within_blocks(runs.columns[positions], runs.columns[: runs.terms.forced])]
    )
    information = old @ old.T + np.diag(np.concatenate([[_IN_A_MODEL], prior_sd]) ** -2.0)
    factors = np.arange(len(runs.factors))
    factors_of = np.vstack([np.column_stack([factors, np.full_like(factors, -1)]), runs.terms.parents])
    factors_of = np.vstack([[-1, -1], factors_of[positions - runs.terms.forced]])
    levels = [_levels(factor, coded) for factor, coded in zip(runs.factors, runs.coded.T, strict=True)]
    with single_threaded_blas():
        coded = rng.permutation(optimal_runs(information, factors_of, levels, count, rng))
    return _run_sheet(runs, coded, [fit.name for fit in fits])


def _terms_in_doubt(fits: Sequence[Selection]) -> tuple[Ints, Floats]:
    """The terms of the fits and their rivals, with a vague prior, and with a tight one those that might join them."""
    terms = fits[0].model.runs.terms
    named = {name for fit in fits for model in [fit.terms, *fit.rivals(CLOSE)["terms"]] for name in model}
    is_named = np.isin(terms.names, list(named))
    in_use = np.isin(np.arange(len(terms.main_names)), terms.factors_in(np.flatnonzero(is_named)))
    possible = terms.admitted(in_use, "strong")
    wanted = is_named.copy()
    wanted[terms.main] = True
    wanted[terms.second] |= possible & (possible.sum() <= _MOST_POSSIBLE)
    return np.flatnonzero(wanted), np.where(is_named, _IN_A_MODEL, _POSSIBLE)[wanted]


def _levels(factor: Coding, coded: Floats) -> Floats:
    """The levels that were planned, whatever some runs were made at."""
    return np.linspace(*planned_ends(coded) or (-1.0, 1.0), 2 if factor.two_level else 3)


def _run_sheet(runs: Runs, coded: Floats, responses: Sequence[str]) -> pd.DataFrame:
    """Rows that go on from the sheet's, in their index, run numbers and blocks."""
    sheet, steps = runs.sheet, np.arange(1, len(coded) + 1)
    columns: dict[str, Any] = {find_run_column(sheet) or RUN: run_numbers(sheet).max() + steps}
    for factor, values in zip(runs.factors, coded.T, strict=True):
        columns[factor.name] = _settings(factor, values, runs.rows.frame[factor.name].dtype)
    block = runs.block or find_block(sheet, [*columns, *responses]) or BLOCK
    columns[block] = _next_block(sheet[block].dropna()) if block in sheet else 2
    last = sheet.index.max() if sheet.index.dtype.kind in "iu" else len(sheet) - 1
    return pd.DataFrame(columns | dict.fromkeys(responses, np.nan), index=last + steps)


def _settings(factor: Coding, coded: Floats, dtype: Any) -> Any:
    settings = [factor.setting(value) for value in coded.round(14)]
    if factor.categorical:
        return pd.Categorical(settings, [factor.low, factor.high]) if dtype.kind == "O" else settings
    if factor.origin is not None:
        return settings
    # Twelve digits turn 0.15000000000000002 into the 0.15 that the experimenter means.
    tidy = np.array([float(f"{value:.12g}") * (abs(value) > 1e-12 * factor.half_range) + 0.0 for value in settings])
    return tidy.astype(np.int64) if (tidy % 1 == 0).all() and np.abs(tidy).max() < 2**53 else tidy


def _next_block(labels: pd.Series) -> Any:
    """A label of the kind that the sheet's blocks have, which none of them has."""
    if labels.dtype.kind == "M":
        return labels.max() + pd.Timedelta(days=1)
    values = as_numbers(labels)
    if np.isfinite(values).all():
        number = int(values.max()) + 1 if len(values) else 2
        return str(number) if isinstance(labels.iloc[0] if len(values) else 0, str) else number
    known = set(labels.astype(str))
    return next(label for number in range(1, len(known) + 2) if (label := f"follow-up {number}") not in known)
