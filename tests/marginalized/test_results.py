"""What a fit reports: tests, probabilities, plots and comparisons."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxmix as jm
from jaxmix.marginalized.results import prediction

FITS = ["binary_fit", "ordinal_fit", "nominal_fit"]


def test_ratios_and_joint_tests(binary_fit, nominal_fit):
    table = binary_fit.table(robust=True)
    np.testing.assert_allclose(binary_fit.ratios(robust=True)["lower"], np.exp(table["lower"]))
    np.testing.assert_allclose(binary_fit.anova(robust=True)["p"], table["p"][1:])
    weights = np.array([0, 1, -1])
    expected = (weights @ binary_fit.coef) ** 2 / (weights @ binary_fit.vcov @ weights)
    assert binary_fit.joint_test({"g": 1, "x": -1}, df="asymptotic")["f"] == pytest.approx(expected)
    names = ["bus:x", "car:x"]
    coef, vcov = nominal_fit.coef[names], nominal_fit.vcov.loc[names, names]
    assert nominal_fit.anova(df="asymptotic").loc["x"].tolist()[:2] == pytest.approx(
        [coef @ np.linalg.solve(vcov, coef), 2]
    )
    with pytest.raises(jm.ModelError, match="no coefficient 'z'"):
        binary_fit.joint_test("z")


def test_binary_intervals_are_those_of_the_logit(binary_fit):
    new = pd.DataFrame({"g": [1, 0], "x": [2.0, np.nan]}, index=["a", "b"])
    row, table = np.array([1, 1, 2.0]), binary_fit.predict(new, interval=True, df="asymptotic")
    reach = 1.959964 * np.sqrt(row @ binary_fit.vcov @ row) * np.array([0, -1, 1])
    np.testing.assert_allclose(
        table.loc["a", ["estimate", "lower", "upper"]], special.expit(row @ binary_fit.coef + reach)
    )
    assert table.loc["b"].isna().all()
    pd.testing.assert_frame_equal(binary_fit.predict(new, interval="confidence", df="asymptotic"), table)
    with pytest.raises(jm.ModelError, match="Unknown interval 'prediction'"):
        binary_fit.predict(new, interval="prediction")


def test_ordinal_probabilities_follow_the_stated_sign(ordinal_fit):
    below = ordinal_fit.predict({"g": [1], "x": [2.0]}).iloc[0].cumsum()
    np.testing.assert_allclose(below, [*special.expit(ordinal_fit.cutpoints + ordinal_fit.coef @ [1, 2]), 1])
    assert "low < mid < high" in str(ordinal_fit) and "favours lower categories" in str(ordinal_fit)


@pytest.mark.parametrize("name", FITS)
def test_probability_errors_follow_the_delta_method(name, request):
    fit = request.getfixturevalue(name)
    estimates, new = fit.table(all_parameters=True)["estimate"].to_numpy(), fit.model.rows.frame[:1]
    moved = [
        prediction.probabilities(fit.model.parameters, estimates + step, new)[0] for step in 1e-7 * np.eye(fit.npar)
    ]
    slopes = (moved - prediction.probabilities(fit.model.parameters, estimates, new)[0]).T / 1e-7
    se = fit.predict(new, interval=True, robust=True, df="asymptotic")["se"]
    expected = np.sqrt(np.diagonal(slopes @ fit.covariance(robust=True).to_numpy() @ slopes.T))
    np.testing.assert_allclose(se, expected[-len(se) :], rtol=1e-5)


@pytest.mark.parametrize("name", FITS)
def test_reports_and_plots(name, request):
    fit = request.getfixturevalue(name)
    assert json.loads(json.dumps(fit.to_dict()))["params"] == fit.params
    assert fit.model.true_values(fit.params) == fit.table(all_parameters=True)["estimate"].to_dict()
    assert fit.simulate(2).shape == (2, fit.nobs)
    fit.plot("g").savefig(io.BytesIO())
    x, p = fit.plot("x", by="g").axes[0].get_lines()[0].get_data()
    np.testing.assert_allclose(p, np.reshape(fit.predict({"x": x, "g": 0 * np.array(x)}), (len(x), -1))[:, 0])


def test_comparisons_count_every_parameter(binary, binary_fit, ordinal_fit, nominal_fit):
    assert (binary_fit.npar, ordinal_fit.npar, nominal_fit.npar) == (4, 5, 9)
    larger = jm.mrem("y ~ g + x", binary, "id", "t", dependence=jm.RandomIntercept("~ g"))
    assert jm.compare(binary_fit, larger)["BIC"].iloc[1] == pytest.approx(-2 * larger.loglik + 5 * np.log(480))
    test = jm.lrt(binary_fit, larger)
    assert test.p == pytest.approx(special.chdtrc(1, 2 * (larger.loglik - binary_fit.loglik)))


def test_nesting_is_judged_row_by_row(binary, binary_fit):
    shuffled = binary.sample(frac=1, random_state=0).assign(who=lambda d: -d["id"], team=lambda d: d.index % 120)
    assert jm.lrt(jm.mrem("y ~ g + offset(x)", shuffled, "who"), binary_fit).df == 1
    for formula, group, reason in [
        ("y ~ t", "who", "marginal terms that the second lacks"),
        ("y ~ g + offset(t)", "who", "offsets differ"),
        ("y ~ g", "team", "group the rows differently"),
    ]:
        with pytest.raises(jm.ModelError, match=reason):
            jm.lrt(jm.mrem(formula, shuffled, group), binary_fit)


def test_rows_that_all_lack_a_covariate_are_predicted_as_nan(binary_fit):
    table = binary_fit.predict({"g": [1, 0], "x": [np.nan, np.nan]}, interval=True)
    assert table.shape == (2, 4) and table.isna().all(axis=None)


def test_a_duration_is_plotted_in_days(binary):
    fit = jm.mrem("y ~ g + x", binary.assign(x=pd.to_timedelta(binary["x"], "D")), "id", "t")
    days = fit.plot("x").axes[0].get_lines()[0].get_xdata()
    np.testing.assert_allclose(days, np.linspace(binary["x"].min(), binary["x"].max(), len(days)), atol=1e-6)


@pytest.mark.parametrize("name", FITS)
def test_anova_tests_the_sum_coded_columns_under_any_coding(name, request):
    base = request.getfixturevalue(name)
    data = base.model.rows.frame.assign(y=base.response, late=lambda frame: np.where(frame["t"] > 3, "yes", "no"))
    codings = ["C(g, Sum) * C(late, Sum)", "g * late", "C(g) * relevel(late, 'yes')"]
    summed, numeric, other = (jm.mrem(f"y ~ {fixed}", data, "id", "t", base.model.family) for fixed in codings)
    terms = np.array(summed.model.parameters.marginal.terms)
    tests = [summed.joint_test(list(summed.coef.index[terms == term])) for term in summed.anova().index]
    expected = [[test["f"] * test["num_df"], test["num_df"], test["den_df"], test["p"]] for test in tests]
    np.testing.assert_allclose(other.anova(), expected, rtol=2e-3)
    np.testing.assert_allclose(numeric.anova(2), summed.anova(2), rtol=2e-3)
    assert "tested where that is zero" in repr(numeric.anova())


def test_an_ordinal_anova_needs_no_intercept_in_the_formula(ordinal_fit, ordinal):
    with pytest.warns(jm.DataWarning, match="aliased"):
        fit = jm.mrem("y ~ 0 + C(g) + x", ordinal, "id", "t", "ordinal")
    np.testing.assert_allclose(fit.anova(), ordinal_fit.anova(), rtol=1e-3)


def test_the_interval_of_a_variance_stays_above_zero(nominal_fit):
    row = nominal_fit.table(all_parameters=True, level=0.9999).loc["cov[bus,bus]"]
    reach = special.ndtri(0.99995) * row["se"] / row["estimate"]
    assert reach > 1
    np.testing.assert_allclose(np.log(row[["lower", "upper"]] / row["estimate"]), [-reach, reach])


@pytest.mark.parametrize("option", [{"scale": "link"}, {"weights": "equal"}])
def test_an_effect_plot_refuses_another_scale_or_weights(option, binary_fit):
    with pytest.raises(jm.ModelError, match=next(iter(option))):
        binary_fit.plot("g", **option)
