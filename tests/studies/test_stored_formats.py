"""A folder of each stored format, as the release that introduced it wrote it, still opens and goes on."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.studies.result import StudyResult
from jaxmix.studies.storage import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request, tmp_path):
    return shutil.copytree(STORED / f"format-{request.param}", tmp_path / "study")


def test_a_stored_folder_gives_the_table_that_was_written_with_it(folder):
    written = pd.read_csv(folder / "estimates.csv")
    columns = ["term", "true", "mean_estimate", "rmse", "model_se", "coverage", "fits", "failed"]
    pd.testing.assert_frame_equal(jm.load_study(folder).estimates[columns], written[columns], check_dtype=False)


def test_a_stored_folder_extends_to_what_a_fresh_run_gives(folder, monkeypatch):
    monkeypatch.setattr(StudyResult, "figures", lambda self: [])
    extended = jm.study(STORED / "study.toml", replicates=16, out=folder, extend=True)
    fresh = jm.study(STORED / "study.toml", replicates=16)
    pd.testing.assert_frame_equal(extended.replicates(), fresh.replicates(), rtol=1e-5)
