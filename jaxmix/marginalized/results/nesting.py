"""When one marginalized model is a special case of another, and the test where it lies on a boundary."""

from typing import Protocol

import numpy as np

from jaxmix.data.columns import combine
from jaxmix.errors import ModelError
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square, chi_square_mixture
from jaxmix.marginalized.design.dependence import Dependence
from jaxmix.marginalized.design.panel import Panel
from jaxmix.marginalized.design.parameters import Parameters
from jaxmix.marginalized.design.terms import Terms
from jaxmix.marginalized.results.notes import short_name
from jaxmix.numerics.arrays import Floats
from jaxmix.results.response import Pairing

# Pairs (smaller, larger) of different kinds. A Cholesky model can spell out the others with terms in time.
_ON_BOUNDARY = {("intercept", "ar1"), ("transition", "transition_intercept"), ("intercept", "cholesky")}
_ON_BOUNDARY |= {("independence", kind) for kind in ("intercept", "ar1", "cholesky", "transition_intercept")}
_INSIDE = {("intercept", "transition_intercept"), ("ar1", "cholesky"), ("independence", "transition")}


class Marginalized(Protocol):
    """What nesting depends on."""

    family: str
    dependence: Dependence
    panel: Panel
    terms: Terms

    @property
    def parameters(self) -> Parameters: ...


def check_contains(larger: Marginalized, smaller: Marginalized, pairing: Pairing) -> None:
    """Raise `ModelError` where `smaller` is known not to be a special case of `larger`."""
    reason = _other_kind(larger, smaller, pairing) or _other_design(larger, smaller, pairing)
    if reason:
        raise ModelError(f"The first model is not a special case of the second: {reason}. Use jaxmix.compare.")


def _other_kind(larger: Marginalized, smaller: Marginalized, pairing: Pairing) -> str | None:
    kinds = (smaller.dependence.kind, larger.dependence.kind)
    if smaller.family != larger.family and len(larger.parameters.categories) > 2:
        return "their families differ"
    own, wanted = (model.parameters.categories.numbers for model in (smaller, larger))
    if smaller.family == "ordinal" and len(own) > 2 and list(pairing.recode(own)) != list(wanted[:: pairing.sign]):
        return "they order the categories differently"
    spells_out = kinds[0] in (kinds[1], "independence") or kinds[1] != "cholesky" or _sets_first_visit_apart(larger)
    if (kinds[0] != kinds[1] and kinds not in _ON_BOUNDARY | _INSIDE) or not spells_out:
        return f"{short_name(larger.dependence)} does not contain {short_name(smaller.dependence)}"
    return "its order is higher" if smaller.terms.order > larger.terms.order else None


def _other_design(larger: Marginalized, smaller: Marginalized, pairing: Pairing) -> str | None:
    # The steps at which the two models hold the same rows.
    outer, inner = larger.panel.step_of_row, smaller.panel.step_of_row[pairing.order]
    pairs = combine([larger.panel.subject[outer], smaller.panel.subject[inner]]).max() + 1
    if not pairs == len(larger.panel.labels) == len(smaller.panel.labels):
        return "they group the rows differently"
    times = np.corrcoef(larger.panel.times[outer], smaller.panel.times[inner])[0, 1]
    if smaller.dependence.is_serial and times < 1 - 1e-9:
        return "they time the visits differently"
    has, needs = larger.terms.columns, smaller.terms.columns
    for slot in has.by_slot:
        is_shared = slot in needs.by_slot and has.by_slot[slot].ndim == needs.by_slot[slot].ndim == 3
        if is_shared and not _spans(has.by_slot[slot][0, outer], needs.by_slot[slot][0, inner]):
            return f"it has {'marginal' if slot == 'mean' else slot} terms that the second lacks"
    if smaller.parameters.marginal.is_partial and not _spans(_split(larger)[outer], _split(smaller)[inner]):
        return "it has nonproportional terms that the second lacks"
    if not _spans(has.by_slot["mean"][0, outer], pairing.sign * needs.offset[0, inner] - has.offset[0, outer]):
        return "their offsets differ by a term that the second lacks"
    return None


def _split(model: Marginalized) -> Floats:
    """The columns that have a coefficient in each logit, with unit mean square, at each step."""
    own = np.linalg.inv(model.terms.regressions["mean"].transform)[:, model.parameters.marginal.is_split]
    return model.terms.columns.by_slot["mean"][0] @ np.linalg.qr(own).Q


def _spans(outer: Floats, inner: Floats) -> bool:
    return bool(np.abs(inner - outer @ np.linalg.lstsq(outer, inner)[0]).max() < 1e-5)


def _sets_first_visit_apart(model: Marginalized) -> bool:
    """A stationary effect needs a larger innovation at the first visit than at later ones."""
    return _spans(model.terms.columns.by_slot["log_innovation_variance"][0], 1.0 * (model.panel.position == 0))


def null_distribution(larger: Marginalized, smaller: Marginalized, df: int) -> NullDistribution | None:
    """With one parameter on a boundary, ρ = 1 or σ = 0, the statistic is an equal mixture of two chi-squares."""
    kinds = (smaller.dependence.kind, larger.dependence.kind)
    if kinds not in _ON_BOUNDARY:
        return chi_square(df)
    # Where σ is zero, any other parameter of the random effect has no meaning.
    labels = larger.parameters.labels
    has_one = len(labels.get("log_sd", ())) == 1 and not {"cov", "rho"} & set(labels)
    if kinds[1] == "cholesky" or (kinds[0] != "intercept" and not has_one):
        return None
    # The two likelihoods are integrated by different rules, so they agree less closely on the boundary.
    return chi_square_mixture(df, "a parameter is on a boundary", zero=1e-4)
