"""Bringing generalized models to likelihoods that can be compared."""

from collections.abc import Sequence
from typing import Any

from jaxmix.mixed.generalized.integration.ladders import PROPAGATION
from jaxmix.mixed.generalized.integration.report import method_names
from jaxmix.mixed.generalized.integration.rules import LAPLACE, Kind, Method


def on_one_footing(model: Any, peers: Sequence[Any], beside_exact: bool) -> tuple[Any, str | None]:
    """The model under the method for comparing it with its `peers`, itself among them, and a note on what that took.

    Peers under one and the same rule stay so, unless they stand `beside_exact` likelihoods of another kind.
    """
    rules = {tuple(method_names(peer.ladder, peer.joint)) for peer in peers}
    if not beside_exact and len(rules) == 1 and len(model.ladder) == 1:
        return model, None
    method = _common_method(model, peers, beside_exact)
    twin = model.with_ladder((method,), nagq=1 if method == LAPLACE else None)
    if beside_exact and method.kind is not Kind.QUADRATURE:
        return twin, (
            f"The likelihood of '{model.formula}' is approximated by {method.kind.value}, while that of another model "
            "is exact. Where groups hold few binary responses, it can be off by a unit or more."
        )
    # A model that had yet to choose its method has no fit to redo.
    if twin is model or len(model.ladder) > 1:
        return twin, None
    if method == LAPLACE:
        return twin, "Quadrature fits were refitted by Laplace's approximation, the only one that all the models allow."
    if method == PROPAGATION:
        return twin, "Fits were refitted by expectation propagation, which one of the models needs, to share its error."
    if method.kind is Kind.HYBRID:
        name = model.joint.groupings[method.scheme.levels[0]].name
        return twin, f"Fits with crossed factors were refitted by quadrature over '{name}', to be equally accurate."
    return twin, (
        "Fits by Laplace's approximation or a fixed rule were refitted by converged quadrature, so that all "
        "the likelihoods are equally accurate."
    )


def _common_method(model: Any, peers: Sequence[Any], beside_exact: bool) -> Method:
    """The errors of two likelihoods cancel best under one method, so a model that needs propagation brings all to it.

    Quadrature and the hybrid go together, since without its other factors the hybrid is quadrature.
    """
    best = [_best(peer) for peer in peers]
    if not beside_exact and LAPLACE in best:
        return LAPLACE
    if not beside_exact and PROPAGATION in best and all(peer.integration_shape.separable for peer in peers):
        return PROPAGATION
    # Where a fit found the error in another factor than that with the most levels, the others follow it.
    ladder = model.ladder_for(None)
    own = dict(zip(method_names(ladder, model.joint), ladder, strict=True))
    chosen = [method_names(peer.ladder, peer.joint)[0] for peer in peers if peer.ladder[0].kind is Kind.HYBRID]
    return next((own[name] for name in chosen if name in own), _best(model))


def _best(model: Any) -> Method:
    ladder = model.ladder_for(None)
    return PROPAGATION if model.ladder == (PROPAGATION,) else ladder[len(ladder) > 1]
