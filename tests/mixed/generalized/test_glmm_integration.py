"""Integration beyond Laplace, against lattices, dense formulas and importance sampling that share no code with it."""

from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import jaxmix as jm
from jaxmix.mixed.generalized.accuracy.choice import by_errors
from jaxmix.mixed.generalized.accuracy.error import Error, Members, next_term
from jaxmix.mixed.generalized.integration.hybrid import _without_poles
from jaxmix.mixed.generalized.integration.one_factor import Factor
from jaxmix.mixed.generalized.integration.report import method_names
from jaxmix.mixed.generalized.integration.rules import LAPLACE
from jaxmix.studies.nested import on_one_footing

GRID = np.linspace(-7, 7, 71)
LOG_WEIGHTS = special.log_softmax(-(GRID**2) / 2)
NESTED, CROSSED = "y ~ x + (1 | site) + (1 | person)", "y ~ x + (1 | person) + (1 | item)"


@pytest.fixture(scope="module")
def visits():
    """72 people in 12 sites, who each answer 3 of 9 items."""
    rng, person = np.random.default_rng(3), np.repeat(np.arange(72), 3)
    item = rng.permuted(np.tile(np.arange(9), (72, 1)), axis=1)[:, :3].ravel()
    data = pd.DataFrame({"person": person, "site": person // 6, "item": item, "x": rng.normal(size=216)})
    eta = 0.7 * data["x"] + sum(
        sd * rng.normal(size=72)[data[g]] for g, sd in [("person", 2), ("site", 1), ("item", 1)]
    )
    return data.assign(y=1.0 * (rng.random(216) < special.expit(eta)))


@pytest.fixture(scope="module")
def nested(visits):
    return jm.glmer(NESTED, visits)


def given_person(data, eta, sd):
    """The log-likelihood of each person and node, with its weight, for η of shape (rows, ...)."""
    sign = (2 * data["y"].to_numpy() - 1).reshape(-1, *[1] * eta.ndim)
    return (
        special.log_expit(sign * (eta[..., None] + sd * GRID)).reshape(72, 3, *eta.shape[1:], -1).sum(1) + LOG_WEIGHTS
    )


def nested_loglik(data, x):
    eta = (x[0] + x[1] * data["x"].to_numpy())[:, None] + x[3] * GRID
    by_person = special.logsumexp(given_person(data, eta, x[2]), axis=-1)
    return special.logsumexp(by_person.reshape(12, 6, -1).sum(1) + LOG_WEIGHTS, axis=1).sum()


def hybrid_loglik(data, x):
    """Quadrature over the people, and Laplace over the items with the exact mode and Hessian."""
    z, v, y = x[3] * np.eye(9)[data["item"]], np.zeros(9), data["y"].to_numpy()
    for _ in range(8):
        eta = x[0] + x[1] * data["x"].to_numpy() + z @ v
        joint, p = given_person(data, eta, x[2]), special.expit(eta[:, None] + x[2] * GRID)
        weights = special.softmax(joint, axis=1)
        scores = np.einsum("giq,gij->gqj", (y[:, None] - p).reshape(72, 3, -1), z.reshape(72, 3, 9))
        means = np.einsum("gq,gqj->gj", weights, scores)
        spread = np.einsum("gq,gqj,gqk->jk", weights, scores, scores) - means.T @ means
        hessian = np.eye(9) + z.T * (weights.repeat(3, 0) * p * (1 - p)).sum(1) @ z - spread
        v = v + np.linalg.solve(hessian, means.sum(0) - v)
    return special.logsumexp(joint, axis=1).sum() - (v @ v + np.linalg.slogdet(hessian)[1]) / 2


def steps_to_maximum(loglik, x):
    """Newton's step in standard errors, and those errors."""
    steps = 1e-2 * np.eye(len(x))

    def gradient(at):
        return np.array([loglik(at + s) - loglik(at - s) for s in steps]) / 2e-2

    vcov = np.linalg.inv([(gradient(x - s) - gradient(x + s)) / 2e-2 for s in steps])
    se = np.sqrt(np.diagonal(vcov))
    return vcov @ gradient(x) / se, se


def estimates(fit, *groups):
    return np.array([*fit.coef, *(fit.params["sd"][group] for group in groups)])


def test_nested_factors_maximize_the_exact_likelihood(visits, nested):
    x = estimates(nested, "person", "site")
    step, se = steps_to_maximum(lambda at: nested_loglik(visits, at), x)
    assert nested.loglik == pytest.approx(nested_loglik(visits, x), abs=5e-4)
    assert abs(step).max() < 0.005
    np.testing.assert_allclose(nested.se, se[:2], rtol=3e-3)
    assert "nested adaptive Gauss-Hermite" in nested.summary()
    assert nested.nagq > 1 > 1e3 * nested.integration_error


def test_a_site_has_its_mode_with_the_people_integrated_out(visits, nested):
    x, sites, people = estimates(nested, "person", "site"), *(nested.ranef[g]["Intercept"] for g in ("site", "person"))
    eta = x[0] + x[1] * visits["x"].to_numpy() + sites.to_numpy()[visits["site"]]
    down, up = special.logsumexp(given_person(visits, eta[:, None] + [-1e-4, 1e-4], x[2]), axis=-1).T
    np.testing.assert_allclose((up - down).reshape(12, 6).sum(1) / 2e-4, sites / x[3] ** 2, atol=1e-3)
    residuals = (visits["y"] - nested.fitted).to_numpy().reshape(72, 3).sum(1)
    np.testing.assert_allclose(residuals, people / x[2] ** 2, atol=1e-3)


@pytest.mark.parametrize(("person", "site"), [(2.0, 0.0), (0.0, 1.0), (3.0, 1.2)])
def test_each_level_is_refined_by_its_own_error(visits, nested, person, site):
    params = {"coef": {"Intercept": -1.0, "x": 0.5}, "sd": {"person": person, "site": site}}
    assert nested.settled_model.loglik(params) == pytest.approx(
        nested_loglik(visits, [-1, 0.5, person, site]), abs=1e-3
    )


def test_stated_nodes_and_laplace_are_kept(visits, nested):
    params, exact = nested.params, nested_loglik(visits, estimates(nested, "person", "site"))
    assert nested.model.with_nagq(21).loglik(params) == pytest.approx(exact, abs=1e-3)
    assert 1e-2 < abs(nested.model.with_nagq(3).loglik(params) - exact) < 2
    laplace = nested.model.with_nagq(1).fit()
    assert (laplace.approximation, laplace.integration_error) == ("Laplace", None)
    assert abs(laplace.loglik - nested.loglik) > 0.5


def test_order_labels_and_units_change_nothing(visits, nested):
    other = visits.sample(frac=1, random_state=0)
    fit = jm.glmer(NESTED, other.assign(person=100 - other["person"], site=other["site"] * 5 % 12, x=10 * other["x"]))
    np.testing.assert_allclose([fit.loglik, 10 * fit.coef["x"]], [nested.loglik, nested.coef["x"]], atol=1e-4)


def test_a_comparison_refits_laplace(visits, nested):
    test = jm.lrt(jm.glmer(NESTED.replace("x", "1"), visits, nagq=1), nested)
    exact = jm.glmer(NESTED.replace("x", "1"), visits)
    assert test.statistic == pytest.approx(2 * (nested.loglik - exact.loglik), abs=1e-3)
    assert "refitted by converged quadrature" in test.notes[0]


def test_drop1_refits_a_fit_that_kept_laplace(nested):
    table = nested.model.with_ladder((LAPLACE,)).fit().drop1()
    pd.testing.assert_frame_equal(table, nested.drop1(), atol=1e-3)
    assert "refitted by converged quadrature" in table.attrs["notes"][0]


def test_laplace_stands_where_its_error_is_small(nested, monkeypatch):
    """Binary triples are far from that, so the limit is raised rather than another design compiled."""
    monkeypatch.setattr("jaxmix.mixed.generalized.accuracy.choice._NESTED_SHIFT", 2.0)
    fit = nested.model.fit()
    assert fit.approximation.startswith("Laplace, estimated error")
    assert fit.loglik == nested.model.with_nagq(1).fit().loglik
    assert 0.5 < fit.integration_error / (nested.loglik - fit.loglik) < 2
    assert "a quarter of a standard error or more" in fit.notes[-1]
    assert not jm.compare(fit, fit, names=["one", "other"]).attrs["notes"][1:]


@pytest.mark.slow
def test_crossed_factors_maximize_the_hybrid_likelihood(visits):
    fit = jm.glmer(CROSSED, visits)
    x = estimates(fit, "person", "item")
    step, se = steps_to_maximum(lambda at: hybrid_loglik(visits, at), x)
    assert "for person, and Laplace for the rest" in fit.approximation
    assert fit.loglik == pytest.approx(hybrid_loglik(visits, x), abs=0.02)
    assert abs(step).max() < 0.03
    np.testing.assert_allclose(fit.se, se[:2], rtol=0.02)


@pytest.mark.slow
def test_quadrature_corrects_propagation(visits):
    """The items have so many rows that the exact hybrid is all but the likelihood."""
    model = jm.GLMM(CROSSED, visits)
    fit = model.with_ladder(model.ladder[-1:]).fit()
    x = estimates(fit, "person", "item")
    step, se = steps_to_maximum(lambda at: hybrid_loglik(visits, at), x)
    assert fit.approximation == "expectation propagation and quadrature"
    assert fit.loglik == pytest.approx(hybrid_loglik(visits, x), abs=0.15)
    assert abs(step).max() < 0.06
    np.testing.assert_allclose(fit.se, se[:2], rtol=0.02)


def test_negative_weights_leave_a_group_some_curvature(float64):
    """Three groups of two rows. The last would be flat, as one with two modes can be under zero inflation."""
    weights = np.array([[2.0, 2.0, 2.0], [1.0, -0.3, -3.0]])[..., None]
    kept = jax.jit(_without_poles)(Factor(None, np.ones((1, 2, 3, 1)), np.zeros((1, 3, 1))), weights)
    np.testing.assert_allclose(kept[:, :2], weights[:, :2], rtol=1e-3)
    assert 1 + kept[:, 2].sum() > 1


@pytest.mark.parametrize("of_laplace", [1.0, 0.0])
def test_the_next_term_and_its_gradient_match_dense_formulas(of_laplace):
    rng, codes = np.random.default_rng(0), np.arange(30) // 6
    z, y, fixed = rng.normal(size=(2, 30)), rng.poisson(2, 30), rng.normal(size=30)

    def dense(covariance, fixed):
        a = np.hstack([np.eye(5)[codes] * own[:, None] for own in np.linalg.cholesky(covariance).T @ z])
        u = optimize.root(lambda u: a.T @ (y - np.exp(fixed + a @ u)) - u, np.zeros(10), tol=1e-13).x
        mean = np.exp(fixed + a @ u)
        c = a @ np.linalg.solve(a.T * mean @ a + np.eye(10), a.T)
        v, cubes = np.diagonal(c), mean @ c**3 @ mean / 12
        whole = cubes - mean @ v**2 / 8 + (mean * v) @ c @ (mean * v) / 8
        return whole if of_laplace else cubes - mean**2 @ v**3 / 12, mean

    covariance, move, shift = (
        np.array([[0.8, 0.3], [0.3, 0.5]]),
        np.array([[1.0, -0.4], [-0.4, 2.0]]),
        rng.normal(size=30),
    )
    value, mean = dense(covariance, fixed)
    rows, members = np.array([y - mean, mean, -mean, -mean, -mean])[..., None], Members(codes, np.eye(5)[codes].T)
    root = np.linalg.cholesky(covariance)[..., None]
    term, in_covariance, in_rows = (own[..., 0] for own in next_term(members, z[..., None], root, rows, of_laplace))
    assert term == pytest.approx(value)
    for change, slope in [((move, 0), (in_covariance * move).sum()), ((0, shift), in_rows @ shift)]:
        up, down = (dense(covariance + h * change[0], fixed + h * change[1])[0] for h in (1e-5, -1e-5))
        assert slope == pytest.approx((up - down) / 2e-5, rel=1e-5)


def kinds(model):
    return [method.kind.value for method in model.ladder]


def test_the_design_decides_which_methods_there_are(visits):
    data = visits.assign(**dict(zip("uvw", stats.norm.rvs(size=(3, 216), random_state=0), strict=True)))
    hybrid, propagation = "quadrature and Laplace", "expectation propagation"
    for random, expected in {
        "(x | site)": ["quadrature"],
        "(x + u | site)": ["Laplace", "quadrature"],
        "(x | site) + (1 | person)": ["Laplace", "quadrature"],
        "(1 | person) + (1 | item)": ["Laplace", hybrid, hybrid, f"{propagation} and quadrature"],
        "(1 | person) + (x + u | item)": ["Laplace", hybrid, propagation],
        "(x + u + v + w | site)": ["Laplace", propagation],
    }.items():
        assert kinds(jm.GLMM(f"y ~ x + {random}", data)) == expected
    with pytest.raises(jm.ModelError, match="asks for quadrature"):
        jm.GLMM("y ~ x + (x + u + v + w | site)", data, nagq=5)


@pytest.mark.parametrize(
    ("of_laplace", "of_propagation", "expected"),
    [
        ((0.05, 0.05), None, "Laplace"),
        ((0.9, 0.1), None, "quadrature over person"),
        ((0.1, 0.15), None, "quadrature over person"),
        ((0.0, 0.9), None, "quadrature over item"),
        ((np.nan, 0.0), None, "quadrature over person"),
        ((2.7, 0.5), (0.5, 0.04), "expectation propagation and quadrature"),
        ((9.0, 0.3), (5.0, 0.1), "quadrature over person"),
    ],
)
def test_the_shifts_decide_the_method(visits, of_laplace, of_propagation, expected):
    def error(shifts):
        return Error(*2 * [np.array(shifts)[:, None]])

    model = jm.GLMM(CROSSED, visits)
    assert [grouping.name for grouping in model.design.groupings] == ["person", "item"]
    place = by_errors(model.ladder, error(of_laplace), lambda _: error(of_propagation))[0][0]
    assert method_names(model.ladder, model.joint)[place] == expected


def test_models_are_brought_to_one_footing(visits):
    def model(random, **options):
        return jm.GLMM(f"y ~ x + {random}", visits.assign(again=100 - visits["person"]), **options)

    def footing(*models):
        twins = [own.comparable_with(models)[0] for own in models]
        return [name for twin in twins for name in method_names(twin.ladder, twin.joint)]

    person, item, nested = model("(1 | person)"), model("(1 | item)"), model("(1 | site) + (1 | person)")
    crossed, whole = model("(1 | person) + (1 | item)"), model("(1 | site) + (1 | person) + (1 | item)")
    by_item, corrected = (crossed.with_ladder((crossed.ladder[place],)) for place in (2, 3))
    related = model("(1 | item)", known={"item": pd.DataFrame(0.5 + 0.5 * np.eye(9))})
    hybrid, propagation = "quadrature over person", "expectation propagation"

    assert footing(person, crossed.with_nagq(1)) == footing(model("(1 | again)"), crossed) == ["quadrature", hybrid]
    assert footing(person.with_nagq(1), crossed.with_nagq(1)) == ["Laplace", "Laplace"]
    # A factor that the larger model leaves to Laplace must have the same error in the smaller one.
    assert footing(item, crossed) == ["Laplace", hybrid]
    assert footing(nested, whole) == [hybrid, hybrid]
    assert footing(item, person, by_item) == ["quadrature", "Laplace", "quadrature over item"]
    assert footing(item, corrected, whole) == ["quadrature", *[f"{propagation} and quadrature"] * 2]
    assert footing(person, corrected, related) == [propagation] * 3
    counts = model("(1 | person) + (1 | item)", family="poisson")
    inflated = model("(1 | person) + (1 | item)", family="poisson", zero="~ 1")
    assert footing(inflated, counts.with_ladder(counts.ladder[-1:])) == [hybrid, hybrid]


def test_a_study_refits_only_where_the_methods_differ():
    def batch(loglik, *names):
        return SimpleNamespace(loglik=np.full(2, loglik), converged=np.ones(2, bool), approximation=np.array(names))

    own = [batch(1.0, "Laplace", "Laplace"), batch(2.0, "Laplace", "quadrature")]
    mixed = on_one_footing(own, lambda: [batch(3.0), batch(4.0)])
    assert [one.loglik.tolist() for one in mixed] == [[1, 3], [2, 4]]
    assert on_one_footing(own[:1] * 2, pytest.fail) == own[:1] * 2
