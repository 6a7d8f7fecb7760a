"""When one mediation model is a special case of another."""

import numpy as np

from jaxmix.data.columns import combine
from jaxmix.errors import ModelError
from jaxmix.mediation.design.variables import Design
from jaxmix.numerics.arrays import Ints
from jaxmix.numerics.random import generator
from jaxmix.results.response import Pairing

_OUTSIDE = 1e-6


def check_contains(larger: Design, smaller: Design, pairing: Pairing) -> None:
    """Raise `ModelError` unless the larger model's equations can give those of the smaller."""
    if reason := _other_kind(larger, smaller, pairing.order) or _lacking_term(larger, smaller, pairing):
        raise ModelError(f"The models are not nested: {reason}. Use jaxmix.compare.")


def _other_kind(larger: Design, smaller: Design, order: Ints) -> str | None:
    big, small = larger.roles, smaller.roles
    if (big.family, big.mediator_family) != (small.family, small.mediator_family):
        return "their families differ"
    if smaller.groups is None:
        return None
    if larger.groups is None or (big.x, big.separate) != (small.x, small.separate):
        return "the larger one lacks random effects of the smaller"
    pairs = combine([larger.groups.codes, smaller.groups.codes[order]]).max() + 1
    return None if pairs == larger.groups.count == smaller.groups.count else "they group the rows differently"


def _lacking_term(larger: Design, smaller: Design, pairing: Pairing) -> str | None:
    """Compare the spans of each response's predictors, with random numbers in place of the responses."""
    order, places = pairing.order, pairing.recode(np.arange(len(smaller.roles.responses), dtype=float)).astype(int)
    responses = generator(0).standard_normal((len(places), len(order)))
    own = responses[np.argsort(places)][:, np.argsort(order)]
    has, needs = (
        np.asarray(d.system.expand(d.matrix({**d.values, **dict(zip(d.roles.responses, y, strict=True))})))
        for d, y in [(larger, responses), (smaller, own)]
    )
    for response, place in enumerate(places):
        outer = has[larger.system.column_of[larger.system.response_of == response]]
        if response < len(places) - 1:
            # Correlated residuals are another way to write the paths between mediators.
            outer = np.vstack([outer, np.delete(responses[:-1], response, axis=0)])
        outer = (outer / np.maximum(np.linalg.norm(outer, axis=1, keepdims=True), 1e-300)).T
        inner = needs[smaller.system.column_of[smaller.system.response_of == place]][:, order].T
        left = np.linalg.norm(inner - outer @ np.linalg.lstsq(outer, inner)[0], axis=0)
        for term in np.flatnonzero(left > _OUTSIDE * np.linalg.norm(inner, axis=0)):
            return f"the larger one lacks '{smaller.terms(place)[term]}' for '{smaller.roles.responses[place]}'"
    return None
