"""Tables of critical values, which the compiled stages look up by their degrees of freedom."""

from functools import lru_cache

import numpy as np
from scipy import special

from jaxmix.numerics.arrays import Floats


@lru_cache(maxsize=32)
def critical_f(numerator_df: int, denominator_df: int, alpha: float) -> Floats:
    """The F with an upper tail of `alpha`, for all degrees of freedom up to these. Zero stands for one."""
    numerator, denominator = (np.maximum(np.arange(most + 1), 1) for most in (numerator_df, denominator_df))
    table = special.fdtri(numerator[:, None], denominator, 1 - alpha)
    table.flags.writeable = False
    return table
