import json

import numpy as np
import pytest

import jaxmix as jm

FORMULA = "Reaction ~ Days + (Days | Subject)"


@pytest.fixture(scope="module")
def sleep(tmp_path_factory):
    path, data = tmp_path_factory.mktemp("data") / "sleep.csv", jm.dataset("sleepstudy")
    noise = np.random.default_rng(0).normal(0, 40, len(data))
    data.assign(slow=(data["Reaction"] + noise > 300) * 1).to_csv(path, index=False)
    return path


def test_json_and_summary_give_the_library_fit(run_cli, sleep, tmp_path):
    fit = jm.lmer(FORMULA, jm.dataset("sleepstudy"), reml=False)
    printed = json.loads(run_cli("fit", sleep, FORMULA, "--ml", "--json").stdout)
    assert printed["coef"] == pytest.approx(fit.coef.to_dict()) and printed["se"] == pytest.approx(fit.se.to_dict())
    assert (printed["loglik"], printed["nobs"]) == (pytest.approx(fit.loglik), 180)
    saved_in_germany = sleep.read_text().replace(",", ";").replace(".", ",")
    result = run_cli("fit", "-", FORMULA, "--ml", "--plot", tmp_path / "fit.png", input=saved_in_germany)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert (result.stdout.strip(), result.stderr) == (fit.summary(), "")


def test_options_choose_the_generalized_and_marginalized_models(run_cli, sleep):
    data = jm.read_table(sleep)
    conditional = run_cli("fit", sleep, "slow ~ Days + (1 | Subject)", "--family", "binomial", "--nagq", 1, "--json")
    expected = jm.glmer("slow ~ Days + (1 | Subject)", data, nagq=1)
    assert json.loads(conditional.stdout)["loglik"] == pytest.approx(expected.loglik)
    marginal = run_cli("fit", sleep, "slow ~ Days", "--group", "Subject", "--time", "Days", "--json")
    assert json.loads(marginal.stdout)["loglik"] == pytest.approx(
        jm.mrem("slow ~ Days", data, "Subject", "Days").loglik
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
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
