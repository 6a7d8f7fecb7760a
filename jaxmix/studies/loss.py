"""The rows that a replicate loses, in NumPy or in compiled code."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.data.columns import combine, factor, is_numeric
from jaxmix.errors import DataError, ModelError, listed
from jaxmix.inference.comparisons import level_name
from jaxmix.numerics import streams
from jaxmix.numerics.arrays import AnyArray, Floats, Ints, namespace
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
    drawn: Collection[str] = (),
    at_random: float = 0.0,
    dropout: Any = 0.0,
    by: str | None = None,
    subject: str = "subject",
    time: str = "time",
    slope: float = 0.0,
    centre: float = 0.0,
) -> Loss | None:
    """At each visit after the first, a subject who is still there leaves with probability
    expit(logit(dropout) + slope · (the previous response − centre)). Return None if no row is ever lost.

    `dropout` is one number, a list by visit, or a table of either by the levels of the column `by`. The `drawn`
    columns differ between replicates.
    """
    chance = keys.number(at_random, "missing.at_random", 0, 0.99) or None
    slope, centre = keys.number(slope, "missing.slope"), keys.number(centre, "missing.centre")
    if by is not None and not isinstance(dropout, Mapping):
        raise ModelError("missing.by needs missing.dropout as a table, with an entry for each of its levels.")
    if keys.is_number(dropout) and not dropout:
        return None if chance is None else Loss(chance, None, None, None, 0)
    subjects, times = units_of(design, subject, "missing.subject"), units_of(design, time, "missing.time")
    if not is_numeric(design[time]) and design[time].dtype != "category":
        raise DataError(f"missing.time: Column '{time}' holds text, which puts the visits in no order.")
    visit, first_visit = combine([subjects, times]), np.full(subjects.max() + 1, len(design))
    np.minimum.at(first_visit, subjects, visit)
    sizes, first = np.bincount(visit), first_visit[subjects]
    rate = np.bincount(visit, _dropout_by_row(design, drawn, dropout, by, times)) / sizes
    stayed = np.cumsum(np.log1p(-rate))
    survival, hazard = np.exp(stayed[visit] - stayed[first])[:, None], None
    if slope:
        means = linear_map(1 / sizes[visit], visit, np.arange(len(visit)), (len(sizes), len(visit)))
        hazard = _Hazard(special.logit(np.roll(rate, -1))[:, None] - slope * centre, slope, means, visit, first)
    return Loss(chance, subjects.astype(np.uint32), survival, hazard, len(first_visit))


def _dropout_by_row(design: pd.DataFrame, drawn: Collection[str], stated: Any, by: str | None, times: Ints) -> Floats:
    """The probability of leaving just before each row's visit."""

    def by_visit(value: Any, key: str) -> Floats:
        rates = [keys.number(rate, key, 0, 0.99) for rate in keys.as_list(value)]
        if not keys.is_number(value) and len(rates) != times.max():
            raise ModelError(f"{key} must list the {times.max()} visits after the first, not {len(rates)}.")
        return np.append(0.0, np.broadcast_to(rates, times.max()))[times]

    if not isinstance(stated, Mapping):
        return by_visit(stated, "missing.dropout")
    table = {level_name(level): value for level, value in stated.items()}
    column = _column_of(design, table) if by is None else keys.choice(by, "missing.by", list(design))
    if column in drawn:
        raise ModelError(f"missing.dropout cannot differ by '{column}', which is drawn afresh. Put it in the design.")
    (codes, levels), rates = factor(design[column]), np.zeros(len(design))
    names = [level_name(level) for level in levels]
    keys.table(table, "missing.dropout", [names[code] for code in np.unique(codes[times > 0])], names)
    for name, value in table.items():
        rates = np.where(codes == names.index(name), by_visit(value, f"missing.dropout.{name}"), rates)
    return rates


def _column_of(design: pd.DataFrame, levels: Collection[str]) -> str:
    """The one column that has these levels, and at most one more, as the first visit is."""
    few = [name for name in design if design[name].nunique() <= len(levels) + 1]
    found = [name for name in few if set(levels) <= set(map(level_name, design[name].unique()))]
    if len(found) != 1:
        cause = f"{listed(found)} all have" if found else "no column has just"
        raise ModelError(
            f"missing.dropout is a table, and {cause} the levels {listed(levels)}. Name one as missing.by."
        )
    return found[0]
