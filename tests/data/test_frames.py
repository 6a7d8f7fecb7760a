import datetime
import decimal
import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from jaxmix.data.columns import combine, factor, group_labels, numeric, positions
from jaxmix.data.frames import as_frame, complete_rows
from jaxmix.errors import DataError
from jaxmix.formula.design import build_design
from jaxmix.formula.parser import parse_formula

LONG = 1234567890123456789
COLUMNS = {
    "x": [0.5, 1.5, None, 3.0, 4.0, 2.5, 1.0, 7.0],
    "n": [1, 2, 3, None, 2, 1, 2, 1],
    "id": [LONG, LONG + 1, LONG, LONG, None, LONG + 2, LONG + 1, LONG],
    "g": ["b", "a", "b", "a", "b", None, "가", "a"],
    "flag": [True, False, None, True, True, True, False, True],
    "day": [datetime.date(1970, 1, day) for day in range(1, 8)] + [None],
}


def from_polars(**casts):
    pl = pytest.importorskip("polars")
    return pl.DataFrame({**COLUMNS, "unused": [[1]] * 8}).cast({name: kind(pl) for name, kind in casts.items()})


def from_arrow():
    return pytest.importorskip("pyarrow").table(COLUMNS)


def from_arrow_dictionary():
    pa = pytest.importorskip("pyarrow")
    coded = pa.DictionaryArray.from_arrays([1, 0, 1, 0, 1, None, 2, 0], ["a", "b", "가", "unused"])
    return pa.table({**COLUMNS, "g": coded})


def nullable():
    types = {"x": "Float32", "n": "UInt8", "id": "Int64", "g": "string[python]", "flag": "boolean"}
    frame = pd.DataFrame({name: pd.array(COLUMNS[name], kind) for name, kind in types.items()})
    return frame.assign(day=pd.to_datetime(COLUMNS["day"]).tz_localize("UTC").tz_convert("Asia/Seoul"))


MAKERS = {
    "dict": lambda: COLUMNS,
    "objects": lambda: pd.DataFrame(COLUMNS, dtype=object),
    "decimals": lambda: COLUMNS | {k: [v and decimal.Decimal(v) for v in COLUMNS[k]] for k in ("x", "id")},
    "nullable": nullable,
    "repeated index": lambda: nullable().set_axis(list("rrssrrss")),
    "multi-index": lambda: nullable().set_index(["n", "g"], drop=False),
    "categorical": lambda: nullable().astype({"g": "category", "id": "category"}),
    "arrow-backed": lambda: from_arrow().to_pandas(types_mapper=pd.ArrowDtype),
    "arrow": from_arrow,
    "arrow dictionary": from_arrow_dictionary,
    "dict of arrow": lambda: {name: from_arrow()[name] for name in COLUMNS},
    "polars": from_polars,
    "polars categorical": lambda: from_polars(g=lambda pl: pl.Categorical, id=lambda pl: pl.Int128),
    "polars enum": lambda: from_polars(g=lambda pl: pl.Enum(["a", "unused", "b", "가"]), id=lambda pl: pl.UInt64),
    "dict of polars": lambda: from_polars().to_dict(),
}


def design_of(right, data):
    expression = parse_formula(f"y ~ {right}").fixed
    return build_design(expression, complete_rows(data, expression.variables).frame)


@pytest.mark.parametrize("kind", MAKERS)
def test_every_kind_of_frame_gives_the_same_design(kind):
    rows = complete_rows(as_frame(MAKERS[kind]()), COLUMNS)
    assert rows.kept.tolist() == [0, 1, 6]
    assert rows.notes == ["5 of 8 rows were dropped for missing values in 'x', 'n', 'id', 'g', 'flag', 'day'."]
    design, matrix = design_of("x + C(n) + C(id) + g + flag + day", MAKERS[kind]())
    assert design.names == ("Intercept", "x", "C(n)[T.2]", f"C(id)[T.{LONG + 1}]", "g[T.b]", "g[T.가]", "flag", "day")
    assert matrix.tolist() == [[1, 0.5, 0, 0, 1, 0, 1, 0], [1, 1.5, 1, 1, 0, 0, 0, 1], [1, 1, 1, 1, 0, 1, 0, 6]]


def test_polars_needs_no_pyarrow():
    pytest.importorskip("polars")
    script = """if True:
        import datetime, sys
        sys.modules["pyarrow"] = None
        import polars as pl
        from jaxmix.data.frames import complete_rows
        data = pl.DataFrame({"s": ["u", "v", None], "n": [2**60, 1, None], "d": [datetime.date(2020, 1, 1)] * 3})
        data = data.with_columns(e=pl.col("s").cast(pl.Enum(["v", "u"])), c=pl.col("s").cast(pl.Categorical))
        frame = complete_rows(data, data.columns).frame
        print([dtype.kind for dtype in frame.dtypes], frame.n[0], list(frame.e.cat.categories))
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == f"['O', 'i', 'M', 'O', 'O'] {2**60} ['v', 'u']\n", result.stderr


def test_only_the_columns_in_use_are_converted():
    assert list(as_frame({"x": [1.0], "matrix": np.ones((2, 2))}, ["x"])) == ["x"]


def test_rows_share_nothing_with_the_callers_data():
    x = np.arange(4.0)
    data = pd.DataFrame({"x": x, "n": pd.array([1, 2, 3, 4]), "g": pd.Categorical(list("abab"))}, copy=False)
    before = data.copy()
    frames = [complete_rows(data, data.columns).frame, complete_rows({"x": x}, ["x"], {"w": x}).frame]
    pd.testing.assert_frame_equal(data, before)
    x[0], data.n.array[0], data.g.array[0] = 9, 9, "b"
    assert [frame.iloc[0].tolist() for frame in frames] == [[0, 1, "a"], [0, 0]]


@pytest.mark.parametrize("cells", [[str(n / 4) for n in range(30)], [n / 4 for n in range(30)], ["0", "1"] * 15])
def test_one_mistyped_cell_is_named_and_makes_no_factor(cells):
    data = pd.DataFrame({"x": [*cells[:7], "1.5o", *cells[8:]]}, index=range(100, 130))
    message = "Column 'x' must hold finite numbers, but row 107 holds '1.5o'"
    with pytest.raises(DataError, match=message):
        design_of("x", data)
    with pytest.raises(DataError, match=message):
        numeric(complete_rows(data, ["x"]).frame.x)
    assert "C(x)[T.1.5o]" in design_of("C(x)", data)[0].names
    assert "x[T.1.5o]" in design_of("x", data.astype(str).astype("category"))[0].names


@pytest.mark.parametrize("form", ["{}.5", "{} kg", "${}", "{}%", "1/2/19{}"])
def test_numbers_held_as_text_make_no_factor(form):
    with pytest.raises(DataError, match=r"Column 'x' holds text .* 80 levels"):
        design_of("x", {"x": [form.format(n) for n in range(10, 90)]})


@pytest.mark.parametrize("levels", [["0", "1", "2", "3+"], ["1", "2", "3"], ["0", "10", "placebo"], ["0.2", "0.4"]])
def test_a_few_number_like_labels_are_a_factor(levels):
    assert list(design_of("x", {"x": levels * 5})[0].levels["x"]) == levels


@pytest.mark.parametrize("other", ["drug a", "Drug A ", "DrugA", "Drug A.", "Drug\u00a0A", "Ｄｒｕｇ Ａ"])
def test_labels_that_look_alike_are_refused_unless_declared(other):
    labels = ["Drug A", "Control", other]
    with pytest.raises(DataError, match=r"Column 'g' has the labels .*'Drug A' \(row 0\)"):
        complete_rows({"g": labels}, ["g"])
    assert len(factor(complete_rows({"g": pd.Categorical(labels)}, ["g"]).frame.g).levels) == 3


def test_an_identifier_with_zero_decimals_is_refused_beside_itself_and_found_in_new_data():
    for labels in (["308", "308.0"], [308, "308.00", "a"]):
        with pytest.raises(DataError, match="decimal zeros"):
            complete_rows({"id": labels}, ["id"])
    for asked, levels in itertools.product(
        [[308], [308.0], ["308"], ["308.0"]], [[9, 308], ["9.0", "308.0"], ["a", "308"]]
    ):
        assert positions(pd.Index(asked), pd.Index(levels)).tolist() == [1]
    assert positions(pd.Index(["7.10", "07"]), pd.Index(["7.1", "7"])).tolist() == [-1, -1]


def test_blank_text_is_missing():
    assert complete_rows({"g": ["a", "", " ", "NA"]}, ["g"]).kept.tolist() == [0, 3]


def test_identifiers_that_floats_have_rounded_are_refused():
    with pytest.raises(DataError, match="too long to be exact"):
        factor(pd.Series([LONG, LONG + 1], dtype=float, name="id"))


def test_groups_are_coded_and_labelled_in_sorted_order():
    frame = complete_rows({"a": [10.0, 2.0, 10.0, np.nan], "b": list("yxxy")}, "ab").frame
    codes = combine([factor(frame[name]).codes for name in "ab"])
    assert codes.tolist() == [2, 0, 1]
    assert list(group_labels(frame, ["a", "b"], codes)) == ["2:x", "10:x", "10:y"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"Dose": [1]}, "no column 'dose'. Did you mean 'Dose'"),
        (pd.DataFrame([[1, 2]], columns=["dose", "dose"]), "several columns named 'dose'"),
        (pd.DataFrame({"dose": [1], "y": [1]}).set_index("dose"), "reset_index"),
        ({"dose": [np.nan]}, "No rows are left .* 'dose' has no value in any row"),
        ({"dose": [[1], [2]]}, "neither numbers nor labels"),
        ({"dose": [1j]}, "complex"),
        ({"dose": np.ones((2, 2))}, "one-dimensional"),
        ({"dose": [1, "1"]}, "differ only"),
        ("data.csv", "read_table"),
    ],
)
def test_unusable_data_are_named(data, message):
    with pytest.raises(DataError, match=message):
        complete_rows(data, ["dose"])


def test_an_infinite_value_is_named():
    with pytest.raises(DataError, match="'x' must hold finite numbers, but row 1 holds 'inf'"):
        design_of("x", {"x": [1, np.inf]})
