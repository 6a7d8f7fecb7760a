"""Forms of the response, invariances, batches and refusals."""

import json
import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.cli.shared import show
from jaxmix.errors import ConvergenceWarning, DataWarning
from jaxmix.mixed.fitting import criterion
from jaxmix.mixed.generalized import estimator

FORMULA = "y ~ x + arm + (1 | g)"
TRUTH = {"coef": {"Intercept": -0.3, "x": 0.6, "arm[T.b]": 0.5}, "sd": {"g": 1.0}}


def test_order_labels_and_units_change_nothing(binary, logistic):
    changed = binary.assign(x=1.7e9 + 86400 * binary["x"], g="id" + (binary["g"] * 7 % 30).astype(str))
    fit = jm.glmer(FORMULA, changed.sample(frac=1, random_state=0))
    assert fit.loglik == pytest.approx(logistic.loglik, abs=1e-6)
    np.testing.assert_allclose(fit.table()["statistic"][1:], logistic.table()["statistic"][1:], rtol=1e-4)
    np.testing.assert_allclose(fit.fitted.sort_index(), logistic.fitted, rtol=1e-4)


@pytest.mark.parametrize("labels", [("no", "yes"), (False, True)])
def test_labels_are_a_binary_response(binary, logistic, labels):
    data = binary.assign(y=np.array(labels)[binary["y"].astype(int)])
    fit = jm.glmer(FORMULA, data, "bernoulli")
    np.testing.assert_array_equal(fit.response, binary["y"])
    assert fit.loglik == fit.model.fit(data["y"]).loglik == fit.model.fit(fit.response).loglik == logistic.loglik
    assert f"Success: '{labels[1]}'" in fit.summary()


def test_cbind_and_proportions_agree(design):
    successes = jm.GLMM("cbind(y, n - y) ~ x + arm + (1 | g)", design).simulate(TRUTH, seed=4)[0]
    data = design.assign(y=successes, f=design["n"] - successes, share=(successes / design["n"]).round(3))
    by_weights = jm.GLMM("cbind(y, f) ~ x + arm + (1 | g)", design, weights="n")
    np.testing.assert_array_equal(by_weights.simulate(TRUTH, seed=4)[0], successes)
    empty = pd.concat([data, data[:2].assign(y=0, f=0)], ignore_index=True)
    one = jm.glmer("cbind(y, f) ~ x + arm + (1 | g)", empty)
    other = jm.glmer("share ~ x + arm + (1 | g)", data, weights="n")
    assert one.loglik == pytest.approx(other.loglik, abs=1e-9)
    assert one.nobs == 180
    assert "no trials" in one.notes[0]


def test_a_batch_equals_its_single_fits_and_flags_the_rest(logistic, design):
    model = logistic.model
    responses = model.simulate(TRUTH, 400, seed=5)
    responses[1], responses[2], responses[3, 0], responses[4] = 1, design["x"] > 0, 2, design["g"] % 3 == 0
    batch = model.fit_many(responses)
    assert np.flatnonzero(~batch.converged).tolist() == [1, 2, 3, 4]
    assert np.flatnonzero(batch.separated).tolist() == [2, 4]
    assert np.isnan(batch.coef[1:5]).all()
    for index in [0, 5, int(batch.singular.argmax())]:
        fit = model.fit(responses[index])
        assert (batch.loglik[index], batch.singular[index]) == (pytest.approx(fit.loglik, abs=1e-6), fit.singular)
        np.testing.assert_allclose([batch.coef[index], batch.se[index]], [fit.coef, fit.se], atol=1e-4)
    tests, truth = batch.tests(), np.array(list(TRUTH["coef"].values()))
    coverage = ((tests.lower < truth) & (truth < tests.upper))[batch.converged].mean(0)
    np.testing.assert_allclose(coverage, 0.95, atol=0.04)
    assert set(model.true_values(TRUTH)) == {*batch.names, *batch.parameters}


def test_datasets_with_their_own_predictors_and_rows(design, logistic):
    rng, model = np.random.default_rng(6), logistic.model
    covariates, observed = {"x": rng.normal(size=(3, 180))}, rng.random((3, 180)) < 0.97
    observed[2] = design["arm"] == "a"
    responses = model.simulate(TRUTH, 3, seed=6, covariates=covariates)
    batch = model.fit_many(np.where(observed, responses, np.nan), covariates=covariates, observed=observed)
    fit = jm.glmer(FORMULA, design.assign(x=covariates["x"][1], y=responses[1])[observed[1]])
    assert batch.converged.tolist() == [True, True, False]
    assert (batch.loglik[1], batch.nobs[1]) == (pytest.approx(fit.loglik, abs=1e-6), fit.nobs)
    np.testing.assert_allclose([batch.coef[1], batch.se[1]], [fit.coef, fit.se], atol=1e-4)


def test_simulation_has_the_stated_moments_however_it_is_split(design):
    model = jm.GLMM("y ~ 1 + (1 | g)", design, "negative binomial", offset=np.full(180, np.log(2)))
    params = {"coef": {"Intercept": 0.5}, "sd": {"g": 0.4}, "theta": 3}
    draws, mean = model.simulate(params, 1000, seed=7), 2 * np.exp(0.5 + 0.08)
    assert draws.mean() == pytest.approx(mean, rel=0.01)
    assert draws.var() == pytest.approx(mean + mean**2 * (np.exp(0.16) * (1 + 1 / 3) - 1), rel=0.04)
    np.testing.assert_array_equal(model.simulate(params, 5, seed=7, start=62), draws[62:67])


def test_boundaries_are_notes(design, capsys):
    fit = jm.glmer(FORMULA, design.assign(y=np.arange(180) % 3 + 2), "negative_binomial")
    assert (fit.converged, fit.singular, fit.theta, fit.params["sd"]) == (True, True, np.inf, {"g": 0.0})
    assert "Poisson" in fit.summary()
    assert fit.model.loglik(fit.params) == pytest.approx(fit.loglik, abs=1e-6)
    show(fit, as_json=True)
    assert json.loads(capsys.readouterr().out)["theta"] is None
    intervals = fit.confint("profile", ["sd[g]", "theta"])
    assert (intervals.loc["sd[g]", "lower"], intervals.loc["theta", "upper"]) == (0, np.inf)
    for changed in [{"sd": {"g": intervals.loc["sd[g]", "upper"]}}, {"theta": intervals.loc["theta", "lower"]}]:
        assert 2 * (fit.loglik - fit.model.loglik({**fit.params, **changed})) == pytest.approx(3.84, abs=0.1)


@pytest.mark.parametrize("log_mean", [12, 15])
def test_vast_counts_leave_the_errors_between_groups_those_of_a_normal_sample(design, log_mean):
    model = jm.GLMM(FORMULA, design, "negative_binomial")
    truth = {**TRUTH, "coef": {**TRUTH["coef"], "Intercept": log_mean}, "theta": np.inf}
    fits = [model.fit(y) for y in model.simulate(truth, 15, seed=11)]
    assert all(fit.converged for fit in fits)
    assert any(np.isfinite(fit.theta) for fit in fits)
    np.testing.assert_allclose([fit.se["arm[T.b]"] / fit.params["sd"]["g"] for fit in fits], (2 / 15) ** 0.5, rtol=2e-4)


def test_a_search_that_stops_at_a_false_zero_is_taken_up_again(logistic, monkeypatch):
    examine, calls = estimator.examine, []

    def stop_at_zero(search, prepared, best, *others):
        calls.append(best if calls else best._replace(zero_below=best.zero_below + np.inf))
        return examine(search, prepared, calls[-1], *others)

    monkeypatch.setattr(estimator, "examine", stop_at_zero)
    fit = logistic.model.fit()
    assert (len(calls), fit.converged, fit.singular) == (2, True, False)
    assert fit.loglik == pytest.approx(logistic.loglik, abs=1e-6)


def test_a_false_zero_that_cannot_be_left_has_no_standard_errors(logistic, monkeypatch):
    examine = estimator.examine

    def stay_at_zero(search, prepared, best, *others):
        return examine(search, prepared, best._replace(zero_below=best.zero_below + np.inf), *others)

    monkeypatch.setattr(estimator, "examine", stay_at_zero)
    with pytest.warns(jm.ConvergenceWarning):
        fit = logistic.model.fit()
    assert fit.table()[["se", "p", "lower"]].isna().all(axis=None)
    assert fit.anova()["p"].isna().all()


def test_the_search_and_the_hessian_share_their_compiled_code(logistic, monkeypatch):
    estimate, shapes = criterion._descend_lane, set()

    def record(*arguments):
        shapes.add(tuple(map(np.shape, jax.tree.leaves(arguments))))
        return estimate(*arguments)

    monkeypatch.setattr(criterion, "_descend_lane", record)
    logistic.model.fit()
    assert len(shapes) == 1


def test_separation_within_groups_is_named(binary, logistic):
    thresholds = np.random.default_rng(1).normal(size=30)[binary["g"]]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fit = logistic.model.fit(binary["x"] > thresholds)
    assert "separated within groups" in fit.notes[-1]
    assert not logistic.notes


def test_a_fit_pickles(logistic):
    copy = pickle.loads(pickle.dumps(logistic))
    assert copy.summary() == logistic.summary()
    assert copy.family is logistic.family


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: d["x"] > 0.2, {}, "separated: the term 'x'"),
        (lambda d: d["y"] * (d["arm"] == "b"), {}, "separated: the term 'arm'"),
        (lambda d: d["y"] * (d["arm"] == "b"), {"family": "poisson"}, "separated: the term 'arm'"),
        (lambda d: d["g"] % 3 == 0, {}, "separated by 'g'"),
        (lambda d: 0, {}, "single value 0"),
        (lambda d: "yes", {}, "single value 'yes'"),
        (lambda d: d["y"] + 1, {}, "is 2 in row .* 0 or 1"),
        (lambda d: d["y"] / 2, {}, "trials as weights"),
        (lambda d: (d["g"] % 3).astype(str), {}, "two levels, but 'y' has 3"),
        (lambda d: d["y"] - 1, {"family": "poisson"}, "is -1 in row .* negative"),
        (lambda d: d["y"] + 0.5, {"family": "poisson"}, "whole number"),
        (lambda d: d["n"], {"weights": "n"}, "more successes than trials"),
        (lambda d: d["y"] * 0.44, {"weights": "n"}, "not a whole number"),
        (lambda d: d["y"], {"weights": "exposure"}, "numbers of trials"),
        (lambda d: d["y"], {"family": "poison"}, "Did you mean 'poisson'"),
        (lambda d: d["y"], {"family": "poisson", "link": "logit"}, "no link 'logit'"),
        (lambda d: d["y"], {"nagq": 0}, "nagq must be"),
    ],
)
def test_bad_input_names_its_cause(binary, change, options, message):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.glmer(FORMULA, binary.assign(y=change(binary)), **options)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("cbind(n, 4 - n) ~ x + (1 | g)", {}, "more successes than trials"),
        ("cbind(exposure, n) ~ x + (1 | g)", {}, "'exposure' must be whole"),
        ("cbind(y, m) ~ x + (1 | g)", {}, "no column 'm'"),
        ("cbind(y, n) ~ x + (1 | g)", {"family": "poisson"}, "needs family='binomial'"),
        ("y ~ x + (1 | g) + (1 | n)", {"nagq": 500}, "at most 177"),
        ("y ~ x + (1 | exposure)", {}, "one binary response in every level"),
    ],
)
def test_bad_models_name_their_cause(binary, formula, options, message):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.glmer(formula, binary, **options)


def test_factors_with_the_same_groups_are_pointed_out(binary):
    with pytest.warns(DataWarning, match="'g' has the same groups"):
        jm.GLMM("y ~ x + (1 | g/arm)", binary)
    assert not jm.GLMM("y ~ x + (1 | arm/g)", binary).notes
