"""One fit for each column of a frame, and fits that are changed: `fit_each`, `scan`, `update`, `drop1` and codes."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.formula.rewriting import updated

FORMULA = "y ~ arm * visit + (1 | subject)"


@pytest.fixture(scope="module")
def data():
    rng, frame = np.random.default_rng(8), jm.layouts.crossed({"subject": 16, "visit": ["v1", "v2", "v3", "v4"]})
    subject = frame["subject"].cat.codes
    frame = frame.assign(arm=pd.Categorical.from_codes(subject % 2, ["placebo", "drug"]), age=rng.normal(50, 9, 64))
    return frame.assign(y=rng.normal(size=16)[subject] + rng.normal(size=64) + subject % 2).set_axis(range(100, 164))


@pytest.fixture(scope="module")
def genes(data):
    rng = np.random.default_rng(9)
    values = data[["y"]].to_numpy() + rng.normal(size=(64, 4))
    return pd.DataFrame(
        np.where(rng.random((64, 4)) < 0.08, np.nan, values), data.index, ["TP53", "HLA-A", "age", "MYC"]
    )


def test_each_column_keeps_its_name_its_gaps_and_its_full_fit(data, genes):
    # The model's own response must not take rows from the others.
    model = jm.LMM(FORMULA, data.assign(y=genes["MYC"]))
    batch = pickle.loads(pickle.dumps(model.fit_each(genes.assign(flat=1.0))))
    frame, tests = batch.to_frame(), batch.anova().set_index("dataset")
    assert list(batch) == frame.index.tolist() == [*genes, "flat"] and "constant" in frame["reason"]["flat"]
    assert batch.nobs[:4].tolist() == genes.count().tolist()
    for name in ["TP53", "HLA-A", "age"]:
        fit = batch[name]
        assert fit.loglik == pytest.approx(jm.lmer(FORMULA, data.assign(y=genes[name])).loglik)
        np.testing.assert_allclose(tests.loc[name, "p"], fit.anova()["p"], rtol=1e-3)
        np.testing.assert_allclose(frame.loc[name].filter(regex=r"^p\[").astype(float), fit.table()["p"], rtol=1e-3)
    assert "TP53 ~" in repr(batch["TP53"]) and "dropped for missing" in repr(batch["TP53"])
    with pytest.raises(jm.DataError, match="Did you mean 'TP53'"):
        batch["tp53"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda genes: genes.T, "Transpose"),
        (lambda genes: genes[::-1], "another order"),
        (lambda genes: genes.assign(note="a"), "'note' does not hold numbers"),
        (lambda genes: genes.rename(columns={"MYC": "TP53"}), "named 'TP53'"),
    ],
)
def test_a_frame_that_does_not_match_is_refused(data, genes, change, message):
    with pytest.raises(jm.DataError, match=message):
        jm.LMM(FORMULA, data).fit_each(change(genes))


def test_a_transformed_response_is_not_silently_ignored(data, genes):
    with pytest.raises(jm.ModelError, match="Transform the frame"):
        jm.LMM("log(y + 9) ~ arm + (1 | subject)", data).fit_each(genes)


def test_a_scan_is_each_predictor_s_own_fit(data, genes):
    formula = "y ~ arm + age + (1 | subject)"
    predictors = genes[["TP53", "MYC"]].assign(far=1e9 + 1e4 * genes["age"], same=0.1, twin=2 * data["age"])
    table = jm.LMM(formula, data).scan(predictors)
    for name in ["TP53", "MYC", "far"]:
        own = jm.lmer(f"{formula} + x", data.assign(x=predictors[name])).table().loc["x"]
        np.testing.assert_allclose(table.loc[name, own.index].astype(float), own, rtol=1e-3)
    assert table["p"].isna().tolist() == table["reason"].str.contains("aliased").tolist() == [False] * 3 + [True] * 2
    np.testing.assert_allclose(table["p_adjusted"][:3], stats.false_discovery_control(table["p"][:3]))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (". ~ . + c", "log(y) ~ a + b + c + a:b + (1 | g) + offset(t)"),
        ("~ . - b:a - (1|g) + (a | g)", "log(y) ~ a + b + offset(t) + (a | g)"),
        ("- a*b - 1", "log(y) ~ 0 + (1 | g) + offset(t)"),
        ("z.1 ~ `a . b` + I(x / 0.5) + (1 | h)", "z.1 ~ `a . b` + I(x / 0.5) + (1 | h)"),
        ("2 * . ~ . * c - a:b:c", "2 * log(y) ~ a + b + c + a:b + a:c + b:c + (1 | g) + offset(t)"),
    ],
)
def test_a_dot_stands_for_the_old_formula(change, expected):
    assert updated("log(y) ~ a * b + (1 | g) + offset(t)", change) == expected


def test_an_update_is_the_fit_of_the_new_formula_to_the_same_rows(data, genes):
    given, weights = data.assign(x=genes["TP53"]), np.linspace(1, 2, 64)
    fit = jm.lmer(FORMULA, given, weights=weights)
    direct = jm.lmer(FORMULA + " + x", given, reml=False, weights=weights)
    given.loc[:, "x"] = 0.0
    assert fit.update("~ . + x", reml=False).loglik == pytest.approx(direct.loglik)
    assert direct.update("~ . - x").nobs == direct.nobs < fit.nobs
    other = fit.model.fit(2 * fit.response).update("~ . + x", reml=False)
    np.testing.assert_allclose(other.coef, 2 * direct.coef, rtol=1e-4)
    saved = pickle.loads(pickle.dumps(fit))
    assert saved.update("~ . - arm:visit").loglik == pytest.approx(fit.update("~ . - arm:visit").loglik)
    with pytest.raises(jm.DataError, match="saved without the column 'x'"):
        saved.update("~ . + x")
    with pytest.raises(jm.FormulaError, match="no term arms"):
        fit.update("~ . - arms")


def test_updates_of_updates_reach_all_the_data(data, genes):
    given = data.assign(x=genes["TP53"], z=genes["MYC"], y=data["y"].mask(genes["age"].isna()))
    weights, formula = np.linspace(1, 2, 64), "y ~ arm + (1 | subject)"
    second = jm.lmer(formula, given).update("~ . + x", weights=weights)
    direct = jm.lmer(f"{formula} + x + age", given, weights=weights)
    assert second.update("~ . + age").loglik == pytest.approx(direct.loglik)
    assert second.update("~ . + age", data=given).loglik == pytest.approx(direct.loglik)
    # Another response does not lose the rows in which the first was missing.
    other = jm.lmer("z ~ arm + x + (1 | subject)", given, weights=weights)
    assert second.update("z ~ .").loglik == pytest.approx(other.loglik)
    assert second.model.fit_each(genes[["MYC"]]).loglik[0] == pytest.approx(other.loglik)
    gene = jm.LMM(formula, data).fit_each(genes)["MYC"].update("~ . + age")
    assert gene.loglik == pytest.approx(jm.lmer("z ~ arm + age + (1 | subject)", given).loglik)
    with pytest.raises(jm.DataError, match="added after the model was built"):
        second.update("~ . + later")


@pytest.mark.parametrize("library", ["dict", "polars"])
def test_later_changes_to_the_data_do_not_reach_an_update(data, library):
    given, weights = {name: np.array(data[name].tolist()) for name in data}, np.linspace(1, 2, 64)
    given = given if library == "dict" else pytest.importorskip("polars").DataFrame(given)
    fit, expected = (jm.lmer(FORMULA + more, given, weights=weights) for more in ["", " + age"])
    weights[0] = 9.0
    if library == "dict":
        given["age"][0] = 500.0
    else:
        given[0, "age"] = 500.0
    assert fit.update("~ . + age").loglik == pytest.approx(expected.loglik)
    assert fit.update("~ . + age", data=data).loglik == pytest.approx(expected.loglik)


def test_a_frame_labelled_by_sample_must_have_the_samples_order(data, genes):
    samples = [f"s{row}" for row in range(64)]
    model, named = jm.LMM(FORMULA, data.assign(sample=samples)), genes.set_axis(samples)
    np.testing.assert_array_equal(model.fit_each(named).coef, model.fit_each(genes).coef)
    for method in (model.fit_each, model.scan):
        with pytest.raises(jm.DataError, match="labelled by the data's column 'sample'"):
            method(named.sort_index())


def test_a_scan_of_another_response_has_that_response_s_rows(data, genes):
    formula = "y ~ arm + age + (1 | subject)"
    model = jm.LMM(formula, data.assign(y=genes["age"]))
    own = jm.lmer(f"{formula} + x", data.assign(y=genes["MYC"], x=genes["TP53"])).table().loc["x"]
    table = model.scan(genes[["TP53"]], y=genes["MYC"])
    np.testing.assert_allclose(table.loc["TP53", own.index].astype(float), own, rtol=1e-3)
    with pytest.raises(jm.DataError, match="another order"):
        model.scan(genes[["TP53"]], y=genes["MYC"][::-1])


def test_drop1_has_the_likelihood_ratio_of_each_outermost_term(data, genes):
    fit = jm.lmer("y ~ arm * visit + x + (1 | subject)", data.assign(x=genes["TP53"]))
    table, test = fit.drop1(), jm.lrt(jm.lmer(FORMULA, data[genes["TP53"].notna()]), fit)
    assert table["df"].to_dict() == {"(none)": 0, "x": 1, "arm:visit": 3}
    np.testing.assert_allclose(table.loc["x", ["statistic", "p"]], [test.statistic, test.p], rtol=1e-5)
    refitted = fit.model.by_ml.fit()
    np.testing.assert_allclose(refitted.drop1(), table, rtol=1e-5)
    assert refitted.update("~ . + age").loglik == pytest.approx(fit.update("~ . + age", reml=False).loglik)


def test_codes_for_a_whole_model_are_those_of_each_factor(data):
    fit, plain = (
        jm.lmer(FORMULA, data, contrasts="sum"),
        jm.lmer("y ~ C(arm, Sum) * C(visit, Sum) + (1 | subject)", data),
    )
    np.testing.assert_allclose(fit.coef, plain.coef, atol=1e-9)
    assert "arm[S.placebo]" in fit.coef and "arm[S.placebo]" in fit.update("~ . - arm:visit").coef
    np.testing.assert_allclose(fit.predict(data), plain.predict(data))
    cells = data.groupby(["arm", "visit"])["y"].mean().unstack()
    codes = {"arm": {"drug": 0.5, "placebo": -0.5}, "visit": {"trend": [-3, -1, 1, 3]}}
    coded = jm.lmer(FORMULA, data, contrasts=codes)
    expected = [cells.mean(axis=1).diff().iloc[1], cells.mean() @ [-3, -1, 1, 3] / 20]
    np.testing.assert_allclose(coded.coef[["arm[1]", "visit[trend]"]], expected)
    np.testing.assert_allclose(coded.anova(), fit.anova(), rtol=1e-4)
    inline = jm.lmer("y ~ C(arm, c(-0.5, 0.5)) * visit + (1 | subject)", data, contrasts="sum")
    assert inline.coef.iloc[1] == pytest.approx(expected[0])
    for own in (coded, inline):
        swapped = own.model.fit_many(own.response[None], covariates={"arm": data["arm"].to_numpy()[None, ::-1]})
        assert swapped.coef[0, 1] == pytest.approx(-expected[0])


@pytest.mark.parametrize(
    ("contrasts", "message"),
    [
        ("summ", "Did you mean 'sum'"),
        ({"arms": "sum"}, "Did you mean 'arm'"),
        ({"visit": [1, 2]}, "one number for each of the levels"),
        ({"arm": [1, 1]}, "constant"),
        ({"age": "sum"}, "numeric"),
    ],
)
def test_codes_that_do_not_fit_are_refused(data, contrasts, message):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.LMM(FORMULA + " + age", data, contrasts=contrasts)


def test_each_group_has_its_own_coefficients(data):
    fit = jm.lmer(FORMULA, data)
    own = fit.group_coef["subject"].iloc[data["subject"].cat.codes]
    np.testing.assert_allclose((own * fit.design.x).sum(axis=1), fit.fitted)
    assert "Kenward" in fit.summary(df="kenward_roger") and "robust" in fit.summary(cluster="subject")


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ arm * visit", {"residual": "us(visit | subject)"}),
        ("y ~ arm * visit + (1 | subject)", {"log_sd": "~ arm", "weights": "age"}),
        ("y ~ arm * visit + (1 | subject)", {"sigma": 1.2}),
    ],
)
def test_other_residuals_give_a_batch_the_answers_of_its_single_fits(data, genes, formula, options):
    batch, weights = jm.LMM(formula, data, **options).fit_each(genes), {"arm[T.drug]": 1, "arm[T.drug]:visit[T.v4]": 1}
    fit, columns = batch["MYC"], ["estimate", "se", "df", "p"]
    for kind in (2, 3):
        np.testing.assert_allclose(batch.anova(kind).iloc[-3:, 2:6], fit.anova(kind), rtol=1e-3)
    np.testing.assert_allclose(batch.contrast(weights)[columns][-1:], fit.contrast(weights)[columns], rtol=1e-3)
    shares = batch.variance_shares().loc["MYC", ["fixed", "residual"]]
    np.testing.assert_allclose(shares, [fit.r2()["marginal"], 1 - fit.r2()["conditional"]], atol=1e-4)
    assert fit.drop1().loc["arm:visit", "df"] == 3


def test_a_scan_allows_for_kinship():
    rng, lines = np.random.default_rng(2), [f"line{index}" for index in range(60)]
    markers = rng.binomial(2, rng.uniform(0.2, 0.8, (3, 100)).repeat(20, axis=0)).astype(float)
    centred = markers - markers.mean(0)
    kinship = pd.DataFrame(centred @ centred.T / 50, lines, lines)
    data = pd.DataFrame({"line": lines, "y": centred @ rng.normal(0, 0.2, 100) + rng.normal(size=60)})
    markers[3, 1] = np.nan
    table = jm.LMM("y ~ 1 + (1 | line)", data, known={"line": kinship}).scan(pd.DataFrame(markers[:, :8]))
    for index in range(2):
        own = jm.lmer("y ~ x + (1 | line)", data.assign(x=markers[:, index]), known={"line": kinship}).table().loc["x"]
        np.testing.assert_allclose(table.loc[index, own.index].astype(float), own, rtol=1e-3)


def test_groups_pooled_by_size_give_the_single_fits(data, genes):
    plates = data.assign(plate=np.random.default_rng(3).permutation(64) % 4)
    model = jm.LMM("y ~ arm + (1 | subject) + (1 | plate)", plates)
    batch = model.fit_each(genes.add(plates["plate"] / 2, axis=0).mask(data["subject"] == "3"))
    assert type(model.pipeline(frozenset())[0].search.criterion.structure).__name__ == "VaryingSizes"
    assert batch.loglik[-1] == pytest.approx(batch["MYC"].loglik, abs=1e-6)
    np.testing.assert_allclose(batch.anova().iloc[-1:, 2:6], batch["MYC"].anova(), rtol=1e-3)
