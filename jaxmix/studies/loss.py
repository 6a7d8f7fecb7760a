"""The rows that a replicate loses, in NumPy or in compiled code."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.data.columns import combine, is_numeric
from jaxmix.errors import DataError
from jaxmix.numerics import streams
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.linear_maps import linear_map
from jaxmix.numerics.packing import static, tree_of_arrays
from jaxmix.studies import keys
from jaxmix.studies.covariates import units_of


class _Hazard(NamedTuple):
    """Leaving after a visit has the log odds `intercept` + `slope` × its mean response, which `means` maps rows to.

    Visits are in order within subjects. `visit` is each row's, and `first_visit` that of the row's subject.
    """

    intercept: Any
    slope: Any
    means: Any
    visit: AnyArray
    first_visit: AnyArray

    def survival(self, responses: AnyArray) -> AnyArray:
        xp = namespace(responses)
        if xp is np and (gaps := np.isnan(responses)).any():
            # A generator's gap would spread to every visit through the zeros of `means`.
            with np.errstate(invalid="ignore"):
                means = (self.means @ np.where(gaps, 0.0, responses)) / (self.means @ ~gaps)
        else:
            means = self.means @ responses
        log_odds = self.intercept + self.slope * means
        # Past these limits a subject surely leaves or stays, and the sums keep their digits.
        risk = xp.logaddexp(0.0, xp.clip(xp.nan_to_num(log_odds, nan=-np.inf), -700.0, 40.0))
        before = xp.cumsum(risk, axis=0) - risk
        return xp.exp(before[self.first_visit] - before[self.visit])


@tree_of_arrays
class Loss:
    """Rows lost `at_random`, and subjects who leave for good. Either may be None.

    A subject stays while one uniform draw is below the chance of having stayed so far. That is `survival` for each row
    or, where it depends on the responses, follows from the `hazard`.
    """

    at_random: Any
    subject: AnyArray
    survival: AnyArray
    hazard: _Hazard | None
    subjects: int = static()

    def observed(self, responses: AnyArray, key: AnyArray, first: AnyArray) -> AnyArray:
        """The rows that replicates from `first` on keep, of the shape of their responses, (rows, lanes)."""
        rows, lanes = responses.shape
        draws = streams.uniform(key, first, self.subjects + rows * (self.at_random is not None), lanes)
        kept = True if self.at_random is None else draws[self.subjects :] >= self.at_random
        if not self.subjects:
            return kept
        return kept & (draws[self.subject] < (self.hazard.survival(responses) if self.hazard else self.survival))


def read_loss(
    design: pd.DataFrame,
    at_random: float = 0.0,
    dropout: float = 0.0,
    subject: str = "subject",
    time: str = "time",
    slope: float = 0.0,
    centre: float = 0.0,
) -> Loss | None:
    """At each visit after the first, a subject who is still there leaves with probability
    expit(logit(dropout) + slope · (the previous response − centre)). Return None if no row is ever lost."""
    chance = keys.number(at_random, "missing.at_random", 0, 0.99) or None
    dropout = keys.number(dropout, "missing.dropout", 0, 0.99)
    slope, centre = keys.number(slope, "missing.slope"), keys.number(centre, "missing.centre")
    if not dropout:
        return None if chance is None else Loss(chance, None, None, None, 0)
    subjects, times = units_of(design, subject, "missing.subject"), units_of(design, time, "missing.time")
    if not is_numeric(design[time]) and design[time].dtype != "category":
        raise DataError(f"missing.time: Column '{time}' holds text, which puts the visits in no order.")
    visit, first_visit = combine([subjects, times]), np.full(subjects.max() + 1, len(design))
    np.minimum.at(first_visit, subjects, visit)
    survival, hazard = (1 - dropout) ** (visit - first_visit[subjects])[:, None], None
    if slope:
        sizes = np.bincount(visit)
        means = linear_map(1 / sizes[visit], visit, np.arange(len(visit)), (len(sizes), len(visit)))
        hazard = _Hazard(special.logit(dropout) - slope * centre, slope, means, visit, first_visit[subjects])
    return Loss(chance, subjects.astype(np.uint32), survival, hazard, len(first_visit))
