"""From `jaxmix design` through a filled-in sheet to `jaxmix screen`."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.cli import main

FACTORS = ["heat=150:190", "time=0.1:0.2", "ph=-1:2", "speed=200:400", "catalyst=old:new"]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_filled_in_sheet_is_read_back_and_never_overwritten(run_cli, tmp_path, capsys, suffix):
    path = tmp_path / f"runs{suffix}"
    design = ["design", *FACTORS, "--fake=2", "--blocks=2", "--response=gain", "--response=cost", f"--out={path}"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(design)
    assert "quadratic" in capsys.readouterr().out
    sheet = pd.read_csv(path) if suffix == ".csv" else pd.read_excel(path)
    heat, noise = (sheet["heat"] - 170) / 20, np.random.default_rng(1).normal(0, 0.01, (2, len(sheet)))
    sheet["gain"] = 2 * heat - 2 * heat**2 + 3 * (sheet["catalyst"] == "new") + sheet["block"] + noise[0]
    sheet["cost"] = sheet["speed"] / 100 + noise[1]
    (sheet.to_csv if suffix == ".csv" else sheet.to_excel)(path, index=False)
    filled = path.read_bytes()
    with pytest.raises(SystemExit, match="already exists"):
        main(design)
    assert path.read_bytes() == filled

    goals = ["--response=gain", "--goal=maximum", "--response=cost", "--goal=minimum"]
    plots = ["--plots", tmp_path / "plots"] if suffix == ".csv" else []
    run = run_cli("screen", path, *goals, *plots, "--json")
    assert (run.returncode, run.stderr) == (0, "")
    result = json.loads(run.stdout)
    coef, settings = result["responses"]["gain"]["coef"], result["best_settings"]["settings"]
    assert [coef[name] for name in ["heat", "heat^2", "block[2]"]] == pytest.approx([2, -2, 1], abs=0.03)
    assert [settings[name] for name in ["heat", "speed", "catalyst"]] == [pytest.approx(180, abs=0.5), 200, "new"]
    assert len(list(tmp_path.glob("plots/*.png"))) == (11 if plots else 0)


def test_a_sheet_goes_through_a_pipe_and_the_last_column_is_the_response(run_cli):
    sheet = run_cli("design", 6, "--fake", 2).stdout
    assert sheet.splitlines()[0] == "run,A,B,C,D,E,F,Y"
    assert (
        run_cli("screen", "-", input=sheet).stderr
        == "Error: The response 'Y' is empty. Fill in the result of each run.\n"
    )
    header, *rows = sheet.splitlines()
    filled = [row + str(2 * int(row.split(",")[1]) + int(row.split(",")[2]) / 2) for row in rows]
    assert "Terms: A, B\n" in run_cli("screen", "-", "--method=forward", input="\n".join([header, *filled])).stdout


def test_a_sheet_with_decimal_commas_its_own_missing_mark_and_the_label_na(run_cli):
    design = jm.dsd(dict.fromkeys("ABCD", (0.1, 0.2)) | {"salt": ("K", "NA")}, 2, blocks=2)
    sheet = design.assign(block=design["block"].map({1: "7,1", 2: "7,10"}))
    sheet["Y"] = 20 * sheet["A"] + 3 * (sheet["salt"] == "NA") + 0.5 * design["block"]
    sheet.loc[0, "Y"] = np.nan
    text = sheet.to_csv(sep=";", decimal=",", index=False, na_rep="lost")
    run = run_cli("screen", "-", "--missing=lost", "--terms=A,salt", "--json", input=text)
    result = json.loads(run.stdout)
    assert result["nobs"] == len(sheet) - 1
    assert result["coef"] == pytest.approx({"Intercept": 5, "block[7,10]": 0.5, "A": 1, "salt[NA]": 1.5})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["3"], "at least 4"),
        (["a=1", "b", "c", "d"], "'a=1'"),
        (["a=0,1:0,5", "b", "c", "d"], "decimal point"),
        (["a=NA:K", "b", "c", "d"], "'NA'.*missing"),
        (["a=none:5", "b", "c", "d"], "'none'.*missing"),
        (["a", "a", "c", "d"], "twice"),
        (["6", "--response=A"], "already has a column 'A'"),
        (["6", "--plot=map.txt"], "png"),
    ],
)
def test_mistakes_end_in_one_message(arguments, message):
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        main(["design", *arguments])


def command(capsys, *arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([str(argument) for argument in arguments])
    return capsys.readouterr().out


@pytest.fixture
def two_responses(natural, tmp_path, monkeypatch):
    """A sheet as it comes back from the plant. The commands run in this process, and leave its cache alone."""
    monkeypatch.setattr("jaxmix.cli.experiments.start_engine", lambda: None)
    sheet = natural.assign(cost=natural["A"] + np.random.default_rng(0).normal(0, 0.1, 17), seen=["redo"] + [None] * 16)
    sheet.assign(day=pd.date_range("2024-01-01", periods=17)).to_csv(tmp_path / "runs.csv", index=False)
    return tmp_path / "runs.csv"


def test_the_responses_are_found_and_remarks_passed_over(two_responses, capsys, truth):
    both = json.loads(command(capsys, "screen", two_responses, "--json"))["responses"]
    assert list(both) == ["Y", "cost"]
    assert {"Intercept", *both["Y"]["terms"]} >= set(truth["coef"])
    assert "Passed over as remarks: 'seen', 'day'." in both["Y"]["notes"]
    for name, other in [("Y", "cost"), ("cost", "Y")]:
        alone = json.loads(command(capsys, "screen", two_responses, "--response", name, "--json"))
        assert alone["coef"] == both[name]["coef"]
        assert f"not analysed: '{other}'" in alone["notes"][-1]


def test_the_command_takes_the_options_of_best_settings(two_responses, capsys):
    words = "--goal=max --goal=min --limits=Y=0:9 --importance=cost=0.5 --fixed=D=1.5 --bounds=A=160: --leave-out=2"
    found = json.loads(command(capsys, "screen", two_responses, *words.split(), "--json"))["best_settings"]
    fits = [jm.screen(pd.read_csv(two_responses), name, list("ABCDEF"), leave_out=2) for name in ["Y", "cost"]]
    options = {"limits": {"Y": (0, 9)}, "importance": {"cost": 0.5}, "fixed": {"D": 1.5}, "bounds": {"A": (160, None)}}
    best = jm.best_settings(fits, ["max", "min"], **options)
    assert found["settings"] == pytest.approx(best.settings.to_dict())
    assert found["desirability"] == pytest.approx(best.desirability)
    with pytest.raises(SystemExit, match="Give a --goal"):
        main(["screen", str(two_responses), "--fixed=D=1"])


def test_the_sheet_of_augment_is_filled_in_and_analysed(two_responses, capsys):
    more = two_responses.with_name("more.csv")
    assert "jaxmix screen" in command(capsys, "augment", two_responses, "--runs=4", "--out", more)
    old, sheet = pd.read_csv(two_responses), pd.read_csv(more)
    pd.testing.assert_frame_equal(sheet[list(old)].head(17), old, check_dtype=False)
    assert (list(sheet["run"]), list(sheet["block"])) == (list(range(1, 22)), [1] * 17 + [2] * 4)
    fit = jm.screen(old, "Y", list("ABCDEF"))
    sheet.fillna({"Y": fit.predict(sheet.drop(columns="block")) + 7, "cost": sheet["A"]}).to_csv(more, index=False)
    result = json.loads(command(capsys, "screen", more, "--response=Y", "--json"))
    assert (result["nobs"], result["coef"]["block[2]"]) == (21, pytest.approx(7, abs=0.1))
    with pytest.raises(SystemExit, match="already exists"):
        main(["augment", str(two_responses), f"--out={more}"])


@pytest.mark.parametrize(("value", "two_level"), [("B,D", ["B", "D"]), ("1", ["E"])])
def test_categorical_takes_names_or_a_count(capsys, value, two_level):
    sheet = pd.read_csv(io.StringIO(command(capsys, "design", 4, "--categorical", value)))
    assert list(sheet.columns[sheet.nunique() == 2]) == two_level
