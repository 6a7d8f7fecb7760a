"""Which effects a model reports, and under which names."""

import copy
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import combinations, product
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmix.errors import SizeLimitError
from jaxmix.mediation.design.comparison import Comparison, Points
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.effects import Scenarios, chains_of
from jaxmix.mediation.equations.records import Parameters
from jaxmix.mediation.equations.system import System
from jaxmix.numerics.arrays import Floats, namespace

MOST_EFFECTS = 5000

_MOST_CONTRASTED_CHAINS = 15
_NATURAL_PARTS = ("indirect_control", "indirect_treated", "direct_control", "direct_treated")


class Plan(NamedTuple):
    """`Scenarios` before a dataset's scaling is known.

    `values`, (scenarios, 2, variables), are in the data's units where `in_units`, and otherwise standardized already.
    An effect is multiplied by each variable's scale to the power in `powers`, (effects, variables).
    """

    values: Any
    in_units: Any
    readout: Any
    powers: Any

    def scenarios(self, system: System, scaling: Scaling) -> Scenarios:
        xp, (centre, scale) = namespace(scaling.scale), scaling
        values = xp.where(self.in_units, (self.values - centre) / scale, self.values)
        steps = np.vstack([np.zeros(system.variables), np.eye(system.variables)[list(system.responses[:-1])]])
        columns = system.expand((values[:, :, None] + steps)[..., None])[..., 0]
        unit = xp.prod(xp.where(self.powers > 0, scale, xp.where(self.powers < 0, 1 / scale, 1.0)), axis=-1)
        return Scenarios(
            columns - (np.arange(len(steps)) > 0)[:, None] * columns[:, :, :1], unit[:, None] * self.readout
        )


class Reading(NamedTuple):
    """Weights on one moderator's points: one of them, or a difference, which may be an index or even a `slope`."""

    weights: Floats
    label: str = ""
    is_index: bool = False
    slope: bool = False

    @property
    def is_point(self) -> bool:
        return np.count_nonzero(self.weights) == 1


class Effect(NamedTuple):
    """One `part` of the effect of one `level` of the exposure, with a reading of each moderator that it depends on."""

    part: str
    level: str
    readings: Mapping[str, Reading]

    @property
    def labels(self) -> dict[str, str]:
        return {name: reading.label for name, reading in self.readings.items() if reading.label}

    @property
    def is_index(self) -> bool:
        return any(reading.is_index for reading in self.readings.values())


class Estimands(Comparison):
    """The named `effects` of a model without random slopes."""

    def __init__(self, design: Design, x_values: Any, w_values: Any) -> None:
        super().__init__(design, x_values, w_values)
        self.parts = _parts(design)
        points = int(np.prod([len(own.values) for own in self.points.values()]))
        if (count := len(self.contrasts) * points * len(self.parts)) > MOST_EFFECTS:
            raise SizeLimitError(
                f"These mediators, exposures and moderator values make about {count:,} effects, past the limit of "
                f"{MOST_EFFECTS:,}. Name fewer in x_values or w_values."
            )
        defined = (effect for level in self.contrasts for part in self.parts for effect in self._effects(part, level))
        self._adopt({self.name_of(effect): effect for effect in defined})

    def indirect_in(self, total: str) -> str:
        whole = self.effects[total]
        readings = {name: own for name, own in whole.readings.items() if self._depends("indirect", name)}
        return self.name_of(Effect("indirect", whole.level, readings))

    def along(self, effect: Effect, moderator: str, values: Floats) -> Self:
        """The estimands of one effect at each of some values of one moderator."""
        probe, labels = copy.copy(self), list(map(str, range(len(values))))
        probe.points = {**self.points, moderator: Points(dict(zip(labels, values[:, None], strict=True)), {})}
        readings = zip(labels, probe._each_point(moderator), strict=True)
        probe._adopt({label: effect._replace(readings={**effect.readings, moderator: own}) for label, own in readings})
        return probe

    def _adopt(self, effects: dict[str, Effect]) -> None:
        self.effects, self.names = effects, tuple(effects)
        design, levels = self.design, list(self.contrasts)
        system, x = design.system, design.columns.exposure
        shape = (len(levels), *(self._count(name) for name in self.points), 2, system.variables)
        values, in_units = np.zeros(shape), np.zeros(shape, bool)
        powers, factor = np.zeros((len(effects), system.variables), int), 1.0
        values[..., 0], powers[:, system.responses[-1]] = 1, 1
        contrasts = np.array(list(self.contrasts.values()))
        values[..., x], in_units[..., x] = contrasts.reshape(len(levels), *[1] * len(self.points), 2, len(x)), True
        # Steps of one standard deviation, scaled afterwards, lose no digits however large or small the units are.
        if design.roles.linear and design.roles.x not in design.levels:
            values[..., x], in_units[..., x], powers[:, x], factor = (
                [[0], [1]],
                False,
                -1,
                np.diff(contrasts[0, :, 0])[0],
            )
        for axis, (name, own) in enumerate(self.points.items(), 1):
            w, given = design.columns.moderators[name], np.array(list(own.variables.values()))
            points = np.vstack([given, [[0.0], [1.0]]]) if self._per_unit(name) else given
            np.moveaxis(values, axis, -2)[..., w] = points
            np.moveaxis(in_units, axis, -2)[..., : len(given), w] = True
            powers[:, w[0]] = [-(name in e.readings and e.readings[name].slope) for e in effects.values()]

        def weights(effect: Effect) -> Floats:
            readings = (effect.readings.get(name) or self._each_point(name)[0] for name in self.points)
            axes = [np.eye(len(levels))[levels.index(effect.level)], *(reading.weights for reading in readings)]
            return reduce(np.multiply.outer, [*axes, factor * self.parts[effect.part]]).reshape(-1)

        flat = (-1, 2, system.variables)
        self.plan = Plan(
            values.reshape(flat), in_units.reshape(flat), np.array([*map(weights, effects.values())]), powers
        )

    def _effects(self, part: str, level: str) -> Iterator[Effect]:
        """The differences between the moderators' points, and then the part at each of them."""
        names = [name for name in self.points if self._depends(part, name)]
        if part.partition(":")[0] == "indirect" or not self.design.roles.m:
            # Two moderators of one stage of a linear model add up, so that neither changes the other's index.
            stages = {frozenset(self._stages(name)) for name in names}
            additive = len(stages) == 1 and all(self._is_linear_in(name) for name in names)
            for count in range(1, 2 if additive else len(names) + 1):
                for differenced in combinations(names, count):
                    axes = {name: self._each_point(name) for name in names if not additive}
                    axes |= {name: self._differences(name) for name in differenced}
                    yield from (
                        Effect(part, level, dict(zip(axes, own, strict=True))) for own in product(*axes.values())
                    )
        for readings in product(*map(self._each_point, names)):
            yield Effect(part, level, dict(zip(names, readings, strict=True)))

    def name_of(self, effect: Effect) -> str:
        two, name = len(self.points) > 1, effect.part
        if effect.is_index:
            name = name.replace("indirect", "index", 1) if self.design.roles.m else "interaction"
        indexed = ":".join(moderator for moderator, reading in effect.readings.items() if reading.is_index)
        at = self.conditions(effect.labels)
        return name + effect.level + f"[{indexed}]" * (two and effect.is_index) + f"@{at}" * bool(at)

    def _depends(self, part: str, moderator: str) -> bool:
        roles = self.design.roles
        if part == "total" or roles.family != "gaussian" or (part.startswith("direct") and roles.interaction):
            return True
        single_step = part in [f"indirect:{mediator}" for mediator in roles.m]
        paths = {"direct"} if part == "direct" else {"a", "b"} if single_step else {"a", "b", "d"}
        # As a covariate of a binary or count mediator, it changes the exposure's effect on that.
        as_covariate = "a" in paths and roles.mediator_family != "gaussian" and moderator in roles.adjusted_for[0]
        return as_covariate or bool(paths & roles.moderated_by(moderator))

    def _stages(self, moderator: str) -> list[str]:
        """The steps along an indirect path that a moderator acts on."""
        roles = self.design.roles
        steps = ["a", *"d" * (len(roles.m) - 1), "b"] if roles.m else ["direct"]
        return [path for path in steps if path in roles.moderated_by(moderator)]

    def _is_linear_in(self, moderator: str) -> bool:
        return len(self._stages(moderator)) == 1 and not self.design.system.discrete

    def _per_unit(self, moderator: str) -> bool:
        """Whether the index is a slope, which is read from two further points."""
        return moderator not in self.design.levels and self._is_linear_in(moderator)

    def _count(self, moderator: str) -> int:
        return len(self.points[moderator].variables) + 2 * self._per_unit(moderator)

    def _each_point(self, moderator: str) -> list[Reading]:
        return list(map(Reading, np.eye(self._count(moderator)), self.points[moderator].variables))

    def _differences(self, moderator: str) -> list[Reading]:
        """The index of moderated mediation, or else a plain difference between the last point and the first."""
        unit, values = np.eye(self._count(moderator)), self.points[moderator].values
        labels = list(values)
        if self._per_unit(moderator):
            return [Reading(unit[-1] - unit[-2], is_index=True, slope=True)]
        if moderator in self.design.levels:
            return [Reading(unit[i] - unit[0], labels[i] * (len(labels) > 2), True) for i in range(1, len(labels))]
        if labels == ["low", "high"]:
            return [Reading((unit[1] - unit[0]) / (values["high"] - values["low"]), is_index=True)]
        return [Reading(unit[-1] - unit[0], f"{labels[-1]}-{labels[0]}")] * (len(labels) > 1)


def _parts(design: Design) -> dict[str, Floats]:
    """The effects of one scenario, as weights on what `decompose` gives."""
    roles = design.roles
    chains = chains_of(len(roles.m), roles.serial)
    unit = np.eye(4 + len(chains))
    if not roles.m:
        return {"direct": unit[2]}
    parts = {"indirect": unit[:2].mean(axis=0), "direct": unit[2:4].mean(axis=0)}
    parts["total"] = parts["indirect"] + parts["direct"]
    order = sorted(range(len(chains)), key=lambda index: (len(chains[index]), chains[index]))
    paths = {">".join(roles.m[j] for j in chains[index]): unit[4 + index] for index in order}
    parts |= {f"indirect:{path}": weights for path, weights in paths.items()}
    if len(chains) == 2:
        parts["contrast"] = unit[4] - unit[5]
    elif not roles.serial or (len(roles.m) > 2 and len(chains) <= _MOST_CONTRASTED_CHAINS):
        parts |= {f"contrast:{one}-{other}": paths[one] - paths[other] for one, other in combinations(paths, 2)}
    return parts | (dict(zip(_NATURAL_PARTS, unit, strict=False)) if roles.natural else {})


class MultilevelEstimands(Comparison):
    """The named effects of a 1-1-1 model, in which the mean of the groups' products aⱼbⱼ is ab + cov(a, b)."""

    def __init__(self, design: Design, x_values: Any, w_values: Any) -> None:
        super().__init__(design, x_values, w_values)
        blank = Parameters(np.zeros(len(design.system.column_of)), np.ones(2), None, np.eye(5))
        self.names = tuple(self._named(blank))

    def evaluate(self, parameters: Parameters) -> Floats:
        """The effects, along a last axis, of parameters in the data's units."""
        return np.stack(list(self._named(parameters).values()), axis=-1)

    def standard_units(self, within: Floats, between: Floats, full: bool) -> Floats:
        """What to divide the effects by, given each variable's standard deviation at the two levels."""
        columns, change = self.design.columns, abs(np.diff(self.contrasts[""][:, 0])[0])
        (m, y), (x,) = columns.responses, columns.exposure
        step, means = change / within[x] if full else 1.0, columns.covariates.get(self.design.roles.x, [])
        a, b = within[m] * step, within[y] / within[m]
        units = {"a": a, "sd_a": a, "b": b, "sd_b": b, "sigma_m": within[m], "sigma_y": within[y]}
        for name in (name for name in self.names if name.endswith("_between") and means):
            units[name] = between[y] * (change / between[means[0]] if full else 1.0)
        return np.array([units.get(name, a * b) for name in self.names])

    def _named(self, parameters: Parameters) -> dict[str, Floats]:
        columns, system = self.design.columns, self.design.system
        change = np.diff(self.contrasts[""][:, 0])[0]
        steps = np.array([change, 1, change])
        a, b, direct = np.moveaxis(parameters.coef[..., list(system.random[:3])] * steps, -1, 0)
        factor = parameters.random[..., :3, :] * steps[:, None]
        cov_ab = np.sum(factor[..., 0, :] * factor[..., 1, :], axis=-1)
        named = {"indirect": a * b + cov_ab, "direct": direct, "total": a * b + cov_ab + direct}
        named |= {"a": a, "b": b, "cov_ab": cov_ab}
        if len(means := [*columns.covariates.get(self.design.roles.x, []), *columns.mediator_means]) == 2:
            x, m = means
            a, b, direct = np.moveaxis(parameters.coef[..., system.position[[0, 1, 1], [x, m, x]]] * steps, -1, 0)
            named |= {"indirect_between": a * b, "direct_between": direct, "total_between": a * b + direct}
        sd = np.moveaxis(np.linalg.norm(factor, axis=-1), -1, 0)
        named |= dict(zip(["sd_a", "sd_b", "sd_direct"], sd, strict=True))
        return named | {"sigma_m": parameters.sigma[..., 0], "sigma_y": parameters.sigma[..., 1]}
