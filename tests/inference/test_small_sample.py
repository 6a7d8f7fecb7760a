"""The adjustment for few clusters and the corrected sandwich, against dense formulas and exact tests."""

import numpy as np
import pytest
from scipy import stats

from jaxmix.inference.sandwich import Sandwich
from jaxmix.inference.small_sample import SmallSample, adjust
from jaxmix.inference.working_model import Sums, Term, scores_at_modes, working_model


def entries(size):
    halves = np.array([np.outer(*np.eye(size)[[i, j]]) for i in range(size) for j in range(i + 1)])
    return halves + halves.mT


def term(z, root, edge):
    return Term(z[..., None], *(own[..., None, None] for own in (root, entries(len(root)), edge)))


@pytest.mark.parametrize("groupings", [1, 2, 3])
def test_the_working_model_has_the_dense_slopes_and_information(groupings):
    rng, n = np.random.default_rng(0), 60
    x, weights = np.column_stack([np.ones(n), rng.normal(size=(n, 2))]), rng.uniform(0.5, 2, n)
    codes = [rng.permutation(np.arange(n) % count) for count in (12, 5, 4)][:groupings]
    related, terms, v, changes = [None, None, rng.normal(size=(4, 4))][:groupings], [], np.diag(1 / weights), []
    for own, size, mixing in zip(codes, (2, 2, 1), related, strict=False):
        z, root = rng.normal(size=(n, size)), rng.normal(size=(size, size))
        shared = own[:, None] == own if mixing is None else (mixing @ mixing.T)[own][:, own]
        v, changes = v + shared * (z @ root @ root.T @ z.T), [*changes, *(shared * (z @ entries(size) @ z.T))]
        terms.append(term(z, root, np.eye(size)))
    inverse, changes = np.linalg.inv(v), np.array(changes)
    vcov = np.linalg.inv(x.T @ inverse @ x)
    projection = inverse - inverse @ x @ vcov @ x.T @ inverse
    scores = projection @ rng.normal(size=n)

    found = working_model(Sums.of(codes, related), terms, x[..., None], weights[:, None], scores[:, None])
    own, moved = found.at_estimates, projection @ changes
    np.testing.assert_allclose(own.vcov[..., 0], vcov, rtol=1e-9)
    np.testing.assert_allclose(own.slopes[..., 0], vcov @ x.T @ inverse @ changes @ inverse @ x @ vcov, atol=1e-12)
    np.testing.assert_allclose(own.information[..., 0], np.einsum("aij,bji->ab", moved, moved) / 2, atol=1e-8)
    np.testing.assert_allclose(own.traces[:, 0], np.trace(moved, axis1=1, axis2=2), atol=1e-9)
    expected = (scores @ changes @ scores - np.trace(inverse @ changes, axis1=1, axis2=2)) / 2
    np.testing.assert_allclose(found.score[:, 0], expected, atol=1e-9)


def by_ml(y, between):
    """The tests of a balanced model whose rows of `y` are clusters, measured with a known noise of one."""
    count, size = y.shape
    x, z = np.kron(between, np.eye(size)), np.tile(np.eye(size), (count, 1))
    coef = np.linalg.lstsq(x, y.ravel())[0]
    residuals = y.ravel() - x @ coef
    values, axes = np.linalg.eigh(residuals.reshape(y.shape).T @ residuals.reshape(y.shape) / count)
    total = axes * np.maximum(values, 1) @ axes.T
    own = term(z, axes * np.sqrt(np.maximum(values - 1, 0)), axes * (values < 1) @ axes.T)
    sums, weights = Sums.of([np.repeat(np.arange(count), size)]), np.ones((y.size, 1))
    working = working_model(sums, [own], x[..., None], weights, scores_at_modes(sums, own, weights, residuals[:, None]))
    plain = np.kron(np.linalg.inv(between.T @ between), total)
    return SmallSample(coef, plain, np.eye(len(coef)), adjust(plain[..., None], working))


def deviance(residuals):
    variance = max(np.mean(residuals**2), 1)
    return len(residuals) * np.log(variance) + residuals @ residuals / variance


@pytest.mark.parametrize("spread", [0.75, 1.1, 3.0])
@pytest.mark.parametrize("effect", [1.0, 4.0])
def test_a_balanced_trial_has_the_t_test_of_its_cluster_means_on_either_side_of_the_boundary(spread, effect):
    arm, noise = np.arange(8) % 2, np.random.default_rng(1).normal(size=(4, 2))
    noise = (noise - noise.mean(0)).ravel()
    y = effect * arm + spread * noise / noise.std(ddof=2)
    tests, exact = by_ml(y[:, None], np.column_stack([np.ones(8), arm])), stats.ttest_ind(y[1::2], y[::2])
    row = tests.table(["arm"], np.eye(2)[1:], 0.95).iloc[0]
    assert (row["statistic"], row["df"], row["p"]) == pytest.approx((exact.statistic, 6, exact.pvalue))
    ratio = deviance(y - y.mean()) - deviance(y - effect * arm)
    assert tests.ratio_reference(np.eye(2)[1:]).p(ratio).item() == pytest.approx(exact.pvalue)


def test_correlated_slopes_have_hotellings_test():
    y = 5 * np.random.default_rng(2).normal(0.5, size=(8, 3))
    squared = 8 * y.mean(0) @ np.linalg.solve(np.cov(y.T), y.mean(0))
    test = by_ml(y, np.ones((8, 1))).joint(np.eye(3))
    assert (test.den_df, test.f) == pytest.approx((5, squared * 5 / (3 * 7)))


def test_clusters_that_agree_exactly_leave_half_the_plain_error():
    assert by_ml(np.ones((8, 1)), np.ones((8, 1))).se(np.eye(1)) == pytest.approx(0.5 / np.sqrt(8))


def test_the_sandwich_of_two_means_has_welchs_error_for_few_contrasts_and_for_many():
    rng, arm = np.random.default_rng(3), np.arange(11) < 4
    x, y = np.column_stack([np.ones(11), arm]), rng.normal(size=11) * (1 + arm)
    coef = np.linalg.lstsq(x, y)[0]
    tests = Sandwich(coef, np.linalg.inv(x.T @ x), np.eye(2), x * (y - x @ coef)[:, None], x[:, None] * x[..., None])
    assert tests.se(np.eye(2)[1:]) == pytest.approx(np.hypot(stats.sem(y[arm]), stats.sem(y[~arm])))
    rows = np.vstack([[1, 0], [1, 1], rng.normal(size=(8, 2))])
    assert tests.df(rows)[:2] == pytest.approx([6, 3])
    np.testing.assert_allclose(tests.df(rows), [tests.df(row[None])[0] for row in rows])
