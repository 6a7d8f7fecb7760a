"""The two methods against plain textbook versions, and the properties that any analysis must have."""

from itertools import combinations, combinations_with_replacement

import numpy as np
import pytest
from scipy import stats

import jaxmix as jm

METHODS = ["two_stage", "forward"]


def column(design, term):
    return np.prod([design[name].to_numpy(float) for name in parents(term)], axis=0)


def parents(term):
    return [term[:-2]] * 2 if term.endswith("^2") else term.split(":")


def second_order(factors):
    return [f"{a}^2" if a == b else f"{a}:{b}" for a, b in combinations_with_replacement(factors, 2)]


def rss(design, y, terms):
    matrix = np.column_stack([np.ones(len(y)), *(column(design, term) for term in terms)])
    return ((y - matrix @ np.linalg.lstsq(matrix, y)[0]) ** 2).sum()


def admitted(term, inside, heredity):
    count = sum(name in inside for name in parents(term))
    return len(parents(term)) == 1 or count >= {"none": 0, "weak": 1, "strong": 2}[heredity]


@pytest.mark.parametrize(("criterion", "heredity"), [("AICc", "none"), ("AIC", "strong"), ("BIC", "weak")])
def test_each_forward_step_is_the_best_and_the_first_rise_ends_it(truth, criterion, heredity):
    design = jm.dsd(6, 2)
    model = jm.Screening(design, method="forward", criterion=criterion, heredity=heredity)
    for y in model.simulate(truth | {"sigma": 1.5}, 4):
        fit, values = model.fit(y), []
        steps = list(fit.path["term"][1:])
        for size in range(len(steps) + 1):
            k = size + 2
            penalty = {"AIC": 2 * k, "BIC": k * np.log(17), "AICc": 34 * k / max(16 - k, 1e-9)}[criterion]
            values.append(17 * np.log(2 * np.pi * np.e * rss(design, y, steps[:size]) / 17) + penalty)
        for size, term in enumerate(steps):
            options = [t for t in [*design, *second_order(design)] if admitted(t, steps[:size], heredity)]
            each = {t: rss(design, y, [*steps[:size], t]) for t in options}
            best = {t for t in each if each[t] < min(each.values()) * (1 + 1e-8)}
            assert {term, *fit.path["ties"][size + 1]} == best
        np.testing.assert_allclose(fit.path[criterion.lower()], values)
        assert list(np.diff(values) < 0) == [term in fit.terms for term in steps]
        assert fit.criterion(criterion) == pytest.approx(min(values))


@pytest.mark.parametrize("heredity", ["strong", "weak"])
def test_stage_two_finds_the_best_subsets_and_all_their_ties(truth, heredity):
    design = jm.dsd(6, 2)
    model = jm.Screening(design, heredity=heredity)
    for y in model.simulate(truth | {"sigma": 0.5}, 2, seed=3):
        fit = model.fit(y)
        active = list(fit.stage_one.query("active").index)
        options = [term for term in second_order(design) if admitted(term, active, heredity)]
        error_ss = fit.error["sigma"] ** 2 * fit.error["df"]
        for size, row in fit.path.iterrows():
            each = {frozenset(s): rss(design, y, [*design, *s]) - error_ss for s in combinations(options, size)}
            assert row["rss"] == pytest.approx(min(each.values()))
            best = {subset for subset in each if each[subset] < row["rss"] * (1 + 1e-8)}
            assert set(map(frozenset, [row["terms"], *row["ties"]])) == best
        passing = [*fit.path.index[fit.path["p"] > 0.2], fit.path.index[-1]]
        assert fit.terms == active + fit.path["terms"][passing[0]]


@pytest.mark.parametrize("options", [{"method": "forward"}, {"second_stage": "forward", "criterion": "AICc"}])
def test_terms_enter_while_their_p_is_low_and_a_criterion_chooses_among_those(truth, options):
    design = jm.dsd(6, 2)
    model = jm.Screening(design, p_enter=0.1, **options)
    responses = model.simulate(truth | {"sigma": 1.0}, 6)
    batch = model.fit_many(responses)
    for y, in_batch in zip(responses, batch.terms, strict=True):
        fit = model.fit(y)
        start = list(fit.stage_one.query("active").index) if "second_stage" in options else []
        steps = list(fit.path["term"][1:])
        squares = np.array([rss(design, y, [*start, *steps[:size]]) for size in range(len(steps) + 1)])
        df = 15 - len(start) - np.arange(len(steps))
        p = stats.f.sf(-np.diff(squares) / squares[1:] * df, 1, df)
        np.testing.assert_allclose(fit.path["p"][1:], p, rtol=1e-6)
        assert (p[:-1] < 0.1).all()
        entered = (p < 0.1).sum()
        size = fit.path["aicc"][: entered + 1].argmin() if "criterion" in options else entered
        assert fit.terms == start + steps[:size]
        assert set(in_batch) == set(fit.terms)
        assert not start or all(set(parents(term)) <= set(start) for term in steps)


def test_the_error_is_that_of_the_fake_factors(data):
    fake = jm.dsd(6, 2, keep_fake=True)[["fake1", "fake2"]]
    fit = jm.screen(data.join(fake), "Y")
    assert fit.error == pytest.approx({"sigma": np.sqrt(((data["Y"] @ fake) ** 2).sum() / 14 / 2), "df": 2})
    assert fit.coef.equals(jm.screen(data, "Y").coef)


def test_a_bounded_search_says_so_and_finds_what_the_full_one_does(truth):
    design, params = jm.dsd(6, 2), {"coef": truth["coef"] | {"E": 2, "F": 2, "E:F": 1}, "sigma": 0.1}
    full, bounded = jm.Screening(design), jm.Screening(design, max_subsets=100)
    responses = full.simulate(params, 60)
    fit = bounded.fit(responses[0])
    assert not fit.exhaustive
    assert "bounded" in fit.summary()
    assert list(fit.path["exhaustive"]) == [True, True, False, False, False]
    assert "bounded" not in full.fit(responses[0]).summary()
    np.testing.assert_allclose(bounded.fit_many(responses).sigma, full.fit_many(responses).sigma)


def test_three_active_factors_can_have_the_full_quadratic_model():
    coef = dict.fromkeys("ABC", 9.0) | dict(zip(second_order("ABC"), [5, -4, 3, 6, -7, 8], strict=True))
    model = jm.Screening(jm.dsd(6, 2))
    assert set(model.fit(model.simulate({"coef": coef, "sigma": 0.01})[0]).terms) == set(coef)


def test_blocks_and_categorical_factors_against_least_squares():
    ranges = dict.fromkeys("ABCD", (-1, 1)) | {"E": ("new", "old"), "F": ("x", "y")}
    design = jm.dsd(ranges, 2, blocks=2)
    coded = design.assign(E=np.where(design["E"] == "old", 1, -1), F=np.where(design["F"] == "y", 1, -1))
    model = jm.Screening(design)
    y = model.simulate({"coef": {"block[2]": 5, "A": 3, "E": -2, "A:E": 2}, "sigma": 0.1}, seed=2)[0]
    fit, main = model.fit(y), list("ABCDEF")
    assert fit.terms == ["A", "E[old]", "A:E[old]"]
    assert fit.coef["block[2]"] == pytest.approx(5, abs=0.2)
    everything = ["block", *main, *second_order(main)]
    error_ss = fit.error["sigma"] ** 2 * fit.error["df"]
    assert error_ss == pytest.approx(rss(coded, y, everything))
    for name, label in zip(main, [*"ABCD", "E[old]", "F[y]"], strict=True):
        extra = rss(coded, y, [term for term in everything if term != name]) - error_ss
        assert fit.stage_one.loc[label, "p"] == pytest.approx(
            stats.f.sf(extra / fit.error["sigma"] ** 2, 1, fit.error["df"])
        )
    pooled = rss(coded, y, ["block", "A", "E", *second_order(main)])
    assert fit.pooled_error["sigma"] ** 2 * fit.pooled_error["df"] == pytest.approx(pooled)
    assert fit.predict({"A": 1, "E": "old"}).item() == pytest.approx(5.5, abs=0.2)
    assert fit.predict({"A": 1, "E": "old", "block": 2}).item() == pytest.approx(8, abs=0.2)
    assert fit.best_settings("minimum").settings[["A", "E"]].tolist() == [-1, "old"]
    assert fit.plot_profile().axes[1].get_xlabel() == "E = new"
    with pytest.raises(jm.DataError, match="'newer'"):
        fit.predict({"A": 1, "E": "newer"})
    with pytest.raises(jm.DataError, match="no block '3'"):
        fit.predict({"A": 1, "E": "new", "block": 3})


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-12, 0), (-1e9, 1e14)])
def test_row_order_and_units_change_nothing(data, natural, method, scale, shift):
    fit = jm.screen(data, "Y", method=method)
    changed = natural.assign(Y=natural["Y"] * scale + shift).sample(frac=1, random_state=1)
    before = changed.copy()
    other = jm.screen(changed, "Y", list("ABCDEF"), method)
    assert other.terms == fit.terms
    np.testing.assert_allclose(other.coef[1:], fit.coef[1:] * scale, rtol=1e-8)
    np.testing.assert_allclose(other.se, fit.se * abs(scale), rtol=1e-8)
    assert changed.equals(before)


@pytest.mark.parametrize("method", METHODS)
def test_an_exact_fit_has_no_nan(truth, method):
    model = jm.Screening(jm.dsd(6, 2), method=method)
    coef = {name: value for name, value in truth["coef"].items() if name != "Intercept"}
    fit = model.fit(model.simulate({"coef": coef, "sigma": 0})[0])
    assert fit.coef.to_dict() == pytest.approx({"Intercept": 0, **coef})
    assert fit.singular
    assert np.isfinite([*fit.table().to_numpy().flat, fit.loglik, fit.aicc]).all()
    assert np.isfinite(fit.path.select_dtypes("number")).all(axis=None)
    assert fit.table().loc["Intercept", "p"] > 0.9
    assert "exactly" in fit.summary()


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_equals_its_single_fits_and_flags_bad_datasets(truth, method):
    model = jm.Screening(jm.dsd(6, 2), method=method)
    responses = model.simulate(truth | {"sigma": 0.7}, 60)
    responses[3, 0], responses[4], responses[5, 2] = np.inf, 0.1, np.inf
    batch = model.fit_many(responses)
    assert np.flatnonzero(~batch.converged).tolist() == [3, 4, 5]
    assert "constant" in batch.reason[4] and "not finite" in batch.reason[5]
    assert np.isnan(batch.p[3:6]).all()
    assert not batch.selected[3:6].any()
    assert "Failed: 3" in batch.summary()
    for index in np.flatnonzero(batch.converged):
        fit = model.fit(responses[index])
        table = fit.table().reindex(batch.names)
        assert set(batch.terms[index]) == set(fit.terms)
        assert batch.found(fit.terms)[index]
        np.testing.assert_allclose(batch.coef[index], table["estimate"].fillna(0), atol=1e-10)
        np.testing.assert_allclose(batch.se[index], table["se"].fillna(0))
        np.testing.assert_allclose(batch.p[index], table["p"].fillna(1))
        assert (batch.loglik[index], batch.aic[index]) == pytest.approx((fit.loglik, fit.aic))
    assert set(model.true_values(truth)) == {*batch.names, *batch.parameters}


def test_stage_one_has_the_planned_level_and_power():
    model = jm.Screening(jm.dsd(6, 2))
    batch = model.fit_many(model.simulate({"coef": {"A": 1, "A:B": 3, "C^2": 3}, "sigma": 1}, 20_000))
    shares = dict(zip(batch.names, batch.selected.mean(axis=0), strict=True))
    assert shares["A"] == pytest.approx(model.power().loc["A", "power_stage_one"], abs=0.012)
    assert shares["B"] == pytest.approx(0.05, abs=0.005)


def test_datasets_with_their_own_runs_and_settings(data, truth):
    design, rng = data.drop(columns="Y"), np.random.default_rng(0)
    observed = np.ones((4, 17), bool)
    observed[1, ~design.any(axis=1)], observed[2, design.any(axis=1).argmax()], observed[3, 4:] = False, False, False
    settings = {"E": np.tile(design["E"].to_numpy(float), (4, 1))}
    settings["E"][2] *= np.where(np.arange(17) % 3, 1, rng.uniform(0.8, 1, 17))
    for method in METHODS:
        model = jm.Screening(design, method=method)
        responses = model.simulate(truth, 4, covariates=settings)
        np.testing.assert_allclose(responses, model.simulate(truth, 4))
        batch = model.fit_many(np.where(observed, responses, np.nan), covariates=settings, observed=observed)
        assert np.flatnonzero(batch.converged).tolist() == [0, 1, 2]
        for index in range(3):
            own = design.assign(E=settings["E"][index], Y=responses[index])[observed[index]]
            fit = jm.screen(own, "Y", list(design), method)
            assert set(fit.terms) == set(batch.terms[index])
            assert batch.loglik[index] == pytest.approx(fit.loglik)


def test_simulation_does_not_depend_on_the_chunks(truth):
    model = jm.Screening(jm.dsd(6, 2), response="not yet measured")
    np.testing.assert_array_equal(model.simulate(truth, 200, 5)[130:], model.simulate(truth, 70, 5, start=130))
