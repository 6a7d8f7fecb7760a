"""The likelihood-ratio test of coefficients with few clusters, for one fit or a batch.

Maximum likelihood divides by the clusters where it should divide by their degrees of freedom, so the statistic is
larger than a chi-square. It is turned into the F statistic that it equals in a balanced linear model.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg, special

from jaxmix.inference.fixed_effects import FixedEffects
from jaxmix.inference.likelihood_ratio import NullDistribution, chi_square
from jaxmix.inference.small_sample import SmallSample
from jaxmix.numerics.arrays import Floats
from jaxmix.numerics.eigen import inverse_root
from jaxmix.results.regression_model import RegressionModel
from jaxmix.results.response import Pairing

# Within these limits, a chi-square test at 5% rejects between 4.4 and 5.8% of the time.
_MANY_DF, _LITTLE_INFLATION = 50, 0.05
_SINGULAR = 1e-14


class CoefficientRatio(NamedTuple):
    """The smaller model fixes these `rows` of weights on the larger one's coefficients.

    A linear model has the F test itself, from a fit of the `restricted` model. It needs the rows' `null` values, which
    are zero unless the offsets differ.
    """

    rows: Floats
    restricted: Any
    null: Floats

    @classmethod
    def between(cls, larger: Any, smaller: Any, pairing: Pairing, df: int) -> Self | None:
        """None unless the models differ in `df` coefficients and in nothing else."""
        if not isinstance(larger, RegressionModel) or not isinstance(smaller, RegressionModel):
            return None
        big, small, restricted = larger.fixed_effects, smaller.fixed_effects, larger.by_reml
        if len(big.names) <= len(small.names):
            return None
        columns = _conditioned(big)
        inside = np.linalg.lstsq(columns, _conditioned(small)[pairing.order])[0]
        lost = linalg.svd(inside)[0][:, len(small.names) :].T
        rows, null = larger.on_coefficients(lost @ big.basis.r), np.zeros(len(lost))
        if restricted and (shift := _offset(smaller)[pairing.order] - _offset(larger)).any():
            null = lost @ np.linalg.lstsq(columns, shift)[0]
        return cls(rows, restricted, null) if len(rows) == df else None

    def of_fit(self, fit: Any, restricted: Any = None) -> NullDistribution:
        """`restricted` spares a linear model its refit by REML."""
        count = len(self.rows)
        if self.restricted:
            own = restricted or self.restricted.fit(fit.response)
            test = own.uncertainty().joint(self.rows, -self.null)
            errors = (f.uncertainty().se(self.rows) for f in (own, fit))
            den_df, inflation = test.den_df, np.mean(np.divide(*errors) ** 2)
            found = NullDistribution(lambda _: np.array(test.p), "F test of the coefficients by REML")
        elif isinstance(tests := fit.uncertainty(), SmallSample):
            reference = tests.ratio_reference(self.rows)
            den_df, inflation = reference.den_df.item(), reference.inflation.item()
            found = NullDistribution(lambda statistic: reference.p(statistic)[0], "the statistic as an F")
        else:
            return chi_square(count)
        if _is_large_sample(den_df, inflation) or not fit.converged:
            return chi_square(count)
        if np.isnan(den_df):
            return found._replace(method="none, as the clusters are too few for so many coefficients")
        return found._replace(method=f"{found.method}, with {count} and {den_df:.1f} df")

    def of_batch(self, batch: Any, restricted: Any, statistic: Floats) -> Floats:
        """Each dataset's p-value."""
        plain = special.chdtrc(len(self.rows), statistic)
        if self.restricted:
            *_, count, den_df, f = restricted.answer([self.rows])[0]
            f = f * self._moved(restricted) if self.null.any() else f
            variances = (np.vecdot(self.rows @ own.vcov, self.rows) for own in (restricted, batch))
            inflation, p = np.divide(*variances).mean(1), special.fdtrc(count, den_df, f)
            p = np.where(np.isinf(den_df), special.chdtrc(count, count * f), p)
        elif reference := batch.ratio_reference(self.rows):
            den_df, inflation, p = reference.den_df, reference.inflation, reference.p(statistic)
        else:
            return plain
        return np.where(_is_large_sample(den_df, inflation) | np.isnan(statistic), plain, p)

    def _moved(self, batch: Any) -> Floats:
        """Wald's statistic against the null values, as a multiple of that against zero."""
        used = self.rows.any(0)
        rows = self.rows[:, used]
        whiten = inverse_root((rows @ batch.vcov[:, used][..., used] @ rows.T).T, _SINGULAR)[0].T
        estimates = batch.coef[:, used] @ rows.T
        moved, plain = ((np.matvec(whiten, own) ** 2).sum(1) for own in (estimates - self.null, estimates))
        return moved / plain


def _is_large_sample(den_df: Any, inflation: Any) -> Any:
    return (den_df >= _MANY_DF) & (abs(inflation - 1) <= _LITTLE_INFLATION)


def _offset(linear: Any) -> Floats:
    offset = linear.design.source.offset
    return np.zeros(linear.nobs) if offset is None else offset


def _conditioned(fixed: FixedEffects) -> Floats:
    matrix = fixed.design.matrix(fixed.frame)
    matrix = np.column_stack([np.ones(len(matrix)), matrix]) if fixed.adds_intercept else matrix
    return matrix[:, fixed.basis.kept] @ fixed.basis.r_inverse
