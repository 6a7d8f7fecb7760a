"""Tests of marginalized models with nine subjects."""

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.errors import silenced

SUBJECT, VISIT = np.divmod(np.arange(9 * 8), 8)
PANEL = pd.DataFrame({"id": SUBJECT, "visit": VISIT, "arm": SUBJECT % 2, "x": VISIT / 7})
COEF, SD = {"Intercept": -0.3, "arm": 0.0, "x": 0.0}, {"log_sd": {"Intercept": 0.0}}


@pytest.fixture(scope="module")
def binary():
    model = jm.MREM("y ~ arm + x", PANEL, "id")
    return model, model.simulate({"coef": COEF, "dependence": SD}, n=1200, seed=1)


def test_the_default_holds_its_level_where_the_normal_does_not(binary):
    batch = binary[0].fit_many(binary[1])
    assert np.mean(batch.p[batch.converged, 1:] < 0.05, axis=0) == pytest.approx([0.05, 0.05], abs=0.018)
    assert np.mean(batch.tests(df="asymptotic").p[batch.converged, 1] < 0.05) > 0.08


def test_the_corrected_sandwich_covers_and_the_plain_one_stays(binary):
    with silenced():
        fits = [fit for y in binary[1][:200] if (fit := binary[0].fit(y)).converged]
    corrected, plain = (
        np.mean([fit.table(df, robust=True)["p"][1:] > 0.05 for fit in fits]) for df in (None, "asymptotic")
    )
    assert plain < 0.92 < corrected < 0.98
    np.testing.assert_allclose(fits[0].table("asymptotic", robust=True)["se"], fits[0].robust_se)
    np.testing.assert_allclose(fits[0].table("asymptotic")["se"], fits[0].se)


@pytest.mark.parametrize(
    ("family", "dependence"),
    [
        ("binary", "ar1"),
        ("binary", "cholesky"),
        ("binary", jm.Transition(log_sd="~ 1")),
        ("ordinal", None),
        ("nominal", None),
    ],
)
def test_a_batch_with_lost_rows_has_the_tests_of_its_single_fits(binary, family, dependence):
    # The first dataset shows no dependence, and so lies on a boundary.
    responses = binary[1][[3, 1]] + (family != "binary") * binary[1][4]
    seen = np.arange(len(PANEL)) % 7 != 3
    with silenced():
        batch = jm.MREM("y ~ arm + x", PANEL, "id", "visit", family, dependence).fit_many(
            responses, observed=[seen] * 2
        )
        fits = [jm.mrem("y ~ arm + x", PANEL.assign(y=y)[seen], "id", "visit", family, dependence) for y in responses]
    for fit, se, p in zip(fits, batch.adjusted_se, batch.p, strict=True):
        np.testing.assert_allclose(fit.table()[["se", "p"]].T, [se, p], rtol=1e-3)
    np.testing.assert_allclose(np.concatenate([fit.anova()["p"] for fit in fits]), batch.anova()["p"], rtol=1e-3)
    assert fits[1].table()["df"].filter(like="arm").between(6, 30).all()


def test_an_autoregression_that_ends_at_one_counts_the_subjects_as_a_random_intercept_does(binary):
    batch = jm.MREM("y ~ arm + x", PANEL, "id", "visit", dependence="ar1").fit_many(binary[1][:16])
    at_one = batch.parameters["rho"] == 1
    assert at_one.any() and batch.df[at_one, 1] == pytest.approx(7, abs=0.5)
