"""The values of the exposure and of the moderators at which effects are stated."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmix.data.params import numbers
from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.mediation.design.variables import Design
from jaxmix.numerics.arrays import Floats

_MARGIN = 0.1
_ROUNDING = 1e-6
_PERCENTILES = (16, 50, 84)


class Points(NamedTuple):
    """The values of one moderator by their labels: as its `variables`, and as the user states them."""

    variables: dict[str, Floats]
    values: dict[str, Any]


class Comparison:
    """`contrasts` maps a suffix of the names to the exposure's variables under control and treatment.

    `comparison` says the same in the user's terms, and `points` has the values of each moderator.
    """

    names: tuple[str, ...]

    def __init__(self, design: Design, x_values: Any, w_values: Any) -> None:
        self.design, self._by_default = design, x_values is None and design.roles.x not in design.levels
        self.contrasts, self.comparison = _contrasts(design, x_values)
        self.points = {name: points_of(design, name, own) for name, own in _by_moderator(design, w_values).items()}
        self.note = f"The effects compare {self.comparison}."

    @property
    def w_values(self) -> dict[str, Any]:
        """The moderator's values by their labels or, with two moderators, such a dict for each."""
        values = {name: own.values for name, own in self.points.items()}
        return next(iter(values.values())) if len(values) == 1 else values

    def indirect_in(self, total: str) -> str:
        """The name of the indirect effect that is part of a total one."""
        return total.replace("total", "indirect", 1)

    def conditions(self, labels: Mapping[str, str]) -> str:
        """Name the moderators' points: "low", or with two moderators "w=low,z=high"."""
        return ",".join(f"{name}={label}" if len(self.points) > 1 else label for name, label in labels.items())

    def unsuited(self, exposures: Floats, reach: float = 1.0) -> str | None:
        """Why the default comparison does not suit these exposures, which must cover its middle `reach`."""
        exposures = _known(exposures) if self._by_default else exposures[:0]
        if not len(exposures) or (low := exposures.min()) == (high := exposures.max()):
            return None
        pair = self.contrasts[""][:, 0]
        as_wide = np.isclose(np.ptp(pair), np.ptp(default_exposures(exposures)[0]), atol=0)
        margin = _MARGIN * (high - low) - reach * np.ptp(pair) / 2
        if as_wide and (self.design.roles.linear or low - margin <= pair.mean() <= high + margin):
            return None
        return (
            f"{self.note} But '{self.design.roles.x}' runs from {low:g} to {high:g}. Give x_values=(control, treated)."
        )


def is_continuous(design: Design, name: str) -> bool:
    """Whether a predictor is a number with more than two values."""
    return name not in design.levels and not _has_two_values(_known(design.values[name]))


def default_exposures(values: Floats) -> tuple[tuple[float, float], str]:
    """The control and the treated value of a numeric exposure, and the rule that gave them."""
    low, high, mean = float(values.min()), float(values.max()), float(values.mean())
    if _has_two_values(values):
        return (low, high), "its two values"
    return (mean - 0.5, mean + 0.5), "one unit around its mean"


def points_of(design: Design, w: str, w_values: Any) -> Points:
    if w_values is not None and (np.ndim(w_values) != 1 or not len(w_values)):
        raise ModelError(f"w_values must be a list of values of '{w}', not {w_values!r}.")
    if w in design.levels:
        levels = design.levels[w]
        codes = [design.level_code(w, value, "w_values") for value in (levels if w_values is None else w_values)]
        coding = np.eye(len(levels))[:, 1:]
        return Points({str(levels[c]): coding[c] for c in codes}, {str(levels[c]): levels[c] for c in codes})
    values = design.values[w]
    if design.system.latent and design.groups is not None:
        values = values[np.unique(design.groups.codes, return_index=True)[1]]
    low, high = values.min(), values.max()
    if w_values is not None:
        given = numbers(design.in_days(w, w_values), "w_values", (len(w_values),))
        named = {f"{value:.12g}": value for value in given}
    elif _has_two_values(values):
        named = {"low": low, "high": high}
    else:
        # The (n + 1)p rule, which PROCESS uses.
        percentiles = np.percentile(values, _PERCENTILES, method="weibull")
        spread = percentiles if percentiles[0] < percentiles[2] else [low, percentiles[1], high]
        named = dict(zip(["low", "mid", "high"], spread, strict=True))
    return Points({label: np.array([v]) for label, v in named.items()}, {label: float(v) for label, v in named.items()})


def _by_moderator(design: Design, w_values: Any) -> dict[str, Any]:
    names = design.roles.moderators
    if w_values is not None and not names:
        raise ModelError("w_values are values of the moderator, but no moderator is given.")
    if isinstance(w_values, Mapping):
        for name in w_values:
            check_choice("moderator in w_values", name, names)
        return {name: w_values.get(name) for name in names}
    if w_values is not None and len(names) > 1:
        raise ModelError(f"With two moderators, w_values is a dict with the keys {listed(names)}, or one of them.")
    return dict.fromkeys(names, w_values)


def _known(values: Floats) -> Floats:
    return values[~gaps] if (gaps := ~np.isfinite(values)).any() else values


def _has_two_values(values: Floats) -> bool:
    """Up to rounding, which arithmetic on a coded column leaves."""
    low, high = values.min(), values.max()
    rounding = _ROUNDING * (high - low)
    return bool(low < high and not ((values > low + rounding) & (values < high - rounding)).any())


def _contrasts(design: Design, x_values: Any) -> tuple[dict[str, Floats], str]:
    x = design.roles.x
    if x not in design.levels:
        given = default_exposures(_known(design.values[x])) if x_values is None else (design.in_days(x, x_values), "")
        x_values, rule = given
        if np.shape(x_values) != (2,) or np.ptp(numbers(x_values, "x_values", (2,))) == 0:
            raise ModelError(f"x_values must be two different values of '{x}', the control and the treated.")
        control, treated = map(float, x_values)
        digits = 4 + round(np.log10(max(abs(control), abs(treated)) / abs(treated - control)) + 0.5)
        words = f"{x} = {design.shown(x, treated, digits)} against {design.shown(x, control, digits)}"
        return {"": np.array([[control], [treated]])}, words + f", {rule}" * bool(rule)
    levels = design.levels[x]
    first, *others = design.compared_levels(x_values)
    coding = np.eye(len(levels))[:, 1:]
    contrasts: dict[str, Floats] = {
        f"[T.{levels[code]}]" if len(others) > 1 else "": coding[[first, code]] for code in others
    }
    return contrasts, f"{x} = {listed(levels[others])} against '{levels[first]}'"
