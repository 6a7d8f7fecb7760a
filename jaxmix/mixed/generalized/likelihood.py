"""The marginal likelihood of a generalized linear mixed model, as a pure JAX function.

For η = offset + Xβ + ZΛu with u ~ N(0, I), Laplace's approximation at the conditional modes û is

    −2 log L = −2 log p(y | η̂) + û'û + log det(Λ'Z'WZΛ + I),    W = −∂² log p(y | η) / ∂η² at η̂

W is the observed curvature. A `Rule` integrates more exactly around those modes. Rows lie in tiles, as
`tiling.Tiling` arranges them, and arrays have one last axis of lanes, one per dataset.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.distributions.record import Family
from jaxmix.mixed.elimination.effects import identities
from jaxmix.mixed.generalized.integration.integral import fix_axes, log_integral
from jaxmix.mixed.generalized.integration.rules import Rule
from jaxmix.mixed.generalized.layout import Layout
from jaxmix.mixed.generalized.modes import Groups, conditional_modes, load, sum_lanes
from jaxmix.mixed.generalized.rows import Response
from jaxmix.numerics.precision import pure


class Columns(NamedTuple):
    """X, (columns, depth, tiles, lanes); each grouping's columns of Z, likewise; and the offset.

    Where all datasets share them, the last axis has length one. `parts` are those of the other regressions.
    """

    x: Any
    values: tuple[Any, ...]
    offset: Any
    parts: Mapping[str, Any] = {}

    def fixed_part(self, coef: Array) -> Array:
        """offset + Xβ, for coefficients of shape (columns, lanes)."""
        if self.x.shape[-1] == 1:
            return self.offset + jnp.tensordot(self.x[..., 0], coef, (0, 0))
        return self.offset + jnp.sum(self.x * coef[:, None, None], axis=0)


class Structure(NamedTuple):
    """What all datasets share. `rule` is None for Laplace.

    `trials` and the prior `weight` have the shape (depth, tiles, 1), or are one number. Padding has no weight.
    """

    layout: Layout
    groups: Groups
    columns: Columns
    rule: Rule | None
    trials: Any = 1.0
    weight: Any = 1.0

    @property
    def family(self) -> Family:
        return self.layout.family


class Observations(NamedTuple):
    """Each row's response, each lane's constant of the log-likelihood, and a guess at η̂.

    The rest replace those of the `Structure`, except where they, or parts of `columns`, are None.
    """

    y: Any
    constant: Any
    start: Any
    weight: Any = None
    trials: Any = None
    columns: Columns | None = None


def _own(shared: Any, own: Any) -> Any:
    return shared if own is None else own


def own_columns(structure: Structure, data: Observations) -> Columns:
    return structure.columns if data.columns is None else jax.tree.map(_own, structure.columns, data.columns)


def own_response(structure: Structure, data: Observations, others: dict[str, Array]) -> tuple[Response, Array]:
    """At the family's predictors besides η, and with each row's term that is free of η."""
    trials, weight = _own(structure.trials, data.trials), _own(structure.weight, data.weight)
    return Response.at(structure.family, data.y, trials, weight, others)


@pure
def deviance(
    factors: Sequence[Array],
    coef: Array,
    dispersion: Array | None,
    structure: Structure,
    data: Observations,
    **others: Array,
) -> tuple[Array, Array]:
    """Return −2 log L of each lane, with all constants, and η̂.

    `factors` has one square root Λ of each grouping's covariance, (k, k, lanes), and `coef` has shape
    (columns, lanes). `dispersion` is the family's α, such as the negative binomial's 1/θ, or None, and `others` are its
    further predictors. The result can be differentiated in all these: to any order under Laplace or quadrature over
    one factor, and else once, in reverse.
    """
    fixed = own_columns(structure, data).fixed_part(coef)
    return deviance_at(factors, fixed, structure.family.others(dispersion) | others, structure, data)


def deviance_at(
    factors: Sequence[Array], fixed: Array, others: dict[str, Array], structure: Structure, data: Observations
) -> tuple[Array, Array]:
    """`deviance` at the fixed part of η, (depth, tiles, lanes), and the family's other predictors by name."""
    groups, rule = structure.groups, structure.rule
    columns, (response, term) = own_columns(structure, data), own_response(structure, data, others)
    loadings = load(fix_axes(rule, factors), columns.values)
    modes = conditional_modes(groups, response, fixed, loadings, data.start) if loadings else []
    predictor = fixed + groups.random_part(loadings, modes)

    if rule is not None:
        constant = data.constant + (sum_lanes(term + jnp.zeros_like(data.y)) if others else 0.0)
        return -2 * (constant + log_integral(rule, groups, response, fixed, loadings, modes)), predictor
    rows, curvature = response.expansion(predictor, (0, 2))
    total = -2 * (sum_lanes(response.of_rows(rows) + term if others else rows) + data.constant)
    products = groups.products(loadings, curvature)
    total = total + groups.eliminate(identities(loadings), products)[1]
    total = total + sum(jnp.sum(u * own, axis=(0, 1)) for u, own in zip(modes, groups.penalized(modes), strict=True))
    return total, predictor
