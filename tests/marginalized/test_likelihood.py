"""The pure functions, against dense quadrature and finite differences."""

import itertools

import jax
import numpy as np
import pytest
from scipy import integrate, optimize, special

import jaxmix as jm
from jaxmix.errors import JaxmixError
from jaxmix.marginalized.integration.delta import logistic_delta
from jaxmix.marginalized.likelihood import Rung, Structure, Visits, loglik, make_rule

LOGITS = np.array([-0.8, 0.3, 1.1, -0.2])
TIMES = np.array([0, 1, 3, 4])
compiled_loglik = jax.jit(loglik, static_argnums=0)


def product_rule(size, axes):
    nodes, weights = np.polynomial.hermite_e.hermegauss(size)
    index = np.indices([size] * axes).reshape(axes, -1)
    return nodes[index].T, np.prod(weights[index] / weights.sum(), axis=0)


def slow_delta(logit, sd):
    def excess(delta):
        def integrand(z):
            return special.expit(delta + sd * z) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)

        return special.logit(integrate.quad(integrand, -12, 12, epsabs=0, epsrel=1e-12, limit=200)[0]) - logit

    return optimize.brentq(excess, logit - 5 * sd**2 - 1, max(logit, 0) * (1 + sd), xtol=1e-12)


def one_subject(structure, rung, response, **slots):
    count = len(response)
    predictors = {
        name: np.broadcast_to(np.asarray(value, float), (count, structure.slots[name]))[:, None]
        for name, value in slots.items()
    }
    position = np.arange(count)[:, None]
    visits = Visits(np.array(response)[:, None], position == 0, np.diff(TIMES, prepend=-1.0)[:count, None], position)
    return predictors, visits, make_rule(structure, rung, count)


def compute(structure, *arguments, **slots):
    return float(compiled_loglik(structure, *one_subject(structure, *arguments, **slots)))


def dense_ordinal(cov, cuts, response):
    z, weights = product_rule(22, len(cov))
    b = z @ np.linalg.cholesky(cov).T
    for t, y in enumerate(response):
        if y >= 0:
            ends = [-np.inf, *(slow_delta(LOGITS[t] + cut, cov[t, t] ** 0.5) for cut in cuts), np.inf]
            weights = weights * (special.expit(ends[y + 1] + b[:, t]) - special.expit(ends[y] + b[:, t]))
    return np.log(weights.sum())


@pytest.mark.parametrize(("logit", "sd"), [(0.4, 0.01), (-2.0, 1.5), (3.0, 4.0), (-12.0, 4.0), (1.0, 15.0)])
def test_delta_gives_the_marginal_probability(logit, sd, float64):
    rule = make_rule(Structure(), Rung(768))
    delta = jax.jit(logistic_delta)(logit, sd, rule.nodes[0], rule.weights)
    assert delta == pytest.approx(slow_delta(logit, sd), abs=1e-8)


@pytest.mark.parametrize("rho", [-0.6, 0.0, 0.8])
def test_ar1_with_gaps(rho, float64):
    response, cov = [0, 2, -1, 1], 1.2 * rho ** np.abs(TIMES - TIMES[:, None])
    slots = {"mean": LOGITS[:, None], "log_spacing": 0.0, "log_sd": np.log(1.2) / 2, "rho": np.arcsin(rho)}
    ours = compute(Structure("ordinal", "ar1", 3), Rung(64), response, **slots)
    assert ours == pytest.approx(dense_ordinal(cov, [0, 1], response), abs=1e-7)


@pytest.mark.parametrize(
    ("phi", "rung", "error"),
    [([-0.7], Rung(64), 1e-7), ([0.9, -0.4], Rung(64, 28), 1e-7), ([0.5, -0.3, 0.6], Rung(96, 4096), 1e-3)],
)
def test_cholesky_of_each_order(phi, rung, error, float64):
    response, innovation = [0, -1, 2, 1], np.array([1.2, 0.5, 0.7, 0.3])
    unit = np.linalg.inv(np.eye(4) - sum(each * np.eye(4, k=-lag) for lag, each in enumerate(phi, 1)))
    slots = {"mean": LOGITS[:, None], "log_spacing": 0.0, "garp": phi}
    structure = Structure("ordinal", "cholesky", 3, len(phi))
    ours = compute(structure, rung, response, **slots, log_innovation_variance=np.log(innovation)[:, None])
    assert ours == pytest.approx(dense_ordinal(unit * innovation @ unit.T, [0, 1], response), abs=error)


def test_nominal_ar1_is_the_kronecker_product(float64):
    factor, rho, response = np.array([[1.0, 0.0], [-0.4, 0.8]]), 0.6, [1, 2]
    logits = LOGITS.reshape(2, 2)
    z, weights = product_rule(20, 4)
    b = (z @ np.kron(np.linalg.cholesky([[1, rho], [rho, 1]]), factor).T).reshape(-1, 2, 2)
    margin, joint = weights, weights
    for t, y in enumerate(response):
        delta = logits[t]
        for _ in range(25):
            p = special.softmax(np.column_stack([delta + b[:, t], np.zeros(len(b))]), axis=1)
            delta = delta + 1.2 * (logits[t] - np.log(margin @ p[:, :2] / (margin @ p[:, 2])))
        joint = joint * p[:, y]
    slots = {"mean": logits, "log_sd": 0.0, "factor": factor[np.tril_indices(2)], "rho": np.arcsin(rho)}
    assert compute(Structure("nominal", "ar1", 3), Rung(24), response, **slots) == pytest.approx(
        np.log(joint.sum()), abs=1e-7
    )


@pytest.mark.parametrize(
    ("structure", "rung", "slots"),
    [
        (Structure(kind="transition"), Rung(1), {"transition": 6.0}),
        (Structure(kind="transition_intercept"), Rung(48), {"transition": -1.5, "log_sd": 0.7}),
        (Structure("nominal", "ar1", 5), Rung(5), {"log_sd": 0.0, "factor": np.linspace(1, -0.3, 10), "rho": 0.8}),
    ],
)
def test_all_series_add_up_to_the_marginal_probabilities(structure, rung, slots, float64):
    logits = LOGITS[:3, None] * np.linspace(1, -0.5, structure.axes)
    series = np.array(list(itertools.product(range(structure.categories), repeat=3)))
    p = np.exp([compute(structure, rung, each, mean=logits, **slots) for each in series])
    last = [p[series[:, 2] == k].sum() for k in range(structure.categories)]
    expected = special.softmax([0, *logits[2]] if structure.family == "binary" else [*logits[2], 0])
    np.testing.assert_allclose(last, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("structure", "rung"),
    [
        (Structure(), Rung(48)),
        (Structure(kind="transition_intercept"), Rung(48)),
        (Structure("nominal", categories=3), Rung(8)),
    ],
)
def test_implicit_first_and_second_derivatives(structure, rung, float64):
    _, visits, rule = one_subject(structure, rung, [1, 0, 1, 1])
    theta = np.linspace(0.7, -0.2, sum(structure.slots.values()))

    def total(theta):
        return loglik(structure, structure.split(theta + 0.3 * LOGITS[:, None, None]), visits, rule)

    value, hessian = jax.jit(total), jax.jit(jax.jacfwd(lambda x: (jax.grad(total)(x),) * 2, has_aux=True))
    steps = 1e-5 * np.eye(len(theta))
    first = [(value(theta + step) - value(theta - step)) / 2e-5 for step in steps]
    second = [(hessian(theta + step)[1] - hessian(theta - step)[1]) / 2e-5 for step in steps]
    np.testing.assert_allclose(hessian(theta)[1], first, atol=1e-8)
    np.testing.assert_allclose(hessian(theta)[0], second, atol=1e-8)


def test_the_standard_errors_are_those_of_the_exact_hessian(binary, float64):
    """`g` is constant within subjects, so in both regressions it takes its information from the intercept's probe."""
    fit = jm.mrem("y ~ x + g", binary, "id", "t", dependence=jm.RandomIntercept("~ g"))
    parameters = fit.model.parameters
    assert len(set(parameters.leaders(parameters.matrix(fit.model.terms.columns))[0, :5])) == 3
    structure, x = Structure(), np.column_stack([np.ones(len(binary)), binary[["x", "g"]]]).reshape(120, 4, 3)
    visits = Visits(binary["y"].to_numpy().reshape(120, 4).T, np.arange(4)[:, None] == np.zeros(120))

    def total(theta):
        predictors = {"mean": (x @ theta[:3]).T[..., None], "log_sd": (x[..., ::2] @ theta[3:]).T[..., None]}
        return loglik(structure, predictors, visits, make_rule(structure, Rung(128)))

    hessian = jax.jit(jax.hessian(total))(fit.table(all_parameters=True)["estimate"].to_numpy())
    np.testing.assert_allclose(fit.covariance(), np.linalg.inv(-hessian), rtol=1e-3, atol=1e-6)


def test_single_precision_is_refused():
    with pytest.raises(JaxmixError, match="double precision"):
        loglik(Structure(), *one_subject(Structure(), Rung(48), [1, 0], mean=0.0, log_sd=0.0))
