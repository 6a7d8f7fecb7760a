"""What a results paragraph needs: standardized effects, R² and F, robust errors, contrasts and omnibus tests."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxmix as jm
from jaxmix.mediation.methods.resampling import bootstrap_weights


def sobel(data, x="x", m="m", y="y", **options):
    return jm.mediate(data, x, m, y, method="sobel", **options)


def nested_f(ols, y, kept, added):
    """The columns of an F test of the `added` predictors, and the R² that they add."""
    small, large = (np.sum(ols(y, *columns)[2] ** 2) for columns in (kept, [*kept, *added]))
    df = len(added), len(y) - len(kept) - len(added) - 1
    f = (small - large) / df[0] / (large / df[1])
    return [*df, f, stats.f.sf(f, *df), (small - large) / np.sum((y - y.mean()) ** 2)]


def test_standardized_effects_are_those_of_standardized_columns(data):
    scores = (data[["w", "m", "y"]] - data[["w", "m", "y"]].mean()) / data[["w", "m", "y"]].std()
    fit, scored = sobel(data, x="w"), sobel(scores, x="w")
    np.testing.assert_allclose(fit.table(standardized=True)["estimate"], scored.coef)
    np.testing.assert_allclose(fit.equations(standardized=True), scored.equations(), atol=1e-10)
    np.testing.assert_allclose(
        sobel(data, x="w", x_values=(2, 9)).table(standardized=True), fit.table(standardized=True)
    )
    binary = sobel(data)
    np.testing.assert_allclose(binary.table(standardized=True)["estimate"], binary.coef / data.y.std())
    np.testing.assert_allclose(binary.table(standardized="full")["estimate"], binary.coef / data.y.std() * data.x.std())
    assert "Partially standardized" in binary.summary(standardized=True)


def test_a_standardized_total_has_the_error_of_a_correlation(data, posterior):
    """With the exposure's variance held fixed, that is (1 − r²) √((1 − r² / 2) / n)."""
    r = np.corrcoef(data.x, data.y)[0, 1]
    for fit in [sobel(data), jm.mediate(data, "x", "m", "y", method="monte_carlo"), posterior]:
        found = fit.table(standardized="full").loc["total"]
        assert found["estimate"] == pytest.approx(r, abs=0.01)
        assert found["se"] == pytest.approx((1 - r**2) * np.sqrt((1 - r**2 / 2) / len(data)), rel=0.035)


def test_each_resample_is_standardized_anew(data):
    fit = jm.mediate(data, "x", "m", "y", method="bootstrap", interval="bca", seed=4)
    x, y = data.x.to_numpy(), data.y.to_numpy()
    covariances = np.array([np.cov(x, y, fweights=own.astype(int)) for own in bootstrap_weights(len(x), 4)(0, 5000)])

    class Earlier:
        bootstrap_distribution = covariances[:, 0, 1] / np.sqrt(covariances[:, 0, 0] * covariances[:, 1, 1])

    theirs = stats.bootstrap(
        (x, y), lambda *v: np.corrcoef(*v)[0, 1], paired=True, n_resamples=0, bootstrap_result=Earlier
    )
    found = fit.table(standardized="full").loc["total", ["se", "lower", "upper"]]
    np.testing.assert_allclose(found, [theirs.standard_error, *theirs.confidence_interval])
    assert all(
        words in fit.summary() for words in ["bootstrapped, by resampling rows", "not bootstrapped", "F(2, 157)"]
    )


def test_r_squared_its_change_and_centring(data, ols):
    fit, centred = (sobel(data, moderator="w", centre=centre) for centre in (False, True))
    *test, r2 = nested_f(ols, data.m, [], [data.x, data.w, data.x * data.w])
    np.testing.assert_allclose(fit.regressions().loc["m"], [r2, 1 - (1 - r2) * 159 / 156, *test])
    np.testing.assert_allclose(fit.anova().loc["m", "x:w"], nested_f(ols, data.m, [data.x, data.w], [data.x * data.w]))
    np.testing.assert_allclose(fit.anova().loc["m", "x"], nested_f(ols, data.m, [data.w, data.x * data.w], [data.x]))
    x, w = data.x - data.x.mean(), data.w - data.w.mean()
    np.testing.assert_allclose(centred.equations().loc["m", "estimate"], ols(data.m, x, w, x * w)[0])
    np.testing.assert_allclose(centred.anova().loc["m", "x"], nested_f(ols, data.m, [w, x * w], [x]))
    assert centred.effects.equals(fit.effects) and "r2_change" in fit.summary()


def test_hc3_errors_are_the_jackknifes(data, ols):
    """Leaving out a row moves least squares by exactly its HC3 influence."""

    def paths(rows):
        return np.r_[ols(rows.m, rows.x)[0], ols(rows.y, rows.x, rows.m)[0]]

    data = data.assign(y=data.y * (1 + 2 * data.x))
    whole, fit = paths(data), sobel(data, se="HC3")
    changes = np.array([paths(data.drop(index=row)) for row in data.index]) - whole
    np.testing.assert_allclose(fit.equations()["se"], np.linalg.norm(changes, axis=0))
    assert fit.se["indirect"] == pytest.approx(np.linalg.norm(changes[:, [1, 4]] @ whole[[4, 1]]))
    slopes = changes[:, 3:]
    assert fit.regressions().loc["y", "f"] == pytest.approx(
        whole[3:] @ np.linalg.solve(slopes.T @ slopes, whole[3:]) / 2
    )
    np.testing.assert_allclose(jm.mediate(data, "x", "m", "y", method="monte_carlo", se="hc3").se, fit.se, rtol=0.03)


def test_a_binary_equation_has_its_sandwich(data):
    table = sobel(data, y="yb", family="logit", se="hc3").equations().loc["yb"]
    x = np.c_[np.ones(len(data)), data.x, data.m]
    p = special.expit(x @ table["estimate"].to_numpy())
    pull = x @ np.linalg.inv(x.T * p * (1 - p) @ x)
    influence = pull.T * (data.yb.to_numpy() - p) / (1 - p * (1 - p) * np.sum(pull * x, axis=1))
    np.testing.assert_allclose(table["se"], np.linalg.norm(influence, axis=1), rtol=1e-6)


def test_every_pair_of_three_mediators_is_contrasted(data):
    model = jm.Mediation(data[["x"]], "x", ["p", "q", "r"], "y")
    coef = {"p": {"x": 1}, "q": {"x": 2}, "r": {"x": 3}, "y": {"x": 0, "p": 5, "q": 7, "r": 11}}
    found = {k: v for k, v in model.true_values({"coef": coef, "sigma": 1}).items() if k.startswith("contrast")}
    assert found == pytest.approx({"contrast:p-q": -9, "contrast:p-r": -28, "contrast:q-r": -19})


def test_omnibus_tests_are_nested_f_tests_in_a_fit_a_batch_and_a_study(data, ols):
    data = data.assign(m=data.m + (data.arm == "top"))
    fit, arms = sobel(data, x="arm"), [1.0 * (data.arm == level) for level in ["none", "top"]]
    table = fit.omnibus()
    for name, y, kept in [("m ~ arm", data.m, []), ("direct", data.y, [data.m]), ("total", data.y, [])]:
        np.testing.assert_allclose(table.loc[name], nested_f(ols, y, kept, arms)[:4])
    assert table.loc["indirect", "p"] == table.loc[["m ~ arm", "y ~ m"], "p"].max() and "Omnibus" in fit.summary()
    assert fit.regressions(total=True).loc["y (total)", "f"] == pytest.approx(table.loc["total", "f"])
    batch = fit.model.fit_many(np.tile(fit.response, (250, 1, 1)))
    np.testing.assert_allclose([batch.joint_tests[f"omnibus:{name}"][0] for name in table.index], table["p"])
    coef = {"m": {"arm[T.none]": 0, "arm[T.top]": 1}, "y": {"arm[T.none]": 0, "arm[T.top]": 0, "m": 0.5}}
    result = jm.study(
        design=data[["arm"]],
        model={"type": "mediation", "x": "arm", "m": "m", "y": "y", "method": "sobel"},
        params={"coef": coef, "sigma": 1.0},
        tests=["omnibus:direct", "omnibus:indirect"],
        replicates=250,
    )
    rates = result.power.set_index("term")["power"]
    assert rates["omnibus:direct"] == pytest.approx(0.05, abs=0.04) and rates["omnibus:indirect"] > 0.97


def test_each_equation_may_have_its_own_covariates(data, ols):
    fit = sobel(data, covariates={"m": ["c"], "y": ["w"]})
    a, b = ols(data.m, data.x, data.c)[0], ols(data.y, data.x, data.m, data.w)[0]
    np.testing.assert_allclose(fit.equations()["estimate"], np.r_[a, b])
    assert fit.coef["indirect"] == pytest.approx(a[1] * b[2])
    renamed = sobel(
        data.rename(columns={"m": "mood", "y": "sleep"}), "x", "mood", "sleep", covariates={"m": "c", "sleep": "w"}
    )
    pd.testing.assert_frame_equal(renamed.effects, fit.effects)
    with pytest.raises(jm.ModelError, match="give the outcome 'c' as well"):
        fit.sensitivity()
