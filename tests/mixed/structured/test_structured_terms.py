import pickle

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.results.response import Pairing
from tests.mixed.structured import dense

GROUPS, VISITS = 16, 4
LAGS = abs(np.subtract.outer(*2 * [np.arange(VISITS)]))
STRUCTURES = {
    "diag(0 + visit | g, hom = TRUE)": (lambda own: own[0] ** 2 * (LAGS == 0), [1]),
    "ar1(0 + visit | g)": (lambda own: own[0] ** 2 * own[1] ** LAGS, [1, 0.3]),
    "cs(0 + visit | g)": (lambda own: np.outer(own[:4], own[:4]) * own[4] ** (LAGS > 0), [1, 1, 1, 1, 0.3]),
}
AR1 = "y ~ x + ar1(0 + visit | g)"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(2)
    g, time = np.repeat(np.arange(GROUPS), 2 * VISITS), np.tile(np.arange(VISITS), 2 * GROUPS)
    effects = rng.multivariate_normal(np.zeros(VISITS), 2 * 0.5**LAGS, GROUPS)[g, time]
    x = rng.normal(size=len(g))
    frame = pd.DataFrame({"y": x + effects + rng.normal(size=len(g)), "x": x, "g": g, "time": time})
    return frame.assign(visit=[f"v{own}" for own in time], count=rng.poisson(np.exp(1 + effects / 2))).sample(
        110, random_state=0
    )


@pytest.fixture(scope="module")
def ar1(data):
    return jm.lmer(AR1, data)


@pytest.mark.parametrize("term", STRUCTURES)
def test_fit_and_small_sample_tests_agree_with_dense_formulas(data, term):
    (structure, start), times = STRUCTURES[term], np.ix_(data.time, data.time)
    x, y, same = np.column_stack([np.ones(len(data)), data.x]), data.y.to_numpy(), dense.same(data.g)

    def covariance(own):
        return same * structure(own)[times] + own[-1] ** 2 * np.eye(len(y))

    fit, (loglik, best) = jm.lmer(f"y ~ x + {term}", data), dense.maximum(x, y, covariance, [*start, 1])
    assert (fit.converged, fit.singular, fit.npar) == (True, False, 2 + len(best))
    assert fit.loglik == pytest.approx(loglik, abs=1e-6)
    np.testing.assert_allclose(fit.varcorr["g"], structure(best), atol=2e-3)
    np.testing.assert_allclose(fit.table()["df"], dense.satterthwaite(x, y, covariance, best), rtol=2e-3)
    np.testing.assert_allclose(fit.table("kenward_roger")["se"], dense.kenward_roger(x, covariance, best), rtol=2e-4)


def test_a_correlation_at_its_end_is_singular_and_equals_the_random_intercept(data):
    y = data.y - data.groupby(["g", "visit"]).y.transform("mean") + 3 * np.sin(data.g)
    fit, intercept = (jm.lmer(formula, data.assign(y=y, x=np.cos(data.g))) for formula in (AR1, "y ~ x + (1 | g)"))
    assert fit.singular and "ar1 correlation of 'g' is 1," in " ".join(fit.notes)
    assert fit.loglik == pytest.approx(intercept.loglik, abs=1e-6)
    np.testing.assert_allclose(fit.table()["df"], intercept.table()["df"], rtol=1e-3)


def test_visits_named_by_text_go_by_their_numbers_or_are_refused(data, ar1):
    weeks = jm.lmer(AR1, data.assign(visit=[f"Week {own}" for own in np.array([2, 4, 10, 12])[data.time]]))
    assert weeks.loglik == pytest.approx(ar1.loglik, abs=1e-7)
    assert weeks.varcorr["g"].loc["visit[Week 4]", "visit[Week 10]"] == pytest.approx(ar1.varcorr["g"].iloc[1, 2], 1e-3)
    named = data.assign(visit=np.array(["spring", "summer", "autumn", "winter"])[data.time])
    with pytest.raises(jm.DataError, match="depends on the order"):
        jm.LMM(AR1, named)
    stated = jm.lmer("y ~ x + ar1(0 + factor(visit, levels = c('spring', 'summer', 'autumn', 'winter')) | g)", named)
    assert stated.loglik == pytest.approx(ar1.loglik, abs=1e-7)


def test_a_visit_that_all_missed_leaves_its_gap_in_refits_too(data):
    gapped, left = data.assign(y=data.y.where(data.time != 1)), data[data.time != 1]
    x, lags = np.column_stack([np.ones(len(left)), left.x]), LAGS[np.ix_(left.time, left.time)]

    def covariance(own):
        return dense.same(left.g) * own[0] ** 2 * own[1] ** lags + own[2] ** 2 * np.eye(len(left))

    fit, (loglik, best) = jm.lmer(AR1, gapped), dense.maximum(x, left.y.to_numpy(), covariance, [1, 0.3, 1])
    assert "still counts in the lags" in " ".join(fit.notes)
    assert "cor[visit[v2],visit[v3]|g]" in fit.estimands
    np.testing.assert_allclose(
        fit.table()["df"], dense.satterthwaite(x, left.y.to_numpy(), covariance, best), rtol=2e-3
    )
    others = [
        jm.LMM("y ~ x + (1 | g)", gapped).rebuilt(formula=AR1),
        pickle.loads(pickle.dumps(fit.model)).rebuilt().rebuilt(),
        jm.LMM("y ~ x + ar1(0 + factor(time) | g)", gapped).rebuilt(),
        jm.LMM(AR1, gapped.assign(visit=[f"Week {own}" for own in np.array([4, 8, 12, 16])[data.time]])),
    ]
    assert [fit.loglik, *(own.fit().loglik for own in others)] == pytest.approx([loglik] * 5, abs=1e-6)
    assert not any("unevenly" in note for note in others[2].design.notes)
    assert (
        jm.GLMM("count ~ ar1(0 + visit | g)", gapped.assign(count=gapped["count"] + 0 * gapped.y), "poisson")
        .rebuilt()
        .design.covariance
        == fit.design.covariance
    )


def test_a_batch_equals_its_single_fits_and_recovers_the_stated_correlation(data, ar1):
    params = {"coef": {"Intercept": 0, "x": 1}, "sd": {"g": 2}, "cor": {"g": -0.4}, "sigma": 1}
    assert ar1.model.true_values(params) == pytest.approx(
        {"Intercept": 0, "x": 1, "sd[visit[v0]|g]": 2, "cor[visit[v0],visit[v1]|g]": -0.4, "sigma": 1}
    )
    responses = ar1.model.simulate(params, 200)
    batch = ar1.model.fit_many(responses)
    assert batch.converged.all()
    assert batch.parameters["cor[visit[v0],visit[v1]|g]"].mean() == pytest.approx(-0.4, abs=0.04)
    for index in range(3):
        single = ar1.model.fit(responses[index])
        assert batch.loglik[index] == pytest.approx(single.loglik, abs=1e-6)
        np.testing.assert_allclose(batch.df[index], single.table()["df"], rtol=1e-3)


def test_the_profile_of_the_correlation_ends_where_the_deviance_has_risen(data, ar1):
    x, y, times = np.column_stack([np.ones(len(data)), data.x]), data.y.to_numpy(), np.ix_(data.time, data.time)
    top = ar1.model.by_ml.fit().loglik
    for rho in ar1.confint(parameters="cor[visit[v0],visit[v1]|g]").iloc[0][["lower", "upper"]]:
        parts = np.array([dense.same(data.g) * (rho**LAGS)[times], np.eye(len(y))])
        held = dense.maximum(x, y, lambda own, parts=parts: np.tensordot(own**2, parts, 1), [1, 1], reml=False)[0]
        assert 2 * (top - held) == pytest.approx(3.8415, abs=2e-3)


@pytest.mark.parametrize(
    ("smaller", "larger", "null"),
    [
        ("diag(0 + visit | g, hom=T)", "ar1(0 + visit | g)", "chi-square"),
        ("ar1(0 + visit | g)", "ar1(0 + visit | g, hom=F)", "chi-square"),
        ("ar1(0 + visit | g)", "(0 + visit | g)", "chi-square"),
        ("diag(0 + visit | g)", "cs(0 + visit | g)", "chi-square"),
        ("(1 | g)", "ar1(0 + visit | g)", "mixture"),
        ("(1 | g)", "cs(0 + visit | g)", "mixture"),
        ("ar1(0 + visit | g)", "(1 | g) + ar1(0 + visit | g)", "Crainiceanu"),
        ("(1 | g)", "(1 | g) + ar1(0 + visit | g)", None),
        ("(1 | time)", "(1 | time) + cs(0 + visit | g)", None),
        ("cs(0 + visit | g, hom=T)", "ar1(0 + visit | g, hom=F)", "not nested"),
        ("ar1(0 + visit | g)", "cs(0 + visit | g)", "not nested"),
    ],
)
def test_nesting_and_the_null_distribution(data, smaller, larger, null):
    small, large = (jm.LMM(f"y ~ x + {term}", data) for term in (smaller, larger))
    pairing = Pairing(np.arange(len(data)))
    if null == "not nested":
        with pytest.raises(jm.ModelError, match=null):
            large.check_contains(small, pairing)
        return
    found = large.null_distribution(small, pairing, large.npar - small.npar, 0)
    assert (
        found is None if null is None else null in found.method and ("mixture" in found.method) == (null == "mixture")
    )


def test_a_structure_that_duplicates_another_term_or_the_residual_is_named(data):
    with pytest.warns(jm.DataWarning, match="arbitrary"):
        jm.LMM("y ~ (1 | g) + cs(0 + visit | g, hom=TRUE)", data)
    once = data.drop_duplicates(["g", "visit"])
    with pytest.warns(jm.DataWarning, match="stand in for the residual"):
        jm.LMM("y ~ cs(0 + visit | g, hom=TRUE)", once)
    assert jm.LMM(AR1, once).npar == 5


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("ar1(0 + time | g)", r"factor\(time\)"),
        ("cs(0 + visit || g)", "single bar"),
        ("cs(0 + visit | g, hom = 2)", "only hom=TRUE"),
        ("toep(0 + visit | g)", "residual="),
        ("homcs(0 + visit | g)", "hom=TRUE"),
    ],
)
def test_slips_get_their_cause(data, term, message):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.LMM(f"y ~ {term}", data)


def test_counts_agree_with_glmmtmb(data):
    fit = jm.glmer("count ~ x + ar1(0 + visit | g)", data, "poisson", nagq=1)
    assert fit.converged and not fit.singular
    assert fit.loglik == pytest.approx(-245.647709, abs=1e-4)
    np.testing.assert_allclose(fit.se, [0.137737, 0.064953], rtol=1e-3)
    np.testing.assert_allclose(fit.varcorr["g"], 0.452757 * 0.500374**LAGS, rtol=2e-3)
