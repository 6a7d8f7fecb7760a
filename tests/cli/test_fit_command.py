import json

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.cli import build_app

FORMULA = "Reaction ~ Days + (Days | Subject)"


@pytest.fixture(scope="module")
def sleep(tmp_path_factory):
    path, data = tmp_path_factory.mktemp("data") / "sleep.csv", jm.dataset("sleepstudy")
    noise = np.random.default_rng(0).normal(0, 40, len(data))
    data.assign(slow=(data["Reaction"] + noise > 300) * 1).to_csv(path, index=False)
    return path


@pytest.mark.slow
def test_json_and_summary_give_the_library_fit(run_cli, sleep, tmp_path):
    fit = jm.lmer(FORMULA, jm.dataset("sleepstudy"), reml=False)
    printed = json.loads(run_cli("fit", sleep, FORMULA, "--ml", "--json").stdout)
    assert printed["coef"] == pytest.approx(fit.coef.to_dict()) and printed["se"] == pytest.approx(fit.se.to_dict())
    assert (printed["loglik"], printed["nobs"]) == (pytest.approx(fit.loglik), 180)
    saved_in_germany = sleep.read_text().replace(",", ";").replace(".", ",")
    result = run_cli("fit", "-", FORMULA, "--ml", "--plot", tmp_path / "fit.png", input=saved_in_germany)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert (result.stdout.strip(), result.stderr) == (fit.summary(), "")


@pytest.mark.slow
def test_options_choose_the_generalized_and_marginalized_models(run_cli, sleep):
    data = jm.read_table(sleep)
    conditional = run_cli("fit", sleep, "slow ~ Days + (1 | Subject)", "--family", "binomial", "--nagq", 1, "--json")
    expected = jm.glmer("slow ~ Days + (1 | Subject)", data, nagq=1)
    assert json.loads(conditional.stdout)["loglik"] == pytest.approx(expected.loglik)
    marginal = run_cli("fit", sleep, "slow ~ Days", "--group", "Subject", "--time", "Days", "--json")
    assert json.loads(marginal.stdout)["loglik"] == pytest.approx(
        jm.mrem("slow ~ Days", data, "Subject", "Days").loglik
    )


def test_robust_tests_gee_and_several_group_columns(run_cli, sleep, tmp_path):
    data = jm.read_table(sleep)
    robust = run_cli("fit", sleep, "slow ~ Days", "--group", "Subject", "--time", "Days", "--robust")
    assert robust.stdout.strip() == jm.mrem("slow ~ Days", data, "Subject", "Days").summary(robust=True)
    data.assign(centre=np.arange(180) // 90, id=np.arange(180) // 10 % 9).to_csv(tmp_path / "two.csv", index=False)
    options = ["--group", "centre,id", "--time", "Days", "--family", "gaussian", "--correlation", "AR1", "--json"]
    printed = json.loads(run_cli("fit", tmp_path / "two.csv", "Reaction ~ Days", *options).stdout)
    assert printed["se"] == pytest.approx(
        jm.gee("Reaction ~ Days", data, "Subject", "Days", "gaussian", "ar1").se.to_dict()
    )
    assert printed["ngroups"] == {"centre:id": 18} and printed["loglik"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([FORMULA, "--robust"], "--robust does not apply"),
        (["Reaction ~ days + (1 | Subject)"], "Did you mean 'Days'"),
        (["Reaction ~ __import__('os') + (1 | Subject)"], "cannot call"),
        ([FORMULA, "--nagq", 5], "--nagq does not apply"),
    ],
)
def test_a_mistake_ends_in_one_message(run_cli, sleep, arguments, message):
    result = run_cli("fit", sleep, *arguments)
    assert (
        result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr and not result.stdout
    )


@pytest.mark.slow
def test_each_and_scan_take_the_columns_of_a_wide_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxmix.cli.commands.fit.start_engine", lambda: None)
    data, rng = jm.layouts.crossed({"subject": 16, "visit": ["v1", "v2", "v3", "v4"]}), np.random.default_rng(0)
    genes = pd.DataFrame(rng.normal(size=(64, 3)) + rng.normal(size=16).repeat(4)[:, None], columns=["g1", "g2", "=g3"])
    data.join(genes).assign(flat=1).to_csv(tmp_path / "wide.csv", index=False)
    formula, out = "g1 ~ visit + (1 | subject)", tmp_path / "terms.csv"

    def run(*options):
        build_app()(["fit", str(tmp_path / "wide.csv"), formula, *map(str, options)], standalone_mode=False)
        return capsys.readouterr()

    assert "1 failed because" in run("--each", "*", "--out", out).err
    terms, fit = pd.read_csv(out), jm.lmer(formula, data.join(genes))
    assert terms["dataset"].tolist() == ["g1", "g2", "'=g3", "flat"] and "constant" in terms["reason"][3]
    assert terms["p"][0] == pytest.approx(fit.anova()["p"].item(), 1e-4)
    shares = json.loads(run("--each", "g1:g2", "--table", "variances", "--json").out)
    assert shares[0]["subject"] == pytest.approx(fit.r2()["icc_unadjusted"], 1e-4)
    scanned = json.loads(run("--scan", "g*", "--json").out)
    assert [(row["predictor"], row["estimate"]) for row in scanned] == [
        ("g2", pytest.approx(fit.update("~ . + g2").coef["g2"], 1e-4))
    ]
    with pytest.raises(jm.DataError, match="already exists"):
        run("--each", "g1", "--out", out)
