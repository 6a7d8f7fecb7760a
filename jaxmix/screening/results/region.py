"""The settings over which the fits of one or several responses are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxmix.data.columns import numeric
from jaxmix.data.params import check_keys
from jaxmix.errors import ModelError
from jaxmix.results.summary import format_value
from jaxmix.screening.experiment.factors import Coding
from jaxmix.screening.results.regression import Regression
from jaxmix.screening.results.surface import Surface

Fits = Regression | Sequence[Regression] | Mapping[str, Regression]

_MOST_SHIFT = 0.25


def by_response(fits: Any) -> dict[str, Regression]:
    several = list(fits.values()) if isinstance(fits, Mapping) else fits if isinstance(fits, Sequence) else [fits]
    if not several or not all(isinstance(fit, Regression) for fit in several):
        raise ModelError("The fits must be results of jaxmix.screen: one, a list or a dict by response.")
    named = dict(fits) if isinstance(fits, Mapping) else {fit.name: fit for fit in several}
    if len(named) < len(several):
        raise ModelError("Two fits have responses of the same name. Give the fits as a dict with a name for each.")
    return named


def common_factors(fits: Mapping[str, Regression]) -> dict[str, Coding]:
    """The planned range that all fits cover. They can differ a little, where one lacks some runs."""
    factors: dict[str, Coding] = {}
    for factor in (factor for fit in fits.values() for factor in fit.model.runs.planned):
        known = factors.setdefault(factor.name, factor)
        if known == factor:
            continue
        is_alike = not (known.categorical or factor.categorical) and known.origin == factor.origin
        if not is_alike or np.abs(known.code([factor.low, factor.high]) - [-1, 1]).max() > _MOST_SHIFT:
            raise ModelError(f"Factor '{factor.name}' has different levels in two fits. Use fits to the same runs.")
        factors[factor.name] = replace(known, low=max(known.low, factor.low), high=min(known.high, factor.high))
    return factors


def _as_run(fits: Mapping[str, Regression], factor: Coding) -> Coding:
    """A factor with the range that the runs of all fits reached, on purpose or not."""
    own = [one for fit in fits.values() for one in fit.model.runs.factors if one.name == factor.name]
    return replace(factor, low=max(one.low for one in own), high=min(one.high for one in own))


def used_factors(fits: Mapping[str, Regression]) -> set[str]:
    """The factors in the terms of any fit."""
    return {fit.model.factors[j] for fit in fits.values() for j in fit.model.runs.terms.factors_in(fit.positions)}


def number_of(fits: Mapping[str, Regression], factor: Coding, setting: Any) -> Any:
    """A setting as its coding holds it: a label, a number, or a date or duration in days."""
    if np.ndim(setting) or pd.isna(setting):
        raise ModelError(f"The setting of '{factor.name}' must be one value, not {setting!r}.")
    if factor.categorical:
        return factor.setting(factor.code([setting])[0])
    frames = (fit.model.runs.rows.frame for fit in fits.values())
    fitted = next(frame[factor.name].dtype for frame in frames if factor.name in frame)
    return float(numeric(pd.Series([setting], name=factor.name), fitted)[0])


def constrained(fits: Mapping[str, Regression], fixed: Any, bounds: Any) -> tuple[list[Coding], list[str]]:
    """Each factor with the ends that it may take, and notes where those are not the experiment's."""
    factors, notes = common_factors(fits), []
    for given, name in [(fixed, "fixed"), (bounds, "bounds")]:
        check_keys(given, name, [], list(factors))
    for name in fixed.keys() & bounds.keys():
        raise ModelError(f"Factor '{name}' is both fixed and bounded. Name it in only one of them.")
    notes += [
        f"'{name}' was kept to its planned levels, {_ends_of(factor)}, though a run went beyond. Bounds can widen that."
        for name, factor in factors.items()
        if factor != _as_run(fits, factor) and not (factor.two_level or name in fixed or name in bounds)
    ]
    for name, setting in fixed.items():
        factor, value = _as_run(fits, factors[name]), number_of(fits, factors[name], setting)
        if abs(factor.code([value])[0]) > 1:
            notes.append(f"'{name}' is fixed outside {_range_of(factor)}, so the predictions are extrapolated.")
        factors[name] = replace(factor, low=value, high=value)
    for name, ends in bounds.items():
        factor, reached = factors[name], _as_run(fits, factors[name])
        if factor.categorical:
            raise ModelError(f"Factor '{name}' has labels, so it can be fixed but not bounded.")
        if np.shape(np.array(ends, object)) != (2,):
            raise ModelError(f"The bounds of '{name}' must be (low, high), with None for an open end, not {ends!r}.")
        low, high = (
            own if end is None or end in (-np.inf, np.inf) else number_of(fits, factor, end)
            for end, own in zip(ends, (factor.low, factor.high), strict=True)
        )
        inside = [end for end in (factor.low, factor.high) if low <= end <= high]
        inside = inside if factor.two_level else [max(low, reached.low), min(high, reached.high)]
        if not inside or inside[0] > inside[-1]:
            raise ModelError(f"The bounds {ends!r} leave '{name}' no setting in {_range_of(factor)}.")
        if np.abs(reached.code([low, high])).max() > 1:
            notes.append(f"The bounds of '{name}' were cut to {_range_of(reached)}.")
        factors[name] = replace(factor, low=inside[0], high=inside[-1])
    return list(factors.values()), notes


def _range_of(factor: Coding) -> str:
    return f"the experiment's range, {_ends_of(factor)}"


def _ends_of(factor: Coding) -> str:
    low, high = (format_value(factor.setting(end), 10) for end in (-1, 1))
    return f"{low} {'or' if factor.two_level else 'to'} {high}"


def surface_over(fit: Regression, factors: Sequence[Coding]) -> Surface:
    """A fit's surface as a function of all the factors, each from −1 at its low end to +1 at its high end."""
    by_name, own = {factor.name: factor for factor in factors}, fit.model.runs.factors
    low, high = np.array([one.code([by_name[one.name].low, by_name[one.name].high]) for one in own]).T
    stretch = np.array([[one.name == name for name in by_name] for one in own]) * (high - low)[:, None] / 2
    surface, centre = fit.surface, (low + high) / 2
    return Surface(float(surface(centre)), surface.gradient(centre) @ stretch, stretch.T @ surface.quadratic @ stretch)
