"""A dataset of a batch that lacks responses, cells or groups is treated as its single fit treats it."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import jaxmix as jm

DESIGN = jm.layouts.crossed({"g": 10, "a": 2, "b": 3})
G, A, B = (DESIGN[name].cat.codes.to_numpy() for name in "gab")
FORMULA = "y ~ a * b + (1 | g)"


def responses(*gaps):
    Y = np.random.default_rng(0).normal(size=(len(gaps), 60)) + G / 3 + B
    for y, gap in zip(Y, gaps, strict=True):
        y[gap] = np.nan
    return Y


def assert_single(batch, index, formula, data):
    with warnings.catch_warnings(action="ignore", category=jm.DataWarning):
        fit = jm.lmer(formula, data)
    table = fit.table().reindex(batch.names)
    assert (batch.nobs[index], np.broadcast_to(batch.npar, len(batch))[index]) == (fit.nobs, fit.npar)
    np.testing.assert_allclose([batch.loglik[index], batch.bic[index]], [fit.loglik, fit.bic], atol=1e-6)
    np.testing.assert_allclose(batch.coef[index], table["estimate"], atol=1e-5)
    np.testing.assert_allclose([batch.se[index], batch.df[index]], table[["se", "df"]].T, rtol=1e-3)
    assert [batch.sigma[index], batch.caic[index]] == pytest.approx([fit.sigma, fit.caic()], rel=1e-4)


@pytest.mark.parametrize("formula", [FORMULA, "y ~ C(a, Sum) * C(b, Sum) + (1 | g)"])
def test_gaps_empty_cells_and_absent_levels_give_the_single_fit(formula):
    Y = responses([7], G == 3, (A == 1) & (B == 2), (A == 0) & (B == 0), B == 0, B == 1, [])
    batch = jm.LMM(formula, DESIGN).fit_many(Y)
    for index, y in enumerate(Y[:-1]):
        assert_single(batch, index, formula, DESIGN.assign(y=y))
    assert batch.loglik[-1] == jm.LMM(formula, DESIGN).fit_many(np.tile(Y[-1], (7, 1))).loglik[-1]


def test_a_coefficient_that_changes_its_meaning_is_not_estimable():
    batch = jm.LMM(FORMULA, DESIGN).fit_many(responses([7], (A == 1) & (B == 2), (A == 0) & (B == 0), B == 0))
    assert batch.estimable.sum(1).tolist() == [6, 5, 0, 0] and "3 datasets cannot estimate" in str(batch.summary())


def test_a_dataset_that_a_single_fit_refuses_fails_with_the_reason():
    Y = responses(G > 0, np.arange(60) % 6 != G % 6, B > 0, G >= 0, [1], [2])
    Y[4, 0] = np.inf
    batch = jm.LMM(FORMULA, DESIGN).fit_many(Y)
    for index, words in enumerate(["too few rows", "variances apart", "aliased", "too few rows", "not finite"]):
        assert words in batch.reason[index] and np.isnan([*batch.coef[index], batch.sigma[index]]).all()
        with pytest.raises(jm.DataError):
            jm.lmer(FORMULA, DESIGN.assign(y=Y[index]))
    assert batch.to_frame()["reason"][5] == "" and "2 failed because too few rows" in str(batch.summary())
    assert "variances apart" in jm.LMM("y ~ (1 | g)", DESIGN).fit_many(Y[:1]).reason[0]


def test_a_variance_that_the_remaining_rows_alias_is_held_at_zero():
    formula, Y = "y ~ (1 | g/a)", responses(A != G % 2)
    batch = jm.LMM(formula, DESIGN).fit_many(Y)
    assert batch.parameters["sd[g:a]"][0] == 0
    assert_single(batch, 0, formula, DESIGN.assign(y=Y[0]))


def test_a_dataset_s_own_covariate_may_lack_a_level():
    b, Y = np.array([DESIGN["b"], DESIGN["b"].cat.categories[np.maximum(B, 1)]]), responses([3], [])
    batch = jm.LMM(FORMULA, DESIGN).fit_many(Y, covariates={"b": b})
    for index in range(2):
        assert_single(batch, index, FORMULA, DESIGN.assign(y=Y[index], b=b[index]))


def test_a_jax_array_may_have_gaps():
    model, Y = jm.LMM(FORMULA, DESIGN), responses([], [7])
    with jax.enable_x64():
        np.testing.assert_allclose(model.fit_many(jax.numpy.asarray(Y)).loglik, model.fit_many(Y).loglik, atol=1e-7)


@pytest.mark.parametrize("missing", [np.nan, None, pd.NA])
def test_a_missing_entry_of_observed_is_not_present(missing):
    model, observed = jm.LMM(FORMULA, DESIGN), [[missing, *[1] * 59]]
    assert model.fit_many(responses([]), observed=observed).nobs.tolist() == [59]
    with pytest.raises(jm.DataError, match="true and false"):
        model.fit_many(responses([]), observed=[["no"] * 60])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxmix.DataWarning")
def test_a_generalized_model_follows_the_same_rules():
    Y = np.floor(np.exp(responses([7], (A == 0) & (B == 0), B == 0, G > 0, [1]) / 2))
    Y[4, 0] = np.inf
    batch = jm.GLMM(FORMULA, DESIGN, "poisson").fit_many(Y)
    assert batch.converged.tolist() == [True, True, True, False, False] and all(batch.reason[3:])
    for index, y in enumerate(Y[:3]):
        fit = jm.glmer(FORMULA, DESIGN.assign(y=y), "poisson")
        assert (batch.nobs[index], batch.bic[index]) == pytest.approx((fit.nobs, fit.bic), abs=1e-3)
        np.testing.assert_allclose(batch.coef[index], fit.coef.reindex(batch.names), atol=1e-3)
