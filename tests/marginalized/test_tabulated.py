"""The tabulated likelihood: its gradients against differences, and its values and fits against the compiled one."""

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.marginalized.fitting.host import HostIntegrator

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
    """Thirty subjects with five visits, of which some were missed, and two datasets."""
    family, categories, dependence, options = MODELS[name]
    rng, (subject, visit) = np.random.default_rng(0), np.divmod(np.arange(150), 5)
    data = pd.DataFrame({"id": subject, "t": visit, "g": subject % 2, "x": 1.0 * (rng.random(150) < 0.2)})
    data = data.assign(y=rng.integers(categories, size=150))[rng.random(150) < 0.9]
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
