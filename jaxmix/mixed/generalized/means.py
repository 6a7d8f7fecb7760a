"""Marginal means of a generalized mixed model: of any of its parts, and over the population of groups."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmix.formula.parser import Expression
from jaxmix.formula.terms import parse_terms
from jaxmix.inference.back_transform import Inverse
from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.inference.means import Cells, Linearized, Link, Means, for_each
from jaxmix.inference.reference_grid import ReferenceGrid
from jaxmix.inference.uncertainty import Uncertainty
from jaxmix.mixed.base.new_rows import fixed_effects
from jaxmix.mixed.design.matrices import Grouping, MixedDesign
from jaxmix.mixed.generalized.prediction import mean_cutpoint
from jaxmix.mixed.generalized.quantities import Linear, Quantity
from jaxmix.numerics.arrays import Floats

if TYPE_CHECKING:
    from jaxmix.mixed.generalized.estimates import GLMMEstimates

LATENT_SCALE = "The link scale is that of η less the mean cutpoint."


def all_variables(design: MixedDesign) -> FixedEffects:
    """The terms of the mean and of the other parts together, from which to lay out a grid. It has no matrix."""
    fixed, recipes = fixed_effects(design), [design.fixed, *(part.fixed for part in design.parts.values())]
    if len(recipes) == 1:
        return fixed
    terms = [":".join(map(str, term)) for own in recipes for term in parse_terms(own.expression.text) if term]
    variables = tuple(dict.fromkeys(name for own in recipes for name in own.variables))
    levels = {name: values for own in reversed(recipes) for name, values in own.levels.items()}
    expression = Expression(" + ".join(dict.fromkeys(terms)) or "1", variables)
    return fixed._replace(design=replace(design.fixed, expression=expression, levels=levels))


def part_means(
    fit: "GLMMEstimates",
    grid: ReferenceGrid,
    offset: float | None,
    average: bool,
    part: str = "predictor",
    **options: Any,
) -> tuple[Means, list[str]]:
    """The means of a grid, with notes. `options` go to `uncertainty`."""
    quantity, (cells, notes) = Quantity(fit, part), Cells.of(fit.model.fixed_effects, grid, offset)
    notes = [*notes, *_meaning(fit, part), *["The means are averaged over the random effects."] * average]
    if quantity.is_linear and not average and not fit.family.categories:
        linear = Linearized(cells.x @ fit.coef.to_numpy() + cells.offset, cells.x, cells.gap)
        return Means(fit.uncertainty(**options), cells.index, cells.by, linear, _link(quantity)), notes
    return _means_of(quantity, cells, grid, average, fit.uncertainty(**options).of_parameters(fit.local.x)), notes


def _means_of(quantity: Quantity, cells: Cells, grid: ReferenceGrid, average: bool, tests: Uncertainty) -> Means:
    """A quantity in each cell. Every predictor is first averaged over the grid, on its own link scale.

    With categories, η becomes the latent mean, and their probabilities go with it.
    """
    fit = quantity.fit
    if quantity.part == "categories":
        return _means_of(quantity._replace(part="predictor"), cells, grid, average, tests)
    means = _means(quantity, cells, grid, average, tests)
    if quantity.part != "predictor" or not fit.family.categories:
        return means
    (value, gradient, gap), (centre, slopes) = means.linear, mean_cutpoint(fit)
    each = _means(quantity._replace(part="categories"), cells, grid, average, tests)
    return means._replace(linear=Linearized(value - centre, gradient - slopes, gap), categories=each)


def _means(quantity: Quantity, cells: Cells, grid: ReferenceGrid, average: bool, tests: Uncertainty) -> Means:
    fit, rows, gaps = quantity.fit, {}, [cells.gap[:, :0]]
    for name, design in quantity.designs.items():
        if design is None:
            rows[name] = Linear(np.ones((len(cells.x), 1)))
            continue
        if name == "mean":
            x, gap, offset = cells.x[:, int(design.has_cutpoints) :], cells.gap, cells.offset
        else:
            own, offsets = fixed_effects(design), design.source.offset
            (x, gap), offset = (
                own.split(grid.matrix(own)),
                np.full(len(cells.x), 0.0 if offsets is None else offsets.mean()),
            )
        moments = [_second_moments(grouping, grid) for grouping in design.groupings] if average else []
        rows[name] = Linear(x, offset, partial(_variance, moments, design.spans) if moments else None)
        gaps.append(gap)
    (value, _, gradient), gap = quantity.linearize(rows), np.hstack(gaps)
    if not quantity.is_linear or average:
        # A difference of curved functions is estimable only if both are.
        value, gap = np.where((abs(gap) <= 1).all(1), value, np.nan), gap[:, :0]
    index, by = cells.index, cells.by
    if quantity.part == "categories":
        index, by = for_each(list(fit.family.labels), fit.model.outcome.name, index), by + 1
    linear = Linearized(value.ravel(), gradient.reshape(value.size, -1), np.tile(gap, (value.size // len(gap), 1)))
    return Means(tests, index, by, linear, _link(quantity), is_linear=False)


def _link(quantity: Quantity) -> Link:
    return Link(partial(_inverse_of, quantity), quantity.link.ratio, quantity.link.is_share)


def _inverse_of(quantity: Quantity) -> Inverse:
    return lambda linear: (quantity.link.mean(linear), quantity.link.slope(linear))


def _variance(moments: list[Floats], spans: list[slice], factor: Floats) -> Floats:
    parts = zip(moments, (factor[span, span] for span in spans), strict=True)
    return np.sum([(own @ root * root).sum((1, 2)) for own, root in parts], 0)


def _second_moments(grouping: Grouping, grid: ReferenceGrid) -> Floats:
    """The mean of zz' in each cell, (cells, effects, effects)."""

    def products(frame: pd.DataFrame) -> Floats:
        values = grouping.values_for(frame)
        return (values[:, None] * values).reshape(grouping.width**2, -1).T

    variables = dict.fromkeys(name for recipe in grouping.recipes for name in recipe.variables)
    return grid.average(list(variables), products).reshape(-1, grouping.width, grouping.width)


def _meaning(fit: "GLMMEstimates", part: str) -> list[str]:
    """A note on what the means are means of, where that is not plain."""
    family = fit.family
    if part in ("zero", "dispersion"):
        return ["These are the probabilities of an extra zero." if part == "zero" else "These are the values of φ."]
    if family.categories:
        scores = ["These are the means of the categories' numbers."]
        return scores if part in ("mean", "conditional") else [LATENT_SCALE]
    if part == "predictor" and (family.zero or not family.linked):
        return ["These describe η, which is not the link of the overall mean here. Give scale='response' for that."]
    if family.zero:
        return [f"The means {'include' if part == 'mean' else 'leave out'} the extra zeros."]
    return []
