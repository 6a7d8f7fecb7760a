"""The rows' log-likelihood as a function of their predictors, with its derivatives, in pure JAX."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.distributions.record import Family, Split
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.compilation import compiled
from jaxmix.numerics.rowwise import rowwise, stored

DEEPEST_FUSED = 8
"""XLA vectorizes a sum down the tiles together with its terms, if it is no longer than this."""

# Each one takes a loop of its own, and beyond this many the plain gradient compiles faster.
_MOST_IN_SHAPE = 8


class Response(NamedTuple):
    """A family with the rows' responses, trials and prior weights, and what `Family.split` makes of its predictors.

    With random effects in the zero part, a row's curvature is a 2 × 2 matrix, in η and in those effects' sum ζ. As

        w₁₁ η² + 2 w₁₂ ηζ + w₂₂ ζ² = (w₁₁ − w₁₂) η² + (w₂₂ − w₁₂) ζ² + w₁₂ (η + ζ)²

    it acts as three rows with one weight each. So a `predictor` then stacks η, ζ and η + ζ, three times as deep as y,
    and all the algebra of a diagonal W applies.
    """

    family: Family
    y: Any
    trials: Any
    weight: Any
    others: dict[str, Any]

    @classmethod
    def at(cls, family: Family, y: Any, trials: Any, weight: Any, predictors: dict[str, Any]) -> tuple[Self, Any]:
        """From the predictors besides η. Also return each row's term that is free of η."""
        moving = {"zero": predictors["zero"]} if family.zero == "random" else {}
        fixed = {name: own for name, own in predictors.items() if name not in moving}
        if not fixed or _is_light(family, y):
            others, term = family.split(y, trials, **fixed)
            return cls(family, y, trials, weight, others | moving), weight * term
        # XLA would move what depends on y alone out of the search, once for each derivative, and then no longer see
        # that the derivatives share all their other work.
        y = stored(y, like=next(iter(fixed.values())))
        if family.shape and family.shape.size > _MOST_IN_SHAPE:
            others, term = stored(family.split(y, trials, **fixed), y)
        else:
            fixed |= {"shape": list(fixed["shape"])} if family.shape else {}
            others, term = rowwise(_split, (y, trials, family), fixed)
        return cls(family, y, trials, weight, others | moving), weight * term

    @property
    def is_stacked(self) -> bool:
        return self.family.zero == "random"

    @property
    def present(self) -> Array:
        """Which places of a predictor belong to a row."""
        return jnp.tile(self.weight > 0, (3, 1, 1)) if self.is_stacked else self.weight > 0

    def of_rows(self, values: Array) -> Array:
        """The part of a predictor or of its score that is about η."""
        return jnp.split(values, 3, axis=-3)[0] if self.is_stacked else values

    def loglik(self, predictor: Array) -> Array:
        """The part of each row's log-likelihood that depends on η."""
        return self.expansion(predictor, (0,))[0]

    def score(self, predictor: Array) -> Array:
        """∂ loglik / ∂η"""
        return self.expansion(predictor, (1,))[0]

    def derivatives(self, predictor: Array) -> tuple[Array, Array]:
        """The score and the observed curvature W = −∂² loglik / ∂η²."""
        score, curvature = self.expansion(predictor, (1, 2))
        return score, curvature

    def expansion(self, predictor: Array, orders: tuple[int, ...]) -> list[Array]:
        """Those of the loglik, the score and W that have these `orders` as derivatives. Together they cost less."""
        data, expand = (self.y, self.trials, self.weight, self.family), _expansion(orders)
        if not self.is_stacked:
            predictors = self.others | {"mean": predictor}
            is_plain = not self.others or _is_light(self.family, self.y)
            return [own for (own,) in (expand(data, predictors) if is_plain else rowwise(expand, data, predictors))]
        mean, effects, _ = jnp.split(predictor, 3, axis=-3)
        found = rowwise(expand, data, self.others | {"mean": mean, "zero": self.others["zero"] + effects})
        thirds = [[own[0] - own[2], own[1] - own[2], own[2]] if len(own) == 3 else own for own in found]
        return [jnp.concatenate([*own, *(3 - len(own)) * [jnp.zeros_like(mean)]], axis=-3) for own in thirds]


def _is_light(family: Family, y: Array) -> bool:
    """Whether plain autodiff is faster than `rowwise`: concave densities are short, and shallow sums vectorized."""
    return family.concave and len(y) <= DEEPEST_FUSED


def _split(data: tuple[Array, Array, Family], predictors: dict[str, Any]) -> Split:
    y, trials, family = data
    return family.split(y, trials, **predictors | ({"shape": jnp.stack(predictors["shape"])} if family.shape else {}))


@cache
def _expansion(orders: tuple[int, ...]) -> Callable[..., list[list[Array]]]:
    @jax.jit
    def expand(data: tuple[Array, Array, Array, Family], predictors: dict[str, Array]) -> list[list[Array]]:
        """Each order's derivatives: in η and perhaps ζ, and for the second order then the mixed one."""
        y, trials, weight, family = data
        moving = ["mean", "zero"] if family.zero == "random" else ["mean"]

        def loglik(at: dict[str, Array]) -> Array:
            return weight * family.log_density(y, trials, **at)

        def along(name: str, function: Callable[..., Any], at: dict[str, Array]) -> tuple[Any, Any]:
            return jax.jvp(lambda own: function(at | {name: own}), (at[name],), (jnp.ones_like(at[name]),))

        def to_first(at: dict[str, Array]) -> list[list[Array]]:
            values, scores = zip(*(along(name, loglik, at) for name in moving), strict=True)
            return [[values[0]], list(scores)]

        def to_second(at: dict[str, Array]) -> list[list[Array]]:
            lower, changes = zip(*(along(name, to_first, at) for name in moving), strict=True)
            second = [*(own[1][index] for index, own in enumerate(changes)), *changes[0][1][1:]]
            return [*lower[0], [-own for own in second]]

        found = (lambda at: [[loglik(at)]], to_first, to_second)[max(orders)](predictors)
        return [found[order] for order in orders]

    return expand


@compiled
def curvatures_by_predictor(
    family: Family, y: Array, trials: Array, weight: Array, predictors: dict[str, Array], moving: Array
) -> tuple[Array, Array]:
    """The rows' scores and curvatures in each of `moving`, (predictors, 1, rows), which are η and perhaps ζ."""
    response = Response.at(family, y, trials, weight, predictors)[0]
    if not response.is_stacked:
        return response.derivatives(moving)
    score, curvature = response.derivatives(jnp.concatenate([moving, moving[:1] + moving[1:]]))
    return score[:2], curvature[:2] + curvature[2]


def stacked(values: AnyArray, in_zero: bool = False) -> AnyArray:
    """A term of η, or of ζ, as one of the predictor that stacks η, ζ and η + ζ."""
    xp = namespace(values)
    zeros = xp.zeros_like(values)
    return xp.concatenate([zeros, values, values] if in_zero else [values, zeros, values], axis=-3)
