"""The compiled t distribution against SciPy's."""

import numpy as np
import pytest
from scipy import stats

from jaxmix.numerics.student import tail_and_quantile


@pytest.mark.parametrize("level", [0.5, 0.95, 0.9999])
def test_tails_and_quantiles_have_nine_digits(level):
    t, df = np.meshgrid([0, *np.geomspace(1e-6, 35, 150), *np.linspace(-2.2, -1.2, 40)], np.geomspace(0.3, 1e8, 120))
    tail, quantile = tail_and_quantile(t, df, level)
    np.testing.assert_allclose(tail, 2 * stats.t.sf(np.abs(t), df), rtol=1e-9)
    np.testing.assert_allclose(quantile, stats.t.ppf((1 + level) / 2, df), rtol=1e-9)


def test_the_ends_of_the_range():
    tail, quantile = tail_and_quantile(np.array([np.inf, np.nan, 1.0, 2.0]), np.array([5, 5, np.nan, np.inf]), 0.95)
    np.testing.assert_allclose(tail, [0, np.nan, np.nan, 2 * stats.norm.sf(2)], atol=1e-300)
    np.testing.assert_allclose(quantile[2:], [np.nan, stats.norm.ppf(0.975)])
