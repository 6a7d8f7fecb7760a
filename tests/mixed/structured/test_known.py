import pickle

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.results.response import Pairing
from tests.mixed.structured import dense
from tests.mixed.structured.test_pedigree import random_pedigree, table, tabular

LINES, WITH_ROWS = 48, 40
FORMULA = "y ~ x + (1 | line)"


@pytest.fixture(scope="module")
def kinship():
    """Of rank 30, in no order, and with its labels as text in the header."""
    markers = np.random.default_rng(1).normal(size=(LINES, 30)) + 0.5
    matrix = pd.DataFrame(markers @ markers.T / 10, columns=map(str, range(LINES)))
    return matrix.sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def k(kinship):
    return kinship.sort_index().to_numpy()


@pytest.fixture(scope="module")
def data(k):
    rng = np.random.default_rng(4)
    line = np.concatenate([np.arange(WITH_ROWS), rng.integers(WITH_ROWS, size=30)])
    x, w, block = rng.normal(size=len(line)), rng.uniform(0.5, 2, len(line)), rng.integers(6, size=len(line))
    values = rng.multivariate_normal(np.zeros(LINES), k, 2)[:, line]
    y = x + values[0] + rng.normal(size=6)[block] + rng.normal(size=len(line)) / np.sqrt(w)
    return pd.DataFrame({"y": y, "x": x, "w": w, "line": line, "block": block, "sloped": y + values[1] * x})


@pytest.fixture(scope="module")
def fit(data, kinship):
    return jm.lmer(FORMULA, data, weights="w", known={"line": kinship})


def columns(data):
    return np.column_stack([np.ones(len(data)), data.x]), data.y.to_numpy()


def among(k, data):
    return k[np.ix_(data.line, data.line)]


def test_fit_and_small_sample_tests_agree_with_dense_formulas(data, k, fit):
    def covariance(own):
        return own[0] ** 2 * among(k, data) + np.diag(own[1] ** 2 / data.w)

    x, y = columns(data)
    loglik, best = dense.maximum(x, y, covariance, [1, 1])
    assert (fit.loglik, fit.model.loglik(fit.params)) == pytest.approx((loglik, loglik), abs=1e-6)
    assert (fit.params["sd"]["line"], fit.sigma) == pytest.approx(best, rel=1e-3)
    np.testing.assert_allclose(fit.table()["df"], dense.satterthwaite(x, y, covariance, best), rtol=2e-3)
    np.testing.assert_allclose(fit.table("kenward_roger")["se"], dense.kenward_roger(x, covariance, best), rtol=2e-4)
    v = covariance([fit.params["sd"]["line"], fit.sigma])
    hat = np.eye(len(y)) - np.diag(fit.sigma**2 / data.w) @ dense.projection(x, v)[0]
    assert fit.caic().hat_trace == pytest.approx(np.trace(hat))


def test_levels_without_rows_get_predictions_and_their_errors(data, k, fit):
    (x, y), g = columns(data), fit.varcorr["line"].iloc[0, 0] * k
    v, shared = among(g, data) + np.diag(fit.sigma**2 / data.w), g[:, data.line]
    p, vcov = dense.projection(x, v)
    ranef, sd, pev = (own["line"]["Intercept"].loc[range(LINES)] for own in (fit.ranef, fit.ranef_sd, fit.pev))
    np.testing.assert_allclose(ranef, shared @ p @ y, atol=1e-7)
    np.testing.assert_allclose(sd**2, np.diagonal(g - shared @ np.linalg.solve(v, shared.T)), atol=1e-7)
    np.testing.assert_allclose(pev, np.diagonal(g - shared @ p @ shared.T), atol=1e-7)

    new = fit.predict(pd.DataFrame({"x": 0.0, "line": [LINES - 1, 999]}), interval="confidence")
    assert list(new["estimate"]) == pytest.approx(fit.coef["Intercept"] + np.array([ranef.iloc[-1], 0]))
    together = -(vcov @ x.T @ np.linalg.solve(v, shared[-1]))[0]
    assert new["se"][0] ** 2 == pytest.approx(vcov[0, 0] + pev.iloc[-1] + 2 * together)


def test_heritability_ends_where_the_restricted_deviance_has_risen(data, k, fit):
    found, genetic, noise = fit.heritability().loc["line"], among(k, data), np.diag(1 / data.w)
    parts = np.array([own / np.diagonal(own).mean() for own in (genetic, noise)])
    for share, rise in zip(found, [0, 3.8415, 3.8415], strict=True):
        shape = np.tensordot([share, 1 - share], parts, 1)
        held = dense.maximum(*columns(data), lambda own, shape=shape: own[0] ** 2 * shape, [1])[0]
        assert 2 * (fit.loglik - held) == pytest.approx(rise, abs=2e-3)
    assert fit.confint("wald", "h2[line]")["estimate"].item() == found["estimate"]
    assert "Heritability of line" in str(fit.summary())


def test_the_unit_of_the_matrix_and_the_order_of_the_rows_change_nothing(data, kinship, fit):
    other = jm.lmer(FORMULA, data[::-1], weights="w", known={"line": 1e6 * kinship.iloc[::-1, ::-1]})
    assert other.loglik == pytest.approx(fit.loglik, abs=1e-7)
    assert other.params["sd"]["line"] == pytest.approx(1e-3 * fit.params["sd"]["line"], rel=1e-4)
    pd.testing.assert_frame_equal(other.ranef["line"].sort_index(), fit.ranef["line"].sort_index(), atol=1e-4)
    assert pickle.loads(pickle.dumps(fit)).ranef["line"].equals(fit.ranef["line"])


@pytest.mark.slow
def test_a_batch_equals_its_single_fits_also_with_few_gaps_and_many(data, kinship, k, fit):
    responses = fit.model.simulate(fit.params, 4000)
    v = fit.varcorr["line"].iloc[0, 0] * among(k, data) + np.diag(fit.sigma**2 / data.w)
    np.testing.assert_allclose(np.cov(responses.T), v, atol=0.1 * v.max())
    responses = responses[:3]
    responses[1, [3, 4, 45, 46]], responses[2, 5:30] = np.nan, np.nan
    batch = fit.model.fit_many(responses)
    for index, y in enumerate(responses):
        single = jm.lmer(FORMULA, data.assign(y=y), weights="w", known={"line": kinship})
        assert batch.loglik[index] == pytest.approx(single.loglik, abs=1e-6)
        np.testing.assert_allclose(batch.df[index], single.table()["df"], rtol=1e-3)
    assert batch.parameters["h2[line]"][0] == pytest.approx(fit.model.fit(responses[0]).icc, abs=1e-4)


@pytest.mark.parametrize("terms", ["(1 | line) + (1 | block)", "(x || line)"])
def test_beside_other_terms(data, kinship, k, terms):
    data = data.assign(y=data.sloped)
    second = dense.same(data.block) if "block" in terms else among(k, data) * np.outer(data.x, data.x)
    parts = np.array([among(k, data), second, np.eye(len(data))])
    fit = jm.lmer(f"y ~ x + {terms}", data, known={"line": kinship})
    loglik, best = dense.maximum(*columns(data), lambda own: np.tensordot(own**2, parts, 1), [1, 1, 1])
    assert fit.loglik == pytest.approx(loglik, abs=1e-5)
    p = dense.projection(columns(data)[0], np.tensordot(best**2, parts, 1))[0]
    np.testing.assert_allclose(fit.residuals, best[-1] ** 2 * p @ data.y, atol=2e-3)
    if "block" in terms:
        lacking = fit.model.fit_many([data.y.where(data.index > 4)])
        assert lacking.loglik[0] == pytest.approx(fit.update(data=data[5:]).loglik, abs=1e-6)


def test_a_pedigree_is_its_relationship_matrix(data):
    parents = random_pedigree(2, LINES)
    data, a = data.assign(animal=data.line + 1), tabular(parents)
    pedigree = jm.pedigree(table(parents))
    fit, by_matrix = (
        jm.lmer("y ~ x + (1 | animal)", data, known={"animal": own}) for own in (pedigree, pedigree.matrix())
    )
    assert fit.loglik == pytest.approx(by_matrix.loglik, abs=1e-7)
    pd.testing.assert_frame_equal(fit.pev["animal"], by_matrix.pev["animal"], rtol=1e-3)
    draws = fit.model.simulate({"coef": {"Intercept": 0, "x": 0}, "sd": {"animal": 1}, "sigma": 0}, 4000)
    np.testing.assert_allclose(np.cov(draws.T), among(a, data), atol=0.15)


def test_with_correlated_residuals(data, kinship, k):
    data = data.assign(visit=data.groupby("block").cumcount())
    lags = abs(np.subtract.outer(*2 * [data.visit.to_numpy()]))

    def covariance(own):
        return own[0] ** 2 * among(k, data) + own[1] ** 2 * dense.same(data.block) * own[2] ** lags

    fit = jm.lmer(FORMULA, data, residual="ar1(visit | block)", known={"line": kinship})
    (x, y), (loglik, best) = columns(data), dense.maximum(*columns(data), covariance, [1, 1, 0.2])
    assert fit.loglik == pytest.approx(loglik, abs=1e-5)
    g, p = best[0] ** 2 * k, dense.projection(x, covariance(best))[0]
    np.testing.assert_allclose(fit.ranef["line"]["Intercept"].sort_index(), g[:, data.line] @ p @ y, atol=2e-3)
    pev = np.diagonal(g - g[:, data.line] @ p @ g[data.line])
    np.testing.assert_allclose(fit.pev["line"]["Intercept"].sort_index(), pev, rtol=5e-3)
    assert 0 < fit.heritability()["lower"].item() < fit.icc


def test_ml_with_a_centred_kinship_finds_the_maximum_beside_the_pole():
    rng, rows = np.random.default_rng(0), 100
    markers = rng.normal(size=(rows, 300))
    centred = (markers - markers.mean(0)) @ (markers - markers.mean(0)).T / 300
    (sizes, axes), ratios = np.linalg.eigh(centred), np.append(0, np.logspace(-3, 4, 1000))
    turned, variances = rng.normal(size=(100, rows)) * np.sqrt(1 + sizes), 1 + np.outer(ratios, sizes[1:])
    squares = turned[:, 1:] ** 2 @ (1 / variances).T
    profile = -(np.log(variances).sum(1) + rows * (1 + np.log(2 * np.pi * squares / rows))) / 2
    # The best point from which the profile falls is its best local maximum.
    best = np.where(np.diff(profile) < 0, profile[:, :-1], np.nan)
    responses, has_none = turned @ axes.T, np.isnan(best).all(1)
    model = jm.LMM("y ~ 1 + (1 | line)", {"line": range(rows)}, reml=False, known={"line": pd.DataFrame(centred)})
    np.testing.assert_allclose(model.fit_many(responses).loglik, np.fmax.reduce(best, axis=1), atol=1e-3)
    with pytest.raises(jm.DataError, match="rises without limit"):
        model.fit(responses[has_none][0])


def test_the_test_of_the_variance_has_its_level(data, fit):
    null = jm.lmer("y ~ x", data, weights="w")
    test = jm.lrt(null, fit)
    assert "exact" in test.method and test.statistic == pytest.approx(fit.rlrt(n=10).statistic)
    responses = null.model.simulate(null.params, 2000)
    statistics = 2 * (fit.model.fit_many(responses).loglik - null.model.fit_many(responses).loglik)
    p = fit.model.null_distribution(null.model, Pairing(np.arange(len(data))), 1, 0).p(statistics)
    assert (p < 0.1).mean() == pytest.approx(0.1, abs=0.02)


def test_cluster_robust_errors_need_unrelated_clusters(data, fit):
    with pytest.raises(jm.ModelError, match="different clusters are related"):
        fit.table(cluster="line")
    data, family = data.assign(family=data.line // 4), np.arange(LINES) // 4
    related = jm.lmer(FORMULA, data, known={"line": pd.DataFrame(dense.same(family))})
    plain = jm.lmer("y ~ x + (1 | family)", data)
    pd.testing.assert_frame_equal(related.table(cluster=data.family), plain.table(cluster="family"), rtol=1e-3)


@pytest.mark.slow
def test_counts_with_families_as_a_matrix_are_those_with_families_as_groups(data):
    counts = data.assign(y=np.random.default_rng(0).poisson(np.exp(data.y / 3)), family=data.line // 2)
    related = jm.glmer(
        FORMULA, counts, "poisson", nagq=1, known={"line": pd.DataFrame(dense.same(np.arange(LINES) // 2))}
    )
    plain = jm.glmer("y ~ x + (1 | family)", counts, "poisson", nagq=1)
    assert related.loglik == pytest.approx(plain.loglik, abs=1e-6)
    pd.testing.assert_frame_equal(related.table(), plain.table(), rtol=1e-3)
    np.testing.assert_allclose(related.ranef_sd["line"][:WITH_ROWS:2], plain.ranef_sd["family"], rtol=1e-3)
    assert related.check_residuals()["p"].min() > 0.01


def changed(matrix, *entries):
    matrix = matrix.copy()
    for i, j, value in entries:
        matrix.loc[i, str(j)] = value
    return matrix


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda own: own.drop(index=7, columns="7"), "lacks the level '7'"),
        (lambda own: changed(own, (1, 2, 0.123)), "not symmetric.*0.123"),
        (lambda own: changed(own, (1, 2, 9), (2, 1, 9)), "not positive semi-definite"),
        (lambda own: changed(own, (1, 2, np.nan)), "no finite value for '1' and '2'"),
        (lambda own: own.rename(index={3: 4}), "'4' more than once"),
        (lambda own: own.rename(index={3: 99}), "no column '99'"),
        (lambda own: own[:-2], "must be square"),
        (lambda own: own * 0, "not distances"),
        (lambda own: own.to_numpy(), "index=levels"),
    ],
)
def test_bad_matrices_get_their_cause(data, kinship, spoil, message):
    with pytest.raises(jm.DataError, match=message):
        jm.LMM(FORMULA, data, known={"line": spoil(kinship)})


def test_slips_and_relationships_that_tell_nothing_are_named(data, kinship):
    with pytest.raises(jm.ModelError, match="Did you mean 'line'"):
        jm.LMM(FORMULA, data, known={"lines": kinship})
    with pytest.warns(jm.DataWarning, match="set to zero"):
        jm.LMM(FORMULA, data, known={"line": kinship.round(2)})
    unrelated = {"line": pd.DataFrame(np.eye(LINES))}
    with pytest.warns(jm.DataWarning, match="stand in for the residual"):
        jm.LMM(FORMULA, data[:WITH_ROWS], known=unrelated)
    with pytest.warns(jm.DataWarning, match="add nothing"):
        jm.LMM(f"{FORMULA} + (1 | twin)", data.assign(twin=data.line), known=unrelated)


def test_a_study_reads_the_matrix_from_its_file(data, kinship, tmp_path):
    kinship.loc[:, map(str, kinship.index)].to_csv(tmp_path / "kinship.csv")
    model = {"formula": FORMULA, "weights": "w", "known": {"line": str(tmp_path / "kinship.csv")}}
    params = {"coef": {"Intercept": 0, "x": 0}, "sd": {"line": 0.6}, "sigma": 1}
    result = jm.study(design=data, model=model, candidates=[FORMULA, "y ~ x"], params=params, replicates=400)
    rows = result.estimates.set_index(["model", "term"])
    assert abs(rows.loc[(FORMULA, "h2[line]"), "bias"]) < 0.04
    assert rows.loc[(FORMULA, "Intercept"), "coverage"] > 0.9 > rows.loc[("y ~ x", "Intercept"), "coverage"]
