"""Whether one model is a special case of a generalized one, and on which boundaries of it the special case lies."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmix.errors import ModelError
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square_mixture
from jaxmix.mixed.base import containment
from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.random import Seed
from jaxmix.results.response import Pairing

if TYPE_CHECKING:
    from jaxmix.mixed.base.model import MixedModel

_NOT_NESTED = "so the models are not nested. Use jaxmix.compare."
_OUTSIDE = 1e-10


def limits(larger: Any, smaller: "MixedModel", pairing: Pairing) -> list[str | None]:
    """What runs to a limit in the smaller model, besides the variances of the mean's effects.

    None stands for a limit at which other parameters lose their meaning. `ModelError` says why there is no such case.
    """
    ours, theirs = larger.family, getattr(smaller, "family", None)
    if theirs is None:
        return _limits_to_normal(larger, smaller)
    loses_dispersion = bool(ours.dispersion) and theirs.name == ours.dispersion.limit
    if ours.link is not theirs.link or (ours.name != theirs.name and not loses_dispersion):
        raise ModelError(
            f"A {theirs.name} model with the {theirs.link.name} link is not a special case of a {ours.name} "
            f"model with the {ours.link.name} link, {_NOT_NESTED}"
        )
    if pairing.sign < 0 and (ours.zero or ours.link.name not in ("logit", "probit")):
        what = "a model with extra zeros" if ours.zero else f"the {ours.link.name} link"
        raise ModelError(f"One model's successes are the other's failures, and {what} is not symmetric, {_NOT_NESTED}")
    if set(ours.labels) == set(theirs.labels) and ours.labels not in (theirs.labels, theirs.labels[::-1]):
        raise ModelError(f"The models put the categories in different orders, {_NOT_NESTED}")
    if theirs.zero and not ours.zero:
        raise ModelError(f"The larger model lacks the zero part of the smaller one, {_NOT_NESTED}")
    found, (big, small) = list[str | None](), (larger.design.parts, smaller.design.parts)
    if loses_dispersion:
        found.append(_at_limit("dispersion", big.get("dispersion"), "the overdispersion is zero"))
    elif ours.dispersion:
        _check_part("dispersion", big.get("dispersion"), small.get("dispersion"), pairing)
    if theirs.zero:
        _check_part("zero", big["zero"], small["zero"], pairing)
        found += ["a variance is zero"] * len(containment.lost_directions(big["zero"], small["zero"], pairing.order))
    elif ours.zero:
        found.append(_at_limit("zero", big["zero"], "the probability of an extra zero is zero"))
    return found


def _limits_to_normal(larger: Any, smaller: Any) -> list[str | None]:
    shape, source = larger.family.shape, smaller.design.source
    is_plain = not (smaller.residual_options or source.sigma or larger.family.zero) and source.weights is None
    if not (shape and shape.is_normal_at_bound and is_plain):
        raise ModelError(f"This linear model is not a special case of a {larger.family.name} model, {_NOT_NESTED}")
    _check_part("dispersion", larger.design.parts.get("dispersion"), None, Pairing(np.arange(larger.nobs)))
    return [f"{shape.names[0]} is infinite"]


def _has_constant(design: MixedDesign) -> bool:
    return bool(abs((design.basis.q.mean(0) ** 2).sum() * len(design.basis.q) - 1) < _OUTSIDE)


def _check_part(name: str, big: MixedDesign | None, small: MixedDesign | None, pairing: Pairing) -> None:
    """A part without a design is a constant."""
    try:
        if big and small:
            containment.check_contains(big, small, pairing._replace(sign=1))
        elif small or (big and (big.source.offset is not None or not _has_constant(big))):
            raise ModelError(f"The larger model lacks the terms of the smaller one, {_NOT_NESTED}")
    except ModelError as error:
        raise ModelError(f"In {name}: {error}") from None


def _at_limit(name: str, design: MixedDesign | None, cause: str) -> str | None:
    if design and not _has_constant(design):
        raise ModelError(f"The larger model's {name} has no intercept that could take it to its limit, {_NOT_NESTED}")
    return None if design and (len(design.names) > 1 or design.groupings) else cause


def null_distribution(
    larger: Any, smaller: "MixedModel", pairing: Pairing, df: int, seed: Seed
) -> NullDistribution | None:
    """One boundary gives a mixture of chi-squares. Several, or a part that takes its terms along, give none."""
    if not (causes := limits(larger, smaller, pairing)):
        return containment.null_distribution(larger.design, smaller.design, pairing.order, df, seed)
    if (
        len(causes) > 1
        or causes[0] is None
        or containment.lost_directions(larger.design, smaller.design, pairing.order)
    ):
        return None
    return chi_square_mixture(df, causes[0])
