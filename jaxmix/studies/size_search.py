"""Searching for the sample size that gives a power, by small studies at one size after another."""

import math
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import pandas as pd

from jaxmix.errors import ModelError
from jaxmix.studies import keys
from jaxmix.studies.runner import PathLike, study
from jaxmix.studies.sample_size import bracket, crossing, extrapolated, smallest_sizes
from jaxmix.studies.sources import read_source

_NEAR = 0.03
_WIDENING = 1.25
_LONGEST_LEAP = 4
_MOST_ROUNDS = 16


def sample_size(
    source: PathLike | Mapping[str, Any] | None = None,
    /,
    *,
    along: str,
    power: float = 0.8,
    term: str | None = None,
    start: int = 20,
    step: int = 1,
    least: int = 4,
    most: int = 10_000,
    **stated: Any,
) -> pd.DataFrame:
    """Search for the smallest value of the variable `along` at which each test has the `power`.

    The other arguments are those of `study`, with "$" and `along` where the size belongs. Sizes are multiples of
    `step` from `least` to `most`. `attrs["tried"]` of the result has the power at each size that was simulated.
    """
    target, step = keys.probability(power, "power"), keys.whole(step, "step")
    limits = step * math.ceil(keys.whole(least, "least") / step), step * (keys.whole(most, "most") // step)
    if limits[0] >= limits[1]:
        raise ModelError(f"There must be two or more multiples of step = {step} from least = {least} to most = {most}.")
    if stated.get("out"):
        raise ModelError("A search keeps no folder. Run jaxmix.study at the size that it finds, with out=.")
    grid = keys.table(stated.pop("grid", None) or read_source(source)[0].get("grid", {}), "grid")
    stated.pop("report", None)
    axes = {name: keys.as_list(values) for name, values in grid.items() if name != keys.text(along, "along")}
    first = min(max(step * math.ceil(keys.whole(start, "start") / step), limits[0]), limits[1] - step)
    tables, others, alpha = [], list[str](), 0.05
    for entries in product(*axes.values()):
        point = {name: [entry] for name, entry in zip(axes, entries, strict=True)}
        sizes, tried = [first, min(2 * first, limits[1])], list[pd.DataFrame]()
        while sizes and len(tried) < _MOST_ROUNDS:
            result = study(source, grid={**point, along: sizes}, report={}, **stated)
            others = [name for names in result.manifest["axes"].values() for name in names if name != along]
            tried.append(result.power_curves(term))
            alpha = result.manifest["alpha"]
            curves = pd.concat(tried).sort_values(along).query("kind != 'type I error'").groupby(["model", "term"])
            proposed = {_next_size(own, along, target, alpha, _rounder(step, *limits)) for _, own in curves}
            sizes = sorted(proposed - {*pd.concat(tried)[along]})
        tables += tried
    rows = pd.concat(tables, ignore_index=True).drop(columns="scenario")
    found = smallest_sizes(rows, target, along, others, alpha)
    found.attrs["tried"] = rows[[*others, along, "model", "term", "power", "mcse", "failed"]].to_dict("list")
    return found


def _rounder(step: int, least: int, most: int) -> Callable[[float, int], int]:
    """Round up to a size that may be tried, so many steps further on."""
    return lambda size, steps: min(max(step * (math.ceil(size / step) + steps), least), most)


def _next_size(curve: pd.DataFrame, along: str, target: float, alpha: float, size: Callable[[float, int], int]) -> int:
    """A size to try or, where the search is over, one that was tried."""
    sizes, power, fits = (curve[name].to_numpy(float) for name in (along, "power", "fits"))
    first = bracket(power, target)
    if first == len(sizes):
        guess = extrapolated(sizes[-1], power[-1], fits[-1], target, alpha)
        return max(size(min(_LONGEST_LEAP * sizes[-1], (1 + _NEAR) * guess), 0), size(sizes[-1], 1))
    if first == 0:
        guess = extrapolated(sizes[0], power[0], fits[0], target, alpha)
        return min(size(max(sizes[0] / _LONGEST_LEAP, (1 - _NEAR) * guess), -1), size(sizes[0], -1))
    low, high = sizes[first - 1 : first + 1]
    if size(low, 1) >= high or high - low <= _NEAR * high:
        # The size is found, but its Monte Carlo limits need a size on either side of them.
        if bracket(curve["power_lower"].to_numpy(float), target) == len(sizes):
            return size(_WIDENING * sizes[-1], 0)
        return int(high) if bracket(curve["power_upper"].to_numpy(float), target) else size(sizes[0] / _WIDENING, -1)
    guess, room = crossing(sizes, power, fits, target), _NEAR * high / 2
    guess = (low + high) / 2 if math.isnan(guess) else min(max(guess, low + room), high - room)
    return min(max(size(guess, 0), size(low, 1)), size(high, -1))
