"""Residuals, outliers, leaving out runs, and the Box-Cox check."""

import numpy as np
import pytest
from scipy import special

import jaxmix as jm


def test_residuals_and_press_are_those_of_leaving_out_each_run(data):
    fit = jm.screen(data.set_axis(range(100, 117)), "Y", terms=["A", "B", "A:B", "A^2"])
    matrix = np.column_stack([np.ones(17), data["A"], data["B"], data["A"] * data["B"], data["A"] ** 2])
    table, y, errors = fit.diagnostics(), data["Y"].to_numpy(), []
    assert list(table.index) == list(range(100, 117))
    for run, row in enumerate(table.itertuples()):
        others = np.delete(matrix, run, 0)
        coef, (rss,), *_ = np.linalg.lstsq(others, np.delete(y, run))
        errors.append(y[run] - matrix[run] @ coef)
        variance = rss / 11 * (1 + matrix[run] @ np.linalg.solve(others.T @ others, matrix[run]))
        assert row.studentized == pytest.approx(errors[-1] / np.sqrt(variance))
        assert row.cooks_distance == pytest.approx(((matrix @ (coef - fit.coef)) ** 2).sum() / 5 / fit.sigma**2)
    np.testing.assert_allclose(table["leverage"], np.diagonal(matrix @ np.linalg.pinv(matrix)))
    np.testing.assert_allclose(table[["fitted", "residual"]].T, [fit.fitted, fit.residuals])
    assert fit.press == pytest.approx(np.square(errors).sum())
    assert fit.r2_predicted == pytest.approx(1 - fit.press / 17 / y.var())


def test_a_run_that_decides_a_term_alone_has_no_studentized_residual(data):
    fit = jm.screen(data.assign(block=[1] * 16 + [2]), "Y", terms=["A"])
    assert list(fit.diagnostics()["studentized"].isna()) == [False] * 16 + [True]
    assert np.isnan(fit.press) and "PRESS" not in fit.summary()


def test_gross_outliers_are_named_and_sound_runs_seldom_are(data, truth):
    model, named, alarms = jm.Screening(data, "Y", method="main_effects"), [], []
    for number, y in enumerate(model.simulate(truth | {"sigma": 0.2}, 68, seed=2)):
        alarms.append(model.fit(y).diagnostics()["outlier"].any())
        y[number % 17] += 3 * (-1) ** number
        named.append(model.fit(y).diagnostics()["outlier"].iloc[number % 17])
    assert np.mean(named) >= 0.8 and np.mean(alarms) <= 0.1


def test_the_summary_names_an_outlier_by_the_number_that_leaves_it_out(data, truth):
    assert "outlier" not in jm.screen(data, "Y").summary()
    sheet = data.assign(run=np.arange(17) + 41, Y=data["Y"] + 1.5 * (data.index == 4))
    fit = jm.screen(sheet, "Y")
    assert list(fit.diagnostics().query("outlier")["run"]) == [45]
    assert "Run 45 (row 4) looks like an outlier" in fit.summary()
    assert [text.get_text() for text in fit.plot_residuals().axes[1].texts] == ["run 45"]
    expected = jm.screen(sheet.drop(4), "Y")
    assert {"Intercept", *expected.terms} == set(truth["coef"])
    for without in [fit.without_runs(45), jm.screen(sheet, "Y", leave_out=[45])]:
        assert without.coef.equals(expected.coef)
        assert "Left out on request: run 45." in without.notes and "dropped" not in without.summary()
    doubled = fit.model.fit(2 * sheet["Y"]).refit(["A"]).without_runs([45]).without_runs(41)
    np.testing.assert_allclose(doubled.coef, 2 * jm.screen(sheet.drop([0, 4]), "Y", terms=["A"]).coef)


def test_box_cox_has_the_textbook_profile_and_finds_a_logarithm(data):
    y = np.exp(2 + data["A"] + 0.5 * data["B"] + np.random.default_rng(0).normal(0, 0.03, 17))
    fit = jm.screen(data.assign(Y=y), "Y", terms=["A", "B"])
    check = fit.box_cox()
    for power in [-1, 0, 0.5, 1]:
        transformed = fit.model.fit(special.boxcox(y, power))
        assert check.profile[power] == pytest.approx(transformed.loglik + (power - 1) * np.log(y).sum())
    assert check.lower <= 0 <= check.upper < 0.2
    assert "the logarithm" in fit.summary() and "the logarithm" in check.summary()
    assert check.plot().axes[0].get_title() == "Box-Cox check of Y"
    assert "Box-Cox" not in fit.model.fit(np.log(y)).summary()
    with pytest.raises(jm.DataError, match="above zero"):
        jm.screen(data, "Y").box_cox()


def test_an_outlier_that_hides_every_term_is_named():
    model = jm.Screening(jm.dsd(8), method="main_effects")
    coef = {"A": 2, "B": 2, "C": -2, "D": 3, "E": 2, "A:B": 2, "C:D": -2, "E^2": 3}
    responses = model.simulate({"coef": coef, "sigma": 0.5}, 21, seed=8)
    for run, sign in [(4, 1), (4, -1), (5, 1), (5, -1), (11, 1), (11, -1)]:
        y = responses[run] + sign * 15 * (np.arange(21) == run)
        assert model.fit(y).diagnostics()["outlier"].iloc[run]
