"""Effects against textbook formulas, and against potential outcomes simulated from the equations."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import jaxmix as jm
from jaxmix.mediation.equations.effects import mean_response


def sobel(data, x="x", m="m", y="y", **options):
    return jm.mediate(data, x, m, y, method="sobel", **options)


def test_sobel_formula_and_likelihood(data, ols):
    fit = sobel(data)
    (_, a), va, em = ols(data.m, data.x)
    (_, c, b), vb, ey = ols(data.y, data.x, data.m)
    np.testing.assert_allclose(fit.coef, [a * b, c, ols(data.y, data.x)[0][1]])
    assert fit.se["indirect"] == pytest.approx(np.sqrt(a**2 * vb[2, 2] + b**2 * va[1, 1]))
    assert fit.loglik == pytest.approx(sum(stats.norm.logpdf(e, scale=e.std()).sum() for e in (em, ey)))
    at_params = sum(stats.norm.logpdf(e, scale=fit.params["sigma"][n]).sum() for n, e in [("m", em), ("y", ey)])
    assert fit.model.loglik(fit.params) == pytest.approx(at_params)
    np.testing.assert_allclose(fit.predict(), data.y - ey)
    np.testing.assert_allclose(sobel(data, x_values=(3, 1)).coef, -2 * fit.coef)


def test_prediction_keeps_one_value_a_row(data):
    fit = sobel(data)
    predicted = fit.predict(data.head(3).assign(m=[data.m[0], np.nan, data.m[2]]))
    assert fit.predict(data.iloc[[7, 2]]).index.tolist() == [7, 2]
    np.testing.assert_allclose(predicted, [fit.predict()[0], np.nan, fit.predict()[2]])


def test_serial_and_parallel_mediators_share_their_totals(data, ols):
    serial, parallel = (sobel(data, m=["m", "m2"], serial=serial) for serial in (True, False))
    a1, (_, a2, d) = ols(data.m, data.x)[0][1], ols(data.m2, data.x, data.m)[0]
    _, _, b1, b2 = ols(data.y, data.x, data.m, data.m2)[0]
    np.testing.assert_allclose(
        serial.coef[["indirect:m", "indirect:m2", "indirect:m>m2"]], [a1 * b1, a2 * b2, a1 * d * b2]
    )
    assert parallel.coef["contrast"] == pytest.approx(a1 * b1 - (a2 + a1 * d) * b2)
    assert parallel.loglik == pytest.approx(serial.loglik) and parallel.npar == serial.npar
    np.testing.assert_allclose(parallel.se[["indirect", "total"]], serial.se[["indirect", "total"]], rtol=0.01)
    residuals = np.column_stack([ols(data[name], data.x)[2] for name in ["m", "m2"]])
    assert parallel.params["correlation"]["m:m2"] == pytest.approx(np.corrcoef(residuals.T)[0, 1])
    ey = ols(data.y, data.x, data.m, data.m2)[2]
    exact = stats.multivariate_normal(cov=np.cov(residuals.T, ddof=2)).logpdf(residuals).sum()
    exact += stats.norm.logpdf(ey, scale=ey.std(ddof=4)).sum()
    assert parallel.model.loglik(parallel.params) == pytest.approx(exact)


def test_moderation_of_the_first_stage(data, ols):
    fit = sobel(data, moderator="w", w_values=[2, 4.5])
    _, a, _, a3 = ols(data.m, data.x, data.w, data.x * data.w)[0]
    _, c, b = ols(data.y, data.x, data.m)[0]
    expected = {"index": a3 * b, "indirect@2": (a + 2 * a3) * b, "indirect@4.5": (a + 4.5 * a3) * b, "direct": c}
    np.testing.assert_allclose(fit.coef[list(expected)], list(expected.values()))


def test_moderation_of_both_stages_has_no_index(data, ols):
    fit = sobel(data, moderator="w", moderates=["a", "b", "direct"])
    a = ols(data.m, data.x, data.w, data.x * data.w)[0]
    b = ols(data.y, data.x, data.m, data.w, data.x * data.w, data.m * data.w)[0]
    w = np.array(list(fit.model.estimands.w_values.values()))
    indirect = (a[1] + a[3] * w) * (b[2] + b[5] * w)
    np.testing.assert_allclose(fit.coef[["indirect@low", "indirect@mid", "indirect@high"]], indirect)
    np.testing.assert_allclose(fit.coef[["direct@low", "direct@mid", "direct@high"]], b[1] + b[4] * w)
    assert fit.coef["indirect@high-low"] == pytest.approx(indirect[2] - indirect[0]) and "index" not in fit.coef


def test_a_two_valued_moderator_gives_one_index_as_numbers_or_labels(data):
    numbers = sobel(data.assign(w=1 * (data.w > 3)), moderator="w")
    labels = sobel(data.assign(w=np.where(data.w > 3, "old", "new")), moderator="w")
    assert list(labels.coef.index[:3]) == ["index", "indirect@new", "indirect@old"]
    np.testing.assert_allclose(numbers.effects, labels.effects)


def test_categorical_exposure(data, ols):
    fit = sobel(data, x="arm", x_values="none")
    dummies = [1.0 * (data.arm == level) for level in ["low", "top"]]
    a, b = ols(data.m, *dummies)[0], ols(data.y, *dummies, data.m)[0]
    np.testing.assert_allclose(fit.coef[["indirect[T.low]", "indirect[T.top]"]], a[1:] * b[3])
    np.testing.assert_allclose(fit.coef[["direct[T.low]", "direct[T.top]"]], b[1:3])
    paths = fit.equations().loc["m", "estimate"]
    assert paths.to_dict() == pytest.approx(dict(zip(["Intercept", "arm[T.low]", "arm[T.top]"], a, strict=True)))
    assert sobel(data, x="arm", x_values=("low", "top")).coef["indirect"] == pytest.approx((a[2] - a[1]) * b[3])
    np.testing.assert_allclose(sobel(data.assign(x=data.x.map({0: "control", 1: "drug"}))).effects, sobel(data).effects)


LINKS = {"gaussian": lambda eta: eta, "logit": special.expit, "probit": special.ndtr}


@pytest.mark.parametrize(
    "options",
    [
        {"m": ["m"], "interaction": True},
        {"m": ["m"], "mediator_family": "logit"},
        {"m": ["m"], "mediator_family": "probit", "family": "logit", "interaction": True},
        {"m": ["m", "m2"], "family": "probit"},
        {"m": ["m", "m2", "m3"], "family": "logit", "serial": True, "interaction": True},
    ],
)
def test_natural_effects_are_means_of_potential_outcomes(options):
    rng = np.random.default_rng(0)
    design = pd.DataFrame({"x": rng.normal(size=20), "c": rng.normal(size=20)})
    model = jm.Mediation(design, x="x", y="y", covariates="c", x_values=(-0.5, 1), **options)
    names, families = model.roles.responses, model.design.system.families
    coef = {name: {t: rng.uniform(-1, 1) for t in model.design.terms(i)} for i, name in enumerate(names)}
    sigma = {name: 1.3 for name, family in zip(names, families, strict=True) if family == "gaussian"}
    params, noise = {"coef": coef, "sigma": sigma}, rng.normal(size=(3, 20_000, 20))
    if len(names) == 3:
        params["correlation"], noise[1] = {"m:m2": 0.8}, 0.8 * noise[0] + 0.6 * noise[1]

    def mean(name, family, values):
        return LINKS[family](sum(b * eval(term.replace(":", "*"), values) for term, b in coef[name].items()))

    def potential(direct, through):
        values = {"Intercept": 1, "c": design.c.to_numpy(), "x": through}
        for name, family, e in zip(names[:-1], families, noise, strict=False):
            centre = mean(name, family, values)
            values[name] = centre + 1.3 * e if family == "gaussian" else special.ndtr(e) < centre
        return mean("y", families[-1], values | {"x": direct}).mean()

    mu, truth = np.array([[potential(t, s) for s in (-0.5, 1)] for t in (-0.5, 1)]), model.true_values(params)
    for arm, label in enumerate(["control", "treated"]):
        assert truth.get(f"indirect_{label}", truth["indirect"]) == pytest.approx(mu[arm, 1] - mu[arm, 0], abs=2e-3)
        assert truth.get(f"direct_{label}", truth["direct"]) == pytest.approx(mu[1, arm] - mu[0, arm], abs=2e-3)
    assert truth["total"] == pytest.approx(mu[1, 1] - mu[0, 0], abs=2e-3)
    if len(names) > 2:
        assert sum(v for name, v in truth.items() if name.startswith("indirect:")) == pytest.approx(truth["indirect"])


@pytest.mark.parametrize("sd", [0.0, 1.0, 12.0])
def test_the_logistic_normal_integral(float64, sd):
    eta = np.array([-15.0, -2.0, 0.3, 6.0])
    exact = integrate.quad_vec(lambda z: special.expit(eta + sd * z) * stats.norm.pdf(z), -9, 9, epsabs=1e-12)[0]
    np.testing.assert_allclose(mean_response("logit", jnp.asarray(eta), jnp.asarray(sd**2)), exact, atol=3e-9, rtol=0)


def test_binary_equations_solve_their_score_equations(data):
    fit = sobel(
        data.assign(mb=data.mb.map({0: "no", 1: "yes"})), m="mb", y="yb", family="probit", mediator_family="logit"
    )
    table, one = fit.equations(), np.ones(len(data))
    design = np.column_stack([one, data.x])
    p = special.expit(design @ table.loc["mb", "estimate"])
    np.testing.assert_allclose(design.T @ (data.mb - p), 0, atol=1e-7)
    np.testing.assert_allclose(table.loc["mb", "se"] ** 2, np.diag(np.linalg.inv((design.T * p * (1 - p)) @ design)))
    design = np.column_stack([one, data.x, data.mb])
    eta = design @ table.loc["yb", "estimate"]
    q = special.ndtr(eta)
    np.testing.assert_allclose(design.T @ ((data.yb - q) * stats.norm.pdf(eta) / (q * (1 - q))), 0, atol=1e-7)
    assert fit.loglik == pytest.approx(stats.bernoulli.logpmf([data.mb, data.yb], [p, q]).sum())
    np.testing.assert_allclose(fit.predict(fit.model.rows.frame), q)
    assert "'mb' is 'yes' rather than 'no'" in fit.summary()


def test_units_offsets_and_row_order_change_nothing(data):
    options = {"moderator": "w", "moderates": ["a", "b", "direct"]}
    moved = data.assign(x=data.x * 1e-9, m=data.m * 1e7 + 1e12, w=data.w + 1.7e9, y=data.y * 1e7).sample(
        frac=1, random_state=0
    )
    np.testing.assert_allclose(sobel(moved, **options).effects / 1e7, sobel(data, **options).effects, atol=1e-6)


def test_sensitivity_recovers_the_effect_at_the_true_correlation():
    rng = np.random.default_rng(3)
    x, em, e = rng.normal(size=(3, 100_000))
    m = 0.5 * x + 2 * em
    fit = sobel({"x": x, "m": m, "y": 0.3 * x + 0.4 * m + 0.6 * em + 0.8 * e})
    found = fit.sensitivity([0, 0.6])
    at_zero, at_truth = found.table.loc["indirect"].to_dict("records")
    assert at_zero["estimate"] == pytest.approx(fit.coef["indirect"]) and at_zero["lower"] > 0.3
    assert at_truth["lower"] < 0.2 < at_truth["upper"] < 0.21
    assert fit.sensitivity(found.rho_at_zero["indirect"]).table["estimate"].item() == pytest.approx(0, abs=1e-12)


def test_proportion_mediated_only_where_it_is_a_share(data):
    fit = sobel(data)
    share = fit.proportion_mediated.loc["proportion"]
    assert share["lower"] < share["estimate"] == pytest.approx(fit.coef["indirect"] / fit.coef["total"])
    for shift, reason in [(fit.coef["total"], "includes zero"), (10, "opposite signs")]:
        other = sobel(data.assign(y=data.y - shift * data.x))
        assert other.proportion_mediated.empty and reason in other.summary().replace("\n", " ")
