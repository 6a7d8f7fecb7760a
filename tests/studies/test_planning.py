"""Dropout by arm and visit, the layouts of crossed and stepped trials, and the search for a sample size."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmix as jm
from jaxmix.numerics.streams import stream_key
from jaxmix.studies.loss import read_loss
from jaxmix.studies.sample_size import smallest_sizes

TRIAL = jm.layouts.longitudinal(8, 4, {"arm": ["placebo", "drug"]})


@pytest.mark.parametrize("slope", [0.0, 1.0])
@pytest.mark.parametrize(
    ("dropout", "placebo", "drug"),
    [
        ({"placebo": 0.1, "drug": [0.0, 0.5, 0.2]}, [1, 0.9, 0.81, 0.729], [1, 1, 0.5, 0.4]),
        ([0.2, 0.0, 0.5], *[[1, 0.8, 0.8, 0.4]] * 2),
        ({"1": 0.2, "2": 0.0, "3": 0.5}, *[[1, 0.8, 0.8, 0.4]] * 2),
    ],
)
def test_dropout_can_differ_by_arm_and_visit(dropout, placebo, drug, slope):
    loss = read_loss(TRIAL, dropout=dropout, slope=slope, centre=2.0)
    kept = loss.observed(np.full((32, 4000), 2.0), stream_key(1), 0).mean(axis=1)
    np.testing.assert_allclose(pd.Series(kept).groupby([TRIAL.arm, TRIAL.time]).mean(), [*placebo, *drug], atol=0.015)


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ({"dropout": [0.1, 0.1]}, "the 3 visits after the first"),
        ({"dropout": {"drug": 0.1}}, "missing.dropout.placebo' is missing"),
        ({"dropout": {"drugs": 0.1, "placebo": 0.1}, "by": "arm"}, "Did you mean 'drug'"),
        ({"dropout": {"drug": 0.1, "placebo": 0.1}, "drawn": ["arm"]}, "drawn afresh"),
    ],
)
def test_a_mistake_in_dropout_is_named(missing, message):
    with pytest.raises(jm.ModelError, match=message):
        read_loss(TRIAL, **missing)


def test_a_latin_square_stays_balanced_as_subjects_and_items_are_added():
    design = jm.layouts.counterbalanced(4, 8, {"prime": ["related", "neutral"], "delay": [0, 1]})
    grown = jm.layouts.extend(design, {"subject": 12, "item": 20}, groups=["subject", "item"])
    for frame, subjects, items in [(design, 4, 8), (grown, 12, 20)]:
        assert pd.crosstab(frame.subject, frame.item).to_numpy().tolist() == [[1] * items] * subjects
        for unit, each in [("subject", items // 4), ("item", subjects // 4)]:
            assert (pd.crosstab(frame[unit], [frame.prime, frame.delay]) == each).all(axis=None)
    assert grown.equals(jm.layouts.extend(design, [12, 20], ["subject", "item"], ["subject", "item"]))
    with pytest.raises(jm.ModelError, match="not crossed"):
        jm.layouts.extend(jm.layouts.nested({"school": 2, "room": 2}), {"room": 8, "school": 4}, groups=["room"])


def test_a_stepped_wedge_has_the_variance_of_hussey_and_hughes():
    design = jm.layouts.stepped_wedge(clusters=6, steps=3, size=5, cohort=True)
    treated = design.pivot_table("treated", "cluster", "period").to_numpy()
    assert treated[:3].tolist() == [[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 1]] and design["subject"].nunique() == 30
    model = jm.LMM("y ~ treated + period + (1 | cluster)", design)
    fit = model.fit(model.simulate({"coef": {"treated": 1}, "sd": {"cluster": 1}, "sigma": 1})[0])
    s, tau, u, w, v = (
        fit.sigma**2 / 5,
        fit.params["sd"]["cluster"] ** 2,
        treated.sum(),
        *((treated.sum(k) ** 2).sum() for k in (0, 1)),
    )
    expected = 6 * s * (s + 4 * tau) / ((6 * u - w) * s + (u * u + 24 * u - 4 * w - 6 * v) * tau)
    assert fit.se["treated"] ** 2 == pytest.approx(expected)


def test_a_coefficient_that_is_not_named_is_zero():
    model, others = jm.LMM("y ~ time * arm + (1 | subject)", TRIAL), {"sd": {"subject": 1}, "sigma": 1}
    assert list(model.true_values({"coef": {"time": 2}, **others}).values())[:4] == [0, 2, 0, 0]
    with pytest.raises(jm.ModelError, match="Did you mean 'time'"):
        model.simulate({"coef": {"tme": 2}, **others})


@pytest.mark.parametrize(
    ("power", "reason"),
    [
        ([0.3, 0.5, 0.9], ""),
        ([0.17, 0.29, 0.52], "too small: try about 160"),
        ([0.85, 0.9, 0.99], "already has the power"),
        ([0.05, 0.04, 0.05], "no more than alpha"),
        ([0.4, 0.44, 0.46], "levels off"),
        ([0.5, 0.9, 0.6], "falls again"),
        ([0.3, 0.5, np.nan], "every fit failed at n = 80"),
    ],
)
def test_a_blank_sample_size_has_its_reason(power, reason):
    curve = pd.DataFrame({"n": [20, 40, 80], "power": power, "model": "m", "term": "x", "kind": "power", "mcse": 0.01})
    curve = curve.assign(
        power_lower=curve.power - 0.02, power_upper=curve.power + 0.02, fits=2000 * curve.power.notna(), failed=0
    )
    found = smallest_sizes(curve, 0.8, "n", [], 0.05)["reason"].item()
    assert reason in found and bool(reason) == bool(found)
    assert "true null" in repr(smallest_sizes(curve.assign(kind="type I error"), 0.8, "n", [], 0.05))


def test_the_search_finds_the_size_of_the_noncentral_t():
    found = jm.sample_size(
        along="subjects",
        step=2,
        most=200,
        design={"layout": "longitudinal", "subjects": "$subjects", "times": 4, "between": {"arm": [0, 1]}},
        model="y ~ arm + (1 | subject)",
        params={"coef": {"arm": "$effect"}, "sd": {"subject": 1.0}, "sigma": 1.0},
        grid={"effect": [0.0, 0.1, 0.8, 2.0]},
        replicates=2000,
    ).set_index("effect")
    n = np.arange(4, 200, 2)
    for effect in (0.8, 2.0):
        power = stats.nct.sf(stats.t.isf(0.025, n - 2), n - 2, effect / np.sqrt(1.25 * 4 / n))
        assert found.loc[effect, "subjects"] == pytest.approx(n[np.argmax(power >= 0.8)], rel=0.07, abs=2)
    assert found.loc[0.8, "lower"] < found.loc[0.8, "interpolated"] < found.loc[0.8, "upper"]
    assert found.index.tolist() == [0.1, 0.8, 2.0] and "subjects = 200, is too small" in found.loc[0.1, "reason"]
