"""Each interface of the mixed models takes a second implementation, defined here, and is checked by dense formulas."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, sparse

import jaxmix as jm
from jaxmix.mixed.covariance.residual import Independent, Residual
from jaxmix.mixed.covariance.structures import Covariance, Diagonal, Spectrum
from jaxmix.mixed.design import matrices
from jaxmix.mixed.elimination.factorization import Dense, Factored, Factorization
from jaxmix.mixed.solvers import planning
from jaxmix.numerics.lanes import diagonal, matmul, transpose
from jaxmix.numerics.packing import tree_of_arrays

GROUPS, VISITS = 20, 8


@pytest.fixture(scope="module")
def data():
    rng, g = np.random.default_rng(3), np.repeat(np.arange(GROUPS), VISITS)
    f, h, x = rng.choice(3, len(g), p=[0.5, 0.3, 0.2]), rng.integers(6, size=len(g)), rng.normal(size=len(g))
    effects = rng.normal(size=(GROUPS, 1)) + rng.normal(size=(GROUPS, 3))
    y = 1 + x + effects[g, f] + rng.normal(size=6)[h] + rng.normal(size=len(g))
    return pd.DataFrame({"y": y, "x": x, "g": g, "h": h, "f": np.array(list("abc"))[f]})


def same(codes):
    return np.equal.outer(*2 * [codes.to_numpy(str)]).astype(float)


def dense_reml(data, parts, variances):
    """The restricted log-likelihood of y ~ x with the covariance Σ variance × part, the coefficients and their vcov."""
    x, y, v = np.column_stack([np.ones(len(data)), data.x]), data.y.to_numpy(), np.tensordot(variances, parts, 1)
    weighted = np.linalg.solve(v, x)
    vcov = np.linalg.inv(x.T @ weighted)
    residuals = y - x @ (coef := vcov @ weighted.T @ y)
    logdet = np.linalg.slogdet(2 * np.pi * v)[1] + np.linalg.slogdet(x.T @ weighted / (2 * np.pi))[1]
    return -(logdet + residuals @ np.linalg.solve(v, residuals)) / 2, coef, vcov


def assert_is_dense_optimum(fit, data, parts):
    best = optimize.minimize(lambda logs: -dense_reml(data, parts, np.exp(logs))[0], np.zeros(len(parts)))
    loglik, coef, vcov = dense_reml(data, parts, np.exp(best.x))
    assert fit.converged
    assert fit.loglik == pytest.approx(loglik, abs=1e-6)
    np.testing.assert_allclose(fit.coef, coef, rtol=1e-4)
    np.testing.assert_allclose(fit.vcov, vcov, rtol=1e-3)
    return np.exp(best.x)


@dataclass(frozen=True)
class CompoundSymmetry(Covariance):
    """One variance along the mean of the effects, and another along all their contrasts."""

    directions, is_scale, entries = np.arange(2), np.ones(2, bool), ((0, 0), (0, 1))

    def root(self, theta):
        return theta[np.minimum(np.arange(self.size), 1)] * np.eye(self.size)[:, :, None]

    def spectrum(self, covariance):
        axes = linalg.helmert(self.size, full=True).T[:, :, None]
        pooling = linalg.block_diag(1, np.ones(2 * [self.size - 1]) / (self.size - 1))[:, :, None]
        variances = diagonal(matmul(transpose(axes), matmul(covariance, axes)))
        return Spectrum((pooling * variances).sum(1), axes + 0 * covariance)


@pytest.fixture(scope="module")
def symmetric(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrices, "term_structures", lambda *_: (CompoundSymmetry(3),))
        return jm.lmer("y ~ x + (0 + f | g)", data)


def test_a_new_covariance_structure_is_fitted_named_and_read_back(data, symmetric):
    parts = np.array([same(data.g), same(data.g) * same(data.f), np.eye(len(data))])
    common, own, _ = assert_is_dense_optimum(symmetric, data, parts)
    np.testing.assert_allclose(symmetric.varcorr["g"], common + own * np.eye(3), rtol=1e-3)
    assert symmetric.npar == 5
    assert list(symmetric.model.true_values(symmetric.params))[2:] == ["sd[f[a]|g]", "cor[f[a],f[b]|g]", "sigma"]
    assert symmetric.model.loglik(symmetric.params) == pytest.approx(symmetric.loglik)
    with pytest.raises(jm.ModelError, match="lacks the structure"):
        symmetric.model.loglik({**symmetric.params, "cov": {"g": np.diag([1.0, 2.0, 3.0])}})
    batch = symmetric.model.fit_many([data.y, data.y], observed=np.ones((2, len(data)), bool))
    np.testing.assert_allclose(batch.loglik, symmetric.loglik)


def test_a_new_covariance_structure_has_the_inference_of_its_nested_form(data, symmetric):
    nested = jm.lmer("y ~ x + (1 | g/f)", data)
    for df in ["satterthwaite", "kenward_roger"]:
        pd.testing.assert_frame_equal(symmetric.table(df), nested.table(df), rtol=2e-3)
    errors = (fit.variance_components()["se"] for fit in (symmetric, nested))
    assert next(errors)["cov[f[a],f[b]|g]"] == pytest.approx(next(errors)["var[g]"], rel=1e-3)
    smaller = jm.lmer("y ~ x + (1 | g)", data)
    assert jm.lrt(smaller, symmetric).statistic == pytest.approx(jm.lrt(smaller, nested).statistic)
    assert jm.lrt(smaller, symmetric).df == 1
    with pytest.raises(jm.ModelError, match="not nested"):
        jm.lrt(jm.lmer("y ~ (0 + f || g)", data), symmetric)


@tree_of_arrays
class Known(Residual):
    """Any R, by its Cholesky factor and the inverse of that."""

    root: np.ndarray
    inverse: np.ndarray

    logdet = property(lambda self: 2 * np.log(np.diagonal(self.root)).sum())
    mean_variance = property(lambda self: (self.root**2).sum(1).mean())

    def whiten(self, columns):
        return self.inverse @ columns

    def unwhiten(self, columns):
        return self.root @ columns


def test_a_new_residual_covariance_is_fitted_and_simulated(data, monkeypatch):
    serial = np.kron(np.eye(GROUPS), linalg.toeplitz(0.4 ** np.arange(VISITS)))
    root = np.linalg.cholesky(serial)
    monkeypatch.setattr(Independent, "of", lambda weights: Known(root, np.linalg.inv(root)))
    fit = jm.lmer("y ~ x + (1 | g)", data)
    between, within = assert_is_dense_optimum(fit, data, np.array([same(data.g), serial]))
    v, residuals = between * same(data.g) + within * serial, data.y - fit.fixed_part
    np.testing.assert_allclose(
        fit.fitted - fit.fixed_part, between * same(data.g) @ np.linalg.solve(v, residuals), 1e-3
    )
    assert fit.anova()["p"].iloc[0] == pytest.approx(fit.table()["p"]["x"], rel=1e-6, abs=0)
    draws = (fit.model.simulate(fit.params, 1000) - fit.fixed_part).reshape(-1, VISITS)
    np.testing.assert_allclose(np.cov(draws.T), v[:VISITS, :VISITS], atol=0.04 * v[0, 0])
    with pytest.raises(jm.ModelError, match="needs independent residuals"):
        fit.model.fit_many([data.y], observed=[data.h > 0])


@dataclass(frozen=True)
class ByLU(Factorization):
    def cost(self, size):
        return size**3, size**2

    def eliminate(self, matrix, size):
        a, b, d = (part[..., 0] for part in (matrix[:size, :size], matrix[:size, size:], matrix[size:, size:]))
        return (d - b.T @ jnp.linalg.solve(a, b))[..., None], jnp.linalg.slogdet(a)[1][None]

    def solve(self, matrix, right):
        return jnp.linalg.solve(matrix[..., 0], right)

    def on_host(self, matrix):
        solve = sparse.linalg.splu(matrix.tocsc()).solve
        return Factored(solve, lambda count: lambda rows: (rows * solve(rows.toarray().T).T).sum(1))


def test_a_new_factorization_serves_the_criterion_and_later_inference(data, monkeypatch):
    monkeypatch.setattr(planning, "Dense", ByLU)
    for method in ["eliminate", "solve", "on_host"]:
        monkeypatch.delattr(Dense, method)
    fit = jm.lmer("y ~ x + (1 | g) + (1 | h)", data)
    parts = np.array([same(data.g), same(data.h), np.eye(len(data))])
    variances = assert_is_dense_optimum(fit, data, parts)
    covariances = variances[1] * np.eye(6)[data.h]
    weights = np.linalg.solve(np.tensordot(variances, parts, 1), covariances)
    np.testing.assert_allclose(fit.ranef["h"]["Intercept"], (data.y - fit.fixed_part) @ weights, rtol=1e-3)
    np.testing.assert_allclose(fit.ranef_sd["h"]["Intercept"] ** 2, variances[1] - (covariances * weights).sum(0), 1e-3)
    assert fit.table("kenward_roger")["df"]["x"] == pytest.approx(fit.table()["df"]["x"], rel=0.02)


@pytest.mark.slow
def test_generalized_models_take_a_new_structure_and_a_new_factorization(data, monkeypatch):
    counts = data.assign(y=np.random.default_rng(0).poisson(np.exp(data.y / 2)))
    nested = jm.glmer("y ~ x + (1 | g/f) + (1 | h)", counts, "poisson", nagq=1)
    monkeypatch.setattr(
        matrices, "term_structures", lambda term, *_: ({"g": CompoundSymmetry(3), "h": Diagonal(1)}[term.group[0]],)
    )
    monkeypatch.setattr(planning, "Dense", ByLU)
    for method in ["eliminate", "solve", "on_host"]:
        monkeypatch.delattr(Dense, method)
    fit = jm.glmer("y ~ x + (0 + f | g) + (1 | h)", counts, "poisson", nagq=1)
    assert fit.converged and not fit.singular
    assert fit.loglik == pytest.approx(nested.loglik, abs=1e-5)
    np.testing.assert_allclose([fit.coef, fit.se], [nested.coef, nested.se], rtol=1e-3)
