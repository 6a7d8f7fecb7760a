"""Simulating and fitting many datasets of a linear mixed model."""

import time

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.mixed.base.batch import Chunks
from jaxmix.mixed.fitting.optimum import Search
from jaxmix.numerics.batching import as_worker
from jaxmix.results.datasets import Datasets

ROWS = np.arange(72)
DESIGN = pd.DataFrame(
    {"a": ROWS // 9, "b": ROWS // 3 % 3, "t": ROWS % 9.0, "x": np.random.default_rng(0).normal(size=72)}
)
NESTED = {"coef": {"Intercept": 5.0}, "sd": {"a": 0.5, "a:b": 0.3}, "sigma": 1.0}
SLOPES = {"coef": {"Intercept": 5.0, "x": 1.0}, "cov": {"a": [[1.0, 0.3], [0.3, 0.25]]}, "sigma": 0.7}
MODELS = {
    "strata": (jm.LMM("y ~ (1 | a/b)", DESIGN), NESTED),
    "unbalanced": (jm.LMM("y ~ (1 | a/b)", DESIGN.iloc[4:]), NESTED),
    "slopes": (jm.LMM("y ~ x + (x | a)", DESIGN), SLOPES),
}


def assert_same(batch, index, fit):
    assert batch.loglik[index] == pytest.approx(fit.loglik, abs=1e-8)
    assert (batch.singular[index], batch.converged[index]) == (fit.singular, True)
    np.testing.assert_allclose(batch.coef[index], fit.coef, atol=1e-5)
    np.testing.assert_allclose(batch.se[index], fit.se, rtol=1e-4)
    assert batch.sigma[index] == pytest.approx(fit.sigma, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_batch_equals_its_single_fits_and_bad_datasets_spoil_nothing(name):
    model, params = MODELS[name]
    Y = model.simulate(params, 2500, seed=1)
    Y[1, 0], Y[2, 5], Y[3] = -np.inf, np.inf, 7.0
    batch = model.fit_many(Y)
    assert np.flatnonzero(~batch.converged).tolist() == [1, 2, 3]
    assert np.isnan(batch.coef[1:4]).all() and np.isnan(batch.loglik[1:4]).all() and not batch.singular[1:4].any()
    assert 0 < batch.singular.sum() < 2000 and len(batch.to_frame()) == 2500
    for index in [0, *range(4, 30), 2499]:
        assert_same(batch, index, model.fit(Y[index]))


def test_datasets_with_their_own_covariates_and_rows_equal_their_single_fits():
    model, params = MODELS["slopes"]
    rng = np.random.default_rng(2)
    x, observed = rng.normal(size=(20, 72)), rng.random((20, 72)) < 0.85
    Y = model.simulate(params, 20, seed=2, covariates={"x": x})
    observed[0] = False
    batch = model.fit_many(np.where(observed, Y, np.nan), covariates={"x": x}, observed=observed)
    assert not batch.converged[0]
    for index in range(1, 8):
        fit = jm.lmer(model.formula, DESIGN.assign(x=x[index], y=Y[index])[observed[index]])
        assert_same(batch, index, fit)
        assert batch.bic[index] == pytest.approx(fit.bic)


def test_fits_that_need_most_of_the_memory_go_one_at_a_time(monkeypatch):
    monkeypatch.setenv("JAXMIX_THREADS", "4")
    running = []

    def work(own):
        running.append(own)
        time.sleep(0.005)
        together = sum(other.stop - other.start for other in running)
        running.remove(own)
        return np.full(own.stop - own.start, together)

    assert Chunks(Datasets(np.zeros((12, 1))), lanes=1, memory=8e9, on_device=False).map(work).tolist() == [1] * 12


def test_simulated_responses_have_the_stated_mean_and_covariance():
    model, params = MODELS["slopes"]
    Y = model.simulate(params, 40_000, seed=3)
    z, same = np.column_stack([np.ones(72), DESIGN["x"]]), np.equal.outer(ROWS // 9, ROWS // 9)
    expected = same * (z @ params["cov"]["a"] @ z.T) + 0.49 * np.eye(72)
    sd = np.sqrt(np.diagonal(expected))
    assert np.abs((Y.mean(0) - 5 - DESIGN["x"]) / sd).max() < 4.5 / 200
    assert np.abs((np.cov(Y.T) - expected) / np.outer(sd, sd)).max() < 4.5 * np.sqrt(2) / 200


def test_a_dataset_depends_only_on_the_seed_and_its_number():
    model, params = MODELS["strata"]
    whole = model.simulate(params, 3000, seed=4)
    np.testing.assert_array_equal(model.simulate(params, 7, seed=4, start=2990), whole[2990:2997])
    assert not np.allclose(model.simulate(params, 1, seed=5), whole[:1])


def test_threads_change_nothing(monkeypatch):
    model, params = MODELS["unbalanced"]
    Y = model.simulate(params, 1500, seed=6)
    frames = []
    for threads in "13":
        monkeypatch.setenv("JAXMIX_THREADS", threads)
        frames.append(model.fit_many(Y).to_frame())
    pd.testing.assert_frame_equal(*frames, rtol=1e-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sd": {"a": 1.0}}, "lack the group 'a:b'"),
        ({"sd": {"a": 1.0, "a:c": 1.0}}, "unknown group 'a:c'"),
        ({"sd": {"a": -1.0, "a:b": 1.0}}, "0 or more"),
        ({"coef": {"intercept": 1.0}}, "Did you mean 'Intercept'"),
        ({"sigma2": 1.0}, "unknown key 'sigma2'"),
    ],
)
def test_bad_parameters_name_their_key(change, message):
    with pytest.raises(jm.ModelError, match=message):
        MODELS["strata"][0].simulate(NESTED | change, 1)


def test_responses_of_the_wrong_shape_are_refused():
    with pytest.raises(jm.DataError, match=r"\(datasets, 72\)"):
        MODELS["strata"][0].fit_many(np.zeros((72, 5)))


def test_chunks_shrink_for_threads_but_not_inside_a_worker(monkeypatch):
    def count(datasets):
        return len(Chunks(Datasets(np.zeros((datasets, 1))), lanes=8, memory=1.0, on_device=False))

    monkeypatch.setenv("JAXMIX_THREADS", "4")
    assert (count(128), count(2048)) == (4, 8)
    with as_worker():
        assert count(128) == 1


@pytest.mark.slow
def test_covariates_and_weights_far_from_the_models_scale_equal_their_single_fits():
    model, rng = jm.LMM("y ~ x + (x | a)", DESIGN.assign(w=1.0), weights="w"), np.random.default_rng(3)
    x, observed = rng.normal(size=(8, 72)), rng.random((8, 72)) < 0.9
    Y = model.simulate(SLOPES, 8, seed=4, covariates={"x": x})
    x = x * np.c_[[1, 1, 1, 1e4, 1e-7, 1, 1, 1e6]] + np.c_[[0, 2000, 2000, 0, 0, 1e6, 0, 0]]
    w = rng.uniform(1, 2, (8, 72)) * np.c_[[1, 1, 1, 1, 1, 1, 1e9, 1e-9]]
    batch = model.fit_many(Y, covariates={"x": np.where(observed, x, np.nan), "w": w})
    for index in range(8):
        fit = jm.lmer(model.formula, DESIGN.assign(y=Y[index], x=x[index], w=w[index])[observed[index]], weights="w")
        assert (batch.singular[index], batch.loglik[index]) == (fit.singular, pytest.approx(fit.loglik, abs=1e-6))
        np.testing.assert_allclose([batch.se[index], batch.df[index]], fit.table()[["se", "df"]].T, rtol=1e-3)
        assert batch.caic[index] == pytest.approx(fit.criterion("cAIC"), abs=1e-2)


@pytest.mark.slow
def test_lbfgs_finishes_fits_on_which_bfgs_stalls(monkeypatch):
    # Perfectly correlated effects with 10⁹ times the residual variance leave BFGS's line search only rounding error.
    design, rng = jm.layouts.longitudinal(12, 5), np.random.default_rng(0)
    Y = 3e4 * rng.normal(size=(300, 12, 1)) * np.arange(1, 6) + rng.normal(size=(300, 12, 5))
    model = jm.LMM("y ~ time + (time | subject)", design)
    batch = model.fit_many(Y.reshape(300, 60))
    monkeypatch.setattr(Search, "second_try", lambda self, best, *others: best)
    saved = batch.converged & ~model.fit_many(Y.reshape(300, 60)).converged
    assert saved.sum() >= 3

    # The REML σ² of a balanced design pools the residuals with a principal variance that is smaller than their own.
    rotated = Y[saved] @ np.linalg.qr(np.vander(np.arange(5.0), increasing=True))[0]
    within = (rotated[..., 2:] ** 2).sum((1, 2))
    least = np.linalg.svd(rotated[..., :2] - rotated[..., :2].mean(1, keepdims=True))[1][:, 1] ** 2
    np.testing.assert_allclose(batch.sigma[saved], np.sqrt(np.minimum(within / 36, (within + least) / 47)), rtol=5e-3)
