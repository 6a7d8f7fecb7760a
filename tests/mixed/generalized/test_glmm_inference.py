"""Predictions, comparisons and checks."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import jaxmix as jm

FORMULA = "y ~ x + arm + (1 | g)"
NEW = pd.DataFrame({"x": [0.0, 1.5, np.nan], "arm": ["a", "b", "a"], "g": [3, 99, 3]})


@pytest.fixture(scope="module")
def count_fits(counts):
    data = counts.assign(log_exposure=np.log(counts["exposure"]))
    return [jm.glmer(FORMULA, data, family, offset="log_exposure") for family in ["poisson", "negative_binomial"]]


def test_the_three_predictions(logistic):
    fixed, sd = np.array([[1, 0, 0], [1, 1.5, 1]]) @ logistic.coef, logistic.params["sd"]["g"]
    own = fixed + np.array([logistic.ranef["g"].loc[3, "Intercept"], 0.0])
    mean = [integrate.quad(lambda z, e=e: special.expit(e + sd * z) * stats.norm.pdf(z), -9, 9)[0] for e in fixed]
    np.testing.assert_allclose(logistic.predict(NEW), [*special.expit(own), np.nan])
    np.testing.assert_allclose(logistic.predict(NEW[["x", "arm"]], random=False, scale="link"), [*fixed, np.nan])
    np.testing.assert_allclose(logistic.predict(NEW[["x", "arm"]], average=True), [*mean, np.nan], rtol=1e-8)
    np.testing.assert_allclose(logistic.predict(), logistic.fitted)


def test_the_errors_of_predictions(logistic, binary):
    at_zero = logistic.predict(NEW, random=False, scale="link", interval="confidence", df="asymptotic")
    assert at_zero["se"][0] == pytest.approx(logistic.se["Intercept"], rel=1e-6)
    # The error for a group is that of the joint equations, but for the variance being estimated.
    a = np.column_stack([np.ones(180), binary["x"], binary["arm"] == "b", np.eye(30)[binary["g"]]])
    penalty = np.diag([0] * 3 + [logistic.params["sd"]["g"] ** -2] * 30)
    joint = np.linalg.inv((a.T * (logistic.fitted * (1 - logistic.fitted)).to_numpy()) @ a + penalty)
    ours = logistic.predict(scale="link", interval="confidence", df="asymptotic")["se"]
    np.testing.assert_allclose(ours, np.sqrt(np.einsum("ij,jk,ik->i", a, joint, a)), rtol=0.06)

    batch, z = logistic.model.fit_many(logistic.simulate(400, seed=8)), special.ndtri((np.arange(200) + 0.5) / 200)
    shares = special.expit((batch.coef @ [1, 1.5, 1])[:, None] + batch.parameters["sd[g]"][:, None] * z).mean(1)
    averaged = logistic.predict(NEW, average=True, interval="confidence")
    assert averaged["se"][1] == pytest.approx(shares[batch.converged].std(), rel=0.15)


def test_new_rows_bring_their_offset(count_fits):
    fit = count_fits[0]
    rates = fit.predict(NEW, average=True, offset=0.0)
    assert rates[0] == pytest.approx(np.exp(fit.coef["Intercept"] + fit.params["sd"]["g"] ** 2 / 2))
    np.testing.assert_allclose(fit.predict(NEW.assign(log_exposure=np.log(3)), average=True), 3 * rates)
    with pytest.raises(jm.DataError, match="log_exposure"):
        fit.predict(NEW)


def test_ratios_and_means(logistic, count_fits):
    ratios, means = logistic.ratios(df="asymptotic"), logistic.emmeans("arm", scale="response")
    odds = means["estimate"] / (1 - means["estimate"])
    assert ratios.loc["arm[T.b]", "estimate"] == pytest.approx(odds["b"] / odds["a"])
    np.testing.assert_allclose(np.log(ratios["lower"]), logistic.coef - 1.959964 * logistic.se, atol=1e-6)
    assert (ratios.columns.name, count_fits[0].ratios().columns.name) == ("odds ratio", "rate ratio")


def test_r2_is_on_the_latent_scale(logistic, count_fits, counts):
    random, fixed = logistic.params["sd"]["g"] ** 2, logistic.predict(random=False, scale="link").var()
    assert logistic.r2()["marginal"] == pytest.approx(fixed / (fixed + random + stats.logistic.var()))
    fit = count_fits[1]
    random, own = fit.params["sd"]["g"] ** 2, np.log(1 + 1 / counts["y"].mean() + 1 / fit.theta)
    assert fit.r2()["icc_adjusted"] == pytest.approx(random / (random + own))


@pytest.mark.slow
def test_bootstrap_intervals_allow_an_infinite_theta(design):
    model = jm.GLMM(FORMULA, design, "negative_binomial")
    truth = {"coef": {"Intercept": 1.0, "x": 0.6, "arm[T.b]": 0.5}, "sd": {"g": 0.5}, "theta": np.inf}
    fit = model.fit(model.simulate(truth, seed=12)[0])
    table, wald = fit.confint("bootstrap", n=200), fit.confint()
    assert 5 < table.loc["theta", "lower"] < table.loc["theta", "upper"] == np.inf
    assert table.loc["sd[g]", "lower"] < 0.5 < table.loc["sd[g]", "upper"]
    assert "0 failed" in table.attrs["notes"][0]
    for end in ["lower", "upper"]:
        assert (np.abs(table[end][:3] - wald[end]) < 0.6 * fit.se).all()


def test_what_would_ignore_weights_or_an_offset_is_refused(counts, count_fits):
    weighted = jm.glmer(FORMULA, counts, "poisson", weights="n")
    for resample in [lambda: weighted.confint("bootstrap"), weighted.check_overdispersion]:
        with pytest.raises(jm.ModelError, match="cannot be simulated"):
            resample()
    with pytest.raises(jm.ModelError, match="write the offset there"):
        count_fits[0].to_marginaleffects()


def test_comparisons_take_one_approximation(logistic, binary):
    laplace = jm.glmer("y ~ arm + (1 | g)", binary, nagq=1)
    table = jm.compare(laplace, logistic)
    exact = laplace.model.with_nagq(None).fit()
    assert table["loglik"].tolist() == [exact.loglik, logistic.loglik]
    assert "refitted by converged quadrature" in table.attrs["notes"][0]
    assert jm.lrt(laplace, logistic).p == pytest.approx(stats.chi2.sf(2 * (logistic.loglik - exact.loglik), 1))

    test = jm.lrt(logistic.model.with_nagq(1).fit(), jm.glmer(f"{FORMULA} + (1 | arm:n)", binary, nagq=1))
    assert not test.notes
    assert "mixture" in test.method


def test_poisson_lies_on_a_boundary_of_the_negative_binomial(count_fits):
    test = jm.lrt(*count_fits)
    assert test.p == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2)


def test_other_families_are_not_nested(binary, logistic):
    with pytest.raises(jm.ModelError, match="not nested"):
        jm.lrt(jm.glmer("y ~ x + (1 | g)", binary, "poisson"), logistic)


def test_simulated_residuals_are_uniform_and_independent_under_the_model(logistic):
    fits = [logistic.model.fit(y) for y in logistic.simulate(30, seed=9)]
    shares = np.array([fit.simulated_residuals(50, seed) for seed, fit in enumerate(fits)])
    assert stats.kstest(shares.ravel(), "uniform").pvalue > 0.01
    assert shares.reshape(-1, 6).mean(1).var() == pytest.approx(1 / 72, rel=0.15)


def test_the_checks_find_what_is_wrong(count_fits, design):
    poisson, right = count_fits
    assert poisson.check_overdispersion(40)["p"].item() == 1 / 41
    assert (right.check_residuals()["p"] > 0.01).all()
    curved = np.random.default_rng(10).poisson(np.exp(0.5 * design["x"] + 1.2 * design["x"].abs()))
    assert jm.glmer(FORMULA, design.assign(y=curved), "poisson").check_residuals().loc["trend", "p"] < 0.01


@pytest.mark.parametrize("kind", ["coefficients", "caterpillar", "residuals"])
def test_plots(logistic, kind):
    assert logistic.plot(kind)._repr_png_().startswith(b"\x89PNG")
