"""The bootstrap, intervals from draws, simulation and batches."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.mediation.methods.intervals import percentile_curve, read_tests
from jaxmix.mediation.methods.resampling import bootstrap_weights

PARAMS = {"coef": {"m": {"x": 0.6}, "y": {"x": 0.2, "m": 0.5}}, "sigma": {"m": 1.0, "y": 2.0}}
METHODS = ["sobel", "bootstrap", "monte_carlo", "bayes"]


def planned(data, method="sobel", **options):
    return jm.Mediation(data[["x"]], "x", "m", "y", method=method, **options)


def product(x, m, y):
    design = np.column_stack([np.ones(len(x)), x, m])
    return np.polyfit(x, m, 1)[0] * np.linalg.lstsq(design, y)[0][2]


def test_resamples_are_refits_and_bca_is_scipys(data):
    fit = jm.mediate(data, "x", "m", "y", method="bootstrap", interval="bca", seed=4)
    columns = data[["x", "m", "y"]].to_numpy().T
    for index, counts in enumerate(bootstrap_weights(len(data), 4)(0, 3)):
        assert fit.draws["indirect"][index] == pytest.approx(product(*np.repeat(columns, counts.astype(int), axis=1)))

    class Earlier:
        bootstrap_distribution = fit.draws["indirect"].to_numpy()

    theirs = stats.bootstrap(tuple(columns), product, paired=True, n_resamples=0, bootstrap_result=Earlier)
    np.testing.assert_allclose(fit.effects.loc["indirect", ["lower", "upper"]], theirs.confidence_interval)


def test_a_rare_level_of_a_covariate_fails_no_resample_but_a_rare_exposure_is_counted(data):
    rare = 1.0 * (np.arange(len(data)) == 5)
    assert jm.mediate(data.assign(c=rare), "x", "m", "y", "c", "bootstrap").failed_resamples == 0
    with pytest.warns(jm.ConvergenceWarning, match="of 5,000 resamples could not be fitted"):
        fit = jm.mediate(data.assign(x=rare), "x", "m", "y", "c", "bootstrap")
    assert fit.failed_resamples == pytest.approx(5000 / np.e, rel=0.06) and not fit.converged


def test_p_is_below_alpha_exactly_when_zero_is_outside():
    draws = np.random.default_rng(0).normal(np.linspace(-4, 4, 400), 1, (2000, 400))
    for level in [0.5, 0.87, 0.95, 0.999]:
        tests = read_tests(draws.mean(axis=0), draws.std(axis=0), percentile_curve(draws), 2000, level)
        np.testing.assert_array_equal(tests.p < 1 - level, (tests.lower > 0) | (tests.upper < 0))
        np.testing.assert_allclose(tests.lower, np.quantile(draws, (1 - level) / 2, axis=0))


def test_simulation_follows_the_params_however_it_is_split(data):
    model = planned(data)
    datasets = model.simulate(PARAMS, 200, seed=1)
    np.testing.assert_array_equal(model.simulate(PARAMS, 30, seed=1, start=150), datasets[150:180])
    x, (m, y) = data.x.to_numpy(), np.moveaxis(datasets, -1, 0)
    errors = np.stack([m - 0.6 * x, y - 0.2 * x - 0.5 * m]).reshape(2, -1)
    np.testing.assert_allclose(errors @ errors.T / errors.shape[1], [[1, 0], [0, 4]], atol=0.08)
    assert model.true_values(PARAMS) == pytest.approx({"indirect": 0.3, "direct": 0.2, "total": 0.5})


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_equals_its_single_fits_and_flags_bad_datasets(data, method):
    model = planned(data, method)
    datasets = model.simulate(PARAMS, 6)
    datasets[1, 3, 0], datasets[2, :, 1], datasets[3, :, 0] = np.inf, 1.0, 2 * data.x
    batch = pickle.loads(pickle.dumps(model.fit_many(datasets)))
    assert batch.converged.tolist() == [True, False, False, False, True, True] and np.isnan(batch.p[1:4]).all()
    assert "not finite" in batch.reason[1] and all("collinear" in reason for reason in batch.reason[2:4])
    fit, tests = model.fit(datasets[4]), batch.tests(0.9)
    # The two methods with random coefficients draw them afresh for each dataset.
    tolerance = 1e-10 if method in ("sobel", "bootstrap") else 0.12 * fit.se.max()
    found = np.transpose([batch.coef[4], batch.se[4], tests.lower[4], tests.upper[4]])
    np.testing.assert_allclose(found, fit.table(level=0.9)[["estimate", "se", "lower", "upper"]], atol=tolerance)
    assert batch.names == tuple(fit.effects.index) and batch.loglik[4] == pytest.approx(fit.loglik)
    np.testing.assert_allclose(model.fit_many(datasets[::-1]).se[1], batch.se[4])
    assert len(batch.to_frame(tests=True)) == 6


@pytest.mark.parametrize("method", ["sobel", "bootstrap"])
def test_each_dataset_may_have_its_own_exposure_and_rows(data, method):
    rng = np.random.default_rng(0)
    model, x, observed = planned(data, method), rng.normal(size=(6, 160)), rng.random((6, 160)) < 0.8
    datasets = model.simulate(PARAMS, 6, covariates={"x": x})
    datasets[~observed], observed[0, 4:] = np.nan, False
    batch = model.fit_many(datasets, covariates={"x": x}, observed=observed)
    np.testing.assert_array_equal(model.fit_many(datasets, covariates={"x": x}).coef[1:], batch.coef[1:])
    rows = observed[2]
    single = jm.mediate(
        {"x": x[2, rows], "m": datasets[2, rows, 0], "y": datasets[2, rows, 1]}, "x", "m", "y", method=method
    )
    np.testing.assert_allclose([batch.coef[2], batch.se[2]], [single.coef, single.se])
    assert batch.converged.tolist() == [False] + [True] * 5 and batch.nobs[2] == rows.sum()


def test_exact_draws_of_parallel_mediators_have_the_classical_spread(data):
    options = {"x": "x", "m": ["m", "m2"], "y": "y"}
    classical = jm.mediate(data, **options, method="sobel")
    batch = jm.Mediation(data, **options, draws=40_000).fit_many(classical.response[None])
    np.testing.assert_allclose(batch.se[0], classical.se, rtol=0.04)
    np.testing.assert_allclose(batch.coef[0], classical.coef, atol=0.005)


def test_intervals_cover(data):
    model = planned(data, "bayes", draws=1000)
    tests = model.fit_many(model.simulate(PARAMS, 600)).tests(0.9)
    truth = list(model.true_values(PARAMS).values())
    np.testing.assert_allclose(((tests.lower < truth) & (truth < tests.upper)).mean(axis=0), 0.9, atol=0.04)


def test_a_binary_batch_is_unbiased_and_flags_separation(data):
    model = planned(data, family="logit")
    params = {**PARAMS, "sigma": {"m": 1.0}}
    datasets = model.simulate(params, 256)
    datasets[0, :, 1], datasets[1, 0, 1] = datasets[0, :, 0] > 0, 2
    batch = model.fit_many(datasets)
    assert batch.converged.tolist() == [False] * 2 + [True] * 254
    assert "separate" in batch.reason[0] and "cannot take" in batch.reason[1]
    error = batch.coef[2:] - list(model.true_values(params).values())
    assert (np.abs(error.mean(axis=0)) < 0.25 * error.std(axis=0)).all()


@pytest.mark.slow
def test_a_dataset_that_lacks_a_level_of_a_covariate_gets_its_single_fit():
    rng, roles = np.random.default_rng(0), {"x": "x", "m": "m", "y": "y", "covariates": ["c"], "method": "sobel"}
    data, Y = pd.DataFrame({"x": rng.normal(size=60), "c": list("abc") * 20}), rng.normal(size=(2, 60, 2))
    Y[0, data["c"] == "a", 1] = Y[1, data["c"] == "c", 0] = np.nan
    batch = jm.Mediation(data, **roles).fit_many(Y)
    for index, y in enumerate(Y):
        single = jm.mediate(data.assign(m=y[:, 0], y=y[:, 1]), **roles)
        np.testing.assert_allclose([*batch.coef[index], batch.bic[index]], [*single.coef, single.bic])
    drawn = jm.Mediation(data, **roles | {"method": "bayes"}).fit_many(Y)
    np.testing.assert_allclose(drawn.tests().upper[:, 1:], batch.tests().upper[:, 1:], atol=0.1)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_missing_label_drops_its_row_and_too_few_groups_fail():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=60), "c": list("abc") * 20, "g": np.arange(60) // 10})
    Y, c = rng.normal(size=(1, 60, 2)), np.array([[None, *data["c"][1:]]])
    batch = jm.Mediation(data, "x", "m", "y", ["c"], "sobel").fit_many(Y, covariates={"c": c})
    single = jm.mediate(data.assign(m=Y[0, :, 0], y=Y[0, :, 1])[1:], "x", "m", "y", ["c"], "sobel")
    assert batch.loglik[0] == pytest.approx(single.loglik)
    grouped = jm.Mediation(data, "x", "m", "y", group="g").fit_many(Y, observed=[data["g"] < 4])
    assert "too few" in grouped.reason[0]


def test_a_compiled_study_draws_and_fits_what_the_host_does(monkeypatch):
    def run():
        return jm.study(
            design={"layout": "independent", "rows": 40},
            covariates={"x": {"distribution": "normal"}},
            missing={"at_random": 0.1},
            model={"type": "mediation", "x": "x", "m": "m", "y": "y", "method": "sobel"},
            params=PARAMS,
            replicates=200,
        ).estimates

    on_host, sources, fit_source = run(), [], jm.Mediation.fit_source
    monkeypatch.setattr("jaxmix.numerics.stages.FEWEST_COMPILED", 1)
    monkeypatch.setattr(jm.Mediation, "fit_source", lambda *a, **k: sources.append(a) or fit_source(*a, **k))
    pd.testing.assert_frame_equal(run(), on_host, rtol=1e-9)
    assert sources
