"""What a fit reports: equations, predictions, rivals, best settings, plots, and the messages for bad input."""

import io
import json
import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm

FACTORS = list("ABCDEF")


def exact(data, name, y):
    """The fit of a response without noise, in which the terms are all those of A and B."""
    return jm.screen(data.assign(**{name: y}), name, FACTORS, terms=["A", "B", "A:B", "A^2", "B^2"])


def test_the_natural_equation_predicts_as_the_coded_one(natural):
    fit = jm.screen(natural, "Y", terms=["A:B", "C^2", "D"])
    assert list(fit.natural_coef.index) == ["Intercept", "A", "B", "C", "D", "A:B", "C^2"]
    expression = fit.equation("natural").split(" = ")[1].replace(":", "*").replace("^", "**")
    np.testing.assert_allclose(natural.eval(expression), fit.fitted, atol=1e-6)


def test_prediction_intervals_are_the_textbook_ones(data, natural):
    fit = jm.screen(natural, "Y", terms=["A", "B", "A:B"])
    matrix = np.column_stack([np.ones(17), data["A"], data["B"], data["A"] * data["B"]])
    coef, (rss,), *_ = np.linalg.lstsq(matrix, data["Y"])
    x = np.array([1, 0.5, -1, -0.5])
    leverage, new = x @ np.linalg.inv(matrix.T @ matrix) @ x, pd.DataFrame({"A": [180, None], "B": 0.1}, index=[7, 3])
    for interval, extra in [("confidence", 0), ("prediction", 1)]:
        table = fit.predict(new, interval=interval, level=0.9)
        half = stats.t.ppf(0.95, 13) * np.sqrt(rss / 13 * (leverage + extra))
        np.testing.assert_allclose(table.loc[7, ["lower", "upper"]], [x @ coef - half, x @ coef + half])
        assert table.loc[3].isna().all()
    assert fit.model.loglik(fit.params) == pytest.approx(stats.norm.logpdf(fit.residuals, scale=fit.sigma).sum())


def test_rivals_fit_as_they_say(data):
    noise = np.random.default_rng(0).normal(size=17)
    fit = jm.screen(data.assign(Y=3 * data["A"] + noise), "Y", method="forward")
    rivals = fit.rivals(within=6)
    assert len(rivals) > 1
    for terms, delta in zip(rivals["terms"], rivals["delta_aicc"], strict=True):
        assert fit.refit(terms).aicc - fit.aicc == pytest.approx(delta, abs=1e-8)
        assert delta <= 6


def test_comparisons_pickles_and_reports(natural):
    fit = jm.screen(natural, "Y")
    assert jm.lrt(fit.refit(["A", "B"]), fit).df == len(fit.terms) - 2
    with pytest.raises(jm.ModelError, match="lacks 'F'"):
        jm.lrt(fit.refit(["F"]), fit)
    assert pickle.loads(pickle.dumps(fit)).summary() == fit.summary()
    assert "optimistic" in fit.summary()
    assert "optimistic" not in jm.screen(natural, "Y", method="main_effects").summary()
    assert json.loads(json.dumps(fit.to_dict()))["terms"] == fit.terms


@pytest.mark.parametrize("method", ["two_stage", "forward", "main_effects"])
def test_plots_keep_labels_as_text(data, method):
    fit = jm.screen(data.rename(columns={"A": r"$\cost$"}), "Y", method=method)
    for plot in [fit.plot(), fit.plot_path(), fit.plot_profile({"B": 0.5}), fit.plot_residuals()]:
        plot.savefig(io.BytesIO(), format="png", dpi=30)
    assert r"$\cost$" in [label.get_text() for label in fit.plot().axes[0].get_yticklabels()]


def test_best_settings_inside_on_the_edge_and_on_target(natural):
    a, b = (natural["A"] - 170) / 20, (natural["B"] - 0.15) / 0.05
    fit = exact(natural, "Y", 5 - (a - 0.37) ** 2 - 2 * (b + 0.11) ** 2)
    best = fit.best_settings()
    np.testing.assert_allclose(best.settings[["A", "B"]], [177.4, 0.1445], rtol=1e-6)
    assert best.free == ("C", "D", "E", "F")
    np.testing.assert_allclose(fit.best_settings("minimum").settings[["A", "B"]], [150, 0.2])
    assert fit.predict(fit.best_settings(4.321).settings).item() == pytest.approx(4.321, abs=1e-8)
    beyond = fit.best_settings(7)
    assert beyond.predictions["estimate"].item() == pytest.approx(5)
    assert "out of reach" in beyond.summary()


def test_the_maximum_of_a_saddle_beats_a_fine_grid(data):
    grid = pd.DataFrame(product(np.linspace(-1, 1, 13), repeat=4), columns=list("ABCD"))
    model = jm.Screening(data, "Y", terms=[*"ABCD", "A:B", "A:C", "B:D", "C:D", "A^2", "B^2", "C^2"])
    for y in np.random.default_rng(0).normal(size=(10, 17)):
        fit = model.fit(y)
        assert fit.best_settings().predictions["estimate"].item() >= fit.predict(grid).max() - 1e-9


def test_desirability_has_its_closed_form(data):
    a, b = data["A"], data["B"]
    gain, cost, size = exact(data, "gain", a), exact(data, "cost", a), exact(data, "size", b + a / 2)
    best = jm.best_settings([gain, cost, size], ["maximum", "minimum", 0.1], importance={"gain": 3})
    np.testing.assert_allclose(best.settings[["A", "B"]], [0.5, -0.15], atol=1e-6)
    assert best.desirability == pytest.approx((0.75**3 * 0.25) ** (1 / 5))
    goals, limits = {"gain": "maximum", "cost": "minimum"}, {"gain": (0.5, 1), "cost": (-1, -0.5)}
    clash = jm.best_settings([gain, cost], goals, limits=limits)
    assert clash.desirability == 0
    assert "No settings were found" in clash.summary()
    with pytest.raises(jm.ModelError, match="'most'"):
        jm.best_settings([gain], "most")
    with pytest.raises(jm.ModelError, match="lacks 'cost'"):
        jm.best_settings([gain, cost], {"gain": "maximum"})


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: d.assign(Y=np.nan), {}, "'Y' is empty"),
        (lambda d: d.assign(Y=0.1), {}, "'Y' is constant"),
        (lambda d: d.assign(Y=["?", *d["Y"][1:]]), {}, "row 0 holds '\\?'"),
        (lambda d: d.assign(C=5), {}, "'C' is constant"),
        (lambda d: d.assign(C=-d["A"]), {}, "'A' and 'C' move together"),
        (lambda d: d.assign(C=d["C"].map({-1: "a", 0: "b", 1: "c"})), {}, "'C' has the labels"),
        (lambda d: d.assign(C=d["C"].map({1: "K"})), {}, "'C' is 'K' or missing.*--missing"),
        (lambda d: d.assign(C=d["C"].replace(1, np.inf)), {}, "'C' must hold finite numbers"),
        (lambda d: d.assign(C=["1 g", *d["C"][1:]]), {"factors": None}, "row 0 holds '1 g'"),
        (lambda d: d.assign(C=[0.9, *d["C"][1:]], D=d["Y"] ** 2), {"factors": None}, "like factors: 'A', 'B', 'C'"),
        (lambda d: d.assign(E=d["A"] + d["Y"] / 1000), {"factors": None}, "whether 'E' is a factor"),
        (lambda d: d.assign(day=d["A"]), {"block": "day"}, "cannot tell the main effects.*blocks.*'forward'"),
        (lambda d: d, {"leave_out": [18]}, "no run 18"),
        (lambda d: d, {"leave_out": [True, False]}, "by their numbers"),
        (lambda d: d.head(6), {}, "Too few runs"),
        (lambda d: d.head(0), {}, "No rows"),
        (lambda d: d, {"factors": ["A", "b"]}, "no column 'b'. Did you mean 'B'"),
        (lambda d: d, {"factors": ["A", "Y"]}, "'Y' is named twice"),
        (lambda d: d, {"response": "y", "factors": None}, "no column 'y'. Did you mean 'Y'"),
        (lambda d: d.assign(day=np.arange(17) // 4), {"factors": None}, "whether 'day' is a factor"),
        (lambda d: d, {"method": "stepwise"}, "Unknown method"),
        (lambda d: d, {"alpha_main": 5}, "alpha_main"),
        (lambda d: d, {"terms": ["A:Q"]}, "no term 'A:Q'"),
    ],
)
def test_bad_input_names_its_cause(data, change, options, message):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.screen(change(data), **{"response": "Y", "factors": FACTORS, **options})


@pytest.mark.parametrize("method", ["two_stage", "forward"])
def test_the_bookkeeping_of_other_programs_is_not_a_factor(data, method):
    pattern = data[FACTORS].map("0+-".__getitem__).sum(axis=1)
    kind = np.where(data[FACTORS].any(axis=1), 2, 0)
    sheet = data.assign(StdOrder=np.arange(17) * 2, PtType=kind, Blocks=1, Pattern=pattern)
    assert jm.screen(sheet, "Y", method=method).summary() == jm.screen(data, "Y", method=method).summary()


def test_curvature_that_heredity_shuts_out_is_noted(data):
    assert "unexplained" not in jm.screen(data, "Y").summary()
    bent = data.assign(Y=data["A"] + 3 * data["F"] ** 2 + np.random.default_rng(0).normal(0, 0.1, 17))
    assert "unexplained" in jm.screen(bent, "Y").summary()
    freed = jm.screen(bent, "Y", heredity="none")
    assert "F^2" in freed.terms
    assert "unexplained" not in freed.summary()
