"""Which effects a model reports, under which names, and at which values of the exposure and the moderator."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmix.data.params import numbers
from jaxmix.errors import ModelError, SizeLimitError, listed
from jaxmix.mediation.design.scaling import Scaling
from jaxmix.mediation.design.variables import Design
from jaxmix.mediation.equations.effects import Scenarios, chains_of
from jaxmix.mediation.equations.likelihood import Parameters
from jaxmix.numerics.arrays import Floats

MOST_EFFECTS = 5000

_MARGIN = 0.1
_ROUNDING = 1e-6
_PERCENTILES = (16, 50, 84)
_NATURAL_PARTS = ("indirect_control", "indirect_treated", "direct_control", "direct_treated")


class Comparison:
    """The values of the exposure and of the moderator at which effects are stated.

    `contrasts` maps a suffix of the names to the exposure's variables under control and treatment, and `points`
    maps one to the moderator's. `comparison` and `w_values` say the same in the user's terms.
    """

    names: tuple[str, ...]

    def __init__(self, design: Design, x_values: Any, w_values: Sequence[Any] | None) -> None:
        self.design, self._by_default = design, x_values is None and design.roles.x not in design.levels
        self.contrasts, self.comparison = _contrasts(design, x_values)
        self.points, self.w_values = _points(design, w_values)
        self.note = f"The effects compare {self.comparison}."

    def unsuited(self, exposures: Floats, reach: float = 1.0) -> str | None:
        """Why the default comparison does not suit these exposures, which must cover its middle `reach`."""
        if not self._by_default or not len(exposures) or (low := exposures.min()) == (high := exposures.max()):
            return None
        pair = self.contrasts[""][:, 0]
        as_wide = np.isclose(np.ptp(pair), np.ptp(default_exposures(exposures)[0]), atol=0)
        margin = _MARGIN * (high - low) - reach * np.ptp(pair) / 2
        if as_wide and (self.design.roles.linear or low - margin <= pair.mean() <= high + margin):
            return None
        return (
            f"{self.note} But '{self.design.roles.x}' runs from {low:g} to {high:g}. Give x_values=(control, treated)."
        )


class Estimands(Comparison):
    """The named effects of a single-level model."""

    def __init__(self, design: Design, x_values: Any, w_values: Sequence[Any] | None) -> None:
        super().__init__(design, x_values, w_values)
        roles = design.roles
        stages = sum(path in roles.moderated for path in ["a", "b"]) + ("d" in roles.moderated) * (len(roles.m) - 1)
        continuous = roles.moderator is not None and roles.moderator not in design.levels
        self._per_unit = continuous and stages == 1 and not design.system.binary
        if (count := len(self.contrasts) * len(self.points) * len(self._parts())) > MOST_EFFECTS:
            raise SizeLimitError(
                f"These mediators, exposures and moderator values make about {count:,} effects, past the limit of "
                f"{MOST_EFFECTS:,}. Name fewer in x_values or w_values."
            )
        rows = self._define()
        self.names = tuple(rows)
        self._readout = np.array([row.reshape(-1) for row in rows.values()])
        self._is_slope = np.array([name.startswith("index") and self._per_unit for name in rows])

    def scenarios(self, scaling: Scaling) -> Scenarios:
        """The comparisons in standardized variables. The leading axes of `scaling` are kept."""
        design, system = self.design, self.design.system
        x, w, m = design.index(design.exposure), design.index(design.moderator), design.index(design.mediators)
        centre, scale = scaling.centre[..., None, :], scaling.scale[..., None, :]
        contrasts = (np.array(list(self.contrasts.values())) - centre[..., None, x]) / scale[..., None, x]
        points = (np.array(list(self.points.values())) - centre[..., w]) / scale[..., w]
        unit = scaling.scale[..., system.responses[-1], None] * np.ones(len(self.names))
        # Steps of one standard deviation, scaled afterwards, lose no digits however large or small the units are.
        if design.roles.linear and design.roles.x not in design.levels:
            contrasts[..., 0] = [0, 1]
            unit = unit * np.diff(self.contrasts[""][:, 0]) / scaling.scale[..., x]
        if self._per_unit:
            points = np.concatenate([points, 0 * points[..., :1, :] + [[0], [1]]], axis=-2)
            unit = np.where(self._is_slope, unit / scaling.scale[..., w], unit)
        leading = scaling.scale.shape[:-1]
        values = np.zeros((*leading, len(self.contrasts), points.shape[-2], 2, 1 + len(m), system.variables))
        values[..., 0] = 1
        values[..., x] = contrasts[..., :, None, :, None, :]
        values[..., w] = points[..., None, :, None, None, :]
        values[..., np.arange(1, 1 + len(m)), m] = 1
        columns = system.expand(values[..., None]).reshape(*leading, -1, 2, 1 + len(m), system.width)
        columns[..., 1:, :] -= columns[..., :1, :]
        return Scenarios(columns, unit[..., None] * self._readout)

    def _define(self) -> dict[str, Floats]:
        """Each effect's weights on the parts of each scenario."""
        labels = list(self.points)
        shape = (len(self.contrasts), len(labels) + 2 * self._per_unit)
        rows = {}
        for contrast, level in enumerate(self.contrasts):

            def at(point: int, weights: Floats, contrast: int = contrast) -> Floats:
                row = np.zeros((*shape, len(weights)))
                row[contrast, point] = weights
                return row

            for name, weights in self._parts().items():
                if not self._is_moderated(name):
                    rows[name + level] = at(0, weights)
                    continue
                if name.partition(":")[0] == "indirect":
                    for label, (high, low, width) in self._differences(name, level).items():
                        rows[label] = (at(high, weights) - at(low, weights)) / width
                rows.update({name + level + label: at(point, weights) for point, label in enumerate(labels)})
        return rows

    def _is_moderated(self, name: str) -> bool:
        roles = self.design.roles
        if name == "total" or roles.family != "gaussian" or (name.startswith("direct") and roles.interaction):
            return bool(roles.moderated)
        single_step = name in [f"indirect:{mediator}" for mediator in roles.m]
        paths = {"direct"} if name == "direct" else {"a", "b"} if single_step else {"a", "b", "d"}
        return bool(paths & set(roles.moderated))

    def _parts(self) -> dict[str, Floats]:
        """The effects of one scenario, as weights on what `decompose` gives."""
        roles = self.design.roles
        chains = chains_of(len(roles.m), roles.serial)
        unit = np.eye(4 + len(chains))
        parts = {"indirect": unit[:2].mean(axis=0), "direct": unit[2:4].mean(axis=0)}
        parts["total"] = parts["indirect"] + parts["direct"]
        for index in sorted(range(len(chains)), key=lambda index: (len(chains[index]), chains[index])):
            parts["indirect:" + ">".join(roles.m[j] for j in chains[index])] = unit[4 + index]
        if chains and not roles.serial:
            parts["contrast"] = unit[4] - unit[5]
        return parts | (dict(zip(_NATURAL_PARTS, unit, strict=False)) if roles.natural else {})

    def _differences(self, name: str, level: str) -> dict[str, tuple[int, int, float]]:
        """The index of moderated mediation, or else a plain difference: two points, and what to divide by."""
        index, labels = name.replace("indirect", "index", 1) + level, list(self.points)
        moderator = self.design.roles.moderator
        assert moderator is not None
        if self._per_unit:
            return {index: (len(labels) + 1, len(labels), 1.0)}
        if moderator in self.design.levels:
            return {index + (labels[i] if len(labels) > 2 else ""): (i, 0, 1.0) for i in range(1, len(labels))}
        if labels == ["@low", "@high"]:
            return {index: (1, 0, self.w_values["high"] - self.w_values["low"])}
        return {f"{name}{level}{labels[-1]}-{labels[0][1:]}": (len(labels) - 1, 0, 1.0)} if len(labels) > 1 else {}


class MultilevelEstimands(Comparison):
    """The named effects of a 1-1-1 model, in which the mean of the groups' products aⱼbⱼ is ab + cov(a, b)."""

    def __init__(self, design: Design, x_values: Any, w_values: Sequence[Any] | None) -> None:
        super().__init__(design, x_values, w_values)
        blank = Parameters(np.zeros(len(design.system.column_of)), np.ones(2), None, np.eye(5))
        self.names = tuple(self._named(blank))

    def evaluate(self, parameters: Parameters) -> Floats:
        """The effects, along a last axis, of parameters in the data's units."""
        return np.stack(list(self._named(parameters).values()), axis=-1)

    def _named(self, parameters: Parameters) -> dict[str, Floats]:
        design, system = self.design, self.design.system
        change = np.diff(self.contrasts[""][:, 0])[0]
        steps = np.array([change, 1, change])
        a, b, direct = np.moveaxis(parameters.coef[..., list(system.random[:3])] * steps, -1, 0)
        factor = parameters.random[..., :3, :] * steps[:, None]
        cov_ab = np.sum(factor[..., 0, :] * factor[..., 1, :], axis=-1)
        named = {"indirect": a * b + cov_ab, "direct": direct, "total": a * b + cov_ab + direct}
        named |= {"a": a, "b": b, "cov_ab": cov_ab}
        exposure_mean = design.exposure[0]._replace(part="between")
        if design.mediator_means and exposure_mean in design.variables:
            x, m = design.index([exposure_mean, *design.mediator_means])
            a, b, direct = np.moveaxis(parameters.coef[..., system.position[[0, 1, 1], [x, m, x]]] * steps, -1, 0)
            named |= {"indirect_between": a * b, "direct_between": direct, "total_between": a * b + direct}
        sd = np.moveaxis(np.linalg.norm(factor, axis=-1), -1, 0)
        named |= dict(zip(["sd_a", "sd_b", "sd_direct"], sd, strict=True))
        return named | {"sigma_m": parameters.sigma[..., 0], "sigma_y": parameters.sigma[..., 1]}


def _has_two_values(values: Floats) -> bool:
    """Up to rounding, which arithmetic on a coded column leaves."""
    low, high = values.min(), values.max()
    rounding = _ROUNDING * (high - low)
    return bool(low < high and not ((values > low + rounding) & (values < high - rounding)).any())


def default_exposures(values: Floats) -> tuple[tuple[float, float], str]:
    """The control and the treated value of a numeric exposure, and the rule that gave them."""
    low, high, mean = values.min(), values.max(), values.mean()
    if _has_two_values(values):
        return (low, high), "its two values"
    return (mean - 0.5, mean + 0.5), "one unit around its mean"


def _contrasts(design: Design, x_values: Any) -> tuple[dict[str, Floats], str]:
    x = design.roles.x
    if x not in design.levels:
        x_values, rule = default_exposures(design.values[x]) if x_values is None else (design.in_days(x, x_values), "")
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


def _points(design: Design, w_values: Sequence[Any] | None) -> tuple[dict[str, Floats], dict[str, Any]]:
    w = design.roles.moderator
    if w is None:
        if w_values is not None:
            raise ModelError("w_values are values of the moderator, but no moderator is given.")
        return {"": np.zeros(0)}, {}
    if w_values is not None and (np.ndim(w_values) != 1 or not len(w_values)):
        raise ModelError(f"w_values must be a list of values of '{w}', not {w_values!r}.")
    if w in design.levels:
        levels = design.levels[w]
        codes = [design.level_code(w, value, "w_values") for value in (levels if w_values is None else w_values)]
        coding = np.eye(len(levels))[:, 1:]
        return {f"@{levels[code]}": coding[code] for code in codes}, {str(levels[code]): levels[code] for code in codes}
    values = design.values[w]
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
    return {f"@{label}": np.array([v]) for label, v in named.items()}, {label: float(v) for label, v in named.items()}
