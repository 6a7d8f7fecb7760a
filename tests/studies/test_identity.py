"""A folder is known by what its study draws and fits, not by how that is written."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.studies.result import StudyResult
from tests.studies.toy import Line, line_study


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(StudyResult, "figures", lambda self: [])


def studies(setting):
    """Studies that read `setting.value` where their specification does not show it."""

    def last_scenario(rng, design, slope, n):
        return rng.normal(size=n) + slope * (n == 30) * setting.value

    def losing(rng, design, slope):
        return {"y": rng.normal(size=len(design)), "observed": rng.random(len(design)) > 0.1 * setting.value}

    return {
        "one scenario": {"generator": last_scenario},
        "lost rows": {"generator": losing},
        "covariate": {"covariates": {"x": lambda rng, shape: rng.normal(size=shape) * setting.value}},
        "params": {"params": lambda slope: {"slope": slope * setting.value}},
        "design": {"design": lambda n: pd.DataFrame({"x": np.arange(n) ** setting.value})},
        "candidate": {"candidates": {"line": lambda data: Line(data, with_slope=setting.value < 1.1)}},
        "failures": {"candidates": {"line": lambda data: Line(data, fails_above=10 - 9 * (setting.value > 1.1))}},
        "truth": {"truth": {"x": setting.value}},
        "missing": {"missing": {"at_random": 0.1 * setting.value}},
    }


@pytest.mark.parametrize("name", studies(SimpleNamespace(value=1.0)))
def test_an_edit_is_refused_and_rounding_is_not(tmp_path, name):
    def run(value):
        return jm.study(line_study(**studies(SimpleNamespace(value=value))[name], replicates=40), out=tmp_path)

    first = run(1.0)
    pd.testing.assert_frame_equal(run(1 + 1e-12).estimates, first.estimates)
    with pytest.raises(jm.DataError, match="different study"):
        run(1.2)


def test_other_code_and_other_column_types_for_the_same_data_resume(tmp_path):
    def rewritten(rng, design):
        return np.array([rng.normal() for _ in design.index])

    dates = pd.date_range("2024-01-01", periods=6)
    design = pd.DataFrame({"x": np.arange(6), "arm": pd.Series(list("ababab"), dtype=object), "day": dates})
    keys = line_study(grid={}, params={"slope": 1})
    first = jm.study(keys, design=design, generator=lambda rng, design: rng.normal(size=6), out=tmp_path)
    retyped = design.astype({"x": float, "arm": "string", "day": "datetime64[s]"})
    again = jm.study(keys, design=retyped, generator=rewritten, out=tmp_path)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(again)).replicates(), first.replicates())
    with pytest.raises(jm.DataError, match="differs in design"):
        jm.study(keys, design=design.assign(arm=list("abbaab")), generator=rewritten, out=tmp_path)


def test_functions_of_one_name_on_the_grid_are_different_scenarios():
    def generator(rng, design, noise):
        return noise(rng.normal(size=len(design)))

    grid = {"noise": [lambda z: z, lambda z: 5 * z], "n": [30], "slope": [0]}
    result = jm.study(line_study(grid=grid, generator=generator, replicates=50))
    assert result.scenarios["noise"].nunique() == 2
    np.testing.assert_allclose(result.estimates.query("term == 'sigma'")["mean_estimate"], [1, 5], rtol=0.1)
