"""A mistake is named by its key, and nothing is written."""

import re
import tomllib

import pytest

import jaxmix as jm
from jaxmix.studies import execution
from tests.studies.toy import SMALL_LMM, line_study

ORDINAL = '{ type = "mrem", formula = "y ~ treated", group = "subject", family = "ordinal" }'
FIGURE = '\n[[report.figures]]\ntable = "power"\n'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicates", "replicats", "Unknown key 'replicats'. Did you mean 'replicates'"),
        ("2400", "0", "replicates must be a whole number"),
        ("2400", "1e12", "the limit is"),
        ("seed = 5", 'seed = "5"', "seed must be a whole number"),
        ("seed = 5", "seed = ", r"as TOML: .*line 3"),
        ("seed = 5", "seed =\u00a05", "That is a no-break space"),
        ("seed = 5", "title = “Power”", "That is a left double quotation mark"),
        ("seed = 5", "tests = True", "true and false in lower case"),
        ("seed = 5", "truth = { a:b = 1 }", r"(?s)The line is: truth = \{ a:b = 1 \}.*in quotes"),
        ("seed = 5", "truth = { 용량 = 1 }", "in quotes"),
        ("seed = 5", "alpha = 5", "alpha must lie between 0 and 1"),
        ("seed = 5", 'generator = "os.system"', "generator must be a Python function"),
        ("seed = 5", 'criteria = ["AIC"]', "candidates must name two or more"),
        ("seed = 5", 'criteria = ["aicc"]', "criteria cannot be 'aicc'. Did you mean 'AICc'"),
        ("seed = 5", r'pilot = "C:\Users\pilot.csv"', "put it in single quotes"),
        ("seed = 5", "truth.fited.treated = 1", "truth cannot be 'fited'. Did you mean 'fitted'"),
        ("seed = 5", 'derived = { half = "efect / 2" }', "derived.half: .*Did you mean 'effect'"),
        ("seed = 5", 'derived = { x = "open(effect)" }', "derived.x: "),
        ("seed = 5", 'covariates = { age = "normal" }', "covariates.age is a column that no model uses"),
        ("seed = 5", 'covariates = { treated = "normel" }', "covariates.treated.distribution .*'normal'"),
        ("seed = 5", 'covariates.treated = { distribution = "normal", sd = -1 }', "covariates.treated: sd must"),
        ("seed = 5", "missing = { dropout = 10 }", "missing.dropout must be a number from 0"),
        ("seed = 5", 'missing = { dropout = 0.1, time = "wave" }', "missing.time: The data have no column 'wave'"),
        ("seed = 5", 'candidates = { a = "y ~ z + (1 | subject)" }', "candidates.a: The data have no column 'z'"),
        ("seed = 5", 'candidates = { a = "log(y) ~ (1 | subject)" }', "candidates.a transforms its response"),
        ("seed = 5", 'lrt = { smaller = "a", larger = "fitted" }', "lrt.smaller cannot be 'a'"),
        ("seed = 5", 'pilot = "absent.csv"', "pilot: Cannot read"),
        ("seed = 5", "truth = { treatd = 1 }", "truth .*Did you mean 'treated'"),
        ("seed = 5", 'report = { labels = ["n_obs"] }', "report.labels must tell all the scenarios apart"),
        ("seed = 5", "report.sample_size = { power = 0.8 }", "report.sample_size: A sample size needs"),
        ('["treated"]', '["treatd"]', "tests cannot be 'treatd'. Did you mean 'treated'"),
        ("[0.0, 0.5]", "[]", "grid.effect must list one or more values"),
        ("[0.0, 0.5]", "[0.0], n = [1, 2]", "grid.n is used nowhere"),
        ("[0.0, 0.5]", "[0.0], power = [1]", "grid.power needs another name"),
        ("[0.0, 0.5]", '[0.0, "large"]', r"params.*'large'.*In the scenario effect = large"),
        ("$effect", "$efect", r"params.coef.treated refers to '\$efect'.*Did you mean 'effect'"),
        ("longitudinal", "longitudnal", "design.layout .*Did you mean 'longitudinal'"),
        ("subjects = 12", "subject = 12", "Unknown key 'design.subject'. Did you mean 'subjects'"),
        ("times = 4, ", "", "The key 'design.times' is missing"),
        ("subjects = 12", "subjects = -1", "design: subjects must be a whole number"),
        ('layout = "longitudinal", ', "", "design needs the key"),
        ('"y ~ treated + (1 | subject)"', '{ type = "lme" }', "model.type cannot be 'lme'"),
        ('"y ~ treated + (1 | subject)"', '{ formula = "y ~ (1 | subject)", REML = true }', "'model.REML'"),
        ('"y ~ treated + (1 | subject)"', '{ formula = "y ~ (1 | subject)", family = "poisson" }', "needs a type"),
        ('"y ~ treated + (1 | subject)"', ORDINAL, "'fitted' needs the key 'categories'"),
        ('"$effect"', '"2 * $effect"', "params.coef.treated cannot compute .*under derived"),
        ("sigma = 1.0 }", "sigma = 1.0 }\n[report]\nalpha = 0.1", r"move it from \[report\] to above the first table"),
        ("(1 | subject)", "(1 | subject", "model: "),
        ("sigma = 1.0", "sgima = 1.0", "params has the unknown key 'sgima'"),
        ("sigma = 1.0 }", f'sigma = 1.0 }}{FIGURE}name = "../out"', r"report.figures\[0\].name must be a plain"),
        ("sigma = 1.0 }", f'sigma = 1.0 }}{FIGURE}name = "a"\nwhere.effect = 7', r"\[0\].where.effect cannot be 7"),
        ("sigma = 1.0 }", f'sigma = 1.0 }}{FIGURE}name = "a"\nwhere.term = "z"', r"\[0\].where.term cannot be 'z'"),
    ],
)
def test_a_mistake_is_named_by_its_key(tmp_path, old, new, message):
    assert old in SMALL_LMM
    (tmp_path / "study.toml").write_text(SMALL_LMM.replace(old, new), encoding="utf-8")
    with pytest.raises(jm.JaxmixError, match=message):
        jm.study(tmp_path / "study.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_unknown_study_gets_the_near_name():
    with pytest.raises(jm.DataError, match="Did you mean 'layout-selection'"):
        jm.study("layout_selection")


RIVALS = {"a": "y ~ 1 + (1 | subject)", "b": "y ~ treated + (1 | subject)", "c": "y ~ treated + (treated | time)"}


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"tests": "z"}, "tests cannot be 'z'"),
        ({"truth": {"z": 1}}, "truth cannot be 'z'"),
        ({"report": {"figures": {"name": "a", "table": "power", "where": {"term": "z"}}}}, "term cannot be 'z'"),
        ({"candidates": RIVALS, "lrt": {"smaller": "b", "larger": "a"}}, "'a' must contain 'b'"),
        ({"candidates": RIVALS, "lrt": {"smaller": "c", "larger": "b"}}, "'b' must contain 'c'"),
    ],
)
def test_a_wrong_term_or_pair_is_named_before_any_chunk_is_started(stated, message, monkeypatch):
    monkeypatch.delattr(execution, "compute")
    with pytest.raises(jm.ModelError, match=message):
        jm.study(tomllib.loads(SMALL_LMM), **stated)


def test_files_saved_on_windows_are_read_with_their_labels_as_written(tmp_path):
    rows = [f"7.{subject},{subject % 2},{dose}" for subject in range(1, 13) for dose in ["1.1", "1.10"] * 2]
    text = re.sub("design = .*", 'design = "설계.csv"', SMALL_LMM)
    files = {
        "study.toml": f'title = "검정력"{text}candidates.doses = "y ~ treated + C(dose) + (1 | subject)"',
        "설계.csv": "\n".join(["subject,treated,dose", *rows]),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content, encoding="utf-8-sig", newline="\r\n")
    result = jm.study(tmp_path / "study.toml", replicates=5)
    assert result.title == "검정력"
    assert result.dataset(0, 0)[["subject", "dose"]].nunique().tolist() == [12, 2]
    (tmp_path / "설계.csv").write_text(files["설계.csv"], encoding="utf-16")
    with pytest.raises(jm.DataError, match=r'design.data: .*\{ file = "설계.csv", encoding = '):
        jm.study(tmp_path / "study.toml")


def test_published_values_may_have_gaps_but_no_text(tmp_path):
    view = {"title": "T", "table": "power", "rows": "n", "columns": "slope", "published": str(tmp_path / "paper.csv")}
    (tmp_path / "paper.csv").write_text("n,slope,power\n10,0.5,\n30,0.5,0.75\n")
    assert "(0.75)" in jm.study(line_study(report={"tables": view}, replicates=5)).summary()
    (tmp_path / "paper.csv").write_text("n,slope,power\n10,0.5,low\n30,0.5,high\n")
    with pytest.raises(jm.ModelError, match="published: 'power' must be a number"):
        jm.study(line_study(report={"tables": view}))


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(jm.SizeLimitError, match="1,000,000 scenarios"):
        jm.study(grid={"a": range(1000), "b": range(1000)})
