"""Tests and intervals that hold for a whole family of contrasts together."""

from collections.abc import Callable

import numpy as np
from scipy import special

from jaxmix.errors import ModelError
from jaxmix.inference import adjustments, studentized_range
from jaxmix.inference.alternatives import Alternative
from jaxmix.inference.uncertainty import f_tail
from jaxmix.numerics.arrays import Floats, Ints

NAMES = {"tukey": "Tukey's method", "mvt": "the multivariate t", "scheffe": "Scheffé's method"} | adjustments.NAMES

_TESTS_AT_ONCE = 2048


def read_method(adjust: str | None, claim: Alternative, all_pairs: bool = False) -> str:
    """The name of an adjustment that suits the tests."""
    method = adjustments.read_adjustment(adjust, ("tukey", "mvt", "scheffe"))
    if method == "tukey" and not all_pairs:
        raise ModelError("Tukey's method is for all pairs of means. For other contrasts, use adjust='mvt'.")
    if (method in ("tukey", "scheffe") and claim.tails == 1) or (method == "mvt" and claim.kind == "equivalence"):
        advice = "holm" if claim.kind == "equivalence" else "mvt"
        raise ModelError(f"adjust={adjust!r} does not suit alternative={claim.kind!r}. Use adjust={advice!r}.")
    return method


def family_tests(
    estimate: Floats,
    se: Floats,
    df: Floats,
    vcov: Callable[[Ints], Floats],
    claim: Alternative,
    method: str,
    level: float,
    means: int = 0,
) -> dict[str, Floats]:
    """The columns of a table of contrasts. Those that cannot be tested do not count towards the family.

    `vcov` gives the covariance of some of them, and `means` is the number that Tukey's method compares.
    """
    statistic, p, lower, upper = claim.test(estimate, np.where(se > 0, se, np.nan), df, level)
    own, together = np.flatnonzero(~np.isnan(p)), p.copy()
    if len(own) > 1 and method != "none":
        evidence, critical = claim.evidence(statistic[own]), np.full(len(p), np.nan)
        if method == "tukey":
            together[own], critical[own] = tukey(evidence, df[own], means, level)
        elif method in ("mvt", "scheffe"):
            correlation = vcov(own) / np.outer(se[own], se[own])
            by_method = _largest_t if method == "mvt" else _scheffe
            together[own], critical[own] = by_method(evidence, df[own], correlation, claim.tails, level)
        else:
            together = adjustments.adjusted(p, method)
            each = -np.expm1(np.log(level) / len(own)) if method == "sidak" else (1 - level) / len(own)
            critical[own] = -special.stdtrit(df[own], each / claim.tails)
        lower, upper = claim.limits(estimate, critical * se)
    columns = {"estimate": estimate, "se": se, "df": df, "lower": lower, "upper": upper, "statistic": statistic}
    return columns | {"p": p, "p_adjusted": np.maximum(together, p)}


def sentence(method: str, claim: Alternative, level: float, within: str = "") -> str:
    """Say what the adjustment and the intervals cover."""
    percent = f"{100 * claim.coverage(level):.4g}%"
    if method == "none":
        return f"The p-values and the {percent} intervals are not adjusted."
    if method in ("holm", "hochberg", "fdr", "by"):
        return f"p_adjusted is by {NAMES[method]}{within}, and the {percent} intervals are by Bonferroni's method."
    return f"p_adjusted and the {percent} intervals are by {NAMES[method]}{within}."


def tukey(statistic: Floats, df: Floats, means: int, level: float) -> tuple[Floats, Floats]:
    """The p-values and critical values of differences, by the studentized range of so many `means`."""
    p, critical = np.empty((2, len(df)))
    for own in (slice(first, first + _TESTS_AT_ONCE) for first in range(0, len(df), _TESTS_AT_ONCE)):
        distinct, position = np.unique(df[own].round(6), return_inverse=True)
        p[own] = studentized_range.tail(np.sqrt(2) * np.abs(statistic[own]), means, df[own])
        critical[own] = studentized_range.quantile(level, means, distinct)[position] / np.sqrt(2)
    return p, critical


def _largest_t(evidence: Floats, df: Floats, correlation: Floats, tails: int, level: float) -> tuple[Floats, Floats]:
    from jaxmix.inference.multivariate_t import LargestT

    largest, (distinct, position) = LargestT(correlation, tails), np.unique(df.round(6), return_inverse=True)
    critical = np.array([largest.quantile(level, own) for own in distinct.tolist()])
    return np.array(list(map(largest.tail, evidence, df))), critical[position]


def _scheffe(evidence: Floats, df: Floats, correlation: Floats, tails: int, level: float) -> tuple[Floats, Floats]:
    rank = np.linalg.matrix_rank(correlation, hermitian=True, rtol=1e-10)
    square = np.where(np.isinf(df), special.chdtri(rank, 1 - level), rank * special.fdtri(rank, df, level))
    return f_tail(rank, df, evidence**2 / rank), np.sqrt(square)
