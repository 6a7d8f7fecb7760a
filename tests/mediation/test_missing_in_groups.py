"""Full-information maximum likelihood for an exposure between groups, and for two conditions within persons."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.mediation.results.predictive import pointwise_loglik
from tests.mediation.stored.lavaan import school_gaps
from tests.mediation.test_clusters import BETWEEN, first_resample

OPTIONS = {"x": "x", "m": "m", "y": "y", "group": "g", "missing": "fiml", "method": "sobel"}


def dense_logliks(data, between, within):
    for _, rows in data.groupby("g"):
        values, mean = np.r_[rows.m, rows.y], np.r_[0.5 * rows.x, 0.6 * rows.x]
        cov = np.kron(between, np.ones((len(rows),) * 2)) + np.kron(within, np.eye(len(rows)))
        seen = np.flatnonzero(~np.isnan(values))
        # A mediator of the whole group counts once.
        seen = seen if within[0, 0] else np.r_[seen[seen < len(rows)][:1], seen[seen >= len(rows)]]
        yield stats.multivariate_normal(mean[seen], cov[np.ix_(seen, seen)]).logpdf(values[seen]) if len(seen) else 0


def test_the_likelihood_with_gaps_is_the_dense_one():
    data = school_gaps()
    data.loc[data.g == 1, "m"] = data.loc[data.g.isin([1, 2]), "y"] = np.nan
    between, within = (
        np.outer([m, b * m], [m, b * m]) + np.diag([0, y**2]) for m, b, y in [(0.7, 0.8, 0.5), (1, -0.3, 1.2)]
    )
    assert jm.Mediation(data, **OPTIONS).loglik(BETWEEN) == pytest.approx(sum(dense_logliks(data, between, within)))
    data["m"] = data.groupby("g")["m"].transform("first").where(data.m.notna() & (data.g % 7 > 0))
    found = jm.Mediation(data, **OPTIONS).loglik(BETWEEN | {"within": {"sigma": 1.2}})
    assert found == pytest.approx(sum(dense_logliks(data, between, np.diag([0, 1.2**2]))))


@pytest.mark.slow
def test_resamples_batches_and_each_groups_likelihood_allow_for_the_gaps():
    data = school_gaps()
    fit, resampled = jm.mediate(data, **OPTIONS), jm.mediate(data, **OPTIONS | {"method": "bootstrap"}, draws=100)
    np.testing.assert_allclose(resampled.draws.iloc[0, :3], jm.mediate(first_resample(data), **OPTIONS).coef, atol=1e-3)
    np.testing.assert_allclose(fit.model.fit_many(fit.response[None]).se[0], fit.se)
    by_group = pointwise_loglik(fit._problem, fit.response, fit._fitted.parameters.at(None))
    assert by_group.shape == (1, 60) and by_group.sum() == pytest.approx(fit.loglik)
    assert (fit.predict().isna() == data.m.isna()).all() and "incomplete rows are used" in fit.summary()


def normal_by_em(values):
    """The mean and covariance that maximize the likelihood of incomplete rows."""
    mean, cov = np.nanmean(values, axis=0), np.eye(values.shape[1])
    for _ in range(300):
        filled, spread = values.copy(), np.zeros_like(cov)
        for gap in np.unique(np.isnan(values), axis=0):
            rows, slopes = (np.isnan(values) == gap).all(axis=1), np.linalg.solve(cov[~gap][:, ~gap], cov[~gap][:, gap])
            filled[np.ix_(rows, gap)] = mean[gap] + (values[rows][:, ~gap] - mean[~gap]) @ slopes
            spread[np.ix_(gap, gap)] += rows.sum() * (cov[gap][:, gap] - cov[gap][:, ~gap] @ slopes)
        mean, cov = filled.mean(axis=0), np.cov(filled.T, bias=True) + spread / len(values)
    return mean, cov


@pytest.mark.slow
def test_two_conditions_with_gaps_are_the_regressions_of_a_normal_fitted_by_em():
    rng = np.random.default_rng(0)
    m = 50 + 3 * (rng.normal(size=(80, 1)) + rng.normal(size=(80, 2)) + [0, 0.8])
    wide = np.c_[m, rng.normal(size=(80, 1)) + m * [0.3, 0.6] + rng.normal(size=(80, 2))]
    wide[np.ix_(wide[:, 0] > 53, [1, 3])] = np.nan
    wide[rng.random(wide.shape) < 0.08] = np.nan
    data = pd.DataFrame(
        {"g": np.arange(160) // 2, "x": [0, 1] * 80, "m": wide[:, :2].ravel(), "y": wide[:, 2:].ravel()}
    )
    fit = jm.mediate(data.dropna(subset=["m", "y"], how="all").sample(frac=1, random_state=0), **OPTIONS)
    mean, cov = normal_by_em(wide)
    parts = np.array([[-1, 1, 0, 0], [0.5, 0.5, 0, 0], [0, 0, -1, 1]])
    (a, _, total), moments = parts @ mean, parts @ cov @ parts.T
    indirect = a * np.linalg.solve(moments[:2, :2], moments[:2, 2])[0]
    np.testing.assert_allclose(fit.coef, [indirect, total - indirect, total], rtol=1e-4)
    assert fit.table(standardized=True).loc["total", "estimate"] == pytest.approx(
        total / moments[2, 2] ** 0.5, rel=1e-4
    )
    information, loglik = np.zeros((4, 4)), 0
    for row, seen in zip(wide, ~np.isnan(wide), strict=True):
        information[np.ix_(seen, seen)] += np.linalg.inv(own := cov[np.ix_(seen, seen)])
        loglik += stats.multivariate_normal(mean[seen], own).logpdf(row[seen]) if seen.any() else 0
    assert fit.loglik == pytest.approx(loglik)
    # The expected information leaves out what dropout adds to the error.
    assert 1 <= fit.se["total"] / np.sqrt(parts[2] @ np.linalg.solve(information, parts[2])) < 1.4
    batch = fit.model.fit_many(np.concatenate([fit.response[None], fit.simulate(1)]))
    assert batch.converged.all() and batch.nobs[0] == fit.nobs and batch.se[0] == pytest.approx(fit.se.to_numpy())
    rows = fit.model.rows.frame
    alone = (rows.groupby("g").m.transform("count") == 1) & rows.m.notna()
    np.testing.assert_allclose(fit.simulate(2)[1, alone, 0], rows.m[alone])
    present = rng.random(len(rows)) > 0.15
    batch, single = fit.model.fit_many(fit.response[None], observed=present[None]), jm.mediate(rows[present], **OPTIONS)
    assert batch.nobs[0] == single.nobs and batch.se[0] == pytest.approx(single.se.to_numpy(), rel=1e-4)
