"""New data reach the model through the marginaleffects package as they were meant."""

import importlib

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm


@pytest.fixture
def effects(float64):
    return pytest.importorskip("marginaleffects")


@pytest.fixture(scope="module")
def data(plots):
    dose, day = plots["plot"].str[1].astype(int), pd.Timestamp("2024-03-01") + pd.to_timedelta(plots.t, unit="D")
    labels = {
        "dose": dose,
        "half": dose / 2,
        "code": "00" + dose.astype(str),
        "mixed": dose.astype(str).replace("4", "none"),
    }
    dates = {
        "day": day,
        "zoned": day.dt.tz_localize("Asia/Tokyo"),
        "wait": day - day.min(),
        "visit": day.dt.floor("3D"),
    }
    return plots.assign(g=plots.g + 1, **labels, **dates)


@pytest.mark.parametrize("term", ["C(dose)", "C(half)", "C(code)", "C(mixed)", "day", "zoned", "wait", "C(visit)"])
def test_levels_groups_and_dates_are_those_of_predict(data, effects, term):
    fit, name = jm.lmer(f"y ~ {term} + (1 | g)", data), term.removeprefix("C(").removesuffix(")")
    new, model = data[[name, "g"]].iloc[::9], fit.to_marginaleffects(random=True)
    for rows in (new, new.assign(g=new.g.astype(float)), new.assign(g=new.g.astype(str)), new.assign(g=99)):
        np.testing.assert_allclose(effects.predictions(model, newdata=rows)["estimate"], fit.predict(rows))
    assert np.isfinite(effects.predictions(model, newdata="mean")["estimate"][0])


def test_a_factor_of_numbers_is_compared_by_level(data, effects):
    fit = jm.lmer("y ~ C(dose) + day + (1 | g)", data)
    model = fit.to_marginaleffects()
    np.testing.assert_allclose(effects.avg_comparisons(model)["estimate"], fit.coef.iloc[1:4])
    grid = effects.predictions(model, newdata=effects.datagrid(model=model, dose=[1, 3]))
    assert np.diff(grid["estimate"]) == pytest.approx(fit.coef["C(dose)[T.3]"])
    week = effects.avg_comparisons(
        model, variables={"day": [np.datetime64("2024-03-01", "us"), np.datetime64("2024-03-08", "us")]}
    )
    assert week["estimate"][0] == pytest.approx(7 * fit.coef["day"])


@pytest.mark.parametrize(("term", "new"), [("C(dose)", {"dose": [0]}), ("day", {"day": [19790]})])
def test_a_number_that_is_no_level_or_date_is_refused(data, effects, term, new):
    with pytest.raises(jm.DataError, match=next(iter(new))):
        effects.predictions(jm.lmer(f"y ~ {term} + (1 | g)", data).to_marginaleffects(), newdata=pd.DataFrame(new))


def test_a_number_is_never_a_position_among_labels(data, effects):
    fit, new = jm.lmer("y ~ C(mixed) + (1 | g)", data), pd.DataFrame({"mixed": ["1", "2"]})
    expected, model = fit.predict(new, random=False), fit.to_marginaleffects()
    np.testing.assert_allclose(effects.predictions(model, newdata=new)["estimate"], expected)
    np.testing.assert_allclose(
        effects.avg_comparisons(model, variables={"mixed": ["1", "2"]})["estimate"], np.diff(expected)
    )
    with pytest.raises(pytest.importorskip("polars").exceptions.ComputeError, match="mixed"):
        effects.predictions(model, newdata=new.astype(int))


def test_a_polars_that_the_package_cannot_use_is_named(effects, monkeypatch):
    adapter = importlib.import_module("jaxmix.inference.marginaleffects")
    monkeypatch.setattr("polars.__version__", "1.44.2")
    with pytest.raises(jm.JaxmixError, match=r"2 or later, and this is 1\.44\.2"):
        importlib.reload(adapter)
