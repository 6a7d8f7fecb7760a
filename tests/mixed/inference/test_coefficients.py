"""Satterthwaite, Kenward-Roger and cluster-robust tests of the coefficients."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import jaxmix as jm
from jaxmix.inference import sandwich
from jaxmix.mixed.likelihood import deviance


def test_hessian_by_differences_is_that_of_autodiff(fit, float64):
    chart, errors, search = fit.curvature.chart, fit.curvature.errors[..., 0], fit.model.estimator.search
    statistics, structure = fit.model.prepare(fit.response).statistics.unpack(), search.criterion.structure

    def profiled(x):
        return deviance([search.information.factor(chart.basis, x[:, None])], structure, statistics)[0][0]

    hessian = jax.jit(jax.hessian(profiled))(jnp.asarray(chart.theta[:, 0]))
    np.testing.assert_allclose(errors.T @ np.asarray(hessian) @ errors, 2 * np.eye(3), atol=1e-6)


def test_satterthwaite_and_variance_errors_follow_the_observed_information(weighted, dense):
    m = dense(weighted)
    changed = m.parts @ (m.p @ m.y)
    information = changed @ m.p @ changed.T - np.einsum("iab,jba->ij", m.p @ m.parts, m.p @ m.parts) / 2
    half = m.inverse @ m.x @ m.vcov
    slopes, errors = np.einsum("ak,iab,bk->ki", half, m.parts, half), np.linalg.inv(information)
    df = 2 * np.diagonal(m.vcov) ** 2 / np.einsum("ki,ij,kj->k", slopes, errors, slopes)
    np.testing.assert_allclose(weighted.table()["df"], df, rtol=1e-4)
    components = weighted.variance_components()
    assert list(components.index) == ["var[Intercept|g]", "var[x|g]", "cov[Intercept,x|g]", "Residual"]
    np.testing.assert_allclose(components, np.column_stack([m.theta, np.sqrt(np.diagonal(errors))]), rtol=1e-4)


def test_kenward_roger_follows_the_dense_formula(weighted, dense):
    m = dense(weighted)
    errors = np.linalg.inv(np.einsum("iab,jba->ij", m.p @ m.parts, m.p @ m.parts) / 2)
    moved = m.parts @ m.inverse @ m.x @ m.vcov
    vcov = m.vcov + 2 * np.einsum("ij,iak,jal->kl", errors, moved, m.p @ moved)
    slopes = np.einsum("ak,iak->ki", m.inverse @ m.x @ m.vcov, moved)
    table = weighted.table(df="kenward_roger")
    np.testing.assert_allclose(table["se"], np.sqrt(np.diagonal(vcov)), rtol=1e-5)
    np.testing.assert_allclose(table["df"], 2 * np.diagonal(m.vcov) ** 2 / (slopes @ errors * slopes).sum(1), rtol=1e-4)


def test_cluster_robust_follows_the_dense_formula(fit, trial, dense):
    m, size = dense(fit), len(fit.coef)
    maker, weights = np.eye(len(trial)) - m.x @ m.vcov @ m.x.T @ m.inverse, []
    for site in range(7):
        rows = np.flatnonzero(trial.site == site)
        root = linalg.cholesky(m.v[np.ix_(rows, rows)])
        adjust = root.T @ np.linalg.inv(linalg.sqrtm(root @ maker[rows] @ m.v @ maker[rows].T @ root.T)) @ root
        weights.append(maker[rows].T @ adjust @ (m.inverse @ m.x)[rows] @ m.vcov)
    weights, table = np.array(weights), fit.table(cluster=trial.site)
    np.testing.assert_allclose(table["se"], np.sqrt(((m.y @ weights) ** 2).sum(0)), rtol=1e-6)
    products = [weights[:, :, k] @ m.v @ weights[:, :, k].T for k in range(size)]
    np.testing.assert_allclose(table["df"], [np.trace(p) ** 2 / (p**2).sum() for p in products], rtol=1e-6)


def test_robust_f_tests_are_the_same_in_slices(fit, monkeypatch):
    whole = fit.anova(cluster="g")
    monkeypatch.setattr(sandwich, "_VALUES_AT_ONCE", 60)
    np.testing.assert_allclose(fit.anova(cluster="g"), whole)


def test_a_batch_is_not_misled_by_responses_that_were_shuffled_later(dyestuff, monkeypatch):
    responses = dyestuff.simulate(5)
    expected, small = dyestuff.model.fit_many(responses).p, dyestuff.model.fit_many(responses)
    monkeypatch.setattr("jaxmix.mixed.linear.batch._MOST_BYTES_KEPT", 0)
    large = dyestuff.model.fit_many(responses)
    np.random.default_rng(0).shuffle(responses, axis=1)
    np.testing.assert_array_equal(small.p, expected)
    with pytest.raises(jm.DataError, match="changed after it was fitted"):
        large.tests()


@pytest.mark.parametrize("options", [{}, {"df": "kenward_roger"}, {"cluster": "Batch"}])
def test_a_balanced_mean_gets_the_t_test_of_the_group_means(dyestuff, options):
    exact = stats.ttest_1samp(jm.dataset("dyestuff").groupby("Batch", observed=True)["Yield"].mean(), 1500)
    row = dyestuff.contrast("Intercept", 1500, **options).iloc[0]
    assert (row["statistic"], row["df"], row["p"]) == pytest.approx((exact.statistic, 5, exact.pvalue), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"df": "kenward_roger"}, {"cluster": "g"}])
def test_row_order_and_units_change_no_test(fit, trial, options):
    changed = trial.sample(frac=1, random_state=0).assign(y=lambda d: 1e6 * d.y, x=lambda d: 1e-4 * d.x)
    other = jm.lmer(fit.formula, changed)
    pd.testing.assert_frame_equal(other.anova(**options), fit.anova(**options), rtol=1e-4)


@pytest.mark.slow
def test_a_batch_has_the_df_of_its_single_fits_and_flags_a_failure(fit, trial):
    responses = fit.simulate(6)
    responses[2] = np.nan
    batch = pickle.loads(pickle.dumps(fit.model.fit_many(responses)))
    assert np.isnan(batch.df[2]).all() and np.isnan(batch.p[2]).all()
    for index in (0, 1, 5):
        np.testing.assert_allclose(batch.p[index], fit.model.fit(responses[index]).table()["p"], rtol=1e-3)


def test_a_batch_with_its_own_rows_and_covariates_has_the_df_and_caic_of_its_single_fits(weighted, trial):
    rng = np.random.default_rng(0)
    x, observed = rng.normal(size=(3, len(trial))), rng.random((3, len(trial))) > 0.1
    responses = weighted.model.simulate(weighted.params, 3, covariates={"x": x})
    responses[0] = np.nan
    batch = weighted.model.fit_many(responses, covariates={"x": x}, observed=observed)
    single = jm.lmer(weighted.formula, trial.assign(y=responses[2], x=x[2])[observed[2]], weights="w")
    np.testing.assert_allclose(batch.df[2], single.table()["df"], rtol=1e-3)
    assert batch.criterion("cAIC")[2] == pytest.approx(single.caic(), abs=1e-3)
    assert np.isnan(batch.criterion("cAIC")[0])


def test_contrasts_can_be_written_in_several_ways(fit):
    row = pd.Series({"arm[T.b]": 1.0, "arm[T.c]": -1.0}).reindex(fit.coef.index, fill_value=0.0)
    table = fit.contrast({"arm[T.b]": 1, "arm[T.c]": -1})
    assert list(table.index) == ["arm[T.b] - arm[T.c]"]
    assert (table["estimate"].item(), table["se"].item() ** 2) == pytest.approx((row @ fit.coef, row @ fit.vcov @ row))
    for weights in (row, row.to_numpy(), [row.tolist()], {"b - c": dict(row)}, row.to_frame().T):
        np.testing.assert_allclose(fit.contrast(weights), table)


def test_a_joint_test_ignores_redundant_contrasts(fit):
    test = fit.joint_test(["x", {"x": 2}], [0.5, 1.0])
    single = fit.contrast("x", 0.5).iloc[0]
    assert test.tolist() == pytest.approx([1, single["df"], single["statistic"] ** 2, single["p"]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.table(df="kenward-roger"), "Did you mean 'kenward_roger'"),
        (lambda fit: fit.model.by_ml.fit().table(df="kenward_roger"), "reml=True"),
        (lambda fit: fit.table(cluster="dose"), "'g' reach across"),
        (lambda fit: fit.table(cluster="site"), "pass its values"),
        (lambda fit: fit.table(cluster=np.zeros(fit.nobs)), "one cluster"),
        (lambda fit: fit.table("kenward_roger", cluster="g"), "their own degrees"),
        (lambda fit: fit.contrast({"xx": 1}), "Did you mean 'x'"),
        (lambda fit: fit.contrast([1, 2]), "each of the 7"),
        (lambda fit: fit.contrast({"x": 0}), "not zero"),
        (lambda fit: fit.contrast({"x": np.nan}), "finite"),
        (lambda fit: fit.joint_test(["x", "x"], [0, 1]), "contradicts"),
    ],
)
def test_bad_requests_are_explained(fit, call, message):
    with pytest.raises(jm.JaxmixError, match=message):
        call(fit)


def test_robust_errors_of_a_singular_fit_are_those_of_least_squares():
    data = jm.dataset("dyestuff2")
    row = jm.lmer("Yield ~ 1 + (1 | Batch)", data).table(cluster="Batch").iloc[0]
    assert (row["se"], row["df"]) == pytest.approx((data.groupby("Batch", observed=True)["Yield"].mean().sem(), 5))


def test_a_model_without_coefficients_has_empty_tables():
    fit = jm.lmer("Yield ~ 0 + (1 | Batch)", jm.dataset("dyestuff2"))
    assert fit.table().empty and fit.table(df="kenward_roger").empty and fit.anova().empty
    assert list(fit.confint().index) == list(fit.confint("wald").index) == ["sd[Batch]", "sigma"]
    assert (fit.predict(interval="confidence")["se"] > 0).all() and np.isfinite(fit.caic())
