"""Type II and III tables, and marginal means."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.inference import studentized_range


def gls_f(m, without, base):
    """The F statistic for adding the columns `base` to the columns `without`, at the fitted variances."""

    def left(columns):
        x = m.x[:, columns]
        return m.y @ (m.inverse - m.inverse @ x @ np.linalg.solve(x.T @ m.inverse @ x, x.T @ m.inverse)) @ m.y

    return (left(without) - left([*without, *base])) / len(base)


@pytest.mark.parametrize("kind", [2, 3])
@pytest.mark.parametrize("fixed", ["C(arm, Sum) * C(dose, Helmert) + x", "0 + C(arm, Poly) * is_low + x"])
def test_coding_changes_no_table(fit, trial, kind, fixed):
    other = jm.lmer(f"y ~ {fixed} + (x | g)", trial.assign(is_low=trial.dose == "low")).anova(kind)
    compared = slice(1, None) if fixed.startswith("0") else slice(None)
    np.testing.assert_allclose(other[compared], fit.anova(kind)[compared], rtol=1e-4)


def test_type_three_tests_the_sum_coded_columns(trial, dense):
    fit = jm.lmer("y ~ C(arm, Sum) * C(dose, Sum) + x + (x | g)", trial)
    for term in fit.design.fixed.terms[1:]:
        others = [column for column in range(7) if column not in term.columns]
        assert fit.anova().loc[term.name, "f"] == pytest.approx(gls_f(dense(fit), others, term.columns))


def test_type_two_weighs_the_cells_as_least_squares_does(trial):
    data = trial.assign(y=trial.y - trial.groupby("g").y.transform("mean") + (trial.dose == "low"))
    fit = jm.lmer("y ~ arm * dose + x + (1 | g)", data)
    assert fit.singular
    m = type("Ordinary", (), {"x": fit.design.x, "y": fit.response, "inverse": np.eye(fit.nobs) / fit.sigma**2})
    expected = [gls_f(m, [0, 3, 4], [1, 2]), gls_f(m, [0, 1, 2, 4], [3])]
    np.testing.assert_allclose(fit.anova(2).loc[["arm", "dose"], "f"], expected)


def test_type_two_does_not_depend_on_the_origin_of_a_covariate(trial):
    tables = [jm.lmer("y ~ arm * x + dose + (x | g)", trial.assign(x=trial.x + shift)).anova(2) for shift in (0, 50)]
    np.testing.assert_allclose(tables[0]["f"], tables[1]["f"], rtol=1e-4)
    assert "interact with 'x'" in repr(jm.lmer("y ~ arm * x + dose + (x | g)", trial).anova(3))
    assert not jm.lmer("y ~ arm * center(x) + dose + (x | g)", trial).anova(3).attrs["notes"]


@pytest.mark.parametrize("kind", [2, 3])
def test_a_dropped_term_changes_no_other_test(fit, trial, kind):
    with pytest.warns(jm.DataWarning):
        doubled = jm.lmer("y ~ arm * dose + x + twice + (x | g)", trial.assign(twice=2 * trial.x))
    table = doubled.anova(kind)
    np.testing.assert_allclose(table.drop(index="twice"), fit.anova(kind), rtol=1e-4)
    assert table.loc["twice", "num_df"] == 0 and "cannot tell 'twice'" in repr(table)
    with pytest.raises(jm.ModelError, match="dropped as aliased"):
        doubled.contrast("twice")


def test_an_empty_cell_blanks_only_what_needs_it(fit, trial):
    with pytest.warns(jm.DataWarning):
        holed = jm.lmer(fit.formula, trial[(trial.arm != "c") | (trial.dose != "low")])
    assert holed.anova()["num_df"].tolist() == [2, 1, 1, 1]
    assert "'arm:dose' lost aliased" in repr(holed.anova()) and not fit.anova().attrs["notes"]
    means = holed.emmeans("arm")
    assert means["estimate"].isna().tolist() == [False, False, True]
    assert means.pairs["p_holm"].isna().tolist() == means.pairs["p_tukey"].isna().tolist() == [False, True, True]
    new = pd.DataFrame({"arm": "c", "dose": ["high", "low"], "x": 0.0})
    assert holed.predict(new, random=False).isna().tolist() == [False, True]


def test_means_average_the_predictions_of_a_grid(fit, trial):
    grid = pd.DataFrame(product("abc", ["high", "low"], [trial.x.mean()]), columns=["arm", "dose", "x"])
    predicted = fit.predict(grid, random=False)
    np.testing.assert_allclose(fit.emmeans("arm")["estimate"], predicted.groupby(grid.arm).mean())
    np.testing.assert_allclose(fit.emmeans("arm:dose")["estimate"], predicted)
    within = fit.emmeans("dose", by="arm").pairs
    assert within[["arm", "a", "b"]].to_numpy().tolist() == [[arm, "high", "low"] for arm in "abc"]
    np.testing.assert_allclose(within["estimate"], predicted[::2].to_numpy() - predicted[1::2].to_numpy())
    np.testing.assert_allclose(within[["p_tukey", "p_holm"]], within[["p", "p"]], rtol=1e-5)
    assert fit.emmeans("x", at={"x": [3, 1]}).pairs["estimate"].item() == pytest.approx(2 * fit.coef["x"])


@pytest.mark.parametrize(
    ("name", "undo"),
    [("log", np.exp), ("log2", np.exp2), ("log10", lambda y: 10**y), ("log1p", np.expm1), ("sqrt", np.square)],
)
def test_means_are_carried_back_through_a_transformed_response(fit, trial, name, undo):
    transformed = jm.lmer(fit.formula.replace("y", f"{name}(z)"), trial.assign(z=undo(3 + trial.y / 10)))
    plain, back = transformed.emmeans("arm"), transformed.emmeans("arm", scale="response")
    np.testing.assert_allclose(back[["estimate", "lower", "upper"]], undo(plain[["estimate", "lower", "upper"]]))
    slope = (undo(plain["estimate"] + 1e-5) - undo(plain["estimate"] - 1e-5)) / 2e-5
    np.testing.assert_allclose(back["se"], slope * plain["se"], rtol=1e-6)
    assert f"those of {name}(z)" in repr(plain) and "carried back to z" in repr(back)


def test_an_unknown_transformation_is_not_passed_off_as_the_response(fit, trial):
    with pytest.raises(jm.ModelError, match="but not exp"):
        jm.lmer(fit.formula.replace("y", "exp(y / 10)"), trial).emmeans("arm", scale="response")


def test_text_that_only_a_comparison_uses_has_levels(trial):
    fit = jm.lmer("y ~ I(arm == 'a') + (1 | g)", trial)
    np.testing.assert_allclose(fit.emmeans("arm")["estimate"], fit.predict({"arm": list("abc")}, random=False))


def test_adjustments_for_several_pairs(fit):
    pairs = pickle.loads(pickle.dumps(fit.emmeans("arm"))).pairs.sort_values("p")
    np.testing.assert_allclose(pairs["p_holm"], np.minimum(np.maximum.accumulate(pairs["p"] * [3, 2, 1]), 1))
    reach = (pairs["upper_tukey"] - pairs["estimate"]) / pairs["se"]
    np.testing.assert_allclose(stats.studentized_range.sf(np.sqrt(2) * reach, 3, pairs["df"]), 0.05, rtol=1e-4)
    assert "Differences" in repr(fit.emmeans("arm")) and "<table" in fit.emmeans("arm")._repr_html_()


@pytest.mark.parametrize(("k", "df"), [(2, 1.0), (3, 4.5), (12, 30.0), (60, 3.0), (5, np.inf)])
def test_studentized_range_is_scipys(k, df):
    q = np.array([0.0, 0.5, 3.0, 6.0])
    np.testing.assert_allclose(studentized_range.tail(q, k, df), stats.studentized_range.sf(q, k, df), atol=5e-6)


def test_an_offset_enters_means_and_predictions(fit, trial):
    shifted = jm.lmer("z ~ arm * dose + x + offset(3 * x) + (x | g)", trial.assign(z=trial.y + 3 * trial.x))
    at = {"x": 2.0}
    np.testing.assert_allclose(shifted.emmeans("arm", at=at)["estimate"], fit.emmeans("arm", at=at)["estimate"] + 6)
    np.testing.assert_allclose(shifted.predict(trial), fit.fitted + 3 * trial.x, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.anova(1), "Unknown type"),
        (lambda fit: fit.emmeans("Arm"), "Did you mean 'arm'"),
        (lambda fit: fit.emmeans("x"), "'x' is numeric"),
        (lambda fit: fit.emmeans("arm", by="arm"), "only once"),
        (lambda fit: fit.emmeans("arm", at={"dose": "mid"}), "'mid'"),
    ],
)
def test_bad_requests_are_explained(fit, call, message):
    with pytest.raises(jm.JaxmixError, match=message):
        call(fit)


def test_marginal_means_show_a_held_date_as_a_date():
    data = jm.dataset("sleepstudy").assign(arm=np.tile(["a", "b", "c"], 60))
    data["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(data["Days"], unit="D")
    assert "At day = 2024-01-05 12:00." in str(jm.lmer("Reaction ~ arm + day + (1 | Subject)", data).emmeans("arm"))
