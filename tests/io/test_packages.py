"""The files of SPSS, Stata and SAS."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.data.columns import numeric
from jaxmix.data.frames import complete_rows
from jaxmix.formula.design import build_design
from jaxmix.formula.parser import parse_formula

readstat = pytest.importorskip("pyreadstat")

SAMPLES = Path(__file__).with_name("samples")
ARMS = {1: "Placebo", 2: "Low", 3: "High"}
AGREEMENT = dict(enumerate(["Never", "Rarely", "Sometimes", "Often", "Always"], 1))


@pytest.fixture
def saved(tmp_path):
    def saved(columns, writer="sav", **options):
        getattr(readstat, f"write_{writer}")(pd.DataFrame(columns), path := tmp_path / "data", **options)
        return path

    return saved


def names_in(frame, terms):
    formula = parse_formula(f"y ~ {terms}")
    return list(build_design(formula.fixed, complete_rows(frame, ["x"]).frame)[0].names)


@pytest.mark.parametrize(
    ("writer", "options"),
    [
        ("sav", {}),
        ("sav", {"compress": True}),
        ("sav", {"row_compress": True}),
        *(("dta", {"version": version}) for version in (8, 12, 13, 15)),
        *(("xport", {"file_format_version": version}) for version in (5, 8)),
    ],
)
def test_each_format_gives_the_table_of_the_text_file(writer, options, saved, tmp_path):
    (text := tmp_path / "clean.csv").write_text("id,g,day,y\n1,a b,2024-01-15,0.1\n2,,2024-02-29,\n10,c,,-7.25\n")
    clean = jm.read_table(text).reset_index(drop=True)
    frame = jm.read_table(saved(clean.assign(g=["a b ", "", "c"]), writer, **options))
    assert frame.index.tolist() == [1, 2, 3]
    pd.testing.assert_frame_equal(frame.reset_index(drop=True).astype({"day": clean.day.dtype}), clean)


@pytest.mark.parametrize("writer", ["sav", "dta"])
def test_value_labels_are_levels_in_the_order_of_their_codes(writer, saved):
    path = saved({"x": [3, 1, 2, 3]}, writer, variable_value_labels={"x": {**ARMS, 4: "Unused"}})
    assert jm.read_table(path).x.tolist() == ["High", "Placebo", "Low", "High"]
    assert names_in(jm.read_table(path), "x") == ["Intercept", "x[T.Low]", "x[T.High]"]
    assert jm.read_table(path, codes="x").x.tolist() == [3, 1, 2, 3]
    with pytest.raises(jm.DataError, match=r"no column 'X' to take the codes of\. Did you mean 'x'"):
        jm.read_table(path, codes="X")


def test_declared_missing_values_are_gaps_and_no_levels(saved):
    columns = {"x": [1, 2, 9, 3], "age": [30.5, -1, 998, 41], "site": ["a", "ZZ", "b", "b"]}
    ranges = {"x": [9], "age": [{"lo": 990, "hi": 999}, -1], "site": ["ZZ"]}
    labels = {"x": {**ARMS, 9: "Refused"}, "age": {-1: "Not asked"}, "site": {"b": "Bonn", "a": "Seoul"}}
    frame = jm.read_table(saved(columns, missing_ranges=ranges, variable_value_labels=labels))
    assert frame.isna().sum().tolist() == [1, 2, 1] and frame.age.dropna().tolist() == [30.5, 41]
    assert [list(frame[name].cat.categories) for name in ("x", "site")] == [[*ARMS.values()], ["Seoul", "Bonn"]]
    tagged = {"missing_user_values": {"x": ["a"]}, "variable_value_labels": {"x": {"a": "Refused"}}}
    np.testing.assert_array_equal(jm.read_table(saved({"x": [4, "a", 6]}, "dta", **tagged)).x, [4, np.nan, 6])


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (range(11), {0: "None", 10: "Worst"}),
        (range(1, 10), {1: "Least", 9: "Most"}),
        (range(1, 6), {1: "Low", 3: "Middle", 5: "High"}),
        (range(-3, 4), {-3: "Worse", 0: "Same", 3: "Better"}),
        ([0, 12.5, 61, 100], {0: "None", 100: "Worst"}),
        ([18, 40, 85], {85: "85 or older", 999: "Refused"}),
    ],
)
def test_a_scale_with_some_labels_keeps_its_numbers(values, labels, saved):
    assert jm.read_table(saved({"x": values}, variable_value_labels={"x": labels})).x.tolist() == list(values)


@pytest.mark.parametrize(("values", "code"), [([18, 40, 85], 999), ([0, 3, 4], -1), ([1, 2, 5], 9), ([-2, 0, 2], -99)])
def test_an_undeclared_missing_code_is_never_a_number(values, code, saved):
    path = saved({"x": [*values, code]}, "dta", variable_value_labels={"x": {code: "Refused"}})
    frame = jm.read_table(path)
    for use in (lambda: names_in(frame, "x"), lambda: numeric(complete_rows(frame, ["x"]).frame.x)):
        with pytest.raises(jm.DataError, match=f"'{code} = Refused' among its numbers.*--missing"):
            use()
    for spelling in ("Refused", code):
        assert jm.read_table(path, missing=[spelling]).x.dropna().tolist() == values
    with pytest.warns(jm.DataWarning, match="Refused"):
        assert jm.read_table(path, codes=["x"]).x.tolist() == [*values, code]


def test_a_code_just_beyond_the_labelled_end_of_a_scale_is_no_part_of_it(saved):
    path = saved({"x": range(1, 9)}, "dta", variable_value_labels={"x": {1: "Left", 7: "Right", 8: "Unsure"}})
    with pytest.raises(jm.DataError, match="holds '8 = Unsure' among"):
        names_in(jm.read_table(path), "x")


def test_a_labelled_scale_must_be_said_to_be_numbers_or_a_factor(saved):
    def read(measure):
        columns = {"x": [5, 4, 3, 2, 1]}
        return jm.read_table(saved(columns, variable_value_labels={"x": AGREEMENT}, variable_measure={"x": measure}))

    with pytest.raises(jm.DataError, match=r"marked as a scale.*--codes.*write C\(x\)\.$"):
        names_in(read("scale"), "x")
    assert names_in(read("scale"), "C(x)")[1] == "C(x)[T.Rarely]"
    assert read("ordinal").x.cat.ordered and not read("nominal").x.cat.ordered
    with pytest.raises(jm.DataError, match=r"file row 1 holds 'Always'.*--codes"):
        numeric(read("ordinal").x)


def test_a_code_without_a_label_makes_no_slope_of_a_factor(saved):
    frame = jm.read_table(saved({"x": [1, 2, 3, 33]}, variable_value_labels={"x": ARMS}))
    with pytest.raises(jm.DataError, match="labels for all its values but '33'"):
        names_in(frame, "x")


def test_codes_that_share_a_label_are_not_merged(saved):
    frame = jm.read_table(saved({"x": [1, 2, 3]}, variable_value_labels={"x": {1: "Kim", 2: "Lee", 3: "Kim "}}))
    assert frame.x.tolist() == ["Kim (1)", "Lee", "Kim (3)"]


def test_single_precision_gives_the_typed_numbers_and_no_merged_identifiers(tmp_path):
    columns = {"dose": [0.1, 2.7], "id": [2**24, 2**24 + 1]}
    pd.DataFrame(columns, dtype=np.float32).to_stata(path := tmp_path / "data.dta", write_index=False)
    frame = jm.read_table(path).rename(columns={"id": "x"})
    assert frame.dose.tolist() == [0.1, 2.7]
    with pytest.raises(jm.DataError, match="may have merged"):
        names_in(frame, "C(x)")


def test_a_duration_may_pass_a_day(saved):
    frame = jm.read_table(saved({"t": [36 * 3600.0, np.nan, 90]}, variable_format={"t": "TIME8"}))
    assert frame.t.dropna().tolist() == [pd.Timedelta(hours=36), pd.Timedelta(seconds=90)]


@pytest.mark.parametrize("catalog", ["formats.sas7bcat", "TRIAL.sas7bcat", None])
def test_a_sas_file_takes_its_labels_from_the_catalog_beside_it(catalog, tmp_path):
    (path := tmp_path / "trial.sas7bdat.gz").write_bytes((SAMPLES / path.name).read_bytes())
    if catalog:
        (tmp_path / catalog).write_bytes(gzip.decompress((SAMPLES / "formats.sas7bcat.gz").read_bytes()))
    frame = jm.read_table(path)
    assert frame.arm.tolist() == [ARMS[code] if catalog else code for code in (3, 1, 2, 3)]
    assert frame.id.dropna().tolist() == ["007", "007", "7"] and frame.y.dropna().tolist() == [1.5, 2.25, 4]
    assert frame.day.tolist() == list(pd.date_range("2024-01-01", periods=4))


def test_text_in_another_encoding_is_refused_until_it_is_named(saved):
    path = saved({"g": ["Koln"], "y": [1.0]}, "xport")
    path.write_bytes(path.read_bytes().replace(b"Koln", "Köln".encode("cp1252")))
    with pytest.raises(jm.DataError, match="--encoding"):
        jm.read_table(path)
    assert jm.read_table(path, encoding="windows-1252").g.tolist() == ["Köln"]


@pytest.mark.parametrize("writer", ["sav", "dta", "xport"])
def test_a_file_that_was_cut_short_is_refused(writer, saved):
    path = saved({"y": np.arange(500.0)}, writer)
    path.write_bytes(path.read_bytes()[:-1001])
    with pytest.raises(jm.DataError, match=r"damaged|cut short"):
        jm.read_table(path)


def test_a_transport_file_that_ends_within_a_row_is_refused(saved):
    path = saved({"x": np.arange(50.0), "y": np.arange(50.0), "g": "abc"}, "xport")
    assert len(jm.read_table(path)) == 50
    path.write_bytes(path.read_bytes()[:-160])
    with pytest.raises(jm.DataError, match="cut short"):
        jm.read_table(path)


def test_a_zipped_download_is_named(saved):
    path = saved({"y": [1.0]})
    with zipfile.ZipFile(archive := path.with_suffix(".zip"), "w") as target:
        target.write(path, "survey.sav")
    with pytest.raises(jm.DataError, match=r"zip archive of 'survey\.sav'"):
        jm.read_table(archive)


def test_what_cannot_be_read_is_named(saved):
    path = saved({"y": [1.0]}, "xport")
    one = path.read_bytes()
    catalog = (SAMPLES / "formats.sas7bcat.gz").read_bytes()
    for content, cause in [(one + one[240:], "2 datasets"), (b"**COMPRESSED** ", "CPORT"), (catalog, "catalog")]:
        path.write_bytes(content)
        with pytest.raises(jm.DataError, match=cause):
            jm.read_table(path)


def test_the_command_line_fits_the_codes_of_a_labelled_response(saved, run_cli):
    data = jm.dataset("dyestuff")
    data = data.assign(Batch=pd.factorize(data.Batch)[0], Yield=pd.qcut(data.Yield, 5, labels=False) + 1)
    path = saved(data, variable_value_labels={"Yield": AGREEMENT, "Batch": dict(enumerate("ABCDEF"))})
    formula = "Yield ~ 1 + (1 | Batch)"
    assert run_cli("fit", path, formula, "--codes", "Yield").stdout.strip() == jm.lmer(formula, data).summary()
