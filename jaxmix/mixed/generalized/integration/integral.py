"""The likelihood's one call of the methods that go beyond Laplace's."""

from collections.abc import Sequence

from jax import Array

from jaxmix.mixed.generalized.integration import hybrid, propagation, quadrature
from jaxmix.mixed.generalized.integration.rules import Kind, Rule
from jaxmix.mixed.generalized.modes import Effects, Groups
from jaxmix.mixed.generalized.rows import Response


def fix_axes(rule: Rule | None, factors: Sequence[Array]) -> list[Array]:
    """Make each Λ that a rule runs over triangular, so that the result depends on ΛΛ' alone."""
    levels = () if rule is None else range(len(factors)) if rule.scheme.kind is Kind.CORRECTED else rule.scheme.levels
    return [quadrature.lower_triangular(own) if index in levels else own for index, own in enumerate(factors)]


def log_integral(
    rule: Rule, groups: Groups, response: Response, fixed: Array, loadings: Sequence[Array], modes: Effects
) -> Array:
    """Each lane's log ∫ exp(Σ `response.loglik`) φ(u) du, given the joint `modes`."""
    if rule.scheme.kind is Kind.CORRECTED:
        return propagation.corrected_log_integral(rule, groups, response, fixed, loadings, modes)
    if rule.scheme.kind is not Kind.QUADRATURE:
        method = hybrid if rule.scheme.kind is Kind.HYBRID else propagation
        return method.log_integral(rule, groups, response, fixed, loadings, modes)
    if len(rule.scheme.levels) == 1:
        weights = response.derivatives(fixed + groups.random_part(loadings, modes))[1]
    else:
        # The joint mode of an outer effect can lie many of its standard deviations from the marginal one.
        modes, _, weights, _ = hybrid.recentre(rule, groups, response, fixed, loadings, modes, steps=1)
    return quadrature.log_integral(rule, groups, response, fixed, loadings, modes, weights)
