"""Every structure, alone and beside random terms, against formulas on the whole covariance matrix."""

import numpy as np
import pytest
from scipy import linalg

import jaxmix as jm
from tests.mixed.repeated import trials

FRAME = trials.trial()
ARRAYS = {name: column.to_numpy() for name, column in FRAME.items()}
MODELS = [
    ("", {}),
    ("", {"residual": "us(visit | arm / id)", "weights": "w"}),
    ("", {"residual": "us(visit | id)", "log_sd": "~ x"}),
    ("", {"residual": "toeph(visit | id)", "reml": False}),
    ("", {"residual": "sp_exp(time | arm / id)"}),
    ("+ (1 | site)", {"residual": "adh(visit | id)"}),
    ("+ (1 | rater)", {"residual": "csh(visit | id)", "weights": "w"}),
    ("+ (1 | site) + (1 | rater)", {"residual": "ar1(visit | id)", "log_sd": "~ arm"}),
    ("+ (1 | id:half) + (1 | rater)", {"residual": "cs(visit | id)", "reml": False}),
    ("+ (t | id) + (1 | rater)", {"log_sd": "~ arm + x"}),
    ("+ (1 | site) + (1 | id)", {"log_sd": "~ arm + x", "weights": "w"}),
]


@pytest.fixture(scope="module", params=MODELS, ids=str)
def fit(request):
    return jm.lmer(f"y ~ base + arm * t {request.param[0]}", FRAME, **request.param[1])


def test_the_fit_is_the_optimum_of_the_dense_likelihood_with_its_small_sample_methods(fit):
    model, x, y, (moved, size) = fit.model, fit.design.x, fit.response, trials.directions(fit.params)
    v, axes = trials.covariance(model, ARRAYS, fit.params), 3e-4 * np.eye(size)
    loglik, coef, vcov = trials.solve(v, x, y, fit.reml)
    assert fit.converged and not fit.singular and fit.npar == size + len(coef)
    assert (fit.loglik, model.loglik(fit.params)) == pytest.approx((loglik, loglik), abs=1e-8)
    np.testing.assert_allclose(fit.coef, coef, rtol=1e-8)
    np.testing.assert_allclose(fit.vcov, vcov, atol=1e-10)

    def matrix(step):
        return trials.covariance(model, ARRAYS, moved(step))

    def slope(step):
        own = np.linalg.inv(matrix(step))
        projection = own - own @ x @ np.linalg.solve(x.T @ own @ x, x.T @ own)
        weight = np.outer(projection @ y, projection @ y) - (projection if fit.reml else own)
        return np.array([(weight * (matrix(step + h) - matrix(step - h))).sum() / 12e-4 for h in axes])

    errors = np.linalg.inv([(slope(-h) - slope(h)) / 6e-4 for h in axes])
    assert slope(0 * axes[0]) @ errors @ slope(0 * axes[0]) < 1e-7
    inverse, changes = np.linalg.inv(v), np.array([(matrix(h) - matrix(-h)) / 6e-4 for h in axes])
    pull = inverse @ x @ vcov
    projection, slopes = inverse - pull @ x.T @ inverse, np.diagonal(pull.T @ changes @ pull, axis1=1, axis2=2)
    np.testing.assert_allclose(
        fit.table()["df"], 2 * vcov.diagonal() ** 2 / (slopes * (errors @ slopes)).sum(0), rtol=2e-3
    )
    if fit.reml:
        if not model.residual:
            errors = np.linalg.inv(np.einsum("iab,jba->ij", *2 * [projection @ changes]) / 2)
        inflation = np.einsum("ij,iap,jaq->pq", errors, changes @ pull, projection @ changes @ pull)
        table = fit.table("kenward_roger")
        np.testing.assert_allclose(table["se"] ** 2, np.diagonal(vcov + 2 * inflation), rtol=1e-4)
        np.testing.assert_allclose(
            table["df"], 2 * vcov.diagonal() ** 2 / (slopes * (errors @ slopes)).sum(0), rtol=2e-3
        )


def test_effects_residuals_and_predictions(fit):
    model, x, vcov = fit.model, fit.design.x, fit.vcov.to_numpy()
    (z, g), r = trials.effects(model, ARRAYS, fit.params), trials.residual_matrix(model, ARRAYS, fit.params)
    gain = g @ z.T @ np.linalg.inv(r + z @ g @ z.T)
    modes, conditional = gain @ (fit.response - x @ fit.coef), g - gain @ z @ g
    for tables, expected in [(fit.ranef, modes), (fit.ranef_sd, np.sqrt(conditional.diagonal()))]:
        np.testing.assert_allclose(
            np.concatenate([[], *(own.to_numpy().ravel() for own in tables.values())]), expected, atol=1e-9
        )
    order = np.argsort(FRAME["t"].to_numpy(), kind="stable")
    residuals = (fit.response - x @ fit.coef - z @ modes)[order]
    normalized = linalg.solve_triangular(np.linalg.cholesky(r[np.ix_(order, order)]), residuals, lower=True)
    np.testing.assert_allclose(fit.normalized_residuals.iloc[order], normalized, atol=1e-9)
    left = x - z @ gain @ x
    variance = np.diagonal(z @ conditional @ z.T + left @ vcov @ left.T)
    weights = None if model.design.source.weights is None else "w"
    np.testing.assert_allclose(fit.predict(interval="confidence")["se"] ** 2, variance, rtol=1e-8)
    table = fit.predict(FRAME[:9], interval="prediction", weights=weights)
    np.testing.assert_allclose(table["estimate"], fit.fitted[:9])
    np.testing.assert_allclose(table["se"] ** 2, (variance + r.diagonal())[:9], rtol=1e-8)
    assert (table["df"] > 3).all() and "Fixed effects" in str(fit.summary())


def test_simulated_responses_have_the_fitted_covariance(fit):
    root = np.linalg.cholesky(trials.covariance(fit.model, ARRAYS, fit.params))
    whitened = linalg.solve_triangular(root, (fit.simulate(3000, seed=1) - fit.fixed_part).T, lower=True)
    moments = whitened @ whitened.T / 3000
    assert abs(moments - np.eye(len(root))).max() < 5 * np.sqrt(2 / 3000)
    assert np.trace(moments) / len(root) == pytest.approx(1, abs=0.01)


def test_a_batch_equals_its_single_fits(fit):
    model, rng = fit.model, np.random.default_rng(0)
    covariates = {name: rng.normal(size=(3, len(FRAME))) for name in ["base", "x"] if name in model.rows.frame}
    responses = model.simulate(fit.params, 3, covariates=covariates)
    responses[1:][rng.random(responses[1:].shape) < 0.1] = np.nan
    batch = model.fit_many(responses, covariates=covariates)
    weights = None if model.design.source.weights is None else "w"
    for i, response in enumerate(responses):
        own = FRAME.assign(y=response, **{name: values[i] for name, values in covariates.items()})
        single = jm.lmer(model.formula, own, model.reml, weights, **model.residual_options)
        assert (batch.loglik[i], batch.nobs[i]) == pytest.approx((single.loglik, single.nobs), abs=1e-6)
        assert (batch.sigma[i], batch.singular[i]) == pytest.approx((single.sigma, single.singular), rel=0.1)
        np.testing.assert_allclose(
            [batch.coef[i], batch.se[i], batch.df[i]], single.table()[["estimate", "se", "df"]].T, rtol=2e-3, atol=1e-4
        )
        np.testing.assert_allclose(batch.anova().query(f"dataset == {i}")["p"], single.anova()["p"], atol=1e-4)


@pytest.mark.parametrize("random", ["", "+ (1 | site)", "+ (1 | id:half)"])
def test_cluster_robust_errors(random):
    fit = jm.lmer(f"y ~ base + arm * t {random}", FRAME, residual="ar1h(visit | id)")
    x, vcov, site = fit.design.x, fit.vcov.to_numpy(), FRAME["site"].to_numpy()
    r, v = (own(fit.model, ARRAYS, fit.params) for own in (trials.residual_matrix, trials.covariance))
    scores = []
    for rows in (np.flatnonzero(site == own) for own in np.unique(site)):
        whitening = np.linalg.inv(linalg.sqrtm(r[np.ix_(rows, rows)]))
        own, columns = whitening @ v[np.ix_(rows, rows)] @ whitening, whitening @ x[rows]
        root = linalg.sqrtm(own)
        adjustment = root @ np.linalg.inv(linalg.sqrtm(root @ (own - columns @ vcov @ columns.T) @ root)) @ root
        scores.append(
            vcov @ columns.T @ np.linalg.solve(own, adjustment @ whitening @ (fit.response - x @ fit.coef)[rows])
        )
    np.testing.assert_allclose(fit.table(cluster=site)["se"], np.linalg.norm(scores, axis=0), rtol=1e-7)
    with pytest.raises(jm.ModelError, match="reach across the clusters"):
        fit.table(cluster="t")


def test_missing_responses_of_new_subjects_are_predicted_from_their_observed_ones(fit):
    new = trials.trial(9, seed=1)
    arrays, seen = {name: column.to_numpy() for name, column in new.items()}, np.arange(len(new)) % 3 > 0
    new = new.assign(y=new["y"].where(seen))
    if fit.design.groupings or not fit.model.residual:
        with pytest.raises(jm.ModelError, match="conditional=True is for a model with residual="):
            fit.predict(new, conditional=True)
        return
    weights = None if fit.design.source.weights is None else "w"
    r, x = trials.residual_matrix(fit.model, arrays, fit.params), fit.design.fixed.matrix(new)
    gain, mean = r[:, seen] @ np.linalg.inv(r[np.ix_(seen, seen)]), x @ fit.coef.to_numpy()
    of_mean = (x - gain @ x[seen]) @ fit.vcov.to_numpy() @ (x - gain @ x[seen]).T
    means, table = (
        fit.predict(new, conditional=True, interval=own, weights=weights) for own in ["confidence", "prediction"]
    )
    np.testing.assert_allclose(table["estimate"], mean + gain @ (arrays["y"] - mean)[seen])
    np.testing.assert_allclose(table["se"] ** 2 - means["se"] ** 2, (r - gain @ r[seen]).diagonal(), atol=1e-9)
    assert (means["se"] ** 2 > of_mean.diagonal() - 1e-9).all() and (means["df"] > 3).all()
    gaps = fit.predict(new.assign(id=new["id"].where(new["id"] > 0)), conditional=True, weights=weights)
    np.testing.assert_allclose(gaps, table["estimate"].where(new["id"] > 0))


def test_a_conditional_prediction_from_complete_data_is_a_regression_on_the_other_visits():
    frame, new = trials.trial(lost=0.0), trials.trial(3, seed=1, lost=0.0).sort_values(["id", "t"])
    wide, ahead = (own.pivot(index="id", columns="visit", values="y") for own in (frame, new))
    expected = jm.lmer("v4 ~ v1 + v2 + v3", wide).predict(ahead, interval="prediction")
    fit = jm.mmrm("y ~ visit + us(visit | id)", frame)
    found = fit.predict(new.assign(y=new["y"].where(new["t"] < 3)), conditional=True, interval="prediction")[3::4]
    np.testing.assert_allclose(found["estimate"], expected["estimate"], rtol=1e-6)
    np.testing.assert_allclose(39 * found["se"] ** 2, 36 * expected["se"] ** 2, rtol=1e-4)
    np.testing.assert_allclose(found["df"], 39, rtol=1e-3)
