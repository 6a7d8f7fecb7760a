"""The designs: their orthogonality at every size, their options, their power and their run sheets."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.screening.experiment.conference import conference_matrix


def products(x):
    first, second = np.triu_indices(x.shape[1])
    return x[:, first] * x[:, second]


@pytest.mark.parametrize("order", range(4, 65, 2))
def test_conference_matrices(order):
    matrix = conference_matrix(order)
    size = {22: 24, 34: 36, 46: 48, 52: 54, 58: 60}.get(order, order)
    np.testing.assert_array_equal(matrix.T @ matrix, (size - 1) * np.eye(size))
    np.testing.assert_array_equal(abs(matrix), 1 - np.eye(size))


@pytest.mark.parametrize("fake", [0, 2])
@pytest.mark.parametrize("factors", range(4, 49))
def test_main_effects_are_exactly_orthogonal(factors, fake):
    x = jm.dsd(factors, fake).to_numpy()
    assert x.shape == (2 * len(conference_matrix(factors + fake)) + 1, factors)
    assert set(x.flat) == {-1, 0, 1}
    np.testing.assert_array_equal(x.T @ x, (len(x) - 3) * np.eye(factors))
    assert not x.sum(axis=0).any()
    second = products(x.astype(float))
    assert not (x.T @ second).any()
    assert np.linalg.matrix_rank(np.column_stack([np.ones(len(x)), x, x**2])) == 2 * factors + 1
    assert np.abs(np.corrcoef(second.T) - np.eye(second.shape[1])).max() < 0.999


@pytest.mark.parametrize(("categorical", "blocks", "extra"), [(0, 3, 0), (0, 2, 3), (2, 1, 0), (3, 2, 1), (0, 1, 4)])
def test_blocks_categorical_factors_and_centre_runs(categorical, blocks, extra):
    design = jm.dsd(6, 2, categorical=categorical, blocks=blocks, extra_centre=extra)
    x = design.iloc[:, : 6 + categorical].to_numpy()
    dummies = pd.get_dummies(design.get("block", pd.Series(1, design.index))).to_numpy(int)
    assert dummies.shape[1] == blocks
    assert not (x.T @ np.column_stack([dummies, products(x)])).any()
    assert (abs(x[:, 6:]) == 1).all()
    assert (~x[:, :6].any(axis=1)).sum() == (blocks + extra) * (2 if categorical else 1)
    assert np.abs(np.corrcoef(x.T) - np.eye(x.shape[1])).max() < 0.25
    assert np.linalg.matrix_rank(np.column_stack([dummies, x, x[:, :6] ** 2])) == blocks + categorical + 12
    assert blocks == 1 or design["block"].is_monotonic_increasing


def test_natural_units_are_the_coded_design_rescaled():
    ranges = {"heat": (150, 190), "dose": (0.1, 0.2), "time": (1, 2), "line": (1, 2), "catalyst": ("new", "old")}
    design, coded = jm.dsd(ranges, categorical=["line"]), jm.dsd(3, categorical=2)
    assert list(design) == list(ranges)
    assert set(design["dose"]) == {0.1, 0.15, 0.2}
    assert set(design["time"]) == {1, 1.5, 2}
    assert set(design["line"]) == {1, 2}
    np.testing.assert_array_equal(design["heat"], 170 + 20 * coded["A"])
    np.testing.assert_array_equal(design["catalyst"] == "old", coded["E"] == 1)


def test_the_first_label_is_low_whichever_sorts_first():
    design = jm.dsd(dict.fromkeys("ABCD", (0, 1)) | {"catalyst": ("old", "new")})
    y = jm.Screening(design.run_sheet()).simulate({"coef": {"catalyst": 1}, "sigma": 0})[0]
    np.testing.assert_array_equal(y, np.where(design["catalyst"] == "new", 1, -1))


def test_the_seed_sets_only_the_order():
    first, again, other, standard = jm.dsd(6, seed=1), jm.dsd(6, seed=1), jm.dsd(6, seed=2), jm.dsd(6, randomize=False)
    assert first.equals(again)
    assert not first.equals(other)
    assert sorted(first.to_numpy().tolist()) == sorted(standard.to_numpy().tolist())
    np.testing.assert_array_equal(standard[0:12:2], -standard[1:12:2])


def test_a_design_is_a_frame_with_a_run_sheet():
    design = pickle.loads(pickle.dumps(jm.dsd(6, 2, keep_fake=True)))
    sheet = design.run_sheet(["yield", "purity"])
    assert list(sheet) == ["run", *"ABCDEF", "fake1", "fake2", "yield", "purity"]
    assert sheet[["yield", "purity"]].isna().all(axis=None)
    assert jm.Screening(sheet).factors == list("ABCDEF")
    design["Y"] = np.arange(17.0)
    assert design.power().equals(jm.dsd(6, 2).power())
    assert "Y" not in jm.dsd(30)


def test_power_is_that_of_the_noncentral_t():
    design = jm.dsd(6, 2)
    table, x = design.power(effect=1.5, sigma=2.0, alpha=0.1), design.to_numpy()

    def expected(shift, df):
        critical = stats.t.ppf(0.95, df)
        return stats.nct.sf(critical, df, shift) + stats.nct.cdf(-critical, df, shift)

    for term, extra in {"F": [], "A:B": [x[:, 0] * x[:, 1]], "C^2": [x[:, 2] ** 2]}.items():
        matrix = np.column_stack([np.ones(17), x, *extra])
        se = 2.0 * np.sqrt(np.linalg.inv(matrix.T @ matrix)[-1, -1])
        assert table.loc[term, "power"] == pytest.approx(expected(1.5 / se, 17 - matrix.shape[1]))
    assert table.loc["A", "power_stage_one"] == pytest.approx(expected(0.75 * np.sqrt(14), 2))
    np.testing.assert_allclose(design.power(effect=0.0)["power"], 0.05)
    np.testing.assert_allclose(design.power(effect=1e4)["power"], 1.0)


def test_power_and_prediction_variance_of_a_stated_model():
    design = jm.dsd(dict.fromkeys("ABCDEF", (10, 30)))
    a, b, c = ((design[name] - 20) / 10 for name in "ABC")
    matrix = np.column_stack([np.ones(17), a, a * b, a**2, c**2])
    inverse, effects = np.linalg.inv(matrix.T @ matrix), {"A": 0.5, "B:A": -1, "A^2": 2, "C^2": 0}
    shift = np.array(list(effects.values())) / np.sqrt(np.diagonal(inverse)[1:]) / 1.5
    expected = stats.nct.sf(stats.t.ppf(0.975, 12), 12, shift) + stats.nct.sf(stats.t.ppf(0.975, 12), 12, -shift)
    np.testing.assert_allclose(design.power(effects, sigma=1.5)["power"], expected)
    assert design.power(2, 1.5, terms=list(effects)).loc["A^2", "power"] == pytest.approx(expected[2])
    x = np.array([1, 0.5, -0.5, 0.25, 0])
    at = design.prediction_variance({"A": 25, "B": 10, "C": 20}, list(effects))
    assert at.item() == pytest.approx(x @ inverse @ x)
    assert design.prediction_variance(terms=list(effects)).sum() == pytest.approx(5)
    average = design.plot_prediction_variance().axes[0].lines[1].get_ydata()[0]
    assert average == pytest.approx(1 / 17 + 6 / 14 / 3, rel=0.02)
    assert "Average prediction variance" in design.summary(effects)
    with pytest.raises(jm.ModelError, match="Too few runs"):
        design.power(terms=list(design.correlations()))


@pytest.mark.parametrize("factors", [4, 5, 6, 11])
def test_the_default_design_estimates_its_error(factors):
    design = jm.dsd(factors)
    assert jm.Screening(design).fit(np.random.default_rng(0).normal(size=len(design))).error["df"] >= 2


def test_correlations():
    design = jm.dsd(6)
    table = design.correlations()
    assert table.loc["A:B", "C^2"] == pytest.approx(np.corrcoef(design["A"] * design["B"], design["C"] ** 2)[0, 1])
    np.testing.assert_array_equal(design.plot_correlations().axes[0].images[0].get_array(), table.abs())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"factors": 3}, "at least 4"),
        ({"factors": 49}, "48 factors"),
        ({"factors": 6.5}, "whole number"),
        ({"factors": 6, "fake": -1}, "fake"),
        ({"factors": 6, "fake": 10**9}, "64"),
        ({"factors": 6, "blocks": 9}, "9 blocks"),
        ({"factors": 6, "extra_centre": 10**9}, "1,000 runs"),
        ({"factors": 6, "categorical": ["Q"]}, "'Q'"),
        ({"factors": ["a", "b", "c", "a"]}, "'a'"),
        ({"factors": ["a", "b", "c", "block"]}, "'block'"),
        ({"factors": {"a": (0, 1), "b": (0, 1), "c": (0, 1), "d": (2, 2)}}, "'d'"),
        ({"factors": {"a": (0, 1), "b": (0, 1), "c": (0, 1), "d": ("x", "y", "z")}}, "'d'"),
    ],
)
def test_bad_designs_are_refused(arguments, message):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.dsd(**arguments)
