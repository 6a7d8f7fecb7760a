import json

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm


@pytest.mark.parametrize("zone", [None, "Asia/Seoul"])
def test_best_settings_are_dates_and_durations(zone):
    runs = pd.DataFrame(jm.dsd(6)).iloc[:, -6:].set_axis(list("ABCDEF"), axis=1)
    y = 5 * runs.A - 4 * runs.B + np.random.default_rng(0).normal(0, 0.1, len(runs))
    start = pd.Timestamp("2024-03-10 08:20", tz=zone)
    runs = runs.assign(A=start + pd.to_timedelta(runs.A, "D"), B=pd.to_timedelta(50 + 10 * runs.B, "min"), y=y)
    fit = jm.screen(runs, "y", terms=["A", "B"])
    best = jm.best_settings(fit)
    assert best.settings[["A", "B"]].tolist() == [start + pd.Timedelta(days=1), pd.Timedelta(minutes=40)]
    assert fit.predict(best.settings).iloc[0] == pytest.approx(9, abs=0.2)
    assert "2024-03-11" in json.dumps(best.to_dict()) and "2024-03-09" in str(fit.summary())
    pytest.importorskip("matplotlib")
    assert fit.plot_profile(best.settings).axes and fit.plot_profile().axes
