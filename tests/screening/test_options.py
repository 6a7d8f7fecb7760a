"""Blocks, the names of labelled factors, and options that a method has no use for."""

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm


def test_blocks_stay_when_the_factors_are_named_unless_they_are_left_out():
    sheet = jm.dsd(6, fake=2, blocks=2).run_sheet("y")
    sheet["y"] = 3 * sheet["A"] + 2 * (sheet["block"] == 2) + np.random.default_rng(0).normal(0, 0.01, len(sheet))
    for factors in [None, list("ABCDEF")]:
        assert jm.screen(sheet, "y", factors, terms=["A"]).coef["block[2]"] == pytest.approx(2, abs=0.02)
        assert list(jm.screen(sheet, "y", factors, terms=["A"], block="").coef.index) == ["Intercept", "A"]
        assert len(jm.screen(sheet.rename(columns={"block": " Block"}), "y", factors, terms=["A"]).coef) == 3


def test_a_labelled_factor_names_its_level_so_that_its_sign_survives_a_file(tmp_path):
    sheet = jm.dsd({**dict.fromkeys("ABCDE", (-1, 1)), "kind": ("old", "new")}, fake=2).run_sheet("y")
    new = np.where(sheet["kind"] == "new", 1, -1)
    sheet["y"] = 3 * new + 2 * sheet["A"] + new * sheet["A"]
    sheet.to_csv(tmp_path / "runs.csv", index=False)
    declared, read = (jm.screen(runs, "y") for runs in (sheet, pd.read_csv(tmp_path / "runs.csv")))
    assert declared.coef[1:].to_dict() == pytest.approx({"A": 2, "kind[new]": 3, "A:kind[new]": 1})
    assert read.coef[1:].to_dict() == pytest.approx({"A": 2, "kind[old]": -3, "A:kind[old]": -1})
    assert read.stage_one.loc["kind[old]", "estimate"] == pytest.approx(-3)
    np.testing.assert_allclose(read.model.simulate(declared.params)[0], sheet["y"], atol=1e-8)
    assert read.refit(["kind", "kind[new]:A"]).terms == ["kind[old]", "A:kind[old]"]


@pytest.mark.parametrize(
    ("options", "unused"),
    [
        ({"criterion": "BIC"}, "criterion"),
        ({"stop": "rmse", "alpha_second": 0.1}, "alpha_second"),
        ({"p_enter": 0.2}, "p_enter"),
        ({"second_stage": "forward", "stop": "rmse"}, "stop"),
        ({"method": "forward", "alpha_main": 0.1}, "alpha_main"),
        ({"method": "forward", "max_subsets": 10}, "max_subsets"),
        ({"method": "main_effects", "heredity": "weak"}, "heredity"),
        ({"terms": ["A"], "max_terms": 2}, "max_terms"),
        ({"terms": ["A"], "method": "forward"}, "method"),
    ],
)
def test_an_option_without_effect_is_refused(data, truth, options, unused):
    with pytest.raises(jm.ModelError, match=f"(no use for |leave out '){unused}"):
        jm.screen(data, "Y", **options)
    with pytest.raises(jm.ModelError, match=unused):
        jm.study(design=data.drop(columns="Y"), model={"type": "screening", **options}, params=truth, replicates=4)


def test_the_command_refuses_it_too(data, tmp_path, run_cli):
    data.to_csv(tmp_path / "runs.csv", index=False)
    done = run_cli("screen", tmp_path / "runs.csv", "--criterion", "BIC")
    assert done.returncode and "no use for criterion" in done.stderr


def test_nan_in_a_batch_is_a_missing_run(data):
    y = data["Y"].where(data.index != 3)
    batch, fit = (
        jm.Screening(data, "Y", method="forward").fit_many([y]),
        jm.screen(data.assign(Y=y), "Y", method="forward"),
    )
    assert batch.nobs[0] == 16 and batch.loglik[0] == pytest.approx(fit.loglik) and batch.found(fit.terms)[0]
