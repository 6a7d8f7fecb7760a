"""Probing a moderation: simple slopes, and the moderator's values at which an effect becomes significant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.inference.wald import check_level
from jaxmix.mediation.design.comparison import is_continuous
from jaxmix.mediation.design.estimands import Effect, Estimands
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.methods.dispatch import delta_method, restate
from jaxmix.mediation.methods.problem import Problem
from jaxmix.mediation.results.tables import Tables
from jaxmix.numerics.arrays import Floats
from jaxmix.results.summary import Summarized, Summary, format_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GRID = 41
_PRECISION = 1e-10

Band = Callable[[Floats], pd.DataFrame]
"""Gives an effect's table at some values of a moderator."""


class Arrow(NamedTuple):
    """The slope of one `response` on the column `cause`, which the `moderators` change. `path` is its letter."""

    response: int
    cause: int
    moderators: tuple[str, ...]
    path: str


@dataclass(frozen=True, repr=False)
class JohnsonNeyman(Summarized):
    """`boundaries` are the moderator's values, within its observed range, at which the interval reaches zero.

    `table` has the effect along that range, and `regions` the stretches between them, with their share of rows.
    """

    effect: str
    boundaries: Any
    table: pd.DataFrame
    regions: pd.DataFrame
    level: float
    method: str

    def summary(self) -> Summary:
        moderator = self.table.index.name
        ends = ", ".join(map(format_value, self.boundaries)) or f"none within the range of {moderator}"
        facts = {"Effect": self.effect, "Intervals": f"{100 * self.level:g}%, {self.method}", "Boundaries": ends}
        shown = self.table[(np.arange(len(self.table)) % 4 == 0) | self.table.index.isin(self.boundaries)]
        shown = (
            shown[["estimate", "se", "lower", "upper", "p"]]
            .rename(index=format_value)
            .rename_axis(index=None, columns=moderator)
        )
        return Summary.of(
            f"Johnson-Neyman regions of {moderator}", facts, {"Regions": self.regions, "Conditional effect": shown}
        )

    def plot(self, *, ax: Any = None) -> "Figure":
        """Draw the conditional effect with its band, and shade where that excludes zero."""
        from jaxmix.mediation.results.plots import conditional_effect

        return conditional_effect(self.effect, self.table, self.regions, self.level, ax)

    def to_dict(self) -> dict[str, Any]:
        def records(table: pd.DataFrame) -> Any:
            return table.astype({name: str for name in table if table[name].dtype.kind in "Mm"}).to_dict("records")

        ends = [value if isinstance(value, float) else str(value) for value in self.boundaries]
        tables = {"regions": records(self.regions), "table": records(self.table.rename_axis("moderator").reset_index())}
        return {"effect": self.effect, "moderator": self.table.index.name, "boundaries": ends, **tables}


def moderated_arrows(problem: Problem) -> dict[str, Arrow]:
    """By a label such as "mood ~ dose"."""
    design, system, arrows = problem.design, problem.system, {}
    roles, columns = design.roles, design.columns
    for own, response in enumerate(roles.responses):
        for cause in (*columns.exposure, *columns.mediators):
            path = [["d", "b"], ["a", "direct"]][cause in columns.exposure][response == roles.y]
            if system.position[own, cause] < len(system.column_of) and path in roles.moderation:
                arrows[f"{response} ~ {design.names[cause]}"] = Arrow(own, cause, roles.moderation[path], path)
    return arrows


def simple_slopes(fit: Tables, level: float) -> pd.DataFrame:
    if not fit.model.roles.moderators:
        raise ModelError("Simple slopes need a moderator, and this model has none.")
    points, weights, responses, labels = fit.model.estimands.points, [], [], []
    for name, arrow in moderated_arrows(fit._problem).items():
        for own in product(*(points[moderator].variables for moderator in arrow.moderators)):
            at = dict(zip(arrow.moderators, own, strict=True))
            weights.append(
                _slope(fit._problem, arrow, {w: points[w].variables[label][None] for w, label in at.items()})[0]
            )
            responses.append(arrow.response)
            labels.append((name, fit.model.estimands.conditions(at)))
    index = pd.MultiIndex.from_tuples(labels, names=["path", "at"])
    return fit._regressions[0].combinations(np.array(weights), 0.0, responses, index, level)


def johnson_neyman(fit: Tables, effect: str | None, moderator: str | None, level: float) -> JohnsonNeyman:
    from scipy.optimize import brentq

    check_level(level)
    design, moderator = fit.model.design, choose_moderator(fit.model.design, moderator)
    bands = _bands(fit, moderator, level)
    arrows = moderated_arrows(fit._problem)
    letters = {name: arrows[label].path for name in bands if (label := name.partition("@")[0]) in arrows}
    if effect is None:
        preferred = [name for name in bands if name.startswith("indirect") and name not in letters]
        preferred = preferred or (list(letters) if design.roles.family == "gaussian" else []) or list(bands)
        effect = next((name for name in preferred[:3] if name.endswith("=mid")), preferred[0])
    if effect not in bands and len(named := [name for name, path in letters.items() if path == effect]) == 1:
        effect = named[0]
    check_choice("effect that the moderator changes", effect, bands)
    band, values = bands[effect], design.values[moderator]
    grid = np.linspace(values.min(), values.max(), _GRID)
    table, found = band(grid), []
    for end in ("lower", "upper"):
        for left in np.flatnonzero(np.diff(table[end].to_numpy() > 0)):
            known = dict(zip(grid, table[end], strict=True))

            def height(w: float, end: str = end, known: dict[float, float] = known) -> float:
                return known[w] if w in known else band(np.array([w]))[end].item()

            found.append(brentq(height, grid[left], grid[left + 1], xtol=_PRECISION * np.ptp(grid)))
    boundaries = np.sort(found)
    table = (
        pd.concat([table, *(band(np.array([w])) for w in boundaries)]).set_axis(np.r_[grid, boundaries]).sort_index()
    )
    edges = np.r_[grid[0], boundaries, grid[-1]]
    lower, upper = (np.interp((edges[:-1] + edges[1:]) / 2, table.index, table[end]) for end in ("lower", "upper"))
    shown = design.as_given(moderator, edges)
    regions = {
        "from": shown[:-1],
        "to": shown[1:],
        "effect": np.select([lower > 0, upper < 0], ["positive", "negative"], "not significant"),
        "share_of_rows": np.bincount(np.searchsorted(boundaries, values), minlength=len(lower)) / len(values),
    }
    method = fit.equation_errors if effect in letters else fit.effect_errors
    table.index, ends = design.as_given(moderator, table.index.to_numpy()), shown[1:-1]
    return JohnsonNeyman(
        effect, ends.to_numpy() if ends.dtype.kind == "f" else ends, table, pd.DataFrame(regions), level, method
    )


def choose_moderator(design: Design, moderator: str | None) -> str:
    """The moderator along which to look, which must be continuous."""
    names = design.roles.moderators
    if not names:
        raise ModelError("Johnson-Neyman regions need a moderator, and this model has none.")
    if moderator is not None:
        check_choice("moderator", moderator, names)
        names = (moderator,)
    for name in (name for name in names if is_continuous(design, name)):
        return name
    raise ModelError(
        f"Johnson-Neyman regions need a continuous moderator, unlike {listed(names)}. See simple_slopes()."
    )


def _slope(problem: Problem, arrow: Arrow, at: Mapping[str, Floats]) -> Floats:
    """Weights on the standardized coefficients, a row for each row of the moderators' variables `at`.

    Any other factor of a product with the cause is at its mean.
    """
    system, (centre, scale) = problem.system, problem.scaling
    means = problem.sample.gram[0, : system.variables] / problem.sample.gram[0, 0]
    values = np.tile(means, (max(map(len, at.values())), 1))
    for name, given in at.items():
        own = problem.design.columns.moderators[name]
        values[:, own] = (given - centre[own]) / scale[own]
    weights = np.zeros((len(values), len(system.column_of)))
    for term in np.flatnonzero(system.response_of == arrow.response):
        if arrow.cause in (factors := system.factors(system.column_of[term])):
            weights[:, term] = values[:, [factor for factor in factors if factor != arrow.cause]].prod(axis=1)
    return weights * scale[system.responses[arrow.response]] / scale[arrow.cause]


def _bands(fit: Tables, moderator: str, level: float) -> dict[str, Band]:
    """Every effect and slope that changes with the moderator, by its name without that."""
    problem, estimands = fit._problem, fit.model.estimands
    bands: dict[str, Band] = {}
    assert isinstance(estimands, Estimands)

    def of_effect(effect: Effect, values: Floats) -> pd.DataFrame:
        probe = Problem.of(estimands.along(effect, moderator, values), problem.scaling, problem.sample)
        if fit._inference.parameters is None:
            return fit._tests(delta_method(probe, fit._fitted), probe.estimands.names, level)
        inference = restate(fit._inference, fit._fitted, lambda draws, _: probe.effects_of(draws))
        return fit._tests(inference, probe.estimands.names, level)

    def of_arrow(arrow: Arrow, others: Mapping[str, Floats], values: Floats) -> pd.DataFrame:
        weights = _slope(problem, arrow, {**others, moderator: values[:, None]})
        return fit._regressions[0].combinations(weights, 0.0, arrow.response, pd.RangeIndex(len(values)), level)

    for effect in estimands.effects.values():
        if moderator in effect.readings and effect.readings[moderator].is_point:
            rest = {name: reading for name, reading in effect.readings.items() if name != moderator}
            bands[estimands.name_of(effect._replace(readings=rest))] = partial(of_effect, effect)
    for name, arrow in moderated_arrows(problem).items():
        others = [other for other in arrow.moderators if other != moderator]
        for own in (
            product(*(estimands.points[other].variables for other in others)) if moderator in arrow.moderators else ()
        ):
            at = dict(zip(others, own, strict=True))
            fixed = {other: estimands.points[other].variables[label][None] for other, label in at.items()}
            bands[name + f"@{estimands.conditions(at)}" * bool(at)] = partial(of_arrow, arrow, fixed)
    return bands
