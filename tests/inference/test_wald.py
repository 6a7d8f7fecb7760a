import numpy as np
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.inference.wald import wald_table
from jaxmix.results.criteria import information_criterion


@pytest.mark.parametrize(("df", "reference"), [(None, stats.norm), (np.inf, stats.norm), (4.5, stats.t(4.5))])
def test_a_wald_table_follows_its_distribution(df, reference):
    row = wald_table(["a"], np.array([-3.0]), np.array([2.0]), df, level=0.9).loc["a"]
    assert row["p"] == pytest.approx(2 * reference.cdf(-1.5))
    assert (row["lower"], row["upper"]) == pytest.approx(tuple(2 * np.array(reference.interval(0.9)) - 3))


def test_criteria():
    values = {name: information_criterion(name, -10.0, 3, 16) for name in ["AIC", "AICc", "BIC", "GIC"]}
    assert values == pytest.approx({"AIC": 26, "AICc": 28, "BIC": 20 + 3 * np.log(16), "GIC": 32})
    assert information_criterion("AICc", -10.0, 3, 4) == np.inf
    with pytest.raises(jm.ModelError, match="only for linear mixed models"):
        information_criterion("cAIC", -10.0, 3, 16)
