"""The likelihood against textbook formulas that share no code with it."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxmix as jm
from jaxmix.mixed.elimination import pairs
from jaxmix.mixed.generalized.likelihood import deviance
from jaxmix.mixed.solvers import planning
from jaxmix.results.datasets import Datasets

COUNTS = "y ~ x + arm + offset(log(exposure)) + (1 | g)"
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


@pytest.mark.thinned(2)
@pytest.mark.slow
@pytest.mark.parametrize("paired", [False, True])
def test_laplace_for_nested_and_crossed_terms_of_unequal_size(counts, paired, monkeypatch):
    if paired:
        monkeypatch.setattr(planning, "_FEW_FLOPS", 0)
        monkeypatch.setattr(planning, "FLOPS_PER_PAIR", 0)
        monkeypatch.setattr(pairs, "_PAIRS_PER_SHARE", 64)
    rng = np.random.default_rng(3)
    groups = np.unique(rng.geometric(0.12, 180), return_inverse=True)[1]
    data = counts.assign(g=groups, site=groups % 4, rater=rng.integers(0, 5, 180), w=rng.uniform(0.5, 2, 180))
    model = jm.GLMM("y ~ x + arm + (x | g) + (1 | site) + (1 | rater)", data, "poisson", weights="w", nagq=1)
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
    structure = estimator.structure._replace(rule=logistic.model.ladder_for(3)[0].rule)

    def function(x):
        return deviance([x[:1, None, None]], x[1:, None], None, jax.device_put(structure), data)[0][0]

    x = np.pad([1.2, -0.2, 0.5, 0.3], (0, estimator.tiling.width - 3))
    np.testing.assert_allclose(jax.jit(jax.hessian(function))(x), derivatives(jax.jit(function), x)[1], atol=2e-3)
