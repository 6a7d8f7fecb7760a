"""The best settings of the factors, for one response or for several at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.params import check_keys, numbers
from jaxmix.errors import ModelError, listed
from jaxmix.numerics.arrays import Bools
from jaxmix.numerics.precision import in_float64
from jaxmix.results.summary import Summarized, Summary, format_value
from jaxmix.screening.experiment.factors import Coding
from jaxmix.screening.results.desirability import Wish, extreme, maximize, ramp
from jaxmix.screening.results.regression import Regression
from jaxmix.screening.results.surface import Surface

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
    fits: Regression | Sequence[Regression] | Mapping[str, Regression],
    goals: Goal | Sequence[Goal] | Mapping[str, Goal] = "maximum",
    *,
    limits: Sequence[Any] | Mapping[str, Any] | None = None,
    importance: Sequence[float] | Mapping[str, float] | None = None,
    level: float = 0.95,
) -> BestSettings:
    """Find the settings, within the factors' ranges, that best meet a goal for each response.

    A goal is `maximum`, `minimum` or a target value. A response's desirability runs in a straight line from 0 at its
    worse limit to 1 at its better limit, or from 0 at both limits to 1 at its target. `limits` holds (low, high),
    by default the lowest and highest prediction in the region. The geometric mean of the desirabilities, weighted
    by `importance`, is maximized. Each of these arguments is a list in the order of the fits, or a dict by response.
    """
    named = _by_response(fits)
    factors = _common_factors(list(named.values()))
    two_level = np.array([factor.two_level for factor in factors])
    wanted = _for_each(goals, named, "goals", None)
    ends, weights = _for_each(limits, named, "limits", ()), _for_each(importance, named, "importance", 1.0)
    wishes, notes = {}, []
    for name, fit in named.items():
        weight = float(numbers(weights[name], f"The importance of '{name}'"))
        if weight <= 0:
            raise ModelError(f"The importance of '{name}' must be above zero, not {weight:g}.")
        ramps, note = _ramps(name, _over(fit, factors), two_level, wanted[name], ends[name])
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
    used = {fit.model.factors[j] for fit in named.values() for j in fit.model.runs.terms.factors_in(fit.positions)}
    free = tuple(factor.name for factor in factors if factor.name not in used)
    notes.append("These predictions take the chosen models as true. Confirm them with runs at these settings.")
    overall = float(np.prod(each ** (shares / shares.sum())))
    return BestSettings(settings, predictions, overall, free, tuple(notes), level)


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
        return [ramp(surface, least - 1 - abs(least), least)], [f"No factor was found to move '{name}'."]
    if is_target:
        return [ramp(surface, end, goal) for end, inside in [(low, low < goal), (high, goal < high)] if inside], notes
    return [ramp(surface, *(low, high)[:: _DIRECTIONS[goal]])], notes


def _by_response(fits: Any) -> dict[str, Regression]:
    several = list(fits.values()) if isinstance(fits, Mapping) else fits if isinstance(fits, Sequence) else [fits]
    if not several or not all(isinstance(fit, Regression) for fit in several):
        raise ModelError("best_settings takes the results of jaxmix.screen: one, a list or a dict by response.")
    named = dict(fits) if isinstance(fits, Mapping) else {fit.name: fit for fit in several}
    if len(named) < len(several):
        raise ModelError("Two fits have responses of the same name. Give the fits as a dict with a name for each.")
    return named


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


def _common_factors(fits: Sequence[Regression]) -> list[Coding]:
    factors: dict[str, Coding] = {}
    for factor in (factor for fit in fits for factor in fit.model.runs.factors):
        if factors.setdefault(factor.name, factor) != factor:
            raise ModelError(f"Factor '{factor.name}' has different levels in two fits. Use fits to the same runs.")
    return list(factors.values())


def _over(fit: Regression, factors: Sequence[Coding]) -> Surface:
    """A fit's surface as a function of all the factors."""
    chooser = np.array([[own == factor for factor in factors] for own in fit.model.runs.factors], float)
    return Surface(fit.surface.constant, fit.surface.linear @ chooser, chooser.T @ fit.surface.quadratic @ chooser)
