"""From `jaxmix design` through a filled-in sheet to `jaxmix screen`."""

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
    assert len(list(tmp_path.glob("plots/*.png"))) == (6 if plots else 0)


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


@pytest.mark.parametrize("last", [["redo"] + [""] * 12, pd.date_range("2024-01-01", periods=13)])
def test_remarks_or_dates_are_not_taken_for_the_response(last, tmp_path):
    jm.dsd(6).assign(y=np.arange(13) / 7, last=last).to_csv(tmp_path / "runs.csv", index=False)
    with pytest.raises(SystemExit, match="Name the response"):
        main(["screen", str(tmp_path / "runs.csv")])
