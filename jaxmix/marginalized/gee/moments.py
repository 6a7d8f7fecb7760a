"""All that GEE assumes of one response: a link for its mean, and its variance up to a scale."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxmix.distributions import links
from jaxmix.errors import ModelError, check_choice, listed
from jaxmix.numerics.arrays import Bools, Floats

LINKS = {
    "binary": ("logit", "probit", "cloglog", "log", "identity"),
    "poisson": ("log", "identity"),
    "gaussian": ("identity", "log"),
}
"""The first of each family is its canonical link and its default."""

_SPELLINGS = {"binomial": "binary", "normal": "gaussian"}
_IDENTITY = links.Link("identity", np.asarray, np.asarray, np.ones_like, None, lambda *_: np.nan)
_BY_NAME = {link.name: link for link in (links.LOGIT, links.PROBIT, links.CLOGLOG, links.LOG, _IDENTITY)}
_LEAST = 1e-15


class Moments(NamedTuple):
    family: str
    link_name: str

    @classmethod
    def named(cls, family: str, link: str | None) -> "Moments":
        if family in ("ordinal", "nominal"):
            raise ModelError(
                f"gee takes no {family} response. For GEE under working independence, use mrem with "
                "dependence=Independence() and robust=True."
            )
        family = _SPELLINGS.get(str(family), family)
        check_choice("family", family, LINKS)
        if link is not None and link not in LINKS[family]:
            raise ModelError(f"The {family} family has no link {link!r}. Choose from {listed(LINKS[family])}.")
        return cls(family, link or LINKS[family][0])

    @property
    def link(self) -> links.Link:
        return _BY_NAME[self.link_name]

    @property
    def ratio(self) -> str | None:
        """What exp(β) is called."""
        by_family = {"binary": "risk ratio", "gaussian": "ratio"} if self.link_name == "log" else {}
        return by_family.get(self.family, self.link.ratio)

    def impossible(self, y: Floats) -> Bools:
        return (y != 0) & (y != 1) if self.family == "binary" else (y < 0) & (self.family == "poisson")

    def mean(self, linear: Floats) -> Floats:
        """NaN outside the family's range, and just inside where rounding would reach an end."""
        mean = self.link.mean(linear)
        if self.family == "gaussian":
            return mean
        most = 1.0 if self.family == "binary" else np.inf
        if self.link_name == "identity" or (self.family, self.link_name) == ("binary", "log"):
            return np.where((mean > 0) & (mean < most), mean, np.nan)
        return np.clip(mean, _LEAST if self.family == "binary" else 1e-200, most - _LEAST)

    def variance(self, mean: Floats) -> Floats:
        return (
            mean * (1 - mean) if self.family == "binary" else mean if self.family == "poisson" else np.ones_like(mean)
        )

    def pearson(self, y: Floats, linear: Floats) -> tuple[Floats, Floats]:
        """(y − μ) / √V and (∂μ/∂η) / √V."""
        mean = self.mean(linear)
        sd = np.sqrt(self.variance(mean))
        return (y - mean) / sd, sd if self.link_name == LINKS[self.family][0] else self.link.slope(linear) / sd

    def quasi_loglik(self, y: Floats, mean: Floats) -> float:
        """That of independent responses with a scale of one."""
        if self.family == "gaussian":
            return float(-np.sum((y - mean) ** 2) / 2)
        rest = special.xlog1py(1 - y, -mean) if self.family == "binary" else -mean
        return float(np.sum(special.xlogy(y, mean) + rest))
