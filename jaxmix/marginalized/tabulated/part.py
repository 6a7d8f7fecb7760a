"""The penalized log-likelihood and its gradient for as many patterns as fit the cache, of one dataset or several."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmix.marginalized.integration.formulas import clip_logits, cumulative_logits
from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.integration.structure import Structure, Wiring
from jaxmix.marginalized.tabulated import chains
from jaxmix.marginalized.tabulated.effects import describe_effects
from jaxmix.marginalized.tabulated.emissions import Cumulative, Slopes, Transition
from jaxmix.marginalized.tabulated.layout import Layout, Totals
from jaxmix.marginalized.tabulated.nominal import Multinomial
from jaxmix.marginalized.tabulated.patterns import Patterns
from jaxmix.marginalized.tabulated.sampling import SampledChain
from jaxmix.numerics.arrays import Floats

_COMPLEX_STEP = 1e-40
_ORDINARY_LOGIT = 20.0


class Value(NamedTuple):
    """`logliks` is by pattern, `total` and `gradient` by dataset, `slopes` by row, and `sd` by link."""

    logliks: Floats
    total: Floats
    sd: Floats
    gradient: Any = None
    slopes: Any = None


class Part:
    """`matrix` and `wiring` are as in `Parameters`, less the padding of θ. `gap` is by step."""

    def __init__(self, structure: Structure, wiring: Wiring, matrix: Floats, gap: Floats, patterns: Patterns) -> None:
        self.structure, self.layout = structure, (layout := Layout(structure, patterns))
        self.datasets, width = layout.datasets, structure.marginal_width
        owner = layout.datasets[layout.visit_dataset] % len(matrix)
        marginal = wiring.slot[:, :width].any(axis=1)
        self.wiring = Wiring(wiring.placement[marginal], wiring.fixed[marginal], wiring.slot[marginal, :width])
        self.columns = matrix[owner[layout.row_visit], patterns.step[layout.row_visit]][:, marginal]
        self.rows_by_dataset = Totals(layout.visit_dataset[layout.row_visit], len(self.datasets))
        self.links_by_dataset = Totals(layout.link_dataset, len(self.datasets))
        steps = patterns.step[layout.link_visit]
        self.dependence = np.flatnonzero(wiring.placement[~marginal].any(axis=0))
        # How each parameter of the dependence moves the predictors of each link.
        moved = matrix[owner[layout.link_visit], steps] * wiring.placement.T[self.dependence, None]
        self.directions, self.gap = moved @ wiring.slot, gap[steps]
        emission = Multinomial if structure.family == "nominal" else Cumulative
        self.emission: Any = Transition(layout) if "transition" in structure.slots else emission(layout)

    def predictors(self, theta: Floats) -> tuple[dict[str, Floats], dict[str, Any]]:
        """The marginal predictors by row, and the effects by link with their complex steps."""
        structure, wiring, layout = self.structure, self.wiring, self.layout
        coefficients = self.rows_by_dataset.spread(theta @ wiring.placement.T + wiring.fixed)
        marginal = {k: v for k, v in structure.split((self.columns * coefficients) @ wiring.slot).items() if v.size}
        by_link = np.einsum("pls,lp->ls", self.directions, theta[:, self.dependence][layout.link_dataset])
        stepped = structure.split(by_link + 1j * _COMPLEX_STEP * self.directions)
        return marginal, describe_effects(structure, stepped, self.gap, layout)

    def __call__(self, theta: Floats, rule: Rule, ceiling: float, with_gradient: bool = True) -> Value:
        """`theta` has a row for each dataset of the patterns, as has a rule that differs between them."""
        structure, layout = self.structure, self.layout
        marginal, stepped = self.predictors(theta[self.datasets])
        effects = self.real(stepped)
        marginal, beyond = self._clipped(marginal)
        if rule.weights.ndim > 1:
            rule = Rule(rule.nodes[self.datasets], rule.weights[self.datasets])
        logliks, pull_back = self._integrate(cumulative_logits(marginal), effects, rule)
        logliks -= beyond
        # Each axis has its own penalty, since one on the largest would have a kink where two meet.
        sd = effects["sd"].reshape(layout.links, -1)
        excess = np.log(np.maximum(sd / ceiling, 1.0))
        total = np.bincount(layout.dataset, layout.patterns.count * logliks)
        total -= self.links_by_dataset(layout.link_count * np.vecdot(excess, excess))
        if not with_gradient:
            return Value(logliks, total, sd.max(axis=1))

        by_logit, by_effect = pull_back()
        slopes = _through_logits(structure, marginal, by_logit)
        gradient = self.gradient(slopes)
        penalty = 2 * layout.link_count[:, None] * excess / np.maximum(sd, ceiling)
        by_effect["sd"] = by_effect.get("sd", 0.0) - penalty.reshape(effects["sd"].shape)
        by_link = np.zeros(self.directions.shape[:2])
        for name in by_effect.keys() & stepped.keys():
            by_link += (stepped[name].imag * by_effect[name]).reshape(*by_link.shape, -1).sum(axis=-1)
        if len(by_link):
            gradient[:, self.dependence] = self.links_by_dataset(by_link.T) / _COMPLEX_STEP
        return Value(logliks, total, sd.max(axis=1), gradient, slopes)

    def real(self, stepped: dict[str, Any]) -> dict[str, Floats]:
        """The effects without their complex steps. A model without any has them at zero."""
        links, axes = self.layout.links, self.structure.axes
        absent = {"sd": np.zeros(links), "factor": np.zeros((links, axes, axes))}
        return absent | {name: np.ascontiguousarray(each[0].real) for name, each in stepped.items()}

    def gradient(self, slopes: Floats) -> Floats:
        """Carry slopes in the rows' marginal predictors over to θ, for each dataset."""
        return self.rows_by_dataset(self.columns * (slopes @ self.wiring.slot.T)) @ self.wiring.placement

    def covariate(self, parameter: int) -> Floats:
        """The column of a marginal parameter, (rows, 1)."""
        return self.columns @ self.wiring.placement[:, parameter, None]

    def _clipped(self, marginal: dict[str, Floats]) -> tuple[dict[str, Floats], Any]:
        """Beyond the clip the log-likelihood is linear, so the slopes at the clipped logits are the true ones."""
        if np.abs(marginal["mean"]).max() < _ORDINARY_LOGIT:
            return marginal, 0.0
        layout = self.layout
        beyond = clip_logits(self.structure, {"mean": marginal["mean"][layout.cell_row]}, layout.cell_code)[1]
        clipped = clip_logits(self.structure, marginal, np.zeros(layout.rows, int))[0]
        return dict(clipped), np.add.reduceat(beyond[layout.cell], layout.starts)

    def _integrate(self, logits: Floats, effects: dict[str, Floats], rule: Rule) -> tuple[Floats, Callable[[], Slopes]]:
        structure, layout = self.structure, self.layout
        if structure.order > 2:
            ends, _, _, from_ends = self.emission.intervals(logits, effects["sd"], rule)
            logliks, filtered = chains.tree_filter(layout, SampledChain(layout, ends, effects, rule))

            def emitted(by_end: Floats) -> Slopes:
                return from_ends(by_end, 0.0)
        else:
            emission, emitted = self.emission(logits, effects, rule)
            if structure.is_serial:
                chain = chains.PairChain if structure.order == 2 else chains.MarkovChain
                logliks, filtered = chains.tree_filter(layout, chain(layout, emission, effects, rule))
            else:
                logliks, filtered = chains.shared_filter(layout, emission, rule)

        def pull_back() -> Slopes:
            by_cell, by_link = filtered()
            by_logit, others = emitted(by_cell)
            return by_logit, by_link | others

        return logliks, pull_back


def _through_logits(structure: Structure, marginal: dict[str, Floats], by_logit: Floats) -> Floats:
    """The pullback of `cumulative_logits`."""
    if "log_spacing" not in marginal:
        return by_logit
    later = np.cumsum(by_logit[:, ::-1], axis=1)[:, ::-1]
    departure = [by_logit[:, 1:]] * ("departure" in marginal)
    return np.concatenate([later[:, :1], later[:, 1:] * np.exp(marginal["log_spacing"]), *departure], axis=1)
