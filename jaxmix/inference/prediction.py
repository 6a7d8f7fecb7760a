"""What predictions share in every family: which new rows can be used, and intervals on the scale of a link."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxmix.data.frames import Data, Rows, as_frame, complete_rows, select
from jaxmix.inference.back_transform import Inverse
from jaxmix.inference.wald import wald
from jaxmix.numerics.arrays import Floats

COLUMNS = ["estimate", "se", "lower", "upper"]


def rows_to_predict(newdata: Data, names: Sequence[str]) -> tuple[pd.Index, Rows | None]:
    """The index of all the rows, and those that have a value in each of the columns `names`, if there are any."""
    whole = as_frame(newdata, names or None)
    complete = np.ones(len(whole), bool)
    for column in select(whole, names).values():
        complete &= column.notna().to_numpy()
    return whole.index, complete_rows(whole, names) if complete.any() else None


def through_link(linear: Floats, se: Floats, level: float, inverse: Inverse, df: Floats | None = None) -> Floats:
    """`COLUMNS` on a last axis. The interval is symmetric on the scale of `linear`, so it stays in the mean's range."""
    ends = [inverse(end)[0] for end in wald(linear, se, df, level)[2:]]
    mean, slope = inverse(linear)
    return np.stack([mean, se * np.abs(slope), np.minimum(*ends), np.maximum(*ends)], axis=-1)
