"""The restricted likelihood-ratio test that one variance is zero."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from jaxmix.arguments import whole_number
from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.formula.parser import RandomTerm
from jaxmix.formula.terms import parse_terms
from jaxmix.mixed.base.fit import MixedFit
from jaxmix.mixed.base.new_rows import find_grouping
from jaxmix.mixed.base.variance_null import variance_null
from jaxmix.mixed.design.matrices import Grouping
from jaxmix.numerics.precision import in_float64
from jaxmix.numerics.random import Seed
from jaxmix.results.comparison import LikelihoodRatioTest


@dataclass(frozen=True, repr=False)
class VarianceTest(LikelihoodRatioTest):
    """`p` comes from `nsim` draws. `exact` is false where their distribution is an approximation."""

    nsim: int
    exact: bool

    @property
    def formula_null(self) -> str:
        return self.smaller

    def __getitem__(self, name: str) -> Any:
        check_choice("field", name, [*(field.name for field in fields(self)), "formula_null"])
        return getattr(self, name)


def restricted_test(
    fit: MixedFit, reml_model: Callable[[str], Any], group: str | None, effect: str | None, n: int, seed: Seed
) -> VarianceTest:
    """See `LMMFit.rlrt`. `reml_model` builds the model of a formula on the fit's rows."""
    whole_number("The number of simulated datasets", n, 1)
    design, formula = fit.design, fit.design.source.formula
    if group is None and len(design.groupings) > 1:
        raise ModelError(f"Say whose variance to test: one of {listed(fit.ngroups)}.")
    index = 0 if group is None else find_grouping(design, group)
    grouping = design.groupings[index]
    if effect is None and grouping.width > 1:
        raise ModelError(f"Say which effect of '{grouping.name}' to test: one of {listed(grouping.effects)}.")
    effect = grouping.effects[0] if effect is None else effect
    check_choice("effect", effect, grouping.effects)
    position = grouping.effects.index(effect)
    if any(block.size > 1 and span.start <= position < span.stop for block, span in grouping.covariance.placed):
        raise ModelError(
            f"'{effect}' is correlated with other effects of '{grouping.name}' or shares their variance, so it cannot "
            "be tested alone. Fit the model without it, and use jaxmix.lrt."
        )
    random = [text for term in formula.random if (text := _without(term, grouping, effect))]
    offsets = [f"offset({term})" for term in formula.offsets]
    null = f"{formula.response[0]} ~ {' + '.join([str(formula.fixed), *offsets, *random])}"
    notes = () if fit.model.reml else ("The model was refitted by REML for this test.",)
    full = fit if fit.model.reml else reml_model(fit.formula).fit(fit.response)
    if random:
        smaller = reml_model(null).fit(fit.response)
        if smaller.npar != fit.npar - 1:
            raise ModelError(f"'{effect}' cannot be left out of its term alone. Fit both models, and use jaxmix.lrt.")
    statistic = max(2 * (full.loglik - (smaller.loglik if random else _without_random_effects(full))), 0.0)
    distribution, exact = variance_null(design, design.spans[index].start + position, True, n, seed)
    p = float(distribution.p(statistic))
    return VarianceTest(statistic, 1, p, distribution.method, null, fit.formula, notes, n, exact)


def _without(term: RandomTerm, grouping: Grouping, effect: str) -> str:
    """Write a random term without one effect of a grouping, or nothing if that is all it has."""
    recipes = [own for own in grouping.recipes if own.expression == term.effects and effect in own.names]
    if set(term.group) != set(grouping.columns) or not recipes:
        return str(term)
    kept = [
        nodes
        for own, nodes in zip(recipes[0].terms, parse_terms(str(term.effects)), strict=True)
        if effect not in (recipes[0].names[column] for column in own.columns)
    ]
    effects = " + ".join(["0"] * (() not in kept) + [":".join(map(str, nodes)) or "1" for nodes in kept])
    return str(replace(term, effects=replace(term.effects, text=effects))) if kept else ""


@in_float64
def _without_random_effects(fit: MixedFit) -> float:
    """The restricted log-likelihood of a model with one variance, where that is zero."""
    prepared, zero = fit.model.prepare(fit.response), np.zeros((1, 1))
    return prepared.loglik(fit.model.estimator.evaluate(prepared, zero[None], zero)[0])[0]
