"""Confidence intervals for parameters and functions of them: their table, and those by the delta method."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.errors import ModelError
from jaxmix.inference.estimands import Estimands, Function, Targets
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.random import generator

NO_ERROR = "A blank belongs to an estimate that is on its boundary or arbitrary, and so has no error. Use the profile."

_PROBES = 4000


def interval_table(estimates: Estimands, targets: Targets, ends: Floats, notes: Sequence[str]) -> pd.DataFrame:
    """Set each target's estimate beside its row of `ends`. Ends that meet say nothing of the error, and are blank."""
    lower, upper = np.reshape(ends, (-1, 2)).T
    central, meet = [estimates.compute(target)[0] for target in targets.values()], lower == upper
    lower, upper = np.where(meet, np.nan, [lower, upper])
    table = pd.DataFrame({"estimate": central, "lower": lower, "upper": upper}, index=pd.Index(list(targets)))
    table.attrs["notes"] = [*notes, *["An interval of no width is left blank."] * bool(meet.any())]
    return table


def coefficient_intervals(estimates: Estimands, targets: Targets, tests: pd.DataFrame) -> pd.DataFrame:
    """The intervals in `tests`, whose rows are named as the `estimates` are, for targets that are all among those."""
    for label, target in targets.items():
        if not isinstance(target, str) or target not in tests.index:
            raise ModelError(f"This model has Wald intervals only for coefficients. For '{label}', use the profile.")
    ends = tests.loc[list(targets.values()), ["lower", "upper"]]
    return interval_table(estimates, targets, ends.to_numpy(), [])


def delta_error(values: Floats, step: float) -> Floats:
    """The standard error from values `step` ahead along each independent error, and then as far behind."""
    ahead, behind = np.split(values, 2)
    return np.linalg.norm(ahead - behind, axis=0) / (2 * step)


def delta_intervals(
    estimates: Estimands,
    targets: Targets,
    tests: pd.DataFrame,
    moved: Estimands,
    step: float,
    level: float,
    arbitrary: Collection[str],
) -> pd.DataFrame:
    """Coefficients keep the intervals of `tests`. The others are normal, and stay inside their range.

    `moved` has the parameters at the points of `delta_error`. The design does not determine the `arbitrary` ones.
    """
    reach, rows = special.ndtri((1 + level) / 2) * np.array([-1, 1]), []
    without_error, of_coefficients = (
        estimates.on_boundary().union(arbitrary),
        tests[["se", "lower", "upper"]].to_numpy(),
    )
    for target in targets.values():
        value, se = estimates.compute(target), delta_error(moved.compute(target), step)
        if target in estimates.coefficients:
            rows.append(of_coefficients[estimates.coefficients.index(target)])
        elif not 0 < se < np.inf or without_error.intersection(estimates.inputs(target)):
            rows.append([np.nan] * 3)
        elif isinstance(target, str):
            kind = estimates.kind(target)
            with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
                rows.append([se, *kind.inverse(kind.link(value) + reach * se * kind.slope(value))])
        else:
            rows.append([se, *np.clip(value + reach * se, *_range(estimates, target, of_coefficients[:, 0]))])
    numbers = np.reshape(rows, (-1, 3))
    table = interval_table(estimates, targets, numbers[:, 1:], [NO_ERROR] * bool(np.isnan(numbers).any()))
    table.insert(1, "se", numbers[:, 0])
    return table


def _range(estimates: Estimands, function: Function, coef_se: Floats) -> tuple[float, float]:
    """Which of −1, 0 and 1 bound a function, as a variance or a share, judged at parameters of every size."""
    random, probes = generator(0), {}
    distances = 10 ** random.uniform(-1, 1.3, _PROBES)
    for name, value in estimates.items():
        kind, noise = estimates.kind(name), distances * random.standard_normal(_PROBES)
        if name in estimates.coefficients:
            noise = np.sinh(noise) * (abs(value) + coef_se[estimates.coefficients.index(name)])
        with np.errstate(all="ignore"):
            probes[name] = kind.inverse(kind.link(value) + noise)
    values = estimates.replaced(probes).compute(function)
    values, bounds = values[~np.isnan(values)], np.array([-np.inf, -1.0, 0.0, 1.0, np.inf])
    return bounds[bounds <= values.min()].max(), bounds[bounds >= values.max()].min()
