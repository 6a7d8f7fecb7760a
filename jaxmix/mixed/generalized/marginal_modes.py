"""The random effects of a fit that integrates its smallest groups out first.

At the joint mode, the effects of small groups are shrunk by more than their means are, and a large group around them
makes up for that. Its effect can then be off by several of its standard deviations. So the other effects are taken at
their modes with the small groups integrated out, and those of the small groups at their modes given the others.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmix.mixed.fitting.criterion import Criterion
from jaxmix.mixed.generalized.integration import hybrid
from jaxmix.mixed.generalized.likelihood import Structure, own_columns
from jaxmix.mixed.generalized.modes import conditional_modes, load
from jaxmix.mixed.generalized.search import Aux, response_at
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.packing import Packed


def marginal_modes(criterion: Criterion, statistics: Packed, basis: Floats, x: Floats, aux: Aux) -> list[Floats]:
    """In tiles: the random part of η, the scores there, and their means with the small groups integrated out."""
    found = _evaluate(replace(criterion, deviance=_at_modes), statistics, basis[..., None], x[:, None], aux)
    return [np.asarray(own) for own in found]


@compiled
def _evaluate(criterion: Criterion, statistics: Packed, basis: Array, x: Array, aux: Aux) -> Any:
    return criterion.objective(statistics, basis)(x, aux)


def _at_modes(factors: list[Array], free: Array, structure: Structure, statistics: Any, aux: Aux) -> Any:
    assert structure.rule is not None
    data, groups, rule = statistics[0], structure.groups, structure.rule._replace(rung=aux.rung)
    columns, response = own_columns(structure, data), response_at(structure, data, free)
    fixed, loadings = columns.fixed_part(structure.layout.split(free)[0]), load(factors, columns.values)
    modes = conditional_modes(groups, response, fixed, loadings, aux.predictor)
    centred = hybrid.recentre(rule, groups, response, fixed, loadings, modes, steps=5)
    effects = hybrid.given_the_rest(rule, groups, response, fixed, loadings, centred.effects)
    random = groups.random_part(loadings, effects)
    return jax.numpy.stack([random, response.score(fixed + random), centred.score])
