"""The linear model against the textbook's dense formulas, on every route, and what must not change a fit."""

import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse
from threadpoolctl import threadpool_info

import jaxmix as jm
from jaxmix.mixed import likelihood
from jaxmix.mixed.elimination import pairs
from jaxmix.mixed.elimination.factorization import Dense
from jaxmix.mixed.solvers import blocked, forms, planning
from jaxmix.mixed.solvers.equations import Solver
from jaxmix.mixed.solvers.strata import StrataRoute


def frame(rows=96, balanced=False, seed=0):
    rng, index = np.random.default_rng(seed), np.arange(rows)
    if balanced:
        data = {"a": index // 12, "b": index // 4 % 3, "c": index % 4, "x": index % 4 - 1.5, "f": index // 48}
    else:
        data = {"a": rng.integers(rows // 12, size=rows), "b": rng.integers(3, size=rows)}
        data |= {"c": rng.integers(4, size=rows), "x": rng.normal(2, 1, rows), "f": rng.integers(2, size=rows)}
    data = pd.DataFrame(
        {**data, "z": rng.normal(size=rows), "v": rng.normal(size=rows), "w": rng.uniform(0.5, 2, rows)}
    )
    effects = sum(rng.normal(size=data[name].max() + 1)[data[name]] for name in "abc")
    slope = rng.normal(size=data["a"].max() + 1)[data["a"]] * data["x"]
    return data.assign(y=10 + effects + slope + rng.normal(size=rows), one=1.0)


class Case(NamedTuple):
    form: type
    data: pd.DataFrame
    fixed: list
    terms: list
    weights: str | None = None

    @property
    def formula(self):
        random = [f"(0 + {' + '.join(effects)} | {group})" for effects, group in self.terms]
        return "y ~ 0 + " + " + ".join([*self.fixed, *random]).replace("0 + one", "1").replace("one", "1")

    def model(self, reml=True):
        return jm.LMM(self.formula.replace("~ 0 + 1", "~ 1"), self.data, reml=reml, weights=self.weights)

    def dense(self, params, reml):
        """Return the log-likelihood, GLS coefficients, their covariance and the fitted values, from V itself."""
        data = self.data
        x, y = data[self.fixed].to_numpy(float), data["y"].to_numpy()
        random = np.zeros((len(y), len(y)))
        for group in dict.fromkeys(group for _, group in self.terms):
            z = data[[e for effects, g in self.terms if g == group for e in effects]].to_numpy()
            cov = params["cov"][group] if group in params.get("cov", {}) else [[params["sd"][group] ** 2]]
            codes = data.groupby(group.split(":")).ngroup().to_numpy()
            random += (codes[:, None] == codes) * (z @ cov @ z.T)
        v = random + np.diag(params["sigma"] ** 2 / (data[self.weights] if self.weights else np.ones(len(y))))
        precision = np.linalg.inv(v)
        vcov = np.linalg.inv(x.T @ precision @ x)
        coef = vcov @ x.T @ precision @ y
        residual = y - x @ (coef if reml else np.array(list(params["coef"].values())))
        deviance = np.linalg.slogdet(2 * np.pi * v)[1] + residual @ precision @ residual
        deviance -= reml * np.linalg.slogdet(2 * np.pi * vcov)[1]
        return -deviance / 2, coef, vcov, x @ coef + random @ precision @ (y - x @ coef)


BALANCED, UNEVEN, LARGE = frame(balanced=True), frame(), frame(rows=480)
ONE, SLOPE = ["one"], ["one", "x"]
CASES = {
    "split plot": Case(likelihood.Strata, BALANCED, ["one", "f", "x"], [(ONE, "a"), (ONE, "a:b"), (ONE, "c")]),
    "centred slope": Case(likelihood.Strata, BALANCED, SLOPE, [(ONE, "a"), (["x"], "a"), (ONE, "b")]),
    "covariate in a balanced layout": Case(likelihood.Pooled, BALANCED, ["one", "z"], [(ONE, "a"), (ONE, "c")]),
    "weighted crossed": Case(likelihood.Pooled, UNEVEN, SLOPE, [(ONE, "a"), (ONE, "c")], "w"),
    "crossed slopes": Case(likelihood.Pooled, UNEVEN, SLOPE, [(SLOPE, "a"), (["one", "z"], "c")]),
    "own slopes": Case(likelihood.Entrywise, frame(rows=840), SLOPE, [(SLOPE, "a")]),
    "three levels and a crossed factor": Case(
        likelihood.Grouped, LARGE, SLOPE, [(ONE, "a:b:f"), (ONE, "a:b"), (SLOPE, "a"), (ONE, "c")], "w"
    ),
}


def check_against_dense(case, reml):
    model = case.model(reml)
    fit = model.fit()
    assert isinstance(model.estimator.search.criterion.structure, case.form)
    loglik, coef, vcov, fitted = case.dense(fit.params, reml)
    assert fit.converged and fit.loglik == pytest.approx(loglik, abs=1e-7)
    np.testing.assert_allclose(fit.coef, coef, atol=1e-6)
    np.testing.assert_allclose(fit.vcov, vcov, rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(fit.fitted, fitted, atol=1e-6)

    for step in (0.9, 1.1):
        elsewhere = {kind: jax.tree.map(lambda v, s=step: v * s, values) for kind, values in fit.params.items()}
        elsewhere["coef"] = {name: elsewhere["coef"][name] for name in fit.coef.index}
        assert model.loglik(elsewhere) == pytest.approx(case.dense(elsewhere, reml)[0], abs=1e-7)
        assert model.loglik(elsewhere) < fit.loglik


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_every_form_matches_the_dense_formula(name, reml):
    check_against_dense(CASES[name], reml)


def pair_levels(monkeypatch, levels):
    monkeypatch.setattr(pairs, "_PAIRS_PER_SHARE", 100)
    monkeypatch.setattr(blocked, "_LARGEST_DENSE_OUTER", 0)
    monkeypatch.setattr(planning, "_FEW_EFFECTS", 0)
    monkeypatch.setattr(planning, "_cheapest", lambda own, _, fixed: planning._plan(own, own.order(), fixed, levels))


@pytest.mark.slow
@pytest.mark.parametrize("chain", [[(ONE, "a")], [(SLOPE, "a")], [(ONE, "a:b:f"), (SLOPE, "a:b"), (ONE, "a")]])
def test_sparse_pairs_match_the_dense_formula(monkeypatch, chain):
    pair_levels(monkeypatch, min(len(chain), 2))
    case = Case(likelihood.Grouped, LARGE.assign(d=np.arange(480) % 37), SLOPE, [*chain, (ONE, "d")], "w")
    assert case.model().estimator.search.criterion.structure.sparse is not None
    check_against_dense(case, reml=True)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_sparse_pairs_serve_datasets_that_lack_rows(monkeypatch):
    case = CASES["crossed slopes"]
    without = case._replace(data=case.data.iloc[1:]).model().fit()
    pair_levels(monkeypatch, 1)
    batch = case.model().fit_many(case.data["y"].to_numpy()[None], observed=np.arange(96)[None] > 0)
    assert batch.model.pipeline(frozenset())[0].search.criterion.structure.pairs is not None
    assert batch.loglik[0] == pytest.approx(
        case._replace(data=case.data.iloc[1:]).dense(without.params, True)[0], abs=1e-6
    )


@pytest.mark.parametrize("name", ["weighted crossed", "crossed slopes"])
def test_a_product_for_each_class_matches_the_dense_formula(monkeypatch, name):
    monkeypatch.setattr(forms, "_WORK_PER_CLASS", 0)
    check_against_dense(CASES[name], reml=True)


def test_the_optimum_is_that_of_a_general_optimizer_on_the_dense_formula():
    case = CASES["weighted crossed"]

    def loss(x):
        return -case.dense({"sd": {"a": x[0], "c": x[1]}, "sigma": x[2]}, reml=True)[0]

    best = optimize.minimize(loss, np.ones(3), method="Nelder-Mead", options={"xatol": 1e-7, "fatol": 1e-10})
    assert case.model().fit().loglik == pytest.approx(-best.fun, abs=1e-7)


def test_a_balanced_layout_gives_the_anova_estimates():
    data = jm.dataset("dyestuff")
    fit, groups = jm.lmer("Yield ~ (1 | Batch)", data), data.groupby("Batch")["Yield"]
    within, between = groups.var().mean(), 5 * groups.mean().var()
    assert fit.sigma**2 == pytest.approx(within, rel=1e-9)
    assert fit.varcorr["Batch"].iloc[0, 0] == pytest.approx((between - within) / 5, rel=1e-9)
    shrinkage = 1 - within / between
    np.testing.assert_allclose(fit.ranef["Batch"]["Intercept"], shrinkage * (groups.mean() - data["Yield"].mean()))
    np.testing.assert_allclose(fit.ranef_sd["Batch"], np.sqrt(shrinkage * within / 5))


def test_a_variance_can_be_exactly_zero():
    fit = jm.lmer("Yield ~ (1 | Batch)", jm.dataset("dyestuff2"))
    assert fit.varcorr["Batch"].iloc[0, 0] == 0 and fit.singular and fit.converged
    assert "Singular fit" in fit.summary()


def test_the_route_follows_the_structure_and_not_the_labels():
    shuffled = BALANCED.sample(frac=1, random_state=0).assign(a=lambda d: "site " + d["a"].astype(str))
    formula = "y ~ x + (1 | a/b)"
    assert StrataRoute.detect(jm.LMM(formula, shuffled).design)
    assert not StrataRoute.detect(jm.LMM(formula, shuffled.iloc[1:]).design)
    incomplete_blocks = pd.DataFrame({"a": np.repeat(range(6), 2), "b": [0, 1, 0, 2, 0, 3, 1, 2, 1, 3, 2, 3]})
    assert not StrataRoute.detect(jm.LMM("y ~ (1 | a) + (1 | b)", incomplete_blocks).design)


@pytest.mark.parametrize("name", ["split plot", "weighted crossed", "crossed slopes"])
def test_row_order_labels_and_units_change_nothing(name):
    case = CASES[name]
    fit = case.model(reml=False).fit()
    changed = case.data.sample(frac=1, random_state=1)
    changed = changed.assign(
        a=[f"g{97 * a % 101}" for a in changed["a"]], y=1e7 * changed["y"] - 3e9, x=1e-8 * changed["x"]
    )
    other = case._replace(data=changed).model(reml=False).fit()
    assert other.loglik + other.nobs * np.log(1e7) == pytest.approx(fit.loglik, abs=1e-7)
    assert (other.coef["x"], other.se["x"]) == pytest.approx((1e15 * fit.coef["x"], 1e15 * fit.se["x"]), rel=1e-5)
    np.testing.assert_allclose((other.fitted.sort_index() + 3e9) / 1e7, fit.fitted, atol=1e-5)


@pytest.mark.parametrize("ratio", [1e3, 1e6])
@pytest.mark.parametrize("rows", [slice(None), slice(5, None)])
def test_a_huge_group_variance_costs_no_accuracy(ratio, rows):
    rng, data = np.random.default_rng(2), BALANCED.iloc[rows]
    data = data.assign(y=1e6 + 100 * rng.normal(size=8)[data["a"]] + 100 / ratio * rng.normal(size=len(data)))
    fit, groups = jm.lmer("y ~ (1 | a)", data), data.groupby("a")["y"]
    within = ((data["y"] - groups.transform("mean")) ** 2).sum() / (len(data) - 8)
    assert fit.converged and fit.sigma**2 == pytest.approx(within, rel=1e-5)
    assert fit.varcorr["a"].iloc[0, 0] == pytest.approx(groups.mean().var(), rel=1e-4)


def test_one_outlying_row_does_not_trap_a_fit_to_four_groups():
    a, noise = np.repeat(range(4), [40, 40, 6, 1]), np.random.default_rng(0).normal(size=87)
    noise -= (np.bincount(a, noise) / np.bincount(a))[a]
    model, Y = jm.LMM("y ~ (1 | a)", {"a": a}), noise + np.linspace(2, 5, 61)[:, None] * (a == 3)
    at_zero = -(np.log(87) + 86 * (1 + np.log(2 * np.pi * Y.var(1, ddof=1)))) / 2
    assert (model.fit_many(Y).loglik > at_zero - 1e-6).all()


def test_uneven_groups_do_not_trap_a_fit_in_a_local_optimum():
    sizes = np.array([200, 100, 1, 2, 1, 1, 3, 1])
    model = jm.LMM("y ~ (1 | a)", {"a": np.repeat(range(8), sizes)}, reml=False)
    Y = model.simulate({"coef": {"Intercept": 0}, "sd": {"a": 0.6}, "sigma": 1}, 1000, seed=0)
    means = np.add.reduceat(Y, np.cumsum(sizes) - sizes, axis=1) / sizes
    variance = np.append(0, np.logspace(-5, 2, 400))[:, None]
    weight = sizes / (1 + sizes * variance)
    rss = (Y**2).sum(1) + (weight - sizes) @ (means**2).T - (weight @ means.T) ** 2 / weight.sum(1, keepdims=True)
    grid = -(np.log1p(sizes * variance).sum(1, keepdims=True) + 309 * (1 + np.log(2 * np.pi * rss / 309))) / 2
    has_two_peaks = (np.diff(np.sign(np.diff(grid, axis=0)), axis=0) > 0).any(0)
    assert has_two_peaks.sum() > 20
    assert (model.fit_many(Y).loglik > grid.max(0) - 1e-6).all()


def test_double_bars_keep_the_levels_of_a_factor_independent():
    data = UNEVEN.assign(b=UNEVEN["b"].map("pqr".__getitem__))
    dummies = data.assign(q=(data["b"] == "q") * 1.0, r=(data["b"] == "r") * 1.0)
    fit, written_out = jm.lmer("y ~ (b || a)", data), jm.lmer("y ~ (1 | a) + (0 + q | a) + (0 + r | a)", dummies)
    assert list(fit.varcorr["a"]) == ["Intercept", "b[T.q]", "b[T.r]"] and fit.npar == 5
    np.testing.assert_allclose(fit.varcorr["a"], written_out.varcorr["a"], atol=1e-9)


def test_offsets_zero_weights_and_missing_rows():
    formula = "y ~ x + (1 | a) + (1 | c)"
    plain = jm.lmer(formula, UNEVEN.iloc[6:].assign(y=lambda d: d["y"] - 2 * d["z"]))
    data = UNEVEN.assign(w=np.r_[0, 0, 0, np.ones(93)], x=UNEVEN["x"].mask(UNEVEN.index.isin([3, 4, 5])))
    fit = jm.lmer(formula + " + offset(2 * z)", data, weights="w")
    assert fit.nobs == 90 and fit.loglik == pytest.approx(plain.loglik, abs=1e-8)
    np.testing.assert_allclose(fit.fitted, plain.fitted + 2 * UNEVEN["z"].iloc[6:], atol=1e-6)
    assert "weight of zero" in fit.summary() and "missing values in 'x'" in fit.summary()


def test_the_pure_deviance_works_under_jit_grad_and_vmap(float64):
    model = CASES["weighted crossed"].model()
    fit, structure, statistics = (
        model.fit(),
        model.estimator.search.criterion.structure,
        model.prepare(model.response).statistics.unpack(),
    )

    def deviance(sd):
        return likelihood.deviance([sd[0].reshape(1, 1, 1), sd[1].reshape(1, 1, 1)], structure, statistics)[0][0]

    best = np.diagonal(fit.factor)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(deviance)))(jnp.array([best, 2 * best]))
    assert values[0] < values[1] and np.abs(gradients[0]).max() < 1e-3 < np.abs(gradients[1]).min()
    with jax.enable_x64(False), pytest.raises(jm.JaxmixError, match="double precision"):
        deviance(best)


def test_a_fit_pickles_and_its_model_cannot_be_changed():
    fit = CASES["weighted crossed"].model().fit()
    copy = pickle.loads(pickle.dumps(fit))
    assert copy.summary() == fit.summary() and copy.model.fit().loglik == fit.loglik
    with pytest.raises(AttributeError, match="cannot be changed"):
        fit.model.reml = False


@pytest.mark.parametrize(
    ("formula", "changes", "weights", "message"),
    [
        ("y ~ X + (1 | a)", {}, None, "no column 'X'. Did you mean 'x'"),
        ("Y ~ x + (1 | a)", {}, None, "no column 'Y'. Did you mean 'y'"),
        ("y ~ x + (1 | a", {}, None, "never closed"),
        ("y ~ x + (1 | a)", {"y": 3.0}, None, "constant"),
        ("y ~ x + (1 | a)", {"y": UNEVEN["a"] ** 2.0}, None, "exactly"),
        ("y ~ x + (1 | a)", {"x": np.r_[np.inf, UNEVEN["x"][1:]]}, None, "'x'.*inf"),
        ("y ~ x + (1 | a)", {"a": 1}, None, "single level"),
        ("y ~ x + (1 | a)", {"a": range(96)}, None, "one row in every level"),
        ("y ~ x + (1 | a)", {"a": [None if i % 8 else i for i in range(96)]}, None, "84 of 96 .* first row"),
        ("y ~ x + (1 | a)", {"w": -1.0}, "w", "negative"),
        ("y ~ x + (1 | a)", {"w": 0.0}, "w", "No rows"),
        ("y ~ x + (1 | a)", {"x": np.nan}, None, "No rows"),
        ("y ~ (x | a) + (z | a)", {}, None, "'Intercept' twice"),
        ("y ~ (x + z | a)", {"z": 2 * UNEVEN["x"]}, None, "random effect 'z'"),
    ],
)
def test_bad_input_names_its_cause(formula, changes, weights, message):
    with pytest.raises(jm.JaxmixError, match=message):
        jm.lmer(formula, UNEVEN.assign(**changes), weights=weights)


def test_the_equations_of_a_wide_model_match_the_dense_ones():
    rng = np.random.default_rng(0)
    matrix = np.hstack([np.eye(5)[rng.integers(5, size=60)], rng.normal(size=(60, 30))])
    right = rng.normal(size=35)
    dense = np.linalg.solve(matrix.T @ matrix + np.diag(np.arange(35) < 5), right)
    np.testing.assert_allclose(Solver(sparse.csr_array(matrix), 5, [(1, 5)], Dense()).solve(right), dense)


@pytest.mark.parametrize("terms", ["(x || a)", "(1 | c/a)"])
def test_a_sparse_crossing_keeps_no_array_of_groups_by_effects(terms):
    rng, levels = np.random.default_rng(0), np.arange(9000) // 3
    data = {"y": rng.normal(size=9000), "x": rng.normal(size=9000), "a": levels, "b": rng.integers(300, size=9000)}
    model = jm.LMM(f"y ~ {terms} + (1 | b)", {**data, "c": levels // 2})
    arrays = jax.tree.leaves((model.estimator.search.criterion.structure, model.prepare(model.response).statistics))
    assert sum(array.size for array in arrays) < 3000 * 300 / 2


def test_a_large_fit_leaves_the_threads_of_blas_as_it_found_them():
    before = threadpool_info()
    jm.lmer("y ~ x + z + (1 | a)", frame(rows=6000))
    after = {library["filepath"]: library["num_threads"] for library in threadpool_info()}
    assert all(after[library["filepath"]] == library["num_threads"] for library in before)
