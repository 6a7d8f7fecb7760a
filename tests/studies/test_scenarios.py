"""Grids, covariates, lost rows, generators, pilots and other families."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxmix as jm
from jaxmix.numerics.streams import stream_key
from jaxmix.studies import recipes
from jaxmix.studies.covariates import Covariate
from jaxmix.studies.loss import read_loss
from jaxmix.studies.specification import specify
from tests.studies.toy import Line, line_study

VARYING = {"covariates": {"x": "normal"}, "missing": {"at_random": 0.2}}


def test_datasets_do_not_depend_on_chunks_threads_or_the_rest_of_the_grid(monkeypatch):
    whole = jm.study(line_study(**VARYING)).replicates()
    monkeypatch.setenv("JAXMIX_THREADS", "5")
    pd.testing.assert_frame_equal(jm.study(line_study(**VARYING), chunk=7).replicates(), whole, check_exact=True)
    alone = jm.study(line_study(**VARYING, grid={"n": [30], "slope": [0.5]}, replicates=50)).replicates()
    np.testing.assert_array_equal(alone["estimate[x]"], whole.query("scenario == 3")["estimate[x]"][:50])
    assert whole["estimate[x]"].is_unique
    assert not jm.study(line_study(**VARYING, seed=4)).replicates()["estimate[x]"].isin(whole["estimate[x]"]).any()


def test_a_replicate_drawn_again_is_the_one_that_was_fitted():
    result = jm.study(line_study(**VARYING))
    data, row = result.dataset(3, 123), result.replicates(3).iloc[123]
    assert len(data) == row["nobs"] < 30
    assert data["x"] @ data["y"] / (data["x"] @ data["x"]) == pytest.approx(row["estimate[x]"])


def test_tied_and_derived_variables_and_merged_twins():
    grid = {"arm": [{"n": 10, "name": "small"}, {"n": 20, "name": "large"}], "base": [0, 0.1], "times": [1, 3]}
    result = jm.study(line_study(grid=grid, derived={"slope": "base * times", "rows": "2 * n"}, replicates=5))
    assert result.scenarios["slope"].tolist() == [0, 0.1, 0.3] * 2
    assert result.scenarios["name"].tolist() == ["small"] * 3 + ["large"] * 3
    assert result.scenarios["rows"].tolist() == [20] * 3 + [40] * 3


def test_covariates_are_drawn_for_each_level():
    design = jm.layouts.longitudinal(10, 3)
    age = Covariate("age", {"distribution": "normal", "mean": 50, "sd": 5, "per": "subject"}, design).draw(4000, 0, 0)
    assert (age.reshape(-1, 10, 3).std(axis=2) < 1e-12).all()
    assert (age.mean(), age.std()) == pytest.approx((50, 5), abs=0.1)
    arm = Covariate("arm", {"distribution": "shuffle", "values": ["b", "a"], "per": "subject"}, design)
    assert ((arm.draw(50, 0, 0) == "a").sum(axis=1) == 15).all()
    assert list(arm.example(0).categories) == ["b", "a"]


def test_dropout_is_for_good_and_follows_the_previous_response():
    design = jm.layouts.longitudinal(50, 4).sample(frac=1, random_state=0)
    y = np.random.default_rng(0).integers(0, 2, (2000, 200)).astype(float)
    kept = read_loss(design, dropout=0.1, slope=1.5).observed(y.T, stream_key(0), 0).T
    order = np.argsort(design.index)
    kept, y = kept[:, order].reshape(-1, 4), y[:, order].reshape(-1, 4)
    assert kept[:, 0].all()
    assert (kept[:, 1:] <= kept[:, :-1]).all()
    for previous in (0, 1):
        at_risk = kept[:, :-1] & (y[:, :-1] == previous)
        hazard = special.expit(special.logit(0.1) + 1.5 * previous)
        assert 1 - kept[:, 1:][at_risk].mean() == pytest.approx(hazard, abs=0.005)


def test_a_generator_gives_responses_covariates_and_rows():
    def skewed(rng, design, slope):
        x = rng.uniform(1, 2, len(design))
        return {"y": slope * x + rng.exponential(size=len(x)) - 1, "x": x, "observed": np.arange(len(x)) > 0}

    arguments = line_study(generator=skewed, params=None, truth={"x": "$slope"})
    result = jm.study(arguments)
    slopes = result.estimates.query("term == 'x'")
    assert (slopes["bias"].abs() < 4 * slopes["bias_mcse"]).all()
    assert result.estimates.query("term == 'sigma'")["bias"].isna().all()
    assert result.dataset(0, 5)["x"].between(1, 2).sum() == 9
    pd.testing.assert_frame_equal(jm.study(arguments, chunk=11).replicates(), result.replicates())


@pytest.mark.slow
def test_a_generator_s_gaps_are_missing_and_an_empty_cell_fails_only_its_terms():
    def gappy(rng, design):
        y, case = rng.normal(size=60) + rng.normal(size=10)[design["g"].cat.codes], rng.integers(4)
        y[rng.integers(60)] = np.inf if case == 0 else np.nan
        return np.where((case == 1) & (design["b"].cat.codes == 0), np.nan, y)

    design = jm.layouts.crossed({"g": 10, "a": 2, "b": 3})
    result = jm.study(design=design, model="y ~ a + b + (1 | g)", generator=gappy, replicates=24, seed=1)
    rows = result.replicates()
    infinite, absent = (~rows["converged"]).sum(), (rows["nobs"] <= 40).sum()
    assert 0 < infinite == result.reasons["failed"].item() and absent and "not finite" in str(result.summary())
    for table in (result.power, result.estimates.head(4)):
        assert (table["failed"] - infinite).tolist() == [absent, 0, absent, absent]
    one = rows[rows["nobs"] == 59].iloc[0]
    assert jm.lmer("y ~ a + b + (1 | g)", result.dataset(0, one["replicate"])).loglik == pytest.approx(one["loglik"])


def test_a_gap_leaves_the_dropout_of_other_subjects_as_it_is():
    design = jm.layouts.longitudinal(5, 3)
    loss, y = read_loss(design, dropout=0.5, slope=1.0), np.zeros((15, 1))
    y[0] = np.nan
    np.testing.assert_allclose(loss.hazard.survival(y)[3:, 0], [1, 0.5, 0.25] * 4)


def test_a_true_model_of_another_family_lends_no_true_values():
    arguments = {
        "design": jm.layouts.longitudinal(12, 4, between={"x": [-1, 1]}),
        "model": "y ~ x + (1 | subject)",
        "params": {"coef": {"Intercept": 0, "x": 0}, "sd": {"subject": 2.0}, "sigma": 1.0},
        "candidates": {"ignoring subjects": Line},
    }
    assert jm.study(arguments).power["kind"].item() == "rejections"
    power = jm.study(arguments, truth={"x": 0}).power.iloc[0]
    assert power["kind"] == "type I error"
    assert power["power"] > 0.2


def test_a_true_value_can_be_stated_for_one_candidate():
    result = jm.study(line_study(candidates={"a": {}, "b": {}}, truth={"b": {"x": 7}, "sigma": 2}, replicates=5))
    assert result.estimates.query("scenario == 3")["true"].tolist() == [0.5, 2, 7, 2]


def test_a_link_decides_whether_coefficients_mean_the_same_however_it_was_stated():
    design, formula = jm.layouts.longitudinal(12, 4), "y ~ time + (1 | subject)"
    unstated, logit, probit = (jm.GLMM(formula, design, link=link) for link in [None, "logit", "probit"])
    assert recipes.shares_parameters({}, {"link": "logit"}, (unstated, logit))
    assert not recipes.shares_parameters({}, {}, (unstated, probit))


def test_a_dataset_keeps_nothing_of_a_response_that_the_design_held():
    design = jm.layouts.longitudinal(12, 4).assign(sick=1.0, well=np.arange(48.0))
    drawn = np.arange(48.0)[None] // 2
    counts = recipes.with_response(design, drawn, jm.GLMM("cbind(sick, well) ~ time + (1 | subject)", design), {})
    np.testing.assert_array_equal(counts["sick"], drawn[0])
    np.testing.assert_array_equal(counts["sick"] + counts["well"], design["well"] + 1)
    logged = recipes.with_response(design, drawn, jm.LMM("log(sick) ~ time + (1 | subject)", design), {})
    assert "log(sick)" in logged and "sick" not in logged
    values = np.random.default_rng(0).normal(size=(4, 48))
    pilot = design.assign(sick=values[0], well=values[1])
    model = jm.Mediation(pilot, x="time", m="sick", y="well", method="sobel")
    np.testing.assert_array_equal(recipes.with_response(pilot, values[2:], model, {})[["sick", "well"]].T, values[2:])


def test_polynomials_that_shrink_with_the_design_are_refused():
    arguments = {
        "design": {"layout": "longitudinal", "subjects": "$n", "times": 4},
        "model": "y ~ poly(time, 2) + (1 | subject)",
        "grid": {"n": [12, 24]},
    }
    terms = jm.LMM(arguments["model"], jm.layouts.longitudinal(12, 4)).names
    with pytest.raises(jm.ModelError, match=r"poly\(time, 2\) is scaled by the number of rows.*raw = TRUE"):
        jm.study(arguments, params={"coef": dict.fromkeys(terms, 1), "sd": {"subject": 1}, "sigma": 1})
    recipes.check_suits_any_size({"formula": "y ~ poly(time, 2, raw = TRUE)"}, jm.layouts.longitudinal(12, 4))


def test_copied_schools_get_classes_of_their_own_and_share_their_raters():
    pilot = jm.layouts.nested({"school": 3, "room": 2}, repeats=2).assign(rater=[1, 2] * 6)
    stated = {
        "design": {"layout": "extend", "data": pilot, "along": "school", "size": 9},
        "model": "y ~ 1 + (1 | school) + (1 | room) + (1 | rater)",
        "params": {},
    }
    design = recipes.build_design(specify(stated, Path()).scenarios[0].design)
    assert design.nunique().tolist() == [9, 18, 2]
    assert (design.groupby("room")["school"].nunique() == 1).all()


def test_reml_candidates_with_different_fixed_effects_are_compared_by_ml():
    formulas = {"null": "y ~ 1 + (1 | subject)", "full": "y ~ treated + (1 | subject)"}
    result = jm.study(
        design=jm.layouts.longitudinal(12, 4, between={"treated": [0, 1]}),
        model=formulas["null"],
        params={"coef": {"Intercept": 0}, "sd": {"subject": 1.0}, "sigma": 1.0},
        candidates=formulas,
        criteria=["AIC", "cAIC"],
        lrt={"smaller": "null", "larger": "full"},
        replicates=20,
    )
    data, rows = result.dataset(0, 7), result.replicates().query("replicate == 7")
    fits = [jm.lmer(formula, data) for formula in formulas.values()]
    criteria = ["AIC", "cAIC"]
    np.testing.assert_allclose(rows[criteria], jm.compare(*fits, criteria=criteria)[criteria], atol=1e-5)
    np.testing.assert_allclose(rows["loglik"], [fit.loglik for fit in fits], atol=1e-5)
    assert rows["p[LRT against null]"].iloc[1] == pytest.approx(jm.lrt(*fits).p, abs=1e-5)
    assert "refitted by ML" in result.summary()
    assert result.power.query("term == 'treated'")["kind"].item() == "type I error"


def test_a_stated_boundary_is_tested_against_the_mixture():
    result = jm.study(
        design=jm.layouts.crossed({"a": 8, "b": 8}, repeats=5),
        model="y ~ 1 + (1 | a)",
        params={"coef": {"Intercept": 0}, "sd": {"a": 1.0}, "sigma": 1.0},
        candidates={"a": {}, "both": "y ~ 1 + (1 | a) + (1 | b)"},
        lrt={"smaller": "a", "larger": "both", "boundary": True},
        tests=False,
        replicates=4000,
    )
    rows = result.replicates().pivot(index="replicate", columns="model")
    statistic = 2 * (rows["loglik"]["both"] - rows["loglik"]["a"])
    assert result.power["power"].item() == pytest.approx((statistic > 2.705543).mean())
    assert 0.025 < result.power["power"].item() < 0.06


def test_a_pilot_gives_the_model_the_parameters_and_the_design(tmp_path):
    pilot = jm.lmer("Reaction ~ Days + (1 | Subject)", jm.dataset("sleepstudy"))
    arguments = {
        "design": {"layout": "extend", "along": "Subject", "size": "$subjects"},
        "params": {"coef": {"Days": 2.0}},
        "grid": {"subjects": [9, 18]},
        "replicates": 200,
    }
    result = jm.study(arguments, pilot=pilot)
    true = result.estimates.query("subjects == 9").set_index("term")["true"]
    assert true[["Intercept", "Days", "sigma"]].tolist() == pytest.approx([pilot.coef["Intercept"], 2.0, pilot.sigma])
    assert result.scenarios["n_obs"].tolist() == [90, 180]
    assert jm.study(pilot=pilot, replicates=5).scenarios["n_obs"].item() == 180

    jm.dataset("sleepstudy").to_csv(tmp_path / "pilot.csv", index=False)
    from_file = jm.study(arguments, pilot=tmp_path / "pilot.csv", model=pilot.model.formula)
    pd.testing.assert_frame_equal(from_file.power, result.power)


def test_a_weighted_pilot_never_loses_its_weights_silently():
    data = jm.dataset("sleepstudy").assign(w=lambda frame: frame["Days"] + 1.0)
    pilot = jm.lmer("Reaction ~ Days + (1 | Subject)", data, weights="w")
    result = jm.study(pilot=pilot, replicates=3, tests=False)
    refitted = pilot.model.fit(result.dataset(0, 1)["Reaction"])
    assert result.replicates()["loglik"][1] == pytest.approx(refitted.loglik)
    with pytest.raises(jm.ModelError, match="Give model as a dict"):
        jm.study(pilot=pilot, design={"layout": "extend", "along": "Subject", "size": 30})


@pytest.mark.slow
def test_a_generalized_pilot_serves_as_the_truth_for_a_marginalized_candidate():
    design, formula = jm.layouts.longitudinal(40, 4, between={"treated": [0, 1]}), "y ~ treated + (1 | subject)"
    y = jm.GLMM(formula, design).simulate({"coef": {"Intercept": -0.5, "treated": 1}, "sd": {"subject": 2}})[0]
    pilot = jm.glmer(formula, design.assign(y=np.where(y, "yes", "no")))
    result = jm.study(
        pilot=pilot,
        design={"layout": "extend", "along": "subject", "size": 44},
        candidates={"conditional": {}, "marginal": {"type": "mrem", "formula": "y ~ treated", "group": "subject"}},
        criteria="BIC",
        replicates=16,
    )
    slopes = result.estimates.query("term == 'treated'")
    np.testing.assert_array_equal(slopes["true"], [pilot.coef["treated"], np.nan])
    # With one binary predictor, the two models are the same likelihood in other parameters.
    rows = result.replicates().pivot(index="replicate", columns="model")
    np.testing.assert_allclose(rows["BIC"]["marginal"], rows["BIC"]["conditional"], atol=1e-3)
    assert (rows["estimate[treated]"]["marginal"].abs() < rows["estimate[treated]"]["conditional"].abs()).all()


def test_mixed_models_take_fresh_covariates_and_dropout():
    formula = "y ~ time + age + arm + (1 | subject)"
    result = jm.study(
        design=jm.layouts.longitudinal(16, 4),
        covariates={
            "age": {"distribution": "normal", "per": "subject"},
            "arm": {"distribution": "shuffle", "values": ["placebo", "drug"], "per": "subject"},
        },
        missing={"dropout": 0.2, "slope": 0.5},
        model=formula,
        params={"coef": {"Intercept": 0, "time": 0.3, "age": 1, "arm[T.drug]": 0.5}, "sd": {"subject": 1}, "sigma": 1},
        replicates=400,
    )
    fit, row = jm.lmer(formula, result.dataset(0, 399)), result.replicates().iloc[399]
    assert fit.nobs == row["nobs"] < 64
    assert fit.table()["p"].tolist() == pytest.approx([row[f"p[{term}]"] for term in fit.coef.index], abs=1e-4)
    coefficients = result.estimates.dropna(subset="coverage")
    assert (coefficients["bias"].abs() < 4 * coefficients["bias_mcse"]).all()


@pytest.mark.parametrize(("along", "size", "rows"), [("id", 60, 180), ("time", 4, 160)])
def test_a_marginalized_pilot_is_extended(along, size, rows):
    rng = np.random.default_rng(1)
    data = jm.layouts.crossed({"id": list(range(40)), "time": [0, 1, 2]})
    data["y"] = np.where(rng.normal(size=40).repeat(3) + rng.normal(size=120) > 0, "yes", "no")
    pilot = jm.mrem("y ~ time", data, "id", "time")
    result = jm.study(pilot=pilot, design={"layout": "extend", "along": along, "size": size}, replicates=4)
    grown = result.dataset(0, 0)
    assert (len(grown), grown[along].nunique(), grown["time"].dtype.kind) == (rows, size, "f")
    assert result.estimates.set_index("term").loc["time", "true"] == pytest.approx(pilot.coef["time"])
    assert result.fits["failed"].item() == 0


def test_a_row_that_draws_a_weight_of_zero_is_lost():
    model = {"formula": "y ~ time + (1 | subject)", "weights": "w"}
    result = jm.study(
        design=jm.layouts.longitudinal(12, 5),
        model=model,
        covariates={"w": {"distribution": "poisson", "mean": 1.5}},
        params={"coef": {"Intercept": 0, "time": 1}, "sd": {"subject": 1}, "sigma": 1},
        replicates=3,
    )
    data, row = result.dataset(0, 2), result.replicates().iloc[2]
    assert row["nobs"] == (data["w"] > 0).sum() < 60
    assert row["loglik"] == pytest.approx(jm.lmer(data=data, **model).loglik, abs=1e-7)
