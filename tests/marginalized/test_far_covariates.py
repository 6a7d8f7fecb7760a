import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

RNG = np.random.default_rng(0)
GROUPS = np.repeat(np.arange(150), 4)
X = RNG.normal(size=600)
LATENT = X + 1.5 * RNG.normal(size=150)[GROUPS] + RNG.logistic(size=600)


def panel(family):
    return pd.DataFrame({"y": np.digitize(LATENT, [0] if family == "binary" else [-1, 1]), "x": X, "g": GROUPS})


@pytest.mark.parametrize("family", ["binary", "ordinal", "nominal"])
def test_a_response_that_is_certain_adds_nothing(family):
    data = panel(family)
    certain = pd.DataFrame({"y": [0, data.y.max()], "x": [-2e3, 5e4], "g": [3, 9]})
    plain, far = (jm.mrem("y ~ x", rows, "g", family=family) for rows in (data, pd.concat([data, certain])))
    assert far.converged
    assert far.loglik == pytest.approx(plain.loglik, abs=2e-3)
    np.testing.assert_allclose([far.coef, far.se], [plain.coef, plain.se], atol=2e-3)


@pytest.mark.parametrize("y", [0, 1])
def test_a_lone_response_far_out_has_its_marginal_probability(y):
    data = panel("binary")
    fit = jm.mrem("y ~ x", data, "g")
    x = (1 - 2 * y) * 2e3
    model = jm.MREM("y ~ x", pd.concat([data, pd.DataFrame({"y": [y], "x": [x], "g": [150]})]), "g")
    assert model.loglik(fit.params) == pytest.approx(fit.loglik - abs(fit.coef @ [1, x]), abs=1e-3)
