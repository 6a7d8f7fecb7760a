"""With visits at 0 and 1 and σ = 0, the first visit and the change are independent samples with closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxmix as jm

DESIGN = jm.layouts.longitudinal(subjects=20, times=2)
MODEL = jm.LMM("y ~ time + (time || subject)", DESIGN)
Y = MODEL.simulate({"coef": {"Intercept": 0, "time": 0}, "sd": {"subject": [1.0, 1.0]}, "sigma": 0.5}, 60, seed=1)
FIRST, CHANGE = Y[:, ::2], Y[:, 1::2] - Y[:, ::2]
# The covariance of the first visit and the change is −σ².
AT_ZERO = np.array([np.cov(first, change)[0, 1] > 0 for first, change in zip(FIRST, CHANGE, strict=True)])
ONE = AT_ZERO.argmax()


@pytest.fixture(scope="module")
def fit():
    return jm.lmer(MODEL.formula, DESIGN.assign(y=Y[ONE]))


def test_a_batch_finds_the_boundary_and_gives_no_caic_there():
    batch = MODEL.fit_many(Y)
    assert 5 < AT_ZERO.sum() < 30 and batch.singular[AT_ZERO].all()
    np.testing.assert_array_equal([batch.sigma == 0, np.isnan(batch.caic)], [AT_ZERO, AT_ZERO])
    np.testing.assert_allclose(batch.df[AT_ZERO], 19, rtol=1e-3)


def test_the_fit_is_that_of_two_samples(fit):
    variances = np.var([FIRST[ONE], CHANGE[ONE]], axis=1, ddof=1)
    assert fit.sigma == fit.params["sigma"] == 0 and "σ is estimated as zero" in str(fit.summary())
    assert fit.model.loglik(fit.params) == pytest.approx(fit.loglik, abs=1e-5)
    for df in ["satterthwaite", "kenward_roger"]:
        np.testing.assert_allclose(fit.table(df)[["se", "df"]].T, [np.sqrt(variances / 20), [19, 19]], rtol=1e-3)
    expected = [[*variances, 0], [*(variances * np.sqrt(2 / 19)), np.nan]]
    np.testing.assert_allclose(fit.variance_components().T, expected, rtol=1e-3)
    assert fit.predict(interval="prediction", random=False)["df"].iloc[0] == pytest.approx(19, rel=1e-3)


def test_the_profile_of_sigma_starts_at_zero(fit):
    centred = np.array([FIRST[ONE] - FIRST[ONE].mean(), CHANGE[ONE] - CHANGE[ONE].mean()]).T

    def deviance(sigma):
        def at(sd):
            return -2 * stats.multivariate_normal.logpdf(centred, cov=np.diag(sd**2) + sigma**2 * noise).sum()

        return optimize.minimize(at, [1.0, 1.0]).fun

    noise, (_, lower, upper) = np.array([[1, -1], [-1, 2]]), fit.confint(parameters=["sigma"]).iloc[0]
    assert lower == 0 and deviance(upper) - deviance(0) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)
    assert fit.confint("wald").loc["sigma", ["se", "lower", "upper"]].isna().all()


def test_what_would_claim_exact_groups_is_blank(fit):
    assert fit.predict(interval="prediction")[["lower", "upper"]].isna().all(axis=None)
    assert fit.r2().isna().tolist() == [False, True, True, True]
    table = jm.compare(fit, jm.lmer("y ~ time + (1 | subject)", DESIGN.assign(y=Y[ONE])), criteria=["cAIC"])
    np.testing.assert_array_equal(table["weight_cAIC"], [np.nan, 1])
    with pytest.raises(jm.ModelError, match="no residuals"):
        fit.plot("residuals")


def test_a_pole_of_the_likelihood_does_not_replace_its_optimum():
    # Z alone leaves three residual degrees of freedom, which X takes up, so the ML likelihood is unbounded.
    rng, rows = np.random.default_rng(0), np.arange(24)
    data = pd.DataFrame({"g": rows // 6, "h": rows // 2 % 3, "f": list("abc") * 8, "x": rng.normal(size=24)})
    y = (rng.normal(size=(12, 24)) + 2 * rng.normal(size=(12, 4))[:, data["g"]])[3]
    fit = jm.lmer("y ~ f + x + (1 | g/h)", data.assign(y=y)[(rows % 2 == 0) | (rows < 6)], reml=False)
    assert fit.sigma > 0
    assert all(fit.model.loglik(fit.params | {"sigma": fit.sigma * by}) < fit.loglik for by in (0.9, 1.1))


def test_prediction_intervals_cover_where_sigma_is_estimated_far_too_small():
    rng, sigma = np.random.default_rng(0), MODEL.fit_many(Y).sigma
    (small,) = ((sigma > 0) & (sigma < 0.25)).nonzero()
    assert len(small) >= 2
    for index in small:
        # Given the true parameters, a new row lies around the conditional mean with this covariance.
        effects = np.array([[1.0, 1.0], [1.0, 2.0]])
        gain = effects @ np.linalg.inv(effects + 0.25 * np.eye(2))
        noise = rng.multivariate_normal([0, 0], 0.25 * (gain + np.eye(2)), (50, 20))
        new = (Y[index].reshape(20, 2) @ gain.T + noise).reshape(50, 40)
        table = MODEL.fit(Y[index]).predict(interval="prediction")
        assert np.mean((table["lower"].to_numpy() < new) & (new < table["upper"].to_numpy())) > 0.93
