"""Bringing generalized models to likelihoods that can be compared.

The errors of two likelihoods cancel best under one method. Where a larger model's extra variance is zero, its
likelihood must be that of the smaller one, error and all.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmix.mixed.design.matrices import Grouping
from jaxmix.mixed.generalized.integration.ladders import PROPAGATION, hybrid_over, propagation_for
from jaxmix.mixed.generalized.integration.report import method_names
from jaxmix.mixed.generalized.integration.rules import LAPLACE, Kind, Method

_BY_LAPLACE = "Quadrature fits were refitted by Laplace's approximation, the only one that all the models allow."
_BY_PROPAGATION = "Fits were refitted by expectation propagation, which one of the models needs, to share its error."
_BY_HYBRID = "Fits were refitted by quadrature over '{}' and Laplace's approximation over the rest, to share its error."
_BY_QUADRATURE = (
    "Fits by Laplace's approximation or a fixed rule were refitted by converged quadrature, so that all the "
    "likelihoods are equally accurate."
)


def on_one_footing(model: Any, peers: Sequence[Any], beside_exact: bool) -> tuple[Any, str | None]:
    """The model under the method for comparing it with its `peers`, itself among them, and a note on what that took.

    Peers under one and the same rule stay so, unless they stand `beside_exact` likelihoods of another kind.
    """
    rules = {tuple(method_names(peer.ladder, peer.joint)) for peer in peers}
    if not beside_exact and len(rules) == 1 and len(model.ladder) == 1:
        return model, None
    method, note = (_best(model), _BY_QUADRATURE) if beside_exact else _common_method(model, peers)
    twin = model.with_ladder((method,), nagq=1 if method == LAPLACE else None)
    if beside_exact and method.kind is not Kind.QUADRATURE:
        return twin, (
            f"The likelihood of '{model.formula}' is approximated by {method.kind.value}, while that of another model "
            "is exact. Where groups hold few binary responses, it can be off by a unit or more."
        )
    # A model that had yet to choose its method has no fit to redo.
    return twin, None if twin is model or len(model.ladder) > 1 else note


def _common_method(model: Any, peers: Sequence[Any]) -> tuple[Method, str]:
    # Rows of negative curvature can keep propagation from settling, so it is then for designs that have nothing else.
    concave = all(peer.integration_shape.concave for peer in peers)
    best = [_best(peer, may_propagate=concave) for peer in peers]
    if LAPLACE in best:
        return LAPLACE, _BY_LAPLACE
    if any(method.propagates for method in best) and all(peer.integration_shape.separable for peer in peers):
        return _propagating(model, peers), _BY_PROPAGATION
    crossed = [peer for peer, method in zip(peers, best, strict=True) if method.kind is Kind.HYBRID]
    # The model with the most factors leads, and of several one whose fit has found where its error lies.
    for leader in sorted(crossed, key=lambda peer: (-len(peer.joint.groupings), peer.ladder[0].kind != Kind.HYBRID)):
        theirs = leader.joint.groupings
        if all(any(_is_same(own, other) for other in theirs) for own in model.joint.groupings):
            integrated = theirs[_best(leader, may_propagate=False).scheme.levels[0]]
            return _integrating(model, integrated), _BY_HYBRID.format(integrated.name)
    return _best(model, may_propagate=False), _BY_QUADRATURE


def _propagating(model: Any, peers: Sequence[Any]) -> Method:
    """With the correction only if all can have it. For a lone factor, that makes it quadrature."""
    if any(propagation_for(peer.joint_nesting, peer.integration_shape) == PROPAGATION for peer in peers):
        return PROPAGATION
    is_lone = len(model.joint.groupings) == 1
    return _best(model) if is_lone else propagation_for(model.joint_nesting, model.integration_shape)


def _integrating(model: Any, integrated: Grouping) -> Method:
    """Quadrature over that grouping if the model has it, and Laplace's approximation over all others."""
    groupings = model.joint.groupings
    index = next((index for index, own in enumerate(groupings) if _is_same(own, integrated)), None)
    if index is None:
        return LAPLACE
    hybrid = hybrid_over(model.joint_nesting, index, model.integration_shape)
    return hybrid if hybrid and len(groupings) > 1 else _best(model, may_propagate=False)


def _is_same(one: Grouping, other: Grouping) -> bool:
    """By name, since two fits may have their rows in different orders, or else by how they divide the rows."""
    if set(one.columns) == set(other.columns):
        return True
    return one.count == other.count == len(np.unique(one.codes.astype(np.int64) * other.count + other.codes))


def _best(model: Any, may_propagate: bool = True) -> Method:
    """The most exact method, or the one of its alternatives that a fit has chosen."""
    ladder, chosen = model.ladder_for(None), model.ladder[0].scheme
    alternatives = [own for own in ladder[1:] if may_propagate or not own.propagates]
    return next((own for own in alternatives if own.scheme == chosen), ladder[len(ladder) > 1])
