"""Predictions, influence, plots and the marginaleffects adapter."""

import io

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm


def test_the_fitted_rows_give_the_fitted_values_in_any_order(fit, trial):
    shuffled = trial.sample(frac=1, random_state=1).drop(columns="y")
    pd.testing.assert_series_equal(fit.predict(shuffled), fit.fitted[shuffled.index], check_names=False)
    np.testing.assert_allclose(fit.predict(), fit.fitted)
    np.testing.assert_allclose(fit.predict(trial.astype({"g": str})), fit.fitted)
    np.testing.assert_allclose(fit.predict(trial.drop(columns="g"), random=False), fit.design.x @ fit.coef)


def test_errors_are_those_of_the_best_linear_predictor(weighted, trial, dense):
    m, table = dense(weighted), weighted.predict(interval="confidence")
    random = np.tensordot(m.theta[:3], m.parts[:3], 1)
    left = m.x - random @ m.inverse @ m.x
    variance = np.diagonal(random - random @ m.inverse @ random + left @ m.vcov @ left.T)
    np.testing.assert_allclose(table["se"] ** 2, variance, rtol=1e-8)
    noisy = weighted.predict(trial, interval="prediction", weights="w")
    np.testing.assert_allclose(noisy["se"] ** 2, variance + weighted.sigma**2 / trial.w, rtol=1e-8)


def test_a_new_group_gets_the_population_value_and_a_wider_interval(fit):
    new = pd.DataFrame({"arm": "a", "dose": "low", "x": 2.0, "g": [0, 99]})
    table, population = (fit.predict(new, random=random, interval="confidence") for random in (True, False))
    effects = np.array([1, 2]) @ fit.varcorr["g"].to_numpy() @ [1, 2]
    assert table["estimate"][1] == population["estimate"][1] != table["estimate"][0]
    assert table["se"][1] ** 2 == pytest.approx(population["se"][1] ** 2 + effects)
    assert table["se"][1] > table["se"][0]
    row = fit.contrast({"Intercept": 1, "dose[T.low]": 1, "x": 2})
    np.testing.assert_allclose(population.iloc[:1], row[population.columns], rtol=1e-4)


def test_nested_groups_are_matched_level_by_level():
    data = jm.dataset("pastes")
    fit = jm.lmer("strength ~ 1 + (1 | batch/cask)", data)
    batch, cask = data.batch.iloc[0], data.cask.iloc[0]
    new = {"batch": [batch, batch, "new"], "cask": [cask, "new", cask]}
    mean, own = fit.coef.item(), fit.ranef["batch"].loc[batch].item()
    np.testing.assert_allclose(fit.predict(new), [fit.fitted.iloc[0], mean + own, mean])
    np.testing.assert_allclose(fit.predict({"batch": [batch]}, random="batch"), [mean + own])
    assert fit.predict(new, random=False).tolist() == [mean] * 3


def test_every_input_row_gets_an_output_row(fit, trial):
    new = trial.head(4).assign(x=[1, np.nan, 1, 1], g=[0, 0, None, 0]).set_axis(list("aabc"))
    for rows in (new, new.iloc[1:3], new.iloc[:0]):
        table = fit.predict(rows, interval="prediction")
        assert table.index.equals(rows.index)
        assert table.isna().all(axis=1).tolist() == rows.isna().any(axis=1).tolist()


def test_a_row_is_predicted_alike_in_any_company(fit):
    new = pd.DataFrame({"arm": "a", "dose": "low", "x": [0.0, 9.0, 9.0], "g": [0, 0, 99]})
    alone = pd.concat([fit.predict(new.iloc[[row]], interval="confidence") for row in range(3)])
    np.testing.assert_allclose(fit.predict(new, interval="confidence"), alone, rtol=1e-4)


def test_a_missing_weight_blanks_only_its_interval(weighted, trial):
    table = weighted.predict(trial.head(3), interval="prediction", weights=[1, None, 2])
    assert table["lower"].isna().tolist() == [False, True, False] and table["estimate"].notna().all()


def test_influence_is_the_change_on_refitting(fit, trial):
    table, without = fit.influence(), jm.lmer(fit.formula, trial[trial.g != 3])
    change = fit.coef - without.coef
    assert table.loc[3, "cooks_distance"] == pytest.approx(change @ np.linalg.solve(fit.vcov, change) / 7, rel=1e-3)
    assert table.loc[3, "dfbetas[x]"] == pytest.approx(change["x"] / without.se["x"], rel=1e-3)
    assert (table.loc[3, "sigma"], table["rows"].sum()) == (pytest.approx(without.sigma, rel=1e-5), fit.nobs)
    np.testing.assert_allclose(fit.influence("g", [5, 3])["cooks_distance"], table["cooks_distance"][[5, 3]], rtol=1e-4)


def test_a_group_that_a_coefficient_rests_on_is_flagged(fit, trial):
    table = jm.lmer(
        fit.formula, trial.assign(arm=np.where(trial.g == 2, "c", np.where(trial.g % 2, "a", "b")))
    ).influence()
    assert table["converged"].all() and table.index[table["cooks_distance"].isna()].tolist() == [2]
    assert "without '2'" in repr(table)


@pytest.mark.parametrize(("kind", "panels"), [("caterpillar", 2), ("residuals", 2), ("qq", 3), ("influence", 1)])
def test_plots_render_labels_as_text(fit, trial, kind, panels):
    plot = jm.lmer(fit.formula, trial.assign(g=[f"$\\bad{{{g}$" for g in trial.g])).plot(kind)
    plot.savefig(io.BytesIO(), format="png", dpi=30)
    assert len(plot.axes) == panels


@pytest.fixture
def effects(float64):
    return pytest.importorskip("marginaleffects")


def test_a_slope_far_below_the_response_keeps_its_error_at_the_documented_step(fit, trial, effects):
    raised = jm.lmer(fit.formula, trial.assign(y=1000 + trial.y / 10))
    slope = effects.avg_slopes(raised.to_marginaleffects(), variables="x", eps_vcov=1e-3)
    assert slope["std_error"][0] == pytest.approx(raised.se["x"], rel=1e-6)


def test_marginaleffects_agrees_with_our_own_contrasts(fit, trial, effects):
    slope = effects.avg_slopes(fit.to_marginaleffects(cluster="g"), variables="x")
    robust = fit.table(cluster="g").loc["x"]
    assert (slope["estimate"][0], slope["std_error"][0]) == pytest.approx((robust["estimate"], robust["se"]), rel=1e-3)
    change = fit.predict(trial.assign(dose="low")) - fit.predict(trial.assign(dose="high"))
    assert effects.avg_comparisons(fit.to_marginaleffects(), variables="dose")["estimate"][0] == pytest.approx(
        change.mean()
    )
    np.testing.assert_allclose(effects.predictions(fit.to_marginaleffects(random=True))["estimate"], fit.fitted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, new: fit.predict(new.assign(arm="d")), "'arm' has the level 'd'"),
        (lambda fit, new: fit.predict(new.drop(columns="x")), "no column 'x'"),
        (lambda fit, new: fit.predict(new, random="h"), "no grouping factor 'h'"),
        (lambda fit, new: fit.predict(new, interval="conf"), "Unknown interval"),
        (lambda fit, new: fit.predict(new, interval="prediction"), "Give weights="),
        (lambda fit, new: fit.predict(new, interval="prediction", weights=0), "above zero"),
        (lambda fit, new: fit.influence(levels=[77]), "no level '77'"),
        (lambda fit, new: fit.plot("QQ"), "Did you mean 'qq'"),
    ],
)
def test_bad_requests_are_explained(weighted, trial, call, message):
    with pytest.raises(jm.JaxmixError, match=message):
        call(weighted, trial.head())
