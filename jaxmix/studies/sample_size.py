"""The smallest sample that reaches a given power."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxmix.errors import ModelError, listed
from jaxmix.numerics.arrays import Floats
from jaxmix.results.noted import NotedTable
from jaxmix.studies import keys

Axes = Mapping[str, Sequence[str]]
"""The variables that each axis of the grid sets."""


def size_variable(scenarios: pd.DataFrame, axes: Axes, along: str | None) -> tuple[str, list[str]]:
    """Return the variable that sets the sample size, and the variables of the other axes."""
    others = {
        name: [other for beside in axes.values() if name not in beside for other in beside]
        for names in axes.values()
        for name in names
        if scenarios[name].dtype.kind in "iuf"
    }
    if along is None:
        sizes = [name for name, rest in others.items() if _changes_rows(scenarios, rest)]
        if len(sizes) != 1:
            advice = "Put the design's size on the grid, or search for it with jaxmix.sample_size."
            found = f"Name one of {listed(sizes)} as along." if sizes else advice
            raise ModelError(f"A sample size needs one grid variable that changes the number of rows. {found}")
        along = sizes[0]
    return keys.choice(along, "along", others), others[along]


def _changes_rows(scenarios: pd.DataFrame, fixed: list[str]) -> bool:
    return len(scenarios.drop_duplicates([*fixed, "n_obs"])) > (len(scenarios.drop_duplicates(fixed)) if fixed else 1)


def smallest_sizes(power: pd.DataFrame, target: float, along: str, others: list[str], alpha: float) -> pd.DataFrame:
    """One row for each power curve in which there is an effect to find."""
    labels = [*others, "model", "term"]
    curves = power[power["kind"] != "type I error"].groupby(labels, sort=False)
    rows = [[*key, *_smallest(curve.sort_values(along), target, along, alpha)] for key, curve in curves]
    columns = [along, "power", "mcse", "failed", "interpolated", "lower", "upper", "reason"]
    table = NotedTable(rows, columns=[*labels, *columns])
    if not rows:
        cause = "every test is of a true null hypothesis, such as a coefficient of zero" if len(power) else "no test"
        table.attrs["notes"] = [f"There is no sample size, because {'the study has ' * (not len(power))}{cause}."]
    return table


def _smallest(curve: pd.DataFrame, target: float, along: str, alpha: float) -> list[Any]:
    """The first size from which the power stays at the target, or else NaN with the power of the largest size."""
    sizes, power, mcse, fits = (curve[name].to_numpy(float) for name in [along, "power", "mcse", "fits"])
    first = bracket(power, target)
    shown = min(first, len(sizes) - 1)
    crossings = [
        crossing(sizes, curve[name].to_numpy(float), fits, target) for name in ["power", "power_upper", "power_lower"]
    ]
    size = curve[along].iloc[first] if first < len(sizes) else np.nan
    reason = _why_blank(curve, along, first, target, alpha)
    return [size, power[shown], mcse[shown], curve["failed"].iloc[shown], *crossings, reason]


def _why_blank(curve: pd.DataFrame, along: str, first: int, target: float, alpha: float) -> str:
    """Why there is no size, or no interpolated one."""
    last, place = curve.iloc[-1], f"{along} = {curve[along].iloc[max(first - 1, 0)]:g}"
    if first == 0:
        return f"the smallest size, {place}, already has the power"
    if not curve["fits"].iloc[first - 1]:
        return f"every fit failed at {place}"
    if first < len(curve):
        return ""
    if last["power_upper"] < curve["power_lower"].max():
        return f"the power falls again by {place}"
    if last["power_lower"] <= alpha:
        return f"the power is no more than alpha even at {place}"
    if last[along] >= 2 * curve[along].iloc[0] and last["power_upper"] < _expected(curve.iloc[0], along, last, alpha):
        return f"the power levels off below the target by {place}, so something else limits it"
    guess = extrapolated(last[along], last["power"], last["fits"], target, alpha)
    return f"the largest size, {place}, is too small: try about {float(f'{guess:.2g}'):g} or more"


def _expected(first: pd.Series, along: str, last: pd.Series, alpha: float) -> float:
    """The power at the last size, had the noncentrality grown from the first's only as the fourth root of the size."""
    critical = special.ndtri(1 - alpha / 2)
    shift = critical + special.ndtri(first["power_lower"])
    return float(special.ndtr(shift * (last[along] / max(first[along], 1)) ** 0.25 - critical))


def bracket(power: Floats, target: float) -> int:
    """The position from which on the power is at the target."""
    short = np.flatnonzero(~(power >= target))
    return int(short[-1]) + 1 if len(short) else 0


def _probit(power: Any, fits: Any) -> Floats:
    least = 0.5 / np.maximum(fits, 1)
    return special.ndtri(np.clip(power, least, 1 - least))


def extrapolated(size: float, power: float, fits: float, target: float, alpha: float) -> float:
    """The size at which a z test with this power would have the target's, or infinity if it has none."""
    critical = special.ndtri(1 - alpha / 2)
    shift = critical + _probit(power, fits)
    return float(size * ((critical + special.ndtri(target)) / shift) ** 2) if shift > 0 else np.inf


def crossing(sizes: Floats, power: Floats, fits: Floats, target: float) -> float:
    """Interpolate between the two sizes around the target. For a z test, Φ⁻¹(power) is a straight line in √size."""
    first = bracket(power, target)
    pair = slice(first - 1, first + 1)
    if first in (0, len(sizes)) or np.isnan(power[pair]).any() or sizes[first - 1] < 0:
        return np.nan
    return float(np.interp(special.ndtri(target), _probit(power[pair], fits[pair]), np.sqrt(sizes[pair])) ** 2)
