"""Predictive checks, and the export to ArviZ."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.mediation.methods.kernels import log_likelihood
from jaxmix.mediation.results.predictive import pointwise_loglik, prior_draws, replicate
from tests.mediation.stored.lavaan import gaps, schools


def test_a_posterior_check_passes_a_normal_outcome_and_catches_a_skewed_one(data, posterior):
    check = posterior.posterior_predictive()
    assert check.replicates.shape == (500, 160, 2) and check.table["above"].between(0.01, 0.99).all()
    assert len(check.plot().axes[0].lines) == 51 and "Posterior predictive" in check.summary()
    skewed = jm.mediate(data.assign(y=np.exp(data.y / 2)), "x", "m", "y").posterior_predictive()
    assert skewed.table.loc[("y", "skewness"), "above"] == 0


def test_a_prior_check_draws_from_the_priors_in_the_datas_units(data):
    priors = {"m ~ Intercept": dist.Normal(100, 1), "a": dist.Uniform(5, 7), "sigma_m": dist.Normal(0, 0.01)}
    m = jm.Mediation(data, "x", "m", "y", priors=priors).prior_predictive(1000).replicates[..., 0]
    control, treated = m[:, data.x == 0], m[:, data.x == 1]
    assert stats.kstest(control.mean(axis=1), stats.norm(100, 1).cdf).pvalue > 0.01
    assert stats.kstest(treated.mean(axis=1) - control.mean(axis=1), stats.uniform(5, 2).cdf).pvalue > 0.01
    assert control.std(axis=1).mean() == pytest.approx(0.008, rel=0.1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_loo_of_the_export_is_exact_leave_one_out(data, posterior, ols):
    arviz = pytest.importorskip("arviz")
    exported, exact = posterior.to_arviz(), 0
    for y, columns in [(data.m, [data.x]), (data.y, [data.x, data.m])]:
        x, residual = np.column_stack([np.ones(160), *columns]), ols(y, *columns)[2]
        rest, df = 1 - np.sum(x @ np.linalg.inv(x.T @ x) * x, axis=1), 159 - x.shape[1]
        variance = (residual @ residual - residual**2 / rest) / df
        exact += stats.t.logpdf(residual / rest, df, scale=np.sqrt(variance / rest)).sum()
    assert arviz.loo(exported).elpd == pytest.approx(exact, abs=0.3)
    assert exported.posterior_predictive["y"].shape == (4, 2000, 160)
    assert arviz.plot_ppc_dist(exported, num_samples=5, backend="none") is not None
    assert "log_likelihood" not in posterior.to_arviz(predictive=False)


@pytest.mark.parametrize(
    ("change", "options", "units"),
    [
        (lambda d: gaps(), {"covariates": "c", "missing": "fiml"}, 324),
        (lambda d: d, {"group": "g"}, 60),
        (lambda d: d.assign(x=d.c), {"group": "g"}, 60),
        (lambda d: d.assign(g=d.index // 2, x=d.index % 2), {"group": "g", "m": ["m", "m2"], "serial": True}, 162),
    ],
)
def test_every_design_splits_its_likelihood_and_replicates_its_data(change, options, units, float64):
    model = jm.Mediation(change(schools()), **{"x": "x", "m": "m", "y": "y", **options})
    problem, _, fitted = model._estimate(responses := model._responses)
    pointwise = pointwise_loglik(problem, responses, fitted.parameters.at(None))
    whole = problem.in_units(float(log_likelihood(problem.system, fitted.parameters, problem.sample)))
    assert pointwise.shape == (1, units) and pointwise.sum() == pytest.approx(whole)
    replicates = replicate(problem, responses, fitted.parameters.at(None).at(np.zeros(200, int)), 0)
    np.testing.assert_allclose(replicates.std(axis=1).mean(axis=0), np.nanstd(responses, axis=0), rtol=0.1)
    assert np.isfinite(replicate(problem, responses, prior_draws(model.method, problem, fitted, 5, 0), 0)).all()
