"""Which values of the exposure are compared by default, in every interface."""

import json

import numpy as np
import pytest

import jaxmix as jm

OPTIONS = {"x": "x", "m": "m", "y": "y", "interaction": True, "method": "sobel"}
PARAMS = {"coef": {"m": {"x": 0.05}, "y": {"x": 0.0, "m": -1.1, "x:m": 0.03}}, "sigma": 1.0}


@pytest.mark.parametrize(("control", "treated"), [(-1, 1), (1, 2), (10, 250)])
def test_two_values_are_compared_however_they_are_coded(data, ols, control, treated):
    fit = jm.mediate(data.assign(x=np.where(data.x, treated, control)), **OPTIONS)
    untreated, arms = data[data.x == 0], data.groupby("x")[["m", "y"]].mean().diff().iloc[1]
    assert fit.coef["indirect_control"] == pytest.approx(arms["m"] * ols(untreated.y, untreated.m)[0][1])
    assert fit.coef["total"] == pytest.approx(arms["y"])
    np.testing.assert_allclose(fit.sensitivity(0.0).table["estimate"].iloc[0], fit.coef["indirect"])
    batch = fit.model.fit_many(fit.response[None])
    np.testing.assert_allclose(batch.coef[0], fit.coef)
    for result in [fit, batch, fit.sensitivity()]:
        assert f"x = {treated} against {control}, its two values" in result.summary()


def test_other_exposures_are_compared_over_one_unit_around_their_mean(data):
    model, mean = jm.Mediation({"x": data.c}, **OPTIONS), data.c.mean()
    truth = model.true_values(PARAMS)
    assert truth["indirect_control"] == pytest.approx(0.05 * (-1.1 + 0.03 * (mean - 0.5)))
    assert truth["indirect"] == pytest.approx(0.05 * (-1.1 + 0.03 * mean))
    fit = model.fit(model.simulate(PARAMS)[0])
    assert fit.model.true_values(fit.params) == pytest.approx(fit.coef.to_dict())
    assert f"x = {mean + 0.5:.6g} against {mean - 0.5:.6g}, one unit around its mean" in fit.summary()


def test_a_study_with_fresh_exposures_covers_its_true_value_and_says_what_it_compares():
    result = jm.study(
        design={"layout": "independent", "rows": 160},
        covariates={"x": {"distribution": "normal", "mean": 50, "sd": 10}},
        model={"type": "mediation", **OPTIONS, "method": "monte_carlo", "draws": 1000},
        params=PARAMS,
        replicates=1000,
        seed=1,
    )
    row = result.estimates.set_index("term").loc["indirect"]
    assert row["true"] == pytest.approx(0.02, abs=0.004) and row["coverage"] == pytest.approx(0.95, abs=0.025)
    assert "one unit around its mean" in " ".join(result.summary().split())


def test_a_default_that_the_exposures_do_not_cover_is_pointed_out(data):
    with pytest.warns(jm.DataWarning, match="Give x_values"):
        jm.Mediation({"x": data.c / 1000}, **OPTIONS)
    for planned, drawn in [(data.x, data.c), (data.c, 2 * data.x - 1)]:
        with pytest.raises(jm.ModelError, match="unlike those of the model's data"):
            jm.Mediation({"x": planned}, **OPTIONS).fit_many(np.ones((1, 160, 2)), covariates={"x": [drawn]})


def test_the_command_compares_the_same_values(data, tmp_path, run_cli):
    data.assign(x=2 * data.x - 1).to_csv(tmp_path / "trial.csv", index=False)
    done = run_cli(
        "mediate",
        tmp_path / "trial.csv",
        *["-x", "x", "-m", "m", "-y", "y", "--interaction", "--method", "sobel", "--json"],
    )
    result = json.loads(done.stdout)
    assert result["exposure"] == "x = 1 against -1, its two values"
    assert result["coef"] == pytest.approx(jm.mediate(data, **OPTIONS).coef.to_dict())


def test_two_values_that_differ_by_rounding_are_two():
    rng = np.random.default_rng(0)
    arm = np.arange(200) % 2
    m = arm + rng.normal(size=200)
    data = {"m": m, "y": m + rng.normal(size=200)}
    dose = arm * np.repeat([0.3, 0.1 + 0.2], 100)
    exact, rounded = (jm.mediate({"x": x, **data}, "x", "m", "y", method="sobel") for x in (arm, dose))
    np.testing.assert_allclose(rounded.coef, exact.coef)
    dated = jm.mediate(
        {"x": np.datetime64("2024-03-01") + arm * np.timedelta64(7, "D"), **data}, "x", "m", "y", method="sobel"
    )
    assert "x = 2024-03-08 00:00:00 against 2024-03-01" in dated.summary()
