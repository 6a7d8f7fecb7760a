"""Nothing is lost: folders resume, and never take another study's results."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.numerics.random import STREAM
from jaxmix.studies import execution, storage
from jaxmix.studies.result import StudyResult
from tests.studies.toy import SMALL_LMM, line_study


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(StudyResult, "figures", lambda self: [])


@pytest.fixture
def computed(monkeypatch):
    """The spans that were computed, as opposed to read."""
    spans, run_task = [], execution.run_task

    def recorded(run, scenario, task):
        spans.append(task.span)
        return run_task(run, scenario, task)

    monkeypatch.setattr(execution, "run_task", recorded)
    return spans


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_second_run_fits_nothing_and_changes_nothing(tmp_path, computed):
    first = jm.study(line_study(), out=tmp_path)
    before = contents(tmp_path)
    computed.clear()
    for again in [jm.study(line_study(), out=tmp_path), jm.load_study(tmp_path)]:
        pd.testing.assert_frame_equal(again.estimates, first.estimates, check_exact=True)
        pd.testing.assert_frame_equal(again.replicates(), first.replicates(), check_exact=True)
    assert not computed
    assert contents(tmp_path) == before


def test_the_format_is_json_and_plain_arrays(tmp_path):
    result = jm.study(line_study(), out=tmp_path, chunk=300)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["version"], manifest["seed"], manifest["stream"]) == (2, 3, STREAM)
    assert manifest["specification"]["grid"] == line_study()["grid"]
    with np.load(tmp_path / "chunks" / "s00002-r000000000-000000300.npz", allow_pickle=False) as chunk:
        assert [chunk[key].item() for key in ["stream", "jaxmix", "numpy"]] == [STREAM, jm.__version__, np.__version__]
        row = chunk["columns"].tolist().index(["fitted", "estimate", "x"])
        np.testing.assert_array_equal(chunk["values"][row], result.replicates(2)["estimate[x]"])
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "power.csv"), result.power, check_dtype=False)


def test_missing_and_damaged_chunks_are_computed_again_with_any_chunk_size(tmp_path, computed):
    whole = jm.study(line_study(), out=tmp_path, chunk=50).replicates()
    files = sorted((tmp_path / "chunks").iterdir())
    files[1].unlink()
    files[7].write_bytes(files[7].read_bytes()[:-900])
    files[8].write_bytes(b"")
    flipped = bytearray(files[20].read_bytes())
    flipped[len(flipped) // 2] ^= 1
    files[20].write_bytes(flipped)
    partial = jm.load_study(tmp_path)
    assert not partial.complete and "Unfinished" in partial.summary()
    assert partial.fits["datasets"].tolist() == [250, 200, 300, 250]
    computed.clear()
    pd.testing.assert_frame_equal(jm.study(line_study(), out=tmp_path, chunk=32).replicates(), whole)
    assert sum(span.stop - span.start for span in computed) == 200


def test_a_full_disk_stops_the_study_and_the_same_call_resumes(tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def nearly_full(path, content):
        if len(list(tmp_path.glob("chunks/*"))) < 5:
            return write_bytes(path, content)
        write_bytes(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", nearly_full)
        with pytest.raises(jm.JaxmixError, match=r"No space left.*run the same command again"):
            jm.study(line_study(), out=tmp_path, chunk=50)
    assert len(contents(tmp_path)) == 6
    resumed = jm.study(line_study(), out=tmp_path, chunk=50)
    pd.testing.assert_frame_equal(resumed.estimates, jm.study(line_study(), chunk=50).estimates, check_exact=True)


def scaled_by(scale):
    return lambda rng, design, slope: scale * rng.normal(size=len(design))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"seed": 4}, "holds a study with seed 3"),
        ({}, {"replicates": 100}, "with 300 replicates"),
        ({}, {"replicates": 400}, "--extend"),
        ({}, {"alpha": 0.01}, "it differs in alpha"),
        ({"generator": scaled_by(1)}, {"generator": scaled_by(2)}, "it differs in generator"),
        (
            {"design": pd.DataFrame({"x": [1.0, 2, 3]}), "grid": {"slope": [1]}},
            {"design": pd.DataFrame({"x": [1.0, 2, 4]}), "grid": {"slope": [1]}},
            "it differs in design",
        ),
    ],
)
def test_a_different_study_is_never_overwritten(tmp_path, first, second, message):
    jm.study(line_study(**first), out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jm.DataError, match=message):
        jm.study(line_study(**second), out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["power.csv", "manifest.json"])
def test_a_folder_with_other_files_is_refused(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for out in [tmp_path, tmp_path / name]:
        with pytest.raises(jm.DataError, match="Nothing was changed"):
            jm.study(line_study(), out=out)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}
    with pytest.raises(jm.DataError, match="holds no study"):
        jm.load_study(tmp_path)


def test_of_two_studies_that_reach_a_folder_at_once_one_is_turned_away(tmp_path):
    first, second = (storage.Folder(tmp_path, jm.study(line_study(seed=seed)).manifest) for seed in (1, 2))
    assert first.conflict() is second.conflict() is None
    first.claim()
    with pytest.raises(jm.DataError, match="seed 1"):
        second.claim()


def test_the_default_folder_is_numbered_for_another_study_and_found_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = [{}, {"seed": 9}, {"replicates": 10}, {"seed": 9}, {}]
    folders = [jm.study(line_study(**change), out=True).folder.name for change in changes]
    assert folders == [f"study-results{suffix}" for suffix in ["", "-2", "-3", "-2", ""]]


def test_extending_adds_replicates_and_keeps_the_earlier_tables(tmp_path, computed):
    jm.study(line_study(), out=tmp_path)
    (tmp_path / "power.csv").write_text("my notes")
    computed.clear()
    extended = jm.study(line_study(replicates=500), out=tmp_path, extend=True)
    assert min(span.start for span in computed) == 300
    assert (tmp_path / "earlier" / "power-1.csv").read_text() == "my notes"
    pd.testing.assert_frame_equal(extended.estimates, jm.study(line_study(replicates=500)).estimates)
    assert jm.load_study(tmp_path).fits["datasets"].min() == 500


def test_an_interrupted_extension_leaves_the_folder_open_to_smaller_requests(tmp_path, computed):
    jm.study(line_study(), out=tmp_path)
    jm.study(line_study(replicates=900), out=tmp_path, extend=True, chunk=200)
    next(tmp_path.glob("chunks/s00001-*900.npz")).unlink()
    with pytest.raises(jm.DataError, match="with 300 replicates"):
        jm.study(line_study(replicates=200), out=tmp_path)
    computed.clear()
    for replicates in [300, 450, 900]:
        result = jm.study(line_study(replicates=replicates), out=tmp_path)
        assert jm.load_study(tmp_path).complete
        pd.testing.assert_frame_equal(result.replicates(), jm.load_study(tmp_path).replicates())
    assert sum(span.stop - span.start for span in computed) == 200
    pd.testing.assert_frame_equal(result.replicates(), jm.study(line_study(replicates=900)).replicates())


def test_a_study_without_a_folder_keeps_little_and_computes_the_rest_again(monkeypatch, computed):
    whole = jm.study(line_study()).replicates()
    monkeypatch.setattr(storage, "MOST_BYTES_IN_MEMORY", 20_000)
    result = jm.study(line_study(), chunk=50)
    computed.clear()
    pd.testing.assert_frame_equal(result.replicates(), whole)
    assert computed


def test_a_loaded_study_draws_its_replicates_unless_its_data_changed(tmp_path):
    design = jm.layouts.longitudinal(12, 4, between={"treated": [0, 1]})
    design.to_csv(tmp_path / "design.csv", index=False)
    lines = ['design = "design.csv"' if line.startswith("design") else line for line in SMALL_LMM.splitlines()]
    (tmp_path / "study.toml").write_text("\n".join(lines))
    result = jm.study(tmp_path / "study.toml", out=tmp_path / "out", replicates=5)
    pd.testing.assert_frame_equal(jm.load_study(tmp_path / "out").dataset(1, 3), result.dataset(1, 3))
    design[:-1].to_csv(tmp_path / "design.csv", index=False)
    with pytest.raises(jm.DataError, match="has changed"):
        jm.load_study(tmp_path / "out").dataset(1, 3)
    with pytest.raises(jm.DataError, match="its data"):
        jm.study(tmp_path / "study.toml", out=tmp_path / "out", replicates=5)
