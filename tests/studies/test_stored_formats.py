"""A folder of each stored format, as the release that introduced it wrote it, still opens and goes on."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.studies.result import StudyResult
from jaxmix.studies.storage import FORMAT_VERSION
from tests.studies.stored.write import generated

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request, tmp_path):
    return shutil.copytree(STORED / f"format-{request.param}", tmp_path / "study")


def test_a_stored_folder_gives_the_table_that_was_written_with_it(folder):
    written = pd.read_csv(folder / "estimates.csv")
    columns = ["term", "true", "mean_estimate", "rmse", "model_se", "coverage", "fits", "failed"]
    pd.testing.assert_frame_equal(jm.load_study(folder).estimates[columns], written[columns], check_dtype=False)


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(StudyResult, "figures", lambda self: [])


def copy(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


def test_a_stored_folder_keeps_its_replicates_and_gains_those_of_a_fresh_run(folder):
    stored, chunks = jm.load_study(folder).replicates(), {p: p.read_bytes() for p in folder.glob("chunks/*")}
    jm.study(STORED / "study.toml", replicates=16, out=folder, extend=True)
    extended = jm.study(STORED / "study.toml", replicates=16, out=folder).replicates()
    pd.testing.assert_frame_equal(extended[:12], stored)
    fresh = jm.study(STORED / "study.toml", replicates=16)
    pd.testing.assert_frame_equal(extended[12:], fresh.replicates()[12:], rtol=1e-5)
    pd.testing.assert_frame_equal(jm.load_study(folder).dataset(0, 12), fresh.dataset(0, 12))
    assert all(path.read_bytes() == content for path, content in chunks.items())


def test_the_stream_still_gives_the_replicates_that_were_stored_under_its_name():
    stored = jm.load_study(STORED / f"format-{FORMAT_VERSION}").replicates()
    pd.testing.assert_frame_equal(jm.study(STORED / "study.toml").replicates(), stored, rtol=1e-4, atol=1e-5)


def test_an_edited_specification_is_refused(folder):
    with pytest.raises(jm.DataError, match="differs in params"):
        jm.study(
            STORED / "study.toml",
            out=folder,
            params={"coef": {"Intercept": 1, "time": 0.5}, "sd": {"subject": 1}, "sigma": 1},
        )


def test_a_replicate_of_the_old_stream_is_never_drawn(tmp_path):
    folder = copy("format-1", tmp_path)
    reopened = jm.study(STORED / "study.toml", out=folder)
    assert json.loads((folder / "manifest.json").read_text())["version"] == 1
    extended = jm.study(STORED / "study.toml", replicates=16, out=folder, extend=True)
    assert (folder / "earlier/manifest-1.json").read_bytes() == (STORED / "format-1/manifest.json").read_bytes()
    for result in [reopened, extended, jm.load_study(folder)]:
        with pytest.raises(jm.DataError, match=r"jaxmix 0\.2\.0"):
            result.dataset(0, 11)


def test_a_generator_of_format_1_must_give_its_stored_results_on_its_stored_design(tmp_path):
    folder = copy("format-1-generator", tmp_path)
    with pytest.raises(jm.DataError, match="Python functions"):
        jm.study(generated(effect=0.41), out=folder)
    with pytest.raises(jm.DataError, match="differs in design"):
        jm.study(generated(), design=generated()["design"].assign(time=lambda d: d.time + 1), out=folder)
    assert jm.study(generated(), replicates=16, extend=True, out=folder).complete


def test_functions_of_format_1_in_another_stream_must_give_the_same_distribution(tmp_path):
    folder, missing = copy("format-1-lost-rows", tmp_path), {"at_random": 0.1}
    with pytest.raises(jm.DataError, match="Python functions"):
        jm.study(generated(effect=1.0), missing=missing, out=folder)
    assert jm.study(generated(), missing=missing, out=folder).complete
