"""Δ and sd(b) at every step, which simulation and prediction need, found once for each distinct row."""

import numpy as np

from jaxmix.marginalized.integration import rules
from jaxmix.marginalized.integration.formulas import cumulative_logits, first_guess
from jaxmix.marginalized.integration.rules import Rule
from jaxmix.marginalized.integration.structure import Structure, Wiring
from jaxmix.marginalized.tabulated import grids
from jaxmix.marginalized.tabulated.emissions import solve_logistic
from jaxmix.marginalized.tabulated.lattices import posterior_lattice
from jaxmix.marginalized.tabulated.part import Part
from jaxmix.marginalized.tabulated.patterns import Patterns, distinct, distinct_rows, ranges
from jaxmix.numerics.arrays import Floats, Ints

_VALUES_AT_ONCE = 1 << 21
_STEPS_AT_ONCE = 1 << 13
# The spacing of the nodes times σ at which Δ is exact to rounding.
_EXACT = 0.6
# A lattice is refined until Δ moves by less than this, in two dimensions and in more.
_SETTLED_IN_TWO, _SETTLED = 1e-9, 1e-5


def conditional_intercepts(structure: Structure, predictors: Floats, lengths: Ints) -> tuple[Floats, Floats]:
    """Δ (steps, categories − 1) and sd (steps, axes), from `predictors` (steps, slots) of subjects of `lengths`."""
    row, example = distinct(distinct_rows(predictors))
    has_memory = structure.kind == "cholesky" or "transition" in structure.slots
    if not has_memory:
        predictors, lengths = predictors[example], np.ones(len(example), int)
    link, size = distinct_rows(predictors[:, structure.marginal_width :]), len(predictors)
    delta, sd = np.empty((size, structure.categories - 1)), np.empty((size, structure.axes))
    starts, identity = np.cumsum(lengths) - lengths, np.eye(predictors.shape[1])
    most = _STEPS_AT_ONCE // (structure.categories - 1) ** (3 if structure.axes > 1 else 1)
    for subjects in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(starts // most)) + 1):
        steps, zeros = ranges(starts[subjects], lengths[subjects]), np.zeros(len(subjects), int)
        by_visit = steps, 0 * steps, row[steps] if has_memory else steps, link[steps]
        patterns = Patterns(zeros, zeros + 1.0, lengths[subjects], *by_visit, zeros)
        part = Part(structure, Wiring(identity, 0 * identity[0], identity), predictors[None], np.ones(size), patterns)
        with np.errstate(all="ignore"):
            by_row, by_link = _solve(part)
        delta[steps], sd[steps] = by_row[part.layout.row], by_link[part.layout.link]
    return (delta, sd) if has_memory else (delta[row], sd[row])


def _solve(part: Part) -> tuple[Floats, Floats]:
    structure, layout = part.structure, part.layout
    marginal, stepped = part.predictors(np.ones((1, sum(structure.slots.values()))))
    logits, effects = cumulative_logits(marginal), part.real(stepped)
    if structure.kind == "independence":
        return logits, np.zeros((layout.links, structure.axes))
    if structure.family == "nominal":
        return _solve_on_lattices(part, logits, effects), effects["sd"]
    line = Structure(kind="intercept" if structure.has_effects else "transition")
    options, sd = rules.ladder(line)[4::4] or rules.ladder(line), effects["sd"]
    rule = grids.make_grid(line, options[int(rules.first_as_fine(options, _EXACT / max(sd.max(), 0.1)))], 1, False)
    if "transition" in structure.slots:
        part.emission(logits, effects, rule)
        return part.emission.delta[:, None], sd[:, None]
    lower, by_cut = -np.abs(logits).ravel(), np.repeat(sd[layout.row_link], logits.shape[1])
    against = np.exp(np.multiply.outer(by_cut, rule.nodes[0]))
    delta = solve_logistic(lower, against, rule.weights, first_guess(lower, by_cut**2))
    return -np.sign(logits) * delta.reshape(logits.shape), sd[:, None]


def _solve_on_lattices(part: Part, logits: Floats, effects: dict[str, Floats]) -> Floats:
    structure, delta = part.structure, logits
    factor = effects["factor"][effects["sd"].max(axis=1).argmax()]
    for size in grids.ladder(structure._replace(kind="intercept"))[::2]:
        part.emission(logits, effects, Rule(*posterior_lattice(size, factor, 1.0, False)))
        change, delta = np.abs(part.emission.delta - delta).max(), part.emission.delta
        if (
            change < (_SETTLED_IN_TWO if structure.axes == 2 else _SETTLED)
            or size.points * len(logits) > _VALUES_AT_ONCE
        ):
            break
    return delta
