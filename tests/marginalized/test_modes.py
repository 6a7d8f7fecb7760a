"""Fitted values, residuals and conditional modes, against dense formulas."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize, special

import jaxmix as jm
from jaxmix.marginalized.results.modes import conditional_modes

SD = {"Intercept": 0.9}
COV = np.array([[2.0, 0.6], [0.6, 1.0]])
TIMES = np.array([1, 2, 4])


def autoregression(rho):
    return rho ** np.abs(TIMES[:, None] - TIMES)


def cholesky():
    root = np.linalg.inv(np.eye(4) - 0.7 * np.eye(4, k=-1) + 0.4 * np.eye(4, k=-2))[TIMES - 1]
    return np.exp(0.5) * root @ root.T


CASES = {
    "ar1": ("binary", jm.AR1(), {"log_sd": SD, "rho": -0.6}, np.exp(1.8) * autoregression(-0.6)),
    "ar1 at its end": ("binary", jm.AR1(), {"log_sd": SD, "rho": 1.0}, np.exp(1.8) * np.ones((3, 3))),
    "transition": (
        "binary",
        jm.Transition(log_sd="~ 1"),
        {"log_sd": SD, "transition": {"Intercept": 1.5}},
        np.exp(1.8) * np.ones((3, 3)),
    ),
    "cholesky": (
        "ordinal",
        jm.Cholesky(2),
        {"garp": {"lag1": 0.7, "lag2": -0.4}, "log_innovation_variance": {"Intercept": 0.5}},
        cholesky(),
    ),
    "nominal": ("nominal", jm.AR1(), {"cov": COV, "rho": 0.5}, np.kron(autoregression(0.5), COV)),
}


def log_probability(family, logits, y):
    if family == "binary":
        return special.log_expit((2 * y - 1) * logits[:, 0]).sum()
    if family == "nominal":
        return special.log_softmax(np.pad(logits, [(0, 0), (0, 1)]), axis=1)[np.arange(len(y)), y].sum()
    return np.log(np.diff(special.expit(logits), prepend=0, append=1)[np.arange(len(y)), y]).sum()


def dense_mode(family, delta, y, cov):
    """Maximize over standard normals, and difference twice for the curvature."""
    values, axes = np.linalg.eigh(cov)
    root, unit = axes * np.sqrt(np.maximum(values, 0)), 1e-3 * np.eye(len(cov))

    def loss(z):
        return z @ z / 2 - log_probability(family, delta + (root @ z).reshape(len(y), -1), y)

    z = optimize.minimize(loss, np.zeros(len(cov)), jac="3-point", tol=1e-10).x
    hessian = [
        [(loss(z + a + b) - loss(z + a - b) - loss(z - a + b) + loss(z - a - b)) / 4e-6 for a in unit] for b in unit
    ]
    return root @ z, np.sqrt(np.diagonal(root @ np.linalg.solve(hessian, root.T)))


@pytest.mark.parametrize("name", CASES)
def test_the_smoother_finds_the_dense_posterior_mode(name, design):
    family, dependence, stated, cov = CASES[name]
    size = 2 if family == "binary" else 3
    model = jm.MREM("y ~ 1", design.head(12).drop(index=6), "id", "t", family, dependence, range(size))
    marginal = {
        "binary": {"coef": {}},
        "ordinal": {"coef": {}, "cutpoints": [0, 1]},
        "nominal": {"coef": {"0": {}, "1": {}}},
    }
    panel, rng = model.panel, np.random.default_rng(3)
    # Any Δ will do, which spares compiling the true one.
    delta, y = np.sort(rng.normal(size=(len(panel), size - 1))), np.array([0, 1, 1, 0, 1, 0, size - 1, 1, 1, 1, 0])
    integrator = SimpleNamespace(
        parameters=model.parameters,
        structure=model.parameters.structure,
        panel=panel,
        predictors=model.integrator.predictors,
        delta_and_sd=lambda _: (delta[None], None),
    )
    theta = model.parameters.read({**marginal[family], "dependence": stated})
    modes, sd = conditional_modes(integrator, theta, panel.by_step(y))
    steps = panel.step_of_row[4:7]
    lagged = 1.5 * np.array([[0], [1], [0]]) if name == "transition" else 0.0
    expected = dense_mode(family, delta[steps] + lagged, y[4:7], cov)
    np.testing.assert_allclose([modes[steps].ravel(), sd[steps].ravel()], expected, atol=2e-5)


def test_a_fit_labels_its_modes_and_residuals(binary_fit, binary, ordinal_fit, ordinal):
    rows, variance = binary["id"] == 7, binary_fit.model.sd(binary_fit.params)[0] ** 2
    mode, sd = dense_mode(
        "binary", binary_fit.delta[rows, None], binary["y"][rows].to_numpy(), np.full((4, 4), variance)
    )
    assert binary_fit.ranef["id"].loc[7, "Intercept"] == pytest.approx(mode[0], abs=1e-5)
    assert binary_fit.ranef_sd["id"].loc[7, "Intercept"] == pytest.approx(sd[0], abs=1e-4)
    p = special.expit(binary_fit.coef["Intercept"] + binary[["g", "x"]] @ binary_fit.coef[1:])
    np.testing.assert_allclose([binary_fit.fitted, binary_fit.residuals], [p, (binary["y"] - p) / np.sqrt(p * (1 - p))])
    assert (ordinal_fit.residuals["mid"] > 0).equals(ordinal["y"] == "mid")
    assert 'glmer(family="ordinal")' in ordinal_fit.summary()
