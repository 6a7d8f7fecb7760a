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
    if smaller.groups is None or small.group is None:
        return None
    if (
        larger.groups is None
        or larger.layout is not smaller.layout
        or (big.x, big.separate) != (small.x, small.separate)
    ):
        return "the larger one lacks random effects of the smaller"
    pairs = combine([larger.groups.codes, smaller.groups.codes[order]]).max() + 1
    return None if pairs == larger.groups.count == smaller.groups.count else "they group the rows differently"


def _lacking_term(larger: Design, smaller: Design, pairing: Pairing) -> str | None:
    """Compare the spans of each response's predictors, with random numbers in place of the responses."""
    order, places = pairing.order, pairing.recode(np.arange(len(smaller.roles.responses), dtype=float)).astype(int)
    responses = generator(0).standard_normal((len(places), len(order)))
    own = responses[np.argsort(places)][:, np.argsort(order)]
    has, needs = (
        d.system.expand(np.nan_to_num(d.matrix({**d.values, **dict(zip(d.roles.responses, y, strict=True))})))
        for d, y in [(larger, responses), (smaller, own)]
    )
    mediators = responses[:-1]
    if larger.pairs is not None and smaller.groups is not None:
        mediators, order = has[larger.columns.mediators], smaller.groups.codes[order[larger.pairs.max(axis=0)]]
    for response, place in enumerate(places):
        outer = has[larger.system.column_of[larger.system.response_of == response]]
        if response < len(places) - 1:
            # Correlated residuals are another way to write the paths between mediators.
            outer = np.vstack([outer, np.delete(mediators, response, axis=0)])
        outer = (outer / np.maximum(np.linalg.norm(outer, axis=1, keepdims=True), 1e-300)).T
        inner = needs[smaller.system.column_of[smaller.system.response_of == place]][:, order].T
        left = np.linalg.norm(inner - outer @ np.linalg.lstsq(outer, inner)[0], axis=0)
        for term in np.flatnonzero(left > _OUTSIDE * np.linalg.norm(inner, axis=0)):
            return f"the larger one lacks '{smaller.terms(place)[term]}' for '{smaller.roles.responses[place]}'"
    for response, place in enumerate(places) if smaller.system.latent else ():
        for name in set(smaller.roles.adjusted_for[place]) - set(larger.roles.adjusted_for[response]):
            return f"the larger one lacks '{name}' for '{smaller.roles.responses[place]}'"
    return None


def check_same_measure(one: Design, other: Design) -> None:
    """Raise `ModelError` unless the two likelihoods are of the same things."""
    if len(one.system.gaussian) != len(other.system.gaussian):
        raise ModelError(
            "The models have different responses, or one takes as normal what the other takes as binary or a count. "
            "A density cannot be compared with a probability."
        )
    if (one.pairs is None) != (other.pairs is None):
        raise ModelError("A two-condition model is fitted to differences, so it compares only with another one.")
    if _group_level(one) != _group_level(other):
        raise ModelError("One model counts a response once for each group, and the other once for each row.")
    if _modelled_predictors(one) != _modelled_predictors(other):
        if one.pairs is not None:
            raise ModelError(
                "Under missing='fiml' the likelihood of two conditions includes each response's average, given the "
                "covariates. So both models need missing='fiml', and each covariate in some equation."
            )
        raise ModelError(
            "Under missing='fiml' the likelihood includes the incomplete predictors, given the complete ones. So "
            "models with incomplete predictors compare only if each has all the predictors, in some equation."
        )


def _group_level(design: Design) -> set[str]:
    system = design.system
    varying = system.auxiliary.responses if system.latent and system.auxiliary else system.responses
    return {design.names[column] for column in system.responses if column not in varying}


def _modelled_predictors(design: Design) -> tuple[set[str], set[str]] | None:
    """The incomplete predictors, and the columns that they are regressed on."""
    if (inner := design.system.auxiliary) is None or design.system.latent:
        return None
    return {design.names[own] for own in inner.responses}, {design.names[own] for own in inner.equations[0].predictors}
