"""GEE against geepack and against its equations written out densely."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxmix as jm
from jaxmix.marginalized.gee import linearization

CORRELATIONS = ["independence", "exchangeable", "ar1"]

# geeglm of geepack 1.3 with waves = week: the coefficient of drug, its sandwich and naive errors, scale, QIC and alpha.
GEEPACK = {
    ("better ~ drug + week", "binary", "logit"): [
        [0.07943152, 0.2541996, 0.1817739, 1.001861, 703.7965, 0],
        [0.08377453, 0.2449759, 0.2485941, 0.9900497, 703.5344, 0.3524686],
        [0.09567802, 0.2464782, 0.2470212, 0.9886941, 704.7812, 0.4923993],
    ],
    ("better ~ drug + week", "binomial", "probit"): [
        [0.04830944, 0.1554831, 0.1111661, 1.001406, 703.8928, 0],
        [0.05092645, 0.1501947, 0.152535, 0.9902964, 703.7506, 0.3528253],
        [0.05809959, 0.1510991, 0.1511562, 0.9893672, 705.1502, 0.493245],
    ],
    ("size ~ drug + week + offset(log(base))", "poisson", None): [
        [0.05216098, 0.07714814, 0.05019054, 2.689375, -9457.425, 0],
        [0.04510828, 0.07853221, 0.0758369, 2.745659, -9454.785, 0.4909403],
        [0.05881179, 0.07853722, 0.07863873, 2.869179, -9440.155, 0.6396741],
    ],
    ("change ~ drug + week", "gaussian", None): [
        [-0.5379899, 0.7861829, 0.4920957, 32.96544, 17977.99, 0],
        [-0.5636286, 0.7815724, 0.7752613, 33.10803, 18055.48, 0.5844791],
        [-0.7151573, 0.7588391, 0.7718524, 33.31235, 18166.25, 0.7189396],
    ],
}


@pytest.fixture(scope="module")
def trial():
    data = jm.dataset("trial").dropna()
    return data.assign(
        week=data["visit"].astype(str).str[5:].astype(int),
        drug=1 * (data["arm"] != "placebo"),
        better=data["change"] <= -8,
        size=data["change"].abs(),
    )


@pytest.fixture(scope="module")
def fit(trial):
    return jm.gee("better ~ arm * visit", trial, "patient", "week")


@pytest.mark.parametrize("case", GEEPACK)
def test_agrees_with_geepack_in_any_order_of_the_rows(case, trial):
    formula, family, link = case
    for correlation, expected in zip(CORRELATIONS, GEEPACK[case], strict=True):
        own = jm.gee(formula, trial.sample(frac=1, random_state=0), "patient", "week", family, correlation, link=link)
        found = [own.coef["drug"], own.se["drug"], own.naive_se["drug"], own.scale, own.qic, own.alpha]
        np.testing.assert_allclose(found, expected, rtol=1e-6)
        assert own.table("asymptotic")["se"]["drug"] == pytest.approx(expected[1], rel=1e-6)


def test_a_long_series_solves_the_dense_equations():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.repeat(range(6), 40), "t": np.tile(range(40), 6), "x": rng.normal(size=240)})
    data = data.assign(y=np.convolve(rng.normal(size=241), [1, -0.6], "valid")).drop(index=[3, 4, 77, 200])
    own = jm.gee("y ~ x", data, "id", "t", "gaussian", "ar1")
    lag, residuals = np.abs(np.subtract.outer(*[data["t"].to_numpy()] * 2)), own.residuals.to_numpy()
    same = np.equal.outer(*[data["id"].to_numpy()] * 2)
    x, correlation = np.column_stack([np.ones(len(data)), data["x"]]), same * own.alpha**lag
    assert own.alpha < -0.2 and np.abs(x.T @ np.linalg.solve(correlation, residuals)).max() < 1e-5
    assert abs(np.sum(lag * correlation * (np.outer(residuals, residuals) / own.scale - correlation))) < 1e-5


def test_the_default_test_of_a_balanced_trial_is_the_t_test_of_the_cluster_means():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"id": np.repeat(range(8), 5), "arm": np.repeat([0, 1], 20), "y": rng.normal(size=40)})
    means = data.groupby("id")["y"].mean()
    row = jm.gee("y ~ arm", data, "id", family="gaussian").table().loc["arm"]
    assert [row["df"], row["p"]] == pytest.approx([6, stats.ttest_ind(means[4:], means[:4]).pvalue])


def test_the_default_test_holds_its_level_with_ten_clusters():
    rng, cluster = np.random.default_rng(2), np.repeat(range(10), [5, 8, 10, 12, 15] * 2)
    model = jm.GEE("y ~ arm", pd.DataFrame({"id": cluster, "arm": cluster // 5}), "id")
    batch = model.fit_many(rng.logistic(size=(2000, 100)) < 0.8 * rng.normal(size=(2000, 10))[:, cluster])
    assert batch.converged.mean() > 0.99 and 0.035 < np.nanmean(batch.p[batch.converged, 1] < 0.05) < 0.07
    assert np.mean(np.abs(batch.coef / batch.se)[batch.converged, 1] > 1.96) > 0.09


@pytest.mark.parametrize("correlation", CORRELATIONS)
def test_a_batch_equals_its_single_fits(correlation, trial):
    rng, formula = np.random.default_rng(3), "better ~ base + arm * visit"
    model = jm.GEE(formula, trial, "patient", "week", correlation=correlation)
    y, seen = 1.0 * (model.response + rng.normal(0, 0.3, (3, len(trial))) > 0.5), rng.random((3, len(trial))) < 0.8
    base = np.where(seen, rng.normal(size=y.shape), np.nan)
    batch = model.fit_many(y, covariates={"base": base}, observed=seen)
    single = model.rebuilt(data=trial.assign(better=y[1], base=base[1])).fit()
    np.testing.assert_allclose(
        [batch.coef[1], batch.se[1], batch.p[1]], [single.coef, single.se, single.table()["p"]], atol=1e-6
    )
    for kind in (2, 3):
        np.testing.assert_allclose(batch.anova(kind).query("dataset == 1")["p"], single.anova(kind)["p"], rtol=1e-5)
    assert batch.parameters["scale"][1] == pytest.approx(single.scale)


def test_bad_datasets_are_named_and_spoil_no_other(fit, trial):
    y = np.tile(fit.response, (6, 1))
    y[1], y[2, 0], y[3, trial["week"] == 2], y[4, trial["week"] == 4], y[5, 1:] = 0, 2, 0, np.nan, np.nan
    batch = fit.model.fit_many(y)
    np.testing.assert_allclose(batch.p[0], fit.table()["p"], rtol=1e-5)
    for reason, words in zip(
        batch.reason[1:], ["constant", "cannot take", "separate", "aliased", "too few"], strict=True
    ):
        assert words in reason
    assert np.isnan(batch.coef[1:]).all() and np.isnan(batch.anova()["p"][3:]).all()


def test_units_change_nothing(trial):
    plain = jm.gee("change ~ base + week", trial, "patient", "week", "gaussian", "ar1")
    data = trial.assign(change=1e9 + 1e3 * trial["change"], base=1e-6 * trial["base"], week=1e8 + 7 * trial["week"])
    other = plain.update(data=data)
    assert other.converged and other.alpha == pytest.approx(plain.alpha)
    np.testing.assert_allclose(other.table()["p"][1:], plain.table()["p"][1:], rtol=1e-5)
    gaps = [jm.compare(own, own.update(". ~ . - base"))["delta_QIC"] for own in (plain, other)]
    np.testing.assert_allclose(*gaps, rtol=1e-5)


def test_predictions_and_means_agree(fit):
    means = fit.emmeans(["arm", "visit"], scale="response").means.reset_index()
    predicted = fit.predict(means, interval="confidence")
    np.testing.assert_allclose(predicted, means[predicted.columns], rtol=1e-6)
    np.testing.assert_allclose(fit.predict(), fit.fitted)
    assert special.logit(fit.fitted).round(9).nunique() == 8 and np.mean(fit.residuals**2) == pytest.approx(fit.scale)
    assert fit.ratios().columns.name == "odds ratio" and "bias-reduced" in fit.summary()
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).anova(), fit.anova())


def test_without_a_likelihood_fits_are_compared_by_qic(fit, binary, binary_fit):
    smaller = fit.update(". ~ . - arm:visit")
    assert jm.compare(smaller, fit)["QIC"].tolist() == pytest.approx([smaller.qic, fit.qic])
    other = jm.gee("y ~ g", binary, "id")
    for call in (
        lambda: jm.lrt(smaller, fit),
        fit.drop1,
        lambda: jm.compare(binary_fit, other),
        lambda: jm.compare(other, binary_fit),
    ):
        with pytest.raises(jm.ModelError, match="GEE has no likelihood"):
            call()
    with pytest.raises(jm.ModelError, match="different rows"):
        jm.compare(fit, other)
    with pytest.raises(jm.ModelError, match="cannot be simulated"):
        fit.simulate()


def test_a_correlation_outside_its_range_is_held_and_explained():
    data = pd.DataFrame({"id": [*np.repeat(range(30), 2), *[30] * 6], "y": [*[1, -1] * 33] * np.linspace(1, 2, 66)})
    own = jm.gee("y ~ 1", data, "id", family="gaussian")
    assert own.singular and own.alpha == 0 and "so negative" in own.notes[0]
    assert own.coef.item() == pytest.approx(data["y"].mean())


def test_an_arm_of_one_subject_gets_no_test(trial):
    data = trial.assign(site=np.where(trial["patient"] == "P001", "b", "a"))
    own = jm.gee("change ~ site + week", data, "patient", family="gaussian")
    assert own.table()["p"].isna().tolist() == [False, True, False] and "cannot test 'site[T.b]'" in own.summary()
    assert own.anova()["p"].isna().tolist() == [True, False]


def test_a_vast_fit_falls_back_on_the_plain_sandwich(fit, monkeypatch):
    monkeypatch.setattr(linearization, "MOST_CORRECTED", 10)
    own = fit.model.fit()
    assert "Wald z tests" in own.summary()
    np.testing.assert_allclose(fit.model.fit_many([fit.response]).p[0], fit.table("asymptotic")["p"], rtol=1e-5)


def test_gee_is_a_candidate_in_a_study(design, params):
    model = {"type": "mrem", "formula": "y ~ g + x", "group": "id", "time": "t"}
    candidates = {name: model | {"type": "gee", "correlation": name} for name in CORRELATIONS[1:]}
    result = jm.study(design=design, model=model, params=params, candidates=candidates, replicates=200, seed=1)
    estimates = result.tables()["estimates"].query("term == 'g'")
    assert list(estimates["true"]) == [0.6, 0.6] and estimates["coverage"].between(0.91, 0.99).all()
    assert (estimates["bias"].abs() < 3 * estimates["bias_mcse"]).all()


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("better ~ week", {"correlation": "ar1"}, "needs `time`"),
        ("better ~ week", {"correlation": "ar1", "time": "visit"}, "visit"),
        ("better ~ week", {"correlation": "unstructured"}, "Unknown correlation"),
        ("better ~ week + (1 | patient)", {}, "no random term"),
        ("size ~ week", {"family": "ordinal"}, "Independence"),
        ("size ~ week", {}, "binary response has two"),
        ("change ~ week", {"family": "poisson"}, "cannot take"),
        ("change ~ week", {"family": "gaussian", "link": "logit"}, "no link"),
        ("better ~ week + change", {}, "separated: the term 'change'"),
        ("I(size * drug) ~ arm", {"family": "poisson"}, "separated: the term 'arm'"),
        ("I(2 * week) ~ week", {"family": "gaussian"}, "exactly"),
    ],
)
def test_bad_input_is_named(formula, options, words, trial):
    with pytest.raises(jm.JaxmixError, match=words):
        jm.gee(formula, trial, "patient", **options)
