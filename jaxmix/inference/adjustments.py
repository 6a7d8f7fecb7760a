"""Adjusting p-values for their number, by the methods that need nothing but the p-values."""

import numpy as np

from jaxmix.errors import check_choice
from jaxmix.numerics.arrays import Floats

NAMES = {
    "none": "no method",
    "bonferroni": "Bonferroni's method",
    "sidak": "Šidák's method",
    "holm": "Holm's method",
    "hochberg": "Hochberg's method",
    "fdr": "Benjamini and Hochberg's false discovery rate",
    "by": "Benjamini and Yekutieli's false discovery rate",
}

_SYNONYMS = {"bh": "fdr", "dunnett": "mvt"}


def read_adjustment(adjust: str | None, further: tuple[str, ...] = ()) -> str:
    """The method's one name. `further` lists those that the caller has besides."""
    name = str(adjust).lower()
    name = _SYNONYMS[name] if _SYNONYMS.get(name) in (*NAMES, *further) else name
    check_choice("adjust", name, [*further, *NAMES])
    return name


def adjusted(p: Floats, method: str) -> Floats:
    """Adjust one family. A test that has no p-value is not counted."""
    count = np.count_nonzero(exists := ~np.isnan(p))
    if method == "none" or not count:
        return p.copy()
    if method == "bonferroni":
        return np.minimum(count * p, 1.0)
    if method == "sidak":
        with np.errstate(divide="ignore"):
            return -np.expm1(count * np.log1p(-p))
    order, rank = np.flatnonzero(exists)[np.argsort(p[exists])], np.arange(1, count + 1)
    factors = count + 1 - rank if method in ("holm", "hochberg") else count / rank
    scaled, result = p[order] * factors * ((1 / rank).sum() if method == "by" else 1), p.copy()
    result[order] = np.maximum.accumulate(scaled) if method == "holm" else np.minimum.accumulate(scaled[::-1])[::-1]
    return np.minimum(result, 1.0)
