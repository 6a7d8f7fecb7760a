"""Count mediators and outcomes."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import jaxmix as jm

DESIGN = pd.DataFrame({"x": np.arange(160) % 2, "c": np.linspace(-1, 1, 160)})
COEF = {"m": {"Intercept": 0.5, "x": 0.6, "c": 0.3}, "y": {"Intercept": 0.2, "x": 0.3, "m": 0.15, "c": -0.4}}
MEANS = {"gaussian": lambda eta: eta, "logit": special.expit, "poisson": np.exp}


def parameters(*families):
    keys = {"gaussian": "sigma", "negative_binomial": "theta"}
    return {"coef": COEF, **{keys[family]: 4.0 for family in families if family in keys}}


@pytest.mark.parametrize(
    ("mediator", "outcome"),
    [
        ("gaussian", "poisson"),
        ("poisson", "gaussian"),
        ("negative_binomial", "poisson"),
        ("negative_binomial", "logit"),
    ],
)
def test_effects_are_sums_over_the_mediators_distribution(mediator, outcome):
    model = jm.Mediation(DESIGN, "x", "m", "y", "c", family=outcome, mediator_family=mediator)
    c, m = DESIGN.c.to_numpy(), np.arange(-40.0, 200)[:, None]

    def mu(t, s):
        eta = 0.5 + 0.6 * s + 0.3 * c
        mass = {
            "gaussian": stats.norm.pdf(m, eta, 4),
            "poisson": stats.poisson.pmf(m, np.exp(eta)),
            "negative_binomial": stats.nbinom.pmf(m, 4, 4 / (4 + np.exp(eta))),
        }[mediator]
        return np.sum(mass * MEANS[outcome](0.2 + 0.3 * t + 0.15 * m - 0.4 * c)) / len(c)

    truth = model.true_values(params := parameters(mediator, outcome))
    assert truth["indirect"] == pytest.approx((mu(0, 1) - mu(0, 0) + mu(1, 1) - mu(1, 0)) / 2, rel=1e-8)
    assert truth["total"] == pytest.approx(mu(1, 1) - mu(0, 0), rel=1e-8)
    arms = model.simulate(params, 400)[..., 1].reshape(-1, 2)
    assert arms[:, 1].mean() == pytest.approx(mu(1, 1), abs=4 * arms[:, 1].std() / np.sqrt(len(arms)) + 0.01)


@pytest.fixture(scope="module")
def counts():
    model = jm.Mediation(DESIGN, "x", "m", "y", "c", "sobel", family="negbin", mediator_family="poisson")
    return model.fit(model.simulate(parameters("negative_binomial"), seed=3)[0])


def test_count_equations_reach_the_maximum_likelihood(counts):
    (m, y), x = counts.response.T, np.c_[np.ones(160), DESIGN]
    z = np.c_[x[:, :2], m, x[:, 2]]

    def deviance(v):
        outcome = stats.nbinom.logpmf(y, np.exp(v[7]), special.expit(v[7] - z @ v[3:7]))
        return -np.sum(stats.poisson.logpmf(m, np.exp(x @ v[:3])) + outcome)

    best, table = optimize.minimize(deviance, np.zeros(8)), counts.equations()
    np.testing.assert_allclose([*table["estimate"], np.log(counts.params["theta"]["y"])], best.x, atol=1e-4)
    assert counts.loglik == pytest.approx(-best.fun) and counts.npar == 8 and "mean count" in counts.summary()
    mean = counts.predict().to_numpy()
    information = z.T * (mean / (1 + mean / np.exp(best.x[7]))) @ z
    np.testing.assert_allclose(table.loc["y", "se"], np.sqrt(np.diag(np.linalg.inv(information))), rtol=1e-4)


def test_counts_without_overdispersion_or_without_events(counts):
    m, x = counts.response[:, 0], DESIGN.x.to_numpy()
    assert counts.model.fit(np.c_[m, 2 + np.arange(160) // 2 % 2]).singular
    with pytest.raises(jm.DataError, match="separated: the term 'x'"):
        counts.model.fit(np.c_[m, counts.response[:, 1] * x])
    with pytest.raises(jm.DataError, match=r"must hold counts, but row 0 holds 0\.5"):
        jm.mediate(DESIGN.assign(m=m, y=0.5 + x), "x", "m", "y", family="poisson")


@pytest.mark.parametrize("method", ["sobel", "monte_carlo"])
def test_effects_on_a_count_have_the_error_of_the_mediators_variance(method):
    model = jm.Mediation({"x": np.arange(300) % 2}, "x", "m", "y", family="poisson", method=method)
    params = {"coef": {"m": {"x": 1.0}, "y": {"Intercept": 9.0, "x": 0.5, "m": 1.0}}, "sigma": 1.0}
    fit = model.fit(model.simulate(params)[0])
    # Such large counts fix their own equation, and leave the error of log E exp(M) = mean + variance / 2.
    variance = fit.params["sigma"]["m"] ** 2
    expected = np.sqrt(variance / 150 + variance**2 / (2 * 298))
    assert fit.se["direct_control"] / fit.coef["direct_control"] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("method", ["sobel", "monte_carlo"])
def test_effects_through_a_negative_binomial_have_the_error_of_its_theta(method):
    x = np.arange(300) % 2
    model = jm.Mediation({"x": x}, "x", "m", "y", family="poisson", mediator_family="negbin", method=method)
    coef = {"m": {"Intercept": 2.0, "x": 0.3}, "y": {"Intercept": 12.0, "x": 0.5, "m": -1.0}}
    fit = model.fit(model.simulate({"coef": coef, "theta": 1.0})[0])
    m, theta, b = fit.response[::2, 0], fit.params["theta"]["m"], fit.params["coef"]["y"]["m"]
    means, step = np.where(x, fit.response[1::2, 0].mean(), m.mean()), 1e-3 * np.array([-1, 0, 1])
    logliks = [stats.nbinom.logpmf(fit.response[:, 0], own, own / (own + means)).sum() for own in theta + step]
    # Such large counts fix their own equation, and leave the error of log E exp(bM) = −θ log(1 + u), u = μ(1 − eᵇ) / θ.
    u = -m.mean() * np.expm1(b) / theta
    of_mean = (theta * u / (1 + u)) ** 2 * (1 / m.mean() + 1 / theta) / 150
    of_theta = (np.log1p(u) - u / (1 + u)) ** 2 * 1e-6 / -np.diff(logliks, 2)[0]
    relative = fit.se["direct_control"] / fit.coef["direct_control"]
    assert relative == pytest.approx(np.sqrt(of_mean + of_theta), rel=1e-3 if method == "sobel" else 0.05)
    without_overdispersion = model.fit(np.c_[2 + np.arange(300) // 2 % 2 + x, fit.response[:, 1] % 7])
    assert without_overdispersion.singular and np.isfinite(without_overdispersion.se).all()
