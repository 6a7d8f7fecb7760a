"""Wide models: their memory, and the forms of the sampler and the delta method that they take."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxmix as jm
from jaxmix.mediation.methods import kernels
from jaxmix.mediation.methods.draws import chi_polynomial


@pytest.mark.parametrize("df", [3, 20, 10**6])
def test_chi_draws_have_the_right_quantiles(df):
    z = np.linspace(-5, 5, 41)
    np.testing.assert_allclose(np.polyval(chi_polynomial(df), z / 6.7), stats.chi.ppf(special.ndtr(z), df), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_wide_model_samples_in_the_memory_of_its_draws_and_agrees_with_the_delta_method(monkeypatch):
    mediators, covariates = ["m0", "m1", "m2"], [f"c{i}" for i in range(25)]
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 30)), columns=["x", "y", *mediators, *covariates])
    data[mediators] += data[["x"]].to_numpy() + data[["m0"]].to_numpy()
    data["y"] += data["m0"] + data["m1"]
    sample_posterior, scratch = kernels.sample_posterior, []

    def measured(system, *arguments):
        if not scratch:
            scratch.append(0)
            kernel = jax.jit(kernels.run_chain, static_argnums=(0, 7, 8)).lower(system, *arguments).compile()
            scratch[0] = kernel.memory_analysis().temp_size_in_bytes
        return sample_posterior(system, *arguments)

    monkeypatch.setattr(kernels, "sample_posterior", measured)
    bayes, sobel = (jm.mediate(data, "x", mediators, "y", covariates, method) for method in ["bayes", "sobel"])
    assert 0 < scratch[0] < 4 * bayes.draws.to_numpy().nbytes
    np.testing.assert_allclose(bayes.se, sobel.se, rtol=0.05)
    np.testing.assert_allclose(bayes.equations()["se"], sobel.equations()["se"], rtol=0.08)
