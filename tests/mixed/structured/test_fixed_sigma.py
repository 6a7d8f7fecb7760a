import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.results.response import Pairing
from tests.mixed.structured import dense

FORMULA = "y ~ x + (1 | study)"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(5)
    x, v = rng.normal(size=20), rng.uniform(0.02, 0.4, 20)
    return pd.DataFrame({"y": x / 2 + rng.normal(0, np.sqrt(0.2 + v)), "x": x, "w": 1 / v, "study": range(20)})


@pytest.fixture(scope="module")
def fit(data):
    return jm.lmer(FORMULA, data, weights="w", sigma=1)


def test_a_meta_regression_agrees_with_dense_formulas(data, fit):
    def covariance(own):
        return np.diag(own[0] ** 2 + 1 / data.w)

    x, y = np.column_stack([np.ones(20), data.x]), data.y.to_numpy()
    loglik, best = dense.maximum(x, y, covariance, [1])
    assert (fit.sigma, fit.npar, fit.singular) == (1, 3, False)
    assert (fit.loglik, fit.model.loglik(fit.params)) == pytest.approx((loglik, loglik), abs=1e-7)
    np.testing.assert_allclose(fit.table()["df"], dense.satterthwaite(x, y, covariance, best), rtol=1e-3)
    np.testing.assert_allclose(fit.table("kenward_roger")["se"], dense.kenward_roger(x, covariance, best), rtol=1e-4)
    assert list(fit.variance_components().index) == ["var[study]"]
    intervals, top = fit.confint(), fit.model.by_ml.fit().loglik
    assert list(intervals.index) == ["Intercept", "x", "sd[study]"]
    for sd in intervals.loc["sd[study]", ["lower", "upper"]]:
        assert 2 * (top - dense.loglik(x, y, covariance([sd]), reml=False)) == pytest.approx(3.8415, abs=1e-3)
    new = fit.predict({"x": [0.0], "study": [-1]}, interval="confidence")
    assert new["se"].item() ** 2 == pytest.approx(fit.se["Intercept"] ** 2 + best[0] ** 2, rel=1e-3)


def test_without_heterogeneity_it_is_the_common_effect_model_with_z_tests(data):
    calm = data.assign(y=data.x + data.y / 20)
    fit, common = (jm.lmer(formula, calm, weights="w", sigma=1) for formula in (FORMULA, "y ~ x"))
    x = np.column_stack([np.ones(20), data.x])
    assert fit.singular and fit.loglik == pytest.approx(common.loglik)
    np.testing.assert_allclose(fit.vcov, np.linalg.inv(x.T * data.w.to_numpy() @ x), rtol=1e-8)
    for table in (fit.table(), common.table()):
        np.testing.assert_allclose(table["p"], 2 * stats.norm.sf(abs(fit.coef / fit.se)), rtol=1e-6)
    assert fit.anova()["p"].item() == pytest.approx(fit.table()["p"]["x"], rel=1e-6)


def test_a_batch_equals_its_single_fits_and_the_test_of_heterogeneity_has_its_level(data, fit):
    common = jm.LMM("y ~ x", data, weights="w", sigma=1)
    responses = fit.model.simulate({"coef": {"Intercept": 0, "x": 1}, "sd": {"study": 0}}, 3000)
    statistics = 2 * (fit.model.fit_many(responses).loglik - common.fit_many(responses).loglik)
    p = fit.model.null_distribution(common, Pairing(np.arange(20)), 1, 0).p(statistics)
    assert (p < 0.1).mean() == pytest.approx(0.1, abs=0.017)
    batch, single = fit.model.fit_many([data.y.where(data.study > 2)]), fit.update(data=data[3:])
    assert batch.loglik[0] == pytest.approx(single.loglik, abs=1e-7)
    np.testing.assert_allclose(batch.df[0], single.table()["df"], rtol=1e-3)


def test_slips_get_their_cause(data, fit):
    for sigma in (0, -1, np.nan, "1", data.w):
        with pytest.raises(jm.ModelError, match="one number above zero"):
            jm.LMM(FORMULA, data, sigma=sigma)
    with pytest.raises(jm.ModelError, match="holds sigma at 1"):
        fit.model.simulate({**fit.params, "sigma": 2})
    with pytest.raises(jm.ModelError, match="not nested"):
        jm.lrt(jm.lmer("y ~ 1", data, weights="w"), fit)
    with pytest.raises(jm.ModelError, match="undo the fixed sigma"):
        jm.LMM(FORMULA, data, sigma=1, log_sd="~ x")
