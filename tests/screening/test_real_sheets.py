"""Experiments that did not go as planned: lost, repeated and off-level runs, and designs without an error."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.screening import beam
from jaxmix.screening.experiment.sheet import find_responses

FACTORS = list("ABCDEF")
FAULTS = {
    "lost": (lambda d: d.assign(Y=d["Y"].drop(3)), "no mirror image of run"),
    "repeated": (lambda d: pd.concat([d, d.loc[[3]].assign(Y=d["Y"][3] + 0.1)]), "no mirror image for each of"),
    "off level": (lambda d: d.assign(A=d["A"].mask(d.index == d["A"].argmax(), 190.2)), "'A' is 190.2 in run"),
    "two days": (lambda d: d.assign(block=np.arange(17) // 9), "another block"),
}


def least_squares(data, terms):
    """The coefficients, their variances and the df, with every factor coded by its range."""
    x = data[FACTORS]
    x = (2 * x - x.min() - x.max()) / (x.max() - x.min())
    columns = [x.eval(term.replace(":", "*").replace("^", "**")) for term in terms]
    matrix = np.column_stack([*columns, np.ones(len(x)), *([data["block"]] if "block" in data else [])])
    coef, (rss,), rank, _ = np.linalg.lstsq(matrix, data["Y"])
    return coef, np.diagonal(np.linalg.inv(matrix.T @ matrix)) * rss / (len(x) - rank), len(x) - rank


@pytest.mark.parametrize("fault", FAULTS)
def test_the_default_finds_the_model_in_the_runs_as_made_and_says_so(natural, truth, fault):
    change, sentence = FAULTS[fault]
    sheet = change(natural)
    fit, used = jm.screen(sheet, "Y"), sheet.dropna()
    assert {"Intercept", *fit.terms} == set(truth["coef"])
    np.testing.assert_allclose(fit.coef[fit.terms], least_squares(used, fit.terms)[0][: len(fit.terms)])
    assert sentence in " ".join(fit.summary().split()) and "working model" in fit.summary()
    for name, row in fit.stage_one.iterrows():
        coef, variance, df = least_squares(used, list(dict.fromkeys([name, *fit.terms])))
        assert row["estimate"] == pytest.approx(coef[0])
        assert row["p"] == pytest.approx(stats.f.sf(coef[0] ** 2 / variance[0], 1, df), rel=1e-6)
    assert fit.path["rss"].iloc[-1] == pytest.approx(fit.sigma**2 * fit.df)
    shuffled = jm.screen(sheet.sample(frac=1, random_state=1).eval("Y = 1e9 - 1e6 * Y"), "Y")
    np.testing.assert_allclose(shuffled.coef[fit.terms], -1e6 * fit.coef[fit.terms], rtol=1e-8)


def test_a_column_that_spoils_the_pairs_is_a_factor_only_if_named(data):
    sheet = data.assign(day=data["A"] ** 2)
    with pytest.raises(jm.DataError, match=r"pair up without 'day'.*`block`"):
        jm.screen(sheet, "Y")
    assert "day" in jm.screen(sheet, "Y", [*FACTORS, "day"]).stage_one.index


def test_a_wrong_level_is_traced_to_its_factor(data):
    wrong = data.assign(C=data["C"].mask(data.index == data["C"].argmax(), 0))
    assert "check the settings of 'C'" in " ".join(jm.screen(wrong, "Y").notes)


def test_settings_that_are_all_a_little_off_are_factors_still(data, truth):
    design = data[FACTORS] + np.random.default_rng(0).normal(0, 0.02, (17, 6))
    sheet = design.assign(
        Y=design.eval("3 + 2*A + 4*B - C + 3*D - 2*A*B - 2*A**2 + C**2"), notes=["ok", "fine"] * 8 + [""]
    )
    fit = jm.screen(sheet, "Y")
    assert {"Intercept", *fit.terms} == set(truth["coef"]) and fit.singular
    assert "Passed over as remarks: 'notes'." in fit.notes


@pytest.mark.slow
def test_a_lost_run_costs_little_and_a_batch_equals_its_single_fits(data, truth, monkeypatch):
    monkeypatch.setattr("jaxmix.screening.selection.stage_one.SEARCHES_ON_HOST", 0)
    model, rng = jm.Screening(data[FACTORS]), np.random.default_rng(0)
    responses, terms = model.simulate(truth | {"sigma": 0.3}, 60), list(truth["coef"])
    lost = np.where(np.arange(17) == rng.choice(np.flatnonzero(data[FACTORS].any(axis=1)), (60, 1)), np.nan, responses)
    batch = model.fit_many(lost)
    assert batch.found(terms).mean() >= 0.85 * model.fit_many(responses).found(terms).mean()
    for index in range(20):
        fit = jm.screen(data.assign(Y=lost[index]), "Y")
        np.testing.assert_allclose(batch.coef[index], fit.coef.reindex(batch.names, fill_value=0), atol=1e-9)


def test_without_an_error_noise_seldom_passes_and_effects_still_do():
    model = jm.Screening(jm.dsd(6, fake=0))
    fits = [model.fit(y) for y in np.random.default_rng(0).normal(size=(150, 13))]
    assert np.mean([bool(fit.terms) for fit in fits]) < 0.12
    assert "No model stands out" in " ".join(next(fit for fit in fits if not fit.terms).notes)
    responses = model.simulate({"coef": {"A": 3, "B": -2}, "sigma": 0.5}, 30)
    assert np.mean([{"A", "B"} <= set(model.fit(y).terms) for y in responses]) > 0.85


def test_without_an_error_factors_of_one_size_are_all_found_and_mimic_no_outliers():
    model = jm.Screening(jm.dsd(6, fake=0))
    fit = model.fit(model.simulate({"coef": dict.fromkeys(FACTORS, 3), "sigma": 0.3})[0])
    assert fit.terms == FACTORS and fit.error["df"] == 6
    assert "clearly active" in " ".join(fit.notes) and "outlier" not in fit.summary()


def test_a_batch_without_an_error_mixes_rankings_and_working_models():
    model = jm.Screening(jm.dsd(6, fake=0))
    truths = [{}, dict.fromkeys(FACTORS, 3), {"A": 3}]
    responses = np.vstack([model.simulate({"coef": coef, "sigma": 0.3}, 3) for coef in truths])
    assert model.fit_many(responses).terms == [model.fit(y).terms for y in responses]


def test_the_beam_finds_the_best_model_by_brute_force():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 12))
    pairs = [(0, 1), (0, 2), (1, 2), (0, 0), (1, 1), (2, 2)]
    rows = np.vstack([x, [x[i] * x[j] for i, j in pairs]])
    rows -= rows.mean(axis=1, keepdims=True)
    incidence = np.array([[float(factor in pair) for pair in pairs] for factor in range(3)])
    y = rows.T @ [2, 1, 0, 1.5, 0, 0, 0, 0, 1] + 0.3 * rng.normal(size=12)
    y -= y.mean()

    def score(model):
        k, mains = len(model), {term for term in model if term < 3}
        rss = min(np.linalg.lstsq(rows[list(model)].T, y)[1][0] / (y @ y), (11 - k) / 11)
        among = max(len(mains) * (len(mains) + 1) / 2, 1)
        odds = [0.5 if t < 3 else min(0.5, 3 / among) if set(pairs[t - 3]) <= mains else 0.1 / 6 for t in model]
        return (11 - k) * np.log(rss / (11 - k)) + k * np.log((1 - rss) / k) + 11 * np.log(11) - 2 * np.log(odds).sum()

    scores = {model: score(model) for size in range(1, 10) for model in combinations(range(9), size)}
    found = beam.most_probable(rows, y, 11, 1e-20, incidence, 9)
    assert tuple(np.flatnonzero(found.best)) == min(scores, key=scores.get)
    assert found.score == pytest.approx(min(scores.values()), abs=0.01)
    assert found.log_odds == pytest.approx(np.logaddexp.reduce(-np.array(list(scores.values())) / 2), abs=0.02)


def test_further_responses_are_passed_over_but_a_factor_that_drifted_is_not(data):
    sheet = data.assign(Z=data["A"] + data["Y"] / 1000, cost=data["Y"] ** 2)
    for name in ["Y", "Z", "cost"]:
        fit = jm.screen(sheet, name)
        assert fit.model.factors == FACTORS and "further responses" in fit.notes[0]
    drifted = data.assign(F=data["F"] + np.random.default_rng(0).normal(0, 0.2, 17))
    assert find_responses(drifted, [], None) == ["Y"]
    with pytest.raises(jm.DataError, match="whether 'F' is a factor"):
        jm.screen(drifted, "Y")
