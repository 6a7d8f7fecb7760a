"""Wald tests and intervals, on the normal or the t scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.errors import ModelError
from jaxmix.numerics.arrays import Floats


class Wald(NamedTuple):
    statistic: Floats
    p: Floats
    lower: Floats
    upper: Floats


def check_level(level: float) -> None:
    if not isinstance(level, float) or not 0 < level < 1:
        raise ModelError(f"The level must lie between 0 and 1, as in 0.95, not {level!r}.")


def wald(estimate: Floats, se: Floats, df: Any = None, level: float = 0.95, compiled: bool = False) -> Wald:
    """Test each estimate against zero and give its interval. Without `df` the reference is the normal.

    `compiled` is several times faster for thousands of t tests, once its kernel has been compiled.
    """
    check_level(level)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / se
    if df is None:
        p, quantile = 2 * special.ndtr(-np.abs(statistic)), special.ndtri((1 + level) / 2)
    elif compiled and statistic.size:
        from jaxmix.numerics.student import tail_and_quantile

        p, quantile = tail_and_quantile(statistic, df, level)
    else:
        p, quantile = 2 * special.stdtr(df, -np.abs(statistic)), special.stdtrit(df, (1 + level) / 2)
    return Wald(statistic, p, estimate - quantile * se, estimate + quantile * se)


def wald_table(
    index: Sequence[Any] | pd.Index, estimate: Floats, se: Floats, df: Any = None, level: float = 0.95
) -> pd.DataFrame:
    """The table that every fit shows: estimate, se, df where it applies, statistic, p, lower and upper."""
    degrees = {} if df is None else {"df": np.broadcast_to(df, np.shape(estimate))}
    columns = {"estimate": estimate, "se": se, **degrees, **wald(estimate, se, df, level)._asdict()}
    return pd.DataFrame(columns, index=index)
