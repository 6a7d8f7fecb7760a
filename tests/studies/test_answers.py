"""The numbers of a study, against the per-replicate results and against closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from tests.studies.toy import Line, line_study


def test_summaries_are_the_textbook_formulas_over_the_fits_that_succeeded():
    result = jm.study(line_study(model={"type": Line, "fails_above": 0.5}), chunk=37)
    for number, rows in result.replicates().groupby("scenario"):
        good = rows[rows["converged"]]
        n, error = len(good), good["estimate[x]"] - good["slope"]
        covered = (good["lower[x]"] <= good["slope"]) & (good["slope"] <= good["upper[x]"])
        rejected, rmse = good["p[x]"] < 0.05, np.sqrt(np.mean(error**2))
        expected = {
            "bias": error.mean(),
            "bias_mcse": error.std() / np.sqrt(n),
            "rmse": rmse,
            "rmse_mcse": np.std(error**2) / np.sqrt(n) / (2 * rmse),
            "empirical_se": error.std(),
            "model_se": good["se[x]"].mean(),
            "coverage": covered.mean(),
            "coverage_mcse": np.sqrt(covered.mean() * (1 - covered.mean()) / n),
            "fits": n,
            "failed": 300 - n,
        }
        row = result.estimates.query("scenario == @number and term == 'x'").iloc[0]
        assert row[list(expected)].to_dict() == pytest.approx(expected)
        power = result.power.query("scenario == @number").iloc[0]
        assert 30 < power["failed"] == 300 - n
        assert power["power"] == pytest.approx(rejected.mean())
        assert power["mcse"] == pytest.approx(np.sqrt(rejected.mean() * (1 - rejected.mean()) / n))
        assert power["power_least"] == pytest.approx(rejected.sum() / 300)
        assert power["power_most"] == pytest.approx((rejected.sum() + 300 - n) / 300)
        assert power["kind"] == ("power" if power["slope"] else "type I error")
        assert result.fits.loc[number, ["failed", "singular"]].tolist() == [300 - n, good["singular"].sum()]
    assert "power_least" in result.summary()


def test_a_scenario_in_which_every_fit_fails_has_no_power_at_all(tmp_path):
    result = jm.study(line_study(model={"type": Line, "fails_above": -99}, replicates=20), out=tmp_path)
    assert result.power["power"].isna().all()
    assert (result.power["failed"] == 20).all()
    assert result.sample_size()["n"].isna().all()
    assert "80 failed" in result.summary() and "dataset(0, 0)" in result.summary()
    assert "Empty" not in result.summary()


def test_rates_have_wilson_limits_which_are_wide_where_the_standard_error_is_zero():
    result = jm.study(line_study(grid={"slope": [0.0, 0.5, 9.0], "n": [10]}, replicates=50))
    for name, table in [("power", result.power), ("coverage", result.estimates.query("term == 'x'"))]:
        expected = [stats.binomtest(round(50 * rate), 50).proportion_ci(method="wilson") for rate in table[name]]
        np.testing.assert_allclose(table[[f"{name}_lower", f"{name}_upper"]], expected, atol=1e-5)
    certain = result.power.iloc[-1]
    assert (certain["power"], certain["mcse"]) == (1, 0) and certain["power_lower"] < 0.93
    assert f"{certain['power_lower']:.3f}" in result.summary()
    bars = next(line for line in result.plot().axes[0].lines if np.isnan(line.get_ydata()).any())
    np.testing.assert_array_equal(bars.get_ydata()[::3], result.power["power_lower"])


def test_selection_shares_ties_evenly_and_leaves_out_datasets_with_a_failed_candidate():
    candidates = {"flat": {"with_slope": False}, "line": {"fails_above": 1.0}, "twin": {"fails_above": 99}}
    result = jm.study(line_study(candidates=candidates, criteria=["AIC", "BIC"]))
    rows = result.replicates(3).pivot(index="replicate", columns="model")
    decided = rows["converged"].all(axis=1)
    flat = (rows["BIC"]["flat"] < rows["BIC"]["twin"])[decided].mean()
    shares = result.selection.query("scenario == 3 and criterion == 'BIC'")["share"]
    assert shares.tolist() == pytest.approx([flat, (1 - flat) / 2, (1 - flat) / 2])
    assert 0 < (~decided).sum() == result.fits.query("scenario == 3")["undecided"].iloc[0]
    assert str(result).count("\nAIC ") == 1


def test_likelihood_ratio_tests_use_the_chi_square():
    lrt = {"smaller": "flat", "larger": "line"}
    rows = jm.study(line_study(candidates={"flat": {"with_slope": False}, "line": {}}, lrt=lrt)).replicates(1)
    flat, line = (rows[rows["model"] == name].set_index("replicate") for name in ["flat", "line"])
    np.testing.assert_allclose(line["p[LRT against flat]"], stats.chi2.sf(2 * (line["loglik"] - flat["loglik"]), 1))


def test_a_larger_model_that_fits_worse_is_a_failed_test_and_not_a_non_rejection():
    class Stuck(Line):
        def fit_many(self, Y, **variation):
            batch = super().fit_many(Y, **variation)
            batch.loglik = batch.loglik - 99 * (Y[:, 0] > 0)
            return batch

    candidates, lrt = {"flat": {"with_slope": False}, "line": Stuck}, {"smaller": "flat", "larger": "line"}
    result = jm.study(line_study(candidates=candidates, lrt=lrt, tests=False))
    rows = result.replicates(0).pivot(index="replicate", columns="model")["loglik"]
    assert 100 < result.power["failed"][0] == (rows["line"] < rows["flat"]).sum()


def test_the_smallest_sample_is_that_of_the_noncentral_t():
    sizes = np.arange(4, 200)
    exact = sizes[np.argmax(stats.ncf.sf(stats.f.isf(0.05, 1, sizes - 1), 1, sizes - 1, 0.16 * sizes) >= 0.8)]
    result = jm.study(line_study(grid={"slope": [0.0, 0.1, 0.4], "n": [80, 20, 40, 60]}, replicates=8000))
    too_small, found = result.sample_size(0.8).to_dict("records")
    assert np.isnan(too_small["n"]) and too_small["power"] < 0.3
    assert found["n"] == 60
    assert found["lower"] < found["interpolated"] < found["upper"]
    assert found["interpolated"] == pytest.approx(exact, abs=2)


@pytest.mark.slow
def test_power_is_that_of_the_noncentral_f_on_a_balanced_split_plot():
    result = jm.study(
        design=jm.layouts.split_plot(blocks=6, whole={"a": [-1, 1]}, sub={"b": [-1, 1]}, repeats=2),
        model="y ~ a + b + (1 | plot)",
        params=lambda size: {"coef": {"Intercept": 0, "a": 5 * size, "b": size}, "sd": {"plot": 3.0}, "sigma": 1.0},
        grid={"size": [0.0, 0.2, 0.4]},
        tests=["a", "b"],
        replicates=10_000,
    )
    # The whole-plot factor is tested among 12 plots, and the sub-plot factor within them.
    strata = {"a": (10, 1 + 4 * 3.0**2), "b": (35, 1.0)}
    for row in result.power.itertuples():
        df, variance = strata[row.term]
        exact = stats.ncf.sf(stats.f.isf(0.05, 1, df), 1, df, max(48 * row.true**2 / variance, 1e-12))
        assert row.power == pytest.approx(exact, abs=4 * row.mcse)
    coverage = result.estimates["coverage"].dropna()
    assert len(coverage) == 6
    np.testing.assert_allclose(coverage, 0.95, atol=0.009)


def test_results_print_plot_and_pickle():
    result = jm.study(line_study(title="<b>$5 & $6</b>", params=lambda slope: {"slope": slope}))
    assert "type I error" in repr(result)
    assert "<b>$5" not in result._repr_html_()
    again = pickle.loads(pickle.dumps(result))
    pd.testing.assert_frame_equal(again.replicates(), result.replicates())
    curves = [line for line in result.plot(x="n").axes[0].lines if line.get_marker() != "None"]
    drawn = np.concatenate([line.get_ydata() for line in curves])
    np.testing.assert_array_equal(drawn, result.power["power"])
    assert len(result.plot("bias", x="slope", panels="term").axes) == 2
    with pytest.raises(jm.ModelError, match="Did you mean 'coverage'"):
        result.plot("coverag")


def test_a_study_without_a_grid_is_one_scenario(tmp_path):
    result = jm.study(design={"x": [1.0, 2.0, 3.0, 4.0]}, model=Line, params={"slope": 1.0}, out=tmp_path)
    assert result.power["power"].item() > 0.8
    assert (tmp_path / "power.png").exists()
