"""The response distributions. To add one, write its record and list it in `FAMILIES`.

A family's functions take its predictors by name: `mean` is η, on the scale of the link, and `dispersion` is α, where
the family has one. The response y is a count, or a proportion of `trials`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import jax
from jax import Array

from jaxmix.distributions import densities
from jaxmix.distributions.links import CLOGLOG, LOG, LOGIT, PROBIT, Link
from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.numerics.arrays import AnyArray, Bools, Floats, namespace
from jaxmix.numerics.variates import Variates

LARGEST_COUNT = 1e15

# No count that can be fitted shows a smaller dispersion.
_LEAST_DRAWN = 1e-22


@dataclass(frozen=True)
class Dispersion:
    """`term`(y, α) is the part of the log density that is free of η. `moments`(y, η, w, α, inflation) improves α."""

    term: Callable[..., Array]
    moments: Callable[..., tuple[Array, Array]]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Family:
    """A row's log density is `log_density`(y, trials, **predictors) + `constant`(y, trials) + the dispersion's term.

    `log_density` is JAX code, concave in η, whose derivatives come from autodiff. The rest take NumPy or JAX arrays.
    `mean`(**predictors) and `variance`(**predictors) are those of y in one trial. `draw`(variates, trials,
    **predictors) samples the counts, where trials of None are all one. `check`(counts, trials) marks the impossible
    entries under each cause. `bounded` responses are proportions. `precise` is the same family in a slower form, which
    loses no digits to vast numbers of trials.
    """

    name: str
    link: Link
    log_density: Callable[..., Array]
    constant: Callable[[AnyArray, AnyArray], AnyArray]
    mean: Callable[..., Floats]
    variance: Callable[..., Floats]
    draw: Callable[..., Floats]
    check: Callable[[AnyArray, AnyArray], dict[str, Bools]]
    bounded: bool = False
    dispersion: Dispersion | None = None
    precise: "Family | None" = None

    def others(self, dispersion: Any) -> dict[str, Any]:
        """The predictors besides `mean` that this family has, by name."""
        return {"dispersion": dispersion} if self.dispersion else {}

    def __reduce__(self) -> tuple[Any, ...]:
        listed_family = find_family(self.name, self.link.name)
        if self is listed_family:
            return find_family, (self.name, self.link.name)
        return attrgetter("precise"), (listed_family,)


def _binomial(link: Link, shares: densities.LogShares, log_density: Callable[..., Array] | None = None) -> Family:
    def draw(variates: Variates, trials: AnyArray, mean: AnyArray) -> AnyArray:
        return variates.bernoulli(link.mean(mean)) if trials is None else variates.binomial(trials, link.mean(mean))

    precise = Family(
        "binomial",
        link,
        log_density=partial(densities.vast_binomial, shares),
        constant=densities.saturated_binomial,
        mean=lambda mean: link.mean(mean),
        variance=lambda mean: (p := link.mean(mean)) * (1 - p),
        draw=draw,
        check=lambda counts, trials: {**_check_counts(counts, trials), "more successes than trials": counts > trials},
        bounded=True,
    )
    plain = log_density or partial(densities.binomial, shares)
    return replace(precise, log_density=plain, constant=densities.log_choose, precise=precise)


def _check_counts(counts: AnyArray, trials: AnyArray) -> dict[str, Bools]:
    return {
        "negative": counts < 0,
        "past the largest count that can be fitted, 1e15": counts > LARGEST_COUNT,
        "not a whole number": counts != counts.round(),
    }


def _draw_counts(variates: Variates, trials: AnyArray, mean: AnyArray, dispersion: AnyArray = None) -> AnyArray:
    """A rate too large for a count that can be fitted is taken as its own draw, so a fit to it counts as failed."""
    xp = namespace(variates.key)
    rate = xp.exp(xp.minimum(mean, 600.0))
    if dispersion is not None:
        rate = rate * xp.where(dispersion > 0, variates.gamma(1 / xp.maximum(dispersion, _LEAST_DRAWN)), 1.0)
    return xp.where(rate > 2 * LARGEST_COUNT, xp.rint(rate), variates.poisson(xp.minimum(rate, 2 * LARGEST_COUNT)))


_POISSON = Family(
    "poisson",
    LOG,
    log_density=densities.poisson,
    constant=densities.saturated_poisson,
    mean=lambda mean, dispersion=0.0: LOG.mean(mean),
    variance=lambda mean, dispersion=0.0: (rate := LOG.mean(mean)) * (1 + dispersion * rate),
    draw=_draw_counts,
    check=_check_counts,
)

FAMILIES = (
    _binomial(LOGIT, densities.logit_shares, densities.logistic),
    _binomial(PROBIT, densities.probit_shares),
    _binomial(CLOGLOG, densities.cloglog_shares),
    _POISSON,
    replace(
        _POISSON,
        name="negative_binomial",
        log_density=densities.negative_binomial,
        dispersion=Dispersion(densities.negative_binomial_term, densities.negative_binomial_moments),
    ),
)
"""The first link of each family is its default."""

_SPELLINGS = {
    **dict.fromkeys(["bernoulli", "binary"], "binomial"),
    **dict.fromkeys(
        ["negativebinomial", "negbinomial", "negbinom", "negbin", "nbinom", "nbinom2", "nb", "nb2"], "negative_binomial"
    ),
}


def find_family(name: str, link: str | None = None) -> Family:
    """Look a family up by its name and link."""
    plain = re.sub(r"[\s._-]", "", str(name).lower())
    if plain in ("gaussian", "normal"):
        raise ModelError("A normal response is a linear mixed model. Use lmer.")
    name = _SPELLINGS.get(plain, plain if any(plain == family.name for family in FAMILIES) else name)
    check_choice("family", name, dict.fromkeys(family.name for family in FAMILIES))
    by_link = {family.link.name: family for family in FAMILIES if family.name == name}
    if link is not None and str(link).lower() not in by_link:
        raise ModelError(f"The {name} family has no link {link!r}. Choose from {listed(by_link)}.")
    return next(iter(by_link.values())) if link is None else by_link[link.lower()]
