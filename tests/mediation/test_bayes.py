import pickle

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxmix as jm
from jaxmix.mediation.bayes.diagnostics import diagnose
from jaxmix.mediation.equations.coordinates import correlation_factor

IRIS = ("sepal_length", "sepal_width", "petal_length")


def test_the_article_on_iris():
    """The exact posterior of ab under the article's priors, by numerical integration. Its quantiles' error is 0.002."""
    found = jm.mediate(jm.dataset("iris"), *IRIS, priors="diffuse").effects.loc["indirect"]
    assert [found["lower"], found["upper"]] == pytest.approx([-0.0303, 0.1998], abs=0.006)
    assert [found["estimate"], found["se"]] == pytest.approx([0.08284, 0.05845], abs=0.002)


def test_diffuse_priors_that_are_not_diffuse_are_pointed_out(data):
    with pytest.warns(jm.ConvergenceWarning, match="not diffuse"):
        jm.mediate(data.assign(y=data.y * 1e3), "x", "m", "y", priors="diffuse")


@pytest.mark.parametrize("rows", [8, 160])
def test_a_coefficient_has_its_t_posterior(data, ols, rows):
    data = data.head(rows)
    fit = jm.mediate(data, "x", "m", "y")
    coef, vcov, _ = ols(data.y, data.x, data.m)
    assert stats.kstest((fit.draws["direct"] - coef[1]) / np.sqrt(vcov[1, 1]), stats.t(rows - 3).cdf).statistic < 0.025
    assert fit.converged and fit.divergences == 0


def test_units_change_nothing_but_the_units(data, posterior):
    moved = jm.mediate(data.assign(x=data.x * 1e7, m=data.m * 1e-7, y=data.y * 1e7), "x", "m", "y", x_values=(0, 1))
    np.testing.assert_allclose(moved.effects, posterior.effects, atol=0.15 * posterior.se.min())


def test_the_seed_alone_decides_the_draws(data, posterior):
    assert jm.mediate(data, "x", "m", "y").draws.equals(posterior.draws)
    assert not jm.mediate(data, "x", "m", "y", seed=1).draws.equals(posterior.draws)


def test_own_priors_give_the_posterior_found_on_a_grid(data, ols):
    """a is confined to values that the data speak against, σ to a narrow band, and b is all but fixed."""
    priors = {
        "a": dist.TruncatedNormal(0.0, 1.0, high=1.0),
        "sigma_m": dist.Uniform(1.2, 1.4),
        "y ~ m": dist.Normal(0.1, 0.002),
    }
    fit = jm.mediate(data, "x", "m", "y", priors=priors)
    (_, a_hat), _, residual = ols(data.m, data.x)
    a, sigma = np.meshgrid(np.arange(-0.999, 1, 0.002), np.arange(1.2005, 1.4, 0.001))
    squares = residual @ residual + (a - a_hat) ** 2 * np.sum((data.x - data.x.mean()) ** 2)
    weight = special.softmax(-(len(data) - 1) * np.log(sigma) - squares / (2 * sigma**2) - a**2 / 2)
    for name, grid in [("m ~ x", a), ("sigma[m]", sigma)]:
        mean = np.sum(weight * grid)
        sd = np.sqrt(np.sum(weight * (grid - mean) ** 2))
        assert fit.draws[name].mean() == pytest.approx(mean, abs=0.08 * sd)
        assert fit.draws[name].std() == pytest.approx(sd, rel=0.08)
    assert fit.draws["m ~ x"].max() <= 1 and fit.draws["y ~ m"].mean() == pytest.approx(0.1, abs=0.001)
    assert pickle.loads(pickle.dumps(fit)).summary() == fit.summary()


def test_poor_sampling_is_said_in_plain_words(data):
    with pytest.warns(jm.ConvergenceWarning) as caught:
        fit = jm.mediate(data, "x", "m", "y", draws=100, warmup=20)
    assert any("Raise draws" in str(warning.message) for warning in caught)
    assert not fit.converged and "independent ones" in fit.summary().replace("\n", " ")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_diagnostics_and_export_agree_with_arviz(posterior):
    arviz = pytest.importorskip("arviz")
    exported = posterior.to_arviz()
    assert exported.posterior["indirect"].shape == (4, 2000) and not exported.sample_stats["diverging"].any()
    np.testing.assert_array_equal(exported.posterior["y ~ m"].to_numpy().ravel(), posterior.draws["y ~ m"])
    theirs = [arviz.rhat(exported), arviz.ess(exported, method="bulk")]
    for name, ours in posterior.diagnostics.iterrows():
        assert ours["rhat"] == pytest.approx(float(theirs[0][name]), abs=1e-6)
        assert ours["ess_bulk"] == pytest.approx(float(theirs[1][name]), rel=0.01)


def test_diagnostics_see_autocorrelation_and_unequal_spread():
    noise = np.random.default_rng(0).normal(size=(4, 5000))
    slow = noise.copy()
    for t in range(1, 5000):
        slow[:, t] = 0.8 * slow[:, t - 1] + 0.6 * noise[:, t]
    found = diagnose(np.stack([noise, slow, noise * [[1], [1], [1], [3]]]))
    np.testing.assert_allclose(found.ess_bulk[:2], [20_000, 20_000 / 9], rtol=0.15)
    assert found.ess_tail[0] == pytest.approx(20_000, rel=0.1) and found.rhat[0] < 1.002 and found.rhat[2] > 1.1


def test_the_correlation_prior_is_lkj(float64):
    """Under LKJ(1) each correlation of a 3 × 3 matrix has variance 1/4; importance sampling must find that."""
    import jax

    free = np.random.default_rng(0).logistic(size=(200_000, 3))
    factor, density = map(np.asarray, jax.jit(jax.vmap(lambda one: correlation_factor(one, 3)))(free))
    weight = special.softmax(density - stats.logistic.logpdf(free).sum(axis=1))
    squares = np.einsum("n,nij->ij", weight, (factor @ factor.transpose(0, 2, 1)) ** 2)
    np.testing.assert_allclose(squares, 0.25 + 0.75 * np.eye(3), atol=0.005)
