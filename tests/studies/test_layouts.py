import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.studies import layouts


def test_crossed_has_every_combination_with_the_stated_types():
    design = layouts.crossed({"item": 11, "dose": [0, 2.5], "arm": ["placebo", "drug"]}, repeats=3)
    assert (design.value_counts() == 3).all() and len(design) == 11 * 2 * 2 * 3
    assert list(design["arm"].cat.categories) == ["placebo", "drug"]
    assert design["dose"].dtype == float


def test_nested_labels_each_inner_level_once():
    design = layouts.nested({"school": 3, "room": 4, "pupil": 5}, repeats=2)
    assert design.nunique().tolist() == [3, 12, 60]
    assert (design.groupby("room")["school"].nunique() == 1).all()
    assert (design["pupil"].value_counts() == 2).all()


def test_split_plot_keeps_a_whole_factor_constant_on_a_plot():
    design = layouts.split_plot(4, {"water": 3}, {"seed": 2})
    assert (design.groupby("plot").nunique() == [1, 1, 2]).all(axis=None)
    assert design["plot"].nunique() == 12


def test_longitudinal_deals_subjects_to_arms():
    design = layouts.longitudinal(7, [0, 1, 6], between={"arm": ["a", "b"]})
    assert design.groupby("arm")["subject"].nunique().tolist() == [4, 3]
    assert design["time"].tolist() == [0, 1, 6] * 7


@pytest.mark.parametrize("arms", ["aaaabbbb", "abababab"])
@pytest.mark.parametrize("size", [2, 4, 8, 12, 22])
def test_extend_keeps_the_arms_even_in_any_order(arms, size):
    pilot = pd.DataFrame({"id": list(range(8)) * 2, "arm": list(arms) * 2, "time": [0] * 8 + [1] * 8})
    grown = layouts.extend(pilot, size, along="id")
    assert grown.groupby("arm")["id"].nunique().tolist() == [size // 2] * 2
    assert grown["time"].tolist() == [0, 1] * size
    assert layouts.extend(pilot[:8], size)["arm"].value_counts().tolist() == [size // 2] * 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: layouts.crossed({"a": 2.5}), "a must be a whole number"),
        (lambda: layouts.crossed({"a": ["x", "x"]}), "each once"),
        (lambda: layouts.crossed({"a": 10_000, "b": 10_000}), "past the limit"),
        (lambda: layouts.longitudinal(5, 3, between={"time": 2}), "two columns named 'time'"),
        (lambda: layouts.extend({"id": [1, 2]}, 4, along="ID"), "Did you mean 'id'"),
    ],
)
def test_bad_layouts_are_named(build, message):
    with pytest.raises(jm.JaxmixError, match=message):
        build()


@pytest.mark.parametrize("groups", [[], ["subject"]])
@pytest.mark.parametrize("times", [[0.0, 0.5, 1.0], [2, 4, 6], pd.date_range("2024-01-01", periods=3, freq="7D")])
def test_extending_along_a_measure_goes_on_in_its_steps(times, groups):
    data = pd.DataFrame({"subject": list("aaabbb"), "time": [*times[::-1], *times]})
    for size in [2, 5]:
        grown = jm.layouts.extend(data, size, "time", groups)
        assert grown["time"].dtype.kind == data["time"].dtype.kind
        wanted = [times[0] + step * (times[1] - times[0]) for step in range(size)]
        assert grown.groupby("subject")["time"].agg(list).tolist() == [wanted, wanted]


def test_a_measure_whose_further_values_are_unknown_is_refused():
    data = jm.layouts.longitudinal(3, [0, 1, 2])
    with pytest.raises(jm.DataError, match=r"along.*no even steps"):
        jm.layouts.extend(data.assign(time=data["time"] ** 2), 5, "time", ["subject"])
    with pytest.raises(jm.DataError, match="'square' is set by along"):
        jm.layouts.extend(data.assign(square=data["time"] ** 2), 5, "time", ["subject"])
