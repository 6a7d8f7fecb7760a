"""Tables hold the fits' own numbers, and users' labels stay text in each format."""

import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import jaxmix as jm
from jaxmix.errors import MissingExtraError
from jaxmix.results.tables.numbers import Style

LABELS = ["50% & $x$_1 #{a}", "<b>b</b> &amp;", r"a|b \input{x} ~^", "[1] *star* `c`", "*α ≥ µg/m² é", "한글"]


def number(table, row, column):
    return float(table.cells.loc[row, column].replace(",", ""))


@pytest.mark.parametrize(
    ("p", "text"),
    [(0.00099, "<0.001"), (0.001, "0.001"), (0.04996, "0.04996"), (0.05, "0.050"), (0.9996, ">0.999"), (np.nan, "")],
)
def test_p_values(p, text):
    assert Style().p(p) == text and Style(leading_zero=False).p(p) == text.replace("0.", ".", 1)


@pytest.mark.parametrize("unit", [1e-12, 1e-5, 1.0, 1e4, 1e12])
def test_no_unit_rounds_an_estimate_away(unit):
    cells = jm.table(pd.DataFrame({"estimate": [1.2345 * unit, 2], "se": [0.4321 * unit, 1]}, ["a", "b"])).cells
    assert cells.loc["a"].astype(float).tolist() == pytest.approx([1.2345 * unit, 0.4321 * unit], rel=0.01, abs=0)


def test_fits_stand_side_by_side(linear, visits):
    slopes = jm.lmer("y ~ time + (time | site)", visits)
    table = jm.table({"A": linear, "B": slopes}, digits=4)
    for name, fit in [("A", linear), ("B", slopes)]:
        expected = {
            ("Coefficients", "time"): fit.coef["time"],
            ("Variance components", "Variance: Intercept | site"): fit.varcorr["site"].iloc[0, 0],
            ("Variance components", "Residual variance"): fit.sigma**2,
            ("Fit", "Groups: site"): 72,
            ("Fit", "AIC"): round(fit.aic, 1),
        }
        assert {row: number(table, row, (name, "Estimate")) for row in expected} == pytest.approx(expected, abs=5e-5)
    assert table.cells.loc[("Coefficients", "age"), "B"].tolist() == ["", "", ""]
    assert "only among REML fits with the same fixed effects" in table.notes[-1]


def test_options_reach_the_tests_and_the_note(linear):
    table = jm.table(linear, df="kenward_roger", level=0.9, show=["interval", "df"], digits=3, components="sd")
    row = linear.table("kenward_roger", level=0.9).loc["age"]
    assert table.cells.loc[("Coefficients", "age")].to_dict() == {
        "Estimate": f"{row['estimate']:.3f}",
        "90% CI": f"[{row['lower']:.3f}, {row['upper']:.3f}]",
        "df": f"{row['df']:.1f}",
    }
    assert number(table, ("Variance components", "Residual SD"), "Estimate") == round(linear.sigma, 3)
    assert "Kenward and Roger" in table.notes[0]


def test_the_note_says_where_errors_are_not_the_fits_own(linear, visits):
    marginal = jm.mrem("event ~ time + arm", visits, "site")
    assert "corrected for few clusters" in jm.table(marginal).notes[0]
    assert jm.table(marginal, df="asymptotic").notes[0].endswith("Wald z tests.")
    assert "bias-reduced cluster-robust" in jm.table(marginal, robust=True).notes[0]
    assert jm.table(linear).notes[0].endswith("t tests by Satterthwaite's method.")


def test_only_logarithms_of_ratios_are_exponentiated(linear, logistic, ordinal):
    table = jm.table([linear, logistic, ordinal], names=list("abc"), ratios=True, digits=5)
    time = ("Coefficients", "time")
    assert number(table, time, ("a", "Estimate")) == round(linear.coef["time"], 5)
    assert number(table, time, ("b", "Odds ratio")) == round(np.exp(logistic.coef["time"]), 5)
    assert number(table, ("Cut-points", "0|1"), ("c", "Odds ratio")) == round(ordinal.cutpoints.iloc[0], 5)
    assert "'Cut-points'" in table.notes[-2] and "cannot all be compared" in table.notes[-1]


def test_mediation_and_screening(mediation, screening):
    table = jm.table(mediation, standardized=True, digits=4)
    expected = mediation.table(standardized=True).loc["index", "estimate"]
    assert number(table, ("Effects", "index"), "Estimate") == round(expected, 4)
    assert ("Equation of m", "time") in table.cells.index and "Fully standardized" in table.notes[0]
    assert number(jm.table(screening), ("Fit", "R²"), "Estimate") == round(screening.r2, 3)


def test_means_contrasts_and_power(linear, logistic):
    means = linear.emmeans("arm", by="time", at={"time": [0, 5]}, level=0.8)
    table = jm.table(means, labels={"time": "Week", "drug": "Drug"}, digits=2)
    assert table.cells.loc[("Week: 5", "Drug"), "80% CI"] == "[{lower:.2f}, {upper:.2f}]".format(**means.loc[5, "drug"])
    ratio = logistic.emmeans("arm").contrast(scale="ratio")
    assert number(jm.table(ratio, digits=3), "placebo / drug", "Odds ratio") == round(ratio["estimate"].iloc[0], 3)
    result = jm.study(pilot=linear, tests=["age"], replicates=20)
    assert number(jm.table(result), "age", "Power") == result.power["power"].iloc[0]
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert result.plot(ax=axes) is axes.figure and axes.lines


@pytest.fixture(scope="module")
def awkward(visits):
    pytest.importorskip("maketables")
    fit = jm.lmer("y ~ 0 + kind + (1 | site)", visits.assign(kind=np.array(LABELS)[visits["time"].astype(int)]))
    return jm.table([fit, fit], names=LABELS[:2], title=LABELS[1], notes=LABELS[2], labels={"site": "[x]\n\x0b_y_"})


def texts_of(table):
    labels = [label for row in table.cells.index for label in row]
    assert "Groups: [x] _y_" in labels and all(any(own in label for label in labels) for own in LABELS)
    return {*labels, *table.cells.to_numpy().ravel(), table.title} - {""}


def texts_in(page):
    found, parser = set(), HTMLParser()
    parser.handle_data = lambda text: found.add(text.strip())
    parser.feed(page)
    return found


def test_labels_stay_text_in_html_and_markdown(awkward):
    assert texts_of(awkward) | {*LABELS[:3]} <= texts_in(awkward.to_html())
    markdown = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    assert texts_of(awkward) | {f"{LABELS[0]} SE", LABELS[2]} <= texts_in(markdown.render(awkward.to_markdown()))


def test_labels_stay_text_in_word(awkward, tmp_path):
    awkward.to_docx(tmp_path / "table.docx")
    document = pytest.importorskip("docx").Document(tmp_path / "table.docx")
    cells = {cell.text for row in document.tables[0].rows for cell in row.cells}
    assert texts_of(awkward) | {*LABELS[:3]} <= cells and document.paragraphs[0].text.endswith(LABELS[1])


def test_labels_stay_text_in_latex(awkward):
    latex = awkward.to_latex(label="tab:a_b")
    assert r"kind[50\% \& \$x\$\_1 \#\{a\}]" in latex and r"\input" not in latex and r"\label{tab:a_b}" in latex
    rows = [line for line in latex.splitlines() if line.startswith("kind")]
    assert {line.replace(r"\&", "").count("&") for line in rows} == {6}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("copies", [1, 20])
def test_latex_compiles_on_one_page_or_on_several(copies, tmp_path):
    pytest.importorskip("maketables")
    frame = pd.DataFrame({"estimate": -1.5, "se": 0.5, "p": 1e-9}, pd.Index(LABELS[:-1] * copies, name=LABELS[3]))
    jm.table(frame, title=LABELS[0], notes=[*LABELS[:-1], "PM₂.₅ Ⅱ ① 3⅓ ㎡ ℓ ％ ≧ ✓ a‑b"]).to_latex(
        tmp_path / "t.tex", standalone=True
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


def test_latex_spells_out_signs_and_keeps_a_wide_table_whole():
    pytest.importorskip("maketables")
    frame = pd.DataFrame(1.25, ["CO₂ in ㎡", "1½", "3⅓", *map(str, range(40))], [f"column {i}" for i in range(20)])
    latex = jm.table(frame).to_latex()
    assert r"CO\textsubscript{2} in m{\texttwosuperior}" in latex and r"3\textsuperscript{1}/\textsubscript{3}" in latex
    assert r"\resizebox" in latex and "longtable" not in latex


def test_contrasts_name_their_scale_and_criteria_their_columns(linear, logistic):
    assert "linear predictor" in jm.table(logistic.emmeans("arm", scale="response").contrast()).notes[0]
    assert "linear predictor" not in str(linear.emmeans("arm").contrast())
    assert {"ΔAIC", "BIC weight"} <= set(jm.table(jm.compare(linear, linear.update("~ . - age"))).cells)


def test_an_interval_is_headed_by_its_own_level(linear, logistic):
    means = linear.emmeans("arm")
    assert "90% interval" in means.contrast(margin=1.0).plot().axes[0].get_xlabel()
    frames = [means.contrast(margin=1.0), linear.contrast("age", margin=1.0), linear.confint("wald", level=0.9)]
    assert all("90% CI" in jm.table(frame).cells for frame in [*frames, logistic.ratios(level=0.9)])


def test_variables_keep_their_names_or_take_their_labels(linear):
    assert jm.table(linear.emmeans("arm").means.rename_axis("f")).cells.index.name == "f"
    rows = jm.table(linear, labels={"arm": "Arm", "placebo": "Control"}).cells.loc["Coefficients"].index
    assert {"Arm (Control)", "time:Arm (Control)"} <= set(rows)


def test_maketables_reads_a_fit(linear):
    cells = pytest.importorskip("maketables").ETable([linear]).df
    assert f"{linear.coef['age']:.3f}" in cells.loc[("coef", "age")].iloc[0]


def test_a_table_prints_without_the_extra(linear, monkeypatch):
    monkeypatch.setitem(sys.modules, "maketables", None)
    table = jm.table(linear)
    assert "Residual variance" in str(table) and table._repr_html_() is None
    with pytest.raises(MissingExtraError, match="'tables' extra"):
        table.to_latex()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratios": True}, "No fit has"),
        ({"robust": True}, "'robust' is no option"),
        ({"labels": {"tme": "Time"}}, "Did you mean 'time'"),
        ({"terms": ["agee"]}, "Did you mean 'age'"),
        ({"names": ["a", "a"]}, "a name of its own"),
        ({"show": ["ci"]}, "column in show"),
    ],
)
def test_a_mistake_is_named(linear, options, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.table([linear, linear], **options)
