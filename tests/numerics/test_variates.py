"""The samplers against SciPy's distribution functions, on the host and in compiled code."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxmix.numerics.streams import stream_key
from jaxmix.numerics.variates import Variates

KEY, DRAWS = stream_key(3), 40_000
MEANS = np.array([0.0, 1e-3, 0.7, 5.0, 23.9, 24.1, 40.3, 900.0, 1e7, 1e15])
TRIALS = np.array([0.0, 1, 7, 7, 49, 60, 60, 1e4, 1e12, 1e12, 1e15])
SHARES = np.array([0.3, 0.8, 0.2, 0.95, 0.5, 0.45, 1.0, 0.99, 3e-12, 0.3, 0.6])
SHAPES = np.array([0.05, 0.5, 1.0, 3.0, 200.0, 1e12])
CASES = {
    "poisson": ([MEANS], stats.poisson(MEANS[:, None])),
    "binomial": ([TRIALS, SHARES], stats.binom(TRIALS[:, None].astype(int), SHARES[:, None])),
    "gamma": ([SHAPES], stats.gamma(SHAPES[:, None], scale=1 / SHAPES[:, None])),
}


def draw(name, key, first, lanes):
    parameters = [values[:, None] for values in CASES[name][0]]
    return getattr(Variates(key, first, len(parameters[0]), lanes), name)(*parameters)


@pytest.mark.parametrize("name", CASES)
def test_draws_have_their_distribution_and_are_independent(name, float64):
    values, distribution = draw(name, KEY, 0, DRAWS), CASES[name][1]
    mean, sd = distribution.mean(), distribution.std()
    points = mean + sd * np.linspace(-4, 4, 33)
    # SciPy's own series do not converge at vast sizes, where the normal limit is exact to six digits.
    exact = np.where(mean > 1e6 * sd, 0.0, 1.0) * (sd < 1e5) > 0
    expected = np.where(exact | (sd == 0), distribution.cdf(points), stats.norm.cdf(np.linspace(-4, 4, 33)))
    shares = (values[:, None] <= points[:, :, None]).mean(2)
    assert (np.abs(shares - expected) <= 4.2 * np.sqrt(expected * (1 - expected) / DRAWS) + 2 / DRAWS).all()
    correlations = np.corrcoef(values[sd[:, 0] > 0])
    assert np.abs(np.triu(correlations, 1)).max() < 4 / DRAWS**0.5


@pytest.mark.parametrize("name", CASES)
def test_a_replicate_is_the_same_in_compiled_code_and_however_the_work_is_split(name, float64):
    whole = draw(name, KEY, 0, 300)
    np.testing.assert_array_equal(draw(name, KEY, 201, 3), whole[:, 201:204])
    np.testing.assert_allclose(jax.jit(lambda key: draw(name, key, 100, 64))(KEY), whole[:, 100:164], rtol=1e-12)


def test_one_trial_is_bernoulli_and_nan_stays_nan(float64):
    p, variates = np.array([[0.1], [0.9], [np.nan]]), Variates(KEY, 0, 3, 500)
    np.testing.assert_array_equal(variates.bernoulli(p), variates.binomial(1.0, p))
    assert np.isnan([variates.bernoulli(p)[2], variates.poisson(p)[2], variates.gamma(p)[2]]).all()
