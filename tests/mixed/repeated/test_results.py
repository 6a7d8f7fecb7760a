"""What fits with structured residuals offer, against closed forms and against equivalent models."""

import pickle

import jax
import numpy as np
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.mixed.linear.gls import batch, planning, pooling, reduction
from tests.mixed.repeated import trials

FRAME, COMPLETE = trials.trial(), trials.trial(lost=0.0)


def test_a_model_with_no_random_term_is_least_squares():
    fit = jm.lmer("y ~ base + arm", FRAME)
    x, y, df = fit.design.x, fit.response, len(FRAME) - 3
    coef, (rss,), *_ = np.linalg.lstsq(x, y)
    se = np.sqrt(rss / df * np.linalg.inv(x.T @ x).diagonal())
    for method in [None, "kenward_roger"]:
        np.testing.assert_allclose(fit.table(method)[["estimate", "se", "df"]].T, [coef, se, [df] * 3], rtol=1e-6)
        assert fit.joint_test(["base", "arm[T.b]"], df=method)["den_df"] == pytest.approx(df)
    hat = x @ np.linalg.pinv(x)
    hc2 = np.linalg.norm(np.linalg.pinv(x) * (y - x @ coef) / np.sqrt(1 - hat.diagonal()), axis=1)
    np.testing.assert_allclose(fit.table(cluster=np.arange(len(y)))["se"], hc2)
    cooks = (y - x @ coef) ** 2 * hat.diagonal() / (3 * rss / df * (1 - hat.diagonal()) ** 2)
    np.testing.assert_allclose(fit.influence()["cooks_distance"], cooks)
    assert fit.caic() == pytest.approx(8 - 2 * stats.norm.logpdf(y, x @ coef, fit.sigma).sum())
    assert fit.model.fit_many([y]).caic[0] == pytest.approx(fit.caic())


def test_a_variance_for_each_arm_is_welchs_test():
    expected = stats.ttest_ind(*(FRAME["y"][FRAME["arm"] == arm] for arm in "ba"), equal_var=False)
    found = jm.lmer("y ~ arm", FRAME, log_sd="~ arm").table().iloc[1]
    assert tuple(found[["statistic", "df", "p"]]) == pytest.approx(
        (expected.statistic, expected.df, expected.pvalue), rel=1e-5
    )


def test_us_on_complete_data_is_hotellings_test():
    fit, wide = jm.mmrm("y ~ visit + us(visit | id)", COMPLETE), COMPLETE.pivot(index="id", columns="visit", values="y")
    np.testing.assert_allclose(fit.residual_cov, wide.cov(), rtol=1e-6)
    steps, n = np.diff(wide), len(wide)
    f = n * steps.mean(0) @ np.linalg.solve(np.cov(steps.T), steps.mean(0)) * (n - 3) / (3 * (n - 1))
    assert tuple(fit.anova(df="kenward_roger").loc["visit", ["f", "den_df"]]) == pytest.approx((f, n - 3), rel=1e-5)
    assert fit.variance_components()["se"].iloc[0] == pytest.approx(wide["v1"].var() * np.sqrt(2 / (n - 1)), rel=1e-5)
    # The likelihood of a mean at one visit is that of the visit's rows alone.
    reach = wide["v1"].std(ddof=0) * np.sqrt(np.expm1(stats.chi2.ppf(0.95, 1) / n))
    ends = fit.confint(parameters=["Intercept", "rho[v1,v2]"])[["lower", "upper"]].to_numpy()
    np.testing.assert_allclose(ends[0], wide["v1"].mean() + np.array([-reach, reach]), rtol=1e-5)
    r = wide.corr().iloc[0, 1]
    rise = n * np.log((1 - ends[1] * r) ** 2 / ((1 - ends[1] ** 2) * (1 - r**2)))
    np.testing.assert_allclose(rise, stats.chi2.ppf(0.95, 1), rtol=1e-3)


def test_log_sd_with_an_intercept_alone_is_the_usual_model():
    usual, same = (jm.lmer("y ~ base + t + (1 | id) + (1 | rater)", FRAME, log_sd=own) for own in (None, "~ 1"))
    names = ["t", "sd[id]", "sd[rater]", "icc"]
    for own in (
        lambda fit: fit.table("kenward_roger"),
        lambda fit: fit.confint("wald", names),
        lambda fit: fit.confint("profile", names),
        lambda fit: fit.r2(),
        lambda fit: fit.variance_components()[:2],
        lambda fit: fit.predict(FRAME[:5], interval="prediction"),
        lambda fit: fit.influence("rater")["cooks_distance"],
    ):
        np.testing.assert_allclose(own(same), own(usual), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("term", ["ar1(0 + visit | id)", "cs(0 + visit | site)", "diag(0 + visit | site, hom = TRUE)"])
def test_a_structured_random_term_keeps_its_structure(term):
    fit = jm.lmer(f"y ~ base + t + {term}", FRAME, log_sd="~ x")
    group, (cov,) = term.split()[4].strip(",)"), fit.varcorr.values()
    z = np.kron(np.eye(40)[FRAME[group]], np.ones(4)) * np.tile(np.eye(4)[FRAME["t"]], 40)
    r = np.diag(np.exp(2 * (fit.log_sd_coef.iloc[0] + fit.log_sd_coef.iloc[1] * FRAME["x"])))
    expected = trials.solve(z @ np.kron(np.eye(40), cov) @ z.T + r, fit.design.x, fit.response, True)[0]
    assert fit.converged and fit.loglik == pytest.approx(expected, abs=1e-6)
    assert fit.model.loglik(fit.params) == pytest.approx(expected, abs=1e-6)


def test_a_fixed_sigma_leaves_the_structure_its_correlation():
    free = jm.mmrm("y ~ base + toep(visit | id)", FRAME, weights="w")
    held = jm.mmrm("y ~ base + toeph(visit | id)", FRAME, weights="w", sigma=free.sigma)
    assert (held.loglik, held.npar) == pytest.approx((free.loglik, free.npar - 1)) and "only the corr" in held.notes[-1]
    np.testing.assert_allclose(held.residual_cov, free.residual_cov, rtol=1e-3)


def test_a_boundary_is_a_singular_fit_whose_tests_are_those_of_the_simpler_model():
    frame = COMPLETE.assign(y=COMPLETE["x"] - 0.9 * COMPLETE.groupby("id")["x"].transform("mean"))
    plain = jm.lmer("y ~ base + t", frame)
    for formula, options, name in [
        ("", {"residual": "sp_exp(t | id)"}, "range"),
        ("+ (1 | id)", {"log_sd": "~ 1"}, "sd[id]"),
    ]:
        fit = jm.lmer(f"y ~ base + t {formula}", frame, **options)
        assert fit.converged and fit.singular and fit.notes[-1].startswith("Singular fit")
        np.testing.assert_allclose(fit.table(), plain.table(), rtol=1e-3, atol=1e-6)
        assert np.isnan(fit.confint("wald", name)["se"]).all()
        lower, upper = fit.confint("profile", name).iloc[0][["lower", "upper"]]
        assert 0 <= lower < 0.05 < upper < 1


def test_too_few_subjects_for_us_is_a_failure_that_says_so():
    frame = COMPLETE[COMPLETE["id"] < 4]
    with pytest.warns(jm.ConvergenceWarning, match="fewer parameters"):
        fit = jm.mmrm("y ~ visit + us(visit | id)", frame)
    assert not fit.converged and not fit.model.fit_many([fit.response]).converged[0]


@pytest.mark.parametrize(
    ("smaller", "larger", "method"),
    [
        (("", None), ("", "ar1(visit | id)"), "chi-square"),
        (("", "ar1(visit | id)"), ("", "toeph(visit | arm / id)"), "chi-square"),
        (("+ (t | id)", None), ("", "us(visit | id)"), "chi-square"),
        (("", None), ("", "sp_exp(time | id)"), "mixture"),
        (("", "us(visit | id)"), ("+ (1 | site)", "us(visit | id)"), "mixture"),
        (("", None), ("+ (1 | site)", None), "exact"),
        (("", "ar1(visit | id)"), ("+ (t | site)", "ar1(visit | id)"), "bootstrap"),
        (("", "cs(visit | id)"), ("", "adh(visit | id)"), None),
        (("+ (1 | site)", None), ("", "us(visit | id)"), None),
    ],
)
def test_likelihood_ratio_tests_know_which_covariances_are_nested(smaller, larger, method):
    one, other = (
        jm.lmer(f"y ~ base + t {own[0]}", frame, residual=own[1])
        for own, frame in [(smaller, FRAME), (larger, FRAME[::-1])]
    )
    if method is None:
        with pytest.raises(jm.ModelError, match="not nested"):
            jm.lrt(one, other)
    else:
        test = jm.lrt(one, other, n=40)
        assert method in test.method and ("mixture" in test.method) == (method == "mixture")
        assert test.statistic == pytest.approx(2 * (other.loglik - one.loglik))


def test_a_fit_can_be_saved_refitted_plotted_and_refuses_what_has_no_meaning():
    fit = pickle.loads(pickle.dumps(jm.mmrm("y ~ base + arm + csh(visit | id)", FRAME)))
    wald, bootstrap = fit.confint("wald"), fit.confint("bootstrap", n=300)
    assert (abs(bootstrap[["lower", "upper"]] - wald[["lower", "upper"]]).max(axis=1) < wald["se"]).all()
    without = jm.mmrm("y ~ base + arm + csh(visit | id)", FRAME[FRAME["id"] != 3])
    assert fit.influence(levels=[3])["rho"].item() == pytest.approx(without.params["residual"]["cor"], abs=1e-4)
    assert fit.drop1().loc["arm", "statistic"] == pytest.approx(jm.lrt(fit.update(". ~ . - arm"), fit).statistic)
    assert all(fit.plot(kind).axes for kind in ["residuals", "qq", "influence"])
    for method, name in [
        (fit.rlrt, "rlrt"),
        (fit.caic, "conditional AIC"),
        (lambda: fit.icc, "icc"),
        (lambda: fit.plot("caterpillar"), "caterpillar"),
    ]:
        with pytest.raises(jm.ModelError, match=name):
            method()
    with pytest.raises(jm.DataError, match="'v9' of 'visit' was not estimated"):
        fit.predict(FRAME.assign(visit="v9"), interval="prediction")
    with pytest.raises(jm.DataError, match="not 'visit'"):
        fit.model.fit_many([fit.response], covariates={"visit": [FRAME["visit"]]})


@pytest.mark.parametrize(
    ("random", "residual", "varied"), [("", "us(visit | arm / id)", True), ("+ (t | id)", "ar1(visit | id)", False)]
)
def test_pooling_subjects_changes_no_result_and_a_bad_dataset_spoils_no_other(random, residual, varied, monkeypatch):
    frame, rng = trials.trial(120, lost=0.03), np.random.default_rng(0)
    model = jm.LMM(f"y ~ base + arm * visit {random}", frame, residual=residual)
    responses = model.fit().simulate(60)
    responses[frame["t"].to_numpy() >= rng.geometric(0.12, (60, 120))[:, frame["id"]]] = np.nan
    responses[0], responses[1, 0], responses[2], responses[3, frame["t"] == 3] = 1.0, np.inf, np.nan, np.nan
    covariates = {"base": rng.normal(size=(60, 120))[:, frame["id"]]} if varied else None
    monkeypatch.setattr(pooling, "_FEWEST_VALUES", 0)
    pooled = model.fit_many(responses, covariates=covariates)
    monkeypatch.setattr(reduction, "pool", lambda *_: None)
    apart = model.fit_many(responses, covariates=covariates)
    assert list(pooled.converged[:5]) == [False, False, False, not varied, True] and pooled.converged[4:].all()
    assert list(pooled.reason) == list(apart.reason)
    for name in ["loglik", "coef", "se", "df"]:
        np.testing.assert_allclose(getattr(pooled, name), getattr(apart, name), rtol=1e-4, atol=1e-6)


def test_long_series_that_share_their_covariance_fit_as_the_dense_formula_does():
    frame = trials.trial(8, 70, lost=0.0).query("id > 2 or t < 60")
    fit = jm.lmer("y ~ x + (1 | id)", frame, residual="ar1(t | id)")
    batch = fit.model.fit_many([fit.response, 2 * fit.response])
    v = trials.covariance(fit.model, {name: column.to_numpy() for name, column in frame.items()}, fit.params)
    assert fit.loglik == pytest.approx(trials.solve(v, fit.design.x, fit.response, True)[0], abs=1e-8)
    np.testing.assert_allclose(batch.se, [fit.se, 2 * fit.se], rtol=1e-6)


def test_the_shipped_study_holds_its_type_one_error_and_has_the_power_of_the_formula():
    result = jm.study(
        "power-mmrm", grid={"difference": [0.0, -3.0], "subjects": [200]}, replicates=1000, missing={}, report={}
    )
    df = 200 - 3
    power = stats.nct.sf(stats.t.isf(0.025, df), df, 3 / (7 * np.sqrt(4 / 200)))
    assert (abs(result.power["power"] - [0.05, power]) < 3 * result.power["mcse"]).all()


def test_a_pilot_fit_serves_a_study_of_other_sizes():
    pilot = jm.mmrm("y ~ arm + t + ar1(visit | arm / id)", FRAME)
    design = {"layout": "extend", "data": FRAME, "size": 120, "along": "id"}
    estimates = jm.study(pilot=pilot, design=design, replicates=200).estimates.set_index("term")
    assert estimates.loc["rho[b]", "true"] == pytest.approx(pilot.params["residual"]["b"]["cor"])
    assert (abs(estimates["bias"]) < 5 * estimates["bias_mcse"]).all()


@pytest.mark.parametrize(
    ("random", "own"), [("", {"residual": "csh(visit | id)"}), ("+ (1 | site)", {"log_sd": "~ x"})]
)
def test_compiled_batches_equal_those_in_numpy(random, own, monkeypatch):
    frame = trials.trial(120, lost=0.0)
    model = jm.LMM(f"y ~ base + arm * visit {random}", frame, **own)
    responses = model.fit().simulate(30)
    responses[np.random.default_rng(0).random(responses.shape) < 0.1] = np.nan
    expected = model.fit_many(responses)
    monkeypatch.setattr(batch, "on_accelerator", lambda: True)
    with jax.enable_x64(True):
        found = model.fit_many(jax.numpy.asarray(responses))
    assert found._is_compiled and found.converged.all()
    for name in ["loglik", "coef", "se", "df"]:
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-7)


def test_visits_that_are_almost_copies_give_the_right_df_or_a_warning():
    level = COMPLETE.groupby("id")["x"].transform("mean")
    noise = np.random.default_rng(0).normal(size=len(level))
    fit = jm.mmrm("y ~ visit + us(visit | id)", COMPLETE.assign(y=level + 1e-3 * noise))
    np.testing.assert_allclose(fit.table()["df"], 39, rtol=2e-3)
    with pytest.warns(jm.ConvergenceWarning):
        jm.mmrm("y ~ visit + us(visit | id)", COMPLETE.assign(y=level + 3e-5 * noise))


@pytest.mark.parametrize(
    ("random", "reml"), [("(t | site)", False), ("(1 | site) + (1 | id)", True), ("(t | id) + (1 | rater)", True)]
)
def test_blocks_of_low_rank_give_what_dense_ones_do(random, reml, monkeypatch):
    frame, found = trials.trial(60), []
    for most in (1, 1000):
        monkeypatch.setattr(planning, "_MOST_DENSE_ROWS", most)
        fit = jm.lmer(f"y ~ base + x + {random}", frame, reml, "w", log_sd="~ x")
        assert any(own.cell.ndim == 2 for own in fit.model.gls.estimator.layout.stacks) == (most == 1)
        responses = np.where(np.random.default_rng(0).random((3, fit.nobs)) < 0.1, np.nan, fit.response)
        many = fit.model.fit_many(responses, covariates={"x": frame["x"].to_numpy() * [[1], [2], [-1]]})
        found.append([fit.loglik, fit.table("kenward_roger" if reml else None), many.loglik, many.se, many.df])
    for low_rank, dense in zip(*found, strict=True):
        np.testing.assert_allclose(low_rank, dense, rtol=1e-6, atol=1e-9)


def test_log_sd_takes_groups_of_any_size():
    rng, group = np.random.default_rng(0), np.arange(30_000) % 3
    x = rng.normal(size=len(group))
    frame = {"g": group, "x": x, "y": group + np.exp(0.3 * x) * rng.normal(size=len(x))}
    assert jm.LMM("y ~ 1 + (1 | g)", frame, log_sd="~ x").fit().log_sd_coef["x"] == pytest.approx(0.3, abs=0.015)


def test_the_optimum_where_one_visit_has_almost_no_residual_variance_is_found():
    rng, (subject, t) = np.random.default_rng(2), np.divmod(np.arange(160), 4)
    sd = 1 + np.arange(4) / 5
    y = rng.multivariate_normal(np.zeros(4), 0.5 ** abs(t[:4, None] - t[:4]) * np.outer(sd, sd) + 0.5, 40).ravel()
    fit = jm.lmer("y ~ t + (1 | id)", {"id": subject, "t": t, "y": y}, residual="csh(t | id)")
    # The best of 25 random starts of SciPy on the dense likelihood.
    assert fit.converged and fit.loglik == pytest.approx(-255.65293, abs=1e-4)


@pytest.mark.parametrize("sd", [1e2, 1e4])
def test_crossed_effects_far_larger_than_the_residuals_keep_their_df(sd):
    frame, rng = trials.trial(60), np.random.default_rng(0)
    frame = frame.assign(y=frame["y"] + sd * rng.normal(size=6)[frame["rater"]])
    usual, same = (jm.lmer("y ~ x + (1 | id) + (1 | rater)", frame, **own) for own in ({}, {"log_sd": "~ 1"}))
    assert same.converged and same.model.gls.estimator.layout.outer is not None
    for df in ["satterthwaite", "kenward_roger"]:
        np.testing.assert_allclose(same.table(df)["se"], usual.table(df)["se"], rtol=2e-3)
        # The intercept is all but the mean of six raters.
        assert same.table(df).loc["Intercept", "df"] == pytest.approx(5, rel=1e-3)
