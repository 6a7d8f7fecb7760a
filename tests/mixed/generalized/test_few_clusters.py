"""Tests of a trial with eight unequal clusters, each of which has two rows."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxmix as jm
from jaxmix.mixed.generalized.working_model import WorkingModel
from jaxmix.studies import format1
from jaxmix.studies.result import StudyResult

FORMULA, WITHOUT_ARM = "cbind(y, n - y) ~ arm + x + (1 | g)", "cbind(y, n - y) ~ x + (1 | g)"
PARAMS = {"coef": {"Intercept": -0.5, "arm": 0.0, "x": 0.0}, "sd": {"g": 0.5}}
GROUP = np.repeat(np.arange(8), 2)
TRIAL = pd.DataFrame(
    {"g": GROUP, "arm": GROUP % 2, "x": np.arange(16) % 2, "n": np.array([5, 15, 7, 13, 10, 4, 18, 8])[GROUP]}
)


@pytest.fixture(scope="module")
def model():
    return jm.GLMM(FORMULA, TRIAL)


@pytest.fixture(scope="module")
def responses(model):
    return model.simulate(PARAMS, n=2000, seed=1)


@pytest.fixture(scope="module")
def batch(model, responses):
    return model.fit_many(responses)


@pytest.fixture(scope="module")
def fit(batch, responses):
    return jm.glmer(FORMULA, TRIAL.assign(y=responses[np.argmax(batch.parameters["sd[g]"] > 0.6)]))


@pytest.mark.slow
def test_the_default_holds_its_level_where_the_normal_does_not(batch):
    assert np.mean(batch.p[:, 1:] < 0.05, axis=0) == pytest.approx([0.05, 0.05], abs=0.015)
    assert np.mean(batch.tests(df="asymptotic").p[:, 1] < 0.05) > 0.09
    np.testing.assert_allclose(batch.tests(df="asymptotic").p, 2 * stats.norm.sf(abs(batch.coef / batch.se)))
    np.testing.assert_allclose(batch.se**2, np.diagonal(batch.vcov, axis1=1, axis2=2))


def test_a_batch_has_the_tests_of_its_single_fits_on_the_boundary_and_off_it(model, responses, batch):
    for index in (batch.singular.argmax(), batch.singular.argmin()):
        one, table = model.fit(responses[index]), model.fit(responses[index]).table()
        np.testing.assert_allclose(table[["se", "p"]].T, [batch.adjusted_se[index], batch.p[index]], rtol=1e-3)
        assert table["df"]["arm"] == pytest.approx(batch.df[index, 1], rel=1e-3)
        np.testing.assert_allclose(one.anova()["p"], batch.anova().query(f"dataset == {index}")["p"], rtol=1e-3)
        assert one.joint_test(["arm", "x"])["p"] == pytest.approx(batch.joint_test(["arm", "x"])["p"][index], rel=1e-3)


def test_every_question_has_the_same_test_and_the_plain_errors_stay(fit):
    row, at = fit.table().loc["arm"], {"arm": [0, 1]}
    assert row["se"] > 1.1 * fit.se["arm"] and 4 < row["df"] <= 6.05
    np.testing.assert_allclose(fit.table("asymptotic")["se"], fit.se)
    means = fit.emmeans("arm", at=at)
    answers = [fit.contrast("arm")["p"].item(), fit.anova()["p"]["arm"], means.contrast("pairs")["p"].item()]
    assert answers == pytest.approx([row["p"]] * 3)
    assert fit.confint().loc["arm", "upper"] == pytest.approx(row["upper"])
    predicted = fit.predict(pd.DataFrame({**at, "x": 0.5}), random=False, scale="link", interval="confidence")
    np.testing.assert_allclose(predicted[["lower", "upper"]], means[["lower", "upper"]], rtol=1e-5)
    assert 4 < fit.emmeans("arm", at=at, average=True).contrast("pairs")["df"].item() < 7


def test_coding_units_and_labels_change_no_test(fit):
    data = TRIAL.assign(y=fit.response, arm=100 - 7 * TRIAL["arm"], g=(3 * GROUP) % 8)[::-1]
    other = jm.glmer("cbind(n - y, y) ~ x + arm + (1 | g)", data)
    for options in ({}, {"cluster": "g"}):
        tables = [own.table(**options).loc[["arm", "x"], "p"] for own in (fit, other)]
        np.testing.assert_allclose(*tables, rtol=1e-3)


def test_the_sandwich_has_the_scores_of_each_clusters_own_integral(fit):
    nodes, weights = special.roots_hermitenorm(60)
    x = np.column_stack([np.ones(16), TRIAL[["arm", "x"]]])

    def logliks(theta):
        p = special.expit((x @ theta[:3])[:, None] + theta[3] * nodes)
        rows = stats.binom.logpmf(fit.response[:, None], TRIAL[["n"]], p)
        return np.log(np.exp(rows.reshape(8, 2, -1).sum(1)) @ weights)

    def slopes(function, theta):
        return np.array([function(theta + step) - function(theta - step) for step in 1e-4 * np.eye(4)]) / 2e-4

    theta = np.append(fit.coef, fit.params["sd"]["g"])
    influences = np.linalg.solve(slopes(lambda at: slopes(logliks, at).sum(1), theta), slopes(logliks, theta))
    plain, corrected = (fit.table(df, cluster="g") for df in ("asymptotic", None))
    np.testing.assert_allclose(plain["se"], np.linalg.norm(influences, axis=1)[:3], rtol=2e-3)
    assert (corrected["se"] > 1.05 * plain["se"]).all() and corrected["df"].between(2, 7).all()
    with pytest.raises(jm.ModelError, match="reach across"):
        fit.table(cluster="x")


def stated(**others):
    return {"design": TRIAL, "model": {"type": "glmm", "formula": FORMULA}, "params": PARAMS, "seed": 1, **others}


@pytest.mark.slow
def test_the_likelihood_ratio_holds_its_level_in_a_study_and_is_that_of_lrt():
    pair = {"candidates": {"small": WITHOUT_ARM, "large": FORMULA}, "lrt": {"smaller": "small", "larger": "large"}}
    result = jm.study(stated(**pair, replicates=1500))
    p = result.replicates().query("model == 'large'")["p[LRT against small]"].to_numpy()
    assert np.mean(p < 0.05) == pytest.approx(0.05, abs=0.015)
    for number in np.argsort(p)[[20, 700]]:
        fits = [jm.glmer(formula, result.dataset(0, number)) for formula in (WITHOUT_ARM, FORMULA)]
        assert [jm.lrt(*fits).p, fits[1].drop1()["p"]["arm"]] == pytest.approx([p[number]] * 2, rel=2e-3)
    assert "F" in jm.lrt(*fits).method
    plain = jm.study(stated(**pair, replicates=number + 1, df="asymptotic")).replicates().iloc[-1]
    assert plain["p[LRT against small]"] == pytest.approx(jm.lrt(*fits, method="chi2").p, rel=1e-3)


def test_a_folder_with_the_earlier_tests_goes_on_with_those(tmp_path, monkeypatch):
    monkeypatch.setattr(StudyResult, "figures", lambda self: [])
    pair = {"candidates": {"small": WITHOUT_ARM, "large": FORMULA}, "lrt": {"smaller": "small", "larger": "large"}}
    jm.study(stated(**pair, replicates=8, df="asymptotic"), out=tmp_path)
    with pytest.raises(jm.DataError, match="differs in df"):
        jm.study(stated(**pair, replicates=8), out=tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["test_methods"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    for replicates in (8, 12, 16):
        with pytest.raises(jm.DataError, match="differs in df"):
            jm.study(stated(**pair, replicates=replicates, df="satterthwaite"), out=tmp_path, extend=True)
        extended = jm.study(stated(**pair, replicates=replicates), out=tmp_path, extend=True)
        assert "earlier jaxmix" in str(extended.summary())
    plain = jm.study(stated(**pair, replicates=16, df="asymptotic"))
    pd.testing.assert_frame_equal(extended.replicates(), plain.replicates(), rtol=1e-4, atol=1e-4)


def test_replicates_by_laplace_gain_none_by_another_method(model):
    nested = jm.GLMM(f"{FORMULA} + (1 | site)", TRIAL.assign(site=GROUP // 2))
    format1.check_approximations({"lone": model, "stated": nested.with_nagq(1)})
    with pytest.raises(jm.DataError, match="'nested' were fitted by Laplace"):
        format1.check_approximations({"nested": nested})


def test_a_large_crossing_keeps_only_the_factor_with_fewer_levels():
    row = np.arange(4000)
    crossed = jm.GLMM("y ~ 1 + (1 | a) + (1 | b)", {"a": row // 2, "b": row % 401}, "poisson", nagq=1)
    assert [crossed.design.groupings[index].name for index in WorkingModel.of(crossed.design, False).kept] == ["b"]


def test_the_adjustment_vanishes_with_many_clusters():
    model = jm.GLMM(FORMULA, pd.concat([TRIAL.assign(g=GROUP + 8 * copy) for copy in range(100)], ignore_index=True))
    fit = model.fit(model.simulate(PARAMS, seed=1)[0])
    np.testing.assert_allclose(fit.table()["se"], fit.se, rtol=3e-3)
    assert fit.table()["df"].min() > 500


@pytest.mark.slow
def test_the_compiled_pipeline_has_the_same_tests(model, responses, batch):
    with jax.enable_x64(True):
        compiled = model.fit_many(jax.numpy.asarray(responses[:64]))
    np.testing.assert_allclose(compiled.p, batch.p[:64], atol=1e-4)
