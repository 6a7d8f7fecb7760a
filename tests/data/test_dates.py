"""Nothing says in what unit a number counts, so no family takes one for a date or a duration, or the reverse."""

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.errors import DataError

KINDS = {
    "numbers": lambda days: days,
    "durations": lambda days: pd.to_timedelta(days, "D"),
    "dates": lambda days: pd.Timestamp("2024-01-15") + pd.to_timedelta(days, "D"),
}


def panel(kind):
    rng, g, days = np.random.default_rng(0), np.repeat(np.arange(40), 3), np.tile([0, 1, 2], 40)
    m = days + rng.normal(size=120)
    y = m + rng.normal(size=40)[g] + rng.normal(size=120)
    return pd.DataFrame({"g": g, "t": KINDS[kind](days), "m": m, "y": y, "high": (y > 1).astype(int)})


def experiment(kind):
    runs = pd.DataFrame(jm.dsd(4, fake=2)).iloc[:, -4:].set_axis([*"tabc"], axis=1)
    return runs.assign(t=KINDS[kind](runs.t + 1), y=9 * runs.t + np.random.default_rng(0).normal(size=len(runs)))


FAMILIES = {
    "mixed": (panel, lambda data: jm.lmer("y ~ t + (1 | g)", data)),
    "marginalized": (panel, lambda data: jm.mrem("high ~ t", data, group="g")),
    "mediation": (panel, lambda data: jm.mediate(data, x="t", m="m", y="y", method="bootstrap")),
    "screening": (experiment, lambda data: jm.screen(data, "y")),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("fitted", KINDS)
def test_new_data_are_of_the_fitted_kind(family, fitted):
    make, fit = FAMILIES[family]
    result = fit(make(fitted))
    np.testing.assert_allclose(result.predict(make(fitted)), result.predict())
    for given in KINDS.keys() - {fitted}:
        with pytest.raises(DataError, match=f"'t' held {fitted} when it was fitted, but is given {given}"):
            result.predict(make(given))


def test_means_offsets_and_dates_as_text():
    data = panel("dates").assign(wait=panel("durations").t)
    fit = jm.lmer("y ~ t + offset(wait) + (1 | g)", data)
    np.testing.assert_allclose(fit.predict(data.astype({"t": str})), fit.predict())
    with pytest.raises(DataError, match="'wait' held durations"):
        fit.predict(data.assign(wait=2))
    with pytest.raises(DataError, match="'t' held dates"):
        fit.emmeans("t", at={"t": [45306, 45307]})


def test_the_exposures_to_compare_are_dates_too():
    options = {"x": "t", "m": "m", "y": "y", "method": "bootstrap"}
    in_days = jm.mediate(panel("numbers"), x_values=(0, 2), **options)
    by_date = jm.mediate(panel("dates"), x_values=("2024-01-15", "2024-01-17"), **options)
    np.testing.assert_allclose(by_date.effects["estimate"], in_days.effects["estimate"], rtol=1e-6)
    with pytest.raises(DataError, match="'t' held dates"):
        jm.mediate(panel("dates"), x_values=(45306, 45308), **options)
