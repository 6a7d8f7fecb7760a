"""The best settings of the factors, for one response or for several at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmix.data.params import check_keys, numbers
from jaxmix.errors import ModelError, listed
from jaxmix.numerics.arrays import Bools
from jaxmix.numerics.precision import in_float64
from jaxmix.results.summary import Summarized, Summary, format_value
from jaxmix.screening.results.desirability import Wish, extreme, maximize, ramp
from jaxmix.screening.results.region import Fits, by_response, constrained, surface_over, used_factors
from jaxmix.screening.results.regression import Regression
from jaxmix.screening.results.surface import Surface

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Goal = str | float

_DIRECTIONS = {"maximum": 1, "maximize": 1, "max": 1, "minimum": -1, "minimize": -1, "min": -1}


@dataclass(frozen=True, repr=False)
class BestSettings(Summarized):
    """The `settings` in natural units, and the `predictions` there with an interval for one new run.

    `desirability` is the weighted geometric mean over the responses. `free` names the factors that are in no model.
    """

    settings: pd.Series
    predictions: pd.DataFrame
    desirability: float
    free: tuple[str, ...]
    notes: tuple[str, ...]
    level: float
    fits: Mapping[str, Regression]

    def plot(self) -> "Figure":
        """Draw every response along every factor, through these settings."""
        return plot_profiles(self.fits, self.settings)

    def summary(self) -> Summary:
        several = len(self.predictions) > 1
        settings = self.settings.map(lambda value: format_value(value, 6)).to_frame()
        if self.free:
            settings[""] = ["any will do" if name in self.free else "" for name in settings.index]
        predictions = self.predictions.drop(columns=["se"] if several else ["se", "desirability"])
        tables = {"Factors": settings, f"Predictions, with {self.level * 100:g}% intervals for a new run": predictions}
        facts = {"Overall desirability": format_value(self.desirability, 3)} if several else {}
        return Summary.of("Best settings", facts, tables, self.notes)

    def to_dict(self) -> dict[str, Any]:
        """The results as plain Python values."""
        return {
            "settings": {
                name: value.isoformat()
                if isinstance(value, pd.Timestamp)
                else str(value)
                if isinstance(value, pd.Timedelta)
                else value
                for name, value in self.settings.items()
            },
            "predictions": self.predictions.to_dict("index"),
            "desirability": self.desirability,
            "free": list(self.free),
            "notes": list(self.notes),
        }


@in_float64
def best_settings(
    fits: Fits,
    goals: Goal | Sequence[Goal] | Mapping[str, Goal] = "maximum",
    *,
    limits: Sequence[Any] | Mapping[str, Any] | None = None,
    importance: Sequence[float] | Mapping[str, float] | None = None,
    fixed: Mapping[str, Any] | None = None,
    bounds: Mapping[str, Sequence[Any]] | None = None,
    level: float = 0.95,
) -> BestSettings:
    """Find the settings, within the factors' ranges, that best meet a goal for each response.

    A goal is `maximum`, `minimum` or a target value. A response's desirability runs in a straight line from 0 at its
    worse limit to 1 at its better limit, or from 0 at both limits to 1 at its target. `limits` holds (low, high),
    by default the lowest and highest prediction in the region. The geometric mean of the desirabilities, weighted
    by `importance`, is maximized. Each of these arguments is a list in the order of the fits, or a dict by response.
    `fixed` holds factors at settings, and `bounds` keeps them within (low, high); the region is what these leave.
    """
    named = by_response(fits)
    fixed = {} if fixed is None else dict(fixed) if isinstance(fixed, pd.Series) else fixed
    factors, notes = constrained(named, fixed, {} if bounds is None else bounds)
    two_level = np.array([factor.two_level for factor in factors])
    wanted = _for_each(goals, named, "goals", None)
    ends, weights = _for_each(limits, named, "limits", ()), _for_each(importance, named, "importance", 1.0)
    wishes = {}
    for name, fit in named.items():
        weight = float(numbers(weights[name], f"The importance of '{name}'"))
        if weight <= 0:
            raise ModelError(f"The importance of '{name}' must be above zero, not {weight:g}.")
        ramps, note = _ramps(name, surface_over(fit, factors), two_level, wanted[name], ends[name])
        wishes[name] = Wish(ramps, weight)
        notes += note
    point = maximize(list(wishes.values()), two_level)
    settings = pd.Series({f.name: f.setting(x) for f, x in zip(factors, point, strict=True)}, name="setting")
    each = np.clip([wish(point) for wish in wishes.values()], 0, 1)
    rows = [fit.predict(settings, interval="prediction", level=level) for fit in named.values()]
    predictions = pd.concat(rows).set_axis(list(named)).assign(desirability=each)
    predictions.insert(0, "goal", pd.Series(wanted, dtype=object))
    shares = np.array([wish.importance for wish in wishes.values()])
    if not each.all():
        missed = listed(predictions.index[each == 0])
        notes.append(
            f"No settings were found that keep every response in its limits. These come closest, but miss {missed}."
        )
    settled = used_factors(named) | fixed.keys() | (bounds or {}).keys()
    free = tuple(factor.name for factor in factors if factor.name not in settled)
    notes.append("These predictions take the chosen models as true. Confirm them with runs at these settings.")
    overall = float(np.prod(each ** (shares / shares.sum())))
    return BestSettings(settings, predictions, overall, free, tuple(notes), level, named)


@in_float64
def plot_profiles(fits: Fits, at: Mapping[str, Any] | pd.Series | None = None) -> "Figure":
    """Draw each response along each factor, with the others held `at` some settings or at their middle."""
    from jaxmix.screening.results import surface_plots

    return surface_plots.plot_profiles(by_response(fits), {} if at is None else dict(at))


def _ramps(name: str, surface: Surface, two_level: Bools, goal: Any, limits: Any) -> tuple[list[Surface], list[str]]:
    """The lines whose minimum is a response's desirability, and a note where its goal is out of reach."""
    is_target = isinstance(goal, Real) and not isinstance(goal, bool) and np.isfinite(float(goal))
    if not is_target and not (isinstance(goal, str) and goal in _DIRECTIONS):
        raise ModelError(f"The goal for '{name}' must be 'maximum', 'minimum' or a target value, not {goal!r}.")
    low, high = least, most = [float(surface(extreme(surface, sign, two_level))) for sign in (-1, 1)]
    notes = []
    if is_target and not least <= goal <= most:
        notes = [f"The target {goal:g} is out of reach: '{name}' is predicted to run from {least:.5g} to {most:.5g}."]
    if limits is not None and np.size(limits):
        low, high = numbers(limits, f"The limits of '{name}'", (2,)).tolist()
        if low >= high or (is_target and not low < goal < high):
            raise ModelError(f"The limits of '{name}' must be a low and a higher value, with any target between them.")
    elif least == most:
        return [ramp(surface, least - 1 - abs(least), least)], [
            f"No factor that is free to vary was found to move '{name}'."
        ]
    if is_target:
        return [ramp(surface, end, goal) for end, inside in [(low, low < goal), (high, goal < high)] if inside], notes
    return [ramp(surface, *(low, high)[:: _DIRECTIONS[goal]])], notes


def _for_each(values: Any, names: Mapping[str, Any], what: str, default: Any) -> dict[str, Any]:
    """Spread a list, a dict or one value over the responses. Without a default, a dict must name them all."""
    if isinstance(values, Mapping):
        check_keys(values, what, list(names) if default is None else [], list(names) if default is not None else [])
        return {name: values.get(name, default) for name in names}
    if values is None or np.isscalar(values):
        return dict.fromkeys(names, default if values is None else values)
    if len(values) != len(names):
        raise ModelError(f"{what} must have one entry for each of {listed(names)}, not {len(values)}.")
    return dict(zip(names, values, strict=True))
