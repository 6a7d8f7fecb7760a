"""Fits: what must not change them, batches, boundaries and simulation."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxmix as jm
from jaxmix.marginalized.design.lanes import pack
from jaxmix.marginalized.fitting.host import HostIntegrator
from jaxmix.marginalized.fitting.integrator import Integrator


def fit(data, formula="y ~ g + x", **options):
    return jm.mrem(formula, data, "id", "t", **options)


def test_row_order_labels_and_units_change_nothing(binary, binary_fit):
    shuffled = binary.sample(frac=1, random_state=0)
    changed = shuffled.assign(id="s" + (shuffled["id"] * 7 % 120).astype(str), x=1e9 + 1e5 * shuffled["x"])
    other = fit(changed.assign(y=changed["y"].map({0: "no", 1: "yes"})))
    assert other.loglik == pytest.approx(binary_fit.loglik, abs=1e-6)
    np.testing.assert_allclose(other.table()["statistic"][1:], binary_fit.table()["statistic"][1:], rtol=1e-4)
    np.testing.assert_allclose(other.delta, binary_fit.delta[shuffled.index], atol=1e-5)
    np.testing.assert_array_equal(other.response, shuffled["y"])
    assert "logit P(y = yes)" in other.summary()


def test_declared_categories_choose_the_event(binary, binary_fit):
    flipped = fit(binary.assign(y=binary["y"] == 1), family="binomial", categories=["true", "false"])
    np.testing.assert_allclose(flipped.coef, -binary_fit.coef, atol=1e-6)


def test_an_offset_is_a_known_coefficient(binary, binary_fit):
    other = fit(binary, "y ~ g + x + offset(2 * x)")
    np.testing.assert_allclose(other.coef + np.array([0, 0, 2]), binary_fit.coef, atol=1e-5)
    np.testing.assert_allclose(other.predict(), binary_fit.predict(), atol=1e-6)


def test_reversing_an_ordinal_response_flips_the_signs(ordinal, ordinal_fit):
    other = fit(ordinal.assign(y=ordinal["y"].cat.codes), family="ordinal", categories=["2", "1", "0"])
    np.testing.assert_allclose(other.coef, -ordinal_fit.coef, atol=1e-5)
    np.testing.assert_allclose(other.cutpoints, -ordinal_fit.cutpoints[::-1], atol=1e-5)
    assert list(ordinal_fit.cutpoints.index) == ["low|mid", "mid|high"]


def test_a_plan_takes_the_order_of_the_response_it_is_given(design, ordinal, ordinal_fit):
    other = jm.MREM("y ~ g + x", design, "id", "t", "ordinal").fit(ordinal["y"])
    pd.testing.assert_series_equal(other.cutpoints, ordinal_fit.cutpoints)


def test_the_nominal_baseline_does_not_change_the_model(design, nominal_fit):
    data = design.assign(y=np.array(["", "bus", "car", "walk"])[nominal_fit.response])
    other = fit(data, family="nominal", categories=["walk", "car", "bus"])
    assert other.loglik == pytest.approx(nominal_fit.loglik, abs=2e-4)
    assert other.coef["walk:x"] == pytest.approx(-nominal_fit.coef["bus:x"], abs=1e-4)
    assert other.model.loglik(other.params) == pytest.approx(other.loglik, abs=2e-4)


def test_the_unit_of_time_only_rescales_rho(design, params):
    model = jm.MREM("y ~ g + x", design, "id", "t", dependence={"kind": "ar1"})
    y = model.simulate({**params, "dependence": {"log_sd": {"Intercept": 0.6}, "rho": 0.85}}, seed=1)[0]
    base = model.fit(y)
    dated = fit(
        design.assign(y=y, t=pd.Timestamp("2020-01-01") + pd.to_timedelta(7 * design["t"], "D")), dependence="ar1"
    )
    assert dated.loglik == pytest.approx(base.loglik, abs=1e-5)
    rho, se = base.dependence_params["rho"], base.dependence_se["rho"]
    assert dated.dependence_params["rho"] ** 7 == pytest.approx(rho, abs=1e-4)
    assert f"Over 7 days, the median time between visits, the correlation is {rho:.3f} (se {se:.3f})" in dated.notes[0]
    coarse = fit(design.assign(y=y, t=design["t"] * 1e-6), dependence="ar1")
    assert coarse.dependence_params["rho"] == 0 and (coarse.simulate(5) == base.simulate(5)).mean() > 0.999
    test = jm.lrt(fit(design.assign(y=y)), base)
    assert test.p == pytest.approx(special.chdtrc(1, test.statistic) / 2)


@pytest.mark.filterwarnings("ignore::jaxmix.DataWarning")
def test_gaps_and_empty_cells_in_a_batch_give_the_single_fit(binary):
    data, formula = binary.assign(f=np.array(["a", "b", "c"])[binary["id"] % 3]), "y ~ f * g + x"
    Y, x = np.tile(data["y"].to_numpy(float), (4, 1)), np.tile(data["x"], (4, 1))
    Y[0, 5] = Y[1, (data["f"] == "c") & (data["g"] == 1)] = Y[2, data["f"] == "a"] = x[3, 7] = np.nan
    batch = jm.MREM(formula, data, "id", "t").fit_many(Y, covariates={"x": x})
    assert batch.estimable.sum(1).tolist() == [7, 6, 1, 7]
    for i in range(4):
        single = jm.mrem(formula, data.assign(y=Y[i], x=x[i]), "id", "t")
        assert (batch.loglik[i], batch.bic[i]) == pytest.approx((single.loglik, single.bic), abs=1e-4)
        np.testing.assert_allclose(batch.coef[i], single.coef.reindex(batch.names), atol=1e-4)


def test_a_batch_equals_its_single_fits_and_flags_bad_datasets(design, params):
    model, rng = jm.MREM("y ~ g + x", design, "id", "t"), np.random.default_rng(0)
    x, observed = rng.normal(size=(6, len(design))), rng.random((6, len(design))) < 0.9
    Y = model.simulate(params, 6, seed=2, covariates={"x": x}).astype(float)
    Y[~observed] = np.nan
    Y[2], Y[3, observed[3].argmax()], Y[4] = 1, np.inf, x[4] > 0
    batch = model.fit_many(Y, covariates={"x": x}, observed=observed)
    assert batch.converged.tolist() == [True, True, False, False, False, True]
    assert all(
        word in reason
        for word, reason in zip(["categories", "cannot take", "separate"], batch.reason[2:5], strict=True)
    )
    assert set(model.true_values(params)) == {*batch.names, *batch.parameters}
    for i in [0, 5]:
        single = fit(design.assign(x=x[i], y=Y[i]))
        assert (batch.loglik[i], batch.bic[i]) == pytest.approx((single.loglik, single.bic), abs=1e-5)
        np.testing.assert_allclose(batch.coef[i], single.coef, atol=1e-5)
        np.testing.assert_allclose(batch.robust_se[i], single.robust_se, rtol=1e-3)


def test_intervals_cover_under_dropout_at_random(design, params):
    model = jm.MREM("y ~ g + x", design, "id", "t")
    Y = model.simulate(params, 200, seed=4)
    leaves = np.random.default_rng(0).random((200, 120, 4)) < 0.4 * Y.reshape(200, 120, 4)
    batch = model.fit_many(Y, observed=(leaves.cumsum(axis=2) - leaves == 0).reshape(200, -1))
    z = (batch.coef - list(params["coef"].values())) / batch.se
    assert batch.converged.all()
    assert np.abs(z.mean(axis=0)).max() < 0.25
    assert 0.92 < (np.abs(z) < 1.96).mean() < 0.98


@pytest.mark.parametrize(
    ("dependence", "stated"),
    [
        (jm.AR1("~ x"), {"log_sd": {"Intercept": 0.7, "x": 0.3}, "rho": -0.8}),
        (jm.Cholesky(2), {"garp": {"lag1": 0.9, "lag2": -0.4}, "log_innovation_variance": {"Intercept": 0.8}}),
        (jm.Transition(log_sd="~ 1"), {"transition": {"Intercept": 1.5}, "log_sd": {"Intercept": 0.3}}),
    ],
)
def test_simulated_responses_have_the_marginal_means(dependence, stated, design, params):
    model, stated = (
        jm.MREM("y ~ g + x", design[:40], "id", "t", dependence=dependence),
        {**params, "dependence": stated},
    )
    Y = model.simulate(stated, 20_000, seed=1)
    p = special.expit(-0.3 + 0.6 * design["g"] + 0.5 * design["x"])[:40]
    assert np.abs((Y.mean(axis=0) - p) / np.sqrt(p * (1 - p) / len(Y))).max() < 4
    np.testing.assert_array_equal(model.simulate(stated, 3, seed=1, start=7000), Y[7000:7003])


def test_cholesky_regressions_and_missed_visits(binary, params):
    by_lag = jm.MREM("y ~ g + x", binary, "id", "t", dependence=jm.Cholesky(2, garp="~ g"))
    in_lag = jm.MREM("y ~ g + x", binary, "id", "t", dependence=jm.Cholesky(2, garp="~ lag * g"))
    variance = {"log_innovation_variance": {"Intercept": 0.2}}
    one = {**params, "dependence": {"garp": {"lag1": 0.5, "lag1:g": 0.2, "lag2": 0.3, "lag2:g": -0.1}, **variance}}
    two = {**params, "dependence": {"garp": {"Intercept": 0.7, "lag": -0.2, "g": 0.5, "lag:g": -0.3}, **variance}}
    np.testing.assert_allclose(by_lag.sd(one), in_lag.sd(two))

    dependence, missed = jm.Cholesky(2, "~ x + t"), binary.index % 7 == 1
    stated = {"garp": {"lag1": 0.5, "lag2": 0.3}, "log_innovation_variance": {"Intercept": 0.2, "x": 0.4, "t": -0.1}}
    full, blank, absent = (
        jm.MREM("y ~ g + x", data, "id", "t", dependence=dependence)
        for data in (binary, binary.assign(y=binary["y"].mask(missed)), binary[~missed])
    )
    stated = {**params, "dependence": stated}
    np.testing.assert_allclose(blank.sd(stated), full.sd(stated)[~missed])
    assert not blank.terms.notes and "takes 'x' from the subject's visit before" in absent.terms.notes[0]


@pytest.mark.parametrize(("pattern", "words"), [([0, 1, 0, 1], "estimated as zero"), ([1, 1, 1, 1], "keeps rising")])
def test_a_boundary_is_singular_explained_and_has_no_standard_error(pattern, words, design):
    y = np.tile(pattern, 120) ^ (design["id"] % 3 == 0)
    result = fit(design.assign(y=y), "y ~ g")
    assert result.singular and result.converged and words in result.notes[-1]
    table, batch = result.table(all_parameters=True), result.model.fit_many([y])
    assert np.isfinite(result.table()).all(axis=None) and np.isfinite(table["estimate"]).all()
    assert table.loc["log_sd[Intercept]", ["se", "lower", "upper"]].isna().all() and np.isnan(table["p"].iloc[-1])
    assert np.isnan(batch.parameter_se["log_sd[Intercept]"]) and np.isfinite(batch.se).all()
    assert result.anova()["p"].item() == pytest.approx(table.loc["g", "p"])
    np.testing.assert_allclose(result.predict(), np.mean(y), atol=5e-3)


def test_one_long_subject_gets_its_own_tier(binary, binary_fit, params):
    long = pd.DataFrame(
        {"id": 999, "t": np.arange(600), "g": 1, "x": np.sin(np.arange(600)), "y": np.arange(600) % 3 // 2}
    )
    model = jm.MREM("y ~ g + x", pd.concat([binary, long]), "id", "t")
    assert sum(tier.cells.size for tier in model.panel.tiers) < 1.3 * model.nobs
    logliks = model.group_loglik(params)
    np.testing.assert_allclose(logliks[:-1], binary_fit.model.group_loglik(params), atol=1e-7)
    z = np.linspace(-4, 4, 4001)
    p = special.expit(model.delta(params)[-600:, None] + np.exp(0.6) * z)
    terms = np.log(np.where(long[["y"]] == 1, p, 1 - p)).sum(axis=0) - z**2 / 2
    assert logliks[999] == pytest.approx(special.logsumexp(terms) + np.log(0.002 / np.sqrt(2 * np.pi)), abs=1e-6)


@pytest.mark.parametrize("longest", [1, 7, 40])
def test_packing_keeps_every_sequence_whole(longest):
    lengths = np.random.default_rng(0).integers(1, longest + 1, 500)
    starts = np.cumsum(lengths) - lengths
    cells = pack(starts, lengths)
    assert sorted(cells[cells >= 0]) == list(range(lengths.sum())) and (cells >= 0).mean() > 0.8
    later = (cells >= 0) & ~np.isin(cells, starts)
    assert not later[:, 0].any() and (np.diff(cells)[later[:, 1:]] == 1).all()


def test_a_fit_pickles(ordinal_fit):
    copy = pickle.loads(pickle.dumps(ordinal_fit))
    assert str(copy) == str(ordinal_fit)
    np.testing.assert_array_equal(copy.delta, ordinal_fit.delta)


@pytest.mark.filterwarnings("ignore::jaxmix.ConvergenceWarning")
@pytest.mark.parametrize("engine", [HostIntegrator, pytest.param(Integrator, marks=pytest.mark.slow)])
def test_lbfgs_goes_on_where_bfgs_runs_out_of_evaluations(engine, monkeypatch):
    """A covariate of log σ that spans nine orders of magnitude leaves a narrow, bent valley."""
    monkeypatch.setattr(HostIntegrator, "suits", lambda *_: engine is HostIntegrator)
    subject, gains = np.repeat(np.arange(16), 4), []
    for seed in [137, 358]:
        rng = np.random.default_rng(seed)
        x, z = rng.normal(size=64), np.exp(5 * rng.normal(size=16))[subject]
        y = rng.logistic(size=64) + 3 * rng.normal(size=16)[subject] + x > 0
        data = {"id": subject, "g": subject % 2, "x": np.sinh(2 * x), "z": z, "y": y}
        model = jm.MREM("y ~ g + x", data, "id", dependence=jm.RandomIntercept("~ z + g"))
        with monkeypatch.context() as patch:
            patch.setattr(engine, "second_try", lambda self, level, controls, matrix, codes, start, curvature: start)
            first = model.fit()
        if not first.converged and (both := model.fit()).converged:
            gains.append(both.loglik - first.loglik)
    assert 0.01 < min(gains) <= max(gains) < 5
