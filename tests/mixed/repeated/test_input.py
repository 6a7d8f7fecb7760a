"""The order of the visits, formulas, stated parameters, and bad input."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from tests.mixed.repeated import trials

FRAME = trials.trial()
WEEKS = np.array(["Week 2", "Week 4", "Week 10", "Week 12"])
WORDS = np.array(["start", "early", "late", "end"])


def fit(frame=FRAME, residual="ar1(visit | id)", formula="y ~ base + arm", **options):
    return jm.lmer(formula, frame, residual=residual, **options)


@pytest.mark.parametrize(
    ("labels", "visit"),
    [
        (WEEKS[FRAME["t"]], "visit"),
        (pd.Categorical(WEEKS[FRAME["t"]]), "visit"),
        (np.array(["Day -7", "Day -1", "Day 3", "Day 21"])[FRAME["t"]], "visit"),
        (np.array(["1 week", "2 weeks", "6 weeks", "12 weeks"])[FRAME["t"]], "visit"),
        (pd.Categorical(WORDS[FRAME["t"]], WORDS), "visit"),
        (WORDS[FRAME["t"]], "factor(visit, levels = c('start', 'early', 'late', 'end'))"),
        (pd.Timestamp("2024-12-20") + pd.to_timedelta(7 * FRAME["t"], "D"), "visit"),
        (FRAME["t"] * 3.0, "factor(visit)"),
    ],
)
def test_visits_are_taken_in_their_own_order(labels, visit):
    expected, found = fit(residual="adh(t | id)"), fit(FRAME.assign(visit=labels), f"adh({visit} | id)")
    assert found.loglik == pytest.approx(expected.loglik, abs=1e-9)
    np.testing.assert_allclose(found.residual_cov, expected.residual_cov)


def test_text_without_an_order_serves_only_the_structures_that_need_none():
    frame = FRAME.assign(visit=WORDS[FRAME["t"]])
    for kind in ["ar1", "toeph", "ad"]:
        with pytest.raises(jm.DataError, match=f"{kind} depends on the order of the visits"):
            fit(frame, f"{kind}(visit | id)")
    with pytest.warns(jm.DataWarning, match="alphabetical"):
        fit(frame.astype({"visit": "category"}))
    assert fit(frame, "us(visit | id)").loglik == pytest.approx(fit(residual="us(visit | id)").loglik)


def test_a_visit_that_all_missed_leaves_its_gap_in_refits_too():
    frame = FRAME.assign(y=FRAME["y"].where(FRAME["t"] != 2))
    found, by_time = fit(frame), fit(frame, "sp_exp(t | id)")
    assert found.loglik == pytest.approx(by_time.loglik, abs=1e-7) and "still counts in the lags" in found.notes[-1]
    assert fit(frame, "us(visit | id)").update(residual="ar1(visit | id)").loglik == pytest.approx(found.loglik)
    unused = frame[:2].assign(y=np.nan, visit=["Baseline", "v10"])
    assert fit(pd.concat([frame, unused])).loglik == pytest.approx(found.loglik)
    assert fit().model.fit_many([frame["y"]]).loglik[0] == pytest.approx(found.loglik)
    assert found.model.loglik({"coef": {}, "residual": {"cov": found.residual_cov}}) == pytest.approx(found.loglik)


@pytest.mark.parametrize("residual", ["us(visit | arm / id)", "toep(visit | id)", "sp_exp(time, x | id)"])
def test_row_order_labels_and_units_change_nothing(residual):
    one = fit(residual=residual, formula="y ~ base + arm + (1 | site)")
    frame = FRAME.assign(
        y=1e9 + 1e5 * FRAME["y"], id=(7 * FRAME["id"] % 41).astype(str), time=1e-6 * FRAME["time"], x=1e-6 * FRAME["x"]
    )
    other = fit(frame.sort_values("x"), residual, "y ~ base + arm + (1 | site)")
    np.testing.assert_allclose(other.table()[["se", "df"]], one.table()[["se", "df"]] * [1e5, 1], rtol=1e-5)
    assert other.loglik == pytest.approx(one.loglik - (one.nobs - 3) * np.log(1e5), abs=1e-6)


def test_subjects_may_be_numbered_within_arms_or_sites():
    assert fit(FRAME.assign(id=FRAME["id"] // 2), "cs(visit | arm / id)").loglik == pytest.approx(
        fit(residual="cs(visit | arm / id)").loglik
    )
    assert fit(FRAME.assign(id=FRAME["id"] % 5), "ar1(visit | site:id)").loglik == pytest.approx(fit().loglik)


def test_mmrm_takes_the_covariance_from_anywhere_in_its_formula():
    expected = fit(residual="cs(visit | id)", formula="y ~ 0 + arm + (1 | site)").loglik
    for formula in ["y ~ cs(visit | id) + arm + (1 | site) - 1", "y ~ 0 + arm + cs(visit|id) + (1|site)"]:
        assert jm.mmrm(formula, FRAME).loglik == pytest.approx(expected)
    assert list(jm.mmrm("y ~ us(visit | arm / id)", FRAME).residual_cov) == ["a", "b"]
    for formula in ["y ~ arm + (1 | id)", "y ~ us(visit | id) + ar1(visit | id)"]:
        with pytest.raises(jm.FormulaError, match=r"one .*covariance"):
            jm.mmrm(formula, FRAME)


APART = FRAME[FRAME["t"] != 3 * (FRAME["id"] % 2)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frame": pd.concat([FRAME, FRAME[:1]])}, r"subject '\d+' has the visit 'v\d' more than once"),
        ({"frame": APART, "residual": "us(visit | id)"}, "'v1' and 'v4' are never seen together"),
        ({"frame": APART, "residual": "toep(visit | id)"}, r"do not determine 'rho\[lag 3\]'"),
        ({"frame": APART, "residual": "csh(visit | arm / id)"}, "in the arm 'a' has the visit 'v1'"),
        ({"frame": FRAME.drop_duplicates("id")}, "more than one row"),
        ({"frame": FRAME.assign(arm=FRAME["half"]), "residual": "cs(visit | arm / id)"}, "in more than one level"),
        (
            {"frame": FRAME.assign(y=FRAME["y"] * FRAME["t"]), "formula": "y ~ visit", "residual": "us(visit | id)"},
            r"sigma\[v1\]' is zero",
        ),
        ({"frame": FRAME.assign(y=2.0)}, "constant"),
        ({"residual": "cs(visit | id)", "formula": "y ~ (1 | id)"}, "'id' duplicates the residual covariance cs"),
        ({"residual": "toep(visit | id)", "formula": "y ~ (1 | site) + (1 | id)"}, "term of 'id' duplicates"),
        ({"residual": "us(visit | arm / id)", "formula": "y ~ (0 + t | id)"}, "duplicates"),
        ({"residual": "us(visit | id)", "formula": "y ~ (1 | id)", "log_sd": "~ visit"}, "duplicates"),
        ({"formula": "y ~ ar1(0 + visit | id)"}, "duplicates"),
        ({"frame": FRAME[FRAME["t"] < 2], "formula": "y ~ (1 | id)"}, "duplicates"),
        ({"residual": "ar2(visit | id)"}, "Unknown residual covariance 'ar2'. Did you mean 'ar1'"),
        ({"residual": "ar1(0 + visit | id)"}, "Write it as"),
        ({"residual": "ar1(visit | idd)"}, "no column 'idd'"),
        ({"residual": "ar1(id | id)"}, "different columns"),
        ({"residual": "sp_exp(visit | id)"}, "'visit' must hold finite numbers"),
        ({"residual": "us(time | id)"}, "past the limit of 500"),
        ({"log_sd": "~ y"}, "cannot depend on the response"),
        ({"log_sd": "~ (1 | id)"}, "fixed terms alone"),
        ({"log_sd": "~ t + visit"}, "In log_sd.*aliased"),
    ],
)
def test_bad_input_gets_its_cause(arguments, message):
    with pytest.raises(jm.JaxmixError, match=message):
        fit(**arguments)


@pytest.mark.parametrize(
    ("residual", "stated", "message"),
    [
        ("toep(visit | id)", {"sd": 1, "cor": [0.9, 0, 0]}, "positive definite"),
        ("cs(visit | id)", {"sd": 1, "cor": -0.4}, "positive definite"),
        ("ar1(visit | id)", {"cov": 0.5 + np.eye(4)}, "lacks the structure"),
        ("cs(visit | id)", {"cov": np.diag([1, 2, 3, 4])}, "unequal variances"),
        ("csh(visit | id)", {"sd": [1, 2], "cor": 0.1}, r"shape \(4,\)"),
        ("cs(visit | arm / id)", {"a": {"sd": 1, "cor": 0}}, "each of the arms"),
        ("sp_exp(time | id)", {"sd": 1, "cor": 1}, "below one"),
    ],
)
def test_parameters_that_the_structure_cannot_have_are_refused(residual, stated, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.LMM("y ~ 1", FRAME, residual=residual).simulate({"coef": {}, "residual": stated})


def test_the_command_line(run_cli, tmp_path):
    FRAME.assign(visit=WEEKS[FRAME["t"]]).to_csv(tmp_path / "trial.csv", index=False)
    run = run_cli(
        "fit", tmp_path / "trial.csv", "y ~ base + arm", "--residual", "ar1(visit | id)", "--log-sd", "~ x", "--json"
    )
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["loglik"] == pytest.approx(fit(log_sd="~ x").loglik)


@pytest.mark.parametrize("method", ["poly", "consecutive", ["dunnett", "poly"]], ids=str)
def test_trends_take_text_visits_in_the_order_of_their_numbers(method):
    frame = trials.trial()
    weeks = frame.assign(visit=[f"Week {4 * t + 4}" for t in frame["t"]])
    fits = (jm.mmrm("y ~ arm * visit + ar1(visit | id)", own) for own in (frame, weeks))
    expected, found = (fit.emmeans("visit", by="arm").contrast(method, adjust="none") for fit in fits)
    for name in ["estimate", "se"]:
        assert list(found[name]) == pytest.approx(list(expected[name]))
