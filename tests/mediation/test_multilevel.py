import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import jaxmix as jm
from jaxmix.mediation.equations.records import Status
from jaxmix.mediation.methods import kernels
from jaxmix.mediation.methods.problem import fit_equations

SD = {"a": 0.4, "b": 0.3, "direct": 0.2, "intercept_m": 1.0, "intercept_y": 0.7}
PARAMS = {
    "coef": {
        "m": {"Intercept": 2.0, "x": 0.5, "mean(x)": -1.0},
        "y": {"Intercept": 1.0, "x": 0.2, "m": 0.4, "mean(m)": 1.5, "mean(x)": 0.0},
    },
    "sigma": {"m": 0.8, "y": 0.6},
    "sd": SD,
    "correlation": {"a:b": 0.7},
}
SHORT = {"draws": 2400, "warmup": 300}


def layout(groups, seed=0):
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.repeat(np.arange(groups), rng.integers(1, 20, groups)))
    x = 5 + rng.normal(size=groups)[g] + rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "x": x, "c": rng.normal(size=len(g)), "age": rng.normal(size=groups)[g]})


@pytest.mark.parametrize("separate", [True, False])
def test_likelihood_is_that_of_the_dense_stacked_model(separate):
    rng = np.random.default_rng(1)
    data = layout(9)
    data = data.assign(m=rng.normal(3, 2, len(data)), y=rng.normal(size=len(data)))
    model = jm.Mediation(data, "x", "m", "y", ["c", "age"], group="g", separate=separate)
    columns = {"Intercept": np.ones(len(data)), **data}
    for name in ["x", "m", "c"] * separate:
        columns[f"mean({name})"] = data.groupby("g")[name].transform("mean")
        columns[name] = data[name] - columns[f"mean({name})"]
    assert ("mean(c)" in model.design.terms(0)) == separate and "mean(age)" not in model.design.terms(0)
    coef = {name: {term: rng.normal() for term in model.design.terms(i)} for i, name in enumerate("my")}
    correlation = np.eye(5)
    correlation[0, 1] = correlation[1, 0] = 0.7
    correlation[1, 3] = correlation[3, 1] = 0 if separate else -0.4
    params = {**PARAMS, "coef": coef, "correlation": {"a:b": 0.7, **({} if separate else {"b:intercept_m": -0.4})}}
    cov, exact = correlation * np.outer(*[list(SD.values())] * 2), 0
    for group in range(9):
        own = {name: np.asarray(values)[data.g == group] for name, values in columns.items()}
        one, zero = own["Intercept"], 0 * own["Intercept"]
        z = np.block([[own["x"], zero], [zero, own["m"]], [zero, own["x"]], [one, zero], [zero, one]]).T
        mean = np.concatenate([sum(b * own[term] for term, b in coef[name].items()) for name in "my"])
        noise = linalg.block_diag(np.diag(0.64 * one), np.diag(0.36 * one))
        exact += stats.multivariate_normal(mean, z @ cov @ z.T + noise).logpdf(
            data[data.g == group][["m", "y"]].T.stack()
        )
    assert model.loglik(params) == pytest.approx(exact, rel=1e-10)


@pytest.mark.slow
@pytest.mark.optimized
def test_within_and_between_effects_of_opposite_sign_are_recovered():
    model = jm.Mediation(layout(100), "x", "m", "y", group="g")
    truth = pd.Series(model.true_values(PARAMS))
    assert truth["indirect"] == pytest.approx(0.5 * 0.4 + 0.7 * 0.4 * 0.3) and truth["indirect_between"] == -1.5
    datasets = model.simulate(PARAMS, 1, seed=2)
    fit = model.fit(datasets[0])
    assert fit.converged and ((fit.coef - truth).abs() < 3.5 * fit.se).all()
    assert fit.effects.loc["cov_ab", "lower"] > 0 > fit.effects.loc["indirect_between", "upper"]
    np.testing.assert_allclose(fit.draws["indirect"], fit.draws.eval("a * b + cov_ab"))
    assert fit.simulate(2).shape == (2, fit.nobs, 2) and "100 groups of g" in fit.summary()
    data = layout(100).assign(m=datasets[0, :, 0], y=datasets[0, :, 1]).groupby("g")[["x", "m", "y"]]
    x, m, y = np.sqrt(((data.obj - data.transform("mean"))[["x", "m", "y"]] ** 2).sum() / (fit.nobs - 100))
    scales = {"indirect": x / y, "a": x / m, "b": m / y, "total_between": data.mean().x.std() / data.mean().y.std()}
    found = fit.table(standardized=True)["estimate"] / fit.coef
    assert found[list(scales)].to_dict() == pytest.approx(scales)
    observed = np.arange(fit.nobs)[None] >= 10
    batch = model.fit_many(np.where(observed[..., None], datasets, np.nan), observed=observed)
    assert batch.singular[0] == fit.singular
    assert batch.nobs[0] == fit.nobs - 10 and (np.abs(batch.coef[0] - fit.coef) < 0.6 * fit.se).all()


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.optimized
def test_centring_in_groups_beforehand_leaves_the_posterior_as_it_was():
    """In groups of four, centring takes a quarter of the degrees of freedom, and unheeded 13% of each σ."""
    g = np.repeat(np.arange(100), 4)
    data = pd.DataFrame({"g": g, "x": np.random.default_rng(0).normal(size=400)})
    data[["m", "y"]] = jm.Mediation(data, "x", "m", "y", group="g").simulate(PARAMS, seed=1)[0]
    centred = (data - data.groupby("g").transform("mean")).assign(g=g)
    raw, fit = jm.mediate(data, "x", "m", "y", group="g", **SHORT), jm.mediate(centred, "x", "m", "y", group="g")
    assert ((fit.coef - raw.coef[fit.coef.index]).abs() < 0.2 * fit.se).all()
    np.testing.assert_allclose(fit.se, raw.se[fit.se.index], rtol=0.12)
    assert "removed beforehand" in fit.summary() and "removed" not in raw.summary()


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.optimized
def test_lbfgs_goes_on_where_bfgs_stalls(float64):
    """Groups lie thousands of residual standard deviations apart, where one search in forty stops short."""
    g, gains = np.repeat(np.arange(8), 8), []
    for seed in range(300):
        rng = np.random.default_rng(seed)
        x, m, y = (
            rng.normal(size=(3, 64)) * rng.exponential(size=(3, 8))[:, g] ** 2 + 3000 * rng.normal(size=(3, 8))[:, g]
        )
        problem, _ = jm.Mediation({"g": g, "x": x}, "x", "m", "y", group="g", separate=False)._pose(np.c_[m, y])
        first = kernels.point_estimate(problem.system, problem.sample)
        if int(first.status) == Status.NOT_CONVERGED and (both := fit_equations(problem)).status == Status.CONVERGED:
            gains.append(both.loglik - float(first.loglik))
    assert min(gains) > -1e-3 and 0.05 < max(gains) < 20
