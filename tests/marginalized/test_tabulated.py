"""The tabulated likelihood: its gradients against differences, its values against dense quadrature."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxmix as jm
from jaxmix.marginalized.fitting.host import HostIntegrator
from jaxmix.marginalized.fitting.records import Controls
from jaxmix.marginalized.tabulated import likelihood
from jaxmix.marginalized.tabulated.layout import Layout
from jaxmix.marginalized.tabulated.patterns import find_patterns
from tests.marginalized.test_likelihood import product_rule

MODELS = {
    "binary intercept": ("binary", 2, jm.RandomIntercept("~ g"), {}),
    "ordinal intercept": ("ordinal", 4, jm.RandomIntercept(), {"nonproportional": "~ g"}),
    "nominal intercept": ("nominal", 4, jm.RandomIntercept("~ g"), {}),
    "nominal independence": ("nominal", 3, jm.Independence(), {}),
    "transition": ("binary", 2, jm.Transition("~ g"), {}),
    "transition intercept": ("binary", 2, jm.Transition("~ x", log_sd="~ g"), {}),
    "binary ar1": ("binary", 2, jm.AR1("~ x"), {}),
    "nominal ar1": ("nominal", 3, jm.AR1("~ g"), {}),
    "cholesky 1": ("ordinal", 3, jm.Cholesky(1, "~ t", "~ g"), {}),
    "cholesky 2": ("ordinal", 3, jm.Cholesky(2, "~ t", "~ g"), {}),
    "cholesky 3": ("ordinal", 3, jm.Cholesky(3, "~ g", "~ lag"), {}),
    "binary cholesky 4": ("binary", 2, jm.Cholesky(4), {}),
}


def small_model(name):
    """Twelve subjects with five visits, of which some were missed, and two datasets."""
    family, categories, dependence, options = MODELS[name]
    rng, (subject, visit) = np.random.default_rng(0), np.divmod(np.arange(60), 5)
    data = pd.DataFrame({"id": subject, "t": visit, "g": subject % 2, "x": 1.0 * (rng.random(60) < 0.2)})
    data = data.assign(y=rng.integers(categories, size=60))[rng.random(60) < 0.9]
    model = jm.MREM("y ~ g + x", data, "id", "t", family, dependence, **options)
    codes = np.where(rng.random((2, len(data))) < 0.85, rng.integers(categories, size=(2, len(data))), -1)
    theta = rng.normal(0.0, 0.2, (2, model.parameters.count))
    theta[:, model.parameters.spans.get("departure", slice(0))] *= 0.1
    return model, model.panel.by_step(codes), theta


@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_is_that_of_the_penalized_likelihood(name):
    model, codes, theta = small_model(name)
    matrix = model.parameters.matrix(model.terms.columns)
    host = HostIntegrator(model.parameters, matrix)
    likelihoods, rule = host._likelihoods(0, host.steps(matrix), matrix, codes), host._rules(0, matrix, theta)[1]

    def at(theta):
        with np.errstate(all="ignore"):
            return likelihoods(theta, rule, 1.0, np.ones(2, bool))

    differences = [(at(theta + step).total - at(theta - step).total) / 2e-5 for step in 1e-5 * np.eye(theta.shape[1])]
    np.testing.assert_allclose(at(theta).gradient.T, differences, atol=2e-6, equal_nan=False)


def subject_logliks(integrator, level, model, codes, theta):
    matrix, curvature = (
        model.parameters.matrix(model.terms.columns),
        np.tile(np.eye(theta.shape[1]), (len(theta), 1, 1)),
    )
    return integrator.run(level, Controls(1, np.inf, -1.0, -1.0), matrix, codes, theta, curvature).subject_logliks


@pytest.mark.parametrize("name", MODELS)
def test_subjects_alone_have_the_likelihoods_that_they_have_together(name, monkeypatch):
    model, codes, theta = small_model(name)
    codes[1, : model.panel.lengths[0]] = -1
    host = HostIntegrator(model.parameters, model.parameters.matrix(model.terms.columns))
    together = subject_logliks(host, 0, model, codes, theta)
    monkeypatch.setattr(likelihood, "_VALUES_PER_PART", 2)
    monkeypatch.setattr(likelihood, "_VALUES_OF_WHOLE_DATASET", 1)
    np.testing.assert_allclose(subject_logliks(host, 0, model, codes[1:], theta[1:])[0], together[1], atol=1e-10)
    assert together[1, 0] == 0 and (together[:, 1:] <= 0).all()


def test_a_panel_needs_one_evaluation_for_each_pattern():
    subject, visit = np.divmod(np.arange(8000), 4)
    model = jm.MREM("y ~ g * t", {"id": subject, "t": visit, "g": subject % 2}, "id", "t", dependence=jm.AR1())
    matrix, codes = model.parameters.matrix(model.terms.columns), np.random.default_rng(0).integers(2, size=(1, 8000))
    patterns = find_patterns(model.parameters.structure, HostIntegrator(model.parameters, matrix).steps(matrix), codes)
    layout = Layout(model.parameters.structure, patterns)
    assert (len(patterns.count), patterns.count.sum(), layout.rows) == (2 * 2**4, 2000, 8)
    assert [len(level.cell) for level in layout.tree[0]] == [4, 8, 16, 32]


@pytest.mark.parametrize("name", ["nominal intercept", "transition intercept", "cholesky 2"])
def test_the_information_and_the_scores_are_those_of_the_likelihood(name):
    """`g` is constant within subjects, so it takes both from the probe of an intercept."""
    model, codes, theta = small_model(name)
    matrix, (_, count) = model.parameters.matrix(model.terms.columns), theta.shape
    host = HostIntegrator(model.parameters, matrix)
    found = host.run(0, Controls(1, np.inf, np.inf, np.inf), matrix, codes, theta, np.tile(np.eye(count), (2, 1, 1)))
    likelihoods, rule = host._likelihoods(0, host.steps(matrix), matrix, codes), host._rules(0, matrix, theta)[0]
    for index, step in enumerate(1e-4 * np.eye(count)):
        with np.errstate(all="ignore"):
            up, down = (likelihoods(theta + sign * step, rule, np.inf, np.ones(2, bool)) for sign in (1, -1))
        scores = likelihoods.by_subject(up.logliks - down.logliks) / 2e-4
        np.testing.assert_allclose(found.subject_scores[..., index], scores, atol=1e-4)
        np.testing.assert_allclose(found.information[:, index], (down.gradient - up.gradient) / 2e-4, atol=2e-3)


def test_responses_that_never_change_hold_every_variance_at_the_ceiling():
    subject = np.arange(160) // 4
    fit = jm.mrem("y ~ g", {"id": subject, "g": subject % 2, "y": subject // 2 % 4}, "id", family="nominal")
    assert fit.converged and fit.singular and "keeps rising" in fit.notes[-1]
    np.testing.assert_allclose(fit.predict(), 0.25, atol=0.05)


def test_a_nominal_chain_whose_variance_runs_away_stops_short_of_the_costliest_rules():
    subject, visit = np.divmod(np.arange(36), 3)
    fit = jm.mrem("y ~ 1", {"id": subject, "t": visit, "y": subject % 3}, "id", "t", "nominal", jm.AR1())
    assert fit.converged and fit.singular and fit.model.sd(fit.params).max() == pytest.approx(13, rel=0.05)
    np.testing.assert_allclose(fit.predict(), 1 / 3, atol=0.05)


def dense_logliks(model, params, cov):
    """Plain Gauss-Hermite quadrature over all the effects of each subject, from the model's Δ."""
    z, weights = product_rule((12 if model.family == "ordinal" else 18) if len(cov) > 3 else 24, len(cov))
    b, delta, y = z @ np.linalg.cholesky(cov).T, model.delta(params), model.response
    if model.family == "nominal":
        p = special.softmax(np.pad(delta[:, None] + b, [(0, 0), (0, 0), (0, 1)]), axis=-1)
        given = p[np.arange(len(y)), :, y]
    else:
        ends = np.pad(delta, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
        lower, upper = (ends[np.arange(len(y)), y + k, None] + b.T[model.rows.frame["t"]] for k in (0, 1))
        p, given = None, special.expit(upper) - special.expit(lower)
    return (
        np.log(np.multiply.reduceat(given, model.panel.step_of_row.searchsorted(model.panel.starts)) @ weights),
        p,
        weights,
    )


@pytest.mark.parametrize(("phi", "error"), [([-0.7], 1e-5), ([0.9, -0.4], 1e-5), ([0.5, -0.3, 0.6], 2e-3)])
def test_cholesky_with_missed_visits_equals_dense_quadrature(phi, error):
    rng, (subject, visit) = np.random.default_rng(1), np.divmod(np.arange(48), 4)
    data = pd.DataFrame({"id": subject, "t": visit, "x": rng.normal(size=48), "y": rng.integers(3, size=48)})
    model = jm.MREM("y ~ x", data[data.index % 7 != 2], "id", "t", "ordinal", jm.Cholesky(len(phi), "~ t"))
    garp, variance = {f"lag{j}": each for j, each in enumerate(phi, 1)}, {"Intercept": 0.2, "t": -0.3}
    params = {"coef": {"x": 0.5}, "cutpoints": [-0.5, 0.6]}
    params["dependence"] = {"garp": garp, "log_innovation_variance": variance}
    unit = np.linalg.inv(np.eye(4) - sum(each * np.eye(4, k=-lag) for lag, each in enumerate(phi, 1)))
    cov = unit * np.exp(0.2 - 0.3 * np.arange(4)) @ unit.T
    np.testing.assert_allclose(model.sd(params), np.sqrt(np.diag(cov))[model.rows.frame["t"]])
    np.testing.assert_allclose(model.group_loglik(params), dense_logliks(model, params, cov)[0], atol=error)


@pytest.mark.parametrize("categories", [3, 4, 5])
def test_a_lattice_equals_dense_quadrature(categories):
    rng, axes = np.random.default_rng(categories), categories - 1
    data = {"id": np.arange(24) // 4, "x": rng.normal(size=24), "y": np.arange(24) ** 3 // 5 % categories}
    model = jm.MREM("y ~ x", data, "id", family="nominal", categories=range(categories))
    coef, factor = rng.normal(0, 0.5, (axes, 2)), rng.normal(0, 0.55, (axes, axes))
    params = {"coef": {k: {"Intercept": a, "x": b} for k, (a, b) in enumerate(coef)}}
    params["dependence"] = {"cov": factor @ factor.T}
    logliks, p, weights = dense_logliks(model, params, factor @ factor.T)
    ours = model.group_loglik(params)
    assert abs(ours.sum() - logliks.sum()) < 3 * ours.attrs["integration_error"] + 1e-4
    np.testing.assert_allclose(ours, logliks, atol=1e-3)
    marginal = special.softmax(np.pad(coef[:, 0] + np.outer(data["x"], coef[:, 1]), [(0, 0), (0, 1)]), axis=1)
    np.testing.assert_allclose(weights @ p, marginal, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dependence"), [("ordinal", jm.AR1("~ g")), ("binary", jm.Transition("~ g"))])
def test_both_likelihoods_give_one_fit(family, dependence, design, binary, ordinal, monkeypatch):
    model = jm.MREM("y ~ g + x", binary if family == "binary" else ordinal, "id", "t", family, dependence)
    tabulated = model.fit()
    monkeypatch.setattr(HostIntegrator, "suits", lambda _: False)
    compiled, batch = model.fit(), model.fit_many([model.response] * 2)
    np.testing.assert_allclose(batch.coef, [tabulated.coef] * 2, atol=1e-5)
    assert compiled.loglik == pytest.approx(tabulated.loglik, abs=1e-5)
    np.testing.assert_allclose(compiled.coef, tabulated.coef, atol=1e-5)
    np.testing.assert_allclose([compiled.se, compiled.robust_se], [tabulated.se, tabulated.robust_se], rtol=1e-3)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from Python 3.15 on")
def test_a_small_fit_does_not_load_jax():
    data = "{'id': [i // 3 for i in range(60)], 'y': [i * i // 7 % 4 for i in range(60)]}"
    code = f"import sys, jaxmix; jaxmix.mrem('y ~ 1', {data}, 'id', family='nominal').se; print('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
