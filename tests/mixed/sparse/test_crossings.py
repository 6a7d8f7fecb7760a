"""Sparse crossings against dense formulas, and against the same models fitted with a dense block."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.mixed.solvers import planning, sparse
from jaxmix.numerics.precision import in_float64

INTERCEPTS = "y ~ x + year + (1 | pupil) + (1 | teacher) + (1 | school)"
SLOPES = "y ~ x + year + (1 | pupil) + (1 | teacher) + (x | school)"
SCHOOLS, PUPILS, YEARS = 60, 7, 4


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    pupil, year = np.divmod(np.arange(SCHOOLS * PUPILS * YEARS), YEARS)
    moves = rng.choice([-1, 0, 1], (SCHOOLS * PUPILS, YEARS), p=[0.05, 0.9, 0.05])
    school = (pupil // PUPILS + moves.cumsum(1).ravel()) % SCHOOLS
    teacher, x = (school * YEARS + year) * 2 + rng.integers(2, size=len(year)), rng.normal(size=len(year))
    effects = [rng.normal(size=len(year))[codes] for codes in (pupil, teacher, school, school)]
    mean = 0.3 * x + effects[0] + 0.7 * effects[1] + 0.6 * effects[2] + 0.4 * x * effects[3]
    columns = {"y": mean + rng.normal(size=len(year)), "x": x, "year": year, "w": rng.uniform(0.5, 2, len(year))}
    frame = pd.DataFrame({**columns, "pupil": pupil, "teacher": teacher, "school": school})
    return frame[rng.random(len(frame)) < 0.9].reset_index(drop=True)


def is_sparse(model):
    return planning.plan_sparse(model.nesting) is not None


@pytest.fixture(scope="module")
def fit(data):
    fit = jm.lmer(SLOPES, data, weights="w")
    assert is_sparse(fit.model) and fit.converged
    return fit


@pytest.fixture(scope="module")
def dense(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "_FEWEST_SPARSE", np.inf)
        model = jm.LMM(SLOPES, data, weights="w")
        assert not is_sparse(model)
    return model.fit()


@pytest.mark.parametrize("reml", [True, False])
def test_the_likelihood_and_the_coefficients_are_those_of_the_dense_formulas(data, fit, reml):
    fit = fit if reml else fit.model.by_ml.fit()
    x, v = np.column_stack([np.ones(len(data)), data.x, data.year]), np.diag(fit.sigma**2 / data.w)
    for name, covariance in fit.varcorr.items():
        z, codes = x[:, : len(covariance)], data[name].to_numpy()
        v += z @ covariance.to_numpy() @ z.T * (codes[:, None] == codes)
    weighted = np.linalg.solve(v, np.column_stack([x, data.y - fit.fixed_part]))
    deviance = np.linalg.slogdet(2 * np.pi * v)[1] + weighted[:, -1] @ (data.y - fit.fixed_part)
    deviance += reml * np.linalg.slogdet(x.T @ weighted[:, :-1] / (2 * np.pi))[1]
    assert fit.loglik == pytest.approx(-deviance / 2, abs=1e-7)
    np.testing.assert_allclose(x.T @ weighted[:, -1], 0, atol=1e-8)
    np.testing.assert_allclose(fit.vcov, np.linalg.inv(x.T @ weighted[:, :-1]), rtol=1e-8)


@pytest.mark.slow
def test_all_inference_is_that_of_the_dense_block(data, fit, dense):
    assert fit.loglik == pytest.approx(dense.loglik, abs=1e-6)
    # Pupils with teachers whom they never had, and a new pupil.
    new = data.iloc[:60].assign(teacher=data.teacher.iloc[::-20].to_numpy()[:60], pupil=lambda d: d.pupil - 1)
    questions = [
        lambda own: own.table().drop(columns="p"),
        lambda own: own.table("kenward_roger").drop(columns="p"),
        lambda own: own.anova().drop(columns="p"),
        lambda own: own.variance_components(),
        lambda own: pd.concat([*own.ranef.values(), *own.ranef_sd.values()]),
        lambda own: own.predict(interval="prediction"),
        lambda own: own.predict(new, interval="confidence"),
        lambda own: pd.DataFrame([own.caic().df, own.caic().hat_trace]),
    ]
    for ask in questions:
        pd.testing.assert_frame_equal(ask(fit), ask(dense), rtol=2e-3, atol=2e-4)


def test_row_order_labels_units_and_pickling_change_nothing(data, fit):
    rng = np.random.default_rng(0)
    labels = {name: rng.permutation(len(data))[data[name]] for name in ["pupil", "teacher", "school"]}
    other = jm.lmer(SLOPES, data.assign(**labels, x=1e3 * data.x + 50).sample(frac=1, random_state=0), weights="w")
    assert other.loglik == pytest.approx(fit.loglik - np.log(1e3), abs=1e-6)
    np.testing.assert_allclose(other.fitted.sort_index(), fit.fitted, atol=1e-4)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).table(), fit.table())


def test_average_information_takes_few_evaluations_also_at_a_zero_variance(data, monkeypatch):
    gradient, calls = sparse.Evaluation.gradient, []
    monkeypatch.setattr(sparse.Evaluation, "gradient", lambda self: calls.append(1) or gradient(self))
    assert not jm.lmer(INTERCEPTS, data).singular
    assert len(calls) <= 7
    centred = data.assign(y=data.y - data.groupby("school").y.transform("mean"))
    at_zero, without = jm.lmer(INTERCEPTS, centred), jm.lmer(INTERCEPTS.removesuffix(" + (1 | school)"), centred)
    assert at_zero.converged and at_zero.singular and at_zero.varcorr["school"].iloc[0, 0] == 0
    assert at_zero.loglik == pytest.approx(without.loglik, abs=1e-6)
    assert len(calls) <= 45


def test_a_tiny_residual_is_estimated_and_none_is_refused(data):
    model = jm.LMM(INTERCEPTS, data)
    params = {"coef": {"Intercept": 5, "x": 1, "year": 0}, "sd": {"pupil": 1, "teacher": 1, "school": 1}}
    fit = model.fit(model.simulate({**params, "sigma": 1e-4})[0])
    assert fit.converged and fit.sigma == pytest.approx(1e-4, rel=0.1)
    with pytest.raises(jm.DataError, match="exactly"):
        model.fit(model.simulate({**params, "sigma": 0})[0])


def test_a_batch_equals_its_single_fits_also_with_missing_rows(data, fit):
    responses = fit.model.simulate(fit.params, 3)
    responses[2, ::7] = np.nan
    batch = fit.model.fit_many(in_float64(jnp.asarray)(responses))
    for index, y in enumerate(responses):
        single = jm.lmer(SLOPES, data.assign(y=y), weights="w")
        assert batch.loglik[index] == pytest.approx(single.loglik, abs=1e-5)
        np.testing.assert_allclose(batch.df[index], single.table()["df"], rtol=2e-3)
        assert batch.caic[index] == pytest.approx(single.caic(), rel=1e-5)


def test_a_crossing_whose_factor_fills_in_keeps_its_dense_block():
    raters, items = np.random.default_rng(0).integers([[900], [500]], size=(2, 12_000))
    assert not is_sparse(jm.LMM("y ~ (1 | rater) + (1 | item)", {"rater": raters, "item": items}))


def test_a_level_that_meets_all_others_leaves_a_crossing_sparse():
    pupil = np.arange(12_000) // 3
    teacher = np.where(np.arange(12_000) % 3, pupil // 3 + np.arange(12_000) % 3, 0)
    assert is_sparse(jm.LMM("y ~ (1 | pupil) + (1 | teacher)", {"pupil": pupil, "teacher": teacher}))


def test_a_vast_balanced_crossing_has_its_effects():
    site, a, b = np.indices((10_000, 3, 2)).reshape(3, -1)
    rng, groups = np.random.default_rng(0), {"a": 3 * site + a, "b": 2 * site + b}
    y = sum(rng.normal(size=len(site))[codes] for codes in [*groups.values(), np.arange(len(site))])
    fit = jm.lmer("y ~ (1 | a) + (1 | b)", {"y": y, **groups})
    random = sum(fit.varcorr[name].iloc[0, 0] * np.equal.outer(own[:6], own[:6]) for name, own in groups.items())
    effects = (y - fit.fixed_part).reshape(-1, 6) @ np.linalg.solve(random + fit.sigma**2 * np.eye(6), random)
    np.testing.assert_allclose(fit.predict() - fit.fixed_part, effects.ravel(), atol=1e-10)


@pytest.mark.parametrize("fit_to", [jm.lmer, jm.glmer])
def test_a_crossing_that_fills_in_is_refused_with_the_memory_it_needs(fit_to):
    a, b, y = np.random.default_rng(0).integers([[50_000], [50_000], [2]], size=(3, 500_000))
    with pytest.raises(jm.SizeLimitError, match=r"Crossing 'a'.*\d GB of memory"):
        fit_to("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b})


@pytest.mark.parametrize("option", [{"log_sd": "~ year"}, {"residual": "ar1(year | pupil)"}])
def test_a_large_crossing_with_modelled_residuals_is_refused_by_name(option):
    pupil, year = np.divmod(np.arange(24_000), 4)
    y = np.random.default_rng(0).normal(size=len(year))
    data = {"y": y, "year": year, "pupil": pupil, "teacher": (pupil + year) // 2}
    with pytest.raises(jm.SizeLimitError, match=r"residual= or log_sd=.* 3,002 of 'teacher', past the limit of 3,000"):
        jm.lmer("y ~ year + (1 | pupil) + (1 | teacher)", data, **option)
