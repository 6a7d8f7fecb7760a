"""The likelihood against textbook formulas that share no code with it."""

import pickle

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxmix as jm
from jaxmix.distributions.families import FAMILIES, find_family
from jaxmix.mixed.elimination import pairs
from jaxmix.mixed.generalized.likelihood import deviance
from jaxmix.mixed.generalized.modes import Response
from jaxmix.mixed.generalized.quadrature import gauss_hermite_rules
from jaxmix.mixed.solvers import planning
from jaxmix.results.datasets import Datasets

COUNTS = "y ~ x + arm + offset(log(exposure)) + (1 | g)"
FORMS = [*FAMILIES, *(family.precise for family in FAMILIES if family.precise)]
GRID = np.linspace(-9, 9, 721)


def model_matrix(data):
    return np.column_stack([np.ones(len(data)), data["x"], data["arm"] == "b"])


def integrated(log_density, data, fixed, sd):
    by_row = log_density(data["y"].to_numpy()[:, None], fixed[:, None] + sd * GRID)
    by_group = by_row.reshape(30, 6, -1).sum(1)
    return special.logsumexp(by_group + special.log_softmax(-(GRID**2) / 2), axis=1).sum()


def bernoulli(y, eta):
    return special.log_expit((2 * y - 1) * eta)


def derivatives(function, x, step=1e-3):
    steps = step * np.eye(len(x))
    gradient = np.array([function(x + s) - function(x - s) for s in steps]) / (2 * step)
    rows = [
        [function(x + s + t) - function(x + s - t) - function(x - s + t) + function(x - s - t) for s in steps]
        for t in steps
    ]
    return gradient, np.array(rows) / (4 * step**2)


def check_maximum(fit, loglik, x):
    gradient, hessian = derivatives(loglik, x)
    assert fit.loglik == pytest.approx(loglik(x), abs=1e-4)
    assert -gradient @ np.linalg.solve(hessian, gradient) < 1e-5
    np.testing.assert_allclose(fit.se, np.sqrt(np.diagonal(np.linalg.inv(-hessian)))[:3], rtol=1e-3)


@pytest.mark.parametrize("family", FORMS, ids=lambda family: f"{family.name}-{family.link.name}")
def test_each_family_is_its_distribution(family, float64):
    eta, alpha = np.array([-5.0, -1.0, 0.0, 0.7, 1.5]), 0.4
    counts, mean = np.array([1.0, 0.0, 3.0, 7.0, 6.0]), family.link.mean(eta)
    trials, others = np.full(5, 7.0 if family.bounded else 1.0), family.others(alpha)
    distribution = {
        "binomial": lambda: stats.binom(7, mean),
        "poisson": lambda: stats.poisson(mean),
        "negative_binomial": lambda: stats.nbinom(1 / alpha, 1 / (1 + alpha * mean)),
    }[family.name]()
    rows = Response(family, counts / trials, trials, 1.0, others)
    ours = jax.jit(Response.loglik)(rows, eta) + family.constant(rows.y, trials)
    ours += jax.jit(family.dispersion.term)(counts, alpha) if family.dispersion else 0.0
    np.testing.assert_allclose(ours, distribution.logpmf(counts), rtol=1e-9)
    np.testing.assert_allclose(family.mean(mean=eta, **others) * trials, distribution.mean())
    np.testing.assert_allclose(family.variance(mean=eta, **others) * trials, distribution.var())
    assert pickle.loads(pickle.dumps(family)) is family
    np.testing.assert_allclose(family.link.apply(mean), eta, atol=1e-9)
    np.testing.assert_allclose(family.link.slope(eta), (family.link.mean(eta + 1e-7) - mean) / 1e-7, rtol=1e-5)

    def third(eta):
        return jax.jvp(rows.derivatives, (eta,), (np.ones(5),))

    (score, curvature), changes = jax.jit(third)(np.array([-900.0, -34.0, 34.0, 60.0, 900.0]))
    assert np.isfinite([score, curvature, *changes]).all()
    assert (curvature > -1e-9).all()


def test_the_negative_binomial_tends_to_the_poisson(float64):
    family, y, mean = find_family("nb"), np.array([0.0, 1.0, 5.0, 400.0]), np.array([2.0, 0.3, 5.0, 380.0])
    total = jax.jit(lambda alpha: family.log_density(y, 1.0, np.log(mean), alpha) + family.dispersion.term(y, alpha))
    for alpha in [1e-14, 1e-12, 1e-5, 30.0]:
        rising = [np.log1p(np.arange(count) * alpha).sum() for count in y]
        exact = rising + y * np.log(mean) - (y + 1 / alpha) * np.log1p(alpha * mean) - special.gammaln(y + 1)
        np.testing.assert_allclose(total(alpha) + family.constant(y, 1.0), exact, rtol=1e-11, atol=1e-11)


def test_the_default_maximizes_the_exact_likelihood(binary, logistic):
    def loglik(x):
        return integrated(bernoulli, binary, model_matrix(binary) @ x[:3], x[3])

    check_maximum(logistic, loglik, np.append(logistic.coef, logistic.params["sd"]["g"]))
    assert "quadrature" in logistic.summary()
    wide = logistic.model.loglik({**logistic.params, "sd": {"g": 6.0}})
    assert wide == pytest.approx(loglik(np.append(logistic.coef, 6.0)), abs=1e-4)


def test_negative_binomial_quadrature(counts):
    def loglik(x):
        fixed = model_matrix(counts) @ x[:3] + np.log(counts["exposure"].to_numpy())
        return integrated(lambda y, eta: stats.nbinom.logpmf(y, x[4], x[4] / (x[4] + np.exp(eta))), counts, fixed, x[3])

    fit = jm.glmer(COUNTS, counts, "negative_binomial")
    check_maximum(fit, loglik, np.array([*fit.coef, fit.params["sd"]["g"], fit.theta]))


def test_quadrature_over_two_effects(binary):
    cov, coef = np.array([[1.5, 0.5], [0.5, 0.8]]), np.array([-0.3, 0.6, 0.5])
    z = np.stack(np.meshgrid(GRID[::10], GRID[::10])).reshape(2, -1)
    effects = model_matrix(binary)[:, :2] @ np.linalg.cholesky(cov) @ z
    rows = bernoulli(binary["y"].to_numpy()[:, None], (model_matrix(binary) @ coef)[:, None] + effects)
    exact = special.logsumexp(rows.reshape(30, 6, -1).sum(1) + special.log_softmax(-(z**2).sum(0) / 2), axis=1).sum()
    model = jm.GLMM("y ~ x + arm + (x | g)", binary)
    params = {"coef": dict(zip(model.names, coef, strict=True)), "cov": {"g": cov}}
    assert model.loglik(params) == pytest.approx(exact, abs=2e-4)
    coarse = model.with_nagq(3).fit()
    assert coarse.converged
    assert coarse.model.loglik(coarse.params) == pytest.approx(coarse.loglik, abs=1e-6)
    intervals = coarse.confint("profile", ["sd[x|g]", "cor[Intercept,x|g]"])
    assert intervals["lower"].tolist() == [0, -1]
    assert intervals.loc["cor[Intercept,x|g]", "upper"] == 1


@pytest.mark.parametrize("paired", [False, True])
def test_laplace_for_nested_and_crossed_terms_of_unequal_size(counts, paired, monkeypatch):
    if paired:
        monkeypatch.setattr(planning, "_FEW_FLOPS", 0)
        monkeypatch.setattr(planning, "FLOPS_PER_PAIR", 0)
        monkeypatch.setattr(pairs, "_PAIRS_PER_SHARE", 64)
    rng = np.random.default_rng(3)
    groups = np.unique(rng.geometric(0.12, 180), return_inverse=True)[1]
    data = counts.assign(g=groups, site=groups % 4, rater=rng.integers(0, 5, 180), w=rng.uniform(0.5, 2, 180))
    model = jm.GLMM("y ~ x + arm + (x | g) + (1 | site) + (1 | rater)", data, "poisson", weights="w")
    x, y, w, root = model_matrix(data), data["y"].to_numpy(), data["w"].to_numpy(), np.array([[0.6, 0], [0.2, 0.3]])
    dummies = {name: np.eye(data[name].max() + 1)[data[name]] for name in ["g", "site", "rater"]}
    a = np.hstack([*(dummies["g"] * z[:, None] for z in (x[:, :2] @ root).T), 0.4 * dummies["site"], dummies["rater"]])
    u = np.zeros(a.shape[1])
    for _ in range(30):
        mean = np.exp(x @ [1.0, 0.5, 0.2] + a @ u)
        hessian = (a.T * w * mean) @ a + np.eye(len(u))
        u += np.linalg.solve(hessian, a.T @ (w * (y - mean)) - u)
    dense = w @ stats.poisson.logpmf(y, mean) - u @ u / 2 - np.linalg.slogdet(hessian)[1] / 2
    coef = dict(zip(model.names, [1.0, 0.5, 0.2], strict=True))
    params = {"coef": coef, "cov": {"g": root @ root.T}, "sd": {"site": 0.4, "rater": 1.0}}
    assert model.loglik(params) == pytest.approx(dense, abs=1e-6)
    assert (model.estimator.tiling.groups.cells is not None) == paired
    fit = model.fit()
    assert fit.converged
    assert fit.loglik > dense
    for step in (0.98, 1.02):
        assert model.loglik({**fit.params, "cov": {"g": step * np.array(fit.params["cov"]["g"])}}) < fit.loglik


def test_the_pure_deviance_has_the_right_hessian(logistic, float64):
    estimator = logistic.model.estimator
    data = estimator.preparation.arrange(Datasets(logistic.response[None]).tile(0, 1)).data
    structure = estimator.structure._replace(rule=gauss_hermite_rules((3,), 1))

    def function(x):
        return deviance([x[:1, None, None]], x[1:, None], None, jax.device_put(structure), data)[0][0]

    x = np.pad([1.2, -0.2, 0.5, 0.3], (0, estimator.tiling.width - 3))
    np.testing.assert_allclose(jax.jit(jax.hessian(function))(x), derivatives(jax.jit(function), x)[1], atol=2e-3)
