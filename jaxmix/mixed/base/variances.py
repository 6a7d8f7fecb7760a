"""Shares of the variance of a mixed model."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxmix.mixed.design.matrices import MixedDesign
from jaxmix.numerics.arrays import Floats


def random_variance(design: MixedDesign, root: Floats) -> Floats:
    """The variance of Zb, averaged over the rows, for square roots of the covariances of shape (..., K, K)."""
    return sum(_by_grouping(design, root), np.zeros(root.shape[:-2]))


def _by_grouping(design: MixedDesign, root: Floats) -> Iterator[Floats]:
    for grouping, span in zip(design.groupings, design.spans, strict=True):
        moments = grouping.values @ grouping.values.T / len(grouping.codes)
        yield (moments @ root[..., span, span] * root[..., span, span]).sum((-2, -1))


def heritabilities(design: MixedDesign, root: Floats, residual: Floats | float) -> dict[str, Floats]:
    """`h2[g]` of each grouping with known relationships: its share of the variance that the fixed effects leave."""
    if not design.has_related:
        return {}
    total, parts = (
        random_variance(design, root) + residual,
        zip(design.groupings, _by_grouping(design, root), strict=True),
    )
    with np.errstate(invalid="ignore"):
        return {f"h2[{grouping.name}]": own / total for grouping, own in parts if grouping.relatedness}


def r_squared(design: MixedDesign, coef: Floats, root: Floats, residual: float) -> pd.Series:
    """Nakagawa and Schielzeth's shares of the variance, with Johnson's mean over the rows for random slopes."""
    explained = design.x @ coef
    fixed, random = (explained - explained[0]).var(ddof=1), float(random_variance(design, root))
    total = fixed + random + residual
    shares = [fixed / total, (fixed + random) / total, random / (random + residual), random / total]
    return pd.Series(shares, index=["marginal", "conditional", "icc_adjusted", "icc_unadjusted"], name="r2")


def share_names(design: MixedDesign) -> list[str]:
    """A grouping factor that has the name of another part is marked as random."""
    groups = [grouping.name for grouping in design.groupings]
    return ["fixed", *(f"{name} (random)" if name in ("fixed", "residual") else name for name in groups), "residual"]
