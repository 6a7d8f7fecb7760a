"""The cluster bootstrap, an exposure between groups, and the two-condition within-person design."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.mediation.methods.resampling import bootstrap_weights
from tests.mediation.stored.lavaan import schools

BETWEEN = {
    "coef": {"m": {"x": 0.5}, "y": {"x": 0.2, "m": 0.8}},
    "sigma": {"m": 0.7, "y": 0.5},
    "within": {"coef": {"y": {"m": -0.3}}, "sigma": {"m": 1.0, "y": 1.2}},
}


def first_resample(data):
    counts = bootstrap_weights(60, 0)(0, 1)[0].astype(int)
    return pd.concat(data[data.g == g].assign(g=new) for new, g in enumerate(np.repeat(np.arange(60), counts)))


def test_the_bootstrap_draws_whole_clusters():
    data = schools()
    fit = jm.mediate(data, "x", "m", "y", cluster="g", interval="bca", draws=1000)
    np.testing.assert_allclose(
        fit.draws.iloc[0, :3], jm.mediate(first_resample(data), "x", "m", "y", method="sobel").coef
    )
    assert "resampling whole groups of g" in fit.summary()
    batch = fit.model.fit_many(fit.response[None])
    np.testing.assert_allclose([batch.se[0], batch.tests().lower[0]], [fit.se, fit.effects["lower"]])


def test_simulated_clusters_have_their_icc_and_robust_intervals_cover():
    data = schools()
    model = jm.Mediation(data[["x", "g"]], "x", "m", "y", cluster="g", method="sobel")
    params = {"coef": BETWEEN["coef"], "sigma": 1.0, "icc": {"m": 0.4, "y": 0.2}}
    datasets, truth = model.simulate(params, 256), list(model.true_values(params).values())
    found = pd.DataFrame([model.fit(own).params["icc"] for own in datasets[:60]]).mean()
    assert found.to_dict() == pytest.approx(params["icc"], abs=0.035)
    for cluster, covers in [("g", True), (None, False)]:
        tests = jm.Mediation(data, "x", "m", "y", cluster=cluster, method="sobel").fit_many(datasets).tests()
        assert (((tests.lower < truth) & (truth < tests.upper)).mean() > 0.9) == covers


def test_the_two_level_likelihood_is_the_dense_one():
    data = schools().iloc[1:]
    (between, within), exact = (
        (np.outer([m, b * m], [m, b * m]) + np.diag([0, y**2]) for m, b, y in [(0.7, 0.8, 0.5), (1, -0.3, 1.2)]),
        0,
    )
    for _, rows in data.groupby("g"):
        cov = np.kron(between, np.ones((len(rows),) * 2)) + np.kron(within, np.eye(len(rows)))
        exact += stats.multivariate_normal(np.r_[0.5 * rows.x, 0.6 * rows.x], cov).logpdf(np.r_[rows.m, rows.y])
    assert jm.Mediation(data, "x", "m", "y", group="g").loglik(BETWEEN) == pytest.approx(exact)


def test_latent_means_are_unbiased_in_small_groups_where_observed_ones_are_not():
    g = np.arange(900) // 3
    model = jm.Mediation({"g": g, "x": g % 2}, "x", "m", "y", group="g", method="sobel")
    datasets = model.simulate(BETWEEN, 100)
    batch = model.fit_many(datasets)
    assert batch.converged.all() and batch.coef[:, 0].mean() == pytest.approx(0.4, abs=0.04)
    means = jm.Mediation({"x": np.arange(300) % 2}, "x", "m", "y", method="sobel")
    assert means.fit_many(datasets.reshape(100, 300, 3, 2).mean(axis=2)).coef[:, 0].mean() < 0.25


@pytest.mark.slow
def test_every_method_fits_an_exposure_between_groups():
    data, options = schools(), {"x": "x", "m": "m", "y": "y", "group": "g"}
    fit, resampled = (
        jm.mediate(data, **options, method="sobel"),
        jm.mediate(data, **options, method="bootstrap", draws=200),
    )
    np.testing.assert_allclose(
        resampled.draws.iloc[0, :3], jm.mediate(first_resample(data), **options, method="sobel").coef, atol=1e-3
    )
    posterior = jm.mediate(data, **options)
    np.testing.assert_allclose(posterior.coef, fit.coef, atol=0.2 * fit.se.min())
    np.testing.assert_allclose(posterior.se, fit.se, rtol=0.25)
    assert fit.model.loglik(fit.params) == pytest.approx(fit.loglik)
    assert np.mean(data.y - fit.predict()) == pytest.approx(0, abs=0.1) and "y (within) ~ m" in posterior.draws


def test_two_conditions_are_regressions_of_differences(ols):
    rng = np.random.default_rng(0)
    m = rng.normal(size=(40, 1)) + rng.normal(size=(40, 2)) + [0, 0.8]
    y = rng.normal(size=(40, 1)) + m * [0.3, 0.6] + rng.normal(size=(40, 2))
    data = pd.DataFrame({"id": np.arange(80) // 2, "x": ["before", "later"] * 40, "m": m.ravel(), "y": y.ravel()})
    data.loc[80] = [99, "before", 1.0, 2.0]
    fit = jm.mediate(data.sample(frac=1, random_state=0), "x", "m", "y", group="id", method="sobel")
    (a,), va, _ = ols(np.diff(m)[:, 0])
    (c, b, d), vb, _ = ols(np.diff(y)[:, 0], np.diff(m)[:, 0], m.mean(axis=1) - m.mean())
    np.testing.assert_allclose(fit.coef, [a * b, c, np.diff(y).mean()])
    np.testing.assert_allclose(fit.equations()[["estimate", "se"]].T, [[a, c, b, d], np.sqrt([va[0, 0], *np.diag(vb)])])
    assert fit.se["indirect"] == pytest.approx(np.sqrt(a**2 * vb[1, 1] + b**2 * va[0, 0]))
    assert "1 rows were dropped because" in fit.summary() and len(fit.plot().axes[0].patches) == 3
    datasets = fit.simulate(100)
    datasets[0, 0] = np.nan
    batch = fit.model.fit_many(datasets)
    assert batch.nobs[:2].tolist() == [78, 80] and (np.abs(batch.coef.mean(axis=0) - fit.coef) < 0.35 * fit.se).all()


@pytest.mark.parametrize("method", ["sobel", "monte_carlo", "bootstrap"])
def test_the_total_effect_of_two_conditions_has_the_error_of_the_mean_difference(method):
    rng = np.random.default_rng(1)
    m = 2 * rng.normal(size=(200, 1)) * [1, 1.5] + rng.normal(size=(200, 2))
    y = m * [0.2, 0.8] + 0.5 * rng.normal(size=(200, 2))
    data = pd.DataFrame({"id": np.arange(400) // 2, "x": [0, 1] * 200, "m": m.ravel(), "y": y.ravel()})
    fit = jm.mediate(data, "x", "m", "y", group="id", method=method)
    assert fit.coef["total"] == pytest.approx(np.diff(y).mean())
    assert fit.se["total"] == pytest.approx(stats.sem(np.diff(y)[:, 0]), rel=0.005 if method == "sobel" else 0.03)
    assert fit.omnibus().loc["total", "f"] == pytest.approx(stats.ttest_rel(*y.T).statistic ** 2, rel=0.01)
    assert fit.model.fit_many(fit.response[None]).se[0] == pytest.approx(fit.se.to_numpy(), rel=0.04)
    assert fit.table(standardized=True).loc["total", "estimate"] == pytest.approx(
        np.diff(y).mean() / np.diff(y).std(ddof=1)
    )
