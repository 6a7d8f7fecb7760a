"""Pedigrees by their sparse inverse, against the relationships as a dense matrix."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.mixed.solvers.planning import plan_sparse

ANIMALS, EACH_GENERATION = 600, 120


@pytest.fixture(scope="module")
def herd():
    """An inbred pedigree. Its founders and its youngest animals have no records, and the others one or two."""
    rng, ids = np.random.default_rng(2), np.arange(ANIMALS)
    previous = (ids // EACH_GENERATION - 1) * EACH_GENERATION
    sire, dam = np.where(previous < 0, np.nan, previous + rng.integers([[0], [60]], [[8], [120]], (2, ANIMALS)))
    pedigree = jm.pedigree({"id": ids, "sire": sire, "dam": dam})
    matrix = pedigree.matrix(ids)
    merit = np.linalg.cholesky(matrix) @ rng.normal(size=ANIMALS)
    animal = np.concatenate([ids[EACH_GENERATION:-20], rng.integers(EACH_GENERATION, ANIMALS - 20, 200)])
    x, pen = rng.normal(size=len(animal)), rng.integers(15, size=len(animal))
    mean = 0.5 * x + 0.8 * merit[animal] + (rng.normal(size=(2, 15))[:, pen] * [x**0, x]).sum(0) / 2
    responses = {"y": mean + rng.normal(size=len(x)), "n": rng.poisson(np.exp(mean / 2))}
    return pd.DataFrame({**responses, "x": x, "animal": animal, "pen": pen}), pedigree, matrix


def test_a_linear_animal_model_is_that_of_its_dense_matrix(herd):
    (data, pedigree, matrix), formula = herd, "y ~ x + (1 | animal) + (1 | pen)"
    fit, dense = (jm.lmer(formula, data, known={"animal": own}) for own in (pedigree, matrix))
    assert plan_sparse(fit.model.nesting) and not plan_sparse(dense.model.nesting)
    assert fit.converged and fit.loglik == pytest.approx(dense.loglik, abs=1e-6)
    new = pd.DataFrame({"x": 0.3, "animal": [0, 300, ANIMALS - 1], "pen": 1})
    questions = [
        lambda own: own.table().drop(columns="p"),
        lambda own: own.table("kenward_roger").drop(columns="p"),
        lambda own: own.variance_components(),
        lambda own: own.ranef["animal"].sort_index(),
        lambda own: own.ranef_sd["animal"].sort_index(),
        lambda own: own.predict(new, interval="confidence"),
        lambda own: pd.DataFrame([own.caic().df, own.caic().hat_trace]),
    ]
    for ask in questions:
        pd.testing.assert_frame_equal(ask(fit), ask(dense), rtol=2e-3, atol=2e-4)
    batch = fit.model.fit_many([data.y, data.y.where(data.x < 1)])
    fewer = jm.lmer(formula, data[data.x < 1], known={"animal": pedigree})
    np.testing.assert_allclose(batch.loglik, [fit.loglik, fewer.loglik], atol=1e-5)


@pytest.mark.slow
def test_a_generalized_animal_model_with_slopes_maximizes_the_dense_laplace_formula(herd):
    data, pedigree, matrix = herd
    fit = jm.glmer("n ~ x + (1 | animal) + (x | pen)", data, "poisson", nagq=1, known={"animal": pedigree})
    assert plan_sparse(fit.model.nesting) and fit.converged and not fit.singular
    x, n, root = np.column_stack([np.ones(len(data)), data.x]), data.n.to_numpy(), np.linalg.cholesky(matrix)

    def laplace(parameters):
        """The log-likelihood, and the animals' modes and conditional variances."""
        coef, sd, pen = parameters[:2], parameters[2], np.array([[parameters[3], 0], parameters[4:]])
        a = np.hstack([sd * root[data.animal], *(column[:, None] * np.eye(15)[data.pen] for column in (x @ pen).T)])
        u, step = np.zeros(a.shape[1]), 1.0
        while np.max(np.abs(step)) > 1e-9:
            mean = np.exp(x @ coef + a @ u)
            curvature = a.T * mean @ a + np.eye(len(u))
            u += (step := np.linalg.solve(curvature, a.T @ (n - mean) - u))
        loglik = stats.poisson.logpmf(n, mean).sum() - (u @ u + np.linalg.slogdet(curvature)[1]) / 2
        covariance = np.linalg.inv(curvature)[:ANIMALS, :ANIMALS]
        return loglik, sd * root @ u[:ANIMALS], sd**2 * (root @ covariance * root).sum(1)

    pen = np.linalg.cholesky(fit.varcorr["pen"])[np.tril_indices(2)]
    best = np.array([*fit.coef, fit.varcorr["animal"].iloc[0, 0] ** 0.5, *pen])
    loglik, modes, variances = laplace(best)
    assert fit.loglik == pytest.approx(loglik, abs=1e-6)
    np.testing.assert_allclose(fit.ranef["animal"]["Intercept"].sort_index(), modes, atol=1e-4)
    np.testing.assert_allclose(fit.ranef_sd["animal"]["Intercept"].sort_index() ** 2, variances, rtol=1e-3)
    np.testing.assert_allclose([(laplace(best + step)[0] - loglik) / 1e-6 for step in 1e-6 * np.eye(6)], 0, atol=0.01)
