"""Generalized models with no random term."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import jaxmix as jm


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(16), 8), rng.normal(size=128)
    eta = x / 2 + rng.normal(size=16)[g]
    return pd.DataFrame({"y": rng.binomial(1, special.expit(eta)), "count": rng.poisson(np.exp(eta)), "x": x, "g": g})


@pytest.fixture(scope="module")
def logistic(data):
    return jm.glmer("y ~ x", data)


def test_a_logistic_regression_solves_its_score_equations(data, logistic):
    x = np.column_stack([np.ones(len(data)), data.x])
    mean = special.expit(x @ logistic.coef)
    assert (logistic.converged, logistic.singular, logistic.npar, logistic.ranef) == (True, False, 2, {})
    np.testing.assert_allclose(x.T @ (data.y - mean), 0, atol=1e-6)
    np.testing.assert_allclose(logistic.vcov, np.linalg.inv(x.T * mean * (1 - mean) @ x), rtol=1e-3)
    assert logistic.loglik == pytest.approx(stats.bernoulli.logpmf(data.y, mean).sum())
    assert logistic.model.loglik(logistic.params) == pytest.approx(logistic.loglik)
    np.testing.assert_allclose(logistic.fitted, mean)
    np.testing.assert_allclose(logistic.predict(data[:3], interval="confidence", average=True)["estimate"], mean[:3])
    assert "Generalized linear model" in str(logistic.summary())
    assert logistic.check_residuals()["p"].min() > 0.001
    for slope in logistic.confint("profile", "x").loc["x", ["lower", "upper"]]:
        held = optimize.minimize_scalar(
            lambda a, b=slope: -stats.bernoulli.logpmf(data.y, special.expit(a + b * data.x)).sum(), (-1, 1)
        )
        assert 2 * (logistic.loglik + held.fun) == pytest.approx(3.8415, abs=1e-3)


def test_it_stands_beside_a_mixed_model(data, logistic):
    mixed = jm.glmer("y ~ x + (1 | g)", data)
    assert list(jm.compare(logistic, mixed)["loglik"]) == [logistic.loglik, mixed.loglik]
    test = jm.lrt(logistic, mixed)
    assert test.p == pytest.approx(stats.chi2.sf(2 * (mixed.loglik - logistic.loglik), 1) / 2)


def test_a_batch_equals_its_single_fits_and_flags_separation(data, logistic):
    responses = np.vstack([logistic.model.simulate(logistic.params, 2), data.x > 0])
    batch = logistic.model.fit_many(responses)
    assert list(batch.separated) == [False, False, True]
    np.testing.assert_allclose(batch.coef[1], logistic.model.fit(responses[1]).coef, atol=1e-6)


def test_a_negative_binomial_regression_reaches_the_maximum(data):
    def deviance(own):
        mean, theta = np.exp(own[0] + own[1] * data.x), np.exp(own[2])
        return -stats.nbinom.logpmf(data["count"], theta, theta / (theta + mean)).sum()

    fit, best = jm.glmer("count ~ x", data, "negative_binomial"), optimize.minimize(deviance, np.zeros(3))
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-6)
    np.testing.assert_allclose([*fit.coef, np.log(fit.theta)], best.x, atol=1e-4)
