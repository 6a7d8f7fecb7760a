"""Contrasts of marginal means, against R's emmeans (in emmeans.json), quadrature and the delta method."""

import json
import pickle
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import jaxmix as jm
from jaxmix.inference.letters import compact_letters
from jaxmix.inference.multivariate_t import LargestT

pytestmark = pytest.mark.filterwarnings("ignore:Dropped:jaxmix.DataWarning")

EXPECTED = json.loads(Path(__file__).with_name("emmeans.json").read_text())


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(20)
    data = pd.DataFrame([(s, v) for s in range(42) for v in range(4)], columns=["id", "time"])
    arm = np.repeat([0, 1, 2], [18, 13, 11])[data.id]
    data = data.assign(
        arm=pd.Categorical.from_codes(arm, ["placebo", "low", "high"]),
        visit="v" + data.time.astype(str),
        sex=rng.choice(["f", "m"], 42, p=[0.7, 0.3])[data.id],
        age=rng.uniform(20, 60, 42).round()[data.id],
    )
    mean = rng.normal(size=42)[data.id] + 0.25 * arm * data.time + (data.sex == "m") * (1 + arm / 2) + data.age / 40
    data["y"] = (5 + mean + rng.normal(size=len(data))).round(2)
    data["sick"] = rng.binomial(6, 1 / (1 + np.exp(2 - mean)))
    return data.sample(frac=0.88, random_state=2).sort_index()


@pytest.fixture(scope="module")
def linear(trial):
    return jm.lmer("y ~ arm * visit + arm * sex + age + (1 | id)", trial)


@pytest.fixture(scope="module")
def sloped(trial):
    return jm.lmer("y ~ arm * time + sex * poly(age, 2) + (1 | id)", trial)


@pytest.fixture(scope="module")
def logistic(trial):
    return jm.glmer("cbind(sick, 6 - sick) ~ arm * sex + time + (1 | id)", trial)


def check(table, name):
    expected = pd.DataFrame(EXPECTED[name])
    np.testing.assert_allclose(
        table["estimate"] / expected["se"].values, expected["estimate"] / expected["se"], atol=1e-3
    )
    np.testing.assert_allclose(table["se"], expected["se"], rtol=1e-3)
    np.testing.assert_allclose(table.get("p_adjusted", table["p"]), expected["p_adjusted"], atol=0.002)
    if name != "equivalence":
        np.testing.assert_allclose(
            table["lower"] / expected["se"].values, expected["lower"] / expected["se"], atol=0.02
        )


@pytest.mark.parametrize(
    ("name", "factor", "by", "method", "options"),
    [
        ("dunnett", "arm", "visit", "dunnett", {"ref": "placebo"}),
        ("greater", "arm", "visit", "dunnett", {"alternative": "greater"}),
        ("pairs", "arm", "visit", "pairs", {}),
        ("equivalence", "arm", "visit", "dunnett", {"margin": 1.5, "adjust": "bonferroni"}),
        ("consecutive", "visit", "arm", "consecutive", {}),
        ("poly", "visit", "arm", "poly", {}),
        ("scheffe", "visit", "arm", "consecutive", {"adjust": "scheffe"}),
        ("sidak", "visit", "arm", "consecutive", {"adjust": "sidak"}),
        ("interaction", "arm:visit", (), ["dunnett", "consecutive"], {}),
        ("mean ratio", "arm", (), "dunnett", {"scale": "ratio", "adjust": "none"}),
    ],
)
def test_linear_contrasts_are_those_of_emmeans(linear, name, factor, by, method, options):
    check(linear.emmeans(factor, by=by).contrast(method, **options), name)


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        ("odds ratio", "pairs", {"scale": "ratio"}),
        ("risk difference", "dunnett", {"scale": "difference"}),
        ("risk ratio", "dunnett", {"scale": "risk_ratio", "adjust": "holm"}),
        ("noninferiority", "dunnett", {"scale": "ratio", "adjust": "none", "alternative": "greater", "margin": 1.25}),
    ],
)
def test_generalized_contrasts_are_those_of_emmeans(logistic, name, method, options):
    check(logistic.emmeans("arm", df="asymptotic").contrast(method, **options), name)


@pytest.mark.parametrize("df", ["satterthwaite", "kenward_roger"])
def test_repeated_measures_have_the_contrasts_of_mmrm_and_emmeans(trial, df):
    fit = jm.mmrm("y ~ arm * visit + sex + age + us(visit | id)", trial)
    check(fit.emmeans("arm", by="visit", weights="proportional", df=df).contrast("dunnett"), df)


def test_proportional_weights_and_slopes_are_those_of_emmeans(linear, sloped):
    weights = {"a": [-1, 0.5, 0.5], "b": {"placebo": 1}}
    check(linear.emmeans("arm", weights="proportional").contrast(weights), "proportional")
    check(sloped.emtrends("arm", var="time").contrast(), "trends")
    check(sloped.emtrends("sex", var="age", by="age", at={"age": [30, 50]}), "curved")
    same = sloped.emtrends("sex", var="time").contrast().iloc[0]
    assert same["estimate"] == same["se"] == 0 and np.isnan(same["p"])
    assert sloped.emtrends(var="time")["estimate"].item() == pytest.approx(
        sloped.emtrends("arm", var="time")["estimate"].mean()
    )


def test_terms_are_tested_at_each_level_as_by_emmeans(linear):
    table = linear.anova(by="visit")
    assert table.index.names == ["visit", "term"] and table.loc["v3", "num_df"].tolist() == [2, 1, 1, 2]
    np.testing.assert_allclose(table.loc["v3", "f"], [1.677, 10.109, 2.377, 0.111], atol=6e-4)
    np.testing.assert_allclose(table.xs("arm", level="term")["p"], [0.8566, 0.8132, 0.4042, 0.1963], atol=0.002)


def test_contrasts_read_treatment_minus_control(linear):
    means = linear.emmeans("arm", by="visit")
    against_low = means.contrast("pairs", ref="low")
    assert against_low["contrast"][:3].tolist() == ["placebo - low", "high - low", "high - placebo"]
    assert against_low["estimate"][1] == pytest.approx(means["estimate"].iloc[2] - means["estimate"].iloc[1])
    assert "low - placebo" in repr(means) and "lower" in repr(against_low) and "Tukey" in repr(against_low)
    crossed = pickle.loads(pickle.dumps(means)).contrast("interaction", ref={"arm": "placebo", "visit": "v0"})
    last = crossed.set_index("contrast").loc["(v3 - v0):(high - placebo)"]
    assert len(crossed) == 6 and last["estimate"] == pytest.approx(linear.coef["arm[T.high]:visit[T.v3]"])
    weights = np.eye(12)[2] - np.eye(12)[1]
    assert weights @ means.vcov @ weights == pytest.approx(against_low["se"][1] ** 2)
    assert linear.emmeans("visit:sex").contrast("interaction")["p"].isna().all()


def test_an_empty_cell_blanks_only_what_needs_it(trial):
    fit = jm.lmer("y ~ arm * visit + arm * sex + age + (1 | id)", trial.query("arm != 'low' or visit != 'v3'"))
    last = fit.emmeans("arm", by="visit").contrast("dunnett").query("visit == 'v3'")
    assert last["estimate"].isna().tolist() == [True, False] and last["p"].iloc[1] == last["p_adjusted"].iloc[1]
    assert fit.anova(by="visit").xs("arm", level="term")["num_df"].tolist() == [2, 2, 2, 1]
    assert fit.emmeans("arm").letters()["letters"].eq("").tolist() == [False, True, False]
    assert fit.emmeans("sex", weights="proportional").contrast()["p"].notna().all()


def test_means_over_the_random_effects_are_those_of_predict(logistic):
    at = {"sex": "m", "time": 1.0}
    means = logistic.emmeans("arm", at=at, scale="response", average=True)
    predicted = logistic.predict(
        {"arm": ["placebo", "low", "high"], "sex": ["m"] * 3, "time": [1.0] * 3}, average=True, interval="confidence"
    )
    np.testing.assert_allclose(means[predicted.columns], predicted, rtol=1e-4)
    eta, sd = logistic.emmeans("arm", at=at)["estimate"], logistic.params["sd"]["id"]
    risks = [
        integrate.quad(lambda z, own=own: special.expit(own + sd * z) * stats.norm.pdf(z), -9, 9)[0] for own in eta
    ]
    np.testing.assert_allclose(
        means.contrast("dunnett", scale="difference")["estimate"], np.subtract(risks[1:], risks[0])
    )


@pytest.mark.parametrize("family", ["binary", "ordinal", "nominal"])
def test_a_marginalized_fit_gives_risk_differences(trial, family):
    data = trial.assign(level=np.digitize(trial.sick, [3] if family == "binary" else [2, 4]))
    fit = jm.mrem("level ~ arm + time", data, "id", family=family)
    rows = pd.DataFrame({"arm": ["placebo", "low", "high"], "time": data.time.mean()})
    predicted, means = (
        fit.predict(rows, interval="confidence", robust=True),
        fit.emmeans("arm", scale="response", robust=True),
    )
    predicted = predicted if family == "binary" else predicted.swaplevel().sort_index()
    np.testing.assert_allclose(means[predicted.columns], predicted, rtol=1e-8)
    difference, vcov = means.contrast("dunnett", scale="difference", adjust="none").iloc[-1], means.vcov.to_numpy()
    assert difference["estimate"] == pytest.approx(predicted["estimate"].iloc[-1] - predicted["estimate"].iloc[-3])
    assert difference["se"] ** 2 == pytest.approx(vcov[-1, -1] + vcov[-3, -3] - 2 * vcov[-1, -3])
    ratios = fit.emmeans("arm").contrast("dunnett", scale="ratio", adjust="none")
    columns, own = ["lower", "upper", "p"], fit.ratios().filter(like="arm", axis=0)
    np.testing.assert_allclose(ratios[["estimate", *columns]], own[["estimate", *columns]])
    np.testing.assert_allclose(fit.anova(by="arm")["p"], fit.anova()["p"]["time"])
    assert fit.emtrends("arm", var="time")["estimate"].iloc[-1] == pytest.approx(fit.coef.iloc[-1])
    assert "high - placebo" in repr(means)
    batch = fit.model.fit_many(fit.response[None])
    np.testing.assert_allclose(batch.anova()["p"], fit.anova()["p"], rtol=1e-4)
    np.testing.assert_allclose(
        batch.contrast(fit.coef.index[-1])["se"], fit.contrast(fit.coef.index[-1])["se"], rtol=1e-4
    )


@pytest.mark.parametrize("family", ["binary", "ordinal", "nominal"])
def test_a_marginalized_batch_with_gaps_has_the_type_two_tests_of_its_single_fits(family):
    rng = np.random.default_rng(4)
    data = jm.layouts.longitudinal(subjects=45, times=4, between={"arm": ["placebo", "low", "high"]})
    latent = rng.normal(size=45)[data["subject"].cat.codes] + rng.logistic(size=180) + 0.3 * data["time"]
    y = pd.Series(np.digitize(latent, [0.5] if family == "binary" else [-0.3, 1.2]))
    frame = pd.DataFrame({"whole": y, "gaps": y.mask((data["arm"] == "low") & (rng.random(180) < data["time"] / 4))})
    batch = jm.MREM("y ~ arm * time", data, "subject", family=family).fit_each(frame)
    tests = batch.anova(2).query("dataset == 'gaps'")
    np.testing.assert_allclose(tests["f"] * tests["num_df"], batch["gaps"].anova(2)["statistic"], rtol=2e-4)


@pytest.mark.parametrize(("count", "df"), [(2, 5.0), (4, 20.0), (12, np.inf)])
def test_dunnett_is_the_integral_over_the_control(count, df):
    z, weights = special.roots_hermitenorm(80)
    s = np.ones(1) if np.isinf(df) else np.sqrt(stats.chi2.ppf((np.arange(20_000) + 0.5) / 20_000, df) / df)
    for tails in (1, 2):
        largest = LargestT((np.eye(count) + 1) / 2, tails)
        for c in [-0.5, 0.0, 1.0, 2.5, 4.0][2 * tails - 2 :]:
            reach = np.sqrt(2) * c * s[:, None]
            inside = special.ndtr(z + reach) - (tails == 2) * special.ndtr(z - reach)
            exact = 1 - (inside**count @ weights).mean() / weights.sum()
            assert largest.tail(c, df) == pytest.approx(exact, abs=min(7e-4, 0.02 * exact))
        assert largest.tail(largest.quantile(0.95, df), df) == pytest.approx(0.05)


def test_means_share_a_letter_exactly_when_they_do_not_differ(linear):
    rng = np.random.default_rng(0)
    for _ in range(30):
        different = [pair for pair in combinations(range(7), 2) if rng.random() < 0.4]
        letters = compact_letters(7, different)
        assert [(a, b) for a, b in combinations(range(7), 2) if not set(letters[a]) & set(letters[b])] == different
    means = linear.emmeans("sex:visit")
    letters = means.letters()["letters"]
    assert [not set(letters[a]) & set(letters[b]) for a, b in combinations(letters.index, 2)] == list(
        means.pairs["p_tukey"] < 0.05
    )
    assert letters[means["estimate"].idxmin()] == "a" and letters.nunique() > 1


def test_contrasts_of_coefficients_can_be_one_sided(linear):
    plain, less = linear.contrast("age"), linear.contrast(["age", "sex[T.m]"], alternative="less", adjust="holm")
    assert less["p"].iloc[0] == pytest.approx(1 - plain["p"].item() / 2) and np.isneginf(less["lower"]).all()
    within = linear.contrast("age", margin=0.05)
    np.testing.assert_allclose(within[["lower", "upper"]], linear.contrast("age", level=0.9)[["lower", "upper"]])
    assert within["p"].item() == pytest.approx(linear.contrast("age", 0.05, alternative="less")["p"].item())


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("dunnet", {}, "Did you mean 'dunnett'"),
        ("dunnett", {"ref": "Placebo"}, "Did you mean 'placebo'"),
        ("poly", {"ref": "placebo"}, "ref= names the control"),
        ("poly", {"adjust": "tukey"}, "for all pairs"),
        ("interaction", {}, "needs the means of each"),
        ({"drug": 1}, {}, "no compared level 'drug'"),
        ([1, -1], {}, "each of the 3"),
        ("pairs", {"scale": "odds_ratio"}, "not probabilities"),
        ("pairs", {"alternative": "equivalence"}, "needs margin"),
        ("pairs", {"margin": -1}, "above 0"),
        ("pairs", {"scale": "ratio", "null": 0}, "above zero"),
    ],
)
def test_a_mistake_is_named(linear, method, options, message):
    with pytest.raises(jm.ModelError, match=message):
        linear.emmeans("arm").contrast(method, **options)


def test_numbered_levels_beside_a_baseline_go_by_their_numbers():
    visits = np.repeat(["Baseline", "Week 2", "Week 10", "Week 24"], 2)
    means = jm.lmer("y ~ visit", {"visit": visits, "y": [0, 2, 1, 3, 3, 5, 6, 8]}).emmeans("visit")
    assert means.contrast("consecutive")["estimate"].tolist() == pytest.approx([1, 2, 3])
