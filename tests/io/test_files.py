import csv
import gzip
import io
import random
import re
import sys
import unicodedata
import zipfile
from datetime import date, time, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxmix.data.columns import numeric
from jaxmix.data.frames import complete_rows
from jaxmix.errors import DataError, JaxmixError, SizeLimitError
from jaxmix.formula.design import build_design
from jaxmix.formula.parser import parse_formula
from jaxmix.io import files
from jaxmix.io.files import read_table, write_table

CLEAN = "id,집단,dose,y\n1,대조군,0.5,1249.56\n2,薬 A,1.5,-3.25\n10,대조군,2,\n10,薬 A,0.5,7\n"
EXPECTED = {
    "id": [1, 2, 10, 10],
    "집단": ["대조군", "薬 A"] * 2,
    "dose": [0.5, 1.5, 2, 0.5],
    "y": [1249.56, -3.25, None, 7],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


def check_clean(frame):
    pd.testing.assert_frame_equal(frame.reset_index(drop=True), pd.DataFrame(EXPECTED), check_exact=True)


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1249", "1.249"),
    "thousands spaces": EUROPEAN.replace("1249", "1\u202f249"),
    "thousands commas": CLEAN.replace("1249.56", '"1,249.56"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Trial 7, spring\n\n" + CLEAN,
    "padded title": "Trial 7,,,\nExported:,2024,,\n,,,\n" + CLEAN,
    "title with commas": "Trial 7, spring, Seoul\n" + EUROPEAN + "Source: ours, 2024, raw\n",
    "comments": "# a, b, c, d\n" + CLEAN.replace("\n2,", "\n# rested\n2,"),
    "separator line": "sep=;\n" + EUROPEAN,
    "footer": CLEAN + "\nSource: our lab,,,\n* estimated\n",
    "header again": CLEAN.replace("\n2,", "\nid,집단,dose,y\n2,"),
    "padding": CLEAN.replace(",", " ,\u00a0").replace("\n", "\u3000\n"),
    "quotes": "\n".join(", ".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace("y,", "y"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "decomposed letters": unicodedata.normalize("NFD", CLEAN),
    "wide digits and minus": CLEAN.replace("1.5", "１．５").replace("-", "−"),
    "gzip": gzip.compress(CLEAN.encode()),
    **{f"missing as {word}": CLEAN.replace(",\n", f",{word}\n") for word in ["NA", "n/a", ".", "-", "None", "#N/A"]},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_gives_the_clean_table(name, read):
    check_clean(read(VARIANTS[name], labels=["id", "집단", "absent"]))


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(EUROPEAN.encode())))
    check_clean(read_table("-"))


@pytest.mark.parametrize("encoding", ["cp949", "utf-16"])
def test_another_encoding_is_refused_until_it_is_named(encoding, read):
    content = CLEAN.replace("薬", "약").encode(encoding)
    with pytest.raises(DataError, match="--encoding"):
        read(content)
    check_clean(read(content, encoding=encoding).replace("약 A", "薬 A"))


@pytest.mark.parametrize("text", ["g;n\na;1.234\nb;2.500\n", "g\tn\na\t1.234\nb\t950\n", 'g,n\na,"1,234"\nb,950\n'])
def test_an_ambiguous_mark_is_refused_with_the_option_that_settles_it(text, read):
    with pytest.raises(DataError, match=r"Column 'n' holds '1.234' in file line 2.*--decimal"):
        read(text)
    assert {read(text, decimal=mark).n.iloc[0] for mark in ".,"} == {1.234, 1234}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("x;n\n0,5;1.234\n1;950\n", 1234),
        ('x,n\n0.5,"1,234"\n1,950\n', 1234),
        ("x,n\n1,1.234\n1,950\n", 1.234),
        ("x\tn\n1\t1.234\n1\t2.500\n", 1.234),
        ("x;n\n1;1,234\n1;2,500\n", 1.234),
    ],
)
def test_the_rest_of_the_file_settles_a_mark(text, value, read):
    assert read(text).n.iloc[0] == value


def test_numbers_are_read_exactly(read):
    values = np.random.default_rng(0).normal(size=200) * 10.0 ** np.arange(-100, 100)
    assert read("x\n" + "\n".join(map(repr, values.tolist()))).x.tolist() == values.tolist()


@pytest.mark.parametrize("labels", [["id"], None])
@pytest.mark.parametrize(
    "ids",
    [["007", "7"], ["7.1", "7.10"], ["1e3", "1000"], [str(10**18), str(10**18 + 1)], [str(10**30), str(10**30 + 1)]],
)
def test_identifiers_stay_distinct(ids, labels, read):
    frame = read("id,y\n" + "".join(f"{name},1\n" for name in [*ids, *ids, *ids, ""]), labels=labels)
    assert [str(name) for name in frame.id.iloc[:2]] == ids
    assert frame.id.isna().tolist() == [False] * 6 + [True]


@pytest.mark.parametrize("text", ["g,y\n0.5,1\n10.0,1\n2,1\n", "g;y\n0,5;1\n10;1\n2;1\n"])
def test_labels_that_are_plain_numbers_sort_as_numbers(text, read):
    assert read(text, labels=["g"]).g.tolist() == [0.5, 10, 2]


@pytest.mark.parametrize(("usual", "odd"), [("{}.5", "3,5"), ("{},5", "3.5")])
def test_the_one_cell_with_another_decimal_mark_is_named(usual, odd, read):
    frame = read("x;y\n" + "".join(f"{odd if n == 3 else usual.format(n)};1\n" for n in range(8)))
    for use in (lambda: design_of(frame, "x"), lambda: numeric(frame.x)):
        with pytest.raises(DataError, match=f"file line 5 holds '{odd}'"):
            use()


@pytest.mark.parametrize("labels", [["id"], None])
@pytest.mark.parametrize("other", ["308.0", "308,00"])
def test_an_identifier_with_zero_decimals_is_the_same_one(other, labels, read):
    text = "id;y\n" + f"308;1\n{other};2\n9;4\n" * 3
    assert read(text, labels=labels).id.tolist() == [308, 308, 9] * 3
    assert read(text, distinct=["id"]).id.nunique() == 3
    with pytest.raises(DataError, match=f"'308' .* '{other}'"):
        complete_rows(read(text + "control;1\n", labels=labels), ["id"])


def test_cells_are_those_that_the_csv_module_wrote(read):
    rng, limit = random.Random(0), csv.field_size_limit()
    words = ["w" + "".join(rng.choices('ab ,"\n가', k=rng.choice([0, 3, 7, 15, 300]))) + "z" for _ in range(40)]
    rows = [[rng.choice(words), rng.random(), rng.choice(words)] for _ in range(3000)] + [["a, b" * 50_000, 0.5, "c"]]
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        csv.writer(text := io.StringIO(), quoting=quoting).writerows([["a", "x", "b"], *rows])
        frame = read(text.getvalue())
        assert frame.to_numpy().tolist() == rows
        assert np.diff(frame.index).tolist() == [1 + (a + b).count("\n") for a, _, b in rows[:-1]]
    assert csv.field_size_limit() == limit


def test_times_in_text_are_durations_and_ratios_are_not(read):
    frame = read("t,ratio,y\n0:00,1:10,1\n8:30,1:20,2\n36:00:00,1:40,4\n")
    assert (24 * numeric(frame.t)).tolist() == [0, 8.5, 36]
    assert frame.ratio.tolist() == ["1:10", "1:20", "1:40"]


def test_measurements_with_a_minus_are_never_taken_for_identifiers(read):
    assert read("x\n" + "-0.0\n0.0\n-1.5\n" * 4).x.tolist() == [0, 0, -1.5] * 4


def test_a_rounded_identifier_is_refused(read):
    cut = "id,y\n" + "".join(f"{123456789012345 + n}0000,1\n" for n in range(4))
    with pytest.raises(DataError, match="file line 2 holds '1234567890123450000'"):
        read(cut, labels=["id"])
    with pytest.raises(DataError, match=r"file line 2 holds '1\.23457E\+18'"):
        read("id,y\n1.23457E+18,1\n1.23457E+18,2\n", labels=["id"])


@pytest.mark.parametrize(
    ("cells", "options", "absent"),
    [
        (["Mild", "None", "NA", "-", "NaN"], {}, ["NA", "NaN"]),
        (["EU", "NA", "APAC", ""], {}, [""]),
        (["1", "2", "NA"], {"labels": ["g"]}, ["NA"]),
        (["Asia", "NA", "?"], {"missing": ["?"]}, ["?"]),
        (["1", "-999"], {"missing": ["-999"]}, ["-999"]),
        (["1.25", "-999.00", "-999.5"], {"missing": ["-999"]}, ["-999.00"]),
    ],
)
def test_what_is_missing_depends_on_the_column(cells, options, absent, read):
    column = read("g,y\n" + "".join(f"{cell},1\n" for cell in cells), **options).g
    assert column.isna().tolist() == [cell in absent for cell in cells]


def test_na_among_codes_is_missing_where_numbers_use_it(read):
    assert read("g,y\nEU,NA\nNA,1\n").g.isna().tolist() == [False, True]


@pytest.mark.parametrize(
    "written", ["2024-01-15", "2024/1/15", "15.01.2024", "1/15/2024", "15 Jan 2024", "2024年1月15日"]
)
def test_dates(written, read):
    assert read(f"day,y\n{written},1\n").day.tolist() == [pd.Timestamp(2024, 1, 15)]


def design_of(frame, right):
    expression = parse_formula(f"y ~ {right}").fixed
    return build_design(expression, complete_rows(frame, expression.variables).frame)


def test_dates_that_could_be_either_way_round_are_no_factor(read):
    with pytest.raises(DataError, match="2024-12-31"):
        design_of(read("day,y\n01/02/2024,1\n03/04/2024,2\n"), "day")


def test_a_mistyped_date_is_named_and_makes_no_factor(read):
    frame = read("day,y\n" + "2024-01-15,1\n2024-02-15,2\n" * 3 + "2024-13-15,3\n")
    with pytest.raises(DataError, match="'day' holds dates, but file line 8 holds '2024-13-15'"):
        design_of(frame, "day")


def test_cells_separated_by_spaces_are_named_as_the_cause(read):
    with pytest.raises(DataError, match="one column, 'x y'"):
        design_of(read("x y\n1 2\n3 4\n"), "x")


def test_a_mistyped_cell_is_refused_by_its_line_once_it_is_used(read):
    frame = read('Title\n\nnote;x;y\n"two\nlines";0,5;1\n\na;1,5;2\nb;2,5x;3\nc;3,5;4\n')
    assert numeric(frame.y).tolist() == [1, 2, 3, 4]
    for use in (lambda: design_of(frame, "x"), lambda: numeric(frame.x)):
        with pytest.raises(DataError, match=r"Column 'x' .* file line 8 holds '2,5x'"):
            use()


def test_labels_that_differ_by_case_must_be_declared(read):
    text = "gene,y\nAA,1\nAa,2\naa ,3\naa,4\n"
    with pytest.raises(DataError, match=r"'AA' \(file line 2\) and 'Aa' \(file line 3\)"):
        design_of(read(text), "gene")
    assert list(design_of(read(text, distinct=["gene"]), "gene")[0].levels["gene"]) == ["AA", "Aa", "aa"]


def test_a_repeated_name_is_refused_once_it_is_used(read):
    frame = read("x,y,x\n1,2,3\n")
    assert len(complete_rows(frame, ["y"])) == 1
    with pytest.raises(DataError, match="several columns named 'x'"):
        complete_rows(frame, ["x"])


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        (",x,y\n0,1,2\n1,3,4\n", ["Unnamed: 0", "x", "y"], 2),
        ("a,,c,d\n0,1,2,3\n4,5,6,7\n", ["a", "Unnamed: 1", "c", "d"], 2),
        ("Scores\nid,2023,2024\n1,5,6\n", ["id", "2023", "2024"], 1),
        ("id,2023,2024\na,NA,NA\nb,5,6\n", ["id", "2023", "2024"], 2),
        ("a,b\nu,v\nw,x\n", ["a", "b"], 2),
        ("g,y\nu,NA\nv,1\n", ["g", "y"], 2),
        ("g,y\n\nu,NA\nv,1\n", ["g", "y"], 2),
        ("g,y\nu,1\nv,2\nu,\n", ["g", "y"], 3),
        ("Exported,today\n\ng,y\nu,1\n", ["g", "y"], 1),
        ("y\n1\n2\n", ["y"], 2),
        ("g,y\na;b,1\nc;d,2\n", ["g", "y"], 2),
        ("a,b,c,d,e,f\n1,,,,,2\n3,,,,,4\n5,,,,,6\n", list("abcdef"), 3),
    ],
)
def test_the_header_is_found(text, names, rows, read):
    frame = read(text)
    assert (list(frame), len(frame)) == (names, rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (",,\n", "empty"),
        ("x,g\n1,a\0\n", "line 2 holds a zero byte"),
        ("x,y\n", "no rows below its header"),
        ("1,2\n3,4\n", "row of column names"),
        ("x,y,z\n1,2,3\n4,5\n7,8,9\n", "2 cells in file line 3, but 3 names"),
        ("x,y,z\n1,2,3\n4,5,6,5\n7,8,9\n", "4 cells in file line 3, but 3 names"),
        ("x,y\n1,2,5\n2,3,5\n3,4,5\n", "3 cells in file line 2, but 2 names"),
        ("x,y,z\n1,2,3\n4,5", "2 cells in file line 3"),
        ('x,g\n1,a\n2,"b\n3,c\n', "quotation mark in line 3"),
        ('x,g\n1,"a\n2,b\n3,c"\n4,d\n', "quotation mark in line 2"),
        ("id,y\n1,5\n# 1,99\n2,6\n", "file line 3 starts with '# 1'"),
        ("id,y\n1,5\n#3,99\n2,6\n", "file line 3 starts with '#3'"),
        ("y\tg\n" + "".join(f"24{i}.56\ta\n" for i in range(10)) + "414,690\tb\n", "'414,690' in file line 12"),
        ("y;g\n" + "".join(f"24{i},56;a\n" for i in range(10)) + "414 690;b\n", "'414 690' in file line 12"),
        ('"x"\t"y"\n"1"\t5\t6\n"2"\t7\t8\n', "row.names = FALSE"),
        (b"\xd0\xcf\x11\xe0old", "not a workbook that can be opened"),
        (gzip.compress(b"X\n\0\0\0\3\0\4\2\1"), "data file of R"),
        (gzip.compress(b"RDX3\nX\n\0\0\0\3\0\4"), "data file of R"),
        (b"\xfd7zXZ\0\0\4", "compressed"),
        ("<html>\n<table><tr><td>x,y", "web page"),
        (gzip.compress(CLEAN.encode())[:30], "ended before"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(content, message, read):
    with pytest.raises(DataError, match=f"Cannot read '.*data.csv'.*{message}"):
        read(content)


def test_what_only_resembles_a_slip_is_read(read):
    assert len(read("skill,y\n" + "Low,1\nHigh,3\nAverage,2\nLow,2\nHigh,9\nAverage,4\n")) == 6
    assert read("vial,y\n#1,5\n#2,6\nblank,0\n")["vial"].tolist() == ["#1", "#2", "blank"]
    assert read("y\tg\n" + "".join(f"98{i}.5\ta\n" for i in range(10)) + "1,024\tb\n")["y"].iloc[-1] == 1024


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["(mg),", "1,5", "2,6", "4,7"], r"finite numbers, but file line 2 holds '\(mg\)'"),
        (["a,1", "〃,2", "b,3"], "'〃' in file line 3"),
        (["a,1", "#REF!,2", "b,3"], "'#REF!' in file line 3"),
        (["2024-01-01,1", "45293,2", "2024-01-01,3"] * 3, "holds dates, but file line 3 holds '45293'"),
        (["2024-01-11,1", "2024-01-12,2", "11.01.2024,3"] * 3, "holds dates, but file line 4 holds '11.01.2024'"),
        (["11.01.2024,1", "12.01.2024,2", "tbd,3"], "holds dates, but file line 4 holds 'tbd'"),
        (["1-Jan-24,1", "2-Jan-24,2"], "dates written as"),
    ],
)
def test_a_slip_never_becomes_a_level(cells, message, read):
    with pytest.raises(DataError, match=message):
        build_design(parse_formula("y ~ x").fixed, complete_rows(read("\n".join(["x,y", *cells])), ["x", "y"]).frame)


@pytest.mark.parametrize("written", ["15.01.2024 0:00", "1/15/2024 00:00", "Jan 15, 2024"])
def test_dates_as_spreadsheets_export_them(written, read):
    assert read(f"day;y\n{written};1\n")["day"].tolist() == [pd.Timestamp("2024-01-15")]


def test_an_absent_file_and_a_huge_one(read, tmp_path, monkeypatch):
    with pytest.raises(DataError, match="No such file"):
        read_table(tmp_path / "absent.csv")
    monkeypatch.setattr(files, "MOST_BYTES", 1000)
    with pytest.raises(SizeLimitError):
        read(gzip.compress(b"x\n" + b"1\n" * 1000))


def test_any_damage_gives_a_table_or_our_own_error(read):
    rng, accepted = random.Random(0), 0
    for _ in range(600):
        text = rng.choice([CLEAN, EUROPEAN, "x,y\n1,2\n"])
        for _ in range(rng.randint(1, 5)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", "NA", *",;\t\"'\n\r .-#e\u200b"]) + text[at + rng.randrange(4) :]
        try:
            accepted += read(text, labels=rng.choice([None, ["id"]])).index.is_unique
        except JaxmixError:
            continue
    assert accepted > 100


def workbook(sheets, merged=None):
    book = pytest.importorskip("openpyxl").Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if merged:
        sheet.merge_cells(merged)
    book.save(content := io.BytesIO())
    return content.getvalue()


ROWS = [list(EXPECTED), *map(list, zip(*EXPECTED.values(), strict=True))]


def test_a_workbook_with_notes_a_title_and_merged_cells(read):
    rows = [["Trial 7"], [], *ROWS[:3], [10, " 대조군", "2", "NA"], [None, *ROWS[4][1:]], [], ["Source: ours"]]
    frame = read(workbook({"notes": [["Read me"]], "data": rows}, merged="A6:A7"), labels=["id"])
    check_clean(frame)
    assert list(frame.index) == [4, 5, 6, 7]


@pytest.mark.parametrize("stored", ["", "0", "7"])
def test_formulas_are_read_only_if_they_were_computed(stored, read):
    source, content = zipfile.ZipFile(io.BytesIO(workbook({"data": [["x", "y"], [1, 5], [2, "=3+4"]]}))), io.BytesIO()
    with zipfile.ZipFile(content, "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb"</f><v ?/?>(</v>)?", f"</f><v>{stored}</v>".encode(), source.read(name)))
    frame = read(content.getvalue())
    if stored == "7":
        assert frame["y"].tolist() == [5, 7]
    else:
        with pytest.raises(DataError, match=r"sheet row 3\. Open the workbook"):
            complete_rows(frame, ["y"])


def test_durations_and_a_format_far_from_the_table(read):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["wait", "y"], [timedelta(hours=36), 1], [timedelta(0), 2]]:
        book.active.append(row)
    book.active.cell(1_000_000, 16_000).number_format = "0.0"
    book.save(content := io.BytesIO())
    assert numeric(read(content.getvalue())["wait"]).tolist() == [1.5, 0]


def test_times_of_day_are_durations(read):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["t", "y"], [time(0), 1], [time(8, 30), 2], ["n/a", 4], [timedelta(hours=30), 8], [1.5, 3]]:
        book.active.append(row)
    book.active["A6"].number_format = "h:mm"
    book.save(content := io.BytesIO())
    assert (24 * numeric(read(content.getvalue()).t.dropna())).tolist() == [0, 8.5, 30, 36]
    with pytest.raises(DataError, match="holds times, but sheet row 8 holds 'late'"):
        design_of(read(workbook({"data": [["t", "y"], *[[time(1), 1], [time(2), 5]] * 3, ["late", 2]]})), "t")


def test_a_workbook_in_the_strict_format(read):
    book = pytest.importorskip("openpyxl").Workbook(iso_dates=True)
    for index, row in enumerate(ROWS):
        book.active.append([*row, *([date(2024, 1, index), time(index)] if index else ["day", "t"])])
    book.save(usual := io.BytesIO())
    with zipfile.ZipFile(usual) as source, zipfile.ZipFile(content := io.BytesIO(), "w") as target:
        for name in source.namelist():
            xml = source.read(name).replace(b"<workbook ", b'<workbook conformance="strict" ')
            for part in (b"spreadsheetml", b"officeDocument", b"drawingml"):
                xml = xml.replace(b"schemas.openxmlformats.org/%b/2006" % part, b"purl.oclc.org/ooxml/" + part)
            target.writestr(name, xml)
    frame = read(content.getvalue())
    check_clean(frame[list(EXPECTED)])
    assert (frame.day + frame.t).tolist() == [pd.Timestamp(2024, 1, index, index) for index in range(1, 5)]


@pytest.mark.parametrize("name", ["trial.xls.gz", "trial.ods.gz"])
def test_old_excel_and_opendocument_files(name):
    pytest.importorskip("python_calamine")
    frame = read_table(Path(__file__).with_name("samples") / name, labels=["id"])
    check_clean(frame[list(EXPECTED)])
    assert list(frame.index) == [4, 5, 6, 7]
    assert frame.day.tolist() == list(pd.date_range("2024-01-01", periods=4))
    assert (24 * numeric(frame.wait)).tolist() == [36, 1, 0, 1.5]
    with pytest.raises(DataError, match="'#DIV/0!' in sheet row 4"):
        complete_rows(frame, ["ratio"])


def test_several_sheets_need_a_choice(read):
    content = workbook({"spring": ROWS, "autumn": ROWS[:3]})
    with pytest.raises(DataError, match=r"'spring', 'autumn'.*--sheet"):
        read(content)
    with pytest.raises(DataError, match="Did you mean 'spring'"):
        read(content, sheet="Spring")
    check_clean(read(content, sheet="spring"))


def test_parquet_keeps_long_identifiers_and_a_stored_index(read):
    pytest.importorskip("pyarrow")
    content = pd.DataFrame({"g": list("abc"), "id": pd.array([10**18, 10**18 + 1, None])}).set_index("g").to_parquet()
    frame = complete_rows(read(content), ["g", "id"]).frame
    assert frame.to_dict("list") == {"g": ["a", "b"], "id": [10**18, 10**18 + 1]}


def test_parquet_keeps_categoricals(read):
    pytest.importorskip("pyarrow")
    levels = {"arm": ["low", "high", "control"], "dose": [1, 2, 10], "share": [0.5, 1.5, 2.5]}
    saved = pd.DataFrame({name: pd.Categorical([*own[::-1], None], own) for name, own in levels.items()})
    frame = read(saved.assign(dose=saved.dose.cat.as_ordered()).to_parquet())
    assert {name: list(column.cat.categories) for name, column in frame.items()} == levels
    assert frame.dose.cat.ordered and design_of(frame, "dose")[0].names == design_of(saved, "dose")[0].names
    pl, words = pytest.importorskip("polars"), ["b", "c", "a"]
    types = {"sorted": pl.Categorical, "declared": pl.Enum(["c", "b", "a"])}
    pl.DataFrame(dict.fromkeys(types, words), types).write_parquet(content := io.BytesIO())
    assert [list(column.cat.categories) for _, column in read(content.getvalue()).items()] == [[*"abc"], [*"cba"]]


def test_parquet_takes_the_named_missing_values(read):
    pytest.importorskip("pyarrow")
    columns = {"x": [0.5, -999], "id": [10**18 + 1, -999], "g": ["a", "?"], "c": pd.Categorical(["a", "?"])}
    frame = read(pd.DataFrame({**columns, "nested": [[1], [2]]}).to_parquet(), missing=["-999", "?"])[list(columns)]
    assert frame.iloc[0].tolist() == [0.5, 10**18 + 1, "a", "a"] and frame.iloc[1].isna().all()


RISKY = ["=1+1", "+cmd", "-2", "@SUM(A1)", "'=kept", "'tis", "한글", 'a,"b"\nc']


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.xlsx"])
def test_written_text_comes_back_unchanged(name, tmp_path):
    if name.endswith("xlsx"):
        pytest.importorskip("openpyxl")
    frame = pd.DataFrame({"=text": RISKY, "sign": ["+", "-"] * 4, "x": np.arange(8) / 4 - 1, "n": range(1001, 1009)})
    write_table(frame, tmp_path / name)
    pd.testing.assert_frame_equal(read_table(tmp_path / name).reset_index(drop=True), frame)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_no_written_cell_is_a_formula(tmp_path, capsys):
    frame = pd.DataFrame({"=a": pd.Categorical(["=1+1"]), "x": [-1.5]})
    write_table(frame, None)
    assert capsys.readouterr().out == "'=a,x\n'=1+1,-1.5\n"
    openpyxl = pytest.importorskip("openpyxl")
    write_table(frame, tmp_path / "out.xlsx")
    assert [cell.data_type for cell in openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]] == ["s", "s"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    pytest.importorskip("openpyxl")
    (path := tmp_path / "out.xlsx").write_text("old")
    with pytest.raises(DataError, match="Excel cannot hold"):
        write_table(pd.DataFrame({"a": ["\x01"]}), path)
    assert path.read_text() == "old"
