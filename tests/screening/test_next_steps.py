"""What to run next: follow-up runs, constrained settings, and plots of the predictions."""

from itertools import combinations_with_replacement, product

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.screening.experiment.exchange import optimal_runs

FACTORS = list("ABCDEF")
TIED = dict.fromkeys(FACTORS, 3) | {"A:C": 2, "A:D": -3, "B:C": 1.5, "E:F": 4}


def test_the_exchange_reaches_the_optimum_of_a_full_enumeration():
    rng, levels = np.random.default_rng(0), [np.array([-1.0, 0, 1]), np.array([-1.0, 1])]
    root, factors_of = rng.normal(size=(5, 6)), np.array([[-1, -1], [0, -1], [1, -1], [0, 1], [0, 0]])

    def determinant(points):
        rows = np.array([[1, a, b, a * b, a * a] for a, b in points])
        return np.linalg.det(root @ root.T + rows.T @ rows)

    best = max(map(determinant, combinations_with_replacement(product(*levels), 4)))
    assert determinant(optimal_runs(root @ root.T, factors_of, levels, 4, rng)) == pytest.approx(best)


def test_added_runs_separate_tied_rivals_better_than_random_ones_and_are_analysed():
    design, truth = jm.dsd(6), {"coef": TIED, "sigma": 0.2}
    sheet = design.run_sheet().assign(Y=jm.Screening(design).simulate(truth, seed=1)[0])
    fit = jm.screen(sheet, "Y")
    rivals, added = [fit.refit(terms) for terms in fit.rivals()["terms"]], fit.augment(runs=6)
    assert len(rivals) == 4 and "augment" in fit.summary()

    def separation(runs):
        return min((fit.predict(runs) - rival.predict(runs)).std() for rival in rivals)

    drawn = np.random.default_rng(0).integers(-1, 2, (20, 6, 6))
    assert separation(added[FACTORS]) > max(separation(pd.DataFrame(runs, columns=FACTORS)) for runs in drawn)
    both = pd.concat([sheet, added])
    assert list(both["run"]) == list(both.index + 1) == list(range(1, 24))
    both["Y"] = both["Y"].fillna(pd.Series(5 + jm.Screening(both[FACTORS]).simulate(truth, seed=2)[0]))
    again = jm.screen(both, "Y")
    assert (again.nobs, set(again.terms), len(again.rivals())) == (23, set(TIED), 0)
    assert again.coef["block[2]"] == pytest.approx(5, abs=0.4)
    assert set(again.augment(2)["block"]) == {3}


def test_added_runs_are_at_the_planned_levels_in_the_sheet_s_own_terms(natural):
    sheet = natural.assign(F=np.where(natural["F"] > 0, "new", "old"), day=["Mon"] * 17)
    sheet.loc[sheet["A"].argmax(), "A"] = 193
    fit = jm.screen(sheet, "Y", FACTORS, block="day", terms=["A", "B", "F", "A^2", "B^2"])
    added = fit.augment(12)
    assert list(added) == ["run", *FACTORS, "day", "Y"] and added["Y"].isna().all()
    assert [set(added[name]) for name in "ABF"] == [{150, 170, 190}, {0.1, 0.15, 0.2}, {"new", "old"}]
    assert set(added["day"]) == {"follow-up 1"} and added.equals(fit.augment(12))
    with pytest.raises(jm.ModelError, match="2 or more"):
        fit.augment(1)
    with pytest.raises(jm.SizeLimitError):
        fit.augment(10**9)


@pytest.fixture
def dome(natural):
    """Highest at A = 170 + 10 b, where b is B coded, and best with the new F."""
    sheet = natural.assign(F=np.where(natural["F"] > 0, "new", "old"))
    a, b = (sheet["A"] - 170) / 20, (sheet["B"] - 0.15) / 0.05
    sheet["Y"] = 5 - a**2 + a * b + b + 2 * (sheet["F"] == "new")
    return jm.screen(sheet, "Y", terms=["A", "B", "F", "A:B", "A^2"])


def test_fixed_and_bounded_factors_have_their_closed_form(dome):
    best = dome.best_settings("maximum", fixed={"F": "old", "B": 0.125})
    assert best.settings[["A", "B", "F"]].tolist() == [pytest.approx(165), 0.125, "old"]
    assert best.predictions["estimate"].item() == pytest.approx(4.5625)
    bounded = dome.best_settings(bounds={"A": (100, 172), "B": (None, 0.19), "C": (-3e4, -2e4)})
    assert bounded.settings[["A", "B", "C", "F"]].tolist() == [172, 0.19, -2.5e4, "new"]
    assert bounded.free == ("D", "E") and "'A' were cut" in bounded.notes[0]
    with pytest.warns(jm.JaxmixWarning, match="extrapolate"):
        assert "fixed outside" in dome.best_settings(fixed={"A": 200}).notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": {"a": 160}}, "Did you mean 'A'"),
        ({"fixed": {"F": "newer"}}, "not 'newer'"),
        ({"fixed": {"A": "hot"}}, "finite numbers"),
        ({"fixed": {"A": 160}, "bounds": {"A": (150, 170)}}, "both fixed and bounded"),
        ({"bounds": {"A": (170, 160)}}, "no setting"),
        ({"bounds": {"A": (200, 210)}}, "no setting"),
        ({"bounds": {"A": 170}}, "low, high"),
        ({"bounds": {"F": ("new", "old")}}, "fixed but not bounded"),
    ],
)
def test_impossible_constraints_name_their_cause(dome, options, message):
    with pytest.raises(jm.JaxmixError, match=message):
        dome.best_settings(**options)


@pytest.mark.parametrize("outside", [{"A": 191}, {"D": 0}])
def test_extrapolation_warns_even_in_a_factor_without_effect(dome, outside):
    inside = {"A": 190, "B": 0.1, "D": 1, "F": "new"}
    dome.predict(inside)
    with pytest.warns(jm.JaxmixWarning, match=f"1 of 1 predictions extrapolate.*'{next(iter(outside))}'"):
        dome.predict(inside | outside)


def test_fits_whose_ranges_differ_by_one_off_level_run_are_optimized_together(natural):
    sheet = natural.assign(A=natural["A"].mask(natural.index == natural["A"].argmax(), 193))
    sheet = sheet.assign(Y=-((sheet["A"] - 180) ** 2), Z=sheet["B"].where(sheet["A"] < 193))
    fits = [jm.screen(sheet, name, FACTORS, terms=["A", "B", "A^2"]) for name in "YZ"]
    best = jm.best_settings(fits)
    assert best.settings[["A", "B"]].tolist() == pytest.approx([180, 0.2])
    panels = best.plot().axes
    assert [axes.get_ylabel()[:1] for axes in panels] == ["Y", "", "Z", ""]
    np.testing.assert_allclose(*np.array(panels[3].lines[0].get_data()))


def test_contours_lie_where_the_prediction_has_their_level(dome):
    axes = dome.plot_contour("A", "B", at={"F": "new"}).axes[0]
    lines = axes.collections[1]
    drawn = [(level, path.vertices) for level, path in zip(lines.levels, lines.get_paths(), strict=True) if len(path)]
    assert len(drawn) > 5 and (axes.get_xlabel(), axes.get_ylabel()) == ("A", "B")
    for level, points in drawn:
        np.testing.assert_allclose(dome.predict({"A": points[:, 0], "B": points[:, 1], "F": "new"}), level, atol=0.01)
    with pytest.raises(jm.ModelError, match="only two levels"):
        dome.plot_contour("F")


@pytest.mark.parametrize("logged", [191.5, 1900])
def test_a_setting_beyond_its_level_does_not_widen_the_region(natural, logged):
    sheet = natural.assign(A=natural["A"].astype(float).mask(natural.index == natural["A"].argmax(), logged))
    fit = jm.screen(sheet.eval("Y = A + 100 * B"), "Y", terms=["A", "B"])
    best = fit.best_settings()
    assert best.settings["A"] == 190 and "planned levels, 150 to 190" in best.notes[0]
    assert best.predictions["estimate"].item() == pytest.approx(210)
    assert fit.best_settings(bounds={"A": (160, None)}).settings["A"] == 190
    for asked in [{"bounds": {"A": (160, 191)}}, {"fixed": {"A": 191}}]:
        best = fit.best_settings(**asked)
        assert best.settings["A"] == 191 and len(best.notes) == 1
    assert set(fit.augment()["A"]) <= {150, 170, 190}
    for plot in [fit.plot_profile(), fit.plot_contour("A", "B")]:
        assert [label.get_text() for label in plot.axes[0].get_xticklabels()] == ["150", "170", "190"]


def test_axial_runs_belong_to_the_region():
    runs = pd.DataFrame([*product([-1, 1], repeat=3), *np.eye(3) * 1.68, *np.eye(3) * -1.68], columns=list("ABC"))
    assert jm.screen(runs.eval("Y = A + B"), "Y", list("ABC"), terms=["A", "B"]).best_settings().settings["A"] == 1.68
