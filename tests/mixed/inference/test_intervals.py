"""Wald, profile and bootstrap intervals, variance components and the conditional AIC."""

import pickle

import numpy as np
import pytest
from scipy import optimize, stats

import jaxmix as jm

CUTOFF = stats.chi2.ppf(0.95, 1)


def mean_squares(name):
    groups = jm.dataset(name).groupby("Batch", observed=True)["Yield"]
    return 5 * groups.mean().var(), groups.var().mean()


def test_profile_ends_raise_the_dense_deviance_by_the_cutoff(weighted, dense):
    fit = weighted.model.by_ml.fit()
    m, table = dense(fit), weighted.confint()

    def deviance(free, position, value):
        sd0, sd1, cor, sigma = np.insert(free, position, value) if position < 4 else free
        v = np.tensordot([sd0**2, sd1**2, cor * sd0 * sd1, sigma**2], m.parts, 1)
        x, y = (m.x, m.y) if position < 4 else (m.x[:, 1:], m.y - value)
        root = np.linalg.cholesky(v)
        rss = np.linalg.lstsq(np.linalg.solve(root, x), np.linalg.solve(root, y))[1][0]
        return 2 * np.log(np.diagonal(root)).sum() + rss + len(y) * np.log(2 * np.pi)

    names = ["sd[Intercept|g]", "sd[x|g]", "cor[Intercept,x|g]", "sigma", "Intercept"]
    start, bounds = table.loc[names[:4], "estimate"].to_numpy(), np.array([(0.01, 9), (0.01, 9), (-1, 1), (0.1, 9)])
    for position, name in enumerate(names):
        free = [index for index in range(4) if index != position]
        for end in table.loc[name, ["lower", "upper"]]:
            least = optimize.minimize(deviance, start[free], (position, end), bounds=bounds[free]).fun
            assert least + 2 * fit.loglik == pytest.approx(CUTOFF, abs=1e-3)


def test_a_profile_is_the_same_on_any_scale(dyestuff):
    functions = {
        "icc": "icc",
        "ratio": lambda p: (p["sd[Batch]"] / p["sigma"]) ** 2,
        "twice": lambda p: 2 * p["Intercept"],
    }
    table = dyestuff.confint("profile", functions)
    np.testing.assert_allclose(table.loc["icc"], table.loc["ratio"] / (1 + table.loc["ratio"]), rtol=1e-4)
    np.testing.assert_allclose(table.loc["twice"], 2 * dyestuff.confint().loc["Intercept"], rtol=1e-7)
    assert "refitted by ML" in repr(pickle.loads(pickle.dumps(table)))


def test_a_variance_of_zero_has_a_profile_but_no_standard_error():
    fit = jm.lmer("Yield ~ 1 + (1 | Batch)", jm.dataset("dyestuff2"))
    between, within = mean_squares("dyestuff2")
    assert fit.confint().loc["sd[Batch]"].tolist() == pytest.approx([0, 0, 2.084], abs=1e-3)
    assert fit.confint("wald").loc["sd[Batch]", ["se", "lower", "upper"]].isna().all()
    components = fit.variance_components()
    assert np.isnan(components.loc["var[Batch]", "se"])
    np.testing.assert_allclose(components["anova"], [(between - within) / 5, within])
    assert fit.caic().df == pytest.approx(2)


def test_one_way_closed_forms(dyestuff):
    between, within = mean_squares("dyestuff")
    components = dyestuff.variance_components()
    np.testing.assert_allclose(components["anova"], components["estimate"], rtol=1e-5)
    se = [np.sqrt(2 * between**2 / 5 + 2 * within**2 / 24) / 5, within * np.sqrt(2 / 24)]
    np.testing.assert_allclose(components["se"], se, rtol=1e-5)
    ends = np.sqrt(within) * np.exp(stats.norm.ppf([0.05, 0.95]) / np.sqrt(48))
    np.testing.assert_allclose(dyestuff.confint("wald", level=0.9).loc["sigma", ["lower", "upper"]], ends, rtol=1e-5)
    assert dyestuff.icc == dyestuff.r2()["icc_adjusted"] == pytest.approx((between - within) / (between + 4 * within))
    assert pickle.loads(pickle.dumps(dyestuff.caic()))["df"] == pytest.approx(7 - 3 * within / between, abs=1e-4)


def test_bootstrap_takes_the_percentiles_of_the_refits(dyestuff):
    table = dyestuff.confint("bootstrap", ["Intercept", "sigma", "icc"], n=400, seed=3)
    batch = dyestuff.model.fit_many(dyestuff.simulate(400, 3))
    icc = 1 / (1 + (batch.sigma / np.maximum(batch.parameters["sd[Batch]"], 1e-100)) ** 2)
    expected = np.quantile([batch.coef[:, 0], batch.sigma, icc], [0.025, 0.975], axis=1).T
    np.testing.assert_allclose(table[["lower", "upper"]], expected, atol=1e-12)
    assert "of which 0 failed" in repr(table)


@pytest.mark.parametrize("reml", [True, False])
def test_conditional_df_is_the_sensitivity_of_the_fitted_values(weighted, trial, reml):
    model = jm.LMM(weighted.formula, trial, reml, "w")
    fit, step = model.fit(), 0.05
    slopes = [
        (model.fit(fit.response + change).fitted.iloc[row] - model.fit(fit.response - change).fitted.iloc[row]) / 2
        for row, change in enumerate(step * np.eye(fit.nobs))
    ]
    assert fit.caic().df == pytest.approx(1 + sum(slopes) / step, abs=5e-3)
    assert fit.caic().cond_loglik == pytest.approx(stats.norm.logpdf(fit.residuals, 0, fit.sigma / trial.w**0.5).sum())


def test_a_batch_has_the_conditional_aic_of_its_single_fits(fit, dyestuff, trial):
    crossed = jm.lmer("y ~ x + (1 | g) + (1 | item)", trial.assign(item=np.arange(len(trial)) % 5))
    for own in (fit, dyestuff, crossed):
        responses = own.simulate(5)
        singles = [own.model.fit(y).criterion("cAIC") for y in responses]
        np.testing.assert_allclose(own.model.fit_many(responses).criterion("cAIC"), singles, atol=1e-3)


def test_r2_does_not_depend_on_the_units_of_the_weights(weighted, trial):
    other = jm.lmer(weighted.formula, trial, weights=100 * trial.w)
    np.testing.assert_allclose(other.r2(), weighted.r2(), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.confint("boot"), "Unknown method"),
        (lambda fit: fit.confint(parameters="sd[batch]"), r"Did you mean 'sd\[Batch\]'"),
        (lambda fit: fit.confint("wald", {"f": lambda p: p["sigma2"]}), "no parameter 'sigma2'"),
        (lambda fit: fit.confint("wald", {"f": lambda p: 1.0}), "elementwise"),
        (lambda fit: fit.confint("bootstrap", n=0), "whole number"),
        (lambda fit: fit.confint(level=95), "between 0 and 1"),
    ],
)
def test_bad_requests_are_explained(dyestuff, call, message):
    with pytest.raises(jm.JaxmixError, match=message):
        call(dyestuff)


def test_compiled_slopes_give_the_intervals_that_differences_do(weighted, monkeypatch):
    from jaxmix.mixed.linear.inference import profile

    names = ["x", "sd[x|g]", "cor[Intercept,x|g]", "sigma", "icc"]
    by_differences = weighted.confint(parameters=names)
    monkeypatch.setattr(profile, "slopes_repay", lambda estimator: True)
    np.testing.assert_allclose(weighted.confint(parameters=names), by_differences, rtol=1e-6)
