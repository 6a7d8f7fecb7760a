"""The contrasts and F tests of a batch are those of its single fits, and a study's power is that of theory."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.inference.adjustments import adjusted

pytestmark = pytest.mark.filterwarnings("ignore:Dropped:jaxmix.DataWarning")

FORMULA = "y ~ arm * visit + (1 | subject)"
LAST = {"arm[T.drug]": 1, "arm[T.drug]:visit[T.v4]": 1}
PARAMS = {"coef": {"Intercept": 1.0, "arm[T.drug]:visit[T.v4]": 1.2}, "sd": {"subject": 1.0}, "sigma": 1.0}


@pytest.fixture(scope="module")
def design():
    frame = jm.layouts.crossed({"subject": 16, "visit": ["v1", "v2", "v3", "v4"]})
    return frame.assign(arm=pd.Categorical.from_codes(frame["subject"].cat.codes % 2, ["placebo", "drug"]))


def check_equal(batch, index, fit, contrast, rtol=2e-4):
    tests = batch.anova().query("dataset == @index").set_index("term")
    np.testing.assert_allclose(tests[["num_df", "den_df", "f", "p"]], fit.anova(), rtol=rtol, atol=1e-8)
    columns = ["estimate", "se", "lower", "upper", "p"]
    np.testing.assert_allclose(
        batch.contrast(contrast)[columns].iloc[index], fit.contrast(contrast)[columns].iloc[0], rtol, 1e-6
    )
    kept = np.isin(batch.names, fit.coef.index)
    np.testing.assert_allclose(batch.vcov[index][kept][:, kept], fit.vcov, rtol=rtol, atol=1e-7)


def check_shares(shares, fit):
    r2 = fit.r2()
    np.testing.assert_allclose(shares, [r2["marginal"], r2["icc_unadjusted"], 1 - r2["conditional"]], atol=1e-4)


@pytest.mark.slow
def test_a_linear_batch_has_the_tests_of_its_single_fits(design):
    model = jm.LMM(FORMULA, design)
    Y = model.simulate(PARAMS, 8, seed=1)
    Y[1, ::7], Y[2, (design.arm == "drug") & (design.visit == "v2")], Y[3] = np.nan, np.nan, 5.0
    Y[4, (design.arm == "placebo") & (design.visit == "v1")] = np.nan
    batch = model.fit_many(Y)
    fits = {index: jm.lmer(FORMULA, design.assign(y=Y[index])) for index in [0, 1, 2, 4]}
    for index in range(3):
        check_equal(batch, index, fits[index], LAST)
    tests, contrasts = (
        batch.anova().set_index(["dataset", "term"]),
        batch.contrast({"last": LAST, "first": "arm[T.drug]"}),
    )
    assert tests.loc[3].isna().all(axis=None) and tests.loc[(2, "arm:visit"), "num_df"] == 2
    # Without the reference cell no coefficient keeps its meaning, but the last visit's difference exists.
    np.testing.assert_allclose(tests.loc[4].iloc[:, :4], fits[4].anova(), rtol=2e-4)
    last, first = contrasts.query("dataset == 4")["estimate"]
    assert np.isnan(first) and last == pytest.approx(
        -fits[4].emmeans("arm", by="visit").pairs["estimate"].iloc[-1], 1e-4
    )
    own = tests.xs("arm", level="term").dropna()
    np.testing.assert_allclose(own["p_adjusted"], stats.false_discovery_control(own["p"]))
    joint = batch.joint_test(["visit[T.v2]", "visit[T.v3]"]).iloc[1]
    np.testing.assert_allclose(joint[["den_df", "f"]], fits[1].joint_test(["visit[T.v2]", "visit[T.v3]"])[1:3], 2e-4)
    np.testing.assert_allclose(batch.to_frame()["p[arm[T.drug]]"][0], fits[0].table()["p"]["arm[T.drug]"], 2e-4)
    second, shares = batch.anova(2).set_index(["dataset", "term"]).iloc[:, :4], batch.variance_shares()
    for index, fit in fits.items():
        np.testing.assert_allclose(second.loc[index], fit.anova(2), rtol=2e-4)
        check_shares(shares.loc[index], fit)


def test_a_generalized_batch_has_the_tests_of_its_single_fits(design):
    model = jm.GLMM(FORMULA, design, "poisson", nagq=1)
    Y = model.simulate({"coef": PARAMS["coef"], "sd": {"subject": 0.5}}, 2, seed=1)
    Y[:, ::7] = np.nan
    batch, fit = model.fit_many(Y), jm.glmer(FORMULA, design.assign(y=Y[1]), "poisson", nagq=1)
    check_equal(batch, 1, fit, LAST, 2e-3)
    check_shares(batch.variance_shares().loc[1], fit)
    np.testing.assert_allclose(batch.anova(2)["f"][3:], fit.anova(2)["f"], 2e-3)


def test_adjustments_are_those_of_r():
    p = np.array([0.01, np.nan, 0.04, 0.03, 0.5])
    expected = {
        "holm": [0.04, 0.09, 0.09, 0.5],
        "hochberg": [0.04, 0.08, 0.08, 0.5],
        "fdr": [0.04, 0.16 / 3, 0.16 / 3, 0.5],
        "by": [1 / 12, 1 / 9, 1 / 9, 1.0],
        "bonferroni": [0.04, 0.16, 0.12, 1.0],
    }
    for method, values in expected.items():
        np.testing.assert_allclose(adjusted(p, method), np.insert(values, 1, np.nan))


def test_the_power_of_contrasts_and_terms_is_that_of_the_noncentral_f(design, tmp_path):
    change = {"arm[T.drug]:visit[T.v4]": 1}
    tests = [
        "visit:arm",
        {"change": change, "both": [change, "arm[T.drug]:visit[T.v3]"], "last": LAST},
        {"not worse": {"weights": change, "alternative": "greater", "margin": 0.5}},
    ]
    params = PARAMS | {"coef": {"arm[T.drug]:visit[T.v4]": "$effect"}}
    keys = {"design": design, "model": FORMULA, "params": params, "grid": {"effect": [0.0, 1.5]}, "tests": tests}
    result = jm.study(**keys, replicates=5000, out=tmp_path / "power")
    power, df = result.power.set_index(["effect", "term"]), 14 * 3
    # Each visit's difference between the arms has the variance 2 / 8 within subjects.
    for term, count, squares in [("change", 1, 1 / 2), ("both", 2, 2 / 3), ("visit:arm", 3, 3 / 4)]:
        expected = stats.ncf.sf(stats.f.isf(0.05, count, df), count, df, 1.5**2 * squares * 4)
        assert power.loc[(1.5, term), "power"] == pytest.approx(expected, abs=0.025)
        assert power.loc[(0.0, term), "power"] == pytest.approx(0.05, abs=0.016)
        assert power.loc[:, "kind"].xs(term, level="term").tolist() == ["type I error", "power"]
    expected = stats.nct.sf(stats.t.isf(0.05, df), df, 0.5 / np.sqrt(1 / 2))
    assert power.loc[(0.0, "not worse"), ["kind", "power"]].tolist() == ["power", pytest.approx(expected, abs=0.03)]
    estimates = result.estimates.set_index(["effect", "term"]).loc[1.5].loc[["last", "not worse"]]
    assert estimates["true"].tolist() == [1.5, 1.5] and np.allclose(estimates["coverage"], 0.95, atol=0.016)
    pd.testing.assert_frame_equal(jm.load_study(tmp_path / "power").power, result.power)
    with pytest.raises(jm.DataError, match="tests"):
        jm.study(**keys | {"tests": {"change": LAST}}, replicates=5000, out=tmp_path / "power")


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ({"last": {"arm[T.Drug]": 1}}, "Did you mean 'arm\\[T.drug\\]'"),
        (["arm:visits"], "Did you mean 'arm:visit'"),
        ({"Intercept": LAST}, "name of a coefficient"),
        ({"last": [0, 1]}, "weights by coefficient"),
        ({"last": {"weights": LAST, "alternative": "equivalence"}}, "needs margin"),
    ],
)
def test_a_mistake_in_tests_is_named(design, tests, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.study(design=design, model=FORMULA, params=PARAMS, tests=tests)
