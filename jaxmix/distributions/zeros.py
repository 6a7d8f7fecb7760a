"""Extra zeros for any family: y is zero with probability π, and otherwise follows the family.

That is zero inflation where the family has zeros of its own, and a hurdle where it has none.
"""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
from jax import Array

from jaxmix.distributions.links import LOGIT
from jaxmix.distributions.record import Family, Split
from jaxmix.numerics.arrays import AnyArray, namespace
from jaxmix.numerics.elementary import logistic_pair, softplus
from jaxmix.numerics.variates import Variates

# The family's own draws use the parts before this one.
_EXTRA_ZEROS = 8


@jax.custom_jvp
def _log_sum(a: Array, b: Array) -> Array:
    """log(exp a + exp b)"""
    return jnp.maximum(a, b) + softplus(-jnp.abs(a - b))


@_log_sum.defjvp
def _log_sum_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    first, second = logistic_pair(primals[0] - primals[1])
    return _log_sum(*primals), first * tangents[0] + second * tangents[1]


@cache
def with_zeros(base: Family, kind: str) -> Family:
    """With the odds o = π / (1 − π), the density is (o [y = 0] + f(y)) / (1 + o).

    Where `kind` is "random", `log_density` takes `zero` as it takes η, and `split` does not.
    """
    is_random = kind == "random"

    def own(y: AnyArray) -> AnyArray:
        """A hurdle's density must not see a zero, since even a NaN that is masked spoils the gradient."""
        return y if base.has_zeros else namespace(y).where(y == 0, base.filler, y)

    def log_density(
        y: Array, trials: Array, mean: Array, zero: AnyArray = None, at_zero: AnyArray = None, **others: Array
    ) -> Array:
        """`at_zero` is the rest of log f(0). Where `split` sees `zero`, it takes that out of it instead."""
        density = base.log_density(own(y), trials, mean=mean, **others)
        of_zero = (
            _log_sum(density + at_zero if is_random else density, zero)
            if base.has_zeros
            else zero
            if is_random
            else 0.0
        )
        return jnp.where(y == 0, of_zero, density) - (softplus(zero) if is_random else 0.0)

    def split(y: Array, trials: Array, zero: AnyArray = None, **predictors: Array) -> Split:
        others, term = base.split(own(y), trials, **predictors)
        if not base.has_zeros:
            return others, jnp.where(y == 0, 0.0, term) if is_random else jnp.where(y == 0, zero, term) - softplus(zero)
        at_zero = term + base.constant(jnp.zeros(jnp.shape(trials)), trials)
        if is_random:
            return others | {"at_zero": at_zero}, jnp.where(y == 0, 0.0, term)
        return others | {"zero": zero - at_zero}, jnp.where(y == 0, at_zero, term) - softplus(zero)

    def variance(trials: AnyArray, zero: AnyArray, **predictors: AnyArray) -> AnyArray:
        spread = base.variance(trials, **predictors) + LOGIT.mean(zero) * base.mean(**predictors) ** 2
        return LOGIT.mean(-zero) * spread

    def draw(variates: Variates, trials: AnyArray, zero: AnyArray, **predictors: AnyArray) -> AnyArray:
        return base.draw(variates, trials, **predictors) * (1 - variates.part(_EXTRA_ZEROS).bernoulli(LOGIT.mean(zero)))

    return replace(
        base,
        log_density=log_density,
        split=split,
        constant=lambda y, trials: namespace(y).where(y == 0, 0.0, base.constant(own(y), trials)),
        mean=lambda zero, **predictors: LOGIT.mean(-zero) * base.mean(**predictors),
        variance=variance,
        draw=draw,
        check=lambda counts, trials: base.check(own(counts), trials),
        start=lambda y, trials: base.start(own(y), trials),
        dispersion=base.dispersion and replace(base.dispersion, moments=None),
        concave=base.concave and not base.has_zeros,
        zero=kind,
        precise=base.precise and with_zeros(base.precise, kind),
    )
