"""A large study is drawn, fitted and tested in compiled code, and gives what a small one does."""

import gc
import weakref

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.numerics import stages
from jaxmix.studies.covariates import Covariate

PLAIN = {
    "design": jm.layouts.longitudinal(12, 5),
    "model": "y ~ time + (time | subject)",
    "params": {"coef": {"Intercept": 0, "time": 0.1}, "cov": {"subject": [[1, 0.05], [0.05, 0.03]]}, "sigma": 1},
}
VARYING = PLAIN | {
    "model": {"formula": "y ~ time + arm + log(w) + (time | subject)", "weights": "w"},
    "params": PLAIN["params"] | {"coef": {"Intercept": 0, "time": 0.1, "arm[T.a]": 1, "log(w)": 0.5}},
    "covariates": {
        "arm": {"distribution": "shuffle", "values": ["b", "a"], "per": "subject"},
        "w": {"distribution": "lognormal", "log_sd": 0.5},
    },
    "missing": {"dropout": 0.1, "slope": 0.3, "at_random": 0.05},
}


@pytest.fixture
def always_compiled(monkeypatch):
    return lambda: monkeypatch.setattr(stages, "FEWEST_COMPILED", 1)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [PLAIN, VARYING], ids=["plain", "varying"])
def test_a_replicate_is_the_same_in_numpy_and_on_the_device_in_any_chunks(keys, always_compiled):
    on_host = jm.study(**keys, replicates=600, chunk=256).replicates()
    pd.testing.assert_frame_equal(jm.study(**keys, replicates=600, chunk=100).replicates(), on_host, rtol=1e-8)
    always_compiled()
    result = jm.study(**keys, replicates=600, chunk=256)
    on_device = result.replicates()
    pd.testing.assert_frame_equal(jm.study(**keys, replicates=600, chunk=100).replicates(), on_device, rtol=1e-10)
    pd.testing.assert_frame_equal(on_device, on_host, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(on_device["loglik"], on_host["loglik"], rtol=0, atol=1e-7)
    assert on_device["converged"].all() and 0.1 < on_device["singular"].mean() < 0.9

    options = keys["model"] if isinstance(keys["model"], dict) else {"formula": keys["model"]}
    for replicate in (0, 599):
        fit, row = jm.lmer(data=result.dataset(0, replicate), **options), on_device.iloc[replicate]
        assert (row["loglik"], row["nobs"]) == pytest.approx((fit.loglik, fit.nobs), abs=1e-7)
        assert row["p[time]"] == pytest.approx(fit.table()["p"]["time"], rel=1e-3)


@pytest.mark.parametrize("keys", [PLAIN, VARYING], ids=["plain", "varying"])
def test_a_chunk_takes_a_few_transfers_and_none_of_them_holds_rows(keys, always_compiled, monkeypatch, capfd):
    always_compiled()
    monkeypatch.setenv("JAXMIX_THREADS", "1")
    fetched, asarray = [], np.asarray

    def counted(value, *arguments, **options):
        fetched.extend([value.shape] if isinstance(value, jax.Array) else [])
        return asarray(value, *arguments, **options)

    def transfers(chunks):
        fetched.clear(), capfd.readouterr()
        jm.study(**keys, replicates=256 * chunks, chunk=256)
        return capfd.readouterr().err.count("host-to-device transfer"), len(fetched)

    transfers(1)
    monkeypatch.setattr(np, "asarray", counted)
    jax.config.update("jax_transfer_guard_host_to_device", "log_explicit")
    try:
        # None of these replicates is left over for the second pass on the host.
        sent, received = np.subtract(transfers(3), transfers(1)) / 2
    finally:
        jax.config.update("jax_transfer_guard_host_to_device", None)
    assert 0 < sent <= 11 and 0 < received <= 3
    # The results and df have the chunk's lanes, and the t tests follow them.
    assert fetched[-3][0] < len(keys["design"]) / 2 and fetched[-2][0] == len(keys["params"]["coef"])


@pytest.mark.parametrize(
    ("options", "law"),
    [
        ({"distribution": "lognormal", "log_mean": 1, "log_sd": 0.5}, stats.lognorm(0.5, scale=np.e)),
        ({"distribution": "uniform", "low": -1, "high": 3}, stats.uniform(-1, 4)),
        ({"distribution": "bernoulli", "p": 0.2}, stats.bernoulli(0.2)),
        ({"distribution": "poisson", "mean": 0.7}, stats.poisson(0.7)),
        ({"distribution": "poisson", "mean": 5000}, stats.poisson(5000)),
        ({"distribution": "choice", "values": [0, 1, 2], "p": [0.25, 0.5, 0.25]}, stats.binom(2, 0.5)),
    ],
)
def test_a_covariate_follows_its_distribution(options, law):
    values = np.sort(Covariate("x", options, PLAIN["design"]).draw(1000, 3, 0).ravel())
    below = np.searchsorted(values, values, side="right") / len(values)
    assert np.abs(below - law.cdf(values)).max() < 1.7 / np.sqrt(len(values))


@pytest.mark.parametrize("family", [None, "poisson"])
def test_a_batch_is_freed_without_the_garbage_collector(family):
    """The collector does not see how large a device's arrays are, so a long study would pile them up."""
    design = jm.layouts.longitudinal(8, 4)
    formula = "y ~ time + (1 | subject)"
    model = jm.GLMM(formula, design, family=family) if family else jm.LMM(formula, design)
    responses = np.random.default_rng(0).poisson(3.0, (4, len(design))).astype(float)
    gc.disable()
    try:
        batch = model.fit_many(responses)
        batch.tests()
        alive = weakref.ref(batch)
        del batch
        assert alive() is None
    finally:
        gc.enable()
