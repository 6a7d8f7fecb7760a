"""The response distributions by name. To add one, write its `Family` record and list it in `FAMILIES`."""

import copyreg
import re
from operator import attrgetter
from typing import Any

from jaxmix.distributions import amounts, counts, proportions, trials
from jaxmix.distributions.links import CLOGLOG, LOGIT, PROBIT
from jaxmix.distributions.ordinal import ordinal
from jaxmix.distributions.record import Family
from jaxmix.distributions.tweedie import TWEEDIE
from jaxmix.distributions.zeros import with_zeros
from jaxmix.errors import ModelError, check_choice, listed

FAMILIES = (
    *map(trials.binomial, (LOGIT, PROBIT, CLOGLOG)),
    *map(trials.beta_binomial, (LOGIT, PROBIT, CLOGLOG)),
    counts.POISSON,
    counts.NEGATIVE_BINOMIAL,
    counts.NBINOM1,
    counts.TRUNCATED_POISSON,
    counts.TRUNCATED_NEGATIVE_BINOMIAL,
    *(ordinal(link, ("1", "2")) for link in (LOGIT, PROBIT)),
    *map(proportions.beta, (LOGIT, PROBIT, CLOGLOG)),
    proportions.ordered_beta(),
    amounts.GAMMA,
    amounts.LOGNORMAL,
    TWEEDIE,
    amounts.STUDENT_T,
)
"""The first link of each family is its default."""

_SPELLINGS = {
    **{family.name.replace("_", ""): family.name for family in FAMILIES},
    **dict.fromkeys(["bernoulli", "binary"], "binomial"),
    **dict.fromkeys(["negbinomial", "negbinom", "negbin", "nbinom", "nbinom2", "nb", "nb2"], "negative_binomial"),
    **dict.fromkeys(["t", "student", "tfamily"], "student_t"),
    "nb1": "nbinom1",
    "truncatednbinom2": "truncated_negative_binomial",
    "cumulative": "ordinal",
    "betafamily": "beta",
    "ordbeta": "ordered_beta",
}


def find_family(
    name: str, link: str | None = None, zero: str | None = None, categories: int | tuple[str, ...] = 0
) -> Family:
    """Look a family up by its name and link. `zero` is "fixed" or "random" for extra zeros with such effects.

    `categories` counts or labels those of a family that has any.
    """
    plain = re.sub(r"[\s._-]", "", str(name).lower())
    if plain in ("gaussian", "normal"):
        raise ModelError("A normal response is a linear mixed model. Use lmer.")
    name = _SPELLINGS.get(plain, name)
    check_choice("family", name, dict.fromkeys(family.name for family in FAMILIES))
    by_link = {family.link.name: family for family in FAMILIES if family.name == name}
    if link is not None and str(link).lower() not in by_link:
        raise ModelError(f"The {name} family has no link {link!r}. Choose from {listed(by_link)}.")
    family = next(iter(by_link.values())) if link is None else by_link[link.lower()]
    if family.categories and zero:
        raise ModelError(f"The {name} family takes no zero part: its lowest category has a cutpoint of its own.")
    if family.categories and categories:
        return ordinal(family.link, categories if isinstance(categories, tuple) else _numbered(categories))
    return with_zeros(family, zero) if zero else family


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(1, count + 1)))


def _by_name(family: Family) -> tuple[Any, ...]:
    """A family is pickled as the call that finds it."""
    arguments = (family.name, family.link.name, family.zero, family.labels)
    found = find_family(*arguments)
    return (find_family, arguments) if found is family else (attrgetter("precise"), (found,))


copyreg.pickle(Family, _by_name)
