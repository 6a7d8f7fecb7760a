"""Under the null hypothesis, on a small unbalanced design, the tests reject as often as they say."""

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

SIZES = [2, 3, 4, 5, 6, 7, 9, 12, 3, 5]


@pytest.fixture(scope="module")
def design():
    g = np.repeat(np.arange(len(SIZES)), SIZES)
    x = np.random.default_rng(1).normal(size=len(g))
    return pd.DataFrame({"g": g, "arm": np.array(["a", "b", "c"])[g % 3], "x": x})


@pytest.fixture(scope="module")
def model(design):
    return jm.LMM("y ~ arm + x + (1 | g)", design)


def null_responses(model, n):
    return model.simulate({"coef": dict.fromkeys(model.names, 0.0), "sd": {"g": 1.0}, "sigma": 1.0}, n, seed=2)


def holds_level(rejected):
    """Within one point of 5%, give or take three Monte Carlo standard errors."""
    return np.all(np.abs(np.mean(rejected, axis=0) - 0.05) < 0.01 + 3 * np.sqrt(0.05 * 0.95 / len(rejected)))


@pytest.mark.slow
def test_satterthwaite_holds_its_level_where_the_normal_does_not(model):
    batch = model.fit_many(null_responses(model, 20_000))
    assert batch.converged.all() and holds_level(batch.p < 0.05)
    assert not holds_level(np.abs(batch.coef / batch.se)[:, 1] > 1.96)


@pytest.mark.slow
def test_f_tests_and_prediction_intervals_hold_their_level(model):
    rng, rejected = np.random.default_rng(3), []
    new, rows = {"arm": ["a"], "x": [0.0], "g": [-1]}, np.eye(4)[1:3]
    for y in null_responses(model, 600):
        fit = model.fit(y)
        p = [fit.uncertainty(*options).joint(rows).p for options in [(), ("kenward_roger",), (None, "g")]]
        interval, actual = fit.predict(new, interval="prediction").iloc[0], np.sqrt(2) * rng.normal()
        rejected.append([*(np.array(p) < 0.05), not interval["lower"] < actual < interval["upper"]])
    assert holds_level(rejected)


def test_a_variance_test_holds_its_level_where_the_chi_square_does_not(model, design):
    larger, responses = jm.LMM("y ~ arm + x + (x || g)", design), null_responses(model, 4000)
    statistics = 2 * (larger.fit_many(responses).loglik - model.fit_many(responses).loglik)
    y = responses[np.argsort(-statistics)[200]]
    fits = model.fit(y), larger.fit(y)
    assert jm.lrt(*fits).p == pytest.approx(0.05, abs=0.012)
    assert jm.lrt(*fits, method="bootstrap").p == pytest.approx(0.05, abs=0.02)
    assert jm.lrt(*fits, method="chi2").p > 0.09
