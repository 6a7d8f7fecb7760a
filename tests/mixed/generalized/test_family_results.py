"""What a fit of the further families offers, against closed forms and plain integrals."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxmix as jm
from jaxmix.errors import ModelError

GROUP, PLACE = np.divmod(np.arange(240), 8)
ROWS = pd.DataFrame({"g": GROUP, "x": np.linspace(-1, 1, 8)[PLACE], "arm": np.array(["a", "b"])[GROUP % 2]})
NEW = pd.DataFrame({"g": [3, 99], "x": [0.5, -0.5], "arm": ["b", "a"]})
LABELS = ["low", "mid", "high", "top"]
NODES, WEIGHTS = special.roots_hermitenorm(60)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


@pytest.fixture(scope="module")
def amounts():
    model = jm.GLMM("y ~ x + (1 | g)", ROWS, "lognormal", nagq=1, zero="~ arm + (1 | g)", dispersion="~ x")
    params = {
        "coef": {"Intercept": 1.0, "x": 0.5},
        "sd": {"g": 0.5},
        "zero_coef": {"Intercept": -1.0, "arm[T.b]": 0.8},
        "zero_sd": {"g": 1.2},
        "dispersion_coef": {"Intercept": -0.5, "x": 0.3},
    }
    return model.fit(model.simulate(params, seed=1)[0])


@pytest.fixture(scope="module")
def ratings():
    planned = jm.GLMM("y ~ x + arm + (1 | g)", ROWS, "ordinal", categories=LABELS)
    params = {"coef": {"x": 1.0, "arm[T.b]": 0.7}, "sd": {"g": 1.0}, "cutpoints": [-1.0, 0.3, 1.5]}
    labels = np.array(LABELS)[planned.simulate(params, seed=2)[0].astype(int) - 1]
    return jm.glmer("y ~ x + arm + (1 | g)", ROWS.assign(y=labels), "ordinal", categories=LABELS)


def parts_at(fit, x):
    """η, the logit of a zero and σ of `NEW` without random effects, and the two variances."""
    values = fit.values_at(x[None])
    named = {name: own[0] for name, own in fit.estimands_at(x[None]).items()}
    eta, zero = values.coef[0] @ [[1, 1], NEW["x"]], values.zero[0] @ [[1, 1], NEW["arm"] == "b"]
    return eta, zero, np.exp(values.dispersion[0] @ [[1, 1], NEW["x"]]), named["sd[g]"], named["zero_sd[g]"]


def delta_method(fit, function):
    steps = 1e-4 * np.diag(fit.local.scale)
    slopes = np.array([(function(fit.local.x + h) - function(fit.local.x - h)) / (2 * h.sum()) for h in steps])
    return np.sqrt(np.einsum("i...,ij,j...->...", slopes, fit.local.vcov, slopes))


@pytest.mark.slow
def test_each_part_is_predicted(amounts):
    eta, zero, sigma, *_ = parts_at(amounts, amounts.local.x)
    eta = eta + np.array([amounts.ranef["g"].loc[3, "Intercept"], 0])
    zero = zero + np.array([amounts.zero_ranef["g"].loc[3, "Intercept"], 0])
    expected = {"conditional": np.exp(eta + sigma**2 / 2), "zero": special.expit(zero), "dispersion": sigma}
    for part, values in {**expected, None: expected["conditional"] * (1 - expected["zero"])}.items():
        np.testing.assert_allclose(amounts.predict(NEW, part=part), values)
    np.testing.assert_allclose(amounts.predict(NEW, scale="link"), eta)
    np.testing.assert_allclose(amounts.predict(NEW[["arm", "g"]], part="zero", random="g", scale="link"), zero)
    np.testing.assert_allclose(amounts.predict(), amounts.fitted)
    assert amounts.predict(NEW.assign(arm=[None, "a"])).isna().tolist() == [True, False]
    with pytest.raises(ModelError, match="no part 'categories'"):
        amounts.predict(part="categories")


def test_the_population_mean_integrates_both_parts(amounts):
    def mean(x):
        eta, zero, sigma, sd, zero_sd = parts_at(amounts, x)
        return np.exp(eta + (sigma**2 + sd**2) / 2) * (special.expit(-zero[:, None] - zero_sd * NODES) @ WEIGHTS)

    found = amounts.predict(NEW, average=True, interval="confidence")
    np.testing.assert_allclose(found["estimate"], mean(amounts.local.x), rtol=1e-8)
    plain = amounts.predict(NEW, average=True, interval="confidence", df="asymptotic")
    np.testing.assert_allclose(plain["se"], delta_method(amounts, mean), rtol=1e-5)
    means = amounts.emmeans("arm", at={"x": 0.5}, scale="response", average=True).means
    np.testing.assert_allclose(means.loc["b", found.columns], found.iloc[0], rtol=1e-7)
    ahead, behind = (amounts.predict(NEW.assign(x=x), random=False)[0] for x in (0.5001, 0.4999))
    slopes = amounts.emtrends("arm", var="x", at={"x": 0.5}, scale="response").means
    assert slopes.loc["b", "estimate"] == pytest.approx((ahead - behind) / 2e-4, rel=1e-6)
    odds = pickle.loads(pickle.dumps(amounts.emmeans("arm", part="zero"))).contrast(scale="ratio")
    assert odds["estimate"].item() == pytest.approx(np.exp(amounts.zero_coef["arm[T.b]"]))


def test_a_prediction_interval_holds_its_share_of_a_new_group(amounts):
    eta, zero, sigma, sd, zero_sd = parts_at(amounts, amounts.local.x)
    spread = np.sqrt(sigma**2 + sd**2 + delta_method(amounts, lambda x: parts_at(amounts, x)[0]) ** 2)[1]
    found = amounts.predict(NEW, interval="prediction", level=0.8).iloc[1]
    above = special.expit(-zero[1] - zero_sd * NODES) @ WEIGHTS * stats.norm.sf(np.log(found["upper"]), eta[1], spread)
    assert (found["lower"], above) == (0, pytest.approx(0.1, abs=0.005))


def test_the_summary_and_its_kin_have_every_part(amounts):
    text, plain = str(amounts.summary()), json.loads(json.dumps(amounts.to_dict()))
    assert all(part in text for part in ["Hurdle: ~ arm + (1 | g)", "Random effects of the zero part", "Log of phi"])
    assert plain["zero_se"] == amounts.zero_se.to_dict()
    assert "arm[T.b]" in str(jm.table([amounts]))
    assert str(pickle.loads(pickle.dumps(amounts)).summary()) == text
    assert amounts.check_residuals()["p"].min() > 0.01
    with pytest.raises(ModelError, match="Use emmeans"):
        amounts.to_marginaleffects()


def test_categories_have_probabilities_with_intervals(ratings):
    def shares(x):
        named = {name: own[0] for name, own in ratings.estimands_at(x[None]).items()}
        cuts = np.array([named[f"cutpoint[{name}]"] for name in ratings.cutpoints.index])
        below = special.expit(cuts[:, None] - 0.5 * named["x"] - named["arm[T.b]"] - named["sd[g]"] * NODES) @ WEIGHTS
        return np.diff(below, prepend=0, append=1)

    found = ratings.predict(NEW, average=True, interval="confidence").loc[0]
    assert found.index.tolist() == LABELS == ratings.predict(NEW).columns.tolist()
    np.testing.assert_allclose(found["estimate"], shares(ratings.local.x), rtol=1e-8)
    plain = ratings.predict(NEW, average=True, interval="confidence", df="asymptotic").loc[0]
    np.testing.assert_allclose(plain["se"], delta_method(ratings, shares), rtol=1e-5)
    means = ratings.emmeans("arm", at={"x": 0.5}, scale="response", average=True).means
    np.testing.assert_allclose(means.xs("b", level="arm")[found.columns], found, rtol=1e-7)
    np.testing.assert_allclose(ratings.predict() @ np.arange(1, 5), ratings.fitted)
    latent = ratings.emmeans("arm").contrast()
    np.testing.assert_allclose(latent[["estimate", "se"]].iloc[0], ratings.table().loc["arm[T.b]", ["estimate", "se"]])
    assert "opposite of that in the marginalized model" in str(ratings.summary())


def test_a_fitted_groups_error_is_that_of_the_joint_posterior(ratings):
    """Of the coefficients, cutpoints and effects together, by the dense Hessian at the estimated variance."""
    x, y, variance = ratings.design.x, ratings.response.astype(int), ratings.varcorr["g"].iloc[0, 0]
    ends = np.array([-np.inf, *ratings.cutpoints, np.inf])
    below, above = (special.expit(ends[k] - ratings.linear_predictor) for k in (y - 1, y))
    effects, places = np.column_stack([x, np.eye(30)[GROUP]]), np.eye(5)[:, 1:4]
    hessian, gap = np.diag([0, 0, *[1 / variance] * 30, 0, 0, 0]), np.exp(ends[y - 1] - ends[y])
    for rows, weights in [
        (np.hstack([-effects, places[y - 1]]), below * (1 - below)),
        (np.hstack([-effects, places[y]]), above * (1 - above)),
        (np.hstack([0 * effects, places[y] - places[y - 1]]), gap / (1 - gap) ** 2),
    ]:
        hessian += rows.T * weights @ rows
    lowest = np.concatenate([-effects[0], [1, 0, 0]])
    found = ratings.predict(part="categories", scale="link", interval="confidence")["se"].iloc[0]
    # The fit's errors also allow for the estimated variance, which adds a little.
    assert found == pytest.approx(np.sqrt(lowest @ np.linalg.solve(hessian, lowest)), rel=0.02)


@pytest.mark.slow
def test_freeing_a_lone_factor_gives_each_level_its_own_shares(ratings):
    data = ratings.model.rows.frame
    fit, counts = jm.glmer("y ~ arm", data, "ordinal", categories=LABELS), pd.crosstab(data["arm"], data["y"])
    saturated = (counts * np.log(counts.div(counts.sum(axis=1), axis=0))).to_numpy().sum()
    test = fit.proportional_odds_test().loc["arm"]
    assert (test["df"], test["statistic"]) == (2, pytest.approx(2 * (saturated - fit.loglik), abs=1e-6))


@pytest.mark.slow
def test_influence_is_a_refit_without_the_group(ratings):
    found = ratings.influence(levels=[4]).iloc[0]
    data = ratings.model.rows.frame
    refit = jm.glmer(ratings.formula, data[data["g"] != 4], "ordinal", categories=LABELS)
    change = ratings.coef - refit.coef
    assert found["cooks_distance"] == pytest.approx(change @ np.linalg.solve(ratings.vcov, change) / 2, rel=1e-2)
    assert found["cutpoint[low|mid]"] == pytest.approx(refit.cutpoints["low|mid"], abs=1e-3)


def test_excess_zeros_are_found():
    rng = np.random.default_rng(3)
    model = jm.GLMM("y ~ x + (1 | g)", ROWS, "poisson", nagq=1)
    counts = model.simulate({"coef": {"Intercept": 1.0, "x": 0.5}, "sd": {"g": 0.5}}, seed=3)[0]
    plain, inflated = (model.fit(y).check_residuals().loc["zeros"] for y in (counts, counts * (rng.random(240) > 0.2)))
    assert plain["statistic"] == (counts == 0).sum()
    assert inflated["p"] < 0.01 < plain["p"]


STUDY = """
replicates = 30
tests = ["x"]
lrt = [{ smaller = "plain", larger = "inflated" }]
design = { layout = "nested", factors = { g = 30 }, repeats = 8 }
covariates = { x = { distribution = "normal" } }
model = { type = "glmm", formula = "y ~ x", family = "poisson", zero = "~ 1" }
candidates = { inflated = {}, plain = { zero = "~ 0" } }
params = { coef = { Intercept = 1.0, x = 0.5 }, zero_coef = { Intercept = -1.0 } }
"""


@pytest.mark.slow
def test_a_study_file_states_a_zero_part(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    result = jm.study(tmp_path / "study.toml")
    assert (result.power["power"] == 1).all() and len(result.power) == 3
    slope = result.estimates.query("model == 'inflated' and term == 'x'").iloc[0]
    assert abs(slope["bias"]) < 3 * slope["bias_mcse"]


@pytest.mark.slow
def test_the_command_line_takes_categories_and_parts(ratings, run_cli, tmp_path):
    ratings.model.rows.frame.to_csv(path := tmp_path / "ratings.csv", index=False)
    printed = run_cli("fit", path, "y ~ x", "--family", "ordinal", "--categories", ",".join(LABELS), "--json")
    assert list(json.loads(printed.stdout)["cutpoints"]) == ["low|mid", "mid|high", "high|top"]
    assert "has no zeros" in run_cli("fit", path, "I(g + 1) ~ x", "--family", "poisson", "--zero", "~ arm").stderr


def test_a_hurdles_zero_part_has_the_tests_of_a_binary_model(amounts):
    binary = jm.glmer("zero ~ arm + (1 | g)", ROWS.assign(zero=amounts.response == 0), nagq=1)
    for options in ({}, {"df": "asymptotic"}, {"df": "asymptotic", "cluster": "g"}):
        pd.testing.assert_frame_equal(amounts.part_table("zero", **options), binary.table(**options), rtol=2e-3)
    interval = amounts.confint(parameters="zero[arm[T.b]]").iloc[0]
    np.testing.assert_allclose(interval, binary.confint().iloc[1], rtol=2e-3)
    robust = f"{amounts.part_table('dispersion', cluster='g').loc['x', 'se']:.4f}"
    assert robust in str(amounts.summary(cluster="g")) and robust not in str(amounts.summary())


def test_a_cutpoint_has_the_degrees_of_freedom_of_the_groups(ratings):
    cutpoints = ratings.part_table("cutpoints")
    assert cutpoints["df"].between(25, 60).all()
    assert (cutpoints["se"] / ratings.cutpoints_se).between(1.01, 1.05).all()


def test_the_note_says_to_which_end_a_zero_probability_runs(amounts):
    for end, in_arm_b in {"one": 0.0, "zero": amounts.response + 1}.items():
        fit = amounts.model.fit(np.where(ROWS["arm"] == "b", in_arm_b, amounts.response))
        assert fit.singular and f"runs to {end} in some rows" in " ".join(fit.notes)
        assert np.isfinite(fit.table()["p"]).all()
