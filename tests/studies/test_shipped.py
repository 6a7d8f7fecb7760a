"""The shipped studies, and the command that runs them."""

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.studies import recipes, sources

LABELS = ["layout", "n_obs", "sd_a", "sd_b", "criterion", "model"]


@pytest.fixture(scope="module")
def layout_study(run_cli, tmp_path_factory):
    here = tmp_path_factory.mktemp("layout")
    finished = run_cli("study", "layout-selection", cwd=here)
    assert finished.returncode == 0, finished.stderr
    return finished, here / "layout-selection-results"


@pytest.mark.slow
@pytest.mark.optimized
def test_the_layout_study_prints_and_writes_what_the_paper_has(layout_study):
    finished, out = layout_study
    assert "876,000, of which 0 failed" in finished.stdout
    assert "Table 3.1" in finished.stdout and "(91.1)" in finished.stdout
    assert "292,000/292,000" in finished.stderr
    assert sorted(path.name for path in out.glob("*.png")) == [f"figure-3.{number}.png" for number in (1, 2, 3)]
    selection = pd.read_csv(out / "selection.csv")
    assert list(selection) == [*LABELS, "share", "mcse"]
    assert len(selection) == 292 * 2 * 3
    np.testing.assert_allclose(selection.groupby(LABELS[:-1])["share"].sum(), 1)
    both = pd.read_csv(sources.SHIPPED / "layout-selection-published.csv").merge(selection, on=LABELS)
    assert len(both) == 48
    np.testing.assert_allclose(both["share_y"], both["share_x"], atol=0.07)


@pytest.mark.optimized
@pytest.mark.slow
def test_the_layout_study_agrees_with_the_closed_form(layout_study, reference):
    expected = pd.read_csv(reference / "selection" / "expected.csv")
    both = expected.merge(pd.read_csv(layout_study[1] / "selection.csv"), on=LABELS, suffixes=("", "_found"))
    assert len(both) == len(expected)
    tolerance = 4.5 * np.sqrt(both["share"] * (1 - both["share"]) / 1000) + 0.004
    assert ((both["share_found"] - both["share"]).abs() <= tolerance).all()


def test_every_family_has_a_shipped_study():
    types = {sources.read_source(name)[0]["model"].get("type", "lmm") for name in sources.shipped_names()}
    # GEE states no distribution, so it cannot be a study's true model.
    assert types == set(recipes.MODELS) - {"gee"}


@pytest.mark.parametrize("name", [name for name in sources.shipped_names() if name != "layout-selection"])
def test_a_shipped_study_recovers_its_true_values(name):
    grid = sources.read_source(name)[0]["grid"]
    # The largest value of each axis has an effect and the most rows. Screening is unbiased where there is least noise.
    corner = {axis: [min(values) if axis == "noise" else max(values)] for axis, values in grid.items()}
    result = jm.study(name, grid=corner, replicates=64, report={})
    tested = result.estimates.dropna(subset="coverage")
    assert len(tested) and result.fits["failed"].sum() == 0
    assert (tested["bias"].abs() <= 4 * tested["bias_mcse"]).all()
    assert (tested["coverage"] > 0.78).all()
    assert len(result.dataset(0, 0)) > 10


def test_the_command_lists_and_shows_studies_and_names_a_mistake(run_cli, tmp_path):
    assert "power-lmm" in run_cli("study", "--list").stdout
    (tmp_path / "own.toml").write_text(run_cli("study", "power-lmm", "--show").stdout.replace("times", "time"))
    failed = run_cli("study", "own.toml", cwd=tmp_path)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr == "Error: Unknown key 'design.time'. Did you mean 'times'?\n"
