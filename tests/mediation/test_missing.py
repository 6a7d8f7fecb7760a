"""Full-information maximum likelihood."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.mediation.methods.resampling import bootstrap_weights
from tests.mediation.stored.lavaan import gaps

OPTIONS = {"x": "x", "m": "m", "y": "y", "missing": "fiml"}


@pytest.fixture(scope="module")
def holed(data):
    """The mediator is missing where the outcome is high, so that the complete rows give a biased answer."""
    return data.assign(m=data.m.mask((data.y > 3) & (data.index % 3 > 0)), y=data.y.mask(data.index % 10 == 0))


def test_without_gaps_it_is_least_squares(data):
    fit, plain = jm.mediate(data, **OPTIONS, method="sobel"), jm.mediate(data, "x", "m", "y", method="sobel")
    np.testing.assert_allclose([*fit.coef, fit.loglik], [*plain.coef, plain.loglik], rtol=1e-6)


@pytest.mark.slow
def test_every_method_agrees_and_resamples_are_refits(holed):
    fit = jm.mediate(holed, **OPTIONS, method="sobel")
    assert fit.nobs == 160 and "incomplete rows are used" in fit.summary()
    assert fit.predict().isna().equals(holed.m.isna())
    for method in ["monte_carlo", "bayes", "bootstrap"]:
        other = jm.mediate(holed, **OPTIONS, method=method, draws=None if method == "bayes" else 1000)
        np.testing.assert_allclose(other.coef, fit.coef, atol=0.1 * fit.se.min())
        np.testing.assert_allclose(other.se, fit.se, rtol=0.12)
    resample = holed.loc[holed.index.repeat(bootstrap_weights(160, 0)(0, 1)[0].astype(int))]
    np.testing.assert_allclose(other.draws.iloc[0, :3], jm.mediate(resample, **OPTIONS, method="sobel").coef, atol=1e-4)


def test_a_moderated_mediator_is_integrated_out_row_by_row(holed):
    model = jm.Mediation(holed, **OPTIONS, moderator="w", moderates="b", method="sobel")
    coef = {"m": {"Intercept": 1.5, "x": 1.2}, "y": {"Intercept": 0.3, "x": 0.5, "m": 0.4, "w": 0.1, "m:w": 0.08}}
    exact = 0
    for row in holed.dropna(subset=["m", "y"], how="all").itertuples():
        a, b, seen = 1.5 + 1.2 * row.x, 0.4 + 0.08 * row.w, np.isfinite([row.m, row.y])
        mean, cov = np.array([a, 0.3 + 0.5 * row.x + 0.1 * row.w + a * b]), np.outer([1, b], [1, b]) + np.diag([0, 4])
        exact += stats.multivariate_normal(mean[seen], cov[seen][:, seen]).logpdf(np.array([row.m, row.y])[seen])
    assert model.loglik({"coef": coef, "sigma": {"m": 1, "y": 2}}) == pytest.approx(exact)


def test_labels_units_and_row_order_change_nothing():
    data = gaps().assign(x=lambda d: 1.0 * (d.x > 0) + 0 * d.x)
    fit = jm.mediate(data, **OPTIONS, covariates="c", method="sobel")
    moved = data.assign(x=data.x.map({0: "control", 1: "drug"}), c=1e9 + 1e4 * data.c, m=data.m * 1e-6)
    again = jm.mediate(moved.sample(frac=1, random_state=0), **OPTIONS, covariates="c", method="sobel")
    np.testing.assert_allclose(again.effects, fit.effects, rtol=1e-5)
    assert fit.model.loglik(fit.params) == pytest.approx(fit.loglik)
    planned = jm.Mediation(data[["x", "c"]].fillna(0), **OPTIONS, covariates="c", method="sobel")
    batch = planned.fit_many(data[["m", "y"]].to_numpy()[None], covariates={name: [data[name]] for name in "xc"})
    np.testing.assert_allclose([batch.coef[0], batch.se[0]], [fit.coef, fit.se], rtol=1e-5)
    with pytest.raises(jm.ModelError, match="includes the incomplete predictors"):
        fit.model.check_same_measure(jm.Mediation(data, **OPTIONS))


def test_fits_compare_only_on_the_same_values(holed):
    fit = jm.mediate(holed, **OPTIONS, method="sobel")
    assert len(jm.compare(fit, jm.mediate(holed[::-1], **OPTIONS, method="sobel"))) == 2
    with pytest.raises(jm.ModelError, match="different responses"):
        jm.compare(fit, jm.mediate(holed.assign(y=2 * holed.y), **OPTIONS, method="sobel"))


def test_variables_that_are_never_seen_together_are_refused(data):
    apart = data.assign(m=data.m.mask(data.index < 80), y=data.y.mask(data.index >= 80))
    with pytest.raises(jm.DataError, match="not identified: only 0 rows have values of 'y', 'm'"):
        jm.mediate(apart, **OPTIONS, method="sobel")
    batch = jm.Mediation(data, **OPTIONS, method="sobel").fit_many(apart[["m", "y"]].to_numpy()[None])
    assert "too few rows" in batch.reason[0]


def test_a_study_draws_the_gaps_and_fiml_gains_from_them():
    result = jm.study(
        design=pd.DataFrame({"x": np.arange(160) % 2}),
        model={"type": "mediation", **OPTIONS, "method": "sobel"},
        candidates={"fiml": {}, "complete": {"missing": "drop"}},
        params={"coef": {"m": {"x": 1.0}, "y": {"x": 0.2, "m": 0.5}}, "sigma": 1.0, "missing": 0.25},
        replicates=200,
    )
    total = result.estimates.set_index(["term", "model"]).loc["total"]
    assert (
        total["coverage"].between(0.9, 0.99).all() and total.loc["fiml", "rmse"] < 0.93 * total.loc["complete", "rmse"]
    )
